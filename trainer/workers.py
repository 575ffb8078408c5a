"""A run in forked or spawned workers, as from a notebook, and bringing its outcome back to this process."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from fulmen import checkpoint, randomness
from fulmen.checkpoint_io import load_checkpoint
from fulmen.dispatch import with_stage
from fulmen.last_checkpoint import resolve_last
from fulmen.lifecycle import running
from fulmen.loggers.base import FolderLogger
from fulmen.plain import Plain, revive
from fulmen.progress import Progress
from fulmen.strategies import launch, signals
from fulmen.strategies.state import load_module_state

if TYPE_CHECKING:
    from fulmen.request import Request
    from fulmen.run import Run
    from fulmen.trainer import Trainer


def run_in_workers(trainer: Trainer, request: Request, loop: Callable[[Run], Any]) -> Any:
    """Weights, counters, metrics and callback state come back. Other attributes that the workers set do not."""
    for callback in trainer.callbacks:
        callback._attach(trainer, trainer.lightning_module)
    resolve_last(trainer, request)
    for logger in trainer.loggers:
        if isinstance(logger, FolderLogger):
            logger.version = logger.version  # chosen here, so that this process knows the folder too
    work = partial(_work, trainer, request, loop, randomness.capture())
    strategy = trainer.strategy
    result, outcome = launch.run_in_workers(
        work, strategy.hardware, str(strategy.worker_start_method), request.name == "fit"
    )
    if outcome is None:  # a signal ended it
        code, path = result
        if path is not None:
            _take_over(trainer, {"checkpoint": load_checkpoint(path, weights_only=request.weights_only)})
        trainer.state.status = "interrupted"
        raise signals.Interrupted(128 + signals.received if signals.received else code, path)
    if outcome:  # on another node than the first, the parent gets the result alone
        _take_over(trainer, revive(*outcome))
    return result


def _work(trainer: Trainer, request: Request, loop: Callable[[Run], Any], random_state: Any) -> tuple[Any, Any]:
    randomness.restore(random_state)  # a spawned process has its own, and Python reseeds a forked one
    torch.cuda.manual_seed_all(torch.initial_seed())  # that state is the CPU's alone
    trainer.strategy.configure(trainer.strategy.hardware, trainer.strategy.precision)
    try:
        with running(trainer, request) as run:
            result = loop(run)
    except signals.Interrupted as interruption:
        return (interruption.code, interruption.path), None
    saved = checkpoint.build(trainer, weights_only=False)
    if not trainer.is_global_zero:  # only rank 0 has it whole
        return result, ()
    outcome = Plain(
        {
            "checkpoint": saved,
            "published": vars(trainer.published),
            "attributes": {name: getattr(trainer, name) for name in ("should_stop", "batch_counts", "ckpt_path")},
            "random": randomness.capture(),
        }
    )
    return result, (outcome.value, outcome.conversions)


def _take_over(trainer: Trainer, outcome: dict[str, Any]) -> None:
    module, saved = trainer.lightning_module, outcome["checkpoint"]
    module.trainer = trainer
    module.configure_model()
    if saved["state_dict"].keys() - trainer.strategy.module_state().keys():  # layers that `setup` builds
        for owner in (trainer.datamodule, module):
            if owner is not None:
                with_stage(owner.setup)(str(trainer.state.fn))
    if trainer.strategy.precision.weight_dtype is not None:
        module.to(trainer.strategy.precision.weight_dtype)
    load_module_state(module, saved["state_dict"], strict=False)
    checkpoint.load_callbacks(trainer.callbacks, saved)
    trainer.progress = Progress(**saved["fulmen"].pop("progress"))
    trainer.resume_state = saved["fulmen"]
    trainer.optimizers_of_workers = {key: saved[key] for key in ("optimizer_states", "lr_schedulers")}
    trainer.state.status = "finished"
    vars(trainer.published).update(outcome.get("published", {}))
    vars(trainer).update(outcome.get("attributes", {}))
    if "random" in outcome:
        randomness.restore(outcome["random"])
