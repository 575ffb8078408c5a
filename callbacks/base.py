"""The base class of all callbacks: every hook that the Trainer calls on one."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from fulmen.strategies.common.members import with_lazy_subclasses

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor
    from torch.optim import Optimizer

    from fulmen.module import Module
    from fulmen.trainer import Trainer


class EndStep(Exception):
    """A callback's forward hook raises this to end a validation, test or prediction step, which then gives None."""


@with_lazy_subclasses("fulmen.callbacks")
class Callback:
    """Optional behaviour for a Trainer. Override the hooks you need; each runs before the module's own."""

    #: Callbacks that judge or save the finished state set this. In `on_train_epoch_end` they run after the
    #: other callbacks and after the module.
    runs_last: bool = False
    #: A built-in callback sets this if its `on_train_batch_end` may set `trainer.should_stop`, and the stop must not
    #: wait for the next step's exchange.
    may_stop_after_any_batch: bool = False
    #: A built-in callback sets this during an evaluation pass. A step is left out if all that have set it say True.
    skips_step: bool | None = None

    #: The hooks in which a built-in callback may write to weights in any way. They are watched as the user's own are.
    writes_weights_in: tuple[str, ...] = ()

    #: The module's `log` and `log_dict`, set by the Trainer while it runs.
    log: Callable[..., None]
    log_dict: Callable[..., None]

    @property
    def state_key(self) -> str:
        """The name of this callback's state in a checkpoint. Two stateful callbacks need different keys."""
        return type(self).__qualname__

    def _generate_state_key(self, **settings: Any) -> str:
        return f"{type(self).__qualname__}{settings!r}"

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this callback."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""

    def _attach(self, trainer: Trainer, pl_module: Module) -> None:
        """Before a run in workers, whose `setup` this process does not see."""

    def _while_saving(self) -> AbstractContextManager[None]:
        """The context in which a checkpoint is made. A callback that has swapped the weights puts them back in it."""
        return nullcontext()

    def _while_evaluating(self, trainer: Trainer, pl_module: Module) -> AbstractContextManager[None]:
        """The context of a whole pass, outside all its hooks and the module's `eval` and `train`."""
        return nullcontext()

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """On every process, when fit, validate, test or predict begins."""

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        """On every process, when fit, validate, test or predict has ended."""

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        """On the process that failed, before the exception travels on. Do not communicate here."""

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """Before a checkpoint is written. Changes to it are saved."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        """When a checkpoint is restored, before `load_state_dict`."""

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """After the optimizers are built."""

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        """After `on_train_end`."""

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Before the validation batches that precede training."""

    def on_sanity_check_end(self, trainer: Trainer, pl_module: Module) -> None:
        """After them."""

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        """After the sanity check, before the first epoch."""

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """After the last epoch."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Before an epoch's first batch is loaded."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """After an epoch's last batch and its validation."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int) -> None:
        """Before `training_step`, with the batch on the device."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        """After the optimizer and the schedulers have stepped. Gradients still exist."""

    def on_before_zero_grad(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        """Before the gradients of the last update are cleared."""

    def on_before_backward(self, trainer: Trainer, pl_module: Module, loss: Tensor) -> None:
        """Before each backward pass."""

    def on_after_backward(self, trainer: Trainer, pl_module: Module) -> None:
        """After each backward pass. Under 16-mixed the gradients are still scaled."""

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        """With the gradients reduced and unscaled, before they are clipped."""

    def on_after_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        """After a step that moved the weights: not one that was skipped. `global_step` does not count it yet."""

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        """When a validation pass begins."""

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Before its first batch."""

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Before `validation_step`."""

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """After `validation_step`."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """After its last batch. `callback_metrics` holds the means over all processes."""

    def on_validation_end(self, trainer: Trainer, pl_module: Module) -> None:
        """When a validation pass has ended."""

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        """When a test pass begins."""

    def on_test_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Before its first batch."""

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Before `test_step`."""

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """After `test_step`."""

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """After its last batch. `callback_metrics` holds the means over all processes."""

    def on_test_end(self, trainer: Trainer, pl_module: Module) -> None:
        """When a test pass has ended."""

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        """When a prediction pass begins."""

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        """Before its first batch."""

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Before `predict_step`."""

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """After `predict_step`."""

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        """After its last batch."""

    def on_predict_end(self, trainer: Trainer, pl_module: Module) -> None:
        """When a prediction pass has ended."""
