"""Code that would see only some of the gradients, under a strategy that shards them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fulmen.checks.findings import Finding
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.torch_private import has_hooks_after_accumulation
from fulmen.strategies.common.user_code import is_user_code, names_in

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_HOOKS_WITH_GRADIENTS = (
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "on_train_batch_end",
)
_READS_GRADIENTS = {"grad", "clip_grad_norm_"}


def check_sharded_gradients(trainer: Trainer) -> Iterator[Finding]:
    sharding, module = trainer.strategy.sharding, trainer.lightning_module
    if sharding is None:
        return
    for name, parameter in module.named_parameters():
        if has_hooks_after_accumulation(parameter):
            message = f"{plain_name(name)} has a post-accumulate-grad hook, but its gradient goes into a bucket first."
            yield Finding("warning", f"{message} The hook will not see it.", "Use strategy='ddp'.")
            break
    if sharding.keeps_whole_gradients or trainer.world_size == 1:
        return
    for owner in (module, *trainer.callbacks):
        for name in _HOOKS_WITH_GRADIENTS:
            hook = inspect.unwrap(getattr(owner, name, print))
            if is_user_code(hook) and not _READS_GRADIENTS.isdisjoint(names_in(getattr(hook, "__code__", None))):
                yield Finding(
                    "warning",
                    f"{type(owner).__name__}.{name} reads gradients. A weight that is not in a sharded block has its "
                    "`grad` on one rank only, so a norm or a sum over them will be too small.",
                    "Take the norm from utilities.grad_norm or self.clip_gradients, or use strategy='zero1'.",
                )
