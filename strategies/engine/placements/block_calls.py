"""Noticing that a block computes: when it is called, and when one of its layers or public methods is.

What is put on the user's modules for that stays behind when they are copied or pickled.
"""

import copy
import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.blocks import replace_method
from fulmen.strategies.common.tree import map_batch
from fulmen.strategies.common.user_code import user_methods


class Block(Protocol):
    is_running: bool

    def begin_forward(self) -> None: ...

    def end_forward(self, output: Any) -> Any: ...

    def watch(self, output: Any) -> object: ...


def intercept_calls(module: nn.Module, parameters: list[Tensor], block: Block, undo: ExitStack) -> None:
    # Hooks, unlike a wrapper, leave a compiled `forward` compiled.
    begin = Hook(torch.compiler.disable(lambda _module, _args: block.begin_forward()))
    end = Hook(torch.compiler.disable(lambda _module, _args, output: block.end_forward(output)))
    undo.enter_context(module.register_forward_pre_hook(begin, prepend=True))
    undo.enter_context(module.register_forward_hook(end, always_call=True))
    split = set(parameters)
    for layer in module.modules():
        if not split.isdisjoint(layer.parameters()):
            for name in _public_methods(layer):
                replace_method(layer, name, _Method(getattr(layer, name), block), undo)


class Hook:
    """A copy or a pickle of the module gets one that does nothing."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return None if self._function is None else self._function(*args)

    def __reduce__(self) -> Any:
        return Hook, ()


class _Method:
    """Without it the method would still be right, but would keep whole weights until the backward pass."""

    def __init__(self, method: Callable[..., Any], block: Block) -> None:
        update_wrapper(self, method, updated=())
        self._method = method
        self._block = block

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._block.is_running:
            return self._call_from_outside(args, kwargs)
        output = self._method(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._block.watch(output)
        return output

    @torch.compiler.disable
    def _call_from_outside(self, args: Any, kwargs: Any) -> Any:
        self._block.begin_forward()
        output = None
        try:
            output = self._method(*args, **kwargs)
        finally:
            output = self._block.end_forward(output)
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._method, memo)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._method,), 0)


def _public_methods(layer: nn.Module) -> set[str]:
    names = {name for _, name, _ in user_methods(type(layer))}
    return {name for name in names if not name.startswith("_") and not hasattr(nn.Module, name)} | {"forward"}


def without_views(output: Any) -> Any:
    """A view that is changed in place, as by ReLU(inplace=True), loses the hook that gathers for its backward pass."""

    def is_at_risk(tensor: Tensor) -> bool:
        return tensor.requires_grad and torch_private.is_view(tensor)

    if not any(map(is_at_risk, tensors_in(output))):
        return output
    return map_batch(output, Tensor, lambda tensor: tensor.clone() if is_at_risk(tensor) else tensor)


def tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    found: list[Tensor] = []
    map_batch(output, Tensor, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found
