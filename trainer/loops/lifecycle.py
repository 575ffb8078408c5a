"""What comes before and after the loop, in fit, validate, test and predict alike."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from fulmen.checkpoints.saver import BackgroundSaver
from fulmen.checks.findings import enforce
from fulmen.checks.hooks import check_stored_state
from fulmen.checks.signatures import with_stage
from fulmen.data import seeding
from fulmen.hparams import HasHyperparameters
from fulmen.loggers.base import share_versions
from fulmen.loops import resume, snapshot
from fulmen.loops.find_last import resolve_last
from fulmen.loops.out_of_memory import note_if_out_of_memory
from fulmen.loops.run import Run
from fulmen.loops.stop import leave_if_signalled
from fulmen.optim.nonfinite import NonFiniteError
from fulmen.strategies import Strategy
from fulmen.strategies.comm import signals
from fulmen.strategies.comm.watchdog import watching
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.batchnorm import synchronized_batchnorm

if TYPE_CHECKING:
    from fulmen.loops.call import CallArguments
    from fulmen.trainer import Trainer

#: The stage whose data each entry point needs.
_MAIN_STAGE = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}


@contextmanager
def running(trainer: Trainer, request: CallArguments) -> Iterator[Run]:
    """Set everything up, hand the run to the loop, and tear everything down, after a failure too."""
    module, name = trainer.lightning_module, request.name
    # A callback may run a second Trainer on the module in the middle of the first one's run.
    outer_trainer = module._trainer if module._trainer and module._trainer.run else trainer
    module.trainer = trainer
    trainer.state.status, trainer.state.stage = "running", "train" if name == "fit" else name
    if trainer.datamodule is not None:
        trainer.datamodule.trainer = trainer
    run = trainer.run = Run(trainer, request.loaders, request.compiler)
    try:
        run.data.require(_MAIN_STAGE[name])
        _connect(trainer, request)
        _prepare_data(run)
        with _watched(run):
            _set_up_module(run, name)
            saved = snapshot.load(trainer, request)
            trainer.published.clear_values()
            with _placed(run):
                _make_ready(run, request, saved)
                del saved  # or the checkpoint would stay in memory for the whole run
                with _training(run) if name == "fit" else nullcontext():
                    yield run
        _finish(run, name)
    except BaseException as exception:
        _fail(run, name, exception)
        raise
    finally:
        run.close()
        trainer.run = trainer.state.stage = None
        module.trainer = outer_trainer


def _connect(trainer: Trainer, request: CallArguments) -> None:
    """Start or join the processes, and let them agree on the checkpoint and the log folder."""
    trainer.strategy.connect()
    if trainer.strategy.group.size > 1:
        rank_zero_only.rank = trainer.global_rank  # type: ignore[attr-defined]
    resolve_last(trainer, request)
    share_versions(trainer.loggers, trainer.strategy)


def _prepare_data(run: Run) -> None:
    trainer, module = run.trainer, run.module
    run.lend_log()
    for owner in (trainer.datamodule, module):
        if owner is not None and (trainer.local_rank if owner.prepare_data_per_node else trainer.global_rank) == 0:
            # Only one process gets here, so its draws must not set it apart from the others.
            with rng.isolated() if trainer.world_size > 1 else nullcontext():
                owner.prepare_data()
    run.strategy.group.gather(None, "prepare_data")


def _set_up_module(run: Run, stage: str) -> None:
    trainer, module = run.trainer, run.module
    _call_with_datamodule(run, "setup", stage)
    with run.strategy.building():
        module.configure_model()
    module.trainer = trainer  # for Modules that were built just now
    run.collect_hooks()  # and for callbacks and hooks that were added
    run.data.settle_validation()
    enforce(check_stored_state(trainer))


def _make_ready(run: Run, request: CallArguments, saved: dict[str, Any] | None) -> None:
    """Load the weights into the placed module. For a fit, build the optimizers and load the training state too."""
    is_fit, parts = request.name == "fit", snapshot.PARTS if request.restore is None else request.restore
    if saved is not None:
        snapshot.restore_module_and_callbacks(run, saved, parts)
    _require_initialised(run.strategy)
    if is_fit:
        run.is_resumed = saved is not None and "progress" in parts
        run.initial_switches = resume.switches(run.module)
        run.prepare_training()
        run.hooks.call("on_fit_start")
    _log_hyperparameters(run.trainer)
    run.module.zero_grad()
    if is_fit and saved is not None:
        snapshot.restore_training(run, saved, parts)


def _finish(run: Run, name: str) -> None:
    if name == "fit":
        run.hooks.call("on_fit_end")
    _call_with_datamodule(run, "teardown", name)
    _finalize_loggers(run.trainer, "success")
    # Rank 0's files are whole before any rank goes on to read them.
    run.strategy.group.gather(None, f"the end of {name}")
    run.trainer.state.status = "finished"


def _fail(run: Run, name: str, exception: BaseException) -> None:
    """Nothing here may communicate: the other ranks may be anywhere, or gone."""
    trainer = run.trainer
    trainer.state.status = "interrupted"
    run.strategy.group.on_next_collective = None
    if name == "fit":
        trainer.has_diverged = isinstance(exception, NonFiniteError)
        note_if_out_of_memory(exception)
    try:
        if trainer.datamodule is not None:
            trainer.datamodule.on_exception(exception)
        run.hooks.call("on_exception", exception)
    finally:
        run.strategy.teardown(failed=True)
        _finalize_loggers(trainer, "failed")
        with suppress(RuntimeError):  # a device that has failed would raise again, and hide the cause
            run.metrics.abandon()


def _call_with_datamodule(run: Run, hook: str, stage: str) -> None:
    if run.trainer.datamodule is not None:
        with_stage(getattr(run.trainer.datamodule, hook))(stage)
    run.hooks.call(hook, stage)


@contextmanager
def _placed(run: Run) -> Iterator[None]:
    """The module is on its device, and each rank draws its own random numbers."""
    trainer, strategy = run.trainer, run.strategy
    shared_random_state = seeding.is_shared(strategy.group, strategy.device)
    strategy.setup_module(run.module)
    run.is_placed = True
    seeding.separate_ranks(strategy.group, strategy.device)
    with ExitStack() as stack:
        if trainer.sync_batchnorm and trainer.world_size > 1:
            stack.enter_context(synchronized_batchnorm(run.module))
        if trainer.detect_anomaly:
            stack.enter_context(torch.autograd.set_detect_anomaly(True))
        if trainer.profiler is not None:
            trace = Path(trainer.log_dir, f"{trainer.state.fn}-rank{trainer.global_rank}.trace.json")
            stack.enter_context(run.profiler.recording(trace))
        stack.enter_context(torch.enable_grad())
        yield
    if shared_random_state:
        seeding.rejoin_ranks(strategy.group, strategy.device)
    strategy.teardown(failed=False)
    run.is_placed = False


def _watched(run: Run) -> AbstractContextManager[None]:
    """The run is ended as stuck if no batch begins within the timeout."""
    timeout = run.strategy.timeout
    seconds = None if timeout is None else timeout.total_seconds()
    return watching(run.strategy.group, seconds, lambda: (run.progress.total_batches, run.metrics.batch_number))


@contextmanager
def _training(run: Run) -> Iterator[None]:
    """Signals are noted, and saves may go on in the background. Whatever happens, they finish before this does."""
    trainer = run.trainer
    run.guard.start()
    run.is_training = True
    with ExitStack() as stack:
        stack.enter_context(signals.listening())
        if trainer.save_in_background:
            run.saver = BackgroundSaver(run.strategy.group)
            stack.callback(setattr, run, "saver", None)
            stack.callback(run.saver.close)
        yield
        leave_if_signalled(run)
        if run.saver is not None:
            run.saver.wait()
    # The gradients of an unfinished update do not outlive the run, so a later save has none.
    run.window.clear()
    run.has_unused_gradients = False
    trainer.resume_state = resume.capture(run)
    run.is_training = False


def _require_initialised(strategy: Strategy) -> None:
    if strategy.uninitialised:
        raise ConfigurationError(
            f"{sorted(strategy.uninitialised)[:5]} came on the meta device, and nothing gives them values. "
            "Set them in a reset_parameters method of the layer that holds them, or load them with ckpt_path."
        )


def _log_hyperparameters(trainer: Trainer) -> None:
    if not trainer.is_global_zero or not trainer.enable_autolog_hparams:
        return
    owners: list[HasHyperparameters | None] = [trainer.datamodule, trainer.lightning_module]
    logged = [owner.hparams_initial for owner in owners if owner is not None and owner.logs_hparams]
    for logger in trainer.loggers:
        if logged:
            logger.log_hyperparams({name: value for hparams in logged for name, value in hparams.items()})
        if hasattr(logger, "log_graph"):
            logger.log_graph(trainer.lightning_module)
        logger.save()


def _finalize_loggers(trainer: Trainer, status: str) -> None:
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.finalize(status)
