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


def meta_copy(module: M, stand_in: Callable[[Tensor], Tensor], given: dict[int, Any]) -> tuple[M, dict[int, Any]]:
    """As `copy.deepcopy`, with a `stand_in` for each tensor. Also returns each object's copy, by its id.

    `given` has, by id, what takes an object's place in the twin. What cannot be copied, such as a lock, is shared.
    """
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ConfigurationError(f"{name} is lazy, so its size is not known. Run one forward pass before planning.")
    layers = [layer for layer in module.modules() if unwrap_compiled(layer)[1] is None]
    attributes = [vars(layer) for layer in layers]
    memo = given | _data_in(attributes)
    memo |= {id(layer): object.__new__(type(layer)) for layer in layers}
    # A compiled layer gives way to the one inside it.
    memo |= {id(layer): memo[id(unwrap_compiled(layer)[0])] for layer in module.modules()}
    memo |= {id(each): stand_in(each) for each in (*module.parameters(), *module.buffers())}
    # deepcopy leaves functions alone, but a hook or a lambda may have the module in its closure.
    closures = {each: _unbound(each) for each in leaves(attributes, FunctionType)}
    memo |= {id(old): new for old, new in closures.items()}
    with _Copying(stand_in):
        for layer in layers:
            own = vars(memo[id(layer)])
            for name, value in vars(layer).items():
                try:
                    own[name] = copy.deepcopy(value, memo)
                except Exception:
                    own[name] = copy.copy(value) if type(value) in (list, dict) else value
            own.pop("_compiled_call_impl", None)
    for old, new in closures.items():
        for source, target in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                target.cell_contents = memo.get(id(source.cell_contents), source.cell_contents)
    return memo[id(module)], memo


def as_parameter_like(original: Tensor, values: Tensor) -> Tensor:
    """`values` as a stand-in: a parameter or not, trained or not, and with the attributes that the user has set."""
    if isinstance(original, nn.Parameter):
        values = nn.Parameter(values, original.requires_grad)
    else:
        values.requires_grad_(original.requires_grad and original.is_leaf)
    if type(original) in (Tensor, nn.Parameter):  # those of a subclass may be its machinery
        vars(values).update(vars(original))
    return values


def _data_in(attributes: Any) -> dict[int, Any]:
    """What stands in for data that may be too large to copy, by its id: the same data set, or a read-only view."""
    datasets = [*leaves(attributes, Dataset), *(loader.dataset for loader in leaves(attributes, DataLoader))]
    found = {id(each): each for each in datasets if not isinstance(each, IterableDataset)}  # reading may change those
    numpy = sys.modules.get("numpy")
    for array in leaves(attributes, numpy.ndarray) if numpy else ():
        if array.nbytes > _LARGEST_COPIED_ARRAY_BYTES:
            found[id(array)] = array.view()
            found[id(array)].flags.writeable = False
    return found


def _unbound(function: FunctionType) -> FunctionType:
    """The same function, with an empty closure of its own."""
    if not function.__closure__:
        return function
    cells = tuple(CellType() for _ in function.__closure__)
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(vars(function))
    return twin


class _Copying(TorchFunctionMode):
    """Catches the tensors that are neither parameters nor buffers, wherever deepcopy meets them."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._stand_in(args[0]) if function is Tensor.__deepcopy__ else function(*args, **(kwargs or {}))


@contextmanager
def building_without_weights() -> Iterator[None]:
    """Inside, each parameter moves to the meta device as its layer registers it. Buffers and data stay real."""
    mode = _Weightless()
    hook = nn.modules.module.register_module_parameter_registration_hook(mode.replace)  # type: ignore[arg-type]
    with hook, mode, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # load_state_dict's, for each weight
        yield


class _Weightless(TorchFunctionMode):
    """Lets code that expects real weights go on: to move them, to set their data, or to ask where they are."""

    def __init__(self) -> None:
        super().__init__()
        #: By the original's id, for a tie may register it again; and by their own.
        self._by_original: dict[int, Tensor] = {}
        self._stand_ins: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def replace(self, _layer: nn.Module, _name: str, parameter: nn.Parameter | None) -> Tensor | None:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        if id(parameter) not in self._by_original:
            stand_in = as_parameter_like(parameter, torch.empty_like(parameter, device="meta"))
            self._by_original[id(parameter)] = self._stand_ins[id(stand_in)] = stand_in
            weakref.finalize(parameter, self._by_original.pop, id(parameter))
        return self._by_original[id(parameter)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES:  # a weight is made before it is registered, and one alone may be too large
            layout = function(*args, **{**kwargs, "device": "meta"})
            return layout if layout.nbytes > _LARGEST_BYTES else function(*args, **kwargs)
        if not any(isinstance(each, Tensor) and each.is_meta for each in args):
            return function(*args, **kwargs)
        if function == Tensor.device.__get__ and id(args[0]) in self._stand_ins:
            return torch.device("cpu")
        if function in (Tensor.cpu, Tensor.cuda):
            return args[0]
        # Whatever meets a tensor without values has none either, and stays on the meta device.
        if function is Tensor.to:
            args = ["meta" if isinstance(each, str | torch.device) else each for each in args]
        args = [each.to("meta") if isinstance(each, Tensor) else each for each in args]
        return function(*args, **({**kwargs, "device": "meta"} if "device" in kwargs else kwargs))
