"""Ends training when the loss jumps, and notes the batches that may have caused it."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.errors import require_choice, require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class TrainingSpikeException(RuntimeError):
    """SpikeDetection raises this on every rank."""

    def __init__(self, batch_idx: int) -> None:
        super().__init__(batch_idx)
        self.batch_idx = batch_idx

    def __str__(self) -> str:
        return f"The loss has a spike at batch {self.batch_idx}."


class RunningMean:
    """The mean of the last `window` values, with the methods of a torchmetrics metric."""

    def __init__(self, window: int, values: Iterable[float] = ()) -> None:
        self.window = window
        self.values = deque(values, window)

    def update(self, value: Tensor | float) -> None:
        self.values.append(float(value))

    def compute(self) -> Tensor:
        """NaN before the first value."""
        return torch.tensor(list(self.values), dtype=torch.float64).mean()

    def reset(self) -> None:
        self.values.clear()


class FabricSpikeDetection:
    """A spike is a loss that is worse than the one before, and far from the mean of the last `window` losses.

    Far is at least `atol`, and at least `rtol` times that mean. The loss is the mean over the ranks, and the first
    `warmup` batches of an epoch are not judged. With `finite_only`, NaN and infinity are spikes too.
    """

    def __init__(
        self,
        mode: Literal["min", "max"] = "min",
        window: int = 10,
        warmup: int = 1,
        atol: float | None = None,
        rtol: float | None = 2.0,
        exclude_batches_path: str | os.PathLike[str] | None = None,
        finite_only: bool = True,
    ) -> None:
        require_choice("mode", mode, ("min", "max"))
        require_int("window", window, 1)
        require_int("warmup", warmup, 0)
        self.mode = mode
        self.warmup = warmup
        self.atol = atol
        self.rtol = rtol
        self.exclude_batches_path = exclude_batches_path
        self.finite_only = finite_only
        self.bad_batches: list[int] = []
        self.last_val = 0.0
        self.running_mean = RunningMean(window)

    def on_train_batch_end(self, fabric: Any, loss: Tensor | None, batch: Any, batch_idx: int) -> None:
        """`fabric` may also be a Trainer. A rank without a batch gives None."""
        by_rank = fabric.strategy.mesh.data.gather(None if loss is None else loss.item(), "SpikeDetection")
        if not (losses := [value for value in by_rank if value is not None]):
            return
        mean = torch.tensor(losses, dtype=torch.float64).mean()
        if batch_idx >= self.warmup and self._is_spike(mean):
            self._handle_spike(fabric, batch_idx)
        elif mean.isfinite():
            self.running_mean.update(mean)
            self.last_val = mean.item()

    def _is_spike(self, loss: Tensor) -> bool:
        if not loss.isfinite():
            return self.finite_only
        is_worse = loss > self.last_val if self.mode == "min" else loss < self.last_val
        usual = self.running_mean.compute().item()
        return bool(is_worse and abs(loss - usual) >= max(abs(self.atol or 0), abs((self.rtol or 0) * usual)))

    def _handle_spike(self, fabric: Any, batch_idx: int) -> None:
        self.bad_batches += [batch_idx - 1, batch_idx]  # The update before may be what has raised this loss.
        if fabric.is_global_zero:
            path = Path(self.exclude_batches_path or getattr(fabric, "default_root_dir", "."))
            path = path if path.suffix == ".json" else path / "skip_batches.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(self.bad_batches), encoding="utf-8")
        fabric.strategy.barrier("SpikeDetection")  # Or another rank's exit could end this one before it has written.
        raise TrainingSpikeException(batch_idx)

    def state_dict(self) -> dict[str, Any]:
        recent = list(self.running_mean.values)
        return {"last_val": self.last_val, "recent": recent, "bad_batches": list(self.bad_batches)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_val = state_dict["last_val"]
        self.bad_batches = list(state_dict["bad_batches"])
        self.running_mean = RunningMean(self.running_mean.window, state_dict.get("recent", ()))


class SpikeDetection(FabricSpikeDetection, Callback):
    """Raises TrainingSpikeException when the loss jumps. FabricSpikeDetection says what counts as a jump."""

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if trainer.global_batch_size is not None:  # Each rank's batch has its own index, and the ranks must agree.
            batch_idx = trainer.progress.position - 1
        super().on_train_batch_end(trainer, None if trainer.is_filler_batch else loss, batch, batch_idx)
