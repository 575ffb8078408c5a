"""An exponential moving average of the weights, for the whole module or for each of its sub-networks."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.callbacks.averages.selection import Selection
from fulmen.callbacks.averaging import Averaging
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


class EMA(Averaging):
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
        for setting, value in {"warmup": warmup, "evaluate": evaluate, "average_buffers": average_buffers}.items():
            if not isinstance(value, bool):
                raise ConfigurationError(f"{setting}={value!r} is not valid. Give True or False.")
        if not isinstance(name, str) or not name:
            raise ConfigurationError(f"name={name!r} is not valid. Give a word, such as 'slow'.")
        chosen: Any = [modules] if isinstance(modules, str | nn.Module) else modules
        is_list = isinstance(chosen, list | tuple) and all(isinstance(layer, str | nn.Module) for layer in chosen)
        if modules is not None and not (is_list and chosen):
            raise ConfigurationError(
                f"modules={modules!r} is not valid. Give a list of names, such as ['generator'], or None for all."
            )
        super().__init__(name, chosen, device, evaluate, average_buffers)
        self.decay = decay
        self.warmup = warmup
        self.update_every = update_every
        self.start_step = start_step
        #: The average predates this run, and no checkpoint has replaced it.
        self._is_from_earlier_run = False

    @property
    def state_key(self) -> str:
        return f"EMA[{self.name}]"

    def _decay_at(self, count: int) -> float:
        decay = require_decay(self.decay(count), f"decay({count})") if callable(self.decay) else self.decay
        return min(decay, (1 + count) / (10 + count)) if self.warmup else decay

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._is_from_earlier_run = self.weight_average.module is not None
        super().setup(trainer, pl_module, stage)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        self._is_from_earlier_run = False
        super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._is_from_earlier_run and trainer.ckpt_path is not None:  # `restore` has left the callbacks out.
            self.weight_average.reset()
        super().on_fit_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._decay_at(0)  # A function that cannot work fails before the first step.
        self.weight_average.start(trainer.optimizers)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        self.weight_average.require_live_weights()
        self.weight_average.track_new_parameters([optimizer])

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

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not any(self.steps.values()):
            rank_zero_warn(
                f"The average {self.name!r} saw no optimizer step on its weights. Check `modules`, and under manual "
                "optimization step what self.optimizers() returns."
            )


def require_decay(decay: Any, setting: str = "decay") -> float:
    value = decay.item() if isinstance(decay, Tensor) and decay.numel() == 1 else decay
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ConfigurationError(f"{setting}={decay!r} is not valid. Give a number from 0 to 1, such as 0.999.")
    return float(value)
