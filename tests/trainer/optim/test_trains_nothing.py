"""A fit whose optimizer trains nothing says why, and one that trains stays quiet."""

import warnings

import pytest
import torch
from torch.optim import SGD
from torch.utils.data import DataLoader

from fulmen.optim.idle import TrainsNothingWarning
from support.matrix import setups
from support.models.faults import Regressor, samples


class NoReturn(Regressor):
    def training_step(self, batch, batch_idx):
        self.loss(batch)


class NoBackward(NoReturn):
    def __init__(self):
        super().__init__(is_manual=True)


class OfAnotherLayer(Regressor):
    def configure_optimizers(self):
        return SGD(torch.nn.Linear(8, 1).parameters())


class SecondOfAnotherLayer(OfAnotherLayer):
    def configure_optimizers(self):
        return SGD(self.blocks.parameters()), super().configure_optimizers()


class OfAnUnusedLayer(Regressor):
    def loss(self, batch):
        return self.blocks[1](batch[0]).mean()

    def configure_optimizers(self):
        return SGD(self.head.parameters())


class Detached(Regressor):
    def loss(self, batch):
        return super().loss(batch).detach().requires_grad_()


class SometimesNone(Regressor):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if batch_idx % 8 == 7 and self.global_rank == self.trainer.world_size - 1 else None


class WarmsUp(Regressor):
    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0)


class Cascade(OfAnUnusedLayer):
    def configure_optimizers(self):
        return SGD(self.head.parameters()), SGD(self.blocks.parameters())


class Unfreezes(Cascade):
    def __init__(self):
        super().__init__()
        self.head.requires_grad_(False)


class Bare(NoBackward):
    def training_step(self, batch, batch_idx):
        self.loss(batch).backward()
        self.optimizers(use_pl_optimizer=False).step()
        self.zero_grad()


class OutsideTensor(Regressor):
    def loss(self, batch):
        return (self.latent[0] - batch[1]).square().mean()

    def configure_optimizers(self):
        self.latent = [torch.zeros(1, requires_grad=True)]
        return SGD(self.latent)


IDLE = {
    NoReturn: "training_step returned no loss",
    NoBackward: "no loss was given to manual_backward",
    OfAnotherLayer: "optimizer 0 (SGD) holds other parameters than the module's",
    SecondOfAnotherLayer: "optimizer 1 (SGD) holds other parameters than the module's",
    OfAnUnusedLayer: "holds other parameters than those that get a gradient, such as 'blocks.1.0.weight'",
    Detached: "no parameter gets a gradient",
}


def warnings_of(setup, kinds, steps=12):
    found = []
    for kind in kinds:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            setup.trainer(max_steps=steps).fit(kind(), DataLoader(samples(), 2))
        found.append([str(warning.message) for warning in caught if warning.category is TrainsNothingWarning])
    return found


@setups(1, 2, strategies=["ddp", "zero2", "fsdp"], thorough=["ddp-2", "zero2-2", "fsdp-2"])
def test_a_run_that_trains_nothing_says_why_and_one_that_trains_is_quiet(setup):
    idle = list(IDLE)
    training = [SometimesNone, WarmsUp, Cascade, Unfreezes, *([Bare, OutsideTensor] if setup.world == 1 else [])]
    found = setup.run(warnings_of, [*idle, *training])[0]
    for kind, [warning] in zip(idle, found, strict=False):
        assert "has trained nothing in its first 10 steps" in warning
        assert IDLE[kind] in warning
    assert found[len(idle) :] == [[]] * len(training)


@setups(1, strategies=[])
def test_a_shorter_run_is_warned_at_its_end_and_a_frozen_one_beside_torchs_error(setup):
    assert "in its first 3 steps: training_step returned no loss" in warnings_of(setup, [NoReturn], 3)[0][0]
    with pytest.warns(TrainsNothingWarning, match="all are frozen"), pytest.raises(RuntimeError, match="require grad"):
        setup.trainer().fit(Regressor().requires_grad_(False), DataLoader(samples()))
