"""How many samples a batch has, for when neither the sampler nor the call of `self.log` says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def guess_batch_size(batch: Any) -> int:
    """The length of the first tensor or packed sequence, else of the first array or list of texts, else 1."""
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if type(first) is Tensor and first.dim():  # The usual batch is spared the cost of the general case.
        return first.size(0)
    fallback = None
    for part in _parts(batch, set()):
        if isinstance(part, PackedSequence):
            return int(part.batch_sizes[0])
        if isinstance(part, Tensor):
            if part.dim():
                return part.size(0)  # A nested tensor has no `shape`.
        elif fallback is None:
            fallback = part.shape[0] if hasattr(part, "shape") else len(part)
    return fallback or 1


def _parts(value: Any, parents: set[int]) -> Iterator[Any]:
    """The tensors, packed sequences, arrays and lists of texts in `value`. It only reads, so any container will do."""
    if isinstance(value, Tensor | PackedSequence):
        yield value
        return
    if isinstance(value, str | bytes | bytearray | range) or id(value) in parents:
        return
    if isinstance(value, Mapping):
        children = list(value.values())
    elif is_dataclass(type(value)):
        children = [getattr(value, field.name, None) for field in fields(value)]
    elif isinstance(value, Sequence):
        children = list(value)
        if children and all(isinstance(child, str) for child in children):
            yield children
    else:
        if hasattr(type(value), "__array__") and hasattr(value, "shape") and len(value.shape) > 0:
            yield value
        return
    for child in children:
        yield from _parts(child, parents | {id(value)})
