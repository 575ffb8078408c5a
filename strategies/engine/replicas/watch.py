"""Noticing, on one rank and without reading any values, which of a module's whole tensors may have been written."""

import operator
from itertools import chain

import torch
from torch import Tensor, nn

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.torch_private import is_write_flag_clear, versions
from fulmen.strategies.engine.layout import Layout


class WriteWatch:
    """Three signs show a write: another object in the module, a higher version, and the write flag of the memory.

    Only the flag shows a write through `.data`. It is also set by some reads, such as `numpy()`, and for all
    parameters that share the memory, as those of a ZeRO bucket do. Buffers have no flag.
    """

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self._module = module
        self._layout = layout
        #: The whole parameters and the persistent buffers, by plain name.
        self.tensors: dict[str, Tensor] = {}
        self.parameters: dict[str, Tensor] = {}
        #: The names of the buffers, also of those that have been removed.
        self.buffer_names: set[str] = set()
        #: The parameters whose write flag was cleared at the last `restart` or scan.
        self.flagged: dict[str, Tensor] = {}
        #: Those whose memory cannot have a flag, because it is mapped, shared or borrowed from NumPy.
        self.without_flag: set[str] = set()
        self._versions: list[int] = []
        #: The dicts in which the layers keep their children, parameters and buffers, and what they held last.
        self._registries: list[dict[str, object]] = []
        self._members: list[object] = []
        self._read_module()

    def restart(self, uses_flags: bool) -> None:
        """Forget the writes so far. Clearing the flags takes some microseconds for each parameter."""
        self._versions = versions(self.tensors.values())
        self.flagged = {}
        if uses_flags:
            self._clear_flags(self.parameters)

    def use_flags(self) -> None:
        """From now until the next `restart`."""
        if not self.flagged:
            self._clear_flags(self.parameters)

    def close(self) -> None:
        for parameter in self.flagged.values():
            torch_private.remove_write_flag(parameter)

    def scan_values(self) -> dict[str, bool]:
        """The tensors that may have been written since the last scan, and whether that is certain."""
        written = {}
        if not all(map(is_write_flag_clear, self.flagged.values())):
            touched = {name: tensor for name, tensor in self.flagged.items() if not is_write_flag_clear(tensor)}
            written = dict.fromkeys(touched, False)
            self._clear_flags(touched)
        present = versions(self.tensors.values())
        if present != self._versions:
            pairs = zip(self.tensors, present, self._versions, strict=True)
            written.update({name: True for name, version, earlier in pairs if version != earlier})
            self._versions = present
        return written

    def scan_objects(self) -> dict[str, bool]:
        """The names that have gained, lost or changed their tensor, and whether they had one. Scan the values first."""
        members = self._list_members()
        if len(members) == len(self._members) and all(map(operator.is_, members, self._members)):
            return {}
        earlier = self.tensors
        self._read_module()
        self.restart(uses_flags=bool(self.flagged))
        names = earlier | self.tensors
        return {name: name in earlier for name in names if earlier.get(name) is not self.tensors.get(name)}

    def _read_module(self) -> None:
        self.tensors = {}
        self.without_flag = set()
        self._registries = []
        seen: set[Tensor] = set()
        for prefix, layer in self._module.named_modules():
            if layer in self._layout.torch_sharded_layers:
                continue
            self._registries += torch_private.registries(layer)
            buffers = torch_private.own_persistent_buffers(layer)
            for key, tensor in (*layer.named_parameters(recurse=False), *buffers.items()):
                if self._layout.is_split(tensor) or tensor in seen or not _has_plain_values(tensor):
                    continue
                seen.add(tensor)
                name = plain_name(f"{prefix}.{key}" if prefix else key)
                self.tensors[name] = tensor
                (self.buffer_names.add if key in buffers else self.buffer_names.discard)(name)
        self.parameters = {name: tensor for name, tensor in self.tensors.items() if name not in self.buffer_names}
        self._members = self._list_members()
        self._versions = versions(self.tensors.values())

    def _list_members(self) -> list[object]:
        return list(chain.from_iterable(registry.values() for registry in filter(None, self._registries)))

    @torch.no_grad()
    def _clear_flags(self, parameters: dict[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            if name not in self.without_flag and torch_private.clear_write_flag(parameter):
                self.flagged[name] = parameter
            else:
                self.without_flag.add(name)
                self.flagged.pop(name, None)


def _has_plain_values(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_inference())
