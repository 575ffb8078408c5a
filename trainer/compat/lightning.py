"""Turning what a config says in Lightning's terms into Fulmen's: class paths, and the defaults that it prints."""

import re
from typing import Any

from fulmen import loggers

_PATH = re.compile(r"(?:lightning\.pytorch|pytorch_lightning|lightning)\.(?:(\w+)\.)?(?:\w+\.)*([A-Z]\w*)")
_RENAMED = {"SingleDeviceStrategy": "Strategy"}
#: Keys whose value can be a class path alone. Under any other key, text stays as it is.
_CLASS_KEYS = ("class_path", "callbacks", "logger", "strategy", "lr_scheduler", "scheduler", "help")
#: For these, Lightning also prints the arguments of what they wrap. A null among them asks for nothing.
_PASSING_ON = ("fulmen.strategies.", "fulmen.loggers.WandbLogger", "fulmen.callbacks.EMAWeightAveraging")
#: Besides nulls, what Lightning prints for a strategy that was given none of these.
_STRATEGY_DEFAULTS = {"dim": 0, "init_sync": True, "check_reduction": False}
_STRATEGY_DEFAULTS |= {"skip_all_reduce_unused_params": False, "batched_grad_copy": False}


def translate(value: Any, key: Any = None) -> Any:
    """`value`, which stands under `key`, with Fulmen's classes in place of Lightning's."""
    name = str(key).rpartition(".")[2].removesuffix("+")
    if isinstance(value, str) and str(key).endswith("trainer.strategy"):
        is_class = re.fullmatch(r"[\w.]*Strategy|\w+(\.\w+)+", value)  # or it would pass for a name such as "ddp"
        return {"class_path": _class_path(value)} if is_class else value
    if isinstance(value, str):
        return _class_path(value) if name in _CLASS_KEYS else value
    if isinstance(value, list):
        return [translate(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    ours = {inner: translate(item, f"{key}.{inner}") for inner, item in value.items()}
    path, arguments = ours.get("class_path"), ours.get("init_args")
    if not isinstance(path, str):
        return ours
    ours = {inner: item for inner, item in ours.items() if item is not None}  # an empty init_args
    is_translated = isinstance(arguments, dict) and path != value["class_path"]
    if is_translated and path.startswith(_PASSING_ON):
        unasked = _STRATEGY_DEFAULTS if path.startswith("fulmen.strategies.") else {}
        ours["init_args"] = {k: v for k, v in ours["init_args"].items() if v not in (None, unasked.get(k))}
    return ours


def _class_path(text: str) -> str:
    if text == "ReduceLROnPlateau":  # torch has one too, which cannot be told its metric
        return "fulmen.cli.ReduceLROnPlateau"
    match = _PATH.fullmatch(text)
    if match is None:
        return text
    path = ".".join(filter(None, ["fulmen", match[1], _RENAMED.get(match[2], match[2])]))
    if match[1] == "loggers" and not hasattr(loggers, match[2]):
        return text  # Lightning's other loggers work as they are
    return path if match[1] in ("callbacks", "loggers", "strategies", "cli") else text
