"""Cluster environments, on real processes that meet on loopback with nothing but what the plugin tells them."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.plugins.environments import (
    ClusterEnvironment,
    KubeflowEnvironment,
    LightningEnvironment,
    LSFEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from support import nodes
from support.ranks import run_ranks


class Scheduler(ClusterEnvironment):
    """It numbers the processes backwards."""

    creates_processes_externally, main_address, main_port = True, "127.0.0.1", 0
    is_torn_down = False

    def __init__(self, task, port):
        self.task, self.main_port = task, port

    def world_size(self):
        return 2

    def global_rank(self):
        return 1 - self.task

    local_rank = global_rank

    def node_rank(self):
        return 0

    def teardown(self):
        self.is_torn_down = True


def own_class(task, port):
    return {"strategy": L.strategies.DDPStrategy(cluster_environment=Scheduler(task, port))}


def kubeflow(task, port):
    nodes.set_variables(RANK=task, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    return {"plugins": KubeflowEnvironment(), "devices": 1, "num_nodes": 2}


def lsf(task, port):
    Path(f"hosts{task}").write_text("launcher\n" + 2 * f"{socket.gethostname()}\n")
    nodes.set_variables(LSB_DJOB_RANKFILE=f"hosts{task}", LSB_JOBID=1, MASTER_PORT=port)
    nodes.set_variables(JSM_NAMESPACE_SIZE=2, JSM_NAMESPACE_RANK=task, JSM_NAMESPACE_LOCAL_RANK=task)
    return {"plugins": LSFEnvironment(), "strategy": "zero2"}


def slurm(task, port):
    nodes.set_variables(**nodes.srun_variables(task, [2], MASTER_PORT=port))
    return {"plugins": [SLURMEnvironment(auto_requeue=False)], "strategy": "fsdp"}


def torchrun(task, port):
    nodes.set_variables(RANK=task, LOCAL_RANK=task, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    return {"plugins": TorchElasticEnvironment()}


def local_rank_alone(task, port):
    nodes.set_variables(LOCAL_RANK=task, MASTER_PORT=port)
    return {"plugins": LightningEnvironment(), "devices": 2}


def train(launcher, port):
    trainer = L.Trainer(max_epochs=1, **nodes.BARE, **launcher(nodes.forget_launcher(), port))
    assert L.utilities.rank_zero_only.rank == trainer.global_rank
    nodes.fit_and_compare(trainer)
    assert getattr(trainer.strategy.cluster_environment, "is_torn_down", True)
    return trainer.global_rank, trainer.world_size


THOROUGH = [
    pytest.param(case, marks=pytest.mark.thorough) for case in (kubeflow, lsf, slurm, torchrun, local_rank_alone)
]


@pytest.mark.parametrize("launcher", [own_class, *THOROUGH])
def test_the_ranks_meet_as_the_plugin_says(launcher):
    ranks = [1, 0] if launcher is own_class else [0, 1]
    assert run_ranks(2, train, launcher, nodes.free_port()) == [(rank, 2) for rank in ranks]


def train_alone():
    nodes.set_variables(**nodes.srun_variables(1, [2]))
    nodes.forget_launcher()
    trainer = L.Trainer(max_epochs=1, plugins=LightningEnvironment(), **nodes.BARE)
    nodes.fit_and_compare(trainer)
    return trainer.world_size, trainer.is_global_zero


def test_lightnings_environment_passes_over_slurm():
    assert run_ranks(1, train_alone) == [(1, True)]


def get_signal(arguments, number):
    class Signalled(nodes.Regression):
        def on_train_batch_end(self, *args):
            os.kill(os.getpid(), number)

    nodes.forget_launcher()
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)
    nodes.set_variables(SLURM_JOB_ID=77, PATH=os.getcwd())
    trainer = L.Trainer(max_epochs=1, logger=False, plugins=SLURMEnvironment(**arguments), **nodes.QUIET)
    with pytest.raises(SystemExit) as ended:
        trainer.fit(Signalled(), DataLoader(nodes.DATA, 6))
    return ended.value.code, L.load_checkpoint(ended.value.path)["global_step"]


@pytest.mark.parametrize(
    ("arguments", "number", "requeues"),
    [
        ({"requeue_signal": signal.SIGUSR2}, signal.SIGUSR2, True),
        ({"requeue_signal": signal.SIGUSR2}, signal.SIGUSR1, False),
        ({"auto_requeue": False}, signal.SIGUSR1, False),
    ],
)
def test_slurm_requeues_on_the_chosen_signal_only(arguments, number, requeues):
    assert run_ranks(1, get_signal, arguments, number) == [(128 + number, 1)]
    assert [path.read_text() for path in Path().glob("requeued")] == ["requeue 77\n"] * requeues


def test_a_launch_that_does_not_fit_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="KubeflowEnvironment needs WORLD_SIZE"):
        L.Trainer(plugins=KubeflowEnvironment(), **nodes.BARE)
    with pytest.raises(ValueError, match="2 processes are running"):
        L.Trainer(plugins=Scheduler(1, 1), devices=3, **nodes.BARE)


def sum_under_fabric(port):
    fabric = L.Fabric(accelerator="cpu", plugins=Scheduler(nodes.forget_launcher(), port))
    fabric.launch()
    return fabric.global_rank, fabric.all_reduce(fabric.global_rank + 1, reduce_op="sum")


@pytest.mark.thorough
def test_fabric_meets_as_the_plugin_says():
    assert run_ranks(2, sum_under_fabric, nodes.free_port()) == [(1, 3), (0, 3)]


UNDER_MPI = """
import fulmen as L
from fulmen.plugins.environments import MPIEnvironment
from support import nodes

trainer = L.Trainer(max_epochs=1, plugins=MPIEnvironment(), **nodes.BARE)
nodes.fit_and_compare(trainer)
print(f"rank {trainer.global_rank} of {trainer.world_size}")
"""
PATH = os.pathsep.join([str(Path(nodes.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])


@pytest.mark.thorough
def test_under_mpiexec():
    """It needs `pip install mpi4py mpich`. mpiexec listens on every interface, so it gets a network of its own."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not (mpiexec.exists() and nodes.can_make_networks()):
        pytest.skip("needs mpich and a network namespace")
    script = 'ip link set lo up && hostname localhost && exec "$@"'
    command = ["unshare", "-rnu", "sh", "-c", script, "sh", mpiexec, "-n", "2", sys.executable, "-c", UNDER_MPI]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": PATH}, capture_output=True, text=True, timeout=200)
    assert sorted(re.findall(r"rank \d of 2", done.stdout)) == ["rank 0 of 2", "rank 1 of 2"], done.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_fulmen_starts_the_processes_where_no_launcher_has(start, strategy):
    Path("train.py").write_text(
        f"""
import fulmen as L
from fulmen.plugins.environments import SLURMEnvironment
from support import nodes

if __name__ == "__main__":
    trainer = L.Trainer(max_epochs=1, devices=2, strategy={strategy!r}, plugins=SLURMEnvironment(), **nodes.BARE)
    nodes.fit_and_compare(trainer)
    print("ranks:", trainer.world_size)
"""
    )
    assert "ranks: 2" in start("train.py", PYTHONPATH=PATH).finish()
