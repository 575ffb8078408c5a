"""One loader's batches on one rank, when the loader is any iterable, and how to resume at the same batch."""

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
    """This rank's batch in one step, and what is known of the other ranks' batches in that step."""

    #: The batch itself. A rank that has none gets that of `filler_source_rank`, as a filler.
    data: Any
    #: The number of the step in the epoch, which hooks get as `batch_idx`.
    index: int
    #: The samples' indices in the data set and their number, where the sampler tells them.
    indices: list[Any] | None
    size: int | None
    is_last: bool
    #: How far the step moves `Progress.position`: for a split loader, the number of ranks that have a batch.
    global_batches: int
    is_filler: bool = False
    #: A rank that has a batch, in a step in which another has none.
    filler_source_rank: int | None = None

    @classmethod
    def filler(cls, index: int, is_last: bool, global_batches: int) -> "RankBatch":
        """A step in which this rank has no batch. The BatchStream fills in `data`."""
        return cls(None, index, None, None, is_last, global_batches, is_filler=True)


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

    #: The number of ranks that share the loader's batches, and this rank's index among them.
    ranks = 1
    rank = 0

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        #: The batch that has been loaded and not yet given out, if there is one.
        self._prefetched: list[Any] = []
        #: The state from a checkpoint, until the epoch that it belongs to begins.
        self._saved_state: dict[str, Any] = {}

    def count(self) -> int | None:
        """The number of batches, over the ranks that share them."""
        return length_of(self.loader)

    def batches(self, epoch: int, start: int, stop: int | None) -> Iterator[RankBatch]:
        """This rank's share of the batches `start` to `stop`. Loading begins at once."""
        set_epoch(self.loader, epoch)
        saved = self._take_saved_state()
        batches = self._open_at(start, saved) if start else open_loader(self.loader)
        batches = itertools.islice(batches, None if stop is None else max(0, stop - start))
        self._prefetched = list(itertools.islice(batches, 1))
        return _prefetching(self._prefetched, batches, start)

    def endless_batches(self, epoch: int, start: int) -> Iterator[RankBatch]:
        """Batch after batch, starting over when the loader ends. Stops only if this rank gets nothing from it."""
        self._saved_state = {}
        batches = self._repeat(epoch)
        _skip(batches, start // self.ranks)
        return batches

    def local_count(self, global_count: int) -> int:
        """How many of `global_count` batches this rank gets."""
        return math.ceil((global_count - self.rank) / self.ranks)

    def close(self) -> None:
        """End the workers that this source keeps. Left to the garbage collector, each would take five seconds."""

    def state_dict(self) -> dict[str, Any]:
        prefetched = map_leaves(self._prefetched, Tensor, Tensor.clone)  # A slice would bring its whole storage.
        if to_safe_types(prefetched).unsafe:
            return {}
        stateful = _stateful_part(self.loader)
        return {"ahead": prefetched, "state": None if stateful is None else stateful.state_dict()}

    def resume_epoch(self, saved: dict[str, Any]) -> None:
        """The next call of `batches` goes on inside the epoch in which `saved` was taken."""
        self._saved_state = saved

    def resume_before_epoch(self, saved: dict[str, Any]) -> None:
        """The next call of `batches` begins the epoch after the one in which `saved` was taken."""
        stateful = _stateful_part(self.loader)
        if stateful is not None and saved.get("state") is not None:
            stateful.load_state_dict(saved["state"])
            if stateful is self.loader and isinstance(stateful, DataLoader):
                open_loader(stateful)  # Its next pass would otherwise finish the old one.
        if getattr(self.loader, "persistent_workers", False):
            not_exact("the persistent workers of a stream keep a random state that cannot be saved")

    def _take_saved_state(self) -> dict[str, Any]:
        saved = self._saved_state
        self._saved_state = {}
        return saved

    def _repeat(self, epoch: int) -> Iterator[RankBatch]:
        has_batches = True
        while has_batches:
            has_batches = False
            for batch in self.batches(epoch, 0, self.count()):
                if not batch.is_filler:
                    has_batches = True
                    yield batch

    def _open_at(self, start: int, saved: dict[str, Any]) -> Iterator[Any]:
        """The loader's batches from number `start` on."""
        stateful = _stateful_part(self.loader)
        if saved.get("ahead") == []:  # This rank's stream had ended.
            self.resume_before_epoch(saved)
            return iter(())
        if stateful is not None and saved.get("state") is not None:
            stateful.load_state_dict(saved["state"])
            if getattr(self.loader, "num_workers", 0):
                not_exact("a stream's state_dict does not hold the random state of its workers, if they use one")
            return itertools.chain(saved["ahead"], open_loader(self.loader))
        batches = open_loader(self.loader)
        _skip(batches, start)
        if "ahead" not in saved:
            not_exact("the stream is read again up to its place, and it cannot be checked that it is the same")
            return batches
        if not _are_equal(list(itertools.islice(batches, 1)), saved["ahead"]):
            not_exact("read again, the stream gives other batches. Give it state_dict and load_state_dict, or a seed")
        return itertools.chain(saved["ahead"], batches)


def _prefetching(prefetched: list[Any], batches: Iterator[Any], index: int) -> Iterator[RankBatch]:
    """A batch leaves `prefetched` only when the next has come, so that a run can resume after its loader fails."""
    for following in batches:
        batch = RankBatch(prefetched[0], index, indices=None, size=None, is_last=False, global_batches=1)
        prefetched[0] = following
        index += 1
        yield batch
    if prefetched:
        yield RankBatch(prefetched.pop(), index, indices=None, size=None, is_last=True, global_batches=1)


def open_loader(loader: Any) -> Iterator[Any]:
    """`iter(loader)`, with workers that leave signals to this process."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)
    user_init = loader.worker_init_fn
    loader.worker_init_fn = partial(shield_loader_worker, user_init)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = user_init


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def _stateful_part(loader: Any) -> Any:
    """The loader or its data set, if it can save its state. With workers, the data set here is not the one read."""
    dataset = None if getattr(loader, "num_workers", 0) else getattr(loader, "dataset", None)
    return next(filter(is_stateful, (loader, dataset)), None)


def _skip(batches: Iterator[Any], count: int) -> None:
    next(itertools.islice(batches, count, count), None)


def _are_equal(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists of batches hold the same tensors or, if they hold none, print the same."""
    first_tensors = leaves(to_safe_types(first).value, Tensor)
    second_tensors = leaves(to_safe_types(second).value, Tensor)
    if len(first) != len(second) or len(first_tensors) != len(second_tensors):
        return False
    if not first_tensors:
        return repr(first) == repr(second)
    return all(map(torch.equal, first_tensors, second_tensors))


def not_exact(reason: str) -> None:
    """Warn that the run may not go on exactly as the saved one would have."""
    rank_zero_warn(f"This resume may not be exact: {reason}.")


def samplers_of(loader: Any) -> list[Any]:
    """The loader's sampler, its batch sampler and the sampler inside that, without repeats."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


def set_epoch(loader: Any, epoch: int) -> None:
    for sampler in samplers_of(loader):
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)
