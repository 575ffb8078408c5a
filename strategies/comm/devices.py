"""Which devices a run uses."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from fulmen.strategies.comm.cluster import World, is_interactive
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int

Devices = int | str | list[int] | tuple[int, ...]


@dataclass(frozen=True)
class Hardware:
    """The devices of one node, a process each, and the number of nodes."""

    devices: tuple[torch.device, ...] = (torch.device("cpu"),)
    num_nodes: int = 1

    @property
    def world_size(self) -> int:
        return len(self.devices) * self.num_nodes


def choose_hardware(accelerator: str, devices: Devices, num_nodes: int, launched: World | None) -> Hardware:
    """Turn the Trainer's arguments into devices. `launched` holds the processes of an outside launcher, if any."""
    require_int("num_nodes", num_nodes, 1)
    kind = _device_type(accelerator)
    available = _device_count(kind)
    if is_automatic(devices) and launched:
        devices, num_nodes = _launched_counts(launched, num_nodes, available if kind == "cuda" else launched.size)
    elif is_automatic(devices):
        devices = _default_count(devices, kind)
    indices = device_indices(devices, kind)
    if kind == "cpu":
        return Hardware((torch.device("cpu"),) * len(indices), num_nodes)
    if launched and launched.by_slurm and available == 1:
        indices = [0] * len(indices)  # SLURM shows each task only its GPU.
    if max(indices) >= available and launched and len(indices) == launched.local_size > available:
        raise ConfigurationError(
            f"{launched.local_size} processes were launched on this node, but this one sees {available} {kind} "
            "device(s). Launch one for each device, and let each see all of them, or use accelerator='cpu'."
        )
    if max(indices) >= available:
        raise ConfigurationError(
            f"devices={devices!r} asks for {kind}:{max(indices)}, but this machine has {available} such device(s). "
            "Ask for fewer, or use accelerator='cpu'."
        )
    return Hardware(tuple(torch.device(kind, index) for index in indices), num_nodes)


def is_automatic(devices: Devices) -> bool:
    return devices in ("auto", -1, "-1")


def _launched_counts(launched: World, num_nodes: int, available: int) -> tuple[int, int]:
    """The processes on this node, and the nodes. Some launchers tell only the total, which then counts as local."""
    if launched.node_count or launched.store_path or launched.local_size < launched.size:
        return launched.local_size, num_nodes
    nodes = num_nodes if num_nodes > 1 else math.ceil(launched.size / available)
    return (launched.size // nodes, nodes) if launched.size % nodes == 0 else (launched.size, num_nodes)


def _default_count(devices: Devices, kind: str) -> int:
    """All GPUs, or one device of another kind. A notebook gets several GPUs only if it asks for them with -1."""
    if kind != "cuda" or (devices == "auto" and is_interactive()):
        return 1
    return _device_count(kind)


def _device_count(kind: str) -> int:
    if kind == "cuda":
        return torch.cuda.device_count()  # This does not initialise CUDA, so a notebook can still fork afterwards.
    return 1 if kind == "cpu" or torch.backends.mps.is_available() else 0


def _device_type(accelerator: str) -> str:
    require_choice("accelerator", accelerator, ["auto", "cpu", "gpu", "cuda", "mps"])
    candidates = {"auto": ["cuda", "mps", "cpu"], "gpu": ["cuda", "mps"]}.get(accelerator, [accelerator])
    for kind in candidates:
        if _device_count(kind):
            return kind
    raise ConfigurationError(f"accelerator={accelerator!r}, but torch finds no such device. Use 'auto' or 'cpu'.")


def device_indices(devices: Any, kind: str) -> list[int]:
    """The devices that a count, a list or a string such as "0,2" names."""
    given = devices
    if isinstance(devices, str):
        parts = devices.rstrip(", ").split(",")
        if all(part.strip().isdigit() for part in parts):
            devices = [int(part) for part in parts] if "," in devices else int(devices)
    if type(devices) is int and devices > 0:
        return list(range(devices))
    is_list = isinstance(devices, list | tuple) and all(type(index) is int and index >= 0 for index in devices)
    if is_list and kind != "cpu" and 0 < len(set(devices)) == len(devices):
        return list(devices)
    forms = "a number of processes" if kind == "cpu" else "a number of devices, a list of different indices"
    raise ConfigurationError(f"devices={given!r} is not valid for {kind}. Give {forms} or 'auto'.")
