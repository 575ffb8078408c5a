"""The processes of a run, arranged on named axes."""

import math
import operator
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.strategies.comm.group import Connections, Group
from fulmen.strategies.comm.messages import Message, encode

Axis = Literal["replicate", "shard", "tensor"]


class MeshSizes(NamedTuple):
    """The number of ranks along each axis. Neighbouring ranks differ on the last one."""

    #: Copies of the sharded state. Each works on different batches.
    replicate: int = 1
    #: Ranks that divide one copy of the state among themselves. Each works on different batches.
    shard: int = 1
    #: Ranks that compute one batch together.
    tensor: int = 1

    @property
    def world(self) -> int:
        return math.prod(self)

    @property
    def data(self) -> int:
        return self.replicate * self.shard

    def coordinates(self, rank: int) -> dict[Axis, int]:
        """Where the process with this world rank is on each axis."""
        data_rank, tensor = divmod(rank, self.tensor)
        replicate, shard = divmod(data_rank, self.shard)
        return {"replicate": replicate, "shard": shard, "tensor": tensor}

    def groups(self, *axes: Axis) -> list[list[int]]:
        """The world ranks, in groups whose members differ only on these axes."""
        dims = [self._fields.index(axis) for axis in axes]
        grid = _rank_grid(self).movedim(dims, list(range(-len(dims), 0)))
        return grid.reshape(-1, math.prod(self[dim] for dim in dims)).tolist()


@dataclass(frozen=True)
class Mesh:
    """The groups that this process belongs to. Choose the group by what is counted, even where two are the same."""

    #: All processes. For stops, signals, saves and barriers.
    world: Group = field(default_factory=Group)
    #: Processes with different batches. For splitting data, loss weights, metrics, seeds, predictions and captures.
    data: Group = field(default_factory=Group)
    replicate: Group = field(default_factory=Group)
    shard: Group = field(default_factory=Group)
    tensor: Group = field(default_factory=Group)

    @property
    def sizes(self) -> MeshSizes:
        return MeshSizes(self.replicate.size, self.shard.size, self.tensor.size)

    def gather_once(self, values: dict[Any, Any], tag: str) -> list[dict[Any, Any]]:
        """Each data rank's `values`, the same on all ranks. A key has the value of the first tensor peer with it."""
        by_rank, peers = self.world.gather(values, tag), self.tensor.size
        return [dict(ChainMap(*by_rank[first : first + peers])) for first in range(0, len(by_rank), peers)]

    def device_mesh(self, device_type: str) -> Any:
        """The data ranks as torch's DTensor takes them: the shard axis, after the replicate axis if there is one."""
        from torch.distributed.device_mesh import DeviceMesh

        def make() -> DeviceMesh:
            if self.replicate.size == 1:
                return DeviceMesh.from_group(self.shard.channel(), device_type)
            process_groups = [self.replicate.channel(), self.shard.channel()]
            ranks = _rank_grid(self.sizes)[:, :, self.tensor.rank]
            return DeviceMesh.from_group(process_groups, device_type, ranks, mesh_dim_names=("replicate", "shard"))

        return self.world.connections.cached((device_type, self.sizes), make)


def build_mesh(world: Group, sizes: MeshSizes) -> Mesh:
    """Every rank must call this."""
    data, tensor = _subgroup(world, sizes.groups("replicate", "shard")), _subgroup(world, sizes.groups("tensor"))
    replicate, shard = _subgroup(world, sizes.groups("replicate")), _subgroup(world, sizes.groups("shard"))
    if data.size > 1 and tensor.size > 1:
        data = _DataGroup(data, tensor)
        world = _WorldGroup(world, data)
    return Mesh(world, data, replicate, shard, tensor)


class _DataGroup(Group):
    """Before each exchange, a rank meets its tensor peers. So it serves their requests, and carries their flags."""

    def __init__(self, data: Group, peers: Group) -> None:
        super().__init__(data.rank, data.size, data.connections)
        self._peers = peers

    def _meet(self, value: Any, tag: str, encoder: Callable[[Message], bytes]) -> list[Any]:
        self.meet_peers(None, tag)
        return super()._meet(value, tag, encoder)

    def meet_peers(self, value: Any, tag: str) -> list[Any]:
        self.announce_collective()
        values, flags = zip(*self._peers.gather((value, self.connections.raised_flags), tag), strict=True)
        self.connections.raised_flags = reduce(operator.or_, flags)
        return list(values)


class _WorldGroup(Group):
    """An exchange goes along one axis and then the other, because a rank that waits must serve requests on both."""

    def __init__(self, world: Group, data: _DataGroup) -> None:
        super().__init__(world.rank, world.size, world.connections)
        self._data = data

    def _meet(self, value: Any, tag: str, encoder: Callable[[Message], bytes]) -> list[Any]:
        return list(chain(*Group._meet(self._data, self._data.meet_peers(value, tag), tag, encode)))

    @property
    def _flags(self) -> Connections:
        return self._data.connections

    @property
    def serves_requests(self) -> bool:
        return not self._data.is_settled


def _rank_grid(sizes: MeshSizes) -> Tensor:
    return torch.arange(sizes.world, device="cpu").view(tuple(sizes))


def _subgroup(world: Group, groups: list[list[int]]) -> Group:
    """This rank's group among these."""
    size = len(groups[0])
    if size == world.size:
        return world
    if size == 1:
        return Group()
    backend = world.connections.device_backend

    def connect() -> Connections:
        control, _ = dist.new_subgroups_by_enumeration(groups, world.timeout, backend="gloo")
        tensors, _ = dist.new_subgroups_by_enumeration(groups, world.timeout, backend)
        return Connections(control, tensors, world.timeout)

    connections = world.connections.cached((backend, *map(tuple, groups)), connect)
    return Group(connections.control.rank(), size, connections)
