"""The rows of a pass that was cut off, and whether a new pass may take them over."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulmen.callbacks.rows.checksums import DamagedCaptureError
from fulmen.callbacks.rows.chunks import RowReader, open_chunk
from fulmen.callbacks.rows.fingerprints import WORDS_AT_ONCE, Input, as_words, mixed, offsets_in, weighted_sum, words_of
from fulmen.callbacks.rows.masks import row_tokens
from fulmen.callbacks.rows.passes import has_begun, is_finished, read_continued, read_facts
from fulmen.callbacks.rows.table import RowTable
from fulmen.callbacks.rows.writer import Batch, pass_folders
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.shards import Shard

_MUST_BE_SAME = {
    "samples": "the data sets have other lengths",
    "loaders": "the number of loaders differs",
    "settings": "the callback's arguments or the precision differ",
}
#: How far repeated rows may lie from the stored ones, as a share of their norm. In 16 bits, another batch size rounds
#: differently. Where the weights have no hash, these rows must also tell whether those are the same.
_TOLERANCE, _TOLERANCE_WITHOUT_HASH = 0.03, 1e-4


def weights_hash(state: Mapping[str, Any], world: Group) -> int | None:
    """Of a strategy's `module_state`. It is the same however the weights are split. Every rank must call this.

    None if a weight is of a class whose values cannot be read, as some quantized ones are.
    """
    local: int | None
    try:
        sums = [(name, value) for name, tensor in state.items() for value in _hashes(tensor, world.rank)]
        local = sum((zlib.crc32(name.encode()) | 1) * int(value) for name, value in sums)
    except (RuntimeError, TypeError):
        local = None
    parts = world.gather(local, "the start of a capture")
    return None if None in parts else sum(parts) % 2**32


def _hashes(value: Any, rank: int) -> Iterator[Tensor]:
    """Numbers that add up, over all ranks, to a hash of one weight."""
    if isinstance(value, Tensor):
        value = Shard.whole(value) if rank == 0 and _has_plain_values(value) else None
    if isinstance(value, Shard) and value.rows is not None and _has_plain_values(value.rows):
        start, *later = value.offsets or (0,)
        part = value.rows.detach().reshape(value.rows.shape or (1,))
        for piece in part.split(max(1, WORDS_AT_ONCE // (part.numel() // len(part)))):
            words = mixed(as_words(piece.dequantize() if piece.is_quantized else piece))
            for offset in reversed([start, *later, *[0] * part.is_complex()]):
                words = weighted_sum(words, offset)
            yield words
            start += len(piece)


def _has_plain_values(tensor: Tensor) -> bool:
    is_special = torch.nn.parameter.is_lazy(tensor) or tensor.is_meta
    return not is_special and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def find_unfinished(dirpath: Path, facts: dict[str, Any]) -> tuple[Path | None, str | None]:
    """The stage's newest pass if it was cut off, and the reason if a pass with these `facts` cannot continue it."""
    for folder in filter(has_begun, reversed(pass_folders(dirpath).values())):
        try:
            earlier = read_facts(folder)
        except (DamagedCaptureError, ConfigurationError):
            break
        if earlier["stage"] == facts["stage"]:
            if is_finished(folder, earlier) or "settings" not in earlier:
                break
            if len({earlier["weights"], facts["weights"]} - {None}) > 1:
                return folder, "the weights differ"
            return folder, next((text for key, text in _MUST_BE_SAME.items() if earlier.get(key) != facts[key]), None)
    return None, None


class Unfinished:
    """Raises ValueError, OSError or DamagedCaptureError if the pass in `folder` cannot be continued."""

    def __init__(self, folder: Path, group: Group, weights: int | None) -> None:
        self.folder = folder
        self._rank = group.rank
        facts = read_facts(folder)
        self._tolerance = _TOLERANCE_WITHOUT_HASH if None in (weights, facts["weights"]) else _TOLERANCE
        #: For each sample of the last compared batch that is stored: its row, and a reader, batch and row for that.
        self._found: list[tuple[int, RowReader, int, int]] = []
        batches = read_continued(folder, facts)[0]
        if facts["world_size"] != group.size and any(batch.indices is None for batch in batches):
            raise ValueError("its rows have no indices, and the number of ranks differs")
        for path in dict.fromkeys(batch.path for batch in batches):
            with open_chunk(path, "the pass"):  # A machine that lost its power may not have written all of it.
                pass
        self._by_place = {(b.loader, b.place, b.rank): RowReader([b]) for b in batches if b.indices is None}
        self._has_indices = {batch.loader: batch.indices is not None for batch in batches}
        self._by_index = {}
        for loader in range(facts["loaders"]):
            table = RowTable.of([batch for batch in batches if batch.loader == loader and batch.indices is not None])
            self._by_index[loader] = table, RowReader(table.batches)
        self.rows = sum(batch.size for batch in batches if batch.indices is None)
        self.rows += sum(len(table.indices) for table, _ in self._by_index.values())
        #: How many of them the new pass has met, on all ranks.
        self.rows_met = 0

    def compare(
        self, loader: int, place: int, indices: list[int] | None, inputs: list[Input]
    ) -> tuple[int, str | None]:
        """How many of a batch's samples have a row already, and which is the first whose input has changed."""
        found = self._found = []
        if self._has_indices.get(loader) == (indices is None):
            return 0, f"batch {place}"
        if indices is None and (reader := self._by_place.get((loader, place, self._rank))):
            if not inputs or len(inputs[0].rows) != reader.batches[0].size:
                return 0, f"batch {place}"
            found += [(row, reader, 0, row) for row in range(reader.batches[0].size)]
        elif indices is not None:
            table, reader = self._by_index[loader]
            known = table.indices.numpy()
            for row, (index, sample) in enumerate(zip(indices, known.searchsorted(indices).tolist(), strict=True)):
                if sample < len(known) and known[sample] == index:
                    found.append((row, reader, *table.locate_one(sample)))
        on_host = [part._replace(rows=part.rows.cpu()) for part in inputs] if found else []
        for row, reader, number, stored_row in found:
            if not _is_same(on_host, row, reader, number, stored_row):
                return 0, f"batch {place}" if indices is None else f"index {indices[row]}"
        return len(found), None

    def has_same_values(self, batch: Batch | None) -> bool:
        """Whether the step of the last compared batch has given the rows again that were stored for it."""
        if batch is None or not self._found:
            return not self._found
        for copy in batch.copies:
            copy.synchronize()
        squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for row, reader, number, stored_row in self._found:
            names = batch.columns.keys() & reader.batches[number].columns
            if not names or not batch.inputs:
                return False
            with reader.open() as files:
                is_padded_alike = (
                    files.fingerprints(number, stored_row)[0][1] == batch.extras["fingerprints"][row, 0, 1]
                )
            for name in names:
                new, old = _new_row(batch, name, row), _stored_row(reader, number, name, stored_row)
                if new.shape == old.shape and new.is_floating_point():
                    new, old = (values.double().nan_to_num(0, 0, 0) for values in (new, old))
                    squares[name] += [float((new - old).square().sum()), float(old.square().sum())]
                elif new.shape != old.shape and (name in batch.runs or is_padded_alike):
                    return False
        return all(error <= self._tolerance**2 * size for error, size in squares.values())


def _new_row(batch: Batch, name: str, row: int) -> Tensor:
    if name not in batch.runs:
        return batch.columns[name][row]
    start, positions = row_tokens(batch.extras[batch.runs[name]].numpy(), row)
    return batch.columns[name][start : start + len(positions)]


def _stored_row(reader: RowReader, number: int, name: str, row: int) -> Tensor:
    runs = reader.batches[number].layout.runs
    with reader.open() as files:
        if name not in runs:
            return files.read(number, name, row, row + 1)[0]
        start, positions = row_tokens(files.runs(number, runs[name]), row)
        return files.read(number, name, start, start + len(positions))


def _is_same(inputs: list[Input], row: int, reader: RowReader, number: int, stored_row: int) -> bool:
    stored = reader.batches[number].layout.inputs
    with reader.open() as files:
        fingerprints = files.fingerprints(number, stored_row) if stored else []
    same: dict[Any, bool] = {}
    for old, fingerprint in zip(stored, fingerprints, strict=True):
        for new in inputs:
            if new.keys == old.keys and (words := words_of(new.rows[row], old.dtype)) is not None:
                is_same = any(offsets_in(fingerprint, part) for part in _without_padding(words, fingerprint[1]))
                same[old.keys] = same.get(old.keys, False) or is_same
    return bool(same) and all(same.values())


def _without_padding(words: np.ndarray, length: int) -> list[np.ndarray]:
    """In another batch, a sample may have more padding than it had."""
    if len(words) <= length:
        return [words]
    ends = (words[:length], words[length:]), (words[-length:], words[:-length])
    return [kept for kept, padding in ends if (padding == padding[0]).all()]
