"""A training step of a copy without weights, through the Trainer's own loop, to see what it allocates."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fulmen import settings
from fulmen.attributes import TrainerState
from fulmen.callbacks.averaging import Averaging
from fulmen.callbacks.subnetworks import Layout
from fulmen.dispatch import with_stage
from fulmen.metrics import Published
from fulmen.module import Module
from fulmen.plan_twin import building_without_weights, twin_of
from fulmen.progress import Progress
from fulmen.run import Run
from fulmen.strategies import Strategy, blocks
from fulmen.strategies.errors import ConfigurationError
from fulmen.strategies.footprint import Average, Workload
from fulmen.strategies.footprint_choices import Choice
from fulmen.strategies.footprint_fakes import REAL_BYTES, NeedsValuesError, WithoutValues
from fulmen.strategies.footprint_trace import Recorder, Trace, changes_activations, leaf
from fulmen.strategies.hardware import map_batch
from fulmen.strategies.shards import map_leaves
from fulmen.stream import Round, flatten_loaders
from fulmen.train_step import automatic_step, manual_step

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

#: How often a step is run again with another answer to a condition on values.
_ATTEMPTS = 6


class Rehearsal:
    """A Trainer and a module of the planner's own, which run a real step on fake tensors."""

    def __init__(
        self, trainer: Trainer, module: Module, batch: Any, datamodule: Any, on_cpu: bool, undo: ExitStack
    ) -> None:
        self.strategy, self.values, self.is_traced = trainer.strategy, WithoutValues(), True
        self.notes: list[str] = []
        self.recorder = Recorder(trainer.strategy, self.values)
        own = self.trainer = _quiet_copy(trainer, self.recorder, datamodule)
        shared = [trainer, own, module._trainer, datamodule, *trainer.callbacks, *trainer.loggers]
        if datamodule is not None:
            undo.enter_context(_attached(datamodule, own))

        twin, first_copies = twin_of(module, _without_weights, shared)
        self._adopt(twin)
        self.batch = self._build(twin, batch)
        twin, second_copies = twin_of(twin, partial(self._placed, {*twin.parameters(), *twin.buffers()}), shared)
        self._adopt(twin)
        self.run = own.run = Run(own, {}, None)
        self.run.is_placed = True
        self.run.prepare_training()
        self.run.scheduled = []

        def in_twin(layer: Any) -> Any:
            layer = first_copies.get(id(layer), layer)
            return second_copies.get(id(layer), layer)

        added = settings.as_callbacks(twin.configure_callbacks())
        kept = [old for old in trainer.callbacks if not any(isinstance(new, type(old)) for new in added)]
        averages = [
            Average(
                set(Layout(twin, each.modules and [in_twin(layer) for layer in each.modules]).network_of),
                on_host=each.device is not None and each.device.type == "cpu",
            )
            for each in kept + added
            if isinstance(each, Averaging)
        ]
        is_manual, clips = not twin.automatic_optimization, bool(trainer.gradient_clip_val)
        self.work = Workload(twin, own.optimizers, averages, is_manual, trainer.accumulate_grad_batches, clips, on_cpu)
        self._traces: dict[tuple[type | None, bool], Trace] = {}

    def _adopt(self, twin: Module) -> None:
        twin.trainer, self.trainer.lightning_module, self.recorder.module = self.trainer, twin, twin

    def _build(self, twin: Module, batch: Any) -> Any:
        """Run the hooks that may add layers. Returns the batch."""
        datamodule = self.trainer.datamodule
        for owner in (datamodule, twin) if batch is None else ():
            if owner is not None:
                owner.prepare_data()
        if datamodule is not None:
            with_stage(datamodule.setup)("fit")
        with building_without_weights():
            with_stage(twin.setup)("fit")
            with self.recorder.building():
                twin.configure_model()
        if batch is not None and not isinstance(batch, DataLoader):
            return batch
        source = Run(self.trainer, {}, None).data.hook("train_dataloader")
        loaders = self.trainer.loaders["train"] = source() if batch is None and source else batch
        if loaders is None:
            return None
        members = flatten_loaders(loaders, "train_dataloader")
        batches = {id(loader): next(iter(loader), None) for loader in members}
        if members[0] is loaders:
            return batches[id(loaders)]
        return map_leaves(loaders, tuple(map(type, members)), lambda loader: batches[id(loader)])

    def _placed(self, registered: set[Tensor], tensor: Tensor) -> Tensor:
        """In the run's number format and on its device, as far as it is the module's to move."""
        dtype, is_registered = self.recorder.precision.weight_dtype, tensor in registered
        device = self.recorder.device if is_registered or tensor.is_meta else tensor.device
        dtype = dtype if dtype and is_registered and tensor.is_floating_point() else tensor.dtype
        return leaf(
            self.values.fake(tensor, device, dtype) if tensor.is_meta else tensor.detach().to(device, dtype), tensor
        )

    def trace(self, choice: Choice, recomputes: bool = False) -> Trace:
        key = type(choice.strategy) if changes_activations(choice.strategy) else None, recomputes
        if key not in self._traces and self.is_traced:
            policy = "auto" if recomputes else self.strategy.activation_checkpointing_policy
            try:
                self._traces[key] = self._trace_with_guesses(choice, policy)
            except ConfigurationError:
                raise
            except Exception as error:
                self.is_traced = False
                self.notes.append(f"Activations are not counted: {_cause(error, self.batch)}")
        return self._traces.get(key) or self.recorder.assumed_trace()

    def _trace_with_guesses(self, choice: Choice, policy: Any) -> Trace:
        """A condition on unknown values is false, unless the step then fails or trains nothing."""
        values, first_error = self.values, None
        for _ in range(_ATTEMPTS):
            values.guesses.clear()
            try:
                trace = self._trace_once(self.batch, choice.strategy, policy)
            except Exception as error:
                first_error = first_error or error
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
        assert first_error is not None
        raise first_error

    def trace_tiny_batch(self) -> tuple[int, int, Trace] | None:
        """A number of samples, that of the whole batch, and the trace for the former. None if it cannot be cut."""
        sizes: list[int] = []
        map_batch(self.batch, Tensor, lambda each: sizes.extend(each.shape[:1]))
        if not (self.is_traced and sizes and sizes[0] > 1):
            return None
        size, tiny = sizes[0], min(2, sizes[0] - 1)  # BatchNorm refuses a single one
        batch = map_batch(self.batch, Tensor, lambda each: each[:tiny] if each.shape[:1] == (size,) else each)
        try:
            return tiny, size, self._trace_once(batch, self.recorder, self.strategy.activation_checkpointing_policy)
        except Exception:  # the first axis is not the batch's
            return None

    def _trace_once(self, batch: Any, strategy: Strategy, policy: Any) -> Trace:
        if batch is None:
            raise NeedsValuesError
        run, turn = self.run, Round(batch, 0, None, None, is_last=False, advance=1)
        run.window.clear()
        try:
            with self.recorder.recording(strategy, policy) as trace:
                turn.batch = map_batch(batch, Tensor, self._own_copy)
                run.enter_batch(turn, 0, 0)
                automatic_step(run, turn, closes=True) if run.module.automatic_optimization else manual_step(run, turn)
        finally:
            run.leave_batch()
        trains = any(each.requires_grad for each in run.module.parameters())
        if trains and not any(event.kind == "gradient" for event in trace.events):
            raise NeedsValuesError("it gave no weight a gradient")
        return trace

    def _own_copy(self, tensor: Tensor) -> Tensor:
        source = self.values.fake(tensor, self.recorder.device) if tensor.is_meta else tensor.detach()
        return source.clone().requires_grad_(tensor.requires_grad)


def _quiet_copy(trainer: Trainer, recorder: Recorder, datamodule: Any) -> Trainer:
    own = copy.copy(trainer)
    own.run, own.strategy, own.datamodule = None, recorder, datamodule
    own.state, own.progress, own.published = TrainerState("running", "fit", "train"), Progress(), Published()
    own.callbacks, own.loggers, own.loaders, own.profiler = [], [], {}, None
    own.accumulate_grad_batches, own.gradient_clip_val, own.skip_nonfinite = 1, None, False
    own.limit_val_batches, own.batch_counts = 0, {"train": [100_000]}  # for schedulers, which take no memory
    return own


@contextmanager
def _attached(datamodule: Any, trainer: Trainer) -> Iterator[None]:
    before, datamodule.trainer = datamodule.trainer, trainer
    try:
        yield
    finally:
        datamodule.trainer = before


def _without_weights(tensor: Tensor) -> Tensor:
    """Small buffers keep their values, for a step may count with them."""
    if type(tensor) is Tensor and (tensor.is_sparse or tensor.nbytes <= REAL_BYTES):
        return leaf(tensor.detach().clone(), tensor)
    return leaf(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"), tensor)


def _few(lines: Any) -> str:
    return ", ".join(sorted(lines)[:3]) + " and more" * (len(lines) > 3)


def _cause(error: Exception, batch: Any) -> str:
    if batch is None:
        return "there is no batch. Pass one, or a loader or a DataModule."
    own = [Path(torch.__file__).parent, Path(__file__).parent, Path(blocks.__file__).parent]
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, own))]
    place = f" at {Path(users[-1].filename).name}:{users[-1].lineno}" if users else ""
    reason = str(error).partition("\n")[0].rstrip(".")
    return f"the step could not run without values{place} ({type(error).__name__}: {reason})."
