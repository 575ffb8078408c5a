"""What `fabric.setup_dataloaders` returns."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from fulmen.data.iterable import not_exact
from fulmen.data.stream import BatchStream
from fulmen.fabric.batches import BatchTracker
from fulmen.optim.proxy import Proxy
from fulmen.strategies.comm.fillers import FillerVote
from fulmen.strategies.common import rng
from fulmen.strategies.common.tree import move_to_device


@dataclass
class _LoaderProgress:
    epochs_begun: int = 0
    #: The batches that the running pass has given on all ranks together, or 0 between passes.
    position: int = 0
    #: The position at which the next pass begins, after a checkpoint has been loaded.
    resume_at: int = 0

    def begin_pass(self) -> None:
        self.epochs_begun += 1
        self.position = self.resume_at
        self.resume_at = 0


class FabricLoader(Proxy):
    """Each pass is an epoch of the Trainer's stream. A rank out of data gets a filler only if the loop communicates."""

    _tracker: BatchTracker
    _stream: BatchStream
    _moves_batches: bool
    _progress: _LoaderProgress

    def __init__(self, loader: Any, tracker: BatchTracker, split: bool, moves_batches: bool) -> None:
        stream = BatchStream(loader, "train_dataloader", 1.0, tracker.strategy.mesh.data, split=split)
        super().__init__(loader)
        vars(self).update(_tracker=tracker, _stream=stream, _moves_batches=moves_batches, _progress=_LoaderProgress())

    def __len__(self) -> int:
        if self._stream.length == math.inf:
            raise TypeError("This loader has no length.")
        return self._stream.length

    def __iter__(self) -> Iterator[Any]:
        progress = self._progress
        strategy = self._tracker.strategy
        epoch = progress.epochs_begun
        progress.begin_pass()
        loop = self._tracker.begin_loop()
        # A resumed pass must keep the random state that the checkpoint has brought.
        with rng.isolated(strategy.device) if progress.position else nullcontext():
            batches = self._stream.batches(epoch, progress.position)
        progress.position = self._stream.position
        filler_vote = FillerVote(strategy.mesh.data, always=False, gathers_weights=bool(strategy.layout.blocks))
        try:
            for batch in batches:
                progress.position += batch.global_batches
                if filler_vote.begin(batch.is_filler, batch.filler_source_rank is not None):
                    self._tracker.begin_batch(loop, 0 if batch.is_filler else batch.size or 1)
                    yield move_to_device(batch.data, strategy.device) if self._moves_batches else batch.data
                filler_vote.end()
        finally:
            self._tracker.end_loop(loop)
            progress.position = 0

    def state_dict(self) -> dict[str, Any]:
        """The position in the data, and each rank's random state. Every rank must call this."""
        progress = self._progress
        strategy = self._tracker.strategy
        local_state = {
            "random": rng.capture(strategy.device),
            "feeds": self._stream.state_dict(),
        }
        return {
            "epoch": progress.epochs_begun - 1 if progress.position else progress.epochs_begun,
            "position": progress.position or progress.resume_at,
            "draws_alike": self._tracker.draws_alike,
            "ranks": strategy.mesh.data.gather(local_state, "fabric.save"),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        strategy = self._tracker.strategy
        group = strategy.mesh.data
        has_same_ranks = len(saved["ranks"]) == group.size
        if not (has_same_ranks or self._stream.is_split):
            not_exact("the loader is not split among the ranks, and the number of processes has changed")
        local_state = saved["ranks"][group.rank if has_same_ranks else 0]

        self._progress.epochs_begun = saved["epoch"]
        self._progress.position = 0
        self._progress.resume_at = saved["position"]
        self._stream.load_state_dict(local_state["feeds"], is_inside_epoch=saved["position"] > 0)
        rng.restore(local_state["random"], strategy.device)
        self._tracker.draws_alike = saved["draws_alike"] or not has_same_ranks
