"""Members of classes and packages that load on first use. Those for Lightning's code are written in compat/members/."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any, NoReturn, TypeVar

Class = TypeVar("Class", bound=type)


class LazyMember:
    """Stands for the property or the method `name` of another class. An assignment hides it, as it would a method."""

    def __init__(self, source: str, name: str) -> None:
        self._source = source
        self._name = name

    @cached_property
    def _member(self) -> Any:
        return vars(pkgutil.resolve_name(self._source))[self._name]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._member.__get__(instance, owner)


class LazyProperty(LazyMember):
    """An assignment goes to the property's setter."""

    def __set__(self, instance: object, value: Any) -> None:
        self._member.__set__(instance, value)


def with_members(source: str, names: str, settable: str = "") -> Callable[[Class], Class]:
    """A decorator that gives a class these members of the class at the path `source`, without importing it."""

    def decorate(cls: Class) -> Class:
        for kind, listed in ((LazyMember, names), (LazyProperty, settable)):
            for name in listed.split():
                setattr(cls, name, kind(source, name))
        return cls

    return decorate


def lazy_exports(package: str, homes: dict[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. Each name in `homes` is imported from its module on first use."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name]), name)

    def names() -> list[str]:
        return sorted({*vars(sys.modules[package]), *homes})

    return find, names


def with_lazy_subclasses(package: str) -> Callable[[Class], Class]:
    """A decorator for a base class, some of whose subclasses `package` imports only on first use.

    A config may name a class without its module, and jsonargparse then looks for it through `__subclasses__`.
    """

    def decorate(base: Class) -> Class:
        def subclasses(cls: type) -> list[type]:
            if cls is base and "jsonargparse" in sys.modules:
                for name in sys.modules[package].__all__:
                    getattr(sys.modules[package], name)
            return type.__subclasses__(cls)

        base.__subclasses__ = classmethod(subclasses)  # type: ignore[assignment]
        return base

    return decorate


def alias_of(path: str) -> Any:
    """A property that is another name for an attribute, or for an attribute's attribute."""
    owners, _, name = path.rpartition(".")

    def assign(instance: object, value: Any) -> None:
        setattr(attrgetter(owners)(instance) if owners else instance, name, value)

    read = attrgetter(path)
    return property(lambda instance: read(instance), assign)  # TorchScript needs a Python function.


class Absent:
    """A member of Lightning's class that has no counterpart. Reading it says what to use."""

    def __init__(self, remedy: str) -> None:
        self.remedy = remedy

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"Fulmen's {owner.__name__} has no {self.name}. {self.remedy}")
