"""Optional behaviour for a Trainer."""

from fulmen.callbacks.averages.reading import averaged_state_dict
from fulmen.callbacks.base import Callback
from fulmen.callbacks.capture import SaveActivations, SaveLogits
from fulmen.callbacks.early_stopping import EarlyStopping
from fulmen.callbacks.ema import EMA
from fulmen.callbacks.lr_monitor import LearningRateMonitor
from fulmen.callbacks.model_checkpoint import ModelCheckpoint
from fulmen.callbacks.model_summary import ModelSummary
from fulmen.callbacks.prediction_writer import BasePredictionWriter
from fulmen.callbacks.progress_bar import TQDMProgressBar
from fulmen.callbacks.rows.reader import load_activations
from fulmen.callbacks.throughput import ThroughputMonitor
from fulmen.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging

__all__ = [
    "EMA",
    "BasePredictionWriter",
    "Callback",
    "EMAWeightAveraging",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "SaveActivations",
    "SaveLogits",
    "TQDMProgressBar",
    "ThroughputMonitor",
    "WeightAveraging",
    "averaged_state_dict",
    "load_activations",
]
