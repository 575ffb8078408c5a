"""Where offloaded bytes rest, in host memory or in a file, and how they travel to a device and back."""

import ctypes
import errno
import mmap
import os
import shutil
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.memory import size_text

#: Waits for a transfer that has been started, and gives its bytes.
PendingCopy = Callable[[], Tensor]
CPU = torch.device("cpu")
#: How many bytes may have been handed to kernels that have not started.
_RUN_AHEAD = 2**28


class DeviceCopier:
    """Copies between the host and a device. On CUDA they use pinned memory and run on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pins = device, device.type == "cuda"
        self.stream: Any = torch.cuda.Stream(device) if self.pins else None
        self._handed: deque[tuple[Any, int]] = deque()
        self._handed_bytes = 0

    def use_on_this_thread(self) -> None:
        """A new thread starts on the first GPU, and would take memory there."""
        if self.pins:
            torch.cuda.set_device(self.device)

    def host_buffer(self, nbytes: int) -> Tensor:
        with torch.inference_mode(False):  # training may write to what an evaluation has loaded
            return torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=self.pins)

    def upload(self, host: Tensor, device: torch.device) -> PendingCopy:
        if self.stream is None or device != self.device:
            self.settle()
            with torch.inference_mode(False):
                data = host.to(device)
            return lambda: data
        with torch.inference_mode(False), torch.cuda.stream(self.stream):
            data = host.to(device, non_blocking=True)
        done = self.stream.record_event()

        def arrive() -> Tensor:
            computing = torch.cuda.current_stream(device)
            computing.wait_event(done)
            data.record_stream(computing)  # or its memory could be handed out again while a kernel reads it
            self._keep_pace(computing.record_event(), len(data))
            return data

        return arrive

    def _keep_pace(self, reached: Any, nbytes: int) -> None:
        """Memory is free only when its kernels have run. A host that never waited would load the whole model."""
        while self._handed_bytes > _RUN_AHEAD:
            event, earlier = self._handed.popleft()
            event.synchronize()
            self._handed_bytes -= earlier
        self._handed.append((reached, nbytes))
        self._handed_bytes += nbytes

    def download(self, data: Tensor, host: Tensor) -> Tensor:
        """The host may read the result after `settle`."""
        if self.stream is None or data.device != self.device:
            self.settle()
            return host.copy_(data)
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        data.record_stream(self.stream)
        with torch.cuda.stream(self.stream):
            return host.copy_(data, non_blocking=True)

    def settle(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()

    def free_unused(self) -> None:
        """torch keeps pinned memory that has been let go."""
        if self.pins and hasattr(torch.accelerator, "empty_host_cache"):
            torch.accelerator.empty_host_cache()


class HostMemory:
    """A tensor's home is a buffer, on which the host computes directly."""

    def __init__(self, device: torch.device) -> None:
        self.link = DeviceCopier(device)

    def write(self, data: Tensor, home: Tensor | None) -> Tensor:
        if data is home or (data.is_cpu and not self.link.pins):
            return data
        return self.link.download(data, self.link.host_buffer(len(data)) if home is None else home)

    def read(self, home: Tensor, device: torch.device, is_early: bool) -> PendingCopy:
        return self.link.upload(home, device)

    def expose(self, home: Tensor) -> Tensor:
        self.link.settle()
        return home


class Extent:
    """A run of bytes in the scratch file, which is free again when this object is gone."""

    def __init__(self, offset: int, nbytes: int) -> None:
        self.offset, self.nbytes = offset, nbytes
        #: A map of the file that covers it, once it has been exposed.
        self.map: mmap.mmap | None = None


class Disk:
    """One scratch file that has no name. So runs can share a folder, and even a killed one leaves nothing behind."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.link = folder, DeviceCopier(device)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, prefix="fulmen-offload-", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ConfigurationError(
                f"Cannot offload to {folder}: {error.strerror}. Give a folder that you can write to."
            ) from error
        weakref.finalize(self, self._file.close)
        self._reader = ThreadPoolExecutor(1, "fulmen-reader", self.link.use_on_this_thread)
        self._end = self._reserved = 0
        self._owner = os.getpid()
        self._map: mmap.mmap | None = None
        #: Offsets, by the room that they have.
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def reserve(self, total: int) -> None:
        """Claim the space now, so that neither this run nor another one finds the disk full later."""
        missing, free = total - max(self._end, self._reserved), shutil.disk_usage(self.folder).free
        if missing <= 0:
            return
        try:
            if missing > free:
                raise OSError(errno.ENOSPC, f"only {size_text(total - missing + free)} are free")
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), 0, total)
        except OSError as error:
            raise ConfigurationError(
                f"Offloading needs {size_text(total)} in {self.folder}: {error.strerror}. Free some space there, or "
                "give a folder on a larger disk."
            ) from error
        self._reserved = total

    def write(self, data: Tensor, home: Extent | None) -> Extent:
        if os.getpid() != self._owner:  # it would overwrite the parent's weights with old ones
            raise ConfigurationError(
                "A forked process, such as a DataLoader's worker, cannot use a model that is offloaded to disk. Use "
                "num_workers=0, or use the model in the step."
            )
        if not data.is_cpu:
            data = self.link.download(data, self.link.host_buffer(len(data)))
            self.link.settle()
        home = home or self._allocate(len(data))
        self._transfer(os.pwritev, data, home)
        return home

    def read(self, home: Extent, device: torch.device, is_early: bool) -> PendingCopy:
        """An early read runs on the reader thread. One that is needed now does not queue behind those."""
        buffer = self.link.host_buffer(home.nbytes)

        def load() -> PendingCopy:
            self._transfer(os.preadv, buffer, home)
            return (lambda: buffer) if device == CPU else self.link.upload(buffer, device)

        if not is_early or os.getpid() != self._owner:  # a fork has no reader thread
            return load()
        loading = self._reader.submit(load)
        return lambda: loading.result()()

    def expose(self, home: Extent) -> Tensor:
        """The file's own bytes, always at one address. They take no memory that the system cannot take back."""
        if home.map is None:
            if self._map is None or len(self._map) < home.offset + home.nbytes:
                self._map = mmap.mmap(self._file.fileno(), 0)
            home.map = self._map
        home.map.madvise(mmap.MADV_DONTNEED)  # what was read before stays in the file, and no longer counts as resident
        with torch.inference_mode(False):
            data = torch.frombuffer(home.map, dtype=torch.uint8, count=home.nbytes, offset=home.offset)
        vars(data.untyped_storage())["extent"] = home  # so that nothing else gets that room meanwhile
        return data

    def _allocate(self, nbytes: int) -> Extent:
        room = padded_size(nbytes)
        if self._free[room]:
            extent = Extent(self._free[room].pop(), nbytes)
        else:
            extent, self._end = Extent(self._end, nbytes), self._end + room
        weakref.finalize(extent, self._free[room].append, extent.offset)
        return extent

    def _transfer(self, call: Any, data: Tensor, extent: Extent) -> None:
        view, done = memoryview((ctypes.c_char * extent.nbytes).from_address(data.data_ptr())), 0
        try:
            while done < extent.nbytes:
                moved = call(self._file.fileno(), [view[done:]], extent.offset + done)
                if not moved:
                    raise OSError(errno.EIO, "it is cut short")
                done += moved
        except OSError as error:
            raise OSError(
                error.errno,
                f"The offload file in {self.folder} failed: {error.strerror}. Checkpoints are unchanged. Make room "
                "on that disk or give another folder, and resume with ckpt_path='last'.",
            ) from error


def padded_size(nbytes: int) -> int:
    """The room that a tensor takes in the file. Sizes are few, so that batches of any length can reuse it."""
    step = max(512, 1 << max(0, nbytes.bit_length() - 5))
    return -(-nbytes // step) * step
