"""The errors that a program may want to catch."""

from fulmen.strategies.comm.group import OutOfStepError
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.torch_versions import UnsupportedTorchError

__all__ = ["ConfigurationError", "OutOfStepError", "UnsupportedTorchError"]
