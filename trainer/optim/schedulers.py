"""A learning-rate scheduler and its settings. loops/schedulers.py decides when it steps."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int, suggest
from fulmen.strategies.common.user_code import refuse_ignored


@dataclasses.dataclass
class SchedulerConfig:
    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def read_scheduler(entry: Any, monitor: str | None = None, author: Any = None) -> SchedulerConfig:
    """A scheduler, or a dict of one and its settings."""
    if isinstance(entry, SchedulerConfig):
        return entry
    settings = dict(entry) if isinstance(entry, Mapping) else {"scheduler": entry}
    fields = [field.name for field in dataclasses.fields(SchedulerConfig)]
    for key in [key for key in settings if key not in fields]:
        message = f"The lr_scheduler dict has the key {key!r}, which would be ignored. {suggest(key, fields)}"
        refuse_ignored(message, author)
        del settings[key]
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
