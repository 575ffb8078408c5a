"""What `self.log` records. Recording is local; the loops call the methods that combine the ranks' values by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.metrics import metric_objects
from fulmen.metrics.arguments import EPOCH_HOOKS, TRAINING_BATCH_HOOKS, as_scalar, key_for
from fulmen.metrics.batch_size import guess_batch_size
from fulmen.metrics.latest import LatestMetrics
from fulmen.metrics.mark import Mark
from fulmen.metrics.series import BY_FUNCTION, MetricAccumulator, MetricKey, ValueList, WeightedSum, final_value, merge
from fulmen.progress import Progress
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.utilities import rank_zero_warn

#: One rank's per-step values: for each key, the number of the batch that logged it, and what it logged.
Row = dict[MetricKey, tuple[int, WeightedSum]]
#: One rank's sums over an epoch or pass. A torchmetrics object keeps its sums itself, and has None here.
_EpochSums = dict[MetricKey, WeightedSum | None]


class _HookScope:
    """Entered at every evaluation step, so it is a class: `contextmanager` costs several times as much."""

    __slots__ = ("_metrics", "_name", "_outer_name")

    def __init__(self, metrics: Metrics, name: str) -> None:
        self._metrics = metrics
        self._name = name

    def __enter__(self) -> None:
        self._outer_name = self._metrics.hook
        self._metrics.hook = self._name

    def __exit__(self, *exception: object) -> None:
        self._metrics.hook = self._outer_name


class Metrics:
    """The values that one run logs. Their newest results go to `latest`."""

    def __init__(self, module: nn.Module, strategy: Strategy, progress: Progress, latest: LatestMetrics) -> None:
        self.module = module
        self.strategy = strategy
        self.progress = progress
        self.latest = latest
        #: Those of the running epoch or pass, by hook, name and loader.
        self._accumulators: dict[tuple[str, str, int | None], MetricAccumulator] = {}
        self._training_accumulators = self._accumulators
        #: The hook that is running. Outside any, this is only a phrase for an error message.
        self.hook = "this hook"
        #: The index of the loader, if the stage has several.
        self.loader: int | None = None
        self.batch: Any = None
        self.batch_size: int | None = None
        self.batch_number = 0
        #: If set, a per-step value of `training_step` is that of all batches under this number: of one update.
        self.update_number: int | None = None
        #: During a filler batch, a function that undoes its updates of torchmetrics objects.
        self._undo_filler: Callable[[], None] | None = None
        self._mark: Mark | None = None
        #: The torchmetrics objects' results in this epoch or pass.
        self._computed: dict[MetricKey, Tensor] = {}
        #: The user's `reduce_fx`, by hook and name.
        self._functions: dict[tuple[str, str], Callable[[Tensor], Any]] = {}
        #: What `local_state_dict` gave when training stopped inside an epoch.
        self._state_at_stop: dict[str, Any] | None = None

    # Recording

    def in_hook(self, name: str) -> _HookScope:
        """A context in which `self.log` counts as called from the hook `name`."""
        return _HookScope(self, name)

    def log(self, name: str, value: Any, options: tuple[Any, ...], batch_size: Any) -> None:
        accumulator = self._accumulators.get((self.hook, name, self.loader))
        if accumulator is None or accumulator.options != options:
            accumulator = self._accumulator_for(name, value, options)
        if self._undo_filler is not None:
            return
        key = accumulator.key
        if key.metric_path is not None:  # The object keeps the epoch's sums itself.
            value = metric_objects.last_batch_value(value)
            if value is None or not key.on_step:
                return
        value = as_scalar(name, value)
        weight = batch_size if batch_size is not None else self.batch_size or self._infer_batch_size()
        if key.on_epoch and key.metric_path is None:
            accumulator.add(value, weight)
        if key.on_step:
            accumulator.last_step = (value, weight, self.batch_number)
            if self.update_number is not None and key.hook == "training_step":
                accumulator.join_last_step(self.update_number)
            # One evaluation batch's value is no score of the model, so callbacks do not get to monitor it.
            is_training = key.hook in TRAINING_BATCH_HOOKS
            self.latest.put(key, accumulator.step_names, _as_float(value, key), is_training)
            if key.on_epoch and is_training:  # The plain name means this step's value, not the last epoch's.
                self.latest.measured_at.pop(accumulator.step_names[1], None)
        elif key.hook in EPOCH_HOOKS:  # The hooks that follow may read it.
            self.latest.put(key, key.names("epoch"), _as_float(value, key))

    def _accumulator_for(self, name: str, value: Any, options: tuple[Any, ...]) -> MetricAccumulator:
        """A new accumulator, or the old one if the options mean the same, as a default that is spelt out does."""
        key = key_for(self.hook, name, self.loader, options)._replace(
            is_double=torch.float64 in (getattr(value, "dtype", None), self.strategy.precision.weight_dtype),
            metric_path=self._path_of(name, value) if metric_objects.is_metric(value) else None,
        )
        if key.metric_path is not None and key.suffix and key.on_epoch:
            self._warn_if_shared(key)
        accumulator = self._accumulators.setdefault((key.hook, name, key.loader), self._new_accumulator(key, options))
        if key.reduction == BY_FUNCTION:
            self._functions[key.hook, name] = next(filter(callable, options))
        if accumulator.key != key:
            raise ConfigurationError(f"{key.hook} logs {name!r} twice with different options. Use two names.")
        accumulator.options = options
        if key.hook in TRAINING_BATCH_HOOKS:
            self.latest.names.update(key.names("step"))
        if key.on_epoch:
            self.latest.names.update(key.names("epoch"))
        return accumulator

    def _new_accumulator(self, key: MetricKey, options: tuple[Any, ...]) -> MetricAccumulator:
        if key.reduction == BY_FUNCTION:
            return ValueList(key, options, key.names("step"), batch_number=lambda: self.batch_number)
        return MetricAccumulator(key, options, key.names("step"))

    def _warn_if_shared(self, key: MetricKey) -> None:
        keys = self._keys()
        if any(other.metric_path == key.metric_path and other.loader not in (None, key.loader) for other in keys):
            rank_zero_warn(
                f"The metric object {key.metric_path!r} is logged for several loaders, and is reset only after the "
                "last, so a loader's value includes the earlier ones. Keep one for each loader in an nn.ModuleList."
            )

    def _path_of(self, name: str, metric: nn.Module) -> str:
        for path, candidate in self.module.named_modules():
            if candidate is metric:
                return path
        raise ConfigurationError(
            f"The metric object logged as {name!r} is not part of the module, so it is neither moved nor reset. "
            "Assign it to an attribute, or keep it in an nn.ModuleDict."
        )

    def _infer_batch_size(self) -> int:
        """For when the sampler does not tell the size."""
        self.batch_size = guess_batch_size(self.batch)
        return self.batch_size

    def enter_batch(self, batch: Any, size: int | None, number: int, is_filler: bool) -> None:
        """From a filler until `leave_batch`, neither `self.log` nor a torchmetrics update leaves a trace."""
        self.batch = batch
        self.batch_size = size
        self.batch_number = number
        if is_filler:
            self._undo_filler = metric_objects.remember(self.module)

    def leave_batch(self) -> None:
        self.batch = self.batch_size = self.loader = None
        if self._undo_filler is not None:
            self._undo_filler()
            self._undo_filler = None

    def mark(self, begins_update: bool) -> None:
        """Before each batch of an update that may be skipped."""
        if begins_update or self._mark is None:
            self._mark = Mark(self._accumulators, self.module)

    def leave_out_update(self) -> None:
        """Take all since the mark out of the epoch's values. The rest of this batch leaves no trace, like a filler."""
        if self._mark is not None:
            self._undo_filler = self._mark.go_back()
            self._mark = None

    @contextmanager
    def separate_pass(self) -> Iterator[None]:
        """Record an evaluation pass apart from the training epoch around it."""
        outer_accumulators = self._accumulators
        outer_computed = self._computed
        outer_hook = self.hook
        self._accumulators = {}
        self._computed = {}
        yield
        self.reset()
        self._accumulators = outer_accumulators
        self._computed = outer_computed
        self.hook = outer_hook

    def local_row(self, only_batch: int | None = None) -> Row:
        """This rank's newest per-step values. This waits for the device."""
        row = {}
        for accumulator in self._accumulators.values():
            if accumulator.last_step is not None and only_batch in (None, accumulator.last_step[2]):
                key = accumulator.key
                if key.reduction == BY_FUNCTION:  # It is for the epoch's values.
                    key = key._replace(reduction="mean")
                row[key] = accumulator.last_step[2], accumulator.step_sum(key.reduction)
        return row

    def _keys(self) -> list[MetricKey]:
        return [accumulator.key for accumulator in self._accumulators.values()]

    # Combining. Every rank must call these at the same point.

    def publish_row(self, rows: list[Row]) -> dict[str, Tensor]:
        """Combine the ranks' rows into the latest values, and return those for the loggers."""
        for_loggers = {}
        for key in dict.fromkeys(key for row in rows for key in row):
            entries = [row[key] for row in rows if key in row]
            # A rank that had no batch in the last step still holds an older value.
            newest = max(number for number, _ in entries)
            value = final_value((weighted_sum for number, weighted_sum in entries if number == newest), key)
            names = key.names("step")
            if key.logger:
                for_loggers[names[0]] = value
            is_training = key.hook in TRAINING_BATCH_HOOKS
            if is_training:  # The result of an epoch or pass that has ended since this step keeps its name.
                names = tuple(name for name in names if self.latest.measured_at.get(name, -1) < newest)
            if names:
                self.latest.put(key, names, value, is_training)
        return for_loggers

    def sync_step(self) -> dict[str, Tensor]:
        """Make the per-step values equal on all ranks, and return those for the loggers."""
        return self.publish_row(self._gather(self.local_row(), "a logged step"))

    def sync_epoch(self) -> dict[MetricKey, Tensor]:
        """The results of the epoch or pass so far, equal on all ranks. They become the latest values."""
        by_name: dict[tuple[str, str, str], list[tuple[MetricKey, Any]]] = {}
        for rank_sums in self._gather(_epoch_sums(self._accumulators), "the end of an epoch"):
            for key, weighted_sum in rank_sums.items():
                by_name.setdefault((key.hook, key.name, key.suffix), []).append((key, weighted_sum))
        results = {}
        for entries in by_name.values():
            keys, sums = zip(*entries, strict=True)
            key = keys[0]
            if any(other.loader != key.loader for other in keys):  # Several loaders have logged under one name.
                key = key._replace(loader=None)
            value = self._final_value(sums, key) if key.metric_path is None else self._compute(key, key.metric_path)
            if value is None:
                continue
            results[key] = value
            self.latest.put(key, key.names("epoch"), results[key])
            self.latest.measured_at |= dict.fromkeys(key.names("epoch"), self.progress.total_batches)
        return results

    def end_loader(self, loader: int) -> None:
        """Compute the metric objects that were logged under this loader's name, before the next one updates them."""
        local_keys = [key for key in self._keys() if key.loader == loader and key.suffix and key.metric_path]
        for rank_keys in self.strategy.mesh.world.gather(local_keys, "the end of a loader"):
            for key in rank_keys:
                if key.on_epoch:
                    self._compute(key, key.metric_path)

    def reset(self) -> None:
        """Forget the epoch or pass that has ended."""
        for path in self._metric_paths():
            self.module.get_submodule(path).reset()  # type: ignore[operator]
        self._accumulators.clear()
        self._computed.clear()

    def abandon(self) -> None:
        """After a failure, reset the unfinished pass and epoch, or the next run would count their batches too."""
        self.reset()
        self._accumulators = self._training_accumulators
        self.reset()

    def _gather(self, local_value: Any, tag: str) -> list[Any]:
        """Every data rank's `local_value`. The logged names travel along, so that all ranks know all names."""
        by_rank = self.strategy.mesh.gather_once({**local_value, "names": self.latest.names}, tag)
        for values in by_rank:
            self.latest.names.update(values.pop("names"))
        return by_rank

    def _final_value(self, sums: Any, key: MetricKey) -> Tensor | None:
        """The value over all ranks. A function of the user's is called by a rank that has logged the name."""
        if key.reduction != BY_FUNCTION:
            return final_value(sums, key)
        function, value = self._functions.get((key.hook, key.name)), None
        if function is not None:
            values = torch.tensor([value for _, value in merge(sums, BY_FUNCTION).total], dtype=torch.float64)
            value = _as_float(as_scalar(key.name, function(_as_float(values, key))), key)
        known = [value for value in self.strategy.mesh.world.gather(value, "a reduce_fx") if value is not None]
        if not known:
            rank_zero_warn(f"{key.name!r} has no value in this epoch: its reduce_fx was not given since the resume.")
        return known[0] if known else None

    def _compute(self, key: MetricKey, path: str) -> Tensor:
        """A torchmetrics object's result. It is computed once, because an epoch-end hook may reset the object."""
        if key not in self._computed:
            value = self.module.get_submodule(path).compute()  # type: ignore[operator]
            self._computed[key] = as_scalar(key.name, value)
        return self._computed[key]

    def _metric_paths(self) -> set[str]:
        """The paths of the torchmetrics objects that the running epoch or pass has logged."""
        return {key.metric_path for key in (*self._computed, *self._keys()) if key.metric_path is not None}

    # For checkpoints

    def keep_unfinished_epoch(self) -> None:
        """Training stops inside an epoch. Later checkpoints hold the sums as they are before its end is reported."""
        self._state_at_stop = self.local_state_dict()

    def state_dict(self) -> dict[str, Any]:
        """What is equal on all ranks."""
        return {"metrics": dict(self.latest.callback), "measured_at": dict(self.latest.measured_at)}

    def local_state_dict(self) -> dict[str, Any]:
        """What differs from rank to rank: "metric_objects", and "sums", which are for `merge_sums`."""
        if self._state_at_stop is not None:
            return self._state_at_stop
        if self._undo_filler is not None:  # A hook may save before a filler batch has ended.
            self._undo_filler()
        # A resumed run goes on inside a training epoch, but never inside an evaluation pass.
        is_inside_epoch = self._accumulators is self._training_accumulators and not self.progress.epoch_ended
        left_out = set() if is_inside_epoch else self._metric_paths()
        return {
            "metric_objects": metric_objects.state_dict(self.module, left_out),
            "sums": _epoch_sums(self._training_accumulators),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the keys of `state_dict`, the merged "sums", and each saved rank's "metric_objects" in `state["ranks"]`.

        The progress must have been restored already.
        """
        group = self.strategy.mesh.data
        # If there are fewer ranks than at the save, a rank takes over from several.
        local_states = [saved["metric_objects"] for saved in state["ranks"][group.rank :: group.size]]
        metric_objects.load_state_dicts(self.module, local_states, self.strategy.device)
        self.latest.callback.update(state["metrics"])
        self.latest.measured_at.update(state["measured_at"])
        self.latest.names.update(self.latest.callback)
        # The sums are those of all ranks together, so only one rank goes on from them.
        # Before the epoch's first batch, they hold only what the hooks that run again will log again.
        if group.rank > 0 or self.progress.epoch_ended or not self.progress.position:
            return
        for key_fields, sum_fields in state["sums"]:
            key = MetricKey(*key_fields)
            accumulator = self._new_accumulator(key, ())
            if sum_fields is not None:
                accumulator.resume(WeightedSum(*sum_fields))
            self._accumulators[key.hook, key.name, None] = accumulator


def merge_sums(rank_sums: list[_EpochSums]) -> list[tuple[Any, ...]]:
    """The sums of all ranks together, as a checkpoint holds them."""
    by_key: dict[MetricKey, list[WeightedSum]] = {key: [] for sums in rank_sums for key in sums}
    for sums in rank_sums:
        for key, weighted_sum in sums.items():
            if weighted_sum is not None:
                by_key[key].append(weighted_sum)
    return [(tuple(key), tuple(merge(sums, key.reduction)) if sums else None) for key, sums in by_key.items()]


def _epoch_sums(accumulators: dict[Any, MetricAccumulator]) -> _EpochSums:
    sums = {}
    for accumulator in accumulators.values():
        if accumulator.key.on_epoch:
            weighted_sum = accumulator.weighted_sum()
            if weighted_sum is not None or accumulator.key.metric_path is not None:
                sums[accumulator.key] = weighted_sum
    return sums


def _as_float(value: Tensor, key: MetricKey) -> Tensor:
    dtype = torch.float64 if key.is_double else torch.float32
    return value if value.dtype is dtype else value.to(dtype)
