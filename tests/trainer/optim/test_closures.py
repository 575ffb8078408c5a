"""When the closure of `optimizer.step` runs, and what a strategy and an optimizer get to see of it."""

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup


class AddsToGradients(L.strategies.Strategy):
    def step(self, optimizer, **options):
        for gradient in self.gradients(optimizer):
            gradient.add_(1)
        super().step(optimizer, **options)


class ZeroesGradients(L.strategies.Strategy):
    def step(self, optimizer, **options):
        for gradient in self.gradients(optimizer):
            gradient.zero_()
        super().step(optimizer, **options)


class PassesThrough(L.strategies.Strategy):
    def step(self, optimizer, **options):
        super().step(optimizer, **options)


class Automatic(L.Module):
    """Its loss is half the square of its weight, so the gradient equals the weight."""

    def __init__(self, optimizer_class=torch.optim.SGD):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.optimizer_class = optimizer_class
        self.evaluated_at = []

    def loss(self):
        self.evaluated_at.append(self.weight.item())
        return self.weight.square() / 2

    def training_step(self, batch, batch_idx):
        return self.loss()

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=0.25)


class Manual(Automatic):
    automatic_optimization = False

    def closure(self):
        self.optimizers().zero_grad()
        loss = self.loss()
        self.manual_backward(loss)
        return loss

    def training_step(self, batch, batch_idx):
        self.optimizers().step(closure=self.closure)


class ManualAfterBackward(Manual):
    def training_step(self, batch, batch_idx):
        self.closure()
        self.optimizers().step(closure=self.closure)


class ReadsTheLoss(torch.optim.SGD):
    def step(self, closure=None):
        self.seen = closure().item()
        super().step()


class Perturbs(torch.optim.SGD):
    """As SAM: it uses the gradient that is there to move the weight, and steps with the gradient at that place."""

    def step(self, closure=None):
        [weight] = self.param_groups[0]["params"]
        offset = weight.grad.clone()
        weight.data += offset
        self.zero_grad()
        closure()
        weight.data -= offset
        super().step()


class EvaluatesAndPerturbs(Perturbs):
    def step(self, closure=None):
        closure()
        super().step(closure)


def fit(module, strategy="auto"):
    Setup("auto", 1).trainer(strategy=strategy).fit(module, DataLoader([0]))
    return module


@pytest.mark.parametrize("module_class", [Automatic, Manual])
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, ReadsTheLoss])
@pytest.mark.parametrize(("strategy_class", "expected"), [(ZeroesGradients, 1.0), (AddsToGradients, 0.5)])
def test_a_strategys_step_sees_the_closures_gradients(module_class, optimizer_class, strategy_class, expected):
    module = fit(module_class(optimizer_class), strategy_class())
    assert module.weight.item() == expected
    assert module.evaluated_at == [1.0]


@pytest.mark.parametrize("module_class", [Automatic, Manual])
@pytest.mark.parametrize("strategy_class", [L.strategies.Strategy, PassesThrough])
def test_an_optimizer_reads_the_loss_from_the_closure(module_class, strategy_class):
    module = fit(module_class(ReadsTheLoss), strategy_class())
    assert module.trainer.optimizers[0].seen == 0.5


@pytest.mark.parametrize("module_class", [Automatic, Manual])
@pytest.mark.parametrize("strategy_class", [L.strategies.Strategy, PassesThrough])
def test_a_second_call_of_the_closure_evaluates(module_class, strategy_class):
    module = fit(module_class(EvaluatesAndPerturbs), strategy_class())
    assert module.evaluated_at == [1.0, 2.0]
    assert module.weight.item() == 0.5


@pytest.mark.parametrize(
    ("strategy_class", "evaluated_at"), [(L.strategies.Strategy, [1.0, 2.0]), (PassesThrough, [1.0, 1.0, 2.0])]
)
def test_an_optimizer_may_move_the_weights_before_it_calls_the_closure(strategy_class, evaluated_at):
    module = fit(ManualAfterBackward(Perturbs), strategy_class())
    assert module.evaluated_at == evaluated_at
    assert module.weight.item() == 0.5
