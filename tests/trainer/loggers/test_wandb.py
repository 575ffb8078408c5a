"""WandbLogger with the real client, offline, read back from the run's own file."""

import json
import operator
import os
import pickle
import struct
from pathlib import Path

import fsspec
import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.loggers import WandbLogger
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup
from support.ranks import run_ranks
from support.trackers import offline_wandb

os.environ["WANDB_ERROR_REPORTING"] = "false"  # before the import, so that the client contacts no host
wandb = pytest.importorskip("wandb")


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline_wandb(tmp_path_factory.mktemp("wandb")).items():
            patch.setenv(name, value)
        yield
        wandb.teardown()


def records(folder, kind):
    """A run's file is a LevelDB log of protocol buffers: blocks of 32 KiB, and a header of 7 bytes on each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.finish()
    [path] = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, at, pieces, found = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        _, length, place = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if place in (1, 4):  # whole, or the last piece
            found.append(Record.FromString(pieces))
            pieces = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(folder):
    rows = (values(record.item) for record in records(folder, "history"))
    return [{name: value for name, value in row.items() if name[0] != "_"} for row in rows]


def config(folder):
    return {name: value for record in records(folder, "config") for name, value in values(record.update).items()}


def module_for(library):
    class Model(library.LightningModule):
        def __init__(self, rate=0.25, layers=(1, 2), data=Path("é")):
            super().__init__()
            self.save_hyperparameters()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, batch_idx):
            self.log("train/weight", self.weight.item())
            return self.weight * 1

        def validation_step(self, batch, batch_idx):
            self.log("score", self.weight.item(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.rate)

    return Model()


def fit(library, logger, **options):
    trainer = library.Trainer(
        accelerator="cpu", logger=logger, max_epochs=2, log_every_n_steps=1, enable_progress_bar=False, **options
    )
    trainer.fit(module_for(library), DataLoader([1, 2]), DataLoader([1]))
    return trainer


def test_a_run_matches_lightnings_logger_which_also_works_here():
    import lightning.pytorch as lightning

    results = []
    for folder, library, kind in (("a", lightning, lightning), ("b", L, L), ("c", L, lightning)):
        os.mkdir(folder)
        logger = kind.loggers.WandbLogger("first", folder, id="abc", project="birds", prefix="p", tags=["t"])
        path = fit(library, logger).checkpoint_callback.best_model_path
        [run] = records(folder, "run")
        axes = [(record.glob_name, record.step_metric) for record in records(folder, "metric") if record.glob_name]
        described = run.display_name, run.project, run.run_id, list(run.tags)
        results.append((described, history(folder), config(folder), axes, os.path.relpath(path, folder)))
    assert results[0] == results[1] == results[2]
    assert results[1][1][1] == {"p-train/weight": 0.75, "p-epoch": 0, "trainer/global_step": 1}
    assert results[1][2] == {"rate": 0.25, "layers": [1, 2], "data": "é"}


def test_media_tables_and_checkpoints():
    logger = WandbLogger(save_dir="new/folder", log_model=True, checkpoint_name="bird")
    assert pickle.loads(pickle.dumps(logger)).version == logger.version and wandb.run is None
    logger.log_text("samples", ["prompt"], [["=1+1"]], step=7)
    fit(L, logger, callbacks=[L.callbacks.ModelCheckpoint(monitor="score", mode="max", save_last=True)])
    with pytest.raises(ConfigurationError, match="'caption' must be a list"):
        logger.log_image("pictures", [torch.zeros(3, 2, 2)], caption="one")
    assert history("new/folder")[0]["trainer/global_step"] == 7
    [table] = Path("new/folder").glob("wandb/offline-run-*/files/media/table/*.json")
    assert json.loads(table.read_text()) == {"columns": ["prompt"], "data": [["=1+1"]]}
    models = [artifact for artifact in records("new/folder", "artifact") if artifact.name == "bird"]
    assert [(json.loads(artifact.metadata)["score"], "best" in artifact.aliases) for artifact in models] == [
        (0.5, True),
        (None, False),
    ]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_remote_checkpoint_is_uploaded(tmp_path, sharded):
    strategy = L.strategies.OffloadStrategy("offload") if sharded else "auto"  # It saves folders.
    checkpoint = L.callbacks.ModelCheckpoint(f"memory://{tmp_path.name}")
    fit(L, WandbLogger(log_model=True), callbacks=[checkpoint], strategy=strategy)
    store = fsspec.filesystem("memory")
    path = store.info(checkpoint.best_model_path)["name"]
    stored = {name.replace(path, "model.ckpt"): store.size(name) for name in store.find(path)}
    [artifact] = records(".", "artifact")
    assert {entry.path: entry.size for entry in artifact.manifest.contents} == stored
    assert (len(stored) > 1) == sharded


def start_again(logger, epochs, **options):
    """One start of a script that says "last". Returns the step that it began at, and its run."""
    trainer = Setup("auto", 1).trainer(logger=logger, max_epochs=epochs, enable_checkpointing=True, **options)
    model, began = module_for(L), []
    model.on_train_start = lambda: began.append(trainer.global_step)
    trainer.fit(model, DataLoader([1, 2]), ckpt_path="last")
    run = trainer.loggers[-1].experiment.id
    wandb.finish()
    return began[0], run


def test_last_goes_on_with_the_run_of_the_same_name():
    _, first = start_again(WandbLogger("fold 0"), 1)
    step, other = start_again(WandbLogger("fold 1"), 2)
    assert step == 0 and other != first
    assert start_again(WandbLogger("fold 0"), 3) == (2, first)
    assert start_again(WandbLogger("fold 0", id="chosen"), 1) == (0, "chosen")


@pytest.mark.thorough
def test_a_run_that_has_started_too_early_still_resumes_training():
    _, first = start_again(WandbLogger(), 1)
    logger = WandbLogger()
    early = logger.experiment.id
    with pytest.warns(UserWarning, match=f"belongs to the run {first}.*already started {early}"):
        assert start_again(logger, 2) == (2, early)


@pytest.mark.thorough
def test_a_second_logger_goes_on_with_its_run_too():
    _, first = start_again([L.loggers.CSVLogger("csv"), WandbLogger()], 1)
    assert start_again([L.loggers.CSVLogger("csv"), WandbLogger()], 2) == (2, first)


def test_an_image_from_fabric():
    pytest.importorskip("PIL")
    fabric = L.Fabric(accelerator="cpu", loggers=WandbLogger(offline=True))
    fabric.log("loss", torch.tensor(2.0), step=1)
    fabric.logger.log_image("pictures", [torch.zeros(3, 2, 2, dtype=torch.uint8)], caption=["dark"])
    first, second = history(".")
    assert first == {"loss": 2, "trainer/global_step": 1} and second["pictures.captions"] == ["dark"]


def on_two_ranks(environment):
    os.environ.update(environment)
    os.environ.pop("WANDB_SERVICE", None)  # the test process's
    logger = WandbLogger()
    trainer = Setup("ddp", 2).trainer(logger=logger, log_every_n_steps=1, enable_checkpointing=True)
    model = module_for(L)
    model.on_fit_start = lambda: operator.setitem(logger.experiment.config, "rank", trainer.global_rank)
    trainer.fit(model, DataLoader([1, 2, 3, 4]))
    wandb.teardown()
    return trainer.checkpoint_callback.best_model_path


def test_two_ranks_make_one_run(tmp_path):
    first, second = run_ranks(2, on_two_ranks, offline_wandb(tmp_path))
    assert first == second and records(".", "run")[0].run_id in first
    assert [row["train/weight"] for row in history(".")] == [1, 0.75]
    assert config(".")["rank"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entitty": "us"}, "Did you mean 'entity'"),
        ({"log_model": "best"}, "'all'"),
        ({"offline": True, "log_model": True}, "Leave one out"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ConfigurationError, match=message):
        WandbLogger(**options)
