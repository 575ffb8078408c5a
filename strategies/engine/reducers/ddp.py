"""Every rank gets all gradients: from torch's DistributedDataParallel, or from an all-reduce after the backward pass.

The step is not called through DistributedDataParallel. That wraps the parameters alone, and its forward, which computes
nothing, is called just before the last backward pass of an update. So a step may use any part of the module, or none.

DDP takes one gradient for each parameter, but reentrant checkpointing can give several in one pass. At the first
repeat, this rank lets DDP finish. What arrives after that is late, and is reduced when the pass has ended.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.parallel import DistributedDataParallel

from fulmen.strategies.common.optimizers import requiring_gradients
from fulmen.strategies.common.torch_private import disconnect_ddp, gradient_edge, is_reducing
from fulmen.strategies.engine.reducers.base import Reducer, RunBackward
from fulmen.strategies.engine.reducers.parameter_bits import ParameterBits, fingerprint, on_any_rank
from fulmen.strategies.engine.run_state import RunState


@dataclass
class _Reduction:
    """One backward pass that DDP reduces. The sets are bit masks, as in DDPReducer."""

    #: The parameters for which DDP still waits.
    awaited: int
    #: Those that had no gradient, and get one from DDP.
    had_no_grad: int = 0
    #: Those with a gradient that came after DDP had taken theirs.
    late: int = 0
    #: Late gradients that cannot be added yet, because DDP's collectives are still writing to `grad`.
    held_back: dict[Tensor, Tensor] = field(default_factory=dict)
    #: DDP no longer listens to autograd, so every rank needs a new one.
    is_disconnected: bool = False


class DDPReducer(Reducer):
    """Sets of parameters are bit masks, so that they are cheap to send. A parameter has the same bit on every rank."""

    def __init__(
        self, run: RunState, ddp_options: dict[str, Any], comm_hook: Callable[..., Any] | None, comm_state: object
    ) -> None:
        super().__init__(run)
        self._group = run.mesh.data
        self._ddp_options = ddp_options
        self._comm_hook = comm_hook
        self._comm_state = comm_state
        self._ddp: DistributedDataParallel | None = None
        self._reduction: _Reduction | None = None
        self._hooks: dict[Tensor, Any] = {}
        #: The nodes of autograd to which DDP listens.
        self._nodes: dict[Tensor, Any] = {}

        self._is_training = False
        #: One of those is no longer its parameter's.
        self._has_old_nodes = False

        self._bits = ParameterBits()
        #: The parameters with a gradient that the other ranks have not seen.
        self._has_local_grad = 0
        #: Those that have required a gradient on some rank.
        self._trainable = 0
        #: Those that `_ddp` reduces.
        self._wrapped = 0
        #: Those that DDP cannot take: sparse embeddings, and plain tensors that an optimizer trains.
        self._sparse = 0
        self._plain_tensors = 0

        # For manual optimization
        #: The gradients that have been reduced. Any other object in `grad` was put there by the user.
        self._reduced: dict[Tensor, weakref.ref[Tensor]] = {}
        #: This rank's share of the batch weights.
        self._share = 1 / self._group.size

    def setup_optimizers(self) -> None:
        self._is_training = self.run.exchange.can_defer = True
        self.run.exchange.depends_on_scale = self._comm_hook is not None
        self._add_parameters(self.run.module.parameters())
        embeddings = [layer for layer in self.run.module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = self._bits.mask(layer.weight for layer in embeddings if layer.sparse)
        if self.run.manual:
            for optimizer in self.run.optimizers:
                self.run.hook_optimizer_step(optimizer, before=self.flush)

    def track_parameters(self) -> None:
        self._sum_and_track(0)

    def has_untracked_parameters(self) -> bool:
        if not self._is_training:
            return False
        if self.run.may_have_new_nodes:
            self.run.may_have_new_nodes = False
            self._has_old_nodes = bool(self._moved())
        return self._has_old_nodes or bool(self._newly_trainable())

    def exchange(self, weight: float) -> float:
        total = self._sum_and_track(weight)
        self._share = weight / total if total else 1 / self._group.size
        return total

    def _sum_and_track(self, weight: float) -> float:
        """The sum of the ranks' weights. The same message says whether any parameter has become trainable."""
        messages = self._group.gather_numbers([weight, self.has_untracked_parameters()], "a training step")
        if any(is_untracked for _, is_untracked in messages):
            news = self._newly_trainable(), self._has_old_nodes
            for newly_trainable, needs_new_ddp in self._group.gather(news, "a training step"):
                self._trainable |= newly_trainable
                self._wrapped = 0 if needs_new_ddp else self._wrapped
            with requiring_gradients(self._moved()) as moved:
                self._hook_before_accumulation(moved)
            self._has_old_nodes = False
        return sum(rank_weight for rank_weight, _ in messages)

    def _newly_trainable(self) -> int:
        self._add_parameters(self.run.optimized_parameters())
        return self._bits.mask(weight for weight in self._bits.select(~self._trainable) if weight.requires_grad)

    def _moved(self) -> list[Tensor]:
        """The parameters that have got another node, to which DDP does not listen."""
        with requiring_gradients(list(self._nodes)):
            return [parameter for parameter, node in self._nodes.items() if gradient_edge(parameter).node is not node]

    def close(self, failed: bool) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks = {}
        self._nodes = {}
        self._ddp = None
        self._reduction = self._group.connections.awaited_in_backward = None
        self._bits.clear()
        self._reduced = {}
        self._is_training = False

    # Automatic optimization: DistributedDataParallel reduces during the backward pass

    def backward(self, loss: Tensor | None, run_backward: RunBackward, last: bool, is_weightless: bool) -> None:
        self._share = 1 / self._group.size  # the weight is in the loss already
        is_deferred = self.run.exchange.is_deferred
        self._add_parameters(self.run.optimized_parameters())
        self._reduction = reduction = self._prepare_reduction() if last else None
        if loss is not None:
            with self._without_weight() if is_weightless else nullcontext():
                if self._comm_hook is None:
                    self._watch_backward(loss, run_backward)
                else:  # its collectives would be taken for a layer's
                    run_backward(loss)
        if reduction is not None:
            self._finish_reduction(reduction)
        elif is_deferred and not self.run.exchange.finish(0, self.has_untracked_parameters()):
            self.track_parameters()

    def _prepare_reduction(self) -> _Reduction:
        """Tell DDP that the next backward pass is to be reduced."""
        wanted = self._trainable & ~self._sparse & ~self._plain_tensors
        if wanted != self._wrapped:  # the first update, or a layer was unfrozen
            self._ddp = None  # first, so that the old buckets are freed
            self._wrapped = wanted
            with requiring_gradients(self._bits.select(wanted)) as parameters:
                self._ddp = self._wrap(parameters)
                self._hook_before_accumulation(parameters)
        elif self._ddp is not None:
            self._ddp()
        return _Reduction(awaited=self._wrapped)

    def _hook_before_accumulation(self, parameters: list[Tensor]) -> None:
        """A repeated gradient must be noticed before it reaches `grad`."""
        for parameter in parameters:
            self._hooks[parameter].remove()
            hook = partial(self._before_accumulation, parameter, self._bits[parameter])
            node = self._nodes[parameter] = gradient_edge(parameter).node
            self._hooks[parameter] = node.register_prehook(hook)

    def _before_accumulation(self, parameter: Tensor, bit: int, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        reduction = self._reduction
        gradient = gradients[0] if parameter.requires_grad else None
        if gradient is not None:
            self._has_local_grad |= bit
        if reduction is None:
            return None
        if reduction.awaited & bit:
            reduction.awaited ^= bit
            if not reduction.awaited:
                self._group.connections.awaited_in_backward = self._group.channel()
            if gradient is None and parameter.grad is None:
                reduction.had_no_grad |= bit
            return None
        return self._take_late_gradient(reduction, parameter, gradient)

    def _take_late_gradient(
        self, reduction: _Reduction, parameter: Tensor, gradient: Tensor | None
    ) -> tuple[None] | None:
        """Returns what autograd accumulates in its place, if anything changes."""
        if not reduction.late:
            self._give_zeros(reduction)
            # If DDP had all its gradients before, it finishes only with the pass that gave it the last one.
            if self._ddp is not None and is_reducing(self._ddp):
                disconnect_ddp(self._ddp)
                reduction.is_disconnected = True
        reduction.late |= self._bits[parameter]
        if gradient is None or not reduction.is_disconnected:
            return None
        reduction.held_back[parameter] = gradient + reduction.held_back.get(parameter, 0)
        return (None,)

    def _give_zeros(self, reduction: _Reduction) -> None:
        """DDP waits for a gradient of every parameter, so it gets zeros for those that the pass has not reached."""
        missing = self._bits.select(reduction.awaited)
        if not missing:
            return
        reduction.had_no_grad |= self._bits.mask(parameter for parameter in missing if parameter.grad is None)
        has_local_grad = self._has_local_grad
        with requiring_gradients(missing):
            edges = [GradientEdge(self._nodes[parameter], 0) for parameter in missing]
            torch.autograd.backward(edges, [_zeros_like(parameter) for parameter in missing])
        self._has_local_grad = has_local_grad

    def _finish_reduction(self, reduction: _Reduction) -> None:
        is_deferred = self.run.exchange.is_deferred
        is_untracked = is_deferred and self.has_untracked_parameters()
        if self._has_old_nodes:  # their gradients have come past the hooks
            self._has_local_grad |= self._bits.mask(weight for weight in self._moved() if weight.grad is not None)
        self._give_zeros(reduction)
        self._reduction = self._group.connections.awaited_in_backward = None
        for parameter, gradient in reduction.held_back.items():
            assert parameter.grad is not None
            parameter.grad.add_(gradient)
        used = late = 0
        needs_new_ddp = False
        report = self._has_local_grad, reduction.late, reduction.is_disconnected
        is_usual = self.run.exchange.finish(fingerprint(*report), is_untracked)
        reports = [report] if is_usual else self._group.gather(report, "the end of a backward pass")
        if is_deferred and not is_usual:
            wrapped = self._wrapped
            self.track_parameters()
            needs_new_ddp, self._wrapped = self._wrapped != wrapped, wrapped
        for rank_used, rank_late, is_disconnected in reports:
            used |= rank_used
            late |= rank_late
            needs_new_ddp |= is_disconnected
        self._has_local_grad = 0
        for parameter in self._bits.select(reduction.had_no_grad & ~used):
            parameter.grad = None  # as on one device, so that it gets no weight decay and no momentum
        # The part of a late gradient that DDP has reduced is equal on all ranks, and so comes through unchanged.
        self._all_reduce(used & (late | ~self._wrapped))
        if needs_new_ddp:
            self._wrapped = 0
        if self.run.manual:  # or `flush` would take these for gradients that were set by hand
            self._reduced = {
                parameter: weakref.ref(parameter.grad) for parameter in self._bits if parameter.grad is not None
            }

    def _wrap(self, parameters: list[Tensor]) -> DistributedDataParallel:
        """A DDP that is ready to reduce, and whose sums round in its first update as they will later.

        An exact resume needs that. DDP lays its buckets out anew after its first backward pass, so it gets one of
        zeros here, last parameter first.
        """
        gradients = [parameter.grad for parameter in parameters]
        has_local_grad = self._has_local_grad
        holder = _ParameterHolder(parameters)
        holder.zero_grad()
        process_group = self._group.channel()  # A layer may use the default group in its backward pass.
        ddp = DistributedDataParallel(holder, init_sync=False, process_group=process_group, **self._ddp_options)
        ddp()
        device = self.run.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # a user's hook may draw
            for parameter in reversed(parameters):
                parameter.backward(_zeros_like(parameter))
        holder.zero_grad()  # or the old buckets would live on beside the new ones
        ddp()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self._has_local_grad = has_local_grad
        if self._comm_hook is not None:
            ddp.register_comm_hook(self._comm_state, self._comm_hook)
        elif self._group.size.bit_count() > 1:
            # Without a hook, DDP divides a gradient that lies in its bucket, and multiplies any other, such as a
            # resumed one, by the reciprocal. Only a power of two rounds both alike.
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            ddp.register_comm_hook(process_group, allreduce_hook)
        return ddp

    @contextmanager
    def _without_weight(self) -> Iterator[None]:
        """For a loss of weight 0. What only it has reached must have no gradient, and so no weight decay."""
        dense = [parameter for parameter in self._bits.select(~self._sparse) if parameter.requires_grad]
        had_no_grad = self._bits.mask(parameter for parameter in dense if parameter.grad is None)
        nonzero = 0

        def clean(bit: int, gradient: Tensor) -> Tensor:
            nonlocal nonzero
            gradient = gradient.nan_to_num(0, 0, 0)  # the loss may be a mean over nothing, and 0 times NaN is NaN
            if gradient.any():  # other ranks' losses reach it through all_gather
                nonzero |= bit
            return gradient

        hooks = [parameter.register_hook(partial(clean, self._bits[parameter])) for parameter in dense]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        unused = had_no_grad & ~nonzero
        self._has_local_grad &= ~unused
        if self._reduction is not None:
            self._reduction.had_no_grad |= unused
        else:
            for parameter in self._bits.select(unused):
                parameter.grad = None

    # Manual optimization: gradients are reduced after the backward pass, and only the new ones

    def manual_backward(self, loss: Tensor, run_backward: RunBackward) -> None:
        run_backward(loss)
        self._reduce_new_gradients("manual_backward")

    def flush(self) -> None:
        self._reduce_new_gradients("an optimizer step")

    def _reduce_new_gradients(self, tag: str) -> None:
        with_grad = [parameter for parameter in self._bits if parameter.grad is not None]
        from_autograd = self._has_local_grad & self._bits.mask(with_grad)
        set_by_hand = self._bits.mask(parameter for parameter in with_grad if not self._is_reduced(parameter))
        self._has_local_grad = 0
        # The shares add up to 1, so the part of a gradient that was reduced before comes through unchanged.
        self._all_reduce(on_any_rank(self._group, from_autograd | set_by_hand, tag))

    def _is_reduced(self, parameter: Tensor) -> bool:
        return parameter in self._reduced and self._reduced[parameter]() is parameter.grad

    def _all_reduce(self, mask: int) -> None:
        dense = []
        for parameter in self._bits.select(mask):
            gradient = parameter.grad if self._share else None
            if self._bits[parameter] & self._sparse:
                parts = self._group.gather(None if gradient is None else gradient * self._share, "a sparse gradient")
                parts = [part.to(parameter.device) for part in parts if part is not None]
                parameter.grad = sum(parts[1:], parts[0]) if parts else None
            else:
                parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient.mul_(self._share)
                dense.append(parameter.grad)
            if parameter.grad is not None:
                self._reduced[parameter] = weakref.ref(parameter.grad)
        self._group.sum_tensors(dense)

    # Taking up parameters

    def _add_parameters(self, parameters: Iterable[Tensor]) -> None:
        new = [
            parameter
            for parameter in dict.fromkeys(parameters)
            if parameter not in self._bits and (parameter.is_floating_point() or parameter.is_complex())
        ]
        with requiring_gradients(new):
            for parameter in new:
                bit = self._bits.add(parameter)
                if not isinstance(parameter, nn.Parameter):
                    self._plain_tensors |= bit
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def _on_gradient(self, parameter: Tensor) -> None:
        self._has_local_grad |= self._bits[parameter]


class _ParameterHolder(nn.Module):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self) -> None:
        return None


def _zeros_like(parameter: Tensor) -> Tensor:
    """Zeros that take no memory."""
    return parameter.new_zeros(()).expand(parameter.shape)
