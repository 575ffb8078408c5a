"""Collates pairs of a sample and its record, so that each record's tokens lie where the sample's do in the batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from fulmen.callbacks.rows.fingerprints import parts_of, words_of
from fulmen.callbacks.rows.masks import IGNORED_LABEL
from fulmen.callbacks.rows.pairs import Record
from fulmen.strategies.common.errors import ConfigurationError


def collate_records(
    pairs: Sequence[tuple[Any, Record]], collate_fn: Callable[[list[Any]], Any] | None = None
) -> tuple[Any, dict[str, Tensor]]:
    """A DataLoader's collate function for `paired_with`. Returns the batch, and the records as one padded dict.

    `collate_fn` collates the samples, and may sort them and pad on either side. By default sequences are padded on
    the right. If the records have tokens, their "mask" is True at those.
    """
    if not all(isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Record) for pair in pairs):
        raise ConfigurationError(
            "collate_records takes the items of `paired_with`: a sample and its record, as they are."
        )
    samples, records = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    first = records[0]
    offsets, width = [0] * len(records), 0
    if collate_fn is None:
        batch = _padded(samples)
        width = max(record.input.length if record.input else 0 for record in records)
    else:
        batch = collate_fn(samples)
        if first.input is not None:
            records, offsets, width = _as_in(batch, records)
    keys = [key for key in first if key not in first.token_keys and (key != "positions" or not first.token_keys)]
    collated = {key: _padded([record[key] for record in records], key) for key in keys}
    if first.token_keys:
        if first.shorter_by is None:  # The tokens are not those of the input, so its padding says nothing.
            offsets, width = [0] * len(records), 0
        collated |= _tokens_in_place(records, offsets, width - (first.shorter_by or 0))
    return batch, collated


def _padded(items: list[Any], key: object = "") -> Any:
    """As torch's default, but lists of numbers become tensors, and sequences of different lengths are padded."""
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _padded([item[key] for item in items], key) for key in first}
    is_numbers = isinstance(first, list) and all(isinstance(value, int | float) for value in first[:1])
    if is_numbers or (isinstance(first, np.ndarray | Tensor) and first.ndim):
        rows = [torch.tensor(item) if not isinstance(item, Tensor) else item for item in items]
        if len(set(map(len, rows))) == 1:
            return torch.stack(rows)
        dtype = max(rows, key=len).dtype  # An empty list has no type.
        return pad_sequence([row.to(dtype) for row in rows], True, _padding(key, dtype))
    if isinstance(first, list | tuple):
        fields = [_padded(list(field)) for field in zip(*items, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    return default_collate(items)


def _padding(key: object, dtype: torch.dtype) -> int:
    return IGNORED_LABEL if "label" in str(key) and dtype.is_signed and not dtype.is_floating_point else 0


def _as_in(batch: Any, records: list[Record]) -> tuple[list[Record], list[int], int]:
    """The records in the order of the batch's rows, the position at which each begins, and the rows' length."""
    matches = [record.input for record in records if record.input]
    stored, inputs = matches[0].input, [found.words for found in matches]
    parts = sorted(parts_of(batch, len(records), maybe_time_major=True), key=lambda part: part.keys != stored.keys)
    for part in parts:
        words = words_of(part.rows, stored.dtype)
        if words is not None and (found := _find_inputs(words.reshape(len(records), -1), inputs)):
            width = len(words) // len(records) // stored.unit
            return [records[number] for number, _ in found], [offset // stored.unit for _, offset in found], width
    raise ConfigurationError(
        "collate_fn has changed, cut or dropped the samples' inputs, so their records cannot be placed in its batch. "
        "Let it only pad and sort, and do the rest in the step. If the capture used it too, pass it to paired_with."
    )


def _find_inputs(rows: np.ndarray, inputs: list[np.ndarray]) -> list[tuple[int, int]] | None:
    """For each padded row, the number of the input in it and its offset."""
    in_order = [_offset(row, words) for row, words in zip(rows, inputs, strict=True)]
    if min(in_order) >= 0:
        return list(enumerate(in_order))
    found = []
    left = sorted(range(len(inputs)), key=lambda number: -len(inputs[number]))  # A shorter one may be its beginning.
    for row in rows:
        place = next(((number, at) for number in left if (at := _offset(row, inputs[number])) >= 0), None)
        if place is None:
            return None
        found.append(place)
        left.remove(place[0])
    return found


def _offset(row: np.ndarray, words: np.ndarray) -> int:
    """Where `words` begin in `row`, if the rest of it is padding at one end. Otherwise -1."""
    gap, data = len(row) - len(words), row.tobytes()
    if gap >= 0 and data == words.tobytes() + data[-4:] * gap:
        return 0
    return gap if gap > 0 and data == data[:4] * gap + words.tobytes() else -1


def _tokens_in_place(records: list[Record], offsets: list[int], width: int) -> dict[str, Tensor]:
    positions = [record["positions"].numpy() + offset for record, offset in zip(records, offsets, strict=True)]
    places, rows = np.concatenate(positions), np.repeat(np.arange(len(records)), [len(row) for row in positions])
    width = max(width, int(places.max(initial=-1)) + 1)
    # For each place in the batch, the number of its token, or else that of one more token, which is the padding.
    sources = np.full((len(records), width), len(places))
    kept = np.flatnonzero(places >= 0)  # With shifted logits, a first token may have been predicted from padding.
    sources[rows[kept], places[kept]] = kept
    columns, numbers = {}, torch.from_numpy(sources.ravel())
    for key in records[0].token_keys:
        parts = [record[key] for record in records]
        parts.append(parts[0].new_full((1, *parts[0].shape[1:]), _padding(key, parts[0].dtype)))
        columns[key] = torch.cat(parts).index_select(0, numbers).unflatten(0, sources.shape)
    return {**columns, "mask": torch.from_numpy(sources < len(places))}
