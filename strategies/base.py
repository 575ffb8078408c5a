"""The Strategy: everything that depends on the hardware. This class runs on one device; subclasses run on several."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.comm.cluster import World
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.comm.group import Group
from fulmen.strategies.comm.mesh import Mesh
from fulmen.strategies.common import blocks, torch_private
from fulmen.strategies.common import names as state
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown, require_choice
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.engine import meta_init
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.scaler import LossScaler, all_finite
from fulmen.strategies.engine.shards import Slicing
from fulmen.strategies.offloading.tensor import bring_back, in_memory

#: Arguments of Lightning's strategies that Fulmen's do not have, and what to use instead.
_ABSENT_ARGUMENTS = {
    **dict.fromkeys(("accelerator", "parallel_devices"), "Give accelerator and devices to the Trainer."),
    **dict.fromkeys(("mixed_precision", "precision_plugin"), "Give precision to the Trainer."),
    "cluster_environment": "SLURM and torchrun are found without one.",
    "activation_checkpointing": "Use activation_checkpointing_policy={Block}.",
    "use_orig_params": "Parameters always keep their names, shapes and identity.",
}


class Strategy:
    """Trains on one device.

    `device` overrides the Trainer's `accelerator`, for a backend that it does not know. Under every strategy,
    `activation_checkpointing_policy` names blocks that are recomputed in the backward pass: "auto" for the model's
    repeated ones, a set of classes, or a predicate.
    """

    #: How to start workers that hand their results back ("fork" or "spawn"), or None if this process takes part.
    worker_start_method: str | None = None

    #: Whether checkpoints are sharded folders rather than single files.
    saves_folders = False
    #: Whether a checkpoint's tensors must pass through memory one at a time.
    streams_checkpoints = False
    #: How long nothing may move before the run is ended as stuck.
    timeout: timedelta | None = None
    keeps_module_on_device = False
    takes_offloaded_weights = False
    #: Whether a rank without a batch must still run the training step, which may write to weights that only it holds.
    needs_fillers = False

    def __init__(
        self,
        device: torch.device | str | None = None,
        *,
        activation_checkpointing_policy: blocks.Policy | None = None,
        **unknown: Any,
    ) -> None:
        reject_unknown(type(self), unknown, _ABSENT_ARGUMENTS)
        self.activation_checkpointing_policy = activation_checkpointing_policy
        self._fixed_device = None if device is None else torch.device(device)
        self.hardware = Hardware()
        self.precision = Precision()
        self.world = World()
        self.group = Group()
        #: How this strategy divides among the ranks what a callback keeps for each parameter.
        self.slicing = Slicing()
        self.device = torch.device("cpu")
        self.module = nn.Module()
        self.optimizers: list[Optimizer] = []
        self.manual = False
        self.scaler: LossScaler | None = None
        #: Undoes, when the run ends, what the strategy did to the user's objects.
        self.cleanup = ExitStack()
        #: The tensors that came on the meta device and have no values yet.
        self.uninitialised: set[str] = set()
        #: The loss scale that the gradients carry at present.
        self.gradient_scale = 1.0
        self._unscales = True
        self._overflowed: dict[Optimizer, bool] = {}

    #: This rank is out of data, and runs another's batch only to keep in step. The loop sets it.
    is_filler_batch = False

    @property
    def mesh(self) -> Mesh:
        return Mesh(world=self.group, data=self.group)

    # Lightning's names for the place of this process

    @property
    def root_device(self) -> torch.device:
        return self.device

    @property
    def global_rank(self) -> int:
        return self.world.rank

    @property
    def local_rank(self) -> int:
        return self.world.local_rank

    @property
    def world_size(self) -> int:
        return self.world.size

    @property
    def is_global_zero(self) -> bool:
        return self.world.rank == 0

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

    def building(self) -> AbstractContextManager[None]:
        """The context in which `configure_model` runs."""
        return self.precision.default_dtype()

    def setup_module(self, module: nn.Module) -> None:
        """Give the module its memory, device and number format. Weights are loaded and optimizers built afterwards."""
        self.module, self.manual = module, False
        if not self.takes_offloaded_weights:
            bring_back(module)
        self.check_module()
        is_meta = any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
        self.uninitialised = self.materialize() if is_meta else set()
        self.place_module()
        if self.activation_checkpointing_policy:
            blocks.recompute_activations(module, self.activation_checkpointing_policy, self.cleanup)

    def check_module(self) -> None:
        if any(torch_private.is_sharded(parameter) for parameter in self.module.parameters()):
            raise ConfigurationError(
                "The module is sharded: by hand, or by an earlier Trainer because it is too large for one process. "
                "Go on with that Trainer, or build the module anew and pass ckpt_path. FSDPStrategy shards by itself."
            )

    def materialize(self) -> set[str]:
        """Initialise the tensors that are on the meta device. Returns the names of those that nothing initialises."""
        return self.give_memory(initialise=True)

    def give_memory(self, initialise: bool) -> set[str]:
        return meta_init.materialize(self.module, partial(torch.empty_like, device="cpu"), initialise)

    def place_module(self) -> None:
        self.convert(self.module)

    def convert(self, module: nn.Module) -> None:
        if self.precision.weight_dtype is not None:
            module.to(self.precision.weight_dtype)
        module.to(self.device)

    def replicated_tensors(self) -> list[Tensor]:
        """The parameters and buffers of which every rank holds a whole copy."""
        return [*self.module.parameters(), *torch_private.persistent_buffers(self.module)]

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool) -> None:
        """Prepare to train with `optimizers`, which under `manual` optimization the module steps itself."""
        self.optimizers, self.manual, self.scaler, self.gradient_scale = optimizers, manual, None, 1.0
        if self.precision.name == "16-mixed":
            self.use_loss_scaling(unscales=True)

    def use_loss_scaling(self, unscales: bool) -> None:
        self.scaler, self._unscales, self._overflowed = LossScaler(), unscales, {}

    def teardown(self, failed: bool) -> None:
        """Free the device. After a failure this must not communicate, and leaves things in place for a debugger."""
        self.cleanup.close()
        if failed or self.device.type == "cpu" or self.keeps_module_on_device:
            return
        self.module.cpu()
        for optimizer in self.optimizers:
            for values in getattr(optimizer, "state", {}).values():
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
        for gradient in self.gradients(*self.optimizers):
            gradient.mul_(factor)

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        """Add the gradient of `scale * loss`, which `run(loss)` computes. `loss` is None if this rank has none.

        After the `last` backward pass of an update, the gradients are the mean over the ranks.
        """
        if self.scaler is not None:
            loss, scale = None if loss is None else loss.float(), scale * self._begin_scaled_backward(self.scaler)
        if loss is not None:
            run(loss if scale == 1 else loss * scale)

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        """A backward pass from inside a step. Afterwards the gradients are the weighted mean over the ranks."""
        mixed = self.precision.autocast_dtype is not None
        with torch.autocast(self.device.type, enabled=False) if mixed else nullcontext():
            run(loss if self.scaler is None else loss.float() * self._begin_scaled_backward(self.scaler))

    def finish_gradients(self, optimizer: Optimizer) -> None:
        """Make the gradients the true ones: reduced over the ranks and free of the loss scale. Safe to repeat."""
        if self.scaler is None or optimizer in self._overflowed:
            return
        if self._unscales:
            self._set_gradient_scale(1.0)
        self._overflowed[optimizer] = self.group.any(not all_finite(self.gradients(optimizer)), "an optimizer step")

    def _begin_scaled_backward(self, scaler: LossScaler) -> float:
        """Gradients that are still there, perhaps another optimizer's, must have the scale of those that are added."""
        self._overflowed.clear()
        self._set_gradient_scale(scaler.get_scale())
        return self.gradient_scale

    def _set_gradient_scale(self, scale: float) -> None:
        if scale != self.gradient_scale:
            self.scale_gradients(scale / self.gradient_scale)
            self.gradient_scale = scale

    def gradients(self, *optimizers: Optimizer) -> list[Tensor]:
        """The gradients that this rank holds, as plain tensors."""
        parameters = dict.fromkeys(each for optimizer in optimizers for each in parameters_of(optimizer))
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    def gradient_norm(self, optimizer: Optimizer) -> Tensor:
        """The norm of all the optimizer's gradients, wherever they are."""
        return nn.utils.get_total_norm(
            [each.coalesce().values() if each.is_sparse else each for each in self.gradients(optimizer)]
        )

    @torch.no_grad()
    def clip_gradients(self, optimizer: Optimizer, limit: float, algorithm: str) -> Tensor | None:
        """Clip by "value", or by the global "norm", which is returned as it was before."""
        gradients, scale = self.gradients(optimizer), self.gradient_scale
        if algorithm == "value":
            bound = limit * scale
            for gradient in gradients:
                if bound < torch.finfo(gradient.dtype).max:
                    gradient.clamp_(-bound, bound)
            return None
        norm = self.gradient_norm(optimizer) / scale
        torch_private.multiply_all(gradients, (limit / (norm + 1e-6)).clamp(max=1))
        return norm

    def optimizer_step(self, optimizer: Optimizer, **options: Any) -> bool:
        """Step, and say whether the weights moved: an overflow of scaled gradients skips the update on every rank."""
        overflowed = self._overflowed.pop(optimizer, False)
        if not overflowed:
            self.step(optimizer, **options)
        if self.scaler is not None:
            self.scaler.update(overflowed)
        return not overflowed

    def step(self, optimizer: Optimizer, **options: Any) -> None:
        optimizer.step(**options)

    def sync_buffers(self) -> None:
        """Make the buffers equal on all ranks after a batch."""

    # For callbacks that keep something for each parameter

    def updated_parameters(self, optimizer: Optimizer) -> list[Tensor]:
        """The parameters that had a gradient in the step that `optimizer` has just taken. Equal on all ranks."""
        return [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]

    def local_parts(self, parameters: list[Tensor]) -> list[Tensor]:
        """Views of this rank's share of the live weights. This never communicates."""
        return [self.slicing.part_of(parameter.detach()) for parameter in parameters]

    def hold(self, tensor: Tensor) -> Tensor:
        """`tensor`, which is as large as a weight's part, in the memory in which this strategy keeps such state."""
        return in_memory(tensor)

    def share_parts(self, parameters: list[Tensor]) -> None:
        """After every rank has written to its `local_parts`, make the module compute with those values."""
        whole = [each.detach() for each in parameters if each.dim() and not torch_private.is_sharded(each)]
        for rank in range(self.slicing.parts) if self.slicing.parts > 1 else ():
            parts = (self.slicing.part_of(each, rank) for each in whole)
            self.group.broadcast_tensors((part for part in parts if part.numel()), rank)

    # State out and in, under plain names. What goes out may hold Shards; what comes in is whole.

    def module_state(self) -> dict[str, Any]:
        return state.module_state(self.module)

    def load_module_state(self, weights: dict[str, Any], strict: bool) -> None:
        state.load_module_state(self.module, weights, strict)
        self.uninitialised -= set(map(state.plain_name, weights))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return state.optimizer_state(self.module, optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        optimizer.load_state_dict(state.in_memory(state.in_own_order(self.module, optimizer, saved)))

    # Collectives for modules and callbacks. Every rank must make the same calls in the same order.

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, by rank."""
        return self.group.gather(value, "strategy.gather")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """The value that rank `src` passed."""
        return self.group.broadcast(obj, src, "strategy.broadcast")

    def all_gather(self, tensor: Tensor, sync_grads: bool = False) -> Tensor:
        """Every rank's `tensor`, stacked. On one process it is returned as it is."""
        return self.group.all_gather(tensor, sync_grads=sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether `all` ranks say yes, or else whether any does."""
        votes = self.group.gather(bool(decision), "strategy.reduce_boolean_decision")
        return min(votes) if all else max(votes)

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. `name` appears in the error if they wait at different places."""
        self.group.gather(None, f"barrier {name!r}" if name else "a barrier")

    def reduce(self, tensor: Tensor | float, reduce_op: str = "mean") -> Tensor:
        """The "mean" or the "sum" of `tensor` over the ranks."""
        require_choice("reduce_op", reduce_op, ["mean", "avg", "sum"])
        tensor = torch.as_tensor(tensor)
        total = torch.stack([part.to(tensor.device) for part in self.group.gather(tensor, "strategy.reduce")]).sum(0)
        return total if reduce_op == "sum" else total / self.group.size
