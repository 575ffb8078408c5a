"""Joining the process group. It belongs to the process and lasts until exit, so that Trainers can follow each other."""

import atexit
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fulmen.strategies.comm import failures
from fulmen.strategies.comm.cluster import World
from fulmen.strategies.comm.group import Connections, Group
from fulmen.strategies.comm.signals import Interrupted


@dataclass
class _Membership:
    world: World
    connections: Connections
    owns_default_group: bool
    failed: bool = False


_membership: _Membership | None = None
#: What `leave` calls first, while the connections still work.
before_leaving: list[Callable[[], None]] = []
#: Time enough for a launcher to notice that a process has died.
_NOTICE_SECONDS = 0.3


def joined_world() -> World | None:
    """This process's place, if it has joined a group."""
    return _membership.world if _membership and dist.is_initialized() else None


def join(world: World, backend: str, timeout: timedelta) -> Group:
    """A new Group of all processes. The first call connects them, through the user's process group if there is one."""
    global _membership
    if _membership is None or not dist.is_initialized():
        if world.is_loopback:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        _share_cores(world.local_size)
        owns_default_group = not dist.is_initialized()
        if owns_default_group:
            store = _open_store(world, timeout)
            dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
        control = dist.new_group(backend="gloo", timeout=timeout)
        _membership = _Membership(world, Connections(control), owns_default_group)
        atexit.register(leave)
    _membership.failed = False
    failures.forget(_membership.world.rank)
    _membership.connections.timeout = timeout
    return Group(_membership.world.rank, _membership.world.size, _membership.connections)


def mark_failed() -> None:
    """Note that a run ended in an exception here, so that the exit does not wait for the other processes."""
    if _membership is None:
        return
    exception = sys.exc_info()[1]
    if isinstance(exception, Interrupted):
        return
    _membership.failed = True
    if exception is not None:
        failures.record_exception(_membership.world.rank, exception)
    if isinstance(exception, SystemExit):  # Python prints nothing for it, and the others see only a lost connection
        print(f"Rank {_membership.world.rank} called sys.exit during a run:", file=sys.stderr)
        traceback.print_exception(exception)
    elif isinstance(exception, RuntimeError):  # perhaps the loss of a killed rank, which should be reported first
        time.sleep(_NOTICE_SECONDS)


def has_joined() -> bool:
    return _membership is not None


def has_failed() -> bool:
    return _membership is not None and _membership.failed


def leave() -> None:
    """Close the connections, which also wakes any rank that still waits for this one."""
    if _membership is None or _membership.connections.control is None:
        return
    if (uncaught := getattr(sys, "last_value", None)) is not None:  # It may have come from outside a run.
        failures.record_exception(_membership.world.rank, uncaught)
    elif not has_failed():
        for callback in list(before_leaving):
            with suppress(RuntimeError):  # a rank that has gone needs nothing more
                callback()
    _membership.connections.recent_works.clear()  # they would keep the connections open
    _membership.connections.control = None
    # NCCL's shutdown waits for its peers, which after a failure may never come.
    if _membership.owns_default_group and dist.is_initialized() and not (has_failed() and torch.cuda.is_initialized()):
        dist.destroy_process_group()


def _share_cores(processes: int) -> None:
    """Left alone, each process starts a thread for every core, and they slow each other down."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and cores < (os.cpu_count() or 1):
        return  # SLURM has given this task cores of its own
    torch.set_num_threads(min(torch.get_num_threads(), max(1, cores // processes)))


def _open_store(world: World, timeout: timedelta) -> Any:
    if world.store_path is not None:
        return dist.FileStore(world.store_path, world.size)
    hosts_store = world.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    # Given no socket, torch listens on every interface, also for a run that never leaves this machine.
    listener = socket.create_server((world.address, world.port)).detach() if hosts_store and world.is_loopback else None
    store = dist.TCPStore(world.address, world.port, world.size, hosts_store, timeout, master_listen_fd=listener)
    # torchrun's store outlives a restart, and still holds the addresses of the dead processes.
    return dist.PrefixStore(f"fulmen/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
