"""The gradients of some sharded weights: staged whole, and reduced so that each rank keeps its rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.strategies.comm import transfers
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common import streams, torch_private
from fulmen.strategies.engine.buckets import Bucket
from fulmen.strategies.engine.placements.sharded_weights import ShardedWeights
from fulmen.strategies.engine.placements.whole_copies import WholeCopies
from fulmen.strategies.engine.shards import local_tensor


class _Reduction(NamedTuple):
    transfer: transfers.Transfer
    #: They add up to this rank's rows.
    parts: list[Tensor]
    buffers: list[Tensor]
    is_served: bool


class SplitGradients(Bucket):
    """`replicas` are the ranks that hold the same rows, as one on each node does under hybrid sharding."""

    def __init__(
        self, weights: ShardedWeights, copies: WholeCopies, replicas: Group, reduce_dtype: torch.dtype | None
    ) -> None:
        super().__init__(weights.parameters)
        self._weights = weights
        self._copies = copies
        self._replicas = replicas
        self._reduce_dtype = reduce_dtype
        self._sizes = weights.sizes
        self._ranks = copies.rows.sizes.shard
        #: The whole gradients that wait for their reduction, with one row for each rank, and each parameter's columns.
        self._staged: tuple[Tensor, tuple[Tensor, ...]] | None = None
        #: The parameters whose gradient has been written there.
        self._written: set[int] = set()
        self._running: _Reduction | None = None
        #: Reduced rows that wait for `assign_grads`. They may be on their way to the host.
        self._waiting: list[Tensor] = []
        #: The parameters that had no `grad` before this backward pass.
        self._fresh: set[int] = set()
        #: The gradients are the sum over this replica's ranks only.
        self._is_partial = False
        self._gradients: list[Tensor] = []
        self._gradient_count = 0

    # Reducing

    def add(self, index: int, gradient: Tensor, share: float) -> None:
        target = self._staging()[1][index]
        values = gradient.reshape(-1)
        full, rest = divmod(len(values), target.shape[1])
        parts = [(target[:full], values[: len(values) - rest].view(full, -1))] if full else []
        if rest:
            parts.append((target[full, :rest], values[-rest:]))
        if full < self._ranks and index not in self._written:  # NCCL's check for NaN would look at the padding
            target[full:].zero_()
        for destination, part in parts:
            if index in self._written:
                destination.add_(part, alpha=share)
            else:
                torch.mul(part, share, out=destination)
        self._written.add(index)

    def _staging(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self._staged is None:
            rows = self._take_rows(self._ranks)
            self._staged = rows, rows.split(self._sizes, dim=1)
        self.is_pending = True
        return self._staged

    def _take_rows(self, count: int) -> Tensor:
        pool, length = self._weights.connection.pool, sum(self._sizes)
        return pool.take(count * length, self._weights.template, self._reduce_dtype).view(count, length)

    def launch(self) -> None:
        rows, targets = self._staging()
        for index, target in enumerate(targets):
            if index not in self._written:
                target.zero_()
        self._staged = None
        self._written = set()
        self.is_pending = False
        self._start(rows, is_served=False)

    def serve(self) -> None:
        self._start(self._take_rows(self._ranks).zero_(), is_served=True)

    def _start(self, rows: Tensor, is_served: bool) -> None:
        group = self._weights.connection.shard_group
        received = self._take_rows(transfers.parts_received(group, rows))
        self._running = _Reduction(*transfers.reduce_scatter(group, rows, received), [rows, received], is_served)

    @torch.no_grad()
    def finish(self) -> None:
        if self._running is None:
            return
        transfer, (total, *others), buffers, is_served = self._running
        self._running = None
        transfer.wait()
        for other in others:
            total.add_(other)
        if self._weights.is_offloaded:
            on_host = streams.host_buffer(len(total), total.dtype, total.device)
            with self._copies.downloads.copying(total):
                self._waiting.append(on_host.copy_(total, non_blocking=True))
        elif is_served:
            self._waiting.append(total.clone())
        else:
            self._accumulate(total)
        for buffer in buffers:
            self._weights.connection.pool.give_back(buffer)

    def _accumulate(self, total: Tensor) -> None:
        self.split_assigned_gradients()
        present = self._present_gradients()
        if all(gradient is None for gradient in present):
            self._gradients = []  # the user may have kept the old ones
        # What all replicas have in common must count once in their next sum.
        starts_anew = self._replicas.rank > 0 and not self._is_partial
        self._is_partial = self._replicas.size > 1
        for index, (gradient, rows) in enumerate(zip(present, self._as_shards(total), strict=True)):
            if gradient is None:
                local_tensor(self._give_gradient(index)).copy_(rows)
                self._fresh.add(index)
            elif starts_anew:
                local_tensor(gradient).copy_(rows)
            else:
                local_tensor(gradient).add_(rows)

    def assign_grads(self, used: set[int]) -> None:
        self._copies.downloads.finish()
        for total in self._waiting:
            self._accumulate(total)
        self._waiting = []
        for index in self._fresh - used:
            self.parameters[index].grad = None
        self._fresh = set()

    def share_gradients(self, ends_update: bool, is_read: bool) -> Callable[[], None] | None:
        """Between nodes the links are slowest, so the replicas add their sums up only when they must."""
        if not (self._is_partial and (ends_update or is_read)):
            return None
        self._is_partial = False
        gradients = [local_tensor(gradient) for gradient in self._present_gradients() if gradient is not None]
        if not gradients:
            return None
        flat = torch.cat([gradient.view(-1) for gradient in gradients])
        is_offloaded = self._weights.is_offloaded
        if is_offloaded:
            flat = flat.pin_memory()
        flat = flat.to(self._weights.template.device, self._reduce_dtype, non_blocking=is_offloaded)
        work = dist.all_reduce(flat, group=self._replicas.channel(), async_op=True)

        def finish() -> None:
            work.wait()
            sums = streams.to_host(flat) if is_offloaded else flat
            parts = sums.split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.view(-1).copy_(part)

        return finish

    # The parameters' `grad`

    def gradient(self, index: int) -> Tensor:
        """The split tensor for a parameter's gradient. Every rank must ask for it at the same point."""
        if not self._gradients:
            self._gradient_count += 1
            shards = self._as_shards(self._weights.shards[0].new_empty(sum(self._sizes)))
            for split, shard in zip(self._weights.splits, shards, strict=True):
                gradient, key = split.placeholder.detach(), (*split.key[:2], self._gradient_count)
                self._copies.add(gradient, shard, key, f"the gradient of {split.name}", split.placeholder)
                self._gradients.append(gradient)
        return self._gradients[index]

    def _give_gradient(self, index: int) -> Tensor:
        gradient = self.gradient(index)
        with torch_private.without_torch_function():
            self.parameters[index].grad = gradient
        return gradient

    def _present_gradients(self) -> list[Tensor | None]:
        with torch_private.without_torch_function():
            return [parameter.grad for parameter in self.parameters]

    def _as_shards(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(flat.split(self._sizes), self._weights.shards, strict=True)
        return [part.as_strided(shard.shape, shard.stride()) for part, shard in pairs]

    def assigned_by_user(self) -> Iterator[int]:
        for index, gradient in enumerate(self._present_gradients()):
            if gradient is not None and not torch_private.is_sharded(gradient):
                yield index

    def split_assigned_gradients(self) -> None:
        """Keep only this rank's rows of the whole tensors that the user has put in `grad`."""
        for index in list(self.assigned_by_user()):
            whole = self.parameters[index].grad
            assert whole is not None
            local_tensor(self._give_gradient(index)).copy_(self._copies.rows.local(whole.detach().to_dense()))

    def drop_gradients(self) -> None:
        self._gradients = []
        with torch_private.without_torch_function():
            for parameter in self.parameters:
                parameter.grad = None
