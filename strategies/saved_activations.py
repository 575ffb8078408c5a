"""Sending the tensors that autograd saves for the backward pass to a store."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fulmen.strategies import torch_private
from fulmen.strategies.offloaded import Offloaded, can_offload, offload
from fulmen.strategies.store import LOCK, Page, Store

#: Smaller tensors are not worth a transfer.
_SMALLEST_BYTES = 2**12


def offloading_activations(store: Store) -> Any:
    """A context for a forward pass."""
    # Several operations may save one tensor, or views of it. It is stored once.
    stored = WeakIdKeyDictionary()

    def pack(tensor: Tensor) -> tuple[Tensor, int | None]:
        if (
            isinstance(tensor, Offloaded)
            or not can_offload(tensor)
            or tensor.nbytes < _SMALLEST_BYTES
            or _repeats(tensor)
        ):
            return tensor.detach(), torch_private.version(tensor)
        layout = torch.empty_like(tensor, device="meta")
        extent = tensor.nbytes if layout.stride() == tensor.stride() else (tensor.shape, tensor.stride())
        key = (tensor.storage_offset(), extent, tensor.dtype, torch_private.version(tensor))
        pages: weakref.WeakValueDictionary[Any, Page] = stored.setdefault(
            torch_private.base_of(tensor), weakref.WeakValueDictionary()
        )
        page = pages.get(key)
        if page is None:
            page = pages[key] = offload(tensor, store).page
            with LOCK:
                store.evict(page)  # at once, while the memory still holds what was saved
        return Offloaded(page, layout, tensor.device), None

    def unpack(packed: tuple[Any, int | None]) -> Tensor:
        tensor, version = packed
        if version is None:
            return tensor.loaded()
        if version != torch_private.version(tensor):  # with these hooks, autograd no longer checks
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} that the backward pass needs has been modified by an inplace "
                "operation, such as an optimizer step, since the forward pass."
            )
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _repeats(tensor: Tensor) -> bool:
    """An expanded tensor, such as a mask, would grow if it were written out."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
