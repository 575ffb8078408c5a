"""One block under FSDP2, which gathers its weights when it runs and frees them afterwards.

Gathers and reductions are requests (see `Group.request`), so a rank that does not run the block still serves them.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard

from fulmen.strategies import torch_private
from fulmen.strategies.blocks import replace_method
from fulmen.strategies.group import Group
from fulmen.strategies.reducer import Bucket, Scratch


def as_dtensor(rows: Tensor, shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Replicate(), Shard(0)][-mesh.ndim :], shape=shape, stride=stride)


class Unit(Bucket):
    """The block's parameters are sliced as `shards.Slicing` says, over the last axis of the mesh."""

    def __init__(
        self,
        block: Any,
        ignored: set[nn.Parameter],
        number: int,
        mesh: DeviceMesh,
        group: Group,
        reshard_after_forward: bool,
    ) -> None:
        self.block, self._number, self._mesh, self._group = block, number, mesh, group
        self._reshard_after_forward, self._is_pinned = reshard_after_forward, False
        self._shard_group = mesh.get_group(mesh.ndim - 1)
        self._ranks, self._rank = self._shard_group.size(), self._shard_group.rank()
        self.undo = ExitStack()
        self.undo.callback(torch_private.remember_before_fsdp(block))
        self._slots = self._shard(ignored)
        super().__init__(torch_private.fsdp_parameters(block))
        #: How many elements of each parameter a rank holds, with padding.
        self._sizes = [-(-len(each) // self._ranks) * each.shape[1:].numel() for each in self.parameters]
        self.locals = [each.detach().to_local() for each in self.parameters]  # type: ignore[attr-defined]
        block.set_custom_all_gather(_RequestedGather(self))
        watch = torch.compiler.disable(lambda _block, _args, output: self._watch(output))
        self.undo.enter_context(block.register_forward_hook(watch))
        self._wrap_methods()
        self.scratch = Scratch()
        self.traffic_dtype: torch.dtype | None = None
        self._staged: Tensor | None = None
        self._written: set[int] = set()
        self._fresh: set[int] = set()
        self._running: tuple[Any, Tensor, Tensor] | None = None
        self._gradients: list[DTensor] = []

    def _shard(self, ignored: set[nn.Parameter]) -> list[tuple[nn.Module, str, nn.Parameter]]:
        slots = [
            (layer, name, parameter)
            for layer in self.block.modules()
            for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
            if parameter not in ignored and not isinstance(parameter, DTensor)
        ]
        for _, _, parameter in slots:
            parameter.grad, parameter.data = None, parameter.data.contiguous()
        fully_shard(
            self.block, mesh=self._mesh, reshard_after_forward=self._reshard_after_forward, ignored_params=ignored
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
            original.data = sharded.detach().full_tensor().to("cpu", copy=True)
            original.requires_grad_(sharded.requires_grad)
        for layer, name, sharded in self._slots:
            setattr(layer, name, self.originals[sharded])

    # Weights

    def gathered_parameters(self) -> list[Tensor]:
        """The tensors that stand in for the parameters while the block runs. They are the same objects each time."""
        self.block.unshard()
        gathered = {parameter: getattr(layer, name) for layer, name, parameter in self._slots}
        self.block.reshard()
        return [gathered[parameter] for parameter in self.parameters]  # type: ignore[index]

    def gather(self, own: Tensor, everything: Tensor) -> None:
        self._group.request(("gather", self._number), partial(self._all_gather, own, everything))

    def serve_gather(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            everything = self.locals[0].new_empty(self._ranks, sum(self._sizes))
            for part, rows in zip(everything[self._rank].split(self._sizes), self.locals, strict=True):
                part[: rows.numel()] = rows.view(-1)
            self._all_gather(everything[self._rank], everything.view(-1))

    def _all_gather(self, own: Tensor, everything: Tensor) -> None:
        if not own.is_cpu:
            dist.all_gather(list(everything.view(self._ranks, -1)), own, self._shard_group)
            return
        # gloo's all_gather stages a whole copy. `own` is in its place already, so broadcasts need none.
        parts = enumerate(everything.view(self._ranks, -1))
        for work in [
            dist.broadcast(part, group=self._shard_group, group_src=rank, async_op=True) for rank, part in parts
        ]:
            work.wait()

    def reshard(self) -> None:
        if self._is_pinned:
            self._pin(False)
        self.block.reshard()

    def _pin(self, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self.block.set_reshard_after_backward(not is_pinned, recurse=False)
        self.block.set_reshard_after_forward(self._reshard_after_forward and not is_pinned, recurse=False)

    def _watch(self, output: Any) -> None:
        """A gradient penalty builds a second graph on the gathered weights, so they must stay until it is used."""

        def notice(_: Tensor) -> None:
            if torch.is_grad_enabled() and not self._is_pinned:
                self._pin(True)

        if torch.is_grad_enabled():
            apply_to_collection(
                output, Tensor, lambda each: each.requires_grad and each.register_hook(notice), allow_frozen=True
            )

    def _wrap_methods(self) -> None:
        """FSDP2 gathers for the block's `forward` only. A step may also call its other methods, and its layers."""
        block, holders = self.block, {layer for layer, _, _ in self._slots}
        replace_method(block, "run_gathered", lambda method, *args, **kwargs: method(*args, **kwargs), self.undo)
        register_fsdp_forward_method(block, "run_gathered")

        def call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch_private.fsdp_is_running(block):
                return method(*args, **kwargs)
            output = block.run_gathered(method, *args, **kwargs)
            self._watch(output)
            return output

        for layer in block.modules():
            if not holders.isdisjoint(layer.modules()):
                for name in _computing_methods(layer) - ({"forward"} if layer is block else set()):
                    replace_method(layer, name, partial(call, getattr(layer, name)), self.undo)

    # Gradients

    def add(self, index: int, gradient: Tensor, share: float) -> None:
        target, values = self._open()[index], gradient.reshape(-1)
        full, rest = divmod(len(values), target.shape[1])
        parts = [(target[:full], values[: len(values) - rest].view(full, -1))]
        if rest:
            parts.append((target[full, :rest], values[-rest:]))
        for place, part in parts:
            place.add_(part, alpha=share) if index in self._written else torch.mul(part, share, out=place)
        self._written.add(index)

    def launch(self) -> None:
        for index, target in enumerate(self._open()):
            if index not in self._written:
                target.zero_()
        assert self._staged is not None
        sent, self._staged, self._written, self.is_pending = self._staged, None, set(), False
        if sent.is_cpu:  # gloo's reduce_scatter takes twice as long as this, with a sum afterwards
            received = self.scratch.take(len(sent), sent)
            work = dist.all_to_all_single(received, sent, group=self._shard_group, async_op=True)
        else:
            received = sent.new_empty(sum(self._sizes))
            work = dist.reduce_scatter(
                received, list(sent.view(self._ranks, -1)), group=self._shard_group, async_op=True
            )
        self._running = work, sent, received

    @torch.no_grad()
    def finish(self) -> None:
        if self._running is None:
            return
        (work, sent, received), self._running = self._running, None
        work.wait()
        total, *others = received.view(-1, sum(self._sizes))
        for other in others:
            total.add_(other)
        if self._mesh.ndim == 2:
            dist.all_reduce(total, group=self._mesh.get_group(0))
        if not self._gradients:
            flat = self.locals[0].new_empty(sum(each.numel() for each in self.locals))
            parts = zip(flat.split([each.numel() for each in self.locals]), self.locals, self.parameters, strict=True)
            self._gradients = [as_dtensor(part.view_as(rows), each.shape, self._mesh) for part, rows, each in parts]
        for index, (parameter, part) in enumerate(zip(self.parameters, total.split(self._sizes), strict=True)):
            rows = part[: self.locals[index].numel()].view_as(self.locals[index])
            if parameter.grad is None:
                parameter.grad = self._gradients[index]
                self._gradients[index].to_local().copy_(rows)
                self._fresh.add(index)
            else:
                parameter.grad.to_local().add_(rows)  # type: ignore[attr-defined]
        self.scratch.give_back(sent)
        self.scratch.give_back(received)

    def publish(self, used: set[int]) -> None:
        for index in self._fresh - used:
            self.parameters[index].grad = None
        self._fresh = set()

    def drop_gradients(self) -> None:
        self._gradients = []
        for parameter in self.parameters:
            parameter.grad = None

    def _open(self) -> tuple[Tensor, ...]:
        """For each parameter, where its gradient is staged: one line for each rank."""
        self.finish()
        if self._staged is None:
            self._staged = self.scratch.take(self._ranks * sum(self._sizes), self.locals[0], self.traffic_dtype)
        self.is_pending = True
        return self._staged.view(self._ranks, -1).split(self._sizes, dim=1)


class _RequestedGather:
    """What FSDP2 calls in place of its own all-gather."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        self._unit.gather(input_tensor, output_tensor)


def _computing_methods(layer: nn.Module) -> set[str]:
    """Not those that set weights: what they wrote to a gathered copy would be lost."""
    classes = [cls for cls in type(layer).__mro__ if cls.__module__.split(".")[0] not in ("torch", "fulmen")]
    names = {name for cls in classes for name, value in vars(cls).items() if inspect.isfunction(value)}
    others = {
        name for name in names if not (name[0] == "_" or hasattr(nn.Module, name) or "init" in name or "reset" in name)
    }
    return others | {"forward"}
