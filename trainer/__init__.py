"""Fulmen: a Lightning-style trainer for PyTorch. Write `import fulmen as L`."""

import sys

from fulmen import callbacks, loggers, strategies, utilities
from fulmen.callbacks import Callback
from fulmen.checkpoints.io import export_checkpoint, load_checkpoint
from fulmen.data.seeding import seed_everything
from fulmen.datamodule import DataModule
from fulmen.fabric import Fabric
from fulmen.module import Module
from fulmen.trainer import Trainer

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
    "callbacks",
    "export_checkpoint",
    "load_checkpoint",
    "loggers",
    "seed_everything",
    "strategies",
    "utilities",
]
