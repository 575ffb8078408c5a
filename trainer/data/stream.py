"""A stage's data as rounds: in each, every rank gets one batch, or learns that it has none."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from fulmen.data.iterable import IterableSource, RankBatch
from fulmen.data.map_style import MapStyleSource, make_source
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError


def flatten_loaders(loaders: Any, hook: str) -> list[Any]:
    """The loaders in a loader, or in nested lists and dicts of them. A list of batches is one loader."""
    if _is_collection(loaders):
        members = loaders.values() if isinstance(loaders, Mapping) else loaders
        return [loader for member in members for loader in flatten_loaders(member, hook)]
    if isinstance(loaders, str) or not isinstance(loaders, Iterable):
        raise ConfigurationError(
            f"{hook} gave a {type(loaders).__name__}, which is no loader. Give a DataLoader or another iterable."
        )
    return [loaders]


class BatchStream:
    """One loader, or several whose batches come together until the longest has ended."""

    def __init__(
        self, loaders: Any, hook: str, limit: float, group: Group, *, split: bool, same_batches: bool = False
    ) -> None:
        self.loaders, self.hook, self.limit, self.group = loaders, hook, limit, group
        options = {"split": split, "is_training": hook == "train_dataloader", "same_batches": same_batches}
        self.sources = [make_source(loader, group, **options) for loader in flatten_loaders(loaders, hook)]
        self.is_split = all(isinstance(feed, MapStyleSource) for feed in self.sources)
        self.length = self.measure()

    def measure(self) -> Any:
        """The number of rounds, or infinity if it is not known. Every rank must call this."""
        own = max(self._rounds_from(0, feed) for feed in self.sources)
        is_empty = any(feed.count() == 0 for feed in self.sources)
        self.length = max(self.group.gather(0 if is_empty else own, "measuring the data"))
        if self.length == 0:
            raise self._empty()
        return self.length

    def batches(self, epoch: int, position: int = 0, at_most: float = math.inf) -> Iterator[RankBatch]:
        """The rounds of `epoch` from `position` on. Loading begins at once. Every rank must walk all of them."""
        feed, first = self.sources[0], math.ceil(position / self.group.size)
        if _is_collection(self.loaders):
            return self._agreed(self._combined(epoch, position), first)
        stop = self._stop(feed)
        if at_most < math.inf:
            most = int(at_most) * feed.ranks
            stop = most if stop is None else min(stop, most)
        rounds = feed.batches(epoch, self._start(feed, position), stop)
        return self._dealt(rounds, first) if feed.ranks == self.group.size else self._agreed(rounds, first)

    def _dealt(self, rounds: Iterator[RankBatch], first: int) -> Iterator[RankBatch]:
        """Every rank can tell by itself who has a batch."""
        turn, size = None, self.group.size
        for turn in rounds:
            yield turn if turn.global_batches == size else self._lend(turn, 0)
        if turn is None and first == 0:
            raise self._empty()

    def _agreed(self, rounds: Iterator[RankBatch], first: int) -> Iterator[RankBatch]:
        """Each rank has its own data, so they tell each other who has a batch."""
        size = self.group.size
        for index in itertools.count(first):
            turn = next(rounds, None) or RankBatch(
                None, index, None, None, is_last=True, global_batches=size, is_filler=True
            )
            ranks = self.group.gather((not turn.is_filler, turn.is_last), "loading a batch")
            holders = [rank for rank, (has_data, _) in enumerate(ranks) if has_data]
            if not holders:
                if index == 0:
                    raise self._empty()
                return
            turn.index, turn.global_batches, turn.is_last = index, size, all(is_last for _, is_last in ranks)
            yield turn if len(holders) == size else self._lend(turn, holders[0])
            if turn.is_last:
                return

    def _lend(self, turn: RankBatch, filler_source_rank: int) -> RankBatch:
        turn.filler_source_rank, lent = (
            filler_source_rank,
            self.group.broadcast(turn.data, filler_source_rank, "lending a batch"),
        )
        if turn.is_filler:
            turn.data = lent
        return turn

    def _combined(self, epoch: int, position: int) -> Iterator[RankBatch]:
        """A batch of each loader in every round. `_agreed` numbers them."""
        starts = [(feed, self._start(feed, position)) for feed in self.sources]
        members = [feed.endless_rounds(epoch, start) for feed, start in starts]
        # Each member's remaining rounds. One without a length has ended when it says so.
        left = [self._rounds_from(start, feed) for feed, start in starts]

        def combine() -> Iterator[RankBatch]:
            while max(left) > 0:
                parts = [part for member in members if (part := next(member, None)) is not None]
                if len(parts) < len(members):
                    return
                left[:] = [0 if part.is_last else count - 1 for part, count in zip(parts, left, strict=True)]
                told = [part.indices for part in parts if part.indices is not None]
                indices = list(itertools.chain(*told)) if len(told) == len(parts) else None
                batch = _rebuild(self.loaders, (part.data for part in parts))
                yield RankBatch(batch, 0, indices, None if indices is None else len(indices), max(left) <= 0, 1)

        return combine()

    def _rounds_from(self, start: int, feed: IterableSource) -> float:
        """How many batches this rank gets from the feed's batch `start` on. Infinite if that is not known."""
        stop = self._stop(feed)
        return math.inf if stop is None else feed.own_share(stop - start)

    def _start(self, feed: IterableSource, position: int) -> int:
        """The feed's batch at `position`, which counts the batches of all ranks."""
        return position if feed.ranks == self.group.size else math.ceil(position / self.group.size)

    def _stop(self, feed: IterableSource) -> int | None:
        """How many of the feed's batches an epoch takes."""
        count, name = feed.count(), f"limit_{self.hook.removesuffix('_dataloader')}_batches"
        if isinstance(self.limit, int):
            return self.limit * feed.ranks if count is None else min(count, self.limit * feed.ranks)
        if count is None and self.limit != 1:
            raise ConfigurationError(f"{name}={self.limit} is a fraction, but the loader has no length. Give a count.")
        if count and not int(count * self.limit):
            raise ConfigurationError(f"{name}={self.limit} leaves none of {count} batches. Give at least {1 / count}.")
        return count and int(count * self.limit)

    def _empty(self) -> ConfigurationError:
        return ConfigurationError(
            f"{self.hook} gives no batches. Check that the data set is not empty, that drop_last=True leaves a whole "
            f"batch for each of the {self.group.size} process(es), and that it is no generator that is used up."
        )


def _is_collection(value: Any) -> bool:
    if not isinstance(value, list | tuple | Mapping) or not value:
        return False
    members = value.values() if isinstance(value, Mapping) else value
    return all(_is_collection(member) or _is_loader(member) for member in members)


def _is_loader(value: Any) -> bool:
    """Whether `value`, found inside a list or a dict, is a loader rather than a batch or a part of one."""
    is_data = isinstance(value, list | tuple | Mapping | Tensor | str | bytes) or hasattr(value, "__array__")
    return isinstance(value, Iterable) and not is_data and not hasattr(value, "to")


def _rebuild(loaders: Any, batches: Iterator[Any]) -> Any:
    if not _is_collection(loaders):
        return next(batches)
    if isinstance(loaders, Mapping):
        return {key: _rebuild(member, batches) for key, member in loaders.items()}
    members = [_rebuild(member, batches) for member in loaders]
    return members if isinstance(loaders, list) else tuple(members)
