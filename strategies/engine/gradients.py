"""The gradients of an update, wherever the Layout puts them: their norm, clipping, and their place in a checkpoint."""

from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.comm.mesh import Mesh
from fulmen.strategies.common.names import parameter_names
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import is_sharded, multiply_all, norms_in
from fulmen.strategies.engine.layout import Layout
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.scaler import LossScaler, stored_values
from fulmen.strategies.engine.shards import local_tensor, share_owned


def clip_by_value(gradients: list[Tensor], bound: float | Tensor) -> None:
    bound = float(bound)
    for gradient in gradients:
        if bound < torch.finfo(gradient.dtype).max:
            gradient.clamp_(-bound, bound)


def clip_by_norm(gradients: list[Tensor], optimizer: Optimizer, limit: float, run: RunState) -> Tensor:
    """Scale this rank's `gradients` so that the norm over all ranks is at most `limit`. Returns the norm before."""
    norm = total_norm(gradients, optimizer, run)
    multiply_all(gradients, (limit / (norm + 1e-6)).clamp(max=1))
    return norm


def total_norm(gradients: list[Tensor], optimizer: Optimizer, run: RunState) -> Tensor:
    """Over all ranks, and free of the loss scale. `gradients` are this rank's."""
    if run.layout.is_sharded:
        norm = _sharded_norm(optimizer, run)
    else:
        norm = nn.utils.get_total_norm([stored_values(gradient) for gradient in gradients])
    return norm / run.gradient_scale


def _sharded_norm(optimizer: Optimizer, run: RunState) -> Tensor:
    dtype = _at_least_float32(run.precision.weight_dtype or torch.float32)  # the same on every rank
    by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None and run.layout.counts_in_norm(parameter):
            gradient = local_tensor(parameter.grad)
            by_kind[gradient.device, _at_least_float32(gradient.dtype)].append(gradient)
    squares = torch.zeros((), dtype=dtype, device=run.device)
    for (_, wide), gradients in by_kind.items():
        squares += torch.stack(norms_in(gradients, wide)).to(dtype).square().sum()  # One on the host is a scalar here.
    run.mesh.world.sum_tensors([squares])
    return squares.sqrt()


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


# A checkpoint that is saved between two updates holds the gradients that have accumulated so far.


class _Strategy(Protocol):
    mesh: Mesh
    layout: Layout
    module: nn.Module
    optimizers: list[Optimizer]
    scaler: LossScaler | None

    def scale_gradients(self, factor: float) -> None: ...

    def empty_gradient(self, parameter: Tensor) -> Tensor: ...


def gradient_state(strategy: _Strategy) -> dict[str, Any]:
    """The gradients by name. They must have been reduced. Every rank must call this."""
    whole, split = {}, {}
    for name, parameter in _optimized_by_name(strategy).items():
        if parameter.grad is None:
            continue
        partition = strategy.layout.partition(parameter)
        if partition.is_split:
            gradient = parameter.grad  # it is whole if the user has set it
            rows = local_tensor(gradient) if is_sharded(gradient) else partition.local(gradient)
            split[name] = partition.as_shard(rows, parameter.shape)
        else:
            whole[name] = parameter.grad.to_dense()
    return share_owned(whole, strategy.mesh.world) | split


@torch.no_grad()
def load_gradient_state(strategy: _Strategy, saved: dict[str, Any], scale: float) -> None:
    """`saved` holds whole gradients, which carry the loss scale `scale`."""
    for name, parameter in _optimized_by_name(strategy).items():
        if name in saved:
            parameter.grad = strategy.empty_gradient(parameter)
            local_tensor(parameter.grad).copy_(strategy.layout.partition(parameter).local(saved[name]))
    if strategy.scaler is None:
        strategy.scale_gradients(1 / scale)
    else:
        strategy.scaler.gradient_scale = scale


def _optimized_by_name(strategy: _Strategy) -> dict[str, Tensor]:
    return {
        name: parameter
        for optimizer in strategy.optimizers
        for name, parameter in zip(parameter_names(strategy.module, optimizer), parameters_of(optimizer), strict=True)
    }
