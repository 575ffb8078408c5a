"""A fingerprint of a tensor's values that is the same however the tensor is split, and on any device.

It is the sum, modulo 2**64, of each element's bits times an odd factor for each of its indices. So the ranks add up
what they hold, and gather nothing. It is stored in checkpoints, and is no protection against an attacker.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import as_ordinary, can_offload

#: Has a tensor's "shape", its "dtype" by name, and its "sums": for that type, and for each that it may be rounded to.
Fingerprint = dict[str, Any]

_NARROWER = {"float64": ("float32", "bfloat16", "float16"), "float32": ("bfloat16", "float16")}
#: The arithmetic is in 64 bits, so it works on this many elements at a time. A CPU keeps them in its cache.
_AT_ONCE_ON_CPU, _AT_ONCE = 2**16, 2**22
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x27BB2EE687B0B0FD)


def has_fingerprint(value: Any) -> bool:
    """Scalars have none, nor have special kinds such as sparse tensors. All ranks give the same answer."""
    if isinstance(value, Shard):
        return bool(value.shape) and 0 not in value.shape and not value.dtype.is_complex
    return isinstance(value, Tensor) and can_offload(value)


def take_fingerprints(weights: Mapping[str, Any], group: Group, with_rounding: bool) -> dict[str, Fingerprint]:
    """Every rank of `group` must call this. They add up their Shards, and share out the whole tensors."""
    found: dict[str, Fingerprint] = {}
    sums: dict[str, dict[str, Tensor]] = {}
    with torch.no_grad():
        for index, (name, value) in enumerate(weights.items()):
            dtype = str(value.dtype).removeprefix("torch.")
            dtypes = (dtype, *(_NARROWER.get(dtype, ()) if with_rounding else ()))
            found[name] = {"shape": list(value.shape), "dtype": dtype, "sums": dict.fromkeys(dtypes, 0)}
            if not isinstance(value, Shard):
                value = Shard.whole(value) if index % group.size == group.rank else None
            if value is not None and value.rows is not None and value.rows.numel():
                part = as_ordinary(value.rows.detach())
                sums[name] = dict(zip(dtypes, _weighted_sums(part, value.offsets, dtypes), strict=True))
    for of_rank in group.gather(map_leaves(sums, Tensor, int), "the fingerprints of frozen weights"):
        for name, by_dtype in of_rank.items():
            totals = found[name]["sums"]
            totals.update({dtype: (totals[dtype] + part) % 2**64 for dtype, part in by_dtype.items()})
    return found


def is_copy_of(fingerprint: Fingerprint, original: Fingerprint) -> bool:
    """Whether the values are those of `original`, as they are or rounded to a narrower type."""
    exact = fingerprint["sums"][fingerprint["dtype"]]
    return fingerprint["shape"] == original["shape"] and exact in original["sums"].values()


def is_unchanged(fingerprint: Fingerprint, original: Fingerprint) -> bool:
    """Whether a conversion of `original` gives these values. Rounding that keeps the type is a change."""
    dtype, sums = fingerprint["dtype"], original["sums"]
    expected = sums.get(dtype, sums[original["dtype"]])
    return fingerprint["shape"] == original["shape"] and fingerprint["sums"][dtype] == expected


def _weighted_sums(part: Tensor, offsets: tuple[int, ...], dtypes: tuple[str, ...], first_dim: int = 0) -> Tensor:
    """One sum for each of `dtypes`. `part` begins at `offsets` of the whole tensor, from dimension `first_dim` on."""
    factors = [
        _factors(first_dim + dim, offset, length, part.device)
        for dim, (offset, length) in enumerate(zip(offsets, part.shape, strict=True))
    ]
    total = factors[0].new_zeros(len(dtypes))
    rows_at_once = (_AT_ONCE_ON_CPU if part.is_cpu else _AT_ONCE) // part.shape[1:].numel()
    if not rows_at_once:
        for row, factor in zip(part, factors[0], strict=True):
            total += factor * _weighted_sums(row, offsets[1:], dtypes, first_dim + 1)
        return total
    within_row = factors[0].new_ones(1)
    for of_dim in factors[1:]:
        within_row = torch.outer(within_row, of_dim).view(-1)
    for rows, row_factors in zip(part.split(rows_at_once), factors[0].split(rows_at_once), strict=True):
        by_dtype = [_bits(rows.to(getattr(torch, dtype))).reshape(len(rows), -1) for dtype in dtypes]
        total += (torch.stack([bits.mul_(within_row).sum(1) for bits in by_dtype]) * row_factors).sum(1)
    return total


def _factors(dim: int, start: int, length: int, device: torch.device) -> Tensor:
    """Odd numbers that look random. torch's generators would not do, because they differ between devices."""
    numbers = torch.arange(start, start + length, device=device) + (dim + 1) * 2**40
    for mixer in _MIXERS:
        numbers *= mixer
        numbers ^= numbers >> 31
    return numbers | 1


def _bits(values: Tensor) -> Tensor:
    """A new tensor of 64-bit integers. A number has the same ones in each floating-point type that can hold it."""
    if values.itemsize == 1:
        return values.view(torch.uint8).long()
    if not values.is_floating_point():
        return values.to(torch.int64, copy=True)
    narrow = values.float()
    bits = narrow.view(torch.int32).long()
    return bits if values.itemsize < 8 else bits + torch.where(narrow == values, 0, values.view(torch.int64))
