"""Turning a checkpoint into the types that `torch.load(weights_only=True)` opens, and back."""

import copy
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import MutableSequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from fulmen.checkpoints.lazy import read_all
from fulmen.hparams import AttributeDict, as_dict, is_settings_object
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import Offloaded, on_host

#: The keys that lead to a value, and what it was before it was made plain.
Conversion = tuple[tuple[Any, ...], str]

_SAFE = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_DEFAULTS = (int, float, list, dict, set)
_REVIVE: dict[str, Any] = {
    "path": Path,
    "array": Tensor.numpy,
    "settings": AttributeDict,
    "namespace": lambda values: Namespace(**values),
    "deque": lambda values: deque(*values),
    **{f"defaultdict of {kind.__name__}": partial(defaultdict, kind) for kind in _DEFAULTS},
}


class Plain:
    """`value` with tensors on the CPU, paths as text, NumPy as torch and config objects as dicts."""

    def __init__(self, value: Any, *, keeps_tensors: bool = True, copies: bool = False) -> None:
        """Without `keeps_tensors` only Shards have values. With `copies`, later changes to `value` do not show."""
        self._keeps_tensors, self._copies = keeps_tensors, copies
        #: Every tensor and Shard, by the keys that lead to it.
        self.tensors: dict[tuple[Any, ...], Any] = {}
        self.conversions: list[Conversion] = []
        #: Where objects remain that only pickle can store, and their types.
        self.unsafe: dict[tuple[Any, ...], str] = {}
        self._moved: dict[Any, Tensor] = {}
        self.value = self._convert(value, ())

    def _convert(self, value: Any, where: tuple[Any, ...]) -> Any:
        numpy = sys.modules.get("numpy")
        if type(value) in _SAFE:
            return value
        if isinstance(value, Shard):
            if not all(value.shape):
                return torch.empty(value.shape, dtype=value.dtype)
            self.tensors[where] = replace(value, rows=None if value.rows is None else self._on_cpu(value.rows))
            return self.tensors[where]
        if isinstance(value, Tensor):
            if not self._keeps_tensors:
                return None
            self.tensors[where] = self._on_cpu(value)
            return self.tensors[where]
        if numpy and isinstance(value, numpy.generic):
            return value.item()
        if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
            self.conversions.append((where, "array"))
            return torch.from_numpy(value.copy())
        if isinstance(value, PurePath):
            self.conversions.append((where, "path"))
            return str(value)
        if type(value) in (list, tuple) or (type(value) is set and all(type(item) in _SAFE for item in value)):
            return type(value)(self._convert(item, (*where, index)) for index, item in enumerate(value))
        if type(value) is deque:
            self.conversions.append((where, "deque"))
            return self._convert([list(value), value.maxlen], where)
        if isinstance(value, MutableSequence) and not isinstance(value, bytearray):  # such as a list in a Hydra config
            return self._convert(list(value), where)
        if type(value) in (dict, OrderedDict, Counter):
            converted = copy.copy(value)  # keeps a state_dict's metadata
        elif type(value) is defaultdict and value.default_factory in _DEFAULTS:
            self.conversions.append((where, f"defaultdict of {value.default_factory.__name__}"))
            converted = dict(value)
        elif is_settings_object(value) and not isinstance(value, defaultdict):
            self.conversions.append((where, "namespace" if type(value) is Namespace else "settings"))
            converted = as_dict(value)
        else:
            self.unsafe[where] = type(value).__qualname__
            return copy.deepcopy(value) if self._copies else value
        for key, item in list(converted.items()):
            if type(key) not in (*_SAFE, tuple):
                self.unsafe[where] = f"dict with {type(key).__qualname__} keys"
            converted[key] = self._convert(item, (*where, key))
        return converted

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        is_offloaded = isinstance(tensor, Offloaded)
        if tensor.is_sparse or (tensor.is_cpu and not (self._copies or is_offloaded)):
            return tensor.to("cpu", copy=self._copies)
        # Tied weights are one tensor under two names, and stay so.
        start = (tensor.page, tensor.storage_offset()) if isinstance(tensor, Offloaded) else tensor.data_ptr()
        identity = (tensor.device, start or id(tensor), tensor.shape, tensor.stride(), tensor.dtype)
        if identity not in self._moved:
            self._moved[identity] = on_host(tensor.detach()).to("cpu", copy=self._copies)
        return self._moved[identity]


def from_safe_types(value: Any, conversions: list[Conversion]) -> Any:
    """Undo the `conversions` that `Plain` made."""
    for where, kind in reversed(conversions):  # the inner ones first
        # Tensors are read first, for nothing would find them inside a deque or a Namespace.
        value = replace_at(value, where, lambda inner, kind=kind: _REVIVE[kind](read_all(inner)))
    return value


def replace_at(container: Any, where: tuple[Any, ...], change: Any) -> Any:
    """`container`, with `change(value)` in place of the value that the keys `where` lead to."""
    if not where:
        return change(container)
    key = where[0]
    if isinstance(container, dict) and key not in container:  # removed by someone who edited the file
        return container
    inner = replace_at(container[key], where[1:], change)
    if isinstance(container, tuple):
        return (*container[:key], inner, *container[key + 1 :])
    container[key] = inner
    return container
