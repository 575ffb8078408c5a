"""Full sharding on torch's FSDP2: each rank holds some rows of every block's weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from fulmen.strategies.comm.background_requests import BackgroundRequests
from fulmen.strategies.comm.group import Group
from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common import allocator
from fulmen.strategies.common.blocks import Policy, find_blocks, parameters_by_block
from fulmen.strategies.common.names import module_state, plain_name
from fulmen.strategies.common.torch_private import is_sharded
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine import meta_init
from fulmen.strategies.engine.buckets import Bucket, BufferPool
from fulmen.strategies.engine.layout import ROWS, Partition
from fulmen.strategies.engine.options import ShardingOptions
from fulmen.strategies.engine.placements.base import ReplicatedPlacement
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.shards import local_tensor
from fulmen.strategies.offloading.activations import recompute_weight_casts

if TYPE_CHECKING:
    from fulmen.strategies.engine.placements.fsdp_block import FSDPBlock
    from fulmen.strategies.engine.placements.split_tensor import SplitTensor
    from fulmen.strategies.engine.placements.whole_copies import WholeCopies


@dataclass
class ShardedModule:
    """What outlasts a run: a module that is too large for one process stays sharded for the next one."""

    module: nn.Module | None = None
    blocks: list[FSDPBlock] = field(default_factory=list)
    root: _Root | None = None
    copies: WholeCopies | None = None
    is_too_large: bool = False
    #: Lets any rank use the module alone between runs.
    background: BackgroundRequests | None = None
    #: Holds the weights that are being built, until they are sharded.
    disk_init: meta_init.DiskBackedInit | None = None

    def forget_module(self) -> None:
        self.module = None
        self.blocks = []
        self.root = self.copies = self.background = None
        self.is_too_large = False

    def connect(self, group: Group, requests: RequestChannel, shard_group: Any, pool: BufferPool) -> None:
        assert self.copies is not None
        blocks = self.blocks
        self.copies.connect(group, requests, shard_group)
        requests.handlers["gather"] = lambda number: blocks[number].serve_gather()
        for block in blocks:
            block.connect(requests, shard_group, pool)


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
        self._splits: dict[Tensor, SplitTensor] = {}
        self._rows = Partition((ROWS,), run.mesh.sizes, run.mesh.world.rank)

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
        elif sharded.background is not None:
            sharded.background.close()
            sharded.background = None
        for block in sharded.blocks:
            self._add_to_run(block)
        self._shard_new_blocks()
        self._load_from_disk(self.replicated_tensors())
        if sharded.disk_init is not None and sharded.disk_init.was_used:
            sharded.is_too_large = True
        sharded.disk_init = None
        if sharded.blocks:
            sharded.connect(self.run.mesh.data, self._requests, self.run.mesh.shard.channel(), self._pool)
            self._merge_writes()  # from between two runs
        self.convert(self.run.module)

    def _shard_new_blocks(self) -> None:
        """All blocks; or, of a module that stayed sharded, those that it has gained since."""
        from torch.distributed.fsdp import fully_shard  # these take a second to import

        from fulmen.strategies.engine.placements.fsdp_block import FSDPBlock
        from fulmen.strategies.engine.placements.whole_copies import WholeCopies

        run, sharded = self.run, self._sharded
        modules = find_blocks(run.module, self._policy, "auto_wrap_policy")
        if not modules:
            rank_zero_warn("Full sharding found no repeated blocks, so the weights stay whole. Give auto_wrap_policy.")
        if run.mesh.shard.size == 1 or not modules:
            return
        device_mesh = run.mesh.device_mesh(run.device.type)
        copies = sharded.copies = sharded.copies or WholeCopies(run.mesh, run.device)
        names: dict[Tensor, str] = {parameter: plain_name(name) for name, parameter in run.module.named_parameters()}
        sharded_before = set(self._splits)
        holders = []
        for module, parameters in parameters_by_block(run.module, modules):
            if not sharded_before.isdisjoint(module.parameters()):
                continue
            self._load_from_disk(parameters)
            self.convert(module)
            run.mesh.world.broadcast_tensors(parameters)
            by_name = {names[parameter]: parameter for parameter in parameters}
            block = FSDPBlock(module, by_name, len(sharded.blocks), device_mesh, self._options, copies)
            sharded.blocks.append(block)
            self._add_to_run(block)
            holders.append(block.holder)
            allocator.count_temporary(run.device, sum(parameter.nbytes for parameter in parameters))
        if holders:
            # A common root, without parameters, lets the blocks share streams and prefetch for each other.
            root = sharded.root = _Root(holders)
            fully_shard(root, mesh=device_mesh)
            root(lambda: None)
            sharded.module = run.module

    def _add_to_run(self, block: FSDPBlock) -> None:
        self.run.layout.split_block(block.module, block.parameters)
        self._splits.update(zip(block.parameters, block.splits, strict=True))

    def _load_from_disk(self, tensors: Iterable[Tensor]) -> None:
        disk_init = self._sharded.disk_init
        for tensor in tensors:
            if disk_init is not None and disk_init.holds(tensor):
                with disk_init:
                    tensor.data = tensor.data.clone()

    def gradient_buckets(self) -> list[Bucket]:
        return list(self._sharded.blocks)

    def close(self, failed: bool) -> None:
        """The module leaves whole, unless it was too large to be built in memory."""
        sharded = self._sharded
        if failed:
            if sharded.copies is not None:
                sharded.copies.disconnect()
            return
        self._merge_writes(refreshes=False)
        for block in sharded.blocks:
            block.drop_gradients()
        if sharded.is_too_large and sharded.blocks:
            background = sharded.background = BackgroundRequests(self.run.mesh, self.run.device)
            sharded.connect(self.run.mesh.data, background, background.shard_group, BufferPool(reuses=False))
            background.start()
        else:
            self._unshard_module()
            super().close(failed)

    def _unshard_module(self) -> None:
        self.run.layout.make_whole()
        if self._sharded.copies is not None:
            self._sharded.copies.disconnect()
        # Nothing else may hold the shards, so that each block's are freed before the next block is gathered.
        blocks = self._sharded.blocks
        self._sharded.forget_module()
        self._splits.clear()
        while blocks:
            allocator.trim_heap(self.run.device)
            blocks.pop().unshard_for_good()

    # Steps

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._run_step, step)

    def _run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        allocator.trim_heap(self.run.device)
        root, copies = self._sharded.root, self._sharded.copies
        if root is None or copies is None:
            return step(*args)
        # Autocast's 16-bit copy of every block would otherwise last until the backward pass.
        saves_casts = self.run.precision.autocast_dtype is not None and torch.is_grad_enabled()
        with copies.stepping(), recompute_weight_casts(self._is_untouched) if saves_casts else nullcontext():
            # Inside the root, a gather does not wait for earlier work on the device, as an optimizer step would need.
            if self.run.manual:
                return step(*args)
            results: list[Any] = []
            root(lambda: results.append(step(*args)))
            return results[0]

    def _is_untouched(self, parameter: Tensor) -> bool:
        return parameter in self._splits and self._splits[parameter].whole is None

    def reshard(self) -> None:
        for block in self._sharded.blocks:
            block.reshard()

    # Writes

    def sync_weights(self) -> None:
        self._merge_writes()
        super().sync_weights()

    def sync_gradients(self) -> None:
        if self._sharded.copies is not None:
            self._sharded.copies.sync(gradients_only=True)
        for block in self._sharded.blocks:
            block.split_assigned_gradients()

    def sync_split_tensors(self) -> None:
        self._merge_writes()
        for block in self._sharded.blocks:
            block.split_assigned_gradients()

    def _merge_writes(self, refreshes: bool = True) -> None:
        self.prepare_for_writes()
        if (copies := self._sharded.copies) is not None:
            if refreshes:
                copies.refresh()
            copies.sync()

    def prepare_for_writes(self) -> None:
        self.reshard()  # a block that is still gathered would keep its old weights
        if self._options.cpu_offload and self.run.device.type != "cpu":
            # The host runs ahead of the device, and must not write to shards that a gather has yet to read.
            torch.get_device_module(self.run.device).synchronize(self.run.device)

    def mark_written(self, parameters: list[Tensor]) -> None:
        # So that autograd refuses a graph from before the step, which would be given the new weights.
        torch.autograd.graph.increment_version(parameters)
        for parameter in parameters:
            self._splits[parameter].local()
        if self._sharded.copies is not None:
            self._sharded.copies.refresh()

    def share_parts(self, parameters: list[Tensor]) -> None:
        super().share_parts(parameters)
        if self._sharded.copies is not None:
            self._sharded.copies.refresh()

    def local_weight(self, parameter: Tensor) -> Tensor:
        return self._splits[parameter].local() if parameter in self._splits else parameter.detach()

    def local_gradient(self, gradient: Tensor) -> Tensor:
        return local_tensor(gradient)

    def empty_gradient(self, parameter: Tensor) -> Tensor:
        if parameter not in self._splits:
            return super().empty_gradient(parameter)
        block_number, index, _ = self._splits[parameter].key
        return self._sharded.blocks[block_number].gradient(index)

    # Checkpoints

    def module_state(self) -> dict[str, Any]:
        self._merge_writes()
        weights = super().module_state()
        for name, value in weights.items():
            if is_sharded(value):
                weights[name] = self._rows.as_shard(local_tensor(value), value.shape)
        return weights

    def load_module_state(self, weights: dict[str, Any], strict: bool) -> None:
        self._merge_writes()
        present = module_state(self.run.module)
        weights = map_leaves(weights, (), lambda value: value)  # a copy that keeps the state dict's metadata
        for name, whole in weights.items():
            value: Any = present.get(plain_name(name))
            if is_sharded(value) and value.shape == whole.shape:
                local_tensor(value).copy_(self._rows.local(whole))
                weights[name] = value
        super().load_module_state(weights, strict)
        self._merge_writes()


class _Root(nn.Module):
    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, work: Callable[[], None]) -> None:
        work()
