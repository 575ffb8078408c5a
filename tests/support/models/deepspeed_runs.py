"""What real DeepSpeed has written, and modules that repeat its runs."""

import json

import torch
from torch.utils.data import DataLoader

import fulmen as L
from support.models import deepspeed as models
from support.paths import ROOT

FIXTURES = ROOT / "tests" / "support" / "fixtures" / "deepspeed"
RESULTS = json.loads((FIXTURES / "results.json").read_text())


def config(stage=2, **sections):
    read = json.loads((FIXTURES / "ds_config.json").read_text())
    read["zero_optimization"]["stage"] = stage
    return read | sections


def loader(updates=models.UPDATES, skipped=0):
    return DataLoader(models.tokens(updates)[8 * skipped :], models.MICRO_BATCH)


class Bare(models.Network, L.Module):
    """The network under its own names. Its optimizer is the config's."""

    def __init__(self):
        super().__init__()
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self(batch)
        self.losses.append(loss.item())
        return loss


class AsInLightning(L.Module):
    def __init__(self, label="tiny"):
        super().__init__()
        self.save_hyperparameters()
        self.network = models.Network()
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.network(batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = models.two_groups(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
