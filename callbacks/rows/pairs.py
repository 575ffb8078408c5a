"""A data set's samples together with their captured rows, each checked against the fingerprint of its input."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset

from fulmen.callbacks.rows.chunks import Gathered, OpenChunks, RowReader
from fulmen.callbacks.rows.fingerprints import Match, match
from fulmen.callbacks.rows.masks import row_tokens
from fulmen.callbacks.rows.table import RowTable
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, require_int

AMBIGUOUS_AXIS = (
    "Every captured batch had as many tokens as samples, so the shapes do not tell which axis is the batch's, and the "
    "first was taken. Capture with batch_dim=0, or with batch_dim=1 for a time-major model."
)


class Record(dict[str, Tensor]):
    """One sample's row of every column. The attributes are for `collate_records`."""

    #: The keys that have an entry for each token.
    token_keys: tuple[str, ...] = ()
    #: The sample's input, if it was verified.
    input: Match | None = None
    #: By how many positions the captured sequences were shorter than the input, if they follow it.
    shorter_by: int | None = None


class Pairs(Dataset[tuple[Any, Record]]):
    """Item i is sample i of the data set and row i of the capture. `Activations.paired_with` makes one."""

    def __init__(
        self,
        dataset: Any,
        table: RowTable,
        keys: dict[str, str],
        collate_fn: Callable[[list[Any]], Any] | None,
        verify: bool,
        source: str,
    ) -> None:
        """`keys` has the record's key for each column, and `source` names the capture in messages."""
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            raise ConfigurationError(f"paired_with needs a data set with indices, not a {type(dataset).__name__}.")
        if verify and not all(batch.layout.inputs for batch in table.batches):
            raise ConfigurationError(
                f"{source} has rows without a fingerprint: it has format 1, or no input was found in its batches. "
                "Capture again, with `fingerprint` if need be, or pass verify=False to pair by position alone."
            )
        self.dataset = dataset
        self._table = table
        self._reader = RowReader(table.batches)
        self._keys = keys
        self._collate_fn = collate_fn
        self._verifies = verify
        self._source = source
        # Two sequences, such as a text and its translation, have the same width in some batches by chance.
        differences = {batch.layout.shorter_by for batch in table.batches}
        self._shorter_by = differences.pop() if len(differences) == 1 else None
        has_tokens = self._shorter_by is not None or any(batch.layout.runs for batch in table.batches)
        if has_tokens and (taken := sorted({"positions", "mask"} & set(keys.values()))):
            raise ConfigurationError(
                f"A record needs the key {taken[0]!r} for its tokens, and {source} has a column of that name. Capture "
                "that layer with a `transform` that returns a dict."
            )

    def check(self, count: int | None) -> None:
        """Raise for the first sample that differs, among the first `count`, and if the lengths differ."""
        if count is not None:
            require_int("check_first", count, 0)
        samples, rows = len(self.dataset), len(self._table.indices)
        checked = min(samples, rows, samples if count is None else count) if self._verifies else 0
        gaps = set()
        with rng.isolated(), self._reader.open() as files:
            for index in range(checked):
                number, row = self._table.locate_one(index)
                found = self._match(index, self.dataset[index], files, number, row)
                self._positions(index, files, number, row, found)
                gaps.add(found.row_length - found.length)
        if gaps == {1} and checked > 1 and not self._table.batches[0].layout.runs:  # No batch is padded like that.
            raise self._refusal(0, "it is one token shorter than the captured input, as all others are")
        if samples != rows:
            raise self._refusal(min(samples, rows), f"it has {samples} samples, and the capture has {rows} rows")

    def __len__(self) -> int:
        return len(self._table.indices)

    def __getitem__(self, index: Any) -> tuple[Any, Record]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[tuple[Any, Record]]:
        """A DataLoader asks for a whole batch. A column's rows are then parts of one tensor, which saves time."""
        numbers = range(len(self))
        indices = [numbers[operator.index(index)] for index in indices]
        read_many = getattr(self.dataset, "__getitems__", None)
        samples = read_many(indices) if read_many else None
        if not isinstance(samples, list) or len(samples) != len(indices):  # Some give a collated batch.
            samples = [self.dataset[index] for index in indices]
        records = [Record() for _ in indices]
        columns = {name: Gathered() for name in self._keys}
        positions: list[Any] = []
        with self._reader.open() as files, rng.isolated() if self._collate_fn else nullcontext():
            for index, sample, record in zip(indices, samples, records, strict=True):
                number, row = self._table.locate_one(index)
                found = record.input = self._match(index, sample, files, number, row) if self._verifies else None
                tokens = self._positions(index, files, number, row, found)
                runs = self._table.batches[number].layout.runs
                for name, column in columns.items():
                    if name in runs:
                        start, places = tokens[runs[name]]
                        column.add(files, number, name, start, len(places))
                    else:
                        column.add(files, number, name, row, None)
                first = next(iter(tokens), None)
                record.token_keys = tuple(
                    [self._keys[name] for name in runs if runs[name] == first and name in columns]
                )
                positions.append(tokens[first][1] if first else None)
        for name, key in self._keys.items():
            is_classes = key == "indices" and "logsumexp" in self._keys.values()
            for record, values in zip(records, columns[name].tensors(torch.int64 if is_classes else None), strict=True):
                record[key] = values
        for record, places in zip(records, positions, strict=True):
            record.shorter_by = self._shorter_by
            if places is not None:
                record["positions"] = torch.from_numpy(places)
            elif record.input is not None and self._shorter_by is not None:
                self._strip_padding(record, record.input)
        return list(zip(samples, records, strict=True))

    def _match(self, index: int, sample: Any, files: OpenChunks, number: int, row: int) -> Match:
        if self._collate_fn is not None:
            sample = self._collate_fn([sample])
        found = match(sample, self._table.batches[number].layout.inputs, files.fingerprints(number, row))
        if found is None:
            raise self._refusal(index, "that sample is not the input from which its row was computed")
        return found

    def _positions(
        self, index: int, files: OpenChunks, number: int, row: int, found: Match | None
    ) -> dict[str, tuple[int, np.ndarray]]:
        """For each of the batch's lists of runs: the row's first token, and its tokens' positions in the sample."""
        names = dict.fromkeys(self._table.batches[number].layout.runs.values())
        tokens = {name: row_tokens(files.runs(number, name), row) for name in names}
        if not tokens or found is None or self._shorter_by is None:
            return tokens
        name, (start, positions) = next(iter(tokens.items()))
        for offset in found.offsets:
            lowest, end = offset - self._shorter_by, offset + found.length
            if not len(positions) or (positions[0] >= lowest and positions[-1] < end):
                return {**tokens, name: (start, positions - offset)}
        raise self._refusal(index, "its row has tokens beyond that sample's ends, which the mask counted as real")

    def _strip_padding(self, record: Record, found: Match) -> None:
        """Without a mask a sequence was stored with its padding, and the fingerprint has told where that is."""
        assert self._shorter_by is not None
        width, start = found.row_length - self._shorter_by, found.offsets[0]
        stop = min(width, start + found.length)
        record.token_keys = tuple(key for key, value in record.items() if value.shape[:1] == (width,))
        record.update({key: record[key][start:stop] for key in record.token_keys})
        record["positions"] = torch.arange(stop - start, device="cpu")

    def _refusal(self, index: int, cause: str) -> ConfigurationError:
        if isinstance(self.dataset, Subset):
            remedy = "Pair the data set that was captured, and take the Subset of the pairs."
        else:
            remedy = (
                "Give the captured samples, in the same order, with the same tokenizer and without random "
                "augmentation. If the capture's collate function made or changed the inputs, pass it as `collate_fn`. "
                "If it sorted the samples, capture again with `indices`."
            )
        return ConfigurationError(f"The data set differs from {self._source} at index {index}: {cause}. {remedy}")
