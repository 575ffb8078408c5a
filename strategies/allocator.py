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
    is_wanted = os.environ.get("FULMEN_MALLOC") != "0" and "MALLOC_MMAP_THRESHOLD_" not in os.environ
    if is_wanted and device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _THRESHOLD_BYTES)
