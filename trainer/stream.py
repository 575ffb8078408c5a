"""A stage's data as rounds: in each, every rank gets one batch, or learns that it has none."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fulmen.dealing import DealtFeed, make_feed
from fulmen.feed import NO_BATCH, Feed, Item, rounds_for
from fulmen.strategies.errors import ConfigurationError
from fulmen.strategies.group import Group


@dataclass(slots=True)
class Round:
    #: This rank's batch. If it has none, the one that rank `lender` has.
    batch: Any
    index: int
    indices: list[Any] | None
    #: The number of samples, if the sampler tells it.
    size: int | None
    is_last: bool
    #: How far the round moves `Progress.position`.
    advance: int
    has_data: bool = True
    #: A rank that has a batch, if another has none.
    lender: int | None = None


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


class Stream:
    """One loader, or several whose batches come together until the longest has ended."""

    def __init__(
        self, loaders: Any, hook: str, limit: float, group: Group, *, split: bool, same_batches: bool = False
    ) -> None:
        self.loaders, self.hook, self.limit, self.group = loaders, hook, limit, group
        options = {"split": split, "is_training": hook == "train_dataloader", "same_batches": same_batches}
        self.feeds = [make_feed(loader, group, **options) for loader in flatten_loaders(loaders, hook)]
        self.is_dealt = all(isinstance(feed, DealtFeed) for feed in self.feeds)
        self.length = self.measure()

    def measure(self) -> Any:
        """The number of rounds, or infinity if it is not known. Every rank must call this."""
        stops = [self._stop(feed) for feed in self.feeds]
        own = max(
            math.inf if stop is None else rounds_for(stop, feed) for stop, feed in zip(stops, self.feeds, strict=True)
        )
        is_empty = not all(feed.count() != 0 for feed in self.feeds)
        lengths = self.group.gather(0 if is_empty else own, "measuring the data")
        self.length = max(lengths)
        if self.length == 0:
            raise self._empty()
        return self.length

    def rounds(self, epoch: int, position: int = 0, at_most: float = math.inf) -> Iterator[Round]:
        """The rounds of `epoch` from `position` on. Loading begins at once. Every rank must walk all of them."""
        size, feed = self.group.size, self.feeds[0]
        first = math.ceil(position / size)
        if _is_collection(self.loaders):
            return self._agreed(self._combined(epoch, position), first)
        stop = self._stop(feed)
        if at_most < math.inf:
            stop = min(int(at_most) * feed.ranks, stop or int(at_most) * feed.ranks)
        if feed.ranks == size:
            return self._dealt(feed.items(epoch, position, stop), first)
        return self._agreed(feed.items(epoch, first, stop), first)

    def _dealt(self, items: Iterator[Item], first: int) -> Iterator[Round]:
        """Every rank can tell by itself who has a batch."""
        index, size = first - 1, self.group.size
        for index, (batch, indices, holders, is_last) in enumerate(items, first):
            turn = Round(batch, index, indices, None if indices is None else len(indices), is_last, holders)
            yield turn if holders == size else self._lend(turn, 0)
        if index < 0:
            raise self._empty()

    def _agreed(self, items: Iterator[Item], first: int) -> Iterator[Round]:
        """Each rank has its own data, so they tell each other who has a batch."""
        for index in itertools.count(first):
            item = next(items, None)
            flags = self.group.gather(item and item.is_last, "loading a batch")
            holders = [rank for rank, is_last in enumerate(flags) if is_last is not None]
            if not holders:
                if index == 0:
                    raise self._empty()
                return
            batch, indices = (NO_BATCH, None) if item is None else item[:2]
            is_last = False not in flags
            turn = Round(batch, index, indices, None if indices is None else len(indices), is_last, self.group.size)
            yield turn if len(holders) == self.group.size else self._lend(turn, holders[0])
            if is_last:
                return

    def _lend(self, turn: Round, lender: int) -> Round:
        lent = self.group.broadcast(turn.batch, lender, "lending a batch")
        turn.has_data, turn.lender = turn.batch is not NO_BATCH, lender
        if not turn.has_data:
            turn.batch = lent
        return turn

    def _combined(self, epoch: int, position: int) -> Iterator[Item]:
        size = self.group.size
        starts = [position if feed.ranks == size else math.ceil(position / size) for feed in self.feeds]
        members = [feed.endless_items(epoch, start) for feed, start in zip(self.feeds, starts, strict=True)]
        stops = [self._stop(feed) for feed in self.feeds]
        # Each member's remaining rounds. One without a length has ended when it says so.
        left = [
            math.inf if stop is None else rounds_for(stop - start, feed)
            for feed, start, stop in zip(self.feeds, starts, stops, strict=True)
        ]

        def combine() -> Iterator[Item]:
            while max(left) > 0:
                parts = [part for member in members if (part := next(member, None)) is not None]
                if len(parts) < len(members):
                    return
                left[:] = [0 if part.is_last else count - 1 for part, count in zip(parts, left, strict=True)]
                told = [part.indices for part in parts if part.indices is not None]
                indices = list(itertools.chain(*told)) if len(told) == len(parts) else None
                yield Item(_rebuild(self.loaders, (part.batch for part in parts)), indices, 1, max(left) <= 0)

        return combine()

    def _stop(self, feed: Feed) -> int | None:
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
