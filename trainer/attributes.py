"""What modules and callbacks can read from a Trainer."""

import math
from typing import Any, TypeVar

from torch import Tensor

from fulmen.callbacks import Callback, EarlyStopping, ModelCheckpoint, ProgressBar
from fulmen.data.iterable import RankBatch
from fulmen.loops.parts import Session
from fulmen.loops.profiler import Profiler, choose_profiler
from fulmen.metrics.recorder import LatestMetrics
from fulmen.module import Module
from fulmen.optim.schedulers import SchedulerConfig
from fulmen.progress import Progress, TrainerState
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.members import Absent, with_members

T = TypeVar("T")


def _in_stage(stage: str) -> Any:
    """A flag that says whether this stage is running."""

    def set_flag(trainer: "TrainerAttributes", is_running: bool) -> None:
        if is_running or trainer.state.stage == stage:
            trainer.state.stage = stage if is_running else None

    return property(lambda trainer: trainer.state.stage == stage, set_flag)


class HasRanks:
    """The place of this process, for the Trainer and for Fabric."""

    strategy: Strategy

    @property
    def global_rank(self) -> int:
        return self.strategy.world.rank

    @property
    def local_rank(self) -> int:
        return self.strategy.world.local_rank

    @property
    def node_rank(self) -> int:
        return self.strategy.world.node_rank

    @property
    def world_size(self) -> int:
        return self.strategy.world.size

    @property
    def is_global_zero(self) -> bool:
        return self.strategy.world.rank == 0


@with_members(
    "fulmen.compat.members.trainer:TrainerMembers",
    """accelerator precision_plugin distributed_sampler_kwargs received_sigterm _accelerator_connector _logger_connector
    _checkpoint_connector _callback_connector _data_connector _signal_connector _results _active_loop""",
    settable="fit_loop validate_loop test_loop predict_loop val_check_batch _default_root_dir _loggers",
)
class TrainerAttributes(HasRanks):
    """The Trainer's attributes. Reading never communicates, apart from `estimated_stepping_batches`."""

    progress: Progress
    published: LatestMetrics
    state: TrainerState
    lightning_module: Module
    callbacks: list[Callback]
    loaders: dict[str, Any]
    batch_counts: dict[str, list[Any]]
    default_root_dir: str
    max_epochs: int | None
    max_steps: int
    limit_train_batches: int | float
    accumulate_grad_batches: int
    num_sanity_val_steps: Any
    lr_scheduler_configs: list[SchedulerConfig]
    #: The running call of fit, validate, test or predict. loops/session.py sets it.
    _session: Session | None = None

    #: During and after `predict`, if they are kept: for each loader, this rank's predictions by batch.
    _predictions: list[dict[int, Any]] | None = None
    barebones = False
    save_frozen_weights = True
    memory_budget: int | float | str | None = None
    global_batch_size: int | None = None
    #: What `global_batch_size` has last made of `accumulate_grad_batches`.
    _derived_accumulation = 1
    _assigned_ckpt_path: Any = None
    _loaded_ckpt_path: str | None = None

    tune = Absent("Use Tuner(trainer).lr_find(module) or scale_batch_size(module).")
    add_argparse_args = Absent("Add the arguments that you need to your parser.")
    from_argparse_args = Absent("Pass each setting by name: Trainer(max_epochs=args.max_epochs).")

    # Processes

    @property
    def num_devices(self) -> int:
        return len(self.strategy.hardware.devices)

    @property
    def num_nodes(self) -> int:
        return self.strategy.world.num_nodes

    @property
    def device_ids(self) -> list[int]:
        devices = self.strategy.hardware.devices
        return [number if device.index is None else device.index for number, device in enumerate(devices)]

    @property
    def precision(self) -> str:
        return self.strategy.precision.name

    @property
    def scaler(self) -> Any:
        return self.strategy.scaler

    # Progress

    @property
    def global_step(self) -> int:
        return self.progress.global_step

    @property
    def current_epoch(self) -> int:
        return self.progress.epoch + 1 if self.progress.cut_short else self.progress.epoch

    @property
    def is_last_batch(self) -> bool:
        return self.progress.is_last_batch

    training = _in_stage("train")
    sanity_checking = _in_stage("sanity_check")
    validating = _in_stage("validate")
    testing = _in_stage("test")
    predicting = _in_stage("predict")

    @property
    def evaluating(self) -> bool:
        return self.validating or self.testing or self.sanity_checking

    @property
    def interrupted(self) -> bool:
        return self.state.status == "interrupted"

    @property
    def is_resumed(self) -> bool:
        """The running fit goes on from a checkpoint's progress."""
        return self._session is not None and self._session.resume.is_resumed

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The number of updates in the whole fit. The first read loads the training data, on every rank."""
        if self.max_epochs == -1:
            return math.inf if self.max_steps == -1 else self.max_steps
        if self.limit_train_batches == 0:
            return 0
        if "train" not in self.batch_counts:
            if self._session is None or self.state.fn != "fit":
                raise ConfigurationError(
                    "estimated_stepping_batches is known during fit, from configure_optimizers on."
                )
            self._session.data.training()
        if self.num_training_batches == math.inf:
            return self.max_steps
        updates = math.ceil(self.num_training_batches / self.accumulate_grad_batches) * max(self.max_epochs or 1, 1)
        return updates if self.max_steps == -1 else min(updates, self.max_steps)

    @property
    def ckpt_path(self) -> Any:
        """The checkpoint that this call has loaded. One that is assigned is loaded by the next call."""
        return self._assigned_ckpt_path or self._loaded_ckpt_path

    @ckpt_path.setter
    def ckpt_path(self, path: Any) -> None:
        self._assigned_ckpt_path, self._loaded_ckpt_path = path, None

    # Optimizers, which a hook may replace

    @property
    def optimizers(self) -> list[Any]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Any]) -> None:
        self._optimizers = optimizers
        if self._session is not None:
            self.strategy.optimizers = optimizers

    # Data

    @property
    def train_dataloader(self) -> Any:
        return self.loaders.get("train")

    @property
    def val_dataloaders(self) -> Any:
        return self.loaders.get("validation")

    @property
    def test_dataloaders(self) -> Any:
        return self.loaders.get("test")

    @property
    def predict_dataloaders(self) -> Any:
        return self.loaders.get("predict")

    @property
    def num_training_batches(self) -> Any:
        """The batches of an epoch, on the rank that has most. Infinite if that is not known."""
        return (self.batch_counts.get("train") or [math.inf])[0]

    @property
    def _counted_batches(self) -> Any:
        """The batches of an epoch, as `val_check_interval` counts them."""
        return self.num_training_batches if self._session is None else self._session.data.counted_batches()

    @property
    def num_val_batches(self) -> list[Any]:
        return self.batch_counts.get("validation", [])

    @property
    def num_sanity_val_batches(self) -> list[Any]:
        return [min(count, self.num_sanity_val_steps) for count in self.num_val_batches]

    @property
    def num_test_batches(self) -> list[Any]:
        return self.batch_counts.get("test", [])

    @property
    def num_predict_batches(self) -> list[Any]:
        return self.batch_counts.get("predict", [])

    @property
    def enable_validation(self) -> bool:
        return self._session is not None and self._session.data.validates

    @property
    def batch_indices(self) -> list[Any] | None:
        """The data set indices of the current batch, if the sampler tells them."""
        return None if self._batch is None else self._batch.indices

    @property
    def is_filler_batch(self) -> bool:
        """This rank is out of data, and holds another's batch only to keep in step."""
        return self._batch is not None and self._batch.is_filler

    @property
    def _batch(self) -> RankBatch | None:
        return None if self._session is None else self._session.data.batch

    @property
    def profiler(self) -> Profiler:
        self.profiler = vars(self).get("profiler")  # In a pickle of version 0.1.0 it is a name, or None.
        return vars(self)["profiler"]

    @profiler.setter
    def profiler(self, profiler: Profiler | str | None) -> None:
        vars(self)["profiler"] = choose_profiler(profiler)

    @property
    def data_seconds(self) -> float:
        """The time that this run has waited for batches. Reading it switches the timing on, from the next pass."""
        return 0.0 if self._session is None else self._session.profiler.data_seconds()

    # Metrics and loggers

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        return self.published.callback

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        return self.published.logged

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.published.bar.items()}

    @property
    def logged_names(self) -> set[str]:
        """Every name that has been logged, in the sanity check too."""
        return self.published.names

    def metric_is_current(self, name: str) -> bool:
        """False for a result of an epoch or a validation pass if training has gone on since."""
        now = self.progress.total_batches
        return name in self.published.callback and self.published.measured_at.get(name, now) == now

    @property
    def loggers(self) -> list[Any]:
        return vars(self)["loggers"]

    @loggers.setter
    def loggers(self, loggers: list[Any] | None) -> None:
        vars(self)["loggers"] = loggers or []

    @property
    def logger(self) -> Any:
        return self.loggers[0] if self.loggers else None

    @logger.setter
    def logger(self, logger: Any) -> None:
        self.loggers = [logger] if logger else []

    @property
    def log_dir(self) -> str:
        return getattr(self.logger, "log_dir", None) or getattr(self.logger, "save_dir", None) or self.default_root_dir

    # The module and the callbacks

    @property
    def model(self) -> Module:
        """The module itself: Fulmen never wraps it."""
        return self.lightning_module

    @property
    def checkpoint_callbacks(self) -> list[ModelCheckpoint]:
        return self._callbacks_of(ModelCheckpoint)

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[EarlyStopping]:
        return self._callbacks_of(EarlyStopping)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        return next(iter(self._callbacks_of(ProgressBar)), None)

    def _callbacks_of(self, kind: type[T]) -> list[T]:
        return [callback for callback in self.callbacks if isinstance(callback, kind)]
