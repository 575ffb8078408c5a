"""Full sharding on torch's FSDP2: each rank holds some rows of every block's weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common import allocator
from fulmen.strategies.common.blocks import Policy, find_blocks, parameters_by_block
from fulmen.strategies.common.names import module_state, plain_name
from fulmen.strategies.common.optimizers import replace_parameters
from fulmen.strategies.common.torch_private import is_sharded
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine import meta_init
from fulmen.strategies.engine.buckets import Bucket, BufferPool
from fulmen.strategies.engine.options import ShardingOptions
from fulmen.strategies.engine.placements.base import ReplicatedPlacement
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.shards import local_tensor
from fulmen.strategies.offloading.activations import recompute_weight_casts

if TYPE_CHECKING:
    from fulmen.strategies.engine.placements.fsdp_block import FSDPBlock


@dataclass
class ShardedModule:
    """What outlasts a run: a module that is too large for one process stays sharded for the next one."""

    module: nn.Module | None = None
    blocks: list[FSDPBlock] = field(default_factory=list)
    root: _Root | None = None
    is_too_large: bool = False
    #: Holds the weights that are being built, until they are sharded.
    disk_init: meta_init.DiskBackedInit | None = None

    def forget_module(self) -> None:
        self.module = None
        self.blocks = []
        self.root = None
        self.is_too_large = False


class FSDPPlacement(ReplicatedPlacement):
    """Splits the weights of the blocks that `policy` names. All other weights stay whole."""

    def __init__(
        self,
        run: RunState,
        options: ShardingOptions,
        policy: Policy,
        sharded: ShardedModule,
        requests: RequestChannel,
        pool: BufferPool,
    ) -> None:
        super().__init__(run)
        self._options = options
        self._policy = policy
        self._sharded = sharded
        self._requests = requests
        self._pool = pool
        #: For each split parameter: this rank's rows, and the whole tensor that replaces it while its block runs.
        self._shards: dict[Tensor, Tensor] = {}
        self._gathered: dict[Tensor, Tensor] = {}

    # Sharding

    def check_module(self) -> None:
        if self.run.module is not self._sharded.module:
            super().check_module()

    def materialize(self, initialise: bool) -> set[str]:
        disk_init = self._sharded.disk_init = self._sharded.disk_init or meta_init.DiskBackedInit()
        with disk_init:
            return meta_init.materialize(self.run.module, disk_init.empty_like, initialise)

    def move_to_device(self) -> None:
        sharded = self._sharded
        if self.run.module is not sharded.module:
            sharded.forget_module()
        for block in sharded.blocks:
            self._add_to_run(block)
        self._shard_new_blocks()
        self._requests.handlers["gather"] = lambda number: sharded.blocks[number].serve_gather()
        self._load_from_disk(self.replicated_tensors())
        if sharded.disk_init is not None and sharded.disk_init.was_used:
            sharded.is_too_large = True
        sharded.disk_init = None
        self.convert(self.run.module)

        names = {parameter: plain_name(name) for name, parameter in self.run.module.named_parameters()}
        for block in sharded.blocks:
            block.refuse_outside_use(names, self.run.cleanup)
            self._gathered.update(zip(block.parameters, block.gathered_parameters(), strict=True))
        self.update_optimizers()  # those of an earlier fit, whose state a checkpoint may still take

    def convert(self, module: nn.Module) -> None:
        if not self._options.cpu_offload:
            super().convert(module)
            return
        for tensor in (*module.parameters(), *module.buffers()):
            if not self.run.layout.is_split(tensor):  # the shards stay on the host
                dtype = self.run.precision.weight_dtype if tensor.is_floating_point() else None
                tensor.data = tensor.data.to(self.run.device, dtype)

    def _shard_new_blocks(self) -> None:
        """All blocks; or, of a module that stayed sharded, those that it has gained since."""
        from torch.distributed.fsdp import fully_shard  # these take a second to import

        from fulmen.strategies.engine.placements.fsdp_block import FSDPBlock

        run, sharded, options = self.run, self._sharded, self._options
        modules = find_blocks(run.module, self._policy, "auto_wrap_policy")
        if not modules:
            rank_zero_warn("Full sharding found no repeated blocks, so the weights stay whole. Give auto_wrap_policy.")
        if run.mesh.shard.size == 1 or not modules:
            return
        device_mesh = run.mesh.device_mesh(run.device.type)
        siblings = (pair for parent in run.module.modules() for pair in pairwise(parent.children()))
        following_a_block = {second for first, second in siblings if first in modules}
        sharded_before = set(self._shards)
        new_modules = []
        for module, parameters in parameters_by_block(run.module, modules):
            if not sharded_before.isdisjoint(module.parameters()):
                continue
            self._load_from_disk(parameters)
            self.convert(module)
            run.mesh.world.broadcast_tensors(parameters)
            ignored = set(module.parameters()) - set(parameters) - self._shards.keys()
            number = len(sharded.blocks)
            block = FSDPBlock(module, ignored, number, device_mesh, options.reshard_after_forward, options.cpu_offload)
            block.follows_block = module in following_a_block
            sharded.blocks.append(block)
            self._add_to_run(block)
            new_modules.append(module)
            allocator.count_temporary(run.device, sum(parameter.nbytes for parameter in parameters))
        if new_modules:
            # A common root, without parameters, lets the blocks share streams and prefetch for each other.
            root = sharded.root = _Root(new_modules)
            fully_shard(root, mesh=device_mesh, ignored_params=set(root.parameters()) - self._shards.keys())
            root(lambda: None)
            sharded.module = run.module

    def _add_to_run(self, block: FSDPBlock) -> None:
        block.join_run(self._requests, self._pool, self._options.reduce_dtype)
        self.run.layout.split_block(block.module, block.parameters)
        self._shards.update(zip(block.parameters, block.shards, strict=True))

    def _load_from_disk(self, tensors: Iterable[Tensor]) -> None:
        disk_init = self._sharded.disk_init
        for tensor in tensors:
            if disk_init is not None and disk_init.holds(tensor):
                with disk_init:
                    tensor.data = tensor.data.clone()

    def update_optimizers(self) -> None:
        replacements = {original: parameter for parameter, original in self._originals().items()}
        for optimizer in self.run.optimizers:
            replace_parameters(optimizer, replacements)

    def _originals(self) -> dict[Tensor, Tensor]:
        """For each split parameter, the user's object that it has replaced."""
        return {
            parameter: original for block in self._sharded.blocks for parameter, original in block.originals.items()
        }

    def gradient_buckets(self) -> list[tuple[Bucket, list[Tensor]]]:
        return [
            (block, [self._gathered[parameter] for parameter in block.parameters]) for block in self._sharded.blocks
        ]

    def close(self, failed: bool) -> None:
        """The module leaves whole, unless it was too large to be built in memory."""
        if failed:
            return
        for block in self._sharded.blocks:
            block.reshard()
            block.drop_gradients()
        if not (self._sharded.is_too_large and self._sharded.blocks):
            self._unshard_module()
            super().close(failed)

    def _unshard_module(self) -> None:
        for optimizer in self.run.optimizers:
            replace_parameters(optimizer, self._originals())
        self.run.layout.make_whole(self._originals())
        # Nothing else may hold the shards, so that each block's are freed before the next block is gathered.
        blocks = self._sharded.blocks
        self._sharded.forget_module()
        self._shards.clear()
        self._gathered.clear()
        while blocks:
            allocator.trim_heap(self.run.device)
            blocks.pop().unshard_for_good()

    # Steps

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._run_step, step)

    def _run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        allocator.trim_heap(self.run.device)
        root = self._sharded.root
        # Autocast's 16-bit copy of every block would otherwise last until the backward pass.
        saves_casts = self.run.precision.autocast_dtype is not None and torch.is_grad_enabled() and root is not None
        with recompute_weight_casts(self._shards_by_gathered()) if saves_casts else nullcontext():
            # Inside the root, a gather does not wait for earlier work on the device, as an optimizer step would need.
            if root is None or self.run.manual:
                return step(*args)
            results: list[Any] = []
            root(lambda: results.append(step(*args)))
            return results[0]

    def _shards_by_gathered(self) -> dict[Tensor, Tensor]:
        return {gathered: self._shards[parameter] for parameter, gathered in self._gathered.items()}

    def reshard(self) -> None:
        for block in self._sharded.blocks:
            block.reshard()

    def prepare_for_writes(self) -> None:
        self.reshard()  # a block that is still gathered would keep its old weights
        if self._options.cpu_offload and self.run.device.type == "cuda":
            # The host runs ahead of the device, and must not write to shards that a gather has yet to read.
            torch.cuda.synchronize(self.run.device)

    def mark_written(self, parameters: list[Tensor]) -> None:
        # So that autograd refuses a graph from before the step, which would be given the new weights.
        torch.autograd.graph.increment_version([self._gathered[parameter] for parameter in parameters])

    def local_weight(self, parameter: Tensor) -> Tensor:
        return self._shards[parameter] if parameter in self._shards else parameter.detach()

    def local_gradient(self, gradient: Tensor) -> Tensor:
        return local_tensor(gradient)

    # Checkpoints

    def module_state(self) -> dict[str, Any]:
        self.reshard()
        weights = super().module_state()
        for name, value in weights.items():
            if is_sharded(value):
                weights[name] = self.run.layout.partition_of(value).as_shard(local_tensor(value), value.shape)
        return weights

    def load_module_state(self, weights: dict[str, Any], strict: bool) -> None:
        self.reshard()
        present = module_state(self.run.module)
        weights = map_leaves(weights, (), lambda value: value)  # a copy that keeps the state dict's metadata
        for name, whole in weights.items():
            value: Any = present.get(plain_name(name))
            if is_sharded(value) and value.shape == whole.shape:
                local_tensor(value).copy_(self.run.layout.partition_of(value).local(whole))
                weights[name] = value
        super().load_module_state(weights, strict)


class _Root(nn.Module):
    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, work: Callable[[], None]) -> None:
        work()
