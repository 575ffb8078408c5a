"""Reading what `configure_optimizers` returns."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from fulmen.optim.schedulers import SchedulerConfig, read_scheduler
from fulmen.strategies.common.errors import ConfigurationError, suggest
from fulmen.strategies.common.user_code import refuse_ignored

_FORMS = (
    "Return an optimizer; a list of them; a list of optimizers and a list of schedulers; "
    '{"optimizer": ..., "lr_scheduler": ...}; or a list of such dicts.'
)


def read_configuration(returned: Any, author: Any = None) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    """The optimizers and the schedulers, from any of Lightning's forms. `author` is the hook that gave them."""
    if isinstance(returned, list | tuple) and len(returned) == 2 and isinstance(returned[0], list | tuple):
        optimizers, schedulers = returned
        schedulers = schedulers if isinstance(schedulers, list | tuple) else [schedulers]
        configs = [read_scheduler(scheduler, author=author) for scheduler in schedulers]
    else:
        entries = returned if isinstance(returned, list | tuple) else [returned]
        pairs = [_read_dict(entry, author) if isinstance(entry, Mapping) else (entry, None) for entry in entries]
        optimizers = [optimizer for optimizer, _ in pairs]
        configs = [config for _, config in pairs if config is not None]
    for optimizer in optimizers or [None]:  # An empty list is refused too.
        if not all(hasattr(optimizer, name) for name in ("step", "zero_grad", "param_groups", "state_dict")):
            raise ConfigurationError(
                f"configure_optimizers gave a {type(optimizer).__name__} as an optimizer. {_FORMS}"
            )
    known = [group for optimizer in optimizers for group in optimizer.param_groups]
    for config in configs:
        groups = getattr(getattr(config.scheduler, "optimizer", None), "param_groups", known)
        if not any(group is other for group in groups for other in known):
            raise ConfigurationError(
                f"The {type(config.scheduler).__name__} belongs to an optimizer that configure_optimizers does not "
                "return, so it would change nothing. Build it on one that is returned."
            )
    return list(optimizers), configs


def _read_dict(entry: Mapping[str, Any], author: Any) -> tuple[Any, SchedulerConfig | None]:
    for key in entry:
        if key == "frequency" and "lr_scheduler" not in entry:
            remedy = "Lightning 1.x took turns between optimizers with it. Set self.automatic_optimization = False."
        elif key in ("interval", "frequency", "strict", "name", "reduce_on_plateau"):
            remedy = f'It belongs one level down: "lr_scheduler": {{"scheduler": ..., "{key}": ...}}.'
        elif key not in ("optimizer", "lr_scheduler", "monitor"):
            remedy = suggest(key, ["optimizer", "lr_scheduler", "monitor"])
        else:
            continue
        refuse_ignored(f"configure_optimizers returned the key {key!r}, which would be ignored. {remedy}", author)
    scheduler = entry.get("lr_scheduler")
    config = None if scheduler is None else read_scheduler(scheduler, entry.get("monitor"), author)
    return entry.get("optimizer"), config


def built_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The numbers that a fresh optimizer was given, as they were before a scheduler changed the rate."""
    groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
    kept = ("lr", "weight_decay", "eps", "betas", "momentum")
    return [{key: group[key] for key in kept if isinstance(group.get(key), int | float | tuple)} for group in groups]
