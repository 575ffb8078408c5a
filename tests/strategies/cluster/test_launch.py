"""Real scripts in real processes: how they start, find each other on loopback, and end when one of them fails."""

import json
import os
import re
import socket
import time
from pathlib import Path

import pytest

import fulmen as L
from fulmen.strategies.comm.cluster import first_host, launched_world
from support.jobs import QUICK_IMPORTS
from support.proc import needs_proc
from support.ranks import run_ranks

pytestmark = needs_proc

#: The start of every script. `check` trains and evaluates, and compares with a plain loop on whole batches.
COMMON = """
import json, os, signal, sys, time
from pathlib import Path
import torch
from torch.utils.data import DataLoader, TensorDataset
import fulmen as L

QUIET = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
BARE = dict(QUIET, logger=False, enable_checkpointing=False)
generator = torch.Generator().manual_seed(0)
DATA = TensorDataset(torch.randn(24, 3, generator=generator), torch.randn(24, 1, generator=generator))


class Model(L.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(3, 1)

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        torch.ones(500, 500).exp() @ torch.ones(500, 500)  # large enough for the thread pool
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self.layer(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def plain_loop(epochs):
    model = Model()
    optimizer = model.configure_optimizers()
    for batch in list(DataLoader(DATA, 12)) * epochs:
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
    return model


def check(trainer, model, epochs=1):
    loader, expected = DataLoader(DATA, 12 // trainer.world_size), plain_loop(epochs)
    trainer.fit(model, loader, loader)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    torch.testing.assert_close(trainer.callback_metrics["val_loss"], expected.loss(DATA[:]))
    assert trainer.global_step == 2 * epochs


def check_evaluation(trainer, model):
    [metrics] = trainer.validate(model, DataLoader(DATA, 5), verbose=False)
    assert abs(metrics["val_loss"] - model.loss(DATA[:]).item()) < 1e-5
    torch.testing.assert_close(torch.cat(trainer.predict(model, DataLoader(DATA, 5))), model.layer(DATA[:][0]))


def listening_addresses():
    own = {os.path.realpath(path).rpartition("/")[2] for path in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def report(trainer, **more):
    place = [trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.world_size]
    facts = dict(place=place, listens=listening_addresses(), threads=torch.get_num_threads(), **more)
    Path(os.environ["REPORTS"], f"rank-{trainer.global_rank}.json").write_text(json.dumps(facts))
"""
#: 127.0.0.1 and ::1, as /proc/net writes them.
LOOPBACK = {"0100007F", "00000000000000000000000001000000"}
TWO_NODES = [[0, 0, 0, 2], [1, 0, 1, 2]]
TWO_DEVICES = [[0, 0, 0, 2], [1, 1, 0, 2]]


def write(body, path="script.py", before=""):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(before + QUICK_IMPORTS + COMMON + body)
    return path


def reports(places):
    found = [json.loads(path.read_text()) for path in sorted(Path().glob("rank-*.json"))]
    assert [report["place"] for report in found] == places
    for report in found:
        assert report["listens"] and set(report["listens"]) <= LOOPBACK
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


# Processes that Fulmen starts


def test_a_script_starts_its_own_processes(start):
    body = """
model, trainer = Model(), L.Trainer(devices=2, max_epochs=1, **QUIET)
check(trainer, model)
check_evaluation(trainer, model)
assert Path(trainer.checkpoint_callback.best_model_path).exists()
check(L.Trainer(devices=1, max_epochs=1, **BARE), Model())
second = L.Trainer(devices=2, strategy="ddp", max_epochs=2, **QUIET)
check(second, Model(), epochs=2)
variables = [os.environ[name] for name in ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT")]
report(second, arguments=sys.argv[1:], folder=Path.cwd().name, variables=variables)
"""
    script = write(body, "my project/my script.py", before="import os\nos.chdir('my project')\n")
    output = start(script, "--name", "two words", OMP_NUM_THREADS=None).finish()
    for report in reports(TWO_DEVICES):
        assert (report["arguments"], report["folder"]) == (["--name", "two words"], "my project")
        assert 1 <= report["threads"] <= max(1, len(os.sched_getaffinity(0)) // 2)
    first, second = (report["variables"] for report in reports(TWO_DEVICES))
    assert first == second and first[:2] == ["0", "127.0.0.1"] and int(first[2]) > 0
    assert sorted(os.listdir("my project/lightning_logs")) == ["version_0", "version_1"]
    assert "Traceback" not in output
    assert not list(Path().glob("fulmen-*"))


@pytest.mark.thorough
def test_a_package_run_with_dash_m_inside_an_sbatch_script(start):
    body = """
from . import helper
os.chdir("package")
trainer = L.Trainer(devices=2, max_epochs=1, **BARE)
check(trainer, Model())
report(trainer)
"""
    write(body, "package/__main__.py")
    Path("package/helper.py").touch()
    start("-m", "package", ENVIRONMENT="BATCH", SLURM_JOB_ID=7, SLURM_PROCID=0, SLURM_NTASKS=4).finish()
    reports(TWO_DEVICES)


IN_WORKERS = """
def check_workers(**options):
    model = Model()
    best = L.callbacks.ModelCheckpoint(monitor="val_loss")
    trainer = L.Trainer(devices=2, max_epochs=1, callbacks=[best, Reporter()], **QUIET, **options)
    check(trainer, model)
    torch.testing.assert_close(Model.load_from_checkpoint(best.best_model_path).state_dict(), model.state_dict())
    assert best.best_model_score == trainer.callback_metrics["val_loss"]
    assert Path(best.best_model_path).is_relative_to(trainer.log_dir)
    trainer.save_checkpoint("saved.ckpt")
    saved = L.load_checkpoint("saved.ckpt")
    assert (saved["global_step"], len(saved["optimizer_states"])) == (2, 1)
    return trainer, model


class Reporter(L.Callback):
    def on_train_end(self, trainer, pl_module):
        report(trainer)
"""


def test_a_notebook_forks_workers_and_gets_the_outcome_back(start):
    cells = [
        COMMON + IN_WORKERS,
        "torch.set_num_threads(2)",
        "(torch.ones(900, 900, requires_grad=True).exp() @ torch.ones(900, 9)).sum().backward()",
        "trainer, model = check_workers()",
        "check_evaluation(trainer, model)",
        """
class Broken(Model):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1:
            self.fail()
        return self.loss(batch)

for fail, expected in [
    (lambda self: {}["missing"], ["Rank 1 failed", "in training_step", "self.fail()", "KeyError: 'missing'"]),
    (lambda self: sys.exit(0), ["Rank 1 failed", "SystemExit"]),
    (lambda self: os.kill(os.getpid(), signal.SIGKILL), ["Rank 1 was killed by signal 9"]),
]:
    Broken.fail = fail
    try:
        L.Trainer(devices=2, max_epochs=1, **BARE).fit(Broken(), DataLoader(DATA, 6))
    except RuntimeError as error:
        assert all(part in str(error) for part in expected), error
    else:
        raise AssertionError("fit hid the failure")
""",
        "trainer.max_epochs = 2\ncheck(trainer, model, epochs=2)",
        "check_workers(strategy='zero2')",
        "fsdp = L.strategies.FSDPStrategy(auto_wrap_policy={torch.nn.Linear}, start_method='fork')",
        "import torch.distributed.fsdp\ncheck_evaluation(*check_workers(strategy=fsdp))",
        "check(L.Trainer(max_epochs=1, **BARE), Model())\nassert 'RANK' not in os.environ",
    ]
    Path("notebook.py").write_text(
        "from IPython.core.interactiveshell import InteractiveShell\n"
        "shell = InteractiveShell.instance()\n"
        f"for cell in {cells!r}:\n"
        "    shell.run_cell(cell, store_history=True).raise_error()\n"
    )
    start("notebook.py", IPYTHONDIR=Path("ipython").absolute(), OMP_NUM_THREADS=2).finish()
    assert [report["threads"] for report in reports(TWO_DEVICES)] == [2, 2]


@pytest.mark.thorough
def test_ddp_spawn_and_a_forkserver(start):
    body = """
if __name__ == "__main__":
    check_workers(strategy="ddp_spawn")
    torch.multiprocessing.set_forkserver_preload(["fulmen", "torch._dynamo", "torch.utils.tensorboard"])
    check_evaluation(*check_workers(strategy=L.strategies.DDPStrategy(start_method="forkserver")))
"""
    start(write(IN_WORKERS + body)).finish()
    reports(TWO_DEVICES)


# Processes that a launcher starts

JOIN = """
trainer = L.Trainer(max_epochs=1, **BARE, **json.loads(sys.argv[1]))
check(trainer, Model())
report(trainer)
"""
SHARDS = """
for strategy in ("zero1", "zero2", L.strategies.FSDPStrategy(auto_wrap_policy={torch.nn.Linear})):
    check(L.Trainer(strategy=strategy, max_epochs=2, **BARE, **json.loads(sys.argv[1])), Model(), epochs=2)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


@pytest.mark.thorough
def test_torchrun(start):
    start(*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", write(JOIN), "{}").finish()
    reports(TWO_DEVICES)


def test_torchrun_on_two_nodes(start):
    options = [f"--master-port={free_port()}", "--nnodes=2", write(JOIN + SHARDS), '{"num_nodes": 2}']
    for job in [start(*TORCHRUN, f"--node-rank={node}", *options) for node in range(2)]:
        job.finish()
    reports(TWO_NODES)


def test_srun_on_two_nodes(start):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_LOCALID": 0, "MASTER_PORT": free_port()}
    script = write(JOIN)
    for job in [start(script, "{}", SLURM_PROCID=rank, **step) for rank in range(2)]:
        job.finish()
    reports(TWO_NODES)


@pytest.mark.thorough
def test_nodes_started_by_hand(start):
    script, meeting = write(JOIN), {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for job in [start(script, '{"devices": 2, "num_nodes": 2}', NODE_RANK=node, **meeting) for node in range(2)]:
        job.finish()
    reports([[0, 0, 0, 4], [1, 1, 0, 4], [2, 0, 1, 4], [3, 1, 1, 4]])


@pytest.fixture
def environment(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


def test_slurm_tasks_agree_on_where_to_meet(environment):
    environment(SLURM_JOB_ID=91234, SLURM_STEP_ID=0, SLURM_NTASKS=8, SLURM_NNODES=2, SLURM_JOB_NODELIST="gpu[07-08]")
    environment(ENVIRONMENT="BATCH", SLURM_PROCID=0, SLURM_LOCALID=0)
    first = launched_world()
    environment(SLURM_PROCID=6, SLURM_LOCALID=2)
    other = launched_world()
    assert (other.rank, other.size, other.local_rank, other.local_size) == (6, 8, 2, 4)
    assert (other.address, other.port) == ("gpu07", first.port)
    environment(SLURM_STEP_ID=1, SLURM_NNODES=1)
    assert launched_world().port != first.port
    assert launched_world().is_loopback


@pytest.mark.parametrize(
    "variables",
    [
        {"ENVIRONMENT": "BATCH"},
        {"SLURM_JOB_NAME": "interactive"},
        {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1},
    ],
)
def test_a_lone_process_in_a_slurm_job_waits_for_no_others(environment, variables):
    environment(SLURM_JOB_ID=7, SLURM_PROCID=0, SLURM_NTASKS=4, **variables)
    assert L.Trainer(accelerator="cpu").world_size == 1


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("node1", "node1"),
        ("a,b", "a"),
        ("gpu[07-09,12],cpu3", "gpu07"),
        ("gpu[3,5]", "gpu3"),
        ("rack[1-2]-n[04-08].example", "rack1-n04.example"),
        ("login-1,gpu[1-4]", "login-1"),
    ],
)
def test_slurm_host_lists(hosts, first):
    assert first_host(hosts) == first


@pytest.mark.parametrize("options", [{"devices": 3}, {"devices": 2, "num_nodes": 2}, {"devices": 1, "strategy": "ddp"}])
def test_devices_that_the_launcher_did_not_start_are_an_error(environment, options):
    environment(RANK=0, LOCAL_RANK=0, WORLD_SIZE=2, LOCAL_WORLD_SIZE=2)
    with pytest.raises(ValueError, match=r"but 2 processes are running.*devices=2 or 'auto'"):
        L.Trainer(accelerator="cpu", **options)


def one_device_and_then_two():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "FULMEN_STORE"):
        del os.environ[name]
    L.Trainer(accelerator="cpu", devices=1, strategy="ddp").strategy.connect()
    with pytest.raises(ValueError, match=r"An earlier run.*Restart the process.*strategy='auto'"):
        L.Trainer(accelerator="cpu", devices=2)


def test_more_devices_after_a_process_group_of_one_are_refused_with_the_remedy():
    run_ranks(1, one_device_and_then_two)


def test_a_malformed_variable_is_named(environment):
    environment(RANK="first", LOCAL_RANK=0, WORLD_SIZE=2)
    with pytest.raises(ValueError, match="RANK='first'"):
        L.Trainer()


def test_several_nodes_without_a_launcher_name_the_variables():
    with pytest.raises(ValueError, match="MASTER_ADDR, MASTER_PORT, NODE_RANK"):
        L.Trainer(accelerator="cpu", num_nodes=2).strategy.connect()


# Failures

FAILING = """
class Failing(Model):
    def validation_step(self, batch, batch_idx):
        if self.trainer.sanity_checking:
            return
        self.trainer.strategy.barrier()
        if self.global_rank == int(sys.argv[1]):
            Path("failed").touch()
            exec(sys.argv[2])
        elif sys.argv[3] == "busy":
            time.sleep(600)

trainer, loader = L.Trainer(devices=2, max_epochs=1, **BARE), DataLoader(DATA, 6)
if sys.argv[3] == "trains":
    trainer.fit(Failing(), loader, loader)
else:
    trainer.validate(Failing(), loader)  # seconds quicker, for it builds no optimizer
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


@pytest.mark.parametrize(
    ("rank", "action", "other", "cause"),
    [
        (1, "raise KeyError('the cause')", "trains", "in validation_step.*?KeyError: 'the cause'"),
        pytest.param(
            1,
            "raise KeyError('the cause')",
            "busy",
            "in validation_step.*?KeyError: 'the cause'",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            0,
            "raise KeyError('the cause')",
            "busy",
            "in validation_step.*?KeyError: 'the cause'",
            marks=pytest.mark.thorough,
        ),
        (1, KILL, "waits", "Rank 1 was killed by signal 9"),
        (0, KILL, "busy", "started this rank is gone"),
        (1, "sys.exit(3)", "waits", "Rank 1 called sys.exit.*?in validation_step"),
        pytest.param(
            0, "sys.exit()", "waits", "Rank 0 called sys.exit.*?in validation_step", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_failure_ends_every_process_and_its_cause_comes_first_and_last(start, rank, action, other, cause):
    output = start(write(FAILING), str(rank), action, other).finish(succeeds=False)
    assert time.time() - Path("failed").stat().st_mtime < 10
    up_to_cause = re.match(f".*?{cause}", output, re.DOTALL)
    assert up_to_cause, output
    assert up_to_cause[0].count("Traceback") == ("validation_step" in cause), output
    last_words = {KILL: "killed by signal 9." if rank else "is gone. Ending the run.", "sys.exit(3)": "SystemExit: 3"}
    assert output.rstrip().endswith(last_words.get(action, "SystemExit" if "exit" in action else "'the cause'")), output


@pytest.mark.thorough
def test_torchrun_prints_the_failure_last(start):
    options = [f"--master-port={free_port()}", "--nproc-per-node=2", write(FAILING)]
    output = start(*TORCHRUN, *options, "1", "raise KeyError('the cause')", "waits").finish(succeeds=False)
    assert "KeyError: 'the cause'" in output.rpartition("Root Cause")[2], output


@pytest.mark.thorough
def test_a_copy_that_ends_before_the_trainer_does_not_hang_the_run(start):
    before = "import os, sys\nif os.path.exists('results'):\n    sys.exit()\nos.mkdir('results')\n"
    output = start(write(JOIN, before=before), '{"devices": 2}').finish(succeeds=False)
    assert "ended before it reached the Trainer" in output


def test_a_copy_that_fails_after_the_first_rank_has_finished_fails_the_run(start):
    before = """
import os, sys, time
if os.environ.get("RANK") == "1":
    sys.exit(3)
if os.environ.get("RANK") == "2":
    held = b"x" * 2**28  # so that it takes a while to die
    time.sleep(600)
"""
    body = "L.strategies.comm.launch.start_script_copies(L.Trainer(devices=3, **BARE).strategy.hardware)"
    output = start(write(body, before=before)).finish(succeeds=False)
    assert "Rank 1 exited with code 3" in output
    assert "Rank 2" not in output
