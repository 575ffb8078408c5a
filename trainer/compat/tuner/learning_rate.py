"""The callback that runs the learning-rate range test."""

from __future__ import annotations

from typing import Any

from fulmen.callbacks import Callback
from fulmen.compat.tuner.sweep import LearningRateCurve, Sweep
from fulmen.compat.tuner.trial import few_validation_batches, trial
from fulmen.compat.utilities.hparams import lightning_hasattr, lightning_setattr
from fulmen.loops.fit import fit_loop
from fulmen.module import Module
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int
from fulmen.trainer import Trainer
from fulmen.utilities import rank_zero_info, rank_zero_warn


class LearningRateFinder(Callback):
    """When a fit starts, sweeps the rate from `min_lr` to `max_lr`. The curve is then in `optimal_lr`.

    With `update_attr`, the fit uses the suggestion, and so does the module's or its hparams' `attr_name`: by default
    `lr` or `learning_rate`. A subclass may call `lr_find` from `on_train_epoch_start` instead.
    """

    SUPPORTED_MODES = ("linear", "exponential")

    def __init__(
        self,
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training_steps: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> None:
        require_choice("mode", mode.lower(), self.SUPPORTED_MODES)
        require_int("the number of steps", num_training_steps, 1)
        if not 0 <= min_lr < max_lr or (min_lr == 0 and mode.lower() == "exponential"):
            raise ConfigurationError(f"min_lr={min_lr} and max_lr={max_lr} are not valid. Give 0 < min_lr < max_lr.")
        self._min_lr = min_lr
        self._max_lr = max_lr
        self._num_training_steps = num_training_steps
        self._mode = mode.lower()
        self._early_stop_threshold = early_stop_threshold
        self._update_attr = update_attr
        self._attr_name = attr_name
        self.optimal_lr: LearningRateCurve | None = None
        #: The rate that the run has been given, if any.
        self._chosen: float | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not trainer.is_resumed:
            self.lr_find(trainer, pl_module)
        elif self._chosen is not None:  # The optimizer gets it from the checkpoint.
            lightning_setattr(pl_module, self._attribute_of(pl_module), self._chosen)

    def lr_find(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.progress.batches_done:  # A resume repeats the start of an epoch that has had its search.
            return
        self.optimal_lr = self.search(trainer, pl_module)
        self._chosen = rate = self.update_attribute(pl_module, self.optimal_lr)
        if rate is None:
            return
        for group in trainer.optimizers[0].param_groups:
            group.update({key: rate for key in ("lr", "initial_lr") if key in group})
        for config in trainer.lr_scheduler_configs:  # Or its next step would bring the old rate back.
            if hasattr(config.scheduler, "base_lrs"):
                config.scheduler.base_lrs = [rate] * len(config.scheduler.base_lrs)

    def search(self, trainer: Trainer, pl_module: Module) -> LearningRateCurve | None:
        """The curve, on every rank. This changes nothing."""
        if trainer.fast_dev_run:
            rank_zero_warn("fast_dev_run is on, so no learning rate is searched for.")
            return None
        if self._update_attr:
            self._attribute_of(pl_module)
        steps = self._num_training_steps
        curve = LearningRateCurve(self._mode, self._min_lr, self._max_lr, steps)
        sweep = Sweep(curve, self._early_stop_threshold)
        rank_zero_info(f"Trying learning rates from {self._min_lr:g} to {self._max_lr:g}, in up to {steps} steps.")
        limits = {"max_steps": trainer.global_step + steps, "limit_val_batches": few_validation_batches(trainer, steps)}
        with trial(trainer, [sweep], **limits) as session:
            fit_loop(session)
        if (done := len(curve.results["lr"])) < steps and not sweep.has_diverged:
            rank_zero_warn(
                f"The sweep has ended after {done} of {steps} steps, at the Trainer's max_epochs or max_time, so "
                "higher rates were not tried. Raise that limit."
            )
        return curve

    def update_attribute(self, pl_module: Module, curve: LearningRateCurve | None) -> float | None:
        """With `update_attr`: give the module the curve's suggestion, and return that."""
        if curve is None or not self._update_attr or (rate := curve.suggestion()) is None:
            return None
        lightning_setattr(pl_module, self._attribute_of(pl_module), rate)
        rank_zero_info(f"The learning rate is now {rate:.3g}.")
        return rate

    def _attribute_of(self, pl_module: Module) -> str:
        names = [self._attr_name] if self._attr_name else ["lr", "learning_rate"]
        for name in names:
            if lightning_hasattr(pl_module, name):
                return name
        raise ConfigurationError(
            f"Neither {type(pl_module).__name__} nor its hparams have {' or '.join(names)}, to hold the learning rate. "
            "Name the attribute with attr_name, or give update_attr=False."
        )

    def state_dict(self) -> dict[str, Any]:
        return {} if self._chosen is None else {"rate": self._chosen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._chosen = state_dict["rate"]
