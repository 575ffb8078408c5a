"""The Tuner and the two finders: what they find, that they leave no trace, and that no rank waits for ever."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import BackboneFinetuning, BatchSizeFinder, LearningRateFinder, ModelCheckpoint
from fulmen.tuner import Tuner
from support.matrix import EVERY, SINGLE, Setup, assert_close, setups
from support.models.tuned import Model, under
from support.parity import compare
from support.sharding import run_checks, samples

ALONE = Setup("auto", 1)
OTHER_SEARCHES = [{"mode": "binsearch"}, {"mode": "binsearch", "margin": 0}, {"max_trials": 2}, {"method": "validate"}]
SWEEP = {"min_lr": 1e-3, "max_lr": 30, "num_training": 24}


def tuner_of(library, trainer):
    return Tuner(trainer) if library is L else pytest.importorskip("lightning.pytorch.tuner").Tuner(trainer)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        pytest.param({}, {}, marks=pytest.mark.thorough),
        (SWEEP, {"accumulate_grad_batches": 2}),
        ({"mode": "linear", "max_lr": 0.5, "num_training": 30, "early_stop_threshold": None}, {"max_epochs": 5}),
    ],
)
def test_lr_find_gives_lightnings_curve(options, settings):
    def script(session):
        model = under(session.L)(count=64, batch_size=16)
        trainer = session.trainer(watch=False, logger=False, limit_val_batches=0, **{"max_epochs": 50, **settings})
        curve = tuner_of(session.L, trainer).lr_find(model, **options)
        session.see(curve.results["lr"], curve.results["loss"][:-2], curve.suggestion(), curve.suggestion(2, 3))
        session.see(model.lr, model.state_dict(), trainer.global_step)

    assert compare(script)[1][0] != 0.05


def test_the_curve_is_plotted():
    pytest.importorskip("matplotlib").use("Agg")
    curve = Tuner(ALONE.trainer(max_epochs=9)).lr_find(Model(count=64, batch_size=16), **SWEEP)
    (axes,) = curve.plot(suggest=True).axes
    line, mark = axes.lines
    assert (list(line.get_xdata()), list(line.get_ydata())) == (curve.results["lr"], curve.results["loss"])
    assert (list(mark.get_xdata()), axes.get_xscale()) == ([curve.suggestion()], "log")


class Limited:
    """On the last rank, a batch of more than `most` samples runs out of memory at `place`."""

    most, place = 11, "forward"

    def allocate(self, place, batch):
        if place == self.place and len(batch) > self.most and self.global_rank == self.trainer.world_size - 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.allocate("transfer", batch)
        return batch

    def forward(self, x):
        def inside(layer, inputs, output):  # in the middle of the last block
            self.allocate("forward", x)
            if output.requires_grad:
                output.register_hook(lambda gradient: self.allocate("backward", x))

        with self.backbone[-1].up.register_forward_hook(inside):
            return super().forward(x)


class Small(Limited, Model):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(options, marks=pytest.mark.thorough) for options in OTHER_SEARCHES)],
)
def test_scale_batch_size_gives_lightnings_size(options):
    def script(session):
        model = under(session.L, Limited)(count=200)
        trainer = session.trainer(watch=False, max_epochs=1)
        session.see(tuner_of(session.L, trainer).scale_batch_size(model, **options), model.batch_size)

    assert compare(script)[-1][0] in (4, 8, 10, 11)


@pytest.mark.parametrize(
    ("most", "options", "size"), [(99, {}, 50), (99, {"max_val": 20}, 20), (3, {"init_val": 8}, 2)]
)
def test_the_size_stays_within_the_data_and_the_limits(most, options, size):
    class Data(L.DataModule):
        def __init__(self, batch_size=1):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return DataLoader(samples(50), self.hparams.batch_size, drop_last=True)

    model, data = Small(), Data()
    model.most = most
    assert Tuner(ALONE.trainer()).scale_batch_size(model, datamodule=data, **options) == data.hparams.batch_size == size


class Noisy(Small):
    """Its result depends on the global generator, on its loader's own, and on its buffers."""

    def __init__(self, **options):
        super().__init__(norm=True, count=48, **options)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.generator = torch.Generator().manual_seed(0)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.loss(batch + torch.rand(()) / self.calls)

    def train_dataloader(self):
        return DataLoader(samples(self.count), self.batch_size, shuffle=True, generator=self.generator)


def fitted(setup, prepare=None, callbacks=(), ckpt_path=None, **options):
    L.seed_everything(0, verbose=False)  # The other ranks' streams depend on all generators.
    model = Noisy(**options)
    trainer = setup.trainer(max_epochs=3, limit_val_batches=0, callbacks=list(callbacks))
    if prepare:
        prepare(Tuner(trainer), model)
    trainer.fit(model, ckpt_path=ckpt_path)
    return model


def finds_the_rate_of_one_process(setup):
    def find(setup):
        model = Model(batch_size=16 // setup.world, count=60)
        curve = Tuner(setup.trainer(max_epochs=9, limit_val_batches=0)).lr_find(model, **SWEEP)
        assert_close(model.state_dict(), Model().state_dict(), 0)
        assert model.lr == curve.suggestion()
        assert len(curve.results["loss"]) < SWEEP["num_training"]  # All ranks stop at the step that diverges.
        return curve.results["loss"][:-2], model.lr

    assert_close(find(setup), find(ALONE), 1e-3)


def one_rank_runs_out_of_memory(setup, first=4):
    places = [("forward", "fit"), ("backward", "fit"), ("transfer", "fit"), ("forward", "validate")]
    for place, method in places[:first]:
        model = Small(count=100)
        model.place = place
        options = {"method": method, "mode": "binsearch", "margin": 0, "init_val": 8, "steps_per_trial": 2}
        assert Tuner(setup.trainer()).scale_batch_size(model, **options) == model.batch_size == 11, place
        assert_close(model.state_dict(), Small().state_dict(), 0)


def leaves_no_trace(setup):
    def tune(tuner, model):
        tuner.lr_find(model, update_attr=False, **{**SWEEP, "max_lr": 1e30, "early_stop_threshold": None})
        tuner.scale_batch_size(model, init_val=8)

    expected = fitted(setup, batch_size=8).state_dict()
    assert_close(fitted(setup, tune).state_dict(), expected, 0)
    assert_close(fitted(setup, callbacks=[BatchSizeFinder(init_val=8)]).state_dict(), expected, 1e-6)


class EveryEpoch(LearningRateFinder):
    def on_fit_start(self, trainer, pl_module):
        pass

    def on_train_epoch_start(self, trainer, pl_module):
        self.lr_find(trainer, pl_module)


def searches_inside_a_fit(setup):
    finder = EveryEpoch(num_training_steps=3, update_attr=False)
    weights = fitted(setup, callbacks=[BackboneFinetuning(1), finder]).state_dict()
    assert_close(weights, fitted(setup, callbacks=[BackboneFinetuning(1)]).state_dict(), 1e-6)
    assert len(finder.optimal_lr.results["loss"]) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@setups(
    1, 2, strategies=EVERY, thorough=["offload-1", "disk-1", *(f"{name}-2" for name in EVERY if name not in SINGLE)]
)
def test_every_strategy(setup):
    run_checks(
        setup, [finds_the_rate_of_one_process, one_rank_runs_out_of_memory, leaves_no_trace, searches_inside_a_fit]
    )
    assert [path for path in Path().rglob("*") if path.suffix == ".ckpt"] == []


def test_on_two_ranks():
    run_checks(Setup("fsdp", 2), [finds_the_rate_of_one_process, partial(one_rank_runs_out_of_memory, first=2)])


def keeps_master_weights(setup):
    def fit(precision, tunes=False, callbacks=()):
        model = Model()
        strategy = L.strategies.ShardedStrategy(master_weights=True)
        trainer = setup.trainer(strategy=strategy, precision=precision, limit_val_batches=0, callbacks=list(callbacks))
        if tunes:
            Tuner(trainer).lr_find(model, min_lr=0.1, num_training=2, update_attr=False)
            assert_close(model.state_dict(), Model().state_dict(), 0)
        trainer.fit(model)
        return model.state_dict()

    for precision in ("bf16-true", "16-true"):
        expected = fit(precision)
        assert_close(fit(precision, tunes=True), expected, 0)
        assert_close(fit(precision, callbacks=[LearningRateFinder(0.1, 1, 2, update_attr=False)]), expected, 0)


@pytest.mark.thorough
def test_a_trial_does_not_round_float32_masters():
    Setup("zero2", 2).run(keeps_master_weights)


def test_python_state_is_put_back():
    class Counting(Model):
        seen = 0

        def __init__(self):
            super().__init__()
            self.steps, self.total, self.history = 0, torch.zeros(()), []

        def on_train_batch_start(self, batch, batch_idx):
            self.steps += 1
            self.seen += 1
            self.total += 1
            self.history.append(batch_idx)
            self.trainer.datamodule.position += 1

        def get_extra_state(self):
            return self.history

        def set_extra_state(self, state):
            self.history = state

    class Data(L.DataModule):
        position = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    model, data = Counting(), Data()
    curve = Tuner(ALONE.trainer()).lr_find(model, datamodule=data, num_training=2, update_attr=False)
    assert len(curve.results["lr"]) == 2
    assert (model.steps, model.seen, model.total, model.history, data.position) == (0, 0, 0, [], 0)


@pytest.mark.thorough
def test_forked_workers_hand_back_what_they_find():
    model = Small(count=100)
    tuner = Tuner(Setup("ddp_fork", 2).trainer(max_epochs=9))
    assert tuner.scale_batch_size(model) == model.batch_size == 8
    assert tuner.lr_find(model, **SWEEP).suggestion() == model.lr


def test_the_finders_set_their_values_and_a_resume_keeps_them():
    def finders():
        return [BatchSizeFinder(), LearningRateFinder(1e-3, 0.1, 15)]

    model = fitted(ALONE, callbacks=finders() + [ModelCheckpoint("out", "saved", every_n_train_steps=10)])
    assert model.batch_size == 8 and model.lr != 0.05
    assert_close(model.state_dict(), fitted(ALONE, lr=model.lr, batch_size=8).state_dict(), 0)

    resumed = Noisy()
    resumed.calls += 10
    ALONE.trainer(max_epochs=3, limit_val_batches=0, callbacks=finders()).fit(resumed, ckpt_path="out/saved.ckpt")
    assert (resumed.batch_size, resumed.lr) == (8, model.lr)
    assert_close(resumed.state_dict(), model.state_dict(), 0)


def test_refusals_leave_the_module_as_it_was():
    model, tuner = Small(), Tuner(ALONE.trainer())
    model.most = 0
    with pytest.raises(ValueError, match="Even a batch of one"):
        tuner.scale_batch_size(model)
    with pytest.raises(ValueError, match="passed in"):
        tuner.scale_batch_size(model, model.train_dataloader())
    with pytest.raises(ValueError, match="batch_arg_name"):
        tuner.scale_batch_size(model, batch_arg_name="size")
    with pytest.raises(ValueError, match="attr_name"):
        tuner.lr_find(model, attr_name="rate")
    with pytest.raises(torch.OutOfMemoryError):
        tuner.lr_find(model)
    assert (model.batch_size, model.lr) == (4, 0.05)
    assert_close(model.state_dict(), Small().state_dict(), 0)
