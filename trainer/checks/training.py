"""Mistakes that show once a fit has its optimizers and its loaders."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from fulmen.checks.findings import Finding
from fulmen.hooks import ModuleHooks
from fulmen.optim.closures import insists_on_closure
from fulmen.optim.schedulers import SchedulerConfig
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.optimizers import needs_closure, parameters_of
from fulmen.strategies.common.user_code import accepts, overrides

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


def check_automatic(trainer: Trainer) -> Iterator[Finding]:
    """What must hold for optimizers and schedulers that the Trainer steps."""
    optimizer = trainer.optimizers[0]
    if len(trainer.optimizers) > 1:
        yield from check_joint_update(trainer)
    if needs_closure(optimizer) and (trainer.accumulate_grad_batches > 1 or trainer.precision == "16-mixed"):
        yield Finding(
            "error",
            f"{type(optimizer).__name__} evaluates the loss several times a step, so it works with neither "
            "accumulate_grad_batches nor precision='16-mixed'.",
            "Use a larger batch, or 'bf16-mixed'.",
        )
    if needs_closure(optimizer) and trainer.skip_nonfinite:
        message = "skip_nonfinite cannot stop an optimizer that evaluates the loss itself."
        yield Finding("error", message, "Leave it out.")
    for config in trainer.lr_scheduler_configs:
        yield from check_scheduler(config, trainer.lightning_module)


def check_joint_update(trainer: Trainer) -> Iterator[Finding]:
    """Several optimizers share one backward pass, and each parameter is stepped once."""
    manually = "set self.automatic_optimization = False, and step those that self.optimizers() returns"
    parameters = trainer.lightning_module.named_parameters()
    names: dict[Tensor, str] = {parameter: plain_name(name) for name, parameter in parameters}
    holders: dict[Tensor, str] = {}
    for index, optimizer in enumerate(trainer.optimizers):
        label = f"optimizer {index} ({type(optimizer).__name__})"
        if needs_closure(optimizer) or insists_on_closure(optimizer):
            message = f"Of several optimizers, {label} evaluates the loss itself, so they cannot share a backward pass."
            yield Finding("error", message, f"Use it alone, or {manually}.")
        if shared := [parameter for parameter in parameters_of(optimizer) if parameter in holders]:
            more = f" and {len(shared) - 1} more" if len(shared) > 1 else ""
            message = f"Both {holders[shared[0]]} and {label} would step {names.get(shared[0], 'a tensor')}{more}."
            yield Finding("error", message, f"Give each parameter to one optimizer, or {manually}.")
        holders |= dict.fromkeys(parameters_of(optimizer), label)


def check_scheduler(config: SchedulerConfig, module: ModuleHooks) -> Iterator[Finding]:
    """What must hold for a scheduler that the Trainer steps."""
    name = type(config.scheduler).__name__
    if config.reduce_on_plateau and config.monitor is None:
        yield Finding("error", f"{name} needs a score.", 'Return {"scheduler": ..., "monitor": "val_loss"} for it.')
    if isinstance(config.scheduler, OneCycleLR | CyclicLR) and config.interval == "epoch":
        message = f"{name} is meant to step after each batch, but steps once an epoch."
        yield Finding("warning", message, 'Add "interval": "step".')
    step = getattr(config.scheduler, "step", None)
    can_step = step is not None and accepts(step, 1 if config.reduce_on_plateau else 0)
    if not can_step and not overrides(module, "lr_scheduler_step", ModuleHooks):
        message = f"{name} does not step as torch's schedulers do."
        yield Finding("error", message, "Override lr_scheduler_step to step it.")


def check_validation_interval(trainer: Trainer) -> Iterator[Finding]:
    """`val_check_interval` must fit the length of the training epoch."""
    if not trainer.enable_validation:
        return
    interval, length = trainer.val_check_interval, trainer._counted_batches
    if isinstance(interval, float) and interval != 1 and length == math.inf:
        message = f"val_check_interval={interval} is a fraction, but the loader has no length."
        yield Finding("error", message, "Give a count.")
    if isinstance(interval, int) and interval > length and trainer.check_val_every_n_epoch is not None:
        yield Finding(
            "error",
            f"val_check_interval={interval} is more than the {length} batches of an epoch, so it would never validate.",
            "Lower it, or count across epochs with check_val_every_n_epoch=None.",
        )
