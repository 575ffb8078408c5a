"""Warnings and log messages, on the first process only."""

import logging
import warnings
from typing import Any

from fulmen.strategies.comm.cluster import launched_world
from fulmen.utilities import rank_zero_only


class PossibleUserWarning(UserWarning):
    """A warning about something that may be intended."""


class LightningDeprecationWarning(DeprecationWarning):
    """What `rank_zero_deprecation` warns with."""


def disable_possible_user_warnings(module: str = "") -> None:
    """Hide every PossibleUserWarning, or those from the modules whose names match `module`."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning, module=module)


@rank_zero_only
def rank_zero_deprecation(message: str | Warning, stacklevel: int = 4, **kwargs: Any) -> None:
    warnings.warn(message, kwargs.pop("category", LightningDeprecationWarning), stacklevel=stacklevel, **kwargs)


@rank_zero_only
def rank_zero_debug(message: object, *args: Any, **kwargs: Any) -> None:
    logging.getLogger("fulmen").debug(message, *args, **kwargs)


def launched_rank() -> int | None:
    """The rank that a launcher gave this process, or None."""
    return getattr(launched_world(), "rank", None)
