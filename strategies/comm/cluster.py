"""What the environment says about this process's place among others: torchrun, SLURM or nothing."""

import math
import os
import re
import sys
from dataclasses import dataclass

from fulmen.strategies.comm import network
from fulmen.strategies.common.errors import ConfigurationError

#: From here on, step ids stand for a batch script, the shell of `salloc` and the like.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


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
    #: As the launcher has told them. Without them, nodes count as equal, and as filled one after another.
    node_index: int | None = None
    node_count: int | None = None

    @property
    def node_rank(self) -> int:
        return self.rank // self.local_size if self.node_index is None else self.node_index

    @property
    def num_nodes(self) -> int:
        return self.node_count or math.ceil(self.size / self.local_size)

    @property
    def is_loopback(self) -> bool:
        """Whether the run is known to stay on this machine. The first of several nodes may say "localhost" too."""
        return self.store_path is not None or (self.size == self.local_size and network.is_loopback(self.address))

    def environment(self) -> dict[str, str]:
        """The variables from which `launched_world` reads this place back, and those that Lightning's ranks have."""
        values = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "NODE_RANK": self.node_rank,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "FULMEN_STORE": self.store_path or "",
        }
        return {name: str(value) for name, value in values.items()}


def is_interactive() -> bool:
    """Whether there is no script that could be started again: a notebook, a prompt, `python -c`."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return script is None or not os.path.exists(script) or hasattr(sys, "ps1")


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def launched_world() -> World | None:
    """This process's place if a launcher started it, or None."""
    if all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
        size = read_number("WORLD_SIZE")
        return World(
            rank=read_number("RANK"),
            size=size,
            local_rank=read_number("LOCAL_RANK"),
            local_size=read_number("LOCAL_WORLD_SIZE", default=size),
            address=os.environ.get("MASTER_ADDR", World.address),
            port=read_number("MASTER_PORT", default=World.port),
            store_path=os.environ.get("FULMEN_STORE") or None,
            node_index=_read_optional("GROUP_RANK"),
            node_count=_read_optional("GROUP_WORLD_SIZE"),
        )
    return _slurm_world() if is_slurm_task() else None


def first_rank_of_node(local_size: int, num_nodes: int) -> World:
    """The place of a script that was started by hand on each of several nodes."""
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]
    if missing:
        raise ConfigurationError(
            f"num_nodes={num_nodes}, but nothing says where the other nodes are. Start the script with torchrun "
            f"or srun, or set {', '.join(missing)} on every node."
        )
    return World(
        rank=read_number("NODE_RANK") * local_size,
        size=num_nodes * local_size,
        local_rank=0,
        local_size=local_size,
        address=os.environ["MASTER_ADDR"],
        port=read_number("MASTER_PORT"),
    )


def is_slurm_task() -> bool:
    """Whether srun has started this script. A batch script and an interactive shell have most of its variables too."""
    if "SLURM_PROCID" not in os.environ:
        return False
    if read_number("SLURM_PROCID") > 0:
        return True
    is_step = _first_set("SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS") is not None
    return is_step and read_number("SLURM_STEP_ID", default=0) < _FIRST_SPECIAL_STEP and not _is_in_slurm_shell()


def _is_in_slurm_shell() -> bool:
    """Under `srun -n4 --pty bash`, only the first task has the terminal, and the others have ended.

    The variable of `--pty` does not tell: the task may be the script itself, and steps that are started from the shell
    inherit it. But only an interactive shell gives each command a process group of its own.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        return hasattr(sys, "ps1") or os.getpgid(read_number("SLURM_TASK_PID", default=-1)) != os.getpgrp()
    except OSError:
        return True


def _slurm_world() -> World | None:
    size = read_number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if size == 1:
        return None
    nodes = read_number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    nodelist_variable = _first_set("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    address = first_host(os.environ[nodelist_variable]) if nodelist_variable and nodes > 1 else World.address
    # Jobs, and steps of one job, may share a node. Each gets another port.
    job_port = 15000 + (read_number("SLURM_JOB_ID") + 1009 * read_number("SLURM_STEP_ID", default=0)) % 15000
    node = _read_optional("SLURM_NODEID")
    tasks = tasks_by_node(os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return World(
        rank=read_number("SLURM_PROCID"),
        size=size,
        local_rank=read_number("SLURM_LOCALID", default=0),
        local_size=tasks[node] if node is not None and node < len(tasks) else math.ceil(size / nodes),
        address=os.environ.get("MASTER_ADDR", address),
        port=read_number("MASTER_PORT", default=job_port),
        by_slurm=True,
        node_index=node,
        node_count=nodes,
    )


def tasks_by_node(counts: str) -> list[int]:
    """SLURM's short form written out: `4(x2),3` gives 4, 4 and 3."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]


def first_host(nodelist: str) -> str:
    """The first name in a SLURM host list: `gpu[07-09,12],cpu3` gives `gpu07`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodelist).split(",")[0].strip()


def _first_set(*names: str) -> str | None:
    return next((name for name in names if os.environ.get(name)), None)


def _read_optional(name: str) -> int | None:
    return read_number(name) if os.environ.get(name) else None


def read_number(*names: str, default: int = 1) -> int:
    """The value of the first of these environment variables that is set."""
    name = _first_set(*names)
    if name is None:
        return default
    if not os.environ[name].strip().isdigit():
        raise ConfigurationError(f"The environment has {name}={os.environ[name]!r}. Set it to a whole number.")
    return int(os.environ[name])
