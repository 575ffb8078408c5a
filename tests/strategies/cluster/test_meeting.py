"""How the ranks of several nodes find each other, and how they leave."""

import os
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies.comm import handshake, rendezvous
from support import nodes
from support.nodes import BARE, DATA, Regression, fit_and_compare, forget_launcher, free_port, set_variables, wait_for
from support.ranks import run_ranks
from support.simulated_device import register


@pytest.fixture(scope="module")
def networks():
    if not nodes.can_make_networks():
        pytest.skip("needs the right to make network namespaces")


def one_rank_a_node(rank, address, port, **more):
    set_variables(RANK=rank, WORLD_SIZE=2, LOCAL_RANK=0, LOCAL_WORLD_SIZE=1)
    set_variables(MASTER_ADDR=address, MASTER_PORT=port, **more)


# Interfaces


def fit_on_two_machines(address_on_first):
    node = forget_launcher()
    nodes.enter_two_node_network(node)
    one_rank_a_node(node, "10.77.0.1" if node else address_on_first, 29500)
    fit_and_compare(L.Trainer(max_epochs=1, **BARE))
    return os.environ["GLOO_SOCKET_IFNAME"], os.environ.get("NCCL_SOCKET_IFNAME")


@pytest.mark.parametrize("address_on_first", [pytest.param("10.77.0.1", marks=pytest.mark.thorough), "localhost"])
def test_nodes_whose_names_resolve_to_loopback_use_the_link_between_them(networks, address_on_first):
    assert run_ranks(2, fit_on_two_machines, address_on_first) == [("fabric", None)] * 2


def connect_through_a_dead_end():
    node = forget_launcher()
    nodes.enter_two_node_network(node)
    one_rank_a_node(node, "10.77.0.1", 29500, GLOO_SOCKET_IFNAME="island")
    L.Trainer(**BARE).strategy.connect()


@pytest.mark.thorough
def test_an_interface_that_leads_nowhere_is_named(networks):
    with pytest.raises(AssertionError, match=r"RendezvousError: .*interface island.*set GLOO_SOCKET_IFNAME"):
        run_ranks(2, connect_through_a_dead_end)


# Restarts, and ranks that do not come


def join_through_the_agents_store(port, restarts, late_rank):
    rank = forget_launcher()
    one_rank_a_node(rank, "127.0.0.1", port, TORCHELASTIC_USE_AGENT_STORE=True)
    set_variables(TORCHELASTIC_RESTART_COUNT=restarts[rank])
    time.sleep(0.3 * (rank == late_rank))  # The other one finds only what an earlier start has left.
    strategy = L.Trainer(**BARE).strategy
    strategy.connect()
    return strategy.broadcast(rank + 5)


def test_ranks_meet_again_in_a_used_store_whatever_their_agents_have_counted():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    for restarts, late_rank in [((0, 0), None), ((1, 0), 0), ((1, 0), 1)]:
        assert run_ranks(2, join_through_the_agents_store, port, restarts, late_rank, timeout=60) == [5, 5]
    del store


def come_late(port, late_rank):
    rank = forget_launcher()
    one_rank_a_node(rank, "127.0.0.1", port)
    handshake.NOTICE_SECONDS = 0.3
    sys.stderr = Path(f"output-{rank}").open("w")  # noqa: SIM115
    if rank == late_rank:
        wait_for(f"output-{1 - rank}")
        while not Path(f"output-{1 - rank}").read_text():
            time.sleep(0.02)
    strategy = L.Trainer(**BARE).strategy
    strategy.connect()
    strategy.barrier()


@pytest.mark.parametrize("late_rank", [pytest.param(0, marks=pytest.mark.thorough), 1])
def test_a_rank_says_for_whom_and_where_it_waits(late_rank):
    port = free_port()
    run_ranks(2, come_late, port, late_rank)
    said = Path(f"output-{1 - late_rank}").read_text()
    assert f"waiting for 2 ranks to meet at 127.0.0.1:{port}" in said
    assert "Other machines cannot reach 127.0.0.1" in said
    assert ("Missing: 1." in said) == (late_rank == 1)


def test_a_wait_ends_with_the_ranks_that_are_missing():
    world = L.strategies.comm.cluster.World(size=3, local_size=3)
    with pytest.raises(RuntimeError, match=r"did not meet in time.*Missing: 1, 2\."):
        handshake.Handshake(world, timedelta(seconds=0.05)).meet(dist.HashStore())


def listen_on(port):
    one_rank_a_node(forget_launcher(), "127.0.0.1", port)
    with pytest.raises(RuntimeError, match=f"127.0.0.1:{port}.*another MASTER_PORT"):
        L.Trainer(**BARE).strategy.connect()


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other_job:
        run_ranks(1, listen_on, other_job.getsockname()[1])


# A GPU host's process group, as far as a CPU can stand in for it


class GathersObjects(Regression):
    def validation_step(self, batch, batch_idx):
        dist.barrier()
        dist.all_gather_object([None, None], batch_idx)
        self.log("loss", self.loss(batch))


def validate_with_nccl_as_the_default_backend():
    rank, store = int(os.environ["RANK"]), dist.FileStore("own-store", 2)
    set_variables(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("cpu:gloo", store=store, rank=rank, world_size=2)
    idle, nccl = dist.ProcessGroupGloo(dist.PrefixStore("idle", store), rank, 2), dist.ProcessGroup.BackendType.NCCL
    dist.group.WORLD._register_backend(torch.device("cuda"), nccl, idle)
    dist.group.WORLD._set_default_backend(nccl)
    return L.Trainer(**BARE).validate(GathersObjects(), DataLoader(DATA, 5), verbose=False)[0]["loss"]


def test_objects_and_barriers_count_as_communication_beside_nccl():
    expected = pytest.approx(Regression().loss(DATA[:]).item())
    assert run_ranks(2, validate_with_nccl_as_the_default_backend, timeout=60) == [expected] * 2


def leave_with_a_shutdown_that_waits_for_all(how):
    strategy = L.Trainer(**BARE).strategy
    strategy.connect()
    rank, destroy = strategy.global_rank, dist.destroy_process_group

    def destroy_as_nccl_does():
        Path(f"shutting-down-{rank}").touch()
        wait_for(f"shutting-down-{1 - rank}", 20)
        destroy()

    dist.destroy_process_group, torch.cuda.is_initialized = destroy_as_nccl_does, lambda: True
    rendezvous.LEAVING_SECONDS = 0.2 if how == "exits" else 600
    if rank == 1 and how == "raises":
        sys.last_value = KeyError("between two runs")
    if rank == 0 and how != "finishes":
        wait_for("left")
        rendezvous.LEAVING_SECONDS = 0.2
    rendezvous.leave()
    Path("left").touch()
    return Path(f"shutting-down-{rank}").exists()


@pytest.mark.parametrize("how", ["raises", "exits", "finishes"])
def test_nccl_is_shut_down_only_if_all_ranks_are_leaving(how):
    assert run_ranks(2, leave_with_a_shutdown_that_waits_for_all, how) == [how == "finishes"] * 2


def connect_as_on_a_gpu(uuids):
    class Properties:
        uuid = uuids[int(os.environ["RANK"])]

    torch.cuda.set_device, torch.cuda.get_device_properties = lambda device: None, lambda device: Properties
    torch.cuda.device_count = lambda: 2
    try:
        L.Trainer(accelerator="cuda", logger=False).strategy.connect()
    except ValueError as error:
        return str(error)


@pytest.mark.skipif(dist.is_nccl_available(), reason="the GPUs are pretended")
def test_two_ranks_on_one_gpu_are_refused():
    assert run_ranks(2, connect_as_on_a_gpu, ["a", "b"]) == [None, None]
    for error in run_ranks(2, connect_as_on_a_gpu, ["a", "a"]):
        assert "ranks [0, 1]" in error and "--gpus-per-node" in error


# A backward pass on a device's thread


def get_stuck_in_backward_on_a_device():
    os.dup2(os.open("output.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    strategy = L.Trainer(**BARE).strategy
    strategy.connect()
    weight, world = torch.ones(2, device=register(), requires_grad=True), strategy.mesh.world

    def wait_for_a_lock(gradient):
        assert threading.current_thread() is not threading.main_thread()
        time.sleep(600 * world.rank)
        world.gather(None, "a hook")

    (weight * 2).sum().backward()  # whatever is imported on first use is imported without a limit
    weight.register_hook(wait_for_a_lock)
    strategy.barrier()
    with L.strategies.comm.watchdog.watching(world, 1):
        (weight * 2).sum().backward()


def test_the_watchdog_sees_the_thread_that_runs_a_devices_backward_pass():
    with pytest.raises(AssertionError, match="Exit codes"):
        run_ranks(2, get_stuck_in_backward_on_a_device)
    output = Path("output.txt").read_text()
    assert output.count("is stuck") == 1, output
    assert "Rank 1 is stuck here" in output and "in wait_for_a_lock" in output
