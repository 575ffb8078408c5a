"""Leaving on a signal: all ranks save together, and exit with 128 plus the signal's number."""

from __future__ import annotations

import signal
import subprocess
from typing import TYPE_CHECKING

from fulmen.callbacks import ModelCheckpoint
from fulmen.loops.find_last import slurm_job
from fulmen.strategies.comm import signals
from fulmen.utilities import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.loops.run import Run


def leave_if_signalled(run: Run) -> None:
    """Every rank must call this."""
    if number := max(run.strategy.group.gather(signals.received, "a check for signals")):
        leave(run, number)


def leave(run: Run, number: int) -> None:
    trainer, path = run.trainer, None
    signals.agreed_exit_code = 128 + number
    if not trainer.fast_dev_run:
        callbacks = sorted(trainer.checkpoint_callbacks, key=lambda each: not each.save_last) or [ModelCheckpoint()]
        path = callbacks[0].save_for_restart(trainer)
        if run.saver is not None:
            run.saver.wait()
        rank_zero_info(f'{signal.Signals(number).name}: saved {path}. Go on with ckpt_path="last".')
    job = slurm_job()
    # Not on SIGTERM, which is also how a cancelled job is told to end.
    if job is not None and signal.Signals(number).name == "SIGUSR1" and trainer.is_global_zero:
        _requeue(job)
    run.strategy.group.gather(None, "leaving on a signal")
    raise signals.Interrupted(128 + number, path)


def _requeue(job: str) -> None:
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=120)
        rank_zero_info(f"Requeued job {job}.")
    except (OSError, subprocess.SubprocessError) as error:
        rank_zero_warn(f'Job {job} could not be requeued ({error}). Submit it again, with ckpt_path="last".')
