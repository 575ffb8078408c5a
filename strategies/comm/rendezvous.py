"""Joining the process group. It belongs to the process and lasts until exit, so that Trainers can follow each other."""

import atexit
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fulmen.strategies.comm import failures, network
from fulmen.strategies.comm.cluster import World, usable_cores
from fulmen.strategies.comm.group import Connections, Group
from fulmen.strategies.comm.handshake import Handshake, RendezvousError
from fulmen.strategies.comm.signals import Interrupted
from fulmen.strategies.common import torch_private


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
#: How long a rank that exits waits for the others, so that they can shut NCCL down together.
LEAVING_SECONDS = 10.0


def joined_world() -> World | None:
    """This process's place, if it has joined a group."""
    return _membership.world if _membership and dist.is_initialized() else None


def join(world: World, backend: str, timeout: timedelta) -> Group:
    """A new Group of all processes. The first call connects them, through the user's process group if there is one."""
    global _membership
    if _membership is None or not dist.is_initialized():
        _share_cores(world.local_size)
        owns_default_group = not dist.is_initialized()
        store = _meet(world, timeout)
        with _explaining_gloo_errors(world):
            if owns_default_group:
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
        _membership.failed = True
        failures.record_exception(_membership.world.rank, uncaught)
    elif not has_failed():
        for callback in list(before_leaving):
            with suppress(RuntimeError):  # a rank that has gone needs nothing more
                callback()
    _membership.connections.recent_works.clear()  # they would keep the connections open
    _membership.connections.control = None
    if not (_membership.owns_default_group and dist.is_initialized()):
        return
    # NCCL's shutdown waits for its peers. While it does, no launcher sees that this process has failed.
    if not torch.cuda.is_initialized() or (not has_failed() and _all_are_leaving(_membership.world.size)):
        dist.destroy_process_group()


def _all_are_leaving(size: int) -> bool:
    """The same answer on all ranks: the store keeps the first verdict that it is given."""
    key = "fulmen/leaving/verdict"
    with suppress(RuntimeError):  # The store has gone with rank 0.
        store = torch_private.default_store()
        is_last = store.add("fulmen/leaving/count", 1) == size
        deadline = time.monotonic() + LEAVING_SECONDS
        while not is_last and not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.02)
        return store.compare_set(key, "", "all" if is_last else "some") == b"all"
    return False


def _share_cores(processes: int) -> None:
    """Left alone, each process starts a thread for every core, and they slow each other down."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    cores = usable_cores()
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and cores < (os.cpu_count() or 1):
        return  # SLURM has given this task cores of its own
    torch.set_num_threads(min(torch.get_num_threads(), max(1, cores // processes)))


def _meet(world: World, timeout: timedelta) -> Any:
    """Wait for all ranks and choose the network interface. Returns a store with no keys of an earlier start."""
    if world.store_path is not None:
        network.use_loopback()
        return None if dist.is_initialized() else dist.FileStore(world.store_path, world.size)
    handshake = Handshake(world, timeout)
    with handshake.explaining_the_wait():
        try:
            store = torch_private.default_store() if dist.is_initialized() else _open_store(world, timeout)
            meeting = handshake.meet(store)
        except dist.DistError as error:
            raise RendezvousError(f"The rendezvous failed. {handshake.describe_wait()}") from error
    if meeting.outside_address is None and meeting.host_count == 1:
        network.use_loopback()
    elif meeting.outside_address is not None and (meeting.host_count > 1 or world.num_nodes > 1):
        # On the first node, MASTER_ADDR may lead to loopback.
        network.use_interface_towards(world.address, meeting.outside_address)
    return dist.PrefixStore(f"fulmen/{meeting.token}", store)


def _open_store(world: World, timeout: timedelta) -> Any:
    is_host = world.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    options: dict[str, Any] = {
        "wait_for_workers": False,
        # torch for Windows is built without libuv.
        "use_libuv": os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1",
    }
    try:
        # Given no socket, torch listens on every interface, also for a run that never leaves this machine.
        if is_host and (world.address.startswith("127.") or (world.is_loopback and world.address == "localhost")):
            options["master_listen_fd"] = socket.create_server((world.address, world.port)).detach()
        return dist.TCPStore(world.address, world.port, world.size, is_host, timeout, **options)
    except (OSError, dist.DistNetworkError) as error:
        if not is_host:
            raise
        raise RendezvousError(
            f"Rank 0 could not open the rendezvous at {world.address}:{world.port}. If another job has that port, set "
            f"another MASTER_PORT on every node. The cause: {error}"
        ) from error


@contextmanager
def _explaining_gloo_errors(world: World) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        interface = os.environ.get(network.GLOO_INTERFACE)
        chosen = f"the interface {interface}" if interface else "the address of its host name"
        raise RendezvousError(
            f"The ranks have met, but rank {world.rank} on {socket.gethostname()} could not connect to the others "
            f"through {chosen}. Unless one of them has died, set {network.GLOO_INTERFACE} to an interface that links "
            "the nodes (`ip address` lists them), and allow TCP on all ports between them. NCCL_SOCKET_IFNAME does "
            "not apply to these connections."
        ) from error
