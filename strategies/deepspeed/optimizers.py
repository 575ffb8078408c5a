"""The optimizer and the scheduler that a config describes. What is "auto" comes from the module and the Trainer."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info, suggest
from fulmen.strategies.common.fit_setup import FitSetup
from fulmen.strategies.deepspeed.config import Settings
from fulmen.strategies.deepspeed.schedules import WarmupCosineLR, WarmupDecayLR, WarmupLR

_OPTIMIZERS = {name: getattr(torch.optim, name) for name in torch.optim.__all__ if name[0].isupper()}
del _OPTIMIZERS["Optimizer"]
_OPTIMIZERS.pop("Muon", None)  # DeepSpeed's has this name too, and is another algorithm.
_SCHEDULERS = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"}
_SCHEDULERS |= {schedule.__name__: schedule for schedule in (WarmupLR, WarmupDecayLR, WarmupCosineLR)}
#: Arguments of DeepSpeed's Adam that torch's lacks, each with the value at which the two agree.
_FUSED_ADAM_DEFAULTS = {"bias_correction": True, "fp32_optimizer_states": True, "set_grad_none": True}


def check_types(settings: Settings) -> None:
    """Refuse an optimizer or a scheduler that cannot be built, before any process is started."""
    if settings.optimizer is not None:
        _optimizer_class(settings.optimizer)
    if settings.scheduler is not None:
        _scheduler_class(settings.scheduler)


def build_optimizers(settings: Settings, module: nn.Module, fit: FitSetup) -> tuple[list[Optimizer], list[Any]]:
    """As in DeepSpeed under Lightning, the config's optimizer comes before the module's, and its scheduler after."""
    if settings.optimizer is None:
        optimizers, schedulers = fit.module_optimizers()
    else:
        optimizers, schedulers = [_build_optimizer(settings.optimizer, module, fit)], []
    if settings.scheduler is None:
        return optimizers, schedulers
    if schedulers:
        rank_zero_warn("DeepSpeed: the scheduler of configure_optimizers is used, and not the config's. Leave one out.")
        return optimizers, schedulers
    built = [_build_scheduler(settings.scheduler, optimizer, fit) for optimizer in optimizers]
    return optimizers, [{"scheduler": scheduler, "interval": "step"} for scheduler in built]


def _optimizer_class(section: Mapping[str, Any]) -> tuple[Callable[..., Optimizer], dict[str, Any]]:
    """torch's class, and the arguments with which it does what DeepSpeed's does."""
    name, arguments = str(section.get("type")), _read_params("optimizer", section)
    if name.lower() in ("adam", "adamw"):
        # Even "Adam" decouples its weight decay by default.
        name = "AdamW" if arguments.pop("adam_w_mode", True) or name.lower() == "adamw" else "Adam"
        if arguments.pop("torch_adam", False) is not True:
            arguments.setdefault("weight_decay", 0.0)
        arguments = {
            key: value for key, value in arguments.items() if (key, value) not in list(_FUSED_ADAM_DEFAULTS.items())
        }
    found = next((known for known in _OPTIMIZERS if known.lower() == name.lower()), None)
    if found is None:
        raise ConfigurationError(
            f"DeepSpeed: Fulmen has no optimizer of the type {name!r}. Give 'Adam', 'AdamW' or another of torch.optim, "
            "or leave the section out and build one in configure_optimizers."
        )
    _require_arguments("optimizer", _OPTIMIZERS[found], arguments)
    return _OPTIMIZERS[found], {key: tuple(value) if type(value) is list else value for key, value in arguments.items()}


def _scheduler_class(section: Mapping[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    name, arguments = str(section.get("type")), _read_params("scheduler", section)
    if name not in _SCHEDULERS:
        raise ConfigurationError(
            f"DeepSpeed: Fulmen has no scheduler of the type {name!r}. Give 'WarmupLR', 'WarmupDecayLR', "
            "'WarmupCosineLR' or one of torch's, or leave the section out and build one in configure_optimizers."
        )
    _require_arguments("scheduler", _SCHEDULERS[name], arguments)
    return _SCHEDULERS[name], arguments


def _read_params(name: str, section: Mapping[str, Any]) -> dict[str, Any]:
    params = section.get("params") or {}
    if not isinstance(params, Mapping):
        raise ConfigurationError(f"DeepSpeed: {name}.params is {params!r}. Give a mapping of keys and values.")
    for key, value in params.items():
        if isinstance(value, str) and re.fullmatch(r"true|false|[-+]?[\d.]+(e[-+]?\d+)?", value, re.IGNORECASE):
            raise ConfigurationError(
                f"DeepSpeed: {name}.params.{key}={value!r} is text. Take away the quotes, and in YAML write 1e-3 as "
                "1.0e-3."
            )
    return dict(params)


def _construct(section: str, cls: Callable[..., Any], first: Any, arguments: dict[str, Any]) -> Any:
    try:
        return cls(first, **arguments)
    except ConfigurationError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise ConfigurationError(
            f"DeepSpeed: {cls.__name__} cannot be built from {section}.params={arguments}. The cause: {error}"
        ) from error


def _require_arguments(section: str, cls: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    _, *parameters = inspect.signature(cls).parameters.values()
    names = [parameter.name for parameter in parameters]
    for key in arguments.keys() - names:
        raise ConfigurationError(
            f"DeepSpeed: {section}.params.{key} is not known to {cls.__name__}. {suggest(key, names)}"
        )
    for parameter in parameters:
        if parameter.default is parameter.empty and parameter.name not in arguments:
            raise ConfigurationError(f"DeepSpeed: {cls.__name__} needs {section}.params.{parameter.name}. Add it.")


def _build_optimizer(section: Mapping[str, Any], module: nn.Module, fit: FitSetup) -> Optimizer:
    cls, arguments = _optimizer_class(section)
    automatic = [key for key, value in arguments.items() if value == "auto"]
    given = {key: value for key, value in arguments.items() if key not in automatic}
    if automatic:
        return _construct("optimizer", cls, _groups_of_module(automatic, fit), given)
    rank_zero_info("DeepSpeed: the optimizer is the config's, so configure_optimizers is not called.")
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return _construct("optimizer", cls, trained, given)


def _groups_of_module(keys: list[str], fit: FitSetup) -> list[dict[str, Any]]:
    """The parameter groups of `configure_optimizers`, with their values for these keys alone."""
    try:
        optimizers, schedulers = fit.module_optimizers()
    except NotImplementedError as error:
        raise ConfigurationError(
            f'DeepSpeed: the optimizer\'s {keys} are "auto", and so come from configure_optimizers. Define that, or '
            "give their values in the config."
        ) from error
    groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in optimizers[0].param_groups]
    if len(optimizers) > 1 or not all(group["params"] and group.keys() >= set(keys) for group in groups):
        raise ConfigurationError(
            f'DeepSpeed: the optimizer\'s {keys} are "auto", so configure_optimizers must return one optimizer that '
            "has them. Otherwise give their values in the config."
        )
    if schedulers:
        rank_zero_warn(
            "DeepSpeed: the config has an optimizer, so the scheduler of configure_optimizers is not used. To use it, "
            "take the optimizer and the scheduler out of the config."
        )
    return [{key: group[key] for key in ("params", *keys)} for group in groups]


def _build_scheduler(section: Mapping[str, Any], optimizer: Optimizer, fit: FitSetup) -> Any:
    cls, arguments = _scheduler_class(section)
    for key in [key for key, value in arguments.items() if value == "auto"]:
        arguments[key] = _automatic_value(key, optimizer, fit)
        rank_zero_info(f'DeepSpeed: the scheduler\'s {key} is "auto", and so {arguments[key]}.')
    return _construct("scheduler", cls, optimizer, arguments)


def _automatic_value(key: str, optimizer: Optimizer, fit: FitSetup) -> Any:
    if key == "total_num_steps" and 0 <= (steps := fit.trainer.estimated_stepping_batches) < math.inf:
        return steps
    values = {
        "warmup_max_lr": [group["lr"] for group in optimizer.param_groups],
        **dict.fromkeys(("warmup_min_lr", "warmup_min_ratio", "warmup_num_steps"), 0),
        "cos_min_ratio": 0.0001,
        "warmup_type": "log",
    }
    if key not in values:
        raise ConfigurationError(
            f'DeepSpeed: scheduler.params.{key} is "auto", but this run has no such value. Give it.'
        )
    return values[key]
