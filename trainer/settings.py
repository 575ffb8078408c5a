"""Reading the Trainer's arguments: which values are valid, and what a missing one stands for."""

import math
import os
import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch

from fulmen.callbacks import Callback, ModelCheckpoint, ModelSummary, TQDMProgressBar
from fulmen.loggers import TensorBoardLogger
from fulmen.loggers.null import NullLogger
from fulmen.strategies.errors import ConfigurationError

Duration = str | timedelta | dict[str, float]

_LOGGER_ATTRIBUTES = (
    "log_metrics",
    "log_hyperparams",
    "save",
    "finalize",
    "after_save_checkpoint",
    "name",
    "version",
    "save_dir",
)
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


def batch_limit(name: str, value: Any) -> int | float:
    """A count of batches if it is an int, a fraction of them if it is a float."""
    if value is None:
        return 1.0
    if isinstance(value, float) and value > 1 and value.is_integer():
        return int(value)
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 <= value <= (1 if type(value) is float else math.inf)
    ):
        raise ConfigurationError(f"{name}={value!r} is not valid. Give a count, or a fraction from 0.0 to 1.0.")
    return value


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
    if logger is None or logger is True:
        logger = TensorBoardLogger(save_dir=root)
    loggers = [] if logger is False else list(logger) if isinstance(logger, Iterable) else [logger]
    for each in loggers:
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
    return (
        "; this one comes from Lightning, so change that import too"
        if packages & {"lightning", "pytorch_lightning"}
        else ""
    )


def set_torch_flags(deterministic: bool | str | None, benchmark: bool | None) -> None:
    if deterministic not in (None, True, False, "warn"):
        raise ConfigurationError(f"deterministic={deterministic!r} is not valid. Give True, False or 'warn'.")
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
    if benchmark is not None or deterministic:
        torch.backends.cudnn.benchmark = bool(benchmark)
