"""A small model, and 60 samples of which some are spoiled."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L


class Square(nn.Module):
    def forward(self, values):
        return values * values


class Length(nn.Module):
    """Its gradient is NaN for a row of zeros."""

    def forward(self, values):
        return values / (1 + values.square().sum(1, keepdim=True).sqrt())


class Regressor(L.Module):
    """A huge input overflows in 'blocks.1.1', and one of zeros has no gradient in 'blocks.0.1'."""

    def __init__(self, dropout=0.0, is_manual=False):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = not is_manual
        self.blocks = nn.ModuleList(
            [
                nn.Sequential(nn.Linear(4, 8, bias=False), Length(), nn.Dropout(dropout)),
                nn.Sequential(nn.Linear(4, 8), Square(), nn.Dropout(dropout)),
            ]
        )
        self.head = nn.Linear(8, 1)

    def loss(self, batch):
        inputs, targets = batch
        return (self.head(self.blocks[0](inputs) + self.blocks[1](inputs)) - targets).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def samples(spoiled=(), value=1e30):
    generator = torch.Generator().manual_seed(1)
    inputs, targets = torch.randn(60, 4, generator=generator), torch.randn(60, 1, generator=generator)
    inputs[list(spoiled)] = value
    return TensorDataset(inputs, targets)


def shuffled(dataset, batch_size=5):
    return DataLoader(dataset, batch_size, shuffle=True, generator=torch.Generator().manual_seed(3))
