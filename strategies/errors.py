"""The errors that a program may want to catch."""

from fulmen.strategies.comm.group import OutOfStepError
from fulmen.strategies.common.errors import ConfigurationError

__all__ = ["ConfigurationError", "OutOfStepError"]
