"""Signals and stuck ranks: the run saves and leaves, or ends with its cause."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from support.jobs import QUICK_IMPORTS
from support.matrix import Setup, assert_close, setups
from support.paths import ROOT
from support.proc import needs_proc
from support.ranks import RankFailure, run_ranks
from support.resuming import assert_identical, train

pytestmark = needs_proc
ONE = Setup("auto", 1)


class Signals(L.Callback):
    """The last rank alone gets the signal, in this hook at this step."""

    def __init__(self, number, hook, step):
        def send(trainer, *args):
            if trainer.global_step == step and trainer.global_rank == trainer.world_size - 1:
                os.kill(os.getpid(), number)

        setattr(self, hook, send)


def interrupt_and_restart(setup):
    unbroken, steps = train(setup, accumulate_grad_batches=2), []
    before = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    for number, hook, step in (
        (signal.SIGTERM, "on_before_backward", 2),
        (signal.SIGUSR1, "on_validation_start", 4),
        (signal.SIGINT, "on_train_end", 6),
    ):
        options = {"default_root_dir": number.name, "accumulate_grad_batches": 2}
        with pytest.raises(SystemExit) as caught:
            train(setup, "last", callbacks=[Signals(number, hook, step)], **options)
        assert caught.value.code == 128 + number
        steps.append(L.load_checkpoint(f"{number.name}/rows/version_0/checkpoints/interrupted.ckpt")["global_step"])
        assert_identical(train(setup, "last", seed=1, **options), unbroken, number.name)
    assert before == [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    return steps


@setups(1, 2)
def test_a_signal_on_one_rank_makes_all_finish_the_step_save_and_leave(setup):
    assert setup.run(interrupt_and_restart) == [[3, 4, 6]] * setup.world


def test_a_signal_updates_last_ckpt_and_reaches_the_programs_own_handler():
    calls = []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append("handler"))
    callbacks = [Signals(signal.SIGTERM, "on_before_backward", 4), ModelCheckpoint("run", save_last=True)]
    try:
        with pytest.raises(SystemExit):
            train(ONE, callbacks=callbacks, save_in_background=True)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (calls, L.load_checkpoint("run/last.ckpt")["global_step"]) == (["handler"], 5)


@pytest.mark.parametrize(("number", "requeues"), [(signal.SIGUSR1, True), (signal.SIGTERM, False)])
def test_slurm_requeues_on_sigusr1_and_the_job_goes_on_by_itself(monkeypatch, tmp_path, number, requeues):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> scontrol.log\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with pytest.raises(SystemExit):
        train(ONE, callbacks=[Signals(number, "on_before_backward", 3), ModelCheckpoint("run")])
    assert Path("scontrol.log").read_text() == "requeue 77\n" if requeues else not Path("scontrol.log").exists()

    monkeypatch.setenv("SLURM_JOB_ID", "78")  # another job writes newer checkpoints to the same folder
    unbroken = train(ONE, callbacks=[ModelCheckpoint("run")])
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    resumed = train(ONE, seed=1, callbacks=[ModelCheckpoint("run")])
    assert resumed["rows"][0]["step"] == 4
    assert_identical(resumed, unbroken)


class Sticks(L.Callback):
    def __init__(self, hook):
        setattr(self, hook, self.wait_for_a_lock)

    def wait_for_a_lock(self, trainer, *args):
        if trainer.global_step == 1 and trainer.global_rank == trainer.world_size - 1:
            time.sleep(600)


def get_stuck(setup, hook):
    os.dup2(os.open("output.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    train(setup)  # whatever is imported on first use is imported without a limit
    train(setup, callbacks=[Sticks(hook)], timeout=2)


@pytest.mark.parametrize(
    ("setup", "hook"),
    [(ONE, "on_train_batch_start"), (Setup("ddp", 3), "on_before_backward"), (Setup("fsdp", 2), "on_train_batch_end")],
    ids=str,
)
def test_a_stuck_rank_is_named_with_its_stack(setup, hook):
    with pytest.raises(RankFailure, match="Exit codes"):
        run_ranks(setup.world, get_stuck, setup, hook)
    output = Path("output.txt").read_text()
    assert output.count("is stuck") == 1
    assert f"Rank {setup.world - 1} is stuck here" in output
    assert "in wait_for_a_lock" in output


# Real scripts

SCRIPT = """
import os, signal, sys, time
from pathlib import Path
import torch
from torch.utils.data import DataLoader
import fulmen as L

mode = sys.argv[1]


class Model(L.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(3, 1))

    def training_step(self, batch, batch_idx):
        is_due = self.global_step == 5 and self.global_rank == self.trainer.world_size - 1
        if is_due and mode == "crash" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        if is_due and mode == "suspend":
            os.kill(os.getpid(), signal.SIGSTOP)
        if is_due and mode in ("wait", "fork", "stuck"):
            Path("waiting").touch()
            while not Path("go").exists():
                time.sleep(0.02)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def fit(folder):
    L.seed_everything(0)
    loader = DataLoader(torch.randn(40, 3), 2, shuffle=True, num_workers=1, multiprocessing_context="fork")
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp_fork" if mode == "fork" else "ddp",
        max_epochs=1,
        logger=False,
        timeout=8 if mode == "suspend" else None,
        callbacks=[L.callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)],
    )
    trainer.fit(Model(), loader, ckpt_path="last")


fit("run")
mode = "unbroken"
fit("unbroken")
"""


def waiting_job(start, mode):
    Path("script.py").write_text(QUICK_IMPORTS + SCRIPT)
    job, deadline = start("script.py", mode), time.monotonic() + 120
    while not Path("waiting").exists():
        assert time.monotonic() < deadline and job.process.poll() is None, job.log.read_text()
        time.sleep(0.05)
    return job


@pytest.mark.parametrize(("mode", "number"), [("wait", signal.SIGTERM), ("fork", signal.SIGINT)])
def test_a_signal_to_every_process_and_loader_worker_ends_in_good_order(start, mode, number):
    job = waiting_job(start, mode)
    os.killpg(job.process.pid, number)
    time.sleep(0.5)
    Path("go").touch()
    output = job.finish(succeeds=False)
    assert (job.process.returncode, "Traceback" in output) == (128 + number, False), output
    assert L.load_checkpoint("run/last.ckpt")["global_step"] == 6


def test_a_second_ctrl_c_ends_at_once(start):
    job = waiting_job(start, "stuck")
    for _ in range(2):
        os.killpg(job.process.pid, signal.SIGINT)
        time.sleep(1)
    job.finish(succeeds=False)
    assert L.load_checkpoint("run/last.ckpt")["global_step"] == 4


@pytest.mark.thorough
def test_a_suspended_rank_is_named_and_ended(start):
    Path("script.py").write_text(QUICK_IMPORTS + SCRIPT)
    assert "Rank 1 is stuck and does not answer" in start("script.py", "suspend").finish(succeeds=False)


def test_torchrun_restarts_the_run_from_its_last_checkpoint(start):
    Path("script.py").write_text(QUICK_IMPORTS + SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    output = start(*torchrun, f"--master-port={port}", "script.py", "crash").finish()
    assert "Loading" in output
    resumed, unbroken = (L.load_checkpoint(f"{folder}/last.ckpt")["state_dict"] for folder in ("run", "unbroken"))
    assert_close(resumed, unbroken, tolerance=0)


@pytest.mark.thorough
def test_a_short_soak(start):
    soak = ROOT / "benchmarks" / "soak.py"
    assert start(str(soak), "--kills", "4").finish().count("bit-identical") == 2
