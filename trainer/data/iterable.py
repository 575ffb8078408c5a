"""One loader's batches on one rank, when the loader is any iterable, and how to find the place in it again."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fulmen.checkpoints.safe_types import to_safe_types
from fulmen.strategies.comm.signals import shield_loader_worker
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.utilities import rank_zero_warn


@dataclass(slots=True)
class RankBatch:
    """One batch for each rank, as this rank sees it. The loops call it `turn`, since `round` is taken."""

    #: This rank's batch. If it has none, the Stream puts that of rank `lender` here.
    data: Any
    index: int
    #: The samples' indices in the data set and their number, where the sampler tells them.
    indices: list[Any] | None
    size: int | None
    is_last: bool
    #: How far the round moves `Progress.position`: for a dealt loader, the number of ranks that have a batch.
    global_batches: int
    is_filler: bool = False
    #: A rank that has a batch, if another has none.
    filler_source_rank: int | None = None


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class IterableSource:
    """A loader that is not split. It is read one batch ahead, to know the last batch before it runs.

    A resume uses the `state_dict` of the loader or its data set, and otherwise reads the batches again and drops them.
    Either way, the batch that had been read ahead comes from the checkpoint.
    """

    #: The number of ranks that share the loader's batches.
    ranks = 1
    rank = 0

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        #: The batch that has been loaded and not yet given out, if there is one.
        self._ahead: list[Any] = []
        self._resumed: dict[str, Any] = {}

    def count(self) -> int | None:
        """The number of batches, over the ranks that share them."""
        return length_of(self.loader)

    def batches(self, epoch: int, start: int, stop: int | None) -> Iterator[RankBatch]:
        """The rounds that hold batches `start` to `stop`. Loading begins at once."""
        set_epoch(self.loader, epoch)
        saved, self._resumed = self._resumed, {}
        batches = self._open_at(start, saved) if start else open_loader(self.loader)
        batches = itertools.islice(batches, None if stop is None else max(0, stop - start))
        self._ahead = list(itertools.islice(batches, 1))
        return _read_ahead(self._ahead, batches, start)

    def endless_rounds(self, epoch: int, start: int) -> Iterator[RankBatch]:
        """Batch after batch, starting over when the loader ends. Stops only if this rank gets nothing from it."""

        def passes() -> Iterator[RankBatch]:
            has_batches = True
            while has_batches:
                has_batches = False
                for turn in self.batches(epoch, 0, self.count()):
                    if not turn.is_filler:
                        has_batches = True
                        yield turn

        self._resumed, rounds = {}, passes()
        _skip(rounds, start // self.ranks)
        return rounds

    def own_share(self, batches: int) -> int:
        """How many of `batches` batches this rank gets."""
        return math.ceil((batches - self.rank) / self.ranks)

    def close(self) -> None:
        """End the workers that this feed keeps. Left to the garbage collector, each would take five seconds."""

    def state_dict(self) -> dict[str, Any]:
        ahead = map_leaves(self._ahead, Tensor, Tensor.clone)  # a slice would bring its whole storage
        if to_safe_types(ahead).unsafe:
            return {}
        owner = stateful_part(self.loader)
        return {"ahead": ahead, "state": None if owner is None else owner.state_dict()}

    def resume_epoch(self, saved: dict[str, Any]) -> None:
        """The next `rounds` go on inside the epoch in which `saved` was taken."""
        self._resumed = saved

    def resume_before_epoch(self, saved: dict[str, Any]) -> None:
        """The next `rounds` are the epoch after the one in which `saved` was taken."""
        owner = stateful_part(self.loader)
        if owner is not None and saved.get("state") is not None:
            owner.load_state_dict(saved["state"])
            if owner is self.loader and isinstance(owner, DataLoader):
                open_loader(owner)  # its next pass would otherwise finish the old one
        if getattr(self.loader, "persistent_workers", False):
            not_exact("the persistent workers of a stream keep a random state that cannot be saved")

    def _open_at(self, start: int, saved: dict[str, Any]) -> Iterator[Any]:
        owner = stateful_part(self.loader)
        if saved.get("ahead") == []:  # this rank's stream had ended
            self.resume_before_epoch(saved)
            return iter(())
        if owner is not None and saved.get("state") is not None:
            owner.load_state_dict(saved["state"])
            if getattr(self.loader, "num_workers", 0):
                not_exact("a stream's state_dict does not hold the random state of its workers, if they use one")
            return itertools.chain(saved["ahead"], open_loader(self.loader))
        batches = open_loader(self.loader)
        _skip(batches, start)
        if "ahead" not in saved:
            not_exact("the stream is read again up to its place, and it cannot be checked that it is the same")
            return batches
        if not _same(list(itertools.islice(batches, 1)), saved["ahead"]):
            not_exact("read again, the stream gives other batches. Give it state_dict and load_state_dict, or a seed")
        return itertools.chain(saved["ahead"], batches)


def _read_ahead(ahead: list[Any], batches: Iterator[Any], index: int) -> Iterator[RankBatch]:
    """A batch leaves `ahead` only when the next has come, so a loader that fails leaves a place to resume from."""
    for following in batches:
        turn = RankBatch(ahead[0], index, None, None, False, 1)
        ahead[0], index = following, index + 1
        yield turn
    if ahead:
        yield RankBatch(ahead.pop(), index, None, None, True, 1)


def open_loader(loader: Any) -> Iterator[Any]:
    """`iter(loader)`, with workers that leave signals to this process."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)
    own, loader.worker_init_fn = loader.worker_init_fn, partial(shield_loader_worker, loader.worker_init_fn)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = own


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def stateful_part(loader: Any) -> Any:
    """The loader or its data set, if it can save its state. With workers, the data set here is not the one read."""
    dataset = None if getattr(loader, "num_workers", 0) else getattr(loader, "dataset", None)
    return next((each for each in (loader, dataset) if is_stateful(each)), None)


def _skip(batches: Iterator[Any], count: int) -> None:
    next(itertools.islice(batches, count, count), None)


def _same(first: Any, second: Any) -> bool:
    ours, theirs = (leaves(to_safe_types(each).value, Tensor) for each in (first, second))
    if len(first) != len(second) or [each.shape for each in ours] != [each.shape for each in theirs]:
        return False
    return all(map(torch.equal, ours, theirs)) if ours else repr(first) == repr(second)


def not_exact(reason: str) -> None:
    rank_zero_warn(f"This resume may not be exact: {reason}.")


def samplers_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(each): each for each in found if each is not None}.values())


def set_epoch(loader: Any, epoch: int) -> None:
    for sampler in samplers_of(loader):
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)
