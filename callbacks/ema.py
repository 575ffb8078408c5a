"""An exponential moving average of the weights, for the whole module or for each of its sub-networks."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.callbacks.averages.selection import Selection
from fulmen.callbacks.averaging import StepAveraging, require_flags
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown, require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

#: What other libraries call these arguments.
_OTHER_NAMES = {
    "beta": "Use decay.",
    "update_after_step": "Use start_step.",
    "update_starting_at_step": "Use start_step.",
    "use_buffers": "Use average_buffers.",
}


class EMA(StepAveraging):
    """After each optimizer step that moved a sub-network, `average = decay * average + (1 - decay) * weights`.

    `decay` may be a function of the count: the number of updates that the sub-network's average has had.
    `warmup` limits it to `(1 + count) / (10 + count)`. For a sub-network's first `start_step` steps its average equals
    its weights, and from then on it is updated at every `update_every`th.
    """

    def __init__(
        self,
        decay: float | Callable[[int], float] = 0.999,
        modules: Selection | str | nn.Module | None = None,
        warmup: bool = False,
        update_every: int = 1,
        start_step: int = 0,
        device: torch.device | str | None = None,
        evaluate: bool = True,
        name: str = "ema",
        *,
        average_buffers: bool = False,
        **unknown: Any,
    ) -> None:
        reject_unknown(EMA, unknown, _OTHER_NAMES)
        if not callable(decay):
            require_decay(decay)
        require_int("update_every", update_every, 1)
        require_int("start_step", start_step, 0)
        require_flags(warmup=warmup)
        super().__init__(name, modules, device, evaluate, average_buffers)
        self.decay = decay
        self.warmup = warmup
        self.update_every = update_every
        self.start_step = start_step

    @property
    def state_key(self) -> str:
        return f"EMA[{self.name}]"

    def _decay_at(self, count: int) -> float:
        decay = require_decay(self.decay(count), f"decay({count})") if callable(self.decay) else self.decay
        return min(decay, (1 + count) / (10 + count)) if self.warmup else decay

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._decay_at(0)  # A function that cannot work fails before the first step.
        super().on_train_start(trainer, pl_module)

    def on_after_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        average = self.weight_average
        for network in average.stepped_networks(optimizer):
            average.steps[network] += 1
            since_start = average.steps[network] - self.start_step
            if since_start <= 0:
                average.update(network, 1.0)
            elif since_start % self.update_every == 0:
                average.update(network, 1.0 - self._decay_at(average.counts[network]))
                average.counts[network] += 1


def require_decay(decay: Any, setting: str = "decay") -> float:
    value = decay.item() if isinstance(decay, Tensor) and decay.numel() == 1 else decay
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ConfigurationError(f"{setting}={decay!r} is not valid. Give a number from 0 to 1, such as 0.999.")
    return float(value)
