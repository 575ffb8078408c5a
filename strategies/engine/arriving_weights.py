"""Letting the next forward pass begin while ZeRO's new weights are still on their way.

Whatever reaches such a weight waits for it first. Two things notice that: a stand-in for the dict in which its layer
keeps it, and, for code that holds the parameter itself, its class. Both are taken away at the first use. TorchScript
and C++ go round the class, so a parameter that a layer also keeps outside that dict is always waited for.
"""

import os
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.tree import leaves

#: For parameters that are smaller on average, noticing their use takes longer than sending them.
_SMALLEST_BYTES = 2**15
#: What `zero_grad` and the search for written weights use between two steps.
_NEEDS_NO_VALUES = {"grad", "requires_grad", "_version", "_lazy_clone"}


@dataclass(eq=False)
class _Arrival:
    parameters: list[Tensor]
    wait: Callable[[], None]
    #: Those that hold one of the parameters.
    layers: list[nn.Module]


#: By the id of each parameter that is on its way: its arrival, and who keeps track of that.
_ARRIVAL_OF: dict[int, tuple["ArrivingWeights", _Arrival]] = {}


class ArrivingWeights:
    """Waiting is each rank's own affair, so nothing here has to happen on all ranks."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._arrivals: list[_Arrival] = []
        self._layers_of: dict[Tensor, list[nn.Module]] = {}
        self._has_scripts = False
        self._held: set[Tensor] = set()

    def wait_when_used(self, parameters: list[Tensor], wait: Callable[[], None]) -> None:
        if not self._can_notice_uses(parameters):
            wait()
            return
        layers = dict.fromkeys(layer for parameter in parameters for layer in self._layers_of[parameter])
        arrival = _Arrival(parameters, wait, list(layers))
        self._arrivals.append(arrival)
        for layer in layers:
            registry = torch_private.parameter_registry(layer)
            if not isinstance(registry, _Registry):
                torch_private.set_parameter_registry(layer, _Registry(self, layer, registry))
        for parameter in parameters:
            _ARRIVAL_OF[id(parameter)] = self, arrival
            parameter.__class__ = _Arriving

    def _can_notice_uses(self, parameters: list[Tensor]) -> bool:
        if sum(parameter.nbytes for parameter in parameters) < _SMALLEST_BYTES * len(parameters):
            return False
        if any(parameter not in self._layers_of for parameter in parameters):
            self._find_layers(parameters)
        # TorchScript and compiled code reach the weights without Python.
        is_hidden = self._has_scripts or torch_private.has_compiled()
        return (
            not is_hidden
            and self._held.isdisjoint(parameters)
            and all(type(parameter) is nn.Parameter for parameter in parameters)
        )

    def _find_layers(self, parameters: list[Tensor]) -> None:
        self._layers_of.update({parameter: [] for parameter in parameters if parameter not in self._layers_of})
        for layer in self._module.modules():
            self._has_scripts |= isinstance(layer, torch.jit.ScriptModule)
            registries = torch_private.registries(layer)
            attributes = [value for value in vars(layer).values() if not any(value is known for known in registries)]
            self._held.update(leaves(attributes, nn.Parameter))
            for parameter in layer.parameters(recurse=False):
                layers = self._layers_of.setdefault(parameter, [])
                layers += [] if layer in layers else [layer]

    def wait(self, layer: nn.Module | None = None) -> None:
        """For all weights, or for those of one layer."""
        for arrival in [arrival for arrival in self._arrivals if layer is None or layer in arrival.layers]:
            self.finish(arrival)

    def finish(self, arrival: _Arrival, waits: bool = True) -> None:
        self._arrivals.remove(arrival)
        for parameter in arrival.parameters:
            parameter.__class__ = nn.Parameter
            del _ARRIVAL_OF[id(parameter)]
        for layer in arrival.layers:
            if not any(layer in other.layers for other in self._arrivals):
                torch_private.set_parameter_registry(layer, torch_private.parameter_registry(layer).original)
        if waits:
            arrival.wait()

    def close(self, failed: bool) -> None:
        for arrival in list(self._arrivals):
            self.finish(arrival, waits=not failed)


def _wait_for(parameter: Tensor) -> None:
    if id(parameter) in _ARRIVAL_OF:
        weights, arrival = _ARRIVAL_OF[id(parameter)]
        weights.finish(arrival)


def _wait_for_all() -> None:
    while _ARRIVAL_OF:
        next(iter(_ARRIVAL_OF.values()))[0].wait()


if hasattr(os, "register_at_fork"):  # A loader's worker would have no thread that receives them.
    os.register_at_fork(before=_wait_for_all)


class _Arriving(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = function.__name__ in ("__get__", "__set__")
        if (function.__self__ if is_attribute else function).__name__ in _NEEDS_NO_VALUES:
            with torch_private.without_torch_function():
                return function(*args, **kwargs or {})
        used = leaves((args, kwargs), _Arriving)
        for parameter in used:
            _wait_for(parameter)
        if not used:  # They are in an unusual container.
            _wait_for_all()
        return function(*args, **kwargs or {})

    def detach(self) -> Tensor:
        is_for_new_parameter = torch_private.caller_name() == "__new__"  # which insists on the class that it then sees
        _wait_for(self)
        return nn.Parameter(self) if is_for_new_parameter else self.detach()

    def as_subclass(self, cls: Any) -> Any:
        _wait_for(self)
        return self.as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _wait_for(self)
        return self.__deepcopy__(memo)


class _Registry(MutableMapping[str, Any]):
    """Stands in for a layer's dict of parameters."""

    def __init__(self, weights: ArrivingWeights, layer: nn.Module, original: dict[str, Any]) -> None:
        self._weights = weights
        self._layer = layer
        self.original = original

    def _arrived(self) -> dict[str, Any]:
        self._weights.wait(self._layer)
        return self.original

    def __getitem__(self, name: str) -> Any:
        return self._arrived()[name]

    def __setitem__(self, name: str, parameter: Any) -> None:
        self._arrived()[name] = parameter

    def __delitem__(self, name: str) -> None:
        del self._arrived()[name]

    def __contains__(self, name: object) -> bool:
        return name in self.original

    def __iter__(self) -> Iterator[str]:
        return iter(self.original)

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._arrived(), name)

    def __reduce__(self) -> Any:
        return dict, (self._arrived(),)
