"""Fulmen under Lightning's import names.

The folder `on_path` holds a module and a distribution's metadata for each of them. Once it is on `PYTHONPATH`, the
alias also holds in every Python process that this one starts, before the first line of its script.
"""

import logging
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from fulmen.compat import modules
from fulmen.hparams import HasHyperparameters
from fulmen.strategies.common.errors import ConfigurationError

FOLDER = str(Path(__file__).resolve().with_name("on_path"))
IMPORT_NAMES = ("lightning", "pytorch_lightning", "lightning_fabric")


def alias_lightning() -> None:
    """From now on, an import of Lightning gives Fulmen, here and in the processes that this one starts."""
    for name in IMPORT_NAMES:
        module = sys.modules.get(name)
        if module is not None and os.path.dirname(getattr(module, "__file__", None) or "") != FOLDER:
            raise ConfigurationError(
                f"{name} is already imported, and what was built on it would keep Lightning's classes. Call "
                "fulmen.alias_lightning() before every other import, restarting a notebook first, or start the script "
                "with `fulmen run`."
            )
    _switch_on()


def take_name(name: str) -> None:
    """Fill the module of `on_path` that is being imported."""
    _switch_on()
    modules.fill(sys.modules[name])


def python_path() -> str:
    """A value for `PYTHONPATH` under which a new process has the alias."""
    others = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return os.pathsep.join(dict.fromkeys([FOLDER, *others]))


def _switch_on() -> None:
    os.environ["PYTHONPATH"] = python_path()
    if FOLDER not in sys.path:
        sys.path.insert(1, FOLDER)  # As on `PYTHONPATH`: a `lightning.py` beside the script stays the user's.
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        logging.getLogger("fulmen").addFilter(_is_wanted)
        HasHyperparameters.pickles_hparams = True  # Libraries rebuild their models from these.


class _Finder:
    """It comes first, because the finder of an editable Lightning would answer for these names too."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in IMPORT_NAMES:
            return PathFinder.find_spec(name)
        root = sys.modules.get(name.partition(".")[0])
        is_alias = os.path.dirname(getattr(root, "__file__", None) or "") == FOLDER
        return modules.find_spec(name) if is_alias else None


_FINDER = _Finder()


def _is_wanted(record: logging.LogRecord) -> bool:
    """Programs quieten Lightning by the level of its loggers."""
    return all(record.levelno >= logging.getLogger(name).level for name in ("lightning.pytorch", *IMPORT_NAMES))
