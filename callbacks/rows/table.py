"""Which stored row holds which sample. It keeps at most two numbers for each row."""

import itertools
from array import array
from collections.abc import Container, Iterator

import torch
from torch import Tensor

from fulmen.callbacks.rows.passes import StoredBatch


class RowTable:
    """The samples of some batches, by ascending index. Of a sample that a sampler repeated, the first row stays.

    A row's *position* counts the rows of all `batches` before it.
    """

    def __init__(self, batches: list[StoredBatch], indices: Tensor, positions: Tensor | None) -> None:
        self.batches = batches
        self.indices = indices
        #: Each sample's position, or None if the samples are stored in order.
        self._positions = positions
        self._starts = batch_starts(batches)

    @classmethod
    def of(cls, batches: list[StoredBatch], included: Container[int] | None = None) -> "RowTable":
        """The table of the batches whose numbers are `included`, by default all."""
        kept, indices, count = [], array("q"), 0
        for number, batch in enumerate(batches):
            if included is None or number in included:
                kept.append(batch._replace(indices=None))
                indices.extend(range(count, count + batch.size) if batch.indices is None else batch.indices)
            count += batch.size
        values = torch.frombuffer(indices, dtype=torch.int64) if indices else torch.empty(0, dtype=torch.int64)
        if (values[1:] > values[:-1]).all():
            return cls(kept, values, None)
        positions = torch.sort(values, stable=True, out=(values, torch.empty_like(values)))[1]
        is_first = torch.ones(len(values), dtype=torch.bool)
        torch.ne(values[1:], values[:-1], out=is_first[1:])
        return cls(kept, values, positions) if is_first.all() else cls(kept, values[is_first], positions[is_first])

    def locate(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """For the samples with these numbers in the table: the number of each one's batch, and its row in that."""
        positions = samples if self._positions is None else self._positions[samples]
        numbers = torch.searchsorted(self._starts, positions, right=True) - 1
        return numbers, positions - self._starts[numbers]

    def locate_one(self, sample: int) -> tuple[int, int]:
        """The same for one sample, without the cost of tensor operations."""
        position = sample if self._positions is None else int(self._positions[sample])
        starts = self._starts.numpy()
        number = int(starts.searchsorted(position, "right")) - 1
        return number, position - int(starts[number])

    def kept_rows(self) -> Iterator[tuple[int, int, int]]:
        """Each stretch of rows that repeat no earlier sample: its batch's number, its first row and its end."""
        starts = self._starts.tolist()
        is_kept = None
        if self._positions is not None and len(self._positions) < starts[-1]:
            is_kept = torch.zeros(starts[-1], dtype=torch.int8, device="cpu").index_fill_(0, self._positions, 1)
        for number, (start, stop) in enumerate(itertools.pairwise(starts)):
            edges = [0, stop - start]
            if is_kept is not None:
                edges = torch.nn.functional.pad(is_kept[start:stop], (1, 1)).diff().nonzero().flatten().tolist()
            yield from ((number, first, last) for first, last in zip(edges[::2], edges[1::2], strict=True))

    def steps(self) -> Tensor:
        """The `global_step` at which each sample was captured."""
        steps = torch.tensor([batch.step for batch in self.batches], dtype=torch.int64)
        by_position = steps.repeat_interleave(self._starts.diff())
        return by_position if self._positions is None else by_position[self._positions]


def batch_starts(batches: list[StoredBatch]) -> Tensor:
    """The position of each batch's first row, and at the end the number of rows."""
    return torch.tensor(list(itertools.accumulate((batch.size for batch in batches), initial=0)), device="cpu")
