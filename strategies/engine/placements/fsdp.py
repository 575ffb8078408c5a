"""Full sharding: each rank holds some rows of every block's weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from fulmen.strategies.comm.background_requests import BackgroundRequests
from fulmen.strategies.comm.group import Group
from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common import allocator
from fulmen.strategies.common.blocks import Policy, find_blocks, group_small_blocks, parameters_by_block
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
    from fulmen.strategies.engine.placements.fsdp_block import BackwardCalls, FSDPBlock
    from fulmen.strategies.engine.placements.sharded_weights import ShardedWeights
    from fulmen.strategies.engine.placements.split_gradients import SplitGradients
    from fulmen.strategies.engine.placements.split_tensor import SplitTensor
    from fulmen.strategies.engine.placements.whole_copies import WholeCopies


@dataclass
class ShardedModule:
    """What outlasts a run: a module that is too large for one process stays sharded for the next one."""

    module: nn.Module | None = None
    blocks: list[FSDPBlock] = field(default_factory=list)
    weights: list[ShardedWeights] = field(default_factory=list)
    gradients: list[SplitGradients] = field(default_factory=list)
    backward_calls: BackwardCalls | None = None
    copies: WholeCopies | None = None
    is_too_large: bool = False
    #: Lets any rank use the module alone between runs.
    background: BackgroundRequests | None = None
    #: Holds the weights that are being built, until they are sharded.
    disk_init: meta_init.DiskBackedInit | None = None

    def forget_module(self) -> None:
        self.module = None
        self.blocks = []
        self.weights = []
        self.gradients = []
        self.backward_calls = self.copies = self.background = None
        self.is_too_large = False

    def connect(self, group: Group, requests: RequestChannel, shard_group: Any, pool: BufferPool) -> None:
        from fulmen.strategies.engine.placements.sharded_weights import Connection

        assert self.copies is not None
        all_weights, connection = self.weights, Connection(requests, shard_group, pool)
        self.copies.connect(group, requests, shard_group)
        requests.handlers["gather"] = lambda key: all_weights[key[0]].serve_gather(key[1])
        requests.prefetchers["gather"] = lambda key: all_weights[key[0]].start_gather(key[1])
        for weights in all_weights:
            weights.connect(connection)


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
        if sharded.copies is not None and sharded.blocks:
            sharded.copies.autocast_dtype = self.run.precision.autocast_dtype
            sharded.connect(self.run.mesh.data, self._requests, self.run.mesh.shard.channel(), self._pool)
            self._merge_writes()  # from between two runs
        self.convert(self.run.module)

    def _shard_new_blocks(self) -> None:
        """All blocks; or, of a module that stayed sharded, those that it has gained since."""
        # These import torch's DTensor, which takes a second.
        from fulmen.strategies.engine.placements.fsdp_block import BackwardCalls, FSDPBlock
        from fulmen.strategies.engine.placements.sharded_weights import ShardedWeights
        from fulmen.strategies.engine.placements.split_gradients import SplitGradients
        from fulmen.strategies.engine.placements.whole_copies import WholeCopies

        run, sharded = self.run, self._sharded
        blocks = self._find_blocks()
        if run.mesh.shard.size == 1 or not blocks:
            return
        options = self._options
        copies = sharded.copies = sharded.copies or WholeCopies(run.mesh, run.device)
        calls = sharded.backward_calls = sharded.backward_calls or BackwardCalls()
        names: dict[Tensor, str] = {parameter: plain_name(name) for name, parameter in run.module.named_parameters()}
        sharded_before, for_autocast = set(self._splits), _weights_for_autocast(run.module)
        new = [pair for pair in blocks if sharded_before.isdisjoint(pair[0].parameters())]
        for group in group_small_blocks(dict(new), options.bucket_bytes):
            parameters = list(chain(*group.values()))
            self._load_from_disk(parameters)
            for module in group:
                self.convert(module)
            self._make_equal(parameters)
            by_name = {names[parameter]: parameter for parameter in parameters}
            weights = ShardedWeights(by_name, len(sharded.weights), copies, options.cpu_offload)
            for split, parameter in zip(weights.splits, parameters, strict=True):
                split.is_for_autocast = parameter in for_autocast and split.shard.dtype == torch.float32
            sharded.weights.append(weights)
            sharded.gradients.append(SplitGradients(weights, copies, run.mesh.replicate, options.reduce_dtype))
            for module in group:
                block = FSDPBlock(module, group[module], weights, copies, calls, not options.reshard_after_forward)
                sharded.blocks.append(block)
                self._add_to_run(block)
            sharded.module = run.module
            allocator.count_temporary(run.device, sum(parameter.nbytes for parameter in parameters))

    def _find_blocks(self) -> list[tuple[nn.Module, list[Tensor]]]:
        """Each block, with the parameters that it can shard."""
        modules = find_blocks(self.run.module, self._policy, "auto_wrap_policy")
        if not modules:
            rank_zero_warn("Full sharding found no repeated blocks, so the weights stay whole. Give auto_wrap_policy.")
        return list(parameters_by_block(self.run.module, modules))

    def _make_equal(self, parameters: list[Tensor]) -> None:
        """Before they are sharded."""
        self.run.mesh.world.broadcast_tensors(parameters)

    def _add_to_run(self, block: FSDPBlock) -> None:
        self.run.layout.split_block(block.module, block.parameters)
        self._splits.update(block.split_of)

    def _load_from_disk(self, tensors: Iterable[Tensor]) -> None:
        disk_init = self._sharded.disk_init
        for tensor in tensors:
            if disk_init is not None and disk_init.holds(tensor):
                with disk_init:
                    tensor.data = tensor.data.clone()

    def gradient_buckets(self) -> list[Bucket]:
        return list(self._sharded.gradients)

    def unrounded_weights(self) -> list[str]:
        return [split.name for split in self._splits.values() if split.is_needed_exactly]

    def keep_unrounded(self, names: list[str]) -> None:
        for split in self._splits.values():
            split.is_needed_exactly |= split.name in names

    def close(self, failed: bool) -> None:
        """The module leaves whole, unless it was too large to be built in memory."""
        sharded = self._sharded
        if failed:
            if sharded.copies is not None:
                sharded.copies.disconnect()
            return
        self._merge_writes(refreshes=False)
        for gradients in sharded.gradients:
            gradients.drop_gradients()
        if not self._stays_split():
            self._unshard_module()
            super().close(failed)
        elif sharded.blocks:
            background = sharded.background = BackgroundRequests(self.run.mesh, self.run.device)
            sharded.connect(self.run.mesh.data, background, background.shard_group, BufferPool(reuses=False))
            background.start()

    def _stays_split(self) -> bool:
        return self._sharded.is_too_large and bool(self._sharded.blocks)

    def _unshard_module(self) -> None:
        self.run.layout.make_whole()
        if self._sharded.copies is not None:
            self._sharded.copies.disconnect()
        # Nothing else may hold the shards, so that each block's are freed before the next block is gathered.
        while self._sharded.blocks:
            self._sharded.blocks.pop().undo.close()
        weights = self._sharded.weights
        self._sharded.forget_module()
        self._splits.clear()
        while weights:
            allocator.trim_heap(self.run.device)
            weights.pop().unshard_for_good()

    # Steps

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._run_step, step)

    def _run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        copies = self._sharded.copies
        if copies is None:
            return step(*args)
        allocator.trim_heap(self.run.device)
        # Autocast's 16-bit copy of every block would otherwise last until the backward pass.
        saves_casts = self.run.precision.autocast_dtype is not None and torch.is_grad_enabled()
        with copies.stepping(), recompute_weight_casts(self._is_untouched) if saves_casts else nullcontext():
            return step(*args)

    def _is_untouched(self, parameter: Tensor) -> bool:
        return parameter in self._splits and self._splits[parameter].whole is None

    def reshard(self) -> None:
        if self._sharded.backward_calls is not None:
            self._sharded.backward_calls.close()
        for weights in self._sharded.weights:
            weights.reshard()

    def begin_backward(self) -> None:
        if (copies := self._sharded.copies) is None:
            return
        if self.run.exchange.is_deferred:
            copies.merge_gradients()
            copies.in_backward = True
        else:
            copies.sync(gradients_only=True)
        self._split_assigned_gradients()

    def end_backward(self) -> bool:
        self.reshard()
        if (copies := self._sharded.copies) is None or not self.run.exchange.is_deferred:
            return False
        copies.free_unwritten()
        return bool(copies.touched)

    def finish_backward(self) -> None:
        if self._sharded.copies is not None:
            self._sharded.copies.in_backward = False

    # Writes

    def sync_weights(self) -> None:
        self._merge_writes()
        super().sync_weights()

    def sync_gradients(self) -> None:
        if self._sharded.copies is not None:
            self._sharded.copies.sync(gradients_only=True)
        self._split_assigned_gradients()

    def sync_split_tensors(self) -> None:
        self._merge_writes()
        self._split_assigned_gradients()

    def _split_assigned_gradients(self) -> None:
        for gradients in self._sharded.gradients if not self.run.mesh.data.is_settled else ():
            gradients.split_assigned_gradients()

    def _merge_writes(self, refreshes: bool = True) -> None:
        self.prepare_for_writes()
        if (copies := self._sharded.copies) is not None:
            if refreshes:
                copies.refresh()
            copies.sync()

    def prepare_for_writes(self) -> None:
        self.reshard()  # a block that is still gathered would keep its old weights
        if self._sharded.copies is not None:
            self._sharded.copies.prepare_for_writes()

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
        number, index, _ = self._splits[parameter].key
        return self._sharded.gradients[number].gradient(index)

    # Checkpoints

    def _partition_of(self, value: Any) -> Partition:
        """For a split entry of the module's state dict."""
        return self._rows

    def module_state(self) -> dict[str, Any]:
        self._merge_writes()
        weights = super().module_state()
        for name, value in weights.items():
            if is_sharded(value):
                weights[name] = self._partition_of(value).as_shard(local_tensor(value), value.shape)
        return weights

    def load_module_state(self, weights: dict[str, Any], strict: bool) -> None:
        self._merge_writes()
        present = module_state(self.run.module)
        weights = map_leaves(weights, (), lambda value: value)  # a copy that keeps the state dict's metadata
        for name, whole in weights.items():
            value: Any = present.get(plain_name(name))
            if is_sharded(value) and value.shape == whole.shape:
                local_tensor(value).copy_(self._partition_of(value).local(whole))
                weights[name] = value
        super().load_module_state(weights, strict)
        self._merge_writes()


def _weights_for_autocast(module: nn.Module) -> set[Tensor]:
    """Other layers may hand their weights to code whose use of them nobody sees, such as a C++ extension."""
    kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention
    # Conv1D is the linear layer of transformers' GPT-2.
    layers = (layer for layer in module.modules() if isinstance(layer, kinds) or type(layer).__name__ == "Conv1D")
    named = (pair for layer in layers for pair in layer.named_parameters(recurse=False))
    return {weight for name, weight in named if name.endswith("weight")}
