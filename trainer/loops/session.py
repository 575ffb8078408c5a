"""What comes before and after the loop, in fit, validate, test and predict alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only
from torch.optim import SGD

from fulmen.checkpoints import frozen
from fulmen.checkpoints.saver import BackgroundSaver
from fulmen.checks.call import CHECKPOINT_PARTS
from fulmen.checks.findings import enforce
from fulmen.checks.gradients import check_sharded_gradients
from fulmen.checks.hooks import check_stored_state
from fulmen.checks.signatures import with_stage
from fulmen.checks.training import check_automatic
from fulmen.data import seeding
from fulmen.loggers.base import start_loggers
from fulmen.loops import resume, snapshot
from fulmen.loops.call import CallArguments
from fulmen.loops.data_sources import DataSources
from fulmen.loops.find_last import resolve_last
from fulmen.loops.hooks import Hooks
from fulmen.loops.logs import finalize_loggers, log_hyperparameters, resume_logs
from fulmen.loops.out_of_memory import note_if_out_of_memory
from fulmen.loops.parts import Lifecycle, Session
from fulmen.loops.profiler import Timing
from fulmen.loops.resume_state import ResumeState
from fulmen.loops.schedulers import Schedulers
from fulmen.loops.stop import StopControl, exit_if_signalled
from fulmen.metrics.recorder import Metrics
from fulmen.optim.config import read_configuration
from fulmen.optim.idle import explain_missing_graph
from fulmen.optim.nonfinite import NonFiniteError, NonFiniteGuard
from fulmen.optim.updater import Updater
from fulmen.strategies import Strategy
from fulmen.strategies.comm import signals
from fulmen.strategies.comm.watchdog import watching
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.fit_setup import FitSetup
from fulmen.strategies.engine.batchnorm import synchronized_batchnorm
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

#: The stage whose data each entry point needs.
_MAIN_STAGE = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}


@contextmanager
def open_session(trainer: Trainer, call: CallArguments) -> Iterator[Session]:
    """Set everything up for the loop, and tear everything down afterwards, after a failure too."""
    module, name = trainer.lightning_module, trainer.state.fn
    # A callback may run a second Trainer on the module in the middle of the first one's run.
    outer_trainer = module._trainer if module._trainer and module._trainer._session else trainer
    module.trainer = trainer
    trainer.state.status = "running"
    trainer.state.stage = "train" if name == "fit" else name
    if trainer.datamodule is not None:
        trainer.datamodule.trainer = trainer
    session = trainer._session = build_session(trainer, call.loaders, call.compiler)
    try:
        session.data.require(_MAIN_STAGE[name])
        _connect(trainer, call)
        with session.profiler.recording(trainer, name):
            with watching(trainer.strategy.mesh.world):  # No timeout applies here, or to the last hooks.
                _prepare_data(session)
            with _watched(session):
                _set_up_module(session, name)
                checkpoint = snapshot.load(trainer, call)
                trainer.published.clear_values()
                with _placed(session):
                    _restore_and_prepare(session, call, checkpoint)
                    del checkpoint  # It would stay in memory for the whole run otherwise.
                    with _training(session) if name == "fit" else nullcontext():
                        yield session
            with watching(trainer.strategy.mesh.world):
                _finish(session, name)
    except BaseException as exception:
        _fail(session, name, exception)
        raise
    finally:
        session.data.close()
        session.hooks.detach_log()
        trainer._session = None
        trainer.state.stage = None
        module.trainer = outer_trainer


def dry_session(trainer: Trainer) -> Session:
    """A session in which step.py's steps can run on tensors without values, as the planner's do.

    The Trainer's module counts as placed, and gets its optimizers. No loss is checked, no scheduler steps, and there
    is nothing to tear down.
    """
    session = trainer._session = build_session(trainer, {}, None, is_dry=True)
    session.lifecycle.is_placed = True
    set_up_optimizers(session)
    return session


def build_session(
    trainer: Trainer, loaders: dict[str, Any], compiler: Callable[..., Any] | None, is_dry: bool = False
) -> Session:
    module, strategy, progress = trainer.lightning_module, trainer.strategy, trainer.progress
    profiler = Timing(trainer.profiler)
    metrics = Metrics(module, strategy, progress, trainer.published)
    hooks = Hooks(trainer, metrics, profiler)
    data = (DataSources if is_dry else _kind_of_sources(trainer))(trainer, loaders, metrics)
    guard = NonFiniteGuard(module, strategy, progress)
    return Session(
        trainer=trainer,
        module=module,
        strategy=strategy,
        progress=progress,
        hooks=hooks,
        data=data,
        metrics=metrics,
        updater=Updater(strategy, hooks, None if is_dry else guard, progress, profiler.timed),
        guard=guard,
        schedulers=Schedulers(trainer, enabled=not is_dry),
        stop=StopControl(trainer, data),
        resume=ResumeState(module, strategy),
        profiler=profiler,
        lifecycle=Lifecycle(),
        compiler=compiler,
    )


def _kind_of_sources(trainer: Trainer) -> type[DataSources]:
    if trainer.global_batch_size is None:
        return DataSources
    from fulmen.loops.global_batch import GlobalBatchSources

    return GlobalBatchSources


# The steps of `open_session`, in order


def _connect(trainer: Trainer, call: CallArguments) -> None:
    """Start or join the processes, and let them agree on the checkpoint and the log folder."""
    trainer.strategy.connect()
    if trainer.strategy.mesh.world.size > 1:
        rank_zero_only.rank = trainer.global_rank  # type: ignore[attr-defined]
    if not call.is_trial:
        resolve_last(trainer, call)
    start_loggers(trainer.loggers, trainer.strategy)


def _prepare_data(session: Session) -> None:
    trainer = session.trainer
    session.hooks.attach_log()
    for owner in (trainer.datamodule, session.module):
        if owner is None:
            continue
        rank = trainer.local_rank if owner.prepare_data_per_node else trainer.global_rank
        if rank == 0:
            # Only one process gets here, so its draws must not set it apart from the others.
            with rng.isolated() if trainer.world_size > 1 or session.data.seeds_by_place else nullcontext():
                owner.prepare_data()
    session.strategy.mesh.world.gather(None, "prepare_data")


def _watched(session: Session) -> AbstractContextManager[None]:
    """The run is ended as stuck if no batch begins within the timeout."""

    def position() -> tuple[int, int]:
        return session.progress.total_batches, session.metrics.batch_number

    timeout = session.strategy.timeout
    return watching(session.strategy.mesh.world, None if timeout is None else timeout.total_seconds(), position)


def _set_up_module(session: Session, stage: str) -> None:
    _call_with_datamodule(session, "setup", stage)
    with session.strategy.building():
        session.module.configure_model()
    # Those two hooks may have built further Modules, and added callbacks, hooks and loaders.
    session.module.trainer = session.trainer
    session.hooks.collect()
    session.hooks.attach_log()
    session.data.update_has_validation()
    enforce(check_stored_state(session.trainer))


@contextmanager
def _placed(session: Session) -> Iterator[None]:
    """The module is on its device, and ranks with different data draw different random numbers."""
    trainer, strategy = session.trainer, session.strategy
    shared_random_state = seeding.is_shared(strategy.mesh.data, strategy.device)
    strategy.setup_module(session.module)
    session.lifecycle.is_placed = True
    seeding.separate_ranks(strategy.mesh.data, strategy.device)
    with ExitStack() as stack:
        if trainer.sync_batchnorm and trainer.world_size > 1:
            stack.enter_context(synchronized_batchnorm(session.module))
        if trainer.detect_anomaly:
            stack.enter_context(torch.autograd.set_detect_anomaly(True))
        stack.enter_context(torch.enable_grad())
        yield
    strategy.sync_weights()
    strategy.weight_replicas.check()
    if shared_random_state:
        seeding.rejoin_ranks(strategy.mesh.data, strategy.device)
    strategy.teardown(failed=False)
    session.lifecycle.is_placed = False


def _restore_and_prepare(session: Session, call: CallArguments, checkpoint: dict[str, Any] | None) -> None:
    """Load the weights into the placed module. For a fit, build the optimizers and load the training state too."""
    parts = CHECKPOINT_PARTS if call.restore is None else call.restore
    if not session.trainer.save_frozen_weights:
        frozen.remember_base(session.module, session.strategy.module_state(), session.strategy.mesh.world)
    if checkpoint is not None:
        snapshot.restore_module_and_callbacks(session, checkpoint, parts)
    _require_initialised(session.strategy)
    if call.name == "fit":
        session.resume.begin_fit(is_resumed=checkpoint is not None and "progress" in parts)
        set_up_optimizers(session)
        session.hooks.call("on_fit_start")
    log_hyperparameters(session.trainer)
    session.module.zero_grad()
    if call.name == "fit" and checkpoint is not None:
        snapshot.restore_training(session, checkpoint, parts)
        if "progress" in parts:
            resume_logs(session.trainer)
    session.strategy.sync_weights()


def _require_initialised(strategy: Strategy) -> None:
    if strategy.uninitialised:
        raise ConfigurationError(
            f"{sorted(strategy.uninitialised)[:5]} came on the meta device, and nothing gives them values. "
            "Set them in a reset_parameters method of the layer that holds them, or load them with ckpt_path."
        )


def set_up_optimizers(session: Session, again: bool = False) -> None:
    """With `again`, new optimizers take the place of those that the strategy has been set up with."""
    trainer, module = session.trainer, session.module
    fit = FitSetup(trainer, partial(_module_optimizers, session), partial(_training_loader, session))
    trainer.optimizers, trainer.lr_scheduler_configs = read_configuration(session.strategy.build_optimizers(fit))
    if module.automatic_optimization:
        enforce(check_automatic(trainer))
    enforce(check_sharded_gradients(trainer))
    if not again:
        session.resume.record_initial_settings(trainer.optimizers)
        session.strategy.setup_optimizers(trainer.optimizers, not module.automatic_optimization)
    session.hooks.refresh_from_trainer()
    session.data.update_has_validation()


def _module_optimizers(session: Session) -> tuple[list[Any], list[Any]]:
    returned = session.module.configure_optimizers()
    if returned is None or (not session.module.automatic_optimization and returned in ([], (), ([], []))):
        rank_zero_warn(f"configure_optimizers returned {returned}, so no optimizer will change the weights.")
        returned = SGD([{"params": []}])
    return read_configuration(returned, session.module.configure_optimizers)


def _training_loader(session: Session) -> Any:
    if "train" not in session.trainer.batch_counts:
        session.data.training()
    return session.trainer.train_dataloader


@contextmanager
def _training(session: Session) -> Iterator[None]:
    """Signals are noted, and saves may go on in the background. Whatever happens, they finish before this does."""
    trainer, lifecycle = session.trainer, session.lifecycle
    judges = [callback.reason_to_skip for callback in trainer.callbacks if hasattr(callback, "reason_to_skip")]
    session.guard.start(trainer.skip_nonfinite, [partial(judge, trainer) for judge in judges])
    lifecycle.is_training = True
    with signals.listening(), _saving_in_background(session) if trainer.save_in_background else nullcontext():
        noting = frozen.noting_trained(session.module) if trainer.save_frozen_weights else nullcontext()
        with noting, explaining_faults(session):
            yield
        exit_if_signalled(trainer, lifecycle.saver)
    trainer.resume_state = resume.with_all_ranks(resume.capture_at_end(session), session.strategy.mesh.data)
    lifecycle.is_training = False


@contextmanager
def explaining_faults(session: Session) -> Iterator[None]:
    try:
        yield
    except NonFiniteError as error:
        if session.guard.faulty_step is not None:  # All ranks are here, and the module is still placed.
            from fulmen.checks.faults.report import add_diagnosis

            add_diagnosis(session, error, session.guard.faulty_step)
        raise
    except RuntimeError as error:
        explain_missing_graph(session.module, error)
        raise
    session.guard.end_fit()


@contextmanager
def _saving_in_background(session: Session) -> Iterator[None]:
    saver = session.lifecycle.saver = BackgroundSaver(session.strategy.mesh.world)
    try:
        yield
        saver.wait()
    finally:
        session.lifecycle.saver = None
        saver.close()


def _finish(session: Session, name: str) -> None:
    if name == "fit":
        session.hooks.call("on_fit_end")
    _call_with_datamodule(session, "teardown", name)
    session.strategy.plugins.teardown()
    finalize_loggers(session.trainer, "success")
    # Rank 0's files are whole before any rank goes on to read them.
    session.strategy.mesh.world.gather(None, f"the end of {name}")
    session.trainer.state.status = "finished"


def _fail(session: Session, name: str, exception: BaseException) -> None:
    """Nothing here may communicate: the other ranks may be anywhere, or gone."""
    trainer, strategy = session.trainer, session.strategy
    trainer.state.status = "interrupted"
    strategy.is_filler_batch = False
    strategy.mesh.data.on_next_collective = None  # The failed step's filler vote must not be cast any more.
    if name == "fit":
        trainer.has_diverged = isinstance(exception, NonFiniteError)
        note_if_out_of_memory(exception)
    try:
        if trainer.datamodule is not None:
            trainer.datamodule.on_exception(exception)
        session.hooks.call("on_exception", exception)
    finally:
        if session.lifecycle.is_training:
            trainer.resume_state = {}
            with suppress(Exception):  # The device or the loader may be what has failed. A resume then warns.
                trainer.resume_state = resume.capture_at_end(session)
        strategy.teardown(failed=True)
        finalize_loggers(trainer, "failed")
        with suppress(RuntimeError):  # A device that has failed would raise again, and hide the cause.
            session.metrics.abandon()
        strategy.plugins.teardown()


def _call_with_datamodule(session: Session, hook: str, stage: str) -> None:
    if session.trainer.datamodule is not None:
        with_stage(getattr(session.trainer.datamodule, hook))(stage)
    session.hooks.call(hook, stage)
