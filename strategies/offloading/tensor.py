"""A tensor whose values rest in a store, and are loaded for each operation that uses them.

It behaves as an ordinary tensor on its `device`. So a model of any structure, its optimizer and the callbacks work
unchanged, and what autograd saves of a weight takes no memory.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.streams import CPU
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.strategies.offloading import dispatch
from fulmen.strategies.offloading.store import LOCK, Page, Store


class Offloaded(Tensor):
    page: Page
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    def __new__(cls, page: Page, layout: Tensor, device: torch.device) -> Offloaded:
        tensor = dispatch.tensor_without_memory(cls, layout, device)
        tensor.page = page
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        kind = dispatch.describe_operation(operation)
        if kind.is_composite:  # These arrive only under inference mode. Their steps say whether they return a view.
            return operation.decompose(*args, **kwargs)
        if kind.is_view:
            return _view(operation, args, kwargs)
        if kind.reshapes_in_place:
            return _reshape(operation, kind.name, args, kwargs)
        with LOCK:
            if kind.name.startswith(("_foreach_", "_fused_ad", "_fused_sgd", "_amp_foreach_")):
                return _compute_foreach(operation, kind, args, kwargs)
            return _compute(operation, kind, args, kwargs)

    def on(self, device: torch.device) -> Offloaded:
        """The same values, not a copy, as a tensor whose operations run on `device`."""
        return Offloaded(self.page, self, device)

    def loaded(self, device: torch.device | None = None) -> Tensor:
        """The values as an ordinary tensor, to be read at once."""
        with LOCK:
            return _laid_out(self.page.store.fetch(self.page, device or self.device), self)

    def _exposed(self) -> Tensor:
        """The values where they rest, at an address that holds for as long as this tensor lives."""
        with LOCK:
            return _laid_out(self.page.store.expose(self.page), self)

    def _with_address(self) -> Tensor:
        """The values on this tensor's device, for code that reads them through a pointer."""
        return self._exposed() if self.is_cpu else self.loaded()

    # torch's versions of the following would look for memory that is not there.

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        value = value if isinstance(value, Offloaded) else offload(value.detach().clone(), self.page.store)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.page = value.page

    def data_ptr(self) -> int:
        return self._with_address().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._exposed().untyped_storage()

    def share_memory_(self) -> Offloaded:
        raise RuntimeError("An offloaded tensor cannot be shared with another process. Send it a `state_dict` instead.")

    def __dlpack__(self, **options: Any) -> Any:
        return self._with_address().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return self._with_address().detach().requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return self.loaded(CPU).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Offloaded({self.loaded(CPU)}, device='{self.device}')"

    def __format__(self, specification: str) -> str:
        return super().__format__(specification) if self.dim() else format(self.item(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self.loaded(CPU)
        if values.nbytes != self.page.nbytes:  # A view would be pickled with its whole page.
            values = values.clone()
        return _like_parameter(self, values).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = _like_parameter(self, self.detach().clone())
        memo[id(self)] = clone
        vars(clone).update(copy.deepcopy(_user_attributes(self), memo))
        return clone


def offload(tensor: Tensor, store: Store) -> Offloaded:
    """`tensor` in `store`, which may take over its memory."""
    if isinstance(tensor, Offloaded):
        return tensor if tensor.page.store is store else offload(tensor.loaded(CPU).clone(), store).on(tensor.device)
    dispatch.check_data_assignments(_refuse_as_data)
    tensor = tensor.detach()
    layout = torch.empty_like(tensor, device="meta")
    dense = tensor if tensor.stride() == layout.stride() else tensor.clone()
    with LOCK:
        page = store.add(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8))
    return Offloaded(page, layout, tensor.device)


def _refuse_as_data(old: Tensor, new: Tensor) -> None:
    """torch would allow it, and crash at the next use."""
    if isinstance(new, Offloaded) and not isinstance(old, Offloaded):
        raise RuntimeError(
            "An offloaded tensor, such as a weight or its clone, cannot become the `data` of an ordinary one. Write "
            "`other.data.copy_(tensor)` in place of `other.data = tensor`."
        )


def can_offload(tensor: Any) -> bool:
    """Scalars stay, and so do special kinds such as sparse and quantised tensors."""
    if type(tensor) not in (Tensor, nn.Parameter, Offloaded) and type(tensor) is not _class_on(tensor.device):
        return False
    has_values = tensor.dim() > 0 and tensor.numel() > 0 and not tensor.is_meta
    return has_values and tensor.layout is torch.strided and not (tensor.is_complex() or tensor.is_quantized)


@cache
def _class_on(device: torch.device) -> type:
    """A backend that is written in Python has a tensor class of its own."""
    return type(torch.empty(0, device=device))


def on_host(tensor: Tensor) -> Tensor:
    """An offloaded tensor as one that computes where it rests. Any other tensor as it is."""
    return tensor.on(CPU) if isinstance(tensor, Offloaded) and not tensor.is_cpu else tensor


def as_ordinary(tensor: Tensor) -> Tensor:
    """An ordinary tensor with these values, on the host if it was offloaded."""
    if not isinstance(tensor, Offloaded):
        return tensor
    values = tensor.loaded(CPU)
    return values.clone() if tensor.page.store.tier.copier.pins_memory else values.data


def replace_storage_(tensor: Tensor, values: Tensor) -> None:
    """Give `tensor` other values, of any class and on any device. It stays the object that its holders know."""
    replacement = _like_parameter(tensor, values.detach())
    vars(replacement).update(_user_attributes(tensor))
    dispatch.swap_contents(tensor, replacement)


def bring_back(module: nn.Module) -> None:
    """Make the module's offloaded parameters and buffers ordinary tensors on the host again."""
    for tensor in (*module.parameters(), *module.buffers()):
        if isinstance(tensor, Offloaded):
            replace_storage_(tensor, as_ordinary(tensor))


def pages_of(tree: Any) -> Iterator[Page]:
    return (tensor.page for tensor in leaves(tree, Offloaded))


def _like_parameter(original: Tensor, values: Tensor) -> Tensor:
    """`values` as a Parameter if `original` is one, and with its `requires_grad`."""
    if isinstance(original, nn.Parameter):
        return nn.Parameter(values, original.requires_grad)
    return values.requires_grad_(original.requires_grad)


def _user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in ("page", "_is_param")}


def _laid_out(data: Tensor, layout: Tensor) -> Tensor:
    """A page's flat bytes, viewed with the type, shape and strides of `layout`."""
    typed = data.view(layout.dtype)
    offset = int(typed.storage_offset() + layout.storage_offset())
    return dispatch.with_signs_of(layout, typed.as_strided(layout.shape, layout.stride(), offset))


def _on_meta(tensor: Offloaded) -> Tensor:
    return _laid_out(torch.empty(tensor.page.nbytes, dtype=torch.uint8, device="meta"), tensor)


def _reshape(operation: Any, name: str, args: Any, kwargs: Any) -> Tensor:
    if name == "set_" and len(args) == 2 and isinstance(args[1], Tensor):  # as every parametrization does
        tensor, values = args
        values = values if isinstance(values, Offloaded) else offload(values.clone(), tensor.page.store)
        dispatch.set_layout(tensor, _on_meta(values))
        tensor.page = values.page
        return tensor
    if name not in ("squeeze_", "unsqueeze_", "t_", "transpose_"):
        raise _cannot_resize(name)
    dispatch.set_layout(args[0], operation(_on_meta(args[0]), *args[1:], **kwargs))
    return args[0]


def _cannot_resize(name: str) -> RuntimeError:
    return RuntimeError(f"{name} would give an offloaded tensor other memory. Assign the result to its `data` instead.")


def _view(operation: Any, args: Any, kwargs: Any) -> Any:
    """A view needs no values: the meta device works out its layout."""
    source = args[0]
    layouts = operation(_on_meta(source), *args[1:], **kwargs)
    with torch.inference_mode(source.is_inference()):  # A view of an ordinary tensor must be ordinary too.
        return map_leaves(layouts, Tensor, lambda layout: Offloaded(source.page, layout, source.device))


def _compute(operation: Any, kind: dispatch.Operation, args: Any, kwargs: Any) -> Any:
    """Load the operands, run the operation on ordinary tensors, and tell the store what it has written."""
    operands = leaves((args, kwargs), Tensor)
    offloaded = [tensor for tensor in operands if isinstance(tensor, Offloaded)]
    outputs = [args[position] if position < len(args) else kwargs.get(name) for position, name in kind.writes]
    written = leaves(outputs, Offloaded)
    page_data, values = _load_operands(offloaded, kind)
    args, kwargs = map_leaves((args, kwargs), Offloaded, lambda tensor: values[id(tensor)])
    if kind.name == "_to_copy":  # The store may read the result at once.
        kwargs["non_blocking"] = False
    result = operation(*args, **kwargs)

    for tensor in written:
        if values[id(tensor)].shape != tensor.shape:
            raise _cannot_resize(f"{kind.name}(out=...)")
        tensor.page.store.mark_changed(tensor.page, page_data[tensor.page])
    if kind.writes:
        originals = {id(values[id(tensor)]): tensor for tensor in written}
        return map_leaves(result, Tensor, lambda tensor: originals.get(id(tensor), tensor))
    # What is made element by element from weights alone is as large as they are: optimizer state, an average, or
    # autocast's 16-bit copy. So it goes to the store too.
    is_elementwise = kind.is_pointwise or kind.name in ("clone", "_to_copy") or kind.name.endswith("_like")
    if offloaded and is_elementwise and all(isinstance(tensor, Offloaded) or not tensor.dim() for tensor in operands):
        store = offloaded[0].page.store
        return map_leaves(result, Tensor, lambda tensor: offload(tensor, store) if can_offload(tensor) else tensor)
    return result


def _load_operands(operands: list[Offloaded], kind: dispatch.Operation) -> tuple[dict[Page, Tensor], dict[int, Tensor]]:
    """The bytes of the operands' pages, and an ordinary tensor for each operand, by its `id`."""
    is_factory = kind.name.endswith("_like") or kind.name.startswith("new_")
    # A wrapper optimizer's copies of weights still name the device while the weights are stepped on the host.
    devices = {tensor.device for tensor in operands}
    device = devices.pop() if len(devices) == 1 else CPU
    page_data: dict[Page, Tensor] = {}
    values: dict[int, Tensor] = {}
    for tensor in operands:
        if is_factory:  # It looks only at the layout, and memory that is never touched costs nothing.
            empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            values[id(tensor)] = empty
            continue
        if tensor.page not in page_data:
            page_data[tensor.page] = tensor.page.store.fetch(tensor.page, device)
        values[id(tensor)] = _laid_out(page_data[tensor.page], tensor)
    return page_data, values


def _compute_foreach(operation: Any, kind: dispatch.Operation, args: Any, kwargs: Any) -> Any:
    """An operation on whole lists, as fused optimizers use, for one position of the lists at a time."""
    count = len(args[0])

    def at_position(value: Any, index: int) -> Any:
        # A tensor may stand for a list of scalars.
        is_scalars = isinstance(value, Tensor) and value.dim() > 0 and value.numel() == count and count > 1
        return value[index : index + 1] if is_scalars or isinstance(value, list | tuple) else value

    calls = [[at_position(value, index) for value in args] for index in range(count)]
    store = leaves((args, kwargs), Offloaded)[0].page.store
    with store.expecting(pages_of(calls)):
        results = [_compute(operation, kind, call_args, kwargs) for call_args in calls]
    return None if results[0] is None else [result[0] for result in results]
