"""BasePredictionWriter is given what Lightning's is, and each sample once across ranks."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import fulmen as L
from fulmen.callbacks import BasePredictionWriter
from fulmen.strategies.errors import ConfigurationError
from support.models.counters import COUNTERS, LIBRARIES, Counter
from support.ranks import run_ranks


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


def tens(count):
    return DataLoader(torch.arange(count) * 10, batch_size=2)


def written(name, interval, loaders, passes=1, **settings):
    library, calls = LIBRARIES[name], []

    class Model(COUNTERS[name]):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return batch.tolist()

    class Writer(library.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, pl_module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
            calls.append((prediction, batch_indices, batch.tolist(), batch_idx, dataloader_idx))

        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            calls.append((predictions, batch_indices))

    trainer = library.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, callbacks=[Writer(interval)], **settings
    )
    for _ in range(passes):
        trainer.predict(Model(), loaders, return_predictions=False)
    return calls


@pytest.mark.parametrize("interval", ["batch", "epoch", "batch_and_epoch"])
@pytest.mark.parametrize("loaders", [tens(5), [tens(3), tens(2)], DataLoader(Stream(), batch_size=2)])
def test_matches_lightning(interval, loaders):
    assert written("fulmen", interval, loaders, passes=2) == written("lightning", interval, loaders, passes=2)


def test_bad_settings():
    class BatchOnly(BasePredictionWriter):
        def write_on_batch_end(self, *args):
            pass

    with pytest.raises(ConfigurationError, match="Did you mean 'epoch'"):
        BatchOnly("epochs")
    with pytest.raises(ConfigurationError, match="write_on_epoch_end"):
        L.Trainer(logger=False, callbacks=[BatchOnly("epoch")]).predict(Counter(), tens(2))


def write_on_two_ranks():
    return [written("fulmen", "epoch", tens(count), devices=2, strategy="ddp") for count in (5, 1)]


def test_each_rank_gets_its_own_samples():
    first, second = run_ranks(2, write_on_two_ranks)
    assert first == [[([[0, 10], [40]], [[[0, 1], [4]]])], [([[0]], [[[0]]])]]
    assert second == [[([[20, 30]], [[[2, 3]]])], [([], [[]])]]
