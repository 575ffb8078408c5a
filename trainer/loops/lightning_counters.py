"""A fit's progress as Lightning counts it, and back. With these counters, each resumes the other's checkpoints.

Lightning counts an epoch or a batch four times, once in each phase. The running hook tells which it has reached.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.progress import Progress

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

#: The Lightning whose checkpoint layout Fulmen writes. Lightning refuses a file that names none.
VERSION = {"pytorch-lightning_version": "2.6.6"}
_PHASES = ("ready", "started", "processed", "completed")
_GRAD_SCALER_SETTINGS = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}


def training_state(trainer: Trainer) -> dict[str, Any]:
    """The keys from which Lightning resumes. Fulmen reads its own, under "fulmen"."""
    loops = {"fit_loop": fit_loop_state(trainer), "validate_loop": {}, "test_loop": {}, "predict_loop": {}}
    if trainer.scaler is None:
        return {"loops": loops}
    return {"loops": loops, "MixedPrecision": trainer.scaler.state_dict() | _GRAD_SCALER_SETTINGS}


def fit_loop_state(trainer: Trainer) -> dict[str, Any]:
    optimizer = {"step": steps(trainer), "zero_grad": steps(trainer)}
    return {
        "epoch_progress": epochs(trainer),
        "epoch_loop.state_dict": {"_batches_that_stepped": logger_step(trainer)},
        "epoch_loop.batch_progress": batches(trainer),
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
        "epoch_loop.manual_optimization.optim_step_progress": steps(trainer),
    }


def phases(count: int, reached: str = "completed") -> dict[str, int]:
    """The counts if `count` things have begun, and the last of them has `reached` this phase."""
    last = _PHASES.index(reached)
    return {phase: count if index <= last else count - 1 for index, phase in enumerate(_PHASES)}


def batch_phase(hook: str) -> str:
    if hook.endswith("_batch_start"):
        return "ready"
    return "processed" if hook.endswith("_batch_end") else "started"


def epochs(trainer: Trainer) -> dict[str, Any]:
    progress, hook = trainer.progress, _running_hook(trainer)
    if hook == "on_train_epoch_start":
        reached = "ready"
    elif hook.startswith("on_train_epoch_end") or progress.epoch_ended:
        reached = "processed"
    elif not progress.cut_short and (progress.batches_done or _training_batch(trainer) is not None):
        reached = "started"
    else:
        return {"total": phases(trainer.current_epoch), "current": phases(trainer.current_epoch)}
    return {"total": phases(progress.epoch + 1, reached), "current": phases(progress.epoch + 1, reached)}


def batches(trainer: Trainer) -> dict[str, Any]:
    progress, batch = trainer.progress, _training_batch(trainer)
    reached = "completed" if batch is None else batch_phase(_running_hook(trainer))
    return {
        "total": phases(progress.total_batches, reached),
        "current": phases(progress.batches_done + (reached == "ready"), reached),
        "is_last_batch": progress.is_last_batch,
    }


def steps(trainer: Trainer) -> dict[str, Any]:
    total, progress, accumulate = trainer.global_step, trainer.progress, trainer.accumulate_grad_batches
    done = batches(trainer)["current"]["processed"]
    current = done // accumulate + (progress.is_last_batch and done == progress.batches_done and done % accumulate > 0)
    return {"total": {"ready": total, "completed": total}, "current": {"ready": current, "completed": current}}


def logger_step(trainer: Trainer) -> int:
    """Lightning counts a batch that has stepped only after its validation."""
    session, progress = trainer._session, trainer.progress
    if session is None or session.updater.accumulation.micro_batches:
        return progress.logger_step
    is_uncounted = session.metrics.hook == "on_train_batch_end" or session.resume.is_validating
    return progress.logger_step - (is_uncounted or progress.validation_due)


def _running_hook(trainer: Trainer) -> str:
    return "" if trainer._session is None else trainer._session.metrics.hook


def _training_batch(trainer: Trainer) -> Any:
    return trainer._session.data.batch if trainer._session is not None and trainer.training else None


def read_progress(checkpoint: dict[str, Any], ranks: int) -> Progress:
    """The counters of a checkpoint that Lightning wrote."""
    loop = checkpoint.get("loops", {}).get("fit_loop")
    step = checkpoint.get("global_step", 0)
    if loop is None:
        return Progress(checkpoint.get("epoch", 0), step, logger_step=step, epoch_ended=step > 0)
    epochs = loop["epoch_progress"]["current"]
    batches = loop["epoch_loop.batch_progress"]
    progress = Progress(epochs["processed"], step, total_batches=batches["total"]["processed"])
    progress.logger_step = loop["epoch_loop.state_dict"].get("_batches_that_stepped", step)
    if epochs["started"] > epochs["processed"]:  # Saved inside a batch or its validation, before Lightning counts it.
        progress.logger_step += 1
        progress.position = batches["current"]["processed"] * ranks
        progress.is_last_batch = batches["is_last_batch"]
    return progress
