"""Resuming with another batch size, data set or number of processes, and from a save after training has stopped."""

import random
import warnings

import numpy
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.data import draw_counts
from fulmen.strategies.common import rng
from support.matrix import DISTRIBUTED, Setup, assert_close, setups, weights
from support.resuming import Sees, seen_by_all
from support.sharding import run_checks

ONE = Setup("auto", 1)


def fit(setup, loader, ckpt_path=None, module=None, save=None, **options):
    """The trainer, the batches of all ranks in order, and the reasons for which the resume may not be exact."""
    L.seed_everything(0 if ckpt_path is None else 1, verbose=False)
    trainer, module = setup.trainer(**options), module or Sees()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, loader, ckpt_path=ckpt_path)
    if save:
        trainer.save_checkpoint(save)
    doubts = [str(warning.message) for warning in caught if "may not be exact" in str(warning.message)]
    return trainer, seen_by_all(trainer), trainer.strategy.broadcast(" ".join(doubts))


def flat(batches):
    return [sample for batch in batches for sample in batch]


# Another batch size or data set


def larger_batches_go_on_by_samples(setup):
    steps = 10 // setup.world
    _, whole, _ = fit(setup, DataLoader(range(60), 4, shuffle=True))
    fit(setup, DataLoader(range(60), 4, shuffle=True), max_steps=steps, save="ten.ckpt")
    trainer, seen, doubts = fit(setup, DataLoader(range(60), 8, shuffle=True), "ten.ckpt", max_steps=20, max_epochs=-1)
    assert (trainer.global_step, [len(batch) for batch in seen[:4]]) == (20, [8, 8, 4, 8])
    assert flat(seen[:3]) == flat(whole)[40:]
    assert "after its first 40 samples" in doubts


def a_shorter_epoch_ends_with_its_update_and_the_next_one_follows(setup):
    options = {"accumulate_grad_batches": 4, "max_epochs": 2}
    saver = SavesAt(batches=2, path="inside.ckpt")
    fit(setup, DataLoader(range(40), 4), callbacks=[saver], **options)
    module = Sees()
    trainer, seen, doubts = fit(setup, DataLoader(range(6), 2), "inside.ckpt", module, **options)
    assert (flat(seen), trainer.global_step, trainer.current_epoch) == (list(range(6)), 2, 2)
    # Both updates have the gradient 1.
    assert_close(weights(trainer)["layer.bias"], torch.tensor([-0.2]))
    assert "another batch size, length or order" in doubts


class SavesAt(L.Callback):
    def __init__(self, batches, path):
        self.batches, self.path = batches, path

    def on_train_batch_end(self, trainer, *_):
        if trainer.progress.total_batches == self.batches:
            trainer.save_checkpoint(self.path)


class Stream(IterableDataset):
    def __len__(self):
        return 30

    def __iter__(self):
        return iter(range(30))


class StatefulStream(Stream):
    next = 0

    def __iter__(self):
        while self.next < 30:
            self.next += 1
            yield self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def in_groups(size):
    return [list(range(start, min(30, start + size))) for start in range(0, 30, size)]


LOADERS = {
    "map-style": lambda size: DataLoader(range(30), size),
    "batch-sampler": lambda size: DataLoader(range(30), batch_sampler=in_groups(size)),
    "stream": lambda size: DataLoader(Stream(), size),
    "stateful-stream": lambda size: DataLoader(StatefulStream(), size),
}


@pytest.mark.parametrize("size", [2, 3, 7, 11])
@pytest.mark.parametrize("kind", LOADERS)
def test_each_sample_comes_once_at_any_new_batch_size_and_the_next_resume_is_exact(kind, size):
    fit(ONE, LOADERS[kind](4), max_steps=2, save="first.ckpt")
    trainer, seen, doubts = fit(ONE, LOADERS[kind](size), "first.ckpt", callbacks=[SavesAt(3, "second.ckpt")])
    assert (flat(seen), trainer.progress.epoch) == (list(range(8, 30)), 1)
    assert "batch size" in doubts
    assert fit(ONE, LOADERS[kind](size), "second.ckpt")[1:] == (seen[1:], "")


def test_several_loaders_each_go_on_by_their_samples():
    class SeesBoth(Sees):
        def training_step(self, batch, batch_idx):
            return super().training_step(torch.cat(batch), batch_idx)

    def loaders(size):
        return [DataLoader(range(12), size), DataLoader(range(100, 103))]

    fit(ONE, loaders(2), module=SeesBoth(), max_steps=2, save="first.ckpt")
    _, seen, _ = fit(ONE, loaders(3), "first.ckpt", SeesBoth(), callbacks=[SavesAt(3, "second.ckpt")])
    assert seen == [[4, 5, 102], [6, 7, 8, 100], [9, 10, 11, 101]]
    assert fit(ONE, loaders(3), "second.ckpt", SeesBoth())[1:] == (seen[1:], "")


def test_a_lower_limit_ends_the_epoch_and_not_the_fit():
    fit(ONE, DataLoader(range(9)), max_steps=5, save="five.ckpt")
    assert fit(ONE, DataLoader(range(9)), "five.ckpt", limit_train_batches=2, max_epochs=2)[1] == [[0], [1]]


# The epoch's sums


class LogsMeans(Sees):
    def __init__(self, fails_at=None):
        super().__init__()
        self.logged, self.by_hand, self.fails_at = torchmetrics.MeanMetric(), torchmetrics.MeanMetric(), fails_at

    def training_step(self, batch, batch_idx):
        self.logged.update(batch.float())
        self.by_hand.update(batch.float())
        self.log("mean", batch.float().mean(), on_step=False, on_epoch=True)
        self.log("object", self.logged, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_):
        if self.global_step == self.fails_at:
            raise KeyError("a fault")

    def on_train_epoch_end(self):
        self.log("by_hand", self.by_hand.compute())
        self.by_hand.reset()


def assert_resumes_the_mean(setup, path, is_exact=True):
    trainer, seen, doubts = fit(setup, DataLoader(range(10)), path, LogsMeans())
    assert (seen, not doubts) == ([[8], [9]], is_exact), path
    assert [trainer.callback_metrics[name].item() for name in ("mean", "object", "by_hand")] == [4.5] * 3, path


def every_save_after_a_stop_has_the_sums(setup):
    last = ModelCheckpoint("last", every_n_train_steps=3, save_last=True)
    savers = [last, ModelCheckpoint("end", "epoch", save_on_train_epoch_end=True)]
    fit(setup, DataLoader(range(10)), None, LogsMeans(), "after.ckpt", max_steps=8 // setup.world, callbacks=savers)
    # A run that has nothing left to do hands them on.
    fit(setup, DataLoader(range(10)), "after.ckpt", LogsMeans(), "again.ckpt", max_steps=8 // setup.world)
    for path in ("after.ckpt", "last/last.ckpt", "end/epoch.ckpt", "again.ckpt"):
        assert_resumes_the_mean(setup, path)


@setups(1, 2, thorough=["disk-1", "zero1-2", "zero2-2"])
def test_changed_data_and_saves_after_a_stop(setup):
    checks = [
        larger_batches_go_on_by_samples,
        a_shorter_epoch_ends_with_its_update_and_the_next_one_follows,
        every_save_after_a_stop_has_the_sums,
    ]
    run_checks(setup, checks)


def test_a_save_after_a_failure_has_the_sums():
    trainer = ONE.trainer()
    with pytest.raises(KeyError):
        trainer.fit(LogsMeans(fails_at=8), DataLoader(range(10)))
    trainer.save_checkpoint("rescued.ckpt")
    assert_resumes_the_mean(ONE, "rescued.ckpt", is_exact=False)


def test_a_save_that_lacks_the_gradients_of_an_unfinished_update_says_so():
    class Stops(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    options = {"accumulate_grad_batches": 2}
    fit(ONE, DataLoader(range(4)), callbacks=[Stops(), ModelCheckpoint(".", save_last=True)], save="a.ckpt", **options)
    assert "inside a gradient accumulation" in fit(ONE, DataLoader(range(4)), "a.ckpt", **options)[2]
    assert fit(ONE, DataLoader(range(4)), "last.ckpt", **options)[2] == ""


# Another number of processes


class Drops(Sees):
    """It draws from each generator, and more for some batches than for others."""

    def training_step(self, batch, batch_idx):
        noise = nn.functional.dropout(torch.ones(700 + int(batch[0]))).mean() + random.random() + numpy.random.rand()
        return super().training_step(batch, batch_idx) * noise


class Shuffles:
    def __len__(self):
        return 13

    def __iter__(self):
        order = numpy.random.permutation(random.sample(range(13), 13))
        return iter(order[torch.randperm(13)].tolist())


def three_epochs(setup, ckpt_path=None, saves=()):
    loader, callbacks = DataLoader(range(13), sampler=Shuffles()), [SavesAt(*save) for save in saves]
    options = {"max_epochs": 3, "accumulate_grad_batches": 6 // setup.world, "callbacks": callbacks}
    trainer, seen, doubts = fit(setup, loader, ckpt_path, Drops(), **options)
    assert doubts == ""
    return seen, weights(trainer)


def resume_twice(setup, saved_after):
    seen, trained = three_epochs(setup, "first.ckpt", [(saved_after + 6 // setup.world - 1, "second.ckpt")])
    assert_close(three_epochs(setup, "second.ckpt")[1], trained, tolerance=0)
    return seen, trained


def strategy_pairs():
    for name in DISTRIBUTED:
        for first, second in ((2, 1), (1, 2), (3, 2), (2, 3)):
            setups = [ONE if world == 1 else Setup(name, world) for world in (first, second)]
            is_default = name == "ddp" and 3 not in (first, second)
            yield pytest.param(*setups, marks=() if is_default else pytest.mark.thorough)


@pytest.mark.parametrize(("first", "second"), list(strategy_pairs()), ids=str)
def test_later_epochs_keep_their_order_on_another_number_of_processes(first, second):
    saved_after = 6 // first.world
    unbroken, trained = first.run(three_epochs, None, [(saved_after, "first.ckpt")])[0]
    resumed, resumed_weights = second.run(resume_twice, saved_after)[0]
    assert resumed == unbroken[6:]
    # Then each batch has its own dropout too, but under fsdp a filler batch advances its rank's stream.
    if first.world % second.world == 0 and first.strategy != "fsdp":
        assert_close(resumed_weights, trained)
    back, _ = first.run(three_epochs, "second.ckpt")[0]
    assert back == unbroken[12 - second.world :]


def test_a_step_that_sets_a_seed_cannot_be_counted(monkeypatch):
    monkeypatch.setattr(draw_counts, "_MAX_WORDS", 10_000)
    before = rng.capture()
    torch.rand(5000), random.random()
    assert draw_counts.count_draws(before, rng.capture()) == {"torch": 5000, "python": 2, "numpy": 0}
    torch.manual_seed(1234)
    assert draw_counts.count_draws(before, rng.capture()) is None


def own_share(setup, ckpt_path=None, **options):
    trainer = setup.trainer()
    trainer.strategy.connect()
    sampler = DistributedSampler(range(24), setup.world, trainer.global_rank)
    return fit(setup, DataLoader(range(24), 2, sampler=sampler), ckpt_path, **options)[1]


def save_own_share(setup):
    return own_share(setup, max_steps=2, save="two.ckpt")


@pytest.mark.thorough
def test_a_distributed_sampler_goes_on_by_the_samples_of_all_ranks():
    before = Setup("ddp", 2).run(save_own_share)[0]
    assert sorted(flat(before + own_share(ONE, "two.ckpt"))) == list(range(24))
