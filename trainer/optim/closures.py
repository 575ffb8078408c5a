"""When the closure of `optimizer.step(closure)` runs: before the strategy's `step` if possible, or else inside it."""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies import Strategy
from fulmen.strategies.common.optimizers import needs_closure, parameters_of
from fulmen.strategies.common.user_code import is_user_code


def evaluates_closure_first(optimizer: Optimizer, strategy: Strategy) -> bool:
    """Whether the closure runs before the strategy steps, so that the strategy sees the gradients.

    torch's optimizers, apart from LBFGS, call it once and before they do anything else. Another optimizer may first
    move the weights, as SAM does. It keeps the choice of the moment, unless a user's strategy needs the gradients.
    """
    if needs_closure(optimizer):
        return False
    if not is_user_code(type(optimizer)):
        return True
    return is_user_code(type(strategy).step) or is_user_code(type(strategy).optimizer_step)


class ReplayingClosure:
    """Takes the place of a closure that has just run. The first call returns that loss, and later calls evaluate."""

    def __init__(self, evaluate: Callable[[], Any], loss: Any, optimizer: Optimizer) -> None:
        self._evaluate = evaluate
        self._loss = loss
        self._is_replayed = False
        #: If this parameter has lost its gradient by the first call, the optimizer has used it and wants a new one.
        self._sentinel: Tensor | None = None
        if is_user_code(type(optimizer)):
            with_gradient = (parameter for parameter in parameters_of(optimizer) if parameter.grad is not None)
            self._sentinel = next(with_gradient, None)

    def __call__(self) -> Any:
        is_cleared = self._sentinel is not None and self._sentinel.grad is None
        replays = not (self._is_replayed or is_cleared)
        self._is_replayed = True
        return self._loss if replays else self._evaluate()


def insists_on_closure(optimizer: Optimizer) -> bool:
    """Whether `step` fails without a closure, although its signature may give it a default."""
    return _class_insists(type(optimizer))  # type: ignore[arg-type]


@cache
def _class_insists(kind: type) -> bool:
    """Only the source can tell: a step without a closure would have changed the optimizer before it failed."""
    for cls in filter(is_user_code, kind.__mro__):
        try:
            source = inspect.getsource(vars(cls)["step"])
            tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
        except (KeyError, OSError, TypeError, SyntaxError):
            continue
        if _has_use_of_closure(tree):
            return True
    return False


def _has_use_of_closure(function: ast.AST) -> bool:
    """Whether the code calls `closure`, and never asks for it except to raise an error."""
    is_called = False
    for node in ast.walk(function):
        if isinstance(node, ast.If | ast.IfExp | ast.BoolOp):
            asked = node if isinstance(node, ast.BoolOp) else node.test
            raises = isinstance(node, ast.If) and any(isinstance(line, ast.Raise) for line in node.body + node.orelse)
            if not raises and any(isinstance(part, ast.Name) and part.id == "closure" for part in ast.walk(asked)):
                return False
        is_called |= isinstance(node, ast.Call) and ast.unparse(node.func) == "closure"
    return is_called
