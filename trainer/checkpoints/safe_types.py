"""Turning a checkpoint into the types that `torch.load(weights_only=True)` opens, and back."""

import copy
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, MutableSequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.checkpoints import omegaconf_types
from fulmen.checkpoints.lazy import read_all
from fulmen.strategies.common.tree import tree_map
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import Offloaded, on_host
from fulmen.utilities import AttributeDict, as_dict, is_settings_object

#: The keys and indices that lead to a value in nested containers.
KeyPath = tuple[Any, ...]
#: Where a value was converted, and the name of the type that it had. Checkpoints store these.
Conversion = tuple[KeyPath, str]

_SAFE_TYPES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_DEFAULT_FACTORIES = (int, float, list, dict, set)
_UNDO_CONVERSION: dict[str, Any] = {
    "path": Path,
    "array": Tensor.numpy,
    "settings": AttributeDict,
    "omegaconf": omegaconf_types.from_containers,
    "namespace": lambda values: Namespace(**values),
    "deque": lambda values: deque(*values),
    **{f"defaultdict of {factory.__name__}": partial(defaultdict, factory) for factory in _DEFAULT_FACTORIES},
}


class Converted(NamedTuple):
    """The result of `to_safe_types`."""

    value: Any
    #: What `from_safe_types` needs to give back the original types.
    conversions: list[Conversion]
    #: Every tensor and Shard in `value`.
    tensors: dict[KeyPath, Any]
    #: Where objects remain that only pickle can store, and their types.
    unsafe: dict[KeyPath, str]


def to_safe_types(value: Any, *, keeps_tensors: bool = True, copies: bool = False) -> Converted:
    """`value` with tensors on the CPU, paths as text, NumPy arrays as tensors and config objects as dicts.

    Without `keeps_tensors`, only Shards have values. With `copies`, later changes to `value` do not show in the result.
    """
    converter = _Converter(keeps_tensors, copies)
    safe_value = converter.convert(value, ())
    return Converted(safe_value, converter.conversions, converter.tensors, converter.unsafe)


def from_safe_types(value: Any, conversions: list[Conversion]) -> Any:
    """Undo the `conversions` that `to_safe_types` made."""
    for where, kind in reversed(conversions):  # Inner values come before the containers that hold them.
        value = replace_at(value, where, partial(_undo_conversion, kind))
    return value


def _undo_conversion(kind: str, value: Any) -> Any:
    # Lazy tensors are read first, because nothing would find them inside a deque or a Namespace.
    return _UNDO_CONVERSION[kind](_without_attributes(read_all(value)))


def _is_hyperparameter(where: KeyPath) -> bool:
    return len(where) > 1 and where[0] in ("hyper_parameters", "datamodule_hyper_parameters")


def _with_attributes(config: Any) -> Any:
    """Lightning undoes no conversion, and the module reads `config.name`. Of the safe types, an OrderedDict can."""

    def readable(entries: dict[Any, Any]) -> dict[Any, Any]:
        result = OrderedDict((key, _with_attributes(value)) for key, value in entries.items())
        vars(result).update((key, result[key]) for key in result if type(key) is str and not hasattr(result, key))
        return result if vars(result) else dict(result)

    return tree_map(
        lambda value: isinstance(value, dict), lambda value: readable(value) if type(value) is dict else value, config
    )


def _without_attributes(config: Any) -> Any:
    def has_attributes(value: Any) -> bool:
        return type(value) is OrderedDict and bool(vars(value).keys() & value.keys())

    return tree_map(has_attributes, lambda value: _without_attributes(dict(value)), config)


def replace_at(container: Any, where: KeyPath, change: Callable[..., Any]) -> Any:
    """`container`, with `change(value)` in place of the value that the keys `where` lead to."""
    if not where:
        return change(container)
    key = where[0]
    if isinstance(container, dict) and key not in container:  # Someone has edited the file.
        return container
    inner = replace_at(container[key], where[1:], change)
    if isinstance(container, tuple):
        return (*container[:key], inner, *container[key + 1 :])
    container[key] = inner
    return container


class _Converter:
    """Walks one value, and records what it finds on the way."""

    def __init__(self, keeps_tensors: bool, copies: bool) -> None:
        self._keeps_tensors = keeps_tensors
        self._copies = copies
        self._cpu_tensors: dict[Any, Tensor] = {}
        self.conversions: list[Conversion] = []
        self.tensors: dict[KeyPath, Any] = {}
        self.unsafe: dict[KeyPath, str] = {}

    def convert(self, value: Any, where: KeyPath) -> Any:
        if type(value) in _SAFE_TYPES:
            return value
        if isinstance(value, Shard):
            return self._convert_shard(value, where)
        if isinstance(value, Tensor):
            if not self._keeps_tensors:
                return None
            self.tensors[where] = self._on_cpu(value)
            return self.tensors[where]

        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic):
            return value.item()
        if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
            self.conversions.append((where, "array"))
            return torch.from_numpy(value.copy())
        if isinstance(value, str) and type(value).__module__.startswith("fulmen."):  # such as `trainer.state.fn`
            return str(value)
        if isinstance(value, PurePath):
            self.conversions.append((where, "path"))
            return str(value)
        if omegaconf_types.is_config(value):
            self.conversions.append((where, "omegaconf"))
            plain = self.convert(omegaconf_types.to_containers(value), where)
            return _with_attributes(plain) if _is_hyperparameter(where) else plain

        is_safe_set = type(value) is set and all(type(item) in _SAFE_TYPES for item in value)
        if type(value) in (list, tuple) or is_safe_set:
            return type(value)(self.convert(item, (*where, index)) for index, item in enumerate(value))
        if type(value) is deque:
            self.conversions.append((where, "deque"))
            return self.convert([list(value), value.maxlen], where)
        if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
            return self.convert(list(value), where)

        if type(value) in (dict, OrderedDict, Counter):
            return self._convert_items(copy.copy(value), where)  # This copy keeps a state_dict's metadata.
        if type(value) is defaultdict and value.default_factory in _DEFAULT_FACTORIES:
            self.conversions.append((where, f"defaultdict of {value.default_factory.__name__}"))
            return self._convert_items(dict(value), where)
        if is_settings_object(value) and not isinstance(value, defaultdict):
            self.conversions.append((where, "namespace" if type(value) is Namespace else "settings"))
            plain = self._convert_items(as_dict(value), where)
            return _with_attributes(plain) if _is_hyperparameter(where) else plain

        self.unsafe[where] = type(value).__qualname__
        return copy.deepcopy(value) if self._copies else value

    def _convert_shard(self, shard: Shard, where: KeyPath) -> Shard | Tensor:
        if 0 in shard.shape:  # A folder has no entry for a tensor without values.
            return torch.empty(shard.shape, dtype=shard.dtype)
        self.tensors[where] = replace(shard, rows=None if shard.rows is None else self._on_cpu(shard.rows))
        return self.tensors[where]

    def _convert_items(self, dictionary: dict[Any, Any], where: KeyPath) -> dict[Any, Any]:
        """Convert the values of `dictionary` in place."""
        for key, item in list(dictionary.items()):
            if type(key) not in (*_SAFE_TYPES, tuple):
                self.unsafe[where] = f"dict with {type(key).__qualname__} keys"
            dictionary[key] = self.convert(item, (*where, key))
        return dictionary

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        needs_no_copy = tensor.is_cpu and not self._copies and not isinstance(tensor, Offloaded)
        if tensor.is_sparse or needs_no_copy:
            return tensor.to("cpu", copy=self._copies)
        # Tied weights are one tensor under two names, and must stay so.
        address = (tensor.page, tensor.storage_offset()) if isinstance(tensor, Offloaded) else tensor.data_ptr()
        identity = (tensor.device, address or id(tensor), tensor.shape, tensor.stride(), tensor.dtype)
        if identity not in self._cpu_tensors:
            self._cpu_tensors[identity] = on_host(tensor.detach()).to("cpu", copy=self._copies)
        return self._cpu_tensors[identity]
