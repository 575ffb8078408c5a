"""A run that draws random numbers wherever a user can, for the tests of `global_batch_size`."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fulmen as L


def noise():
    return torch.randn(()).item() + random.gauss(0, 1) + np.random.randn()


class Augmented(Dataset):
    def __init__(self, length):
        self.rows = torch.randn(length, 5, generator=torch.Generator().manual_seed(length))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index, :4] + 0.1 * noise(), self.rows[index, 4:], index


class Noisy(L.Module):
    """In batches of 2 with `global_batch_size=10`, an epoch has 4 updates of 5 batches, and one of 7 samples."""

    def __init__(self, workers=0, drop_last=False):
        super().__init__()
        self.workers, self.drop_last = workers, drop_last
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 1))
        #: By epoch and `batch_idx`: the update, the samples and a draw.
        self.seen = {}
        self.validated_at = []

    def train_dataloader(self):
        return DataLoader(Augmented(47), 2, shuffle=True, num_workers=self.workers, drop_last=self.drop_last)

    def val_dataloader(self):
        return DataLoader(Augmented(13), 2, shuffle=True)

    def on_train_start(self):
        self.shift = 0.1 * noise()

    def on_train_epoch_start(self):
        self.epoch_shift = self.shift + 0.1 * noise()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 0.1 * noise(), *batch[1:]

    def training_step(self, batch, batch_idx):
        inputs, targets, indices = batch
        drawn = noise()
        if not self.trainer.is_filler_batch:
            self.seen[self.current_epoch, batch_idx] = self.global_step, indices.tolist(), drawn
        loss = (self.net(inputs + 0.1 * drawn + self.epoch_shift) - targets).square().mean()
        self.log("loss", loss, on_epoch=True)
        return {"loss": loss, "num_items": random.randint(1, 9)}

    def validation_step(self, batch, batch_idx):
        self.log("score", (self.net(batch[0] + 0.1 * noise()) - batch[1]).square().mean())

    def on_validation_end(self):
        self.validated_at += [] if self.trainer.sanity_checking else [self.global_step]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.8)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 2}]
