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

#: What a StoredTensor can answer without reading.
_DESCRIPTIONS = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex, Tensor.__len__}
_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_meta", "is_cpu", "is_sparse", "requires_grad")
_SAFETENSORS_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"BOOL": torch.bool, "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}


class StoredTensor(Tensor):
    """It is read for each operation. A slice of rows reads only those."""

    read_rows: Callable[[int, int], Tensor]
    #: Its value, once something may have changed it in place.
    kept: Tensor | None = None
    keeps_all: ClassVar[bool] = False

    @classmethod
    def of(cls, shape: torch.Size, dtype: torch.dtype, read_rows: Callable[[int, int], Tensor]) -> "StoredTensor":
        # `other.data = tensor` takes this stand-in without asking, so it must not pass for weights.
        tensor = torch.tensor(float("nan") if dtype.is_floating_point else 0).to(dtype).expand(shape).as_subclass(cls)
        tensor.read_rows = read_rows
        return tensor

    def read(self) -> Tensor:
        if self.keeps_all:
            self.keep()
        return self.read_rows(0, len(self)) if self.kept is None else self.kept

    def keep(self) -> None:
        if self.kept is None:
            self.kept = self.read_rows(0, len(self))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(function, "__name__", ""), args[0] if args else None
        if isinstance(first, cls) and first.kept is None:
            if function in _DESCRIPTIONS or (name == "__get__" and function.__self__.__name__ in _PROPERTIES):
                return super().__torch_function__(function, types, args, kwargs)
            if name == "__getitem__" and isinstance(args[1], slice) and args[1].step is None and not cls.keeps_all:
                start, stop, _ = args[1].indices(len(first))
                return first.read_rows(start, max(start, stop))
            if name in ("__setitem__", "__iadd__", "__isub__", "__imul__") or (name[-1:] == "_" and name[0] != "_"):
                first.keep()
        args, kwargs = map_leaves((args, kwargs or {}), cls, cls.read)
        return function(*args, **kwargs)


@contextmanager
def editable() -> Iterator[None]:
    """A StoredTensor that is used inside stays in memory, so that a change through a view, such as a row, holds."""
    before, StoredTensor.keeps_all = StoredTensor.keeps_all, True
    try:
        yield
    finally:
        StoredTensor.keeps_all = before


def in_file(file: StoragePath, offset: int, layout: Tensor) -> Tensor:
    """The tensor whose storage starts at byte `offset`, and which is laid out as the meta tensor `layout` is."""
    if not (layout.dim() and layout.numel()):
        return _read(file, offset, layout)
    return StoredTensor.of(layout.shape, layout.dtype, partial(_read_rows, file, offset, layout))


def read_all(tree: Any) -> Any:
    return map_leaves(tree, StoredTensor, StoredTensor.read)


def _read_rows(file: StoragePath, offset: int, layout: Tensor, start: int, stop: int) -> Tensor:
    return _read(file, offset, layout[start:stop])


def _read(file: StoragePath, offset: int, layout: Tensor) -> Tensor:
    if not layout.numel():
        return torch.empty_like(layout, device="cpu")
    span = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride(), strict=True))
    data = bytearray(span * layout.itemsize)
    with file.open("rb") as stream:
        stream.seek(offset + int(layout.storage_offset()) * layout.itemsize)
        if stream.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise OSError(f"{file} is cut short.")
    return torch.frombuffer(data, dtype=layout.dtype).as_strided(layout.shape, layout.stride())


def open_safetensors(file: StoragePath) -> dict[str, Tensor]:
    """The library would map the whole file, and a mapping counts toward the memory limits that offload must keep."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > file.size():
            raise ValueError("its header is longer than it is")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        layout = torch.empty(entry["shape"], dtype=_SAFETENSORS_TYPES[entry["dtype"]], device="meta")
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        if end - start != layout.nbytes or end > file.size():
            raise ValueError(f"{name} is not whole")
        tensors[name] = in_file(file, start, layout)
    return tensors
