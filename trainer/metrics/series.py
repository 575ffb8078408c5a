"""One logged name's values over an epoch, as a sum and a weight, and how the ranks' sums combine."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.strategies.common.streams import has_streams

#: Values wait in a list and are added up this many at a time, which costs far less than one by one.
_MAX_PENDING = 64
#: The reduction of a name whose `reduce_fx` is a function of the user's, which gets all values at once.
BY_FUNCTION = "function"


class MetricKey(NamedTuple):
    """All that a rank must know to report a metric, even one that only other ranks have logged.

    Checkpoints store the fields by position.
    """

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
        if self.on_step and self.on_epoch:
            return f"{self.name}_{kind}{self.suffix}", plain
        return (plain,)


class WeightedSum(NamedTuple):
    """Some values reduced to two numbers. Checkpoints store the fields by position."""

    #: For a mean, the values' weighted sum. Otherwise their sum, maximum or minimum.
    #: For a function, each value after the number of its batch.
    total: Any
    weight: float

    @classmethod
    def of(cls, value: float, weight: float, reduction: str) -> "WeightedSum":
        """The sum of a single value."""
        if reduction != "mean":
            return cls(value, weight)
        # A mean over no samples is NaN, and must count for nothing.
        return cls(value * weight if weight else 0.0, weight)


def merge(sums: Iterable[WeightedSum], reduction: str) -> WeightedSum:
    totals, weights = zip(*sums, strict=True)
    combine: Any = {"max": max, "min": min, BY_FUNCTION: _by_batch}.get(reduction, sum)
    return WeightedSum(combine(totals), sum(weights))


def _by_batch(by_rank: Iterable[Any]) -> tuple[tuple[int, float], ...]:
    """The ranks' values in the order in which one process would have logged them."""
    return tuple(sorted(chain(*by_rank), key=itemgetter(0)))


def final_value(sums: Iterable[WeightedSum], key: MetricKey) -> Tensor:
    """The metric's value over all of `sums`."""
    value, weight = merge(sums, key.reduction)
    if key.reduction == "mean":
        value = value / weight if weight else float("nan")
    return torch.tensor(value, dtype=torch.float64 if key.is_double else torch.float32)


@dataclass(slots=True)
class MetricAccumulator:
    """What this rank has logged under one name, in one hook and for one loader."""

    key: MetricKey
    #: The `self.log` options as they were given.
    options: tuple[Any, ...]
    #: `key.names("step")`, which every step needs.
    step_names: tuple[str, ...]
    #: The newest per-step value, its weight and the number of the batch that logged it.
    last_step: tuple[Tensor, Any, int] | None = None
    #: If a per-step value is that of a whole update: all that the newest update has logged, under its number.
    joined_steps: list[tuple[Tensor, Any, int]] = field(default_factory=list)
    #: The values and weights that have not been added up yet.
    _pending: list[tuple[Tensor, Any]] = field(default_factory=list)
    #: The total and the weight of all earlier values, on their device.
    _reduced: Tensor | None = None

    def add(self, value: Tensor, weight: Any) -> None:
        self._pending.append((value, weight))
        if len(self._pending) >= _MAX_PENDING:
            self._reduce_pending()

    def join_last_step(self, update: int) -> None:
        """Have `last_step` count together with the earlier values of this update."""
        if self.joined_steps and self.joined_steps[-1][2] != update:
            self.joined_steps.clear()
        if self.last_step is not None:
            self.last_step = (*self.last_step[:2], update)
            self.joined_steps.append(self.last_step)

    def step_sum(self, reduction: str) -> WeightedSum:
        """The newest per-step value, which must exist. This waits for the device."""
        steps = self.joined_steps or ([self.last_step] if self.last_step else [])
        return merge((WeightedSum.of(float(value), float(weight), reduction) for value, weight, _ in steps), reduction)

    def weighted_sum(self) -> WeightedSum | None:
        """Everything added so far. This waits for the device."""
        self._reduce_pending()
        return None if self._reduced is None else WeightedSum(*self._reduced.tolist())

    def copy_sums(self) -> Any:
        """For `restore_sums`. This does not wait for the device."""
        return list(self._pending), self._reduced

    def restore_sums(self, sums: Any) -> None:
        """With None, it is as if nothing had been added."""
        self._pending, self._reduced = sums or ([], None)

    def resume(self, saved: WeightedSum) -> None:
        self._reduced = torch.tensor(saved, dtype=torch.float64)

    def _reduce_pending(self) -> None:
        """Add up on the device, without waiting for it."""
        if not self._pending:
            return
        pending_values, pending_weights = zip(*self._pending, strict=True)
        self._pending = []
        device = _accelerator_of((*pending_values, *pending_weights))
        values = _stack(pending_values, device)
        weights = _stack(pending_weights, device)
        reduction = self.key.reduction
        if reduction == "mean":  # A mean over no samples is NaN, and must count for nothing.
            values = torch.where(weights == 0, 0.0, values * weights)
        if self._reduced is not None:
            earlier = self._reduced.to(values, non_blocking=has_streams(values.device))
            values = torch.cat([earlier[:1], values])
            weights = torch.cat([earlier[1:], weights])
        if reduction == "max":
            total = values.max()
        elif reduction == "min":
            total = values.min()
        else:
            total = values.sum()
        self._reduced = torch.stack([total, weights.sum()])


@dataclass(slots=True)
class ValueList(MetricAccumulator):
    """Keeps every value, for a `reduce_fx` of the user's."""

    batch_number: Callable[[], int] = int
    _values: list[tuple[int, float]] = field(default_factory=list)

    def add(self, value: Tensor, weight: Any) -> None:
        MetricAccumulator.add(self, value, self.batch_number())

    def weighted_sum(self) -> WeightedSum | None:
        self._reduce_pending()
        return WeightedSum(tuple(self._values), len(self._values)) if self._values else None

    def copy_sums(self) -> Any:
        return list(self._pending), len(self._values)

    def restore_sums(self, sums: Any) -> None:
        self._pending, count = sums or ([], 0)
        del self._values[count:]

    def resume(self, saved: WeightedSum) -> None:
        self._values = list(saved.total)

    def _reduce_pending(self) -> None:
        if self._pending:
            values, numbers = zip(*self._pending, strict=True)
            self._values += zip(numbers, _stack(values, _accelerator_of(values)).tolist(), strict=True)
            self._pending = []


def _accelerator_of(numbers: tuple[Any, ...]) -> torch.device | None:
    """The device of the first tensor that is not on the CPU."""
    for number in numbers:
        if isinstance(number, Tensor) and not number.is_cpu:
            return number.device
    return None


def _stack(numbers: tuple[Any, ...], device: torch.device | None) -> Tensor:
    """`numbers` as one tensor on `device`, in the widest type that the device has."""
    is_mps = device is not None and device.type == "mps"
    dtype = torch.float32 if is_mps else torch.float64
    # A copy to the CPU or to MPS that does not block could be read before it has arrived.
    non_blocking = device is not None and not is_mps
    if not any(isinstance(number, Tensor) for number in numbers):
        return torch.tensor(numbers, dtype=dtype).to(device, non_blocking=non_blocking)
    tensors = [number if isinstance(number, Tensor) else torch.tensor(number, dtype=dtype) for number in numbers]
    if len({(tensor.device, tensor.dtype) for tensor in tensors}) > 1:
        tensors = [tensor.to(device, dtype, non_blocking=non_blocking) for tensor in tensors]
    stacked = torch.stack(tensors)
    return stacked.to(device, dtype, non_blocking=non_blocking and stacked.is_cpu)
