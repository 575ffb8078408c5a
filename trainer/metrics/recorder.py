"""What `self.log` records. Recording is local; the loops call the methods that combine the ranks' values by name."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from fulmen.metrics import metric_objects
from fulmen.metrics.series import MetricAccumulator, MetricKey, WeightedSum, merge, partial_of, result
from fulmen.progress import Progress
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.utilities import rank_zero_warn

_TRAINING_BATCH_HOOKS = {
    *("training_step", "on_train_batch_start", "on_train_batch_end", "on_before_zero_grad"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_after_optimizer_step"),
}
_STAGES = ("validation", "test")
_EVALUATION_BATCH_HOOKS = {
    name for stage in _STAGES for name in (f"{stage}_step", f"on_{stage}_batch_start", f"on_{stage}_batch_end")
}
_EPOCH_HOOKS = {f"on_{stage}_{when}" for stage in ("train", *_STAGES) for when in ("start", "epoch_start", "epoch_end")}
_EPOCH_HOOKS.add("on_train_epoch_end (last)")
#: A row's values before they are divided: for each label, the batch that logged it and what it logged.
Row = dict[MetricKey, tuple[int, WeightedSum]]


@dataclass
class LatestMetrics:
    """The newest value of each metric. It outlives the run, as `trainer.callback_metrics` and its siblings."""

    callback: dict[str, Tensor] = field(default_factory=dict)
    logged: dict[str, Tensor] = field(default_factory=dict)
    bar: dict[str, Tensor] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    #: For an epoch's or a pass's result, `Progress.total_batches` when it was measured.
    measured_at: dict[str, int] = field(default_factory=dict)

    def put(self, label: MetricKey, names: tuple[str, ...], value: Tensor, for_callbacks: bool = True) -> None:
        """Callbacks may monitor the value under any of its `names`. The loggers and the bar get the first."""
        if for_callbacks:
            for name in names:
                self.callback[name] = value
        if label.logger:
            self.logged[names[0]] = value
        if label.prog_bar:
            self.bar[names[0]] = value

    def clear_values(self) -> None:
        for values in (self.callback, self.logged, self.bar, self.measured_at):
            values.clear()


class _HookScope:
    """Entered at every step and hook, so it is a class: `contextmanager` costs several times as much."""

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
    """The series of one run."""

    def __init__(self, module: nn.Module, strategy: Strategy, progress: Progress, published: LatestMetrics) -> None:
        self.module, self.strategy, self.progress, self.published = module, strategy, progress, published
        #: The running epoch's or pass's series, by hook, name and loader.
        self.series: dict[tuple[str, str, int | None], MetricAccumulator] = {}
        self._training_series = self.series
        # The loops keep these up to date. Until they begin, `hook` is only a phrase for an error message.
        self.hook = "this hook"
        self.loader: int | None = None
        self.batch: Any = None
        self.batch_size: int | None = None
        self.batch_number = 0
        self._undo_filler: Callable[[], None] | None = None
        #: The torchmetrics objects' results in this epoch or pass.
        self._computed: dict[MetricKey, Tensor] = {}

    # Recording

    def in_hook(self, name: str) -> _HookScope:
        """A context in which `self.log` counts as called from the hook `name`."""
        return _HookScope(self, name)

    def log(self, name: str, value: Any, options: tuple[Any, ...], batch_size: Any) -> None:
        series = self.series.get((self.hook, name, self.loader))
        if series is None or series.options != options:
            series = self._new_series(name, value, options)
        if self._undo_filler is not None:
            return
        label = series.label
        if label.metric_path is not None:  # the object keeps the epoch's sums itself
            value = metric_objects.last_batch_value(value)
            if value is None or not label.on_step:
                return
        value = _as_scalar(name, value)
        weight = batch_size if batch_size is not None else self.batch_size or self._infer_batch_size()
        if label.on_epoch and label.metric_path is None:
            series.add(value, weight)
        if label.on_step:
            series.latest = (value, weight, self.batch_number)
            # One evaluation batch's value is no score of the model, so callbacks do not get to monitor it.
            is_training = label.hook in _TRAINING_BATCH_HOOKS
            self.published.put(label, series.step_names, _as_published(value, label), is_training)
            if label.on_epoch and is_training:  # the plain name is no longer the last epoch's result
                self.published.measured_at.pop(series.step_names[1], None)
        elif label.hook in _EPOCH_HOOKS:  # so that the hooks which follow can read it
            self.published.put(label, label.names("epoch"), _as_published(value, label))

    def _new_series(self, name: str, value: Any, options: tuple[Any, ...]) -> MetricAccumulator:
        """Check the options. Other options that mean the same, such as a default spelt out, get the old series."""
        prog_bar, logger, on_step, on_epoch, reduce_fx, add_loader_index = options
        hook, is_training = self.hook, self.hook in _TRAINING_BATCH_HOOKS
        if not (is_training or hook in _EVALUATION_BATCH_HOOKS or hook in _EPOCH_HOOKS):
            raise ConfigurationError(
                f"self.log({name!r}) in {hook} would reach no metric. Log in a step, a batch hook or an epoch hook "
                "of training, validation or testing, or call self.logger.log_metrics."
            )
        on_step = is_training if on_step is None else on_step
        on_epoch = not is_training if on_epoch is None else on_epoch
        if (on_step and hook in _EPOCH_HOOKS) or not (on_step or on_epoch):
            raise ConfigurationError(
                f"self.log({name!r}) in {hook} cannot have {on_step=}, {on_epoch=}. Leave both out."
            )
        reduction = getattr(reduce_fx, "__name__", reduce_fx)
        require_choice("reduce_fx", reduction, ["mean", "avg", "sum", "max", "min"])
        label = MetricKey(
            hook=hook,
            name=name,
            suffix=f"/dataloader_idx_{self.loader}" if add_loader_index and self.loader is not None else "",
            loader=self.loader,
            on_step=on_step,
            on_epoch=on_epoch,
            prog_bar=bool(prog_bar),
            logger=logger is not False,
            reduction="mean" if reduction == "avg" else reduction,
            is_double=torch.float64 in (getattr(value, "dtype", None), self.strategy.precision.weight_dtype),
            metric_path=self._path_of(name, value) if metric_objects.is_metric(value) else None,
        )
        if label.metric_path is not None and label.suffix:
            self._warn_if_shared(label)
        series = self.series.setdefault(
            (hook, name, self.loader), MetricAccumulator(label, options, label.names("step"))
        )
        if series.label != label:
            raise ConfigurationError(f"{hook} logs {name!r} twice with different options. Use two names.")
        series.options = options
        if is_training:
            self.published.names.update(label.names("step"))
        if on_epoch:
            self.published.names.update(label.names("epoch"))
        return series

    def _warn_if_shared(self, label: MetricKey) -> None:
        others = (series.label for series in self.series.values() if series.label.loader not in (None, label.loader))
        if label.on_epoch and any(other.metric_path == label.metric_path for other in others):
            rank_zero_warn(
                f"The metric object {label.metric_path!r} is logged for several loaders, and is reset only after the "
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
        """The sampler did not tell it: the length of the batch's first tensor."""
        batch = self.batch
        first = batch[0] if type(batch) in (list, tuple) and batch else batch
        if type(first) is not Tensor:  # the search costs as much as a small layer
            tensors: list[Tensor] = []
            apply_to_collection(batch, Tensor, tensors.append, allow_frozen=True)
            first = tensors[0] if tensors else None
        shape = () if first is None else first.shape
        self.batch_size = shape[0] if shape else 1
        return self.batch_size

    def enter_batch(self, batch: Any, size: int | None, number: int, is_filler: bool) -> None:
        """From a filler until `leave_batch`, neither `self.log` nor a torchmetrics update leaves a trace."""
        self.batch, self.batch_size, self.batch_number = batch, size, number
        if is_filler:
            self._undo_filler = metric_objects.remember(self.module)

    def leave_batch(self) -> None:
        self.batch = self.batch_size = self.loader = None
        if self._undo_filler is not None:
            self._undo_filler()
            self._undo_filler = None

    def undo_filler(self) -> None:
        """Take back what a filler has done to torchmetrics states so far."""
        if self._undo_filler is not None:
            self._undo_filler()

    @contextmanager
    def separate_pass(self) -> Iterator[None]:
        """Set the training epoch's series aside for an evaluation pass."""
        outer, self.series = (self.series, self.hook, self._computed), {}
        self._computed = {}
        yield
        self.reset()
        self.series, self.hook, self._computed = outer

    def local_row(self, only_batch: int | None = None) -> Row:
        """This rank's newest per-step values. This waits for the device."""
        row = {}
        for series in self.series.values():
            if series.latest is not None and only_batch in (None, series.latest[2]):
                value, weight, number = series.latest
                row[series.label] = number, partial_of(float(value), float(weight), series.label.reduction)
        return row

    # Combining. Every rank must call these at the same point.

    def publish_row(self, rows: list[Row]) -> dict[str, Tensor]:
        """Combine the ranks' rows, and return the values for the loggers."""
        for_loggers = {}
        for label in dict.fromkeys(label for row in rows for label in row):
            entries = [row[label] for row in rows if label in row]
            newest = max(number for number, _ in entries)  # a rank that sat out still holds an older value
            value = result(merge((part for number, part in entries if number == newest), label.reduction), label)
            names, is_training = label.names("step"), label.hook in _TRAINING_BATCH_HOOKS
            if label.logger:
                for_loggers[names[0]] = value
            if is_training:  # a name that an epoch's or a pass's result has taken since this step stays that result's
                names = tuple(name for name in names if self.published.measured_at.get(name, -1) < newest)
            if names:
                self.published.put(label, names, value, is_training)
        return for_loggers

    def sync_step(self) -> dict[str, Tensor]:
        """Make the per-step values equal on all ranks, and return those for the loggers."""
        return self.publish_row(self._gather(self.local_row(), "a logged step"))

    def sync_epoch(self) -> dict[MetricKey, Tensor]:
        """Publish the results of the epoch or pass so far, equal on all ranks."""
        parts: dict[tuple[str, str, str], list[tuple[MetricKey, Any]]] = {}
        for partials in self._gather(_partials(self.series), "the end of an epoch"):
            for label, part in partials.items():
                parts.setdefault((label.hook, label.name, label.suffix), []).append((label, part))
        results = {}
        for entries in parts.values():
            label = entries[0][0]
            if any(other.loader != label.loader for other, _ in entries):  # one name for several loaders
                label = label._replace(loader=None)
            if label.metric_path is None:
                results[label] = result(merge((part for _, part in entries), label.reduction), label)
            else:
                results[label] = self._compute(label, label.metric_path)
            self.published.put(label, label.names("epoch"), results[label])
            self.published.measured_at |= dict.fromkeys(label.names("epoch"), self.progress.total_batches)
        return results

    def end_loader(self, loader: int) -> None:
        """Compute the metric objects that were logged under this loader's name, before the next one updates them."""
        own = [each.label for each in self.series.values() if each.label.loader == loader and each.label.suffix]
        ranks = self.strategy.group.gather([each for each in own if each.metric_path], "the end of a loader")
        for label in dict.fromkeys(label for labels in ranks for label in labels if label.on_epoch):
            self._compute(label, label.metric_path)

    def reset(self) -> None:
        """Start the next epoch's series."""
        for path in self.about_to_reset(epoch_ended=True):
            self.module.get_submodule(path).reset()  # type: ignore[operator]
        self.series.clear()
        self._computed.clear()

    def abandon(self) -> None:
        """After a failure, reset the unfinished pass and epoch, or the next run would count their batches too."""
        self.reset()
        self.series = self._training_series
        self.reset()

    def _gather(self, own: Any, at: str) -> list[Any]:
        """Every rank's `own`. The logged names travel along, so that all ranks know those of all."""
        messages = self.strategy.group.gather((own, self.published.names), at)
        self.published.names.update(*(names for _, names in messages))
        return [theirs for theirs, _ in messages]

    def _compute(self, label: MetricKey, path: str) -> Tensor:
        if label not in self._computed:  # once, for an epoch-end hook may reset the object
            value = self.module.get_submodule(path).compute()  # type: ignore[operator]
            self._computed[label] = _as_scalar(label.name, value)
        return self._computed[label]

    # For checkpoints

    def state_dict(self) -> dict[str, Any]:
        """What is equal on all ranks: "metrics", "measured_at" and "sums". Every rank must call this."""
        rank_sums: dict[MetricKey, list[WeightedSum]] = {}
        for sums in self.strategy.mesh.data.gather(_partials(self._training_series), "save_checkpoint"):
            for key, weighted_sum in sums.items():
                rank_sums.setdefault(key, [])
                if weighted_sum is not None:
                    rank_sums[key].append(weighted_sum)
        return {
            "metrics": dict(self.published.callback),
            "measured_at": dict(self.published.measured_at),
            "sums": [
                (tuple(key), tuple(merge(parts, key.reduction)) if parts else None) for key, parts in rank_sums.items()
            ],
        }

    def local_state_dict(self) -> dict[str, Any]:
        """What differs from rank to rank: "metric_objects". It belongs in this rank's entry under "ranks"."""
        self.undo_filler()  # A hook may save before the batch has ended.
        left_out = self.about_to_reset(self.progress.epoch_ended)
        return {"metric_objects": metric_objects.state_dict(self.module, left_out)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the keys of `state_dict`, and every saved rank's `local_state_dict` in the list `state["ranks"]`.

        The progress must have been restored already.
        """
        group = self.strategy.mesh.data
        # If there are fewer ranks than at the save, a rank takes over from several.
        local_states = [saved["metric_objects"] for saved in state["ranks"][group.rank :: group.size]]
        metric_objects.load_state_dicts(self.module, local_states, self.strategy.device)
        self.published.callback.update(state["metrics"])
        self.published.measured_at.update(state["measured_at"])
        self.published.names.update(self.published.callback)
        # The sums are those of all ranks together, so only one rank goes on from them.
        if group.rank == 0 and not self.progress.epoch_ended:
            for key_fields, sum_fields in state["sums"]:
                self.resume(MetricKey(*key_fields), None if sum_fields is None else WeightedSum(*sum_fields))

    def training_partials(self) -> dict[MetricKey, WeightedSum | None]:
        """This rank's sums of the running training epoch, for a checkpoint."""
        return _partials(self._training_series)

    def about_to_reset(self, epoch_ended: bool) -> set[str]:
        """The paths of the metric objects whose pass or epoch a resume will not go on with."""
        if self.series is self._training_series and not epoch_ended:
            return set()
        labels = (*self._computed, *(series.label for series in self.series.values()))
        return {label.metric_path for label in labels if label.metric_path is not None}

    def resume(self, label: MetricKey, part: WeightedSum | None) -> None:
        """Go on from sums that a checkpoint held."""
        series = self.series[label.hook, label.name, None] = MetricAccumulator(label, (), label.names("step"))
        if part is not None:
            series.resume(part)


def _partials(all_series: dict[Any, MetricAccumulator]) -> dict[MetricKey, WeightedSum | None]:
    """A torchmetrics object keeps its own sums, and has None here."""
    parts = {series.label: series.partial() for series in all_series.values() if series.label.on_epoch}
    return {label: part for label, part in parts.items() if part is not None or label.metric_path is not None}


def _as_scalar(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.detach().clone()  # it may be a parameter, or a total that is changed in place
        return value.reshape(()) if value.dim() else value
    if isinstance(value, numbers.Real) or (not isinstance(value, Tensor) and getattr(value, "shape", None) == ()):
        return torch.tensor(float(value), dtype=torch.float64)
    kind = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise ConfigurationError(f"self.log({name!r}) got {kind}. Log one number, or several with self.log_dict.")


def _as_published(value: Tensor, label: MetricKey) -> Tensor:
    dtype = torch.float64 if label.is_double else torch.float32
    return value if value.dtype is dtype else value.to(dtype)
