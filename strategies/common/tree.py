"""Walking nested containers, such as a batch or a state dict, and moving a batch to a device."""

import copy
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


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


def map_leaves(tree: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, with `change` applied to each value of type `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        changed = copy.copy(tree)  # keeps a state_dict's metadata
        for key, value in tree.items():
            changed[key] = map_leaves(value, kind, change)
        return changed
    return type(tree)(map_leaves(value, kind, change) for value in tree) if type(tree) in (list, tuple) else tree


def leaves(tree: Any, kind: type) -> list[Any]:
    found: dict[int, Any] = {}
    map_leaves(tree, kind, lambda leaf: found.setdefault(id(leaf), leaf))
    return list(found.values())
