"""Stand-ins for the names that Lightning has and Fulmen lacks, so that an import alone does not stop a program."""

import functools
from abc import ABCMeta
from typing import Any, NamedTuple, NoReturn

from fulmen.strategies.common.errors import ConfigurationError


class Absent(NamedTuple):
    """In the table of paths: there is no such thing here, and `remedy` says what to do instead."""

    remedy: str


class _NoSuchMember(ConfigurationError, AttributeError):
    """Tools that probe a class with `hasattr` pass over it."""


class StandIn(ABCMeta):
    """The type of a stand-in, which may be subclassed, annotated with, and given to `isinstance`."""

    _refusal: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError(cls._refusal)

    def __getattr__(cls, name: str) -> Any:
        if name == "is_available":  # Code asks this of each accelerator before it chooses one.
            return lambda: False
        raise AttributeError(name) if name.startswith("_") else _NoSuchMember(cls._refusal)


@functools.cache
def stand_in(name: str, absent: Absent) -> StandIn:
    refusal = f"Fulmen has no {name}. {absent.remedy}"
    return StandIn(name, (), {"_refusal": refusal, "__doc__": refusal, "__module__": __name__})
