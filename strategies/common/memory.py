"""How much memory there is, and how much an optimizer will want."""

import copy
import inspect
import math
import re
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import states_of
from fulmen.strategies.common.tree import leaves

#: A matrix, and large enough that optimizers with 8-bit or factored state treat it as they would a real weight.
PROBE_SHAPE = torch.Size((64, 64))


def size_text(nbytes: float) -> str:
    """A size for a reader, such as "1.5 GiB"."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}" if unit == "bytes" or nbytes >= 100 else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def read_size(name: str, size: object) -> int:
    """Bytes, from a number or from text such as "80GB" or "23.5 GiB". `name` is the argument's."""
    nbytes = float(size) if isinstance(size, Real) else 0.0
    if isinstance(size, str) and (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt])(i?)b\s*", size.lower())):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        nbytes = float(number) * base ** ("kmgt".index(prefix) + 1)
    if not 1024 <= nbytes < math.inf:  # a bare 80 surely does not mean bytes
        raise ConfigurationError(
            f"{name}={size!r} is not valid. Give a size for one device, in bytes or as text: '80GB', '23.5GiB'."
        )
    return int(nbytes)


def free_memory(device: torch.device) -> float:
    """The bytes that this process can still get on `device`. Infinite where that is unknown."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    if device.type != "cpu":
        return float("inf")
    system_kib = _read_number("/proc/meminfo", "MemAvailable:") + _read_number("/proc/meminfo", "SwapFree:")
    process_limit = _read_number("/proc/self/limits", "Max data size")
    process_used = _read_number("/proc/self/status", "VmData:", default=0) * 1024
    cgroup_limit = _read_number("/sys/fs/cgroup/memory.max", "")
    cgroup_used = _read_number("/sys/fs/cgroup/memory.stat", "anon ", default=0)
    return min(system_kib * 1024, process_limit - process_used, cgroup_limit - cgroup_used)


def _read_number(path: str, label: str, default: float = float("inf")) -> float:
    """The number that follows `label` at the start of one of the file's lines."""
    with suppress(OSError):
        if match := re.search(rf"^{label}\s*(\d+)", Path(path).read_text(), re.MULTILINE):
            return int(match[1])
    return default


def state_copies(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """How many tensors of a parameter's size the optimizer keeps at most for one of `group`."""
    return math.ceil(state_size(optimizer, settings_of(group), torch.float32))


def state_size(optimizer: Optimizer, settings: dict[str, Any], dtype: torch.dtype) -> float:
    """A parameter's state, in sizes of that parameter. If no probe optimizer can be built, the guess is Adam's 2."""
    if settings.get("fused"):  # A fused optimizer may have no kernel for a CPU.
        settings = {**settings, "fused": False}
    probe = probe_optimizer(optimizer, settings, 1, dtype)
    if probe is None:
        return 2
    nbytes = sum(tensor.nbytes for tensor in leaves(list(states_of(probe).values()), Tensor))
    # The result is in quarters, so that counters and the like round to nothing.
    return round(4 * nbytes / (PROBE_SHAPE.numel() * dtype.itemsize)) / 4


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """What a probe optimizer takes from a parameter group. A CPU cannot be `capturable`."""
    return {name: value for name, value in group.items() if name not in ("params", "param_names", "capturable")}


def probe_optimizer(optimizer: Optimizer, settings: dict[str, Any], count: int, dtype: torch.dtype) -> Optimizer | None:
    """An optimizer of the same class that has stepped `count` small tensors. None if the settings do not make one."""
    kind = type(optimizer)
    parameters = [torch.ones(PROBE_SHAPE, dtype=dtype, device="cpu", requires_grad=True) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    with suppress(Exception), torch.random.fork_rng([]):
        settings = copy.deepcopy(settings)  # A step may change them in place.
        named = inspect.signature(kind.__init__).parameters.keys() & settings.keys()
        probe = kind(parameters, **{name: settings[name] for name in named})
        probe.param_groups[0].update(settings)  # This adds those that its constructor takes as **kwargs.
        probe.step()
        return probe
    return None
