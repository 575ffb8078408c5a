"""What a call of fit leaves on the Trainer, and what a second Trainer may do to it."""

from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup

ONE = Setup("auto", 1)


class Scale(L.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def test_a_refused_argument_leaves_the_trainer_as_it_was():
    trainer = ONE.trainer()
    with pytest.raises(ConfigurationError, match="Give ckpt_path too"):
        trainer.fit(Scale(), DataLoader([1.0]), restore="weights")
    assert (trainer.lightning_module, trainer.state.fn) == (None, None)


def test_a_save_is_refused_once_the_strategy_has_run_another_module():
    strategy = L.strategies.Strategy()
    first, second = ONE.trainer(strategy=strategy), ONE.trainer(strategy=strategy)
    first.fit(Scale(), DataLoader([1.0]))
    second.fit(Scale(), DataLoader([4.0]))
    with pytest.raises(ConfigurationError, match="has run another module"):
        first.save_checkpoint("first.ckpt")
    assert not Path("first.ckpt").exists()
    second.save_checkpoint("second.ckpt")
    assert L.load_checkpoint("second.ckpt")["state_dict"]["weight"] == -1
