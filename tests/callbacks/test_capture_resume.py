"""Steps that a capture leaves out: those that a killed pass has done, and their rest after the last wanted layer."""

import os
import shutil
import signal
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import SaveActivations, SaveLogits, load_activations
from fulmen.callbacks.rows.checksums import DamagedCaptureError
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup, assert_close, setups
from support.models.capture import TEXTS, Tagger, assert_nothing_is_left, corpus, logits_of, pad, trainer
from support.ranks import RankFailure, run_ranks

ONE = Setup("auto", 1)


class StopsAt(L.Callback):
    def __init__(self, batch_idx, kills=False):
        self.batch_idx, self.kills = batch_idx, kills

    def on_predict_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == self.batch_idx and self.kills:
            os.kill(os.getpid(), signal.SIGKILL)
        if batch_idx == self.batch_idx:
            raise ZeroDivisionError


def capture(setup=ONE, *callbacks, texts=TEXTS, data=None, batch_size=2, model=None, folder="out", **options):
    """Returns the number of steps that ran."""
    model = model or Tagger()
    capturing = setup.trainer(callbacks=[*callbacks, SaveLogits(folder, **{"mask": 1, **options})])
    capturing.predict(model, data or DataLoader(texts, batch_size, collate_fn=pad), return_predictions=False)
    return model.steps


def cut_off(batch_idx=3, *callbacks, **options):
    with pytest.raises(ZeroDivisionError):
        capture(ONE, StopsAt(batch_idx), *callbacks, **options)


def assert_whole(texts=TEXTS, folder="out", is_masked=True):
    rows = load_activations(folder)
    assert rows.complete
    assert_close([record["logits"] for _, record in rows.paired_with(texts)], logits_of(texts))
    assert not is_masked or sum(map(len, rows.token_batches("logits", 16))) == sum(map(len, texts))


MANY = {"texts": corpus(7 * 32), "batch_size": 32}


def killed(setup=ONE, batch_idx=5):
    capture(setup, StopsAt(batch_idx, kills=True), **MANY)


def test_a_killed_capture_goes_on_where_it_stopped():
    with pytest.raises(RankFailure, match=r"\[-9\]"):
        run_ranks(1, killed)
    with pytest.warns(UserWarning, match="incomplete"):
        stored = len(load_activations("out").indices)
    assert stored in (4 * 32, 5 * 32)  # the fifth chunk was being written
    with pytest.warns(UserWarning, match=f"goes on after the {stored} rows"):
        assert capture(**MANY) == 8 - stored // 32  # One stored batch is repeated.
    assert_whole(MANY["texts"])
    assert capture(**MANY) == 7  # A finished pass is not continued.


@pytest.mark.filterwarnings("ignore:This capture goes on")
def test_it_goes_on_again_and_with_other_batches():
    cut_off(2)
    cut_off(4)
    assert capture(batch_size=3) == 4
    assert_whole()
    shutil.rmtree("out/pass-00000")
    with pytest.raises(DamagedCaptureError, match=r"continues .*pass-00000, which is missing"):
        load_activations("out")


@pytest.mark.filterwarnings("ignore:This capture goes on")
def test_batches_without_indices_and_two_captures_go_on():
    batches = list(DataLoader(TEXTS, 2, collate_fn=pad))
    cut_off(3, SaveActivations("inner", "head", mask=1), data=batches)
    assert capture(ONE, SaveActivations("inner", "head", mask=1), data=batches) == 5
    assert_whole()
    assert_close(load_activations("inner")["head"][:], logits_of(TEXTS))
    cut_off()
    assert capture(ONE, SaveActivations("inner", "head", mask=1)) == 7  # The second capture needs every step.
    assert_whole()
    assert len(load_activations("inner").indices) == 13


@pytest.mark.filterwarnings("ignore:This capture goes on")
@pytest.mark.parametrize(
    ("options", "steps"), [({"mask": None}, 7), ({"mask": None, "resume": True}, 5), ({"resume": False}, 7)]
)
def test_a_capture_of_whole_rows_goes_on_only_if_asked_to(options, steps):
    cut_off(mask=options.get("mask", 1))
    assert capture(**options) == steps
    assert_whole(is_masked="mask" not in options)


@pytest.mark.parametrize("change", ["weights", "lengths", "at index 0", "arguments", "damaged"])
def test_it_starts_anew_if_anything_differs(change):
    model = Tagger()
    model.head.bias.data[3] += 1e-6 * (change == "weights")
    cut_off(model=model, dtype=torch.float16 if change == "arguments" else None)
    if change == "damaged":
        os.truncate(next(Path("out").rglob("*.safetensors")), 100)
    texts = {"lengths": TEXTS[:-1], "at index 0": corpus(seed=1)}.get(change, TEXTS)
    with pytest.warns(UserWarning, match=f"(?=.*starts anew).*{change}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This capture goes on")
        assert capture(texts=texts) == (len(texts) + 1) // 2
    assert_whole(texts)


@pytest.mark.filterwarnings("ignore:This capture goes on")
@pytest.mark.parametrize("data", [None, list(DataLoader(TEXTS, 2, collate_fn=pad))], ids=["indices", "none"])
def test_it_starts_anew_if_the_models_code_has_changed(data):
    cut_off(model=Tagger(step=lambda self, batch: self(batch[0]) * 1.1), data=data)
    with pytest.warns(UserWarning, match="gives other values.*starts anew"):
        assert capture(data=data) == 7
    assert_whole()


@pytest.mark.filterwarnings("ignore:This capture goes on")
def test_weights_without_a_hash_are_told_by_the_repeated_batch():
    model = Tagger()
    model.head.bias.data += 1e-3
    cut_off(model=model, mask=None)
    with pytest.warns(UserWarning, match="gives other values.*starts anew"):
        assert capture(mask=None, resume=True) == 7
    assert_whole(is_masked=False)


@pytest.mark.filterwarnings("ignore:This capture goes on")
def test_data_that_differs_later_is_refused_and_nothing_is_lost():
    cut_off()
    with pytest.raises(ConfigurationError, match=r"at index 3\. .*resume=False"):
        capture(texts=[*TEXTS[:3], TEXTS[3] % 5, *TEXTS[4:]])
    assert capture() == 5
    assert_whole()


def go_on_and_stop_early(setup):
    warnings.filterwarnings("ignore", "This capture goes on")
    steps = capture(setup)
    assert_whole()

    model, later = Tagger(step=lambda self, batch: self.all_gather(self(batch[0]).sum())), []
    model.blocks[2].register_forward_pre_hook(lambda *_: later.append(1))
    callbacks = [
        SaveActivations("first", "blocks.0", mask=1, stop_early=True),
        SaveActivations("second", ["embedding", "blocks.1.linear"], mask=1, stop_early=True),
    ]
    capturing, data = setup.trainer(callbacks=callbacks), DataLoader(TEXTS, 1, collate_fn=pad)
    capturing.validate(model, data, verbose=False)
    assert not later
    plain = Tagger()
    first = [plain.blocks[0](plain.embedding(text)) for text in TEXTS]
    assert_close(load_activations("first")["blocks.0"][:], first)
    assert_close(load_activations("second")["blocks.1.linear"][:], list(map(plain.blocks[1].linear, first)))
    model.step = None
    capture(setup, model=model, folder="after")
    assert_whole(folder="after")
    return steps


@setups(1, 2, 3, thorough=["ddp-2", "zero1-2", "zero2-2", "zero2-3", "fsdp-3"])
def test_every_strategy_goes_on_from_one_process_and_stops_early(setup):
    cut_off(4)
    assert max(setup.run(go_on_and_stop_early)) == {1: 4, 2: 3, 3: 3}[setup.world]


@pytest.mark.thorough
@pytest.mark.parametrize("setup", [Setup("tensor", 1), Setup("tensor_sharded", 2)], ids=str)
def test_tensor_peers_go_on_and_stop_early_together(setup):
    cut_off(4)
    assert max(setup.run(go_on_and_stop_early)) == {1: 4, 2: 3}[setup.world]


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:This capture goes on", "ignore:.*incomplete")
def test_one_process_goes_on_from_sharded_ranks_that_were_killed():
    with pytest.raises(RankFailure, match="-9"):
        Setup("fsdp", 2).run(killed, 3)
    stored = len(load_activations("out").indices)
    assert stored >= 4 * 32
    assert capture(**MANY) == 8 - stored // 32
    assert_whole(MANY["texts"])


def test_stopping_at_a_layers_inputs_and_what_cannot_stop():
    model, data = Tagger(), DataLoader(TEXTS, 4, collate_fn=pad)
    callback = SaveActivations("out", "blocks.0", inputs=True, mask=1, stop_early=True)
    with model.blocks[0].linear.register_forward_hook(lambda *_: pytest.fail("The layer ran.")):
        assert trainer(callbacks=[callback]).predict(model, data) == [None] * 4
    assert_close(load_activations("out")["blocks.0"][:], list(map(model.embedding, TEXTS)))
    assert_nothing_is_left(model, callback)
    with pytest.raises(ConfigurationError, match="a pass of its own"):
        trainer(callbacks=[callback, SaveLogits("logits")]).predict(model, data)
    with pytest.raises(ConfigurationError, match="evaluation stages only"):
        SaveActivations("out", "head", "train", stop_early=True)
