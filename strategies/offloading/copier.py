"""How offloaded bytes travel to a device and back."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.common import streams, torch_private

#: Waits for a transfer that has been started, and gives its bytes.
PendingCopy = Callable[[], Tensor]
#: How many bytes may have been given to kernels that have not started.
_MAX_QUEUED_BYTES = 2**28


class DeviceCopier:
    """Copies between the host and a device. Where that has streams, they use pinned memory and one of their own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        #: Whether host buffers are pinned.
        self.pins_memory = streams.has_streams(device)
        self.stream: Any = torch.get_device_module(device).Stream(device) if self.pins_memory else None
        #: For each upload whose kernels may not have started yet: an event on their stream, and its size.
        self._queued: deque[tuple[Any, int]] = deque()
        self._queued_bytes = 0

    def host_buffer(self, nbytes: int) -> Tensor:
        return streams.host_buffer(nbytes, torch.uint8, self.device)

    def upload(self, host: Tensor, device: torch.device) -> PendingCopy:
        if self.stream is None or device != self.device:
            self.synchronize()
            with torch.inference_mode(False):
                data = host.to(device)
            return lambda: data
        device_module = torch.get_device_module(device)
        with torch.inference_mode(False), device_module.stream(self.stream):
            data = host.to(device, non_blocking=True)
        done = self.stream.record_event()

        def wait() -> Tensor:
            compute_stream = device_module.current_stream(device)
            compute_stream.wait_event(done)
            data.record_stream(compute_stream)  # Without this, its memory could be reused while a kernel reads it.
            self._limit_queue(compute_stream.record_event(), len(data))
            return data

        return wait

    def _limit_queue(self, event: Any, nbytes: int) -> None:
        """Memory is free only when its kernels have run. A host that never waited would load the whole model."""
        while self._queued_bytes > _MAX_QUEUED_BYTES:
            oldest_event, oldest_bytes = self._queued.popleft()
            streams.wait_for(oldest_event)
            self._queued_bytes -= oldest_bytes
        self._queued.append((event, nbytes))
        self._queued_bytes += nbytes

    def download(self, data: Tensor, host: Tensor) -> Tensor:
        """The host may read the result after `synchronize`."""
        if self.stream is None or data.device != self.device:
            self.synchronize()
            return host.copy_(data)
        device_module = torch.get_device_module(self.device)
        self.stream.wait_stream(device_module.current_stream(self.device))
        data.record_stream(self.stream)
        with device_module.stream(self.stream):
            return host.copy_(data, non_blocking=True)

    def synchronize(self) -> None:
        """Wait for the copies that have been started."""
        if self.stream is not None:
            streams.wait_for(self.stream.record_event())

    def free_unused(self) -> None:
        """Give back the pinned memory that torch keeps after it has been freed."""
        if self.pins_memory:
            torch_private.empty_host_cache()
