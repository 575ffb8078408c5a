"""Leaves out an update whose loss or gradient norm is far above the recent ones."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from fulmen.callbacks.base import Callback
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError, require_int
from fulmen.strategies.common.optimizers import needs_closure

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

#: Values that have been constant are taken to vary by this share, so that rounding is no spike.
_LEAST_SPREAD = 1e-4


class _Update(NamedTuple):
    loss: float
    norm: float
    is_skipped: bool


class SkipSpikes(Callback):
    """A spike is `sigmas` standard deviations above the mean of the last `window` updates, once half of them are known.

    Skipped updates do not count in that mean. But when `max_skips` of the last `window` were skipped, the next spike is
    taken for a new level: it is applied, and they all count. Under manual optimization each optimizer has its history.
    """

    def __init__(self, window: int = 128, sigmas: float = 6.0, max_skips: int = 5) -> None:
        require_int("window", window, 4)
        require_int("max_skips", max_skips, 1)
        if isinstance(sigmas, bool) or not isinstance(sigmas, int | float) or not 0 < sigmas < math.inf:
            raise ConfigurationError(f"sigmas={sigmas!r} is not valid. Give a positive number, such as 6.")
        self.window = window
        self.sigmas = sigmas
        self.max_skips = max_skips
        #: The updates that were left out, counted from 1.
        self.skipped_steps: list[int] = []
        self._histories: dict[int, deque[_Update]] = {}
        self._norm: Tensor | None = None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit":  # Only a checkpoint carries the history over.
            self.skipped_steps, self._histories = [], {}

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if any(map(needs_closure, trainer.optimizers)):
            raise ConfigurationError("SkipSpikes cannot stop an optimizer that evaluates the loss itself. Remove it.")

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        self._norm = trainer.strategy.gradient_norm(optimizer)  # Clipping, which follows, would hide a spike.

    def reason_to_skip(self, trainer: Trainer, optimizer: Optimizer, losses: list[tuple[Tensor, float]]) -> str | None:
        """The Trainer asks this on every rank before each step. `losses` are this rank's, with their weights."""
        loss, norm = self._measure(trainer.strategy, losses)
        if not math.isfinite(loss + norm):  # That is for the loss scaler, or for the check of non-finite values.
            return None
        position = next((index for index, other in enumerate(trainer.optimizers) if other is optimizer), 0)
        history = self._histories.setdefault(position, deque(maxlen=self.window))
        applied = [update for update in history if not update.is_skipped]
        reason = None
        if len(history) >= self.window // 2 and len(applied) > 1:
            reason = self._spike("loss", loss, [update.loss for update in applied])
            reason = reason or self._spike("gradient norm", norm, [update.norm for update in applied])
        if reason and len(history) - len(applied) >= self.max_skips:
            reason = None
            history.extend([history.popleft()._replace(is_skipped=False) for _ in range(len(history))])
        history.append(_Update(loss, norm, reason is not None))
        if reason:
            self.skipped_steps.append(trainer.global_step + 1)
        return reason

    def _measure(self, strategy: Strategy, losses: list[tuple[Tensor, float]]) -> tuple[float, float]:
        """The update's loss and gradient norm, which are the same numbers on every rank."""
        total = sum(float(loss.mean()) * weight for loss, weight in losses)
        local = total, sum(weight for _, weight in losses), math.nan if self._norm is None else float(self._norm)
        self._norm = None
        totals, weights, norms = zip(*strategy.mesh.world.gather_numbers(local, "SkipSpikes"), strict=True)
        # A step may compute its gradients without `manual_backward`, and is then judged by their norm alone.
        return sum(totals) / sum(weights) if sum(weights) else 0.0, norms[0]

    def _spike(self, name: str, value: float, recent: list[float]) -> str | None:
        mean = math.fsum(recent) / len(recent)
        spread = math.sqrt(math.fsum((other - mean) * (other - mean) for other in recent) / (len(recent) - 1))
        if value <= mean + self.sigmas * max(spread, _LEAST_SPREAD * abs(mean)):
            return None
        return f"its {name} of {value:.4g} is a spike, after a mean of {mean:.4g} and a deviation of {spread:.2g}"

    def state_dict(self) -> dict[str, Any]:
        histories = {position: [list(update) for update in history] for position, history in self._histories.items()}
        return {"version": 1, "histories": histories, "skipped_steps": list(self.skipped_steps)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped_steps = list(state_dict["skipped_steps"])
        self._histories = {
            position: deque((_Update(*update) for update in history), self.window)
            for position, history in state_dict["histories"].items()
        }
