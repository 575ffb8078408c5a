"""A cheap fingerprint of a tensor's values, to see whether it has changed or equals another rank's."""

import torch
from torch import Tensor

_WORD_TYPES = {1: torch.uint8, 2: torch.int16}
#: Words are summed in rows of this length, and in columns, so that values which change places are noticed too.
_ROW_LENGTH = 1024


def checksum(tensor: Tensor) -> int:
    """It reads the tensor on its own device and waits for the result. It is no protection against an attacker."""
    with torch.no_grad():
        flat = tensor.detach().to_dense().resolve_conj().contiguous().view(-1)
        words = flat.view(_WORD_TYPES.get(flat.element_size(), torch.int32))
        rest = len(words) % _ROW_LENGTH
        parts = [words[:rest]]
        if len(words) > rest:
            rows = words[rest:].view(-1, _ROW_LENGTH)
            parts += [rows.sum(dim, dtype=words.dtype) for dim in (0, 1)]
        return hash(tuple(torch.cat(parts).long().add(2**32).tolist()))  # Python hashes -1 and -2 alike


def row_checksums(tensor: Tensor) -> Tensor:
    """One number for each index of the first dimension. Values that change places within a row go unnoticed."""
    rows = tensor.detach().resolve_conj().contiguous().view(len(tensor), -1)
    return rows.view(_WORD_TYPES.get(rows.element_size(), torch.int32)).sum(1, dtype=torch.int32)
