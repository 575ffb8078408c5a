"""Full sharding: each rank holds a shard of every block's weights, gradients and optimizer state."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fulmen.strategies.comm import allocation
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.comm.mesh import MeshSizes
from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common.blocks import Policy, find_blocks, parameters_by_block
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.engine.buckets import BufferPool
from fulmen.strategies.engine.layout import Layout
from fulmen.strategies.engine.masters import MasterWeights
from fulmen.strategies.engine.meta_init import DiskBackedInit
from fulmen.strategies.engine.options import ShardingOptions, read_cpu_offload, require_reduce_dtype
from fulmen.strategies.engine.parts import Parts
from fulmen.strategies.engine.placements.fsdp import FSDPPlacement, ShardedModule
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.reducers.sharded import ShardedReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.steppers.sharded import ShardedStepper


class FSDPStrategy(DistributedStrategy):
    """Shards the blocks that `auto_wrap_policy` names: by default the model's repeated ones.

    Parameters outside the blocks are needed throughout a step anyway, so they stay whole and are treated as in ZeRO
    stage 2. So are scalars, and weights that several blocks share.

    `sharding_strategy` is "FULL_SHARD", "SHARD_GRAD_OP" to keep blocks gathered between forward and backward, or
    "HYBRID_SHARD" to shard within each node. `device_mesh=(replicas, shards)` sets another layout than by node.
    `reduce_dtype` sends gradients in 16 bits. With `cpu_offload`, the shards rest and are stepped on the host.
    """

    needs_fillers = True

    def __init__(
        self,
        *,
        auto_wrap_policy: Policy | None = None,
        sharding_strategy: Any = "FULL_SHARD",
        device_mesh: tuple[int, int] | None = None,
        state_dict_type: str = "sharded",
        bucket_cap_mb: float = 25,
        reduce_dtype: torch.dtype | None = None,
        cpu_offload: Any = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.auto_wrap_policy: Policy = "auto" if auto_wrap_policy is None else auto_wrap_policy
        self.sharding_strategy = str(getattr(sharding_strategy, "name", sharding_strategy)).upper()
        require_choice("sharding_strategy", self.sharding_strategy, ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD"])
        require_choice("state_dict_type", state_dict_type, ["sharded", "full"])
        require_reduce_dtype(reduce_dtype)
        self.device_mesh = device_mesh
        self.saves_folders = state_dict_type == "sharded"
        self.bucket_cap_mb = bucket_cap_mb
        self.reduce_dtype = reduce_dtype
        self.cpu_offload = read_cpu_offload(cpu_offload)

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        super().configure(hardware, precision)
        mesh, size = self.device_mesh, self.world.size
        if mesh is not None and not (isinstance(mesh, tuple | list) and len(mesh) == 2 and mesh[0] * mesh[1] == size):
            raise ConfigurationError(f"device_mesh={mesh!r} is not valid. Give (replicas, shards), with {size} in all.")
        if mesh is None and self.sharding_strategy == "HYBRID_SHARD":
            allocation.require_equal_nodes(self.world)

    @property
    def label(self) -> str:  # type: ignore[override]
        return "fsdp_offload" if self.cpu_offload else "fsdp"

    @property
    def sharding(self) -> ShardingOptions:  # type: ignore[override]
        return ShardingOptions(
            keeps_whole_gradients=False,
            bucket_bytes=self.bucket_cap_mb * 2**20,
            reduce_dtype=self.reduce_dtype,
            master_weights=False,
            cpu_offload=self.cpu_offload,
            shards_weights=True,
            reshard_after_forward=self.sharding_strategy != "SHARD_GRAD_OP",
        )

    @cached_property
    def _between_runs(self) -> ShardedModule:
        return ShardedModule()

    @contextmanager
    def building(self) -> Iterator[None]:
        """Large weights are built in scratch files, from which each block is read when it is sharded."""
        disk_init = self._between_runs.disk_init = DiskBackedInit()
        with super().building(), disk_init.building():
            yield

    def _mesh_sizes(self, ranks: int) -> MeshSizes:
        if self.device_mesh is not None:
            shards = self.device_mesh[1]
        elif self.sharding_strategy == "HYBRID_SHARD":
            shards = self.world.local_size
        else:
            shards = ranks
        shards = min(shards, ranks)  # the planner may ask for fewer ranks than the Trainer has
        return MeshSizes(replicate=ranks // shards, shard=shards)

    def _build_parts(self, run: RunState) -> Parts:
        options, requests, pool = self.sharding, RequestChannel(run.mesh.data), BufferPool()
        masters = MasterWeights(in_float32=False, on_host=options.cpu_offload)
        placement = FSDPPlacement(run, options, self.auto_wrap_policy, self._between_runs, requests, pool)
        reducer = ShardedReducer(run, options, placement, requests, pool)
        return Parts(placement, reducer, ShardedStepper(run, options, placement, reducer, masters))

    def layout_for(self, module: nn.Module, optimizers: list[Optimizer], ranks: int, rank: int = 0) -> Layout:
        layout = super().layout_for(module, optimizers, ranks, rank)
        if layout.sizes.shard > 1:
            blocks = find_blocks(module, self.auto_wrap_policy, "auto_wrap_policy")
            for block, parameters in parameters_by_block(module, blocks):
                layout.split_block(block, parameters)
        layout.assign_all_owners(optimizers, self.sharding.bucket_bytes)
        return layout
