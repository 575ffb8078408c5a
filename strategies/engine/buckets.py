"""Reducing gradients in buckets while the backward pass runs, for the sharded strategies.

A rank whose bucket is full requests its reduction, and the other ranks take part with whatever they have. So ranks may
use different layers, in any order, or have no loss at all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import requiring_gradients
from fulmen.strategies.common.torch_private import gradient_edge

#: For each bucket that was used: its number, whether it is pending, and which of its parameters were used.
Usage = tuple[tuple[int, bool, frozenset[int]], ...]


class Bucket(ABC):
    """The gradients of some parameters, which one collective reduces."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.shapes = [parameter.shape for parameter in parameters]
        #: It holds gradients that the other ranks have not seen.
        self.is_pending = False
        # The sets hold indices into `parameters`.
        #: Those that this backward pass has reached.
        self.arrived: set[int] = set()
        #: Those that the last backward pass reached. The bucket is full when they have all arrived again.
        self.expected = {index for index, parameter in enumerate(parameters) if parameter.requires_grad}
        #: Those that any backward pass has reached since `assign_grads`.
        self.used: set[int] = set()

    @abstractmethod
    def add(self, index: int, gradient: Tensor, share: float) -> None:
        """Add `share * gradient` to this rank's contribution."""

    @abstractmethod
    def launch(self) -> None:
        """Start the collective. Every rank does so at the same point."""

    @abstractmethod
    def serve(self) -> None:
        """Take part with nothing, outside this rank's backward pass. What arrives must wait for `assign_grads`."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for the collective, if one is running."""

    @abstractmethod
    def assign_grads(self, used: set[int]) -> None:
        """Set each parameter's `grad`. One that no rank `used` keeps having none."""

    @abstractmethod
    def share_gradients(self, ends_update: bool, is_read: bool) -> Callable[[], None] | None:
        """Start what the reduction has left undone, if it is needed now. Returns the function that finishes it."""

    @abstractmethod
    def assigned_by_user(self) -> Iterator[int]:
        """The parameters whose `grad` the user has set by hand, and which must still be reduced."""

    @abstractmethod
    def drop_gradients(self) -> None:
        """Free the gradients and their memory."""


class BucketQueue:
    """Collects gradients from autograd, and sends one bucket at a time.

    `on_unannounced_backward` is called when a gradient arrives outside `begin` and `end`, as after a plain
    `loss.backward()`. It must call `begin`, and see to it that `end` and `finish` follow.
    """

    def __init__(self, requests: RequestChannel, on_unannounced_backward: Callable[[], None]) -> None:
        self.buckets: list[Bucket] = []
        self._requests = requests
        self._on_unannounced_backward = on_unannounced_backward
        #: By bucket and index: the autograd node that receives a parameter's gradient, and the hook on it.
        self._hooks: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._in_flight: Bucket | None = None
        self._launched: set[int] = set()
        # The settings of the running backward pass. Between passes there is no share.
        self._share: float | None = None
        self._reduces = False
        self._drops_nan = False
        requests.handlers["reduce"] = self._launch

    def watch(self, bucket: Bucket) -> int:
        """Send the gradients of its parameters to `bucket`, before autograd would store them. Returns its number."""
        number = len(self.buckets)
        self.buckets.append(bucket)
        with requiring_gradients(bucket.parameters):
            for index in range(len(bucket.parameters)):
                self._hook_accumulator(number, index)
        return number

    def _hook_accumulator(self, number: int, index: int) -> None:
        node = gradient_edge(self.buckets[number].parameters[index]).node  # it lives only while someone holds it
        hooked_node, hook = self._hooks.get((number, index), (None, None))
        if node is not hooked_node:
            if hook is not None:
                hook.remove()
            self._hooks[number, index] = node, node.register_prehook(partial(self._on_gradient, number, index))

    def follow_parameters(self) -> None:
        """`set_`, which a parametrization calls, gives a parameter another accumulator."""
        for number, bucket in enumerate(self.buckets):
            for index, parameter in enumerate(bucket.parameters):
                if parameter.shape != bucket.shapes[index]:
                    raise ConfigurationError(
                        f"A weight has changed its shape from {list(bucket.shapes[index])} to {list(parameter.shape)} "
                        "during the run. Assign a new nn.Parameter and add it to the optimizer, or use strategy='ddp'."
                    )
                if parameter.requires_grad:
                    self._hook_accumulator(number, index)

    def close(self, failed: bool) -> None:
        if not failed:  # It may have been served outside a backward pass.
            self._wait_for_bucket()
        for _, hook in self._hooks.values():
            hook.remove()
        self._hooks = {}
        self.buckets = []
        self._in_flight = None

    def free_cleared_gradients(self) -> None:
        """Free what `zero_grad` has cleared, so that it does not take room beside the activations."""
        for number, bucket in enumerate(self.buckets):
            is_busy = bucket.is_pending or number in self._launched
            if not is_busy and all(parameter.grad is None for parameter in bucket.parameters):
                bucket.drop_gradients()

    def begin(self, share: float, *, reduces: bool = True, drops_nan: bool = False) -> None:
        """A backward pass follows, whose gradients are multiplied by `share`."""
        self._share = share
        self._reduces = reduces
        self._drops_nan = drops_nan

    def end(self) -> None:
        """The backward pass is over. If it reduces, `finish` must follow."""
        self._share = None
        for bucket in self.buckets:
            bucket.expected = bucket.arrived or bucket.expected
            bucket.arrived = set()

    def usage(self) -> Usage:
        used = ((number, bucket) for number, bucket in enumerate(self.buckets) if bucket.used)
        return tuple((number, bucket.is_pending, frozenset(bucket.used)) for number, bucket in used)

    def finish(self, usages: list[Usage]) -> None:
        """Reduce what is left, and set the parameters' `grad`. Every rank must pass the usages of all ranks."""
        pending: set[int] = set()
        used: dict[int, set[int]] = {}
        for number, is_pending, indices in chain(*usages):
            used.setdefault(number, set()).update(indices)
            if is_pending:
                pending.add(number)
        for number in sorted(pending):
            self._launch(number)
        self._wait_for_bucket()
        self._reduces = False
        with torch.no_grad():
            for number in self._launched:
                self.buckets[number].assign_grads(used.get(number, set()))
                self.buckets[number].used = set()
        self._launched.clear()

    @torch.no_grad()
    def share_gradients(self, ends_update: bool, is_read: bool) -> None:
        for finish in [bucket.share_gradients(ends_update, is_read) for bucket in self.buckets]:
            if finish is not None:
                finish()

    def add(self, number: int, index: int, gradient: Tensor, share: float) -> None:
        bucket = self.buckets[number]
        gradient = gradient.detach().to_dense()
        if self._drops_nan or not share:  # a loss of weight 0 may be a mean over nothing, and 0 times NaN is NaN
            gradient = gradient.nan_to_num(0, 0, 0)
            if not share or not gradient.any():  # on one device there would be none, and so no weight decay
                return
        with torch.no_grad():
            bucket.add(index, gradient, share)
        bucket.used.add(index)

    def _launch(self, number: int) -> None:
        """One bucket travels while the next one fills. More would only hold more memory."""
        self._wait_for_bucket()
        self._in_flight = self.buckets[number]
        with torch.no_grad():
            if self._reduces:
                self._in_flight.launch()
            else:
                self._in_flight.serve()
        self._launched.add(number)

    def _wait_for_bucket(self) -> None:
        if self._in_flight is not None:
            self._in_flight.finish()
            self._in_flight = None

    def _on_gradient(self, number: int, index: int, gradients: tuple[Tensor | None]) -> tuple[None]:
        """Autograd's hook. It returns no gradient, so that autograd stores none."""
        if gradients[0] is None:
            return (None,)
        if self._share is None:
            self._on_unannounced_backward()
        bucket = self.buckets[number]
        self.add(number, index, gradients[0], self._share or 0.0)
        bucket.arrived.add(index)
        if self._reduces and index in bucket.expected and bucket.arrived >= bucket.expected:
            self._requests.request(("reduce", number))
        return (None,)


class BufferPool:
    """Flat buffers that are used again and again, because fresh memory is slow on a CPU and fragments its heap."""

    def __init__(self, reuses: bool = True) -> None:
        self._reuses = reuses
        self._free: list[Tensor] = []
        self._in_use: dict[int, Tensor] = {}

    def take(self, numel: int, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or like.dtype
        size = numel * dtype.itemsize
        if not (like.is_cpu and self._reuses):  # an accelerator's allocator caches by itself
            return like.new_empty(numel, dtype=dtype)
        self._free.sort(key=len)
        fitting = next((index for index, buffer in enumerate(self._free) if len(buffer) >= size), None)
        if fitting is None:
            del self._free[-1:]  # the largest is too small, so the new one replaces it
            buffer = torch.empty(size, dtype=torch.uint8)
        else:
            buffer = self._free.pop(fitting)
        self._in_use[buffer.data_ptr()] = buffer
        return buffer[:size].view(dtype)

    def give_back(self, tensor: Tensor) -> None:
        if self._in_use and (buffer := self._in_use.pop(tensor.data_ptr(), None)) is not None:
            self._free.append(buffer)

    def clear(self) -> None:
        self._free.clear()
        self._in_use.clear()
