"""A copy of a module that takes no memory, so that planning changes nothing of the user's."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fulmen.strategies.errors import ConfigurationError
from fulmen.strategies.shards import leaves
from fulmen.strategies.torch_private import unwrap_compiled

M = TypeVar("M", bound=nn.Module)
_LARGEST_BYTES = 256 * 2**20


def twin_of(module: M, stand_in: Callable[[Tensor], Tensor], shared: list[Any]) -> tuple[M, dict[int, Any]]:
    """As `copy.deepcopy`, with a `stand_in` for each tensor. Also returns each object's copy, by its id.

    What is `shared`, and what cannot be copied, such as a lock or a file, is the same object in both.
    """
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ConfigurationError(f"{name} is lazy, so its size is not known. Run one forward pass before planning.")
    layers = [layer for layer in module.modules() if unwrap_compiled(layer)[1] is None]
    memo: dict[int, Any] = {id(each): each for each in shared}
    memo |= {id(layer): object.__new__(type(layer)) for layer in layers}
    memo |= {id(layer): memo[id(unwrap_compiled(layer)[0])] for layer in module.modules()}
    memo |= {id(each): stand_in(each) for each in (*module.parameters(), *module.buffers())}
    # deepcopy leaves functions alone, but a hook or a lambda may have the module in its closure.
    closures = {each: _unbound(each) for each in leaves([vars(layer) for layer in layers], FunctionType)}
    memo |= {id(old): new for old, new in closures.items()}
    with _Copying(stand_in):
        for layer in layers:
            attributes = vars(memo[id(layer)])
            for name, value in vars(layer).items():
                try:
                    attributes[name] = copy.deepcopy(value, memo)
                except Exception:
                    attributes[name] = copy.copy(value) if type(value) in (list, dict) else value
            attributes.pop("_compiled_call_impl", None)
    for old, new in closures.items():
        for source, target in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                target.cell_contents = memo.get(id(source.cell_contents), source.cell_contents)
    return memo[id(module)], memo


def _unbound(function: FunctionType) -> FunctionType:
    if not function.__closure__:
        return function
    cells = tuple(CellType() for _ in function.__closure__)
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(vars(function))
    return twin


class _Copying(TorchFunctionMode):
    def __init__(self, stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._stand_in(args[0]) if function is Tensor.__deepcopy__ else function(*args, **(kwargs or {}))


@contextmanager
def building_without_weights() -> Iterator[None]:
    """Inside, each parameter moves to the meta device as its layer registers it. Buffers and data stay real."""

    def move(_layer: nn.Module, _name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        if id(parameter) not in moved:  # a tie may register it again
            moved[id(parameter)] = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            weakref.finalize(parameter, moved.pop, id(parameter))
        return moved[id(parameter)]

    moved: dict[int, nn.Parameter] = {}
    with nn.modules.module.register_module_parameter_registration_hook(move), _NothingHuge():  # type: ignore[arg-type]
        yield


class _NothingHuge(TorchFunctionMode):
    """A weight is made before it is registered, and one alone may be too large."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn):
            layout = function(*args, **{**(kwargs or {}), "device": "meta"})
            if layout.nbytes > _LARGEST_BYTES:
                return layout
        return function(*args, **(kwargs or {}))
