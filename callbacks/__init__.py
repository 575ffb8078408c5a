"""Optional behaviour for a Trainer."""

import importlib
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.averages.reading import averaged_state_dict
from fulmen.callbacks.base import Callback
from fulmen.callbacks.capture import SaveActivations, SaveLogits
from fulmen.callbacks.checkpointing.base import Checkpoint
from fulmen.callbacks.early_stopping import EarlyStopping
from fulmen.callbacks.ema import EMA
from fulmen.callbacks.lr_monitor import LearningRateMonitor
from fulmen.callbacks.model_checkpoint import ModelCheckpoint
from fulmen.callbacks.model_summary import ModelSummary
from fulmen.callbacks.prediction_writer import BasePredictionWriter
from fulmen.callbacks.progress.progress_bar import ProgressBar
from fulmen.callbacks.progress.tqdm_progress import TQDMProgressBar
from fulmen.callbacks.rows.reader import load_activations
from fulmen.callbacks.throughput import ThroughputMonitor
from fulmen.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging

#: The callbacks that are imported on first use, each with its module.
_LAZY = {
    "RichModelSummary": "fulmen.callbacks.summary.rich_summary",
    "RichProgressBar": "fulmen.callbacks.progress.rich_progress",
}

if TYPE_CHECKING:
    from fulmen.callbacks.progress.rich_progress import RichProgressBar
    from fulmen.callbacks.summary.rich_summary import RichModelSummary
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


__all__ = [
    "EMA",
    "BasePredictionWriter",
    "Callback",
    "Checkpoint",
    "EMAWeightAveraging",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "SaveActivations",
    "SaveLogits",
    "TQDMProgressBar",
    "ThroughputMonitor",
    "WeightAveraging",
    "averaged_state_dict",
    "load_activations",
]
