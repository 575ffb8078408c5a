"""Telling the user: the error for a setting that cannot work, the hint that goes with it, and notices."""

import importlib.util
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only


class ConfigurationError(ValueError):
    """A setting, hook or input that Fulmen cannot honour. The message names the cause and the remedy."""


@rank_zero_only
def rank_zero_info(message: object, *args: Any) -> None:
    """Log `message` to the "fulmen" logger, on the first process only."""
    logging.getLogger("fulmen").info(message, *args)


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that names the valid name closest to `name`, or lists them all if none is close."""
    names = sorted(set(valid))
    closest = get_close_matches(str(name), names, n=1)
    if closest:
        return f"Did you mean {closest[0]!r}?"
    return f"Valid names: {', '.join(map(repr, names))}." if names else "There are none."


def require_choice(setting: str, value: object, valid: Iterable[str]) -> None:
    """Raise unless `value` is one of the `valid` names."""
    names = list(valid)
    if value not in names:
        raise ConfigurationError(f"{setting}={value!r} is not known. {suggest(value, names)}")


def require_int(setting: str, value: object, minimum: int) -> None:
    """Raise unless `value` is a whole number of at least `minimum`."""
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise ConfigurationError(f"{setting}={value!r} is not valid. Give a whole number, {minimum} or more.")


def require_extra(feature: str, package: str, extra: str) -> None:
    """Raise unless the `package` that `feature` needs is installed."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"{feature} needs {package}. Run: pip install 'fulmen[{extra}]'", name=package)


def reject_unknown(function: Callable[..., Any], unknown: Iterable[str], remedies: Mapping[str, str] = {}) -> None:
    """Raise for the first of the `unknown` keyword arguments, with its remedy or the closest valid name."""
    name = next(iter(unknown), None)
    if name is not None:
        remedy = remedies.get(name) or suggest(name, _argument_names(function))
        raise ConfigurationError(f"{function.__qualname__} has no argument {name!r}. {remedy}")


def _argument_names(function: Callable[..., Any]) -> list[str]:
    functions: list[Any] = [function]
    if isinstance(function, type):  # A class may pass its keywords on to its parents.
        functions = [cls for cls in function.__mro__ if "__init__" in vars(cls) and cls is not object] or functions
    return [
        parameter.name
        for signature in map(inspect.signature, functions)
        for parameter in signature.parameters.values()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
