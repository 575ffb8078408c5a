"""What one rank holds and sends: the events of a traced step, applied to a strategy's Layout.

The Layout says which parameters are split into blocks, which travel in buckets, and who owns them. A parameter that it
does not mention is whole, and its gradient is local or, on several ranks, all-reduced as under DDP.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.planner.footprint import Footprint, MemoryCounter
from fulmen.planner.optimizer_memory import OptimizerMemory
from fulmen.planner.workload import Event, MicroBatch, Trace, Workload
from fulmen.strategies.base import Strategy
from fulmen.strategies.comm.group import BUCKET_BYTES
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import persistent_buffers
from fulmen.strategies.engine.layout import ROWS, Layout, Partition
from fulmen.strategies.engine.options import ShardingOptions

#: One bucket of gradients travels while the next one fills.
_BUCKETS_IN_FLIGHT = 2
_NOT_SHARDED = ShardingOptions(
    keeps_whole_gradients=True,
    bucket_bytes=0,
    reduce_dtype=None,
    master_weights=False,
    cpu_offload=False,
)


def simulate(strategy: Strategy, workload: Workload, trace: Trace, ranks: int) -> Footprint:
    """The footprint of the fullest rank."""
    layout = strategy.layout_for(workload.module, workload.optimizers, ranks)
    # The rank that owns most is not always the fullest: its gradients may come late, when activations have gone.
    count = 2 if any(layout.owned_bytes) else 1
    largest_owners = heapq.nlargest(count, range(layout.sizes.data), key=layout.owned_bytes.__getitem__)
    footprints = [MemorySimulator(strategy, layout, rank, workload, trace).run() for rank in largest_owners]
    fullest = max(footprints, key=lambda footprint: footprint.peak)
    # The host must have room for the rank that offloads most, whichever is the fullest on its device.
    fullest_host = max(footprints, key=lambda footprint: footprint.host)
    return replace(fullest, host=fullest_host.host, offload_traffic=fullest_host.offload_traffic)


@dataclass(eq=False)
class _Bucket:
    """Parameters whose gradients are reduced together: whole ones with one owner, or the split ones of a `block`."""

    parameters: list[Tensor]
    block: nn.Module | None
    #: The size of the whole weights, with a block's padding.
    nbytes: int
    #: The size of the gradients as they travel, and of those that this rank keeps afterwards.
    sent_bytes: int
    kept_bytes: int
    #: The block and all layers inside it.
    layers: set[nn.Module] = field(default_factory=set)


class MemorySimulator:
    """Counts the memory and the traffic of the data rank `rank`."""

    def __init__(self, strategy: Strategy, layout: Layout, rank: int, workload: Workload, trace: Trace) -> None:
        self._layout = layout
        self._rank = rank
        self._workload = workload
        self._trace = trace
        has_peers = layout.sizes.tensor > 1
        sharding = None if has_peers and layout.sizes.data == 1 else strategy.sharding
        self._sharding = sharding or _NOT_SHARDED
        self._uses_ddp = strategy.is_distributed and sharding is None and not (has_peers and layout.sizes.data == 1)
        has_views = strategy.ddp_options.get("gradient_as_bucket_view", has_peers)
        self._has_bucket_views = self._uses_ddp and not workload.manual and has_views
        self._broadcasts_buffers = strategy.broadcast_buffers
        self._moves_to_host = self._sharding.cpu_offload and not workload.on_cpu

        self._blocks = {block: self._split_bucket(block, parameters) for block, parameters in layout.blocks.items()}
        in_blocks = {parameter for parameters in layout.blocks.values() for parameter in parameters}
        for parameter in workload.module.parameters():  # Sharded tensor parallel gathers a part outside them alone.
            if ROWS in layout.partition(parameter).splits and parameter not in in_blocks:
                alone = nn.Module()
                self._blocks[alone] = self._split_bucket(alone, [parameter])
        self._buckets = [*self._blocks.values(), *map(self._owned_bucket, layout.buckets)]
        self._bucket_of = {parameter: bucket for bucket in self._buckets for parameter in bucket.parameters}
        #: The parameters that get a gradient in some step.
        self._trained: set[Tensor] = trace.subjects("gradient")
        self._trainable_bytes = self._part_bytes(
            parameter for parameter in workload.module.parameters() if parameter.requires_grad
        )

        self._memory = MemoryCounter(workload.on_cpu)
        #: In the current micro-batch.
        self._traffic = 0.0
        self._offload_traffic = 0.0
        self._ends_update = True
        #: The parameters that have a gradient, and those that the running backward pass has reached.
        self._has_gradient: set[Tensor] = set()
        self._reached: set[Tensor] = set()
        self._buckets_with_gradients: set[_Bucket] = set()
        self._gathered: set[_Bucket] = set()

    def run(self) -> Footprint:
        self._allocate_weights()
        self._allocate_optimizer_state()
        self._allocate_averages()
        self._allocate_communication_buffers()
        most_traffic = most_offload_traffic = 0.0
        for update in self._trace.updates(self._workload.accumulate):
            traffic = offload_traffic = 0.0
            for micro_batch in update:
                self._run_micro_batch(micro_batch)
                traffic += micro_batch.repeats * self._traffic
                offload_traffic += micro_batch.repeats * self._offload_traffic
            most_traffic = max(most_traffic, traffic)
            most_offload_traffic = max(most_offload_traffic, offload_traffic)
        return self._memory.footprint(most_traffic, most_offload_traffic)

    def _run_micro_batch(self, micro_batch: MicroBatch) -> None:
        self._ends_update = micro_batch.ends_update
        self._traffic = self._offload_traffic = 0.0
        for event in micro_batch.events:
            self._memory.set_activations(event.activations.current, event.activations.peak)
            self._apply(event)
        self._send(self._trace.exchanged_bytes, self._layout.sizes.tensor)
        if self._broadcasts_buffers:
            self._send(total_bytes(persistent_buffers(self._workload.module)))

    def _apply(self, event: Event) -> None:
        match event.kind:
            case "step_start":
                self._free_cleared_buckets()
            case "read":
                self._gather_block_of(event.subject)
            case "gradient":
                self._add_gradient(event.subject)
            case "backward_end":
                self._end_backward()
            case "zero_grad":
                self._clear_gradient(event.subject)
            case "optimizer_step":
                self._step(event.subject)

    def _send(self, nbytes: float, ranks: int | None = None) -> None:
        """One pass over a ring of `ranks`, by default all data ranks. An all-reduce makes two passes."""
        ranks = ranks or self._layout.sizes.data
        self._traffic += nbytes * (ranks - 1) / ranks

    # Sizes

    def _split_bucket(self, block: nn.Module, parameters: list[Tensor]) -> _Bucket:
        local_bytes = sum(map(self._local_bytes, parameters))
        nbytes = local_bytes * self._layout.sizes.shard
        return _Bucket(
            parameters, block, nbytes, self._sent_bytes(parameters, nbytes), local_bytes, set(block.modules())
        )

    def _owned_bucket(self, parameters: list[Tensor]) -> _Bucket:
        nbytes = total_bytes(parameters)
        is_kept = self._sharding.keeps_whole_gradients or self._is_owner(parameters[0])
        return _Bucket(parameters, None, nbytes, self._sent_bytes(parameters, nbytes), nbytes if is_kept else 0)

    def _sent_bytes(self, parameters: list[Tensor], nbytes: int) -> int:
        dtype = parameters[0].dtype
        return nbytes * (self._sharding.reduce_dtype or dtype).itemsize // dtype.itemsize

    def _is_owner(self, parameter: Tensor) -> bool:
        return self._layout.owner(parameter) == self._rank

    def _is_on_host(self, tensor: Tensor) -> bool:
        return self._sharding.cpu_offload and self._layout.is_split(tensor)

    def _local_bytes(self, tensor: Tensor) -> int:
        return _local_numel(self._layout.partition(tensor), tensor) * tensor.element_size()

    def _part_bytes(self, parameters: Iterable[Tensor]) -> int:
        """Of these weights, as far as a tensor peer computes with them."""
        layout = self._layout
        if layout.sizes.tensor == 1:
            return total_bytes(parameters)
        return sum(
            parameter.nbytes // (layout.sizes.tensor if {*layout.partition(parameter).splits} - {ROWS} else 1)
            for parameter in parameters
        )

    def _master_bytes(self, parameter: Tensor) -> int:
        """The copy of a whole weight that its owner steps in its place: in float32, or on the host."""
        if self._layout.is_split(parameter) or not self._is_owner(parameter):
            return 0
        if self._sharding.master_weights:
            return 4 * parameter.numel()
        return parameter.nbytes if self._sharding.cpu_offload else 0

    def _stepped_bytes(self, parameter: Tensor) -> int:
        """The size of the tensor that this rank's optimizer steps for `parameter`."""
        if parameter not in self._trained:
            return 0
        if self._layout.owner(parameter) is None:
            return self._local_bytes(parameter)
        if self._is_owner(parameter):
            return self._master_bytes(parameter) or parameter.nbytes
        return 0

    def _optimizer_memory(self, optimizer: Optimizer) -> dict[Tensor, OptimizerMemory]:
        return self._workload.optimizer_memory(optimizer, self._sharding.cpu_offload, self._sharding.master_weights)

    # What stays throughout training

    def _allocate_weights(self) -> None:
        module = self._workload.module
        for tensor in (*module.parameters(), *module.buffers()):
            self._memory.allocate("parameters", self._local_bytes(tensor), self._is_on_host(tensor))

    def _allocate_optimizer_state(self) -> None:
        on_host = self._sharding.cpu_offload
        for optimizer in self._workload.optimizers:
            for parameter, memory in self._optimizer_memory(optimizer).items():
                self._memory.allocate("optimizer", memory.state * self._stepped_bytes(parameter), on_host)
        self._memory.allocate("optimizer", sum(map(self._master_bytes, self._bucket_of)), on_host)

    def _allocate_averages(self) -> None:
        buffers = set(persistent_buffers(self._workload.module))
        optimized = self._workload.optimized_parameters()
        for average in self._workload.averages:
            for tensor in average.tensors:
                if tensor in buffers:
                    numel = tensor.numel()
                elif tensor.requires_grad and tensor in optimized:
                    numel = _local_numel(self._layout.state_partition(tensor), tensor)
                else:
                    continue
                element_size = max(4, tensor.element_size())  # an average is at least float32
                self._memory.allocate("ema", numel * element_size, average.on_host or self._is_on_host(tensor))

    def _allocate_communication_buffers(self) -> None:
        """DDP's buckets are never freed. The sharded strategies' buffers come and go, and get a fixed allowance."""
        if self._uses_ddp and not self._workload.manual:
            self._memory.allocate("gradients" if self._has_bucket_views else "buffers", self._trainable_bytes)
        largest = heapq.nlargest(_BUCKETS_IN_FLIGHT, map(self._staging_bytes, self._buckets))
        self._memory.allocate("buffers", sum(largest))
        if self._sharding.keeps_whole_gradients:  # An owner receives one bucket at a time.
            self._memory.allocate("buffers", max((bucket.sent_bytes for bucket in self._buckets), default=0))
        if self._blocks:  # The next block arrives while one is running.
            self._memory.allocate("buffers", max(bucket.nbytes for bucket in self._blocks.values()))

    def _staging_bytes(self, bucket: _Bucket) -> int:
        """What a bucket needs for its collectives, beside the gradients that this rank keeps."""
        if bucket.block is not None:
            return bucket.nbytes
        converted_bytes = 0 if self._sharding.reduce_dtype is None else bucket.sent_bytes
        return bucket.nbytes - bucket.kept_bytes + converted_bytes

    # A block is all-gathered when an operation first reads one of its weights, and stays until another one is needed.

    def _gather_block_of(self, parameter: Tensor) -> None:
        bucket = self._bucket_of.get(parameter)
        if bucket is None or bucket.block is None or bucket in self._gathered:
            return
        if self._sharding.reshard_after_forward:
            for other in list(self._gathered):
                is_nested = bucket.block in other.layers or other.block in bucket.layers
                if not is_nested:
                    self._reshard(other)
        self._gathered.add(bucket)
        self._memory.allocate("buffers", bucket.nbytes)
        matrices = self._part_bytes(weight for weight in bucket.parameters if weight.dim() > 1 and weight.itemsize == 4)
        self._send_among_shards(bucket.nbytes - (matrices // 2 if self._workload.is_mixed else 0))

    def _reshard(self, bucket: _Bucket) -> None:
        if bucket in self._gathered:
            self._gathered.remove(bucket)
            self._memory.free("buffers", bucket.nbytes)

    def _send_among_shards(self, nbytes: int) -> None:
        """An all-gather or a reduce-scatter of a block."""
        shards = self._layout.sizes.shard
        self._send(nbytes, shards)
        if self._moves_to_host:
            self._offload_traffic += nbytes / shards

    # Gradients

    def _add_gradient(self, parameter: Tensor) -> None:
        self._reached.add(parameter)
        if parameter in self._bucket_of:
            self._add_to_bucket(parameter, self._bucket_of[parameter])
        elif self._has_bucket_views:
            self._add_to_bucket_view(parameter)
        elif parameter not in self._has_gradient:
            self._has_gradient.add(parameter)
            self._memory.keep_gradient("gradients", self._part_bytes([parameter]))

    def _add_to_bucket(self, parameter: Tensor, bucket: _Bucket) -> None:
        self._gather_block_of(parameter)
        self._has_gradient.add(parameter)
        if bucket not in self._buckets_with_gradients:
            self._buckets_with_gradients.add(bucket)
            self._memory.allocate("gradients", bucket.kept_bytes, self._is_on_host(parameter))
        if bucket.block is not None and self._reached >= self._trained.intersection(bucket.parameters):
            self._reshard(bucket)

    def _add_to_bucket_view(self, parameter: Tensor) -> None:
        """Under DDP a gradient accumulates beside its bucket, and the update's last backward pass moves it in."""
        if not self._ends_update and parameter not in self._has_gradient:
            self._has_gradient.add(parameter)
            self._memory.keep_gradient("buffers", self._part_bytes([parameter]))
        elif self._ends_update and parameter in self._has_gradient:
            self._has_gradient.remove(parameter)
            self._memory.free("buffers", self._part_bytes([parameter]))

    def _end_backward(self) -> None:
        if self._uses_ddp and self._workload.manual:  # without buckets, after each backward pass
            nbytes = self._part_bytes(self._reached)
            self._memory.allocate_briefly(min(nbytes, BUCKET_BYTES))
            self._send(2 * nbytes)
        elif self._uses_ddp and self._reached and self._ends_update:
            self._send(2 * self._trainable_bytes)
        for bucket in self._buckets:
            if not self._reached.isdisjoint(bucket.parameters):
                self._reduce(bucket)
            self._reshard(bucket)
        self._reached.clear()

    def _reduce(self, bucket: _Bucket) -> None:
        sizes = self._layout.sizes
        if bucket.block is not None:  # a reduce-scatter, and an all-reduce of the result among the replicas
            self._send_among_shards(bucket.sent_bytes)
            self._send(2 * bucket.sent_bytes / sizes.shard if self._ends_update else 0, sizes.replicate)
        elif self._ends_update or not self._sharding.keeps_whole_gradients:  # a reduce to the owner
            self._send(bucket.sent_bytes)

    def _clear_gradient(self, parameter: Tensor) -> None:
        if parameter not in self._has_gradient:
            return
        self._has_gradient.remove(parameter)
        if parameter not in self._bucket_of:  # a bucket is freed when the next step starts
            self._memory.free("gradients", self._part_bytes([parameter]))

    def _free_cleared_buckets(self) -> None:
        for bucket in list(self._buckets_with_gradients):
            if self._has_gradient.isdisjoint(bucket.parameters):
                self._buckets_with_gradients.remove(bucket)
                self._memory.free("gradients", bucket.kept_bytes, self._is_on_host(bucket.parameters[0]))

    # The optimizer's step

    def _step(self, optimizer: Optimizer) -> None:
        layout = self._layout
        parameters = parameters_of(optimizer)
        stepped = [parameter for parameter in parameters if parameter in self._trained]
        with_masters = [parameter for parameter in stepped if self._master_bytes(parameter)]
        # An optimizer that is not elementwise steps split weights whole, at an owner.
        stepped_whole = [
            parameter for parameter in stepped if layout.is_split(parameter) and layout.owner(parameter) is not None
        ]

        master_gradients = sum(map(self._master_bytes, with_masters))
        whole_weights_and_gradients = 2 * total_bytes(filter(self._is_owner, stepped_whole))
        nbytes = master_gradients + whole_weights_and_gradients + self._temporary_bytes(optimizer)
        if self._moves_to_host:  # Weights arrive in pinned buffers. So do gradients, which need no other in their type.
            converted = [weight for weight in with_masters if self._master_bytes(weight) != weight.nbytes]
            nbytes += total_bytes(with_masters) + total_bytes(converted)
        self._memory.allocate_briefly(nbytes, self._sharding.cpu_offload)

        buckets = {self._bucket_of[parameter] for parameter in parameters if parameter in self._bucket_of}
        self._send(sum(bucket.nbytes for bucket in buckets if bucket.block is None))  # owners broadcast their weights
        self._send(3 * total_bytes(stepped_whole))  # weights and gradients go to the owner, and the weights come back
        if self._moves_to_host:  # likewise, to the host and back
            self._offload_traffic += 3 * total_bytes(with_masters)

    def _temporary_bytes(self, optimizer: Optimizer) -> float:
        """The most that the optimizer takes beside its state. It steps one group after another."""
        memory = self._optimizer_memory(optimizer)
        most = 0.0
        for group in optimizer.param_groups:
            sizes = [nbytes for nbytes in map(self._stepped_bytes, group["params"]) if nbytes]
            if sizes:
                most = max(most, memory[group["params"][0]].peak_temporaries(sizes))
        return most


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _local_numel(partition: Partition, tensor: Tensor) -> int:
    """The elements in a rank's part of `tensor`. The Layout is that of rank 0, whose part is never the smaller."""
    return math.prod(indices.stop - indices.start for indices in partition.region(tensor.shape))
