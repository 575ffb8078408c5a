"""One block under FSDP2, which gathers its weights when it runs and frees them afterwards.

Gathers and reductions are requests (see comm/requests.py), so a rank that does not run the block still serves them.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard

from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common import allocator, torch_private
from fulmen.strategies.common.blocks import replace_method
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import requiring_gradients
from fulmen.strategies.common.tree import map_batch
from fulmen.strategies.common.user_code import user_methods
from fulmen.strategies.engine.buckets import Bucket, BufferPool
from fulmen.strategies.engine.shards import local_tensor

#: A word in a method's name which says that it sets weights: "init", "reinitialize" or "reset", but not "affinity".
_SETS_WEIGHTS = re.compile(r"(re)?init(?!ial(ly|s)?$).*|reset.*|.+init")
# torch 2.13 renamed these two.
_all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _as_dtensor(rows: Tensor, shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Replicate(), Shard(0)][-mesh.ndim :], shape=shape, stride=stride)


class FSDPBlock(Bucket):
    """The block's parameters are split by rows over the last axis of the mesh."""

    def __init__(
        self,
        block: Any,
        ignored: set[nn.Parameter],
        number: int,
        mesh: DeviceMesh,
        reshard_after_forward: bool,
        on_host: bool,
    ) -> None:
        self.module = block
        self._number = number
        self._mesh = mesh
        self._reshard_after_forward = reshard_after_forward
        #: It stays gathered until `reshard`, for a second-order gradient.
        self._is_pinned = False
        self._on_host = on_host
        self._shard_group = mesh.get_group(mesh.ndim - 1)
        self._ranks = self._shard_group.size()
        self._rank = self._shard_group.rank()
        self._other_ranks = [rank for rank in range(self._ranks) if rank != self._rank]
        self.undo = ExitStack()
        self.undo.callback(torch_private.remember_before_fsdp(block))
        #: Each sharded parameter, with the layer that holds it and its name there.
        self._slots = self._shard(ignored)
        super().__init__(torch_private.fsdp_parameters(block))
        #: How many elements of each parameter a rank holds, with padding.
        self._sizes = [-(-len(weight) // self._ranks) * weight.shape[1:].numel() for weight in self.parameters]
        #: This rank's rows of each parameter.
        self.shards = [local_tensor(parameter.detach()) for parameter in self.parameters]
        #: Of the type and on the device in which weights and gradients travel.
        self._comm_template = self.shards[0].new_empty(0, device=mesh.device_type)
        #: It runs straight after another block, so nothing can have written to its weights in between.
        self.follows_block = False
        self._streams = torch.get_device_module(mesh.device_type)
        self._compute_stream = self._streams.current_stream()
        block.set_custom_all_gather(_RequestedGather(self))
        if mesh.device_type == "cpu":  # a gather blocks there, so fetching the next block early would only take memory
            block.set_modules_to_backward_prefetch([block])
        for hook, prepend in ((_without_views, True), (self._after_forward, False)):
            on_output = torch.compiler.disable(lambda _block, _args, output, hook=hook: hook(output))
            self.undo.enter_context(block.register_forward_hook(on_output, prepend=prepend))
        self._wrap_methods()
        #: The whole gradients that wait for their reduction, and which parameters' have been written there.
        self._staged: Tensor | None = None
        self._written: set[int] = set()
        #: The parameters that had no `grad` before this backward pass.
        self._fresh: set[int] = set()
        self._running: tuple[list[Any], list[Tensor], list[Tensor]] | None = None
        self._gradients: list[Tensor] = []

    def join_run(self, requests: RequestChannel, pool: BufferPool, reduce_dtype: torch.dtype | None) -> None:
        """A block of a module that stays sharded takes part in several runs."""
        self._requests = requests
        self._pool = pool
        self._reduce_dtype = reduce_dtype

    def _shard(self, ignored: set[nn.Parameter]) -> list[tuple[nn.Module, str, nn.Parameter]]:
        slots = [
            (layer, name, parameter)
            for layer in self.module.modules()
            for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
            if parameter not in ignored and not isinstance(parameter, DTensor)
        ]
        for _, _, parameter in slots:
            parameter.grad = None
            parameter.data = parameter.data.contiguous()
        offload = CPUOffloadPolicy(pin_memory=self._mesh.device_type == "cuda") if self._on_host else OffloadPolicy()
        fully_shard(
            self.module,
            mesh=self._mesh,
            reshard_after_forward=self._reshard_after_forward,
            ignored_params=ignored,
            offload_policy=offload,
        )
        self.originals = {getattr(layer, name): parameter for layer, name, parameter in slots}
        for sharded, original in self.originals.items():
            vars(sharded).update(vars(original))
            # The user may hold on to it. It keeps its shape, frees its memory, and is visibly of no use meanwhile.
            original.data = original.new_full((), float("nan")).expand(original.shape)
        return [(layer, name, getattr(layer, name)) for layer, name, _ in slots]

    def unshard_for_good(self) -> None:
        """Give the block back whole, on the CPU, with the user's own parameter objects."""
        self.undo.close()
        for sharded, original in self.originals.items():
            original.data = sharded.detach().to(self._mesh.device_type).full_tensor().to("cpu", copy=True)
            original.requires_grad_(sharded.requires_grad)
        for layer, name, sharded in self._slots:
            setattr(layer, name, self.originals[sharded])

    # Weights

    def gathered_parameters(self) -> list[Tensor]:
        """The whole tensors that replace the parameters while the block runs. They are the same objects each time."""
        self.module.unshard()
        gathered = {parameter: getattr(layer, name) for layer, name, parameter in self._slots}
        self.module.reshard()
        return [gathered[parameter] for parameter in self.parameters]  # type: ignore[index]

    def refuse_outside_use(self, names: dict[Any, str], undo: ExitStack) -> None:
        """A gradient that reaches the shards themselves comes from one rank's rows and one rank's batch alone."""

        def refuse(name: str, _: Tensor) -> None:
            raise ConfigurationError(
                f"The loss uses {name} outside its block, where each rank has only a slice of it. Compute that term "
                "in a method of the block, use the optimizer's weight_decay, or use strategy='zero2'."
            )

        with requiring_gradients(self.parameters):
            for parameter in self.parameters:
                undo.enter_context(parameter.register_hook(partial(refuse, names[parameter])))

    def begin_gather(self, numel: int) -> Tensor:
        """The buffer for a gather. FSDP2 calls this on a stream of its own, which runs ahead of the computation."""
        if not self.follows_block or not any(parameter.requires_grad for parameter in self.parameters):
            self._streams.current_stream().wait_stream(self._compute_stream)  # the step may update a teacher
        return self._pool.take(numel, self._comm_template)

    def gather(self, local: Tensor, gathered: Tensor) -> None:
        gather_stream = self._streams.current_stream()

        def gather_into_buffer() -> None:
            with self._streams.stream(gather_stream):
                self._all_gather(local, gathered)

        with self._streams.stream(self._compute_stream):  # what other ranks ask for reads gradients and weights
            self._requests.request(("gather", self._number), gather_into_buffer)
        self._pool.give_back(gathered)  # FSDP2 copies the weights out before anything can take it again
        allocator.count_temporary(gathered.device, gathered.nbytes)

    def serve_gather(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            gathered = self._pool.take(self._ranks * sum(self._sizes), self._comm_template).view(self._ranks, -1)
            for part, rows in zip(gathered[self._rank].split(self._sizes), self.shards, strict=True):
                part[: rows.numel()] = rows.view(-1)
            self._all_gather(gathered[self._rank], gathered.view(-1))
            self._pool.give_back(gathered)

    def _all_gather(self, local: Tensor, gathered: Tensor) -> None:
        if not local.is_cpu:
            _all_gather_flat(gathered, local, self._shard_group)
            return
        # gloo's all_gather stages a whole copy. `local` is in its place already, so plain messages need none.
        by_rank = gathered.view(self._ranks, -1)
        for work in self._send_and_receive(
            [local] * len(self._other_ranks), [by_rank[rank] for rank in self._other_ranks]
        ):
            work.wait()

    def _send_and_receive(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> list[Any]:
        """Start a message to and from each of the other ranks."""
        works = []
        for rank, outgoing, incoming in zip(self._other_ranks, sent, received, strict=True):
            works.append(dist.irecv(incoming, group=self._shard_group, group_src=rank))
            works.append(dist.isend(outgoing, group=self._shard_group, group_dst=rank))
        return works

    def reshard(self) -> None:
        if self._is_pinned:
            self._pin(False)
        self.module.reshard()

    def _pin(self, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self.module.set_reshard_after_backward(not is_pinned, recurse=False)
        self.module.set_reshard_after_forward(self._reshard_after_forward and not is_pinned, recurse=False)

    def _after_forward(self, output: Any) -> None:
        if torch.is_grad_enabled():
            self._watch(output)
        elif not (self._reshard_after_forward or self._is_pinned or torch_private.fsdp_is_running(self.module)):
            self.module.reshard()  # no backward pass will, and what is written to a gathered copy is lost

    def _watch(self, output: Any) -> None:
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._before_backward)

    def _before_backward(self, _: Tensor) -> None:
        # A gradient penalty builds a second graph on the gathered weights, so they must stay until it is used.
        if torch.is_grad_enabled() and not self._is_pinned:
            self._pin(True)
        # FSDP2 watches only what the block returns, but it may also keep a result, such as a router's loss.
        layer, name, sharded = self._slots[0]
        if getattr(layer, name) is sharded:
            self.module.unshard()

    def _wrap_methods(self) -> None:
        """FSDP2 gathers only when the block itself is called. A step may also call its methods, and its layers."""
        block = self.module
        holders = {layer for layer, _, _ in self._slots}

        def run_gathered(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return _without_views(method(*args, **kwargs))

        replace_method(block, "run_gathered", run_gathered, self.undo)
        register_fsdp_forward_method(block, "run_gathered")

        @torch.compiler.disable
        def call_from_outside(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            output = block.run_gathered(method, *args, **kwargs)
            self._after_forward(output)
            return output

        def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not torch_private.fsdp_is_running(block):
                return call_from_outside(method, args, kwargs)
            output = method(*args, **kwargs)
            if not torch.compiler.is_compiling():
                self._watch(output)
            return output

        for layer in block.modules():
            if not holders.isdisjoint(layer.modules()):
                for name in _computing_methods(layer):
                    method = getattr(layer, name)
                    replace_method(layer, name, wraps(method)(partial(call, method)), self.undo)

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
            works = self._send_and_receive([by_rank[rank] for rank in self._other_ranks], parts[1:])
        else:
            received = sent.new_empty(sum(self._sizes))
            works = [_reduce_scatter_flat(received, sent, group=self._shard_group, async_op=True)]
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
        if not self._gradients:
            self._gradients = self._allocate_gradients()
        for index, (parameter, part) in enumerate(zip(self.parameters, total.split(self._sizes), strict=True)):
            rows = part[: self.shards[index].numel()].view_as(self.shards[index])
            if parameter.grad is None:
                parameter.grad = self._gradients[index]
                local_tensor(self._gradients[index]).copy_(rows)
                self._fresh.add(index)
            else:
                local_tensor(parameter.grad).add_(rows)
        for buffer in buffers:
            self._pool.give_back(buffer)

    def _allocate_gradients(self) -> list[Tensor]:
        if self._on_host:  # DTensor.from_local would move them to the device
            return [torch.empty_like(parameter) for parameter in self.parameters]
        sizes = [shard.numel() for shard in self.shards]
        parts = self.shards[0].new_empty(sum(sizes)).split(sizes)
        return [
            _as_dtensor(part.view_as(shard), parameter.shape, self._mesh)
            for part, shard, parameter in zip(parts, self.shards, self.parameters, strict=True)
        ]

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


def _without_views(output: Any) -> Any:
    """A view that is changed in place, as by ReLU(inplace=True), loses the hook that gathers for its backward pass."""

    def is_at_risk(tensor: Tensor) -> bool:
        return tensor.requires_grad and torch_private.is_view(tensor)

    if not any(map(is_at_risk, _tensors_in(output))):
        return output
    return map_batch(output, Tensor, lambda tensor: tensor.clone() if is_at_risk(tensor) else tensor)


def _tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    found: list[Tensor] = []
    map_batch(output, Tensor, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def _computing_methods(layer: nn.Module) -> set[str]:
    """The public methods, apart from those that set weights: what they wrote to a gathered copy would be lost."""
    names = {name for _, name, _ in user_methods(type(layer))}
    public = {name for name in names if not name.startswith("_") and not hasattr(nn.Module, name)}
    return {name for name in public if not _sets_weights(name)} | {"forward"}


def _sets_weights(method_name: str) -> bool:
    words = re.findall("[A-Z]?[a-z]+", method_name)
    return any(_SETS_WEIGHTS.fullmatch(word.lower()) for word in words)
