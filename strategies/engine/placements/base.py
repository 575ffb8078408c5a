"""Whole weights on the device: in one process, or a copy in each of several."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.strategies.common import names
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizer_contents import OptimizerContents
from fulmen.strategies.common.shared_memory import warn_of_shared_memory
from fulmen.strategies.common.torch_private import is_sharded, persistent_buffers
from fulmen.strategies.engine import meta_init
from fulmen.strategies.engine.buckets import Bucket
from fulmen.strategies.engine.replicas.keeper import MergedReplicas, Replicas
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.offloading.tensor import as_ordinary, bring_back


class Placement:
    """The whole module on one device. The other placements derive from it."""

    def __init__(self, run: RunState) -> None:
        self.run = run
        self.replicas = Replicas()

    # The start and the end of a run

    def place(self) -> None:
        """Give the module its memory, its device and its number format."""
        module = self.run.module
        self.check_module()
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            self.run.uninitialised = self.materialize(initialise=True)
        self.move_to_device()

    def check_module(self) -> None:
        bring_back(self.run.module)  # an earlier run may have left it offloaded
        refuse_sharded(self.run.module)

    def materialize(self, initialise: bool) -> set[str]:
        """Give memory to the tensors on the meta device. Returns the names of those that nothing initialises."""
        return meta_init.materialize(self.run.module, partial(torch.empty_like, device="cpu"), initialise)

    def move_to_device(self) -> None:
        self.convert(self.run.module)

    def convert(self, module: nn.Module) -> None:
        if self.run.precision.weight_dtype is not None:
            module.to(self.run.precision.weight_dtype)
        module.to(self.run.device)

    def close(self, failed: bool) -> None:
        """Free the device. After a failure, everything stays in place for a debugger."""
        if failed or self.run.device.type == "cpu":
            return
        self.run.module.cpu()
        for optimizer in self.run.optimizers:
            OptimizerContents(optimizer).map_tensors(lambda tensor: tensor.cpu())

    # Only a placement that splits or offloads weights has work to do here

    def forward_pass(self) -> AbstractContextManager[None]:
        """The context in which a step runs."""
        return nullcontext()

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of one of the module's steps."""
        return step

    def reshard(self) -> None:
        """Free the weights that were gathered, so that the shards are all that this rank holds."""

    def sync_weights(self) -> None:
        """Make what the user's code has written to weights, on any rank, hold on all ranks."""

    def prepare_for_writes(self) -> None:
        """Make it safe to write to this rank's weights."""

    def sync_split_tensors(self) -> None:
        """Before an optimizer step: take up all writes to split weights and gradients. Every rank must call this."""

    def sync_gradients(self) -> None:
        """Take up what the user's code has written to split gradients. Every rank must call this."""

    def begin_backward(self) -> None:
        """Every rank must call this."""

    def end_backward(self) -> bool:
        """Returns whether this rank still has copies of split tensors, which the ranks may have to merge."""
        return False

    def finish_backward(self) -> None:
        """The gradients have been reduced."""

    def empty_gradient(self, parameter: Tensor) -> Tensor:
        """A tensor that can be the parameter's `grad`."""
        return torch.empty_like(parameter)

    def mark_written(self, parameters: list[Tensor]) -> None:
        """The optimizer has changed this rank's part of these split parameters."""

    def gradient_buckets(self) -> list[Bucket]:
        """The buckets for the gradients of split weights."""
        return []

    def unrounded_weights(self) -> list[str]:
        """The names of the split weights that must not be gathered in 16 bits."""
        return []

    def keep_unrounded(self, names: list[str]) -> None:
        """Take these from a checkpoint, or the resumed run would depart from its Schedule to find them again."""

    # This rank's tensors

    def local_weight(self, parameter: Tensor) -> Tensor:
        """What this rank holds of a weight, as a plain tensor that shares its memory."""
        return parameter.detach()

    def local_gradient(self, gradient: Tensor) -> Tensor:
        return gradient

    def replicated_tensors(self) -> list[Tensor]:
        """The parameters and buffers of which every rank holds a whole copy."""
        self.reshard()
        tensors = (*self.run.module.parameters(), *persistent_buffers(self.run.module))
        return [tensor for tensor in tensors if not self.run.layout.is_split(tensor)]

    def local_parts(self, parameters: list[Tensor]) -> list[Tensor]:
        """Views of this rank's share of each weight, as `Layout.state_partition` divides it."""
        self.prepare_for_writes()
        layout = self.run.layout
        of_whole_weights = layout.state_partition()
        parts = []
        for parameter in parameters:
            weight = self.local_weight(parameter)
            parts.append(weight if layout.is_split(parameter) else of_whole_weights.local(weight))
        return parts

    def local_masters(self) -> dict[Tensor, Tensor]:
        return {}

    def share_parts(self, parameters: list[Tensor]) -> None:
        """Each rank has written to its `local_parts`. Complete the weights of which it holds more than its share."""
        layout = self.run.layout
        wholes = [parameter.detach() for parameter in parameters if not layout.is_split(parameter)]
        layout.state_partition().complete(wholes, self.run.mesh.world)

    def hold(self, tensor: Tensor) -> Tensor:
        return as_ordinary(tensor)

    # Checkpoints

    def module_state(self) -> dict[str, Any]:
        return names.module_state(self.run.module)

    def load_module_state(self, weights: dict[str, Any], strict: bool) -> None:
        names.load_module_state(self.run.module, weights, strict)
        self.run.uninitialised -= set(map(names.plain_name, weights))


class ReplicatedPlacement(Placement):
    """The whole module on every rank, starting from rank 0's weights."""

    def place(self) -> None:
        module, world = self.run.module, self.run.mesh.world
        self.check_module()
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            buffers = [buffer for buffer in module.buffers() if buffer.is_meta]
            uninitialised = self.materialize(initialise=world.rank == 0)
            world.broadcast_tensors(buffers)  # also those that no checkpoint holds
            self.run.uninitialised = world.broadcast(uninitialised, 0, "the start of the run")
        self.move_to_device()
        world.broadcast_tensors(self.replicated_tensors())
        self.replicas = MergedReplicas(self.run)
        self.run.cleanup.callback(self._stop_merging)

    def _stop_merging(self) -> None:
        self.replicas.close()
        self.replicas = Replicas()

    def sync_weights(self) -> None:
        self.replicas.merge()

    def check_module(self) -> None:
        super().check_module()
        for name, parameter in self.run.module.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise ConfigurationError(
                    f"{name} is lazy, so the ranks cannot agree on its value. Run one forward pass in setup()."
                )
        self._check_same_model()
        if self.run.mesh.shard.size > 1:
            warn_of_shared_memory(self.run.module.named_parameters())

    def _check_same_model(self) -> None:
        module, world = self.run.module, self.run.mesh.world
        tensors = [*module.named_parameters(), *(("a buffer", buffer) for buffer in persistent_buffers(module))]
        descriptions = [f"{name} {list(tensor.shape)} {tensor.dtype}" for name, tensor in tensors]
        of_first_rank = world.broadcast(descriptions, 0, "the start of the run")
        differences = world.gather(sorted(set(of_first_rank) ^ set(descriptions))[:4], "the start of the run")
        for rank, difference in enumerate(differences):
            if difference:
                raise ConfigurationError(
                    f"Ranks 0 and {rank} built different models: only one of them has {difference}. "
                    "Build the same layers on every rank."
                )


def refuse_sharded(module: nn.Module) -> None:
    if any(is_sharded(parameter) for parameter in module.parameters()):
        raise ConfigurationError(
            "The module is sharded: by hand, or by an earlier Trainer because it is too large for one process. "
            "Go on with that Trainer, or build the module anew and pass ckpt_path. FSDPStrategy shards by itself."
        )
