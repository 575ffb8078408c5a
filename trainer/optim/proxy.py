"""What the user's code gets in place of its optimizer: the optimizer itself, with `step` sent through an Updater."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, SupportsIndex

from torch.optim import Optimizer


class Proxy:
    """Attributes, names and `isinstance` are the inner object's, and a copy or a pickle is one of that object.

    An assignment goes to the inner object too, so a subclass sets its attributes through `vars(self)`.
    """

    _inner: Any

    def __init__(self, inner: Any) -> None:
        vars(self)["_inner"] = inner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return unwrap, (self._inner,)


def unwrap(value: Any) -> Any:
    """The object inside a proxy. Any other value is returned as it is."""
    return value._inner if issubclass(type(value), Proxy) else value


class OptimizerProxy(Proxy):
    """`proxy.step(closure, **options)` calls the given `step(optimizer, closure, **options)`."""

    _routed_step: Callable[..., Any]

    def __init__(self, optimizer: Optimizer, step: Callable[..., Any]) -> None:
        super().__init__(optimizer)
        vars(self)["_routed_step"] = step

    @property
    def optimizer(self) -> Optimizer:
        return self._inner

    _optimizer = optimizer

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        return self._routed_step(self._inner, closure, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":  # A scheduler wraps the method that it finds, and the inner one must not lead back here.
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return unwrap(other) is self._inner

    def __hash__(self) -> int:
        return hash(self._inner)


class ModuleOptimizer(OptimizerProxy):
    """The proxy that a Module gets, from `self.optimizers()` and in `optimizer_step`."""

    _toggled: Callable[[Optimizer], AbstractContextManager[None]]

    def __init__(
        self,
        optimizer: Optimizer,
        step: Callable[..., Any] | None = None,
        toggled: Callable[[Optimizer], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        super().__init__(optimizer, step or _step_directly)
        vars(self)["_toggled"] = toggled

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """`module.toggled_optimizer(self)`. `sync_grad` is needless: the result is the same either way."""
        with self._toggled(self._inner):
            yield


def _step_directly(optimizer: Optimizer, closure: Callable[[], Any] | None, **options: Any) -> Any:
    return optimizer.step(**options) if closure is None else optimizer.step(closure, **options)
