"""Which hooks there are, and how to call one whose signature may take several forms."""

import inspect
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import accepts

#: The hooks that get the name of the Trainer's entry point as `stage`.
STAGE_HOOKS = {"setup", "teardown"}


def hook_names(base: type) -> list[str]:
    """The public methods that `base` and its parents within Fulmen define."""
    names = []
    for cls in base.__mro__:
        if cls.__module__.startswith("fulmen."):
            names += [name for name, value in vars(cls).items() if inspect.isfunction(value) and name[0] != "_"]
    return names


def with_stage(hook: Callable[..., Any]) -> Callable[..., Any]:
    """`setup` and `teardown` get `stage` by name where they can, as in Lightning: it need not come first."""
    if accepts(hook, 0, "stage"):
        return lambda stage: hook(stage=stage)
    return hook


def step_arguments(step: Callable[..., Any], several_loaders: bool) -> Callable[[tuple[Any, int, int]], Any]:
    """A function that picks, from `(batch, batch_idx, dataloader_idx)`, the arguments that `step` takes."""
    parameters = list(inspect.signature(step).parameters.values())
    takes_any = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    positional_kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [parameter.name for parameter in parameters if parameter.kind in positional_kinds]
    several_loaders = several_loaders and "dataloader_iter" not in names  # The iterator tells them apart.
    takes_batch_idx = names[1] != "dataloader_idx" if len(names) > 1 else takes_any
    positions = [0, 1] if takes_batch_idx else [0]
    if several_loaders and not accepts(step, len(positions) + 1):
        raise ConfigurationError(
            f"There are several loaders, but {step.__name__} cannot tell them apart. Add `dataloader_idx=0` to it."
        )
    if several_loaders or not accepts(step, len(positions)):
        positions.append(2)
    if len(positions) == 1:
        return itemgetter(slice(1))  # A single index would give the batch, not a tuple of arguments.
    return itemgetter(*positions)
