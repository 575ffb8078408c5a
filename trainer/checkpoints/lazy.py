"""Tensors that stay in a checkpoint until they are used, so that a model need not fit in memory to be loaded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from fulmen.checkpoints.checksums import Record, read_summed, verify
from fulmen.checkpoints.errors import explaining_damage
from fulmen.checkpoints.storage import StoragePath
from fulmen.strategies.common.tree import map_leaves

#: A part of a tensor: for each dimension, a slice that has a start and a stop inside the tensor, and no step.
Region = tuple[slice, ...]

#: What a StoredTensor can answer without reading.
_SHAPE_METHODS = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex, Tensor.__len__}
_SHAPE_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_meta", "is_cpu", "is_sparse", "requires_grad")
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__")


class StoredTensor(Tensor):
    """A tensor that is read from its checkpoint for each operation. Indexing it with slices reads only that region."""

    read_region: Callable[[Region], Tensor]
    #: The ranges of files that hold it. Each is verified before any of its values is given out.
    records: Sequence[Record]
    #: Its value, once something may have changed it in place.
    cached: Tensor | None = None
    #: True inside `editable`.
    caches_on_read: ClassVar[bool] = False

    @classmethod
    def of(
        cls, shape: torch.Size, dtype: torch.dtype, read_region: Callable[[Region], Tensor], records: Sequence[Record]
    ) -> "StoredTensor":
        # `other.data = tensor` bypasses __torch_function__ and takes this value, so it must not look like a weight.
        placeholder = torch.tensor(float("nan") if dtype.is_floating_point else 0).to(dtype)
        tensor = placeholder.expand(shape).as_subclass(cls)
        tensor.read_region = read_region
        tensor.records = records
        return tensor

    def read(self) -> Tensor:
        if self.cached is not None:
            return self.cached
        values = self.read_region(tuple(slice(0, length) for length in self.shape))
        if self.caches_on_read:
            self.cached = values
        return values

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensor = args[0] if args else None
        if isinstance(tensor, cls) and tensor.cached is None:
            name = getattr(function, "__name__", "")
            if function in _SHAPE_METHODS or (name == "__get__" and function.__self__.__name__ in _SHAPE_PROPERTIES):
                return super().__torch_function__(function, types, args, kwargs)
            if name == "__getitem__" and not cls.caches_on_read:
                region = _as_region(args[1], tensor.shape)
                if region is not None:
                    return tensor.read_region(region)
            if name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.startswith("_")):
                tensor.cached = tensor.read()
        args, kwargs = map_leaves((args, kwargs or {}), cls, cls.read)
        return function(*args, **kwargs)


def _as_region(index: Any, shape: torch.Size) -> Region | None:
    """The region that `tensor[index]` selects, or None if `index` is anything but slices without a step."""
    slices = index if isinstance(index, tuple) else (index,)
    if len(slices) > len(shape) or not all(isinstance(item, slice) and item.step is None for item in slices):
        return None
    region = [slice(0, length) for length in shape]
    for dim, indices in enumerate(slices):
        start, stop, _ = indices.indices(shape[dim])
        region[dim] = slice(start, max(start, stop))
    return tuple(region)


@contextmanager
def editable() -> Iterator[None]:
    """A StoredTensor that is used inside stays in memory, so that a change through a view, such as a row, holds."""
    was_caching = StoredTensor.caches_on_read
    StoredTensor.caches_on_read = True
    try:
        yield
    finally:
        StoredTensor.caches_on_read = was_caching


def read_all(tree: Any) -> Any:
    """`tree` with ordinary tensors in place of its StoredTensors."""
    return map_leaves(tree, StoredTensor, StoredTensor.read)


def verified_when_used(mapped: Tensor, record: Record) -> Tensor:
    """A tensor of a mapped file, whose `record` is verified only if its values are needed."""

    def read_region(region: Region) -> Tensor:
        verify([record])
        return mapped[region] if region else mapped

    return StoredTensor.of(mapped.shape, mapped.dtype, read_region, [record])


def tensor_in_file(file: StoragePath, offset: int, template: Tensor, record: Record | None) -> Tensor:
    """The tensor whose storage starts at byte `offset`, with the type, shape and strides of the meta `template`.

    `record` is that storage, unless the file has no checksums.
    """
    if template.dim() == 0 or template.numel() == 0:
        return _read(file, offset, template, record)

    def read_region(region: Region) -> Tensor:
        return _read(file, offset, template[region], record)

    return StoredTensor.of(template.shape, template.dtype, read_region, [record] if record else [])


def _read(file: StoragePath, offset: int, template: Tensor, record: Record | None) -> Tensor:
    """Read from the template's first element to its last, in one piece."""
    if template.numel() == 0:
        return torch.empty_like(template, device="cpu")
    span = 1 + sum((size - 1) * stride for size, stride in zip(template.shape, template.stride(), strict=True))
    data = bytearray(span * template.itemsize)
    start = offset + int(template.storage_offset()) * template.itemsize
    with explaining_damage(file), file.open_range(start, len(data)) as stream:
        if record is not None and record.length == len(data):
            record.require(read_summed(stream, memoryview(data)))
        elif stream.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise ValueError("it ends too early")
    if record is not None and not record.is_verified:
        verify([record])
    return torch.frombuffer(data, dtype=template.dtype).as_strided(template.shape, template.stride())
