"""The first trial: a few updates under the chosen strategy, with an epoch's end and a save among them."""

from __future__ import annotations

import dataclasses
import math
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.checks.findings import Finding
from fulmen.checks.trials.comparison import Recording
from fulmen.checks.trials.duplicates import find_duplicates
from fulmen.checks.trials.parameters import ParameterUse
from fulmen.checks.trials.resuming import NextUpdate, attribute_digests
from fulmen.checks.trials.trial import Probe, Stop
from fulmen.data.iterable import RankBatch
from fulmen.loops.parts import Session
from fulmen.strategies.common.errors import suggest
from fulmen.strategies.common.memory import size_text

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

#: The first epoch is ended after so many updates, and the checkpoint is saved after one more.
_FIRST_EPOCH = 3
#: The trial goes on for so long while some parameter still waits for a gradient.
_MOST_UPDATES = 12
_MOST_BATCHES = 40
_MOST_ACCUMULATED = 2
#: A checkpoint with Adam's state and an average, in units of the weights.
_CHECKPOINT_FACTOR = 4


class Observer(Probe):
    """`ends_epoch` lets it end the first epoch early. `originals` are the parameters that the trial must not get."""

    guards_steps = True

    def __init__(self, checkpoint: Path, originals: set[Tensor], ends_epoch: bool) -> None:
        self.checkpoint = checkpoint
        self._ends_epoch = ends_epoch
        self.parameters = ParameterUse(originals)
        self.recording = Recording()
        self.duplicates: list[Finding] | None = None
        self.unlogged: list[Finding] = []
        #: The attributes when training began, and the update that followed the save.
        self.first_attributes: dict[str, str] = {}
        self.next_update: NextUpdate | None = None
        self.why_unsaved = "the run ends after too few updates."
        self.updates = 0
        #: The batches of an update on each rank, in the real run.
        self.accumulation = 1
        #: The epoch has been ended early, and the next has not begun.
        self.is_between_epochs = False
        self._batches = self._epochs = self._first_epoch = self._global_step = 0
        self._saves_at = math.inf

    def batches(self, load: Callable[[], Iterator[RankBatch]]) -> Iterator[RankBatch]:
        session = self.session
        self.is_between_epochs = False
        self._epochs += 1
        self.accumulation = max(self.accumulation, session.trainer.accumulate_grad_batches)
        limit_accumulation(session)
        batches = load()
        if self._epochs == 1:
            self._begin()
        else:
            self.recording.close()
        return self._watch(batches)

    def _begin(self) -> None:
        session, trainer = self.session, self.session.trainer
        self._global_step, self._first_epoch = trainer.global_step, session.progress.epoch
        self.parameters.begin(session)
        self.recording.begin(session)
        self.first_attributes = attribute_digests(session)
        planned = trainer.estimated_stepping_batches
        self._saves_at = min(_FIRST_EPOCH + 1, math.inf if planned < 0 else planned - trainer.global_step - 1)

    def _watch(self, batches: Iterator[RankBatch]) -> Iterator[RankBatch]:
        for batch in batches:
            self.recording.begin_batch(self.session, batch)
            if self.next_update is not None:
                self.next_update.begin_batch(self.session, batch)
            yield batch

    def step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.parameters.noting_new_layers():
            outputs = self.recording.step(self.session, partial(training_step, *args, **kwargs))
        if self.next_update is not None:
            self.next_update.note_outputs(outputs)
        return self.parameters.note_outputs(self.session, outputs)

    def on_after_backward(self, trainer: Trainer, pl_module: Any) -> None:
        self.parameters.note_gradients(self.session)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self.parameters.note_gradients(self.session)
        self.recording.before_optimizer_step(self.session, optimizer)

    def on_after_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self.recording.after_optimizer_step(self.session, optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        session = self.session
        has_stepped, self._global_step = trainer.global_step != self._global_step, trainer.global_step
        self._batches += 1
        self.updates += has_stepped
        self.parameters.note_gradients(session)
        self.parameters.batches = self._batches
        self.recording.end_batch(batch_idx)
        if self._batches >= _MOST_BATCHES:
            raise Stop
        if not has_stepped:
            return
        if self.next_update is not None:
            self.next_update.end(session)
        if self.updates == _FIRST_EPOCH:
            self.recording.close()
            if not self._is_last_epoch():
                self._end_epoch()
        if self.updates == self._saves_at:
            self._save()
        elif self.updates > self._saves_at and (self.updates >= _MOST_UPDATES or self.parameters.all_train(session)):
            if self._is_last_epoch():
                self._end_epoch()
            if not (self._is_last_epoch() and session.progress.is_last_batch):  # Then the fit ends by itself.
                raise Stop

    def _is_last_epoch(self) -> bool:
        return 0 <= (self.session.trainer.max_epochs or 0) <= self.session.progress.epoch + 1

    def _end_epoch(self) -> None:
        """So that the hooks of an epoch's end, and a validation, run too."""
        session, progress = self.session, self.session.progress
        if self._ends_epoch and self._epochs == 1 and not progress.is_last_batch:
            self.is_between_epochs = progress.is_last_batch = True
            progress.validation_due = session.data.is_validation_epoch()
            session.schedulers.step("epoch")

    def _save(self) -> None:
        trainer, world = self.session.trainer, self.session.strategy.mesh.world
        needed = _CHECKPOINT_FACTOR * sum(parameter.nbytes for parameter in self.session.module.parameters())
        folder = self.checkpoint.parent
        if world.any(not folder.is_dir(), "a trial's save"):
            self.why_unsaved = "default_root_dir is not a folder that all nodes share."
        elif world.any(needed > shutil.disk_usage(folder).free, "a trial's save"):
            self.why_unsaved = f"a checkpoint may take {size_text(needed)}. Set TMPDIR to a folder with that much room."
        else:
            type(trainer).save_checkpoint(trainer, self.checkpoint)
            self.next_update = NextUpdate()

    def finish(self) -> None:
        if self._batches:
            self.parameters.finish(self.session)
            self.duplicates = find_duplicates(self.session)
            self.unlogged = list(self._find_unlogged_monitors())

    def _find_unlogged_monitors(self) -> Iterator[Finding]:
        """The callbacks that would raise at the end of an epoch take no part in a trial."""
        trainer, progress = self.session.trainer, self.session.progress
        if progress.epoch == self._first_epoch or (self.session.data.validates and not progress.validations):
            return
        names = {*trainer.logged_names, *trainer.callback_metrics, "step", "epoch"}
        monitoring: list[Any] = [*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks]
        for callback in monitoring:
            if callback.monitor is not None and callback.monitor not in names:
                message = f"{type(callback).__name__} monitors {callback.monitor!r}, which one short epoch did not log."
                yield Finding("warning", message, suggest(callback.monitor, names))


@dataclasses.dataclass(eq=False)
class Resumer(Probe):
    """The second trial: the update after the save again, from the checkpoint and on the same batches."""

    unbroken: NextUpdate
    resumed: NextUpdate = dataclasses.field(default_factory=NextUpdate)
    _global_step: int = 0

    def batches(self, load: Callable[[], Iterator[RankBatch]]) -> Iterator[RankBatch]:
        limit_accumulation(self.session)
        self._global_step = self.session.trainer.global_step
        return map(partial(self.resumed.begin_batch, self.session, like=self.unbroken), load())

    def step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = training_step(*args, **kwargs)
        self.resumed.note_outputs(outputs)
        return outputs

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step != self._global_step or len(self.resumed.batches) >= _MOST_BATCHES:
            self.resumed.end(self.session)
            raise Stop


def limit_accumulation(session: Session) -> None:
    """An update of hundreds of batches would take too long, and show nothing more."""
    trainer = session.trainer
    if trainer.accumulate_grad_batches <= _MOST_ACCUMULATED:
        return
    if trainer.global_batch_size is None:
        trainer.accumulate_grad_batches = _MOST_ACCUMULATED
    elif batch_size := getattr(trainer.train_dataloader, "batch_size", None):
        trainer.global_batch_size = _MOST_ACCUMULATED * batch_size * session.strategy.mesh.data.size
