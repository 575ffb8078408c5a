"""Every hook that a Module or a DataModule may override. docs/hooks.md gives their order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.tree import move_to_device


class DataHooks:
    """The hooks that a Module and a DataModule share. Where both define a loader or a transfer, the DataModule wins."""

    #: Whether `prepare_data` runs on one process of each node, or on one process of the whole run.
    prepare_data_per_node: bool = True
    #: Needless: a rank may always be without batches.
    allow_zero_length_dataloader_with_multiple_devices: bool = False

    def prepare_data(self) -> None:
        """Download or write data. Runs on one process while the others wait, so do not assign attributes here."""

    def setup(self, stage: str) -> None:
        """On every process, when "fit", "validate", "test" or "predict" begins."""

    def teardown(self, stage: str) -> None:
        """On every process, when that stage has ended."""

    def train_dataloader(self) -> Any:
        """A loader, or a list or dict of loaders whose batches come together."""
        raise NotImplementedError

    def val_dataloader(self) -> Any:
        """A loader, or a list or dict of loaders that run one after another."""
        raise NotImplementedError

    def test_dataloader(self) -> Any:
        """A loader, or a list or dict of loaders that run one after another."""
        raise NotImplementedError

    def predict_dataloader(self) -> Any:
        """A loader, or a list or dict of loaders that run one after another."""
        raise NotImplementedError

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch before it moves to the device."""
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Move a batch. Containers, dataclasses and anything with a `to` method need no override."""
        return move_to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Change a batch on the device."""
        return batch


class ModuleHooks(DataHooks, nn.Module):
    """The hooks of a Module. A callback's hook of the same name runs first."""

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`. Return the mean loss, a dict with "loss" and maybe "num_items", or None."""
        raise NotImplementedError

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and `dataloader_idx` if there are several loaders."""

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the same as `validation_step`."""

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the same as `validation_step`. By default it calls the module on the batch."""
        return self(args[0] if args else kwargs["batch"])

    def configure_model(self) -> None:
        """Build layers here instead of in `__init__`. It is called for every stage, so build them only once."""

    def configure_optimizers(self) -> Any:
        """Return the optimizers and their schedulers, in any of Lightning's forms."""
        raise NotImplementedError

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        """Callbacks that this module needs. They replace the Trainer's callbacks of the same type."""
        return []

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass."""
        loss.backward(*args, **kwargs)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Clear the gradients."""
        optimizer.zero_grad()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """Step the optimizer. The closure runs `training_step` and the backward pass, and must be called."""
        optimizer.step(closure=optimizer_closure)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip the gradients, given the Trainer's two settings."""
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)  # type: ignore[operator]

    def lr_scheduler_step(self, scheduler: Any, metric: Any | None) -> None:
        """Step a scheduler. `metric` is the monitored score of a plateau scheduler."""
        if metric is None:
            scheduler.step()
        else:
            scheduler.step(metric)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Before a checkpoint is written. Changes to it are saved."""

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Before the weights of a checkpoint are loaded."""

    def on_fit_start(self) -> None:
        """After the optimizers are built."""

    def on_fit_end(self) -> None:
        """After `on_train_end`."""

    def on_train_start(self) -> None:
        """After the sanity check, before the first epoch."""

    def on_train_end(self) -> None:
        """After the last epoch."""

    def on_train_epoch_start(self) -> None:
        """Before an epoch's first batch is loaded."""

    def on_train_epoch_end(self) -> None:
        """After an epoch's last batch and its validation."""

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        """Before `training_step`. Return -1 to skip the rest of the epoch."""

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """After the optimizer and the schedulers have stepped. Gradients still exist."""

    def on_before_zero_grad(self, optimizer: Optimizer) -> None:
        """Before the gradients of the last update are cleared."""

    def on_before_backward(self, loss: Tensor) -> None:
        """Before each backward pass."""

    def on_after_backward(self) -> None:
        """After each backward pass. Under 16-mixed the gradients are still scaled."""

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """With the gradients reduced and unscaled, before they are clipped."""

    def on_after_optimizer_step(self, optimizer: Optimizer) -> None:
        """After a step that moved the weights: not one that was skipped. `global_step` does not count it yet."""

    def on_validation_model_zero_grad(self) -> None:
        """Free the gradients before a validation pass that follows an update."""
        self.zero_grad()

    def on_validation_model_eval(self) -> None:
        """Set the layers' modes for a validation pass."""
        self.eval()

    def on_validation_model_train(self) -> None:
        """Set the layers' modes after the pass. Unless this is overridden, each gets its earlier mode back."""
        self.train()

    def on_validation_start(self) -> None:
        """When a validation pass begins."""

    def on_validation_epoch_start(self) -> None:
        """Before its first batch."""

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Before `validation_step`."""

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """After `validation_step`."""

    def on_validation_epoch_end(self) -> None:
        """After its last batch."""

    def on_validation_end(self) -> None:
        """When a validation pass has ended."""

    def on_test_model_eval(self) -> None:
        """Set the layers' modes for a test pass."""
        self.eval()

    def on_test_model_train(self) -> None:
        """Set the layers' modes after the pass. Unless this is overridden, each gets its earlier mode back."""
        self.train()

    def on_test_start(self) -> None:
        """When a test pass begins."""

    def on_test_epoch_start(self) -> None:
        """Before its first batch."""

    def on_test_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Before `test_step`."""

    def on_test_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """After `test_step`."""

    def on_test_epoch_end(self) -> None:
        """After its last batch."""

    def on_test_end(self) -> None:
        """When a test pass has ended."""

    def on_predict_model_eval(self) -> None:
        """Set the layers' modes for a prediction pass."""
        self.eval()

    def on_predict_start(self) -> None:
        """When a prediction pass begins."""

    def on_predict_epoch_start(self) -> None:
        """Before its first batch."""

    def on_predict_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Before `predict_step`."""

    def on_predict_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """After `predict_step`."""

    def on_predict_epoch_end(self) -> None:
        """After its last batch."""

    def on_predict_end(self) -> None:
        """When a prediction pass has ended."""
