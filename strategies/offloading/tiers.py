"""Where offloaded bytes rest: in host memory or in a file."""

import ctypes
import errno
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.memory import size_text
from fulmen.strategies.common.streams import CPU, use_device
from fulmen.strategies.offloading.bulk import BUCKET_BYTES
from fulmen.strategies.offloading.copier import DeviceCopier, PendingCopy


class HostMemory:
    """A page's backing is a buffer, on which the host computes directly."""

    def __init__(self, device: torch.device) -> None:
        self.copier = DeviceCopier(device)

    def write(self, data: Tensor, backing: Tensor | None) -> Tensor:
        if data is backing or (data.is_cpu and not self.copier.pins_memory):
            return data
        if backing is None:
            backing = self.copier.host_buffer(len(data))
        return self.copier.download(data, backing)

    def read(self, backing: Tensor, device: torch.device, is_prefetch: bool) -> PendingCopy:
        return self.copier.upload(backing, device)

    def expose(self, backing: Tensor) -> Tensor:
        self.copier.synchronize()
        return backing

    def finish_writes(self) -> None:
        self.copier.synchronize()


class Extent:
    """A run of bytes in the scratch file, which is free again when this object is gone."""

    def __init__(self, offset: int, nbytes: int) -> None:
        self.offset = offset
        self.nbytes = nbytes
        #: A map of the file that covers it, once it has been exposed.
        self.map: mmap.mmap | None = None


class Disk:
    """One scratch file that has no name. So runs can share a folder, and even a killed one leaves nothing behind."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder = folder
        self.copier = DeviceCopier(device)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, prefix="fulmen-offload-", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ConfigurationError(
                f"Cannot offload to {folder}: {error.strerror}. Give a folder that you can write to."
            ) from error
        weakref.finalize(self, self._file.close)
        self._reader = ThreadPoolExecutor(1, "fulmen-reader", use_device, (device,))
        #: The end of the last extent, and of the space that is claimed on the disk.
        self._end = 0
        self._reserved = 0
        self._creator_pid = os.getpid()
        self._map: mmap.mmap | None = None
        #: The offsets of extents that are free again, by their padded size.
        self._free_offsets: defaultdict[int, list[int]] = defaultdict(list)
        #: Bytes on their way from the device. They go to the file a bucket at a time, since that takes a wait.
        self._unwritten: weakref.WeakKeyDictionary[Extent, Tensor] = weakref.WeakKeyDictionary()

    def reserve(self, total: int) -> None:
        """Claim the space now, so that neither this run nor another one finds the disk full later."""
        missing = total - max(self._end, self._reserved)
        free = shutil.disk_usage(self.folder).free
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

    def write(self, data: Tensor, backing: Extent | None) -> Extent:
        if os.getpid() != self._creator_pid:  # A fork would overwrite its parent's weights with old ones.
            raise ConfigurationError(
                "A forked process, such as a DataLoader's worker, cannot use a model that is offloaded to disk. Use "
                "num_workers=0, or use the model in the step."
            )
        backing = backing or self._allocate(len(data))
        if data.is_cpu:
            self._transfer(os.pwritev, data, backing)
            self._unwritten.pop(backing, None)
            return backing
        self._unwritten[backing] = self.copier.download(data, self.copier.host_buffer(len(data)))
        if self.copier.stream is None or sum(extent.nbytes for extent in self._unwritten) >= BUCKET_BYTES:
            self.finish_writes()
        return backing

    def finish_writes(self) -> None:
        self.copier.synchronize()
        for extent, data in list(self._unwritten.items()):
            self._transfer(os.pwritev, data, extent)
            del self._unwritten[extent]

    def read(self, backing: Extent, device: torch.device, is_prefetch: bool) -> PendingCopy:
        """A prefetch runs on the reader thread. A read that is needed at once does not queue behind those."""
        if backing in self._unwritten:
            if device == self.copier.device:
                return self.copier.upload(self._unwritten[backing], device)
            self.finish_writes()
        buffer = self.copier.host_buffer(backing.nbytes)

        def load() -> PendingCopy:
            self._transfer(os.preadv, buffer, backing)
            if device == CPU:
                return lambda: buffer
            return self.copier.upload(buffer, device)

        if not is_prefetch or os.getpid() != self._creator_pid:  # A fork has no reader thread.
            return load()
        loading = self._reader.submit(load)
        return lambda: loading.result()()

    def expose(self, backing: Extent) -> Tensor:
        """The file's own bytes, always at one address. They take no memory that the system cannot take back."""
        if backing in self._unwritten:
            self.finish_writes()
        if backing.map is None:
            if self._map is None or len(self._map) < backing.offset + backing.nbytes:
                self._map = mmap.mmap(self._file.fileno(), 0)
            backing.map = self._map
        # What was read before stays in the file, and no longer counts as resident.
        backing.map.madvise(mmap.MADV_DONTNEED)
        with torch.inference_mode(False):
            data = torch.frombuffer(backing.map, dtype=torch.uint8, count=backing.nbytes, offset=backing.offset)
        vars(data.untyped_storage())["extent"] = backing  # The extent must not be reused meanwhile.
        return data

    def _allocate(self, nbytes: int) -> Extent:
        room = padded_size(nbytes)
        if self._free_offsets[room]:
            extent = Extent(self._free_offsets[room].pop(), nbytes)
        else:
            extent = Extent(self._end, nbytes)
            self._end += room
        weakref.finalize(extent, self._free_offsets[room].append, extent.offset)
        return extent

    def _transfer(self, read_or_write: Any, data: Tensor, extent: Extent) -> None:
        view = memoryview((ctypes.c_char * extent.nbytes).from_address(data.data_ptr()))
        done = 0
        try:
            while done < extent.nbytes:
                moved = read_or_write(self._file.fileno(), [view[done:]], extent.offset + done)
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
    return math.ceil(nbytes / step) * step
