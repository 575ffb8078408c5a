"""A training loader whose batches make updates of a fixed number of samples, on any number of ranks.

An update is the loader's next `per_update` batches. The ranks take them in steps of one batch each, and no step reaches
into the next update. With 4 batches to an update, 3 ranks run the steps (0, 1, 2), (3), (4, 5, 6), (7) and so on.
"""

import hashlib
import itertools
import math
import pickle
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fulmen.data.iterable import IterableSource, RankBatch, samplers_of
from fulmen.data.map_style import MapStyleSource, StepIndices, require_splittable
from fulmen.data.seeding import derive_seed
from fulmen.data.stream import BatchStream, flatten_loaders
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError

#: At most so many elements of each tensor tell whether two batches are the same.
_COMPARED = 2**16


class GlobalBatchSource(IterableSource):
    """How batches are counted into updates and steps. Its subclasses fetch them."""

    batch_size: int
    global_batch_size = 0
    #: An update may end with a short batch.
    _can_cut = False

    def resize(self, global_batch_size: int) -> None:
        rest = global_batch_size % self.batch_size
        if rest and not self._can_cut:
            lower = global_batch_size - rest
            sizes = " or ".join(str(size) for size in (lower, lower + self.batch_size) if size)
            fitting = next(size for size in range(self.batch_size, 0, -1) if global_batch_size % size == 0)
            raise ConfigurationError(
                f"global_batch_size={global_batch_size} is no multiple of the loader's batch size, {self.batch_size}, "
                f"and the batches of a stream or a batch sampler cannot be cut. Give global_batch_size={sizes}, or a "
                f"batch size that divides it, such as {fitting}."
            )
        self.global_batch_size = global_batch_size
        self.per_update = math.ceil(global_batch_size / self.batch_size)
        self.steps_per_update = math.ceil(self.per_update / self.ranks)

    def local_count(self, global_count: int) -> int:
        """The steps that the epoch's first `global_count` batches take."""
        updates, rest = divmod(global_count, self.per_update)
        return updates * self.steps_per_update + math.ceil(rest / self.ranks)

    @property
    def samples_given(self) -> int:
        return self._samples_given

    @property
    def begins_inside_update(self) -> bool:
        """Of the last call of `batches`, before its first batch is taken."""
        is_inside_batch = self._can_cut and self._samples_given % self.global_batch_size > 0
        return is_inside_batch or self.start % self.per_update > 0


class DealtIndices(GlobalBatchSource, MapStyleSource):
    """A map-style DataLoader. Each rank loads only its own batches."""

    def __init__(self, loader: Any, group: Group, same_batches: bool) -> None:
        if any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader)):
            raise ConfigurationError(
                "global_batch_size deals out the batches itself, and those of a DistributedSampler depend on the "
                "number of processes. Remove the sampler, and give the loader shuffle=True."
            )
        self.batch_size = _batch_size_of(loader)
        require_splittable(loader)
        super().__init__(loader, group, True, same_batches, seeds_loading=True)
        self._can_cut = type(loader.batch_sampler) is BatchSampler and not isinstance(loader.sampler, BatchSampler)
        self._drops_last |= getattr(loader.sampler, "drop_last", False)
        self._drops_short_update = False

    def resize(self, global_batch_size: int) -> None:
        if global_batch_size != self.global_batch_size:
            super().resize(global_batch_size)
            self._sampler = self._index_batches()

    @property
    def _kept_together(self) -> int:
        return self.per_update

    def batches(
        self, epoch: int, start: int, stop: int | None, is_whole: bool = False, cycle: bool = False
    ) -> Iterator[RankBatch]:
        self._drops_short_update = self._drops_last and is_whole  # A limit may cut an update short.
        return super().batches(epoch, start, stop, is_whole, cycle)

    def _index_batches(self, shuffled: bool = True) -> Iterable[Any]:
        batches: Any = super()._index_batches(shuffled)
        if self.global_batch_size % self.batch_size == 0:
            return batches
        return _CutBatches(batches.sampler, self.batch_size, self.global_batch_size, self._drops_last)

    def _group_into_steps(self, numbered: Iterator[tuple[int, Any]]) -> Iterator[StepIndices]:
        wanted = self.per_update - self.start % self.per_update  # A resume may begin inside an update.
        while update := list(itertools.islice(numbered, wanted)):
            if len(update) < wanted and self._drops_short_update:
                return
            for first in range(0, len(update), self.ranks):
                yield update[first : first + self.ranks]
            wanted = self.per_update


class _CutBatches:
    """A batch sampler for updates that end with a short batch: 10 samples in batches of 4 are 4, 4 and 2."""

    def __init__(self, sampler: Any, batch_size: int, global_batch_size: int, drop_last: bool) -> None:
        self._updates = BatchSampler(sampler, global_batch_size, drop_last)
        self._batch_size = batch_size

    def __iter__(self) -> Iterator[list[Any]]:
        for update in self._updates:
            for first in range(0, len(update), self._batch_size):
                yield update[first : first + self._batch_size]

    def __len__(self) -> int:
        size, sampler = self._updates.batch_size, self._updates.sampler
        updates, rest = divmod(len(sampler), size)  # type: ignore[arg-type]
        last = 0 if self._updates.drop_last else math.ceil(rest / self._batch_size)
        return updates * math.ceil(size / self._batch_size) + last


class DealtStream(GlobalBatchSource):
    """Any other iterable. Every rank reads all of it, as one process would, and keeps its own batches.

    So all ranks are at the same place after each step, and any number of them can resume from one rank's state.
    """

    def __init__(self, loader: Any, group: Group) -> None:
        super().__init__(loader)
        self.batch_size = _batch_size_of(loader)
        self._group = group
        self.rank, self.ranks = group.rank, group.size
        self._epoch_seed = 0

    def batches(self, epoch: int, start: int, stop: int | None, is_whole: bool = False) -> Iterator[RankBatch]:
        self._epoch_seed = int(torch.empty((), dtype=torch.int64).random_())
        batches = super().batches(epoch, start, stop, is_whole)
        self._check_ranks_have_same_batch()
        return self._deal(batches)

    def _check_ranks_have_same_batch(self) -> None:
        if self.ranks > 1 and len(set(self._group.gather(digest(self._prefetched), "the start of an epoch"))) > 1:
            raise ConfigurationError(
                "global_batch_size deals out the batches of one stream, but the ranks' streams give different "
                "batches. Write it as for one process: do not split it by rank, and give any generator of its own "
                "the same seed on every rank."
            )

    def _deal(self, batches: Iterator[RankBatch]) -> Iterator[RankBatch]:
        while self._prefetched:
            first = self._batches_given
            kept = None
            for batch in itertools.islice(batches, min(self.ranks, self.per_update - first % self.per_update)):
                if batch.index == first + self.rank:
                    kept = batch
            if first == self.start > 0:  # A resume's first batch may come from the checkpoint, and so proves nothing.
                self._check_ranks_have_same_batch()
            kept = kept or RankBatch.filler(first, False, 0)
            kept.is_last, kept.global_batches = not self._prefetched, self._batches_given - first
            yield kept

    def _batch_size(self) -> int:
        return self.batch_size

    def _read(self, loader: Any, first: int = 0) -> Iterator[Any]:
        """The steps in between differ from rank to rank, so each batch is read under a seed of its own."""
        batches = super()._read(loader)

        def seeded(number: int) -> Any:
            rng.seed_host(derive_seed(self._epoch_seed, number))
            return next(batches)

        return map(seeded, itertools.count(first))

    def _open_at(self, saved: dict[str, Any]) -> Iterator[Any]:
        if saved.get("batches", self.start) != self.start:
            self.doubts.append("the stream was saved at another place than the run, so batches may be left out")
        return super()._open_at(saved)


class GlobalBatchStream(BatchStream):
    def __init__(self, loader: Any, hook: str, limit: float, group: Group, size: int, **options: Any) -> None:
        if hasattr(type(loader), "as_streams") or flatten_loaders(loader, hook)[0] is not loader:
            raise ConfigurationError(
                f"global_batch_size deals out the batches of one loader, but the training data is a "
                f"{type(loader).__name__} of loaders. Join the data sets, or use accumulate_grad_batches instead."
            )
        self.source: GlobalBatchSource
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            self.source = DealtIndices(loader, group, options["same_batches"])
        else:
            self.source = DealtStream(loader, group)
        self.source.resize(size)
        super().__init__(loader, hook, limit, group, **options)
        self.is_split = True

    def batch_count(self) -> float:
        """The loader's batches in an epoch, or infinity if that is not known."""
        stop = self._stop(self.source)
        return math.inf if stop is None else stop

    def _source_for(self, loader: Any, **options: Any) -> IterableSource:
        return self.source

    def _no_batches_error(self) -> ConfigurationError:
        return ConfigurationError(
            f"{self.hook} gives no batches. Check that the data set is not empty, that with drop_last=True it has the "
            f"{self.source.global_batch_size} samples of one global batch, and that it is no generator that is used up."
        )


def describe_sizes(size: int, batch_size: int) -> str:
    return f"global_batch_size={size} in batches of {batch_size}"


def digest(value: Any) -> bytes:
    """It is the same, in any process, for values with the same contents."""
    hashed = hashlib.blake2b()
    _ContentPickler(SimpleNamespace(write=hashed.update)).dump(value)
    return hashed.digest()


class _ContentPickler(pickle.Pickler):
    """Its output cannot be loaded."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:  # Its pickle has its address.
            sampled = value.flatten()[:: 1 + value.numel() // _COMPARED]
            return hash(tuple(sampled.nan_to_num().tolist()))
        if isinstance(value, set | frozenset):  # The order of strings differs between processes.
            return len(value)
        return "storage" if torch.is_storage(value) else None


def _batch_size_of(loader: Any) -> int:
    """The samples in a batch, as told by whatever makes the batches."""
    makers = [loader]
    if isinstance(loader, DataLoader):
        makers = [loader.sampler, loader.dataset]
        if loader.batch_sampler is not None and not isinstance(loader.sampler, BatchSampler):
            makers = [loader.batch_sampler]
    for maker in makers:
        size: Any = getattr(maker, "batch_size", None)
        if hasattr(size, "__index__") and size >= 1:
            return int(size)
    raise ConfigurationError(
        "global_batch_size needs the number of samples in a batch, which the training loader does not tell. Give the "
        f"loader a batch_size, or give {type(makers[-1]).__name__} an attribute batch_size."
    )
