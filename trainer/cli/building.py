"""Building the objects that a parsed config names."""

import inspect
from functools import partial
from typing import Any

from fulmen.cli import quoting
from fulmen.cli.backend import ArgumentParser, Namespace

#: The classes of these packages refuse an argument that they would ignore.
_STRICT_PACKAGES = ("fulmen.strategies", "fulmen.loggers")


def build(parser: ArgumentParser, config: Namespace) -> Namespace:
    """`config` with an object for each class in it. A constructor's exception comes out as it is."""
    failures: list[Exception] = []
    try:
        built = parser.instantiate(config, instantiators=[(partial(construct, failures), object, True)])
    except ValueError:  # In a union of types, jsonargparse takes any exception for a value that does not fit.
        if not failures:
            raise
    else:
        failures.clear()  # The partials that jsonargparse has made keep this list, and may be pickled.
        return quoting.unmarked(built)
    raise failures[0]  # Outside the `except`, so that jsonargparse's error is not chained to it.


def construct(failures: list[Exception], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Call a constructor, and add its exception to `failures`."""
    if any(base.__module__.startswith(_STRICT_PACKAGES) for base in inspect.getmro(cls)):
        kwargs = _without_inherited_defaults(cls, kwargs)
    try:
        return cls(*args, **quoting.unmarked(kwargs))
    except Exception as error:
        failures.append(error)
        raise


def _without_inherited_defaults(cls: type, kwargs: dict[str, Any]) -> dict[str, Any]:
    """jsonargparse fills in the default of every argument that `**kwargs` could reach. Leave those out again."""
    named = set(kwargs) & set(inspect.signature(cls).parameters)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, skip=named, fail_untyped=False)
    defaults = parser.get_defaults()
    return {name: value for name, value in kwargs.items() if name not in defaults or value != defaults[name]}
