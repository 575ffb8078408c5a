"""When the learning-rate schedulers step."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from fulmen.optim.schedulers import SchedulerConfig
from fulmen.strategies.common.errors import ConfigurationError, suggest
from fulmen.strategies.engine.scaler import Moved
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


class Schedulers:
    """Those in `trainer.lr_scheduler_configs`, which a hook may replace. A manual module steps them itself."""

    def __init__(self, trainer: Trainer, enabled: bool = True) -> None:
        self._trainer = trainer
        self._enabled = enabled

    def step(self, interval: str, *, on_plateau: bool = False, only_if: Moved = True) -> None:
        """Step the schedulers of this `interval`: the plain ones, or those that follow a score."""
        trainer = self._trainer
        if not trainer.lr_scheduler_configs or not self._enabled or trainer.strategy.manual:
            return
        for index, config in enumerate(trainer.lr_scheduler_configs):
            if config.interval != interval or config.reduce_on_plateau != on_plateau or not self._is_due(config):
                continue
            if not only_if:
                return
            score = self._fresh_score(index, config) if on_plateau else None
            if score is not None or not on_plateau:
                trainer.lightning_module.lr_scheduler_step(config.scheduler, score)

    def state_dict(self) -> dict[str, Any]:
        return {"lr_schedulers": [config.scheduler.state_dict() for config in self._trainer.lr_scheduler_configs]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for config, saved in zip(self._trainer.lr_scheduler_configs, state.get("lr_schedulers", []), strict=True):
            config.scheduler.load_state_dict(saved)

    def _is_due(self, config: SchedulerConfig) -> bool:
        progress = self._trainer.progress
        if config.interval == "step":
            count = math.ceil(progress.batches_done / self._trainer.accumulate_grad_batches)
        else:
            count = progress.epoch + 1
        return count % config.frequency == 0

    def _fresh_score(self, index: int, config: SchedulerConfig) -> Any:
        """The monitored score over all ranks, unless the scheduler has seen it already."""
        trainer, name = self._trainer, str(config.monitor)
        published, progress = trainer.published, trainer.progress
        trainer.sync_metrics()
        if name not in published.callback:
            # It may be one that only the sanity check has logged so far, or one that the first validation will.
            may_come = name in published.names or (trainer.enable_validation and not progress.validations)
            if not may_come:
                message = f"{type(config.scheduler).__name__} monitors {name!r}, which is not logged. "
                if config.strict:
                    raise ConfigurationError(message + suggest(name, published.names))
                rank_zero_warn(message + "It does not step.")
            return None
        measured_at = published.measured_at.get(name, progress.total_batches)
        if progress.scores_seen.get(index) == measured_at:
            return None
        progress.scores_seen[index] = measured_at
        return published.callback[name]
