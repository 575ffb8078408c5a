"""Whether a checkpoint can still be saved after an exception. A save takes all processes."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from lightning_utilities.core.rank_zero import rank_zero_warn

from fulmen.strategies.comm.failures import is_lost_peer
from fulmen.strategies.common import torch_private

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

WAIT_SECONDS = 5.0


def name_meeting(trainer: Trainer) -> str:
    """When training starts, on every rank: a key in the store, under which the ranks can meet after a failure."""
    return trainer.strategy.broadcast(f"fulmen/failed/{time.time_ns()}")


def can_save(trainer: Trainer, exception: BaseException, meeting: str, wait_seconds: float = WAIT_SECONDS) -> bool:
    """True if training had started, has not diverged, and has failed at the same place on all ranks."""
    if not meeting or trainer.has_diverged or is_lost_peer(exception):
        return False
    if trainer.world_size == 1 or _all_have_failed(trainer, meeting, wait_seconds):
        return True
    rank_zero_warn("No checkpoint can be saved after this exception, because the ranks have not failed together.")
    return False


def _all_have_failed(trainer: Trainer, meeting: str, wait_seconds: float) -> bool:
    """The ranks ask the store, since a collective would wait for one that is still training."""
    world, store = trainer.strategy.mesh.world, torch_private.default_store()
    keys = [f"{meeting}/{rank}" for rank in range(world.size)]
    deadline = time.monotonic() + wait_seconds
    with suppress(RuntimeError):  # The store has gone with rank 0.
        store.set(keys[world.rank], str((trainer.progress.total_batches, world.collectives_issued)))
        while not store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        is_together = store.check(keys) and len({store.get(key) for key in keys}) == 1
        # The first answer holds for all, so a late rank cannot begin a save that another has given up.
        return store.compare_set(meeting, "", str(is_together)) == b"True"
    return False
