"""`global_batch_size`: the updates of a plain loop, and one run on any number of processes."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset

import fulmen as L
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.utilities import CombinedLoader
from support.any_size import Noisy, noise
from support.matrix import EVERY, TENSOR, Rows, Setup, assert_close, setups, weights
from support.nodes import DATA, Regression
from support.ranks import run_ranks

ONE = Setup("auto", 1)


# Against a plain loop


def plain_weights(size, drop_last=False, samples=24):
    model = Regression()
    optimizer = model.configure_optimizers()
    for batch in [*DataLoader(TensorDataset(*DATA[:samples]), size, drop_last=drop_last)] * 2:
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
    return model.state_dict()


class Rowwise(IterableDataset):
    def __iter__(self):
        return (DATA[index] for index in range(len(self)))

    def __len__(self):
        return 24


def compare_with_plain_loops(setup):
    by_sampler = DataLoader(DATA, batch_size=None, sampler=BatchSampler(range(24), 2, False))
    for size, loader, options, expected, updates in (
        (10, DataLoader(DATA, 2), {}, plain_weights(10), 6),
        (10, DataLoader(DATA, 2, drop_last=True), {}, plain_weights(10, drop_last=True), 4),
        (10, DataLoader(DATA, 2, drop_last=True), {"limit_train_batches": 7}, plain_weights(10, samples=14), 4),
        (8, DataLoader(DATA, 2), {"limit_train_batches": 0.5}, plain_weights(8, samples=12), 4),
        (8, by_sampler, {}, plain_weights(8), 6),
        (5, DataLoader(DATA, 5), {}, plain_weights(5), 10),  # Only one rank has work.
        (10, DataLoader(DATA, 3), {}, plain_weights(10), 6),  # batches of 3, 3, 3 and 1
        (7, DataLoader(DATA, 3, drop_last=True), {}, plain_weights(7, drop_last=True), 6),
        (5, DataLoader(DATA, 8), {}, plain_weights(5), 10),
        (10, DataLoader(Rowwise(), 2), {}, plain_weights(10), 6),
        (10, DataLoader(Rowwise(), 2), {"limit_train_batches": 7}, plain_weights(10, samples=14), 4),
    ):
        trainer = setup.trainer(global_batch_size=size, max_epochs=2, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(Regression(), loader)
        assert_close(weights(trainer), expected)
        assert trainer.global_step == trainer.estimated_stepping_batches == updates
        has_warned = any("gives work to only 1 of" in str(warning.message) for warning in caught)
        assert has_warned == (size == 5 and setup.world > 1 and trainer.is_global_zero)


@setups(1, 3, strategies=["ddp", "fsdp"], thorough=["fsdp-3"])
def test_an_update_is_that_of_a_plain_loop_over_global_batches(setup):
    setup.run(compare_with_plain_loops)


def test_a_logged_step_has_the_loss_of_its_whole_update():
    class Logs(Regression):
        def training_step(self, batch, batch_idx):
            self.log("mean", batch[1].mean())
            self.log("samples", float(len(batch[1])), reduce_fx="sum")
            return self.loss(batch)

    rows = Rows()
    ONE.trainer(global_batch_size=10, logger=rows, log_every_n_steps=1).fit(Logs(), DataLoader(DATA, 2))
    assert_close(rows.column("mean"), [part.mean().item() for part in DATA.tensors[1].split(10)])
    assert rows.column("samples") == [10, 10, 4]


# Against one process


class NoisyHooks(Noisy):
    """With such hooks, no step is steady."""

    def prepare_data(self):
        noise()

    def on_train_batch_start(self, batch, batch_idx):
        batch[0].add_(0.1 * noise())
        if self.global_rank == 0:
            noise()

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure)
        for group in optimizer.param_groups:
            group["momentum"] = 0.5 + 0.01 * batch_idx + 0.01 * noise()

    def on_train_epoch_end(self):
        self.shift += 0.1 * noise()


def fit_noisy(setup, kind=Noisy, seed=1, workers=0, ckpt_path=None, callbacks=(), size=10, **options):
    if seed is not None:
        L.seed_everything(seed)
    rows, ema, model = Rows(), L.callbacks.EMA(0.8), kind(workers)
    options = {"val_check_interval": 8, "limit_val_batches": 5, "num_sanity_val_steps": 1, **options}
    trainer = setup.trainer(
        global_batch_size=size,
        max_epochs=2,
        gradient_clip_val=0.5,
        logger=rows,
        log_every_n_steps=2,
        callbacks=[ema, *callbacks],
        **options,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This resume may not be exact")
        trainer.fit(model, ckpt_path=ckpt_path)
    return {
        "seen": model.seen,
        "validated_at": list(model.validated_at),
        "rows": list(rows.rows),
        "weights": weights(trainer),
        "later": trainer.validate(model, verbose=False),
    }


def assert_same_run(by_rank, expected):
    assert {place: seen for rank in by_rank for place, seen in rank["seen"].items()} == expected["seen"]
    for key in ("validated_at", "rows", "weights", "later"):
        assert_close(by_rank[0][key], expected[key])


class Stops(Noisy):
    def training_step(self, batch, batch_idx):
        self.trainer.should_stop |= (self.current_epoch, batch_idx) == (1, 13)
        return super().training_step(batch, batch_idx)


def fit_all_kinds(setup):
    """The last has 12 batches to an update, so that every rank has one in each step, and steps become steady."""
    return fit_noisy(setup), fit_noisy(setup, NoisyHooks, val_check_interval=0.5), fit_noisy(setup, Stops, size=24)


@setups(1, 3, 4, strategies=EVERY, thorough=[f"{name}-{ranks}" for name in EVERY[3:] for ranks in (3, 4)][1:])
def test_every_strategy_and_size_gives_the_same_run(setup):
    for by_rank, expected in zip(zip(*setup.run(fit_all_kinds), strict=True), fit_all_kinds(ONE), strict=True):
        assert_same_run(by_rank, expected)


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", TENSOR)
def test_tensor_parallel_gives_the_same_run(strategy):
    assert_same_run(Setup(strategy, 2).run(fit_noisy), fit_noisy(ONE))


def test_batches_epochs_and_seeds_each_have_their_own_draws():
    first, second = fit_noisy(ONE)["seen"], fit_noisy(ONE, seed=2)["seen"]
    assert len({drawn for run in (first, second) for _, _, drawn in run.values()}) == 2 * 2 * 24
    orders = [
        tuple(row for index in range(24) for row in run[epoch, index][1]) for run in (first, second) for epoch in (0, 1)
    ]
    assert len(set(orders)) == 4
    assert all(sorted(order) == list(range(47)) for order in orders)
    assert fit_noisy(ONE, seed=None)["seen"] != second  # A script's next fit does not repeat the last one's.


def test_workers_draw_what_the_main_process_would():
    assert_same_run([fit_noisy(ONE, workers=1)], fit_noisy(ONE))


@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({"val_check_interval": 8}, [2, 4, 5, 7, 9, 10]),  # after the batches 8, 16 and 24
        ({"val_check_interval": 0.5}, [3, 5, 8, 10]),
        ({"val_check_interval": 15, "check_val_every_n_epoch": None}, [3, 7, 10]),
    ],
)
def test_validation_waits_for_the_end_of_the_update(options, updates):
    assert fit_noisy(ONE, **options)["validated_at"] == updates


def test_a_seed_in_a_hook_gives_every_validation_the_same_noise():
    class SameNoise(Noisy):
        def on_validation_start(self):
            torch.manual_seed(5)

        def validation_step(self, batch, batch_idx):
            self.log("noise", noise())

    assert len({row["noise"] for row in fit_noisy(ONE, SameNoise)["rows"] if "noise" in row}) == 1


def test_a_stop_waits_for_the_end_of_the_update():
    assert max(fit_noisy(ONE, Stops)["seen"]) == (1, 14)


# Resuming


class SaveAndStop(L.Callback):
    """Saves after the step that holds this batch."""

    def __init__(self, epoch, batch):
        self.place = epoch, batch

    def on_train_batch_end(self, trainer, *_):
        if (trainer.current_epoch, trainer.progress.position) > self.place and not trainer.should_stop:
            trainer.save_checkpoint("stop.ckpt")
            trainer.should_stop = True


def go_on(setup, stop, seed):
    path = "stop.ckpt" if Path("stop.ckpt").exists() else None
    return fit_noisy(setup, seed=seed, ckpt_path=path, callbacks=[SaveAndStop(*stop)] if stop else [])


@pytest.mark.parametrize(
    ("strategies", "stops"),
    [
        pytest.param(("zero2", "fsdp"), [(0, 6), (1, 9)], id="inside an update, then between two"),
        pytest.param(("fsdp", "ddp"), [(0, 14), (1, 5)], id="the reverse", marks=pytest.mark.thorough),
        pytest.param(("ddp", "zero1"), [(0, 23), (1, 20)], id="at the epochs' ends", marks=pytest.mark.thorough),
    ],
)
def test_a_run_on_four_then_three_then_one_process_equals_an_unbroken_one(strategies, stops):
    expected = fit_noisy(ONE)
    # The later starts have other seeds, as those of a script that sets none.
    parts = Setup(strategies[0], 4).run(go_on, stops[0], 1) + Setup(strategies[1], 3).run(go_on, stops[1], 2)
    last = go_on(ONE, None, 3)
    assert min(last["seen"], default=(1, 23)) > stops[1]
    assert {place: seen for part in (*parts, last) for place, seen in part["seen"].items()} == expected["seen"]
    assert_close(last["weights"], expected["weights"])
    assert_close(last["rows"][-2:], expected["rows"][-2:])


@pytest.mark.thorough
def test_an_update_that_one_process_has_begun_is_finished_by_three():
    expected = fit_noisy(ONE)
    go_on(ONE, (0, 5), 1)
    assert_close(Setup("ddp", 3).run(go_on, None, 1)[0]["weights"], expected["weights"])


def resume_with(size, batch_size, after_batch=3, before=8):
    ONE.trainer(global_batch_size=before, callbacks=[SaveAndStop(0, after_batch)]).fit(
        Regression(), DataLoader(DATA, 2)
    )
    trainer = ONE.trainer(global_batch_size=size, max_epochs=2)
    trainer.fit(Regression(), DataLoader(DATA, batch_size), ckpt_path="stop.ckpt")
    return trainer


def test_other_sizes_resume_from_the_end_of_an_update_only():
    with pytest.warns(UserWarning, match="another batch size"):
        assert_close(weights(resume_with(8, 4)), plain_weights(8))
    assert resume_with(4, 2).global_step == 1 + 4 + 6
    assert resume_with(10, 2, after_batch=11).global_step == 3 + 3
    for size, after_batch in ((10, 3), (4, 1)):
        with pytest.raises(ConfigurationError, match=f"had global_batch_size=8 .* has global_batch_size={size}"):
            resume_with(size, 2, after_batch)


def test_a_resume_that_adds_or_drops_the_argument_warns():
    with pytest.warns(UserWarning, match="run without global_batch_size"):
        assert resume_with(8, 2, before=None).global_step == 4 + 2 + 3
    with pytest.warns(UserWarning, match="run with global_batch_size, and this one has none"):
        assert resume_with(None, 2).global_step == 1 + 8 + 12


# Other settings


def test_a_hook_may_change_the_size_between_epochs():
    def grow(trainer, _):
        trainer.global_batch_size = 4 * (1 + 2 * trainer.current_epoch)

    model, callback = Regression(), L.callbacks.LambdaCallback(on_train_epoch_start=grow)
    ONE.trainer(global_batch_size=4, max_epochs=2, callbacks=[callback]).fit(model, DataLoader(DATA, 4))
    assert model.steps == [0, 1, 2, 3, 4, 5, 6, 6, 6, 7, 7, 7]


class Manual(Regression):
    automatic_optimization = False


class TakesIterator(Regression):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class LineSearch(Regression):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class Accumulates(Regression):
    def on_train_batch_end(self, *_):
        self.trainer.accumulate_grad_batches = 3


def deepspeed(**keys):
    return {"strategy": L.strategies.DeepSpeedStrategy(config={"zero_optimization": {"stage": 1}, **keys})}


LOADER = DataLoader(DATA, 2)


@pytest.mark.parametrize(
    ("message", "options", "kind", "loader"),
    [
        ("global_batch_size=0 is not valid", {"global_batch_size": 0}, Regression, LOADER),
        ("global_batch_size=2.5 is not valid", {"global_batch_size": 2.5}, Regression, LOADER),
        ("sets accumulate_grad_batches itself", {"accumulate_grad_batches": 2}, Regression, LOADER),
        ("use_distributed_sampler=False", {"use_distributed_sampler": False}, Regression, LOADER),
        ("global_batch_size=5 or 10, or a batch size .* such as 4", {}, Regression, DataLoader(Rowwise(), 5)),
        ("one global batch", {"global_batch_size": 26}, Regression, DataLoader(DATA, 2, drop_last=True)),
        ("give Rowwise an attribute batch_size", {}, Regression, DataLoader(Rowwise(), None)),
        ("is a list", {}, Regression, [LOADER, LOADER]),
        ("is a CombinedLoader", {}, Regression, CombinedLoader([LOADER, LOADER])),
        ("Remove the sampler", {}, Regression, DataLoader(DATA, 2, sampler=DistributedSampler(DATA, 1, 0))),
        ("does not tell", {}, Regression, DataLoader(DATA, batch_sampler=[[0, 1], [2]])),
        ("manual optimization", {}, Manual, LOADER),
        ("dataloader_iter", {}, TakesIterator, LOADER),
        ("LBFGS .* cannot accumulate the 4 batches", {}, LineSearch, LOADER),
        ("has been set to 3", {}, Accumulates, LOADER),
        ("Remove it", {"callbacks": [L.callbacks.GradientAccumulationScheduler({4: 2})]}, Regression, LOADER),
        ("decides both", deepspeed(train_batch_size=4), Regression, LOADER),
        ("decides both", deepspeed(gradient_accumulation_steps=4), Regression, LOADER),
        ("more than the 12 batches", {"val_check_interval": 13}, Noisy, LOADER),
    ],
)
def test_conflicting_settings_are_refused_before_the_first_update(message, options, kind, loader):
    model = kind()
    with pytest.raises(ConfigurationError, match=message):
        ONE.trainer(**{"global_batch_size": 8, **options}).fit(model, loader)
    assert_close(model.state_dict(), kind().state_dict(), tolerance=0)


def fit_with_deepspeed_sizes():
    options = deepspeed(train_batch_size=10, train_micro_batch_size_per_gpu=2)
    trainer = ONE.trainer(global_batch_size=10, max_epochs=2, **options)
    trainer.fit(Regression(), LOADER)
    return weights(trainer)


def test_a_deepspeed_config_may_name_the_same_sizes():
    assert_close(run_ranks(1, fit_with_deepspeed_sizes), [plain_weights(10)])


def find_rate(setup):
    finder = L.callbacks.LearningRateFinder(num_training_steps=4, early_stop_threshold=None, update_attr=False)
    return fit_noisy(setup, callbacks=[finder])["weights"], finder.optimal_lr.results


@pytest.mark.thorough
def test_the_tuner_finds_the_same_curve_at_any_size_and_leaves_the_run_alone():
    expected = fit_noisy(ONE)["weights"], find_rate(ONE)[1]
    assert len(expected[1]["loss"]) == 4
    assert_close(Setup("ddp", 2).run(find_rate)[0], expected)


def test_the_tuner_refuses_to_choose_the_batch_size():
    with pytest.raises(ConfigurationError, match="the batch size is part of the run"):
        fit_noisy(ONE, callbacks=[L.callbacks.BatchSizeFinder(batch_arg_name="workers")])


def test_a_fault_is_replayed_with_the_draws_of_its_step():
    drawn = []

    class Fails(Regression):
        def training_step(self, batch, batch_idx):
            drawn.append(torch.rand(()).item())
            return self.loss(batch) * (torch.nan if batch_idx == 2 else 1)

    with pytest.raises(FloatingPointError):
        ONE.trainer(global_batch_size=2).fit(Fails(), LOADER)
    assert drawn.count(drawn[2]) > 1


def test_batch_norm_gets_a_warning():
    model = Regression()
    model.layer = nn.Sequential(nn.BatchNorm1d(3), model.layer)
    with pytest.warns(UserWarning, match="'layer.0' is a BatchNorm layer"):
        ONE.trainer(global_batch_size=8).fit(model, LOADER)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_dropout_on_a_gpu_follows_the_batch():
    class DrawsMore(Noisy):
        def on_train_batch_end(self, *_):
            torch.rand(100, device=self.device)

    first, second = (fit_noisy(ONE, kind, accelerator="cuda")["weights"] for kind in (Noisy, DrawsMore))
    assert_close(first, second)
