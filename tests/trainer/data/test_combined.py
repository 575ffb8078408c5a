"""Combined loaders, `dataloader_iter` and a `reduce_fx` of the user's: under every strategy, and across a resume."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.data.combined import CombinedLoader
from support.matrix import assert_close, setups
from support.sharding import Net, run_checks, samples

MODES = ["min_size", "max_size_cycle", "max_size"]


def loaders(mode, **options):
    return CombinedLoader(
        {"a": DataLoader(samples(10), 2, **options), "b": DataLoader(-samples(13), 2, **options)}, mode
    )


def spread(values):
    """It depends on the order of the values."""
    return (values * torch.arange(len(values))).std()


class Joined(Net):
    def loss(self, batch):
        return super().loss(torch.cat([part for part in batch.values() if part is not None]))

    def training_step(self, batch, batch_idx):
        self.log("spread", total_of(batch), reduce_fx=spread, on_epoch=True)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("total", total_of(batch), reduce_fx="sum")


def total_of(batch):
    return sum(part.sum() for part in (batch.values() if isinstance(batch, dict) else [batch]) if part is not None)


def check_a_plain_loop_gives_the_same(setup):
    for mode in MODES:
        batches = [batch for batch, _, _ in loaders(mode)]
        rounds = [batches[start : start + setup.world] for start in range(0, len(batches), setup.world)]
        reference, module = Joined(), Joined()
        reference.by_hand(
            {(index, name): part for index, batch in enumerate(step) for name, part in batch.items()} for step in rounds
        )
        trainer = setup.trainer()
        trainer.fit(module, loaders(mode), loaders(mode))
        assert_close(module.state_dict(), reference.state_dict())
        totals = torch.stack([total_of(batch) for batch in batches])
        assert_close(trainer.callback_metrics["total"], totals.sum())
        assert_close(trainer.callback_metrics["spread"], spread(totals))
        assert trainer.num_training_batches == trainer.global_step == len(rounds)
    results = trainer.validate(module, loaders("sequential"), verbose=False)
    assert_close([sum(result.values()) for result in results], [samples(10).sum().item(), -samples(13).sum().item()])


class InPairs(Net):
    """A batch that is left alone at the end is used too."""

    def training_step(self, dataloader_iter):
        batches = [batch for _, (batch, _, _) in zip(range(2), dataloader_iter, strict=False)]
        return self.loss(torch.cat(batches))


def check_reading_two_batches_a_step(setup):
    data = samples(2 * (4 * setup.world + 1))
    reference, module = Net(), InPairs()
    reference.by_hand(data.split(4 * setup.world))
    setup.trainer().fit(module, DataLoader(data, 2))
    assert_close(module.state_dict(), reference.state_dict())


def check_resumes_are_exact(setup):
    cases = [(Joined, lambda mode=mode: loaders(mode, shuffle=True)) for mode in MODES]
    cases.append((InPairs, lambda: DataLoader(samples(14 * setup.world), 2, shuffle=True)))
    for number, (kind, make_loader) in enumerate(cases):
        saver = L.callbacks.ModelCheckpoint(str(number), "{step}", save_top_k=-1, every_n_train_steps=1)
        unbroken, module = setup.trainer(max_epochs=2, callbacks=[saver]), kind()
        unbroken.fit(module, make_loader())
        per_epoch = unbroken.global_step // 2
        for step in (1, per_epoch, 2 * per_epoch - 1):
            trainer, resumed = setup.trainer(max_epochs=2), kind()
            trainer.fit(resumed, make_loader(), ckpt_path=Path(str(number), f"step={step}.ckpt"))
            assert_close(resumed.state_dict(), module.state_dict(), tolerance=0)
            assert (trainer.global_step, trainer.callback_metrics) == (unbroken.global_step, unbroken.callback_metrics)


@setups(1, 2, thorough=["disk-1", "zero1-2", "zero2-2", "fsdp-2"])
@pytest.mark.filterwarnings("ignore:.*reduce_fx was not given since the resume")
def test_results_and_resumes(setup):
    run_checks(setup, [check_a_plain_loop_gives_the_same, check_reading_two_batches_a_step, check_resumes_are_exact])


class Custom(CombinedLoader):
    def __next__(self):
        return super().__next__()


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        (lambda: loaders("sequential"), "ConcatDataset"),
        (lambda: loaders("min-size"), "Did you mean 'min_size'"),
        (lambda: Custom([range(2)]), "plain iterable"),
        (lambda: CombinedLoader([DataLoader([]), DataLoader([1])]), "gives no batches"),
        (lambda: CombinedLoader({"a": 3, "b": range(2)}), "no loader"),
        (lambda: CombinedLoader({}), "no loader"),
    ],
)
def test_what_cannot_be_trained_on(given, remedy):
    with pytest.raises(ValueError, match=remedy):
        L.Trainer(max_epochs=1, logger=False).fit(Joined(), given())
