"""Whole parameters that belong to one rank: their gradients go to it, it steps them, and it sends the weights back."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.strategies.engine.bucket_reducer import Bucket, Scratch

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
        rank: int,
        *,
        everyone_keeps: bool,
        traffic_dtype: torch.dtype | None,
        scratch: Scratch,
        channel: Any,
    ) -> None:
        super().__init__(parameters)
        self.owner, self.is_owner = owner, owner == rank
        self._everyone_keeps, self._scratch, self._channel = everyone_keeps, scratch, channel
        self._traffic_dtype = traffic_dtype if parameters[0].is_floating_point() else None
        self._weights = parameters[0].detach().new_zeros(sum(map(_padded, parameters)))
        self._weight_views = self._views(self._weights)
        self._attach_weights()
        self._flat: Tensor | None = None
        self._gradients: list[Tensor] = []
        self._had_gradient: set[int] | None = None
        self._running: tuple[Any, Tensor] | None = None
        #: The parameters whose gradient has been reduced since they were last stepped.
        self.reduced: set[Tensor] = set()

    def add(self, index: int, gradient: Tensor, share: float) -> None:
        self._open()
        parameter, view = self.parameters[index], self._gradients[index]
        if parameter.grad is None:
            parameter.grad = torch.mul(gradient, share, out=view)
        else:
            view.add_(gradient, alpha=share)

    def launch(self) -> None:
        flat = self._open()
        for parameter, view in zip(self.parameters, self._gradients, strict=True):
            if parameter.grad is None:
                view.zero_()
            parameter.grad = view if self.is_owner else None
        # gloo's reduce stages copies and passes the whole bucket both ways. Between two ranks, one message does it.
        is_direct = flat.is_cpu and self._channel.size() == 2 and not self._everyone_keeps
        sent = flat
        if self._traffic_dtype is not None or (is_direct and self.is_owner):
            sent = self._scratch.take(len(flat), flat, self._traffic_dtype)
            if self._everyone_keeps or not self.is_owner:
                sent.copy_(flat)
            elif not is_direct:  # what an owner has accumulated need not travel, and so stays exact
                sent.zero_()
        if self._everyone_keeps:
            work = dist.all_reduce(sent, group=self._channel, async_op=True)
        elif not is_direct:
            work = dist.reduce(sent, self.owner, group=self._channel, async_op=True)
        elif self.is_owner:
            work = dist.irecv(sent, 1 - self.owner, group=self._channel)
        else:
            work = dist.isend(sent, self.owner, group=self._channel)
        self._running, self.is_pending = (work, sent), False

    def finish(self) -> None:
        if self._running is None or self._flat is None:
            return
        (work, sent), self._running = self._running, None
        work.wait()
        if sent is not self._flat:
            if self._everyone_keeps:
                self._flat.copy_(sent)
            elif self.is_owner:
                self._flat.add_(sent)
            self._scratch.give_back(sent)
        if not (self.is_owner or self._everyone_keeps):
            self._scratch.give_back(self._flat)
            self._flat, self._gradients = None, []

    def publish(self, used: set[int]) -> None:
        used, self._had_gradient = used | (self._had_gradient or set()), None
        self.reduced.update(self.parameters[index] for index in used)
        for index, view in enumerate(self._gradients):
            self.parameters[index].grad = view if index in used else None

    def assigned(self) -> Iterator[int]:
        """The parameters whose `grad` the user has set by hand, unless the owner only reworked a reduced one."""
        for index, parameter in enumerate(self.parameters):
            is_ours = bool(self._gradients) and parameter.grad is self._gradients[index]
            if parameter.grad is not None and not is_ours and not (self.is_owner and parameter in self.reduced):
                yield index

    def send_weights(self) -> Any:
        self._attach_weights()
        return dist.broadcast(self._weights, self.owner, group=self._channel, async_op=True)

    def drop_gradients(self) -> None:
        self._flat, self._gradients = None, []
        for parameter in self.parameters:
            parameter.grad = None

    def release(self) -> None:
        """Give each parameter memory of its own again."""
        self.drop_gradients()
        self._weight_views = []
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()
        self._weights = self._weights.new_empty(0)

    def _open(self) -> Tensor:
        """Make the buffer ready for this rank's contribution. The owner's starts from what was reduced before."""
        self.finish()
        if self._flat is None:
            keeps = self.is_owner or self._everyone_keeps
            self._flat = (
                torch.empty_like(self._weights) if keeps else self._scratch.take(len(self._weights), self._weights)
            )
            self._gradients = self._views(self._flat)
        if not self.is_pending:
            self.is_pending = True
            if self._had_gradient is None:
                self._had_gradient = {index for index, each in enumerate(self.parameters) if each.grad is not None}
            for parameter, view in zip(self.parameters, self._gradients, strict=True):
                if not self.is_owner:
                    parameter.grad = None
                elif parameter.grad is not None and parameter.grad is not view:
                    parameter.grad = view.copy_(parameter.grad)
        return self._flat

    def _attach_weights(self) -> None:
        """Also after `parameter.data = ...`, by which users and cuDNN move a weight elsewhere."""
        for parameter, view in zip(self.parameters, self._weight_views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([_padded(parameter) for parameter in self.parameters])
        layouts = (torch.empty_like(parameter, device="meta") for parameter in self.parameters)  # keeps channels_last
        return [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, layouts, strict=True)]


def _padded(parameter: Tensor) -> int:
    return -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT


def partition_into_buckets(
    parameters: list[Tensor], loads: list[int], cap_bytes: float
) -> list[tuple[int, list[Tensor]]]:
    """Neighbouring parameters in buckets, each with an owner, so that the ranks' `loads` stay even."""
    # Several buckets a rank, or one rank would get much more than another; but a small model needs few.
    share = sum(each.nbytes for each in parameters) / len(loads)
    cap_bytes = min(cap_bytes, max(share / 8, min(share / 2, 2**20), 1))
    buckets: list[list[Tensor]] = []
    filling: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for parameter in reversed(parameters):  # about the order in which gradients arrive
        bucket = filling.get((parameter.dtype, parameter.device))
        size = 0 if bucket is None else sum(each.nbytes for each in bucket)
        if bucket is None or (size + parameter.nbytes > cap_bytes and size > cap_bytes / 4):
            bucket = filling[parameter.dtype, parameter.device] = []
            buckets.append(bucket)
        bucket.append(parameter)
    owned = []
    for bucket in sorted(buckets, key=lambda bucket: -sum(each.nbytes for each in bucket)):
        owner = loads.index(min(loads))
        loads[owner] += sum(each.nbytes for each in bucket)
        owned.append((owner, bucket))
    return owned
