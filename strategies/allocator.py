"""Making glibc hand freed memory back, without which full sharding on a CPU saves little."""

import ctypes
import os
import platform

import torch

_M_MMAP_THRESHOLD = -3
#: Blocks of this size or more get pages of their own, which return to the system when they are freed.
_THRESHOLD_BYTES = 2**20


def return_freed_memory(device: torch.device) -> None:
    """Left alone, glibc raises its threshold to 32 MiB, and its heap grows with every layer that is gathered.

    This lasts for the life of the process. FULMEN_MALLOC=0 turns it off, and so does a threshold of the user's own.
    """
    if _may_tune(device) and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _THRESHOLD_BYTES)


def trim_heap(device: torch.device) -> None:
    """Hand back the heap's holes, before large allocations that they could not serve."""
    if _may_tune(device):
        ctypes.CDLL(None).malloc_trim(0)


def _may_tune(device: torch.device) -> bool:
    return os.environ.get("FULMEN_MALLOC") != "0" and device.type == "cpu" and platform.libc_ver()[0] == "glibc"
