"""A weight of which each tensor peer holds a part, and which is whole for whoever uses it.

The user's Parameter stays in the module and in the optimizer, but has no memory. A second Parameter, the *part*, has
this rank's values. The split layer computes with the part, and the data-parallel engine treats that as an ordinary
weight. Any other use of the Parameter or of its gradient works on a gathered copy, and writes go back to the parts.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.strategies.engine.layout import Partition, Split
from fulmen.strategies.engine.placements import split_classes
from fulmen.strategies.engine.shards import local_tensor
from fulmen.strategies.tensor_parallel.copies import Key, SplitWeights
from fulmen.strategies.tensor_parallel.logits import gather


class SplitWeight:
    """Takes over `parameter`, which must have its whole shape, until `restore`."""

    def __init__(self, parameter: Tensor, part: nn.Parameter, dim: int, name: str, owner: SplitWeights) -> None:
        self.parameter, self.part, self.dim, self.name, self.owner = parameter, part, dim, name, owner
        self.shape = parameter.shape
        self.number = len(owner.weights)
        self.partition = Partition((Split("tensor", dim),), owner.mesh.sizes, owner.mesh.world.rank)
        self._plain_class = type(parameter)
        #: Code that goes round torch's operations to read it gets NaN, and not a plausible number.
        self._placeholder = part.new_full((), float("nan")).expand(self.shape)
        self._state_entries: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._passes_hooks = False
        owner.weights.append(self)
        if torch_private.has_hooks_after_accumulation(parameter):
            raise ConfigurationError(f"{name} is split, so register its post-accumulate hook in on_train_start.")
        if torch_private.gradient_hooks([parameter]):
            self.pass_hooks()
        parameter.grad = None
        parameter.data = self._placeholder
        with torch.inference_mode(False), torch.enable_grad():
            #: Only an autograd Function sends a gradient here. The node has its hook for as long as it is held.
            self._accumulator: Any = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
        self._guard = self._accumulator.register_prehook(self._refuse_gradient)
        parameter.requires_grad_(part.requires_grad)
        self._show(parameter, self._plain_class, is_gradient=False)

    def _refuse_gradient(self, _gradients: Any) -> None:
        raise ConfigurationError(
            f"{self.name} is split, and was given to an autograd Function, whose gradient would not reach its parts. "
            "Pass `weight.clone()`, or leave the layer out of the plan."
        )

    def _show(self, tensor: Tensor, plain_class: type, is_gradient: bool) -> Any:
        vars(tensor)["_split"] = _Role(self, is_gradient)
        split_classes.set_class(tensor, _class_of_split(plain_class))
        return tensor

    def restore(self, values: Tensor) -> None:
        """Make the Parameter an ordinary one again, with these whole values."""
        self._guard.remove()
        self._accumulator = None
        for tensor in (self.parameter, *self._state_entries.values()):
            split_classes.set_class(tensor, self._plain_class if tensor is self.parameter else Tensor)
            del vars(tensor)["_split"]
            tensor.data = values

    def held(self, is_gradient: bool) -> Tensor | None:
        return self.part.grad if is_gradient else self.part

    def gather(self, part: Tensor) -> Tensor:
        return gather(part.to(self.owner.device), self.dim, self.shape, self.owner.device_mesh).clone()

    def write(self, whole: Tensor, is_gradient: bool) -> None:
        if (held := self.held(is_gradient)) is not None:
            with torch_private.plain_computation():
                held.data.copy_(self.partition.local(whole))

    def stand_in(self, is_gradient: bool) -> Tensor:
        """What the gradient, or an entry of a state dict, is for the user."""
        tensor = self._show(self._placeholder.detach(), Tensor, is_gradient)
        if not is_gradient:
            self._state_entries[id(tensor)] = tensor
        return tensor

    def pass_hooks(self) -> None:
        """The Parameter's hooks get the whole gradient."""

        def run_hooks(part: Tensor) -> Tensor | None:
            if not (hooks := torch_private.gradient_hooks([self.parameter])):
                return None
            whole = self.gather(part)
            for hook in hooks:
                whole = whole if (changed := hook(whole)) is None else changed
            return self.partition.local(whole).contiguous()

        if not self._passes_hooks:
            self._passes_hooks = True
            self.part.register_hook(run_hooks)


class _Role(NamedTuple):
    weight: SplitWeight
    is_gradient: bool

    @property
    def key(self) -> Key:
        return self.weight.number, self.is_gradient


class _AsWhole(torch.autograd.Function):
    """Every peer computes the same gradient for a whole copy, and keeps its part of it."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, whole: Tensor, partition: Partition) -> Tensor:
        ctx.partition = partition
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.partition.local(gradient), None, None


def weight_of(tensor: Any) -> SplitWeight | None:
    return tensor._split.weight if isinstance(tensor, _Split) else None


class _Split:
    """The class that a split weight and its gradient have."""

    __slots__ = ()
    _split: _Role

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(function, args, kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that code which asks `isinstance(weight, DTensor)` learns that it is split."""
        return DTensor

    @property
    def _is_parameter(self) -> bool:
        return self is self._split.weight.parameter

    def _whole(self) -> Tensor:
        weight = self._split.weight
        whole = weight.owner.whole(self._split.key)
        if self.requires_grad and torch.is_grad_enabled():
            return _AsWhole.apply(weight.part, whole, weight.partition)
        return whole.detach()

    @property
    def requires_grad(self) -> bool:
        return self._is_parameter and self._split.weight.part.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if self._is_parameter:
            self._split.weight.part.requires_grad_(value)
            with torch_private.without_torch_function():
                Tensor.requires_grad_(self, value)  # type: ignore[arg-type]

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        weight = self._split.weight
        return weight.stand_in(is_gradient=True) if self._is_parameter and weight.part.grad is not None else None

    @grad.setter
    def grad(self, gradient: Any) -> None:
        weight = self._split.weight
        if isinstance(gradient, _Split) and gradient._split.key == (weight.number, True):
            return
        with torch.no_grad():
            part = None if gradient is None else weight.partition.local(gradient).clone()
        weight.owner.copies.pop((weight.number, True), None)
        weight.part.grad = part

    @property
    def data(self) -> Tensor:
        whole = self._split.weight.owner.whole(self._split.key)
        return split_classes.with_methods(whole.detach(), to_local=self.to_local)

    @data.setter
    def data(self, values: Tensor) -> None:
        weight = self._split.weight
        if values is self:
            return
        if (values.shape, values.dtype) != (weight.shape, weight.part.dtype):
            raise ConfigurationError(
                f"{weight.name} is split as {list(weight.shape)} {weight.part.dtype}, and cannot become "
                f"{list(values.shape)} {values.dtype}. Do that before the run."
            )
        weight.owner.assign(self._split.key, values)

    def detach(self) -> Tensor:
        caller = torch_private.caller_name()
        if caller == "__new__":
            raise ConfigurationError(f"{self._split.weight.name} is split. Make the Parameter from its `clone()`.")
        if caller == "_save_to_state_dict":  # which must not gather the whole model
            return self._split.weight.stand_in(is_gradient=False)
        return self.data

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        self._split.weight.pass_hooks()
        with torch_private.without_torch_function():
            return super().register_hook(hook)  # type: ignore[misc]

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        return self._split.weight.part.register_post_accumulate_grad_hook(lambda _part: hook(self))

    def _as_ordinary(self) -> Tensor:
        values = self._split.weight.owner.whole(self._split.key).clone()
        return nn.Parameter(values, self.requires_grad) if self._is_parameter else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._as_ordinary()

    def __repr__(self) -> str:
        return f"{self._split.weight.name} {list(self._split.weight.shape)}, split along {self._split.weight.dim}"

    # The methods of a DTensor that read it

    def to_local(self, **_: Any) -> Tensor:
        weight = self._split.weight
        weight.owner.write_back()
        return local_tensor(weight.held(self._split.is_gradient)).detach()

    def full_tensor(self, **_: Any) -> Tensor:
        return self._whole().clone()

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._split.weight.owner.device_mesh

    @property
    def placements(self) -> Any:
        return (Shard(self._split.weight.dim),)


@cache
def _class_of_split(plain_class: type) -> type:
    return type("SplitWeight", (_Split, plain_class), {})


@torch.compiler.disable
def _run(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` as if the split tensors among its arguments were ordinary, whole ones."""
    if split_classes.needs_no_values(function):
        with torch_private.without_torch_function():
            return function(*args, **kwargs)
    if function in (torch.autograd.grad, torch.autograd.backward):
        return _differentiate(function, args, kwargs)
    name, tensors = getattr(function, "__name__", ""), leaves((args, kwargs), _Split)
    if not tensors:
        raise ConfigurationError(f"{name} got split weights in an unusual container. Pass them in a plain list.")
    is_method = bool(args) and args[0] is tensors[0]
    if is_method and name == "copy_" and isinstance(args[1], _Split) and args[1]._split == args[0]._split:
        return args[0]
    if is_method and split_classes.converts_nothing(function, args, kwargs):
        return args[0]
    if name in ("zero_", "_foreach_zero_") and all(tensor._split.is_gradient for tensor in tensors):
        function(*map_leaves(tuple(args), _Split, _Split.to_local))
        return args[0] if is_method else None
    whole_args, kwargs = split_classes.without_dtensors(map_leaves((tuple(args), kwargs), _Split, _Split._whole))
    result = function(*whole_args, **kwargs)
    if name in ("data_ptr", "storage", "untyped_storage"):
        tensors[0]._split.weight.owner.copies[tensors[0]._split.key].is_addressed = True
    if is_method and result is whole_args[0] and name.endswith("_"):
        return args[0]
    return split_classes.with_methods(result) if type(result) is Tensor and result.dim() == 0 else result


def _differentiate(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The parts are what autograd knows."""
    inputs = args[1] if function is torch.autograd.grad else ()
    args, kwargs = map_leaves((tuple(args), kwargs), _Split, lambda tensor: tensor._split.weight.part)
    gradients = function(*args, **kwargs)
    if gradients is None:
        return None
    pairs = zip(map(weight_of, inputs), gradients, strict=True)
    return tuple(found if weight is None or found is None else weight.gather(found) for weight, found in pairs)
