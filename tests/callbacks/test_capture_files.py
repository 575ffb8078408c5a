"""The files of a capture: what a fault leaves of them, how load_activations reads them, and what writing costs."""

import copy
import json
import os
import pickle
import re
import runpy
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint, SaveActivations, SaveLogits, load_activations
from fulmen.strategies.errors import ConfigurationError
from support.gpus import needs_cuda
from support.matrix import assert_close
from support.models.capture import (
    ALL,
    Net,
    Runs,
    X,
    Y,
    assert_nothing_is_left,
    captured,
    check,
    loader,
    plain,
    read,
    trainer,
)
from support.paths import EXAMPLES, FIXTURES
from support.proc import needs_proc, peak_resident_mib
from support.ranks import RankFailure, run_ranks

# Faults


class Fault(L.Callback):
    def __init__(self, action):
        self.action = action

    def on_validation_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 3:
            self.action()

    on_train_batch_start = on_validation_batch_start


def killed(stage):
    kill = Fault(partial(os.kill, os.getpid(), signal.SIGKILL))
    if stage == "validate":
        trainer(callbacks=[SaveLogits("out", chunk_bytes=1), kill]).validate(Net(), loader())
    saver = ModelCheckpoint("saves", "{step}", every_n_train_steps=2)
    trainer(callbacks=[SaveLogits("out", stages="train"), kill, saver]).fit(Net(lr=0), loader())


def test_a_killed_run_leaves_its_finished_chunks_readable_and_marked_incomplete():
    with pytest.raises(RankFailure, match=r"\[-9\]"):
        run_ranks(1, killed, "validate")
    with Path("out/pass-00000/rank-0.jsonl").open("a") as log:
        log.write('{"chunk":3,"batc')  # as if the kill had come in the middle of a line
    with pytest.warns(UserWarning, match="incomplete"):
        rows = load_activations("out")
    assert not rows.complete
    assert len(rows.indices) in (4, 6)  # the third chunk was being written
    check(rows, ["logits"], plain(), range(len(rows.indices)))


def test_a_killed_fit_has_every_row_after_its_resume():
    with pytest.raises(RankFailure, match=r"\[-9\]"):
        run_ranks(1, killed, "train")
    trainer(callbacks=[SaveLogits("out", stages="train")]).fit(Net(lr=0), loader(), ckpt_path="saves/step=2.ckpt")
    assert load_activations("out").complete
    check(load_activations("out"), ["logits"], plain())


def test_an_exception_keeps_the_rows_so_far_and_removes_the_hooks():
    model, callbacks = Net(), [SaveActivations("a", "head", ALL), SaveLogits("b", stages=ALL)]
    with pytest.raises(ZeroDivisionError):
        trainer(callbacks=[*callbacks, Fault(lambda: 1 / 0)]).validate(model, loader())
    assert_nothing_is_left(model, *callbacks)
    with pytest.warns(UserWarning, match="incomplete"):
        check(load_activations("a"), ["head"], plain(), range(6))
    trainer(callbacks=callbacks).validate(model, loader())
    check(load_activations("a"), ["head"], plain())


def test_an_error_of_the_writer_ends_the_run():
    model, callback = Net(), SaveLogits("out")
    block = Fault(lambda: Path("out/pass-00000/rank-0-00000.safetensors").mkdir())
    with pytest.raises(OSError, match=r"could not be written to .*pass-00000"):
        trainer(callbacks=[callback, block]).validate(model, loader())
    assert_nothing_is_left(model, callback)
    with pytest.warns(UserWarning, match="incomplete"):
        assert read("out") == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "haed"}, "no layer 'haed'. Did you mean 'head'"),
        ({"layers": "block.*"}, "no layer.*Did you mean 'blocks"),
        ({"layers": nn.Bilinear}, "class Bilinear. Did you mean 'Linear'"),
        ({"layers": "blocks"}, r"never called.*'blocks\.\*'"),
        ({"layers": []}, "Give names"),
        ({"layers": [nn.ReLU()]}, "or classes"),
        ({"stages": ["validation"]}, "Did you mean 'validate'"),
        ({"stages": []}, "at least one"),
        ({"dtype": torch.int8}, "floating-point"),
        ({"transform": "mean"}, "a function"),
        ({"every_n_steps": 2}, "only with 'train'"),
        ({"every_n_steps": 0, "stages": "train"}, "1 or more"),
        ({"batch_dim": "1"}, "an axis"),
        ({"labels": 1.5}, "a key or a position"),
        ({"label": 1}, "Did you mean 'labels'"),
        ({"dirpath": "s3://bucket"}, "local path"),
        ({"dirpath": "file"}, "dirpath cannot be used"),
        ({"dirpath": "taken"}, "a folder of its own"),
    ],
)
def test_a_bad_setting_fails_before_the_first_batch(options, message):
    Path("file").touch()
    model = Net()
    model.register_forward_pre_hook(lambda *_: pytest.fail("A batch ran."))
    with pytest.raises(ConfigurationError, match=message):
        callback = SaveActivations(**{"dirpath": "out", "layers": "head", **options})
        trainer(callbacks=[callback, SaveLogits("taken")]).fit(model, loader(), loader())


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        ({"logit": X[:2]}, {}, "key='logits' is not in what the step returns. Did you mean 'logit'"),
        (None, {}, "nothing to save"),
        (X[:2].T, {}, "4 rows, but the batch has 2 samples.*batch_dim"),
        (X[:2], {"batch_dim": 2}, "2 is not its batch axis"),
        (X[:2], {"labels": "y"}, "labels='y' is neither.*position"),
        (X[:2], {"labels": lambda batch: ["a", "b"]}, "makes a tensor"),
        (X[:2], {"indices": 0}, "one integer a sample"),
    ],
)
def test_what_cannot_be_stored_fails_at_the_first_batch(result, options, message):
    with pytest.raises(ConfigurationError, match=message):
        captured(Runs(lambda self, batch: result), loader(), **options)


# Reading


def test_rows_are_read_by_number_slice_or_list_and_only_from_their_own_chunks():
    captured(Net(), loader(), chunk_bytes=1)
    column, expected = copy.deepcopy(load_activations("out")["logits"]), plain()["logits"]
    for rows in (0, -1, slice(1, 6, 2), slice(5, 99), slice(0), [6, 0, 0], [], torch.tensor([3, 1]), Y == 1):
        assert_close(column[rows], expected[rows])
    with pytest.raises(IndexError, match="rows alone"):
        column[:6, 0]
    assert_close(torch.stack(list(column)), expected)
    assert_close(column[::-1], expected.flip(0))
    assert_close(next(iter(DataLoader(pickle.loads(pickle.dumps(column)), 7))), expected)
    Path("out/pass-00000/rank-0-00000.safetensors").unlink()
    assert_close(load_activations("out")["logits"][2:], expected[2:])


def test_the_reader_names_what_there_is():
    with pytest.raises(FileNotFoundError, match="holds no capture"):
        load_activations("out")
    captured(Net(), loader())
    for options, message in [
        ({"stage": "valid"}, "'validate'"),
        ({"epoch": 3}, r"\[0\]"),
        ({"dataloader_idx": 1}, "1 "),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            load_activations("out", **options)
    with pytest.raises(KeyError, match="Did you mean 'logits'"):
        load_activations("out")["logit"]


def write_fixture(setup):
    model = Runs(lambda self, batch: batch[:, None] * torch.tensor([1.0, 0.5]))
    callback = SaveLogits("capture-v1", dtype=torch.float16, labels=lambda batch: batch % 2)
    setup.trainer(callbacks=[callback]).validate(model, DataLoader(range(5), 2, sampler=[4, 2, 0, 1, 3]))


def test_format_version_1_stays_readable_and_a_newer_one_is_refused():
    """The folder is what `Setup("ddp", 2).run(write_fixture)` wrote. Never write it again."""
    shutil.copytree(FIXTURES / "capture-v1", "out")
    expected = {"logits": torch.tensor([[i, i / 2] for i in range(5)]).half(), "labels": torch.arange(5) % 2}
    torch.testing.assert_close(read("out", "validate", 0), expected)
    Path("out/pass-00000/index.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(ConfigurationError, match="format version 3"):
        load_activations("out")


# Memory, CUDA and the example


def peak_mib(batches):
    model = Runs(lambda self, batch: self.f(torch.ones(1, 2**18)), f=nn.Identity())
    trainer(callbacks=[SaveActivations("out", "f")]).validate(model, DataLoader(range(batches)))
    assert load_activations("out")["f"][batches - 1].sum() == 2**18
    shutil.rmtree("out")
    return peak_resident_mib()


@needs_proc
def test_peak_memory_is_the_same_for_20_and_200_batches_of_1_mb():
    [few], [many] = run_ranks(1, peak_mib, 20), run_ranks(1, peak_mib, 200)
    assert many - few < 32  # two chunks and the writer's copy, if the disk lags; holding everything would add 180


@needs_cuda
def test_cuda_outputs_are_copied_without_waiting_for_the_device():
    def step(self, batch):
        torch.cuda._sleep(10**8)  # so that the writer gets the batch before the copy has happened
        torch.cuda.set_sync_debug_mode("error")
        try:
            self.f(batch[0]).zero_()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    callback = SaveActivations("out", "f", dtype=torch.float16, labels=1, chunk_bytes=1)
    L.Trainer(accelerator="cuda", devices=1, logger=False, callbacks=[callback]).validate(
        Runs(step, f=nn.Identity()), loader()
    )
    torch.testing.assert_close(read("out"), {"f": X.half(), "labels": Y})


def test_the_student_of_the_example_learns_from_the_files(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["distill.py", "--accelerator=cpu", "--epochs=6"])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what the example sets is undone
    runpy.run_path(str(EXAMPLES / "distill.py"), run_name="__main__")
    assert float(re.search(r"Student accuracy: (\S+)", capsys.readouterr().out)[1]) > 0.85
    assert len(load_activations("lightning_logs/teacher_logits")["logits"]) == 1440
