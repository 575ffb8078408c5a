"""A callback made of functions."""

from collections.abc import Callable
from typing import Any

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.errors import ConfigurationError, suggest

_HOOKS = ["setup", "teardown", *(name for name in vars(Callback) if name.startswith("on_"))]


class LambdaCallback(Callback):
    """Each keyword names a hook, and gives the function to call with that hook's arguments."""

    def __init__(self, **hooks: Callable[..., Any] | None) -> None:
        for name, function in hooks.items():
            if name not in _HOOKS:
                raise ConfigurationError(f"A callback has no hook {name!r}. {suggest(name, _HOOKS)}")
            if callable(function):
                setattr(self, name, function)
            elif function is not None:
                raise ConfigurationError(f"{name}={function!r} is not valid. Give a function.")
