"""Where metrics and hyperparameters are written."""

from fulmen.loggers.base import Logger
from fulmen.loggers.csv import CSVLogger
from fulmen.loggers.tensorboard import TensorBoardLogger
from fulmen.loggers.wandb import WandbLogger

__all__ = ["CSVLogger", "Logger", "TensorBoardLogger", "WandbLogger"]
