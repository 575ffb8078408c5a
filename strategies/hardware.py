"""Which devices a run uses, and how a batch gets to one."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fulmen.strategies.cluster import World, is_interactive
from fulmen.strategies.errors import ConfigurationError, require_choice, require_int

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
    available = _count(kind)
    if devices in ("auto", -1, "-1"):
        several_gpus = kind == "cuda" and not (devices == "auto" and is_interactive())
        devices = launched.local_size if launched else available if several_gpus else 1
    indices = device_indices(devices, kind)
    if kind == "cpu":
        return Hardware((torch.device("cpu"),) * len(indices), num_nodes)
    if launched and launched.by_slurm and available == 1:
        indices = [0] * len(indices)  # SLURM shows each task its own GPU only
    if max(indices) >= available:
        raise ConfigurationError(
            f"devices={devices!r} asks for {kind}:{max(indices)}, but this machine has {available} such device(s). "
            "Ask for fewer, or use accelerator='cpu'."
        )
    return Hardware(tuple(torch.device(kind, index) for index in indices), num_nodes)


def _count(kind: str) -> int:
    # device_count does not initialise CUDA, so a notebook can still fork afterwards.
    return torch.cuda.device_count() if kind == "cuda" else int(kind == "cpu" or torch.backends.mps.is_available())


def _device_type(accelerator: str) -> str:
    require_choice("accelerator", accelerator, ["auto", "cpu", "gpu", "cuda", "mps"])
    candidates = {"auto": ["cuda", "mps", "cpu"], "gpu": ["cuda", "mps"]}.get(accelerator, [accelerator])
    for kind in candidates:
        if _count(kind):
            return kind
    raise ConfigurationError(f"accelerator={accelerator!r}, but torch finds no such device. Use 'auto' or 'cpu'.")


def device_indices(devices: Any, kind: str) -> list[int]:
    """The devices that a count, a list or a string such as "0,2" names."""
    given = devices
    if isinstance(devices, str) and all(part.strip().isdigit() for part in devices.rstrip(", ").split(",")):
        devices = [int(part) for part in devices.rstrip(", ").split(",")] if "," in devices else int(devices)
    if type(devices) is int and devices > 0:
        return list(range(devices))
    is_list = isinstance(devices, list | tuple) and all(type(index) is int and index >= 0 for index in devices)
    if is_list and kind != "cpu" and 0 < len(set(devices)) == len(devices):
        return list(devices)
    forms = "a number of processes" if kind == "cpu" else "a number of devices, a list of different indices"
    raise ConfigurationError(f"devices={given!r} is not valid for {kind}. Give {forms} or 'auto'.")


class _HasTo(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return callable(getattr(type(instance), "to", None))


class _Movable(metaclass=_HasTo):
    """Anything with a `to` method: a tensor, a packed sequence, a tokenizer's output, a graph."""


class _HasFields(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return is_dataclass(type(instance))


class _Dataclass(metaclass=_HasFields):
    """An instance of any dataclass."""


def map_batch(batch: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """A copy of `batch` in which `function` has replaced everything of type `kind`."""

    def replace(item: Any) -> Any:
        if isinstance(item, kind):
            return function(item)
        # apply_to_collection would silently hand back a frozen dataclass as it was.
        clone = copy.copy(item)
        for field in fields(item):
            if hasattr(item, field.name):
                object.__setattr__(clone, field.name, map_batch(getattr(item, field.name), kind, function))
        return clone

    return apply_to_collection(batch, (kind, _Dataclass), replace)


def move_to_device(batch: Any, device: torch.device) -> Any:
    """`batch` with every tensor in it on `device`, whatever containers they sit in."""
    if type(batch) is list:  # the usual batch, without the cost of the general case
        return [
            item if type(item) is Tensor and item.device == device else move_to_device(item, device) for item in batch
        ]

    def move(item: Any) -> Any:
        # A copy to the CPU or to MPS that does not block may be read before it has arrived.
        if isinstance(item, Tensor):
            return item.to(device, non_blocking=device.type not in ("cpu", "mps"))
        moved = item.to(device)
        return item if moved is None else moved

    return map_batch(batch, _Movable, move)
