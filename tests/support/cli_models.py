"""The classes that the configs of test_cli*.py and test_command.py name, and a plain loop to compare with."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.cli import LightningCLI, LRSchedulerCallable, OptimizerCallable

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False, "logger": False}
QUIET |= {"max_epochs": 1, "num_sanity_val_steps": 0, "enable_checkpointing": False}


def samples():
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(24, 3, generator=generator), torch.randn(24, 1, generator=generator))


def layers(width):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))


def plain_loop(make_optimizer, epochs=1, batch_size=4, width=5, seed=0, make_scheduler=None):
    """The weights, under the names that they have in a Net."""
    torch.manual_seed(seed)
    model = layers(width)
    optimizer = make_optimizer(model.parameters())
    scheduler = make_scheduler and make_scheduler(optimizer)
    for _ in range(epochs):
        for x, y in DataLoader(samples(), batch_size):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        if scheduler:
            scheduler.step()
    return {f"layers.{name}": value for name, value in model.state_dict().items()}


class Steps:
    """What a module does under either library."""

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        return {"logits": self.layers(batch[0])}


class Loaders:
    def train_dataloader(self):
        return DataLoader(samples(), self.batch_size)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Bare(Steps, L.Module):
    def __init__(self, width: int = 5):
        super().__init__()
        self.save_hyperparameters()
        self.layers = layers(width)


class Net(Bare):
    def __init__(self, width: int = 5, lr: float = 0.1, note: str = "", extra: Any = None, options: dict | None = None):
        super().__init__(width)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


class Open(L.Module):
    def __init__(self, untyped=None, **anything):
        super().__init__()
        self.save_hyperparameters()


class Injected(Steps, L.Module):
    def __init__(
        self,
        layers: nn.Module,
        optimizer: OptimizerCallable = torch.optim.Adam,
        scheduler: LRSchedulerCallable = torch.optim.lr_scheduler.ConstantLR,
    ):
        super().__init__()
        self.layers, self.make_optimizer, self.make_scheduler = layers, optimizer, scheduler

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        return [optimizer], [self.make_scheduler(optimizer)]


class Layers(nn.Sequential):
    def __init__(self, width: int):
        super().__init__(*layers(width))


class Data(Loaders, L.DataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.batch_size, self.features = batch_size, 2 * batch_size


def run(*args, model=Net, cli=LightningCLI, every_subcommand=False, **options):
    """A quiet CLI on a command line. Without a subcommand it only builds."""
    named = {name: skipped for name, skipped in cli.subcommands().items() if name in args}
    if not every_subcommand:  # each costs a parser
        cli = type("Fewer", (cli,), {"subcommands": staticmethod(lambda: named)})
    return cli(model, Data, args=list(args), **{"trainer_defaults": QUIET, "run": bool(named), **options})
