"""What a strategy gets to see of a fit, for the case that its own settings describe the training."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch.optim import Optimizer


class TrainerSettings(Protocol):
    accumulate_grad_batches: int
    global_batch_size: int | None
    gradient_clip_val: float | None
    gradient_clip_algorithm: str | None

    @property
    def estimated_stepping_batches(self) -> int | float: ...


class FitSetup(NamedTuple):
    trainer: TrainerSettings
    #: Calls `configure_optimizers`, and returns its optimizers and its schedulers.
    module_optimizers: Callable[[], tuple[list[Optimizer], list[Any]]]
    #: Loads the training data, if that has not been done. It returns None while a run is only being planned.
    training_loader: Callable[[], Any]
