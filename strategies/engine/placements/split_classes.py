"""The classes that a split weight or gradient has during a run. They pass each use to its SplitTensor."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as torch_dtensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import leaves, map_leaves, tree_map

#: The SplitTensor of each tensor that has one of these classes.
SPLIT_OF: Any = WeakIdKeyDictionary()
#: `tensor.__class__ = cls`, which also works where a class overrides that attribute.
set_class = vars(object)["__class__"].__set__


# Running an operation

_NEEDS_NO_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "get_device", "is_same_size"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "result_type", "__dir__"),
    *("requires_grad_", "detach_", "register_hook", "register_post_accumulate_grad_hook"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "_has_compatible_shallow_copy_type", "__set__", "__delete__"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
}
_ATTRIBUTES_WITH_VALUES = {"T", "mT", "H", "mH", "real", "imag"}
_ROUNDED_BY_AUTOCAST = (
    *(functional.linear, functional.conv1d, functional.conv2d, functional.conv3d),
    *(functional.multi_head_attention_forward, torch.matmul, torch.mm, torch.bmm, torch.addmm, Tensor.matmul),
)
_CONVERSIONS = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16"}


def needs_no_values(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name in _NEEDS_NO_VALUES or (name == "__get__" and function.__self__.__name__ not in _ATTRIBUTES_WITH_VALUES)


def _run(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `function` as if the split tensors among its arguments were ordinary, whole ones."""
    name = getattr(function, "__name__", "")
    if function in (torch.autograd.grad, torch.autograd.backward):
        return _differentiate(function, args, kwargs)
    if needs_no_values(function):
        with torch_private.without_torch_function():
            return function(*args, **kwargs)
    tensors = leaves((args, kwargs), _Watched)
    if not tensors:
        raise ConfigurationError(f"{name} got sharded weights in an unusual container. Pass them in a plain list.")
    splits = [SPLIT_OF[tensor] for tensor in tensors]
    if args and args[0] is tensors[0] and _changes_nothing(name, function, args, kwargs):
        return args[0]
    if name in ("zero_", "_foreach_zero_") and all(split.is_gradient for split in splits):  # as zero_grad does it
        for split in splits:
            split.zero()
        others = [tensor for tensor in leaves(args, Tensor) if not isinstance(tensor, _AtRest)]
        for tensor in others:
            tensor.zero_()
        return args[0] if name == "zero_" else None
    args, kwargs = without_dtensors((tuple(args), kwargs))
    with splits[0].all_whole(tensors):
        if name == "data_ptr":  # a number keeps no memory alive
            splits[0].is_kept = True
        result = function(*args, **kwargs)
    if type(result) is Tensor and result.dim() == 0 and not name.endswith("_") and "out" not in kwargs:
        return with_methods(result)
    return result


def without_dtensors(arguments: Any) -> Any:
    """Whole tensors in place of torch's own DTensors."""
    return tree_map(lambda value: type(value) is torch_dtensor.DTensor, torch_dtensor.DTensor.full_tensor, arguments)


def _changes_nothing(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """As in `module.to(module.device)` and `module.load_state_dict(module.state_dict())`, which touch every weight."""
    if name == "copy_" and len(args) > 1:
        return isinstance(args[1], _AtRest) and SPLIT_OF[args[1]] is SPLIT_OF[args[0]]
    return converts_nothing(function, args, kwargs)


def converts_nothing(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if getattr(function, "__name__", "") not in _CONVERSIONS:
        return False
    others, kwargs = map_leaves((tuple(args[1:]), kwargs), Tensor, lambda tensor: tensor.new_empty(0))
    empty = args[0].new_empty([0] * args[0].dim())
    return function(empty, *others, **kwargs) is empty


def _differentiate(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A weight whose gradient is asked for is named by its place in the graph, which needs no values."""
    inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
    fills_zeros = kwargs.get("materialize_grads")  # torch does not do this for edges
    args, kwargs = map_leaves((tuple(args), kwargs), _Watched, torch_private.gradient_edge)
    if not fills_zeros:
        return function(*args, **kwargs)
    gradients = function(*args, **kwargs | {"materialize_grads": False, "allow_unused": True})
    return tuple(torch.zeros_like(x) if found is None else found for x, found in zip(inputs, gradients, strict=True))  # type: ignore[arg-type]


# The classes


class _Managed:
    """What a split tensor does both inside and outside its block."""

    __slots__ = ()

    @property
    def data(self) -> Tensor:
        return _alias_of(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:
            _assign(self, values.data if isinstance(values, _Managed) else values)

    # torch does not pass these to `__torch_function__`.

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        return _as_ordinary(self, "set_", *args, **kwargs)

    def as_subclass(self, cls: type) -> Tensor:
        return _as_ordinary(self, "as_subclass", cls)

    def __repr__(self) -> str:
        return _as_ordinary(self, "__repr__")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_ordinary(self, "__reduce_ex__", protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _as_ordinary(self, "__deepcopy__", memo)


class _InBlock(_Managed):
    """Operations run at full speed. The buffer is about to be freed, so it is not handed out."""

    __slots__ = ()

    def detach(self) -> Tensor:
        # Compiled graphs and activation checkpointing detach what they save, and write to none of it.
        if torch.compiler.is_compiling() or torch_private.is_in_backward():
            return super().detach()  # type: ignore[misc]
        return _alias_of(self)

    def numpy(self, **options: Any) -> Any:
        return _as_ordinary(self, "numpy", **options)


class _Watched(_Managed):
    """Its memory does not have its exact values, so every operation is noticed."""

    __slots__ = ()


class _Rounded(_InBlock, _Watched):
    """It was gathered in autocast's type. An operation that would not round it first fetches the exact values."""

    __slots__ = ()
    autocast_device: str
    autocast_dtype: torch.dtype

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device = cls.autocast_device
        is_cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == cls.autocast_dtype
        if function in _ROUNDED_BY_AUTOCAST and is_cast and len(types) == 1:
            with torch_private.without_torch_function():
                return function(*args, **kwargs or {})
        return _run_uncompiled(function, args, kwargs or {})

    def detach(self) -> Tensor:
        with torch_private.without_torch_function():
            return super().detach()


class _AtRest(_Watched):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run_uncompiled(function, args, kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that code which asks `isinstance(weight, DTensor)` still learns that it is sharded."""
        return torch_dtensor.DTensor

    # Version 0.1.0 showed DTensors, so the parts of that interface which read a tensor are here.

    def to_local(self, **_: Any) -> Tensor:
        return SPLIT_OF[self].local()

    def full_tensor(self, **_: Any) -> Tensor:
        return self.clone()  # type: ignore[attr-defined]

    def redistribute(self, *args: Any, **kwargs: Any) -> Tensor:
        return SPLIT_OF[self].as_dtensor().redistribute(*args, **kwargs)

    @property
    def device_mesh(self) -> Any:
        return SPLIT_OF[self].source.device_mesh

    @property
    def placements(self) -> Any:
        return SPLIT_OF[self].source.placements

    def detach(self) -> Tensor:
        caller = torch_private.caller_name()
        if caller == "_save_to_state_dict":  # which must not fetch the whole model
            return SPLIT_OF[self].lazy_view(watching_class(Tensor, in_block=False))
        if caller == "__new__":  # nn.Parameter insists on the same class
            return SPLIT_OF[self].lazy_view(type(self))
        return _alias_of(self)


@cache
def watching_class(plain_class: type, in_block: bool) -> type:
    if in_block:
        return type(plain_class.__name__, (_InBlock, plain_class), {})
    return type("DTensor", (_AtRest, plain_class), {})  # programs for version 0.1.0 know a sharded weight by this name


@cache
def rounded_class(plain_class: type, device_type: str, dtype: torch.dtype | None) -> type:
    return type(
        plain_class.__name__, (_Rounded, plain_class), {"autocast_device": device_type, "autocast_dtype": dtype}
    )


def with_methods(values: Tensor, **more: Any) -> Tensor:
    """The same values, for code that expects a DTensor, as in `weight.norm().full_tensor()`.

    It is a plain Tensor, because compiled code refuses a subclass. Its copies and pickles have none of the additions.
    """
    shown = values.view_as(values) if values.requires_grad else values.detach()
    vars(shown).update(more, full_tensor=values.clone, __getstate__=dict, __deepcopy__=values.__deepcopy__)
    return shown


_run_uncompiled = torch.compiler.disable(_run)


@torch.compiler.disable
def _alias_of(tensor: Any) -> Tensor:
    split = SPLIT_OF[tensor]
    values = split.alias()
    if isinstance(tensor, _InBlock):
        return values

    def copy_(other: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return values.copy_(without_dtensors(other), *args, **kwargs)

    layout = {"device_mesh": split.source.device_mesh, "placements": split.source.placements}
    return with_methods(values, to_local=split.local, copy_=copy_, **layout)


@torch.compiler.disable
def _assign(tensor: Any, values: Tensor) -> None:
    SPLIT_OF[tensor].assign(tensor, values)


@torch.compiler.disable
def _as_ordinary(tensor: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    with SPLIT_OF[tensor].all_whole(leaves((tensor, args), _Managed)):
        return getattr(tensor, method)(*args, **kwargs)
