"""Measures how long each stage takes, and stops training after a duration."""

from __future__ import annotations

import time
from datetime import timedelta
from enum import Enum
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.durations import Duration, seconds
from fulmen.strategies.common.errors import rank_zero_info, require_choice

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

_STAGES = ("train", "sanity_check", "validate", "test", "predict")


class Interval(str, Enum):
    """When a Timer looks at the clock."""

    step = "step"
    epoch = "epoch"


class Timer(Callback):
    """Ends training after the batch, or the epoch, in which `duration` has passed. A resumed run keeps counting.

    Several ranks may take one more step, since the stop travels with that step's exchange.
    `stage` is "train", "validate", "test" or "predict". Training includes its validation passes.
    """

    def __init__(self, duration: Duration | None = None, interval: str = "step", verbose: bool = True) -> None:
        require_choice("interval", interval, ("step", "epoch"))
        self._duration = None if duration is None else seconds("duration", duration)
        self._interval = interval
        self._verbose = verbose
        self._start_time: dict[str, float | None] = dict.fromkeys(_STAGES)
        self._end_time: dict[str, float | None] = dict.fromkeys(_STAGES)
        #: The training time of the run that this one has resumed.
        self._offset = 0.0

    def start_time(self, stage: str = "train") -> float | None:
        """By `time.monotonic`, when the stage last began."""
        return self._start_time[_name_of(stage)]

    def end_time(self, stage: str = "train") -> float | None:
        return self._end_time[_name_of(stage)]

    def time_elapsed(self, stage: str = "train") -> float:
        start, end = self.start_time(stage), self.end_time(stage)
        running = 0.0 if start is None else (time.monotonic() if end is None else end) - start
        return running + (self._offset if stage == "train" else 0.0)

    def time_remaining(self, stage: str = "train") -> float | None:
        return None if self._duration is None else self._duration - self.time_elapsed(stage)

    def _start(self, trainer: Trainer, pl_module: Module) -> None:
        stage = _name_of(trainer.state.stage)
        self._start_time[stage] = time.monotonic()
        self._end_time[stage] = None

    def _end(self, trainer: Trainer, pl_module: Module) -> None:
        self._end_time[_name_of(trainer.state.stage)] = time.monotonic()

    on_train_start = on_validation_start = on_test_start = on_predict_start = _start
    on_train_end = on_validation_end = on_test_end = on_predict_end = _end

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start_time["train"] = None
        if not trainer.is_resumed:
            self._offset = 0.0
        self._check_time_remaining(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._interval == "step":
            self._check_time_remaining(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._interval == "epoch":
            self._check_time_remaining(trainer)

    def _check_time_remaining(self, trainer: Trainer) -> None:
        """The loop makes the ranks agree on a stop, so one clock is enough."""
        if self._duration is not None and not trainer.should_stop and self.time_elapsed() >= self._duration:
            trainer.should_stop = True
            if self._verbose:
                rank_zero_info(f"Training stops after {timedelta(seconds=round(self.time_elapsed()))}: time is up.")

    def state_dict(self) -> dict[str, Any]:
        return {"time_elapsed": {stage: self.time_elapsed(stage) for stage in _STAGES}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._offset = state_dict.get("time_elapsed", {}).get("train", 0.0)
        # The stored time includes whatever this object has measured.
        is_running = self.start_time() is not None and self.end_time() is None
        self._start_time["train"] = time.monotonic() if is_running else None


def _name_of(stage: Any) -> str:
    name = getattr(stage, "value", stage)
    require_choice("stage", name, _STAGES)
    return name
