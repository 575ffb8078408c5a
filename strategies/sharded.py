"""ZeRO stages 1 and 2: each whole parameter has one owner, which alone keeps its optimizer state and steps it."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.comm.mesh import MeshSizes
from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.engine.buckets import BufferPool
from fulmen.strategies.engine.layout import Layout
from fulmen.strategies.engine.masters import MasterWeights
from fulmen.strategies.engine.options import ShardingOptions, read_cpu_offload, require_reduce_dtype
from fulmen.strategies.engine.parts import Parts
from fulmen.strategies.engine.placements.base import ReplicatedPlacement
from fulmen.strategies.engine.placements.master_weights import MasterWeightsPlacement
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.reducers.sharded import ShardedReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.steppers.sharded import ShardedStepper


class ShardedStrategy(DistributedStrategy):
    """Stage 1 shards the optimizer state, and stage 2 the gradients too.

    `reduce_dtype` sends gradients in 16 bits. `master_weights`, with precision "bf16-true" or "16-true", keeps a
    float32 copy of each weight at its owner, which is what the optimizer steps. With `cpu_offload`, the optimizer's
    state and its step are on the host.
    """

    def __init__(
        self,
        stage: int = 2,
        *,
        bucket_cap_mb: float = 25,
        reduce_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        cpu_offload: Any = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if stage not in (1, 2):
            raise ConfigurationError(f"stage={stage!r} is not valid. Give 1 or 2; stage 3 is FSDPStrategy.")
        require_reduce_dtype(reduce_dtype)
        self.stage = stage
        self.bucket_cap_mb = bucket_cap_mb
        self.reduce_dtype = reduce_dtype
        self.master_weights = master_weights
        self.cpu_offload = read_cpu_offload(cpu_offload)

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        super().configure(hardware, precision)
        if self.master_weights and precision.name not in ("bf16-true", "16-true"):
            raise ConfigurationError(
                f"master_weights goes with 16-bit weights, but under precision={precision.name!r} the weights are "
                "their own masters. Use precision='bf16-true' or '16-true'."
            )

    @property
    def label(self) -> str:  # type: ignore[override]
        name = f"zero{self.stage}_offload" if self.cpu_offload else f"zero{self.stage}"
        return f"{name} with masters" if self.master_weights else name

    @property
    def sharding(self) -> ShardingOptions:  # type: ignore[override]
        return ShardingOptions(
            keeps_whole_gradients=self.stage == 1,
            bucket_bytes=self.bucket_cap_mb * 2**20,
            reduce_dtype=self.reduce_dtype,
            master_weights=self.master_weights,
            cpu_offload=self.cpu_offload,
        )

    def _mesh_sizes(self, ranks: int) -> MeshSizes:
        return MeshSizes(shard=ranks)

    def _build_parts(self, run: RunState) -> Parts:
        options = self.sharding
        masters = MasterWeights(in_float32=options.master_weights, on_host=options.cpu_offload)
        placement = MasterWeightsPlacement(run, masters) if options.master_weights else ReplicatedPlacement(run)
        reducer = ShardedReducer(run, options, placement, RequestChannel(run.mesh.data), BufferPool())
        return Parts(placement, reducer, ShardedStepper(run, options, placement, reducer, masters))

    def layout_for(self, module: nn.Module, optimizers: list[Optimizer], ranks: int, rank: int = 0) -> Layout:
        layout = super().layout_for(module, optimizers, ranks, rank)
        layout.assign_all_owners(optimizers, self.sharding.bucket_bytes)
        return layout
