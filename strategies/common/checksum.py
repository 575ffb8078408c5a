"""A cheap fingerprint of a tensor's values, to see whether it has changed or equals another rank's."""

import torch
from torch import Tensor

_WORD_TYPES = {1: torch.uint8, 2: torch.int16}
#: Words are summed in rows of this length, and in columns, so that values which change places are noticed too.
_ROW_LENGTH = 1024
_ROWS_AT_ONCE = 256


def checksum(tensor: Tensor) -> int:
    """It reads the tensor on its own device and waits for the result. It is no protection against an attacker."""
    with torch.no_grad():
        flat = tensor.detach().to_dense().resolve_conj().contiguous().view(-1)
        words = flat.view(_WORD_TYPES.get(flat.element_size(), torch.int32))
        rest = len(words) % _ROW_LENGTH
        parts = [words[:rest].long()]
        if len(words) > rest:
            rows = words[rest:].view(-1, _ROW_LENGTH)
            columns = rows.new_zeros(_ROW_LENGTH, dtype=torch.int64)
            for chunk in rows.split(_ROWS_AT_ONCE if rows.is_cpu else 32 * _ROWS_AT_ONCE):
                wide = chunk.long()  # In 32 bits, an even number of changed signs would cancel out.
                columns += wide.sum(0)
                parts.append(wide.sum(1))
            parts.append(columns)
        return hash(tuple(torch.cat(parts).mul(2).tolist()))  # Doubled, because Python hashes -1 and -2 alike.


def row_checksums(tensor: Tensor) -> Tensor:
    """One number for each index of the first dimension. Values that change places within a row go unnoticed."""
    rows = tensor.detach().resolve_conj().contiguous().view(len(tensor), -1)
    return rows.view(_WORD_TYPES.get(rows.element_size(), torch.int32)).sum(1, dtype=torch.int64)
