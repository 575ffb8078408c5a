"""Models that are too large to build in memory: on the meta device, or with their weights in scratch files."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fulmen.strategies.common.blocks import children_first
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.offloading.tensor import replace_storage_

#: A model's first weights stay in memory, so that a small one never touches the disk.
IN_MEMORY_BYTES = 16 * 2**20
_SMALLEST_FILE_BYTES = 2**16


class DiskBackedInit(TorchFunctionMode):
    """Keeps weights in mapped scratch files, and lets go of their pages after each operation on them.

    The user's own constructors and initialisers run unchanged, so the weights equal those of a model built in memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self.was_used = False
        self._total_bytes = 0
        #: The map that a tensor lies in, by the tensor's address. A map lives as long as any of its tensors.
        self._maps: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
        #: A tensor's offset and size in its map, by the tensor's address.
        self._spans: dict[int, tuple[int, int]] = {}
        self._current_map: mmap.mmap | None = None
        self._next_offset = 0

    def empty_like(self, tensor: Tensor) -> Tensor:
        self._total_bytes += tensor.nbytes
        is_small = self._total_bytes <= IN_MEMORY_BYTES or tensor.nbytes < _SMALLEST_FILE_BYTES
        if is_small or not hasattr(mmap, "MADV_DONTNEED"):
            return torch.empty_like(tensor, device="cpu")
        size = math.ceil(tensor.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
        if self._current_map is None or self._next_offset + size > len(self._current_map):
            # Each map keeps a file open, and a process may have only about a thousand. So they grow with the model.
            self._current_map = _map_scratch_file(max(size, self._total_bytes // 8))
            self._next_offset = 0
        mapped = torch.frombuffer(self._current_map, dtype=tensor.dtype, count=tensor.numel(), offset=self._next_offset)
        address = mapped.data_ptr()
        self._maps[address] = self._current_map
        self._spans[address] = (self._next_offset, size)
        self._next_offset += size
        self.was_used = True
        return mapped.view(tensor.shape)

    def holds(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._maps

    @contextmanager
    def building(self) -> Iterator[None]:
        """Each parameter that is built inside moves to a file as soon as its layer registers it."""

        def move(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
            if type(parameter) is nn.Parameter and parameter.is_cpu and not self.holds(parameter):
                parameter.data = self.empty_like(parameter).copy_(parameter.data)

        with nn.modules.module.register_module_parameter_registration_hook(move), self:
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for value in (*args, *(kwargs or {}).values()):
            address = _address(value)
            if (pages := self._maps.get(address)) is not None:
                pages.madvise(mmap.MADV_DONTNEED, *self._spans[address])
        return result


def _address(value: Any) -> int:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout is torch.strided
    return value.untyped_storage().data_ptr() if is_plain else 0


def materialize(module: nn.Module, empty_like: Callable[[Tensor], Tensor], initialise: bool) -> set[str]:
    """Give memory to the tensors on the meta device, keeping their identity and so their ties.

    With `initialise`, each layer's `reset_parameters` runs in the order of construction. Returns the names of the
    tensors that none of them set.
    """
    tensors = {tensor: name for name, tensor in (*module.named_parameters(), *module.named_buffers()) if tensor.is_meta}
    layers = list(filter(_has_meta_tensors, children_first(module)))
    for tensor in tensors:
        real = empty_like(tensor)
        if initialise:
            real.fill_(float("nan") if real.is_floating_point() else 0)
        replace_storage_(tensor, real)
    if not initialise:
        return set()
    reached: set[Tensor] = set()
    for layer in layers:
        reset = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
        if reset is not None:
            with torch.no_grad():
                reset()
            reached.update(layer.parameters(), layer.buffers())
    return {plain_name(name) for tensor, name in tensors.items() if tensor not in reached or tensor.isnan().any()}


def _has_meta_tensors(layer: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*layer.parameters(), *layer.buffers()))


def _map_scratch_file(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile() as file:
        _reserve(file.fileno(), size)
        return mmap.mmap(file.fileno(), size)


def _reserve(descriptor: int, size: int) -> None:
    """A full disk must fail here, and not as a bus error when a page is first written."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        else:  # macOS cannot reserve the space.
            os.ftruncate(descriptor, size)
    except OSError as error:
        raise OSError(
            error.errno, f"No room in {tempfile.gettempdir()} to build the model. Point TMPDIR to a larger disk."
        ) from error
