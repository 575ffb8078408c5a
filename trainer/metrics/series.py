"""One logged name's values over an epoch, as a sum and a weight, and how the ranks' sums combine."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: Values wait in a list and are added up this many at a time, which costs far less than one by one.
_FOLD_AT = 64


class MetricKey(NamedTuple):
    """What a rank needs to publish a metric, even one that only other ranks have logged."""

    hook: str
    name: str
    #: "/dataloader_idx_N", or "".
    suffix: str
    loader: int | None
    on_step: bool
    on_epoch: bool
    prog_bar: bool
    logger: bool
    reduction: str
    is_double: bool
    #: Where the module holds the torchmetrics object, if one was logged.
    metric_path: str | None

    def names(self, kind: str) -> tuple[str, ...]:
        """The name of the "step" or "epoch" value, and then the plain name if that is another."""
        plain = self.name + self.suffix
        return (f"{self.name}_{kind}{self.suffix}", plain) if self.on_step and self.on_epoch else (plain,)


class WeightedSum(NamedTuple):
    """Some values reduced to two numbers: for a mean their weighted sum, else their sum, maximum or minimum."""

    total: float
    weight: float


def partial_of(value: float, weight: float, reduction: str) -> WeightedSum:
    return WeightedSum((value * weight if weight else 0.0) if reduction == "mean" else value, weight)


def merge(parts: Iterable[WeightedSum], reduction: str) -> WeightedSum:
    totals, weights = zip(*parts, strict=True)
    combine: Any = {"max": max, "min": min}.get(reduction, sum)
    return WeightedSum(combine(totals), sum(weights))


def result(part: WeightedSum, label: MetricKey) -> Tensor:
    value = part.total if label.reduction != "mean" else part.total / part.weight if part.weight else float("nan")
    return torch.tensor(value, dtype=torch.float64 if label.is_double else torch.float32)


@dataclass(slots=True)
class MetricAccumulator:
    label: MetricKey
    #: The `self.log` options as they were given.
    options: tuple[Any, ...]
    step_names: tuple[str, ...]
    #: The newest per-step value, its weight and the batch that logged it.
    latest: tuple[Tensor, Any, int] | None = None
    #: The values and weights that wait, and the `Partial` of all earlier ones, on their device.
    _values: list[tuple[Tensor, Any]] = field(default_factory=list)
    _folded: Tensor | None = None

    def add(self, value: Tensor, weight: Any) -> None:
        self._values.append((value, weight))
        if len(self._values) >= _FOLD_AT:
            self._fold()

    def partial(self) -> WeightedSum | None:
        """Everything added so far. This waits for the device."""
        self._fold()
        return None if self._folded is None else WeightedSum(*self._folded.tolist())

    def resume(self, part: WeightedSum) -> None:
        self._folded = torch.tensor(part, dtype=torch.float64)

    def _fold(self) -> None:
        """Add up on the device, without waiting for it."""
        if not self._values:
            return
        values, weights = zip(*self._values, strict=True)
        self._values = []
        accelerators = (each.device for each in (*values, *weights) if isinstance(each, Tensor) and not each.is_cpu)
        device, reduction = next(accelerators, None), self.label.reduction
        stacked, counts = _wide(values, device), _wide(weights, device)
        if reduction == "mean":  # a mean over nothing is NaN, and counts for nothing
            stacked = torch.where(counts == 0, 0.0, stacked * counts)
        if self._folded is not None:
            earlier = self._folded.to(stacked, non_blocking=stacked.is_cuda)
            stacked, counts = torch.cat([earlier[:1], stacked]), torch.cat([earlier[1:], counts])
        total = stacked.max() if reduction == "max" else stacked.min() if reduction == "min" else stacked.sum()
        self._folded = torch.stack([total, counts.sum()])


def _wide(numbers: tuple[Any, ...], device: torch.device | None) -> Tensor:
    """`numbers` as one tensor on `device`, in the widest type that it has."""
    is_mps = device is not None and device.type == "mps"
    dtype = torch.float32 if is_mps else torch.float64
    non_blocking = device is not None and not is_mps  # a copy to the CPU or MPS could be read before it has arrived
    if not any(isinstance(number, Tensor) for number in numbers):
        return torch.tensor(numbers, dtype=dtype).to(device, non_blocking=non_blocking)
    tensors = [number if isinstance(number, Tensor) else torch.tensor(number, dtype=dtype) for number in numbers]
    if len({(each.device, each.dtype) for each in tensors}) > 1:
        tensors = [each.to(device, dtype, non_blocking=non_blocking) for each in tensors]
    stacked = torch.stack(tensors)
    return stacked.to(device, dtype, non_blocking=non_blocking and stacked.is_cpu)
