"""Logs the memory and the load of the first rank's device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import psutil
import torch

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.errors import ConfigurationError

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class DeviceStatsMonitor(Callback):
    """Logs before and after every `log_every_n_steps` batches: on CUDA, `torch.cuda.memory_stats`.

    `cpu_stats` adds the host's load, memory and swap in percent. By default they are logged unless the device is CUDA.
    """

    def __init__(self, cpu_stats: bool | None = None) -> None:
        self._cpu_stats = cpu_stats

    def _logs_host(self, trainer: Trainer) -> bool:
        return trainer.strategy.device.type != "cuda" if self._cpu_stats is None else self._cpu_stats

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit" and not trainer.loggers and not trainer.fast_dev_run:
            raise ConfigurationError(
                "DeviceStatsMonitor has nowhere to write. Give the Trainer a logger, or remove the callback."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        if trainer.is_logging_step:
            self._get_and_log_device_stats(trainer, "on_train_batch_start")

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.is_logging_step:
            self._get_and_log_device_stats(trainer, "on_train_batch_end")

    def _before_batch(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._in_evaluation(trainer, batch_idx, "start")

    def _after_batch(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._in_evaluation(trainer, batch_idx, "end")

    on_validation_batch_start = on_test_batch_start = _before_batch
    on_validation_batch_end = on_test_batch_end = _after_batch

    def _in_evaluation(self, trainer: Trainer, batch_idx: int, edge: str) -> None:
        every = trainer.log_every_n_steps
        if every and (batch_idx + 1) % every == 0 and not trainer.sanity_checking:
            self._get_and_log_device_stats(trainer, f"on_{'test' if trainer.testing else 'validation'}_batch_{edge}")

    def _get_and_log_device_stats(self, trainer: Trainer, key: str) -> None:
        if not trainer.is_global_zero:
            return
        stats = {**gpu_stats(trainer.strategy.device), **(cpu_stats() if self._logs_host(trainer) else {})}
        is_counted = trainer.state.fn == "fit" and key != "on_train_batch_start"
        step = max(0, trainer.progress.logger_step - is_counted)  # That of the update's own row.
        for logger in trainer.loggers if stats else ():
            prefix = f"{type(self).__qualname__}.{key}{getattr(logger, 'group_separator', '/')}"
            logger.log_metrics({prefix + name: value for name, value in stats.items()}, step=step)


def gpu_stats(device: torch.device) -> dict[str, float]:
    if device.type == "mps":
        return {"mps_allocated_bytes": torch.mps.current_allocated_memory()}
    return torch.cuda.memory_stats(device) if device.type == "cuda" else {}


def cpu_stats() -> dict[str, float]:
    return {
        "cpu_percent": psutil.cpu_percent(),
        "cpu_vm_percent": psutil.virtual_memory().percent,
        "cpu_swap_percent": psutil.swap_memory().percent,
    }
