"""Lightning's names for Fulmen's classes, and the translation of a config or a command line that uses them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from fulmen import loggers

#: Lightning's packages. The longest comes first, so that "lightning.pytorch" is not taken for "lightning".
PACKAGES = ("lightning.pytorch", "pytorch_lightning", "lightning")
#: The sub-packages that Fulmen has under the same name, each with those of its classes that have another name here.
SUBPACKAGES: dict[str, dict[str, str]] = {
    "callbacks": {},
    "cli": {},
    "loggers": {},
    "plugins": {},
    "profilers": {},
    "strategies": {"SingleDeviceStrategy": "Strategy"},
}

_CLASS_PATH = re.compile(
    rf"(?:{'|'.join(map(re.escape, PACKAGES))})\.(?P<subpackage>\w+)\.(?:\w+\.)*(?P<name>[A-Z]\w*)"
)
#: Keys whose value can be a class path alone. Under any other key, text stays as it is.
_CLASS_KEYS = (
    "class_path",
    "callbacks",
    "logger",
    "strategy",
    "plugins",
    "profiler",
    "lr_scheduler",
    "scheduler",
    "help",
)
#: For these, Lightning also prints the arguments of the class or function that they wrap.
_WRAPPERS = ("fulmen.strategies.", "fulmen.loggers.WandbLogger", "fulmen.callbacks.EMAWeightAveraging")
#: Besides nulls, what Lightning prints for a strategy that was given none of these.
_STRATEGY_DEFAULTS = {
    "dim": 0,
    "init_sync": True,
    "check_reduction": False,
    "skip_all_reduce_unused_params": False,
    "batched_grad_copy": False,
    "lazy_bucket_allocation": False,
}


def class_path(text: str) -> str:
    """The path of Fulmen's class, if `text` names one of Lightning's. Any other text as it is."""
    if text == "ReduceLROnPlateau":  # torch has one too, which cannot be told its metric.
        return "fulmen.cli.ReduceLROnPlateau"
    match = _CLASS_PATH.fullmatch(text)
    if match is None or match["subpackage"] not in SUBPACKAGES:
        return text
    subpackage, name = match["subpackage"], match["name"]
    if subpackage == "plugins" and name.endswith("Environment"):
        subpackage += ".environments"
    elif subpackage == "loggers" and not hasattr(loggers, name):
        return text  # Lightning's other loggers work as they are.
    return f"fulmen.{subpackage}.{SUBPACKAGES[match['subpackage']].get(name, name)}"


def translate(value: Any, key: str = "") -> Any:
    """`value`, which stands under the dotted `key` in a config, with Fulmen's classes in place of Lightning's."""
    if isinstance(value, str):
        return _translate_text(value, key)
    if isinstance(value, list):
        return [translate(item, key) for item in value]
    if isinstance(value, dict):
        return _translate_mapping(value, key)
    return value


def translate_arguments(arguments: Iterable[Any]) -> Iterator[Any]:
    """The same for a command line, whose options have the forms `--key=value` and `--key value`."""
    option = ""
    for argument in arguments:
        prefix = ""
        value = argument
        if isinstance(argument, str) and argument.startswith("--"):
            option, equals, value = argument.partition("=")
            if not equals:
                yield argument
                continue
            prefix = option + equals
        translated = translate(value, option.removeprefix("--"))
        if translated == value:
            yield argument
        else:
            yield prefix + (translated if isinstance(translated, str) else json.dumps(translated))
        option = ""


def _translate_text(text: str, key: str) -> Any:
    if key.endswith("trainer.strategy"):
        # The Trainer would take a class path alone for a name such as "ddp".
        is_class = re.fullmatch(r"[\w.]*Strategy|\w+(\.\w+)+", text)
        return {"class_path": class_path(text)} if is_class else text
    name = key.rpartition(".")[2].removesuffix("+")
    return class_path(text) if name in _CLASS_KEYS else text


def _translate_mapping(mapping: dict[Any, Any], key: str) -> dict[Any, Any]:
    translated = {name: translate(item, f"{key}.{name}") for name, item in mapping.items()}
    path = translated.get("class_path")
    if not isinstance(path, str):
        return translated
    # `init_args:` with nothing after it stands for no arguments.
    translated = {name: item for name, item in translated.items() if item is not None}

    arguments = translated.get("init_args")
    is_from_lightning = path != mapping["class_path"]
    if isinstance(arguments, dict) and is_from_lightning and path.startswith(_WRAPPERS):
        # A printed default asks for nothing, and Fulmen's class would refuse it.
        defaults = _STRATEGY_DEFAULTS if path.startswith("fulmen.strategies.") else {}
        translated["init_args"] = {
            name: item for name, item in arguments.items() if item not in (None, defaults.get(name))
        }
    return translated
