"""The callback that searches for the largest batch that fits in memory."""

from __future__ import annotations

import math
from typing import Any

from fulmen.callbacks import Callback
from fulmen.compat.tuner.memory_trial import try_steps
from fulmen.compat.tuner.trial import STAGES, running_session
from fulmen.compat.utilities.hparams import lightning_getattr, lightning_hasattr, lightning_setattr
from fulmen.module import Module
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int
from fulmen.trainer import Trainer
from fulmen.utilities import rank_zero_info, rank_zero_warn


class BatchSizeFinder(Callback):
    """When a run starts, doubles the batch size from `init_val` until `steps_per_trial` steps no longer fit.

    "binsearch" then narrows the limit down, and stays `margin` below it. The size is one rank's. It is written to
    `batch_arg_name` of the module, the DataModule or their hparams, from which the loader's hook must read it.
    """

    SUPPORTED_MODES = ("power", "binsearch")

    def __init__(
        self,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> None:
        require_choice("mode", mode.lower(), self.SUPPORTED_MODES)
        require_int("steps_per_trial", steps_per_trial, 1)
        require_int("init_val", init_val, 1)
        require_int("max_trials", max_trials, 1)
        require_int("max_val", max_val, 1)
        if not 0 <= margin < 1:
            raise ConfigurationError(f"margin={margin!r} is not valid. Give a fraction, from 0 to less than 1.")
        self._mode = mode.lower()
        self._steps_per_trial = steps_per_trial
        self._init_val = init_val
        self._max_trials = max_trials
        self._batch_arg_name = batch_arg_name
        self._margin = margin
        self._max_val = max_val
        self.optimal_batch_size: int | None = init_val
        #: The size that training has been given, if any.
        self._chosen: int | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not (trainer.is_resumed and self._chosen):
            self.scale_batch_size(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn != "fit":
            self.scale_batch_size(trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start

    def scale_batch_size(self, trainer: Trainer, pl_module: Module) -> None:
        """Search, and have the run load its data anew. A subclass may call this from `on_train_epoch_start`."""
        is_fit = trainer.state.fn == "fit"
        if is_fit and trainer.progress.batches_done:  # A resume repeats the start of an epoch that has had its search.
            return
        self.optimal_batch_size = self.search(trainer, pl_module)
        self.update_attribute(pl_module, self.optimal_batch_size)
        data = running_session(trainer).data
        data.close()
        if is_fit:
            self._chosen = self.optimal_batch_size
            data.training()
        data.evaluation("validation" if is_fit else STAGES[trainer.state.fn])

    def search(self, trainer: Trainer, pl_module: Module) -> int | None:
        """The size, on every rank. This changes nothing."""
        if trainer.fast_dev_run:
            rank_zero_warn("fast_dev_run is on, so no batch size is searched for.")
            return None
        self._check(trainer, pl_module)
        before = lightning_getattr(pl_module, self._batch_arg_name)
        try:
            size = self._largest_that_fits(trainer, pl_module)
        finally:
            lightning_setattr(pl_module, self._batch_arg_name, before)
        return max(1, int(size * (1 - self._margin))) if self._mode == "binsearch" else size

    def _largest_that_fits(self, trainer: Trainer, pl_module: Module) -> int:
        fitting, too_large = 0, math.inf
        size, successes = min(self._init_val, self._max_val), 0
        while fitting < size and successes < self._max_trials:
            lightning_setattr(pl_module, self._batch_arg_name, size)
            fits, most_samples = try_steps(trainer, self._steps_per_trial)
            rank_zero_info(f"A batch size of {size} {'fits' if fits else 'runs out of memory'}.")
            if fits:
                fitting, successes = size, successes + 1
            else:
                too_large = size
            if too_large == math.inf:
                size = int(min(2 * size, self._max_val, most_samples))
            elif self._mode == "binsearch" or not fitting:
                size = (fitting + int(too_large)) // 2
            else:
                break
        if not fitting:
            raise ConfigurationError(
                "Even a batch of one sample runs out of memory. `trainer.plan` tells which strategy would fit."
            )
        return fitting

    def update_attribute(self, pl_module: Module, size: int | None) -> None:
        if size is not None:
            lightning_setattr(pl_module, self._batch_arg_name, size)
            rank_zero_info(f"The batch size is now {size}.")

    def _check(self, trainer: Trainer, pl_module: Module) -> None:
        name = self._batch_arg_name
        if running_session(trainer).data.given.get(STAGES[trainer.state.fn]) is not None:
            raise ConfigurationError(
                "The batch size of a loader that was passed in cannot be changed. "
                f"Build the loader in a hook of the module or of a DataModule, from `self.{name}`."
            )
        if not lightning_hasattr(pl_module, name):
            raise ConfigurationError(
                f"Neither {type(pl_module).__name__}, its DataModule nor their hparams have {name!r}. "
                "Name the attribute that holds the batch size with batch_arg_name."
            )
        if trainer.global_batch_size is not None and trainer.state.fn == "fit":
            raise ConfigurationError(
                "With global_batch_size, the batch size is part of the run, and must not depend on the device. Search "
                "with a Trainer without it, and choose a size below the result that divides global_batch_size."
            )
        if trainer.world_size > 1 and trainer.state.fn == "fit" and not pl_module.automatic_optimization:
            raise ConfigurationError(
                "Under manual optimization, a rank that runs out of memory cannot keep in step with the others. "
                "Search with devices=1, or use `trainer.plan`."
            )

    def state_dict(self) -> dict[str, Any]:
        return {} if self._chosen is None else {"batch_size": self._chosen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._chosen = self.optimal_batch_size = state_dict["batch_size"]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """A resumed fit loads its data with the size that it had."""
        if trainer.state.fn == "fit":
            self.update_attribute(pl_module, checkpoint.get("callbacks", {}).get(self.state_key, {}).get("batch_size"))
