"""What comes before and after the loop, in fit, validate, test and predict alike."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from fulmen import checkpoint, checks, randomness
from fulmen.dispatch import Hooks
from fulmen.hparams import HasHyperparameters
from fulmen.loggers.base import FolderLogger
from fulmen.run import Run
from fulmen.strategies import Strategy
from fulmen.strategies.batchnorm import synchronized_batchnorm
from fulmen.strategies.errors import ConfigurationError

if TYPE_CHECKING:
    from fulmen.request import Request
    from fulmen.trainer import Trainer

#: The stage whose data each entry point needs.
_MAIN_STAGE = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}


@contextmanager
def running(trainer: Trainer, request: Request) -> Iterator[Run]:
    """Set everything up, hand the run to the loop, and tear everything down, after a failure too."""
    module, strategy, name = trainer.lightning_module, trainer.strategy, request.name
    # A callback may run a second Trainer on the module in the middle of the first one's run.
    outer_trainer = module._trainer if module._trainer and module._trainer.run else trainer
    module.trainer = trainer
    trainer.state.status, trainer.state.stage = "running", "train" if name == "fit" else name
    if trainer.datamodule is not None:
        trainer.datamodule.trainer = trainer
    run = trainer.run = Run(trainer, request.loaders, request.compiler)
    try:
        run.data.require(_MAIN_STAGE[name])
        strategy.connect()
        rank_zero_only.rank = trainer.global_rank if strategy.group.size > 1 else rank_zero_only.rank  # type: ignore[attr-defined]
        _share_log_versions(trainer)
        _set_up_data_and_module(run, name)
        saved = checkpoint.find_and_load(trainer, request.ckpt_path, request.weights_only)
        if saved is not None:
            module.on_load_checkpoint(saved)  # before the module is placed, for it may build layers
        trainer.published.clear_values()
        with _placed(run):
            if saved is not None:
                checkpoint.restore_module_and_callbacks(run, saved)
            _require_initialised(strategy)
            if name == "fit":
                run.prepare_training()
                run.hooks.call("on_fit_start")
            _log_hyperparameters(trainer)
            if saved is not None:
                checkpoint.restore_training(run, saved)
            del saved
            module.zero_grad()
            yield run
        if name == "fit":
            run.hooks.call("on_fit_end")
        _call_with_datamodule(run, "teardown", name)
        _finalize_loggers(trainer, "success")
        # Rank 0's files are whole before any rank goes on to read them.
        strategy.group.gather(None, f"the end of {name}")
        trainer.state.status = "finished"
    except BaseException as exception:
        trainer.state.status = "interrupted"
        strategy.teardown(failed=True)
        if trainer.datamodule is not None:
            trainer.datamodule.on_exception(exception)
        run.hooks.call("on_exception", exception)
        _finalize_loggers(trainer, "failed")
        raise
    finally:
        trainer.run = trainer.state.stage = None
        module.trainer = outer_trainer
        for callback in trainer.callbacks:  # or a copy of a callback would drag the module along
            for method in ("log", "log_dict"):
                vars(callback).pop(method, None)


def _set_up_data_and_module(run: Run, stage: str) -> None:
    trainer, module = run.trainer, run.module
    for callback in trainer.callbacks:
        callback.log, callback.log_dict = module.log, module.log_dict
    for owner in (trainer.datamodule, module):
        if owner is not None and (trainer.local_rank if owner.prepare_data_per_node else trainer.global_rank) == 0:
            # Only one process gets here, so its draws must not set it apart from the others.
            with randomness.isolated() if trainer.world_size > 1 else ExitStack():
                owner.prepare_data()
    run.strategy.group.gather(None, "prepare_data")
    _call_with_datamodule(run, "setup", stage)
    with run.strategy.building():
        module.configure_model()
    module.trainer = trainer  # for Modules that were built just now
    run.hooks = Hooks(run)  # and for callbacks that were added
    checks.check_stored_state(trainer)


def _call_with_datamodule(run: Run, hook: str, stage: str) -> None:
    if run.trainer.datamodule is not None:
        getattr(run.trainer.datamodule, hook)(stage)
    run.hooks.call(hook, stage)


@contextmanager
def _placed(run: Run) -> Iterator[None]:
    """The module is on its device, and each rank draws its own random numbers."""
    trainer, strategy = run.trainer, run.strategy
    shared_random_state = randomness.is_shared(strategy.group, strategy.device)
    strategy.setup_module(run.module)
    run.is_placed = True
    randomness.separate_ranks(strategy.group, strategy.device)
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
    if trainer.state.fn == "fit":
        trainer.resume_state = checkpoint.resume_state(run)
    if shared_random_state:
        randomness.rejoin_ranks(strategy.group, strategy.device)
    strategy.teardown(failed=False)
    run.is_placed = False


def _require_initialised(strategy: Strategy) -> None:
    if strategy.uninitialised:
        raise ConfigurationError(
            f"{sorted(strategy.uninitialised)[:5]} came on the meta device, and nothing gives them values. "
            "Set them in a reset_parameters method of the layer that holds them, or load them with ckpt_path."
        )


def _share_log_versions(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, FolderLogger):
            logger.version = trainer.strategy.broadcast(logger.version if trainer.is_global_zero else None)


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
    for logger in trainer.loggers if trainer.is_global_zero else []:
        logger.finalize(status)
