"""Helpers for code that should run, print or warn on the first process only."""

import logging

from lightning_utilities.core.rank_zero import rank_zero_only, rank_zero_warn

from fulmen.strategies.comm.cluster import launched_world
from fulmen.strategies.common.errors import rank_zero_info

__all__ = ["rank_zero_info", "rank_zero_only", "rank_zero_warn"]

_log = logging.getLogger("fulmen")
_log.setLevel(logging.INFO)
if not logging.getLogger().hasHandlers():  # a program that has set up logging keeps its own
    _log.addHandler(logging.StreamHandler())
    _log.propagate = False

# The environment knows the rank before any Trainer exists.
rank_zero_only.rank = getattr(launched_world(), "rank", 0)  # type: ignore[attr-defined]
