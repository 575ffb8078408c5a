"""One block under FSDP2, which gathers its weights when it runs and frees them afterwards.

FSDP2 replaces the parameters of the module that it shards. So it gets a private module, the holder, and the user's
parameters are given the holder's gathered memory while the block computes (see split_tensor.py).

Gathers and reductions are requests (see comm/requests.py), so a rank that does not run the block still serves them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common import allocator, torch_private
from fulmen.strategies.engine.buckets import Bucket, BufferPool
from fulmen.strategies.engine.options import ShardingOptions
from fulmen.strategies.engine.placements.block_calls import intercept_calls, tensors_in, without_views
from fulmen.strategies.engine.placements.escaped_views import ViewSearch
from fulmen.strategies.engine.placements.row_collectives import all_gather_rows, reduce_scatter_flat, send_and_receive
from fulmen.strategies.engine.placements.whole_copies import WholeCopies
from fulmen.strategies.engine.shards import local_tensor


class _Holder(nn.Module):
    """FSDP2 sets each attribute to the gathered tensor, and back to the sharded one just before it frees that."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.before_freeing: Callable[[], None] = lambda: None
        for index, parameter in enumerate(parameters):
            self.register_parameter(str(index), nn.Parameter(parameter.data.contiguous()))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "0" and torch_private.is_sharded(value):
            self.before_freeing()
        super().__setattr__(name, value)

    def forward(self) -> None:
        """The block computes in its place."""


class FSDPBlock(Bucket):
    """The block's parameters are split by rows over the last axis of the mesh."""

    def __init__(
        self,
        block: nn.Module,
        named_parameters: dict[str, Tensor],
        number: int,
        mesh: DeviceMesh,
        options: ShardingOptions,
        copies: WholeCopies,
    ) -> None:
        super().__init__(list(named_parameters.values()))
        self.module = block
        self._number = number
        self._mesh = mesh
        self._copies = copies
        self._reshard_after_forward = options.reshard_after_forward
        #: It stays gathered until `reshard`, for a second-order gradient.
        self._is_pinned = False
        self._on_host = options.cpu_offload
        self._reduce_dtype = options.reduce_dtype
        self._shard_group = mesh.get_group(mesh.ndim - 1)
        self._ranks = self._shard_group.size()
        self._rank = self._shard_group.rank()

        self.holder: Any = self._shard()
        sharded = torch_private.fsdp_parameters(self.holder)
        #: How many elements of each parameter a rank holds, with padding.
        self._sizes = [-(-len(weight) // self._ranks) * weight.shape[1:].numel() for weight in sharded]
        #: This rank's rows of each parameter.
        self.shards = [local_tensor(weight.detach()) for weight in sharded]
        self.splits = [
            copies.add(parameter, self.shards[index], (number, index, 0), name, sharded[index])
            for index, (name, parameter) in enumerate(named_parameters.items())
        ]
        self._split_of = dict(zip(self.parameters, self.splits, strict=True))
        self._view_search = ViewSearch(self.parameters)
        #: Of the type and on the device in which weights and gradients travel.
        self._comm_template = self.shards[0].new_empty(0, device=mesh.device_type)
        self._writes_seen = 0
        self._streams = torch.get_device_module(mesh.device_type)
        self._compute_stream = self._streams.current_stream()
        #: The parameters have the holder's memory.
        self._is_computing = False
        self.holder.before_freeing = self._detach_weights
        self.holder.set_custom_all_gather(_RequestedGather(self))
        if mesh.device_type == "cpu":  # a gather blocks there, so fetching the next block early would only take memory
            self.holder.set_modules_to_backward_prefetch([self.holder])
        self._undo = ExitStack()
        intercept_calls(block, self.parameters, self, self._undo)

        #: The whole gradients that wait for their reduction, and which parameters' have been written there.
        self._staged: Tensor | None = None
        self._written: set[int] = set()
        #: The parameters that had no `grad` before this backward pass.
        self._fresh: set[int] = set()
        self._running: tuple[list[Any], list[Tensor], list[Tensor]] | None = None
        self._gradients: list[Tensor] = []
        self._gradient_count = 0

    def connect(self, requests: RequestChannel, shard_group: Any, pool: BufferPool) -> None:
        """A block of a module that stays sharded takes part in several runs, and can be used between them."""
        self._requests = requests
        self._shard_group = shard_group
        self._pool = pool

    def _shard(self) -> Any:
        for parameter in self.parameters:
            parameter.grad = None
        holder = _Holder(self.parameters)
        offload = CPUOffloadPolicy(pin_memory=self._mesh.device_type != "cpu") if self._on_host else OffloadPolicy()
        fully_shard(holder, mesh=self._mesh, reshard_after_forward=self._reshard_after_forward, offload_policy=offload)
        return holder

    def unshard_for_good(self) -> None:
        """Give the block back whole, on the CPU."""
        self._undo.close()
        for split in self.splits:
            split.restore(split.like.detach().to(self._mesh.device_type).full_tensor().to("cpu", copy=True))
        self.holder.before_freeing = None  # without this circle, the shards are freed at once

    # Computing

    @property
    def is_running(self) -> bool:
        return self._is_computing and torch_private.fsdp_is_running(self.holder)

    def begin_forward(self, args: Any, kwargs: Any) -> Any:
        """Gather the weights. Returns the arguments to call the block with."""
        if self._copies.touched:
            self._copies.free_unused()
        arguments = torch_private.fsdp_begin_forward(self.holder, args, kwargs)
        self._attach_weights()
        self._view_search.begin()
        return arguments

    def end_forward(self, output: Any) -> Any:
        if self._is_computing:
            for view in self._view_search.find():
                self._split_of[torch_private.base_of(view)].keep_view(view)
        output = torch_private.fsdp_end_forward(self.holder, without_views(output))
        if not (self._is_pinned or torch_private.fsdp_is_running(self.holder)):  # it runs again in a backward pass
            self._detach_weights()
            if not (self._reshard_after_forward or torch.is_grad_enabled()):
                self.holder.reshard()  # no backward pass will
        self.watch(output)
        return output

    def watch(self, output: Any) -> None:
        """Gather when the backward pass reaches `output`. A block may also keep a result, such as a router's loss."""
        if torch.is_grad_enabled():
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._before_backward)

    def _before_backward(self, _: Tensor) -> None:
        # A gradient penalty builds a second graph on the gathered weights, so they must stay until it is used.
        if torch.is_grad_enabled() and not self._is_pinned:
            self._pin(True)
        if not self._is_computing:
            self.holder.unshard()
            self._attach_weights()

    def _attach_weights(self) -> None:
        if not self._is_computing:
            self._is_computing = True
            with torch_private.plain_computation():
                for split, gathered in zip(self.splits, self.holder.parameters(), strict=True):
                    split.enter_block(gathered)

    def _detach_weights(self) -> None:
        if self._is_computing:
            self._is_computing = False
            for split in self.splits:
                split.leave_block()

    def reshard(self) -> None:
        if self._is_pinned:
            self._pin(False)
        self._detach_weights()
        self.holder.reshard()

    def _pin(self, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self.holder.set_reshard_after_backward(not is_pinned, recurse=False)
        self.holder.set_reshard_after_forward(self._reshard_after_forward and not is_pinned, recurse=False)

    # Gathering

    def begin_gather(self, numel: int) -> Tensor:
        """The buffer for a gather. FSDP2 calls this on a stream of its own, which runs ahead of the computation."""
        if self._writes_seen != self._copies.write_count:  # the step has written to shards, as it may to a teacher's
            self._writes_seen = self._copies.write_count
            self._streams.current_stream().wait_stream(self._compute_stream)
        return self._pool.take(numel, self._comm_template)

    def gather(self, local: Tensor, gathered: Tensor) -> None:
        gather_stream = self._streams.current_stream()

        def gather_into_buffer() -> None:
            with self._streams.stream(gather_stream):
                all_gather_rows(self._shard_group, local, gathered)

        with self._streams.stream(self._compute_stream):  # what other ranks ask for reads gradients and weights
            self._requests.request(("gather", self._number), gather_into_buffer)
        self._pool.give_back(gathered)  # FSDP2 copies the weights out before anything can take it again
        allocator.count_temporary(gathered.device, gathered.nbytes)

    def serve_gather(self) -> None:
        with torch_private.plain_computation():
            gathered = self._pool.take(self._ranks * sum(self._sizes), self._comm_template).view(self._ranks, -1)
            for part, rows in zip(gathered[self._rank].split(self._sizes), self.shards, strict=True):
                part[: rows.numel()] = rows.view(-1)
            all_gather_rows(self._shard_group, gathered[self._rank], gathered.view(-1))
            self._pool.give_back(gathered)

    # Gradients

    def add(self, index: int, gradient: Tensor, share: float) -> None:
        target = self._staging_views()[index]
        values = gradient.reshape(-1)
        full, rest = divmod(len(values), target.shape[1])
        parts = [(target[:full], values[: len(values) - rest].view(full, -1))]
        if rest:
            parts.append((target[full, :rest], values[-rest:]))
        for destination, part in parts:
            if index in self._written:
                destination.add_(part, alpha=share)
            else:
                torch.mul(part, share, out=destination)
        self._written.add(index)

    def launch(self) -> None:
        for index, target in enumerate(self._staging_views()):
            if index not in self._written:
                target.zero_()
        assert self._staged is not None
        sent = self._staged
        self._staged = None
        self._written = set()
        self.is_pending = False
        if sent.is_cpu:  # gloo's reduce_scatter stages a copy, and takes twice as long as this with a sum afterwards
            by_rank = sent.view(self._ranks, -1)
            received = self._pool.take(len(sent) - sum(self._sizes), sent)
            parts = [by_rank[self._rank], *received.split(sum(self._sizes))]
            works = send_and_receive(self._shard_group, [*by_rank[: self._rank], *by_rank[self._rank + 1 :]], parts[1:])
        else:
            received = sent.new_empty(sum(self._sizes))
            works = [reduce_scatter_flat(received, sent, group=self._shard_group, async_op=True)]
            parts = [received]
        self._running = works, parts, [sent, received]
        if sent.is_cpu:  # the next block's gather would wait behind it anyway, and can then use the same buffer
            self.finish()

    @torch.no_grad()
    def finish(self) -> None:
        if self._running is None:
            return
        works, (total, *others), buffers = self._running
        self._running = None
        for work in works:
            work.wait()
        for other in others:
            total.add_(other)
        if self._mesh.ndim == 2:
            dist.all_reduce(total, group=self._mesh.get_group(0))
        if self._on_host:
            total = total.cpu()
        self.split_assigned_gradients()
        if all(parameter.grad is None for parameter in self.parameters):
            self._gradients = []  # the user may have kept the old ones
        for index, (parameter, part) in enumerate(zip(self.parameters, total.split(self._sizes), strict=True)):
            rows = part[: self.shards[index].numel()].view_as(self.shards[index])
            if (gradient := parameter.grad) is None:
                parameter.grad = gradient = self.gradient(index)
                local_tensor(gradient).copy_(rows)
                self._fresh.add(index)
            else:
                local_tensor(gradient).add_(rows)
        for buffer in buffers:
            self._pool.give_back(buffer)

    def gradient(self, index: int) -> Tensor:
        """The split tensor for a parameter's gradient. Every rank must ask for it at the same point."""
        if not self._gradients:
            self._gradient_count += 1
            sizes = [shard.numel() for shard in self.shards]
            for split, part in zip(self.splits, self.shards[0].new_empty(sum(sizes)).split(sizes), strict=True):
                gradient, key = split.placeholder.detach(), (*split.key[:2], self._gradient_count)
                self._copies.add(gradient, part.view_as(split.shard), key, f"the gradient of {split.name}", split.like)
                self._gradients.append(gradient)
        return self._gradients[index]

    def assigned_by_user(self) -> Iterator[int]:
        for index, parameter in enumerate(self.parameters):
            if (gradient := parameter.grad) is not None and not torch_private.is_sharded(gradient):
                yield index

    def split_assigned_gradients(self) -> None:
        """Keep only this rank's rows of the whole tensors that the user has put in `grad`."""
        for index in list(self.assigned_by_user()):
            parameter = self.parameters[index]
            assert parameter.grad is not None
            rows = self._copies.rows.local(parameter.grad.detach().to_dense())
            parameter.grad = self.gradient(index)
            local_tensor(parameter.grad).copy_(rows)

    def assign_grads(self, used: set[int]) -> None:
        for index in self._fresh - used:
            self.parameters[index].grad = None
        self._fresh = set()

    def drop_gradients(self) -> None:
        self._gradients = []
        for parameter in self.parameters:
            parameter.grad = None

    def _staging_views(self) -> tuple[Tensor, ...]:
        """For each parameter, where its gradient is staged: one row for each rank."""
        self.finish()
        if self._staged is None:
            self._staged = self._pool.take(self._ranks * sum(self._sizes), self._comm_template, self._reduce_dtype)
        self.is_pending = True
        return self._staged.view(self._ranks, -1).split(self._sizes, dim=1)


class _RequestedGather:
    """What FSDP2 calls in place of its own all-gather."""

    def __init__(self, block: FSDPBlock) -> None:
        self._block = block

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._block.begin_gather(size[0])

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        self._block.gather(input_tensor, output_tensor)
