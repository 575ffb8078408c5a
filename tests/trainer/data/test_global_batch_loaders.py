"""`global_batch_size` with streams, cut batches and batch samplers, and its warnings about the user's code."""

import random
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import fulmen as L
from fulmen.strategies.comm.group import OutOfStepError
from fulmen.strategies.common.errors import ConfigurationError
from support.any_size import Augmented, Noisy
from support.matrix import Setup, assert_close, weights
from support.nodes import DATA, Regression

ONE = Setup("auto", 1)


class Shuffled(IterableDataset):
    """It has no length, and shuffles and augments with the global generators."""

    def __iter__(self):
        rows, worker = Augmented(47), get_worker_info()
        left = list(range(47))[slice(None) if worker is None else slice(worker.id, None, worker.num_workers)]
        while left:
            yield rows[left.pop(random.randrange(len(left)))]


class Stateful:
    """No DataLoader."""

    batch_size = 2
    place = 0

    def __iter__(self):
        rows = Augmented(46)
        while self.place < 46:
            self.place += 2
            yield torch.utils.data.default_collate([rows[self.place - 2], rows[self.place - 1]])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Buckets:
    """Batches of 1 to 3 samples, in a number that is not known."""

    batch_size = 2

    def __iter__(self):
        order = torch.randperm(47).tolist()
        while order:
            size = random.randint(1, 3)
            yield order[:size]
            del order[:size]


LOADERS = {
    "stream": lambda: DataLoader(Shuffled(), 2),
    "stateful": Stateful,
    "cut": lambda: DataLoader(Augmented(47), 3, shuffle=True),
    "buckets": lambda: DataLoader(Augmented(47), batch_sampler=Buckets()),
    "workers": lambda: DataLoader(Shuffled(), 2, num_workers=2),
}


class Scheduled(Noisy):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        return LOADERS[self.kind]()

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        outputs["loss"] = outputs["loss"] + checkpoint(self.net, batch[0], use_reentrant=False).square().mean()
        return outputs

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.8)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        return [optimizer], [by_epoch, {"scheduler": plateau, "monitor": "score"}]


class SaveAndStop(L.Callback):
    def __init__(self, path, place):
        self.path, self.place = path, place

    def on_train_batch_end(self, trainer, *_):
        if (trainer.current_epoch, trainer.progress.position) > self.place and not trainer.should_stop:
            trainer.save_checkpoint(self.path)
            trainer.should_stop = True


def fit(setup, kinds, stop=None, name="broken"):
    results = []
    for kind in kinds:
        L.seed_everything(1)
        model, path = Scheduled(kind), Path(f"{name}-{kind}.ckpt")
        trainer = setup.trainer(global_batch_size=10, max_epochs=3, callbacks=[SaveAndStop(path, stop or (9, 0))])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "This resume may not be exact")
            trainer.fit(model, ckpt_path=path if path.exists() else None)
        results.append((model.seen, weights(trainer)))
    return results


@pytest.mark.parametrize(
    ("strategy", "kinds"),
    [("ddp", ["stream", "stateful", "cut"]), pytest.param("fsdp", list(LOADERS), marks=pytest.mark.thorough)],
)
def test_a_run_on_one_then_three_then_one_process_equals_an_unbroken_one(strategy, kinds):
    parts = [fit(ONE, kinds, (0, 5)), *Setup(strategy, 3).run(fit, kinds, (1, 8)), fit(ONE, kinds)]
    for index, (seen, expected) in enumerate(fit(ONE, kinds, name="unbroken")):
        assert {place: drawn for part in parts for place, drawn in part[index][0].items()} == seen
        assert min(parts[-1][index][0]) > (1, 8)
        assert len({drawn for _, _, drawn in seen.values()}) == len(seen)
        assert_close(parts[-1][index][1], expected)


class Sharded(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return (DATA[index] for index in range(self.rank, 24, 2))


class ComparesCounts(Regression):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * batch_idx / self.trainer.num_training_batches


class Gathers(Regression):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 4 == 0:
            self.all_gather(outputs["loss"])


def use_rank_and_index(setup):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = setup.trainer(global_batch_size=4)
        trainer.fit(ComparesCounts(), DataLoader(DATA, 2))
    has_warned = any("both batch_idx and trainer.num_training_batches" in str(warning.message) for warning in caught)
    assert has_warned == trainer.is_global_zero
    with pytest.raises(ConfigurationError, match="do not split it by rank"):
        setup.trainer(global_batch_size=4).fit(Regression(), DataLoader(Sharded(trainer.global_rank), 2))
    with pytest.raises(OutOfStepError, match="batch_idx differs"):
        setup.trainer(global_batch_size=4).fit(Gathers(), DataLoader(DATA, 2))


@pytest.mark.thorough
def test_code_that_is_written_for_each_rank_is_reported():
    Setup("ddp", 2).run(use_rank_and_index)


@pytest.mark.parametrize("reseeds", [False, True])
def test_a_generator_of_the_user_gets_a_warning_unless_each_batch_seeds_it(reseeds):
    class Draws(Regression):
        def training_step(self, batch, batch_idx):
            if reseeds:
                self.generator.manual_seed(torch.initial_seed())
            return self.loss(batch) * torch.rand((), generator=self.generator)

    model = Draws()
    model.generator, model.unused = torch.Generator(), random.Random(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ONE.trainer(global_batch_size=4).fit(model, DataLoader(DATA, 2))
    messages = [str(warning.message) for warning in caught if "draws from the generator" in str(warning.message)]
    assert ["Draws.generator" in message for message in messages] == ([] if reseeds else [True])


def test_cut_batches_resume_with_another_size_only_where_an_update_ends():
    def resume(size):
        trainer = ONE.trainer(global_batch_size=size)
        trainer.fit(Regression(), DataLoader(DATA, 4), ckpt_path="stop.ckpt")
        return trainer.global_step

    ONE.trainer(global_batch_size=10, callbacks=[SaveAndStop("stop.ckpt", (0, 2))]).fit(
        Regression(), DataLoader(DATA, 4)
    )
    with pytest.warns(UserWarning, match="after its first 10 samples"):
        assert resume(5) == 1 + 3
        with pytest.raises(ConfigurationError, match="After 10 samples"):
            resume(9)
