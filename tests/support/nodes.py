"""Ranks of `run_ranks` as the tasks of a cluster: with a launcher's variables, and on a network of their own."""

import ctypes
import os
import socket
import subprocess
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
BARE = {**QUIET, "logger": False, "enable_checkpointing": False}
_generator = torch.Generator().manual_seed(0)
DATA = TensorDataset(torch.randn(24, 3, generator=_generator), torch.randn(24, 1, generator=_generator))
_NEW_USERS, _NEW_NETWORK_AND_HOST_NAME = 0x10000000, 0x40000000 | 0x04000000


class Regression(L.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(3, 1)
        self.steps = []

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.steps.append(self.global_step)
        self.log("step_number", float(self.global_step))
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def fit_and_compare(trainer, model=None, **options):
    """One epoch of four updates, which must give the weights of a plain loop. Returns the steps that ran."""
    model, expected = model or Regression(), Regression()
    trainer.fit(model, DataLoader(DATA, 6 // trainer.world_size), **options)
    optimizer = expected.configure_optimizers()
    for batch in DataLoader(DATA, 6):
        optimizer.zero_grad()
        expected.loss(batch).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    return model.steps


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(path, seconds=100):
    deadline = time.monotonic() + seconds
    while not Path(path).exists():
        assert time.monotonic() < deadline, f"{path} did not appear."
        time.sleep(0.02)


def forget_launcher():
    """Take back what `run_ranks` has set. Returns the rank."""
    for name in ("LOCAL_RANK", "WORLD_SIZE", "FULMEN_STORE", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.pop(name, None)
    return int(os.environ.pop("RANK"))


def set_variables(**variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


def srun_variables(rank, tasks_by_node, **more):
    """What srun gives a task, when it fills one node after another."""
    places = [(node, local) for node, tasks in enumerate(tasks_by_node) for local in range(tasks)]
    return {
        "SLURM_JOB_ID": 77,
        "SLURM_STEP_ID": 0,
        "SLURM_NTASKS": len(places),
        "SLURM_STEP_NUM_TASKS": len(places),
        "SLURM_STEP_NUM_NODES": len(tasks_by_node),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, tasks_by_node)),
        "SLURM_STEP_NODELIST": f"127.0.0.[1-{len(tasks_by_node)}]",
        "SLURM_PROCID": rank,
        "SLURM_NODEID": places[rank][0],
        "SLURM_LOCALID": places[rank][1],
        **more,
    }


def can_make_networks():
    try:
        command = ["unshare", "-rnu", "ip", "link", "add", "one", "type", "veth", "peer", "name", "other"]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    except FileNotFoundError:
        return False


def enter_two_node_network(node):
    """Move this process to a machine of its own, whose name resolves to loopback, as on Debian.

    `fabric` links the two, as 10.77.0.1 and 10.77.0.2. `island` leads nowhere.
    """
    libc, user, group = ctypes.CDLL(None), os.geteuid(), os.getegid()
    if node == 0:  # In a user namespace that both share, they may set up networks without being root.
        assert libc.unshare(_NEW_USERS | _NEW_NETWORK_AND_HOST_NAME) == 0
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
        Path("pid.new").write_text(str(os.getpid()))
        Path("pid.new").rename("pid")
        wait_for("linked")
        for name in ("pid", "linked"):
            Path(name).unlink()
    else:
        wait_for("pid")
        first = Path("pid").read_text()
        with open(f"/proc/{first}/ns/user") as users:
            assert libc.setns(users.fileno(), _NEW_USERS) == 0
        assert libc.unshare(_NEW_NETWORK_AND_HOST_NAME) == 0
        _ip(f"link add fabric type veth peer name fabric netns {first}")
        Path("linked").touch()
    socket.sethostname(f"127.0.1.{node + 1}")
    _ip(
        "link add island type veth peer name shore",
        f"address add 10.{88 + node}.0.1/24 dev island",
        f"address add 10.77.0.{node + 1}/24 dev fabric",
        *(f"link set {name} up" for name in ("lo", "island", "shore", "fabric")),
    )


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True, timeout=60)
