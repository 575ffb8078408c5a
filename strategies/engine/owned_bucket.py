"""Whole parameters that belong to one rank: their gradients go to it, it steps them, and it sends the weights back."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.comm import transfers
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
        #: Every rank gets the reduced gradients if they are read, as in ZeRO stage 1.
        self._all_ranks_keep = all_ranks_keep
        self._pool = pool
        self._channel = channel
        self._reduce_dtype = reduce_dtype if parameters[0].is_floating_point() else None
        self._weights = parameters[0].detach().new_zeros(sum(map(_padded, parameters)))
        layouts = (torch.empty_like(parameter, device="meta") for parameter in parameters)  # keeps channels_last
        starts = accumulate(map(_padded, parameters), initial=0)
        #: The shape, strides and offset of each parameter in a flat tensor.
        self._places = [(like.shape, like.stride(), start) for like, start in zip(layouts, starts, strict=False)]
        self._padding = torch.tensor(_padding(self._places), dtype=torch.int64, device=self._weights.device)
        self._weight_views = self._views(self._weights)
        self._attach_weights()
        #: At the last broadcast, some weight was in memory that the user holds.
        self.has_moved_weights = False
        #: The gradients, as one tensor and as a view for each parameter.
        self._flat: Tensor | None = None
        self._gradients: list[Tensor] = []
        #: The parameters that had a gradient before this backward pass.
        self._had_gradient: set[int] | None = None
        #: The reduction under way: its transfer, its buffer, and whether this rank only serves it.
        self._running: tuple[transfers.Transfer, Tensor, bool] | None = None
        #: At the owner: the sum of what has arrived outside its own backward pass.
        self._served: Tensor | None = None
        #: The parameters whose reduced gradient only the owner has, or None if there is nothing new to share.
        self.unshared: set[int] | None = None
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
        flat = self._fill_buffer()
        if self.is_owner:  # what it has accumulated need not travel, and so stays exact
            self._receive(is_served=False)
        elif self._reduce_dtype is None:
            self._send(flat)
        else:
            self._send(self._take_buffer().copy_(flat))

    def serve(self) -> None:
        if self.is_owner:
            self._receive(is_served=True)
        else:
            self._send(self._take_buffer().zero_(), is_served=True)

    def _send(self, sent: Tensor, is_served: bool = False) -> None:
        self._running = transfers.send_to_owner(self._channel, sent, self.owner), sent, is_served

    def _receive(self, is_served: bool) -> None:
        parts = transfers.parts_received(self._channel, self._weights)
        received = self._take_buffer(parts).view(parts, len(self._weights))
        self._running = transfers.receive_as_owner(self._channel, received), received, is_served

    def _take_buffer(self, count: int = 1) -> Tensor:
        return self._pool.take(count * len(self._weights), self._weights, self._reduce_dtype)

    @torch.no_grad()
    def finish(self) -> None:
        if self._running is None:
            return
        transfer, buffer, is_served = self._running
        self._running = None
        transfer.wait()
        if self.is_owner:
            if is_served and self._served is None:
                self._served = torch.zeros_like(self._weights)
            total = self._served if is_served else self._flat
            assert total is not None
            for part in buffer:
                total.add_(part)
        elif not is_served:
            self._free_buffer()
        self._pool.give_back(buffer)

    def assign_grads(self, used: set[int]) -> None:
        if self._served is not None:
            self._fill_buffer().add_(self._served)
            self._served = None
        used = self.unshared = used | (self._had_gradient or set())
        self._had_gradient = None
        self.reduced.update(self.parameters[index] for index in used)
        self._show_gradients(used)

    def share_gradients(self, ends_update: bool, is_read: bool) -> Callable[[], None] | None:
        if self.unshared is None or not (self._all_ranks_keep and is_read):
            return None
        used, self.unshared = self.unshared, None
        transfer = transfers.broadcast(self._channel, self._allocate_buffer(), self.owner)
        self._show_gradients(used)
        return transfer.wait

    def _show_gradients(self, used: set[int]) -> None:
        for index, view in enumerate(self._gradients):
            self.parameters[index].grad = view if index in used else None

    def has_unexpected_gradients(self) -> bool:
        """Whether the other ranks cannot tell from `reduced` for which parameters the owner has a gradient."""
        if not self.is_owner or self.is_pending:
            return False
        return any((parameter.grad is not None) != (parameter in self.reduced) for parameter in self.parameters)

    def assigned_by_user(self) -> Iterator[int]:
        """The parameters whose `grad` the user has set by hand, unless the owner only reworked a reduced one."""
        for index, parameter in enumerate(self.parameters):
            is_view = bool(self._gradients) and parameter.grad is self._gradients[index]
            if parameter.grad is not None and not is_view and not (self.is_owner and parameter in self.reduced):
                yield index

    def broadcast_weights(self) -> tuple[Callable[[], None], bool]:
        """Returns the function that waits for the end, and whether only the parameters can reach the weights."""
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
        is_private = not (moved or self._is_held_by_user([]))
        transfer = transfers.broadcast(self._channel, flat, self.owner)

        def wait() -> None:
            transfer.wait()
            for parameter, view in () if self.is_owner else pairs:
                parameter.data.copy_(view)

        return wait, is_private

    def _moved_parameters(self) -> list[Tensor]:
        """`parameter.data = ...`, by the user or by cuDNN, moves a weight elsewhere."""
        pairs = zip(self.parameters, self._weight_views, strict=True)
        return [parameter for parameter, view in pairs if not parameter.is_set_to(view)]

    def _is_held_by_user(self, moved: list[Tensor]) -> bool:
        users_of_flat = 1 + len(self._weight_views) + len(self.parameters) - len(moved)
        is_flat_held = tensors_sharing_memory(self._weights) > users_of_flat
        return is_flat_held or any(tensors_sharing_memory(parameter) > 1 for parameter in moved)

    def drop_gradients(self) -> None:
        self._free_buffer()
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
        flat = self._allocate_buffer()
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
        return flat

    def _fill_buffer(self) -> Tensor:
        """This rank's whole contribution, with zeros for the gradients that it lacks."""
        flat = self._prepare_buffer()
        for parameter, view in zip(self.parameters, self._gradients, strict=True):
            if parameter.grad is None:
                view.zero_()
            parameter.grad = view if self.is_owner else None
        self.is_pending = False
        return flat

    def _allocate_buffer(self) -> Tensor:
        if self._flat is None:
            if self.is_owner or self._all_ranks_keep:
                self._flat = torch.empty_like(self._weights)
            else:
                self._flat = self._pool.take(len(self._weights), self._weights)
            self._gradients = self._views(self._flat)
            if len(self._padding):  # NCCL's check for NaN would look at it
                self._flat.index_fill_(0, self._padding, 0)
        return self._flat

    def _free_buffer(self) -> None:
        if self._flat is not None:
            self._pool.give_back(self._flat)
        self._flat = None
        self._gradients = []

    def _attach_weights(self) -> None:
        for parameter, view in zip(self.parameters, self._weight_views, strict=True):
            if not parameter.is_set_to(view):
                parameter.data = view.copy_(parameter.data)

    def _views(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(shape, strides, start) for shape, strides, start in self._places]


def _padded(parameter: Tensor) -> int:
    return parameter.numel() + -parameter.numel() % _ALIGNMENT


def _padding(places: list[tuple[torch.Size, Any, int]]) -> list[int]:
    """The positions in a flat tensor that belong to no parameter."""
    ends = (start + shape.numel() for shape, _, start in places)
    return [position for end in ends for position in range(end, end + -end % _ALIGNMENT)]
