"""Turning the Trainer's arguments into the settings that the loops read. A value that has no meaning raises."""

from __future__ import annotations

import math
import numbers
import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from fulmen.checks.arguments import COUNTS, OPTIONAL_COUNTS
from fulmen.strategies.common.durations import Duration, seconds
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.memory import read_size
from fulmen.utilities import rank_zero_info

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


def read_plain_values(trainer: Trainer) -> None:
    """Configs and libraries write `1e5`, a NumPy number or a flag for a count, and None for False."""
    for name in COUNTS | OPTIONAL_COUNTS:
        value = getattr(trainer, name)
        if isinstance(value, numbers.Real) and float(value).is_integer():
            setattr(trainer, name, math.floor(value))
    trainer.fast_dev_run = trainer.fast_dev_run or False
    if isinstance(trainer.gradient_clip_algorithm, str):
        trainer.gradient_clip_algorithm = trainer.gradient_clip_algorithm.lower()


def batch_limit(name: str, value: Any, default: float = 1.0) -> int | float:
    """A count of batches if it is an int, a fraction of them if it is a float."""
    if value is None:
        return default
    if value is False or (isinstance(value, float) and value > 1 and value.is_integer()):
        return int(value)
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 0
    is_fraction = isinstance(value, float) and 0 <= value <= 1
    if not (is_count or is_fraction):
        raise ConfigurationError(f"{name}={value!r} is not valid. Give a count, or a fraction from 0.0 to 1.0.")
    return value


def validation_interval(value: int | float | Duration | None) -> tuple[int | float, float]:
    """`val_check_interval` in batches and in seconds. Only one of the two can be given."""
    if not (value is None or isinstance(value, int | float)):
        return 1.0, seconds("val_check_interval", value)
    batches = batch_limit("val_check_interval", value)
    if batches == 0:
        raise ConfigurationError("val_check_interval=0 is not valid. To skip validation, use limit_val_batches=0.")
    return batches, math.inf


def timeout(value: Any) -> timedelta:
    """The `timeout` argument, which may also be a number of seconds."""
    total = value if type(value) in (int, float) else seconds("timeout", value)
    if not 0 < total < math.inf:
        raise ConfigurationError(f"timeout={value!r} is not valid. Give a positive number of seconds, or a timedelta.")
    return timedelta(seconds=total)


def memory_budget(value: int | float | str | None, strategy: object) -> int | float | str | None:
    if value is not None:
        read_size("memory_budget", value)
        if strategy != "auto":
            raise ConfigurationError(
                "memory_budget chooses the strategy, but one was given. Leave one of them out. To see whether yours "
                f"fits, call trainer.plan(module, budget={value!r})."
            )
    return value


def apply_shortcuts(trainer: Trainer) -> None:
    """Turn the settings that stand for others into those, so that the loops need not know them."""
    if trainer.num_sanity_val_steps == -1:
        trainer.num_sanity_val_steps = math.inf
    if trainer.overfit_batches:
        trainer.limit_train_batches = trainer.limit_val_batches = trainer.overfit_batches
    if trainer.fast_dev_run:
        batches = int(trainer.fast_dev_run)
        trainer.limit_train_batches = trainer.limit_val_batches = batches
        trainer.limit_test_batches = trainer.limit_predict_batches = batches
        trainer.max_steps = batches
        trainer.max_epochs = 1
        trainer.num_sanity_val_steps = 0
        trainer.val_check_interval = 1.0
        trainer.val_check_seconds = math.inf
        trainer.check_val_every_n_epoch = 1
        rank_zero_info(f"fast_dev_run: {batches} batch(es) of each stage, without logs or checkpoints.")


def set_torch_flags(deterministic: bool | str | None, benchmark: bool | None) -> None:
    """Apply the two arguments that are settings of torch, and so of the whole process."""
    if deterministic not in (None, True, False, "warn"):
        raise ConfigurationError(f"deterministic={deterministic!r} is not valid. Give True, False or 'warn'.")
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this.
    if benchmark is not None or deterministic:
        torch.backends.cudnn.benchmark = bool(benchmark)
