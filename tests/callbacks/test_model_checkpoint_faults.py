"""ModelCheckpoint beside another run, with hundreds of files, with hostile names, and when a loader's worker dies."""

import multiprocessing
import os
import signal
import time
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import Callback, ModelCheckpoint
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup
from support.models.counters import Counter, fit

ONE = Setup("auto", 1)


class Waits(Counter):
    def on_train_batch_start(self, batch, batch_idx):
        Path("started").touch()
        time.sleep(100)


def train_until_killed(folder):
    os.chdir(folder)
    loader = DataLoader(torch.arange(4.0), num_workers=1, multiprocessing_context="fork")
    ONE.trainer(callbacks=[ModelCheckpoint("run", save_last=True)]).fit(Waits(), loader)


def test_a_second_live_run_is_warned_at_its_start_and_a_restart_is_not():
    def train():
        fit(Counter(), ModelCheckpoint("run", save_last=True), ModelCheckpoint("run", "other", "val_loss"))

    first = multiprocessing.get_context("forkserver").Process(target=train_until_killed, args=(os.getcwd(),))
    first.start()
    try:
        while not Path("started").exists():
            assert first.is_alive()
            time.sleep(0.02)
        with warnings.catch_warnings(), pytest.raises(UserWarning, match=r"Another run is saving .*run right now"):
            warnings.filterwarnings("error", "Another run")
            train()
        assert os.listdir("run") == []
    finally:
        first.kill()  # Its loader's worker lives on for some seconds.
        first.join()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Another run")
        train()
        train()
    assert {"last.ckpt", "last-v1.ckpt"} <= set(os.listdir("run"))


def test_a_run_that_saves_nothing_leaves_no_folder():
    fit(Counter(), ModelCheckpoint("runs/first", every_n_epochs=5))
    assert not Path("runs").exists()


@pytest.mark.parametrize("mode", ["min", "max"])
def test_keeping_all_files_ranks_them_and_stores_no_tensor_for_each(mode):
    scores = [float((7 * epoch) % 13) + 0.1 for epoch in range(30)]
    keeper = ModelCheckpoint("run", "{epoch}", "val_loss", save_top_k=-1, mode=mode)
    fit(Counter(scores), keeper, train=1, max_epochs=25)
    resumed = ModelCheckpoint("run", "{epoch}", "val_loss", save_top_k=-1, mode=mode)
    fit(Counter(scores), resumed, train=1, max_epochs=30, ckpt_path="run/epoch=24.ckpt")

    paths = [os.path.realpath(f"run/epoch={epoch}.ckpt") for epoch in range(30)]
    torch.testing.assert_close(resumed.best_k_models, dict(zip(paths, torch.tensor(scores), strict=True)))
    best, worst = (min, max) if mode == "min" else (max, min)
    assert resumed.best_model_path == paths[scores.index(best(scores))]
    assert resumed.kth_best_model_path == paths[scores.index(worst(scores))]
    entries = [len(zipfile.ZipFile(path).namelist()) for path in paths]
    assert entries[-1] <= entries[2]


@pytest.mark.parametrize("template", ["{note}", "{note}/best", "a/{note}{note}"])
@pytest.mark.parametrize("note", ["../../up", "/up", "..", ".", "", "a/../../../up", "a\0"])
@pytest.mark.parametrize("auto_insert_metric_name", [True, False])
def test_no_value_leads_out_of_dirpath(template, note, auto_insert_metric_name):
    callback = ModelCheckpoint("run", template, auto_insert_metric_name=auto_insert_metric_name)
    assert Path("run").resolve() in Path(callback.format_checkpoint_name({"note": note})).resolve().parents


def test_a_value_may_name_a_sub_folder_and_the_template_any_folder():
    callback = ModelCheckpoint("run", auto_insert_metric_name=False)
    assert callback.format_checkpoint_name({"note": "a/b"}, "{note}").endswith("run/a/b.ckpt")
    assert callback.format_checkpoint_name({"loss": 0.5}, "../{loss:.1f}").endswith("run/../0.5.ckpt")


def test_a_name_that_is_too_long_is_refused_with_its_length():
    module, callback = Counter(), ModelCheckpoint("run", f"{{{'x' * 300}}}")
    with pytest.raises(ConfigurationError, match=r"length is 307 bytes.*auto_insert_metric_name"):
        fit(module, callback)
    assert module.weight == 0
    with pytest.raises(ConfigurationError, match="length is 310 bytes"):
        callback.format_checkpoint_name({"note": "é" * 150}, "{note}")
    trainer = fit(module, ModelCheckpoint("run", "x" * 240))
    assert os.listdir("run") == ["x" * 240 + ".ckpt"]
    with pytest.raises(OSError, match="length of 305 bytes"):
        trainer.save_checkpoint("x" * 300 + ".ckpt")


class KillsTheWorkerWhenPickled:
    def __reduce__(self):
        [worker] = set(multiprocessing.active_children()) - self.earlier_children
        os.kill(worker.pid, signal.SIGKILL)
        time.sleep(60)  # torch's handler of SIGCHLD raises here


@pytest.mark.filterwarnings("ignore:checkpoint.*weights_only")
@pytest.mark.parametrize("sharded", [False, True])
def test_a_worker_that_dies_during_a_save_is_named(sharded):
    class Saves(Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.save_checkpoint("kept.ckpt", sharded=sharded)

        def on_save_checkpoint(self, trainer, pl_module, checkpoint):
            if trainer.global_step == 2:
                checkpoint["killer"] = killer

    killer = KillsTheWorkerWhenPickled()
    killer.earlier_children = set(multiprocessing.active_children())
    loader = DataLoader(torch.arange(40.0), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(RuntimeError, match=r"worker died while \S*kept.ckpt.*\(pid \d+\) is killed") as caught:
        ONE.trainer(callbacks=[Saves()]).fit(Counter(), loader)
    assert "has room" not in str(caught.value)
    assert L.load_checkpoint("kept.ckpt")["global_step"] == 1
