"""The weights of one block, or of a few small ones, which rest as shards and are gathered in one collective.

Gathers are requests (see comm/requests.py), so a rank that does not run the block still serves them.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.strategies.comm import transfers
from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common import allocator, streams, torch_private
from fulmen.strategies.engine.buckets import BufferPool
from fulmen.strategies.engine.placements.whole_copies import WholeCopies


@dataclass
class Connection:
    """What all sharded weights of a module share, during one run or between two."""

    requests: RequestChannel
    shard_group: Any
    pool: BufferPool
    #: The weights that were used last. They stay gathered until others are needed, in case they come next again.
    idle: ShardedWeights | None = None


class _Gather(NamedTuple):
    transfer: transfers.Transfer
    #: One row for each rank, and the columns of it that belong to each parameter.
    rows: Tensor
    parts: list[Tensor]
    #: The indices of the parameters that travel in 16 bits.
    rounded: frozenset[int]
    #: That of the shards when they were sent.
    version: int


class ShardedWeights:
    """Each parameter is split by rows. They must be of one type, and on the device."""

    def __init__(self, named_parameters: dict[str, Tensor], number: int, copies: WholeCopies, on_host: bool) -> None:
        self.parameters = list(named_parameters.values())
        self.number = number
        self._copies = copies
        ranks = copies.rows.sizes.shard
        #: Of the type and on the device in which the weights compute.
        self.template = self.parameters[0].new_empty(0)
        #: How many elements of each parameter a rank holds, with padding.
        self.sizes = [-(-len(parameter) // ranks) * parameter.shape[1:].numel() for parameter in self.parameters]
        if on_host:
            self._flat = streams.host_buffer(sum(self.sizes), self.template.dtype, self.template.device).zero_()
        else:
            self._flat = self.template.new_zeros(sum(self.sizes))
        self.is_offloaded = self._flat.device != self.template.device
        #: This rank's rows of each parameter.
        self.shards = []
        #: The whole weights, alone and with their padding. They have memory only while they are gathered.
        self.wholes: list[Tensor] = []
        self._padded: list[Tensor] = []
        for parameter, part in zip(self.parameters, self._flat.split(self.sizes), strict=True):
            rows = copies.rows.local(parameter.detach())
            self.shards.append(part[: rows.numel()].view(rows.shape).copy_(rows))
            self._padded.append(self.template.new_empty(ranks, len(part)))
            self.wholes.append(self._padded[-1].view(-1)[: parameter.numel()].view(parameter.shape).data)
            parameter.grad = None
        self.free()
        self.splits = [
            copies.add(parameter, self.shards[index], (number, index, 0), name)
            for index, (name, parameter) in enumerate(named_parameters.items())
        ]
        self._incoming: _Gather | None = None
        self._users = 0
        self._version = 0

    def connect(self, connection: Connection) -> None:
        """The weights of a module that stays sharded take part in several runs, and can be used between them."""
        self.connection = connection

    # Using the whole weights

    def acquire(self, may_round: bool) -> None:
        """Have `wholes` hold the weights until `release`. With `may_round`, autocast's precision will do."""
        idle, self.connection.idle = self.connection.idle, None
        if idle is not None and idle is not self:
            idle.free()
        while not self._is_usable(may_round):
            self.connection.requests.request(("gather", (self.number, may_round)), lambda: self._keep(may_round))
        self._users += 1

    def _is_usable(self, may_round: bool) -> bool:
        if self.rounded is None or (self.rounded and not may_round):
            return False
        return self._users > 0 or self._version == self._present_version()

    def _present_version(self) -> int:
        """It grows whenever the shards or the gathered values may have been changed."""
        return torch_private.version(self._flat) + sum(split.changes for split in self.splits)

    def release(self, keeps: bool) -> None:
        """With `keeps`, the weights stay gathered for their backward pass."""
        self._users -= 1
        if self._users or keeps:
            return
        idle, self.connection.idle = self.connection.idle, self
        if idle is not None and idle is not self:
            idle.free()

    def reshard(self) -> None:
        if self.rounded is not None and not self._users:
            self.free()

    def free(self) -> None:
        #: The indices of the `wholes` that were sent in 16 bits, or None if they are not gathered.
        self.rounded: frozenset[int] | None = None
        for padded in self._padded:
            padded.untyped_storage().resize_(0)

    def unshard_for_good(self) -> None:
        """Make the parameters whole again, on the CPU. Every rank must call this."""
        self._keep(may_round=False)
        for split, whole, padded in zip(self.splits, self.wholes, self._padded, strict=True):
            split.restore(whole.to("cpu", copy=True))
            padded.untyped_storage().resize_(0)

    # The gather

    def start_gather(self, may_round: bool) -> _Gather:
        if self._incoming is None:
            group = self.connection.shard_group
            splits = enumerate(self.splits if may_round else ())
            rounded = frozenset(
                index for index, split in splits if split.is_for_autocast and not split.is_needed_exactly
            )
            with torch_private.plain_computation():
                rows, parts = self._take_rounded_rows(rounded) if rounded else (self._take_rows(len(self._flat)), [])
                with self._copies.uploads.copying() if self.is_offloaded else nullcontext():
                    self._fill_row(group.rank(), rows, parts)
                    transfer = transfers.all_gather(group, rows)
            self._incoming = _Gather(transfer, rows, parts, rounded, self._present_version())
        return self._incoming

    def _fill_row(self, rank: int, rows: Tensor, parts: list[Tensor]) -> None:
        if not parts:
            rows[rank].copy_(self._flat, non_blocking=True)
            return
        rows[rank, -1:].zero_()  # half of it may be padding
        for part, shard in zip(parts, self._flat.to(rows.device, non_blocking=True).split(self.sizes), strict=True):
            part[rank].copy_(shard)

    def _take_rounded_rows(self, rounded: frozenset[int]) -> tuple[Tensor, list[Tensor]]:
        """Each row has the exact shards first, and then the rounded ones, two to an element."""
        assert self._copies.autocast_dtype is not None
        exact_sizes = [size for index, size in enumerate(self.sizes) if index not in rounded]
        rounded_sizes = [size for index, size in enumerate(self.sizes) if index in rounded]
        start, count = sum(exact_sizes), sum(rounded_sizes)
        rows = self._take_rows(start + -(-count // 2))
        exact_parts = iter(rows[:, :start].split(exact_sizes, dim=1) if exact_sizes else ())
        rounded_parts = iter(rows[:, start:].view(self._copies.autocast_dtype)[:, :count].split(rounded_sizes, dim=1))
        return rows, [next(rounded_parts if index in rounded else exact_parts) for index in range(len(self.sizes))]

    def _take_rows(self, length: int) -> Tensor:
        ranks = self.connection.shard_group.size()
        return self.connection.pool.take(ranks * length, self.template).view(ranks, length)

    def serve_gather(self, may_round: bool) -> None:
        self.connection.pool.give_back(self._finish_gather(may_round).rows)

    def _keep(self, may_round: bool) -> None:
        gather = self._finish_gather(may_round)
        with torch_private.plain_computation():
            for padded in self._padded if self.rounded is None else ():
                padded.untyped_storage().resize_(padded.nbytes)
            if gather.rounded:
                for padded, part in zip(self._padded, gather.parts, strict=True):
                    padded.copy_(part)
            else:
                torch.split_with_sizes_copy(gather.rows, self.sizes, dim=1, out=self._padded)
        self.rounded, self._version = gather.rounded, gather.version
        self.connection.pool.give_back(gather.rows)
        allocator.count_temporary(self.template.device, gather.rows.nbytes)

    def _finish_gather(self, may_round: bool) -> _Gather:
        gather = self.start_gather(may_round)
        self._incoming = None
        gather.transfer.wait()
        return gather
