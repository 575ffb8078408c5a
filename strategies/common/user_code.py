"""Looking at the user's classes and functions: what they override, accept and mention."""

import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import PurePath
from types import CodeType
from typing import Any

from lightning_utilities.core.overrides import is_overridden
from lightning_utilities.core.rank_zero import rank_zero_warn

from fulmen.strategies.common.errors import ConfigurationError


def overrides(instance: object, name: str, base: type) -> bool:
    """Whether calling the hook `name` of `instance` does more than the one that `base` was written with."""
    hook = getattr(instance, name, None)
    if hook is None or not hasattr(base, name):
        return False
    function = getattr(hook, "__func__", hook)
    return function is not getattr(base, name) or not _written_in(function).startswith("fulmen.")


def defines(instance: object, name: str, base: type) -> bool:
    """Whether `instance` has a hook `name` of its own. A wrapper around the hook of `base` does not count."""
    if instance is None or not hasattr(base, name):
        return False
    try:
        return is_overridden(name, instance, base)
    except AttributeError:  # It is a callable object, which has no code to compare.
        return True


def is_wrapped_by_user(function: Any) -> bool:
    """`functools.wraps` gives a wrapper the `__module__` of what it wraps, so `is_user_code` cannot tell."""
    package = _written_in(function).partition(".")[0]
    return hasattr(function, "__wrapped__") and package not in ("fulmen", "torch", "contextlib", "lightning_utilities")


def has_user_wrapper(function: Any) -> bool:
    """Whether `function`, or any function that it wraps, is the user's."""
    if function is None:
        return False
    return not _written_in(function).startswith("torch.") or has_user_wrapper(getattr(function, "__wrapped__", None))


def _written_in(function: Any) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")


def call_in_any_form(function: Callable[..., Any], *first: Any, **arguments: Any) -> Any:
    """Call a hook that Lightning calls with keywords: with those if it names them or needs them, or else in order."""
    if inspect.ismethod(function):
        by_name = _method_wants_keywords(function.__func__, 1 + len(first), *arguments)
    else:
        by_name = _wants_keywords(function, len(first), *arguments)
    return function(*first, **arguments) if by_name else function(*first, *arguments.values())


def _wants_keywords(function: Callable[..., Any], count: int, *names: str) -> bool:
    names_them = set(names) <= inspect.signature(function).parameters.keys()
    return accepts(function, count, *names) and (names_them or not accepts(function, count + len(names)))


_method_wants_keywords = lru_cache(maxsize=64)(_wants_keywords)  # Reading a signature is too slow for every step.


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


def is_library_code(function: Any) -> bool:
    """Whether `function` belongs to another installed package, which the user cannot edit."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    folders = () if code is None else PurePath(code.co_filename).parts
    return is_user_code(function) and ("site-packages" in folders or "dist-packages" in folders)


def refuse_ignored(message: str, author: Any) -> None:
    """For something that has no effect, and that the function `author` asks for. A library gets only a warning."""
    if not is_library_code(author):
        raise ConfigurationError(message)
    rank_zero_warn(message)


def user_methods(cls: type) -> Iterator[tuple[type, str, Any]]:
    """The defining class, the name and the function of each method that the user's own classes give `cls`."""
    for parent in filter(is_user_code, cls.__mro__):
        for name, value in vars(parent).items():
            if inspect.isfunction(value):
                yield parent, name, value
