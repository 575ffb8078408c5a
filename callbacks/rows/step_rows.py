"""Turns what one step gives into a batch of rows: the batch axis first, real tokens only, and the top k if wanted."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fulmen.callbacks.rows.columns import Part, are_rows, tensors_in
from fulmen.callbacks.rows.fingerprints import Input, fingerprints_of
from fulmen.callbacks.rows.masks import Mask, Tokens
from fulmen.callbacks.rows.top_k import require_range, top_k_columns
from fulmen.callbacks.rows.writer import Batch
from fulmen.strategies.common.errors import ConfigurationError


@dataclass
class Rules:
    """A capture's settings, and what the earlier batches of its pass have shown."""

    #: None if the user has not said which axis is the batch's.
    batch_dim: int | Mapping[str, int | None] | None
    dtype: torch.dtype | None
    mask: Part | None
    top_k: int | None
    mask_axis: int | None = None
    #: By column: whether it has a value for each token. By list: whether its items are the samples.
    is_masked: dict[str, bool] = field(default_factory=dict)
    is_list_of_rows: dict[str, bool] = field(default_factory=dict)
    #: Some batch's shapes have shown the batch axis.
    is_axis_certain: bool = False

    @property
    def selects(self) -> bool:
        """Whether only a part of each output is stored. Such rows are of little use without their samples."""
        return self.mask is not None or self.top_k is not None

    @property
    def axes(self) -> Mapping[str, int | None]:
        return self.batch_dim if isinstance(self.batch_dim, Mapping) else {}

    @property
    def is_time_major(self) -> bool:
        return self.batch_dim == 1 or 1 in self.axes.values()

    def axis_of(self, name: str, is_labels: bool) -> int | None:
        default = self.batch_dim if isinstance(self.batch_dim, int) and not is_labels else 0
        return next((axis for pattern, axis in self.axes.items() if matches(name, pattern)), default)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


class StepRows:
    """Fills `batch`. `size` is the number of samples, if that is known before the step."""

    def __init__(self, batch: Batch, rules: Rules, size: int | None, inputs: list[Input]) -> None:
        self.batch = batch
        self._rules = rules
        self._size = size
        self._inputs = [part.describe() for part in inputs]
        self._input_width = inputs[0].rows.shape[1] if inputs and inputs[0].rows.ndim > 1 else None
        if inputs:  # Now, for the step may change its inputs in place.
            with suppress(RuntimeError, TypeError):  # A subclass of Tensor may lack an operation.
                batch.put("fingerprints", fingerprints_of(inputs), torch.int32, is_extra=True)
        self._tokens: Tokens | None = None
        #: The name in the batch of the runs of each selection.
        self._runs: dict[Tokens, str] = {}
        #: Tensors that wait for a mask which the step returns.
        self._waiting: list[tuple[str, Tensor, bool, list[int] | None]] = []
        self._row_counts: dict[str, int] = {}
        self._has_sequences = False

    def set_mask(self, mask: Mask) -> None:
        """What has been stored so far keeps the mask that it had."""
        if self.batch.columns:
            return
        values, is_batch_first = mask
        if values.ndim == 1:
            self._tokens = Tokens.of_lengths(values, self._input_width or 0)
        else:
            self._tokens = Tokens(values if is_batch_first or not self._mask_axis(values) else values.T)
        while self._waiting:
            self._put_tensor(*self._waiting.pop(0), is_labels=False)

    def _mask_axis(self, mask: Tensor) -> int | None:
        rules = self._rules
        if "mask" in rules.axes:
            return rules.axes["mask"]
        if mask.shape[0] != mask.shape[1] and self._size in mask.shape:
            rules.mask_axis = mask.shape.index(self._size)
        if rules.mask_axis is None and rules.is_time_major and len(mask) > 1:
            raise ConfigurationError(
                f"The mask has the shape {tuple(mask.shape)}, and the output is time-major, so the mask's batch axis "
                "is not clear. Name it, as in batch_dim={'mask': 0, '*': 1}."
            )
        return rules.mask_axis

    def put(self, prefix: str, value: Any, is_labels: bool = False) -> None:
        for name, tensor, is_batch_first, lengths in tensors_in(prefix, value, partial(self._is_rows, is_labels)):
            axis = self._rules.axis_of(name, is_labels)
            if axis is None:
                continue
            axis = 0 if is_batch_first else axis
            if not -tensor.ndim <= axis < tensor.ndim:
                raise ConfigurationError(
                    f"{name!r} has the shape {tuple(tensor.shape)}, so {axis} is not its batch axis. "
                    f"Name the right one with batch_dim={{{name!r}: axis}}."
                )
            if self._rules.mask is not None and self._tokens is None and not is_labels:
                self._waiting.append((name, tensor.movedim(axis, 0).clone(), is_batch_first, lengths))
            else:
                self._put_tensor(name, tensor.movedim(axis, 0), is_batch_first, lengths, is_labels)

    @property
    def is_empty(self) -> bool:
        return not self.batch.columns and not self._waiting

    def _is_rows(self, is_labels: bool, name: str, items: Sequence[Any]) -> bool:
        """Whether a list has a sequence for each sample, rather than several tensors with a row for each."""
        if type(items) is not list or not are_rows(items):
            return False
        if any(self._rules.axis_of(f"{name}/{position}", is_labels) != 0 for position in range(len(items))):
            return False
        lengths = set(map(len, items))
        is_rows = len(items) == self._size and lengths != {self._size} if self._size else len(lengths) > 1
        if is_rows and not self._rules.is_list_of_rows.get(name, True):
            raise ConfigurationError(
                f"{name!r} is a list with a sequence for each sample, which an earlier batch did not show. Pad the "
                "sequences into one tensor, and give `mask`."
            )
        return self._rules.is_list_of_rows.setdefault(name, is_rows)

    def _put_tensor(
        self, name: str, tensor: Tensor, is_padded_here: bool, lengths: list[int] | None, is_labels: bool
    ) -> None:
        batch, rules = self.batch, self._rules
        if name in self._row_counts:
            raise ConfigurationError(f"Two captured tensors are named {name!r}. Use a callback for each.")
        if self._tokens and self._tokens.shape[0] > 1 and tensor.shape[:2] == (1, self._tokens.count):
            tensor = tensor[0]  # The samples were packed into one sequence.
        tokens = self._tokens_of(name, tensor, is_padded_here, is_labels)
        if tokens is None and lengths is not None:
            by_lengths = Tokens.of_lengths(torch.tensor(lengths, device="cpu"))
            tokens = next((known for known in self._runs if known.runs.equal(by_lengths.runs)), by_lengths)
        is_padded = tokens is None or is_padded_here or tensor.shape[:2] == tokens.shape
        self._row_counts[name] = len(tensor) if tokens is None or is_padded else tokens.shape[0]
        if not is_labels and not self._has_sequences and (tokens is not None or tensor.ndim == 3):
            self._has_sequences = True
            width = tensor.shape[1] if tokens is None else tokens.shape[1]
            batch.shorter_by = {width: 0, width + 1: 1}.get(self._input_width or -1)
            batch.is_square = rules.batch_dim is None and is_padded and not is_padded_here and 1 < len(tensor) == width
        if tokens is not None:
            tensor = tokens.select(tensor) if is_padded else tensor
        dtype = rules.dtype if rules.dtype and tensor.is_floating_point() and not is_labels else tensor.dtype
        if rules.top_k is None or is_labels or not tensor.is_floating_point() or tensor.ndim < 2:
            columns = {name: (tensor, dtype)}
        else:
            top = top_k_columns(tensor, rules.top_k, dtype)
            columns = {f"{name}/{key}": (values, values.dtype) for key, values in top.items()}
        for column, (values, dtype) in columns.items():
            batch.put(column, values, dtype)
            if tokens is not None:
                batch.runs[column] = self._runs.setdefault(tokens, f"runs-{len(self._runs)}")
                batch.extras[batch.runs[column]] = tokens.runs
        if len(columns) > 1:
            batch.checks.append(
                partial(require_range, *(batch.columns[f"{name}/{k}"] for k in ("values", "logsumexp")))
            )

    def _tokens_of(self, name: str, tensor: Tensor, is_padded_here: bool, is_labels: bool) -> Tokens | None:
        """The mask's tokens, unless `tensor` has a value for each sample only."""
        tokens = self._tokens
        if tokens is None:
            return None
        has_rows = len(tensor) == tokens.shape[0]
        fits = tensor.shape[:2] == tokens.shape or (is_padded_here and has_rows and tensor.shape[1] >= tokens.end)
        was_masked = self._rules.is_masked.get(name)
        fits |= len(tensor) == tokens.count and (not has_rows or (bool(was_masked) and tensor.ndim < 3))  # unpadded
        if not self._rules.is_masked.setdefault(name, fits or (tensor.ndim > 2 and not is_labels)):
            return None
        if not fits:
            raise ConfigurationError(
                f"{name!r} has the shape {tuple(tensor.shape)} with its batch axis first, which does not fit the "
                f"mask's {tuple(tokens.shape)}. Give a mask with a value for each of its tokens, name its batch axis "
                f"with batch_dim={{{name!r}: axis}}, or leave it out with None as the axis."
            )
        return tokens

    def finish(self, indices: list[int] | None) -> Batch:
        batch = self.batch
        size = next(iter(self._row_counts.values())) if indices is None else len(indices)
        for name, count in self._row_counts.items():
            if count != size:
                raise ConfigurationError(
                    f"{name!r} has {count} rows, but the batch has {size} samples. Name its batch axis with "
                    f"batch_dim={{{name!r}: axis}}, leave it out with None as the axis, or reshape it in `transform`. "
                    "If the collate function adds or drops samples, take their numbers from the batch with `indices`."
                )
        if self._tokens is not None and not any(self._rules.is_masked.values()):
            raise ConfigurationError(
                f"None of {list(self._row_counts)} has a value for each token of the mask, whose shape is "
                f"{tuple(self._tokens.shape)}. Leave out `mask`, or capture something with a token axis."
            )
        batch.indices, batch.size, batch.may_join = indices, size, bool(batch.runs) or self._rules.selects
        if "fingerprints" in batch.extras and len(batch.extras["fingerprints"]) == size:
            batch.inputs = self._inputs
        else:
            batch.extras.pop("fingerprints", None)
        self._rules.is_axis_certain |= not batch.is_square
        return batch
