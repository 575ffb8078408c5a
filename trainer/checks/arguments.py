"""Reading the Trainer's arguments: which values are valid, and what a missing one stands for."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from fulmen.callbacks import Callback, ModelCheckpoint, ModelSummary, TQDMProgressBar
from fulmen.loggers import TensorBoardLogger
from fulmen.loggers.null import NullLogger
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int
from fulmen.utilities import rank_zero_info

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

Duration = str | timedelta | dict[str, float]

_LOGGER_METHODS = ("log_metrics", "log_hyperparams", "save", "finalize", "after_save_checkpoint")
_LOGGER_ATTRIBUTES = (*_LOGGER_METHODS, "name", "version", "save_dir")
#: Arguments that some version of Lightning has and Fulmen does not, and what to use instead.
ABSENT_ARGUMENTS = {
    "gpus": "Use accelerator='gpu', devices=....",
    "num_processes": "Use accelerator='cpu', devices=....",
    "auto_select_gpus": "Use devices='auto', or a list of indices.",
    "tpu_cores": "Fulmen runs on CPUs, CUDA and MPS.",
    "ipus": "Fulmen runs on CPUs, CUDA and MPS.",
    "distributed_backend": "Use strategy=....",
    "resume_from_checkpoint": "Use trainer.fit(module, ckpt_path=...).",
    "checkpoint_callback": "Use enable_checkpointing=..., and pass a ModelCheckpoint in callbacks=[...].",
    "early_stop_callback": "Pass an EarlyStopping in callbacks=[...].",
    "weights_summary": "Use enable_model_summary=..., or callbacks=[ModelSummary(max_depth=...)].",
    "weights_save_path": "Use callbacks=[ModelCheckpoint(dirpath=...)].",
    "progress_bar_refresh_rate": "Use callbacks=[TQDMProgressBar(refresh_rate=...)].",
    "replace_sampler_ddp": "Use use_distributed_sampler=....",
    "amp_backend": "Use precision='16-mixed' or 'bf16-mixed'.",
    "amp_level": "Use precision='16-mixed' or 'bf16-mixed'.",
    "track_grad_norm": "Log the norm in on_before_optimizer_step.",
    "auto_lr_find": "Fulmen has no tuner. Set the learning rate yourself.",
    "auto_scale_batch_size": "Fulmen has no tuner. Set the batch size yourself.",
    "multiple_trainloader_mode": "Shorter training loaders always start over until the longest has ended.",
    "flush_logs_every_n_steps": "Give it to the logger.",
    "reload_dataloaders_every_epoch": "Use reload_dataloaders_every_n_epochs=1.",
    "truncated_bptt_steps": "Split the batch in training_step, under manual optimization.",
    "plugins": "Use precision=... and strategy=.... SLURM and torchrun are found without a plugin.",
    "model_registry": "Upload the file at trainer.checkpoint_callback.best_model_path yourself.",
}


def check(trainer: Trainer) -> None:
    """Refuse the settings that are not valid, among those that the Trainer has taken over as they were given."""
    optional = {"max_epochs": -1, "min_epochs": 0, "min_steps": 0, "check_val_every_n_epoch": 1}
    required = {"max_steps": -1, "num_sanity_val_steps": -1, "log_every_n_steps": 0, "accumulate_grad_batches": 1}
    for name, minimum in {**optional, **required, "reload_dataloaders_every_n_epochs": 0}.items():
        if getattr(trainer, name) is not None or name not in optional:
            require_int(name, getattr(trainer, name), minimum)
    if not isinstance(trainer.fast_dev_run, bool):
        require_int("fast_dev_run", trainer.fast_dev_run, 0)
    if trainer.profiler is not None:
        require_choice("profiler", trainer.profiler, ["simple", "pytorch"])
    if trainer.gradient_clip_algorithm is not None:
        require_choice("gradient_clip_algorithm", trainer.gradient_clip_algorithm, ["norm", "value"])
    limit, interval = trainer.gradient_clip_val, trainer.val_check_interval
    if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
        raise ConfigurationError(f"gradient_clip_val={limit!r} is not valid. Give a positive number, or None.")
    if isinstance(interval, float) and interval < 1 and trainer.check_val_every_n_epoch is None:
        raise ConfigurationError("With check_val_every_n_epoch=None, give val_check_interval as a count of batches.")
    if trainer.sync_batchnorm and trainer.world_size > 1 and trainer.strategy.device.type != "cuda":
        raise ConfigurationError("torch has sync_batchnorm on CUDA only. Leave it out, or use GroupNorm.")


def apply_shortcuts(trainer: Trainer) -> None:
    """Turn the settings that stand for others into those, so that the loops need not know them."""
    if trainer.num_sanity_val_steps == -1:
        trainer.num_sanity_val_steps = math.inf
    if trainer.overfit_batches:
        trainer.limit_train_batches = trainer.limit_val_batches = trainer.overfit_batches
    if count := int(trainer.fast_dev_run):
        trainer.limit_train_batches = trainer.limit_val_batches = count
        trainer.limit_test_batches = trainer.limit_predict_batches = count
        trainer.max_steps, trainer.max_epochs, trainer.num_sanity_val_steps = count, 1, 0
        trainer.val_check_interval, trainer.val_check_seconds, trainer.check_val_every_n_epoch = 1.0, math.inf, 1
        rank_zero_info(f"fast_dev_run: {count} batch(es) of each stage, without logs or checkpoints.")


def batch_limit(name: str, value: Any, default: float = 1.0) -> int | float:
    """A count of batches if it is an int, a fraction of them if it is a float."""
    if value is None:
        return default
    if isinstance(value, float) and value > 1 and value.is_integer():
        return int(value)
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 0
    if not (is_count or (isinstance(value, float) and 0 <= value <= 1)):
        raise ConfigurationError(f"{name}={value!r} is not valid. Give a count, or a fraction from 0.0 to 1.0.")
    return value


def validation_interval(value: int | float | Duration | None) -> tuple[int | float, float]:
    """`val_check_interval` in batches and in seconds. Only one of the two can be given."""
    if not (value is None or isinstance(value, int | float)):
        return 1.0, seconds("val_check_interval", value)
    if (batches := batch_limit("val_check_interval", value)) == 0:
        raise ConfigurationError("val_check_interval=0 is not valid. To skip validation, use limit_val_batches=0.")
    return batches, math.inf


def seconds(name: str, value: Duration | None) -> float:
    if value is None:
        return math.inf
    if isinstance(value, str) and re.fullmatch(r"\d+:\d+:\d+:\d+", value.strip()):
        value = dict(zip(("days", "hours", "minutes", "seconds"), map(int, value.split(":")), strict=True))
    try:
        return (timedelta(**value) if isinstance(value, dict) else value).total_seconds()  # type: ignore[union-attr]
    except (TypeError, AttributeError):
        raise ConfigurationError(
            f"{name}={value!r} is not valid. Give 'DD:HH:MM:SS', a timedelta, or a dict such as {{'hours': 2}}."
        ) from None


def timeout(value: Any) -> timedelta:
    total = value if type(value) in (int, float) else seconds("timeout", value)
    if not 0 < total < math.inf:
        raise ConfigurationError(f"timeout={value!r} is not valid. Give a positive number of seconds, or a timedelta.")
    return timedelta(seconds=total)


def choose_loggers(logger: Any, root: str, is_trial: bool) -> list[Any]:
    """Anything with a logger's attributes will do. A trial run gets one that writes nothing."""
    if logger is None or logger is True:
        logger = TensorBoardLogger(save_dir=root)
    loggers = [] if logger is False else list(logger) if isinstance(logger, Iterable) else [logger]
    for each in loggers:
        # `dir` comes first, for reading a property such as `version` may choose a folder or start a run.
        missing = [name for name in _LOGGER_ATTRIBUTES if name not in dir(each) and not hasattr(each, name)]
        if missing or isinstance(each, type):
            raise ConfigurationError(
                f"logger={each!r} is not a logger{f', for it lacks {missing}' if missing else ''}. "
                "Give an instance of a fulmen.loggers class or of a subclass of Logger, or False."
            )
    return [NullLogger()] if is_trial and loggers else loggers


def choose_callbacks(
    given: Any, checkpoints: bool | None, bar: bool | None, summary: bool | None, by_default: bool
) -> list[Callback]:
    """The user's callbacks, and the default of each kind that is neither among them nor switched off."""
    callbacks = as_callbacks(given)
    defaults: list[tuple[str, bool | None, type[Callback]]] = [
        ("enable_progress_bar", bar, TQDMProgressBar),
        ("enable_model_summary", summary, ModelSummary),
        ("enable_checkpointing", checkpoints, ModelCheckpoint),
    ]
    for flag, enabled, kind in defaults:
        is_present = any(isinstance(callback, kind) for callback in callbacks)
        if is_present and enabled is False and kind is not ModelSummary:
            raise ConfigurationError(f"{flag}=False, but callbacks holds a {kind.__name__}. Remove one of the two.")
        if not is_present and (by_default if enabled is None else enabled):
            callbacks.append(kind())
    return in_order(callbacks)


def with_module_callbacks(callbacks: list[Callback], module: Module) -> list[Callback]:
    """Those of `configure_callbacks` take the place of any that have the same type, or a parent's."""
    added = as_callbacks(module.configure_callbacks())
    kept = [old for old in callbacks if not any(isinstance(new, type(old)) for new in added)]
    return in_order(kept + added)


def as_callbacks(given: Any) -> list[Callback]:
    callbacks = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigurationError(
                f"{callback!r} is not a callback. Give an instance of a subclass of fulmen.Callback"
                f"{from_lightning(callback)}."
            )
    return callbacks


def in_order(callbacks: list[Callback]) -> list[Callback]:
    """ModelCheckpoint comes last, so that it saves the others' finished state."""
    return sorted(callbacks, key=lambda callback: isinstance(callback, ModelCheckpoint))


def from_lightning(value: Any) -> str:
    """A remark for an object that still derives from Lightning's class."""
    packages = {cls.__module__.split(".")[0] for cls in type(value).__mro__}
    is_lightnings = "lightning" in packages or "pytorch_lightning" in packages
    return "; this one comes from Lightning, so change that import too" if is_lightnings else ""


def set_torch_flags(deterministic: bool | str | None, benchmark: bool | None) -> None:
    if deterministic not in (None, True, False, "warn"):
        raise ConfigurationError(f"deterministic={deterministic!r} is not valid. Give True, False or 'warn'.")
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
    if benchmark is not None or deterministic:
        torch.backends.cudnn.benchmark = bool(benchmark)
