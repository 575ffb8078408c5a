"""The processes of a run, arranged on named axes."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.strategies.comm.group import Connections, Group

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
    grid = _rank_grid(sizes)
    return Mesh(
        world=world,
        data=_subgroup(world, grid.movedim(2, 0).reshape(-1, sizes.data)),
        replicate=_subgroup(world, grid.movedim(0, 2).reshape(-1, sizes.replicate)),
        shard=_subgroup(world, grid.movedim(1, 2).reshape(-1, sizes.shard)),
        tensor=_subgroup(world, grid.reshape(-1, sizes.tensor)),
    )


def _rank_grid(sizes: MeshSizes) -> Tensor:
    return torch.arange(sizes.world, device="cpu").view(tuple(sizes))


def _subgroup(world: Group, members: Tensor) -> Group:
    """This rank's group, when each row of `members` holds the world ranks of one group."""
    size = members.shape[1]
    if size == world.size:
        return world
    if size == 1:
        return Group()
    groups: list[list[int]] = members.tolist()
    backend = world.connections.device_backend

    def connect() -> Connections:
        control, _ = dist.new_subgroups_by_enumeration(groups, world.timeout, backend="gloo")
        tensors, _ = dist.new_subgroups_by_enumeration(groups, world.timeout, backend)
        return Connections(control, tensors, world.timeout)

    connections = world.connections.cached((backend, *map(tuple, groups)), connect)
    return Group(connections.control.rank(), size, connections)
