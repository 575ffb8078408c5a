"""Jobs on two nodes that are cut off and start again: requeued by SLURM, or restarted by torchrun's agents."""

import importlib.util
import json
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.loops import find_last
from support import nodes
from support.nodes import (
    DATA,
    QUIET,
    Regression,
    fit_and_compare,
    forget_launcher,
    free_port,
    set_variables,
    srun_variables,
    wait_for,
)
from support.paths import ROOT
from support.proc import needs_proc
from support.ranks import run_ranks
from support.trackers import QUIET_CLIENTS, offline_wandb

pytestmark = needs_proc


@pytest.fixture
def scontrol(tmp_path):
    """A PATH with a stand-in that notes its arguments."""
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> scontrol.log\n')
    Path("scontrol").chmod(0o755)
    return f"{tmp_path}{os.pathsep}{os.environ['PATH']}"


# Requeues


def wandb_logger():
    os.environ.pop("WANDB_SERVICE", None)  # the test process's
    set_variables(**offline_wandb(Path.cwd()))
    return L.loggers.WandbLogger(name=f"started at {time.time()}")


#: By name: the package that a logger needs, and how a script makes it.
LOGGERS = {
    "none": ("torch", lambda: False),
    "csv": ("torch", lambda: L.loggers.CSVLogger(".")),
    "tensorboard": ("tensorboard", lambda: L.loggers.TensorBoardLogger(".")),
    "wandb": ("wandb", wandb_logger),
    "mlflow": ("mlflow", lambda: L.loggers.MLFlowLogger(tracking_uri="file:mlruns")),
    "comet": ("comet_ml", lambda: L.loggers.CometLogger(online=False, offline_directory="archives")),
}
#: Their nodes get a network that leads nowhere else.
ISOLATED = ("mlflow", "comet")


class TimeLimit(L.Callback):
    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step == 1:
            os.kill(os.getpid(), signal.SIGUSR1)


def run_job(logger_name, variables):
    rank = forget_launcher()
    set_variables(**srun_variables(rank, [1, 1], **variables))
    if logger_name in ISOLATED:
        nodes.enter_two_node_network(rank)
        set_variables(MASTER_ADDR="10.77.0.1", **QUIET_CLIENTS)
    trainer = L.Trainer(logger=LOGGERS[logger_name][1](), max_epochs=1, callbacks=[TimeLimit()], **QUIET)
    try:
        outcome = fit_and_compare(trainer)
    except SystemExit as exit:
        outcome = exit.code
    run = trainer.logger and trainer.logger.version
    if logger_name == "wandb":
        sys.modules["wandb"].teardown()
    return outcome, trainer.checkpoint_callback.dirpath, run


@pytest.mark.parametrize(
    "logger_name", [name if name == "csv" else pytest.param(name, marks=pytest.mark.thorough) for name in LOGGERS]
)
def test_a_requeued_job_goes_on_in_the_same_run(scontrol, logger_name):
    if importlib.util.find_spec(LOGGERS[logger_name][0]) is None:
        pytest.skip(f"needs {LOGGERS[logger_name][0]}")
    if logger_name in ISOLATED and not nodes.can_make_networks():
        pytest.skip("needs the right to make network namespaces")
    first = run_ranks(2, run_job, logger_name, {"PATH": scontrol, "MASTER_PORT": free_port()})
    assert [outcome for outcome, _, _ in first] == [128 + signal.SIGUSR1] * 2
    assert Path("scontrol.log").read_text() == "requeue 77\n"
    second = run_ranks(2, run_job, logger_name, {"SLURM_RESTART_COUNT": 1, "MASTER_PORT": free_port()})
    assert [outcome for outcome, _, _ in second] == [[2, 3]] * 2
    assert second[0][1:] == first[0][1:]


def test_a_requeued_job_that_finds_no_checkpoint_says_so(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "91")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    with pytest.warns(UserWarning, match="Job 91 was requeued.*starts from step 0.*dirpath"):
        assert fit_and_compare(L.Trainer(logger=False, max_epochs=1, **QUIET)) == [0, 1, 2, 3]


def run_script(monkeypatch, command, restarts, cut_off=False):
    """One of a job's scripts, in a folder that they share. Returns the steps that it ran."""
    monkeypatch.setenv("SLURM_JOB_ID", "92")
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.setattr(find_last, "_fits", Counter())  # as in a new process
    model = Regression()
    L.Trainer(max_epochs=1 if cut_off else 2, logger=L.loggers.CSVLogger("."), **QUIET).fit(model, DataLoader(DATA, 12))
    return model.steps


def test_each_script_of_a_requeued_job_goes_on_from_its_own_checkpoint(monkeypatch):
    run_script(monkeypatch, "train.py --fold=0", 0, cut_off=True)
    assert run_script(monkeypatch, "train.py --fold=0", 1) == [2, 3]
    with pytest.warns(UserWarning, match="no checkpoint of its own"):
        assert run_script(monkeypatch, "train.py --fold=1", 1, cut_off=True) == [0, 1]
    assert [run_script(monkeypatch, f"train.py --fold={fold}", 2) for fold in (0, 1)] == [[], [2, 3]]


def test_a_command_with_the_time_in_it_goes_on_with_a_warning(monkeypatch):
    run_script(monkeypatch, "train.py --note=monday", 0, cut_off=True)
    with pytest.warns(UserWarning, match="under another command line"):
        assert run_script(monkeypatch, "train.py --note=tuesday", 1) == [2, 3]


# torchrun's agents

SCRIPT = """
import json, os, signal, sys, time
from pathlib import Path
sys.path.append(sys.argv[1])
import fulmen as L
from support.nodes import QUIET, Regression, fit_and_compare, wait_for


class Model(Regression):
    def training_step(self, batch, batch_idx):
        if self.global_step == 2 and not Path("cut-off").exists():
            self.trainer.strategy.barrier()
            if self.global_rank == 0:
                Path("cut-off").touch()
            if sys.argv[2] == "waits":
                wait_for(f"signalled-{os.getpid()}")
            elif self.global_rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            else:  # Its agent restarts it because the other one has come back, and does not count that.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                time.sleep(600)
        return super().training_step(batch, batch_idx)


signal.signal(signal.SIGUSR1, lambda *_: Path(f"signalled-{os.getpid()}").touch())
checkpoint = L.callbacks.ModelCheckpoint("run", every_n_train_steps=1, save_last=True)
trainer = L.Trainer(max_epochs=1, logger=False, callbacks=[checkpoint], **QUIET)
steps = fit_and_compare(trainer, Model(), ckpt_path="last")
Path(f"rank-{trainer.global_rank}.json").write_text(json.dumps([os.environ["TORCHELASTIC_RESTART_COUNT"], steps]))
"""


def torchrun(*options, mode):
    Path("script.py").write_text(SCRIPT)
    return ["-m", "torch.distributed.run", *options, "script.py", str(ROOT / "tests"), mode]


@pytest.mark.thorough
def test_two_agents_restart_a_run_although_only_one_counts_the_restart(start):
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    command = torchrun("--nnodes=2", "--max-restarts=1", *meeting, mode="dies")
    for agent in [start(*command), start(*command)]:
        agent.finish()
    reports = [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2)]
    assert sorted(reports) == [["0", [2, 3]], ["1", [2, 3]]]


@pytest.mark.thorough
def test_torchrun_under_srun_saves_and_requeues_with_the_options_that_the_warning_names(start, scontrol):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = torchrun(*options, "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1", mode="waits")
    agent = start(*command, PATH=scontrol, TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110, **srun_variables(0, [1]))
    wait_for("cut-off", 150)
    agent.process.send_signal(signal.SIGUSR1)  # SLURM may signal only the task, and not its children.
    assert "would die of the signal" not in agent.finish(succeeds=False)
    assert Path("scontrol.log").read_text() == "requeue 77\n"
    assert L.load_checkpoint("run/last.ckpt")["global_step"] == 3
