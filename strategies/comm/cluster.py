"""What the environment says about this process's place among others: torchrun, SLURM or nothing."""

import math
import os
import re
import sys
from dataclasses import dataclass

from fulmen.strategies.common.errors import ConfigurationError


@dataclass(frozen=True)
class World:
    """One process's rank in a run, and the rendezvous: a file if `store_path` is set, else an address and a port."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = "127.0.0.1"
    port: int = 29500
    store_path: str | None = None
    by_slurm: bool = False

    @property
    def is_loopback(self) -> bool:
        return self.store_path is not None or self.address == "localhost" or self.address.startswith("127.")

    def environment(self) -> dict[str, str]:
        """The variables from which `launched_world` reads this place back."""
        values = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "FULMEN_STORE": self.store_path or "",
        }
        return {name: str(value) for name, value in values.items()}


def is_interactive() -> bool:
    """Whether there is no script that could be started again: a notebook, a prompt, `python -c`."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return script is None or not os.path.exists(script) or hasattr(sys, "ps1")


def launched_world() -> World | None:
    """This process's place if a launcher started it, or None."""
    if all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
        size = _read_number("WORLD_SIZE")
        return World(
            rank=_read_number("RANK"),
            size=size,
            local_rank=_read_number("LOCAL_RANK"),
            local_size=_read_number("LOCAL_WORLD_SIZE", default=size),
            address=os.environ.get("MASTER_ADDR", World.address),
            port=_read_number("MASTER_PORT", default=World.port),
            store_path=os.environ.get("FULMEN_STORE") or None,
        )
    return _slurm_world()


def first_rank_of_node(local_size: int, num_nodes: int) -> World:
    """The place of a script that was started by hand on each of several nodes."""
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]
    if missing:
        raise ConfigurationError(
            f"num_nodes={num_nodes}, but nothing says where the other nodes are. Start the script with torchrun "
            f"or srun, or set {', '.join(missing)} on every node."
        )
    return World(
        rank=_read_number("NODE_RANK") * local_size,
        size=num_nodes * local_size,
        local_rank=0,
        local_size=local_size,
        address=os.environ["MASTER_ADDR"],
        port=_read_number("MASTER_PORT"),
    )


def _slurm_world() -> World | None:
    # A batch script and an interactive shell see the job's task count too, but each is a single process.
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    is_shell = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive") and "SLURM_STEP_NUM_TASKS" not in os.environ
    if "SLURM_PROCID" not in os.environ or is_batch_script or is_shell:
        return None
    size = _read_number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if size == 1:
        return None
    nodes = _read_number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    nodelist_variable = _first_set("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    address = first_host(os.environ[nodelist_variable]) if nodelist_variable and nodes > 1 else World.address
    # Jobs, and steps of one job, may share a node. Each gets another port.
    job_port = 15000 + (_read_number("SLURM_JOB_ID") + 1009 * _read_number("SLURM_STEP_ID", default=0)) % 15000
    return World(
        rank=_read_number("SLURM_PROCID"),
        size=size,
        local_rank=_read_number("SLURM_LOCALID", default=0),
        local_size=math.ceil(size / nodes),
        address=os.environ.get("MASTER_ADDR", address),
        port=_read_number("MASTER_PORT", default=job_port),
        by_slurm=True,
    )


def first_host(nodelist: str) -> str:
    """The first name in a SLURM host list: `gpu[07-09,12],cpu3` gives `gpu07`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodelist).split(",")[0].strip()


def _first_set(*names: str) -> str | None:
    return next((name for name in names if os.environ.get(name)), None)


def _read_number(*names: str, default: int = 1) -> int:
    """The value of the first of these environment variables that is set."""
    name = _first_set(*names)
    if name is None:
        return default
    if not os.environ[name].strip().isdigit():
        raise ConfigurationError(f"The environment has {name}={os.environ[name]!r}. Set it to a whole number.")
    return int(os.environ[name])
