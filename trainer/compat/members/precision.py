"""`trainer.precision_plugin`: a view of the strategy's precision, with the names of Lightning's plugins."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.optim.proxy import unwrap
from fulmen.optim.updater import clip_gradients
from fulmen.strategies import Strategy
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.tree import map_batch


class PrecisionView:
    __slots__ = ("_strategy",)

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Fulmen's precision_plugin is only a view, and has no {name}. Use trainer.precision and trainer.scaler, "
            "or override a method of the strategy."
        )

    @property
    def precision(self) -> str:
        return self._strategy.precision.name

    @property
    def scaler(self) -> Any:
        return self._strategy.scaler

    @property
    def device(self) -> str:
        return self._strategy.device.type

    def forward_context(self) -> AbstractContextManager[None]:
        return self._strategy.precision.forward_context(self._strategy.device)

    train_step_context = val_step_context = test_step_context = predict_step_context = forward_context
    autocast_context_manager = forward_context

    def tensor_init_context(self) -> AbstractContextManager[None]:
        return self._strategy.precision.default_dtype()

    module_init_context = tensor_init_context

    def convert_module(self, module: nn.Module) -> nn.Module:
        dtype = self._strategy.precision.weight_dtype
        return module if dtype is None else module.to(dtype)

    def convert_input(self, data: Any) -> Any:
        return self._strategy.precision.convert_batch(data)

    def convert_output(self, data: Any) -> Any:
        dtype = torch.get_default_dtype()
        return map_batch(data, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def main_params(self, optimizer: Optimizer) -> list[Tensor]:
        return parameters_of(optimizer)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        self._strategy.finish_gradients(unwrap(optimizer))

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        if clip_val > 0:
            algorithm = "value" if gradient_clip_algorithm == "value" else "norm"
            clip_gradients(self._strategy, unwrap(optimizer), clip_val, algorithm)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()
