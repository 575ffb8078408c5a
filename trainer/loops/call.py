"""Reading the arguments of fit, validate, test and predict, and checking them before any process is started."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fulmen.checkpoints.io import PathLike
from fulmen.checks.absent import from_lightning
from fulmen.checks.defaults import with_module_callbacks
from fulmen.checks.findings import enforce
from fulmen.checks.hooks import check_hooks
from fulmen.datamodule import DataModule
from fulmen.loops.snapshot import PARTS
from fulmen.module import Module
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.torch_private import unwrap_compiled
from fulmen.utilities import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_DEFAULT_EPOCHS = 1000


@dataclass
class CallArguments:
    #: "fit", "validate", "test" or "predict".
    name: str
    #: The loaders that were passed, by stage.
    loaders: dict[str, Any]
    ckpt_path: PathLike | None
    weights_only: bool | None
    #: If the module came through `torch.compile`, a function that compiles its steps likewise.
    compiler: Callable[..., Any] | None
    #: The parts of the checkpoint that are restored, if not all.
    restore: list[str] | None = None


def make_request(
    trainer: Trainer,
    name: str,
    model: Any,
    loaders: dict[str, Any],
    datamodule: Any,
    ckpt_path: PathLike | None,
    weights_only: bool | None,
) -> CallArguments:
    """Give the Trainer its module, its DataModule and the module's callbacks."""
    if trainer.run is not None:
        raise ConfigurationError(f"{name} was called inside {trainer.state.fn}. Use a second Trainer for it.")
    if model is None and name != "fit" and trainer.lightning_module is not None:
        model = trainer.lightning_module
        if ckpt_path is None:
            ckpt_path = "best"
            rank_zero_info(f"{name} got no module, so it uses the best checkpoint of the last fit.")
    module, compiler = unwrap_compiled(model)
    require_type("model", module, Module)
    first_stage = next(iter(loaders))
    # A DataModule may stand in the first loader's place. One of Lightning's counts too, to be refused below.
    if datamodule is None and hasattr(loaders[first_stage], "prepare_data_per_node"):
        datamodule, loaders = loaders[first_stage], {**loaders, first_stage: None}
    if datamodule is None:
        datamodule = trainer.datamodule
    else:
        require_type("datamodule", datamodule, DataModule)
        if any(loader is not None for loader in loaders.values()):
            raise ConfigurationError(f"{name} got both loaders and a DataModule. Pass one or the other.")

    trainer.lightning_module = trainer.strategy.module = module
    trainer.datamodule, trainer.state.fn = datamodule, name
    earlier = trainer.checkpoint_callback
    trainer.callbacks = with_module_callbacks(trainer.callbacks, module)
    if ckpt_path == "best" and earlier is not None and earlier not in trainer.callbacks:
        ckpt_path = earlier.best_model_path or ckpt_path  # its replacement has saved nothing
    enforce(check_hooks(trainer))
    for stage in loaders:
        trainer.loaders.pop(stage, None)
        trainer.batch_counts.pop(stage, None)
    if name == "fit":
        _prepare_fit(trainer)
    return CallArguments(name, loaders, ckpt_path, weights_only, compiler)


def parts_to_restore(restore: Any, ckpt_path: PathLike | None) -> list[str] | None:
    if restore is None:
        return None
    if ckpt_path is None:
        raise ConfigurationError(f"restore={restore!r} names parts of a checkpoint. Give ckpt_path too.")
    parts = list(restore) if isinstance(restore, Iterable) and not isinstance(restore, str) else [restore]
    for part in parts:
        require_choice("restore", part, PARTS)
    return parts


def require_type(what: str, value: Any, base: type) -> None:
    if not isinstance(value, base):
        found = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        raise ConfigurationError(
            f"The {what} is {found}. Give an instance of a subclass of fulmen.{base.__name__}"
            f"{from_lightning(value)}."
        )


def _prepare_fit(trainer: Trainer) -> None:
    trainer.should_stop, trainer.optimizers_of_workers, trainer.has_diverged = False, {}, False
    # Without a checkpoint, another fit goes on counting but begins with a whole epoch.
    if trainer.progress.batches_done:
        trainer.progress.next_epoch()
    if trainer.max_epochs is None:
        has_limit = trainer.max_steps != -1 or trainer.max_seconds != float("inf")
        trainer.max_epochs = -1 if has_limit else _DEFAULT_EPOCHS
        if not has_limit:
            rank_zero_warn(
                f"No limit was set, so training ends after {_DEFAULT_EPOCHS} epochs. max_epochs=-1 lifts it."
            )
