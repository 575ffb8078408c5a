"""The collectives of the sharded strategies. Each function only starts one.

On the CPU they are plain messages, because gloo's own collectives stage whole copies and send more than they must.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed these two.
_all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

#: How many transfers this process has started on each process group. All ranks of the group count alike.
started: Counter[str] = Counter()


class Transfer:
    """A collective that this rank has started."""

    def __init__(self, group: Any, works: list[Any]) -> None:
        self._works = works
        self.channel = f"transfers on {group.group_name}"
        started[self.channel] += 1
        self.number = started[self.channel]

    def wait(self) -> None:
        """On an accelerator this orders the current stream, and the host goes on."""
        while self._works:  # gloo would hang in a second wait for a message
            self._works.pop(0).wait()
        _unfinished.discard(self)


#: If a message's handle is freed before the message has passed, gloo stops that connection for good. A run that fails
#: leaves such handles, and the next run uses the same connections.
_unfinished: set[Transfer] = set()


def _of_messages(group: Any, works: list[Any]) -> Transfer:
    transfer = Transfer(group, works)
    _unfinished.add(transfer)
    return transfer


def all_gather(group: Any, rows: Tensor) -> Transfer:
    """`rows` has one row for each rank, and this rank's is filled in."""
    row = rows[group.rank()]
    if not rows.is_cpu:
        return Transfer(group, [_all_gather_flat(rows.view(-1), row, group, async_op=True)])
    others = _others(group)
    receipts = _receive(group, others, (rows[rank] for rank in others))
    return _of_messages(group, receipts + _send(group, others, [row] * len(others)))


def reduce_scatter(group: Any, rows: Tensor, received: Tensor) -> tuple[Transfer, list[Tensor]]:
    """Row r of every rank goes to rank r. Also returns the tensors that add up to this rank's result.

    `received` must have `parts_received` rows.
    """
    if not rows.is_cpu:
        work = _reduce_scatter_flat(received[0], rows.view(-1), group=group, async_op=True)
        return Transfer(group, [work]), [received[0]]
    others = _others(group)
    works = _receive(group, others, received) + _send(group, others, (rows[rank] for rank in others))
    return _of_messages(group, works), [rows[group.rank()], *received]


def parts_received(group: Any, like: Tensor) -> int:
    """How many parts a sum arrives in."""
    return group.size() - 1 if like.is_cpu else 1


def send_to_owner(group: Any, flat: Tensor, owner: int) -> Transfer:
    if flat.is_cpu:
        return _of_messages(group, _send(group, [owner], [flat]))
    return Transfer(group, [dist.reduce(flat, **_towards(group, owner))])


def receive_as_owner(group: Any, received: Tensor) -> Transfer:
    """The rows of `received`, which are `parts_received`, will add up to what the other ranks send."""
    if received.is_cpu:
        return _of_messages(group, _receive(group, _others(group), received))
    return Transfer(group, [dist.reduce(received[0].zero_(), **_towards(group, group.rank()))])


def broadcast(group: Any, flat: Tensor, source: int) -> Transfer:
    if not flat.is_cpu:
        return Transfer(group, [dist.broadcast(flat, group=group, group_src=source, async_op=True)])
    if group.rank() != source:
        return _of_messages(group, _receive(group, [source], [flat]))
    others = _others(group)
    return _of_messages(group, _send(group, others, [flat] * len(others)))


def _towards(group: Any, owner: int) -> dict[str, Any]:
    return {"group": group, "group_dst": owner, "async_op": True}


def _others(group: Any) -> list[int]:
    return [rank for rank in range(group.size()) if rank != group.rank()]


def _send(group: Any, ranks: list[int], tensors: Iterable[Tensor]) -> list[Any]:
    return [dist.isend(tensor, group=group, group_dst=rank) for rank, tensor in zip(ranks, tensors, strict=True)]


def _receive(group: Any, ranks: list[int], tensors: Iterable[Tensor]) -> list[Any]:
    return [dist.irecv(tensor, group=group, group_src=rank) for rank, tensor in zip(ranks, tensors, strict=True)]
