"""Learning-rate schedulers: their settings, and when they step."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from fulmen.hooks import ModuleHooks
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int, suggest
from fulmen.strategies.common.user_code import accepts, overrides
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.loops.run import Run


@dataclasses.dataclass
class SchedulerConfig:
    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def read_scheduler(entry: Any, monitor: str | None = None) -> SchedulerConfig:
    """A scheduler, or a dict of one and its settings."""
    settings = dict(entry) if isinstance(entry, Mapping) else {"scheduler": entry}
    fields = [field.name for field in dataclasses.fields(SchedulerConfig)]
    for key in settings.keys() - set(fields):
        raise ConfigurationError(
            f"The lr_scheduler dict has the key {key!r}, which would be ignored. {suggest(key, fields)}"
        )
    scheduler = settings.get("scheduler")
    if not all(hasattr(scheduler, name) for name in ("state_dict", "load_state_dict")):
        raise ConfigurationError(
            f"configure_optimizers gave a {type(scheduler).__name__} as a scheduler. Give an object with state_dict "
            'and load_state_dict, alone or as {"scheduler": ..., "interval": ...}.'
        )
    defaults = {"reduce_on_plateau": isinstance(scheduler, ReduceLROnPlateau), "monitor": monitor}
    config = SchedulerConfig(**{**defaults, **settings})
    require_choice("interval", config.interval, ["step", "epoch"])
    require_int("frequency", config.frequency, 1)
    return config


def check_scheduler(config: SchedulerConfig, module: ModuleHooks) -> None:
    """What must hold for a scheduler that the Trainer steps."""
    name = type(config.scheduler).__name__
    if config.reduce_on_plateau and config.monitor is None:
        raise ConfigurationError(f'{name} needs a score. Return {{"scheduler": ..., "monitor": "val_loss"}} for it.')
    if isinstance(config.scheduler, OneCycleLR | CyclicLR) and config.interval == "epoch":
        rank_zero_warn(f'{name} is meant to step after each batch, but steps once an epoch. Add "interval": "step".')
    step = getattr(config.scheduler, "step", None)
    can_step = step is not None and accepts(step, 1 if config.reduce_on_plateau else 0)
    if not can_step and not overrides(module, "lr_scheduler_step", ModuleHooks):
        raise ConfigurationError(
            f"{name} does not step as torch's schedulers do. Override lr_scheduler_step to step it."
        )


def step_schedulers(run: Run, interval: str, *, on_plateau: bool = False) -> None:
    """Step the schedulers of this `interval`: the plain ones, or those that follow a score."""
    progress = run.progress
    for index, config in enumerate(run.scheduled):
        if config.interval != interval or config.reduce_on_plateau != on_plateau:
            continue
        updates = math.ceil(progress.batches_done / run.trainer.accumulate_grad_batches)
        if (updates if interval == "step" else progress.epoch + 1) % config.frequency:
            continue
        score = _fresh_score(run, index, config) if on_plateau else None
        if score is not None or not on_plateau:
            run.module.lr_scheduler_step(config.scheduler, score)


def _fresh_score(run: Run, index: int, config: SchedulerConfig) -> Any:
    """The monitored score over all ranks, unless the scheduler has seen it already."""
    published, progress, name = run.metrics.published, run.progress, str(config.monitor)
    run.trainer.sync_metrics()
    if name not in published.callback:
        # It may be one that only the sanity check has logged so far, or one that the first validation will.
        may_come = name in published.names or (run.trainer.enable_validation and not progress.validations)
        if not may_come:
            message = f"{type(config.scheduler).__name__} monitors {name!r}, which is not logged. "
            if config.strict:
                raise ConfigurationError(message + suggest(name, published.names))
            rank_zero_warn(message + "It does not step.")
        return None
    measured_at = published.measured_at.get(name, progress.total_batches)
    if progress.scores_seen.get(index) == measured_at:
        return None
    progress.scores_seen[index] = measured_at
    return published.callback[name]
