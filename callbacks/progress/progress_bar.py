"""What every progress bar can ask: the titles, the numbers of batches, and the values to show."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fulmen.callbacks.base import Callback
from fulmen.callbacks.progress.run_clock import RunClock
from fulmen.strategies.common.errors import require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

#: Showing a metric waits for the device, so no bar is drawn more often than this.
SECONDS_PER_REDRAW = 0.1


class ProgressBar(Callback):
    """The base class of progress bars. It draws nothing, and a subclass takes the place of the default bar.

    `setup` calls `disable` on every rank but the first.
    """

    sanity_check_description = "Sanity check"
    train_description = "Training"
    validation_description = "Validation"
    test_description = "Testing"
    predict_description = "Predicting"

    _trainer: Trainer | None = None
    _current_eval_dataloader_idx: int | None = None
    _enabled = True

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            raise AttributeError(f"{type(self).__name__} has no trainer until `ProgressBar.setup` has been called.")
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def _attach(self, trainer: Trainer, pl_module: Module) -> None:
        self._trainer = trainer

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._trainer = trainer
        if not trainer.is_global_zero:
            self.disable()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Like the built-in `print`, above the bar."""
        print(*args, **kwargs)

    def get_metrics(self, trainer: Trainer, pl_module: Module) -> dict[str, Any]:
        """The values after the bar: the loggers' version, and all that is logged with `prog_bar=True`."""
        return {**get_standard_metrics(trainer), **trainer.progress_bar_metrics}

    # Numbers of batches, which are infinite where they are not known

    @property
    def total_train_batches(self) -> int | float:
        """The batches of this epoch. If only `max_steps` limits the run, those that will run."""
        trainer = self.trainer
        if trainer.max_epochs != -1 or trainer.max_steps <= 0 or not trainer.lightning_module.automatic_optimization:
            return trainer.num_training_batches
        accumulate = trainer.accumulate_grad_batches
        updates = trainer.progress.batches_done // accumulate + trainer.max_steps - trainer.global_step
        return min(trainer.num_training_batches, updates * accumulate)

    @property
    def total_val_batches(self) -> int | float:
        """The batches of all validation loaders, or 0 in an epoch without validation."""
        trainer = self.trainer
        is_due = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
        return sum(trainer.num_val_batches) if trainer.enable_validation and is_due else 0

    @property
    def total_val_batches_current_dataloader(self) -> int | float:
        trainer = self.trainer
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        return counts[self._current_eval_dataloader_idx or 0]

    @property
    def total_test_batches_current_dataloader(self) -> int | float:
        return self.trainer.num_test_batches[self._current_eval_dataloader_idx or 0]

    @property
    def total_predict_batches_current_dataloader(self) -> int | float:
        return self.trainer.num_predict_batches[self._current_eval_dataloader_idx or 0]

    def has_dataloader_changed(self, dataloader_idx: int) -> bool:
        """Make this the loader that the `*_current_dataloader` numbers describe. True if it was not yet."""
        has_changed = dataloader_idx != self._current_eval_dataloader_idx
        self._current_eval_dataloader_idx = dataloader_idx
        return has_changed

    def reset_dataloader_idx_tracker(self) -> None:
        self._current_eval_dataloader_idx = None


class BuiltInBar(ProgressBar):
    """What the tqdm bar and the Rich bar share."""

    runs_last = True  # So that an epoch's line has what the module logs in `on_train_epoch_end`.

    def __init__(self, refresh_rate: int, leave: bool) -> None:
        require_int("refresh_rate", refresh_rate, 0)
        self._refresh_rate = refresh_rate
        self._leave = leave
        #: By `time.monotonic`, when the bar may be drawn again.
        self._next_draw = 0.0
        self._clock = RunClock()

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._clock = RunClock()

    def _begin_epoch(self, trainer: Trainer) -> tuple[int, int | float]:
        """Where the training bar starts in this epoch, and its total."""
        self._clock.begin_epoch(trainer)
        return self._clock.done(trainer), trainer.max_steps if self._clock.counts_steps else self.total_train_batches

    @property
    def refresh_rate(self) -> int:
        return self._refresh_rate

    @refresh_rate.setter
    def refresh_rate(self, refresh_rate: int) -> None:
        self._refresh_rate = refresh_rate

    @property
    def is_enabled(self) -> bool:
        return self._enabled and self.refresh_rate > 0 and (self._trainer is None or self._trainer.is_global_zero)

    @property
    def is_disabled(self) -> bool:
        return not self.is_enabled


def get_standard_metrics(trainer: Trainer) -> dict[str, int | str]:
    """The loggers' version as "v_num", if they have one."""
    versions = list(dict.fromkeys(logger.version for logger in trainer.loggers))
    version = versions[0] if len(versions) == 1 else "_".join(map(str, versions))
    if version in ("", None):
        return {}
    return {"v_num": version[-4:] if isinstance(version, str) else version}
