"""Leaves a checkpoint behind when a fit fails, and goes on from it the next time."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from fulmen.callbacks.checkpointing.base import Checkpoint
from fulmen.callbacks.checkpointing.failure import WAIT_SECONDS, can_save, name_meeting
from fulmen.callbacks.checkpointing.paths import require_writable
from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info, require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class OnExceptionCheckpoint(Checkpoint):
    """Saves `ckpt_path` when `fit` fails. The next fit resumes it, and deletes it when it has finished.

    A save takes all processes, so it happens only if all fail within `wait_seconds`. In case one fails alone, a run on
    several also saves after each epoch, and after `every_n_train_steps` updates if that is given.
    """

    FILE_EXTENSION = ".ckpt"
    runs_last = True

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        filename: str = "on_exception",
        *,
        every_n_train_steps: int = 0,
        wait_seconds: float = WAIT_SECONDS,
    ) -> None:
        if not filename:
            raise ConfigurationError("filename is empty. Give a name, without the extension.")
        require_int("every_n_train_steps", every_n_train_steps, 0)
        self.dirpath = dirpath
        self.filename = filename
        self.every_n_train_steps = every_n_train_steps
        self.wait_seconds = wait_seconds
        #: This is empty until the module and the optimizers are restored.
        self._meeting = ""
        self._previous_step = 0

    @property
    def ckpt_path(self) -> str:
        return os.path.join(self.dirpath, self.filename + self.FILE_EXTENSION)

    def path_to_resume(self, trainer: Trainer) -> str | None:
        return self.ckpt_path if not trainer.fast_dev_run and trainer.checkpoint_exists(self.ckpt_path) else None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._meeting = ""
        if stage == "fit" and trainer.is_global_zero:
            require_writable(trainer, os.fspath(self.dirpath))

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._previous_step = trainer.global_step
        if not trainer.fast_dev_run:
            self._meeting = name_meeting(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        previous, self._previous_step = self._previous_step, trainer.global_step
        if (every := self.every_n_train_steps) and trainer.global_step // every > previous // every and self._meeting:
            trainer.save_checkpoint(self.ckpt_path)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.world_size > 1 and self._meeting:
            trainer.save_checkpoint(self.ckpt_path)

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        if not can_save(trainer, exception, self._meeting, self.wait_seconds):
            return
        try:
            trainer.save_checkpoint(self.ckpt_path)
        except Exception as error:  # The user must see the run's own exception.
            rank_zero_warn(f"{self.ckpt_path} could not be saved: {error!r}")
        else:
            rank_zero_info(f"Saved {self.ckpt_path} after {type(exception).__name__}.")

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._meeting = ""
        if stage == "fit" and self.path_to_resume(trainer):
            trainer.remove_checkpoint(self.ckpt_path)
