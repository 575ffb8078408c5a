"""Deep copies of the user's objects for a trial, also of those that `copy.deepcopy` refuses."""

import copy
import io
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fulmen.callbacks import Callback
from fulmen.datamodule import DataModule
from fulmen.loggers.base import Logger, NoWriter
from fulmen.loggers.null import NullLogger
from fulmen.strategies.common.torch_private import gradient_hooks, registries, unwrap_compiled
from fulmen.strategies.offloading.tensor import as_ordinary

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, type, ModuleType, BuiltinFunctionType, Enum, range)
#: Objects of these packages stand for something outside the process's memory.
_SHARED_PACKAGES = ("threading", "_thread", "queue", "multiprocessing", "concurrent", "logging", "tempfile", "weakref")
_WRITER_PACKAGES = ("wandb", "mlflow", "comet_ml", "tensorboardX", "torch.utils.tensorboard")
#: Data beyond these sizes is not copied.
_MOST_ITEMS = 10_000
_MOST_BYTES = 16 * 2**20


class Copier:
    """What cannot be copied, such as a lock, is shared. What writes logs or files is replaced by something that does
    not. Functions get copies of what they have in their closures, and compiled code is replaced by its source.
    """

    def __init__(self, replacements: dict[int, Any]) -> None:
        self._copies = dict(replacements)
        self._originals: list[Any] = []  # So that no id is used again.
        self._files: list[Any] = []
        #: The iterators in the data that could not be copied. Reading them would take batches from the real run.
        self.shared_iterators: list[Any] = []
        #: The layers whose weights or buffers could not be copied, and which a trial would therefore change.
        self.shared_layers: list[nn.Module] = []

    def close(self) -> None:
        for file in self._files:
            file.close()

    def copy(self, value: Any, is_data: bool = False) -> Any:
        if issubclass(type(value), _CONSTANTS):
            return value
        if id(value) not in self._copies:
            self._originals.append(value)
            is_data = is_data or isinstance(value, Dataset | DataLoader | DataModule)
            clone = self._copy_new(value, is_data and not isinstance(value, nn.Module))
            self._copies[id(value)] = self._copies[id(clone)] = clone  # A copy is never copied again.
        return self._copies[id(value)]

    def fill(self, clone: Any, is_data: bool = False, skipped: tuple[str, ...] = ()) -> None:
        """Make a shallow copy a deep one."""
        attributes = vars(clone)
        attributes.update({key: self.copy(item, is_data) for key, item in attributes.items() if key not in skipped})

    def _copy_new(self, value: Any, is_data: bool) -> Any:
        kind = type(value)
        if kind in weakref.ProxyTypes:
            return weakref.proxy(self.copy(value.__repr__.__self__))
        if kind is weakref.ref:
            return value if value() is None else weakref.ref(self.copy(value()))
        if isinstance(value, Tensor):
            return self._copy_tensor(value, is_data)
        if isinstance(value, torch.jit.ScriptModule):
            return self._copy_script(value)
        if isinstance(value, nn.Module):
            return self._copy_layer(value)
        if isinstance(value, FunctionType | MethodType | partial):
            return self._copy_function(value, is_data)
        if (silent := self._without_writing(value)) is not None:
            return silent
        is_large = is_data and _array_bytes(value) > _MOST_BYTES
        is_resource = hasattr(kind, "__del__") and not isinstance(value, Iterator)
        if is_large or is_resource or _is_from(kind, _SHARED_PACKAGES):
            return value
        try:
            return self._copy_object(value, is_data)
        except Exception:
            if is_data and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                self.shared_iterators.append(value)
            return value

    def _copy_tensor(self, tensor: Tensor, is_data: bool) -> Tensor:
        if is_data and tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > _MOST_BYTES:
            return tensor
        if isinstance(tensor, nn.UninitializedBuffer):  # deepcopy refuses it.
            kind: Any = type(tensor)  # Its stub has other arguments.
            return kind(tensor.requires_grad, tensor.data.device, tensor.data.dtype)
        values = as_ordinary(tensor)
        if values is tensor and type(tensor) not in (Tensor, nn.Parameter):
            return copy.deepcopy(tensor if tensor.is_leaf else tensor.detach(), self._copies)
        clone = values.detach().clone()
        if isinstance(tensor, nn.Parameter):
            clone = nn.Parameter(clone, tensor.requires_grad)
        self._copies[id(tensor)] = clone.requires_grad_(tensor.requires_grad and tensor.is_leaf)
        if values is tensor:
            vars(clone).update(self.copy(vars(tensor)))
        for hook in gradient_hooks([tensor]) if clone.requires_grad else ():
            clone.register_hook(self.copy(hook))
        return clone

    def _copy_layer(self, layer: nn.Module) -> nn.Module:
        inner, compiler = unwrap_compiled(layer)
        if compiler is not None:
            return self.copy(inner)
        clone = self._copies[id(layer)] = object.__new__(type(layer))
        vars(clone).update(vars(layer))
        for name in ("_compiled_call_impl", "_trainer"):
            vars(clone).pop(name, None)
        self.fill(clone)
        if any(ours is theirs for ours, theirs in zip(registries(clone), registries(layer), strict=True)):
            self.shared_layers.append(layer)
        return clone

    def _copy_script(self, script: nn.Module) -> nn.Module:
        clone = copy.deepcopy(script)
        for ours, theirs in zip(clone.parameters(), script.parameters(), strict=True):
            # deepcopy leaves them in a graph that leads to the originals.
            self._copies[id(theirs)] = ours.detach_().requires_grad_(theirs.requires_grad)
            self._originals.append(theirs)
        return clone

    def _copy_function(self, function: Any, is_data: bool) -> Any:
        if isinstance(function, MethodType):
            return MethodType(function.__func__, self.copy(function.__self__, is_data))
        if isinstance(function, partial):
            inner, arguments, options = self.copy((function.func, function.args, function.keywords), is_data)
            wrapper = partial(inner, *arguments, **options)
            vars(wrapper).update(self.copy(vars(function)))
            return wrapper
        if function.__globals__.get("__name__", "").startswith("torch._dynamo") and hasattr(function, "__wrapped__"):
            return self.copy(function.__wrapped__)
        if not (function.__closure__ or function.__defaults__) or _has_global_name(function):
            return function
        cells = function.__closure__ or ()
        unseen = [cell for cell in cells if id(cell) not in self._copies]  # Several functions may share a variable.
        self._copies.update({id(cell): CellType() for cell in unseen})
        closure = tuple(self._copies[id(cell)] for cell in cells)
        clone = self._copies[id(function)] = FunctionType(function.__code__, function.__globals__, None, None, closure)
        clone.__defaults__, clone.__kwdefaults__ = self.copy((function.__defaults__, function.__kwdefaults__), is_data)
        vars(clone).update(vars(function))
        for cell in unseen:
            with suppress(ValueError):  # an empty cell
                self._copies[id(cell)].cell_contents = self.copy(cell.cell_contents, is_data)
        return clone

    def _without_writing(self, value: Any) -> Any:
        if isinstance(value, Logger):
            return NullLogger()
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            if value.closed or not value.writable():
                return None
            self._files.append(open(os.devnull, "w" if isinstance(value, io.TextIOBase) else "wb"))  # noqa: SIM115
            return self._files[-1]
        return NoWriter() if _is_from(type(value), _WRITER_PACKAGES) else None

    def _copy_object(self, value: Any, is_data: bool) -> Any:
        kind = type(value)
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items = [self.copy(item, is_data) for item in value]
            return tuple(items) if kind is tuple else kind._make(items)
        is_container = isinstance(value, list | dict | set | deque)
        copies_itself = hasattr(kind, "__deepcopy__") and not isinstance(value, Callback | DataModule)
        if copies_itself or not (is_container or hasattr(value, "__dict__")):
            return copy.deepcopy(value, self._copies)
        clone = self._copies[id(value)] = copy.copy(value)
        if clone is value:
            return value
        if isinstance(clone, DataLoader):  # Persistent workers stay with the original.
            vars(clone).update({key: None for key, item in vars(clone).items() if isinstance(item, Iterator)})
        if is_container and not (is_data and len(value) > _MOST_ITEMS):
            self._fill_container(clone, is_data)
        if getattr(clone, "__dict__", clone) is not clone:
            if vars(clone) is vars(value):  # A `__setstate__` may take the dict itself.
                clone.__dict__ = dict(vars(value))
            self.fill(clone, is_data)
        return clone

    def _fill_container(self, clone: Any, is_data: bool) -> None:
        if isinstance(clone, dict):
            items: Any = {self.copy(key, is_data): self.copy(item, is_data) for key, item in clone.items()}
        else:
            items = [self.copy(item, is_data) for item in clone]
        clone.clear()
        (clone.update if isinstance(clone, dict | set) else clone.extend)(items)


def _is_from(kind: type, packages: tuple[str, ...]) -> bool:
    return any(f"{kind.__module__}.".startswith(f"{package}.") for package in packages)


def _has_global_name(function: FunctionType) -> bool:
    """A copy of such a function could not be pickled, as for a loader's workers."""
    return getattr(sys.modules.get(function.__module__), function.__qualname__, None) is function


def _array_bytes(value: Any) -> int:
    """About the size of an array or a table, and 0 for anything else."""
    shape = getattr(value, "shape", None) if hasattr(type(value), "shape") and hasattr(type(value), "ndim") else None
    return 8 * torch.Size(shape).numel() if isinstance(shape, tuple) else 0
