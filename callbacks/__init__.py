"""Optional behaviour for a Trainer."""

from typing import TYPE_CHECKING

from fulmen.callbacks.averages.reading import averaged_state_dict
from fulmen.callbacks.base import Callback
from fulmen.callbacks.checkpointing.base import Checkpoint
from fulmen.callbacks.early_stopping import EarlyStopping
from fulmen.callbacks.model_checkpoint import ModelCheckpoint
from fulmen.callbacks.model_summary import ModelSummary
from fulmen.callbacks.progress.progress_bar import ProgressBar
from fulmen.callbacks.progress.tqdm_progress import TQDMProgressBar
from fulmen.strategies.common.members import lazy_exports

#: The callbacks that are imported on first use, each with its module.
_LAZY = {
    # These two run the Trainer's loops, so they live above them.
    "BatchSizeFinder": "fulmen.compat.tuner.batch_size",
    "LearningRateFinder": "fulmen.compat.tuner.learning_rate",
    "BackboneFinetuning": "fulmen.callbacks.optional.finetuning",
    "BaseFinetuning": "fulmen.callbacks.optional.finetuning",
    "DeviceStatsMonitor": "fulmen.callbacks.optional.device_stats",
    "GradientAccumulationScheduler": "fulmen.callbacks.optional.accumulation",
    "LambdaCallback": "fulmen.callbacks.optional.lambda_callback",
    "ModelPruning": "fulmen.callbacks.optional.pruning",
    "OnExceptionCheckpoint": "fulmen.callbacks.checkpointing.on_exception",
    "SkipSpikes": "fulmen.callbacks.optional.skip_spikes",
    "SpikeDetection": "fulmen.callbacks.optional.spike",
    "StochasticWeightAveraging": "fulmen.callbacks.optional.swa",
    "Timer": "fulmen.callbacks.optional.timer",
    "RichModelSummary": "fulmen.callbacks.summary.rich_summary",
    "RichProgressBar": "fulmen.callbacks.progress.rich_progress",
    "SaveActivations": "fulmen.callbacks.capture",
    "SaveLogits": "fulmen.callbacks.capture",
    "EMA": "fulmen.callbacks.ema",
    "PostHocEMA": "fulmen.callbacks.optional.posthoc_ema",
    "reconstruct_ema": "fulmen.callbacks.averages.posthoc.reconstruct",
    "sweep_ema": "fulmen.callbacks.optional.ema_sweep",
    "LearningRateMonitor": "fulmen.callbacks.lr_monitor",
    "BasePredictionWriter": "fulmen.callbacks.prediction_writer",
    "load_activations": "fulmen.callbacks.rows.reader",
    "collate_records": "fulmen.callbacks.rows.collate",
    "top_k_distillation_loss": "fulmen.callbacks.rows.top_k",
    "ThroughputMonitor": "fulmen.callbacks.throughput",
    "EMAWeightAveraging": "fulmen.callbacks.weight_averaging",
    "WeightAveraging": "fulmen.callbacks.weight_averaging",
}

if TYPE_CHECKING:
    from fulmen.callbacks.averages.posthoc.reconstruct import reconstruct_ema
    from fulmen.callbacks.capture import SaveActivations, SaveLogits
    from fulmen.callbacks.checkpointing.on_exception import OnExceptionCheckpoint
    from fulmen.callbacks.ema import EMA
    from fulmen.callbacks.lr_monitor import LearningRateMonitor
    from fulmen.callbacks.optional.accumulation import GradientAccumulationScheduler
    from fulmen.callbacks.optional.device_stats import DeviceStatsMonitor
    from fulmen.callbacks.optional.ema_sweep import sweep_ema
    from fulmen.callbacks.optional.finetuning import BackboneFinetuning, BaseFinetuning
    from fulmen.callbacks.optional.lambda_callback import LambdaCallback
    from fulmen.callbacks.optional.posthoc_ema import PostHocEMA
    from fulmen.callbacks.optional.pruning import ModelPruning
    from fulmen.callbacks.optional.skip_spikes import SkipSpikes
    from fulmen.callbacks.optional.spike import SpikeDetection
    from fulmen.callbacks.optional.swa import StochasticWeightAveraging
    from fulmen.callbacks.optional.timer import Timer
    from fulmen.callbacks.prediction_writer import BasePredictionWriter
    from fulmen.callbacks.progress.rich_progress import RichProgressBar
    from fulmen.callbacks.rows.collate import collate_records
    from fulmen.callbacks.rows.reader import load_activations
    from fulmen.callbacks.rows.top_k import top_k_distillation_loss
    from fulmen.callbacks.summary.rich_summary import RichModelSummary
    from fulmen.callbacks.throughput import ThroughputMonitor
    from fulmen.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging

__getattr__, __dir__ = lazy_exports(__name__, _LAZY)

__all__ = [
    "EMA",
    "BackboneFinetuning",
    "BaseFinetuning",
    "BasePredictionWriter",
    "BatchSizeFinder",
    "Callback",
    "Checkpoint",
    "DeviceStatsMonitor",
    "EMAWeightAveraging",
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LambdaCallback",
    "LearningRateFinder",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelPruning",
    "ModelSummary",
    "OnExceptionCheckpoint",
    "PostHocEMA",
    "ProgressBar",
    "RichModelSummary",
    "RichProgressBar",
    "SaveActivations",
    "SaveLogits",
    "SkipSpikes",
    "SpikeDetection",
    "StochasticWeightAveraging",
    "TQDMProgressBar",
    "ThroughputMonitor",
    "Timer",
    "WeightAveraging",
    "averaged_state_dict",
    "collate_records",
    "load_activations",
    "reconstruct_ema",
    "sweep_ema",
    "top_k_distillation_loss",
]
