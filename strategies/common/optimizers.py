"""Reading and editing the parameters and the state of any optimizer."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.user_code import has_user_wrapper, is_user_code

#: The index of an optimizer among those that wrap each other, and the name of a method.
Method = tuple[int, str]


@dataclass(frozen=True)
class Behaviour:
    """What a sharded strategy must know of an optimizer."""

    #: Why every rank must step all tensors. It continues a sentence that begins with the optimizer's name.
    needs_whole_model: str | None = None
    #: Its state is one table, which `state_dict` lays out as torch does.
    has_plain_state: bool = True
    #: The methods that write to weights.
    writers: tuple[Method, ...] = ()
    #: Those of them that do nothing if they were also the last to be called: a `train` that checks its mode.
    repeatable: tuple[Method, ...] = ()


class JointOptimizer:
    """Several optimizers that make one update, as its hooks and a strategy's methods get them."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:
        return {key: state for optimizer in self.optimizers for key, state in states_of(optimizer).items()}

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(*args, **kwargs)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss


def members_of(optimizer: Any) -> Sequence[Optimizer]:
    """The optimizers that step in place of this one: itself, unless it is joint."""
    return optimizer.optimizers if type(optimizer) is JointOptimizer else (optimizer,)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clear_gradients(optimizer: Optimizer) -> None:
    """`optimizer.zero_grad()`. In torch's own, the profiler's and compiler's wrappers take most of the time."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        return optimizer.zero_grad()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def states_of(optimizer: Any) -> dict[Any, Any]:
    """The optimizer's state by parameter, also through a wrapper that does not pass that attribute on."""
    if hasattr(optimizer, "state"):
        return optimizer.state
    inner = next((value for value in vars(optimizer).values() if hasattr(value, "param_groups")), None)
    return {} if inner is None else states_of(inner)


def replace_parameters(optimizer: Optimizer, replacements: dict[Any, Any]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
    move_state(optimizer, replacements)


def move_state(optimizer: Optimizer, replacements: dict[Any, Any]) -> None:
    states = states_of(optimizer)
    for old, new in replacements.items():
        if old in states:
            states[new] = states.pop(old)


@contextmanager
def swapped_parameters(optimizer: Optimizer, replacements: Mapping[Tensor, Tensor | None]) -> Iterator[None]:
    """Inside, the optimizer has other tensors in place of these parameters, or none. Its groups and schedulers stay."""
    originals = [(group["params"], list(group["params"])) for group in optimizer.param_groups]
    moved = {old: new for old, new in replacements.items() if new is not None and new is not old}
    for group_parameters, original in originals:
        swapped = (replacements.get(parameter, parameter) for parameter in original)
        group_parameters[:] = [tensor for tensor in swapped if tensor is not None]
    move_state(optimizer, moved)
    try:
        yield
    finally:
        move_state(optimizer, {new: old for old, new in moved.items()})
        for group_parameters, original in originals:
            group_parameters[:] = original


@contextmanager
def requiring_gradients(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Autograd accepts hooks and gradients for frozen parameters only inside this."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield parameters
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


#: These treat every element alone, so they can step a slice. Any other optimizer steps whole tensors, at an owner.
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD")


def runs_only_torch(optimizer: Optimizer) -> bool:
    """Whether its step runs none of the user's code."""
    is_patched = has_user_wrapper(vars(optimizer).get("step"))  # torch's schedulers wrap it too
    return not (is_user_code(type(optimizer)) or is_patched or torch_private.has_step_hooks(optimizer))


def is_elementwise(optimizer: Optimizer) -> bool:
    return any(type(optimizer) is getattr(torch.optim, name) for name in _ELEMENTWISE)


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether the optimizer evaluates the model itself, inside its `step`."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return isinstance(optimizer, LBFGS) or (closure is not None and closure.default is closure.empty)
