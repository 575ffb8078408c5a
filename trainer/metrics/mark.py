"""The epoch's sums before an update, so that the update can be taken out of them if it is skipped."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fulmen.metrics import metric_objects
from fulmen.metrics.series import MetricAccumulator


class Mark:
    def __init__(self, accumulators: dict[Any, MetricAccumulator], module: nn.Module) -> None:
        self._accumulators = accumulators
        self._sums = {key: accumulator.copy_sums() for key, accumulator in accumulators.items()}
        self._undo_objects = metric_objects.remember(module)

    def go_back(self) -> Callable[[], None]:
        """Returns a function that undoes later updates of torchmetrics objects too."""
        for key, accumulator in self._accumulators.items():
            accumulator.restore_sums(self._sums.get(key))
        self._undo_objects()
        return self._undo_objects
