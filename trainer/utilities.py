"""Helpers for code that should run, print or warn on the first process only, and for objects that hold settings."""

import dataclasses
import logging
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only, rank_zero_warn

from fulmen.strategies.comm.cluster import launched_world
from fulmen.strategies.common.errors import rank_zero_info, suggest

__all__ = ["rank_zero_info", "rank_zero_only", "rank_zero_warn"]

_log = logging.getLogger("fulmen")
_log.setLevel(logging.INFO)
if not logging.getLogger().hasHandlers():  # A program that has set up logging keeps its handlers.
    _log.addHandler(logging.StreamHandler())
    _log.propagate = False

# The environment knows the rank before any Trainer exists.
rank_zero_only.rank = getattr(launched_world(), "rank", 0)  # type: ignore[attr-defined]


class AttributeDict(dict[str, Any]):
    """A dict whose keys can be used as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no hyperparameter {name!r}. {suggest(name, map(str, self))}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)  # This raises the AttributeError.
        del self[name]

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Code that was written for a Namespace calls `vars(args)`."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), None, None, iter(self.items())


def is_settings_object(value: Any) -> bool:
    """Whether `value` is a mapping, a Namespace or an instance of a dataclass."""
    return isinstance(value, Mapping | Namespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def as_dict(settings: Any) -> dict[Any, Any]:
    """The names and values of a settings object, in a new dict."""
    if isinstance(settings, Namespace):
        return dict(vars(settings))
    if isinstance(settings, Mapping):
        return dict(settings)
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
