"""A training step of a copy without weights, through the Trainer's own loop, to see what it allocates."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fulmen.attributes import TrainerState
from fulmen.callbacks.averages.selection import TensorSelection
from fulmen.callbacks.averaging import Averaging
from fulmen.checks.defaults import as_callbacks
from fulmen.checks.findings import enforce
from fulmen.checks.hooks import check_hooks
from fulmen.checks.signatures import with_stage
from fulmen.data import sampler_state
from fulmen.data.iterable import RankBatch
from fulmen.data.stream import flatten_loaders
from fulmen.datamodule import DataModule
from fulmen.loggers.null import NullLogger
from fulmen.loops.data_sources import find_data_hook
from fulmen.loops.forward import TrainingForward
from fulmen.loops.session import dry_session
from fulmen.loops.step import automatic_step, manual_step
from fulmen.metrics.recorder import LatestMetrics
from fulmen.module import Module
from fulmen.planner.fake_tensors import REAL_BYTES, NeedsValuesError, WithoutValues
from fulmen.planner.meta_copy import as_parameter_like, building_without_weights, meta_copy
from fulmen.planner.recorder import Recorder, Trace
from fulmen.planner.simulate import Average, Workload
from fulmen.progress import Progress
from fulmen.strategies import Strategy
from fulmen.strategies.common import blocks
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.tree import leaves, map_batch, map_leaves

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

#: How often a step is run again with another answer to a condition on values.
_ATTEMPTS = 6
#: If the first step leaves a part of the model untrained, these values of `batch_idx` and `global_step` are tried.
#: The last one comes after a warm-up, and is "every nth batch" for every n up to 16.
_LATER_STEPS = (1, 2, 720_719)
#: The share of the weights that may go without a gradient before that is looked into.
_NEGLIGIBLE = 0.01


class StepTracer:
    """A Trainer and a module of the planner's own, which run a real step on fake tensors.

    The hooks that build the model and the data are told that there are `ranks` processes. The step runs as one alone.
    """

    def __init__(
        self, trainer: Trainer, module: Module, batch: Any, datamodule: DataModule | None, ranks: int, on_cpu: bool
    ) -> None:
        self.strategy, self.values = trainer.strategy, WithoutValues()
        self.is_traced = True
        self.notes: list[str] = []
        #: By the strategy's variant, and by whether blocks are recomputed or how many samples there are.
        self._traces: dict[tuple[str, bool], Trace] = {}
        self._cut_traces: dict[tuple[str, int], Trace | None] = {}
        self._later_steps = list(_LATER_STEPS)
        self.recorder = Recorder(trainer.strategy, self.values)
        own = self.trainer = _quiet_copy(trainer, self.recorder, module, datamodule)
        shared = (trainer, own, module._trainer, own.datamodule, *trainer.callbacks, *trainer.loggers)
        given = {id(each): each for each in shared} | {id(datamodule): own.datamodule}

        # Hooks build on the meta device, which any code can copy and convert. Only then do the tensors become fakes.
        built, first_copies = meta_copy(module, _without_weights, given)
        self._adopt(built)
        with self.recorder.as_one_of(ranks, trainer.num_nodes if ranks == trainer.world_size else 1):
            self._build(built, needs_data=batch is None)
            self.batch = self._first_batch(batch)
        if self.batch is None:
            self._give_up("there is no batch. Pass one, or a loader or a DataModule.")
        twin, second_copies = meta_copy(built, partial(self._placed, {*built.parameters(), *built.buffers()}), given)
        self._adopt(twin)
        self.session = dry_session(own)
        self.forward = TrainingForward(self.session)

        def in_twin(layer: Any) -> Any:
            layer = first_copies.get(id(layer), layer)
            return second_copies.get(id(layer), layer)

        self.work = Workload(
            twin,
            own.optimizers,
            _averages(trainer, twin, in_twin),
            manual=not twin.automatic_optimization,
            accumulate=trainer.accumulate_grad_batches,
            clips=bool(trainer.gradient_clip_val),
            on_cpu=on_cpu,
        )

    # Building

    def _adopt(self, twin: Module) -> None:
        twin.trainer, self.trainer.lightning_module, self.recorder.module = self.trainer, twin, twin

    def _build(self, twin: Module, needs_data: bool) -> None:
        """Run the hooks that may add layers."""
        datamodule = self.trainer.datamodule
        for owner in (datamodule, twin):
            if needs_data and owner is not None:
                owner.prepare_data()
        if datamodule is not None:
            with_stage(datamodule.setup)("fit")
        with building_without_weights():
            with_stage(twin.setup)("fit")
            with self.recorder.building():
                twin.configure_model()

    def _first_batch(self, given: Any) -> Any:
        """What was `given`, unless that is loaders or nothing. None if there is no data."""
        if given is not None and not leaves(given, DataLoader):
            return given
        source = find_data_hook(self.trainer, "train_dataloader")
        loaders = self.trainer.loaders["train"] = source() if given is None and source else given
        if loaders is None:
            return None
        members = flatten_loaders(loaders, "train_dataloader")
        if members[0] is loaders:
            return _peek(loaders)
        batches = {id(loader): _peek(loader) for loader in members}
        return map_leaves(loaders, tuple(map(type, members)), lambda loader: batches[id(loader)])

    def _placed(self, registered: set[Tensor], tensor: Tensor) -> Tensor:
        """In the run's number format and on its device, as far as it is the module's to move."""
        dtype, is_registered = self.recorder.precision.weight_dtype, tensor in registered
        device = self.recorder.device if is_registered or tensor.is_meta else tensor.device
        dtype = dtype if dtype and is_registered and tensor.is_floating_point() else tensor.dtype
        placed = self.values.fake(tensor, device, dtype) if tensor.is_meta else tensor.detach().to(device, dtype)
        return as_parameter_like(tensor, placed)

    # Tracing

    def trace(self, strategy: Strategy, recomputes: bool = False) -> Trace:
        """The step under `strategy`. With `recomputes`, the repeated blocks are checkpointed, if the step allows it."""
        key = self.recorder.variant(strategy), recomputes
        if key not in self._traces and self.is_traced:
            policy = "auto" if recomputes else self.strategy.activation_checkpointing_policy
            try:
                self._traces[key] = self._trace_steps(self.batch, strategy, policy)
            except ConfigurationError:
                if not recomputes:  # else the model has no repeated blocks
                    raise
                self._traces[key] = self.trace(strategy)
            except Exception as error:
                if recomputes:
                    self.notes.append(f"Activation checkpointing is not advised: with it, {_cause(error)}")
                    self._traces[key] = self.trace(strategy)
                else:
                    self._give_up(_cause(error))
        return self._traces.get(key) or self.recorder.assumed_trace()

    def _give_up(self, cause: str) -> None:
        self.is_traced = False
        self.notes.append(f"Activations are not counted: {cause}")

    @property
    def batch_size(self) -> int:
        """The length of the batch's first tensor that has one, or else 0."""
        sizes: list[int] = []
        map_batch(self.batch, Tensor, lambda each: sizes.extend(each.shape[:1]))
        return sizes[0] if sizes else 0

    def trace_cut(self, strategy: Strategy, samples: int) -> Trace | None:
        """The step under `strategy` with the first `samples` of the batch. None if it cannot be cut."""
        key, size = (self.recorder.variant(strategy), samples), self.batch_size
        if key not in self._cut_traces:
            batch = map_batch(self.batch, Tensor, lambda each: each[:samples] if each.shape[:1] == (size,) else each)
            try:
                trace = self._trace_steps(batch, strategy, self.strategy.activation_checkpointing_policy)
            except Exception:  # the first axis is not the batch's
                trace = None
            self._cut_traces[key] = trace
        return self._cut_traces[key]

    def _trace_steps(self, batch: Any, strategy: Strategy, policy: Any) -> Trace:
        """The first step, and any later one that trains another sub-network or steps another optimizer."""
        trace, useful = self._trace_with_guesses(batch, 0, strategy, policy), []
        for number in self._later_steps:
            if not self._untrained(trace) and trace.subjects("step").issuperset(self.work.optimizers):
                break
            with suppress(Exception):  # the run may never get that far
                later = self._trace_with_guesses(batch, number, strategy, policy)
                if later.subjects("gradient", "step") - trace.subjects("gradient", "step"):
                    trace = trace.followed_by(later)
                    useful.append(number)
        self._later_steps = useful  # the next trace need not search again
        if count := self._untrained(trace):
            self.notes.append(
                f"{count:,} parameters got no gradient in the steps that were tried, so no gradients or optimizer "
                "state are counted for them."
            )
        return trace

    def _untrained(self, trace: Trace) -> int:
        """How many parameters an optimizer has, but no step gives a gradient. 0 if they are few."""
        optimized = {each for optimizer in self.work.optimizers for each in parameters_of(optimizer)}
        count = sum(each.numel() for each in optimized - trace.subjects("gradient") if each.requires_grad)
        return count if count > _NEGLIGIBLE * sum(each.numel() for each in optimized) else 0

    def _trace_with_guesses(self, batch: Any, number: int, strategy: Strategy, policy: Any) -> Trace:
        """A condition on unknown values is false, unless the step then fails or trains nothing."""
        values, errors = self.values, []
        true_before = set(values.true_at)
        for _ in range(_ATTEMPTS):
            values.guesses.clear()
            try:
                trace = self._trace_once(batch, number, strategy, policy)
            except Exception as error:
                errors.append(error)
                untried = [line for line in values.guesses if line not in values.true_at]
                if not untried:
                    break
                values.true_at.add(untried[-1])
                continue
            if values.guesses:
                self.notes.append(
                    f"The step reads values, which were guessed, at {_few(values.guesses)}. Another branch may take "
                    "other memory."
                )
            if values.masks:
                self.notes.append(f"A mask at {_few(values.masks)} was taken to select everything, which is the most.")
            return trace
        values.true_at = true_before
        raise errors[0]

    def _trace_once(self, batch: Any, number: int, strategy: Strategy, policy: Any) -> Trace:
        run, turn = self.session, RankBatch(batch, number, None, None, is_last=False, global_batches=1)
        run.progress.global_step = number
        run.updater.discard_pending_gradients()
        try:
            with self.recorder.recording(strategy, policy) as trace:
                turn.data = map_batch(batch, Tensor, self._own_copy)
                run.data.enter_batch(turn, 0, number)
                if self.work.manual:
                    manual_step(run, self.forward, turn)
                else:
                    automatic_step(run, self.forward, turn, ends_update=True)
        finally:
            run.data.leave_batch()
        if any(each.requires_grad for each in run.module.parameters()) and not trace.subjects("gradient"):
            raise NeedsValuesError("it gave no weight a gradient")
        return trace

    def _own_copy(self, tensor: Tensor) -> Tensor:
        """So that the batch counts among the activations, and the step may change it."""
        source = self.values.fake(tensor, self.recorder.device) if tensor.is_meta else tensor.detach()
        return source.clone().requires_grad_(tensor.requires_grad)


def _quiet_copy(trainer: Trainer, recorder: Recorder, module: Module, datamodule: DataModule | None) -> Trainer:
    """A Trainer at the start of `fit`, in which every batch is an update and nothing is written anywhere."""
    own = copy.copy(trainer)
    own._session, own.strategy, own.lightning_module, own.datamodule = None, recorder, module, None
    own.state, own.progress, own.published = TrainerState("running", "fit", "train"), Progress(), LatestMetrics()
    if datamodule is not None:  # what its `setup` keeps may depend on the number of ranks
        own.datamodule = copy.copy(datamodule)
        containers = {name: each for name, each in vars(datamodule).items() if isinstance(each, list | dict)}
        vars(own.datamodule).update({name: copy.copy(each) for name, each in containers.items()}, trainer=own)
    enforce(check_hooks(own))
    own.callbacks, own.loaders, own.profiler = [], {}, None
    own.loggers = [NullLogger() for _ in trainer.loggers]
    own.accumulate_grad_batches, own.gradient_clip_val, own.skip_nonfinite = 1, None, False
    own.limit_val_batches, own.batch_counts = 0, {"train": [100_000]}  # for schedulers, which take no memory
    return own


def _averages(trainer: Trainer, twin: Module, in_twin: Callable[[Any], Any]) -> list[Average]:
    """Those of the callbacks that `fit` would have: the module's own replace the Trainer's of the same class."""
    added = as_callbacks(twin.configure_callbacks())
    kept = [old for old in trainer.callbacks if not any(isinstance(new, type(old)) for new in added)]
    return [
        Average(
            set(TensorSelection(twin, each.modules and [in_twin(layer) for layer in each.modules]).network_of),
            on_host=each.device is not None and each.device.type == "cpu",
        )
        for each in kept + added
        if isinstance(each, Averaging)
    ]


def _peek(loader: Any) -> Any:
    """The first batch, if any. A DataLoader's order stays as it was, and it keeps no persistent workers."""
    if not isinstance(loader, DataLoader):
        return next(iter(loader), None)
    order = sampler_state.capture(loader)
    try:
        return next(iter(copy.copy(loader)), None)
    finally:
        sampler_state.restore(loader, order)


def _without_weights(tensor: Tensor) -> Tensor:
    """Small buffers keep their values, for a step may count with them."""
    if type(tensor) is Tensor and (tensor.is_sparse or tensor.nbytes <= REAL_BYTES):
        return as_parameter_like(tensor, tensor.detach().clone())
    return as_parameter_like(
        tensor, torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    )


def _few(lines: Any) -> str:
    return ", ".join(sorted(lines)[:3]) + " and more" * (len(lines) > 3)


def _cause(error: Exception) -> str:
    """With the innermost line of the user's."""
    own = [Path(torch.__file__).parent, Path(__file__).parents[1], Path(blocks.__file__).parents[1]]
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, own))]
    place = f" at {Path(users[-1].filename).name}:{users[-1].lineno}" if users else ""
    reason = str(error).partition("\n")[0].rstrip(".")
    return f"the step on weights without values failed{place} ({type(error).__name__}: {reason})."
