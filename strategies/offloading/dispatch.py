"""torch's private APIs for a tensor that has no memory, and whose operations go through Python."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.strategies.common.torch_versions import explain_missing_apis


def tensor_without_memory(cls: type, layout: Tensor, device: torch.device) -> Any:
    """A `cls` with the shape, strides and type of `layout`, whose operations go to `__torch_dispatch__`."""
    tensor: Tensor = Tensor._make_wrapper_subclass(
        cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
    )
    return with_signs_of(layout, tensor)


@cache
def check_data_assignments(check: Callable[[Tensor, Tensor], None]) -> Any:
    """From now on, `old.data = new` first calls `check(old, new)` if either computes through Python."""
    operation = torch.ops.aten._has_compatible_shallow_copy_type.default
    key = torch._C.DispatchKey.PythonTLSSnapshot

    def check_and_continue(keys: Any, old: Tensor, new: Tensor) -> bool:
        check(old, new)
        return operation.redispatch(keys & torch._C._dispatch_keyset_full_after(key), old, new)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operation, check_and_continue, key.name, with_keyset=True)
    return library  # The cache keeps it alive, and with it the registration.


def with_signs_of(layout: Tensor, tensor: Tensor) -> Tensor:
    """Give `tensor` the flags that make `layout` a conjugate or a negative view."""
    if layout.is_conj():
        torch._C._set_conj(tensor, True)
    if layout.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def set_layout(tensor: Tensor, layout: Tensor) -> None:
    """Change the shape and strides of a tensor without memory."""
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(layout.shape, layout.stride(), layout.storage_offset())


class Operation(NamedTuple):
    name: str
    #: The position and the name of each argument that it writes to.
    writes: list[tuple[int, str]]
    is_view: bool
    is_composite: bool
    is_pointwise: bool
    reshapes_in_place: bool


@cache
def describe_operation(operation: Any) -> Operation:
    name = operation.overloadpacket.__name__
    writes = [
        (position, argument.name)
        for position, argument in enumerate(operation._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return Operation(
        name,
        writes,
        is_view=operation.is_view or name == "_unsafe_view",
        is_composite=operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
        is_pointwise=torch.Tag.pointwise in operation.tags or name.startswith("_foreach_"),
        reshapes_in_place=torch.Tag.inplace_view in operation.tags,
    )


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that an RNN or an old graph still refers to."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks  # This registers them with the new contents.


# New functions go above this line.
explain_missing_apis(globals())
