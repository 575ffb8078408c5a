"""What an optimizer takes in memory, as measured on one of the same class that steps a few small tensors."""

from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.planner.fake_tensors import Meter, ObservingMode
from fulmen.strategies.common.memory import PROBE_SHAPE, probe_optimizer, settings_of, state_size


class OptimizerMemory(NamedTuple):
    """What an optimizer takes for a tensor, in multiples of that tensor's size."""

    state: float
    #: The temporaries that exist while the tensor is stepped.
    temporaries: float
    #: Those of them that are still there while the next tensor is stepped.
    until_next_tensor: float
    #: Those of them that are there throughout the step, as when all tensors are stepped at once.
    until_step_end: float

    def peak_temporaries(self, sizes: list[int]) -> float:
        """The most bytes beside the state, while tensors of these sizes in bytes are stepped in this order."""
        total = sum(sizes)
        peaks = (
            size * self.temporaries + previous * self.until_next_tensor + (total - size) * self.until_step_end
            for previous, size in pairwise([0, *sizes])
        )
        return max(peaks, default=0.0)


def measure_optimizer(optimizer: Optimizer, on_cuda: bool, steps_masters: bool) -> dict[Tensor, OptimizerMemory]:
    """What the optimizer takes for each of its parameters. With `steps_masters`, it steps float32 copies of them."""
    by_parameter: dict[Tensor, OptimizerMemory] = {}
    by_settings: dict[tuple[str, torch.dtype], OptimizerMemory] = {}  # some models have a group for each parameter
    for group in optimizer.param_groups:
        settings = settings_of(group)
        if on_cuda and settings.get("foreach", False) is None and not settings.get("fused"):
            settings["foreach"] = True  # there, torch steps all tensors at once unless it is told not to
        settings_text = repr({**settings, "lr": None, "initial_lr": None})
        for parameter in group["params"]:
            dtype = parameter.dtype if parameter.is_floating_point() and not steps_masters else torch.float32
            if (settings_text, dtype) not in by_settings:
                by_settings[settings_text, dtype] = _measure(optimizer, settings, dtype)
            by_parameter[parameter] = by_settings[settings_text, dtype]
    return by_parameter


def _measure(optimizer: Optimizer, settings: dict[str, Any], dtype: torch.dtype) -> OptimizerMemory:
    """How the peak grows with the number of tensors tells how long the temporaries live."""
    peak = {count: _step_peak(optimizer, settings, count, dtype) for count in (1, 2, 4)}
    until_step_end = (peak[4] - peak[2]) / 2
    return OptimizerMemory(
        state=state_size(optimizer, settings, dtype),
        temporaries=peak[1],
        until_next_tensor=peak[2] - peak[1] - until_step_end,
        until_step_end=until_step_end,
    )


def _step_peak(optimizer: Optimizer, settings: dict[str, Any], count: int, dtype: torch.dtype) -> float:
    """The most that a step of `count` tensors takes once their state exists, in multiples of one tensor's size."""
    meter = Meter(torch.device("cpu"))
    probe = probe_optimizer(optimizer, settings, count, dtype)
    if probe is not None:
        with suppress(Exception), ObservingMode(lambda _, operands, results: meter.count(operands, results)):
            probe.step()
    return round(meter.read().peak / (PROBE_SHAPE.numel() * dtype.itemsize), 1)
