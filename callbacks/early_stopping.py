"""Stops training when a metric no longer improves."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from enum import Enum
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor

from fulmen.callbacks.base import Callback
from fulmen.callbacks.monitor import NameCheck, acts_at_epoch_end
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int, suggest

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class EarlyStoppingReason(Enum):
    """The values of `EarlyStopping.stopping_reason`."""

    NOT_STOPPED = 0
    STOPPING_THRESHOLD = 1
    DIVERGENCE_THRESHOLD = 2
    PATIENCE_EXHAUSTED = 3
    NON_FINITE_METRIC = 4


class EarlyStopping(Callback):
    """Stops training after `patience` scores in a row that do not beat the best by more than `min_delta`."""

    runs_last = True
    mode_dict = {"min": torch.lt, "max": torch.gt}
    order_dict = {"min": "<", "max": ">"}
    #: Whether a check would come at the end of an epoch in this fit, if the user has not chosen.
    _at_epoch_end_by_default = True

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: str = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        require_choice("mode", mode, ("min", "max"))
        require_int("patience", patience, 0)
        if not isinstance(monitor, str):
            raise ConfigurationError(f"monitor={monitor!r} is not valid. Give the name of a logged metric.")
        _require_number("min_delta", min_delta)
        if stopping_threshold is not None:
            _require_number("stopping_threshold", stopping_threshold)
        if divergence_threshold is not None:
            _require_number("divergence_threshold", divergence_threshold)
        self.monitor = monitor
        self.min_delta = -min_delta if mode == "min" else min_delta  # Signed, as Lightning's attribute is.
        self.patience = patience
        self.verbose = verbose
        self.mode = mode
        self.strict = strict
        self.check_finite = check_finite
        self.stopping_threshold = stopping_threshold
        self.divergence_threshold = divergence_threshold
        self.log_rank_zero_only = log_rank_zero_only
        self._chosen_moment = check_on_train_epoch_end

        self.best_score = torch.tensor(math.inf if mode == "min" else -math.inf)
        self.wait_count = 0
        self.stopped_epoch = 0
        self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self.stopping_reason_message: str | None = None
        self._names = NameCheck()
        self._unjudged = False  # A validation pass has ended since the last score was counted.

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():  # In a pickle of version 0.1.0, one of them is what is now a property.
            setattr(self, name, value)

    @property
    def _check_on_train_epoch_end(self) -> bool:
        return self._at_epoch_end_by_default if self._chosen_moment is None else self._chosen_moment

    @_check_on_train_epoch_end.setter
    def _check_on_train_epoch_end(self, choice: bool | None) -> None:
        self._chosen_moment = choice

    @property
    def monitor_op(self) -> Callable[..., Tensor]:
        """Whether its first argument is the better score."""
        return self.mode_dict[self.mode]

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self.monitor, mode=self.mode)

    def state_dict(self) -> dict[str, Any]:
        return {
            "wait_count": self.wait_count,
            "stopped_epoch": self.stopped_epoch,
            "best_score": self.best_score,
            "patience": self.patience,
            "stopping_reason": self.stopping_reason.value,
            "stopping_reason_message": self.stopping_reason_message,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `patience` is a setting: the stored one must not undo what the resumed script asks for.
        self.wait_count = state_dict["wait_count"]
        self.stopped_epoch = state_dict["stopped_epoch"]
        self.best_score = state_dict["best_score"]
        self.stopping_reason = EarlyStoppingReason(state_dict.get("stopping_reason", 0))
        self.stopping_reason_message = state_dict.get("stopping_reason_message")

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A run that had stopped stays stopped when it is resumed, unless it now has more patience."""
        is_exhausted = self.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED
        if trainer.is_resumed and is_exhausted and self.wait_count >= self.patience:
            trainer.should_stop = True

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._names = NameCheck("EarlyStopping", [self.monitor] if self.strict and not trainer.fast_dev_run else [])
        self._unjudged = False
        self._at_epoch_end_by_default = acts_at_epoch_end(trainer, None)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not self._names.trained:
            self._names.after_first_batch(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._should_skip_check(trainer):
            self._names.validated = True
            self._unjudged = True
            if not acts_at_epoch_end(trainer, self._chosen_moment):
                self._check(trainer, trainer.metric_is_current(self.monitor))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._names.epoch_ended = True
        # A score from earlier in the epoch is old for a checkpoint, but new to the count of patience.
        if not self._should_skip_check(trainer) and (self._unjudged or acts_at_epoch_end(trainer, self._chosen_moment)):
            self._check(trainer, self._unjudged or trainer.metric_is_current(self.monitor))

    def _check(self, trainer: Trainer, is_new_score: bool) -> None:
        is_logged = self.monitor in trainer.callback_metrics
        if is_logged and is_new_score:
            self._unjudged = False
        if is_new_score or not is_logged:
            self._run_early_stopping_check(trainer)

    # These have Lightning's names and arguments, because subclasses call and override them.

    def _should_skip_check(self, trainer: Trainer) -> bool:
        return trainer.state.fn != "fit" or trainer.sanity_checking

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        """Count the present score, and stop training if it says so."""
        if trainer.fast_dev_run:
            return
        self._names.validated |= trainer.validating
        self._names.when_needed(trainer)
        metrics = trainer.callback_metrics
        if not self._validate_condition_metric(metrics):
            return
        stops, message = self._evaluate_stopping_criteria(metrics[self.monitor].detach().squeeze().to("cpu", copy=True))
        if stops:
            trainer.should_stop = True
            self.stopped_epoch = trainer.current_epoch
            self.stopping_reason_message = message
        if self.verbose and message:
            self._log_info(trainer, message, self.log_rank_zero_only)

    def _validate_condition_metric(self, logs: Mapping[str, Tensor]) -> bool:
        if self.monitor not in logs and self.verbose and not self.strict:
            rank_zero_warn(f"EarlyStopping has no value of {self.monitor!r}. {suggest(self.monitor, logs)}")
        return self.monitor in logs

    def _evaluate_stopping_criteria(self, current: Tensor) -> tuple[bool, str | None]:
        """Whether to stop for this new score, and what to report."""
        reason, verdict = self._judge(current)
        if reason is EarlyStoppingReason.NOT_STOPPED:
            return False, verdict or None
        self.stopping_reason = reason
        return True, f"{self.monitor} is {current.item():.5g}, {verdict}. Training will stop."

    def _improvement_message(self, current: Tensor) -> str:
        return f"{self.monitor} is {current.item():.5g}, the best so far."

    @staticmethod
    def _log_info(trainer: Trainer, message: str, log_rank_zero_only: bool) -> None:
        if trainer.is_global_zero or not log_rank_zero_only:
            rank = f"[rank {trainer.global_rank}] " if trainer.world_size > 1 else ""
            logging.getLogger("fulmen").info("%s%s", rank, message)

    def _judge(self, score: Tensor) -> tuple[EarlyStoppingReason, str]:
        """Count a new score. Returns whether to stop for it, and the words that describe it in the log."""
        is_better = self.monitor_op
        if self.check_finite and not score.isfinite():
            return EarlyStoppingReason.NON_FINITE_METRIC, "not a finite number"
        if self.stopping_threshold is not None and is_better(score, self.stopping_threshold):
            return EarlyStoppingReason.STOPPING_THRESHOLD, f"better than stopping_threshold={self.stopping_threshold}"
        if self.divergence_threshold is not None and is_better(-score, -self.divergence_threshold):
            verdict = f"worse than divergence_threshold={self.divergence_threshold}"
            return EarlyStoppingReason.DIVERGENCE_THRESHOLD, verdict
        if is_better(score - self.min_delta, self.best_score.cpu()):
            message = self._improvement_message(score)
            self.best_score = score
            self.wait_count = 0
            return EarlyStoppingReason.NOT_STOPPED, message
        self.wait_count += 1
        if self.wait_count >= self.patience:
            verdict = f"and {self.wait_count} checks in a row have not improved on {self.best_score.item():.5g}"
            return EarlyStoppingReason.PATIENCE_EXHAUSTED, verdict
        return EarlyStoppingReason.NOT_STOPPED, ""


def _require_number(setting: str, value: Any) -> None:
    if not isinstance(value, Real | Tensor):
        raise ConfigurationError(f"{setting}={value!r} is not valid. Give a number.")
