"""Reading a setting that is a length of time."""

import math
import re
from datetime import timedelta
from typing import Any

from fulmen.strategies.common.errors import ConfigurationError

Duration = str | timedelta | dict[str, float]


def seconds(name: str, value: Duration | None) -> float:
    """The length of a duration. None stands for no limit."""
    if value is None:
        return math.inf
    if isinstance(value, str) and re.fullmatch(r"\d+:\d+:\d+:\d+", value.strip()):
        value = dict(zip(("days", "hours", "minutes", "seconds"), map(int, value.split(":")), strict=True))
    try:
        duration: Any = timedelta(**value) if isinstance(value, dict) else value
        return duration.total_seconds()
    except (TypeError, AttributeError):
        raise ConfigurationError(
            f"{name}={value!r} is not valid. Give 'DD:HH:MM:SS', a timedelta, or a dict such as {{'hours': 2}}."
        ) from None
