"""How batches are split among the ranks, and who draws which random numbers."""

import itertools
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler, WeightedRandomSampler

import fulmen as L
from support.matrix import Setup, setups
from support.ranks import RankFailure

ddp = {"strategies": ["ddp"]}


class Records(L.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen, self.draws = nn.Linear(1, 1), [], []

    def on_train_epoch_start(self):
        self.seen.append([])

    def training_step(self, batch, batch_idx):
        self.seen[-1].append(as_lists(batch))
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch, batch_idx):
        draw()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def draw():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


def as_lists(batch):
    if isinstance(batch, dict):
        return {key: as_lists(value) for key, value in batch.items()}
    return [as_lists(part) for part in batch] if isinstance(batch, list | tuple) else torch.as_tensor(batch).tolist()


def record(setup, make_loader, options=None):
    L.seed_everything(7)
    module = Records()
    setup.trainer(**{"max_epochs": 2, **(options or {})}).fit(module, make_loader())
    return module.seen


def in_dealt_order(by_rank):
    """For each epoch, the batches of all ranks, round by round."""
    missing = object()
    return [
        [batch for hand in itertools.zip_longest(*epochs, fillvalue=missing) for batch in hand if batch is not missing]
        for epochs in zip(*by_rank, strict=True)
    ]


def plain_order(make_loader):
    L.seed_everything(7)
    Records()
    loader = make_loader()
    return [[as_lists(batch) for batch in loader] for _ in range(2)]


class Buckets(Sampler):
    """Batches of different sizes, with no length, shuffled by Python, in one list that is used again and again."""

    def __iter__(self):
        indices, batch = random.sample(range(11), 11), []
        for size in (1, 3, 2, 4, 1):
            batch[:], indices = indices[:size], indices[size:]
            yield batch


class NeedsArguments(DataLoader):
    def __init__(self, count):
        super().__init__(range(count), batch_size=2, shuffle=True)

    def __iter__(self):
        return (batch * 10 for batch in super().__iter__())


def sequential():
    return DataLoader(range(11), batch_size=2)


def shuffled():
    return DataLoader(range(300), batch_size=2, shuffle=True)


def own_generator():
    return DataLoader(range(11), batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(3))


def weighted():
    return DataLoader(range(11), batch_size=2, sampler=WeightedRandomSampler(range(1, 12), 9))


def bucketed():
    return DataLoader(range(11), batch_sampler=Buckets())


def unbatched():
    return DataLoader(range(7), batch_size=None, shuffle=True)


def subclassed():
    return NeedsArguments(9)


def with_workers():
    return DataLoader(range(11), batch_size=2, shuffle=True, num_workers=1, multiprocessing_context="fork")


LOADERS = [sequential, shuffled, own_generator, weighted, bucketed, unbatched, subclassed, with_workers]


def record_all(setup):
    return [record(setup, make_loader) for make_loader in LOADERS]


@setups(1, 2, 3, **ddp)
def test_the_ranks_together_see_the_batches_of_a_plain_loop(setup):
    by_rank = setup.run(record_all)
    for index, make_loader in enumerate(LOADERS):
        assert in_dealt_order([seen[index] for seen in by_rank]) == plain_order(make_loader), make_loader.__name__


def dropping():
    return DataLoader(range(11), batch_size=2, drop_last=True)


@setups(2, **ddp)
def test_drop_last_drops_an_incomplete_round(setup):
    assert [seen[0] for seen in setup.run(record, dropping)] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def distributed():
    return DataLoader(range(8), batch_size=2, sampler=DistributedSampler(range(8)))


class BuildsItsLoader(Records):
    def train_dataloader(self):
        return distributed()


def record_own_sampler(setup):
    module = BuildsItsLoader()
    setup.trainer(max_epochs=2).fit(module)
    loader, expected = distributed(), []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        expected.append(as_lists(list(loader)))
    return module.seen, expected


@setups(2, **ddp)
def test_a_distributed_sampler_is_not_split_again_and_learns_the_epoch(setup):
    for seen, expected in setup.run(record_own_sampler):
        assert seen == expected
        assert seen[0] != seen[1]


@setups(2, **ddp)
def test_splitting_can_be_switched_off(setup):
    assert setup.run(record, sequential, {"use_distributed_sampler": False}) == [plain_order(sequential)] * 2


@setups(2, **ddp)
@pytest.mark.parametrize(("limit", "count"), [(2, 4), (0.5, 3)])
def test_a_count_limits_each_rank_and_a_fraction_the_whole(setup, limit, count):
    by_rank = setup.run(record, sequential, {"limit_train_batches": limit})
    assert in_dealt_order(by_rank)[0] == plain_order(sequential)[0][:count]


def combined():
    return {"long": DataLoader(range(5)), "short": [DataLoader(range(10, 13))]}


@setups(1, 2, 3, **ddp)
def test_a_shorter_loader_starts_over_in_the_same_way_on_any_number_of_ranks(setup):
    expected = [{"long": [index], "short": [[10 + index % 3]]} for index in range(5)]
    assert in_dealt_order(setup.run(record, combined)) == [expected] * 2


def seeded_by_rank():
    order = random.Random(torch.distributed.get_rank()).sample(range(8), 8)
    return DataLoader(range(8), sampler=order)


def record_inside(setup):
    module = Records()
    module.train_dataloader = seeded_by_rank
    setup.trainer().fit(module)


@setups(2, **ddp)
def test_ranks_that_disagree_on_the_order_get_an_error(setup):
    with pytest.raises(RankFailure, match="differ in length or in order"):
        setup.run(record_inside)


def too_few():
    return DataLoader(range(3), batch_size=2, drop_last=True)


@setups(2, **ddp)
def test_too_few_batches_for_one_round_is_an_error(setup):
    with pytest.raises(RankFailure, match="drop_last=True leaves a whole batch"):
        setup.run(record, too_few)


class Augmented(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor(draw(), dtype=torch.float64)


def augmented(workers, persistent=False):
    return DataLoader(Augmented(), num_workers=workers, persistent_workers=persistent, multiprocessing_context="fork")


def one_worker():
    return augmented(1)


def two_persistent_workers():
    return augmented(2, persistent=True)


def test_augmentation_depends_on_the_batch_and_not_on_the_worker_or_the_rank():
    (expected,) = Setup("auto", 1).run(record, one_worker)
    assert Setup("auto", 1).run(record, two_persistent_workers) == [expected]
    assert in_dealt_order(Setup("ddp", 2).run(record, one_worker)) == expected
    values = [value for epoch in expected for (row,) in epoch for value in row]
    assert len(set(values)) == 2 * 6 * 3


class Draws(Records):
    def on_fit_start(self):
        self.initial = self.layer.weight.item()

    def training_step(self, batch, batch_idx):
        self.draws += draw()
        return super().training_step(batch, batch_idx)


def draws(setup, validates=False, seeded=True):
    L.seed_everything(7 if seeded else random.SystemRandom().randrange(2**32))
    module = Draws()
    trainer = setup.trainer(max_epochs=2, num_sanity_val_steps=2, val_check_interval=1)
    trainer.fit(module, DataLoader(range(4), shuffle=True), DataLoader(range(4), shuffle=True) if validates else None)
    return module.initial, module.draws, draw()


@setups(2, **ddp)
def test_one_seed_gives_equal_weights_and_different_draws(setup):
    first, second = setup.run(draws)
    assert first[0] == second[0]
    assert not set(first[1]) & set(second[1])
    assert first[2] == second[2], "after the fit, the script goes on alike on every rank"
    assert setup.run(draws) == [first, second]


@setups(2, **ddp)
def test_the_ranks_start_from_equal_weights_without_a_seed(setup):
    first, second = setup.run(draws, False, False)
    assert first[0] == second[0]


@setups(1, 2, **ddp)
def test_validation_leaves_the_random_state_of_training_alone(setup):
    assert setup.run(draws, True) == setup.run(draws, False)


def test_the_users_loader_is_left_as_it_is():
    loader = shuffled()
    before, trainer = dict(vars(loader)), Setup("auto", 1).trainer(max_steps=2)
    trainer.fit(Records(), loader)
    assert vars(loader) == before
    assert trainer.train_dataloader is loader


def test_a_used_up_generator_is_an_error():
    with pytest.raises(ValueError, match="generator that is used up"):
        Setup("auto", 1).trainer(max_epochs=2).fit(Records(), (index for index in range(2)))


def test_a_batch_that_is_none_is_skipped():
    def loader():
        return DataLoader(range(3), collate_fn=lambda rows: None if rows == [1] else rows)

    assert record(Setup("auto", 1), loader)[0] == [[0], [2]]


def test_a_loader_that_drops_batches_by_itself_is_read_as_it_is():
    class Filters(DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() if batch != 1)

    assert record(Setup("auto", 1), lambda: Filters(range(4)))[0] == [[0], [2], [3]]


def test_a_stream_that_failed_resumes_with_the_batch_that_was_read_ahead():
    class Flaky:
        fails_at = 3

        def __iter__(self):
            for index in range(5):
                if index == self.fails_at:
                    raise OSError
                yield index

    stream, first, second = Flaky(), Records(), Records()
    saver = L.callbacks.ModelCheckpoint("run", save_on_exception=True)
    with pytest.raises(OSError):
        Setup("auto", 1).trainer(callbacks=[saver]).fit(first, stream)
    stream.fails_at = None
    Setup("auto", 1).trainer().fit(second, stream, ckpt_path="run/epoch=0-step=2.ckpt")
    assert first.seen[0] + second.seen[0] == [0, 1, 2, 3, 4]


def test_overfit_batches_of_none_leaves_the_shuffle_on():
    assert record(Setup("auto", 1), shuffled, {"overfit_batches": None, "max_epochs": 1}) == plain_order(shuffled)[:1]
