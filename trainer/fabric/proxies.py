"""What `fabric.setup` hands back for a model and an optimizer: the object itself, with a few calls rerouted."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch import nn

from fulmen.strategies.common.errors import ConfigurationError

if TYPE_CHECKING:
    from fulmen.fabric.models import Models


class Proxy:
    """Attributes, names and `isinstance` are the inner object's, and a copy or a pickle is one of that object."""

    _inner: Any
    #: The method of the Fabric that a step goes through.
    _route: Callable[..., Any]
    _models: Models

    def __init__(self, inner: Any, route: Callable[..., Any], models: Models) -> None:
        vars(self).update(_inner=inner, _route=route, _models=models)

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
    return value._inner if issubclass(type(value), Proxy) else value


class FabricModule(Proxy):
    """Calling it, or a method that its class adds to `nn.Module`, is a step of the strategy."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._route(self._inner, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if torch.compiler.is_compiling():
            raise ConfigurationError(
                "torch.compile cannot trace what fabric.setup returns. Compile the model first: "
                "fabric.setup(torch.compile(model), optimizer)."
            )
        value = getattr(self._inner, name, self._inner) if name == "module" else getattr(self._inner, name)
        if name != "forward" and not inspect.ismethod(value):
            return value
        is_step = name == "forward" or not hasattr(nn.Module, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = self._route(value, args, kwargs) if is_step else value(*args, **kwargs)
            return self if result is self._inner else result  # as after `model = model.eval()`

        call.__wrapped__ = value  # type: ignore[attr-defined]
        return call

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The whole weights. With arguments, as a parent module gives them, it is the original's method."""
        return self._inner.state_dict(*args, **kwargs) if args or kwargs else self._models.whole_state(self._inner)

    def load_state_dict(self, state_dict: Any, strict: bool = True, **kwargs: Any) -> Any:
        if any(kwargs.values()) or type(self._inner).load_state_dict is not nn.Module.load_state_dict:
            return self._inner.load_state_dict(state_dict, strict, **kwargs)
        return self._models.load_state(self._inner, state_dict, strict)

    def mark_forward_method(self, method: Any) -> None:
        """Lightning needs this before a method other than `forward` computes. Here it only checks the name."""
        if isinstance(method, str):
            getattr(self._inner, method)

    def __getitem__(self, key: Any) -> Any:
        return self._inner[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return True


class FabricOptimizer(Proxy):
    @property
    def optimizer(self) -> Any:
        return self._inner

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        return self._route(self._inner, closure, options)

    def state_dict(self) -> Any:
        return self._models.whole_state(self._inner)

    def load_state_dict(self, state_dict: Any) -> None:
        self._models.load_state(self._inner, state_dict, strict=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":  # a scheduler wraps the method that it finds, and the inner one must not lead back here
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)
