"""The Trainer: its settings and its four entry points. The loops are in loops/."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fulmen.attributes import TrainerAttributes
from fulmen.callbacks import Callback
from fulmen.checkpoints import storage
from fulmen.checkpoints.io import PathLike
from fulmen.checkpoints.saver import BackgroundSaver, save_now
from fulmen.checkpoints.store import store_of
from fulmen.checks import arguments, settings
from fulmen.checks.absent import ABSENT_ARGUMENTS
from fulmen.checks.defaults import choose_callbacks, choose_loggers
from fulmen.checks.findings import enforce
from fulmen.datamodule import DataModule
from fulmen.loggers import Logger
from fulmen.loops import snapshot
from fulmen.loops.call import CallArguments, attach, read_call
from fulmen.loops.evaluate import evaluate, predict
from fulmen.loops.fit import fit_loop
from fulmen.loops.parts import Session
from fulmen.loops.profiler import Profiler
from fulmen.loops.session import open_session
from fulmen.loops.workers import run_in_workers
from fulmen.metrics.recorder import LatestMetrics
from fulmen.module import Module
from fulmen.optim.nonfinite import NonFiniteError
from fulmen.optim.updater import filler_flag
from fulmen.progress import Progress, TrainerState
from fulmen.strategies import Strategy
from fulmen.strategies.comm.devices import Devices
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown
from fulmen.strategies.plugins import Plugin
from fulmen.strategies.registry import choose_strategy

if TYPE_CHECKING:
    from fulmen.checks.trials.report import Report
    from fulmen.planner.report import Plan


class Trainer(TrainerAttributes):
    """Trains and evaluates a Module. The arguments are Lightning's; docs/reference.md describes each."""

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        strategy: str | Strategy = "auto",
        devices: Devices = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: list[Callback] | Callback | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: settings.Duration | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | settings.Duration | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        global_batch_size: int | None = None,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: Plugin | list[Plugin] | None = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: str | Path | None = None,
        enable_autolog_hparams: bool = True,
        save_in_background: bool = False,
        save_frozen_weights: bool = True,
        memory_budget: int | float | str | None = None,
        skip_nonfinite: bool = False,
        timeout: float | settings.Duration | None = None,
        **unknown: Any,
    ) -> None:
        # A config written out by Lightning holds `model_registry: null`, which asks for nothing.
        asked = [name for name, value in unknown.items() if value or name != "model_registry"]
        reject_unknown(Trainer, asked, ABSENT_ARGUMENTS)
        stuck_after = None if timeout is None else settings.timeout(timeout)
        self.strategy = choose_strategy(strategy, accelerator, devices, num_nodes, precision, stuck_after, plugins)
        self.memory_budget = settings.memory_budget(memory_budget, strategy)
        self.save_in_background = save_in_background or self.strategy.plugins.saves_in_background
        self.save_frozen_weights = save_frozen_weights and not self.strategy.exclude_frozen_parameters
        self.skip_nonfinite = skip_nonfinite

        self.max_epochs = max_epochs
        self.min_epochs = min_epochs or 0
        self.max_steps = max_steps
        self.min_steps = min_steps
        self.max_seconds = settings.seconds("max_time", max_time)
        self.limit_train_batches = settings.batch_limit("limit_train_batches", limit_train_batches)
        self.limit_val_batches = settings.batch_limit("limit_val_batches", limit_val_batches)
        self.limit_test_batches = settings.batch_limit("limit_test_batches", limit_test_batches)
        self.limit_predict_batches = settings.batch_limit("limit_predict_batches", limit_predict_batches)
        self.overfit_batches = settings.batch_limit("overfit_batches", overfit_batches, default=0.0)
        self.val_check_interval, self.val_check_seconds = settings.validation_interval(val_check_interval)
        self.check_val_every_n_epoch = check_val_every_n_epoch
        if num_sanity_val_steps is None:
            num_sanity_val_steps = 0 if barebones else 2
        self.num_sanity_val_steps = num_sanity_val_steps
        self.log_every_n_steps = 50 if log_every_n_steps is None else log_every_n_steps
        self.accumulate_grad_batches = accumulate_grad_batches
        self.global_batch_size = global_batch_size
        self.gradient_clip_val = gradient_clip_val
        self.gradient_clip_algorithm = gradient_clip_algorithm
        self.inference_mode = inference_mode
        self.use_distributed_sampler = use_distributed_sampler
        self.profiler = profiler or None
        self.detect_anomaly = detect_anomaly
        self.sync_batchnorm = sync_batchnorm or self.strategy.plugins.sync_batchnorm
        self.reload_dataloaders_every_n_epochs = reload_dataloaders_every_n_epochs
        self.enable_autolog_hparams = enable_autolog_hparams
        self.fast_dev_run = fast_dev_run
        self.barebones = barebones
        settings.read_plain_values(self)
        enforce(arguments.check(self))
        self.strategy.adjust_trainer(self)
        settings.apply_shortcuts(self)
        settings.set_torch_flags(deterministic, benchmark)

        self.default_root_dir = os.path.expanduser(default_root_dir or os.getcwd())
        logger = False if barebones and logger is None else logger
        self.loggers = choose_loggers(logger, self.default_root_dir, is_trial=bool(fast_dev_run))
        enabled = (enable_checkpointing, enable_progress_bar, enable_model_summary)
        self.callbacks = choose_callbacks(callbacks, *enabled, by_default=not barebones)
        self._clear_state()

    def _clear_state(self) -> None:
        """Start what outlives a call of fit, validate, test or predict. What does not is in the Session."""
        self._session = None
        self.state = TrainerState()
        self.progress = Progress()
        self.published = LatestMetrics()
        self.lightning_module = None  # type: ignore[assignment]
        self.datamodule: DataModule | None = None
        self.loaders = {}
        self.batch_counts = {}
        self.optimizers = []
        self.lr_scheduler_configs = []
        self.ckpt_path = None
        #: Set it, on any rank, to end training after this batch.
        self.should_stop = False
        #: The last fit ended on non-finite weights.
        self.has_diverged = False
        #: The running batch's metrics will go to the loggers.
        self.is_logging_step = False
        #: What the last fit left for `save_checkpoint`: its place, and the state of optimizers that lived in workers.
        self.resume_state: dict[str, Any] = {}
        self.optimizers_of_workers: dict[str, Any] = {}

    def fit(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: PathLike | None = None,
        weights_only: bool | None = None,
        restore: str | Iterable[str] | None = None,
        **unknown: Any,
    ) -> None:
        """Train `model`. `ckpt_path` is a checkpoint to resume, or "last".

        `restore` takes only some of it: "weights", "optimizer", "schedule", "progress", "callbacks".
        """
        reject_unknown(Trainer.fit, unknown)
        loaders = {"train": train_dataloaders, "validation": val_dataloaders}
        call = read_call(self, "fit", model, loaders, datamodule, ckpt_path, weights_only, restore)
        # This is `_perform`, written out so that a traceback from training_step has one frame less.
        attach(self, call)
        self._apply_budget(call)
        if self.strategy.worker_start_method:
            return run_in_workers(self, call, fit_loop)
        with open_session(self, call) as session:
            return fit_loop(session)

    def validate(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: PathLike | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
        **unknown: Any,
    ) -> list[dict[str, float]]:
        """One pass of `validation_step`. Returns each loader's metrics. Without `model`, uses the best checkpoint."""
        reject_unknown(Trainer.validate, unknown)
        loaders = {"validation": dataloaders}
        call = read_call(self, "validate", model, loaders, datamodule, ckpt_path, weights_only)
        return self._perform(call, partial(evaluate, stage="validation", verbose=verbose))

    def test(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        ckpt_path: PathLike | None = None,
        verbose: bool = True,
        datamodule: DataModule | None = None,
        weights_only: bool | None = None,
        **unknown: Any,
    ) -> list[dict[str, float]]:
        """As `validate`, with `test_step`."""
        reject_unknown(Trainer.test, unknown)
        call = read_call(self, "test", model, {"test": dataloaders}, datamodule, ckpt_path, weights_only)
        return self._perform(call, partial(evaluate, stage="test", verbose=verbose))

    def predict(
        self,
        model: Module | None = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: PathLike | None = None,
        weights_only: bool | None = None,
        **unknown: Any,
    ) -> list[Any] | None:
        """What `predict_step` returned for each batch, on the CPU, in the loader's order, on every rank."""
        reject_unknown(Trainer.predict, unknown)
        call = read_call(self, "predict", model, {"predict": dataloaders}, datamodule, ckpt_path, weights_only)
        return self._perform(call, partial(predict, keep=return_predictions is not False))

    def check(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        ckpt_path: PathLike | None = None,
        weights_only: bool | None = None,
        restore: str | Iterable[str] | None = None,
        verbose: bool = True,
    ) -> Report:
        """Try a few updates of this `fit` on copies, and print all that is wrong with it. Call it on every rank."""
        from fulmen.checks.trials.check import run_check

        loaders = {"train": train_dataloaders, "validation": val_dataloaders}
        call = read_call(self, "fit", model, loaders, datamodule, ckpt_path, weights_only, restore)
        return run_check(self, call, verbose)

    def plan(
        self,
        model: Module,
        batch: Any = None,
        datamodule: DataModule | None = None,
        *,
        devices: int | None = None,
        budget: int | float | str | None = None,
        headroom: int | float | str | None = None,
        accelerator: str | None = None,
        verbose: bool = True,
    ) -> Plan:
        """Print the memory and the traffic to expect under each strategy, without allocating the model.

        `batch` is one rank's, or a loader; by default the first of `train_dataloader`. `devices` counts all ranks.
        It and `accelerator` default to the Trainer's, and need not exist. `budget` is a device's memory, as "80GB".
        `headroom` is the share of it, or the size, that is left free: by default 0.1.
        """
        from fulmen.planner.plan import make_plan

        plan = make_plan(self, model, batch, datamodule, devices, budget, accelerator, headroom)
        if verbose:
            self.print(plan)
        return plan

    def save_checkpoint(
        self,
        filepath: PathLike,
        weights_only: bool | None = False,
        storage_options: Any = None,
        *,
        sharded: bool | None = None,
    ) -> None:
        """Write a checkpoint, whole or not at all. Call it on every rank.

        `weights_only` omits the training state. `sharded` asks for a folder or for one file; by default it is a
        folder under full sharding. `storage_options` go to a CheckpointIO.
        """
        if self.lightning_module is None and isinstance(self.strategy.module, Module):  # by `strategy.connect(module)`
            self.lightning_module = self.strategy.module
            self.lightning_module.trainer = self
        if self.lightning_module is None:
            raise ConfigurationError(
                "This Trainer has no module to save yet. Call fit, validate, test or predict first."
            )
        if self.strategy.module is not self.lightning_module:
            raise ConfigurationError(
                "This Trainer's strategy has run another module since, whose weights the checkpoint would hold. "
                "Save before the strategy is used again, or give each Trainer a strategy object of its own."
            )
        store = store_of(self.strategy).with_options(storage_options)
        is_folder = store.chooses_folder(self.strategy, sharded)
        if not self.interrupted:
            self.strategy.mesh.world.gather(None, "save_checkpoint")  # A rank that came alone is told so by this name.
            self.strategy.sync_weights()
            self.strategy.weight_replicas.check()
        with filler_flag(self.strategy, False), snapshot.live_weights(self):
            if not self.interrupted:
                self.check_finite()
            content = snapshot.build(self, bool(weights_only), is_folder, self.save_frozen_weights)
            world = self.strategy.mesh.world
            is_spoiled = self.has_diverged or (self.interrupted and snapshot.has_nan(content, world))
            if is_spoiled and self.checkpoint_exists(filepath):
                raise NonFiniteError(f"Training has diverged, so {filepath} is not replaced. Save under a new name.")
            if self._saver is not None and not self.interrupted:
                self._saver.save(content, filepath, is_folder, self.progress.total_batches, store)
            else:
                save_now(content, filepath, is_folder, world, store)

    def remove_checkpoint(self, filepath: PathLike) -> None:
        """Delete a checkpoint, once all that were saved before this call are whole."""
        if not self.is_global_zero:
            return
        if self._saver is None:
            store_of(self.strategy).remove(filepath)
        else:
            self._saver.remove(filepath, store_of(self.strategy))

    def checkpoint_exists(self, filepath: PathLike) -> bool:
        """Whether something is at this path, or is being saved there in the background."""
        stored = storage.resolve(filepath)
        return stored.exists() or (self._saver is not None and stored.path in self._saver.pending)

    def check_finite(self) -> None:
        """During a fit, raise a FloatingPointError if a loss or a weight is not finite. Call it on every rank."""
        if self._session is not None and self._session.lifecycle.is_training:
            self._session.guard.check()

    def sync_metrics(self) -> None:
        """Make the per-step values in `callback_metrics` their means over the ranks. Call it on every rank."""
        if self._session is not None and self.world_size > 1:
            self._session.metrics.sync_step()

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on the first process only, without breaking the progress bar."""
        bar = self.progress_bar_callback
        if self.is_global_zero:
            (print if bar is None else bar.print)(*args, **kwargs)

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Inside, layers are built on the run's device and in its number format. They always get their values."""
        with self.strategy.device, self.strategy.precision.default_dtype():
            yield

    def __getstate__(self) -> dict[str, Any]:
        """A copy that a hook makes is not running."""
        return {**vars(self), "_session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = vars(self)
        attributes.update(state)
        attributes.setdefault("_loaded_ckpt_path", attributes.pop("ckpt_path", None))
        if "_scheduler_configs" in attributes:  # Version 0.1.0 wrote this pickle.
            self.lr_scheduler_configs = attributes.pop("_scheduler_configs")
            del attributes["run"]

    @property
    def _saver(self) -> BackgroundSaver | None:
        return None if self._session is None else self._session.lifecycle.saver

    def _apply_budget(self, call: CallArguments) -> None:
        if self.memory_budget is not None:
            from fulmen.planner.budget import apply_budget

            apply_budget(self, call)

    def _perform(self, call: CallArguments, loop: Callable[[Session], Any]) -> Any:
        attach(self, call)
        if self.strategy.worker_start_method:
            return run_in_workers(self, call, loop)
        with open_session(self, call) as session:
            return loop(session)
