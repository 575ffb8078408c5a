"""When training stops: at a limit, on request, by the clock, or on a signal."""

from __future__ import annotations

import signal
import subprocess
import time
from typing import TYPE_CHECKING, NoReturn

from fulmen.callbacks import ModelCheckpoint
from fulmen.checkpoints.saver import BackgroundSaver
from fulmen.loops.data_sources import DataSources
from fulmen.loops.find_last import slurm_job
from fulmen.strategies.comm import signals
from fulmen.strategies.comm.messages import Flag
from fulmen.utilities import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


class StopControl:
    """Makes the ranks agree on what one may have decided alone. A checkpoint has its time in `Progress.seconds`."""

    def __init__(self, trainer: Trainer, data: DataSources) -> None:
        self._trainer = trainer
        self._data = data
        #: By `time.monotonic`: when training began, counting the time before a resume, and when it last validated.
        self._started_at = 0.0
        self._validated_at = 0.0
        #: The signal that some rank has received, or 0.
        self.signal = 0
        #: `trainer.should_stop`, as all ranks last agreed on it.
        self.is_requested = False

    def start_clock(self) -> None:
        self._started_at = time.monotonic() - self._trainer.progress.seconds
        self.restart_validation_clock()

    def restart_validation_clock(self) -> None:
        self._validated_at = time.monotonic()

    def announce(self) -> None:
        """Have the next exchange, whatever it is for, tell all ranks if this one has a reason to stop or validate."""
        world = self._trainer.strategy.mesh.world
        if world.size > 1 and any(self._own_reasons()):
            world.raise_flag(Flag.STOP)

    def _own_reasons(self) -> tuple[bool, bool, int]:
        trainer, now = self._trainer, time.monotonic()
        seconds = trainer.progress.seconds = now - self._started_at
        stops = bool(trainer.should_stop) or seconds >= trainer.max_seconds
        return stops, now - self._validated_at >= trainer.val_check_seconds, signals.received

    def agree_to_stop(self, only_if_announced: bool = False) -> bool:
        """True if training is to stop now. A validation may become due by the clock. Every rank must call this."""
        trainer = self._trainer
        progress, world = trainer.progress, trainer.strategy.mesh.world
        stops, validates, self.signal = self._own_reasons()
        if only_if_announced and not world.has_seen(Flag.STOP):  # A reason that has come since waits for the next step.
            self.signal, self.is_requested = 0, False
            return False
        if world.size > 1:
            votes = world.gather_numbers([stops, validates, self.signal], "the end of a batch")
            world.lower_flag(Flag.STOP)
            stops, validates = any(vote[0] for vote in votes), any(vote[1] for vote in votes)
            self.signal = int(max(vote[2] for vote in votes))
        trainer.should_stop = self.is_requested = stops
        if validates and self._data.is_validation_epoch():
            progress.validation_due = True
        if not stops:
            return False
        return trainer.current_epoch >= (trainer.min_epochs or 0) and progress.global_step >= (trainer.min_steps or 0)

    def is_finished(self) -> bool:
        """Between epochs: whether the fit is over. Every rank must call this."""
        trainer, progress = self._trainer, self._trainer.progress
        at_limit = 0 <= trainer.max_steps <= progress.global_step or 0 <= (trainer.max_epochs or 0) <= progress.epoch
        has_no_batches = trainer.limit_train_batches == 0 or trainer.num_training_batches == 0
        return at_limit or progress.cut_short or has_no_batches or self.agree_to_stop()


def exit_if_signalled(trainer: Trainer, saver: BackgroundSaver | None) -> None:
    """Every rank must call this."""
    number = max(trainer.strategy.mesh.world.gather(signals.received, "a check for signals"))
    if number:
        save_and_exit(trainer, saver, number)


def save_and_exit(trainer: Trainer, saver: BackgroundSaver | None, number: int) -> NoReturn:
    """All ranks save together, and exit with 128 plus the signal's `number`."""
    signals.agreed_exit_code = 128 + number
    name = signal.Signals(number).name
    path = None
    if not trainer.fast_dev_run:
        callbacks = sorted(trainer.checkpoint_callbacks, key=lambda callback: not callback.save_last)
        path = (callbacks[0] if callbacks else ModelCheckpoint()).save_for_restart(trainer)
        if saver is not None:
            saver.wait()
        rank_zero_info(f'{name}: saved {path}. Go on with ckpt_path="last".')
    job = slurm_job()
    if job is not None and trainer.strategy.plugins.launcher.requeues_on(number) and trainer.is_global_zero:
        _requeue(job)
    trainer.strategy.mesh.world.gather(None, "leaving on a signal")
    raise signals.Interrupted(128 + number, path)


def _requeue(job: str) -> None:
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=120)
        rank_zero_info(f"Requeued job {job}.")
    except (OSError, subprocess.SubprocessError) as error:
        rank_zero_warn(f'Job {job} could not be requeued ({error}). Submit it again, with ckpt_path="last".')
