"""What would go wrong silently when each rank sees only a part of the gradients."""

import inspect

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import nn
from torch.optim import Optimizer, SparseAdam

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizer_contents import OptimizerContents, describe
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


def warn_of_unshared_state(optimizer: Optimizer, group: Group) -> None:
    """For what an optimizer has begun to do only after the steps of its trial. Every rank must call this."""
    contents = OptimizerContents(optimizer)
    numbers = {describe(path): repr(value) for path, value in contents.other_values().items() if type(value) is float}
    by_rank = group.gather((numbers, list(map(describe, contents.loose_paths()))), "save_checkpoint")
    unshared = [name for _, loose in by_rank for name in loose]
    unshared += [name for other, _ in by_rank for name in numbers if other.get(name) != numbers[name]]
    if unshared:
        rank_zero_warn(
            f"{type(optimizer).__name__}.{unshared[0]} is not keyed by parameter, and here each rank has computed it "
            "from its own share of them. So the run or its resume is not exact. Use strategy='ddp'."
        )


def warn_of_gradient_hooks(optimizer: Optimizer) -> None:
    for _, name, method in user_methods(type(optimizer)):
        used = set(names_in(getattr(inspect.unwrap(method), "__code__", ())))
        if used & {"register_hook", "register_post_accumulate_grad_hook"}:
            rank_zero_warn(
                f"{type(optimizer).__name__}.{name} registers gradient hooks, which run before the ranks' gradients "
                "are combined. If it steps there, the result is not that of one device. Use devices=1."
            )
            return


def refuse_local_clipping(module: nn.Module) -> None:
    for _, name, method in user_methods(type(module)):
        if "clip_grad_norm_" in names_in(inspect.unwrap(method).__code__):
            raise ConfigurationError(
                f"{type(module).__name__}.{name} calls clip_grad_norm_, which here would see only one rank's share of "
                "the gradients. Call self.clip_gradients(optimizer, limit), or use strategy='zero1'."
            )
