"""What the loops give to the loggers. Only the first process writes."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from torch import Tensor

from fulmen.hparams import HasHyperparameters
from fulmen.loggers.base import FolderLogger
from fulmen.loops.parts import Session
from fulmen.strategies.common.user_code import call_in_any_form

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


def write_logs(session: Session, values: dict[str, Tensor], step: int | None = None) -> None:
    """Give the loggers a row: at `step`, at a logged "step", or else at the update that it belongs to."""
    trainer = session.trainer
    if not values or not trainer.loggers or not trainer.is_global_zero:
        return
    row = {name: float(value) for name, value in values.items()}
    if step is None and "step" in row:
        step = int(row.pop("step"))
    elif step is None:
        step = session.progress.logger_step
        if trainer.state.fn == "fit" and session.updater.accumulation.micro_batches == 0:
            step = max(0, step - 1)  # The row belongs to the update that has just been counted.
        row.setdefault("epoch", trainer.current_epoch)
    for logger in trainer.loggers:
        is_threaded = isinstance(logger, FolderLogger) and logger.writes_on_a_thread
        if is_threaded:  # Wait for the last row, which has had time. This one is written while training goes on.
            logger.save()
        call_in_any_form(logger.log_metrics, metrics=row, step=step)
        if not is_threaded:
            logger.save()


def log_hyperparameters(trainer: Trainer) -> None:
    if not trainer.is_global_zero or not trainer.enable_autolog_hparams:
        return
    owners: list[HasHyperparameters | None] = [trainer.datamodule, trainer.lightning_module]
    logged = [owner.hparams_initial for owner in owners if owner is not None and owner.logs_hparams]
    for logger in trainer.loggers:
        if logged:
            logger.log_hyperparams({name: value for hparams in logged for name, value in hparams.items()})
        if hasattr(logger, "log_graph"):
            logger.log_graph(trainer.lightning_module)
        logger.save()


def resume_logs(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if trainer.is_global_zero and isinstance(logger, FolderLogger):
            logger.resume_at(trainer.progress.logger_step)


def finalize_loggers(trainer: Trainer, status: str) -> None:
    if not trainer.is_global_zero:
        return
    for logger in trainer.loggers:
        try:
            logger.finalize(status)
        except OSError as error:
            if status != "failed":
                raise
            logging.getLogger("fulmen").error("%s", error)  # Raising it would hide why the run has failed.
