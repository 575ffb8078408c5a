"""Making glibc return freed memory to the system, without which full sharding and offload save little on a CPU.

glibc keeps freed blocks of up to 32 MiB in its heap. The hole that an aligned block leaves is often too small for
another of the same size, so the heap grows with every layer that is loaded. FULMEN_MALLOC=0 leaves glibc alone.
"""

import ctypes
import os
import platform
from functools import cache

import torch

_M_MMAP_THRESHOLD = -3
#: Blocks of this size or more get pages of their own, which return to the system when they are freed.
_THRESHOLD_BYTES = 2**20
#: How far the heap may grow between two trims. Each trim costs page faults, when the holes are used after all.
_TRIM_BYTES = 32 * 2**20
_untrimmed_bytes = 0


def return_freed_memory(device: torch.device) -> None:
    """Give every large tensor fresh pages, for the rest of the process's life. It is slower, with the lowest peak."""
    if _may_tune(device) and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        _glibc().mallopt(_M_MMAP_THRESHOLD, _THRESHOLD_BYTES)


def count_temporary(device: torch.device, nbytes: int) -> None:
    """Count memory that is taken and soon freed again, and trim the heap whenever there has been enough of it."""
    global _untrimmed_bytes
    _untrimmed_bytes += nbytes
    if _untrimmed_bytes >= _TRIM_BYTES:
        trim_heap(device)


def trim_heap(device: torch.device) -> None:
    """Return the pages of the heap's holes to the system. This changes no setting."""
    global _untrimmed_bytes
    _untrimmed_bytes = 0
    if _may_tune(device):
        _glibc().malloc_trim(0)


def _may_tune(device: torch.device) -> bool:
    return os.environ.get("FULMEN_MALLOC") != "0" and device.type == "cpu" and platform.libc_ver()[0] == "glibc"


@cache
def _glibc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
