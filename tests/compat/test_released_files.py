"""Checkpoints, captures and configs that 20ea10d wrote."""

import shutil
from pathlib import Path

import pytest
import torch
from compat_models import (
    FIXTURES,
    Block,
    Net,
    assert_close,
    fabric_run,
    long_run,
    outcome,
    samples,
    sharded_run,
    stored,
    weights,
)

import fulmen as L
from fulmen.callbacks import averaged_state_dict, load_activations
from fulmen.cli import LightningCLI

FILE, FOLDER = FIXTURES / "mid_epoch.ckpt", FIXTURES / "sharded.ckpt"


class Epochs(L.Callback):
    def __init__(self):
        self.batches, self.metrics = [], []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batches.append((trainer.current_epoch, batch_idx))

    def on_train_epoch_end(self, trainer, pl_module):
        self.metrics.append(outcome(trainer)["metrics"])


def test_a_run_resumes_in_the_middle_of_an_update():
    # The run's folder has moved here, with the two files that it had ranked.
    Path("checkpoints").mkdir()
    for name in "epoch=0-step=3.ckpt", "epoch=1-step=6.ckpt":
        shutil.copy(FILE, Path("checkpoints", name))
    torch.manual_seed(999)
    epochs = Epochs()
    trainer = long_run(epochs, ckpt_path=FILE)

    assert epochs.batches == [(2, 5), (2, 6), (2, 7), *((3, index) for index in range(8))]
    assert epochs.metrics[0]["samples"] == 30
    assert_close(epochs.metrics[0], stored("interrupted_epoch"))
    assert_close(outcome(trainer), stored("long_run"))
    assert (trainer.early_stopping_callback.stopped_epoch, trainer.early_stopping_callback.wait_count) == (3, 3)
    scores = {Path(path).name: float(score) for path, score in trainer.checkpoint_callback.best_k_models.items()}
    assert_close(scores, stored("best_k_models"))
    assert {path.name for path in Path("checkpoints").glob("*.ckpt")} == set(scores)


@pytest.mark.parametrize("strategy", ["auto", "offload"])
def test_a_folder_from_two_ranks_resumes_on_one_device(strategy):
    trainer = sharded_run(ckpt_path=FOLDER, accumulate_grad_batches=2, strategy=strategy)
    assert_close(outcome(trainer), stored("fsdp"))


@pytest.mark.parametrize(("name", "path", "epoch", "step"), [("file", FILE, 2, 7), ("folder", FOLDER, 1, 6)])
def test_every_reader_gives_the_weights(name, path, epoch, step):
    expected, checkpoint = stored(name), L.load_checkpoint(path)
    assert (checkpoint["epoch"], checkpoint["global_step"]) == (epoch, step)
    assert checkpoint["hyper_parameters"]["gamma"] == 0.95
    assert checkpoint["optimizer_states"][0]["state"]["head.weight"]["step"] == step
    assert_close(dict(checkpoint["state_dict"]), expected["weights"], 0)
    assert_close(dict(averaged_state_dict(checkpoint)), expected["average"], 0)

    model = Net.load_from_checkpoint(path)
    assert model.hparams.gamma == 0.95
    assert_close(weights(model), expected["weights"], 0)
    assert_close(weights(Net.load_from_checkpoint(path, ema=True)), expected["average"], 0)
    L.export_checkpoint(path, "average.safetensors", ema=True)
    assert_close(dict(L.load_checkpoint("average.safetensors")["state_dict"]), expected["average"], 0)


def test_a_fabric_run_resumes_in_the_middle_of_an_epoch():
    torch.manual_seed(999)
    result, rest = fabric_run(load_from=FIXTURES / "fabric.ckpt")
    assert rest == {"note": "kept"}
    assert result["step"] == 16
    assert_close(result, stored("fabric"))


def test_captures_from_two_ranks_are_read_in_order():
    activations, logits = load_activations(FIXTURES / "activations"), load_activations(FIXTURES / "logits")
    for rows in activations, logits:
        assert (rows.complete, rows.stage, rows.indices.tolist()) == (True, "predict", list(range(10)))
    columns = {name: rows[name][:] for rows in (activations, logits) for name in rows}
    assert_close(columns, stored("capture"), 0)

    model, (x, y) = Net().requires_grad_(False), samples(10)
    assert_close(logits["logits"][[9, 4]], model(x)[[9, 4]])
    assert_close(logits["labels"][7], y[7], 0)
    assert_close(activations["blocks.1"][:], model.blocks(model.stem(x)).half(), 2e-3)


@pytest.mark.filterwarnings("ignore:The config's optimizer replaces")
def test_a_saved_config_repeats_its_run(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that the run's seed does not outlive the test
    Block.calls.clear()
    trainer = LightningCLI(args=["fit", "--config", str(FIXTURES / "config.yaml")]).trainer
    assert_close(outcome(trainer), stored("cli"))
    assert isinstance(trainer.strategy, L.strategies.OffloadStrategy)
    # Two blocks, two epochs of four batches, each run again for backward and validated once; and the sanity check.
    assert len(Block.calls) == 2 * (2 * 4 * 3 + 2)
    assert trainer.early_stopping_callback.patience == 5
    for name in "config.yaml", "metrics.csv", "checkpoints/last.ckpt":
        assert Path("logs/cli/version_0", name).exists()
