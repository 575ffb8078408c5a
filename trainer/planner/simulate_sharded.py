"""What the sharded strategies hold and send. This follows reducer.py, owned_bucket.py and fsdp_unit.py."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.planner.recorder import Trace
from fulmen.planner.simulate import DistributedReplay, Footprint, Workload, total_bytes
from fulmen.strategies.common.blocks import find_blocks, parameters_by_block
from fulmen.strategies.common.optimizers import is_elementwise, parameters_of
from fulmen.strategies.engine.owned_bucket import partition_into_buckets


@dataclass(eq=False)
class _Bucket:
    """Whole tensors with an `owner`, or the parameters of a `block`."""

    parameters: list[Tensor]
    nbytes: int
    owner: int | None = None
    block: nn.Module | None = None
    #: The parameters whose gradient has come in this backward pass, and has not been sent.
    arrived: set[Tensor] = field(default_factory=set)
    #: The scratch buffers that it holds.
    lent: list[int] = field(default_factory=list)
    has_gradients: bool = False


class ShardedReplay(DistributedReplay):
    """Stages 1 and 2. `place` says which rank this is, counted from the one that owns most."""

    def __init__(self, strategy: Any, work: Workload, trace: Trace, ranks: int, place: int = 0) -> None:
        super().__init__(strategy, work, trace, ranks)
        self.steps_on_host, self.steps_masters, self.shards = strategy.cpu_offload, strategy.master_weights, ranks
        self.buckets = {each: bucket for bucket in self.find_units() for each in bucket.parameters}
        #: The parameters of which each rank holds a slice. All others are whole, with an owner.
        self.sliced = set(self.buckets)
        loads = [0] * ranks
        trained = [each for each in self.optimized if each.requires_grad and each not in self.sliced]
        for owner, parameters in partition_into_buckets(trained, loads, strategy.bucket_cap_mb * 2**20):
            self.buckets |= dict.fromkeys(parameters, _Bucket(parameters, total_bytes(parameters), owner))
        #: Optimizers that need whole tensors step the sliced ones at an owner too.
        self.owners = {each: bucket.owner for each, bucket in self.buckets.items()}
        for optimizer in work.optimizers:
            for parameter in self._stepped(optimizer):
                if parameter in self.sliced and not is_elementwise(optimizer):
                    owner = self.owners[parameter] = loads.index(min(loads))
                    loads[owner] += parameter.nbytes
        self.rank = sorted(range(ranks), key=lambda rank: -loads[rank])[place]
        self.in_flight: _Bucket | None = None
        #: The sizes of the scratch buffers that nobody holds.
        self.free: list[int] = []

    def find_units(self) -> list[_Bucket]:
        """The blocks that are sliced."""
        return []

    def _stepped(self, optimizer: Optimizer) -> list[Tensor]:
        return [each for each in parameters_of(optimizer) if each in self.reached]

    def _master_bytes(self, parameter: Tensor) -> int:
        has_master = self.strategy.master_weights or self.strategy.cpu_offload
        if not has_master or parameter in self.sliced or self.owners.get(parameter) != self.rank:
            return 0
        return 4 * parameter.numel() if self.strategy.master_weights else parameter.nbytes

    def set_up(self) -> None:
        super().set_up()
        self.hold("optimizer", sum(map(self._master_bytes, self.owners)), self.steps_on_host)

    def stepped_bytes(self, optimizer: Optimizer, parameter: Tensor) -> int:
        if parameter in self.sliced and is_elementwise(optimizer):
            return self.weight_bytes(parameter)
        return self._master_bytes(parameter) or parameter.nbytes * (self.owners.get(parameter) == self.rank)

    def part(self, parameter: Tensor) -> int:
        return -(-len(parameter) // self.shards) * parameter.shape[1:].numel() if parameter.dim() else 1

    # Scratch buffers, which on a CPU are kept for the next taker

    def take(self, nbytes: float) -> int:
        self.free.sort()
        if fitting := next((size for size in self.free if size >= nbytes), 0):
            self.free.remove(fitting)
            return fitting
        self.hold("buffers", -self.free.pop() if self.free else 0)
        self.hold("buffers", round(nbytes))
        return round(nbytes)

    def give_back(self, *sizes: int) -> None:
        if self.work.on_cpu:
            self.free.extend(sizes)
        else:
            self.hold("buffers", -sum(sizes))

    # Gradients

    def sent_bytes(self, bucket: _Bucket) -> int:
        dtype = self.strategy.reduce_dtype or bucket.parameters[0].dtype
        return bucket.nbytes * dtype.itemsize // bucket.parameters[0].element_size()

    def on_gradient(self, parameter: Tensor) -> None:
        bucket = self.buckets.get(parameter)
        if bucket is None:  # no optimizer has it
            return super().on_gradient(parameter)
        self.has_gradient.add(parameter)
        if bucket is self.in_flight:
            self.land()
        if not bucket.arrived:
            self.open(bucket)
        if self.strategy.stage == 1 and not self.is_last:  # it accumulates where it is
            return
        bucket.arrived.add(parameter)
        if bucket.arrived >= self.reached.intersection(bucket.parameters):
            self._send(bucket)

    def on_end(self, _: None) -> None:
        for bucket in dict.fromkeys(self.buckets.values()):
            if bucket.arrived:
                self._send(bucket)
        self.land()

    def _send(self, bucket: _Bucket) -> None:
        self.land()
        self.launch(bucket)
        self.in_flight, bucket.arrived = bucket, set()

    def open(self, bucket: _Bucket) -> None:
        if bucket.owner != self.rank and self.strategy.stage == 2:
            bucket.lent.append(self.take(bucket.nbytes))
        elif not bucket.has_gradients:
            bucket.has_gradients = True
            self.hold("gradients", bucket.nbytes)

    def launch(self, bucket: _Bucket) -> None:
        receives = self.work.on_cpu and self.ranks == self.strategy.stage == 2 and bucket.owner == self.rank
        if self.strategy.reduce_dtype is not None or receives:
            bucket.lent.append(self.take(self.sent_bytes(bucket)))
        # Stage 1's all-reduce goes round the ring twice.
        self.traffic += self.ring * self.sent_bytes(bucket) * (2 if self.strategy.stage == 1 else 1)

    def land(self) -> None:
        if self.in_flight is not None:
            self.give_back(*self.in_flight.lent)
            self.in_flight.lent, self.in_flight = [], None

    def on_clear(self, parameter: Tensor) -> None:
        if parameter in self.buckets:  # the bucket is freed when the next step begins
            self.has_gradient.discard(parameter)
        else:
            super().on_clear(parameter)

    def on_begin(self, _: None) -> None:
        for bucket in dict.fromkeys(self.buckets.values()):
            if bucket.has_gradients and self.has_gradient.isdisjoint(bucket.parameters):
                bucket.has_gradients, nbytes = False, bucket.nbytes / (1 if bucket.block is None else self.shards)
                self.hold("gradients", -nbytes, self.rests_on_host(bucket.parameters[0]))

    def on_step(self, optimizer: Optimizer) -> None:
        stepped = self._stepped(optimizer)
        masters = sum(map(self._master_bytes, stepped))  # each gets a copy of its gradient
        wholes = total_bytes(each for each in stepped if each in self.sliced and self.owners[each] == self.rank)
        self.borrow(masters + 2 * wholes + self.temporaries(optimizer), self.steps_on_host)
        owned = {self.buckets[each] for each in parameters_of(optimizer) if each in self.buckets}
        self.traffic += self.ring * sum(bucket.nbytes for bucket in owned if bucket.block is None)
        if not is_elementwise(optimizer):  # weights and gradients go to an owner, and the weights come back
            self.traffic += 3 * self.ring * total_bytes(self.sliced.intersection(stepped))
        if self.steps_on_host and not self.work.on_cpu:
            self.offload_traffic += 3 * total_bytes(filter(self._master_bytes, stepped))


class FSDPReplay(ShardedReplay):
    """A block is gathered when an operation first reads one of its weights, in each of the two passes."""

    def find_units(self) -> list[_Bucket]:
        strategy, module = self.strategy, self.work.module
        self.gathered: dict[_Bucket, None] = {}
        self.in_backward = False
        if strategy.device_mesh is not None or strategy.sharding_strategy == "HYBRID_SHARD":
            shards = strategy.device_mesh[1] if strategy.device_mesh else strategy.world.local_size
            self.shards = min(shards, self.ranks)
        blocks = find_blocks(module, strategy.auto_wrap_policy, "auto_wrap_policy") if self.shards > 1 else []
        self.units = {
            block: _Bucket(own, self.shards * sum(self.part(each) * each.element_size() for each in own), block=block)
            for block, own in parameters_by_block(module, blocks)
        }
        #: A block stays gathered while one inside it runs.
        self.inside = {unit: set(block.modules()) for block, unit in self.units.items()}
        return list(self.units.values())

    def set_up(self) -> None:
        super().set_up()
        if not self.work.on_cpu:  # beside the running block, FSDP2 has the next one's gather under way
            self.hold("buffers", max((unit.nbytes for unit in self.units.values()), default=0))

    def weight_bytes(self, tensor: Tensor) -> int:
        return self.part(tensor) * tensor.element_size() if tensor in self.sliced else tensor.nbytes

    def rests_on_host(self, tensor: Tensor) -> bool:
        return self.steps_on_host and tensor in self.sliced

    @property
    def reshards(self) -> bool:
        return self.strategy.sharding_strategy != "SHARD_GRAD_OP"

    def on_use(self, parameter: Tensor) -> None:
        unit = self.buckets[parameter] if parameter in self.sliced else None
        if unit is None or unit in self.gathered:
            return
        for other in list(self.gathered) if self.reshards else ():
            if unit.block not in self.inside[other] and other.block not in self.inside[unit]:
                self._release(other)
        buffer = self.take(unit.nbytes)
        self.hold("buffers", unit.nbytes)
        self.give_back(buffer)
        self.gathered[unit] = None
        self._move(unit.nbytes)

    def _move(self, nbytes: int) -> None:
        self.traffic += nbytes * (self.shards - 1) / self.shards
        self.offload_traffic += nbytes / self.shards * (self.steps_on_host and not self.work.on_cpu)

    def _release(self, unit: _Bucket) -> None:
        if unit in self.gathered:
            del self.gathered[unit]
            self.hold("buffers", -unit.nbytes)

    def on_leave(self, layer: nn.Module) -> None:
        if layer in self.units and self.reshards and not self.in_backward:
            self._release(self.units[layer])

    def on_gradient(self, parameter: Tensor) -> None:
        self.in_backward = True
        self.on_use(parameter)
        super().on_gradient(parameter)

    def on_end(self, _: None) -> None:
        super().on_end(None)
        self.in_backward = False
        for unit in list(self.gathered):
            self._release(unit)

    def open(self, bucket: _Bucket) -> None:
        if bucket.block is None:
            return super().open(bucket)
        bucket.lent.append(self.take(self.sent_bytes(bucket)))

    def launch(self, bucket: _Bucket) -> None:
        if bucket.block is None:
            return super().launch(bucket)
        sent, replicas = self.sent_bytes(bucket), self.ranks // self.shards
        bucket.lent.append(self.take(sent / self.shards * (self.shards - 1 if self.work.on_cpu else 1)))
        self._move(sent)
        self.traffic += 2 * sent / self.shards * (replicas - 1) / replicas
        self._release(bucket)

    def _send(self, bucket: _Bucket) -> None:
        super()._send(bucket)
        if bucket.block is not None and self.work.on_cpu:
            self.land()

    def land(self) -> None:
        bucket = self.in_flight
        if bucket is not None and bucket.block is not None and not bucket.has_gradients:
            bucket.has_gradients = True
            self.hold("gradients", bucket.nbytes / self.shards, self.steps_on_host)
        super().land()


def fullest(kind: type[ShardedReplay], strategy: Any, work: Workload, trace: Trace, ranks: int) -> Footprint:
    """The rank that owns most is not always the fullest: its gradients may come late, when activations have gone."""
    found = (kind(strategy, work, trace, ranks, place).footprint() for place in range(min(ranks, 2)))
    return max(found, key=lambda each: each.peak)
