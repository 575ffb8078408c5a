"""Launches that cannot work, or that leave most of what a job was given unused."""

import os
import re
import socket
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn

from fulmen.strategies.comm import cluster
from fulmen.strategies.comm.cluster import World
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError


def warn_of_launch(hardware: Hardware, launched: World | None, is_automatic: bool) -> None:
    """`is_automatic` says that the user has left the number of devices to Fulmen."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and _has_range_of_nodes():
        rank_zero_warn(
            "torchrun has a range of nodes, but one that joins later would wait for rank 0's address until the whole "
            "job fails. Start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on every node."
        )
    if "SLURM_JOB_ID" not in os.environ:
        return
    nodes = cluster.read_number("SLURM_JOB_NUM_NODES", "SLURM_NNODES")
    if launched is None and nodes > hardware.num_nodes == 1 and not cluster.is_slurm_task():
        rank_zero_warn(
            f"The SLURM job has {nodes} nodes, but this run uses only one. Start the script with srun, and give the "
            "job one task for each device (--ntasks-per-node)."
        )
    handled = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")
    if cluster.is_under_torchrun() and "SIGUSR1" not in handled and "SLURM_PTY_PORT" not in os.environ:
        rank_zero_warn(
            "torchrun runs inside a SLURM job, and would die of the signal of sbatch --signal=USR1@120 before a "
            "checkpoint is saved. To save and requeue, use `srun python`, or `srun torchrun "
            "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1`. A save then has 30 seconds, or its --shutdown-timeout."
        )
    if launched is None or not launched.by_slurm or hardware.devices[0].type != "cuda":
        return
    visible = torch.cuda.device_count()
    if visible == 1 and launched.local_size > 1:
        rank_zero_warn(
            f"Each of this node's {launched.local_size} tasks sees one GPU, as with --gpus-per-task. Where SLURM hides "
            "the others from it, NCCL fails with 'invalid device ordinal'. Ask for "
            f"--gpus-per-node={launched.local_size} instead, or add --gpu-bind=none."
        )
    elif is_automatic and visible > launched.local_size:
        rank_zero_warn(
            f"This node has {visible} GPUs but {launched.local_size} task(s), and each task uses one GPU. To use "
            f"all, give --ntasks-per-node={visible}."
        )


def _has_range_of_nodes() -> bool:
    """torchrun does not tell its workers. It has `--nnodes` from its command line, or else from a variable."""
    command = ""
    with suppress(OSError):
        command = Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace")
    given = re.search(r"\0--nnodes[=\0]([^\0]*)", command)
    fewest, _, most = (given[1] if given else os.environ.get("PET_NNODES", "")).partition(":")
    return most not in ("", fewest)


def warn_of_one_thread(world: World) -> None:
    """For a strategy whose optimizer computes on the host. More threads could change its sums, so the user decides."""
    share = cluster.usable_cores() // world.local_size
    if cluster.is_under_torchrun() and torch.get_num_threads() == 1 and share > 1:
        rank_zero_warn(
            "The optimizer steps on the host with one thread, since torchrun sets OMP_NUM_THREADS=1 unless it is set. "
            f"Start torchrun with OMP_NUM_THREADS={share}."
        )


def require_equal_nodes(world: World) -> None:
    """For a strategy that shards within each node, and takes neighbouring ranks for one node."""
    if world.local_size * world.num_nodes != world.size:
        raise ConfigurationError(
            f"HYBRID_SHARD shards within each node, but this one runs {world.local_size} of {world.size} processes on "
            f"{world.num_nodes} nodes. Launch as many on every node, or give device_mesh=(replicas, shards)."
        )
    if world.rank // world.local_size != world.node_rank:
        warnings.warn(  # Rank 0 is always in its place, so it cannot be the one to tell.
            "HYBRID_SHARD shards among neighbouring ranks, but these are on different nodes, so weights cross the "
            "network. Give srun --distribution=block.",
            stacklevel=2,
        )


def require_separate_gpus(group: Group, device: torch.device) -> None:
    """Every rank must call this. Indices do not tell, since each process may see other GPUs."""
    properties = torch.cuda.get_device_properties(device)
    # Some AMD cards all have one UUID.
    gpu = socket.gethostname(), str(properties.uuid), getattr(properties, "pci_bus_id", None)
    users = defaultdict(list)
    for rank, used in enumerate(group.gather(gpu, "the check that each rank has a GPU")):
        users[used].append(rank)
    for (host, _, _), ranks in users.items():
        if len(ranks) > 1:
            raise ConfigurationError(
                f"The ranks {ranks} on {host} have the same GPU, which NCCL does not allow. Start one process for "
                "each GPU: under SLURM, give --gpus-per-node and --ntasks-per-node the same number. To share a GPU "
                "on purpose, give the strategy process_group_backend='gloo'."
            )
