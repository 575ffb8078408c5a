"""Keeping less of what autograd saves for the backward pass: it goes to a store, or is made again."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.streams import has_streams
from fulmen.strategies.offloading.store import LOCK, Page, Store
from fulmen.strategies.offloading.tensor import Offloaded, can_offload, offload

#: Smaller tensors are not worth a transfer.
_SMALLEST_BYTES = 2**12


def offloading_activations(store: Store) -> Any:
    """A context for a forward pass, in which the tensors that autograd saves go to `store`."""
    # Several operations may save one tensor, or views of it. It is stored once.
    stored = WeakIdKeyDictionary()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if not _is_worth_offloading(tensor):
            return _kept(tensor)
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
                store.evict(page)  # It is written at once, while the memory still holds what was saved.
        load = Offloaded(page, layout, tensor.device).loaded
        if not has_streams(tensor.device):
            return load
        check_unchanged = _version_check(tensor)  # The copy runs beside the forward pass, and would race with a write.

        def unpack() -> Tensor:
            check_unchanged()
            return load()

        return unpack

    return _saving_with(pack)


def recompute_weight_casts(is_recomputed: Callable[[Tensor], bool]) -> Any:
    """A context for a forward pass, in which autocast's 16-bit copies of some weights are not kept but made again.

    A frozen weight's copy does not say where it is from.
    """

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        base = torch_private.base_of(tensor)
        weight = torch_private.leaf_copied_by(base)
        if (
            weight is None
            or not is_recomputed(weight)
            or base.device != weight.device
            or base.stride() != weight.stride()
        ):
            return _kept(tensor)
        check_unchanged = _kept(weight)
        dtype = base.dtype
        layout = (tensor.shape, tensor.stride(), tensor.storage_offset())

        def unpack() -> Tensor:
            check_unchanged()
            return weight.detach().to(dtype).as_strided(*layout)

        return unpack

    return _saving_with(pack)


def _saving_with(pack: Callable[[Tensor], Callable[[], Tensor]]) -> Any:
    return torch.autograd.graph.saved_tensors_hooks(torch.compiler.disable(pack), lambda unpack: unpack())


def _kept(tensor: Tensor) -> Callable[[], Tensor]:
    """Keep `tensor` in memory, and check that it stays unchanged. Under saved-tensor hooks, autograd does not."""
    version = torch_private.version(tensor)
    tensor = Tensor.detach(tensor)  # A sharded weight's own method would take it for the user's, and copy it.

    def unpack() -> Tensor:
        if version != torch_private.version(tensor):
            raise RuntimeError(
                "A tensor that the backward pass needs has been modified by an inplace operation, such as an optimizer "
                "step, since the forward pass. Run the backward pass first, or the forward pass again."
            )
        return tensor

    return unpack


def _version_check(tensor: Tensor) -> Callable[[], Tensor]:
    """The same check, which does not hold on to the tensor's memory."""
    without_memory = tensor.detach()
    without_memory.data = tensor.new_empty(0)  # It goes on sharing the count of changes.
    return _kept(without_memory)


def _is_worth_offloading(tensor: Tensor) -> bool:
    if isinstance(tensor, Offloaded) or not can_offload(tensor):
        return False
    return tensor.nbytes >= _SMALLEST_BYTES and not _is_expanded(tensor)


def _is_expanded(tensor: Tensor) -> bool:
    """An expanded tensor, such as a mask, would grow if it were written out."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
