"""What Fulmen makes of a launcher's variables and of the platform: its place, its device, warnings and refusals."""

import multiprocessing
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies.comm import launch, rendezvous
from support.nodes import (
    BARE,
    DATA,
    Regression,
    fit_and_compare,
    forget_launcher,
    free_port,
    set_variables,
    srun_variables,
)
from support.proc import needs_proc
from support.ranks import run_ranks


@pytest.fixture
def build(monkeypatch):
    """A Trainer in a process that has these variables and sees this many GPUs. It connects to nothing."""

    def build(variables, gpus=0, **options):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return L.Trainer(accelerator="cuda" if gpus else "cpu", logger=False, **options)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield build


def place(trainer):
    return trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.num_nodes, trainer.world_size


# Shells and tasks


@pytest.mark.parametrize(
    "variables",
    [
        srun_variables(0, [4], SLURM_PTY_PORT=40405, SLURM_JOB_NAME="bash"),
        srun_variables(0, [4], SLURM_STEP_ID=4294967290),
        {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 4, "ENVIRONMENT": "production"},
    ],
    ids=["srun --pty bash", "salloc", "sbatch"],
)
def test_a_shell_or_a_batch_script_is_no_launch(build, variables):
    assert build(variables).world_size == 1


@needs_proc
@pytest.mark.parametrize(("is_shell", "size"), [(True, 1), (False, 4)])
def test_with_a_terminal_the_process_group_tells_a_shell_from_a_launch(build, is_shell, size):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=is_shell) as task:
        assert build(srun_variables(0, [4], SLURM_PTY_PORT=40405, SLURM_TASK_PID=task.pid)).world_size == size


# Unequal nodes


def test_each_task_of_unequal_nodes_has_a_gpu_of_its_own(build):
    found = []
    for rank in range(8):
        gpus = 3 if rank < 6 else 2
        trainer = build(srun_variables(rank, [3, 3, 2], SLURM_STEP_TASKS_PER_NODE="3(x2),2"), gpus, num_nodes=3)
        found.append((trainer.node_rank, trainer.strategy.root_device.index))
    assert found == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (2, 0), (2, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "5 processes were launched on this node, but this one sees 4"),
        ({"devices": 4, "num_nodes": 2}, "this node runs 5 processes.*--ntasks-per-node"),
    ],
)
def test_more_tasks_than_gpus_on_a_node_are_refused(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(srun_variables(4, [5, 3]), 4, **options)


def test_hybrid_sharding_needs_equal_nodes_and_wants_them_filled_in_turn(build):
    with pytest.raises(ValueError, match=r"5 of 8 processes on 2 nodes.*device_mesh"):
        build(srun_variables(0, [5, 3]), strategy=L.strategies.FSDPStrategy(sharding_strategy="HYBRID_SHARD"))
    cyclic = srun_variables(1, [2, 2], SLURM_NODEID=1, SLURM_LOCALID=0)
    with pytest.warns(UserWarning, match="--distribution=block"):
        build(cyclic, strategy=L.strategies.FSDPStrategy(sharding_strategy="HYBRID_SHARD"))


@pytest.mark.parametrize("options", [{}, {"num_nodes": 2}, {"devices": 4, "num_nodes": 2}])
def test_a_launcher_that_tells_only_the_total(build, options):
    trainer = build({"RANK": 6, "LOCAL_RANK": 2, "WORLD_SIZE": 8}, 4, **options)
    assert (place(trainer), trainer.strategy.root_device.index) == ((6, 2, 1, 2, 8), 2)


def fit_on_unequal_nodes(launcher, strategies, port):
    rank = forget_launcher()
    node, local_rank, local_size = [(0, 0, 1), (1, 0, 2), (1, 1, 2)][rank]
    if launcher == "srun":
        set_variables(**srun_variables(rank, [1, 2]))
    else:
        set_variables(RANK=rank, LOCAL_RANK=local_rank, LOCAL_WORLD_SIZE=local_size, WORLD_SIZE=3)
        set_variables(GROUP_RANK=node, GROUP_WORLD_SIZE=2)
    set_variables(MASTER_PORT=port)
    for strategy in strategies:
        trainer = L.Trainer(strategy=strategy, max_epochs=1, num_nodes=2, **BARE)
        fit_and_compare(trainer)
    return place(trainer)


@pytest.mark.parametrize(
    ("launcher", "strategies"),
    [("srun", ["auto"]), pytest.param("torchrun", ["ddp", "zero1", "zero2", "fsdp"], marks=pytest.mark.thorough)],
)
def test_unequal_nodes_train_as_one_process_does(launcher, strategies):
    places = run_ranks(3, fit_on_unequal_nodes, launcher, strategies, free_port())
    assert places == [(0, 0, 0, 2, 3), (1, 0, 1, 2, 3), (2, 1, 1, 2, 3)]


# Warnings

TORCHRUN = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none"}
BATCH = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 2, "SLURM_JOB_NUM_NODES": 2}


@pytest.mark.parametrize(
    ("variables", "gpus", "message"),
    [
        (srun_variables(0, [4, 4]), 1, "--gpus-per-task.*--gpus-per-node=4.*--gpu-bind=none"),
        (srun_variables(0, [1, 1]), 4, "4 GPUs but 1 task.*--ntasks-per-node=4"),
        (BATCH, 0, "has 2 nodes, but this run uses only one.*srun"),
        (BATCH | TORCHRUN, 0, "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"),
    ],
    ids=["a GPU for each task", "idle GPUs", "idle nodes", "torchrun would die of SIGUSR1"],
)
def test_a_launch_that_will_disappoint_gets_a_warning(build, variables, gpus, message):
    with pytest.warns(UserWarning, match=message):
        build(variables, gpus)


@pytest.mark.parametrize(
    ("variables", "gpus", "size"),
    [
        (srun_variables(0, [4, 4]), 4, 8),
        (srun_variables(0, [1], SLURM_JOB_NUM_NODES=2), 0, 1),
        (BATCH | TORCHRUN | {"TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGUSR1"}, 2, 2),
    ],
)
def test_a_sound_launch_gets_none(build, variables, gpus, size):
    assert build(variables, gpus).world_size == size


@pytest.mark.parametrize("strategy", ["zero2_offload", "fsdp_offload"])
def test_an_offloaded_optimizer_on_torchruns_one_thread_gets_a_warning(build, monkeypatch, strategy):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    build(TORCHRUN, 2, strategy="zero2")
    with pytest.warns(UserWarning, match="OMP_NUM_THREADS=8"):
        build(TORCHRUN, 2, strategy=strategy)


# Forks, and Windows


def test_asking_whether_there_is_a_gpu_does_not_spoil_a_fork(monkeypatch):
    """As on a build with CUDA, where the driver's own count is what spoils it."""
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: pytest.fail("the driver was started"), raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert run_ranks(1, os.getenv, "PYTORCH_NVML_BASED_CUDA_CHECK") == ["1"]
    assert torch.cuda.is_available()


class StartsCuda(Regression):
    def setup(self, stage):
        torch.cuda._is_in_bad_fork = lambda: True  # what a build with CUDA finds in such a worker
        torch.cuda.init()


def fork_after_the_driver_has_started():
    forget_launcher()
    with pytest.raises(ValueError, match="Restart the notebook"):
        L.Trainer(devices=2, strategy="ddp_notebook", max_epochs=1, **BARE).fit(StartsCuda(), DataLoader(DATA))


def test_a_fork_that_cannot_use_cuda_gets_the_remedy():
    run_ranks(1, fork_after_the_driver_has_started)


def leave_work_for_the_end(fabric):
    rendezvous.before_leaving.append(Path(f"served-{fabric.global_rank}").touch)  # as a module that stays sharded does


def fork_after_a_cell_has_failed():
    forget_launcher()
    sys.last_value = KeyError("in an earlier cell")
    L.Fabric(accelerator="cpu", devices=2, strategy="ddp_notebook").launch(leave_work_for_the_end)


@pytest.mark.thorough
def test_the_error_of_an_earlier_cell_is_no_failure_of_the_workers():
    run_ranks(1, fork_after_a_cell_has_failed)
    assert sorted(os.listdir()) == ["served-0", "served-1"]


def test_a_notebook_without_fork_is_refused(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    with pytest.raises(ValueError, match=r"cannot start processes by 'fork'.*devices=1"):
        L.Trainer(devices=2, strategy="ddp_notebook", max_epochs=1, **BARE).fit(Regression(), DataLoader(DATA))


def test_offload_to_disk_without_positional_reads_is_refused(monkeypatch):
    monkeypatch.delattr(os, "preadv", raising=False)
    with pytest.raises(ValueError, match="needs Linux or macOS"):
        L.strategies.OffloadStrategy("folder")


def follow_a_parent_as_on_windows():
    import psutil  # noqa: F401 (it must see the real platform)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as starter:  # not the parent, as behind a venv's redirector
        os.environ["FULMEN_PARENT"], sys.platform = str(starter.pid), "win32"
        launch.follow_parent()
        time.sleep(0.3)
        Path("survived").touch()
    time.sleep(60)


@needs_proc
def test_on_windows_a_copy_ends_with_its_starter_and_no_sooner():
    with pytest.raises(AssertionError, match=r"Exit codes \[1\]\s*$"):
        run_ranks(1, follow_a_parent_as_on_windows)
    assert Path("survived").exists()
