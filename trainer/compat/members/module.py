"""The private names of Lightning's module and data module that libraries use."""

from collections.abc import Iterable
from typing import Any

import torch

from fulmen.loops.data_sources import find_data_hook
from fulmen.module import Module
from fulmen.strategies.common.members import alias_of
from fulmen.utilities import as_dict


def _stored_as(name: str) -> property:
    """The value behind a public attribute, which a subclass may have made a property that reads this one."""

    def read(module: Module) -> Any:
        default = getattr(type(module), name)
        return vars(module).get(name, getattr(Module, name) if isinstance(default, property) else default)

    return property(read, lambda module, value: vars(module).update({name: value}))


class HyperparameterMembers:
    _log_hyperparams = alias_of("logs_hparams")
    _hparams_name = alias_of("hparams_name")

    def _set_hparams(self: Any, hp: Any) -> None:
        self.hparams.update(as_dict(hp))

    def remove_ignored_hparams(self: Any, ignore_list: Iterable[str]) -> None:
        for name in ignore_list:
            self.hparams.pop(name, None)


class ModuleMembers:
    # A subclass may have a `device` that reads `_device`, so these two ask the base class.
    _device = vars(Module)["device"]
    _dtype = vars(Module)["dtype"]
    _automatic_optimization = _stored_as("automatic_optimization")
    _example_input_array = _stored_as("example_input_array")
    _strict_loading = _stored_as("strict_loading")

    @property
    def fabric(self: Any) -> Any:
        """The Fabric that has set the module up, or None."""
        return self._modules.get("fabric", getattr(self._trainer, "_fabric", None))

    _fabric = fabric

    @property
    def _current_fx_name(self: Any) -> str | None:
        session = self._trainer._session if self._trainer else None
        return None if session is None else session.metrics.hook

    def _on_before_batch_transfer(self: Any, batch: Any, dataloader_idx: int = 0) -> Any:
        return _data_hook(self, "on_before_batch_transfer")(batch, dataloader_idx)

    def _apply_batch_transfer_handler(
        self: Any, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        batch = _data_hook(self, "transfer_batch_to_device")(batch, device or self.device, dataloader_idx)
        return _data_hook(self, "on_after_batch_transfer")(batch, dataloader_idx)


def _data_hook(module: Module, name: str) -> Any:
    return (module._trainer and find_data_hook(module._trainer, name)) or getattr(module, name)
