"""What the benchmarks share."""

import re
from pathlib import Path

#: Arguments for a Trainer that only trains.
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def from_proc(file, label):
    return int(re.search(rf"^{label}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[1])


def target_note(target):
    """What to print after a measured figure. Not every figure has a target."""
    return "" if target is None else f"; target {target}"


def memory(label="VmRSS"):
    """In bytes. VmHWM is the peak of VmRSS."""
    return from_proc("status", label) * 1024
