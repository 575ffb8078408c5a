"""How much memory there is, and how much an optimizer will want."""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.shards import leaves
from fulmen.strategies.state import states_of


def size_text(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}" if unit == "bytes" or nbytes >= 100 else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def free_memory(device: torch.device) -> float:
    """The bytes that this process can still get on `device`. Infinite where that is unknown."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    if device.type != "cpu":
        return float("inf")
    return min(
        (_number("/proc/meminfo", "MemAvailable:") + _number("/proc/meminfo", "SwapFree:")) * 1024,
        _number("/proc/self/limits", "Max data size") - _number("/proc/self/status", "VmData:", 0) * 1024,
        _number("/sys/fs/cgroup/memory.max", "") - _number("/sys/fs/cgroup/memory.stat", "anon ", 0),
    )


def _number(path: str, label: str, default: float = float("inf")) -> float:
    with suppress(OSError):
        if match := re.search(rf"^{label}\s*(\d+)", Path(path).read_text(), re.MULTILINE):
            return int(match[1])
    return default


def state_copies(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """How many tensors of a parameter's size the optimizer keeps for one of `group`: a twin of it steps a small one.

    If it cannot be built again from its settings, the guess is Adam's two.
    """
    kind, probe = type(optimizer), torch.ones(16, 16, device="cpu", requires_grad=True)
    accepted = inspect.signature(kind.__init__).parameters.keys() - {"params", "fused", "capturable"}
    probe.grad = torch.ones_like(probe)
    with suppress(Exception), torch.random.fork_rng([]):
        twin = kind([probe], **{name: group[name] for name in accepted & group.keys()})
        twin.step()
        return round(sum(each.numel() for each in leaves(states_of(twin)[probe], Tensor)) / probe.numel())
    return 2
