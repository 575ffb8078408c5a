"""Gradients that have accumulated toward an update, for a checkpoint that is saved before it."""

from typing import Any

import torch

from fulmen.strategies.base import Strategy
from fulmen.strategies.common.names import parameter_names
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import is_sharded
from fulmen.strategies.engine.shards import share_owned


def gradient_state(strategy: Strategy) -> dict[str, Any]:
    """The gradients by name. They must have been reduced. Every rank must call this."""
    held = {name: parameter.grad for name, parameter in _trained(strategy).items() if parameter.grad is not None}
    whole = {name: each.to_dense() for name, each in held.items() if not is_sharded(each)}
    sliced = {
        name: strategy.slicing.as_shard(held[name].to_local(), held[name].shape) for name in held if name not in whole
    }
    return share_owned(whole, strategy.group) | sliced


@torch.no_grad()
def load_gradient_state(strategy: Strategy, saved: dict[str, Any], scale: float) -> None:
    for name, parameter in _trained(strategy).items():
        if name in saved:
            parameter.grad = torch.empty_like(parameter)
            if is_sharded(parameter):
                parameter.grad.to_local().copy_(strategy.slicing.part_of(saved[name]))
            else:
                parameter.grad.copy_(saved[name])
    if strategy.scaler is None:
        strategy.scale_gradients(1 / scale)
    else:
        strategy.gradient_scale = scale


def _trained(strategy: Strategy) -> dict[str, Any]:
    return {
        name: parameter
        for optimizer in strategy.optimizers
        for name, parameter in zip(parameter_names(strategy.module, optimizer), parameters_of(optimizer), strict=True)
    }
