"""A cheap fingerprint of a tensor's values, to see whether it has changed or equals another rank's."""

import torch
from torch import Tensor

_WORD_TYPES = {1: torch.uint8, 2: torch.int16}
#: Words are summed in rows of this length, and in columns, so that values which change places are noticed too.
_ROW_LENGTH = 1024
#: Summing makes a copy in 64 bits. Large ones would leave holes in a CPU's heap that add up to the model's size.
_WORDS_AT_ONCE_ON_CPU, _WORDS_AT_ONCE = 2**14, 2**23


def checksum(tensor: Tensor) -> int:
    """It reads the tensor on its own device and waits for the result. It is no protection against an attacker."""
    with torch.no_grad():
        words = _as_words(tensor.detach().to_dense()).view(-1)
        rest = len(words) % _ROW_LENGTH
        parts = [words[:rest].long()]
        if len(words) > rest:
            rows = words[rest:].view(-1, _ROW_LENGTH)
            columns, sums = rows.new_zeros(_ROW_LENGTH, dtype=torch.int64), rows.new_empty(len(rows), dtype=torch.int64)
            for chunk, chunk_sums in zip(rows.split(count := _rows_at_once(rows)), sums.split(count), strict=True):
                wide = chunk.long()  # In 32 bits, an even number of changed signs would cancel out.
                columns += wide.sum(0)
                torch.sum(wide, 1, out=chunk_sums)
            parts += [sums, columns]
        return hash(tuple(torch.cat(parts).mul(2).tolist()))  # Doubled, because Python hashes -1 and -2 alike.


def row_checksums(tensor: Tensor) -> Tensor:
    """One number for each index of the first dimension. Values that change places within a row go unnoticed."""
    rows = _as_words(tensor.detach()).view(len(tensor), -1)
    sums = rows.new_empty(len(rows), dtype=torch.int64)
    for chunk, chunk_sums in zip(rows.split(count := _rows_at_once(rows)), sums.split(count), strict=True):
        torch.sum(chunk, 1, dtype=torch.int64, out=chunk_sums)
    return sums


def _as_words(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().contiguous().view(-1).view(_WORD_TYPES.get(tensor.element_size(), torch.int32))


def _rows_at_once(rows: Tensor) -> int:
    return max(1, (_WORDS_AT_ONCE_ON_CPU if rows.is_cpu else _WORDS_AT_ONCE) // rows.shape[1])
