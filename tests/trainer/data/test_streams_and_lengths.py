"""Streams whose state is not whole, and samplers whose length is wrong."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from fulmen.callbacks import ModelCheckpoint
from support.matrix import Setup, setups
from support.resuming import Sees, seen_by_all
from support.sharding import run_checks

ONE = Setup("auto", 1)
pytestmark = pytest.mark.filterwarnings("error:This resume may not be exact", "error:.*more batches than")


def seen(setup, loader, ckpt_path=None, module=None, **options):
    trainer = setup.trainer(**options)
    trainer.fit(module or Sees(), loader, ckpt_path=ckpt_path)
    return seen_by_all(trainer)


def each_step():
    return [ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)]


# Hugging Face streams


def numbers():
    return ({"x": number} for number in range(40))


def column(rows):
    return torch.tensor([row["x"] for row in rows])


def stream(**shuffle):
    samples = pytest.importorskip("datasets").IterableDataset.from_generator(numbers)
    return samples.shuffle(buffer_size=8, **shuffle) if shuffle else samples


class Wraps(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class SetsEpoch(Sees):
    def on_train_epoch_end(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch + 1)


def stateful_loader(dataset):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(dataset, 4, collate_fn=column)


STREAMS = {
    "plain": (Sees, lambda: DataLoader(stream(), 4, collate_fn=column)),
    "shuffled": (Sees, lambda: DataLoader(stream(seed=0), 4, collate_fn=column)),
    "by-epoch": (SetsEpoch, lambda: DataLoader(stream(seed=0), 4, collate_fn=column)),
    "wrapped": (Sees, lambda: DataLoader(Wraps(stream(seed=0)), 4, collate_fn=column)),
    "torchdata": (Sees, lambda: stateful_loader(stream(seed=0))),
    "torchdata-plain": (Sees, lambda: stateful_loader(stream())),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_hugging_face_stream_resumes_with_the_unbroken_runs_samples(kind):
    module, loader = STREAMS[kind]
    unbroken = seen(ONE, loader(), None, module(), max_epochs=3, callbacks=[*each_step(), ModelCheckpoint("ends")])
    assert sorted(torch.tensor(unbroken[:10]).flatten().tolist()) == list(range(40))
    for step in (3, 10, 14):
        assert seen(ONE, loader(), f"step={step}.ckpt", module(), max_epochs=3) == unbroken[step:], step
    assert (
        seen(ONE, loader(), "ends/epoch=2-step=30.ckpt", module(), max_epochs=4)
        == (seen(ONE, loader(), None, module(), max_epochs=4)[30:])
    )


def test_a_shuffle_buffer_that_cannot_be_filled_again_is_named():
    seen(ONE, DataLoader(stream(seed=0), 4, collate_fn=column), max_steps=3, callbacks=each_step())
    with pytest.warns(UserWarning, match="may not be exact: the samples in the stream's shuffle buffer are lost"):
        seen(ONE, DataLoader(stream(seed=1), 4, collate_fn=column), "step=3.ckpt")


# Streams among several loaders, and on several ranks


class Counts(IterableDataset):
    """Each pass goes on where the last one ended."""

    next = 0

    def __iter__(self):
        for _ in range(3):
            self.next += 1
            yield self.next


class StatefulCounts(IterableDataset):
    next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next

    def __len__(self):
        return 3

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class SeesBoth(Sees):
    def training_step(self, batch, batch_idx):
        return super().training_step(torch.cat(batch), batch_idx)


def test_a_stream_among_several_loaders_resumes_or_says_that_it_cannot():
    def run(kind, *path, **options):
        return seen(ONE, [DataLoader(range(5)), DataLoader(kind())], *path, module=SeesBoth(), max_epochs=2, **options)

    unbroken = run(StatefulCounts, callbacks=each_step())
    for step in (2, 3, 4, 7):
        assert run(StatefulCounts, f"step={step}.ckpt") == unbroken[step:], step
    run(Counts, callbacks=each_step())
    with pytest.warns(UserWarning, match="the stream gives other batches"):
        run(Counts, "step=7.ckpt")


def on_rank_zero(trainer, warning):
    return pytest.warns(UserWarning, match=warning) if trainer.is_global_zero else contextlib.nullcontext()


def only_the_last_ranks_stream_has_changed(setup):
    class Shares(Sees):
        def train_dataloader(self):
            is_changed = self.trainer.is_resumed and self.global_rank == setup.world - 1
            return list(torch.arange(4)[:, None] + is_changed)

    setup.trainer(max_steps=2, callbacks=each_step()).fit(Shares())
    trainer = setup.trainer()
    with on_rank_zero(trainer, "the stream gives other batches"):
        trainer.fit(Shares(), ckpt_path="step=2.ckpt")


# Lengths


class Batches:
    def __init__(self, count, length):
        self.count, self.length = count, length

    def __len__(self):
        return self.length

    def __iter__(self):
        return ([number] for number in range(self.count))


class Grows(Batches):
    def set_epoch(self, epoch):
        self.count = self.length = 13 + 4 * epoch


class CountsWhenRead(Batches):
    def __iter__(self):
        self.length = self.count
        return super().__iter__()


def sampled(sampler):
    return DataLoader(range(200), batch_sampler=sampler)


def a_stale_length_is_named(setup):
    trainer = setup.trainer()
    with on_rank_zero(trainer, "Batches gives more batches than its __len__ says"):
        trainer.fit(Sees(), sampled(Batches(17, 13)))


def a_length_that_the_epoch_changes_is_followed(setup):
    assert len(seen(setup, sampled(Grows(13, 13)), max_epochs=2)) == 13 + 17
    assert len(seen(setup, sampled(CountsWhenRead(17, 13)))) == 17
    assert len(seen(setup, sampled(Batches(13, 17)), max_epochs=2)) == 26


@setups(1, 2, thorough=["disk-1", "zero1-2", "zero2-2", "fsdp-2"])
def test_what_one_rank_finds_is_said_and_lengths_are_followed(setup):
    checks = [only_the_last_ranks_stream_has_changed, a_stale_length_is_named]
    run_checks(setup, [*checks, a_length_that_the_epoch_changes_is_followed])


class Halves(IterableDataset):
    def __len__(self):
        return 6

    def __iter__(self):
        return iter(range(torch.utils.data.get_worker_info().id, 6, 2))


@pytest.mark.parametrize(
    ("module", "loader"),
    [
        (Sees, sampled(Batches(129, 128))),
        (SeesBoth, [sampled(Batches(17, 13)), DataLoader(range(2))]),
        (Sees, DataLoader(Halves(), 2, num_workers=2, multiprocessing_context="fork")),
    ],
    ids=["past-a-chunk", "combined", "workers"],
)
def test_other_loaders_with_more_batches_than_their_length(module, loader):
    with pytest.warns(UserWarning, match="more batches than its __len__ says"):
        seen(ONE, loader, module=module())


def test_a_limit_is_no_stale_length():
    assert len(seen(ONE, sampled(Batches(17, 13)), limit_train_batches=13)) == 13


def test_looking_for_more_batches_leaves_the_next_epochs_order():
    """At 128 batches the sampler's end has not been read, and reading it draws from the generator."""

    def loader():
        return DataLoader(range(128), shuffle=True, generator=torch.Generator().manual_seed(0))

    assert seen(ONE, loader(), max_epochs=2) == seen(ONE, loader(), max_epochs=2, limit_train_batches=128)
