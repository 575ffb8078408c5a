"""A map-style loader's batches, dealt out like cards.

Rank r of W takes the loader's own batches r, r + W, and so on. Every rank walks the whole order, which costs indices
only, so all know without talking who has a batch in each round.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from fulmen.data import sampler_state, seeding
from fulmen.data.iterable import (
    IterableSource,
    RankBatch,
    is_stateful,
    length_of,
    not_exact,
    open_loader,
    samplers_of,
    set_epoch,
)
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.torch_private import loader_with_order

#: The sampler is read this many batches at a time, under a random state that does not depend on the model's draws.
_CHUNK = 128
_END: Any = object()
#: One round's batches, by rank: the number of each in the epoch, and what the sampler gave for it.
StepIndices = list[tuple[int, Any]]


def make_source(loader: Any, group: Group, *, split: bool, is_training: bool, same_batches: bool) -> IterableSource:
    """A DealtFeed if the batches follow a sampler, on one process too, for that makes a resume exact. Else a Feed."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return IterableSource(loader)
    splits = split and group.size > 1 and not any(isinstance(each, DistributedSampler) for each in samplers_of(loader))
    # A subclass that iterates in its own way may skip or add batches, so it is followed only where it must be.
    is_plain = type(loader).__iter__ is DataLoader.__iter__
    # torchdata's loader is as faithful, and its own state would lose the augmentation in its workers.
    is_plain |= type(loader).__iter__.__module__.startswith("torchdata.") and not is_stateful(loader.dataset)
    if (is_plain or splits) and length_of(loader) == length_of(_index_source(loader)):
        return MapStyleSource(loader, group if splits else Group(), is_training, same_batches)
    if splits:
        raise _cannot_deal(loader)
    return IterableSource(loader)


class MapStyleSource(IterableSource):
    """A map-style DataLoader. It is left as it is; a copy of it fetches this rank's batches."""

    def __init__(self, loader: DataLoader[Any], group: Group, is_training: bool, same_batches: bool) -> None:
        super().__init__(loader)
        self.group, self.rank, self.ranks = group, group.rank, group.size
        self._is_batched = loader.batch_sampler is not None
        self._drops_last = is_training and (loader.drop_last or getattr(loader.batch_sampler, "drop_last", False))
        self._source: Iterable[Any] = _index_source(loader)
        #: For `overfit_batches`: every epoch has the first batches, unshuffled.
        self._same_batches = same_batches
        self._order = _Order(loader)
        self._copy = loader_with_order(loader, self._order)
        #: The random state from which this epoch's order was drawn, and the first batches that it gave.
        self._drawn_from: dict[str, Any] | None = None
        self._first: list[Any] = []

    def count(self) -> int | None:
        count = length_of(_index_source(self.loader))
        return count - count % self.ranks if count is not None and self._drops_last else count

    def batches(self, epoch: int, start: int, stop: int | None, cycle: bool = False) -> Iterator[RankBatch]:
        set_epoch(self.loader, epoch)
        if self._same_batches and not isinstance(self._source, list):
            self._source = list(itertools.islice(_unshuffled(self.loader), stop))
        seed, order = self._draw(epoch, cycle)
        numbered = enumerate(itertools.islice(order, start, stop), start)
        hands: Iterator[StepIndices] = iter(lambda: list(itertools.islice(numbered, self.ranks)), [])
        if self._drops_last:
            hands = (hand for hand in hands if len(hand) == self.ranks)
        for_loader, for_rounds = itertools.tee(hands)  # the loader's workers read ahead
        self._order.begin(for_loader, self.rank, seed)
        self._copy.collate_fn = self.loader.collate_fn  # a hook may have changed it
        self._copy.generator = torch.Generator().manual_seed(seeding.derive_seed(seed, self.rank))
        return self._fetch(open_loader(self._copy), for_rounds, math.ceil(start / self.ranks))

    def endless_rounds(self, epoch: int, start: int) -> Iterator[RankBatch]:
        if not self.count():
            return super().endless_rounds(epoch, start)
        return self.batches(epoch, start, None, cycle=True)

    def close(self) -> None:
        del self._copy

    def state_dict(self) -> dict[str, Any]:
        dataset = self._stateful_dataset()
        return {
            "drawn_from": self._drawn_from,
            "fingerprint": _fingerprint(self._first, length_of(self.loader)),
            "samplers": sampler_state.capture(self.loader),
            "dataset": None if dataset is None else dataset.state_dict(),
        }

    def resume_epoch(self, saved: dict[str, Any]) -> None:
        self.resume_before_epoch(saved)
        self._resumed = saved
        if saved.get("drawn_from") is None:
            not_exact("the loader is of another kind than when it was saved, so its order is drawn anew")
            self._resumed = {}

    def resume_before_epoch(self, saved: dict[str, Any]) -> None:
        sampler_state.restore(self.loader, saved.get("samplers", []))
        dataset = self._stateful_dataset()
        if dataset is not None and saved.get("dataset") is not None:
            dataset.load_state_dict(saved["dataset"])

    def _random_state(self) -> dict[str, Any]:
        return {"random": rng.capture(), "samplers": sampler_state.capture(self.loader)}

    def _stateful_dataset(self) -> Any:
        return self.loader.dataset if is_stateful(self.loader.dataset) else None

    def _fetch(self, batches: Iterator[Any], hands: Iterator[StepIndices], first: int) -> Iterator[RankBatch]:
        for index, (hand, following) in enumerate(itertools.pairwise(itertools.chain(hands, [[]])), first):
            holders, is_last = len(hand), not following
            if holders <= self.rank:
                yield RankBatch(None, index, None, None, is_last, holders, is_filler=True)
                continue
            batch = next(batches, _END)
            if batch is _END or (self.ranks > 1 and not self._order.was_read):
                raise _cannot_deal(self.loader)
            indices = hand[self.rank][1]
            if type(indices) is not list:
                indices = _as_list(indices, self._is_batched)
            yield RankBatch(batch, index, indices, None if indices is None else len(indices), is_last, holders)
        next(batches, None)  # lets the loader finish, and its workers end

    def _draw(self, epoch: int, cycle: bool) -> tuple[int, Iterator[Any]]:
        """The epoch's seed and order, drawn from rank 0's random state just as a plain loop over the loader would."""
        saved, self._resumed = self._resumed, {}
        is_own_draw = self.rank == 0 and not saved
        state = saved.get("drawn_from") or self._random_state()
        state = self._drawn_from = self.group.broadcast(state, 0, "the start of an epoch")
        with nullcontext() if is_own_draw else rng.isolated():
            if not is_own_draw:
                rng.restore(state["random"])
                sampler_state.restore(self.loader, state["samplers"])
            # A DataLoader draws its workers' seed before it reads the sampler.
            base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator))
            seed = seeding.derive_seed(epoch, base_seed)
            source = itertools.chain.from_iterable(itertools.repeat(self._source)) if cycle else iter(self._source)
            first = self._first = _read_chunk(source)
        if saved and saved["fingerprint"] != _fingerprint(first, length_of(self.loader)):
            not_exact("the loader gives other batches than when it was saved. Keep its data, batch size and sampler")
        own = _fingerprint(first, self.count()) if self.ranks > 1 else None
        if len(set(self.group.gather(own, "the start of an epoch"))) > 1:
            raise ConfigurationError(
                "The ranks' loaders differ in length or in order, so their batches cannot be dealt out. Give the "
                "sampler and any random split the same seed on every rank (seed_everything), or, if each rank has "
                "its own share already, pass Trainer(use_distributed_sampler=False)."
            )
        return seed, itertools.chain.from_iterable(_chunks(first, source, seed))


def _chunks(chunk: list[Any], source: Iterator[Any], seed: int) -> Iterator[list[Any]]:
    """The first `chunk`, and then the rest of `source` in chunks."""
    for number in itertools.count():
        yield chunk
        if len(chunk) < _CHUNK:
            return
        with rng.isolated():
            rng.seed_host(seeding.derive_seed(seed, "chunk", number))
            chunk = _read_chunk(source)


def _read_chunk(source: Iterator[Any]) -> list[Any]:
    # A batch sampler may fill one list again and again.
    return [each[:] if type(each) is list else each for each in itertools.islice(source, _CHUNK)]


class _Order:
    """The sampler of the loader's copy: this rank's indices for the running epoch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._indices: Iterator[Any] = iter(())
        #: A subclass of DataLoader may ignore its sampler, and would then give every rank the same batches.
        self.was_read = False

    def begin(self, hands: Iterator[StepIndices], rank: int, seed: int) -> None:
        def own_indices() -> Iterator[Any]:
            self.was_read = True
            has_workers = self._loader.num_workers > 0
            for hand in hands:
                if rank < len(hand):
                    number, indices = hand[rank]
                    yield _Seeded(indices, seeding.derive_seed(seed, number)) if has_workers else indices

        self._indices = own_indices()

    def __iter__(self) -> Iterator[Any]:
        return self._indices

    def __len__(self) -> int:
        return len(self._loader)


class _Seeded:
    """Indices that seed the worker which unpickles them, so that augmentation depends on the batch alone."""

    def __init__(self, indices: Any, seed: int) -> None:
        self.indices, self.seed = indices, seed

    def __iter__(self) -> Iterator[Any]:  # for loaders whose workers are threads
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
    flat = (index for indices in chunk for index in (_as_list(indices, hasattr(indices, "__len__")) or [indices]))
    return seeding.derive_seed(count, [int(index) for index in flat if hasattr(index, "__index__")])


def _cannot_deal(loader: Any) -> ConfigurationError:
    return ConfigurationError(
        f"{type(loader).__name__} does not yield one batch for each that its sampler gives, so Fulmen cannot follow "
        "or split it. Iterate over it inside an IterableDataset or a plain iterable, with its own share on each rank."
    )
