"""A copy of a module that takes no memory, so that planning changes nothing of the user's."""

import copy
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.torch_private import unwrap_compiled
from fulmen.strategies.common.tree import leaves

M = TypeVar("M", bound=nn.Module)
#: Nothing larger is made for real while a model is built.
_LARGEST_BYTES = 256 * 2**20
_LARGEST_COPIED_ARRAY_BYTES = 16 * 2**20
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


def meta_copy(
    module: M, copy_tensor: Callable[[Tensor], Tensor], replacements: dict[int, Any]
) -> tuple[M, dict[int, Any]]:
    """As `copy.deepcopy`, with `copy_tensor` for the tensors. Also returns each object's copy, by the object's id.

    `replacements` has, by id, what takes an object's place in the copy. What cannot be copied, such as a lock, is
    shared.
    """
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ConfigurationError(f"{name} is lazy, so its size is not known. Run one forward pass before planning.")
    layers = [layer for layer in module.modules() if unwrap_compiled(layer)[1] is None]
    attributes = [vars(layer) for layer in layers]
    memo = replacements | _shared_data(attributes)
    memo |= {id(layer): object.__new__(type(layer)) for layer in layers}
    # A compiled layer is replaced by the layer inside it.
    memo |= {id(layer): memo[id(unwrap_compiled(layer)[0])] for layer in module.modules()}
    memo |= {id(tensor): copy_tensor(tensor) for tensor in (*module.parameters(), *module.buffers())}
    # deepcopy leaves functions alone, but a hook or a lambda may have the module in its closure.
    functions = {function: _with_empty_closure(function) for function in leaves(attributes, FunctionType)}
    memo |= {id(function): function_copy for function, function_copy in functions.items()}
    with _CopyingMode(copy_tensor):
        for layer in layers:
            _copy_attributes(layer, memo)
    for function, function_copy in functions.items():
        _fill_closure(function, function_copy, memo)
    return memo[id(module)], memo


def _copy_attributes(layer: nn.Module, memo: dict[int, Any]) -> None:
    copied = vars(memo[id(layer)])
    for name, value in vars(layer).items():
        try:
            copied[name] = copy.deepcopy(value, memo)
        except Exception:
            copied[name] = copy.copy(value) if type(value) in (list, dict) else value
    copied.pop("_compiled_call_impl", None)  # from `layer.compile()`; it would call the original


def as_parameter_like(original: Tensor, values: Tensor) -> Tensor:
    """`values` made like `original`: a parameter or not, trained or not, with the attributes that the user set."""
    if isinstance(original, nn.Parameter):
        values = nn.Parameter(values, original.requires_grad)
    else:
        values.requires_grad_(original.requires_grad and original.is_leaf)
    if type(original) in (Tensor, nn.Parameter):  # a subclass may keep its internals there
        vars(values).update(vars(original))
    return values


def _shared_data(attributes: Any) -> dict[int, Any]:
    """What replaces data that may be too large to copy, by its id: the same data set, or a read-only view."""
    datasets = [*leaves(attributes, Dataset), *(loader.dataset for loader in leaves(attributes, DataLoader))]
    # Reading may change an IterableDataset, so that is copied.
    shared = {id(dataset): dataset for dataset in datasets if not isinstance(dataset, IterableDataset)}
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return shared
    for array in leaves(attributes, numpy.ndarray):
        if array.nbytes > _LARGEST_COPIED_ARRAY_BYTES:
            view = array.view()
            view.flags.writeable = False
            shared[id(array)] = view
    return shared


def _with_empty_closure(function: FunctionType) -> FunctionType:
    if not function.__closure__:
        return function
    cells = tuple(CellType() for _ in function.__closure__)
    copied = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    copied.__kwdefaults__ = function.__kwdefaults__
    copied.__dict__ = dict(vars(function))
    return copied


def _fill_closure(function: FunctionType, function_copy: FunctionType, memo: dict[int, Any]) -> None:
    """The copy refers to the copies of what the function refers to, as far as there are any."""
    for source, target in zip(function.__closure__ or (), function_copy.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            target.cell_contents = memo.get(id(source.cell_contents), source.cell_contents)


class _CopyingMode(TorchFunctionMode):
    """Catches the tensors that are neither parameters nor buffers, wherever deepcopy finds them."""

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._copy_tensor = copy_tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._copy_tensor(args[0]) if function is Tensor.__deepcopy__ else function(*args, **(kwargs or {}))


@contextmanager
def building_without_weights() -> Iterator[None]:
    """Inside, each parameter moves to the meta device as its layer registers it. Buffers and data stay real."""
    mode = _WeightlessMode()
    hook = nn.modules.module.register_module_parameter_registration_hook(mode.replace)  # type: ignore[arg-type]
    with hook, mode, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # load_state_dict's, for each weight
        yield


class _WeightlessMode(TorchFunctionMode):
    """Lets code that expects real weights go on: to move them, to set their data, or to ask where they are."""

    def __init__(self) -> None:
        super().__init__()
        #: The meta parameters by the id of the original, which a tied layer registers again.
        self._by_original: dict[int, Tensor] = {}
        self._meta_parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def replace(self, _layer: nn.Module, _name: str, parameter: nn.Parameter | None) -> Tensor | None:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        if id(parameter) not in self._by_original:
            on_meta = as_parameter_like(parameter, torch.empty_like(parameter, device="meta"))
            self._by_original[id(parameter)] = on_meta
            self._meta_parameters[id(on_meta)] = on_meta
            weakref.finalize(parameter, self._by_original.pop, id(parameter))
        return self._by_original[id(parameter)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES:  # a weight is made before it is registered, and one alone may be too large
            on_meta = function(*args, **{**kwargs, "device": "meta"})
            return on_meta if on_meta.nbytes > _LARGEST_BYTES else function(*args, **kwargs)
        if not any(isinstance(value, Tensor) and value.is_meta for value in args):
            return function(*args, **kwargs)
        if function == Tensor.device.__get__ and id(args[0]) in self._meta_parameters:
            return torch.device("cpu")
        if function in (Tensor.cpu, Tensor.cuda):
            return args[0]
        # What is computed from a tensor without values has none either, and stays on the meta device.
        if function is Tensor.to:
            args = ["meta" if isinstance(value, str | torch.device) else value for value in args]
        args = [value.to("meta") if isinstance(value, Tensor) else value for value in args]
        if "device" in kwargs:
            kwargs = {**kwargs, "device": "meta"}
        return function(*args, **kwargs)
