"""MLflow against a store on this machine, and Comet's offline archives. They need the extras of those names.

Each check has processes of its own, with telemetry off and no network.
"""

import ctypes
import importlib.util
import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from support import nodes
from support.ranks import run_ranks
from support.trackers import QUIET_CLIENTS

pytestmark = pytest.mark.thorough
_NEW_USERS_AND_NETWORK = 0x10000000 | 0x40000000


def run_offline(package, check, *args):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    if not run_ranks(1, _without_network, check, args, timeout=220)[0]:
        pytest.skip("needs a network namespace")


def _without_network(check, args):
    user, group = os.geteuid(), os.getegid()
    if not hasattr(libc := ctypes.CDLL(None), "unshare") or libc.unshare(_NEW_USERS_AND_NETWORK) != 0:
        return False
    for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    nodes.forget_launcher()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    nodes.set_variables(**QUIET_CLIENTS)
    check(*args)
    return True


class Model(nodes.Regression):
    def __init__(self, sizes, note):
        super().__init__()
        self.save_hyperparameters()


def fit(logger, epochs, note="first"):
    """Epochs of four steps, going on from the last checkpoint."""
    model = Model({"width": 3}, note)
    trainer = L.Trainer(logger=logger, max_epochs=epochs, log_every_n_steps=1, **nodes.QUIET)
    trainer.fit(model, DataLoader(nodes.DATA, 6), ckpt_path="last")
    return model.steps


def mlflow_resumes(options):
    loggers = [L.loggers.MLFlowLogger("digits", "one", prefix="a", log_model=True, **options) for _ in range(2)]
    assert [fit(loggers[0], 1), fit(loggers[1], 2, "second")] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    client = loggers[1].experiment
    [run] = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
    assert (run.info.run_id, run.info.run_name, run.info.status) == (loggers[1].version, "one", "FINISHED")
    assert (run.data.params, run.data.tags["note"]) == ({"sizes/width": "3", "note": "first"}, "second")
    history = client.get_metric_history(run.info.run_id, "a-step_number")
    assert sorted((point.step, point.value) for point in history) == [(step, step) for step in range(8)]
    uploaded = client.download_artifacts(run.info.run_id, "epoch=1-step=8/epoch=1-step=8.ckpt")
    assert L.load_checkpoint(uploaded)["global_step"] == 8
    assert fit(L.loggers.MLFlowLogger("digits", "other", **options), 1) == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"tracking_uri": "sqlite:///runs.db"}], ids=["folder", "database"])
def test_mlflow_goes_on_in_its_run(options):
    if options:
        pytest.importorskip("alembic")
    run_offline("mlflow", mlflow_resumes, options)


def missing_members(ours, theirs):
    return {name for name in dir(theirs) if name[0] != "_"} - set(dir(ours))


def mlflow_as_in_lightning():
    stored, loggers = [], []
    for package in (L, importlib.import_module("lightning.pytorch")):

        class Module(package.LightningModule):
            def __init__(self, sizes, rate):
                super().__init__()
                self.save_hyperparameters()
                self.weight = torch.nn.Parameter(torch.ones(()))

            def training_step(self, batch, batch_idx):
                self.log("loss@1", loss := self.weight**2, on_epoch=True, batch_size=1)
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.25)

        logger = package.loggers.MLFlowLogger(
            "both", "one", tags={"kind": "test"}, save_dir=package.__name__, log_model="all", prefix="a"
        )
        trainer = package.Trainer(logger=logger, max_epochs=2, log_every_n_steps=1, **nodes.QUIET)
        trainer.fit(Module({"widths": [1, 2], "heads": [{"size": 3}]}, None), DataLoader(range(2)))
        client, run_id = logger.experiment, logger.run_id
        run = client.get_run(run_id)
        points = {name: client.get_metric_history(run_id, name) for name in run.data.metrics}
        folders = client.list_artifacts(run_id)
        stored.append(
            {
                "run": (run.info.status, run.info.run_name, run.data.params, run.data.tags["kind"]),
                "metrics": {name: [(point.step, point.value) for point in found] for name, found in points.items()},
                "files": sorted(file.path for folder in folders for file in client.list_artifacts(run_id, folder.path)),
                "folder": Path(trainer.checkpoint_callback.dirpath).parts[-3:] == (logger.name, run_id, "checkpoints"),
            }
        )
        loggers.append(logger)
    assert stored[0] == stored[1]
    assert len(stored[0]["files"]) == 6
    assert missing_members(*loggers) == set()


def test_mlflow_stores_what_it_does_under_lightning():
    run_offline("mlflow", mlflow_as_in_lightning)


def mlflow_on_two_ranks(strategy):
    logger = L.loggers.MLFlowLogger(log_model=True, synchronous=False)
    options = {"strategy": strategy, "devices": 2, "max_epochs": 1, "log_every_n_steps": 1}
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    L.Trainer(logger=logger, **options, **nodes.QUIET).fit(Model({}, "two"), DataLoader(nodes.DATA, 3))
    [run] = logger.experiment.search_runs([logger.experiment_id])
    assert (run.info.status, run.data.metrics["step_number"]) == ("FINISHED", 3)
    uploaded = logger.experiment.download_artifacts(run.info.run_id, "epoch=0-step=4/epoch=0-step=4.ckpt")
    assert Path(uploaded).is_dir()
    assert L.load_checkpoint(uploaded)["global_step"] == 4


def test_mlflow_has_one_run_for_two_ranks():
    run_offline("mlflow", mlflow_on_two_ranks, L.strategies.FSDPStrategy(start_method="fork"))


def comet_resumes():
    keys = set()
    for epochs in (1, 2):
        logger = L.loggers.CometLogger(project="digits", online=False, offline_directory="archives", mode="create")
        assert fit(logger, epochs) == [step + 4 * (epochs - 1) for step in range(4)]
        keys.add(logger.experiment.get_key())
        logger.experiment.end()
    messages = []
    for path in Path("archives").glob(f"{logger.version}*.zip"):
        with zipfile.ZipFile(path) as archive:
            messages += [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
    metrics = [message["metric"] for message in messages if message.get("metric")]
    points = [(row["step"], row["epoch"], row["metricValue"]) for row in metrics if row["metricName"] == "step_number"]
    assert sorted(points) == [(step, step // 4, step) for step in range(8)]
    assert {"note", "sizes|width"} <= {message["param"]["paramName"] for message in messages if message.get("param")}
    assert len(keys) == 1
    assert missing_members(logger, importlib.import_module("lightning.pytorch.loggers").CometLogger) == set()


def test_comet_goes_on_in_its_experiment():
    run_offline("comet_ml", comet_resumes)
