"""Putting back what a replay changes in the user's objects."""

import copy
import operator
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fulmen.strategies.common import rng
from fulmen.strategies.common.user_code import is_user_code

#: torch's own tables of parameters, layers and hooks, which the strategy may be using.
_TORCH_ATTRIBUTES = vars(nn.Module()).keys() - {"training", "_buffers"}
_CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)
#: The items of a longer container are not looked into.
_MOST_ITEMS = 1000
#: A larger tensor or array is taken for constant data, unless it is a buffer.
_MOST_BYTES = 2**27


class ObjectState:
    """Attributes, containers and random generators, as deep as they are in layers and objects of the user's classes.

    Outside data sets, it also holds the values of buffers, plain tensors and arrays.
    """

    def __init__(self, *roots: Any) -> None:
        #: False if there is an iterator, an open file or a thread among them.
        self.is_whole = True
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}
        waiting = [(root, _MOST_BYTES) for root in roots]
        while waiting:
            value, most_bytes = waiting.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                most_bytes = 0 if isinstance(value, Dataset) else most_bytes
                waiting += [(part, most_bytes) for part in self._keep(value, most_bytes)]

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, value: Any, most_bytes: int) -> Iterable[Any]:
        """Returns the objects in `value`."""
        kind = type(value)
        if kind in _CONTAINERS or kind is tuple:
            if kind is not tuple:
                self._undo.append(partial(_refill, value, copy.copy(value)))
            return _items(value) if len(value) <= _MOST_ITEMS else ()
        if (state := rng.state_of(value)) is not None:
            self._undo.append(partial(rng.set_state, value, state))
        elif kind is Tensor:
            self._keep_tensor(value, most_bytes)
        elif kind.__module__ == "numpy" and kind.__name__ == "ndarray":
            if value.nbytes <= most_bytes and value.flags.writeable:
                self._undo.append(partial(value.__setitem__, ..., value.copy()))
        elif isinstance(value, nn.Module):
            for buffer in value.buffers(recurse=False):
                self._seen[id(buffer)] = buffer
                self._keep_tensor(buffer, sys.maxsize)
            for weight in value.parameters(recurse=False):
                self._undo.append(partial(_set_flag, weight, weight.requires_grad))
            return [*self._keep_attributes(value, _TORCH_ATTRIBUTES), *value.children()]
        elif isinstance(value, Iterator | threading.Thread):
            self.is_whole = False
        elif hasattr(value, "__dict__") and (isinstance(value, Dataset | SimpleNamespace) or _is_users_class(kind)):
            return self._keep_attributes(value, set())
        return ()

    def _keep_tensor(self, tensor: Tensor, most_bytes: int) -> None:
        if type(tensor) is Tensor and is_plain(tensor) and tensor.nbytes <= most_bytes:
            self._undo.append(partial(_set_values, tensor, tensor.to("cpu", copy=True)))

    def _keep_attributes(self, owner: Any, left_out: set[str]) -> Iterable[Any]:
        attributes = {name: value for name, value in vars(owner).items() if name not in left_out}

        def undo() -> None:
            for name in vars(owner).keys() - attributes.keys() - left_out:
                del vars(owner)[name]
            vars(owner).update(attributes)

        self._undo.append(undo)
        return attributes.values()


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not (tensor.requires_grad or tensor.is_meta or tensor.is_inference())


def _is_users_class(kind: type) -> bool:
    """Not a subclass of Fulmen's or torch's, whose objects the run needs, nor an installed package's or Python's."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_installed = kind.__module__.split(".")[0] in sys.stdlib_module_names or "-packages" in file
    return not is_installed and all(map(is_user_code, kind.__mro__[:-1]))


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _refill(container: Any, before: Any) -> None:
    is_same = len(container) == len(before) and all(map(operator.is_, container, before))
    if not (is_same and all(map(operator.is_, _items(container), _items(before)))):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(before)


def _set_values(tensor: Tensor, before: Tensor) -> None:
    if tensor.shape == before.shape and not torch.equal(tensor.cpu(), before):
        tensor.data.copy_(before)


def _set_flag(parameter: Tensor, requires_grad: bool) -> None:
    if parameter.requires_grad != requires_grad:
        parameter.requires_grad_(requires_grad)
