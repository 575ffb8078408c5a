"""Small models whose averages the EMA tests compute by hand."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup

trainer = Setup("auto", 1).trainer


class Counter(L.Module):
    """Its weight starts at 0, and each update adds the mean of its batches. A batch of 0 is skipped."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch, batch_idx):
        return -self.weight * batch.float().mean() if batch.any() else None

    def validation_step(self, batch, batch_idx):
        self.seen.append(self.weight.item())

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def ones(count):
    return DataLoader([1] * count)


def averages(ema):
    return ema.state_dict()["parameters"]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class Layers:
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.first, self.second = nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("cache", torch.ones(2), persistent=False)
        self.seen = []

    def forward(self, x):
        return self.second(self.first(self.norm(x)))

    def training_step(self, batch, batch_idx):
        return (self(batch) - batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.seen.append(self(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)


class Net(Layers, L.Module):
    pass


def samples(batches):
    return DataLoader(5 + torch.randn(8 * batches, 3, generator=torch.Generator().manual_seed(1)), 8)
