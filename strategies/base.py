"""The Strategy: everything that depends on the hardware. This class runs on one device; subclasses run on several."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies import state
from fulmen.strategies.cluster import World
from fulmen.strategies.errors import ConfigurationError, require_choice
from fulmen.strategies.group import Group
from fulmen.strategies.hardware import Hardware
from fulmen.strategies.precision import Precision


class Strategy:
    """Trains on one device. `device` overrides the Trainer's `accelerator`, for a backend that it does not know."""

    #: Whether each step communicates by itself, so that a rank out of data must run a filler batch.
    steps_communicate = False
    #: How to start workers that hand their results back ("fork" or "spawn"), or None if this process takes part.
    worker_start_method: str | None = None

    def __init__(self, device: torch.device | str | None = None) -> None:
        self._fixed_device = None if device is None else torch.device(device)
        self.hardware = Hardware()
        self.precision = Precision()
        self.world = World()
        self.group = Group()
        self.device = torch.device("cpu")
        self.module = nn.Module()
        self.optimizers: list[Optimizer] = []
        self.manual = False
        self.scaler: torch.amp.GradScaler | None = None
        self._unscaled: set[Optimizer] = set()

    # Life cycle

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        """Take the Trainer's settings. Nothing is started yet."""
        if hardware.world_size > 1:
            raise ConfigurationError(
                f"{type(self).__name__} runs on one device, but {hardware.world_size} were asked for. "
                "Use devices=1, or strategy='ddp'."
            )
        self.hardware, self.precision = hardware, precision
        self.device = self._fixed_device or hardware.devices[0]

    def connect(self) -> None:
        """Start or join the processes of the run."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def setup_module(self, module: nn.Module) -> None:
        """Give the module its device and number format. Optimizers are built afterwards."""
        self.module = module
        if self.precision.weight_dtype is not None:
            module.to(self.precision.weight_dtype)
        module.to(self.device)

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool) -> None:
        """Prepare to train with `optimizers`, which under `manual` optimization the module steps itself."""
        self.optimizers, self.manual = optimizers, manual
        self.scaler = self.precision.new_scaler(self.device)
        self._unscaled.clear()

    def teardown(self, failed: bool) -> None:
        """Free the device. After a failure this must not communicate, and leaves things in place for a debugger."""
        if failed or self.device.type == "cpu":
            return
        self.module.cpu()
        for optimizer in self.optimizers:
            for values in optimizer.state.values():
                values.update({key: value.cpu() for key, value in values.items() if isinstance(value, Tensor)})

    # One training step, in order

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        """Call one of the module's `*_step` hooks."""
        if self.precision.is_plain:
            return step(*args)
        with self.precision.forward_context(self.device):
            return step(*args)

    def exchange(self, weight: float) -> float:
        """The sum of the weights that the ranks' batches have in this round."""
        return weight

    def scale_gradients(self, factor: float) -> None:
        """Multiply the gradients that have accumulated so far."""
        for optimizer in self.optimizers:
            for parameter in state.parameters_of(optimizer):
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        """Add the gradient of `scale * loss`, which `run(loss)` computes. `loss` is None if this rank has none.

        After the `last` backward pass of an update, the gradients are the mean over the ranks.
        """
        if loss is None:
            return
        if scale != 1:
            loss = loss * scale
        run(loss if self.scaler is None else self.scaler.scale(loss))

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        """A backward pass from inside a step. Afterwards the gradients are the weighted mean over the ranks."""
        mixed = self.precision.autocast_dtype is not None
        with torch.autocast(self.device.type, enabled=False) if mixed else nullcontext():
            run(loss if self.scaler is None else self.scaler.scale(loss))

    def finish_gradients(self, optimizer: Optimizer) -> None:
        """Make the gradients the true ones: reduced over the ranks and free of the loss scale. Safe to repeat."""
        if self.scaler is not None and optimizer not in self._unscaled and _has_gradients(optimizer):
            self.scaler.unscale_(optimizer)
            self._unscaled.add(optimizer)

    def clip_gradients(self, optimizer: Optimizer, limit: float, algorithm: str) -> Tensor | None:
        """Clip by "value", or by the global "norm", which is returned as it was before."""
        parameters = [parameter for parameter in state.parameters_of(optimizer) if parameter.grad is not None]
        if algorithm == "norm":
            return nn.utils.clip_grad_norm_(parameters, limit)
        if parameters:
            nn.utils.clip_grad_value_(parameters, limit)
        return None

    def optimizer_step(self, optimizer: Optimizer, **options: Any) -> bool:
        """Step, and say whether the weights moved: an overflow under 16-mixed skips the update on every rank."""
        if self.scaler is None:
            optimizer.step(**options)
            return True
        if optimizer not in self._unscaled:
            return False
        self._unscaled.remove(optimizer)
        scale = self.scaler.get_scale()
        self.scaler.step(optimizer, **options)
        self.scaler.update()
        return self.scaler.get_scale() >= scale

    def sync_buffers(self) -> None:
        """Make the buffers equal on all ranks after a batch."""

    # State out and in: whole tensors under plain names, whatever the strategy

    def module_state(self) -> dict[str, Any]:
        return state.module_state(self.module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return state.optimizer_state(self.module, optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        state.load_optimizer_state(self.module, optimizer, saved)

    # Collectives for modules and callbacks. Every rank must make the same calls in the same order.

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, by rank."""
        return self.group.gather(value, "strategy.gather")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """The value that rank `src` passed."""
        return self.group.broadcast(obj, src, "strategy.broadcast")

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. `name` appears in the error if they wait at different places."""
        self.group.gather(None, f"barrier {name!r}" if name else "a barrier")

    def reduce(self, tensor: Tensor, reduce_op: str = "mean") -> Tensor:
        """The "mean" or the "sum" of `tensor` over the ranks."""
        require_choice("reduce_op", reduce_op, ["mean", "avg", "sum"])
        total = torch.stack([part.to(tensor.device) for part in self.group.gather(tensor, "strategy.reduce")]).sum(0)
        return total if reduce_op == "sum" else total / self.group.size


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in state.parameters_of(optimizer))
