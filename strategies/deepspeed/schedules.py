"""The learning-rate schedules that a config can name, with DeepSpeed's arguments and values."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fulmen.strategies.common.errors import ConfigurationError, require_choice

#: One rate for all parameter groups, or one for each.
Rates = float | Sequence[float]


class WarmupLR(LRScheduler):
    """Rises from `warmup_min_lr` to `warmup_max_lr`, by default the optimizer's rate, and stays there.

    DeepSpeed counts from -1, so the first two updates both have the lowest rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        require_choice("warmup_type", warmup_type, ["log", "linear"])
        _require_amounts(
            warmup_min_lr=warmup_min_lr, warmup_max_lr=warmup_max_lr or 0, warmup_num_steps=warmup_num_steps
        )
        self.low = _by_group(optimizer, warmup_min_lr)
        self.high = _by_group(optimizer, warmup_max_lr)
        self.warmup_num_steps = max(2, warmup_num_steps)
        self.warmup_type = warmup_type
        super().__init__(optimizer)
        self.load_state_dict({"last_batch_iteration": last_batch_iteration})
        for group, rate in zip(optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    @property
    def last_batch_iteration(self) -> int:
        return self.last_epoch - 1

    def get_lr(self) -> list[Any]:
        step = self.last_batch_iteration
        share = 0.0 if step < 0 else self._share(step)
        rates = [low + (high - low) * share for low, high in zip(self.low, self.high, strict=True)]
        # A group that was added later, as by fine-tuning, keeps its own rate.
        return rates + [group["lr"] for group in self.optimizer.param_groups[len(rates) :]]

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_batch_iteration"] + 1
        self._last_lr = self.get_lr()

    def _share(self, step: int) -> float:
        """How far the rate is on the way from low to high."""
        if step >= self.warmup_num_steps:
            return 1.0
        return (
            step / self.warmup_num_steps if self.warmup_type == "linear" else math.log(step + 1, self.warmup_num_steps)
        )


class WarmupDecayLR(WarmupLR):
    """After the warm-up, falls in a line to `warmup_min_lr` at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        _require_amounts(total_num_steps=total_num_steps)
        self.total_num_steps = total_num_steps
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _share(self, step: int) -> float:
        if step < self.warmup_num_steps:
            return super()._share(step)
        return max(0, self.total_num_steps - step) / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(WarmupLR):
    """Rises to the optimizer's rate, and falls along half a cosine. Both ends are ratios of that rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        _require_amounts(
            total_num_steps=total_num_steps, warmup_min_ratio=warmup_min_ratio, cos_min_ratio=cos_min_ratio
        )
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type, last_batch_iteration)

    def _share(self, step: int) -> float:
        if step < self.warmup_num_steps:
            return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * super()._share(step)
        done = min(1, (step + 1 - self.warmup_num_steps) / max(1, self.total_num_steps - self.warmup_num_steps))
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * math.cos(done * math.pi / 2) ** 2


def _require_amounts(**values: Any) -> None:
    for name, value in values.items():
        amounts = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(amount, Real | Tensor) and float(amount) >= 0 for amount in amounts):
            raise ConfigurationError(f"DeepSpeed: scheduler.params.{name}={value!r} is not valid. Give 0 or more.")


def _by_group(optimizer: Optimizer, rates: Rates | None) -> list[float]:
    groups = optimizer.param_groups
    if rates is None:
        return [group["lr"] for group in groups]
    if not isinstance(rates, Sequence):
        return [rates] * len(groups)
    if len(rates) != len(groups):
        raise ConfigurationError(f"DeepSpeed: the rates {rates} are for {len(groups)} group(s). Give one for each.")
    return list(rates)
