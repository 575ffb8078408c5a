"""One loader's batches as one rank sees them.

A map-style loader is dealt out like cards: rank r of W takes the loader's own batches r, r + W, and so on. Every rank
walks the whole order, which costs indices only, so all know without talking who has a batch in each round.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from fulmen import randomness
from fulmen.feed import NO_BATCH, Feed, Item, is_stateful, length_of, not_exact, open_loader, samplers_of, set_epoch
from fulmen.strategies.errors import ConfigurationError
from fulmen.strategies.group import Group
from fulmen.strategies.torch_private import loader_with_order

#: The sampler is read this many batches at a time, under a random state that does not depend on the model's draws.
_CHUNK = 128


def make_feed(loader: Any, group: Group, *, split: bool, is_training: bool, same_batches: bool) -> Feed:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return Feed(loader)
    splits = split and group.size > 1 and not any(isinstance(each, DistributedSampler) for each in samplers_of(loader))
    # A subclass that iterates in its own way may skip or add batches, so it is followed only where it must be.
    is_plain = type(loader).__iter__ is DataLoader.__iter__
    # torchdata's loader is as faithful, and its own state would lose the augmentation in its workers.
    is_plain |= type(loader).__iter__.__module__.startswith("torchdata.") and not is_stateful(loader.dataset)
    if (is_plain or splits) and length_of(loader) == length_of(_index_source(loader)):
        return DealtFeed(loader, group if splits else Group(), is_training, same_batches)
    if splits:
        raise _cannot_deal(loader)
    return Feed(loader)


class DealtFeed(Feed):
    """A map-style DataLoader. It is left as it is; a copy of it fetches this rank's batches."""

    def __init__(self, loader: DataLoader[Any], group: Group, is_training: bool, same_batches: bool) -> None:
        super().__init__(loader)
        self.group, self.rank, self.ranks = group, group.rank, group.size
        self._is_batched = loader.batch_sampler is not None
        self._drops_last = is_training and (loader.drop_last or getattr(loader.batch_sampler, "drop_last", False))
        self._source: Iterable[Any] = _index_source(loader)
        self._same_batches = same_batches
        self._order = _Order(loader)
        self._copy = loader_with_order(loader, self._order)
        #: The random state from which this epoch's order was drawn, and the first batches that it gave.
        self._drawn_from: dict[str, Any] | None = None
        self._first: list[Any] = []

    def count(self) -> int | None:
        count = length_of(_index_source(self.loader))
        return count - count % self.ranks if count is not None and self._drops_last else count

    def items(self, epoch: int, start: int, stop: int | None, cycle: bool = False) -> Iterator[Item]:
        set_epoch(self.loader, epoch)
        if self._same_batches and not isinstance(self._source, list):
            self._source = list(itertools.islice(_unshuffled(self.loader), stop))
        seed, order = self._draw(epoch, cycle)
        numbered = enumerate(itertools.islice(order, start, stop), start)
        rounds: Iterator[list[Any]] = iter(lambda: list(itertools.islice(numbered, self.ranks)), [])
        if self._drops_last:
            rounds = (hand for hand in rounds if len(hand) == self.ranks)
        for_loader, for_items = itertools.tee(rounds)
        own = (hand[self.rank] for hand in for_loader if len(hand) > self.rank)
        self._order.begin(own, seed)
        self._copy.collate_fn = self.loader.collate_fn  # a hook may have changed it
        self._copy.generator = torch.Generator().manual_seed(randomness.derive_seed(seed, self.rank))
        return self._fetch(open_loader(self._copy), for_items)

    def endless_items(self, epoch: int, start: int) -> Iterator[Item]:
        if not self.count():
            return super().endless_items(epoch, start)
        return self.items(epoch, start, None, cycle=True)

    def close(self) -> None:
        del self._copy

    def state_dict(self) -> dict[str, Any]:
        dataset = self._stateful_dataset()
        return {
            "drawn_from": self._drawn_from,
            "fingerprint": _fingerprint(self._first, length_of(self.loader)),
            "samplers": _sampler_states(self.loader),
            "dataset": None if dataset is None else dataset.state_dict(),
        }

    def resume_epoch(self, saved: dict[str, Any]) -> None:
        self.resume_before_epoch(saved)
        self._resumed = saved
        if saved.get("drawn_from") is None:
            not_exact("the loader is of another kind than when it was saved, so its order is drawn anew")
            self._resumed = {}

    def resume_before_epoch(self, saved: dict[str, Any]) -> None:
        _load_sampler_states(self.loader, saved.get("samplers", []))
        dataset = self._stateful_dataset()
        if dataset is not None and saved.get("dataset") is not None:
            dataset.load_state_dict(saved["dataset"])

    def _stateful_dataset(self) -> Any:
        return self.loader.dataset if is_stateful(self.loader.dataset) else None

    def _fetch(self, batches: Iterator[Any], rounds: Iterator[list[Any]]) -> Iterator[Item]:
        for hand, is_last in mark_last(rounds):
            if len(hand) <= self.rank:
                yield Item(NO_BATCH, None, len(hand), is_last)
                continue
            batch = next(batches, NO_BATCH)
            if batch is NO_BATCH or (self.ranks > 1 and not self._order.was_read):
                raise _cannot_deal(self.loader)
            indices = hand[self.rank][1]
            yield Item(
                batch, indices if type(indices) is list else _as_list(indices, self._is_batched), len(hand), is_last
            )
        next(batches, None)  # lets the loader finish, and its workers end

    def _draw(self, epoch: int, cycle: bool) -> tuple[int, Iterator[Any]]:
        """The epoch's seed and order, drawn from rank 0's random state just as a plain loop over the loader would."""
        saved, self._resumed = self._resumed, {}
        is_own_draw = self.rank == 0 and not saved
        state = saved.get("drawn_from") or {"random": randomness.capture(), "samplers": _sampler_states(self.loader)}
        state = self._drawn_from = self.group.broadcast(state, 0, "the start of an epoch")
        with nullcontext() if is_own_draw else randomness.isolated():
            if not is_own_draw:
                randomness.restore(state["random"])
                _load_sampler_states(self.loader, state["samplers"])
            seed = randomness.derive_seed(
                epoch, int(torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator))
            )
            source = itertools.chain.from_iterable(itertools.repeat(self._source)) if cycle else iter(self._source)
            first = self._first = self._read_chunk(source)
        if saved and saved["fingerprint"] != _fingerprint(first, length_of(self.loader)):
            not_exact("the loader gives other batches than when it was saved. Keep its data, batch size and sampler")
        if (
            self.ranks > 1
            and len(set(self.group.gather(_fingerprint(first, self.count()), "the start of an epoch"))) > 1
        ):
            raise ConfigurationError(
                "The ranks' loaders differ in length or in order, so their batches cannot be dealt out. Give the "
                "sampler and any random split the same seed on every rank (seed_everything), or, if each rank has "
                "its own share already, pass Trainer(use_distributed_sampler=False)."
            )
        return seed, self._chunks(first, source, seed)

    def _chunks(self, chunk: list[Any], source: Iterator[Any], seed: int) -> Iterator[Any]:
        for number in itertools.count():
            yield from chunk
            if len(chunk) < _CHUNK:
                return
            with randomness.isolated():
                randomness.seed_host(randomness.derive_seed(seed, "chunk", number))
                chunk = self._read_chunk(source)

    def _read_chunk(self, source: Iterator[Any]) -> list[Any]:
        # A batch sampler may fill one list again and again.
        return [each[:] if type(each) is list else each for each in itertools.islice(source, _CHUNK)]


class _Order:
    """The sampler of the loader's copy: this rank's indices for the running epoch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._indices: Iterator[Any] = iter(())
        self.was_read = False

    def begin(self, numbered: Iterator[tuple[int, Any]], seed: int) -> None:
        self._indices = self._hand_out(numbered, seed)

    def _hand_out(self, numbered: Iterator[tuple[int, Any]], seed: int) -> Iterator[Any]:
        self.was_read = True
        has_workers = self._loader.num_workers > 0
        for number, indices in numbered:
            yield _Seeded(indices, randomness.derive_seed(seed, number)) if has_workers else indices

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
    randomness.seed_host(seed)
    return indices


def mark_last(values: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    """Each value, and whether it is the last."""
    iterator = iter(values)
    current = next(iterator, NO_BATCH)
    while current is not NO_BATCH:
        following = next(iterator, NO_BATCH)
        yield current, following is NO_BATCH
        current = following


def _index_source(loader: DataLoader[Any]) -> Iterable[Any]:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _unshuffled(loader: DataLoader[Any]) -> Iterable[Any]:
    if loader.batch_size is None or isinstance(loader.sampler, DistributedSampler):
        return _index_source(loader)
    return BatchSampler(SequentialSampler(loader.dataset), loader.batch_size, loader.drop_last)  # type: ignore[arg-type]


def _sampler_parts(loader: Any) -> list[Any]:
    """What decides the order besides the global random state: the samplers' own generators, or their saved state."""
    found = [loader.generator]
    for sampler in samplers_of(loader):
        found += [sampler] if is_stateful(sampler) else getattr(sampler, "__dict__", {}).values()
    stateful = [each for each in samplers_of(loader) if is_stateful(each)]
    return [each for each in found if randomness.is_generator(each) or any(each is other for other in stateful)]


def _sampler_states(loader: Any) -> list[Any]:
    parts = _sampler_parts(loader)
    return [copy.deepcopy(each.state_dict()) if is_stateful(each) else randomness.state_of(each) for each in parts]


def _load_sampler_states(loader: Any, states: list[Any]) -> None:
    for part, state in zip(_sampler_parts(loader), states, strict=False):
        part.load_state_dict(copy.deepcopy(state)) if is_stateful(part) else randomness.set_state_of(part, state)


def _as_list(indices: Any, is_batched: bool) -> list[Any] | None:
    """Without batching, one index may stand for a whole batch, so it tells nothing about the samples."""
    if getattr(indices, "ndim", 0):
        return indices.tolist()
    return list(indices) if is_batched else None


def _fingerprint(chunk: list[Any], count: int | None) -> int:
    flat = (index for indices in chunk for index in (_as_list(indices, hasattr(indices, "__len__")) or [indices]))
    return randomness.derive_seed(count, [int(index) for index in flat if hasattr(index, "__index__")])


def _cannot_deal(loader: Any) -> ConfigurationError:
    return ConfigurationError(
        f"{type(loader).__name__} does not yield one batch for each that its sampler gives, so Fulmen cannot follow "
        "or split it. Iterate over it inside an IterableDataset or a plain iterable, with its own share on each rank."
    )
