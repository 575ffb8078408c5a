"""The rows of a pass that was cut off, and whether a new pass may take them over."""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulmen.callbacks.rows.checksums import DamagedCaptureError
from fulmen.callbacks.rows.chunks import RowReader, open_chunk
from fulmen.callbacks.rows.fingerprints import WORDS_AT_ONCE, Input, as_words, mixed, offsets_in, weighted_sum, words_of
from fulmen.callbacks.rows.passes import has_begun, is_finished, read_continued, read_facts
from fulmen.callbacks.rows.table import RowTable
from fulmen.callbacks.rows.writer import pass_folders
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.shards import Shard

_MUST_BE_SAME = {
    "weights": "the weights differ",
    "samples": "the data sets have other lengths",
    "loaders": "the number of loaders differs",
    "settings": "the callback's arguments or the precision differ",
}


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
            if is_finished(folder, earlier) or "weights" not in earlier:
                break
            if facts["weights"] is None:
                return folder, "the weights cannot be compared"
            return folder, next((text for key, text in _MUST_BE_SAME.items() if earlier.get(key) != facts[key]), None)
    return None, None


class Unfinished:
    """Raises ValueError, OSError or DamagedCaptureError if the pass in `folder` cannot be continued."""

    def __init__(self, folder: Path, group: Group) -> None:
        self.folder = folder
        self._rank = group.rank
        facts = read_facts(folder)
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
        found = []
        if self._has_indices.get(loader) == (indices is None):
            return 0, f"batch {place}"
        if indices is None and (reader := self._by_place.get((loader, place, self._rank))):
            if not inputs or len(inputs[0].rows) != reader.batches[0].size:
                return 0, f"batch {place}"
            found = [(row, reader, 0, row) for row in range(reader.batches[0].size)]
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
