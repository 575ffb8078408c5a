"""What an optimizer takes in memory, as measured on a twin of it that steps a few small tensors."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.planner.fake_tensors import Meter, Observing
from fulmen.strategies.common.memory import PROBE_SHAPE, probe_optimizer, settings_of, state_size


class OptimizerMemory(NamedTuple):
    """What an optimizer takes for a tensor, in sizes of that tensor."""

    state: float
    #: Temporaries: while it is stepped, while the next one is, and until the step ends.
    own: float
    carried: float
    kept: float


def appetites(optimizer: Optimizer, on_cuda: bool, steps_masters: bool) -> dict[Tensor, OptimizerMemory]:
    """For each of the optimizer's parameters."""
    found: dict[Tensor, OptimizerMemory] = {}
    measured: dict[str, OptimizerMemory] = {}  # some models have a group for each parameter
    for group in optimizer.param_groups:
        settings = settings_of(group)
        if on_cuda and settings.get("foreach", False) is None and not settings.get("fused"):
            settings["foreach"] = True  # there, torch steps all tensors at once unless it is told not to
        described = repr({**settings, "lr": None, "initial_lr": None})
        for parameter in group["params"]:
            dtype = parameter.dtype if parameter.is_floating_point() and not steps_masters else torch.float32
            key = f"{dtype} {described}"
            if key not in measured:
                measured[key] = _measure(optimizer, settings, dtype)
            found[parameter] = measured[key]
    return found


def _measure(optimizer: Optimizer, settings: dict[str, Any], dtype: torch.dtype) -> OptimizerMemory:
    one, two, four = (_temporaries(optimizer, settings, count, dtype) for count in (1, 2, 4))
    kept = (four - two) / 2
    return OptimizerMemory(state_size(optimizer, settings, dtype), own=one, carried=two - one - kept, kept=kept)


def _temporaries(optimizer: Optimizer, settings: dict[str, Any], count: int, dtype: torch.dtype) -> float:
    """The most that a step of `count` tensors takes once their state exists, in sizes of one."""
    meter, twin = Meter(torch.device("cpu")), probe_optimizer(optimizer, settings, count, dtype)
    if twin is not None:
        with suppress(Exception), Observing(lambda _, operands, results: meter.count(operands, results)):
            twin.step()
    _, highest, _ = meter.read()
    return round(highest / (PROBE_SHAPE.numel() * dtype.itemsize), 1)
