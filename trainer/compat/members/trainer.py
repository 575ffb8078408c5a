"""The Trainer's views of its loops and its hardware."""

import math
import signal
from typing import Any

from fulmen.compat.accelerators import DeviceChoice
from fulmen.compat.members.connectors import CheckpointConnector, LoggerConnector
from fulmen.compat.members.loops import EvaluationLoop, FitLoop, PredictionLoop
from fulmen.strategies.comm import signals
from fulmen.strategies.common.members import Absent, alias_of


def _loop(make: Any, *arguments: str) -> property:
    def refuse(trainer: Any, loop: Any) -> None:
        raise AttributeError("Fulmen's loops cannot be replaced. Use manual optimization, or write the loop on Fabric.")

    return property(lambda trainer: make(trainer, *arguments), refuse)


class TrainerMembers:
    _logger_connector = property(LoggerConnector)
    _checkpoint_connector = property(CheckpointConnector)
    _callback_connector = Absent("Use trainer.callbacks.")
    _data_connector = Absent("Use trainer.train_dataloader and its siblings, or trainer.datamodule.")
    _signal_connector = Absent("Use trainer.received_sigterm. The Trainer saves and exits on a signal by itself.")
    _results = Absent("Use trainer.callback_metrics.")
    _active_loop = Absent("Use trainer.state.stage.")
    _default_root_dir = alias_of("default_root_dir")
    _loggers = alias_of("loggers")

    fit_loop = _loop(FitLoop)
    validate_loop = _loop(EvaluationLoop, "validation", "validate")
    test_loop = _loop(EvaluationLoop, "test", "test")
    predict_loop = _loop(PredictionLoop, "predict", "predict")

    @property
    def accelerator(self: Any) -> Any:
        return self.strategy.accelerator

    @property
    def _accelerator_connector(self: Any) -> DeviceChoice:
        return DeviceChoice.of(self.strategy)

    @property
    def precision_plugin(self: Any) -> Any:
        return self.strategy.precision_plugin

    @property
    def distributed_sampler_kwargs(self: Any) -> dict[str, int] | None:
        return self.strategy.distributed_sampler_kwargs if self.strategy.is_distributed else None

    @property
    def received_sigterm(self: Any) -> bool:
        return signals.received == signal.SIGTERM

    @property
    def val_check_batch(self: Any) -> int | float | None:
        """The training batches between two validations. None if the clock decides."""
        interval, batches = self.val_check_interval, self._counted_batches
        if self.val_check_seconds < math.inf:
            return None
        if isinstance(interval, int):
            return interval
        return batches if batches == math.inf else max(1, int(batches * interval))

    @val_check_batch.setter
    def val_check_batch(self: Any, batches: int | float) -> None:
        self.val_check_interval = 1.0 if batches == math.inf else int(batches)
