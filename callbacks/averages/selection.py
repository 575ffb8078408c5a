"""Dividing a module's parameters and buffers among named sub-networks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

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
    layers = [(plain_name(name), layer) for name, layer in root.named_modules(remove_duplicate=False)]
    chosen: dict[str, nn.Module] = {}
    for wanted in selection:
        name, layer = next((each for each in layers if wanted in each), (None, None))
        if name is None or layer is None:
            hint = suggest(wanted, (name for name, _ in layers if name))
            raise ConfigurationError(
                f"modules names {wanted!r}, which {type(root).__name__} does not have. {hint}"
                if isinstance(wanted, str)
                else f"modules holds a {type(wanted).__name__} that is no part of {type(root).__name__}. Give names."
            )
        if next(layer.parameters(), None) is None:
            raise ConfigurationError(f"modules names {name!r}, which has no parameters to average. Leave it out.")
        for other_name, other in chosen.items():
            if layer in other.modules() or other in layer.modules():
                raise ConfigurationError(f"In modules, {other_name!r} and {name!r} overlap. Leave one of them out.")
        chosen[name] = layer
    return chosen


class TensorSelection:
    """Each tensor of the chosen sub-networks once, under its first plain name.

    Tensors that several sub-networks share form one more, such as "a+b", which is trained in the turn of either.
    """

    def __init__(self, root: nn.Module | None = None, selection: Selection | None = None) -> None:
        self.parameters: dict[str, dict[str, Tensor]] = {}
        #: A buffer is known by its place, for a layer may replace the tensor.
        self.buffers: dict[str, list[tuple[str, nn.Module, str]]] = {}
        #: The first name of each tensor that has several.
        self.aliases: dict[str, str] = {}
        self.network_of: dict[Tensor, str] = {}
        if root is not None:
            self._fill(root, select(root, selection))

    def _fill(self, root: nn.Module, networks: dict[str, nn.Module]) -> None:
        for name, network in networks.items():
            for tensor in {*network.parameters(), *persistent_buffers(network)}:
                self.network_of[tensor] = f"{self.network_of[tensor]}+{name}" if tensor in self.network_of else name
        for name in [*networks, *sorted(set(self.network_of.values()))]:
            self.parameters[name], self.buffers[name] = {}, []
        first: dict[Tensor, str] = {}
        for name, tensor in root.named_parameters(remove_duplicate=False):
            if tensor in self.network_of:
                self.parameters[self.network_of[tensor]][self._first_name(first, tensor, name)] = tensor
        for name, tensor in root.named_buffers(remove_duplicate=False):
            if tensor in self.network_of:
                path, _, attribute = name.rpartition(".")
                place = self._first_name(first, tensor, name), root.get_submodule(path), attribute
                self.buffers[self.network_of[tensor]].append(place)

    def _first_name(self, first: dict[Tensor, str], tensor: Tensor, name: str) -> str:
        name = plain_name(name)
        if first.setdefault(tensor, name) != name:
            self.aliases[name] = first[tensor]
        return first[tensor]

    def live_buffers(self, network: str) -> Iterator[tuple[str, Tensor]]:
        buffers = {name: getattr(layer, attribute) for name, layer, attribute in self.buffers[network]}
        return ((name, each.detach()) for name, each in buffers.items() if _has_values(each))


def _has_values(buffer: Tensor | None) -> bool:
    return buffer is not None and not nn.parameter.is_lazy(buffer)
