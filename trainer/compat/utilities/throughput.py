"""Rates of work, for a loop of your own. The Trainer has `callbacks.ThroughputMonitor`."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fulmen.fabric import Fabric
from fulmen.strategies.common.errors import ConfigurationError, require_int


def measure_flops(
    model: nn.Module, forward_fn: Callable[[], Tensor], loss_fn: Callable[[Tensor], Tensor] | None = None
) -> int:
    """The operations of a forward pass and, with `loss_fn`, of its backward pass. torch counts without `model`."""
    with FlopCounterMode(display=False) as counter:
        output = forward_fn()
        if loss_fn is not None:
            loss_fn(output).backward()
    return counter.get_total_flops()


class _Totals(NamedTuple):
    time: float
    batches: int
    samples: int
    items: int | None
    flops: int | None


class Throughput:
    """Rates over the last `window_size` calls of `update`. All ranks are taken to do as much as this one."""

    def __init__(
        self, available_flops: float | None = None, world_size: int = 1, window_size: int = 100, separator: str = "/"
    ) -> None:
        require_int("world_size", world_size, 1)
        require_int("window_size", window_size, 2)
        self.available_flops = available_flops
        self.world_size = world_size
        self.separator = separator
        self._window: deque[_Totals] = deque(maxlen=window_size)

    def update(
        self, *, time: float, batches: int, samples: int, lengths: int | None = None, flops: int | None = None
    ) -> None:
        """`flops` are those since the last call. The other values are totals since the start."""
        if self._window:
            last = self._window[-1]
            if time <= last.time or batches < last.batches or samples < last.samples:
                raise ConfigurationError("time, batches and samples are totals, which must grow. Call reset() first.")
            flops = None if flops is None else flops + (last.flops or 0)
        self._window.append(_Totals(time, batches, samples, lengths, flops))

    def compute(self) -> dict[str, float]:
        """The totals and, once the window is full, the rates."""
        first, last = self._window[0], self._window[-1]
        metrics = {"time": last.time, "batches": last.batches, "samples": last.samples}
        if last.items is not None:
            metrics["lengths"] = last.items
        if len(self._window) != self._window.maxlen:
            return metrics
        for name in ("batches", "samples", "items", "flops"):
            start, end = getattr(first, name), getattr(last, name)
            if start is None or end is None:
                continue
            rate = metrics[f"device{self.separator}{name}_per_sec"] = (end - start) / (last.time - first.time)
            if self.world_size > 1:
                metrics[f"{name}_per_sec"] = rate * self.world_size
            if name == "flops" and self.available_flops:
                metrics[f"device{self.separator}mfu"] = rate / self.available_flops
        return metrics

    def reset(self) -> None:
        self._window.clear()


class ThroughputMonitor(Throughput):
    """A Throughput for a Fabric's ranks, which writes to its loggers. For "mfu", pass `available_flops`."""

    def __init__(self, fabric: Fabric, **kwargs: Any) -> None:
        strategy: Any = fabric.strategy
        batches_at_once = strategy.distributed_sampler_kwargs["num_replicas"]  # Tensor peers share theirs.
        super().__init__(world_size=batches_at_once, **kwargs)
        self._fabric = fabric
        self.step = -1

    def compute_and_log(self, step: int | None = None) -> dict[str, float]:
        self.step = self.step + 1 if step is None else step
        metrics = self.compute()
        self._fabric.log_dict(metrics, self.step)
        return metrics
