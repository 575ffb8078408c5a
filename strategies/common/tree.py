"""Walking nested containers, such as a batch or a state dict, and moving a batch to a device.

`map_leaves` and `leaves` are for state and arguments, and enter only dicts, lists and tuples. `map_batch` and
`move_to_device` are for the user's data, and also enter named tuples, dataclasses and any mapping or sequence.
"""

import copy
from collections import UserDict
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

_PLAIN_CONTAINERS = (list, tuple, dict)


def tree_map(predicate: Callable[[Any], bool], function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of nested dicts, lists and tuples, in which `function` has replaced the values that meet `predicate`."""
    if predicate(tree):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([tree_map(predicate, function, value) for value in tree])
    if isinstance(tree, dict):
        changed = copy.copy(tree)  # This keeps the class, and a state_dict's `_metadata`.
        for key, value in tree.items():
            changed[key] = tree_map(predicate, function, value)
        return changed
    return tree


def map_leaves(tree: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, with `change` applied to each value of type `kind`."""
    return tree_map(lambda value: isinstance(value, kind), change, tree)


def leaves(tree: Any, kind: type) -> list[Any]:
    """The values of type `kind` in nested dicts, lists and tuples. One that occurs twice is listed once."""
    found: dict[int, Any] = {}
    map_leaves(tree, kind, lambda leaf: found.setdefault(id(leaf), leaf))
    return list(found.values())


def map_batch(batch: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """A copy of `batch` in which `function` has replaced everything of type `kind`."""
    return _map_in_any_container(lambda value: isinstance(value, kind), function, batch)


def move_to_device(batch: Any, device: torch.device) -> Any:
    """`batch` with every tensor in it on `device`, whatever containers they sit in."""
    if type(batch) is list:  # The usual batch is spared the cost of the general case.
        return [
            item if type(item) is Tensor and item.device == device else move_to_device(item, device) for item in batch
        ]

    def move(item: Any) -> Any:
        # A copy to the CPU or to MPS that does not block may be read before it has arrived.
        if isinstance(item, Tensor):
            return item.to(device, non_blocking=device.type not in ("cpu", "mps"))
        moved = item.to(device)
        return item if moved is None else moved

    return _map_in_any_container(_is_movable, move, batch)


def _is_movable(value: Any) -> bool:
    """Anything with a `to` method: a tensor, a packed sequence, a tokenizer's output, a graph."""
    return callable(getattr(type(value), "to", None))


def _map_in_any_container(predicate: Callable[[Any], bool], function: Callable[[Any], Any], batch: Any) -> Any:
    def replace(value: Any) -> Any:
        if predicate(value):
            return function(value)
        return _map_children(value, lambda child: _map_in_any_container(predicate, function, child))

    return tree_map(lambda value: type(value) not in _PLAIN_CONTAINERS or predicate(value), replace, batch)


def _map_children(container: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of a dataclass, a mapping or a sequence, with `function` applied to its values. Anything else as it is."""
    if is_dataclass(type(container)):
        return _map_fields(container, function)
    if isinstance(container, UserDict):  # Its constructor would lose attributes, such as a tokenizer's offsets.
        clone = copy.copy(container)
        clone.data = {key: function(value) for key, value in container.data.items()}
        return clone
    # `wrong_dtype` makes the library enter the container, instead of handing all of it to `function`.
    return apply_to_collection(container, object, function, wrong_dtype=type(container))


def _map_fields(container: Any, function: Callable[[Any], Any]) -> Any:
    """A dataclass may be frozen. It may also be a dict, as a transformers output is, and hold each value twice."""
    items = dict(container) if isinstance(container, dict) else {}
    attributes = {
        field.name: getattr(container, field.name) for field in fields(container) if hasattr(container, field.name)
    }
    originals = {id(value): value for value in (*items.values(), *attributes.values())}
    results = {identity: function(value) for identity, value in originals.items()}
    clone = copy.copy(container)
    for key, value in items.items():
        clone[key] = results[id(value)]
    for name, value in attributes.items():
        object.__setattr__(clone, name, results[id(value)])
    return clone
