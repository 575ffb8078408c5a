"""The learning-rate range test: training while the rate grows, and the curve of the loss that this gives."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from fulmen.callbacks import Callback
from fulmen.module import Module
from fulmen.optim.schedulers import SchedulerConfig
from fulmen.strategies.common.errors import ConfigurationError, require_extra
from fulmen.trainer import Trainer
from fulmen.utilities import rank_zero_warn

#: The share of the smoothed loss that is kept at each step.
_SMOOTHING = 0.98


class LearningRateCurve:
    """What `lr_find` returns. `results` has the rate of each update as "lr", and the smoothed loss as "loss"."""

    def __init__(self, mode: str, lr_min: float, lr_max: float, num_training: int) -> None:
        self.mode = mode
        self.lr_min = lr_min
        self.lr_max = lr_max
        self.num_training = num_training
        self.results: dict[str, list[float]] = {"lr": [], "loss": []}
        #: The place in `results` of the last suggestion.
        self._optimal_idx: int | None = None

    def rate(self, update: int) -> float:
        """The first update has `lr_min`, and the last `lr_max`."""
        share = (update + 1) / self.num_training if update else 0.0
        if self.mode == "linear":
            return self.lr_min + share * (self.lr_max - self.lr_min)
        return self.lr_min * (self.lr_max / self.lr_min) ** share

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> float | None:
        """The rate at which the loss falls most steeply, leaving out points at both ends. None without two points."""
        rates, losses = self.results["lr"], self.results["loss"]
        points = [index for index in range(skip_begin, len(losses) - skip_end) if math.isfinite(losses[index])]
        if len(points) < 2:
            rank_zero_warn(
                f"The curve has {len(points)} usable point(s), too few for a suggestion. "
                "Lower min_lr, or raise num_training and max_epochs."
            )
            self._optimal_idx = None
            return None
        (slopes,) = torch.gradient(torch.tensor(losses)[points], spacing=[torch.tensor(rates)[points]])
        self._optimal_idx = points[int(slopes.argmin())]
        return rates[self._optimal_idx]

    def plot(self, suggest: bool = False, show: bool = False, ax: Any = None) -> Any:
        """Draw the curve, on the axes `ax` if they are given, and return the figure. `suggest` marks the suggestion."""
        require_extra("Plotting the curve", "matplotlib", "plot")
        from matplotlib import pyplot

        axes = pyplot.subplots()[1] if ax is None else ax
        axes.plot(self.results["lr"], self.results["loss"])
        axes.set(xlabel="Learning rate", ylabel="Loss", xscale="linear" if self.mode == "linear" else "log")
        if suggest and (rate := self.suggestion()) is not None:
            axes.plot(rate, self.results["loss"][self._optimal_idx or 0], "ro", label=f"Suggested: {rate:.3g}")
            axes.legend()
        if show:
            pyplot.show()
        return axes.figure


class Sweep(Callback):
    """In a trial: sets each update's rate, adds its loss to `curve`, and stops when the loss has diverged."""

    may_stop_after_any_batch = True

    def __init__(self, curve: LearningRateCurve, early_stop_threshold: float | None) -> None:
        self._curve = curve
        self._threshold = early_stop_threshold
        self._rate = curve.lr_min
        self._previous_step = 0
        #: This rank's losses and their weights: of the last batch or, with `global_batch_size`, of the whole update.
        self._losses: list[tuple[float, float]] = []
        self._average = 0.0
        self._best = math.inf
        self.has_diverged = False

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if len(trainer.optimizers) != 1:
            raise ConfigurationError(
                f"lr_find tunes one optimizer, and this module has {len(trainer.optimizers)}. "
                "Return only one from configure_optimizers while you tune it."
            )
        self._previous_step = trainer.global_step
        for group in trainer.optimizers[0].param_groups:
            group["initial_lr"] = 1.0
        # A module that reads or steps its scheduler finds one that agrees with the sweep.
        scheduler = LambdaLR(trainer.optimizers[0], lambda _: self._rate)
        trainer.lr_scheduler_configs = [SchedulerConfig(scheduler, interval="step")]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        is_accumulating = trainer.global_step == self._previous_step
        if not is_accumulating or trainer.global_batch_size is not None:
            self._losses += _weighted_loss(trainer, outputs)
        if is_accumulating:
            return
        self._previous_step = trainer.global_step
        rates, losses = self._curve.results["lr"], self._curve.results["loss"]
        rates.append(self._rate)
        loss, self._losses = _mean_loss(trainer, self._losses), []
        losses.append(math.nan if loss is None else self._smoothed(loss, len(rates)))
        self.has_diverged = self._threshold is not None and len(rates) > 1 and losses[-1] > self._threshold * self._best
        trainer.should_stop |= self.has_diverged
        self._best = min(self._best, losses[-1])
        self._rate = self._curve.rate(len(rates))
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self._rate

    def _smoothed(self, loss: float, count: int) -> float:
        self._average += (1 - _SMOOTHING) * (loss - self._average)
        return self._average / (1 - _SMOOTHING ** (count + 1))  # One more than is exact, to give Lightning's curve.


def _weighted_loss(trainer: Trainer, outputs: Any) -> list[tuple[float, float]]:
    if not isinstance(outputs, Mapping) or outputs.get("loss") is None or trainer.is_filler_batch:
        return []
    # Hooks get the loss divided by the accumulation, which with `global_batch_size` depends on the number of ranks.
    loss = float(outputs["loss"]) * (1 if trainer.global_batch_size is None else trainer.accumulate_grad_batches)
    return [(loss, float(outputs.get("num_items", len(trainer.batch_indices or [None]))))]


def _mean_loss(trainer: Trainer, local: list[tuple[float, float]]) -> float | None:
    """The ranks' losses, weighted as their gradients are. None if no rank has one."""
    weighted = [pair for pairs in trainer.strategy.mesh.data.gather(local, "lr_find") for pair in pairs if pair[1]]
    total = sum(weight for _, weight in weighted)
    return sum(loss * weight for loss, weight in weighted) / total if weighted else None
