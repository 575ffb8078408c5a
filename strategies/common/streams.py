"""Streams, events and pinned memory, for every accelerator that has them. The CPU and MPS have none."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


@cache
def has_streams(device: torch.device) -> bool:
    """Whether the device works from queues, and copies to and from pinned memory while the host goes on."""
    return device.type != "cpu" and hasattr(torch, device.type) and hasattr(torch.get_device_module(device), "Stream")


def use_device(device: torch.device) -> None:
    """Make it this thread's default. A new thread starts on the first GPU, and would take memory there."""
    if has_streams(device):
        torch.get_device_module(device).set_device(device)


def host_buffer(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory for copies to and from `device`. torch reuses it only when those have ended."""
    with torch.inference_mode(False):  # Training may write to what an evaluation has loaded.
        return torch.empty(numel, dtype=dtype, device=CPU, pin_memory=has_streams(device))


def record_event(device: torch.device) -> Any:
    """An event after the work that is queued on the current stream. None if the device has no streams."""
    return torch.get_device_module(device).current_stream(device).record_event() if has_streams(device) else None


def wait_for(event: Any) -> None:
    """The host waits until the device has come to `event`. Work that was queued later goes on meanwhile."""
    if event is not None and not event.query():
        event.synchronize()


def to_host(tensor: Tensor) -> Tensor:
    """`tensor.cpu()`, through pinned memory."""
    values = tensor.to(CPU, non_blocking=has_streams(tensor.device))
    wait_for(record_event(tensor.device))
    return values


class CopyStream:
    """For copies that run beside the computation, one at a time.

    It holds their memory itself. With `record_stream`, a host that runs ahead would take new memory for each of them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = None
        #: Of the last copy: its end, and the device's memory that it uses.
        self._end: Any = None
        self._held: Tensor | None = None

    @contextmanager
    def copying(self, held: Tensor | None = None) -> Iterator[None]:
        """What is queued inside comes after what has been queued so far, and later work does not wait for it."""
        device_module = torch.get_device_module(self._device)
        self._stream = self._stream or device_module.Stream(self._device)
        computing = device_module.current_stream(self._device)
        if self._held is not None:
            computing.wait_event(self._end)
        self._held = held
        self._stream.wait_stream(computing)
        with device_module.stream(self._stream):
            yield
        self._end = self._stream.record_event()

    def finish(self) -> None:
        """The host waits for the last copy."""
        wait_for(self._end)
        self._end = self._held = None
