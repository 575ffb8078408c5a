"""The interface by which a launcher that Fulmen does not know tells each process its place."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

from fulmen.strategies.comm import rendezvous, signals
from fulmen.strategies.comm.cluster import World
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import is_user_code
from fulmen.strategies.plugins import Launcher, Plugin


class ClusterEnvironment(Plugin, ABC):
    """It takes the place of the variables of torchrun and SLURM."""

    @property
    @abstractmethod
    def creates_processes_externally(self) -> bool:
        """True if a launcher has started every rank. If False, Fulmen starts those of this node."""

    @property
    @abstractmethod
    def main_address(self) -> str:
        """Where rank 0 runs."""

    @property
    @abstractmethod
    def main_port(self) -> int:
        """A free port there, the same on all ranks."""

    @staticmethod
    def detect() -> bool:
        """Whether this process runs under this launcher. Fulmen never asks: it uses the one that is passed."""
        return False

    @abstractmethod
    def world_size(self) -> int: ...

    @abstractmethod
    def global_rank(self) -> int: ...

    @abstractmethod
    def local_rank(self) -> int: ...

    @abstractmethod
    def node_rank(self) -> int: ...

    def set_world_size(self, size: int) -> None:
        """Offers the number that follows from the Trainer's arguments, for a launcher that does not tell it."""

    def set_global_rank(self, rank: int) -> None:
        """Likewise."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Raise if the Trainer's arguments do not fit the launch."""

    def choices(self) -> dict[str, Any]:
        return {"launcher": EnvironmentLauncher(self)}

    def _known_world(self) -> World | None:
        """What the launcher tells beyond the methods above, such as the number of processes on this node."""
        return None

    def _requeue_signal(self) -> int | None:
        return None


@dataclass(frozen=True)
class EnvironmentLauncher(Launcher):
    """Asks a ClusterEnvironment."""

    environment: ClusterEnvironment

    def world(self) -> World | None:
        environment = self.environment
        if "FULMEN_STORE" in os.environ:  # Fulmen has started this process.
            return super().world()
        if not environment.creates_processes_externally or (size := environment.world_size()) <= 1:
            return None
        world = environment._known_world()
        if world is None or world.size != size:
            world = World(size=size, local_size=size)
        return replace(
            world,
            rank=environment.global_rank(),
            local_rank=environment.local_rank(),
            node_index=environment.node_rank(),
            address=environment.main_address,
            port=int(environment.main_port),
        )

    def configure(self, hardware: Hardware) -> None:
        environment, devices = self.environment, len(hardware.devices)
        first_of_node = environment.node_rank() * devices
        environment.validate_settings(devices, hardware.num_nodes)
        environment.set_world_size(hardware.world_size)
        environment.set_global_rank(first_of_node + environment.local_rank())
        if (number := environment._requeue_signal()) is not None:
            signals.listen_also_for(number)
        world = rendezvous.joined_world() or self.world()
        if world is not None or hardware.world_size == 1:
            rank_zero_only.rank = 0 if world is None else world.rank  # type: ignore[attr-defined]
            return
        if environment.creates_processes_externally:
            raise ConfigurationError(
                f"{type(environment).__name__} says that a launcher has started 1 process, but the Trainer asks for "
                f"{hardware.world_size}. Launch that many, or leave the plugin out, so that Fulmen starts them."
            )
        rank_zero_only.rank = first_of_node  # type: ignore[attr-defined]
        if hardware.num_nodes > 1 and is_user_code(type(environment)):  # Each node's first process meets by these.
            os.environ["MASTER_ADDR"] = environment.main_address
            os.environ["MASTER_PORT"] = str(environment.main_port)
            os.environ["NODE_RANK"] = str(environment.node_rank())

    def requeues_on(self, number: int) -> bool:
        return number == self.environment._requeue_signal()
