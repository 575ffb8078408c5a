"""One loader's batches on one rank, when the loader is any iterable, and how to resume at the same batch."""

import copy
import itertools
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fulmen.checkpoints.safe_types import to_safe_types
from fulmen.data import hugging_face
from fulmen.strategies.comm.signals import shield_loader_worker
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.utilities import rank_zero_warn

#: How long a stream is read again, when its `state_dict` is a faster but inexact way to the same place.
_MAX_REPLAY_SECONDS = 60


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
    #: For a step that takes `dataloader_iter`: what it gets in place of `data`.
    iterator: Any = None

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
        #: The number of the batch at which the last call of `batches` began. A resume may have moved it.
        self.start = 0
        #: That call resumed with other batches than were saved, and so found its place by samples.
        self.has_changed = False
        #: Why a resume may not be exact. The BatchStream takes them from here, and warns for all ranks.
        self.doubts: list[str] = []
        #: The batches and the samples that this pass has given out, with those before a resume.
        self._batches_given = 0
        self._samples_given = 0
        #: The batch that has been loaded and not yet given out, if there is one.
        self._prefetched: list[Any] = []
        #: The state from a checkpoint, until the epoch that it belongs to begins.
        self._saved_state: dict[str, Any] = {}
        #: The state that the loader has loaded, until it is read: some loaders report it only from then on.
        self._unread_state: Any = None
        self._has_loaded_state = False

    def count(self) -> int | None:
        """The number of batches, over the ranks that share them."""
        return length_of(self.loader)

    def batches(self, epoch: int, start: int, stop: int | None, is_whole: bool = False) -> Iterator[RankBatch]:
        """This rank's share of the batches `start` to `stop`. Loading begins at once.

        `is_whole` says that `stop` is the loader's own length, and no limit.
        """
        set_epoch(self.loader, epoch)
        self._forget_loaded_state()
        saved = self._take_saved_state()
        self.start, self.has_changed = start, False
        self._samples_given = start * self._batch_size()
        batches = self._open_at(saved) if start else self._read(self.loader)
        if stop is not None:
            checks_length = is_whole and _can_read_ahead(self.loader)
            batches = _up_to(batches, max(0, stop - self.start), self.loader if checks_length else None)
        self.start = self._batches_given = max(0, self.start)
        self._prefetched = list(itertools.islice(batches, 1))
        return self._prefetching(self._prefetched, batches)

    def endless_batches(self, epoch: int, start: int) -> Iterator[RankBatch]:
        """Batch after batch, starting over when the loader ends. Stops only if this rank gets nothing from it."""
        saved = self._take_saved_state()
        batches = self._repeat(epoch)
        if start and saved.get("batches") and self._can_load(saved):
            self._saved_state = saved
            batches = itertools.chain(self.batches(epoch, saved["batches"], self.count()), batches)
        elif start:
            hugging_face.set_epochs(self.loader, saved.get("epochs", []))
            _skip(batches, start // self.ranks)
            self._check_replay(self._prefetched, saved)
        self.start, self.has_changed = start, False
        return batches

    def local_count(self, global_count: int) -> int:
        """How many of `global_count` batches this rank gets."""
        return math.ceil((global_count - self.rank) / self.ranks)

    def close(self) -> None:
        """End the workers that this source keeps. Left to the garbage collector, each would take five seconds."""
        self._forget_loaded_state()

    def state_dict(self) -> dict[str, Any]:
        place = {
            "batches": self._batches_given,
            "samples": self._samples_given,
            "batch_size": self._batch_size(),
            "epochs": hugging_face.epochs(self.loader),
        }
        prefetched = map_leaves(self._prefetched, Tensor, Tensor.clone)  # A slice would bring its whole storage.
        if to_safe_types(prefetched).unsafe:
            return place
        stateful = _stateful_part(self.loader)
        state = self._unread_state if stateful is None or self._unread_state is not None else stateful.state_dict()
        return {**place, "ahead": prefetched, "state": state}

    def resume_epoch(self, saved: dict[str, Any]) -> None:
        """The next call of `batches` goes on inside the epoch in which `saved` was taken."""
        self._saved_state = saved

    def resume_before_epoch(self, saved: dict[str, Any]) -> None:
        """The next call of `batches` begins the epoch after the one in which `saved` was taken."""
        hugging_face.set_epochs(self.loader, saved.get("epochs", []))
        if self._can_load(saved):
            self._load_state(saved)
            if _stateful_part(self.loader) is self.loader and isinstance(self.loader, DataLoader):
                open_loader(self.loader)  # Its next pass would otherwise finish the old one.
        elif _stateful_part(self.loader) is not None and "ahead" not in saved:
            not_exact("the checkpoint does not hold the stream's state_dict")
        if getattr(self.loader, "persistent_workers", False):
            not_exact("the persistent workers of a stream keep a random state that cannot be saved")

    def _take_saved_state(self) -> dict[str, Any]:
        saved = self._saved_state
        self._saved_state = {}
        return saved

    def _batch_size(self) -> int:
        """Where the loader does not tell it, a batch counts as one sample."""
        return (isinstance(self.loader, DataLoader) and self.loader.batch_size) or 1

    def _read(self, loader: Any, first: int = 0) -> Iterator[Any]:
        """The loader's batches, which begin with number `first` of the epoch."""
        # Many loaders are their own iterator, which any further `iter` would rewind.
        return itertools.chain(map(next, itertools.repeat(open_loader(loader))))

    def _prefetching(self, prefetched: list[Any], batches: Iterator[Any]) -> Iterator[RankBatch]:
        """A batch leaves `prefetched` only when the next has come, so that a run can resume after its loader fails."""
        size = self._batch_size()
        while prefetched:
            following = list(itertools.islice(batches, 1))
            batch = RankBatch(prefetched[0], self._batches_given, None, None, is_last=not following, global_batches=1)
            prefetched[:] = following
            del following  # Or the next batch would outlive its step.
            self._unread_state = None
            self._batches_given += 1
            self._samples_given += size
            yield batch

    def _repeat(self, epoch: int) -> Iterator[RankBatch]:
        has_batches = True
        while has_batches:
            has_batches = False
            for batch in self.batches(epoch, 0, self.count()):
                if not batch.is_filler:
                    has_batches = True
                    yield batch

    # Finding the place again

    def _open_at(self, saved: dict[str, Any]) -> Iterator[Any]:
        """The loader's batches from the saved place on. `start` becomes that place's number among them."""
        size = self._batch_size()
        saved_size = saved.get("batch_size", size)
        self.has_changed = saved_size != size
        if self.has_changed or (saved.get("by_samples") and "batch_size" in saved):
            self._samples_given = saved["samples"]
            self.start = self._samples_given // size
        if self.has_changed:
            self.doubts.append(f"the batch size was {saved_size} and is now {size}. The epoch goes on by samples")
        if saved.get("ahead") == []:  # This rank's stream had ended.
            self.resume_before_epoch(saved)
            return iter(())
        hugging_face.set_epochs(self.loader, saved.get("epochs", []))

        if not self._can_load(saved):
            first, batches = self._replay(math.inf)
            is_same = self.has_changed or self._check_replay(first, saved)
            return itertools.chain(first if is_same else saved.get("ahead", first), batches)
        if hugging_face.has_shuffle_buffer(self.loader):
            first, batches = self._replay(time.monotonic() + _MAX_REPLAY_SECONDS)
            if first and (self.has_changed or _are_equal(first, saved["ahead"])):
                return itertools.chain(first, batches)
            self.doubts.append(
                "the samples in the stream's shuffle buffer are lost, because its state_dict does not hold them, and "
                f"reading it again did not lead to the same place within {_MAX_REPLAY_SECONDS} seconds. Give "
                "shuffle a seed, or save between epochs"
            )
        elif getattr(self.loader, "num_workers", 0):
            self.doubts.append("a stream's state_dict does not hold the random state of its workers, if they use one")
        self._load_state(saved)
        self._unread_state = saved["state"]
        self._samples_given += saved_size - size  # The batch that was read ahead has the old size.
        self.start = self._samples_given // size
        return itertools.chain(saved["ahead"], self._read(self.loader, self.start + 1))

    def _replay(self, deadline: float) -> tuple[list[Any], Iterator[Any]]:
        """Read the loader up to `start`. Returns the batch there, if it comes in time, and the batches after it."""
        batches = self._read(_without_first_samples(self.loader, self._samples_given % self._batch_size()))
        for _ in itertools.islice(batches, self.start):
            if time.monotonic() > deadline:
                return [], iter(())
        return list(itertools.islice(batches, 1)), batches

    def _check_replay(self, first: list[Any], saved: dict[str, Any]) -> bool:
        """Whether the next batch is the one that the saved run had read ahead."""
        if "ahead" not in saved:
            self.doubts.append("the stream is read again up to its place, and it cannot be checked that it is the same")
        elif _are_equal(first, saved["ahead"]):
            return True
        else:
            self.doubts.append(
                "read again, the stream gives other batches. Give it state_dict and load_state_dict, or a seed"
            )
        return False

    def _can_load(self, saved: dict[str, Any]) -> bool:
        return _stateful_part(self.loader) is not None and saved.get("state") is not None

    def _load_state(self, saved: dict[str, Any]) -> None:
        _stateful_part(self.loader).load_state_dict(saved["state"])
        self._has_loaded_state = True

    def _forget_loaded_state(self) -> None:
        if self._has_loaded_state:
            hugging_face.forget_loaded_state(self.loader)
        self._has_loaded_state = False
        self._unread_state = None


def _without_first_samples(loader: Any, count: int) -> Any:
    """A copy of `loader` whose batches begin `count` samples later. Workers each read their own, and so cannot."""
    if not count or loader.num_workers or not isinstance(loader.dataset, IterableDataset):
        return loader

    def samples() -> Iterator[Any]:
        yield from itertools.islice(loader.dataset, count, None)

    clone = copy.copy(loader)
    vars(clone)["dataset"] = samples()  # A DataLoader refuses the assignment.
    return clone


def _can_read_ahead(loader: Any) -> bool:
    """Whether reading one more batch leaves no trace, because only workers that end with the pass have made it."""
    return (
        isinstance(loader, DataLoader)
        and loader.num_workers > 0
        and not (loader.persistent_workers or is_stateful(loader))
    )


def _up_to(batches: Iterator[Any], count: int, checked_loader: Any) -> Iterator[Any]:
    """The first `count` batches. With a `checked_loader`, it is a warning if there are more."""
    yield from itertools.islice(batches, count)
    if checked_loader is not None and list(itertools.islice(batches, 1)):
        warn_of_stale_length(checked_loader.dataset)


def warn_of_stale_length(owner: Any) -> None:
    """On whichever rank finds it, because each may have a loader of its own."""
    warnings.warn(
        f"{type(owner).__name__} gives more batches than its __len__ says, and the rest of each epoch is left out. "
        "Correct its __len__, or remove it. To end epochs early, use limit_train_batches and its siblings.",
        stacklevel=2,
    )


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
