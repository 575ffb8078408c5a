"""What Linux counts for this process."""

import re
import sys
from pathlib import Path

import pytest

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
#: Some sandboxes have /proc without this file.
needs_io_counts = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="reads /proc/self/io")


def from_proc(file, label):
    """The number after `label` in a file of /proc/self. "status" counts in KiB, and "io" in bytes."""
    return int(re.search(rf"^{label}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[1])


def resident_mib():
    return from_proc("status", "VmRSS") / 1024


def peak_resident_mib():
    return from_proc("status", "VmHWM") / 1024
