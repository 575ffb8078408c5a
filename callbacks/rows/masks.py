"""Which tokens of a padded batch are real, and how that is stored: as runs of a row, a start and a length."""

import bisect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fulmen.callbacks.rows.columns import Part, are_rows, as_tensor
from fulmen.strategies.common.errors import ConfigurationError

IGNORED_LABEL = -100


class Tokens:
    """The real tokens of one batch. The mask is on the host, so selecting by it never waits for a device."""

    def __init__(self, mask: Tensor) -> None:
        self.shape = mask.shape
        self._places = mask.nonzero().T
        self.count = self._places.shape[1]
        edges = torch.nn.functional.pad(mask.to(torch.int8), (1, 1)).diff()
        starts, stops = (edges > 0).nonzero(), (edges < 0).nonzero()
        self.runs = torch.cat([starts, stops[:, 1:] - starts[:, 1:]], 1)
        #: No real token lies at or after this position.
        self.end = int(stops[:, 1].max()) if len(stops) else 0

    @classmethod
    def of_lengths(cls, lengths: Tensor, width: int = 0) -> "Tokens":
        return cls(torch.arange(max(width, int(lengths.max())), device="cpu") < lengths[:, None])

    def select(self, tensor: Tensor) -> Tensor:
        """The real tokens of all rows, one after another."""
        if self.count == tensor.shape[0] * tensor.shape[1]:
            return tensor.flatten(0, 1)
        if self._places.device != tensor.device:
            self._places = self._places.to(tensor.device, non_blocking=tensor.is_cuda)
        return tensor[self._places[0], self._places[1]]


class Mask(NamedTuple):
    #: A boolean for each token, or else each row's length.
    values: Tensor
    is_batch_first: bool


def read_mask(value: Any, part: Part) -> Mask:
    """What the argument `mask=part` gave, on the host. This is a batch's one wait for its device."""
    is_labels = isinstance(part, str) and "label" in part
    if isinstance(value, list | tuple) and are_rows(value):
        is_real = _is_real(torch.cat(list(value)).cpu(), is_labels).split([len(row) for row in value])
        return Mask(pad_sequence(list(is_real), batch_first=True), True)
    mask = as_tensor("mask", value).detach().cpu()
    if mask.ndim == 1 and mask.dtype != torch.bool and not mask.is_floating_point() and (mask >= 0).all():
        return Mask(mask, True)
    if mask.ndim != 2:
        raise ConfigurationError(
            f"`mask` gave {mask.dtype} of the shape {tuple(mask.shape)}. Give a value for each sample and token, or "
            "each sample's length."
        )
    return Mask(_is_real(mask, is_labels), False)


def _is_real(mask: Tensor, is_labels: bool) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    if mask.is_floating_point():
        if (mask < 0).any():
            raise ConfigurationError("`mask` has negative values. Give a function that is True for the real tokens.")
        return mask != 0
    mask = mask.long()
    return mask >= 0 if is_labels or (mask >> 1).any() else mask != 0  # Only labels have more values than 0 and 1.


def token_starts(runs: np.ndarray, rows: int) -> np.ndarray:
    """Where each row's tokens begin among all tokens of a batch, and at the end their number."""
    return np.concatenate([[0], np.bincount(runs[:, 0], runs[:, 2], rows).cumsum()]).astype(np.int64)


def row_tokens(runs: np.ndarray, row: int) -> tuple[int, np.ndarray]:
    """Where the row's tokens begin among all tokens of a batch, and their positions in the row."""
    rows = runs[:, 0]
    first, last = bisect.bisect_left(rows.data, row), bisect.bisect_right(rows.data, row)
    spans = [np.arange(start, start + length) for _, start, length in runs[first:last].tolist()]
    start = int(np.add.reduce(runs[:first, 2]))
    return start, spans[0] if len(spans) == 1 else np.concatenate([np.arange(0), *spans])
