"""Finding the tensors to capture in a layer's output, a step's result or a batch, and naming their columns."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence, pad_sequence

from fulmen.strategies.common.errors import ConfigurationError, suggest

#: A key or a position in the batch, or a function of the batch.
Part = str | int | Callable[[Any], Any]


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a dict, a dataclass or a named tuple. Hugging Face's outputs are both of the first two."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "__match_args__"):  # This includes what torch.topk returns.
        return dict(zip(value.__match_args__, value, strict=False))
    return None


def are_rows(items: Sequence[Any]) -> bool:
    """Whether these are sequences that could be padded into one tensor."""
    if not all(isinstance(item, Tensor) and item.ndim and item.layout == torch.strided for item in items):
        return False
    return not any(item.is_nested for item in items) and len({(i.shape[1:], i.dtype, i.device) for i in items}) == 1


def tensors_in(
    name: str, value: Any, is_rows: Callable[[str, Sequence[Any]], bool] | None = None
) -> Iterator[tuple[str, Tensor, bool, list[int] | None]]:
    """Each tensor that can have a row per sample, after its column, and whether its type fixes the batch axis as first.

    A list for which `is_rows` holds is padded, and comes with its lengths.
    """
    if isinstance(value, PackedSequence):
        with torch.no_grad():
            padded = pad_packed_sequence(value, batch_first=True)[0]
        yield name, padded, True, None
    elif isinstance(value, Tensor):
        if value.is_nested:
            yield name, value.detach().to_padded_tensor(0), True, None
        elif value.ndim:
            yield name, value.detach().to_dense(), False, None
    elif fields := fields_of(value):
        for key, field in fields.items():
            yield from tensors_in(f"{name}/{key}", field, is_rows)
    elif isinstance(value, list | tuple) and is_rows is not None and is_rows(name, value):
        yield name, pad_sequence([row.detach() for row in value], batch_first=True), True, list(map(len, value))
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            yield from tensors_in(f"{name}/{position}", item, is_rows)


def has_rows(value: Any) -> bool:
    return next(tensors_in("", value), None) is not None


def pick(setting: str, part: Part, outputs: Any, batch: Any) -> Any:
    """What `labels`, `indices` or `mask` points at. A key of the step's result wins over one of the batch."""
    if callable(part):
        return part(batch)
    if isinstance(part, int) and isinstance(batch, list | tuple) and -len(batch) <= part < len(batch):
        return batch[part]
    named = {**(fields_of(batch) or {}), **(fields_of(outputs) or {})}
    if part not in named:
        hint = suggest(part, map(str, named)) if named else "Give a position in the batch, or a function of the batch."
        raise ConfigurationError(f"{setting}={part!r} is neither in the batch nor in what the step returns. {hint}")
    return named[part]


def is_in(part: Part, batch: Any) -> bool:
    """Whether `pick` can do without the step's result."""
    return not isinstance(part, str) or part in (fields_of(batch) or {})


def as_tensor(setting: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigurationError(
            f"`{setting}` gave {value!r:.80}. Give a function that makes a tensor of it."
        ) from None
