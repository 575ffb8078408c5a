"""A row's fingerprint: made from a collated batch on its device, and compared with a data set's sample on the host.

It has four numbers: a hash of the row with its padding, the row's length, and its first and last value. A sample
matches if it has that hash once it is padded to that length, on the right with the last value or on the left with the
first. So the padding value and its side need not be known.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence, pad_sequence

from fulmen.callbacks.rows.columns import are_rows, fields_of
from fulmen.strategies.common.tree import map_batch

#: The keys and positions that lead to a part of a batch.
Keys = tuple[str | int, ...]
#: Collate functions add or rewrite these, and they say little about which sample this is.
_NO_INPUT = re.compile("label|target|mask|position|type|weight|length|offset")
_MOST_INPUTS = 3
WORDS_AT_ONCE = 2**20


class Input(NamedTuple):
    """A part of a batch, with the samples along its first axis."""

    keys: Keys
    rows: Tensor
    is_text: bool = False

    def describe(self) -> "StoredInput":
        return StoredInput(self.keys, str(self.rows.dtype).removeprefix("torch."), math.prod(self.rows.shape[2:]))


class StoredInput(NamedTuple):
    keys: Keys
    dtype: str
    #: The number of values at one position of a sequence.
    unit: int


# In a batch


def parts_of(batch: Any, size: int | None, maybe_time_major: bool = False, keys: Keys = ()) -> Iterator[Input]:
    """Everything in `batch` that has a row for each of its `size` samples. A square tensor may be read both ways."""
    if isinstance(batch, np.ndarray):
        batch = _as_tensor(batch)
    elif isinstance(batch, PackedSequence):
        batch = pad_packed_sequence(batch, batch_first=True)[0]
    elif isinstance(batch, Tensor) and batch.is_nested:
        batch = batch.to_padded_tensor(0)
    if isinstance(batch, Tensor):
        if batch.ndim and batch.numel() and batch.layout == torch.strided and not batch.is_quantized:
            is_first = size in (None, len(batch))
            if is_first:
                yield Input(keys, batch)
            if batch.shape[1:2] == (size,) and (maybe_time_major or not is_first):
                yield Input(keys, batch.transpose(0, 1))
    elif (fields := fields_of(batch)) is not None:
        for key, field in fields.items():
            if type(key) in (str, int):
                yield from parts_of(field, size, maybe_time_major, (*keys, key))
    elif isinstance(batch, list | tuple) and batch:
        if (joined := _joined(batch, size, bool(keys))) is not None:
            yield from (
                parts_of(joined, size, False, keys) if not isinstance(batch[0], str) else [Input(keys, joined, True)]
            )
        else:
            for position, item in enumerate(batch):
                yield from parts_of(item, size, maybe_time_major, (*keys, position))


def _joined(items: Sequence[Any], size: int | None, is_nested: bool) -> Any:
    """The samples of a list that was not collated, as one tensor or a dict of lists. None for any other list."""
    first = items[0]
    if are_rows(items):
        is_fields = all(size in item.shape[:2] for item in items) if size else len(set(map(len, items))) == 1
        if size in (None, len(items)) and not is_fields:
            return pad_sequence(list(items), batch_first=True)
        if is_nested and len(items) > 2 and all(item.shape == (size,) for item in items):
            return torch.stack(list(items), 1)  # torch's collate function turns lists of numbers into this.
    elif len(items) == size and all(type(item) is type(first) for item in items):
        if isinstance(first, str) or all(map(_is_numbers, items)):
            rows = list(map(_as_tensor, items))
            return pad_sequence(rows, batch_first=True) if are_rows(rows) and any(map(len, rows)) else None
        if isinstance(first, Mapping):
            return {key: [item[key] for item in items] for key in first if all(key in item for item in items)}
        if type(first) is tuple:
            return dict(enumerate(map(list, zip(*items, strict=False))))
    return None


def _as_tensor(value: Any) -> Any:
    """None for values that torch has no type for."""
    try:
        return torch.from_numpy(_as_array(value).copy())
    except (TypeError, ValueError):
        return None


def padded_by(lengths: Tensor, batch: Any) -> Any:
    """`batch`, with each tensor padded that holds the tokens of all samples one after another."""
    total = int(lengths.sum())

    def padded(tensor: Tensor) -> Tensor:
        flat = tensor[0] if tensor.shape[:2] == (1, total) else tensor
        is_flat = flat.shape[:1] == (total,) and total != len(lengths)
        return pad_sequence(list(flat.split(lengths.tolist())), batch_first=True) if is_flat else tensor

    return map_batch(batch, Tensor, padded)


def has_only_numbers(batch: Any) -> bool:
    """Whether each part of `batch` is a single number for each sample."""
    if isinstance(batch, Tensor):
        return batch.ndim < 2 or (not batch.is_nested and math.prod(batch.shape[1:]) == 1)
    items = list(batch.values()) if isinstance(batch, Mapping) else batch
    return all(map(has_only_numbers, items)) if isinstance(items, list | tuple) else isinstance(batch, Number)


def main_inputs(parts: list[Input], takes_anything: bool) -> list[Input]:
    """The parts that tell samples apart: sequences and images, or else text. Labels do not, so they are left out."""
    plain = [part for part in parts if not _NO_INPUT.search(str(part.keys).lower())]
    wide = [part for part in plain if part.rows.ndim > 1]
    chosen = [part for part in wide if not part.is_text and part.rows.dtype != torch.bool] or wide
    chosen = chosen or (plain or parts if takes_anything else [])
    chosen.sort(key=lambda part: (part.keys[-1:] != ("input_ids",), part.rows[0].numel() == 1))
    # A later position of a tuple may hold other things in the batch than in a sample. A key does not.
    named = [part for part in chosen if part.keys == chosen[0].keys or isinstance(part.keys[-1], str)]
    return named[:_MOST_INPUTS]


def fingerprints_of(inputs: list[Input]) -> Tensor:
    """Four int32 for each row and input, on the first input's device. This does not wait for that device."""
    device = inputs[0].rows.device
    return torch.stack([_fingerprints(part.rows).to(device, non_blocking=device.type == "cuda") for part in inputs], 1)


def _fingerprints(rows: Tensor) -> Tensor:
    results = []
    for piece in rows.detach().split(max(1, WORDS_AT_ONCE // rows[0].numel())):
        words = as_words(piece).reshape(len(piece), -1)
        hashes = weighted_sum(mixed(words))
        results.append(torch.stack([hashes, torch.full_like(hashes, words.shape[1]), words[:, 0], words[:, -1]], 1))
    return torch.cat(results)


# The hash


def as_words(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.float().view(torch.int32) if tensor.is_floating_point() else tensor.to(torch.int32)


def mixed(words: Any) -> Any:
    """Floats may differ in their high bits alone, which a product would lose."""
    return words ^ ((words >> 16) & 0xFFFF)


def weighted_sum(words: Tensor, start: int = 0) -> Tensor:
    """Along the last axis, modulo 2**32. The sums of a row's pieces add up to that of the row, given their starts."""
    stop = start + words.shape[-1]
    return (words * _weights_on(words.device, stop.bit_length())[start:stop]).sum(-1, dtype=torch.int32)


@lru_cache(maxsize=32)
def _weights(bits: int) -> np.ndarray:
    """Odd numbers that look random. They are part of the stored format."""
    values = np.arange(1, 2**bits + 1, dtype=np.uint32)
    for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        values *= np.uint32(factor)
        values ^= values >> np.uint32(15)
    return values.view(np.int32) | 1


@lru_cache(maxsize=32)
def _weights_on(device: torch.device, bits: int) -> Tensor:
    return torch.from_numpy(_weights(bits)).to(device, non_blocking=device.type == "cuda")


# In a sample


def words_of(value: Any, dtype: str) -> np.ndarray | None:
    """A sample's values in one row, as they would be in a batch of this type. None if it has no numbers."""
    try:
        if isinstance(value, list | tuple) and len(value) == 1 and not _is_numbers(value):
            value = value[0]
        if "float" not in dtype and "complex" not in dtype:
            return _as_array(value).astype(np.int32).ravel()
        tensor = value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(_as_array(value).copy())
        return as_words(tensor.to(getattr(torch, dtype))).numpy().ravel()
    except (TypeError, ValueError):
        return None


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, str):
        return np.frombuffer(value.encode(errors="replace"), np.uint8)
    return (
        value.numpy(force=value.requires_grad or not value.is_cpu) if isinstance(value, Tensor) else np.asarray(value)
    )


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and (not value or (isinstance(value[0], Number) and isinstance(value[-1], Number)))


def offsets_in(fingerprint: Sequence[int], words: np.ndarray) -> list[int]:
    """Where `words` may begin in the padded row that has this fingerprint. Empty if they are not that row."""
    expected, length, first, last = fingerprint
    gap = length - len(words)
    if gap < 0:
        return []
    weights, values = _weights(length.bit_length()), mixed(words)
    offsets = []
    for offset, padding in ((0, last), (gap, first)) if gap else ((0, 0),):
        total = int(values.dot(weights[offset : offset + len(words)]))
        if padding:
            total += mixed(padding) * int(np.add.reduce(weights[:gap] if offset else weights[len(words) : length]))
        if (total - expected) % 2**32 == 0:
            offsets.append(offset)
            if first != last:  # Only a row of equal values can be read both ways.
                break
    return offsets


class Match(NamedTuple):
    """A sample's first input, as it was found in a row. Lengths and offsets count positions, not values."""

    input: StoredInput
    words: np.ndarray
    offsets: list[int]
    row_length: int

    @property
    def length(self) -> int:
        return len(self.words) // self.input.unit


def match(sample: Any, inputs: Sequence[StoredInput], fingerprints: Sequence[Sequence[int]]) -> Match | None:
    """None unless `sample` has the first input, and each other one that it has is the same too."""
    found: dict[Keys, Match | None] = {}
    for part, fingerprint in zip(inputs, fingerprints, strict=True):
        value = _part_at(sample, part.keys)
        if value is None and part.keys != inputs[0].keys:
            continue
        # A collate function may have put the sample's parts into another kind of container.
        is_elsewhere = value is None or (isinstance(value, Number) and fingerprint[1] > 1)
        found.setdefault(part.keys, None)
        for candidate in _values_in(sample) if is_elsewhere else [value]:
            words = words_of(candidate, part.dtype)
            if words is not None and (offsets := offsets_in(fingerprint, words)):
                positions = [offset // part.unit for offset in offsets]
                found[part.keys] = found[part.keys] or Match(part, words, positions, fingerprint[1] // part.unit)
                break
    return found[inputs[0].keys] if all(found.values()) else None


def _part_at(sample: Any, keys: Keys) -> Any:
    for key in keys:
        if type(sample) in (list, tuple):
            sample = sample[key] if isinstance(key, int) and key < len(sample) and not _is_numbers(sample) else None
        else:
            sample = (fields_of(sample) or {}).get(key)
    is_container = fields_of(sample) is not None or (isinstance(sample, tuple) and len(sample) > 1)
    return None if is_container else sample


def _values_in(sample: Any) -> Iterator[Any]:
    if (fields := fields_of(sample)) is not None:
        sample = tuple(fields.values())
    if isinstance(sample, list | tuple) and not _is_numbers(sample):
        for item in sample:
            yield from _values_in(item)
    elif sample is not None:
        yield sample
