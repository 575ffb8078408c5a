"""Tensors that stay in a checkpoint until they are used, so that a model need not fit in memory to be loaded."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fulmen.checkpoints.storage import StoragePath
from fulmen.strategies.common.tree import map_leaves

#: A part of a tensor: for each dimension, a slice that has a start and a stop inside the tensor, and no step.
Region = tuple[slice, ...]

#: What a StoredTensor can answer without reading.
_SHAPE_METHODS = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex, Tensor.__len__}
_SHAPE_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_meta", "is_cpu", "is_sparse", "requires_grad")
_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__")
_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
#: A safetensors file begins with the length of its JSON header, in this many bytes.
_SAFETENSORS_PREFIX = 8


class StoredTensor(Tensor):
    """A tensor that is read from its checkpoint for each operation. Indexing it with slices reads only that region."""

    read_region: Callable[[Region], Tensor]
    #: Its value, once something may have changed it in place.
    cached: Tensor | None = None
    #: True inside `editable`.
    caches_on_read: ClassVar[bool] = False

    @classmethod
    def of(cls, shape: torch.Size, dtype: torch.dtype, read_region: Callable[[Region], Tensor]) -> "StoredTensor":
        # `other.data = tensor` bypasses __torch_function__ and takes this value, so it must not look like a weight.
        placeholder = torch.tensor(float("nan") if dtype.is_floating_point else 0).to(dtype)
        tensor = placeholder.expand(shape).as_subclass(cls)
        tensor.read_region = read_region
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


def tensor_in_file(file: StoragePath, offset: int, template: Tensor) -> Tensor:
    """The tensor whose storage starts at byte `offset`, with the type, shape and strides of the meta `template`."""
    if template.dim() == 0 or template.numel() == 0:
        return _read(file, offset, template)
    return StoredTensor.of(template.shape, template.dtype, partial(_read_region, file, offset, template))


def _read_region(file: StoragePath, offset: int, template: Tensor, region: Region) -> Tensor:
    return _read(file, offset, template[region])


def _read(file: StoragePath, offset: int, template: Tensor) -> Tensor:
    """Read from the template's first element to its last, in one piece."""
    if template.numel() == 0:
        return torch.empty_like(template, device="cpu")
    span = 1 + sum((size - 1) * stride for size, stride in zip(template.shape, template.stride(), strict=True))
    data = bytearray(span * template.itemsize)
    with file.open("rb") as stream:
        stream.seek(offset + int(template.storage_offset()) * template.itemsize)
        if stream.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise OSError(f"{file} is cut short.")
    return torch.frombuffer(data, dtype=template.dtype).as_strided(template.shape, template.stride())


def open_safetensors(file: StoragePath) -> dict[str, Tensor]:
    """Each tensor of a safetensors file, to be read when it is used.

    The library's `safe_open` cannot do this. It opens no URL. By default it maps the whole file, which counts toward
    the memory limits that offload must keep, and with `backend="pread"` it reads a whole tensor for each slice.
    """
    file_size = file.size()
    with file.open("rb") as stream:
        header_length = int.from_bytes(stream.read(_SAFETENSORS_PREFIX), "little")
        if header_length > file_size:
            raise ValueError("its header is longer than it is")
        header = json.loads(stream.read(header_length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        template = torch.empty(entry["shape"], dtype=_SAFETENSORS_TYPES[entry["dtype"]], device="meta")
        start, end = (_SAFETENSORS_PREFIX + header_length + offset for offset in entry["data_offsets"])
        if end - start != template.nbytes or end > file_size:
            raise ValueError(f"{name} is not whole")
        tensors[name] = tensor_in_file(file, start, template)
    return tensors
