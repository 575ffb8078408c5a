"""Where metrics and hyperparameters are written."""

from typing import TYPE_CHECKING

from fulmen.loggers.base import Logger
from fulmen.loggers.csv import CSVLogger
from fulmen.loggers.tensorboard import TensorBoardLogger
from fulmen.strategies.common.members import lazy_exports

#: The loggers that are imported on first use, each with its module.
_LAZY = {
    "CometLogger": "fulmen.loggers.comet",
    "MLFlowLogger": "fulmen.loggers.mlflow",
    "WandbLogger": "fulmen.loggers.wandb",
}

if TYPE_CHECKING:
    from fulmen.loggers.comet import CometLogger
    from fulmen.loggers.mlflow import MLFlowLogger
    from fulmen.loggers.wandb import WandbLogger
else:
    __getattr__, __dir__ = lazy_exports(__name__, _LAZY)

__all__ = ["CSVLogger", "CometLogger", "Logger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"]
