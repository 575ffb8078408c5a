"""A resumed run is the unbroken run."""

import itertools
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

import fulmen as L
from support.matrix import DISTRIBUTED, EVERY, Setup, assert_close, setups, weights
from support.resuming import Model, Samples, SavesEverywhere, assert_identical, noise, train

ONE = Setup("auto", 1)
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


def resume_from_everywhere(setup, options, every=1, steps_only=False):
    saver = SavesEverywhere()
    unbroken = train(setup, callbacks=[saver], **options)
    assert_identical(train(setup, **options), unbroken, "saving changed the run")
    for path in (saver.after_steps if steps_only else saver.paths[:-1])[::every]:
        # Under another seed, nothing can be right by chance.
        assert_identical(train(setup, path, seed=1, **options), unbroken, path)
    return unbroken["counts"]


def check_resumes_from_any_step(setup, loader):
    every = 4 if setup.strategy.endswith("offload") else 1  # "disk" and the flags without offload cover the rest
    counts = setup.run(resume_from_everywhere, {"loader": loader}, every, bool(loader))
    assert counts == [{"epoch_start": 3, "update": 9, "validation": 3, "epoch_end": 3}] * setup.world


@setups(1, 2, strategies=EVERY, thorough=["zero2-2", "zero1-2", "zero2_offload-2", "fsdp_offload-2"])
def test_a_resume_from_any_step_is_bit_identical(setup):
    check_resumes_from_any_step(setup, {})


@setups(
    1,
    2,
    strategies=EVERY,
    thorough=["ddp-2", "offload-1", "disk-1", "zero1-2", "zero2-2", "fsdp-2", "zero2_offload-2", "fsdp_offload-2"],
)
def test_a_resume_from_any_step_is_bit_identical_with_loader_workers(setup):
    check_resumes_from_any_step(setup, WORKERS)


@setups(1, 2)
def test_a_resume_inside_an_accumulation_window(setup):
    options = {"accumulate_grad_batches": 3, "val_check_interval": 1, "max_epochs": 1, "gradient_clip_val": 1.0}
    assert setup.run(resume_from_everywhere, options)[0]["update"] == 1


@pytest.mark.parametrize(
    "options",
    [{"loader": {**WORKERS, "persistent_workers": True}}, {"precision": "16-mixed"}, {"precision": "64-true"}],
    ids=["persistent-workers", "loss-scaler", "doubles"],
)
def test_a_resume_with(options):
    assert resume_from_everywhere(ONE, options, every=2)["epoch_end"] == 3


def test_a_run_that_stopped_at_max_steps_goes_on_inside_its_epoch():
    train(ONE, max_steps=4, callbacks=[L.callbacks.ModelCheckpoint("run", save_last=True)])
    resumed = train(ONE, "run/last.ckpt", seed=1)
    assert_close(resumed["weights"], train(ONE)["weights"], tolerance=0)


# Portability

#: Each of these is paired with one device and with uneven shards. All the others are paired with each other.
OFFLOADED = [Setup("offload", 1), Setup("disk", 1), Setup("zero2_offload", 2), Setup("fsdp_offload", 2)]
PLACES = [ONE, *(Setup(name, world) for name in DISTRIBUTED for world in (2, 3)), *OFFLOADED]


def at_global_batch_6(setup, ckpt_path=None, **options):
    return train(
        setup,
        ckpt_path,
        is_noisy=False,
        samples=11,
        batch_size=1,
        max_epochs=2,
        accumulate_grad_batches=6 // setup.world,
        **options,
    )


def save_all(_, places):
    for place in places:
        saver = L.callbacks.ModelCheckpoint(str(place), "{step}", every_n_train_steps=1, save_top_k=-1)
        at_global_batch_6(place, callbacks=[saver], max_steps=1)


def resume_all(_, places, sources):
    return {
        (source, target): at_global_batch_6(target, f"{source}/step=1.ckpt", seed=0)
        for source, target in itertools.product(sources, places)
        if {source, target}.isdisjoint(OFFLOADED) or {source, target} & {ONE, Setup("fsdp", 3)}
    }


@pytest.mark.parametrize(
    "source",
    [place if place == Setup("fsdp", 3) else pytest.param(place, marks=pytest.mark.thorough) for place in PLACES],
    ids=str,
)
def test_every_pair_of_strategies_and_process_counts_continues_alike(source):
    groups = [(Setup("ddp", world), [place for place in PLACES if place.world == world]) for world in (1, 2, 3)]
    source.run(save_all, [source])
    expected = at_global_batch_6(ONE)
    for launcher, places in groups:
        for pair, result in launcher.run(resume_all, places, [source])[0].items():
            assert result["counts"] == expected["counts"], pair
            assert_close(result["weights"], expected["weights"], tolerance=1e-6)
            # The first epoch's means span the checkpoint.
            for name in ("loss_epoch", "object", "val"):
                assert_close(*([row[name] for row in run["rows"] if name in row] for run in (result, expected)))


# Data that keeps its own place


class Numbers(IterableDataset):
    def __init__(self):
        self.next, self.reads = 0, []

    def __len__(self):
        return 5

    def __iter__(self):
        while True:
            self.reads.append(self.next)
            self.next += 1
            yield float(self.next - 1)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Sees(L.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(1, 1), []

    def training_step(self, batch, batch_idx):
        self.seen.append((torch.as_tensor(batch).tolist(), noise()))
        return self.layer(torch.ones(1)).sum()

    def configure_optimizers(self):
        self.total = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)


def seen_after_each_save(make_loader):
    """What the unbroken run saw, and what each resumed run saw."""
    L.seed_everything(0, verbose=False)
    unbroken, saver, resumed = Sees(), SavesEverywhere(), []
    ONE.trainer(max_epochs=2, callbacks=[saver]).fit(unbroken, make_loader())
    for path in saver.paths:
        L.seed_everything(1, verbose=False)
        module = Sees()
        ONE.trainer(max_epochs=2).fit(module, make_loader(), ckpt_path=path)
        resumed.append((L.load_checkpoint(path)["global_step"], module.seen))
    return unbroken.seen, resumed


class Shuffles(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(4), 4))


class OwnGenerators(Sampler):
    def __init__(self):
        self.python, self.numpy = random.Random(), numpy.random.default_rng()

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(self.numpy.permutation(self.python.sample(range(9), 4)).tolist())


def torchdata(dataset, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(dataset, **options)


LOADERS = {
    "stateful-data-set": lambda: DataLoader(Numbers()),
    "replayed": lambda: DataLoader(Shuffles()),
    "replayed-in-workers": lambda: DataLoader(Shuffles(), **{**WORKERS, "num_workers": 1}),
    "list": lambda: [1, 2, 3],
    "own-generators": lambda: DataLoader(range(9), sampler=OwnGenerators()),
    "torch-generator": lambda: DataLoader(
        range(4), shuffle=True, generator=torch.Generator().manual_seed(random.randrange(99))
    ),
    "combined": lambda: [DataLoader(range(5), shuffle=True), DataLoader(range(2), shuffle=True)],
    "torchdata-stream": lambda: torchdata(Numbers()),
    "torchdata-augmented": lambda: torchdata(Samples(3, True), shuffle=True, **{**WORKERS, "num_workers": 1}),
}


@pytest.mark.filterwarnings("error:This resume may not be exact")
@pytest.mark.parametrize("kind", LOADERS)
def test_each_kind_of_data_goes_on_where_it_was(kind):
    unbroken, resumed = seen_after_each_save(LOADERS[kind])
    for step, seen in resumed:
        assert seen == unbroken[step:], step


def test_nothing_before_the_place_is_loaded_again():
    class Logs(list):
        reads = []

        def __getitem__(self, index):
            self.reads.append(index)
            return index

    for dataset, expected in ((Logs(range(5)), [2, 3, 4]), (Numbers(), [3, 4])):  # item 2 had been read ahead
        trainer, module = ONE.trainer(max_steps=2), Sees()
        trainer.fit(Sees(), DataLoader(dataset))
        trainer.save_checkpoint("two.ckpt")
        dataset.reads.clear()
        ONE.trainer().fit(module, DataLoader(dataset), ckpt_path="two.ckpt")
        assert [batch for (batch,), _ in module.seen] == [2, 3, 4]
        assert (dataset.reads, module.total) == (expected, 5)


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return (random.SystemRandom().random() for _ in range(4))


class UnrepeatableSampler(Sampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(10**6), 4))


@pytest.mark.parametrize(
    "make_loader", [lambda: DataLoader(Unrepeatable()), lambda: DataLoader(range(10**6), sampler=UnrepeatableSampler())]
)
def test_an_inexact_resume_says_so_once(make_loader):
    trainer = ONE.trainer(max_steps=2)
    trainer.fit(Sees(), make_loader())
    trainer.save_checkpoint("two.ckpt")
    with pytest.warns(UserWarning, match="may not be exact") as caught:
        ONE.trainer(max_epochs=2).fit(Sees(), make_loader(), ckpt_path="two.ckpt")
    assert sum("may not be exact" in str(warning.message) for warning in caught) == 1


# What hooks do to the run


class Unfreezes(L.Module):
    """Trains only the head at first. From the second epoch on, the body too, in a group of its own."""

    def __init__(self):
        super().__init__()
        self.body, self.unused, self.head = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3), nn.Linear(3, 1)

    def on_train_epoch_start(self):
        self.scale = 1 + self.current_epoch  # in no checkpoint
        self.optimizers().param_groups[0]["lr"] *= 0.5  # must not happen twice
        if self.current_epoch == 1:
            self.optimizers().add_param_group({"params": list(self.body.requires_grad_().parameters())})
        if self.current_epoch == 2:
            self.head.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return self.scale * self.head(self.body(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam([*self.head.parameters(), *self.unused.parameters()], lr=0.1)


class AccumulatesByHand(Unfreezes):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class SavesFirst(SavesEverywhere):
    on_train_start = SavesEverywhere.save


def unfreeze(setup):
    def fit(cls, ckpt_path=None, callbacks=()):
        L.seed_everything(0, verbose=False)
        trainer = setup.trainer(max_epochs=3, callbacks=list(callbacks))
        trainer.fit(cls(), DataLoader(Samples(2 * setup.world, False)), ckpt_path=ckpt_path)
        return weights(trainer)

    for cls in (Unfreezes, AccumulatesByHand):
        saver = SavesFirst()
        expected = fit(cls)
        assert_close(fit(cls, callbacks=[saver]), expected, tolerance=0)
        for path in saver.paths:
            assert_close(fit(cls, path), expected, tolerance=0)
    return len(saver.paths)


@setups(1, 2, thorough=["disk-1", "zero1-2"])
def test_layers_that_were_unfrozen_frozen_or_never_trained_resume(setup):
    assert setup.run(unfreeze) == [10] * setup.world


# Restoring in parts


def restored(restore, lr=0.05):
    class Looks(L.Callback):
        def on_train_start(self, trainer, pl_module):
            optimizer = trainer.optimizers[0]
            self.found = {
                "weights": torch.equal(
                    pl_module.head.weight, L.load_checkpoint("four.ckpt")["state_dict"]["head.weight"]
                ),
                "moments": bool(optimizer.state),
                "lr": optimizer.param_groups[0]["lr"],
                "scheduler": trainer.lr_scheduler_configs[0].scheduler.last_epoch,
                "step": trainer.global_step,
            }

    looks, data = Looks(), DataLoader(Samples(5, False))
    ONE.trainer(max_steps=5, callbacks=[looks]).fit(Model(lr=lr), data, data, ckpt_path="four.ckpt", restore=restore)
    return looks.found


def test_a_checkpoint_is_restored_in_parts():
    trainer, data = (
        ONE.trainer(callbacks=[L.callbacks.ModelCheckpoint(".", "four", every_n_train_steps=4)]),
        DataLoader(Samples(5, False)),
    )
    trainer.fit(Model(), data, data)
    everything = {"weights": True, "moments": True, "lr": pytest.approx(0.05 * 0.9**4), "scheduler": 4, "step": 4}
    assert restored(None) == everything
    assert restored("weights") == {"weights": True, "moments": False, "lr": 0.05, "scheduler": 0, "step": 0}
    assert restored(["weights", "schedule", "progress"]) == {**everything, "moments": False}
    assert restored(["weights", "optimizer", "progress"], lr=0.2) == {**everything, "lr": 0.2, "scheduler": 0}
    with pytest.raises(ValueError, match=r"lr of parameter group 0 was 0\.05 and is now 0\.2.*restore="):
        restored(None, lr=0.2)
    with pytest.raises(ValueError, match="Did you mean 'optimizer'"):
        restored("optimizers")


def test_without_a_schedule_another_rate_takes_effect():
    class Faster(Sees):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.3)

    first, second = ONE.trainer(), ONE.trainer(max_epochs=2)
    first.fit(Sees(), [1])
    first.save_checkpoint("first.ckpt")
    second.fit(Faster(), [1], ckpt_path="first.ckpt")
    assert second.optimizers[0].param_groups[0]["lr"] == 0.3


@pytest.mark.parametrize("saved_after", [3, 4])
def test_a_run_goes_on_from_lightnings_own_checkpoint(saved_after):
    lightning = pytest.importorskip("lightning.pytorch")

    def model(package):
        class Regression(package.LightningModule):
            def __init__(self, width=4):
                super().__init__()
                self.save_hyperparameters()
                torch.manual_seed(0)
                self.net = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1))

            def training_step(self, batch, batch_idx):
                return self.net(batch).square().mean()

            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
                return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        return Regression

    data, theirs = DataLoader(Samples(3, False)), model(lightning)(width=6)
    savers = [
        lightning.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, **when)
        for when in ({}, {"every_n_train_steps": 4})
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    lightning.Trainer(max_epochs=3, callbacks=savers, **quiet).fit(theirs, data)

    path = f"step={saved_after}.ckpt"
    ours, trainer = model(L).load_from_checkpoint(path), ONE.trainer(max_epochs=3)
    trainer.fit(ours, data, ckpt_path=path)
    assert (ours.hparams.width, trainer.global_step, trainer.progress.logger_step) == (6, 9, 9)
    assert_close(ours.state_dict(), theirs.state_dict(), tolerance=0)
