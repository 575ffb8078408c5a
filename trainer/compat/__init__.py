"""Other names for the same things: Lightning's, and those in older pickles.

`import fulmen` runs only this file. The tables are imported when a name or a module is not found without them.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Modules that Lightning has too, with more names in them or more modules below them.
_SHARED_MODULES = ("", ".callbacks", ".loggers", ".loops", ".strategies", ".trainer", ".utilities")


class _OtherModules:
    """Finds the modules under `fulmen` that have no file."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("fulmen."):
            return None
        old_pickles = importlib.import_module("fulmen.compat.old_pickles")
        return old_pickles.find_spec(name) or importlib.import_module("fulmen.compat.modules").find_spec(name)


def install() -> None:
    """The finder comes last, so that Python asks it only for modules that do not exist."""
    sys.meta_path.append(_OtherModules())
    for suffix in _SHARED_MODULES:
        add_lightning_names("fulmen" + suffix)


def add_lightning_names(module_name: str) -> None:
    """Give one of Fulmen's modules the names and sub-modules that Lightning's module of that path has."""
    namespace = vars(sys.modules[module_name])
    lazy_export: Callable[[str], Any] | None = namespace.get("__getattr__")

    def __getattr__(name: str) -> Any:
        try:
            if lazy_export is not None:
                return lazy_export(name)
        except AttributeError as error:
            if error.name not in (None, name):  # The import of a leaf has failed.
                raise
        if name.startswith("__"):
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return importlib.import_module("fulmen.compat.modules").attribute(module_name, name)

    namespace["__getattr__"] = __getattr__
    namespace.setdefault("__path__", [])  # Python imports sub-modules only of what has one.
