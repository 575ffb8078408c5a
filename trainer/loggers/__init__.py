"""Where metrics and hyperparameters are written."""

import importlib
from typing import TYPE_CHECKING, Any

from fulmen.loggers.base import Logger
from fulmen.loggers.csv import CSVLogger
from fulmen.loggers.tensorboard import TensorBoardLogger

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

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


__all__ = ["CSVLogger", "CometLogger", "Logger", "MLFlowLogger", "TensorBoardLogger", "WandbLogger"]
