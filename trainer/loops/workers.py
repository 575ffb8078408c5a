"""A run in forked or spawned workers, as from a notebook, and bringing its outcome back to this process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from fulmen.checkpoints.frozen import base_of, left_out_of
from fulmen.checkpoints.safe_types import from_safe_types, to_safe_types
from fulmen.checkpoints.store import store_of
from fulmen.checks.signatures import with_stage
from fulmen.loggers.base import FolderLogger
from fulmen.loggers.runs import RunLogger
from fulmen.loops import snapshot
from fulmen.loops.call import CallArguments
from fulmen.loops.find_last import resolve_last
from fulmen.loops.parts import Session
from fulmen.loops.session import open_session
from fulmen.progress import Progress
from fulmen.strategies.comm import launch, signals
from fulmen.strategies.common import rng
from fulmen.strategies.common.names import load_module_state
from fulmen.strategies.processes import prepare_worker

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


def run_in_workers(trainer: Trainer, call: CallArguments, loop: Callable[[Session], Any]) -> Any:
    """Weights, counters, metrics and callback state come back. Other attributes that the workers set do not."""
    for callback in trainer.callbacks:
        callback._attach(trainer, trainer.lightning_module)
    resolve_last(trainer, call)
    for logger in trainer.loggers:
        if isinstance(logger, FolderLogger):
            logger.adopt_version(logger.version)  # It is chosen here, so that this process knows the folder too.
        elif isinstance(logger, RunLogger):
            _ = logger.version  # Likewise, if it comes from the service.
    work = partial(_work, trainer, call, loop, rng.capture())
    strategy = trainer.strategy
    result, outcome = launch.run_in_workers(
        work, strategy.hardware, str(strategy.worker_start_method), call.name == "fit"
    )
    if outcome is None:  # A signal has ended the run.
        code, path = result
        if path is not None:
            saved = store_of(strategy).open_checkpoint(path, call.weights_only, "whole")
            _load_outcome(trainer, {"checkpoint": saved})
        trainer.state.status = "interrupted"
        raise signals.Interrupted(128 + signals.received if signals.received else code, path)
    if outcome:  # On another node than the first, the parent gets the result alone.
        _load_outcome(trainer, from_safe_types(*outcome))
    return result


def _work(trainer: Trainer, call: CallArguments, loop: Callable[[Session], Any], random_state: Any) -> tuple[Any, Any]:
    """In a worker. Returns the result and the outcome: None after a signal, and empty on all ranks but the first."""
    prepare_worker(trainer.strategy, random_state)
    try:
        with open_session(trainer, call) as session:
            result = loop(session)
    except signals.Interrupted as interruption:
        return (interruption.code, interruption.path), None
    saved = snapshot.build(trainer, weights_only=False)
    if not trainer.is_global_zero:  # Only rank 0 has the whole checkpoint.
        return result, ()
    outcome = to_safe_types(
        {
            "checkpoint": saved,
            "published": vars(trainer.published),
            "attributes": {
                name: getattr(trainer, name) for name in ("should_stop", "batch_counts", "_loaded_ckpt_path")
            },
            "random": rng.capture(),
            "base": base_of(trainer.lightning_module),
        }
    )
    return result, (outcome.value, outcome.conversions)


def _load_outcome(trainer: Trainer, outcome: dict[str, Any]) -> None:
    """Make this process's Trainer and module what those of the first worker were at the end."""
    module = trainer.lightning_module
    saved = outcome["checkpoint"]
    module.trainer = trainer
    module.configure_model()
    if saved["state_dict"].keys() - trainer.strategy.module_state().keys():  # `setup` builds some layers.
        for owner in (trainer.datamodule, module):
            if owner is not None:
                with_stage(owner.setup)(trainer.state.fn)
    if trainer.strategy.precision.weight_dtype is not None:
        module.to(trainer.strategy.precision.weight_dtype)
    load_module_state(module, saved["state_dict"], strict=False)
    base_of(module).update(outcome.get("base", dict.fromkeys(saved["state_dict"]) | left_out_of(saved)))
    snapshot.load_callbacks(trainer.callbacks, saved)
    trainer.progress = Progress(**saved["fulmen"].pop("progress"))
    trainer.resume_state = saved["fulmen"]
    trainer.optimizers_of_workers = {key: saved[key] for key in ("optimizer_states", "lr_schedulers")}
    trainer.state.status = "finished"
    vars(trainer.published).update(outcome.get("published", {}))
    vars(trainer).update(outcome.get("attributes", {}))
    if "random" in outcome:
        rng.restore(outcome["random"])
