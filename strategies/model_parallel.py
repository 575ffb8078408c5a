"""Tensor parallel: several processes compute one batch, each with a part of the large layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer

from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.comm.group import Group
from fulmen.strategies.comm.mesh import MeshSizes
from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common.blocks import Policy, find_blocks, parameters_by_block
from fulmen.strategies.common.errors import ConfigurationError, require_int
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.engine.buckets import BufferPool
from fulmen.strategies.engine.layout import ROWS, Layout, Split
from fulmen.strategies.engine.masters import MasterWeights
from fulmen.strategies.engine.meta_init import DiskBackedInit
from fulmen.strategies.engine.options import ShardingOptions
from fulmen.strategies.engine.parts import Parts
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.reducers.base import Reducer
from fulmen.strategies.engine.reducers.sharded import ShardedReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.tensor_parallel import by_hand
from fulmen.strategies.tensor_parallel.placement import SplitModule, TensorParallelPlacement
from fulmen.strategies.tensor_parallel.plan import Plan, resolve_plan, split_dims
from fulmen.strategies.tensor_parallel.steps import PartsReducer, PartsStepper, ShardedPartsStepper

_BUCKET_BYTES = 25 * 2**20


class ModelParallelStrategy(DistributedStrategy):
    """`tensor_parallel_size` neighbouring processes compute each batch together. Their groups are data parallel.

    `plan` maps patterns of layer names to styles, such as `{"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}`.
    Without one, the plan of a transformers model is used, or the module splits its layers over `self.device_mesh` in
    `configure_model`, or `parallelize_fn(model, device_mesh)` does so in place.
    A size that is "auto" takes what the other leaves; if both are, each node is one group.

    With `sharded`, the data-parallel ranks shard the blocks that `auto_wrap_policy` names, as under FSDPStrategy.
    `check_plan` runs one split module of each kind whole as well, at its first call, and compares the results.
    """

    needs_fillers = True
    ddp_options: Mapping[str, Any] = {"bucket_cap_mb": None, "gradient_as_bucket_view": True}

    def __init__(
        self,
        data_parallel_size: int | str = "auto",
        tensor_parallel_size: int | str = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        *,
        plan: Plan | None = None,
        sharded: bool = False,
        auto_wrap_policy: Policy | None = None,
        check_plan: bool = True,
        parallelize_fn: Callable[[Any, DeviceMesh], Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout, **options)
        for name, size in ("data_parallel_size", data_parallel_size), ("tensor_parallel_size", tensor_parallel_size):
            if size != "auto":
                require_int(name, size, 1)
        if plan is not None and not (isinstance(plan, Mapping) and all(isinstance(pattern, str) for pattern in plan)):
            raise ConfigurationError(f"plan={plan!r} is not valid. Give a dict, such as {{'blocks.*.up': 'colwise'}}.")
        if auto_wrap_policy is not None and not sharded:
            raise ConfigurationError("auto_wrap_policy names the blocks to shard. Add sharded=True, or leave it out.")
        self.data_parallel_size, self.tensor_parallel_size = data_parallel_size, tensor_parallel_size
        self.saves_folders = save_distributed_checkpoint
        self.plan = plan
        self.sharded = sharded
        self.auto_wrap_policy: Policy = "auto" if auto_wrap_policy is None else auto_wrap_policy
        self.check_plan = check_plan
        self.parallelize_fn = parallelize_fn

    @property
    def label(self) -> str:  # type: ignore[override]
        return "tensor_parallel_sharded" if self.sharded else "tensor_parallel"

    @property
    def sharding(self) -> ShardingOptions | None:  # type: ignore[override]
        return self._options if self.sharded else None

    @property
    def _options(self) -> ShardingOptions:
        return ShardingOptions(False, _BUCKET_BYTES, None, False, False, shards_weights=self.sharded)

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        super().configure(hardware, precision)
        self._mesh_sizes(self.world.size)

    def _mesh_sizes(self, ranks: int) -> MeshSizes:
        data: Any = self.data_parallel_size
        tensor: Any = self.tensor_parallel_size
        if tensor == "auto":
            tensor = min(self.world.local_size, ranks) if data == "auto" else max(ranks // data, 1)
        data = ranks // tensor if data == "auto" else data
        if data * tensor != ranks:
            pairs = ", ".join(f"{ranks // size} x {size}" for size in range(1, ranks + 1) if ranks % size == 0)
            raise ConfigurationError(
                f"data_parallel_size={self.data_parallel_size!r} and tensor_parallel_size="
                f"{self.tensor_parallel_size!r} do not divide the {ranks} processes. The sizes that would work, as "
                f"data x tensor, are {pairs}."
            )
        return MeshSizes(shard=data, tensor=tensor) if self.sharded else MeshSizes(replicate=data, tensor=tensor)

    @property
    def device_mesh(self) -> DeviceMesh:
        """torch's form of the mesh, with the axes "data_parallel" and "tensor_parallel". Connect first."""
        if self.mesh.world.control is None:
            raise ConfigurationError("The mesh exists once the processes run: in a hook, or after fabric.launch().")
        shape, names = (self.mesh.data.size, self.mesh.tensor.size), (by_hand.DATA, by_hand.TENSOR)
        key = "device mesh", self.device.type, shape
        return self.mesh.world.connections.cached(
            key, lambda: init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        )

    @property
    def named_mesh(self) -> DeviceMesh | None:
        return None if self.mesh.world.control is None else self.device_mesh

    def connect(self, model: nn.Module | None = None) -> None:
        super().connect(model)
        if model is None:
            self.device_mesh  # noqa: B018  Every rank must take part in making it.

    @cached_property
    def _between_runs(self) -> SplitModule:
        return SplitModule()

    @contextmanager
    def building(self) -> Iterator[None]:
        """Large weights are built in scratch files, from which each is read when it is split."""
        disk_init = self._between_runs.disk_init = DiskBackedInit()
        with super().building(), disk_init.building(), by_hand.DrawsWhole(self.mesh):
            yield

    def setup_module(self, module: nn.Module) -> None:
        if self.parallelize_fn is not None:
            with by_hand.DrawsWhole(self.mesh):
                by_hand.parallelize_once(module, self.parallelize_fn, self.device_mesh)
        if any(map(by_hand.is_sharded_by_torch, module.parameters())):
            if self.sharded:
                raise ConfigurationError("The module calls fully_shard itself. Leave out sharded=True.")
            self.mesh = replace(self.mesh, replicate=Group(), shard=self.mesh.data)
        self._between_runs = SplitModule.of(module, self.mesh.sizes) or self._between_runs
        super().setup_module(module)

    def _build_parts(self, run: RunState) -> Parts:
        shards = self.sharded and run.mesh.data.size > 1
        options, pool = replace(self._options, shards_weights=shards), BufferPool()
        requests = RequestChannel(run.mesh.data if shards else Group())
        placement = TensorParallelPlacement(
            *(run, options, self.auto_wrap_policy, self._between_runs, requests, pool),
            plan=self.plan,
            device_mesh=self.device_mesh[by_hand.TENSOR],
            checks_plan=self.check_plan,
        )
        if shards:
            reducer = ShardedReducer(run, options, placement, requests, pool)
            masters = MasterWeights(in_float32=False, on_host=False)
            return Parts(placement, reducer, ShardedPartsStepper(run, options, placement, reducer, masters))
        replicated = PartsReducer(run, {**self.ddp_options}, None, None) if run.mesh.data.size > 1 else Reducer(run)
        return Parts(placement, replicated, PartsStepper(run, placement, replicated))

    def layout_for(self, module: nn.Module, optimizers: list[Optimizer], ranks: int, rank: int = 0) -> Layout:
        layout = super().layout_for(module, optimizers, ranks, rank)
        if layout.sizes.tensor > 1:
            parameters = {plain_name(name): value for name, value in module.named_parameters(remove_duplicate=False)}
            for name, dim in split_dims(module, resolve_plan(module, self.plan, layout.sizes.tensor)).items():
                layout.split([parameters[name]], Split("tensor", dim))
        if layout.sizes.shard > 1:
            blocks = find_blocks(module, self.auto_wrap_policy, "auto_wrap_policy")
            for block, of_block in parameters_by_block(module, blocks):
                layout.split_block(block, of_block)
            for parameter in filter(layout.is_split, module.parameters()):
                if all(split.axis == "tensor" for split in layout.partition(parameter).splits):
                    layout.split([parameter], ROWS)
            layout.assign_all_owners(optimizers, _BUCKET_BYTES)
        return layout
