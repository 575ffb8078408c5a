"""What a training bar counts, and how long the whole fit has still to go."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


class RunClock:
    """Follows one fit. Its pace is that since the first batch of this start, with validation and saving."""

    def __init__(self) -> None:
        #: Whether `max_steps` ends the fit, so that the bar counts steps and not the epoch's batches.
        self.counts_steps = False
        #: The batches of an epoch. For a loader without a length, those of the last one.
        self._epoch_length = math.inf
        self._batches = 0
        #: The time and the count of steps or batches, when that count first moved and when it last did.
        self._first: tuple[float, int] | None = None
        self._last = (0.0, 0)

    def begin_epoch(self, trainer: Trainer) -> None:
        if trainer.num_training_batches < math.inf:
            self._epoch_length = trainer.num_training_batches
        counts_steps = trainer.max_steps > 0 and trainer.max_steps <= self._steps_at_last_epoch(trainer)
        if counts_steps != self.counts_steps:
            self._first = None
        self.counts_steps = counts_steps
        if self._first is None:
            self._last = 0.0, self._count(trainer)

    def end_batch(self, trainer: Trainer) -> None:
        self._batches += 1
        count = self._count(trainer)
        if count != self._last[1]:
            self._last = time.monotonic(), count
            self._first = self._first or self._last
        if trainer.is_last_batch:
            self._epoch_length = trainer.progress.batches_done

    def done(self, trainer: Trainer) -> int:
        """What the bar shows. Optimizers that a module steps itself may go past `max_steps`."""
        return min(trainer.global_step, trainer.max_steps) if self.counts_steps else trainer.progress.batches_done

    def seconds_left(self, trainer: Trainer) -> float | None:
        """Until a limit of steps, epochs or time ends the fit. None if that is not known."""
        left = trainer.max_steps - trainer.global_step if self.counts_steps else self._batches_left(trainer)
        if left <= 0:
            return 0.0
        seconds = math.inf
        if self._first is not None and self._last[1] > self._first[1] and left < math.inf:
            seconds = left * (self._last[0] - self._first[0]) / (self._last[1] - self._first[1])
        seconds = min(seconds, max(0.0, _time_allowed(trainer)))
        return seconds if seconds < math.inf else None

    def _count(self, trainer: Trainer) -> int:
        return trainer.global_step if self.counts_steps else self._batches

    def _batches_left(self, trainer: Trainer) -> float:
        epochs = _epochs_left(trainer)
        return epochs * self._epoch_length - trainer.progress.batches_done if epochs > 0 else 0

    def _steps_at_last_epoch(self, trainer: Trainer) -> float:
        """`global_step` at the end of `max_epochs`."""
        batches_left, progress = self._batches_left(trainer), trainer.progress
        if batches_left == math.inf:
            return math.inf
        if trainer.lightning_module.automatic_optimization:
            accumulate = trainer.accumulate_grad_batches
            steps_left = _epochs_left(trainer) * math.ceil(self._epoch_length / accumulate)
            return progress.global_step + steps_left - progress.batches_done // accumulate
        per_batch = progress.global_step / progress.total_batches if progress.total_batches else len(trainer.optimizers)
        return progress.global_step + batches_left * per_batch


def _time_allowed(trainer: Trainer) -> float:
    """What `max_time` and the Timers leave."""
    from fulmen.callbacks.optional.timer import Timer

    timed = [callback.time_remaining() for callback in trainer.callbacks if isinstance(callback, Timer)]
    return min([trainer.max_seconds - trainer.progress.seconds, *(left for left in timed if left is not None)])


def _epochs_left(trainer: Trainer) -> float:
    """With the running one."""
    if trainer.max_epochs is None or trainer.max_epochs < 0:
        return math.inf
    return trainer.max_epochs - trainer.progress.epoch
