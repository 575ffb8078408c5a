"""Whole parameters that belong to one rank: their gradients go to it, it steps them, and it sends the weights back."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.strategies.common.torch_private import tensors_sharing_memory
from fulmen.strategies.engine.buckets import Bucket, BufferPool

#: Views start at multiples of this many elements, which vectorised kernels like.
_ALIGNMENT = 16


class OwnedBucket(Bucket):
    """The weights are views of one flat tensor, and so are the gradients, so that neither is copied to be sent.

    A view is a valid gradient exactly when it is the parameter's `grad`. That is how `zero_grad` is noticed.
    """

    def __init__(
        self,
        parameters: list[Tensor],
        owner: int,
        *,
        all_ranks_keep: bool,
        reduce_dtype: torch.dtype | None,
        pool: BufferPool,
        channel: Any,
    ) -> None:
        super().__init__(parameters)
        self.owner = owner
        self.is_owner = owner == channel.rank()
        #: Every rank gets the reduced gradients, as in ZeRO stage 1.
        self._all_ranks_keep = all_ranks_keep
        self._pool = pool
        self._channel = channel
        self._reduce_dtype = reduce_dtype if parameters[0].is_floating_point() else None
        self._weights = parameters[0].detach().new_zeros(sum(map(_padded, parameters)))
        self._weight_views = self._views(self._weights)
        self._attach_weights()
        #: At the last broadcast, some weight was in memory that the user holds.
        self.has_moved_weights = False
        #: The gradients, as one tensor and as a view for each parameter.
        self._flat: Tensor | None = None
        self._gradients: list[Tensor] = []
        #: The parameters that had a gradient before this backward pass.
        self._had_gradient: set[int] | None = None
        self._running: tuple[Any, Tensor] | None = None
        #: The parameters whose gradient has been reduced since they were last stepped.
        self.reduced: set[Tensor] = set()

    def add(self, index: int, gradient: Tensor, share: float) -> None:
        self._prepare_buffer()
        parameter, view = self.parameters[index], self._gradients[index]
        if parameter.grad is None:
            parameter.grad = torch.mul(gradient, share, out=view)
        else:
            view.add_(gradient, alpha=share)

    def launch(self) -> None:
        flat = self._prepare_buffer()
        for parameter, view in zip(self.parameters, self._gradients, strict=True):
            if parameter.grad is None:
                view.zero_()
            parameter.grad = view if self.is_owner else None
        # gloo's reduce stages copies and passes the whole bucket both ways. Between two ranks, one message does it.
        is_direct = flat.is_cpu and self._channel.size() == 2 and not self._all_ranks_keep
        sent = flat
        if self._reduce_dtype is not None or (is_direct and self.is_owner):
            sent = self._pool.take(len(flat), flat, self._reduce_dtype)
            if self._all_ranks_keep or not self.is_owner:
                sent.copy_(flat)
            elif not is_direct:  # what an owner has accumulated need not travel, and so stays exact
                sent.zero_()
        if self._all_ranks_keep:
            work = dist.all_reduce(sent, group=self._channel, async_op=True)
        elif not is_direct:
            work = dist.reduce(sent, group=self._channel, group_dst=self.owner, async_op=True)
        elif self.is_owner:
            work = dist.irecv(sent, group=self._channel, group_src=1 - self.owner)
        else:
            work = dist.isend(sent, group=self._channel, group_dst=self.owner)
        self._running = work, sent
        self.is_pending = False

    def finish(self) -> None:
        if self._running is None or self._flat is None:
            return
        work, sent = self._running
        self._running = None
        work.wait()
        if sent is not self._flat:
            if self._all_ranks_keep:
                self._flat.copy_(sent)
            elif self.is_owner:
                self._flat.add_(sent)
            self._pool.give_back(sent)
        if not (self.is_owner or self._all_ranks_keep):
            self._pool.give_back(self._flat)
            self._flat = None
            self._gradients = []

    def assign_grads(self, used: set[int]) -> None:
        used = used | (self._had_gradient or set())
        self._had_gradient = None
        self.reduced.update(self.parameters[index] for index in used)
        for index, view in enumerate(self._gradients):
            self.parameters[index].grad = view if index in used else None

    def assigned_by_user(self) -> Iterator[int]:
        """The parameters whose `grad` the user has set by hand, unless the owner only reworked a reduced one."""
        for index, parameter in enumerate(self.parameters):
            is_view = bool(self._gradients) and parameter.grad is self._gradients[index]
            if parameter.grad is not None and not is_view and not (self.is_owner and parameter in self.reduced):
                yield index

    def broadcast_weights(self) -> Callable[[], None]:
        """Returns the function that waits for the end."""
        moved = self._moved_parameters()
        # The flat tensor itself can take them back only if nobody would see its old values go.
        if moved and not self._is_held_by_user(moved):
            self._attach_weights()
            moved = []
        self.has_moved_weights = bool(moved)
        flat = torch.empty_like(self._weights) if moved else self._weights
        pairs = list(zip(self.parameters, self._views(flat), strict=True)) if moved else []
        for parameter, view in pairs if self.is_owner else ():
            view.copy_(parameter.data)
        work = dist.broadcast(flat, group=self._channel, group_src=self.owner, async_op=True)

        def wait() -> None:
            work.wait()
            for parameter, view in () if self.is_owner else pairs:
                parameter.data.copy_(view)

        return wait

    def _moved_parameters(self) -> list[Tensor]:
        """`parameter.data = ...`, by the user or by cuDNN, moves a weight elsewhere."""
        pairs = zip(self.parameters, self._weight_views, strict=True)
        return [parameter for parameter, view in pairs if not parameter.is_set_to(view)]

    def _is_held_by_user(self, moved: list[Tensor]) -> bool:
        users_of_flat = 1 + len(self._weight_views) + len(self.parameters) - len(moved)
        is_flat_held = tensors_sharing_memory(self._weights) > users_of_flat
        return is_flat_held or any(tensors_sharing_memory(parameter) > 1 for parameter in moved)

    def drop_gradients(self) -> None:
        self._flat = None
        self._gradients = []
        for parameter in self.parameters:
            parameter.grad = None

    def release(self) -> None:
        """Give each parameter memory of its own again."""
        self.drop_gradients()
        self._weight_views = []
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()
        self._weights = self._weights.new_empty(0)

    def _prepare_buffer(self) -> Tensor:
        """Make the buffer ready for this rank's contribution. The owner's starts from what was reduced before."""
        self.finish()
        if self._flat is None:
            if self.is_owner or self._all_ranks_keep:
                self._flat = torch.empty_like(self._weights)
            else:
                self._flat = self._pool.take(len(self._weights), self._weights)
            self._gradients = self._views(self._flat)
        if not self.is_pending:
            self.is_pending = True
            if self._had_gradient is None:
                self._had_gradient = {
                    index for index, parameter in enumerate(self.parameters) if parameter.grad is not None
                }
            for parameter, view in zip(self.parameters, self._gradients, strict=True):
                if not self.is_owner:
                    parameter.grad = None
                elif parameter.grad is not None and parameter.grad is not view:
                    parameter.grad = view.copy_(parameter.grad)
        return self._flat

    def _attach_weights(self) -> None:
        for parameter, view in zip(self.parameters, self._weight_views, strict=True):
            if not parameter.is_set_to(view):
                parameter.data = view.copy_(parameter.data)

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([_padded(parameter) for parameter in self.parameters])
        layouts = (torch.empty_like(parameter, device="meta") for parameter in self.parameters)  # keeps channels_last
        return [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, layouts, strict=True)]


def _padded(parameter: Tensor) -> int:
    return -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
