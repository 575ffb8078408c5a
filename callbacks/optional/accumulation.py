"""Changes the number of accumulated batches from epoch to epoch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.errors import ConfigurationError, require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class GradientAccumulationScheduler(Callback):
    """`{4: 2, 8: 4}` accumulates no batches in epochs 0 to 3, two from epoch 4, and four from epoch 8."""

    def __init__(self, scheduling: dict[int, int]) -> None:
        if not isinstance(scheduling, Mapping) or not scheduling:
            raise ConfigurationError(f"scheduling={scheduling!r} is not valid. Give a dict of epochs and batch counts.")
        for epoch, count in scheduling.items():
            require_int("an epoch of scheduling", epoch, 0)
            require_int(f"scheduling[{epoch}]", count, 1)
        self.scheduling = {0: 1, **scheduling}
        self.epochs = sorted(self.scheduling)
        #: What this callback has set on the Trainer, where a later fit still finds it.
        self._applied = 1

    def going_to_accumulate_grad_batches(self) -> bool:
        return max(self.scheduling.values()) > 1

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        return self.scheduling[max(start for start in self.epochs if start <= epoch)]

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not pl_module.automatic_optimization:
            raise ConfigurationError("Manual optimization ignores a schedule of accumulation. Step every nth batch.")
        if trainer.global_batch_size is not None:
            raise ConfigurationError(
                f"{type(self).__name__} would override the accumulation that global_batch_size sets. Remove it, and "
                "set trainer.global_batch_size in on_train_epoch_start."
            )
        if trainer.accumulate_grad_batches not in (1, self._applied):
            raise ConfigurationError(
                f"{type(self).__name__} would override accumulate_grad_batches={trainer.accumulate_grad_batches}. "
                "Remove that setting, and give it in `scheduling` for epoch 0."
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any = None) -> None:
        trainer.accumulate_grad_batches = self._applied = self.get_accumulate_grad_batches(trainer.current_epoch)
