"""What `fabric.setup` returns for a model and for an optimizer."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fulmen.fabric.models import Models
from fulmen.fabric.state import load_state, whole_state
from fulmen.optim.proxy import OptimizerProxy, Proxy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.torch_private import is_tracing


class FabricModule(Proxy):
    """Calling it, or a method that its class adds to `nn.Module`, is a step of the strategy."""

    _run_step: Callable[..., Any]
    _models: Models

    def __init__(self, module: nn.Module, run_step: Callable[..., Any], models: Models) -> None:
        super().__init__(module)
        vars(self).update(_run_step=run_step, _models=models)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(self._inner, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if is_tracing():
            raise ConfigurationError(
                "torch.compile cannot trace what fabric.setup returns. Compile the model first: "
                "fabric.setup(torch.compile(model), optimizer)."
            )
        if name in ("module", "_original_module") and not hasattr(self._inner, name):
            return self._inner
        if name in ("device", "dtype") and not hasattr(self._inner, name):
            strategy = self._models.strategy
            return strategy.device if name == "device" else strategy.precision.weight_dtype or torch.get_default_dtype()
        value = getattr(self._inner, name)
        if name != "forward" and not inspect.ismethod(value):
            return value
        is_step = name == "forward" or not hasattr(nn.Module, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = self._run_step(value, args, kwargs) if is_step else value(*args, **kwargs)
            return self if result is self._inner else result  # `model = model.eval()` must keep the proxy.

        call.__wrapped__ = value  # type: ignore[attr-defined]
        return call

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The whole weights. With arguments, as a parent module gives them, it is the original's method."""
        if args or kwargs:
            return self._inner.state_dict(*args, **kwargs)
        return whole_state(self._models, self._inner)

    def load_state_dict(self, state_dict: Any, strict: bool = True, **kwargs: Any) -> Any:
        if any(kwargs.values()) or type(self._inner).load_state_dict is not nn.Module.load_state_dict:
            return self._inner.load_state_dict(state_dict, strict, **kwargs)
        return load_state(self._models, self._inner, state_dict, strict)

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


class FabricOptimizer(OptimizerProxy):
    """Its state is whole, whatever part of it this rank holds."""

    _models: Models

    def __init__(self, optimizer: Optimizer, step: Callable[..., Any], models: Models) -> None:
        super().__init__(optimizer, step)
        vars(self).update(_models=models)

    def state_dict(self) -> Any:
        return whole_state(self._models, self._inner)

    def load_state_dict(self, state_dict: Any) -> None:
        load_state(self._models, self._inner, state_dict, strict=True)
