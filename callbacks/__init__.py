"""Optional behaviour for a Trainer."""

from fulmen.callbacks.base import Callback
from fulmen.callbacks.early_stopping import EarlyStopping
from fulmen.callbacks.lr_monitor import LearningRateMonitor
from fulmen.callbacks.model_checkpoint import ModelCheckpoint
from fulmen.callbacks.model_summary import ModelSummary
from fulmen.callbacks.prediction_writer import BasePredictionWriter
from fulmen.callbacks.progress_bar import TQDMProgressBar

__all__ = [
    "BasePredictionWriter",
    "Callback",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "TQDMProgressBar",
]
