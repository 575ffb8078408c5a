"""The cluster environments of the launchers that Lightning has one for."""

import os
import signal
import socket
from functools import cached_property
from pathlib import Path
from typing import Any

from fulmen.compat.plugins.environment import ClusterEnvironment
from fulmen.strategies.comm import rendezvous
from fulmen.strategies.comm.cluster import World, first_host, launched_world
from fulmen.strategies.common.errors import ConfigurationError


class _FoundEnvironment(ClusterEnvironment):
    """Tells what Fulmen finds without a plugin. Where no launcher has run, Fulmen starts the processes."""

    @property
    def creates_processes_externally(self) -> bool:
        return self._world.size > 1

    @property
    def main_address(self) -> str:
        return self._world.address if self._world.size > 1 else os.environ.get("MASTER_ADDR", World.address)

    @property
    def main_port(self) -> int:
        return self._world.port if self._world.size > 1 else int(os.environ.get("MASTER_PORT", World.port))

    def world_size(self) -> int:
        return self._world.size

    def global_rank(self) -> int:
        return self._world.rank

    def local_rank(self) -> int:
        return self._world.local_rank

    def node_rank(self) -> int:
        return self._world.node_rank if self._world.size > 1 else int(os.environ.get("NODE_RANK", 0))

    def _known_world(self) -> World | None:
        return launched_world()

    @property
    def _world(self) -> World:
        return rendezvous.joined_world() or self._known_world() or World()


class TorchElasticEnvironment(_FoundEnvironment):
    """torchrun."""

    @staticmethod
    def detect() -> bool:
        return "TORCHELASTIC_RUN_ID" in os.environ


class LightningEnvironment(_FoundEnvironment):
    """Passes over SLURM's tasks, and requeues nothing. A launcher may give `LOCAL_RANK` and `NODE_RANK` alone."""

    _world_size: int | None = None
    _global_rank: int | None = None

    @property
    def creates_processes_externally(self) -> bool:
        return "LOCAL_RANK" in os.environ

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self._world.size if self._world.size > 1 else self._world_size or 1

    def global_rank(self) -> int:
        return self._world.rank if self._world.size > 1 else self._global_rank or 0

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def set_world_size(self, size: int) -> None:
        self._world_size = size

    def set_global_rank(self, rank: int) -> None:
        self._global_rank = rank

    def _known_world(self) -> World | None:
        world = launched_world()
        return None if world is None or world.by_slurm else world


class SLURMEnvironment(_FoundEnvironment):
    """On `requeue_signal`, by default SIGUSR1, a fit saves and exits. With `auto_requeue` it requeues its job too."""

    def __init__(self, auto_requeue: bool = True, requeue_signal: signal.Signals | None = None) -> None:
        if requeue_signal is not None and requeue_signal not in set(signal.Signals) - _uncatchable():
            raise ConfigurationError(
                f"requeue_signal={requeue_signal!r} is not valid. Give one such as signal.SIGUSR2."
            )
        self.auto_requeue = auto_requeue
        self.requeue_signal = requeue_signal or getattr(signal, "SIGUSR1", None)

    @staticmethod
    def detect() -> bool:
        return "SLURM_NTASKS" in os.environ and SLURMEnvironment.job_id() is not None

    @staticmethod
    def job_name() -> str | None:
        return os.environ.get("SLURM_JOB_NAME")

    @staticmethod
    def job_id() -> int | None:
        """None in an interactive job."""
        job = os.environ.get("SLURM_JOB_ID", "")
        return int(job) if job.isdecimal() and SLURMEnvironment.job_name() not in ("bash", "interactive") else None

    @staticmethod
    def resolve_root_node_address(nodes: str) -> str:
        return first_host(nodes).partition(" ")[0]

    def _requeue_signal(self) -> int | None:
        return self.requeue_signal if self.auto_requeue else None


class _ExternalEnvironment(ClusterEnvironment):
    @property
    def creates_processes_externally(self) -> bool:
        return True

    def _variable(self, name: str) -> str:
        if not os.environ.get(name):
            raise ConfigurationError(f"{type(self).__name__} needs {name}, which is not set. Start it by its launcher.")
        return os.environ[name]


class KubeflowEnvironment(_ExternalEnvironment):
    """A PyTorchJob: one process in each pod."""

    @property
    def main_address(self) -> str:
        return self._variable("MASTER_ADDR")

    @property
    def main_port(self) -> int:
        return int(self._variable("MASTER_PORT"))

    def world_size(self) -> int:
        return int(self._variable("WORLD_SIZE"))

    def global_rank(self) -> int:
        return int(self._variable("RANK"))

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.global_rank()

    def _known_world(self) -> World:
        return World(size=self.world_size(), node_index=self.node_rank(), node_count=self.world_size())


class _HostListEnvironment(_ExternalEnvironment):
    """For a launcher that lists the hosts."""

    _hosts: list[str]

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR") or (self._hosts[0] if len(set(self._hosts)) > 1 else World.address)

    def node_rank(self) -> int:
        nodes = list(dict.fromkeys(host.partition(".")[0] for host in self._hosts))
        name = socket.gethostname().partition(".")[0]
        if name not in nodes:
            raise ConfigurationError(f"This host, {name}, is not among those of the job: {nodes}.")
        return nodes.index(name)

    def _known_world(self) -> World:
        size, nodes = self.world_size(), len(set(self._hosts))
        return World(size=size, local_size=-(-size // nodes), node_index=self.node_rank(), node_count=nodes)


class LSFEnvironment(_HostListEnvironment):
    """LSF's jsrun."""

    @cached_property
    def _hosts(self) -> list[str]:  # type: ignore[override]
        """The file begins with the node that has launched the job."""
        return Path(self._variable("LSB_DJOB_RANKFILE")).read_text().split()[1:]

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT") or 10000 + int(self._variable("LSB_JOBID")) % 1000)

    @staticmethod
    def detect() -> bool:
        return {"LSB_JOBID", "LSB_DJOB_RANKFILE", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_SIZE"} <= set(os.environ)

    def world_size(self) -> int:
        return int(self._variable("JSM_NAMESPACE_SIZE"))

    def global_rank(self) -> int:
        return int(self._variable("JSM_NAMESPACE_RANK"))

    def local_rank(self) -> int:
        return int(self._variable("JSM_NAMESPACE_LOCAL_RANK"))


class MPIEnvironment(_HostListEnvironment):
    """mpirun, through mpi4py. Build it on every rank."""

    def __init__(self) -> None:
        try:
            from mpi4py.MPI import COMM_WORLD
        except ImportError as error:
            raise ModuleNotFoundError("MPIEnvironment needs mpi4py. Run: pip install mpi4py") from error
        self._rank: int = COMM_WORLD.Get_rank()
        self._hosts = COMM_WORLD.allgather(socket.gethostname())
        self._port: int = COMM_WORLD.bcast(find_free_network_port() if self._rank == 0 else None)

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT") or self._port)

    @staticmethod
    def detect() -> bool:
        return int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1) > 1

    def world_size(self) -> int:
        return len(self._hosts)

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return self._hosts[: self._rank].count(self._hosts[self._rank])


def find_free_network_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def found_environment() -> ClusterEnvironment:
    """What `strategy.cluster_environment` is when no plugin was given."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    return SLURMEnvironment() if SLURMEnvironment.detect() else LightningEnvironment()


def _uncatchable() -> set[Any]:
    return {getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP")}
