"""The offload store of a strategy, how much it may keep loaded, and whether the machine has room for that."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info
from fulmen.strategies.common.memory import free_memory, size_text, state_copies
from fulmen.strategies.common.optimizers import states_of
from fulmen.strategies.common.streams import CPU
from fulmen.strategies.engine.options import OffloadOptions
from fulmen.strategies.offloading.store import Store
from fulmen.strategies.offloading.tensor import Offloaded, can_offload, offload, replace_storage_
from fulmen.strategies.offloading.tiers import Disk, HostMemory, padded_size


class OffloadMemory:
    """It outlasts a run, so that the next one goes on with the tensors that are still in the store."""

    def __init__(self) -> None:
        #: None between runs, when only its tensors keep the store alive.
        self._store: Store | None = None
        self._last_store: Callable[[], Store | None] = lambda: None
        #: The sizes of the largest block and of the largest tensor.
        self._block_bytes = 0
        self._tensor_bytes = 0

    def open(self, options: OffloadOptions, device: torch.device, weight_dtype: torch.dtype | None) -> None:
        self._options = options
        self._device = device
        self._weight_dtype = weight_dtype

    def close(self) -> Store | None:
        """Returns the store, if the run has used one."""
        store = self._store
        self._store = None
        self._block_bytes = 0
        self._tensor_bytes = 0
        return store

    @property
    def has_store(self) -> bool:
        return self._store is not None

    @property
    def store(self) -> Store:
        if self._store is None:
            self._store = self._last_store() or self._new_store()
            self._last_store = weakref.ref(self._store)
        return self._store

    def _new_store(self) -> Store:
        device = torch.empty(0, device=self._device).device  # with its index, as tensors report it
        folder = self._options.folder
        return Store(HostMemory(device) if folder is None else Disk(folder, device))

    def building(self) -> AbstractContextManager[object]:
        """Inside, each parameter goes to the store as soon as its layer registers it."""

        def move(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
            if parameter is not None and can_offload(parameter) and not isinstance(parameter, Offloaded):
                self._set_limits([parameter])
                replace_storage_(parameter, offload(parameter, self.store))

        return nn.modules.module.register_module_parameter_registration_hook(move)

    def make_room_for(self, module: nn.Module) -> None:
        """Set the store's limits, and refuse a module whose blocks are too large to work on."""
        parameters: list[Tensor] = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
        block, self._block_bytes = self._options.largest_block(module, self._nbytes)
        self._set_limits(parameters)
        for device, needed in self._working_memory().items():
            if needed > free_memory(device):
                raise ConfigurationError(
                    f"The largest block, a {type(block).__name__}, has "
                    f"{size_text(self._block_bytes)} and the largest tensor {size_text(self._tensor_bytes)}. Working "
                    f"on them takes {size_text(needed)} on {device}, where {size_text(free_memory(device))} are free. "
                    "Name smaller ones in `blocks`, or lower `resident_blocks`."
                )
        on_disk = self._options.folder is not None
        self._reserve(
            [weight for weight in parameters if weight.is_meta or (on_disk and not isinstance(weight, Offloaded))]
        )

    def report(self, optimizers: list[Optimizer]) -> None:
        """Reserve room for the gradients and the optimizers' state, and say what the run will take."""
        stored = self._reserve(_tensors_to_come(optimizers))
        working, folder = self._working_memory(), self._options.folder
        if folder is None and self._device == CPU:
            rank_zero_info(
                f"Offload: the model computes on the CPU, so keeping its {size_text(stored)} in host memory saves "
                "nothing. Use OffloadStrategy(to=folder) for the disk."
            )
            return
        uses = [] if self._device == CPU else [f"{size_text(working[self._device])} on {self._device}"]
        if folder is None:
            uses += [f"{size_text(working[CPU] + stored)} of host memory", "no disk"]
        else:
            uses += [f"{size_text(working[CPU])} of host memory", f"{size_text(stored)} of disk in {folder}"]
        rank_zero_info(f"Offload: expect {', '.join(uses)}. Activations come on top.")

    def _nbytes(self, parameters: Iterable[Tensor]) -> int:
        """In the number format of the run."""
        return sum(
            parameter.numel() * (self._weight_dtype or parameter.dtype).itemsize
            for parameter in parameters
            if not nn.parameter.is_lazy(parameter)
        )

    def _set_limits(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            self._tensor_bytes = max(self._tensor_bytes, self._nbytes([parameter]))
        store = self.store
        store.device_limit, store.host_limit = self._options.limits(self._block_bytes, self._tensor_bytes)
        store.lookahead = self._block_bytes if self._options.resident_blocks > 1 else 0

    def _working_memory(self) -> dict[torch.device, int]:
        """What is loaded at most, with the operands and the result of one operation."""
        operands = 2 * self._tensor_bytes
        loaded_on_host = 0 if self._options.folder is None else self.store.host_limit
        return {self._device: self.store.device_limit + operands, CPU: loaded_on_host + operands}

    def _reserve(self, coming: list[Tensor]) -> int:
        """Make sure that the store has room for tensors like these, and return all that it will then hold."""
        new_sizes = [self._nbytes([tensor]) for tensor in coming]
        sizes = [*new_sizes, *(page.nbytes for page in self.store.pages)]
        if isinstance(self.store.tier, Disk):
            total = sum(map(padded_size, sizes))
            self.store.tier.reserve(total)
            return total
        if sum(new_sizes) > free_memory(CPU):
            raise ConfigurationError(
                f"Offloading needs {size_text(sum(new_sizes))} more host memory, and {size_text(free_memory(CPU))} are "
                "free. Offload to disk with OffloadStrategy(to=folder)."
            )
        return sum(sizes)


def _tensors_to_come(optimizers: list[Optimizer]) -> list[Tensor]:
    """Each offloaded parameter, once for every gradient and state tensor that it has yet to get."""
    coming: list[Tensor] = []
    for optimizer in optimizers:
        states = states_of(optimizer)
        for group in optimizer.param_groups:
            copies = state_copies(optimizer, group)
            for parameter in group["params"]:
                if not (parameter.requires_grad and isinstance(parameter, Offloaded)):
                    continue
                if parameter.grad is None:
                    coming.append(parameter)
                if parameter not in states:
                    coming += [parameter] * copies
    return coming
