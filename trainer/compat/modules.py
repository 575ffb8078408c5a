"""Builds Lightning's modules from the table in paths.py, under its import names and under `fulmen`."""

import functools
import importlib
import pkgutil
import re
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fulmen.compat.absent import Absent, stand_in
from fulmen.compat.paths import PATHS, SHARED_WITH_FABRIC

#: The release that the table follows, and that the alias reports. The metadata in `on_path` repeats it.
LIGHTNING_VERSION = "2.6.6"

#: For each import name, where in the table it leads. "lightning.pytorch" must come before "lightning".
_ROOTS = {
    "fulmen": "",
    "lightning.pytorch": "",
    "pytorch_lightning": "",
    "lightning.fabric": "fabric",
    "lightning_fabric": "fabric",
}
_PRIVATE_CLASS_OR_CONSTANT = re.compile(r"_[A-Z]\w*")
_PRIVATE_FUNCTION = re.compile(r"_[a-z]\w*[a-z0-9]")  # Notebooks probe with names such as `_repr_html_`.
_INTERNAL = Absent("It is private to Lightning. See which public name the code could use instead.")


class _TableLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        fill(module)


def find_spec(module_name: str) -> ModuleSpec | None:
    """How to build the module, if Lightning has one of this path."""
    return None if _path_of(module_name) is None else ModuleSpec(module_name, _TableLoader(), is_package=True)


def fill(module: ModuleType) -> None:
    """Make `module` stand for Lightning's. Each of its names is imported on first use."""
    name = module.__name__
    row = PATHS[_path_of(name) or ""]
    namespace = vars(module)
    namespace["__path__"] = []
    namespace["__all__"] = [entry for entry in row if not entry.startswith("_")]
    namespace["__getattr__"] = functools.partial(attribute, name)
    namespace["__dir__"] = lambda: sorted({*namespace, *row})
    if (root := name.partition(".")[0]) != "fulmen":
        namespace["__file__"] = sys.modules[root].__file__
        if name in ("lightning", *_ROOTS):
            namespace["__version__"] = LIGHTNING_VERSION


def attribute(module_name: str, name: str) -> Any:
    """What `name` is in the module: one of Fulmen's objects, a sub-module, or a stand-in that raises when used."""
    if _path_of(f"{module_name}.{name}") is not None:
        return importlib.import_module(f"{module_name}.{name}")
    path = _path_of(module_name) or ""
    entry = _entry(path, name)
    if entry is None and _PRIVATE_CLASS_OR_CONSTANT.fullmatch(name) and path:
        flag = importlib.import_module("fulmen.compat.utilities.flags").evaluate(name)
        return stand_in(name, _INTERNAL) if flag is None else flag
    if entry is None and _PRIVATE_FUNCTION.fullmatch(name) and not _is_package(path) and _is_built(module_name):
        return stand_in(name, _INTERNAL)
    if entry is None or entry == f"{module_name}:{name}":
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    value = stand_in(name, entry) if isinstance(entry, Absent) else pkgutil.resolve_name(entry)
    setattr(sys.modules[module_name], name, value)
    return value


def _path_of(module_name: str) -> str | None:
    """The module's key in the table, or None if Lightning has no such module."""
    if module_name == "lightning":
        return ""
    for root, start in _ROOTS.items():
        if f"{module_name}.".startswith(f"{root}."):
            path = (start + module_name.removeprefix(root)).lstrip(".")
            if path.startswith("fabric.") and path not in PATHS and path.split(".")[1] in SHARED_WITH_FABRIC:
                path = path.removeprefix("fabric.")
            return path if path in PATHS else None
    return None


def _is_package(path: str) -> bool:
    return not path or any(other.startswith(f"{path}.") for other in PATHS)


def _is_built(module_name: str) -> bool:
    """Whether the module comes from the table, and has no file."""
    return isinstance(sys.modules[module_name].__loader__, _TableLoader)


def _entry(path: str, name: str) -> str | Absent | None:
    """The definition of `name` that is nearest to the module.

    A package has the names of its row. Any other module has every name of the table, because Lightning's modules
    import one another's, and code takes them from wherever it found them.
    """
    if _is_package(path) and name not in PATHS[path]:
        return None
    places = [other for other, row in PATHS.items() if row.get(name) is not None]
    if not places:
        return None
    parts = set(path.split("."))
    nearest = max(places, key=lambda other: (other == path, len(parts.intersection(other.split(".")))))
    return PATHS[nearest][name]
