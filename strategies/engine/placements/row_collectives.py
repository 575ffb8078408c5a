"""The collectives of full sharding. On the CPU they are plain messages, because gloo's own stage whole copies."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed these two.
_all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_gather_rows(group: Any, local: Tensor, gathered: Tensor) -> None:
    """`local` is this rank's part of the flat tensor `gathered`, and is in its place there already."""
    if not local.is_cpu:
        _all_gather_flat(gathered, local, group)
        return
    received = [part for rank, part in enumerate(gathered.view(group.size(), -1)) if rank != group.rank()]
    for work in send_and_receive(group, [local] * len(received), received):
        work.wait()


def send_and_receive(group: Any, sent: Sequence[Tensor], received: Sequence[Tensor]) -> list[Any]:
    """Start a message to and from each of the other ranks."""
    others = [rank for rank in range(group.size()) if rank != group.rank()]
    works = []
    for rank, outgoing, incoming in zip(others, sent, received, strict=True):
        works.append(dist.irecv(incoming, group=group, group_src=rank))
        works.append(dist.isend(outgoing, group=group, group_dst=rank))
    return works
