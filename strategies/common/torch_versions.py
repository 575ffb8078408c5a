"""The error for a torch that lacks one of the private APIs that Fulmen uses."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

TESTED_VERSIONS = "2.11, 2.13 and 2.16"


class UnsupportedTorchError(RuntimeError):
    """The installed torch lacks a private API that Fulmen needs. The message names it."""


@contextmanager
def requiring_private_apis() -> Iterator[None]:
    """For statements that use private APIs outside a function."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise _unsupported(error) from error


def explain_missing_apis(namespace: dict[str, Any]) -> None:
    """Make each public function of a module say so if a name that it looks up in torch is gone."""
    for name, value in list(namespace.items()):
        is_function = callable(value) and not isinstance(value, type)
        if is_function and not name.startswith("_") and getattr(value, "__module__", None) == namespace["__name__"]:
            namespace[name] = _explaining(value, namespace)


def _explaining(function: Callable[..., Any], namespace: dict[str, Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            asker = next(frame for frame in reversed(frames) if frame.f_code.co_name != "__getattr__")
            if asker.f_globals is not namespace:  # It may be the user's code, which torch has called.
                raise
            raise _unsupported(error) from error

    return call


def _unsupported(error: Exception) -> UnsupportedTorchError:
    return UnsupportedTorchError(
        f"Fulmen needs a private API that torch {torch.__version__} does not have: {error}. Fulmen has been tested "
        f"with torch {TESTED_VERSIONS}. Install one of those, or upgrade Fulmen."
    )
