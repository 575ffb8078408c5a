"""`log_model`: when a logger uploads which of the checkpoints."""

from __future__ import annotations

import os
from abc import abstractmethod
from typing import TYPE_CHECKING, Literal

from lightning_utilities.core.rank_zero import rank_zero_only

from fulmen.checkpoints import storage
from fulmen.loggers.runs import RunLogger
from fulmen.strategies.common.errors import ConfigurationError

if TYPE_CHECKING:
    from fulmen.callbacks import ModelCheckpoint


class UploadingLogger(RunLogger):
    """`log_model=True` uploads the kept checkpoints when the run ends, and "all" each one when it is saved."""

    def __init__(self, log_model: Literal["all"] | bool) -> None:
        if log_model not in (True, False, "all"):
            raise ConfigurationError(f"log_model={log_model!r} is not valid. Give True, False or 'all'.")
        self._log_model = log_model
        self._checkpointers: list[ModelCheckpoint] = []
        self._uploaded: set[tuple[str, float]] = set()

    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:
        if self._log_model and checkpoint_callback not in self._checkpointers:
            self._checkpointers.append(checkpoint_callback)
        if self._log_model == "all" or (self._log_model and checkpoint_callback.save_top_k == -1):
            self._scan_and_log_checkpoints(checkpoint_callback)

    @abstractmethod
    def _send(self, path: str, score: float | None, aliases: list[str], callback: ModelCheckpoint) -> None:
        """Upload one checkpoint, which is a file or a folder."""

    @rank_zero_only
    def _scan_and_log_checkpoints(self, callback: ModelCheckpoint) -> None:
        """It has Lightning's name, because subclasses override it."""
        scores = {callback.last_model_path: None, callback.best_model_path: None, **callback.best_k_models}
        # A file that is still being written in the background is uploaded at the next save, or at the end.
        stored = {path: storage.resolve(path) for path in scores if path}
        files = sorted((_written_at(file), path) for path, file in stored.items() if _is_written(file))
        for written, path in files:
            if (path, written) not in self._uploaded:
                score = None if (value := scores[path]) is None else float(value)
                self._send(
                    path, score, ["latest", "best"] if path == callback.best_model_path else ["latest"], callback
                )
                self._uploaded.add((path, written))


def _is_written(checkpoint: storage.StoragePath) -> bool:
    return checkpoint.is_whole() if storage.is_remote(checkpoint.path) else os.path.exists(checkpoint.path)


def _written_at(checkpoint: storage.StoragePath) -> float:
    """A link counts as its target, since `last.ckpt` may be one."""
    return checkpoint.modified() if storage.is_remote(checkpoint.path) else os.path.getmtime(checkpoint.path)
