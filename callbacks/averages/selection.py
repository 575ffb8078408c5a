"""Dividing a module's parameters and buffers among named sub-networks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fulmen.strategies.common.errors import ConfigurationError, suggest
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.torch_private import persistent_buffers

#: Sub-networks, by name or as the objects themselves.
Selection = Sequence[str | nn.Module]


def select(root: nn.Module, selection: Selection | None) -> dict[str, nn.Module]:
    """The sub-networks by plain name. Without a selection, `root` itself under the name ""."""
    if selection is None:
        return {"": root}
    chosen: dict[str, nn.Module] = {}
    for wanted in selection:
        name, layer = _find(root, wanted)
        if next(layer.parameters(), None) is None:
            raise ConfigurationError(f"modules names {name!r}, which has no parameters to average. Leave it out.")
        for other_name, other in chosen.items():
            if layer in other.modules() or other in layer.modules():
                raise ConfigurationError(f"In modules, {other_name!r} and {name!r} overlap. Leave one of them out.")
        chosen[name] = layer
    return chosen


def _find(root: nn.Module, wanted: str | nn.Module) -> tuple[str, nn.Module]:
    layers = [(plain_name(name), layer) for name, layer in root.named_modules(remove_duplicate=False)]
    for name, layer in layers:
        if wanted in (name, layer):
            return name, layer
    root_name = type(root).__name__
    if isinstance(wanted, str):
        hint = suggest(wanted, (name for name, _ in layers if name))
        raise ConfigurationError(f"modules names {wanted!r}, which {root_name} does not have. {hint}")
    raise ConfigurationError(f"modules holds a {type(wanted).__name__} that is no part of {root_name}. Give names.")


class BufferPlace(NamedTuple):
    """A buffer is known by its place, because a layer may replace the tensor."""

    name: str
    layer: nn.Module
    attribute: str


class TensorSelection:
    """Each tensor of the chosen sub-networks once, under its first plain name.

    Tensors that several sub-networks share form one more, such as "a+b", which is trained whenever either is.
    """

    def __init__(self, root: nn.Module, selection: Selection | None) -> None:
        networks = select(root, selection)
        self.network_of = _network_of_tensors(networks)
        network_names = [*networks, *sorted(set(self.network_of.values()))]
        #: By sub-network, and then by name.
        self.parameters: dict[str, dict[str, Tensor]] = {network: {} for network in network_names}
        self.buffers: dict[str, list[BufferPlace]] = {network: [] for network in network_names}
        #: For each further name of a tied tensor, its first name.
        self.aliases: dict[str, str] = {}
        self._first_names: dict[Tensor, str] = {}

        for path, parameter in root.named_parameters(remove_duplicate=False):
            if parameter in self.network_of:
                self.parameters[self.network_of[parameter]][self._first_name(parameter, path)] = parameter
        for path, buffer in root.named_buffers(remove_duplicate=False):
            if buffer in self.network_of:
                layer_path, _, attribute = path.rpartition(".")
                place = BufferPlace(self._first_name(buffer, path), root.get_submodule(layer_path), attribute)
                self.buffers[self.network_of[buffer]].append(place)

    def _first_name(self, tensor: Tensor, path: str) -> str:
        name = plain_name(path)
        first_name = self._first_names.setdefault(tensor, name)
        if first_name != name:
            self.aliases[name] = first_name
        return first_name

    def all_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for network in self.parameters.values() for name, parameter in network.items()}


def _network_of_tensors(networks: dict[str, nn.Module]) -> dict[Tensor, str]:
    network_of: dict[Tensor, str] = {}
    for name, network in networks.items():
        for tensor in {*network.parameters(), *persistent_buffers(network)}:
            network_of[tensor] = f"{network_of[tensor]}+{name}" if tensor in network_of else name
    return network_of


def live_buffers(places: list[BufferPlace]) -> dict[str, Tensor]:
    """The tensors that are in these places at present, by name, if they have values."""
    buffers = {name: getattr(layer, attribute) for name, layer, attribute in places}
    return {name: buffer.detach() for name, buffer in buffers.items() if _has_values(buffer)}


def _has_values(buffer: Tensor | None) -> bool:
    return buffer is not None and not nn.parameter.is_lazy(buffer)
