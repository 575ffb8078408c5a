"""A network of blocks with a backbone, under Fulmen or Lightning, for the optional callbacks and the Tuner."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from support.sharding import samples


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 5), nn.Linear(5, 3)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Tunable:
    def __init__(self, norm=False, seed=0, count=16, batch_size=4, lr=0.05):
        super().__init__()
        torch.manual_seed(seed)
        self.backbone = nn.Sequential(*([nn.BatchNorm1d(3)] if norm else []), Layer(), Layer())
        self.head = nn.Linear(3, 1)
        self.count, self.batch_size, self.lr = count, batch_size, lr

    def forward(self, x):
        return self.head(self.backbone(x))

    def loss(self, batch):
        return (self(batch) - batch.sum(1, keepdim=True).sin()).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def train_dataloader(self):
        return DataLoader(samples(self.count), self.batch_size)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.SGD(trained, lr=self.lr, momentum=0.5, weight_decay=0.01)


class Model(Tunable, L.Module):
    pass


def under(library, *mixins):
    """The model's class for Lightning or for Fulmen."""
    return type("Model", (*mixins, Tunable, library.LightningModule), {})
