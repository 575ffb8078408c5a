"""Runs the Trainer's own training step on a copy of the module without weights, to see what it allocates."""

import copy
import traceback
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fulmen.attributes import TrainerState
from fulmen.callbacks import Callback
from fulmen.callbacks.averages.selection import TensorSelection
from fulmen.callbacks.averaging import Averaging
from fulmen.checks.defaults import as_callbacks
from fulmen.checks.findings import enforce
from fulmen.checks.hooks import check_hooks
from fulmen.checks.signatures import with_stage
from fulmen.data import sampler_state
from fulmen.data.combined import CombinedLoader
from fulmen.data.iterable import RankBatch
from fulmen.data.stream import flatten_loaders
from fulmen.datamodule import DataModule
from fulmen.loggers.null import NullLogger
from fulmen.loops.data_sources import find_data_hook
from fulmen.loops.forward import TrainingForward
from fulmen.loops.session import dry_session
from fulmen.loops.step import automatic_step, manual_step
from fulmen.module import Module
from fulmen.planner.fake_tensors import REAL_BYTES, NeedsValuesError, WithoutValues, innermost_user_line
from fulmen.planner.meta_copy import as_parameter_like, building_without_weights, meta_copy
from fulmen.planner.recorder import Recorder, Variant
from fulmen.planner.workload import Average, Trace, Workload
from fulmen.strategies import Strategy
from fulmen.strategies.common.blocks import Policy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import leaves, map_batch, map_leaves
from fulmen.trainer import Trainer

#: How often a step is run again with another answer to a condition on values.
_ATTEMPTS = 6
#: If the first step leaves a part of the model untrained, these values of `batch_idx` and `global_step` are tried.
#: The last one comes after a warm-up, and is "every nth batch" for every n up to 16.
_LATER_STEPS = (1, 2, 720_719)
#: The share of the weights that may go without a gradient before later steps are tried.
_NEGLIGIBLE = 0.01
#: The length of an epoch, for schedulers that ask. They take no memory, so any number will do.
_BATCHES_PER_EPOCH = 100_000


class DryRun:
    """A copy of the Trainer and one of the module, which can run a real training step on fake tensors.

    The hooks that build the model and the data are told that there are `ranks` processes. The step runs as one alone.
    """

    def __init__(self, trainer: Trainer, module: Module, batch: Any, datamodule: DataModule | None, ranks: int) -> None:
        self.values = WithoutValues()
        self.recorder = Recorder(trainer.strategy, self.values)
        self._trainer = _dry_trainer(trainer, self.recorder, module, datamodule)
        # The copies of the module share these objects with the user's.
        shared = (
            trainer,
            module._trainer,
            *trainer.callbacks,
            *trainer.loggers,
            self._trainer,
            self._trainer.datamodule,
        )
        replacements = {id(value): value for value in shared} | {id(datamodule): self._trainer.datamodule}

        # Hooks build on the meta device, which any code can copy and convert. Only then do the tensors become fakes.
        meta_module, self._meta_copies = meta_copy(module, _without_values, replacements)
        self._attach(meta_module)
        nodes = trainer.num_nodes if ranks == trainer.world_size else 1
        with self.recorder.reporting_ranks(ranks, nodes):
            self._run_setup_hooks(meta_module, needs_data=batch is None)
            #: None if there is no data.
            self.batch = self._first_batch(batch)

        registered = {*meta_module.parameters(), *meta_module.buffers()}
        self.module, self._fake_copies = meta_copy(meta_module, partial(self._placed, registered), replacements)
        self._attach(self.module)
        self._session = dry_session(self._trainer)
        self._forward = TrainingForward(self._session)

    def record_step(self, batch: Any, number: int, strategy: Strategy, policy: Policy | None) -> Trace:
        """Run the update `number` on `batch`, as `Recorder.recording` describes."""
        session = self._session
        session.progress.global_step = number
        session.updater.discard_pending_gradients()  # a step that failed may have left a micro-batch
        rank_batch = RankBatch(batch, number, None, None, is_last=False, global_batches=1)
        try:
            with self.recorder.recording(strategy, policy) as trace, session.metrics.in_hook("training_step"):
                rank_batch.data = map_batch(batch, Tensor, self._counted_copy)
                session.data.enter_batch(rank_batch, 0, number)
                if self.module.automatic_optimization:
                    automatic_step(session, self._forward, rank_batch, ends_update=True)
                else:
                    manual_step(session, self._forward, rank_batch)
        finally:
            session.data.leave_batch()
        if any(parameter.requires_grad for parameter in self.module.parameters()) and not trace.subjects("gradient"):
            raise NeedsValuesError("it gave no weight a gradient")
        return trace

    def averages(self, trainer_callbacks: list[Callback]) -> list[Average]:
        """Those of the callbacks that `fit` would have: the module's replace the Trainer's of the same class."""
        added = as_callbacks(self.module.configure_callbacks())
        kept = [old for old in trainer_callbacks if not any(isinstance(new, type(old)) for new in added)]
        averages = []
        for callback in kept + added:
            if isinstance(callback, Averaging):
                networks = callback.modules and [self._copy_of(network) for network in callback.modules]
                tensors = set(TensorSelection(self.module, networks).network_of)
                averages.append(Average(tensors, on_host=callback.device is not None and callback.device.type == "cpu"))
        return averages

    def _copy_of(self, network: Any) -> Any:
        """What became of one of the user's layers. A name stays as it is."""
        on_meta = self._meta_copies.get(id(network), network)
        return self._fake_copies.get(id(on_meta), on_meta)

    def _attach(self, module: Module) -> None:
        module.trainer = self._trainer
        self._trainer.lightning_module = module
        self.recorder.module = module

    def _run_setup_hooks(self, module: Module, needs_data: bool) -> None:
        """These may add layers."""
        datamodule = self._trainer.datamodule
        for owner in (datamodule, module):
            if needs_data and owner is not None:
                owner.prepare_data()
        if datamodule is not None:
            with_stage(datamodule.setup)("fit")
        with building_without_weights():
            with_stage(module.setup)("fit")
            with self.recorder.building():
                module.configure_model()

    def _first_batch(self, given: Any) -> Any:
        """What was `given`, unless that is loaders or nothing."""
        if given is not None and not (leaves(given, DataLoader) or isinstance(given, CombinedLoader)):
            return given
        loaders = given
        if given is None and (hook := find_data_hook(self._trainer, "train_dataloader")):
            loaders = hook()
        self._trainer.loaders["train"] = loaders
        if loaders is None:
            return None
        if isinstance(loaders, CombinedLoader):
            return loaders.nested(map(_peek, loaders.flattened))
        members = flatten_loaders(loaders, "train_dataloader")
        if members[0] is loaders:
            return _peek(loaders)
        batches = {id(loader): _peek(loader) for loader in members}
        return map_leaves(loaders, tuple(map(type, members)), lambda loader: batches[id(loader)])

    def _placed(self, registered: set[Tensor], tensor: Tensor) -> Tensor:
        """On the run's device and in its number format, as far as the tensor is `registered` with the module."""
        device = self.recorder.device if tensor in registered or tensor.is_meta else tensor.device
        dtype = tensor.dtype
        if tensor in registered and tensor.is_floating_point():
            dtype = self.recorder.precision.weight_dtype or dtype
        placed = self.values.fake(tensor, device, dtype) if tensor.is_meta else tensor.detach().to(device, dtype)
        return as_parameter_like(tensor, placed)

    def _counted_copy(self, tensor: Tensor) -> Tensor:
        """The batch is copied, so that it counts among the activations and the step may change it."""
        source = self.values.fake(tensor, self.recorder.device) if tensor.is_meta else tensor.detach()
        return source.clone().requires_grad_(tensor.requires_grad)


class StepTracer:
    """Traces a DryRun's step for any strategy. It guesses unknown values, and notes what the user should know."""

    def __init__(
        self, trainer: Trainer, module: Module, batch: Any, datamodule: DataModule | None, ranks: int, on_cpu: bool
    ) -> None:
        self._dry_run = DryRun(trainer, module, batch, datamodule, ranks)
        self._recorder = self._dry_run.recorder
        #: The strategy of the user's Trainer.
        self.strategy = trainer.strategy
        self.workload = Workload(
            self._dry_run.module,
            self._recorder.optimizers,
            self._dry_run.averages(trainer.callbacks),
            manual=self._recorder.manual,
            accumulate=trainer.accumulate_grad_batches,
            clips=bool(trainer.gradient_clip_val),
            on_cpu=on_cpu,
            is_mixed=self._recorder.precision.autocast_dtype is not None,
        )
        #: False once it is clear that the step cannot be run.
        self.is_traced = True
        self.notes: list[str] = []
        #: By the strategy's variant, and by whether blocks are recomputed or by the number of samples.
        self._traces: dict[tuple[Variant, bool], Trace] = {}
        self._smaller_traces: dict[tuple[Variant, int], Trace | None] = {}
        self._later_steps = list(_LATER_STEPS)
        if self._dry_run.batch is None:
            self._give_up("there is no batch. Pass one, or a loader or a DataModule.")

    @property
    def batch_size(self) -> int:
        """The length of the batch's first tensor that has one, or else 0."""
        sizes: list[int] = []
        map_batch(self._dry_run.batch, Tensor, lambda tensor: sizes.extend(tensor.shape[:1]))
        return sizes[0] if sizes else 0

    def trace(self, strategy: Strategy, recomputes: bool = False) -> Trace:
        """The step under `strategy`. With `recomputes`, the repeated blocks are checkpointed, if the step allows it."""
        key = self._recorder.variant(strategy), recomputes
        if key not in self._traces and self.is_traced:
            policy = "auto" if recomputes else self.strategy.activation_checkpointing_policy
            try:
                self._traces[key] = self._trace_steps(self._dry_run.batch, strategy, policy)
            except ConfigurationError:
                if not recomputes:  # else it only says that the model has no repeated blocks
                    raise
                self._traces[key] = self.trace(strategy)
            except Exception as error:
                if recomputes:
                    self.notes.append(f"Activation checkpointing is not advised: with it, {_cause(error)}")
                    self._traces[key] = self.trace(strategy)
                else:
                    self._give_up(_cause(error))
        return self._traces.get(key) or self._recorder.assumed_trace()

    def trace_smaller_batch(self, strategy: Strategy, samples: int) -> Trace | None:
        """The step under `strategy` with the first `samples` of the batch. None if the batch cannot be cut."""
        size = self.batch_size

        def first_samples(tensor: Tensor) -> Tensor:
            return tensor[:samples] if tensor.shape[:1] == (size,) else tensor

        key = self._recorder.variant(strategy), samples
        if key not in self._smaller_traces:
            batch = map_batch(self._dry_run.batch, Tensor, first_samples)
            try:
                trace = self._trace_steps(batch, strategy, self.strategy.activation_checkpointing_policy)
            except Exception:  # the first axis is not the batch's
                trace = None
            self._smaller_traces[key] = trace
        return self._smaller_traces[key]

    def _give_up(self, cause: str) -> None:
        self.is_traced = False
        self.notes.append(f"Activations are not counted: {cause}")

    def _trace_steps(self, batch: Any, strategy: Strategy, policy: Policy | None) -> Trace:
        """The first step, and any later one that trains another sub-network or steps another optimizer."""
        trace = self._trace_with_guesses(batch, 0, strategy, policy)
        useful_steps = []
        for number in self._later_steps:
            if not self._untrained(trace) and trace.subjects("optimizer_step").issuperset(self.workload.optimizers):
                break
            with suppress(Exception):  # the run may never get that far
                later = self._trace_with_guesses(batch, number, strategy, policy)
                if later.subjects("gradient", "optimizer_step") - trace.subjects("gradient", "optimizer_step"):
                    trace = trace.followed_by(later)
                    useful_steps.append(number)
        self._later_steps = useful_steps  # the next trace need not search again
        if count := self._untrained(trace):
            self.notes.append(
                f"{count:,} parameters got no gradient in the steps that were tried, so no gradients or optimizer "
                "state are counted for them."
            )
        return trace

    def _untrained(self, trace: Trace) -> int:
        """How many parameters an optimizer has, but no step gives a gradient. 0 if they are few."""
        optimized = self.workload.optimized_parameters()
        count = _numel(parameter for parameter in optimized - trace.subjects("gradient") if parameter.requires_grad)
        return count if count > _NEGLIGIBLE * _numel(optimized) else 0

    def _trace_with_guesses(self, batch: Any, number: int, strategy: Strategy, policy: Policy | None) -> Trace:
        """A condition on unknown values is false, unless the step then fails or trains nothing."""
        values = self._dry_run.values
        true_before = set(values.true_at)
        errors = []
        for _ in range(_ATTEMPTS):
            values.guesses.clear()
            try:
                trace = self._dry_run.record_step(batch, number, strategy, policy)
            except Exception as error:
                errors.append(error)
                untried = [line for line in values.guesses if line not in values.true_at]
                if not untried:
                    break
                values.true_at.add(untried[-1])
            else:
                self._note_guesses(values)
                return trace
        values.true_at = true_before
        raise errors[0]

    def _note_guesses(self, values: WithoutValues) -> None:
        if values.guesses:
            self.notes.append(
                f"The step reads values, which were guessed, at {_first_few(values.guesses)}. Another branch may take "
                "other memory."
            )
        if values.masks:
            self.notes.append(
                f"A mask at {_first_few(values.masks)} was taken to select everything, which is the most."
            )


def _dry_trainer(trainer: Trainer, recorder: Recorder, module: Module, datamodule: DataModule | None) -> Trainer:
    """A Trainer with the user's settings, which hooks may read, at the start of a fit."""
    dry = copy.copy(trainer)
    dry._clear_state()
    dry.strategy = recorder
    dry.state = TrainerState("running", "fit", "train")
    dry.batch_counts["train"] = [_BATCHES_PER_EPOCH]
    dry.lightning_module = module
    if datamodule is not None:
        dry.datamodule = _shallow_copy(datamodule)
        dry.datamodule.trainer = dry
    enforce(check_hooks(dry))
    # Nothing but the step runs, and nothing is written.
    dry.callbacks = []
    dry.loggers = [NullLogger() for _ in trainer.loggers]
    dry.profiler = None
    dry.limit_val_batches = 0
    # The simulator accounts for these two.
    dry.accumulate_grad_batches = 1
    dry.gradient_clip_val = None
    return dry


def _shallow_copy(datamodule: DataModule) -> DataModule:
    """Its lists and dicts are copied too, because what `setup` adds to them may depend on the number of ranks."""
    copied = copy.copy(datamodule)
    for name, value in vars(datamodule).items():
        if isinstance(value, list | dict):
            vars(copied)[name] = copy.copy(value)
    return copied


def _peek(loader: Any) -> Any:
    """The first batch, if any. A DataLoader's order stays as it was, and it keeps no persistent workers."""
    if not isinstance(loader, DataLoader):
        return next(iter(loader), None)
    order = sampler_state.capture(loader)
    try:
        return next(iter(copy.copy(loader)), None)
    finally:
        sampler_state.restore(loader, order)


def _without_values(tensor: Tensor) -> Tensor:
    """A copy on the meta device. Small buffers keep their values, for a step may count with them."""
    if type(tensor) is Tensor and (tensor.is_sparse or tensor.nbytes <= REAL_BYTES):
        return as_parameter_like(tensor, tensor.detach().clone())
    on_meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return as_parameter_like(tensor, on_meta)


def _numel(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _first_few(lines: Collection[str]) -> str:
    text = ", ".join(sorted(lines)[:3])
    return f"{text} and more" if len(lines) > 3 else text


def _cause(error: Exception) -> str:
    """Why the step failed, with the innermost line of the user's code."""
    line = innermost_user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    place = "" if line is None else f" at {line}"
    reason = str(error).partition("\n")[0].rstrip(".")
    return f"the step on weights without values failed{place} ({type(error).__name__}: {reason})."
