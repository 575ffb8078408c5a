"""ModelCheckpoint, against Lightning and against worked values."""

import math
import os
import pickle
from datetime import timedelta
from pathlib import Path

import fsspec
import pytest
import torch
import yaml

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.strategies.errors import ConfigurationError
from support.models.counters import COUNTERS, LIBRARIES, Counter, Disagreeing, batches, fit
from support.ranks import run_ranks


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.ckpt"))


def load(path):
    return torch.load(path, weights_only=True)


def updates(path):
    return load(path)["state_dict"]["weight"].item()


def relative(value, folder):
    if isinstance(value, dict):
        return {relative(key, folder): relative(item, folder) for key, item in value.items()}
    if isinstance(value, str):
        return value.replace(os.path.realpath(folder), "")
    return value.item() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({}, {"val": 0}),
        ({"save_top_k": -1, "save_last": True}, {}),
        ({"save_top_k": -1}, {"val_check_interval": 2}),
        ({"save_top_k": -1, "every_n_epochs": 2}, {}),
        ({"save_top_k": -1, "every_n_train_steps": 3}, {"accumulate_grad_batches": 2}),
        ({"save_top_k": -1, "filename": "same"}, {}),
        ({"save_top_k": -1, "filename": "same", "enable_version_counter": False}, {}),
        ({"filename": "sub/{epoch:02d}_{val_loss:.2f}", "auto_insert_metric_name": False}, {}),
        ({"monitor": "val_loss", "save_top_k": 2, "filename": "{epoch}-{val_loss:.2f}"}, {}),
        ({"monitor": "val_loss", "save_top_k": 2, "filename": "best", "mode": "max"}, {}),
        ({"monitor": "val_loss", "save_top_k": -1}, {"check_val_every_n_epoch": 2}),
        ({"monitor": "val_loss", "save_top_k": 9}, {}),
        ({"monitor": "step", "mode": "max", "save_top_k": 2, "every_n_train_steps": 3}, {}),
        ({"monitor": "epoch", "mode": "max", "save_top_k": 2}, {}),
        ({"monitor": "train_loss", "every_n_train_steps": 5}, {}),
        ({"save_top_k": 0}, {}),
    ],
)
def test_files_and_state_match_lightning(options, settings):
    results = []
    for name, library in LIBRARIES.items():
        callback = library.callbacks.ModelCheckpoint(name, **options)
        fit(COUNTERS[name]([5, 3, 4, 2, 6]), callback, max_epochs=5, **settings)
        weights = {file: updates(Path(name, file)) for file in files(name)}
        results.append((weights, callback.state_key, relative(callback.state_dict(), name)))
    assert results[0] == results[1]


def test_default_folder():
    fit(Counter(), enable_checkpointing=True, max_epochs=1, default_root_dir="bare")
    fit(Counter(), enable_checkpointing=True, max_epochs=1, default_root_dir="logged", logger=True)
    assert files("bare") == ["checkpoints/epoch=0-step=4.ckpt"]
    assert files("logged") == ["lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt"]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_is_the_newest_while_the_score_worsens(save_last):
    callback = ModelCheckpoint("out", monitor="val_loss", save_last=save_last)
    fit(Counter([1, 2, 3]), callback)
    assert files("out") == ["epoch=0-step=4.ckpt", "last.ckpt"]
    assert (updates(callback.best_model_path), updates(callback.last_model_path)) == (4, 12)


def test_last_is_a_link_to_a_file_of_the_same_weights():
    fit(Counter(), ModelCheckpoint("out", monitor="val_loss", save_last="link"))
    assert os.readlink("out/last.ckpt") == "epoch=2-step=12.ckpt"


def test_last_has_the_final_weights():
    fit(Counter(), ModelCheckpoint("out", every_n_train_steps=5, save_last=True))
    assert (updates("out/epoch=2-step=10.ckpt"), updates("out/last.ckpt")) == (10, 12)


@pytest.mark.parametrize(
    ("options", "settings", "steps"),
    [
        ({"every_n_train_steps": 5}, {}, [8, 12]),
        ({"every_n_train_steps": 2}, {"val_check_interval": 2}, [2, 4, 6, 8, 10, 12]),
        ({"train_time_interval": timedelta(0)}, {}, [4, 8, 12]),
        ({"save_on_train_epoch_end": True}, {"check_val_every_n_epoch": 2}, [8]),
        ({"save_on_train_epoch_end": True}, {"val_check_interval": 3}, [7, 11]),
        ({}, {"max_steps": 6}, [4]),
    ],
)
def test_a_file_is_ranked_by_the_score_of_its_own_weights(options, settings, steps):
    callback = ModelCheckpoint("out", monitor="val_loss", save_top_k=-1, **options)
    fit(Counter(), callback, **settings)
    assert [(updates(path), -score.item()) for path, score in callback.best_k_models.items()] == [(n, n) for n in steps]


def test_a_waiting_save_survives_a_resume():
    def checkpoint():
        return ModelCheckpoint("out", monitor="val_loss", every_n_train_steps=3, save_last=True)

    with pytest.warns(UserWarning, match="no best checkpoint"):
        fit(Counter(), checkpoint(), max_steps=3)
    fit(Counter(), checkpoint(), max_epochs=1, ckpt_path="out/last.ckpt")
    assert files("out") == ["epoch=0-step=4.ckpt", "last.ckpt"]


def test_step_interval_fires_on_crossing_a_multiple():
    class TwoOptimizers(Counter):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.other = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.weight + self.other)
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([parameter], lr=1) for parameter in self.parameters()]

    fit(TwoOptimizers(), ModelCheckpoint("out", "{step:02d}", every_n_train_steps=3, save_top_k=-1), max_epochs=1)
    assert files("out") == ["step=04.ckpt", "step=06.ckpt"]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_nan_ranks_worst(mode):
    fit(Counter([math.nan, 1, math.nan]), ModelCheckpoint("out", monitor="val_loss", mode=mode))
    assert files("out") == ["epoch=1-step=8.ckpt"]


@pytest.mark.parametrize(("folder", "old", "new"), [("out", [2, 3], [2, 3]), ("other", [3, 4], [2, 6])])
def test_keeps_the_two_lowest_across_a_resume(folder, old, new):
    def checkpoint(dirpath):
        return ModelCheckpoint(dirpath, "{val_loss:.0f}", monitor="val_loss", save_top_k=2)

    scores = [5, 3, 4, 2, 6]
    fit(Counter(scores), checkpoint("out"))
    fit(Counter(scores), checkpoint(folder), max_epochs=5, ckpt_path="out/val_loss=4.ckpt")
    assert files("out") == [f"val_loss={score}.ckpt" for score in old]
    assert files(folder) == [f"val_loss={score}.ckpt" for score in new]


@pytest.mark.parametrize("folder", ["other", "."])
def test_resuming_elsewhere_keeps_the_old_file(folder):
    fit(Counter(), ModelCheckpoint("out"), max_epochs=1)
    fit(Counter(), ModelCheckpoint(folder), ckpt_path="out/epoch=0-step=4.ckpt")
    assert files("out") == ["epoch=0-step=4.ckpt"]


def test_a_checkpoint_knows_of_itself_and_of_last():
    callback = ModelCheckpoint("out", monitor="val_loss", save_last=True)
    fit(Counter(), callback, max_epochs=1)
    for path in (callback.best_model_path, callback.last_model_path):
        assert load(path)["callbacks"][callback.state_key] == callback.state_dict()
    parent = ModelCheckpoint(monitor="val_loss", save_last=True)
    parent.load_state_dict(callback.state_dict())
    assert parent.state_dict() == pickle.loads(pickle.dumps(callback)).state_dict() == callback.state_dict()
    callback.to_yaml()
    assert yaml.safe_load(Path("out/best_k_models.yaml").read_text()) == {callback.best_model_path: -4}


def test_to_yaml_writes_beside_remote_checkpoints(tmp_path):
    callback = ModelCheckpoint(f"memory://{tmp_path.name}", "best", monitor="val_loss")
    fit(Counter(), callback, max_epochs=1)
    callback.to_yaml()
    with fsspec.open(f"memory://{tmp_path.name}/best_k_models.yaml") as file:
        assert yaml.safe_load(file) == {f"memory://{tmp_path.name}/best.ckpt": -4}


def test_a_failed_save_keeps_the_earlier_file():
    class DiskFull(Counter):
        def on_save_checkpoint(self, checkpoint):
            if self.current_epoch == 1:
                raise OSError("full")

    callback = ModelCheckpoint("out", monitor="val_loss")
    with pytest.raises(OSError, match="full"):
        fit(DiskFull(), callback)
    assert updates(callback.best_model_path) == 4


def test_save_on_exception_and_weights_only():
    class Failing(Counter):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 6:
                raise KeyError("bad batch")

    with pytest.raises(KeyError):
        fit(Failing(), ModelCheckpoint("out", save_on_exception=True, save_weights_only=True))
    assert files("out") == ["epoch=0-step=4.ckpt", "epoch=1-step=6.ckpt"]
    assert "optimizer_states" not in load("out/epoch=1-step=6.ckpt")


def test_a_second_run_does_not_overwrite_the_first():
    for _ in range(2):
        fit(Counter(), ModelCheckpoint("out", "best", save_last=True))
    assert files("out") == ["best-v1.ckpt", "best.ckpt", "last-v1.ckpt", "last.ckpt"]


def test_nothing_is_saved_in_a_trial_run_or_by_validate():
    fit(Counter(), ModelCheckpoint("out", save_last=True), fast_dev_run=True)
    L.Trainer(logger=False, callbacks=[ModelCheckpoint("out", save_last=True)]).validate(Counter(), batches(1))
    assert files("out") == []


def test_names_stay_text():
    metrics = {"val/acc": 0.5, "../up": 1.0, "map@0.5[é]": torch.tensor(2.0)}
    name = ModelCheckpoint(filename="{{a}}{val/acc:.1f},{../up:d},{map@0.5[é]}").format_checkpoint_name(metrics, ver=2)
    assert name == "{a}val_acc=0.5,.._up=1,map@0.5[é]=2.0-v2.ckpt"


def test_a_metric_without_a_value_yet_is_nan_in_the_name():
    fit(Counter(), ModelCheckpoint("out", "{step}-{val_loss:.0f}", every_n_train_steps=3, save_top_k=-1), max_steps=6)
    assert files("out") == ["step=3-val_loss=nan.ckpt", "step=6-val_loss=-4.ckpt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "mim"}, "Did you mean 'min'"),
        ({"save_top_k": -2}, "save_top_k"),
        ({"save_top_k": 2}, "monitor='step'"),
        ({"save_last": "yes"}, "'link'"),
        ({"every_n_epochs": 1, "every_n_train_steps": 1}, "for each interval"),
        ({"every_n_train_steps": 0.5}, "whole number"),
        ({"train_time_interval": 60}, "timedelta"),
        ({"filename": "{epoch"}, "brace"),
        ({"filename": "{epoch:.2q}"}, "format"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ConfigurationError, match=message):
        ModelCheckpoint(**options)


class ComputedNames(Counter):
    def validation_step(self, batch, batch_idx):
        self.log_dict(dict.fromkeys(["val_loss"], 1.0))


@pytest.mark.parametrize(("model", "step"), [(Counter, 1), (ComputedNames, 4)])
@pytest.mark.parametrize(
    "callback",
    [
        lambda: ModelCheckpoint(monitor="val_los"),
        lambda: ModelCheckpoint(filename="{val_los:.2f}"),
        lambda: EarlyStopping("val_los"),
    ],
)
def test_a_wrong_name_fails_as_early_as_it_is_certain(callback, model, step):
    model = model()
    with pytest.raises(ConfigurationError, match="Did you mean 'val_loss'"):
        fit(model, callback())
    assert model.weight.item() == step


def test_a_wrong_name_fails_at_the_first_validation_of_a_long_epoch():
    model = ComputedNames()
    with pytest.raises(ConfigurationError, match="'accuracy'"):
        fit(model, ModelCheckpoint(monitor="accuracy"), train=50, val_check_interval=2)
    assert model.weight.item() == 2


class AtEpochEnd(Counter):
    def on_train_epoch_end(self):
        self.log("val_loss2", -self.weight.detach())


class AfterSanity(Counter):
    def on_validation_epoch_end(self):
        for number in range(0 if self.trainer.sanity_checking else 3):
            self.log(f"val_loss{number}", -self.weight.detach())


def log_outside(module):
    if not module.trainer.sanity_checking:
        module.log("val_loss2", -module.weight.detach())


class ThroughHelper(Counter):
    def on_validation_epoch_end(self):
        log_outside(self)


@pytest.mark.parametrize("model", [AtEpochEnd, AfterSanity, ThroughHelper])
@pytest.mark.parametrize(
    "settings", [{}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}, {"num_sanity_val_steps": 0}]
)
def test_a_metric_that_comes_late_is_no_error(model, settings):
    callback = ModelCheckpoint("out", monitor="val_loss2", save_top_k=-1)
    fit(model(), callback, EarlyStopping("val_loss2", patience=1), max_epochs=4, **settings)
    assert updates(callback.best_model_path) == 16
    assert all(updates(path) == -score for path, score in callback.best_k_models.items())


def checkpoint_on_two_ranks(folder):
    best = ModelCheckpoint(folder, "best", monitor="val_loss", save_last="link")
    timed = ModelCheckpoint(folder, "timed-{step}", train_time_interval=timedelta(0))
    fit(Disagreeing(), best, timed, val=2, devices=2, strategy="ddp")
    return best.best_model_path, best.best_model_score.item(), best.last_model_path


def test_ranks_agree(tmp_path):
    first, second = run_ranks(2, checkpoint_on_two_ranks, str(tmp_path))
    assert first == second
    assert (updates(first[0]), first[1], updates(first[2])) == (4, 2, 6)
    assert files(tmp_path) == ["best.ckpt", "last.ckpt", "timed-step=6.ckpt"]


def test_the_records_follow_a_folder_that_was_moved():
    def saver(folder):
        return ModelCheckpoint(folder, "{epoch}", "val_loss", save_top_k=2, save_last=True)

    fit(Counter([5, 3, 4]), saver("old"))
    os.rename("old", "new")
    trainer = fit(Counter([5, 3, 4, 3.5, 6]), saver("new"), ckpt_path="last", max_epochs=5)
    assert files("new") == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert (updates(trainer.checkpoint_callback.best_model_path), updates("new/last.ckpt")) == (8, 20)


@pytest.mark.parametrize(
    ("dirpath", "message"), [("file/run", "no folder that you can write"), ("nowhere://run", "nowhere")]
)
def test_a_folder_that_cannot_be_written_fails_before_the_first_step(dirpath, message):
    Path("file").touch()
    module = Counter()
    with pytest.raises((ConfigurationError, ValueError), match=message):
        fit(module, ModelCheckpoint(dirpath))
    assert module.weight == 0


def test_last_is_no_link_to_a_file_that_is_still_being_written():
    fit(Counter(), ModelCheckpoint("run", save_last="link"), save_in_background=True)
    assert (os.path.islink("run/last.ckpt"), updates("run/last.ckpt")) == (False, 12)
