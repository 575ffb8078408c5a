"""A run that uses every source of randomness and of state, for the tests that cut it off and resume it."""

import random

import numpy
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fulmen as L
from support.matrix import Rows, weights


def noise():
    return random.random() + numpy.random.rand() + torch.rand(()).item()


class Samples(Dataset):
    def __init__(self, count, is_noisy):
        self.x, self.is_noisy = torch.randn(count, 3, generator=torch.Generator().manual_seed(0)), is_noisy

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + (0.1 * noise() if self.is_noisy else 0)


class Block(nn.Module):
    def __init__(self, is_noisy):
        super().__init__()
        self.layer = nn.Linear(3, 5, bias=is_noisy)  # a 5 x 3 weight leaves uneven shards
        self.noise = nn.Sequential(nn.Dropout(0.2), nn.InstanceNorm1d(1, track_running_stats=True))
        self.is_noisy = is_noisy

    def forward(self, x):
        x = self.layer(x)
        return (self.noise(x[:, None])[:, 0] if self.is_noisy else x).tanh()[:, :3]


class Model(L.Module):
    def __init__(self, is_noisy=True, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.blocks, self.head = nn.Sequential(Block(is_noisy), Block(is_noisy)), nn.Linear(3, 1)
        self.train_mean, self.val_mean = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()

    def errors(self, batch):
        return (self.head(self.blocks(batch)) - batch.sum(1, keepdim=True)).square().flatten()

    def training_step(self, batch, batch_idx):
        errors = self.errors(batch) * (1 + 0.1 * noise() if self.hparams.is_noisy else 1)
        self.train_mean.update(errors.detach())
        self.log("object", self.train_mean, on_step=False, on_epoch=True)
        self.log("loss", errors.mean(), on_epoch=True)
        return errors.mean()

    def validation_step(self, batch, batch_idx):
        self.val_mean.update(self.errors(batch))
        self.log("val", self.val_mean)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        each_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return [optimizer], [each_step, {"scheduler": plateau, "monitor": "val"}]


class Counts(L.Callback):
    def __init__(self):
        self.counts = dict.fromkeys(("epoch_start", "update", "validation", "epoch_end"), 0)

    def on_train_epoch_start(self, trainer, pl_module):
        self.counts["epoch_start"] += 1

    def on_after_optimizer_step(self, trainer, pl_module, optimizer):
        self.counts["update"] += 1

    def on_validation_end(self, trainer, pl_module):
        self.counts["validation"] += not trainer.sanity_checking

    def on_train_epoch_end(self, trainer, pl_module):
        self.counts["epoch_end"] += 1

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state_dict):
        self.counts = dict(state_dict)


class SavesEverywhere(L.Callback):
    """After every batch, validation pass and epoch."""

    runs_last = True

    def __init__(self):
        self.paths, self.after_steps = [], []

    def save(self, trainer, *args):
        if not trainer.sanity_checking:
            self.paths.append(f"point-{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1])

    def on_train_batch_end(self, trainer, *args):
        self.save(trainer)
        self.after_steps.append(self.paths[-1])

    on_validation_end = on_train_epoch_end = save


def train(setup, ckpt_path=None, *, seed=0, is_noisy=True, samples=None, batch_size=2, loader=None, **options):
    """Three epochs of three rounds, the last of them short. Returns all that a resume must reproduce."""
    L.seed_everything(seed, verbose=False)
    logger, counts = Rows(), Counts()
    callbacks = [counts, L.callbacks.EMA(0.5), *options.pop("callbacks", [])]
    defaults = {"max_epochs": 3, "log_every_n_steps": 1, "num_sanity_val_steps": 1}
    trainer = setup.trainer(logger=logger, callbacks=callbacks, **{**defaults, **options})
    data = Samples(samples or 4 * setup.world + 1, is_noisy)
    train_loader = DataLoader(data, batch_size, shuffle=True, **(loader or {}))
    trainer.fit(Model(is_noisy), train_loader, DataLoader(Samples(3, False), 2), ckpt_path=ckpt_path)
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return {"weights": weights(trainer), "metrics": metrics, "counts": counts.counts, "rows": logger.rows}


def assert_identical(resumed, unbroken, message=""):
    torch.testing.assert_close(
        resumed["weights"], unbroken["weights"], rtol=0, atol=0, msg=lambda text: f"{message} {text}"
    )
    assert resumed["counts"] == unbroken["counts"], message
    assert resumed["rows"] == unbroken["rows"][len(unbroken["rows"]) - len(resumed["rows"]) :], message
    assert resumed["metrics"] == unbroken["metrics"], message


class Sees(L.Module):
    """It keeps its batches. The gradient of its bias is always 1."""

    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(1, 1), []
        nn.init.zeros_(self.layer.bias)

    def training_step(self, batch, batch_idx):
        if not self.trainer.is_filler_batch:
            self.seen.append((self.trainer.progress.total_batches, self.global_rank, batch.tolist()))
        return self.layer(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def seen_by_all(trainer):
    """The batches that the ranks' `Sees` got, in the loader's order."""
    ranks = trainer.strategy.gather(trainer.lightning_module.seen)
    return [batch for _, _, batch in sorted(entry for seen in ranks for entry in seen)]
