"""What the loops work with during one call of fit, validate, test or predict. session.py builds it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from fulmen.checkpoints.saver import BackgroundSaver
from fulmen.data.step_iterator import takes_iterator
from fulmen.loops.data_sources import DataSources
from fulmen.loops.hooks import Hooks
from fulmen.loops.profiler import Timing
from fulmen.loops.resume_state import ResumeState
from fulmen.loops.schedulers import Schedulers
from fulmen.loops.stop import StopControl
from fulmen.metrics.recorder import Metrics
from fulmen.module import Module
from fulmen.optim.nonfinite import NonFiniteGuard
from fulmen.optim.updater import Updater
from fulmen.progress import Progress
from fulmen.strategies import Strategy

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


@dataclass
class Lifecycle:
    """How far the set-up has come. Only session.py writes to it."""

    #: The module is on the strategy's device.
    is_placed: bool = False
    #: The optimizers are built and restored, and training has not ended.
    is_training: bool = False
    #: It exists during training, if checkpoints are saved in the background.
    saver: BackgroundSaver | None = None


@dataclass(frozen=True)
class Session:
    """The loops are functions over this. It has no state itself: each part is the only one to change its state."""

    # These outlive the call.
    trainer: Trainer
    module: Module
    strategy: Strategy
    progress: Progress

    # These are built for the call.
    hooks: Hooks
    data: DataSources
    metrics: Metrics
    updater: Updater
    guard: NonFiniteGuard
    schedulers: Schedulers
    stop: StopControl
    resume: ResumeState
    profiler: Timing
    lifecycle: Lifecycle
    #: If the module came through `torch.compile`, a function that compiles its steps likewise.
    compiler: Callable[..., Any] | None

    @property
    def is_placed(self) -> bool:
        return self.lifecycle.is_placed

    def step_function(self, name: str) -> Callable[..., Any]:
        """The module's step of this name, compiled and timed if that was asked for."""
        step = getattr(self.module, name)
        compiled = step if self.compiler is None else self.compiler(step)
        return self.profiler.timed(name, partial(self._with_iterator, compiled) if takes_iterator(step) else compiled)

    def _with_iterator(self, step: Callable[..., Any], *batch_arguments: Any) -> Any:
        """Run a step that takes `dataloader_iter`. If the data ends inside it, it counts as returning None."""
        batch: Any = self.data.batch
        outputs = None
        with suppress(StopIteration):
            outputs = step(dataloader_iter=batch.iterator)
        # An update that is still accumulating is finished by the loop, when it finds that there is no more data.
        if self.trainer.training and batch.iterator.done and self._ends_update():
            batch.is_last = self.progress.is_last_batch = True
        return outputs

    def _ends_update(self) -> bool:
        return self.updater.accumulation.micro_batches + 1 >= self.trainer.accumulate_grad_batches
