"""CombinedLoader, and steps that take `dataloader_iter`, against Lightning's."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from fulmen.data.combined import CombinedLoader
from support.parity import Endless, compare, lightning, loader

MODES = ["min_size", "max_size_cycle", "max_size", "sequential"]


def combined(s, loaders, mode):
    return (lightning.utilities.CombinedLoader if s.L is lightning else CombinedLoader)(loaders, mode)


@pytest.mark.parametrize("mode", MODES)
def test_iterating_by_hand(mode):
    def script(s):
        for loaders in ({"a": range(3), "b": [[1, 2], DataLoader(range(5))]}, [[1, 2, 3], [4]], loader(2)):
            both = combined(s, loaders, mode)
            s.see(list(iter(both)), len(both), list(both), len(both.flattened))
        both.flattened = [range(1)]
        s.see(list(iter(pickle.loads(pickle.dumps(both.iterables)))), list(iter(both)), both.sampler)

    compare(script)


def mean_loss(model, batch):
    parts = batch.values() if isinstance(batch, dict) else [batch]
    return torch.stack([model.loss(part) for part in parts if part is not None]).mean()


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("mode", MODES)
def test_in_a_trainer(mode, limit):
    def script(s):
        class Model(s.Model):
            def training_step(self, batch, batch_idx):
                s.see(batch)
                return mean_loss(self, batch)

            def validation_step(self, batch, batch_idx, dataloader_idx=0):
                s.see(batch, batch_idx, dataloader_idx)
                self.log("val", mean_loss(self, batch))

        train = combined(s, {"a": loader(2), "b": loader(4, 1)}, "min_size" if mode == "sequential" else mode)
        validation = combined(s, {"a": loader(3.5), "b": loader(2, 1)}, mode)
        limits = {"limit_train_batches": limit, "limit_val_batches": limit, "num_sanity_val_steps": 1}
        if mode == "sequential":  # Lightning shows no metrics in a sanity check of several loaders.
            del limits["num_sanity_val_steps"]
        if mode in ("max_size_cycle", "max_size") and limit:  # Lightning's evaluation is not held to a limit there.
            limits |= {"limit_val_batches": None}
        trainer = s.fit(Model(), train, validation, max_epochs=2, **limits)
        s.see(list(trainer.train_dataloader), list(trainer.val_dataloaders))

    compare(script)


@pytest.mark.parametrize("mode", MODES[:3])
def test_loaders_without_a_length(mode):
    def script(s):
        class Model(s.Model):
            def training_step(self, batch, batch_idx):
                s.see(batch)
                return mean_loss(self, batch)

        s.fit(
            Model(), combined(s, {"a": DataLoader(Endless(6), 2), "b": DataLoader(Endless(4), 2)}, mode), max_epochs=2
        )

    compare(script)


@pytest.mark.parametrize("reads", [1, 2])
def test_steps_that_take_the_iterator(reads):
    def script(s):
        class Model(s.Model):
            def on_after_batch_transfer(self, batch, dataloader_idx):
                raise AssertionError("such a step moves its batches itself")

            def read(self, dataloader_iter):
                batches = [next(dataloader_iter) for _ in range(reads)]
                s.see(batches, dataloader_iter.fetched)
                return sum(self.loss(batch) for batch, _, _ in batches)

            def training_step(self, dataloader_iter):
                loss = self.read(dataloader_iter)
                self.log("train", loss, batch_size=2)
                return loss

            def validation_step(self, dataloader_iter):
                self.log("val", self.read(dataloader_iter), batch_size=2)

            def on_train_batch_end(self, outputs, batch, batch_idx):
                s.see(batch, self.trainer.is_last_batch, self.global_step)

        s.fit(Model(), loader(4), loader(2), max_epochs=2, watch=False)

    compare(script)
