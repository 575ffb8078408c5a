"""What the loggers of other packages import to prepare their values."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fulmen.loggers.base import NoWriter, as_plain, is_rank_zero
from fulmen.utilities import as_dict, is_settings_object


def rank_zero_experiment(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a logger's `experiment`: the other ranks get an object that takes any call and does nothing."""

    @functools.wraps(fn)
    def experiment(logger: Any) -> Any:
        return fn(logger) if is_rank_zero() else NoWriter()

    return experiment


def as_params(params: Any) -> Any:
    return params if isinstance(params, Mapping) else as_dict(params or {})


def flatten(params: Mapping[Any, Any], delimiter: str = "/", parent_key: str = "") -> dict[str, Any]:
    """One level of names, such as "model/width". A list of dicts is numbered."""
    flat: dict[str, Any] = {}
    for key, value in params.items():
        name = f"{parent_key}{delimiter}{key}" if parent_key else str(key)
        if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        flat |= flatten(as_dict(value), delimiter, name) if is_settings_object(value) else {name: value}
    return flat


def name_callables(params: Mapping[str, Any]) -> dict[str, Any]:
    """Classes and functions become their names. Unlike Lightning, this never calls one to see what it returns."""
    return {
        key: getattr(value, "__name__", type(value).__name__) if callable(value) else value
        for key, value in params.items()
    }


def as_simple_values(params: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, text and tensors stay. Anything else becomes text."""

    def simple(value: Any) -> Any:
        plain = value if isinstance(value, Tensor) else as_plain(value)
        return plain if isinstance(plain, int | float | str | Tensor) else str(value)

    return {key: simple(value) for key, value in params.items()}


def as_json_values(params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: json.loads(json.dumps(value, default=str, skipkeys=True)) for key, value in params.items()}


def with_prefix(metrics: Mapping[str, Any], prefix: str, separator: str) -> Mapping[str, Any]:
    return {f"{prefix}{separator}{name}": value for name, value in metrics.items()} if prefix else metrics


def new_checkpoints(
    checkpoint_callback: Any, logged_model_time: Mapping[str, float]
) -> list[tuple[float, str, Any, str]]:
    """The time, path, score and kind of each of the callback's files that is newer than its entry, oldest first."""
    read = functools.partial(getattr, checkpoint_callback)
    kept = {
        read("last_model_path", ""): (read("current_score", None), "latest"),
        read("best_model_path", ""): (read("best_model_score", None), "best"),
        **{path: (score, "best_k") for path, score in read("best_k_models", {}).items()},
    }
    files = sorted((os.path.getmtime(path), path) for path in kept if os.path.isfile(path))
    return [(time, path, *kept[path]) for time, path in files if time > logged_model_time.get(path, -1)]
