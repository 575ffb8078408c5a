"""Saves checkpoints at intervals and keeps the best and the newest."""

from __future__ import annotations

import logging
import math
import os
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor

from fulmen.callbacks.checkpointing.failure import can_save, name_meeting
from fulmen.callbacks.checkpointing.paths import (
    absolute,
    default_folder,
    fill_template,
    mark_as_in_use,
    require_short_name,
    require_writable,
    state_after_move,
    template_fields,
)
from fulmen.callbacks.checkpointing.ranking import COUNTERS, RankedFiles
from fulmen.callbacks.monitor import NameCheck, acts_at_epoch_end, loaded_scores, stored_scores
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

_RECORDS = (
    "best_model_score",
    "best_model_path",
    "current_score",
    "best_k_models",
    "kth_best_model_path",
    "kth_value",
    "last_model_path",
)


class ModelCheckpoint(RankedFiles):
    """Saves a checkpoint every so many epochs, steps or seconds, and keeps the `save_top_k` best by `monitor`.

    A file is ranked only by a score of the weights in it. If a save falls due when there is none, the ranked save
    waits for the next one. last.ckpt does not wait.
    """

    runs_last = True
    #: With `save_on_exception`, from the start of training on: where the ranks meet after a failure.
    _meeting = ""

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | Literal["link"] | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: str = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
    ) -> None:
        if every_n_train_steps is None and every_n_epochs is None and train_time_interval is None:
            every_n_epochs = 1
        self.dirpath = None if not dirpath else absolute(os.fspath(dirpath))
        self.filename = filename
        self.monitor = monitor
        self.verbose = verbose
        self.save_last = save_last
        self.save_top_k = save_top_k
        self.save_on_exception = save_on_exception
        self.save_weights_only = save_weights_only
        self.mode = mode
        self.auto_insert_metric_name = auto_insert_metric_name
        self.every_n_epochs = every_n_epochs or 0
        self._every_n_train_steps = every_n_train_steps or 0
        self._train_time_interval = train_time_interval
        self._save_on_train_epoch_end = save_on_train_epoch_end
        self._enable_version_counter = enable_version_counter
        self._check_settings()

        self.best_k_models: dict[str, Tensor] = {}
        self.best_model_path = self.kth_best_model_path = self.last_model_path = ""
        self.best_model_score: Tensor | None = None
        self.current_score: Tensor | None = None
        self.kth_value = torch.tensor(self._sign * math.inf)

        self._names = NameCheck()
        self._waiting = False
        self._inherited = ""
        self._ranked_step = self._saved_step = 0
        self._previous_step = 0  # The global step after the previous batch.
        self._clock = 0.0  # When `train_time_interval` began.

    def _check_settings(self) -> None:
        require_choice("mode", self.mode, ("min", "max"))
        require_int("save_top_k", self.save_top_k, -1)
        require_int("every_n_epochs", self.every_n_epochs, 0)
        require_int("every_n_train_steps", self._every_n_train_steps, 0)
        template_fields(self.filename or "")
        interval = self._train_time_interval
        if self.save_last not in (None, True, False, "link"):
            raise ConfigurationError(f"save_last={self.save_last!r} is not valid. Give True, False or 'link'.")
        if interval is not None and not isinstance(interval, timedelta):
            raise ConfigurationError(f"train_time_interval={interval!r} is not valid. Give a datetime.timedelta.")
        triggers = [self.every_n_epochs > 0, self._every_n_train_steps > 0, interval is not None]
        if triggers.count(True) > 1:
            raise ConfigurationError(
                "A ModelCheckpoint takes one of every_n_epochs, every_n_train_steps and train_time_interval. "
                "Add a ModelCheckpoint for each interval."
            )
        if self.monitor is None and self.save_top_k > 1:
            raise ConfigurationError(
                f"save_top_k={self.save_top_k} needs a `monitor` to rank by. "
                "To keep the newest files, give monitor='step' and mode='max'."
            )

    @property
    def _every_n_epochs(self) -> int:
        return self.every_n_epochs

    @_every_n_epochs.setter
    def _every_n_epochs(self, epochs: int) -> None:
        self.every_n_epochs = epochs

    @property
    def _last_global_step_saved(self) -> int:
        return self._saved_step

    @_last_global_step_saved.setter
    def _last_global_step_saved(self, step: int) -> None:
        """A subclass sets this to another step to have the same weights saved again."""
        self._saved_step = self._ranked_step = step

    @property
    def state_key(self) -> str:
        return self._generate_state_key(
            monitor=self.monitor,
            mode=self.mode,
            every_n_train_steps=self._every_n_train_steps,
            every_n_epochs=self.every_n_epochs,
            train_time_interval=self._train_time_interval,
        )

    def state_dict(self) -> dict[str, Any]:
        state = {key: getattr(self, key) for key in ("monitor", "dirpath", *_RECORDS)}
        state["best_k_models"] = stored_scores(self.best_k_models)
        return {**state, "waiting_for_score": True} if self._waiting else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        folder = state_dict.get("dirpath") or self.dirpath
        self.dirpath = self.dirpath or folder
        self._waiting = state_dict.get("waiting_for_score", False)
        if absolute(folder or "") == absolute(self.dirpath or ""):
            vars(self).update({key: state_dict[key] for key in _RECORDS if key in state_dict})
            self.best_k_models = loaded_scores(self.best_k_models)
        else:  # The ranking starts afresh, so that no file of the other folder is ever replaced.
            self.best_model_path = self._inherited = state_dict["best_model_path"]

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._meeting = ""
        folder = (self.dirpath or default_folder(trainer)) if trainer.is_global_zero else None
        self.dirpath = trainer.strategy.broadcast(folder)
        if folder and stage == "fit" and not trainer.fast_dev_run and (self.save_top_k or self.save_last):
            require_writable(trainer, folder)
            mark_as_in_use(trainer, folder)
        if stage == "fit" and not trainer.fast_dev_run and self.save_top_k and self.filename:
            zeros = dict.fromkeys(template_fields(self.filename), 0)
            equals = self.CHECKPOINT_EQUALS_CHAR if self.auto_insert_metric_name else None
            require_short_name(self.dirpath, fill_template(self.filename, zeros, equals) + self.FILE_EXTENSION)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """The records follow a folder that has been moved, for instance to another machine."""
        self._previous_step = checkpoint.get("global_step", 0)  # A subclass may replace `on_train_start`.
        state = checkpoint.get("callbacks", {}).get(self.state_key, {})
        moved = state_after_move(trainer, state, self.dirpath) if trainer.is_global_zero else None
        if moved := trainer.strategy.broadcast(moved):
            checkpoint["callbacks"][self.state_key] = moved

    # When to save

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        needed = [self.monitor, *template_fields(self.filename or "")]
        names = [name for name in needed if name and name not in COUNTERS]
        adds_names = type(self)._monitor_candidates is not ModelCheckpoint._monitor_candidates
        self._names = NameCheck("ModelCheckpoint", names if self.save_top_k and not adds_names else ())
        self._previous_step = trainer.global_step
        self._ranked_step = self._saved_step = 0
        self._clock = time.monotonic()
        if self.save_on_exception and not trainer.fast_dev_run:
            self._meeting = name_meeting(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.fast_dev_run:
            return
        if not self._names.trained:
            self._names.after_first_batch(trainer)
        if not self.every_n_epochs and self._interval_has_passed(trainer):
            trainer.sync_metrics()
            self._save(trainer)
            self._clock = time.monotonic()

    def _interval_has_passed(self, trainer: Trainer) -> bool:
        previous = self._previous_step
        step = trainer.global_step
        self._previous_step = step
        if every := self._every_n_train_steps:
            return step // every > previous // every  # Several optimizers may jump over the multiple itself.
        if self._train_time_interval is None or step <= previous:
            return False
        is_late = time.monotonic() - self._clock >= self._train_time_interval.total_seconds()
        return trainer.strategy.broadcast(is_late)  # The ranks' clocks differ.

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._names.validated = True
            self._at_boundary(trainer, not self._should_save_on_train_epoch_end(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._names.epoch_ended = True
        self._at_boundary(trainer, self._should_save_on_train_epoch_end(trainer))

    def _at_boundary(self, trainer: Trainer, is_saving_time: bool) -> None:
        """A validation pass or an epoch has ended. A waiting save goes ahead at either, `every_n_epochs` at one."""
        if trainer.fast_dev_run:
            return
        is_due = is_saving_time and self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0
        if is_due or self._waiting or self._ranked_step:  # The names matter only once a save has needed them.
            self._names.when_needed(trainer)
        if is_due or (self._waiting and self._has_score(trainer, self._monitor_candidates(trainer))):
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.fast_dev_run:
            return
        if self.save_last and (trainer.global_step != self._saved_step or not self.last_model_path):
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))
        if self._waiting and not self.best_model_path:
            rank_zero_warn(
                f"ModelCheckpoint has no best checkpoint, because training ended before {self.monitor!r} had a value. "
                "Validate more often (val_check_interval), or keep the newest weights with save_last=True."
            )

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        if not can_save(trainer, exception, self._meeting):
            return
        if trainer.strategy.broadcast(self._names.trained and trainer.global_step != self._saved_step):
            try:
                trainer.check_finite()
            except FloatingPointError as error:  # NaN weights often show first as some other exception.
                rank_zero_warn(str(error))
                return
            metrics = self._monitor_candidates(trainer)
            path = self._get_metric_interpolated_filepath_name(metrics, trainer)
            with self._one_save(trainer):
                self._write(trainer, metrics, path)
                self._save_last_checkpoint(trainer, metrics)
            logging.getLogger("fulmen").info("Saved %s after %s.", path, type(exception).__name__)

    def save_for_restart(self, trainer: Trainer) -> str:
        """Save all that a resume needs, outside the ranking: as last.ckpt if that is kept, else as interrupted.ckpt."""
        if self.dirpath is None:
            self.setup(trainer, trainer.lightning_module, "fit")
        if self.save_last and not self.save_weights_only:
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))
            return self.last_model_path
        path = os.path.join(self.dirpath or "", f"interrupted{self.FILE_EXTENSION}")
        self._saved_step = trainer.global_step
        trainer.save_checkpoint(path)
        return path

    def _should_skip_saving_checkpoint(self, trainer: Trainer) -> bool:
        is_training = trainer.state.fn == "fit" and not trainer.sanity_checking and not trainer.fast_dev_run
        return not is_training or trainer.global_step == self._ranked_step

    def _should_save_on_train_epoch_end(self, trainer: Trainer) -> bool:
        return acts_at_epoch_end(trainer, self._save_on_train_epoch_end)

    # Saving

    def _monitor_candidates(self, trainer: Trainer) -> dict[str, Any]:
        """The values for the ranking and for file names."""
        metrics: dict[str, Any] = {**dict.fromkeys(self._names.names, math.nan), **trainer.callback_metrics}
        for name, count in zip(COUNTERS, (trainer.current_epoch, trainer.global_step), strict=True):
            metrics[name] = torch.tensor(int(metrics.get(name, count)))
        return metrics

    def _save(self, trainer: Trainer) -> None:
        if self._should_skip_saving_checkpoint(trainer):
            return
        metrics = self._monitor_candidates(trainer)
        state_before = {key: getattr(self, key) for key in (*_RECORDS, "_waiting")}
        with self._one_save(trainer):
            try:
                self._save_topk_checkpoint(trainer, metrics)
                self._save_last_checkpoint(trainer, metrics)
            except BaseException:
                vars(self).update(state_before)  # best_model_path must not name a file that was never written.
                raise
