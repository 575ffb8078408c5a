"""Ranks and loader workers that yield the same data."""

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fulmen.checks.findings import Finding
from fulmen.checks.trials.values import digest, tensors_in
from fulmen.data.iterable import IterableSource, RankBatch
from fulmen.data.map_style import MapStyleSource
from fulmen.loops.parts import Session
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError

#: So many batches are read, or two from each worker if that is more. After the time, only the workers' are.
_BATCHES = 32
_SECONDS = 3.0
_SAMPLES_OF_A_BATCH = 64
#: Fewer samples may be equal by chance.
_FEWEST_SAMPLES = 4


def find_duplicates(session: Session) -> list[Finding] | None:
    """Read the start of each training loader again. None if there is one reader only. Every rank must call this."""
    ranks, findings, has_compared = session.strategy.mesh.data, [], False
    sources = session.data.training().sources
    for number, source in enumerate(sources):
        name = "the training loader" if len(sources) == 1 else f"training loader {number}"
        workers = getattr(source.loader, "num_workers", 0)
        if ranks.size == 1 and workers < 2:
            continue
        has_compared = True
        batches = _read(source, workers)
        by_worker = [list(itertools.chain(*batches[worker::workers])) for worker in range(workers)]
        samples = list(itertools.chain(*batches))
        is_dealt = isinstance(source, MapStyleSource)
        same_workers = _first_equal_pair(by_worker, by_order=is_dealt)
        gathered = ranks.gather((samples, same_workers), "a trial's data")
        same_workers = next((pair for _, pair in gathered if pair), None)
        same_ranks = _first_equal_pair([samples for samples, _ in gathered], by_order=source.ranks > 1)
        if same_ranks:
            message = f"Ranks {same_ranks[0]} and {same_ranks[1]} get the same data from {name}."
            yields = "Give each rank its own share or seed, by trainer.strategy.mesh.data.rank."
            splits = "Leave use_distributed_sampler on, or give each rank's DistributedSampler its own rank."
            findings.append(Finding("error", message, splits if is_dealt and source.ranks == 1 else yields))
        if same_workers:
            message = f"Workers {same_workers[0]} and {same_workers[1]} of {name} yield the same data."
            remedy = "Give each worker its own share or seed, by torch.utils.data.get_worker_info()."
            findings.append(Finding("error", message, remedy))
        if not (same_ranks or same_workers):
            findings += _check_generators(session, source.loader, workers)
    return findings if has_compared else None


def _read(source: IterableSource, workers: int) -> list[list[str]]:
    """The digests of the samples, by batch. A split loader needs no exchange once it has begun."""
    deadline, batches = time.monotonic() + _SECONDS, []
    with suppress(ConfigurationError):  # The trial has used up an iterator.
        for batch in source.batches(0, 0, max(_BATCHES, 2 * workers) * source.ranks):
            batches.append([] if batch.is_filler else _samples_in(batch))
            if len(batches) >= max(4, 2 * workers) and time.monotonic() > deadline:
                break
    return batches


def _samples_in(batch: RankBatch) -> list[str]:
    tensors = [tensor for tensor in tensors_in(batch.data) if tensor.dim()]
    if not tensors or any(len(tensor) != len(tensors[0]) or tensor.layout != torch.strided for tensor in tensors):
        return [digest(batch.data)]
    return [digest([tensor[row] for tensor in tensors]) for row in range(min(len(tensors[0]), _SAMPLES_OF_A_BATCH))]


def _first_equal_pair(streams: list[list[str]], by_order: bool) -> tuple[int, int] | None:
    """Two streams with the same samples in the same order or, unless `by_order`, with mostly the same ones."""
    for (first, ours), (second, theirs) in itertools.combinations(enumerate(streams[:64]), 2):
        count = min(len(ours), len(theirs))
        if count >= _FEWEST_SAMPLES // 2 and ours[:count] == theirs[:count] and len(set(ours[:count])) > 1:
            return first, second
        # Where samples repeat within one stream, as simple ones do, they do so between streams too.
        are_distinct = count >= 2 * _FEWEST_SAMPLES and len(set(ours)) > 0.9 * len(ours)
        if not by_order and are_distinct and len(set(ours) & set(theirs)) > count / 2:
            return first, second
    return None


def _check_generators(session: Session, loader: Any, workers: int) -> Iterator[Finding]:
    """A data set's own generator is copied into each worker, which then all draw the same augmentation."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or loader.worker_init_fn:
        return
    dataset = loader.dataset
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # a Subset
        dataset = dataset.dataset
    generators = {
        name: value for name, value in getattr(dataset, "__dict__", {}).items() if rng.state_of(value) is not None
    }
    before = {name: digest(generator) for name, generator in generators.items()}
    with suppress(Exception):  # Its keys need not be numbers.
        dataset[0] if generators else None
    drawn = [name for name in generators if digest(generators[name]) != before[name]]
    by_rank = session.strategy.mesh.data.gather(before, "a trial's generators")
    for name in drawn:
        if workers > 1 or (len(by_rank) > 1 and by_rank[0].get(name) == by_rank[1].get(name)):
            yield Finding(
                "warning",
                f"Every {'worker' if workers > 1 else 'rank'} has a copy of the generator "
                f"{type(dataset).__name__}.{name}, so they all draw the same numbers.",
                "Draw from the global generators of torch, NumPy or Python, which are seeded apart.",
            )
