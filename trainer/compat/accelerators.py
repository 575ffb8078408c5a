"""Lightning's objects for a kind of device. Each only names what the Trainer also takes as text."""

from abc import ABC
from typing import Any

import torch

from fulmen.strategies import Strategy
from fulmen.strategies.comm.cluster import launched_world
from fulmen.strategies.comm.devices import Devices, Hardware, choose_hardware, device_indices
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import user_methods

#: What Lightning's Trainer calls on an accelerator to change a run, and Fulmen's does not.
_NEVER_CALLED = ("setup", "setup_device", "teardown", "parse_devices", "get_parallel_devices", "auto_device_count")


class Accelerator(str):
    """A kind of device. It is the text of its name, so `CPUAccelerator()` can stand wherever "cpu" can."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Accelerator":
        """One for other hardware can be built, as libraries do on import. The Trainer refuses its name."""
        name = cls.name() if callable(cls.name) else cls.__name__
        for owner, method, _ in user_methods(cls):
            if method in _NEVER_CALLED and name in ("cpu", "cuda", "mps"):
                raise ConfigurationError(
                    f"Nothing would call {owner.__name__}.{method}. For a device of another torch backend use "
                    "Strategy(device=...), and to prepare a device override the strategy's connect."
                )
        return super().__new__(cls, name)

    @staticmethod
    def name() -> str:
        return "custom"

    @classmethod
    def auto_device_count(cls) -> int:
        return int(cls.is_available())

    @staticmethod
    def is_available() -> bool:
        return False

    @classmethod
    def parse_devices(cls, devices: Devices) -> Any:
        return device_indices(cls.auto_device_count() if devices in (-1, "-1") else devices, cls.name())

    @classmethod
    def get_parallel_devices(cls, devices: Devices) -> list[torch.device]:
        return list(choose_hardware(cls.name(), devices, 1, None).devices)

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """What DeviceStatsMonitor logs."""
        from fulmen.callbacks.optional.device_stats import cpu_stats, gpu_stats

        return cpu_stats() if self.name() == "cpu" else gpu_stats(torch.device(device))


class CPUAccelerator(Accelerator):
    @staticmethod
    def name() -> str:
        return "cpu"

    @staticmethod
    def is_available() -> bool:
        return True

    @classmethod
    def parse_devices(cls, devices: Devices) -> int:
        """The number of processes."""
        return len(super().parse_devices(devices))


class CUDAAccelerator(Accelerator):
    @staticmethod
    def name() -> str:
        return "cuda"

    @staticmethod
    def is_available() -> bool:
        return torch.cuda.device_count() > 0  # This leaves CUDA uninitialised, so a notebook can still fork.

    @classmethod
    def auto_device_count(cls) -> int:
        return torch.cuda.device_count()


class MPSAccelerator(Accelerator):
    @staticmethod
    def name() -> str:
        return "mps"

    @staticmethod
    def is_available() -> bool:
        return torch.backends.mps.is_available()


def find_usable_cuda_devices(num_devices: int = -1) -> list[int]:
    """The first `num_devices` GPUs that accept a tensor, or with -1 all of them. One in exclusive use does not."""
    usable: list[int] = []
    for index in range(torch.cuda.device_count()):
        if len(usable) == num_devices:
            break
        try:
            torch.empty(1, device=torch.device("cuda", index))
        except RuntimeError:
            continue
        usable.append(index)
    if len(usable) < (1 if num_devices == -1 else num_devices):
        raise ConfigurationError(f"Only {len(usable)} CUDA device(s) can be used. Ask for fewer, or use the CPU.")
    return usable


class SingleDeviceStrategy(Strategy, ABC):
    """`Strategy`, as a class whose instances are the strategies for one device only."""

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        if cls is not SingleDeviceStrategy:
            return NotImplemented
        return Strategy in other.__mro__ and not getattr(other, "is_distributed", True)


class DeviceChoice:
    """What a Trainer makes of `accelerator` and `devices`. Libraries read it, also before they have a Trainer."""

    def __init__(self, devices: Devices = "auto", num_nodes: int = 1, accelerator: str = "auto") -> None:
        self._describe(choose_hardware(accelerator, devices, num_nodes, launched_world()))

    @classmethod
    def of(cls, strategy: Strategy) -> "DeviceChoice":
        choice = cls.__new__(cls)
        choice._describe(strategy.hardware)
        choice.is_distributed = strategy.is_distributed
        return choice

    def _describe(self, hardware: Hardware) -> None:
        devices = self._parallel_devices = list(hardware.devices)
        self._accelerator_flag = devices[0].type
        self._devices_flag = len(devices) if devices[0].type == "cpu" else [device.index for device in devices]
        self._num_nodes_flag = hardware.num_nodes
        self.is_distributed = hardware.world_size > 1
