"""The processes of a run, arranged on named axes."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fulmen.strategies.comm.group import Group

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
