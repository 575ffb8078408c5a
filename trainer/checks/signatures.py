"""Which hooks there are, and how to call one whose signature may take several forms."""

import inspect
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import accepts


def hook_names(base: type) -> list[str]:
    """The public methods that `base` and its parents within Fulmen define."""
    parents = [parent for parent in base.__mro__ if parent.__module__.startswith("fulmen.")]
    return [
        name for cls in parents for name, value in vars(cls).items() if inspect.isfunction(value) and name[0] != "_"
    ]


def with_stage(hook: Callable[..., Any]) -> Callable[..., Any]:
    """`setup` and `teardown` get `stage` by name where they can, as in Lightning: it need not come first."""
    return (lambda stage: hook(stage=stage)) if accepts(hook, 0, "stage") else hook


STAGE_HOOKS = {"setup", "teardown"}


def step_arguments(step: Callable[..., Any], several_loaders: bool) -> Callable[[tuple[Any, int, int]], Any]:
    """A function that picks, from `(batch, batch_idx, dataloader_idx)`, the arguments that `step` takes."""
    parameters = list(inspect.signature(step).parameters.values())
    takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    positions = [0] if names[1:2] == ["dataloader_idx"] or not (takes_any or names[1:]) else [0, 1]
    if several_loaders and not accepts(step, len(positions) + 1):
        raise ConfigurationError(
            f"There are several loaders, but {step.__name__} cannot tell them apart. Add `dataloader_idx=0` to it."
        )
    if several_loaders or not accepts(step, len(positions)):
        positions.append(2)
    return itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(1))
