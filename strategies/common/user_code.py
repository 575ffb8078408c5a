"""Looking at the user's classes and functions: what they override, accept and mention."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from lightning_utilities.core.overrides import is_overridden


def overrides(instance: object, name: str, base: type) -> bool:
    """Whether `instance` has a hook `name` of its own."""
    if instance is None or not hasattr(base, name):
        return False
    try:
        return is_overridden(name, instance, base)
    except AttributeError:  # It is a callable object, which has no code to compare.
        return True


def accepts(function: Callable[..., Any], count: int, *keywords: str) -> bool:
    """Whether `function` can be called with `count` positional arguments, and these by name."""
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def names_in(code: Any) -> Iterator[Any]:
    """The attributes that `code` reads, and its constants, which it may pass to getattr."""
    if isinstance(code, CodeType):
        yield from names_in((code.co_names, code.co_consts))
    elif isinstance(code, tuple | frozenset):
        for part in code:
            yield from names_in(part)
    else:
        yield code


def is_user_code(definition: Any) -> bool:
    """Whether a class or a function was written outside Fulmen, torch and Python itself."""
    return (getattr(definition, "__module__", None) or "").split(".")[0] not in ("fulmen", "torch", "builtins")


def user_methods(cls: type) -> Iterator[tuple[type, str, Any]]:
    """The defining class, the name and the function of each method that the user's own classes give `cls`."""
    for parent in filter(is_user_code, cls.__mro__):
        for name, value in vars(parent).items():
            if inspect.isfunction(value):
                yield parent, name, value
