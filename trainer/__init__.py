"""Fulmen: a Lightning-style trainer for PyTorch. Write `import fulmen as L`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fulmen import callbacks, compat, loggers, strategies, utilities
from fulmen.callbacks import Callback
from fulmen.checkpoints.export import export_checkpoint
from fulmen.checkpoints.io import load_checkpoint
from fulmen.data.seeding import seed_everything
from fulmen.datamodule import DataModule
from fulmen.module import Module
from fulmen.trainer import Trainer

if TYPE_CHECKING:
    from fulmen import fabric as fabric
    from fulmen.checks.faults.reproduce import replay_batch
    from fulmen.compat.alias import alias_lightning
    from fulmen.fabric import Fabric
else:

    def __getattr__(name: str) -> Any:
        """These are imported on first use, because a Trainer does not need them."""
        if name == "fabric":
            return importlib.import_module("fulmen.fabric")
        if name == "Fabric":
            return importlib.import_module("fulmen.fabric").Fabric
        if name == "alias_lightning":
            return importlib.import_module("fulmen.compat.alias").alias_lightning
        if name == "replay_batch":
            return importlib.import_module("fulmen.checks.faults.reproduce").replay_batch
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


compat.install()

LightningModule = Module
LightningDataModule = DataModule
#: So that `L.pytorch.callbacks.ModelCheckpoint` survives the change of the import.
pytorch = sys.modules[__name__]
__version__ = "0.1.0"

__all__ = [
    "Callback",
    "DataModule",
    "Fabric",
    "LightningDataModule",
    "LightningModule",
    "Module",
    "Trainer",
    "alias_lightning",
    "callbacks",
    "export_checkpoint",
    "load_checkpoint",
    "loggers",
    "replay_batch",
    "seed_everything",
    "strategies",
    "utilities",
]
