"""The random streams of a run that began on another number of ranks.

An epoch's order comes from rank 0's stream, which dropout and augmentation advance too. So the order stays only if
that stream advances by just the batches that rank 0 would have run: 0, W, 2W and so on, if the run began on W ranks.
Each batch therefore draws from a stream of the rank that would have run it. Where another rank runs one of rank 0's
batches, it counts the draws, and rank 0 skips as many before the next epoch.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from fulmen.data import seeding
from fulmen.data.draw_counts import DrawCounts, count_draws, skip_draws
from fulmen.data.iterable import RankBatch, not_exact
from fulmen.progress import Progress
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common import rng


class RankStreams:
    """This rank's streams, by the rank that each stands for. Outside batches, the global generators hold its own."""

    def __init__(self, first_ranks: int, saved: list[dict[str, Any]], group: Group, device: torch.device) -> None:
        """The run began on `first_ranks` ranks. `saved` has each saved rank's `local_state_dict`."""
        self.first_ranks = first_ranks
        self._group = group
        self._device = device
        #: The stream that the global generators hold, and the others.
        self._active = group.rank
        self._idle = _streams_for(group, first_ranks, saved)
        #: What the global generators are to hold when training goes on, if the checkpoint has it.
        self.own_state = self._idle.pop(group.rank, None)
        #: What rank 0 is still to skip for this rank's batches, or None if they cannot be counted.
        self._owed = _total([local.get("owed_draws", {}) for local in saved[group.rank :: group.size]])
        #: The state before the running batch, if its draws are counted.
        self._counted_from: rng.RandomState | None = None

    def follow(self, batches: Iterator[RankBatch], progress: Progress) -> Iterator[RankBatch]:
        """From its loading until the next one's, each batch has the stream of the rank that would have run it."""
        while True:
            self._switch((progress.position + self._group.rank) % self.first_ranks)
            if self._active == 0 and self._group.rank > 0:
                self._counted_from = rng.capture()
            batch = next(batches, None)
            if batch is None or batch.is_filler:
                self._counted_from = None
            if batch is None:
                return
            yield batch

    def leave_batches(self, ends_epoch: bool) -> None:
        """Go back to this rank's own stream. Every rank must call this."""
        self._switch(self._group.rank)
        if not ends_epoch:
            return
        owed = _total(self._group.gather(self._owed, "the end of an epoch"))
        self._owed = None if owed is None else {}
        if owed is None:
            not_exact(
                "the number of processes has changed, and the random draws of a batch cannot be counted, as when it "
                "sets a seed. Later epochs may have another order, unless the loader has a generator of its own"
            )
        elif self._group.rank == 0:
            skip_draws(owed)

    def local_state_dict(self, active_state: rng.RandomState) -> dict[str, Any]:
        streams = {**self._idle, self._active: active_state}
        own_state = streams.pop(self._group.rank)
        return {"random": own_state, "other_streams": streams, "owed_draws": self._owed_at(active_state)}

    def _owed_at(self, active_state: rng.RandomState) -> DrawCounts | None:
        if self._counted_from is None or self._owed is None:
            return self._owed
        return _total([self._owed, count_draws(self._counted_from, active_state)])

    def _switch(self, rank: int) -> None:
        if rank == self._active and self._counted_from is None:
            return
        state = self._idle[self._active] = rng.capture(self._device)
        self._owed = self._owed_at(state)
        self._counted_from = None
        if rank in self._idle:
            rng.restore(self._idle.pop(rank), self._device)
        else:
            seeding.branch_from(self._idle[self._group.rank], self._group.rank, rank)
        self._active = rank


def _streams_for(group: Group, first_ranks: int, saved: list[dict[str, Any]]) -> dict[int, rng.RandomState]:
    """The saved streams that this rank takes over. Rank r of W ranks keeps those of the ranks r, r + W and so on."""
    held = [{**local.get("other_streams", {}), rank: local["random"]} for rank, local in enumerate(saved)]
    if len(saved) == group.size:
        return held[group.rank]
    ranks = range(group.rank, max(first_ranks, len(saved)), group.size)
    return {rank: held[rank % len(saved)][rank] for rank in ranks if rank in held[rank % len(saved)]}


def _total(counts: list[DrawCounts | None]) -> DrawCounts | None:
    total: Counter[str] = Counter()
    for rank_counts in counts:
        if rank_counts is None:
            return None
        total.update(rank_counts)
    return dict(total)
