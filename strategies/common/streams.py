"""Streams, events and pinned memory, for every accelerator that has them. The CPU and MPS have none."""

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
