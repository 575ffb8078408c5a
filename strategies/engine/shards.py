"""Tensors of which each rank holds a part, as they appear in a strategy's state."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.torch_private import is_sharded
from fulmen.strategies.common.tree import leaves, map_leaves


@dataclass(eq=False)
class Shard:
    """This rank's part of a tensor of `shape`. Each element is on exactly one rank."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The values of the part, or None if this rank holds none. They are whole rows unless a later dimension is split.
    rows: Tensor | None = None
    #: Where the part begins: in the first dimension, and in the later ones.
    start: int = 0
    later_offsets: tuple[int, ...] = ()

    @property
    def offsets(self) -> tuple[int, ...]:
        """The index, in the whole tensor, of the part's first element."""
        return (self.start, *(self.later_offsets or [0] * len(self.shape)))[: len(self.shape)]

    @property
    def region(self) -> tuple[slice, ...] | None:
        """The part's indices in the whole tensor."""
        if self.rows is None:
            return None
        return tuple(slice(start, start + length) for start, length in zip(self.offsets, self.rows.shape, strict=True))

    @classmethod
    def at(cls, offsets: tuple[int, ...], part: Tensor, shape: tuple[int, ...]) -> "Shard":
        return cls(shape, part.dtype, part, offsets[0], offsets[1:])

    @classmethod
    def whole(cls, tensor: Tensor) -> "Shard":
        return cls(tuple(tensor.shape), tensor.dtype, tensor)

    def elsewhere(self) -> "Shard":
        """The same tensor, as a rank that holds none of it sees it."""
        return Shard(self.shape, self.dtype)


def local_tensor(tensor: Any) -> Tensor:
    """This rank's part of a split tensor, as a plain tensor. Any other tensor is returned as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole_tensor(tensor: Any) -> Tensor:
    """A copy of a split tensor with all its values, where its shards are."""
    return tensor.full_tensor().detach().to(local_tensor(tensor).device)


def share_owned(local_entries: dict[str, Any], group: Group) -> dict[str, Any]:
    """Every rank's entries, when each rank has different ones. Tensors stay where they are, as Shards."""
    held = map_leaves(local_entries, Tensor, lambda tensor: Shard.whole(tensor) if tensor.dim() else tensor)
    descriptions = group.gather(map_leaves(held, Shard, Shard.elsewhere), "save_checkpoint")
    merged: dict[str, Any] = {}
    for rank, description in enumerate(descriptions):
        entries = held if rank == group.rank else description
        merged = {**entries, **merged}  # where several ranks have an entry, the first one's counts
    return merged


def consolidate(tree: Any, group: Group) -> Any:
    """`tree` with whole tensors on rank 0's CPU in place of its Shards. Other ranks get meta tensors there."""
    shards = leaves(tree, Shard)
    if not shards:
        return tree
    regions_by_rank = group.gather([shard.region for shard in shards], "save_checkpoint")
    wholes = {}
    with torch.inference_mode(False):
        for index, shard in enumerate(shards):
            if group.rank == 0:
                wholes[shard] = _receive_whole(shard, [regions[index] for regions in regions_by_rank], group)
                continue
            wholes[shard] = torch.empty(shard.shape, dtype=shard.dtype, device="meta")
            if shard.rows is not None and shard.rows.numel():
                dist.send(_as_bytes(shard.rows.detach().cpu().contiguous()), group=group.control, group_dst=0)
    return map_leaves(tree, Shard, wholes.__getitem__)


def _receive_whole(shard: Shard, regions: list[tuple[slice, ...] | None], group: Group) -> Tensor:
    whole = torch.empty(shard.shape, dtype=shard.dtype, device="cpu")
    if shard.rows is not None and shard.region is not None:
        whole[shard.region] = shard.rows.detach()
    for rank, region in enumerate(regions):
        if rank == 0 or region is None or not whole[region].numel():
            continue
        buffer = whole[region].contiguous()  # for whole rows this is a view, and nothing is copied
        dist.recv(_as_bytes(buffer), group=group.control, group_src=rank)
        whole[region] = buffer
    return whole


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
