"""Reading the arguments of fit, validate, test and predict, before any process is started."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fulmen.checkpoints.io import PathLike
from fulmen.checks.call import as_parts, check_datamodule, check_not_running, check_restore, check_type
from fulmen.checks.defaults import with_module_callbacks
from fulmen.checks.findings import Finding, enforce
from fulmen.checks.hooks import check_hooks
from fulmen.datamodule import DataModule
from fulmen.module import Module
from fulmen.strategies.common.torch_private import unwrap_compiled
from fulmen.utilities import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

DEFAULT_EPOCHS = 1000


@dataclass
class CallArguments:
    #: "fit", "validate", "test" or "predict".
    name: str
    module: Module
    #: None if none was passed. The Trainer then keeps that of an earlier call.
    datamodule: DataModule | None
    #: The loaders that were passed, by stage.
    loaders: dict[str, Any]
    ckpt_path: PathLike | None
    weights_only: bool | None
    #: If the module came through `torch.compile`, a function that compiles its steps likewise.
    compiler: Callable[..., Any] | None
    #: The parts of the checkpoint that are restored, if not all.
    restore: list[str] | None
    #: Whether `ckpt_path` was verified when it was chosen.
    is_verified: bool = False
    #: It is one of `Trainer.check`'s, which loads just the checkpoint that it is given.
    is_trial: bool = False


def read_call(
    trainer: Trainer,
    name: str,
    model: Any,
    loaders: dict[str, Any],
    datamodule: Any,
    ckpt_path: PathLike | None,
    weights_only: bool | None,
    restore: Any = None,
) -> CallArguments:
    """Check the arguments and fill in what they leave out. This changes nothing on the Trainer."""
    enforce(check_not_running(name, None if trainer._session is None else trainer.state.fn))
    if ckpt_path is None:
        ckpt_path = trainer._assigned_ckpt_path
    if model is None and name != "fit" and trainer.lightning_module is not None:
        model = trainer.lightning_module
        if ckpt_path is None:
            ckpt_path = "best"
            rank_zero_info(f"{name} got no module, so it uses the best checkpoint of the last fit.")
    module, compiler = unwrap_compiled(model)
    first_stage = next(iter(loaders))
    # A DataModule may be passed as the first loader. One of Lightning's counts too, so that the check refuses it.
    if datamodule is None and hasattr(loaders[first_stage], "prepare_data_per_node"):
        datamodule = loaders[first_stage]
        loaders = {**loaders, first_stage: None}
    if isinstance(restore, Iterator):  # It is read twice.
        restore = list(restore)
    enforce(check_type("model", module, Module))
    enforce(check_datamodule(name, datamodule, loaders.values()))
    enforce(check_restore(restore, ckpt_path))
    parts = None if restore is None else as_parts(restore)
    return CallArguments(name, module, datamodule, loaders, ckpt_path, weights_only, compiler, parts)


def attach(trainer: Trainer, call: CallArguments, handle: Callable[[Iterator[Finding]], None] = enforce) -> None:
    """Give the Trainer the call's module, its DataModule and the module's callbacks, and check their hooks."""
    trainer.state.fn = call.name
    trainer._assigned_ckpt_path = None
    trainer.lightning_module = trainer.strategy.module = call.module
    if call.datamodule is not None:
        trainer.datamodule = call.datamodule
    earlier = trainer.checkpoint_callback
    trainer.callbacks = with_module_callbacks(trainer.callbacks, call.module)
    if call.ckpt_path == "best" and earlier is not None and earlier not in trainer.callbacks:
        call.ckpt_path = earlier.best_model_path or "best"  # Its replacement has saved nothing.
    handle(check_hooks(trainer))
    for stage in call.loaders:
        trainer.loaders.pop(stage, None)
        trainer.batch_counts.pop(stage, None)
    if call.name == "fit":
        _prepare_fit(trainer)


def _prepare_fit(trainer: Trainer) -> None:
    trainer.should_stop = False
    trainer.has_diverged = False
    trainer.optimizers_of_workers = {}
    # Without a checkpoint, another fit goes on counting but begins with a whole epoch.
    if trainer.progress.batches_done:
        trainer.progress.next_epoch()
    if trainer.max_epochs is not None:
        return
    if trainer.max_steps != -1 or trainer.max_seconds != math.inf:
        trainer.max_epochs = -1
    else:
        trainer.max_epochs = DEFAULT_EPOCHS
        rank_zero_warn(f"No limit was set, so training ends after {DEFAULT_EPOCHS} epochs. max_epochs=-1 lifts it.")
