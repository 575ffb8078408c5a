"""Logs how fast a run goes, how much memory it takes, and how long it waits for data."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.errors import ConfigurationError, require_int
from fulmen.strategies.common.tree import leaves

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class _Totals(NamedTuple):
    seconds: float = 0.0
    waited: float = 0.0
    #: This counts filler batches too, so it is the same on all ranks.
    steps: int = 0
    batches: int = 0
    samples: int = 0
    items: float = 0


class _Meter:
    """One stage on one rank. Its clocks stand still while another stage runs."""

    def __init__(self) -> None:
        self.seconds = self.waited = 0.0
        self.steps = self.batches = self.samples = 0
        #: A tensor if the counts are, so that adding them does not wait for the device.
        self.items: Any = 0
        #: The totals at earlier reports, as far back as `window_size` reaches.
        self._marks = deque([_Totals()])
        #: The clocks, when they were last read.
        self._since = 0.0, 0.0

    def start(self, trainer: Trainer) -> None:
        self._since = _clocks(trainer)

    def read(self, trainer: Trainer) -> _Totals:
        time_before, waited_before = self._since
        time_now, waited_now = self._since = _clocks(trainer)
        self.seconds += time_now - time_before
        self.waited += waited_now - waited_before
        return _Totals(self.seconds, self.waited, self.steps, self.batches, self.samples, float(self.items))

    def mark(self, trainer: Trainer, window_size: int) -> tuple[_Totals, _Totals]:
        """The totals, and their growth since the newest mark that is at least `window_size` steps old."""
        now = self.read(trainer)
        marks = self._marks
        while len(marks) > 1 and now.steps - marks[1].steps >= window_size:
            marks.popleft()
        recent = _Totals._make(new - old for new, old in zip(now, marks[0], strict=True))
        marks.append(now)
        return now, recent


class ThroughputMonitor(Callback):
    """Logs a row at each logging step of training, and at the end of each evaluation pass.

    `batch_size_fn(batch)` counts samples: by default the sampler tells them, or else the first tensor's length.
    `length_fn(batch)` counts all the batch's items, such as tokens: by default they are the step's `num_items`.
    """

    def __init__(
        self,
        batch_size_fn: Callable[[Any], int] | None = None,
        length_fn: Callable[[Any], int | Tensor] | None = None,
        *,
        window_size: int = 100,
        separator: str = "/",
        available_flops: float | None = None,
    ) -> None:
        for name, function in {"batch_size_fn": batch_size_fn, "length_fn": length_fn}.items():
            if function is not None and not callable(function):
                raise ConfigurationError(f"{name}={function!r} is not valid. Give a function of the batch.")
        require_int("window_size", window_size, 1)
        if available_flops is not None and not available_flops > 0:
            raise ConfigurationError(f"available_flops={available_flops!r} is not valid. Give one device's peak rate.")
        self.batch_size_fn = batch_size_fn
        self.length_fn = length_fn
        self.window_size = window_size
        self.separator = separator
        self.available_flops = available_flops
        self._training = _Meter()
        self._pass = _Meter()

    @property
    def kwargs(self) -> dict[str, Any]:
        """The settings that Lightning takes as keywords, and keeps under this name."""
        return {name: getattr(self, name) for name in ("window_size", "separator", "available_flops")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A meter's clocks mean nothing in another process, so a copy starts with new meters.
        vars(self).update(state, _training=_Meter(), _pass=_Meter())

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if not trainer.loggers and not trainer.fast_dev_run:
            raise ConfigurationError(
                "ThroughputMonitor has nowhere to write. Give the Trainer a logger, or remove the callback."
            )
        _ = trainer.data_seconds  # Reading it switches the timing on.

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._training = _Meter()
        self._training.start(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._count(self._training, trainer, outputs, batch)
        if trainer.is_logging_step:
            self._report(self._training, trainer, "train")

    def _begin_pass(self, trainer: Trainer, pl_module: Module) -> None:
        self._training.read(trainer)
        self._pass = _Meter()
        self._pass.start(trainer)

    def _end_batch(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._count(self._pass, trainer, outputs, batch)

    def _end_pass(self, trainer: Trainer, pl_module: Module) -> None:
        if not trainer.sanity_checking:
            self._report(self._pass, trainer, str(trainer.state.stage))
        self._training.start(trainer)

    on_validation_start = on_test_start = on_predict_start = _begin_pass
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_end = on_test_end = on_predict_end = _end_pass

    def _count(self, meter: _Meter, trainer: Trainer, outputs: Any, batch: Any) -> None:
        meter.steps += 1
        if trainer.is_filler_batch or batch is None:
            return
        meter.batches += 1
        meter.samples += int(self.batch_size_fn(batch)) if self.batch_size_fn else _samples_in(batch, trainer)
        if self.length_fn is not None:
            meter.items = meter.items + self.length_fn(batch)
        elif isinstance(outputs, Mapping):
            meter.items = meter.items + outputs.get("num_items", 0)

    def _report(self, meter: _Meter, trainer: Trainer, stage: str) -> None:
        row = {f"{stage}{self.separator}{name}": float(value) for name, value in self._measure(meter, trainer).items()}
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in row.items()})
        step = trainer.progress.logger_step
        if trainer.state.fn == "fit":  # The row belongs to the newest update, which has been counted already.
            step = max(0, step - 1)
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.log_metrics(row, step)

    def _measure(self, meter: _Meter, trainer: Trainer) -> dict[str, float]:
        """The figures over all ranks, each of which must call this."""
        mesh = trainer.strategy.mesh
        local_totals, local_recent = meter.mark(trainer, self.window_size)
        local_figures = (local_totals, local_recent, _peak_bytes(trainer.strategy.device))
        totals_by_rank, recent_by_rank, peaks = zip(*mesh.data.gather(local_figures, "ThroughputMonitor"), strict=True)
        totals = _sum(totals_by_rank)
        row = {"time": local_totals.seconds, "batches": totals.batches, "samples": totals.samples}
        if totals.items:
            row["lengths"] = totals.items

        recent = _sum(recent_by_rank)
        seconds = max(rank.seconds for rank in recent_by_rank)  # The ranks wait for the slowest.
        flops = recent.batches * (getattr(trainer.lightning_module, "flops_per_batch", None) or 0)
        counts = {"batches": recent.batches, "samples": recent.samples, "items": recent.items, "flops": flops}
        for name, count in counts.items():
            if count:
                row[f"{name}_per_sec"] = count / seconds
                row[f"device{self.separator}{name}_per_sec"] = count / seconds / mesh.world.size
        if flops and self.available_flops:
            row[f"device{self.separator}mfu"] = flops / seconds / mesh.world.size / self.available_flops
        row["data_wait_share"] = max(rank.waited / rank.seconds for rank in recent_by_rank)
        if max(peaks):
            row["peak_memory_mib"] = max(peaks) / 2**20
        return row


def _sum(totals_by_rank: Iterable[_Totals]) -> _Totals:
    return _Totals._make(map(sum, zip(*totals_by_rank, strict=True)))


def _clocks(trainer: Trainer) -> tuple[float, float]:
    """The time once the device has caught up, and the seconds spent waiting for batches."""
    device = trainer.strategy.device
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)
    return time.perf_counter(), trainer.data_seconds


def _samples_in(batch: Any, trainer: Trainer) -> int:
    if trainer.batch_indices is not None:
        return len(trainer.batch_indices)
    tensors = leaves(dict(batch) if isinstance(batch, Mapping) else batch, Tensor)
    size = next((len(tensor) for tensor in tensors if tensor.dim()), None)
    if size is None:
        raise ConfigurationError(
            f"ThroughputMonitor cannot count the samples in a {type(batch).__name__}. Give it batch_size_fn."
        )
    return size


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # It has no record of a peak, but its pool rarely shrinks.
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
