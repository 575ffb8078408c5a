"""A map-style loader's batches, split among the ranks round-robin.

Rank r of W takes the loader's batches r, r + W, and so on. Every rank reads the whole sampler, which costs only
indices, so all know without a message which ranks have a batch in each step.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from fulmen.data import sampler_state, seeding
from fulmen.data.iterable import (
    IterableSource,
    RankBatch,
    is_stateful,
    length_of,
    open_loader,
    samplers_of,
    set_epoch,
    warn_of_stale_length,
)
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.torch_private import loader_with_order

#: The sampler is read this many batches at a time, under a random state that the model cannot change.
_CHUNK_LENGTH = 128
_END: Any = object()
#: One step's batches, by rank: the number of each in the epoch, and what the sampler gave for it.
StepIndices = list[tuple[int, Any]]


def make_source(
    loader: Any, group: Group, *, split: bool, is_training: bool, same_batches: bool, seeds_loading: bool = False
) -> IterableSource:
    """A MapStyleSource if the batches follow a sampler, and otherwise an IterableSource.

    One process gets a MapStyleSource too, because that makes a resume exact.
    """
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return IterableSource(loader)
    is_distributed_already = any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader))
    must_split = split and group.size > 1 and not is_distributed_already
    if must_split:
        require_splittable(loader)
        return MapStyleSource(loader, group, is_training, same_batches, seeds_loading)
    if _iterates_as_usual(loader) and _has_length_of_sampler(loader):
        return MapStyleSource(loader, Group(), is_training, same_batches, seeds_loading, copies=group.size)
    return IterableSource(loader)


def require_splittable(loader: DataLoader[Any]) -> None:
    if not _has_length_of_sampler(loader):
        raise _cannot_split(loader)


def _has_length_of_sampler(loader: DataLoader[Any]) -> bool:
    return length_of(loader) == length_of(_index_source(loader))


def _iterates_as_usual(loader: DataLoader[Any]) -> bool:
    """A subclass with another `__iter__` may skip or add batches, so its sampler is followed only to split it."""
    iterate = type(loader).__iter__
    if iterate is DataLoader.__iter__:
        return True
    # torchdata's loader follows its sampler too, and its state_dict would lose the augmentation in its workers.
    return iterate.__module__.startswith("torchdata.") and not is_stateful(loader.dataset)


class MapStyleSource(IterableSource):
    """A map-style DataLoader. It is left as it is; a copy of it fetches this rank's batches."""

    def __init__(
        self, loader: Any, group: Group, is_training: bool, same_batches: bool, seeds_loading: bool, copies: int = 1
    ) -> None:
        """`group` shares the batches. Where each rank has a loader of its own, `copies` is their number."""
        super().__init__(loader)
        self._copies = copies
        self.group = group
        self.rank = group.rank
        self.ranks = group.size
        self._is_batched = loader.batch_sampler is not None
        self._drops_last = is_training and (loader.drop_last or getattr(loader.batch_sampler, "drop_last", False))
        self._sampler = self._index_batches()
        #: For `overfit_batches`: every epoch has the first batches, unshuffled.
        self._same_batches = same_batches
        self._rank_sampler = _RankSampler(loader, seeds_loading)
        self._rank_loader = loader_with_order(loader, self._rank_sampler)
        #: The random state from which this epoch's order was sampled, and the indices of its first batches.
        self._order_state: dict[str, Any] | None = None
        self._first_chunk: list[Any] = []
        #: The sampler's length once its epoch has begun, which may be when it works that out.
        self._length: int | None = None

    def count(self) -> int | None:
        count = length_of(self._index_batches())
        return count - count % self._kept_together if count is not None and self._drops_last else count

    @property
    def _kept_together(self) -> int:
        """With `drop_last`, an epoch has a multiple of this many batches."""
        return self.ranks

    def batches(
        self, epoch: int, start: int, stop: int | None, is_whole: bool = False, cycle: bool = False
    ) -> Iterator[RankBatch]:
        set_epoch(self.loader, epoch)
        if self._same_batches and not isinstance(self._sampler, list):
            self._sampler = list(itertools.islice(self._index_batches(shuffled=False), stop))
        saved = self._take_saved_state()
        seed, order = self._sample_order(epoch, cycle, saved)
        if is_whole and stop is not None:
            order, stop = self._up_to_length(order, max(stop, self._length or 0)), None
        order = self._skip_to_place(order, start, saved, cycle)
        numbered = enumerate(itertools.islice(order, None if stop is None else max(0, stop - self.start)), self.start)
        # The loader's workers read ahead, so they need a second iterator.
        steps_for_loader, steps = itertools.tee(self._group_into_steps(numbered))
        self._rank_sampler.begin(steps_for_loader, self.rank, seed)
        self._rank_loader.collate_fn = self.loader.collate_fn  # A hook may have changed it.
        self._rank_loader.generator = torch.Generator().manual_seed(seeding.derive_seed(seed, self.rank))
        return self._fetch(open_loader(self._rank_loader), steps, math.ceil(self.start / self.ranks))

    def endless_batches(self, epoch: int, start: int) -> Iterator[RankBatch]:
        if not self.count():
            return super().endless_batches(epoch, start)
        return self.batches(epoch, start, None, cycle=True)

    def close(self) -> None:
        del self._rank_loader

    def state_dict(self) -> dict[str, Any]:
        dataset = self._stateful_dataset()
        return {
            "drawn_from": self._order_state,
            "fingerprint": _fingerprint(self._first_chunk, self._length),
            "samples": self._samples_given * self._copies,
            "copies": self._copies,
            "samplers": sampler_state.capture(self.loader),
            "dataset": None if dataset is None else dataset.state_dict(),
        }

    def resume_epoch(self, saved: dict[str, Any]) -> None:
        self.resume_before_epoch(saved)
        self._saved_state = saved
        if saved.get("drawn_from") is None:
            self.doubts.append("the loader is of another kind than when it was saved, so its order is drawn anew")
            self._saved_state = {}

    def resume_before_epoch(self, saved: dict[str, Any]) -> None:
        sampler_state.restore(self.loader, saved.get("samplers", []))
        dataset = self._stateful_dataset()
        if dataset is not None and saved.get("dataset") is not None:
            dataset.load_state_dict(saved["dataset"])

    def _index_batches(self, shuffled: bool = True) -> Iterable[Any]:
        return _index_source(self.loader) if shuffled else _unshuffled(self.loader)

    def _random_state(self) -> dict[str, Any]:
        return {"random": rng.capture(), "samplers": sampler_state.capture(self.loader)}

    def _stateful_dataset(self) -> Any:
        return self.loader.dataset if is_stateful(self.loader.dataset) else None

    def _up_to_length(self, order: Iterator[Any], length: int) -> Iterator[Any]:
        """A sampler may be endless, and say with its length what an epoch is. So more batches are only a warning."""
        yield from itertools.islice(order, length)
        with sampler_state.keeping_generators(self.loader):
            has_more = next(order, _END) is not _END
        if has_more and self.rank == 0:
            warn_of_stale_length(self._sampler)

    def _skip_to_place(self, order: Iterator[Any], start: int, saved: dict[str, Any], cycle: bool) -> Iterator[Any]:
        """`order` from batch `start` on or, if the batches are not those that were saved, from the saved sample on."""
        is_same = not saved or (
            saved["fingerprint"] == _fingerprint(self._first_chunk, self._length)
            and saved.get("copies", self._copies) == self._copies
        )
        self.has_changed = not is_same and "samples" in saved
        if not is_same:
            place = f"{saved['samples']} samples" if self.has_changed else f"{start} batches"
            self.doubts.append(
                "the loader has another batch size, length or order than when it was saved. The epoch goes on after "
                f"its first {place}"
            )
        if self.has_changed or saved.get("by_samples"):
            # A batch sampler's own batches must stay apart, and so must the passes of a loader that starts over.
            return self._skip_samples(
                order, saved["samples"] // self._copies, None if cycle else self.loader.batch_size
            )
        self.start = start
        self._samples_given = sum(map(self._size_of, itertools.islice(order, start)))
        return order

    def _skip_samples(self, order: Iterator[Any], count: int, batch_size: int | None) -> Iterator[Any]:
        """If that cuts a batch, the rest is batched anew or, without `batch_size`, begins with a short batch."""
        self.start = 0
        self._samples_given = count
        for indices in order:
            if count == 0:
                return itertools.chain([indices], order)
            if count < self._size_of(indices):
                rest = itertools.chain([(_as_list(indices, is_batched=True) or [])[count:]], order)
                if batch_size is None:
                    return rest
                return iter(BatchSampler(itertools.chain.from_iterable(rest), batch_size, self._drops_last))
            count -= self._size_of(indices)
            self.start += 1
        return order

    def _size_of(self, indices: Any) -> int:
        is_list = type(indices) is list or (self._is_batched and isinstance(indices, Sized))
        has_samples = is_list or getattr(indices, "ndim", 0) > 0
        return len(indices) if has_samples else 1

    def _group_into_steps(self, numbered: Iterator[tuple[int, Any]]) -> Iterator[StepIndices]:
        """One batch for each rank at a time. The last step may have fewer."""
        while step := list(itertools.islice(numbered, self.ranks)):
            if len(step) == self.ranks or not self._drops_last:
                yield step

    def _fetch(self, batches: Iterator[Any], steps: Iterator[StepIndices], first_index: int) -> Iterator[RankBatch]:
        """Pair the batches that this rank's loader gives with their steps."""
        steps_with_next = itertools.pairwise(itertools.chain(steps, [[]]))
        for index, (step, next_step) in enumerate(steps_with_next, first_index):
            is_last = not next_step
            samples = sum([self._size_of(indices) for _, indices in step])
            if self.rank >= len(step):
                self._samples_given += samples
                yield RankBatch.filler(index, is_last, global_batches=len(step))
                continue
            data = next(batches, _END)
            if data is _END or (self.ranks > 1 and not self._rank_sampler.was_read):
                raise _cannot_split(self.loader)
            _, indices = step[self.rank]
            if type(indices) is not list:
                indices = _as_list(indices, self._is_batched)
            size = None if indices is None else len(indices)
            self._samples_given += samples
            yield RankBatch(data, index, indices, size, is_last, len(step))
        next(batches, None)  # This lets the loader finish, and its workers end.

    def _sample_order(self, epoch: int, cycle: bool, saved: dict[str, Any]) -> tuple[int, Iterator[Any]]:
        """The epoch's seed and order, from rank 0's random state, just as a plain loop over the loader would get."""
        state = saved.get("drawn_from") or self._random_state()
        state = self._order_state = self.group.broadcast(state, 0, "the start of an epoch")
        if self.rank == 0 and not saved:
            seed, sampler = self._start_sampler(epoch, cycle)
        else:
            # Other ranks, and a resumed run, repeat what rank 0 did, and their generators do not advance.
            with rng.isolated():
                rng.restore(state["random"])
                sampler_state.restore(self.loader, state["samplers"])
                seed, sampler = self._start_sampler(epoch, cycle)
        if self.ranks > 1:
            self._check_ranks_have_same_order()
        return seed, itertools.chain.from_iterable(_chunks(self._first_chunk, sampler, seed))

    def _start_sampler(self, epoch: int, cycle: bool) -> tuple[int, Iterator[Any]]:
        """Read the first chunk. Returns the epoch's seed, and the iterator that has the rest."""
        # A DataLoader draws its workers' seed before it reads the sampler.
        base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator))
        sampler = self._repeat_sampler() if cycle else iter(self._sampler)
        self._first_chunk = _read_chunk(sampler)
        self._length = self._measure()
        return seeding.derive_seed(epoch, base_seed), sampler

    def _repeat_sampler(self) -> Iterator[Any]:
        length = self._measure()
        while True:
            for number, indices in enumerate(self._sampler):
                if number == length and self.rank == 0:
                    warn_of_stale_length(self._sampler)
                yield indices

    def _measure(self) -> int | None:
        with rng.isolated():  # A sampler may shuffle to count its batches.
            return length_of(self._index_batches())

    def _check_ranks_have_same_order(self) -> None:
        fingerprints = self.group.gather(_fingerprint(self._first_chunk, self.count()), "the start of an epoch")
        if len(set(fingerprints)) > 1:
            raise ConfigurationError(
                "The ranks' loaders differ in length or in order, so their batches cannot be split by rank. Give the "
                "sampler and any random split the same seed on every rank (seed_everything), or, if each rank has "
                "its own share already, pass Trainer(use_distributed_sampler=False)."
            )


def _chunks(chunk: list[Any], sampler: Iterator[Any], seed: int) -> Iterator[list[Any]]:
    """The first `chunk`, and then the rest of `sampler` in chunks."""
    for number in itertools.count():
        yield chunk
        if len(chunk) < _CHUNK_LENGTH:
            return
        with rng.isolated():
            rng.seed_host(seeding.derive_seed(seed, "chunk", number))
            chunk = _read_chunk(sampler)


def _read_chunk(sampler: Iterator[Any]) -> list[Any]:
    # A batch sampler may fill one list again and again.
    return [indices[:] if type(indices) is list else indices for indices in itertools.islice(sampler, _CHUNK_LENGTH)]


class _RankSampler:
    """The sampler of the loader's copy: this rank's indices for the running epoch."""

    def __init__(self, loader: DataLoader[Any], seeds_loading: bool) -> None:
        self._loader = loader
        #: Without workers too, each batch is loaded under a seed of its own.
        self._seeds_loading = seeds_loading
        self._indices: Iterator[Any] = iter(())
        #: A subclass of DataLoader may ignore its sampler, and would then give every rank the same batches.
        self.was_read = False

    def begin(self, steps: Iterator[StepIndices], rank: int, seed: int) -> None:
        self._indices = self._local_indices(steps, rank, seed)

    def _local_indices(self, steps: Iterator[StepIndices], rank: int, seed: int) -> Iterator[Any]:
        self.was_read = True
        has_workers = self._loader.num_workers > 0
        for step in steps:
            if rank < len(step):
                number, indices = step[rank]
                if self._seeds_loading and not has_workers:
                    rng.seed_host(seeding.derive_seed(seed, number))
                yield _SeededIndices(indices, seeding.derive_seed(seed, number)) if has_workers else indices

    def __iter__(self) -> Iterator[Any]:
        return self._indices

    def __len__(self) -> int:
        return len(self._loader)


class _SeededIndices:
    """Indices that seed the worker which unpickles them, so that augmentation depends on the batch alone."""

    def __init__(self, indices: Any, seed: int) -> None:
        self.indices = indices
        self.seed = seed

    def __iter__(self) -> Iterator[Any]:
        """Workers that are threads get this object itself, without pickling."""
        return iter(self.indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self.indices, self.seed)


def _seed_worker(indices: Any, seed: int) -> Any:
    rng.seed_host(seed)
    return indices


def _index_source(loader: DataLoader[Any]) -> Iterable[Any]:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _unshuffled(loader: DataLoader[Any]) -> Iterable[Any]:
    if loader.batch_size is None or isinstance(loader.sampler, DistributedSampler):
        return _index_source(loader)
    return BatchSampler(SequentialSampler(loader.dataset), loader.batch_size, loader.drop_last)  # type: ignore[arg-type]


def _as_list(indices: Any, is_batched: bool) -> list[Any] | None:
    """Without batching, one index may stand for a whole batch, so it tells nothing about the samples."""
    if getattr(indices, "ndim", 0):
        return indices.tolist()
    return list(indices) if is_batched else None


def _fingerprint(chunk: list[Any], count: int | None) -> int:
    """A number that is the same for two loaders if they have the same length and begin with the same indices."""
    whole_numbers = []
    for indices in chunk:
        for index in _as_list(indices, is_batched=hasattr(indices, "__len__")) or [indices]:
            if hasattr(index, "__index__"):
                whole_numbers.append(int(index))
    return seeding.derive_seed(count, whole_numbers)


def _cannot_split(loader: Any) -> ConfigurationError:
    return ConfigurationError(
        f"{type(loader).__name__} does not yield one batch for each that its sampler gives, so Fulmen cannot follow "
        "or split it. Iterate over it inside an IterableDataset or a plain iterable, with its own share on each rank."
    )
