"""Running an optimizer's methods inside a context: its `step`, and those that its class adds, such as `eval`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from types import CodeType, MethodType
from typing import Any

from torch.optim import Optimizer

from fulmen.strategies.common.optimizer_contents import OptimizerContents
from fulmen.strategies.common.user_code import is_user_code, user_methods

_CALLED_BY_TORCH = ("step", "__init__", "add_param_group", "state_dict", "load_state_dict")

MakeContext = Callable[[], AbstractContextManager[Any]]


def call_inside(make_context: MakeContext, step: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call `step` inside the context, but its closure outside."""
    with ExitStack() as stack:

        def outside(closure: Callable[..., Any]) -> Callable[..., Any]:
            def evaluate(*args: Any, **kwargs: Any) -> Any:
                stack.close()
                loss = closure(*args, **kwargs)
                stack.enter_context(make_context())
                return loss

            return evaluate

        if options.get("closure") is not None:
            options["closure"] = outside(options["closure"])
        elif args and callable(args[0]):
            args = (outside(args[0]), *args[1:])
        stack.enter_context(make_context())
        return step(*args, **options)


@contextmanager
def intercepted(optimizer: Any, name: str, call: Callable[..., Any]) -> Iterator[None]:
    """Inside, `optimizer.name(*args)` is `call(method, *args)`. torch has hooks for `step` only, and wrappers none."""
    method, attributes = getattr(optimizer, name), vars(optimizer)
    was_patched, is_active = name in attributes, True

    @wraps(getattr(method, "__func__", method))
    def intercept(instance: Any, *args: Any, **kwargs: Any) -> Any:
        if instance is not optimizer:  # a deep copy has taken this attribute along
            return getattr(type(instance), name)(instance, *args, **kwargs)
        return call(method, *args, **kwargs) if is_active else method(*args, **kwargs)

    bound = attributes[name] = MethodType(intercept, optimizer)
    try:
        yield
    finally:
        is_active = False  # a scheduler may have wrapped it in turn, and then it stays
        if attributes.get(name) is bound:
            del attributes[name]
            if was_patched:
                attributes[name] = method


class OwnMethods:
    """The methods of one class that torch's optimizers lack, and the names that their code uses."""

    def __init__(self, cls: type) -> None:
        self.functions: dict[str, Any] = {}
        self._direct_names: dict[str, set[Any]] = {}
        for _, name, function in user_methods(cls):
            self.functions.setdefault(name, function)
            code = getattr(inspect.unwrap(function), "__code__", None)
            self._direct_names.setdefault(name, set()).update(_attributes_in(code))

    def names_used(self, name: str) -> set[Any]:
        """By this method, and by those that it calls."""
        used: set[str] = set()
        pending = [name]
        while pending:
            new = self._direct_names.get(pending.pop(), set()) - used
            used |= new
            pending += new
        return used

    def reaching_weights(self) -> list[str]:
        """Those that go through the parameters or the state, and that the user can call."""
        return [
            name
            for name in self.functions
            if not (hasattr(Optimizer, name) or name.startswith("__"))
            and not self.names_used(name).isdisjoint(("param_groups", "state"))
            and (self.takes_no_arguments(name) or not self.is_helper(name))
        ]

    def takes_no_arguments(self, name: str) -> bool:
        _, *arguments = inspect.signature(self.functions[name]).parameters.values()
        return all(
            argument.default is not argument.empty or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
            for argument in arguments
        )

    def is_generator(self, name: str) -> bool:
        """As a context manager is."""
        return inspect.isgeneratorfunction(inspect.unwrap(self.functions[name]))

    def is_helper(self, name: str) -> bool:
        """Whether the optimizer calls it itself."""
        return any(name in self.names_used(caller) for caller in _CALLED_BY_TORCH)


def _attributes_in(code: Any) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _attributes_in(constant)


def with_inner_optimizers(optimizer: Optimizer) -> list[Any]:
    """The optimizer and those that it wraps, unless they are torch's. The order is the same on every rank."""
    objects = OptimizerContents(optimizer).objects
    return [value for value in objects if hasattr(value, "param_groups") and is_user_code(type(value))]
