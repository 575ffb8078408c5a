"""The base class of the callbacks that save checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fulmen.callbacks.base import Callback

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


class Checkpoint(Callback):
    """A subclass takes the place of the default ModelCheckpoint, and is called after the other callbacks."""

    def path_to_resume(self, trainer: Trainer) -> str | None:
        """The checkpoint that a fit without a `ckpt_path` goes on from, if any. Rank 0's answer counts."""
        return None
