"""EarlyStopping, against Lightning and against worked values."""

import math
import pickle

import pytest

from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.strategies.errors import ConfigurationError
from support.models.counters import COUNTERS, LIBRARIES, Counter, Disagreeing, fit
from support.ranks import run_ranks


@pytest.mark.parametrize(
    ("scores", "options", "settings"),
    [
        ([5, 4, 4, 3, 3, 3, 3, 3], {"patience": 2}, {}),
        ([5, 4, 4, 3, 3, 3, 3, 3], {"patience": 0}, {}),
        ([5, 4.9, 4.8, 3, 3, 3, 3, 3], {"patience": 2, "min_delta": 0.5}, {}),
        ([1, 2, 2.2, 2.4, 9, 9, 9, 9], {"patience": 2, "min_delta": 0.5, "mode": "max"}, {}),
        ([8, 7, 6, 5, 4, 3, 2, 1], {"stopping_threshold": 5}, {}),
        ([8, 7, 6, 5, 4, 3, 2, 1], {"divergence_threshold": 7, "mode": "max"}, {}),
        ([8, 7, 6, 5, 4, 3, 2, 1], {}, {}),
        ([5, math.nan, 4, 3, 3, 3, 3, 3], {}, {}),
        ([5, math.nan, 4, 3, 3, 3, 3, 3], {"check_finite": False}, {}),
        ([1] * 8, {}, {"val_check_interval": 2}),
        ([1] * 8, {"patience": 2}, {"check_val_every_n_epoch": 2}),
        ([1] * 8, {"check_on_train_epoch_end": True}, {"val_check_interval": 3}),
        ([1] * 8, {"patience": 1}, {"min_epochs": 5}),
    ],
)
def test_stops_where_lightning_does(scores, options, settings):
    results = []
    for name, library in LIBRARIES.items():
        callback = library.callbacks.EarlyStopping("val_loss", **options)
        trainer = fit(COUNTERS[name](scores), callback, max_epochs=8, **settings)
        state = callback.state_dict()
        state["stopping_reason_message"] = bool(state["stopping_reason_message"])
        results.append((trainer.global_step, callback.state_key, callback.min_delta, state))
    assert results[0] == results[1]


def test_patience_counts_only_fresh_scores():
    callback = EarlyStopping("val_loss", patience=2, check_on_train_epoch_end=True)
    trainer = fit(Counter([1] * 20), callback, max_epochs=20, check_val_every_n_epoch=3)
    assert (callback.stopped_epoch, trainer.global_step) == (8, 36)


def test_a_training_metric_needs_no_validation():
    callback = EarlyStopping("train_loss", mode="max", patience=2)
    assert fit(Counter(), callback, val=0, max_epochs=9).global_step == 12


def test_a_resume_keeps_the_count_and_takes_the_new_patience():
    first = EarlyStopping("val_loss", patience=5)
    fit(Counter([1] * 9), first, ModelCheckpoint("out", "saved"))
    assert pickle.loads(pickle.dumps(first)).wait_count == 2
    second = EarlyStopping("val_loss", patience=4)
    fit(Counter([1] * 9), second, max_epochs=9, ckpt_path="out/saved.ckpt")
    assert second.stopped_epoch == 4


def test_without_strict_a_missing_metric_only_warns():
    with pytest.warns(UserWarning, match="Did you mean 'val_loss'"):
        assert fit(Counter(), EarlyStopping("val_los", strict=False, verbose=True)).global_step == 12


@pytest.mark.parametrize(
    "options",
    [{"mode": "auto"}, {"patience": -1}, {"min_delta": "1e-3"}, {"stopping_threshold": "1"}, {"monitor": None}],
)
def test_bad_settings(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        EarlyStopping(**{"monitor": "val_loss", **options})


def stop_on_two_ranks():
    callback = EarlyStopping("val_loss", patience=1)
    fit(Disagreeing(), callback, val=2, max_epochs=9, devices=2, strategy="ddp")
    return callback.stopped_epoch, callback.best_score.item()


def test_ranks_stop_together_on_the_mean():
    assert run_ranks(2, stop_on_two_ranks) == [(2, 2), (2, 2)]
