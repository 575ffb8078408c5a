"""What would go wrong silently when each rank sees only a part of the gradients."""

import inspect

from torch import nn
from torch.optim import Optimizer, SparseAdam

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import names_in, user_methods


def refuse_sparse_optimizers(optimizers: list[Optimizer]) -> None:
    if any(isinstance(optimizer, SparseAdam) for optimizer in optimizers):
        raise ConfigurationError("SparseAdam needs sparse gradients, and here they become dense. Use strategy='ddp'.")


def compare_settings(optimizer: Optimizer, group: Group) -> None:
    """An optimizer that keeps a statistic of all parameters in its groups differs between ranks after a step."""
    local_settings = [
        {key: value for key, value in param_group.items() if isinstance(value, float)}
        for param_group in optimizer.param_groups
    ]
    for settings_by_rank in zip(*group.gather(local_settings, "an optimizer step"), strict=True):
        for key in settings_by_rank[0]:
            if len({repr(settings[key]) for settings in settings_by_rank if key in settings}) > 1:
                raise ConfigurationError(
                    f"{type(optimizer).__name__} has another {key!r} on each rank, and here each rank steps only its "
                    "share. Give all ranks the same settings. If it looks at all parameters at once, use "
                    "strategy='ddp'."
                )


def refuse_local_clipping(module: nn.Module) -> None:
    for _, name, method in user_methods(type(module)):
        if "clip_grad_norm_" in names_in(inspect.unwrap(method).__code__):
            raise ConfigurationError(
                f"{type(module).__name__}.{name} calls clip_grad_norm_, which here would see only one rank's share of "
                "the gradients. Call self.clip_gradients(optimizer, limit), or use strategy='zero1'."
            )
