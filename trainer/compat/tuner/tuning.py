"""The Tuner: the two finders, as calls of their own before a run."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

from fulmen.callbacks.optional.finetuning import BaseFinetuning
from fulmen.compat.tuner.batch_size import BatchSizeFinder
from fulmen.compat.tuner.learning_rate import LearningRateFinder
from fulmen.compat.tuner.sweep import LearningRateCurve
from fulmen.compat.tuner.trial import STAGES
from fulmen.datamodule import DataModule
from fulmen.loggers.null import NullLogger
from fulmen.loops.call import read_call
from fulmen.loops.parts import Session
from fulmen.module import Module
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.trainer import Trainer


class Tuner:
    """Tries a module out with a Trainer's settings, on all its processes. Call its methods on every rank.

    The Trainer, the weights and the random state stay as they were, and nothing is logged or saved.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def lr_find(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        method: str = "fit",
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> LearningRateCurve | None:
        """The loss over a growing learning rate, as LearningRateFinder measures it. None under `fast_dev_run`."""
        require_choice("method", method, ["fit"])
        finder = LearningRateFinder(min_lr, max_lr, num_training, mode, early_stop_threshold, update_attr, attr_name)
        loaders = _by_stage(method, train_dataloaders, val_dataloaders, dataloaders)
        return self._run(finder, method, model, loaders, datamodule)

    def scale_batch_size(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: DataModule | None = None,
        method: str = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> int | None:
        """The largest batch for one rank under `method`, as BatchSizeFinder finds it. None under `fast_dev_run`."""
        require_choice("method", method, STAGES)
        finder = BatchSizeFinder(mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        loaders = _by_stage(method, train_dataloaders, val_dataloaders, dataloaders)
        return self._run(finder, method, model, loaders, datamodule)

    def _run(self, finder: Any, method: str, model: Any, loaders: dict[str, Any], datamodule: DataModule | None) -> Any:
        trainer = self._trainer
        if any(isinstance(callback, type(finder)) for callback in trainer.callbacks):
            raise ConfigurationError(
                f"The Trainer has a {type(finder).__name__}, which would search again. Remove it, or just call fit."
            )
        stand_in = _stand_in_for(trainer)
        call = read_call(stand_in, method, model, loaders, datamodule, None, None)
        try:
            with rng.isolated(trainer.strategy.device):
                found = stand_in._perform(call, partial(_search, finder))
        finally:
            trainer.datamodule = stand_in.datamodule
            for owner in filter(lambda owner: owner is not None, (call.module, trainer.datamodule)):
                owner.trainer = trainer  # type: ignore[union-attr]
        finder.update_attribute(call.module, found)  # Here, because the search may have run in other processes.
        return found


def _search(finder: Any, session: Session) -> Any:
    return finder.search(session.trainer, session.module)


def _stand_in_for(trainer: Trainer) -> Trainer:
    """A Trainer with the same settings and strategy. Of the callbacks, it has those that decide what is trained."""
    stand_in = copy.copy(trainer)
    stand_in._clear_state()
    stand_in.datamodule = trainer.datamodule
    stand_in.loggers = [NullLogger()] if trainer.loggers else []
    stand_in.callbacks = [callback for callback in trainer.callbacks if isinstance(callback, BaseFinetuning)]
    if trainer.max_epochs is None:
        stand_in.max_epochs = -1
    return stand_in


def _by_stage(method: str, train: Any, validation: Any, evaluated: Any) -> dict[str, Any]:
    if method == "fit" and evaluated is None:
        return {"train": train, "validation": validation}
    if method != "fit" and train is None and validation is None:
        return {STAGES[method]: evaluated}
    wanted = "train_dataloaders and val_dataloaders" if method == "fit" else "dataloaders"
    raise ConfigurationError(f"With method={method!r}, give the data as {wanted}, or as a datamodule.")
