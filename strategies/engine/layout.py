"""Where each parameter lives. Optimizers, norms, checkpoints, averages and the planner all read this one record.

A Layout is arithmetic on shapes and mesh sizes. It needs no process group, so the planner can make one for any number
of ranks.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.comm.group import Group
from fulmen.strategies.comm.mesh import Axis, MeshSizes
from fulmen.strategies.common.optimizers import is_elementwise, parameters_of
from fulmen.strategies.engine.shards import Shard

_ONE_PROCESS = MeshSizes()


class Split(NamedTuple):
    """Dimension `dim` of a tensor is cut into one part for each rank along the mesh's `axis`."""

    axis: Axis
    dim: int


#: How full sharding cuts a weight.
ROWS = Split("shard", 0)


@dataclass(frozen=True)
class Partition:
    """How one tensor is divided, as the process with world rank `rank` sees it. Without splits the tensor is whole."""

    splits: tuple[Split, ...] = ()
    sizes: MeshSizes = _ONE_PROCESS
    rank: int = 0

    @property
    def is_split(self) -> bool:
        return bool(self.splits)

    def region(self, shape: tuple[int, ...], rank: int | None = None) -> tuple[slice, ...]:
        """The indices that a rank holds, by default this one. As with `torch.chunk`, the last parts may be smaller."""
        coordinates = self.sizes.coordinates(self.rank if rank is None else rank)
        region = [slice(0, length) for length in shape]
        if not shape:  # a scalar, such as an optimizer's step count, is never cut
            return ()
        for axis, dim in self.splits:
            start, stop = region[dim].start, region[dim].stop
            length = -(-(stop - start) // getattr(self.sizes, axis))
            first = min(start + coordinates[axis] * length, stop)
            region[dim] = slice(first, min(first + length, stop))
        return tuple(region)

    def local(self, whole: Tensor, rank: int | None = None) -> Tensor:
        """A view of the part of `whole` that a rank holds, by default this one."""
        return whole[self.region(whole.shape, rank)] if self.splits and whole.dim() else whole

    def is_first_copy(self, rank: int | None = None) -> bool:
        """Several ranks may hold the same part. The first of them saves it, and counts it in a norm."""
        split_axes = {split.axis for split in self.splits}
        coordinates = self.sizes.coordinates(self.rank if rank is None else rank)
        return all(index == 0 for axis, index in coordinates.items() if axis not in split_axes)

    def as_shard(self, part: Tensor, shape: tuple[int, ...]) -> Shard | Tensor:
        """This rank's `part` of a tensor of `shape`, in the form that a checkpoint takes."""
        if not self.splits or not part.dim():
            return part
        if not self.is_first_copy():
            return Shard(tuple(shape), part.dtype)
        return Shard.at(tuple(indices.start for indices in self.region(shape)), part, tuple(shape))

    def complete(self, wholes: Iterable[Tensor], world: Group) -> None:
        """Each rank has written its own part of `wholes`: fill in the rest. Every rank must call this."""
        wholes = [whole for whole in wholes if self.splits and whole.dim()]
        for rank in filter(self.is_first_copy, range(self.sizes.world)):
            parts = (self.local(whole, rank) for whole in wholes)
            world.broadcast_tensors((part for part in parts if part.numel()), rank)


class Layout:
    """A parameter is whole on every rank, unless it is recorded here as split. It may also have an owner.

    - Split: each rank holds only a part of the weight, of its gradient and of its optimizer state.
    - Owned: one data rank keeps the optimizer state and takes the step, as in ZeRO.
    """

    def __init__(self, sizes: MeshSizes = _ONE_PROCESS, rank: int = 0) -> None:
        self.sizes, self.rank = sizes, rank
        #: The blocks whose parameters are split by rows and gathered together.
        self.blocks: dict[nn.Module, list[Tensor]] = {}
        #: Whole parameters that have one owner and whose gradients travel together.
        self.buckets: list[list[Tensor]] = []
        #: The layers whose parameters torch's `fully_shard` replaces while they compute.
        self.torch_sharded_layers: set[nn.Module] = set()
        #: The bytes of parameters that each data rank owns.
        self.owned_bytes = [0] * sizes.data
        self._splits: dict[Tensor, tuple[Split, ...]] = {}
        self._owners: dict[Tensor, int] = {}
        #: For weights that are whole again after a run: how their optimizer state is still split.
        self._former_splits: dict[Tensor, tuple[Split, ...]] = {}

    # Reading

    @property
    def is_sharded(self) -> bool:
        """Whether any parameter is split or owned."""
        return bool(self._splits or self._owners)

    @property
    def has_splits(self) -> bool:
        return bool(self._splits)

    def is_split(self, parameter: Tensor) -> bool:
        return parameter in self._splits

    def partition(self, parameter: Tensor) -> Partition:
        """How the weight itself is divided."""
        return Partition(self._splits.get(parameter, ()), self.sizes, self.rank)

    def state_partition(self, parameter: Tensor | None = None) -> Partition:
        """How state of the weight's shape, such as its average, is divided: also where the weight itself is whole."""
        splits = () if parameter is None else self._splits.get(parameter, ())
        if self.sizes.shard > 1 and not splits:
            splits = (ROWS,)
        return Partition(splits, self.sizes, self.rank)

    def optimizer_partition(self, parameter: Tensor) -> Partition:
        """How the state of an optimizer that steps each rank's part is divided, during the run and after it."""
        splits = self._splits.get(parameter) or self._former_splits.get(parameter, ())
        return Partition(splits, self.sizes, self.rank)

    def owner(self, parameter: Tensor) -> int | None:
        """The data rank that steps the parameter, if only one does."""
        return self._owners.get(parameter)

    def is_owned_here(self, parameter: Tensor) -> bool:
        return self._owners.get(parameter) == self.rank // self.sizes.tensor

    def counts_in_norm(self, parameter: Tensor) -> bool:
        """Whether this rank's gradient goes into a sum over all ranks, which must have each value once."""
        splits = self._splits.get(parameter, ())
        if parameter not in self._owners or any(split.axis == "shard" for split in splits):
            return self.partition(parameter).is_first_copy()
        return self.is_owned_here(parameter) and (bool(splits) or self.rank % self.sizes.tensor == 0)

    # Writing

    def split(self, parameters: Iterable[Tensor], *splits: Split) -> None:
        for parameter in parameters:
            self._splits[parameter] = (*self._splits.get(parameter, ()), *splits)

    def split_block(self, block: nn.Module, parameters: list[Tensor]) -> None:
        self.blocks[block] = parameters
        self.split(parameters, ROWS)

    def assign_owner(self, parameters: list[Tensor], owner: int | None = None) -> int:
        """Give `parameters` to `owner`, by default the data rank that owns least so far."""
        if owner is None:
            owner = self.owned_bytes.index(min(self.owned_bytes))
        self.owned_bytes[owner] += _nbytes(parameters)
        self._owners.update(dict.fromkeys(parameters, owner))
        return owner

    def assign_buckets(self, parameters: list[Tensor], cap_bytes: float) -> list[list[Tensor]]:
        """Put neighbouring parameters into new buckets, and give each bucket an owner. Returns those buckets."""
        # Several buckets a rank, or one rank would get much more than another; but a small model needs few.
        bytes_per_rank = _nbytes(parameters) / self.sizes.data
        cap_bytes = min(cap_bytes, max(bytes_per_rank / 8, min(bytes_per_rank / 2, 2**20), 1))
        buckets = sorted(_partition_into_buckets(parameters, cap_bytes), key=_nbytes, reverse=True)
        for bucket in buckets:
            self.assign_owner(bucket)
        self.buckets += buckets
        return buckets

    def assign_all_owners(self, optimizers: Iterable[Optimizer], cap_bytes: float) -> None:
        """The owners that a run with these optimizers has after its first step."""
        trained = {
            optimizer: [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
            for optimizer in optimizers
        }
        parameters = dict.fromkeys(itertools.chain(*trained.values()))
        self.assign_buckets([parameter for parameter in parameters if not self.is_split(parameter)], cap_bytes)
        for optimizer in trained:
            if not is_elementwise(optimizer):  # it needs whole tensors, so an owner steps the split ones too
                for parameter in trained[optimizer]:
                    if self.owner(parameter) is None:
                        self.assign_owner([parameter])

    def make_whole(self) -> None:
        """The split parameters are whole again."""
        for parameter in list(self._splits):
            self._former_splits[parameter] = self._splits.pop(parameter)
            self._owners.pop(parameter, None)
        self.blocks.clear()


def _partition_into_buckets(parameters: list[Tensor], cap_bytes: float) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    filling: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for parameter in reversed(parameters):  # about the order in which gradients arrive
        bucket = filling.get((parameter.dtype, parameter.device))
        size = 0 if bucket is None else _nbytes(bucket)
        if bucket is None or (size + parameter.nbytes > cap_bytes and size > cap_bytes / 4):
            bucket = filling[parameter.dtype, parameter.device] = []
            buckets.append(bucket)
        bucket.append(parameter)
    return buckets


def _nbytes(parameters: list[Tensor]) -> int:
    return sum(parameter.nbytes for parameter in parameters)
