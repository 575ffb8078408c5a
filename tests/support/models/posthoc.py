"""A cascade for PostHocEMA, and its power-function averages as weighted sums over a plain loop's weights."""

import copy

import numpy
import torch
from torch import nn

import fulmen as L

X = torch.randn(1440, 3, generator=torch.Generator().manual_seed(0))
BATCH = 12
NETWORKS = ["a", "b"]


def network():
    return nn.Sequential(*(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)) for _ in range(2)))


class Cascade(L.Module):
    """Every third update trains `b`, and the others `a`. They share a weight. All train `head`, which none holds."""

    def __init__(self, only=None, shares=True, seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.a, self.b, self.head = network(), network(), nn.Linear(3, 4)
        self.a.gain = nn.Parameter(torch.ones(()))
        self.a[1][0].bias.requires_grad_(False)
        self.b.register_buffer("offset", torch.arange(3))
        if shares:
            self.b[1][2].weight = self.a[0][2].weight

    def turn(self, step):
        return self.hparams.only or ("a" if step % 3 else "b")

    def loss(self, turn, x):
        y = self.a(x) * self.a.gain if turn == "a" else self.b(x) + self.b.offset
        return (self.head(y) - x[:, :1].sin()).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(self.turn(self.global_step), batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss("a", batch) + self.loss("b", batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def plain_loop(model, steps=120):
    """The turn of each step, and the state dict after it."""
    optimizer, history = model.configure_optimizers(), []
    for step, x in enumerate(X.split(BATCH)[:steps]):
        optimizer.zero_grad()
        model.loss(model.turn(step), x).backward()
        optimizer.step()
        history.append((model.turn(step), copy.deepcopy(model.state_dict())))
    return history


def power_mean(values, sigma_rel):
    exponent = numpy.roots([1, 7, 16 - sigma_rel**-2, 12 - sigma_rel**-2]).real.max()
    shares = (torch.arange(len(values) + 1, dtype=torch.float64) / len(values)).pow(exponent + 1).diff()
    return sum(
        share * value.to(torch.promote_types(value.dtype, torch.float64))
        for share, value in zip(shares, values, strict=True)
    )


def tracked(history, sigma_rel, shares=True):
    """The last state dict, with each weight of `a` and `b` averaged over the steps that trained it."""
    result = dict(history[-1][1])
    for key in result:
        is_shared = shares and key in ("a.0.2.weight", "b.1.2.weight")
        values = [state[key] for turn, state in history if is_shared or key.startswith(f"{turn}.")]
        if values:
            result[key] = power_mean(values, sigma_rel)
    return result


def distance(first, second):
    return sum((first[key] - second[key]).abs().double().square().sum() for key in second).sqrt().item()


def relative_error(actual, expected, live):
    assert list(actual) == list(expected)
    return distance(actual, expected) / distance(live, expected)
