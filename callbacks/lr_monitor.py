"""Logs the learning rate of every parameter group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.errors import ConfigurationError, require_choice

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class LearningRateMonitor(Callback):
    """Logs learning rates each logging step or each epoch: by default, as often as their scheduler steps."""

    def __init__(
        self,
        logging_interval: Literal["step", "epoch"] | None = None,
        log_momentum: bool = False,
        log_weight_decay: bool = False,
    ) -> None:
        if logging_interval is not None:
            require_choice("logging_interval", logging_interval, ("step", "epoch"))
        self.logging_interval = logging_interval
        self.log_momentum = log_momentum
        self.log_weight_decay = log_weight_decay
        self.lrs: dict[str, list[float]] = {}
        self.last_momentum_values: dict[str, float | None] = {}
        self.last_weight_decay_values: dict[str, float | None] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not trainer.loggers and not trainer.fast_dev_run:
            raise ConfigurationError(
                "LearningRateMonitor has nowhere to write. Give the Trainer a logger, or remove the callback."
            )
        self.lrs = {name: [] for name, _, _ in _named_groups(trainer)}
        self.last_momentum_values = {f"{name}-momentum": None for name in self.lrs}
        self.last_weight_decay_values = {f"{name}-weight_decay": None for name in self.lrs}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self.logging_interval != "step" and not trainer.progress.batches_done:
            self._record(trainer, "epoch")

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        if trainer.is_logging_step and self.logging_interval != "epoch":
            self._record(trainer, "step")

    def _record(self, trainer: Trainer, moment: str) -> None:
        """Log the groups that are due at this `moment`, which is "step" or "epoch"."""
        values = self._extract_stats(trainer, moment if self.logging_interval is None else "any")
        if values and trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.log_metrics(values, trainer.progress.logger_step)

    def _extract_stats(self, trainer: Trainer, interval: str) -> dict[str, float]:
        """The values of the groups whose scheduler has this `interval`, or "any". Subclasses rename them here."""
        values: dict[str, float] = {}
        for name, group, scheduled in _named_groups(trainer):
            if scheduled is not None and interval not in ("any", scheduled):
                continue
            if name not in self.lrs:  # A group added mid-run renames the first one, whose history follows it.
                self.lrs[name] = self.lrs.pop(name.removesuffix("/pg1"), [])
            values[name] = float(group["lr"])
            self.lrs[name].append(values[name])
            if self.log_momentum:
                momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0)
                values[f"{name}-momentum"] = self.last_momentum_values[f"{name}-momentum"] = float(momentum)
            if self.log_weight_decay:
                decay = float(group.get("weight_decay", 0))
                values[f"{name}-weight_decay"] = self.last_weight_decay_values[f"{name}-weight_decay"] = decay
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
        return values


def _named_groups(trainer: Trainer) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    """Each parameter group, with its metric's name and the interval of its scheduler."""
    sources: list[tuple[Any, str | None, str | None]] = [
        (config.scheduler.optimizer, config.name, config.interval) for config in trainer.lr_scheduler_configs
    ]
    scheduled = [source[0] for source in sources]
    sources += [(optimizer, None, None) for optimizer in trainer.optimizers if optimizer not in scheduled]
    unnamed: Counter[type] = Counter()
    for optimizer, name, interval in sources:
        kind = type(optimizer)
        groups = optimizer.param_groups
        if name is None:
            name = f"lr-{kind.__name__}"
            unnamed[kind] += 1
        if unnamed[kind] > 1:
            name += f"-{unnamed[kind] - 1}"
        labels = [group.get("name", f"pg{number}" if len(groups) > 1 else "") for number, group in enumerate(groups, 1)]
        if len(set(labels)) < len(labels):
            raise ConfigurationError(
                f"The parameter groups of {kind.__name__} are named {labels}, so LearningRateMonitor cannot tell them "
                "apart. Give each its own 'name'."
            )
        for label, group in zip(labels, groups, strict=True):
            metric_name = name if label in ("", None) else f"{name}/{label}"
            yield metric_name, group, interval
