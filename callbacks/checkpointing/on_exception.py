"""Leaves a checkpoint behind when a fit fails, and goes on from it the next time."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from fulmen.callbacks.checkpointing.base import Checkpoint
from fulmen.callbacks.checkpointing.paths import require_writable
from fulmen.strategies.comm.failures import is_lost_peer
from fulmen.strategies.common import torch_private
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
        wait_seconds: float = 5.0,
    ) -> None:
        if not filename:
            raise ConfigurationError("filename is empty. Give a name, without the extension.")
        require_int("every_n_train_steps", every_n_train_steps, 0)
        self.dirpath = dirpath
        self.filename = filename
        self.every_n_train_steps = every_n_train_steps
        self.wait_seconds = wait_seconds
        #: A name for this fit that all ranks know. It is empty until the module and the optimizers are restored.
        self._fit_name = ""
        self._previous_step = 0

    @property
    def ckpt_path(self) -> str:
        return os.path.join(self.dirpath, self.filename + self.FILE_EXTENSION)

    def path_to_resume(self, trainer: Trainer) -> str | None:
        return self.ckpt_path if not trainer.fast_dev_run and trainer.checkpoint_exists(self.ckpt_path) else None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._fit_name = ""
        if stage == "fit" and trainer.is_global_zero:
            require_writable(trainer, os.fspath(self.dirpath))

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._previous_step = trainer.global_step
        if not trainer.fast_dev_run:
            self._fit_name = trainer.strategy.broadcast(f"fulmen/failed/{time.time_ns()}")

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        previous, self._previous_step = self._previous_step, trainer.global_step
        if (every := self.every_n_train_steps) and trainer.global_step // every > previous // every and self._fit_name:
            trainer.save_checkpoint(self.ckpt_path)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.world_size > 1 and self._fit_name:
            trainer.save_checkpoint(self.ckpt_path)

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        if not self._fit_name or trainer.has_diverged or is_lost_peer(exception):
            return
        if trainer.world_size > 1 and not self._all_ranks_have_failed(trainer):
            kept = f"{self.ckpt_path} is from earlier" if self.path_to_resume(trainer) else "there is no earlier one"
            rank_zero_warn(f"No checkpoint can be saved, because the ranks have not failed together; {kept}.")
            return
        try:
            trainer.save_checkpoint(self.ckpt_path)
        except Exception as error:  # The user must see the run's own exception.
            rank_zero_warn(f"{self.ckpt_path} could not be saved: {error!r}")
        else:
            rank_zero_info(f"Saved {self.ckpt_path} after {type(exception).__name__}.")

    def _all_ranks_have_failed(self, trainer: Trainer) -> bool:
        """At the same place. They ask the store, since a collective would wait for a rank that is still training."""
        world, store = trainer.strategy.mesh.world, torch_private.default_store()
        keys = [f"{self._fit_name}/{rank}" for rank in range(world.size)]
        deadline = time.monotonic() + self.wait_seconds
        with suppress(RuntimeError):  # The store has gone with rank 0.
            store.set(keys[world.rank], str((trainer.progress.total_batches, world.collectives_issued)))
            while not store.check(keys) and time.monotonic() < deadline:
                time.sleep(0.05)
            is_together = store.check(keys) and len({store.get(key) for key in keys}) == 1
            # The first answer holds for all, so a late rank cannot begin a save that another has given up.
            return store.compare_set(self._fit_name, "", str(is_together)) == b"True"
        return False

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._fit_name = ""
        if stage == "fit" and self.path_to_resume(trainer):
            trainer.remove_checkpoint(self.ckpt_path)
