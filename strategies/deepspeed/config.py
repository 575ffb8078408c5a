"""From a ds_config.json to plain settings. A key that is absent or "auto" becomes None, or its default."""

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.deepspeed.keys import check_keys

_DTYPES = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16, "bfp16": torch.bfloat16}


@dataclass(frozen=True)
class ZeroSettings:
    stage: int
    #: "none", "cpu" or "nvme".
    offload: str
    nvme_path: str | None
    bucket_elements: int | None
    reduce_dtype: torch.dtype | None


@dataclass(frozen=True)
class LossScaleSettings:
    #: 0 for a scale that adapts.
    fixed: float
    initial_power: int
    window: int
    hysteresis: int
    consecutive_hysteresis: bool
    minimum: float


@dataclass(frozen=True)
class Settings:
    zero: ZeroSettings
    #: For "16" and "bf16": whether the config switches it on or off, or None if it leaves that to the Trainer.
    formats: dict[str, bool | None]
    loss_scale: LossScaleSettings
    batch_size: int | None
    micro_batch_size: int | None
    accumulation: int | None
    clipping: float | None
    optimizer: dict[str, Any] | None
    scheduler: dict[str, Any] | None


def load_config(config: Any) -> dict[str, Any]:
    """The content of a JSON file, or a mapping. A dict stays the user's, who may go on changing it."""
    if isinstance(config, dict):
        return config
    if isinstance(config, Mapping):
        return _plain(config)
    if not isinstance(config, str | os.PathLike):
        raise ConfigurationError(f"config={config!r} is not valid. Give a dict, or the path of a ds_config.json.")
    try:
        return json.loads(Path(config).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"The DeepSpeed config {config} cannot be read as JSON: {error}") from error


def _plain(value: Any) -> Any:
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def read_settings(config: dict[str, Any], fp16_defaults: Mapping[str, Any]) -> Settings:
    """`fp16_defaults` stand in for the keys of that section that the config leaves out."""
    check_keys(config)
    fp16 = _section(config, "fp16")
    scaling = {**fp16_defaults, **{key: value for key, value in fp16.items() if value != "auto"}}
    return Settings(
        zero=_read_zero(config),
        formats={"16": _flag(fp16), "bf16": _flag(_section(config, "bf16") or _section(config, "bfloat16"))},
        loss_scale=LossScaleSettings(
            fixed=_number(scaling, "loss_scale", 0) or 0,
            initial_power=_count(scaling, "initial_scale_power", 0) or 0,
            window=_count(scaling, "loss_scale_window") or 1,
            hysteresis=_count(scaling, "hysteresis") or 1,
            consecutive_hysteresis=bool(scaling.get("consecutive_hysteresis")),
            minimum=_number(scaling, "min_loss_scale", 0) or 0,
        ),
        batch_size=_count(config, "train_batch_size"),
        micro_batch_size=_count(config, "train_micro_batch_size_per_gpu"),
        accumulation=_count(config, "gradient_accumulation_steps"),
        clipping=_number(config, "gradient_clipping", 0),
        optimizer=copy.deepcopy(_section(config, "optimizer")) or None,
        scheduler=copy.deepcopy(_section(config, "scheduler")) or None,
    )


def _read_zero(config: Mapping[str, Any]) -> ZeroSettings:
    zero = _section(config, "zero_optimization")
    stage = 2 if zero.get("stage") == "auto" else _count(zero, "stage", 0) or 0
    if stage > 3:
        raise ConfigurationError(f"DeepSpeed: stage={stage} is not valid. Give 0, 1, 2 or 3.")
    state = _offload_device(zero, "offload_optimizer", _flag(zero, "cpu_offload"))
    by_older_key = _flag(zero, "cpu_offload_param") or _flag(zero, "cpu_offload_params")
    weights = _offload_device(zero, "offload_param", by_older_key)
    if stage == 3 and state != weights:
        raise ConfigurationError(
            f"DeepSpeed: at stage 3, offload_optimizer has the device {state!r} and offload_param {weights!r}, but "
            "Fulmen keeps a shard and its optimizer state together. Offload both to one place "
            "(offload_optimizer=True, offload_parameters=True), or neither, or use stage 2."
        )
    if (state == "cpu" and stage == 0) or (state == "nvme" and stage < 3):
        raise ConfigurationError(
            f"DeepSpeed: offload_optimizer to {state!r} does not go with stage {stage}. 'cpu' needs stage 1 or more, "
            "and 'nvme' stage 3."
        )
    folder = _section(zero, "offload_param").get("nvme_path") or _section(zero, "offload_optimizer").get("nvme_path")
    if state == "nvme" and folder in (None, "auto"):
        raise ConfigurationError("DeepSpeed: offload to 'nvme' needs a folder. Give offload_param an nvme_path.")
    dtype = _given(config, "communication_data_type") or "fp32"
    require_choice("communication_data_type", dtype, _DTYPES)
    return ZeroSettings(stage, state, folder, _count(zero, "reduce_bucket_size"), _DTYPES[dtype])


def _offload_device(zero: Mapping[str, Any], key: str, by_older_key: bool | None) -> str:
    device = _given(_section(zero, key), "device") or ("cpu" if by_older_key else "none")
    require_choice(f"{key}.device", device, ["none", "cpu", "nvme"])
    return device


def _section(config: Mapping[str, Any], key: str) -> Any:
    return config.get(key) or {}


def _given(section: Mapping[str, Any], key: str) -> Any:
    return None if section.get(key) == "auto" else section.get(key)


def _flag(section: Mapping[str, Any], key: str = "enabled") -> bool | None:
    enabled = _given(section, key)
    if not isinstance(enabled, bool | None):
        raise ConfigurationError(f'DeepSpeed: {key}={enabled!r} is not valid. Give true, false or "auto".')
    return enabled


def _number(section: Mapping[str, Any], key: str, minimum: int) -> float | None:
    value = _given(section, key)
    if value is not None and (type(value) not in (int, float) or not value >= minimum):
        raise ConfigurationError(f'DeepSpeed: {key}={value!r} is not valid. Give {minimum} or more, or "auto".')
    return value


def _count(section: Mapping[str, Any], key: str, minimum: int = 1) -> int | None:
    value = _number(section, key, minimum)  # JSON reads 5e8 as a float.
    if value is not None and value % 1:
        raise ConfigurationError(f"DeepSpeed: {key}={value!r} is not valid. Give a whole number.")
    return None if value is None else int(value)
