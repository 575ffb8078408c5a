"""YAML configs, `LightningCLI` and the `fulmen` command. docs/cli.md describes them."""

import importlib
from typing import TYPE_CHECKING, Any

from fulmen import compat

__all__ = [
    "ArgsType",
    "LRSchedulerCallable",
    "LRSchedulerTypeUnion",
    "LightningArgumentParser",
    "LightningCLI",
    "OptimizerCallable",
    "ReduceLROnPlateau",
    "SaveConfigCallback",
    "instantiate_class",
]

#: A module or a Trainer that version 0.1.0 built from a config, and then pickled, names these functions.
_PICKLED_NAMES = ("_build_optimizers", "_spec")

if TYPE_CHECKING:
    from fulmen.cli.lightning_cli import (
        ArgsType,
        LightningCLI,
        LRSchedulerCallable,
        LRSchedulerTypeUnion,
        OptimizerCallable,
        ReduceLROnPlateau,
        instantiate_class,
    )
    from fulmen.cli.parser import LightningArgumentParser
    from fulmen.cli.save_config import SaveConfigCallback
else:

    def __getattr__(name: str) -> Any:
        """The names are imported on first use, because `fulmen inspect` and `export` work without jsonargparse."""
        if name in __all__ or name in _PICKLED_NAMES:
            return getattr(importlib.import_module("fulmen.cli.lightning_cli"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


compat.add_lightning_names(__name__)
