"""Reducing gradients in buckets while the backward pass runs, for the sharded strategies.

A rank whose bucket is full asks the others to reduce it, and they do so with whatever they have. So ranks may use
different layers, in any order, or have no loss at all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.optimizers import requiring_gradients
from fulmen.strategies.common.torch_private import after_backward


class Bucket(ABC):
    """The gradients of some parameters, which one collective reduces."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        #: It holds gradients that the other ranks have not seen.
        self.is_pending = False
        # Positions in `parameters`: those that this backward pass has reached, those that the last one did, and those
        # that any has since the gradients were last published.
        self.arrived: set[int] = set()
        self.expected = {index for index, parameter in enumerate(parameters) if parameter.requires_grad}
        self.touched: set[int] = set()

    @abstractmethod
    def add(self, index: int, gradient: Tensor, share: float) -> None:
        """Add `share * gradient` to this rank's contribution."""

    @abstractmethod
    def launch(self) -> None:
        """Start the collective. Every rank does so at the same point."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for the collective, if one is running."""

    @abstractmethod
    def publish(self, used: set[int]) -> None:
        """Set each parameter's `grad`. One that no rank `used` keeps having none."""

    @abstractmethod
    def drop_gradients(self) -> None:
        """Free the gradients and their memory."""


class Reducer:
    def __init__(self, group: Group, on_plain_backward: Callable[[], None], on_end: Callable[[], None]) -> None:
        self.group = group
        self.buckets: list[Bucket] = []
        self._on_plain_backward, self._on_end = on_plain_backward, on_end
        self._hooks: list[tuple[Any, Any]] = []
        self._in_flight: Bucket | None = None
        self._launched: set[int] = set()
        self._share: float | None = None
        self._reduces = self._drops_nan = False

    def watch(self, bucket: Bucket, sources: list[Tensor]) -> None:
        """Send the gradients of `sources` to `bucket`, before autograd would store them."""
        number = len(self.buckets)
        self.buckets.append(bucket)
        with requiring_gradients(sources):
            for index, source in enumerate(sources):
                node = torch.autograd.graph.get_gradient_edge(source).node  # it lives only while someone holds it
                self._hooks.append((node, node.register_prehook(partial(self._take, number, index))))

    def close(self) -> None:
        for _, hook in self._hooks:
            hook.remove()
        self._hooks, self.buckets = [], []

    def trim(self) -> None:
        """Free what `zero_grad` has cleared, so that it does not take room beside the activations."""
        for number, bucket in enumerate(self.buckets):
            is_busy = bucket.is_pending or number in self._launched
            if not is_busy and all(parameter.grad is None for parameter in bucket.parameters):
                bucket.drop_gradients()

    def begin(self, share: float, *, reduces: bool = True, drops_nan: bool = False) -> None:
        """A backward pass follows, whose gradients count `share` times."""
        self._share, self._reduces, self._drops_nan = share, reduces, drops_nan

    def end(self) -> None:
        """Reduce what is left, and publish. Every rank must call this."""
        self._share = None
        for bucket in self.buckets:
            bucket.expected, bucket.arrived = bucket.arrived or bucket.expected, set()
        if self._reduces:
            own = {number: (each.is_pending, each.touched) for number, each in enumerate(self.buckets) if each.touched}
            reports = self.group.gather(own, "the end of a backward pass")
            for number in sorted({number for each in reports for number, (pending, _) in each.items() if pending}):
                self.launch(number)
            self._land()
            for number in self._launched:
                self.buckets[number].publish(set().union(*(each[number][1] for each in reports if number in each)))
                self.buckets[number].touched = set()
            self._launched.clear()
        self._on_end()

    def add(self, number: int, index: int, gradient: Tensor, share: float) -> None:
        bucket = self.buckets[number]
        gradient = gradient.detach().to_dense()
        with torch.no_grad():
            bucket.add(index, gradient.nan_to_num(0, 0, 0) if self._drops_nan or not share else gradient, share)
        bucket.touched.add(index)

    def launch(self, number: int) -> None:
        """One bucket travels while the next one fills. More would only hold more memory."""
        self._land()
        self._in_flight = self.buckets[number]
        with torch.no_grad():
            self._in_flight.launch()
        self._launched.add(number)

    def _land(self) -> None:
        if self._in_flight is not None:
            self._in_flight.finish()
            self._in_flight = None

    def _take(self, number: int, index: int, gradients: tuple[Tensor | None]) -> tuple[None]:
        if gradients[0] is None:
            return (None,)
        if self._share is None:  # the user called `loss.backward()`
            self._on_plain_backward()
            after_backward(self.end)
        bucket = self.buckets[number]
        self.add(number, index, gradients[0], self._share or 0.0)
        bucket.arrived.add(index)
        if self._reduces and index in bucket.expected and bucket.arrived >= bucket.expected:
            self.group.request(("reduce", number))
        return (None,)


class Scratch:
    """Flat buffers that are used again and again, because fresh memory is slow on a CPU and fragments its heap."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        self._lent: dict[int, Tensor] = {}

    def take(self, numel: int, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or like.dtype
        size = numel * dtype.itemsize
        if not like.is_cpu:  # an accelerator's allocator caches by itself
            return like.new_empty(numel, dtype=dtype)
        self._free.sort(key=len)
        fitting = next((index for index, buffer in enumerate(self._free) if len(buffer) >= size), None)
        if fitting is None:
            del self._free[-1:]  # the largest is too small, so it gives way
        buffer = torch.empty(size, dtype=torch.uint8) if fitting is None else self._free.pop(fitting)
        self._lent[buffer.data_ptr()] = buffer
        return buffer[:size].view(dtype)

    def give_back(self, tensor: Tensor) -> None:
        if (buffer := self._lent.pop(tensor.data_ptr(), None)) is not None:
            self._free.append(buffer)
