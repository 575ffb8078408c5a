"""Data parallelism on torch's DistributedDataParallel: every process holds the whole model."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from fulmen.strategies.common.optimizers import parameters_of, requiring_gradients
from fulmen.strategies.distributed import DistributedStrategy


class DDPStrategy(DistributedStrategy):
    """Averages gradients over the processes while the backward pass runs.

    The step is not called through DistributedDataParallel. That wraps the parameters alone, and its forward, which
    computes nothing, arms it just before the last backward pass of an update. So a step may use any part of the
    module, or none: `find_unused_parameters` and `static_graph` are accepted and needless.
    """

    def __init__(
        self,
        *,
        bucket_cap_mb: float | None = None,
        gradient_as_bucket_view: bool = True,
        ddp_comm_state: object = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        find_unused_parameters: bool = True,
        static_graph: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.ddp_options: dict[str, Any] = {
            "bucket_cap_mb": bucket_cap_mb,
            "gradient_as_bucket_view": gradient_as_bucket_view,
        }
        self._comm_state = ddp_comm_state
        self._comm_hook = ddp_comm_wrapper(ddp_comm_hook) if ddp_comm_wrapper and ddp_comm_hook else ddp_comm_hook
        self._forget_parameters()

    def _forget_parameters(self) -> None:
        self._bits: dict[Tensor, int] = {}
        self._hooks: list[Any] = []
        self._touched = 0  # got a gradient that the other ranks have not seen
        self._trainable = 0  # has required a gradient on some rank
        self._wrapped = 0  # known to `_ddp`
        self._sparse = 0
        self._plain = 0
        self._ddp: DistributedDataParallel | None = None
        self._reduced: dict[Tensor, weakref.ref[Tensor]] = {}
        self._share = 1.0

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool) -> None:
        super().setup_optimizers(optimizers, manual)
        self._track(self.module.parameters())
        embeddings = [layer for layer in self.module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = self._mask(layer.weight for layer in embeddings if layer.sparse)
        if manual:  # also when a step calls `loss.backward()` and steps the bare optimizer
            for optimizer in optimizers:
                self.around_bare_step(optimizer, lambda _: self._reduce_pending())

    def exchange(self, weight: float) -> float:
        for optimizer in self.optimizers:
            self._track(parameters_of(optimizer))
        trainable = self._mask(parameter for parameter in self._bits if parameter.requires_grad)
        messages = self.group.gather((weight, trainable & ~self._trainable), "a training step")
        for _, newly_trainable in messages:
            self._trainable |= newly_trainable
        total = sum(weight for weight, _ in messages)
        self._share = weight / total if total else 0.0
        return total

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        if last:
            self._arm()
        earlier, self._touched = self._touched, 0
        with self._ignoring_nan() if scale == 0 and loss is not None else nullcontext():
            super().backward(loss, scale, run, last)
        reached, touched = self._touched, self._touched | earlier
        if last:
            filled = self._complete_backward(reached)
            used = self._on_any_rank(touched, "the end of a backward pass")
            for parameter in self._select(filled & ~used):
                parameter.grad = None  # as on one device, so that it gets no weight decay and no momentum
            self._reduce(used & ~self._wrapped, 1 / self.group.size)
            if self.manual:  # or the optimizer step would take these for gradients that were set by hand
                self._reduced = {each: weakref.ref(each.grad) for each in self._bits if each.grad is not None}
        self._touched = 0 if last else touched

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        super().manual_backward(loss, run)
        self._reduce_pending("manual_backward")

    def finish_gradients(self, optimizer: Optimizer) -> None:
        if self.manual:
            self._reduce_pending()
        super().finish_gradients(optimizer)

    def teardown(self, failed: bool) -> None:
        for hook in self._hooks:
            hook.remove()
        self._forget_parameters()
        super().teardown(failed)

    # Automatic optimization: DistributedDataParallel reduces during the backward pass

    def _arm(self) -> None:
        # DDP takes neither sparse gradients nor plain tensors that an optimizer trains. `_reduce` sees to those.
        wanted = self._trainable & ~self._sparse & ~self._plain
        if wanted != self._wrapped:  # the first update, or a layer was unfrozen
            self._ddp, self._wrapped = None, wanted
            with requiring_gradients(self._select(wanted)) as parameters:
                self._ddp = self._wrap(parameters)
        elif self._ddp is not None:
            self._ddp()

    def _wrap(self, parameters: list[Tensor]) -> DistributedDataParallel:
        """An armed DDP, whose sums round from its first update on as they will later. An exact resume needs that.

        DDP lays its buckets out anew after its first backward pass, so it gets one of zeros, last parameter first.
        """
        gradients, touched = [parameter.grad for parameter in parameters], self._touched
        trigger = _Trigger(parameters)
        trigger.zero_grad()
        ddp = DistributedDataParallel(trigger, init_sync=False, **self.ddp_options)
        ddp()
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):  # a user's hook may draw
            for parameter in reversed(parameters):
                parameter.backward(parameter.new_zeros(()).expand(parameter.shape))
        trigger.zero_grad()  # or the old buckets would live on beside the new ones
        ddp()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self._touched = touched
        if self._comm_hook is not None:
            ddp.register_comm_hook(self._comm_state, self._comm_hook)
        elif self.group.size.bit_count() > 1:
            # Without a hook, DDP divides a gradient that lies in its bucket, and multiplies any other, such as a
            # resumed one, by the reciprocal. Only a power of two rounds both alike.
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            ddp.register_comm_hook(None, allreduce_hook)
        return ddp

    def _complete_backward(self, reached: int) -> int:
        """DDP waits for a gradient of every parameter: give it zeros for the rest. Returns those that had none."""
        missing = self._select(self._wrapped & ~reached)
        filled = self._mask(parameter for parameter in missing if parameter.grad is None)
        if missing:
            with requiring_gradients(missing):
                torch.autograd.backward(missing, [each.new_zeros(()).expand(each.shape) for each in missing])
        return filled

    @contextmanager
    def _ignoring_nan(self) -> Iterator[None]:
        """A loss of weight 0 may be a mean over nothing, and 0 times NaN would spoil every rank's gradient."""
        dense = [parameter for parameter in self._select(~self._sparse) if parameter.requires_grad]
        hooks = [parameter.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0)) for parameter in dense]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    # Manual optimization: gradients are reduced after the backward pass, and only the new ones

    def _reduce_pending(self, at: str = "an optimizer step") -> None:
        present = [parameter for parameter in self._bits if parameter.grad is not None]
        assigned = self._mask(
            each for each in present if each not in self._reduced or self._reduced[each]() is not each.grad
        )
        pending, self._touched = self._touched & self._mask(present) | assigned, 0
        # The shares add up to 1, so the part of a gradient that was reduced before comes through unchanged.
        self._reduce(self._on_any_rank(pending, at), self._share)

    def _reduce(self, mask: int, share: float) -> None:
        dense = []
        for parameter in self._select(mask):
            gradient = parameter.grad if share else None
            if self._bits[parameter] & self._sparse:
                parts = self.group.gather(None if gradient is None else gradient * share, "a sparse gradient")
                parts = [part.to(parameter.device) for part in parts if part is not None]
                parameter.grad = sum(parts[1:], parts[0]) if parts else None
            else:
                parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient.mul_(share)
                dense.append(parameter.grad)
            if parameter.grad is not None:
                self._reduced[parameter] = weakref.ref(parameter.grad)
        self.group.sum_tensors(dense)

    # Sets of parameters are bit masks over a table that has the same order on every rank

    def _track(self, parameters: Iterable[Tensor]) -> None:
        new = [
            each for each in parameters if each not in self._bits and (each.is_floating_point() or each.is_complex())
        ]
        with requiring_gradients(new):
            for parameter in new:
                self._bits[parameter] = 1 << len(self._bits)
                self._plain |= 0 if isinstance(parameter, nn.Parameter) else self._bits[parameter]
                self._hooks.append(parameter.register_post_accumulate_grad_hook(self._touch))

    def _touch(self, parameter: Tensor) -> None:
        self._touched |= self._bits[parameter]

    def _mask(self, parameters: Iterable[Tensor]) -> int:
        return sum({self._bits[parameter] for parameter in parameters})

    def _select(self, mask: int) -> list[Tensor]:
        return [parameter for parameter, bit in self._bits.items() if bit & mask] if mask else []

    def _on_any_rank(self, mask: int, at: str) -> int:
        for theirs in self.group.gather(mask, at):
            mask |= theirs
        return mask


class _Trigger(nn.Module):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self) -> None:
        return None
