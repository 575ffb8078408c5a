"""What a loop under Fabric tells the terminal, the loggers and the callbacks."""

import inspect
from collections.abc import Mapping
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fulmen.attributes import HasRanks
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import call_in_any_form


class Reporting(HasRanks):
    """None of this communicates."""

    loggers: list[Any]
    callbacks: list[Any]

    @property
    def logger(self) -> Any:
        if not self.loggers:
            raise ConfigurationError("This Fabric has no logger. Pass one: Fabric(loggers=CSVLogger('logs')).")
        return self.loggers[0]

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on each node's first process only."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Give rank 0's values to the loggers."""
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ConfigurationError(f"The metric {name!r} has the shape {list(value.shape)}. Log one number.")
        if not self.is_global_zero:
            return
        for logger in self.loggers:
            numbers = apply_to_collection(dict(metrics), Tensor, Tensor.item)
            call_in_any_form(logger.log_metrics, metrics=numbers, step=step)
            logger.save()

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Call the method `hook_name` of each callback that has one, with those of the keywords that it takes."""
        for callback in self.callbacks:
            if (hook := getattr(callback, hook_name, None)) is not None:
                taken = inspect.signature(hook).parameters
                takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
                hook(*args, **{name: value for name, value in kwargs.items() if takes_any or name in taken})
