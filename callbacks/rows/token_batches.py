"""Shuffled batches of single tokens, from a store of any size: random small blocks fill a buffer, which is shuffled."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from fulmen.callbacks.rows.chunks import RowReader
from fulmen.callbacks.rows.masks import token_starts
from fulmen.callbacks.rows.table import RowTable
from fulmen.strategies.base import running_strategies
from fulmen.strategies.common.errors import ConfigurationError, require_int

#: A full buffer has tokens from this many places in the store.
_BLOCKS_IN_BUFFER = 256


class TokenBatches(IterableDataset[Any]):
    """Each token once an epoch, divided among a run's ranks and a loader's workers. See `Activations.token_batches`."""

    def __init__(
        self, table: RowTable, names: str | list[str], batch_size: int, buffer_bytes: int, seed: int | None
    ) -> None:
        require_int("batch_size", batch_size, 1)
        require_int("buffer_bytes", buffer_bytes, 1)
        if seed is not None:
            require_int("seed", seed, 0)
        self._names = [names] if isinstance(names, str) else names
        self._is_single = isinstance(names, str)
        self._table = table
        self._reader = RowReader(table.batches)
        self._batch_size = batch_size
        self._buffer_bytes = buffer_bytes
        self._seed = seed
        #: This process's rank and the number of ranks, for a worker that was spawned and so knows no strategy.
        self._ranks = (0, 1)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ranks": self._current_ranks()}

    def _current_ranks(self) -> tuple[int, int]:
        group = next((strategy.mesh.data for strategy in running_strategies), None)
        if group is not None:
            return group.rank, group.size
        return self._ranks if get_worker_info() else (0, 1)

    def __iter__(self) -> Iterator[Any]:
        (rank, ranks), worker = self._current_ranks(), get_worker_info()
        workers, number = (worker.num_workers, worker.id) if worker else (1, 0)
        # Like a sampler, it draws from torch's generator, which a loader also seeds anew in its workers.
        seed = int(torch.randint(2**62, (), device="cpu")) if self._seed is None else self._seed
        batches = self._batches(np.random.default_rng([seed, rank, number]), number * ranks + rank, ranks * workers)
        return (batch[self._names[0]] for batch in batches) if self._is_single else batches

    def _batches(self, random: np.random.Generator, share: int, shares: int) -> Iterator[dict[str, Tensor]]:
        size, example = self._batch_size, self._read(0, 0, 0)
        token_bytes = sum(math.prod(tokens.shape[1:]) * tokens.itemsize for tokens in example.values()) + 8
        spans = np.array(list(self._spans()), dtype=np.int64).reshape(-1, 3)
        capacity = max(size, min(self._buffer_bytes // token_bytes, int((spans[:, 2] - spans[:, 1]).sum())))
        block = max(1, capacity // _BLOCKS_IN_BUFFER)
        firsts = np.concatenate([[0], (-((spans[:, 1] - spans[:, 2]) // block)).cumsum()])
        buffer = {name: tokens.new_empty(capacity + block, *tokens.shape[1:]) for name, tokens in example.items()}
        filled, left = 0, len(range(share, firsts[-1], shares))
        for number in random.permutation(np.arange(share, firsts[-1], shares)):
            span = int(firsts.searchsorted(number, "right")) - 1
            batch, start, stop = spans[span].tolist()
            start += int(number - firsts[span]) * block
            count = min(block, stop - start)
            for name, tokens in self._read(batch, start, start + count).items():
                if tokens.shape[1:] != buffer[name].shape[1:]:
                    raise ConfigurationError(f"The tokens of {name!r} differ in shape, so they cannot be batched.")
                buffer[name][filled : filled + count] = tokens
            filled, left = filled + count, left - 1
            if filled >= capacity or not left:
                order = torch.from_numpy(random.permutation(filled))
                rest = filled % size if left else 0
                for first in range(0, filled - rest, size):
                    yield {name: _take(tokens, order[first : first + size]) for name, tokens in buffer.items()}
                for tokens in buffer.values():
                    tokens[:rest] = _take(tokens, order[filled - rest :])
                filled = rest

    def _spans(self) -> Iterator[tuple[int, int, int]]:
        """A batch's number, and the start and stop of tokens in it. Rows that repeat a sample are left out."""
        for number, first, last in self._table.kept_rows():
            starts = self._token_starts(number)
            yield number, int(starts[first]), int(starts[last])

    def _token_starts(self, number: int) -> np.ndarray:
        batch, name = self._table.batches[number], self._names[0]
        if name in batch.layout.runs:
            with self._reader.open() as files:
                return token_starts(files.runs(number, batch.layout.runs[name]), batch.size)
        shape = self._reader.place(number, name).shape
        return np.arange(batch.size + 1) * (shape[1] if len(shape) > 2 else 1)

    def _read(self, number: int, start: int, stop: int) -> dict[str, Tensor]:
        """These tokens of a batch. A column with one value for each sample repeats it for each of its tokens."""
        runs, reader, first = self._table.batches[number].layout.runs, self._reader, self._names[0]
        shape, columns = reader.place(number, first).shape, {}
        with reader.open() as files:
            for name in self._names:
                if name in runs:
                    if runs[name] != runs.get(first):
                        raise ConfigurationError(f"{name!r} has other tokens than {first!r}, which is named first.")
                    columns[name] = files.read(number, name, start, stop)
                elif first not in runs and len(shape) > 2 and reader.place(number, name).shape[:2] == shape[:2]:
                    columns[name] = files.read(number, name, start, stop, axes=2)
                else:
                    rows = self._token_starts(number).searchsorted(np.arange(start, stop), "right") - 1
                    low, high = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 0)
                    columns[name] = _take(files.read(number, name, low, high), torch.from_numpy(rows - low))
        return columns


def _take(tokens: Tensor, numbers: Tensor) -> Tensor:
    """torch cannot index every type."""
    words = {1: torch.uint8, 2: torch.int16}.get(tokens.itemsize)
    return tokens[numbers] if words is None else tokens.view(words).index_select(0, numbers).view(tokens.dtype)
