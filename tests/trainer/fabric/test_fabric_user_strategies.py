"""A user's strategy under Fabric: its overrides take effect, and its collectives count the right ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen as L
from fulmen.strategies.distributed import DistributedStrategy
from support.matrix import assert_close
from support.models.fabric import Net, adam, loader
from support.ranks import run_ranks


class HalvedGradients(L.strategies.Strategy):
    def step(self, optimizer, **options):
        for gradient in self.gradients(optimizer):
            gradient.mul_(0.5)
        super().step(optimizer, **options)


class UsersSGD(torch.optim.SGD):
    pass


@pytest.mark.parametrize("kind", [torch.optim.SGD, UsersSGD])
def test_an_overridden_step_sees_the_gradients_of_a_closure(kind):
    fabric, model, calls = L.Fabric(accelerator="cpu", strategy=HalvedGradients()), nn.Linear(1, 1, bias=False), []
    nn.init.ones_(model.weight)
    model, optimizer = fabric.setup(model, kind(model.parameters(), lr=0.25))

    def closure():
        optimizer.zero_grad()
        calls.append(model(torch.tensor([2.0])).sum())
        fabric.backward(calls[-1])
        return calls[-1]

    assert optimizer.step(closure).item() == 2
    assert (model.weight.item(), len(calls)) == (0.75, 1)


class AveragingByReduce(DistributedStrategy):
    """Data parallelism through `reduce`. It notes the methods in which that has counted fewer than all ranks."""

    def __init__(self):
        super().__init__()
        self.undercounted = set()

    def count_ranks(self, method):
        if self.reduce(1.0, "sum") != self.world_size:
            self.undercounted.add(method)

    def backward(self, loss, scale, run, last):
        super().backward(loss, scale, run, last)
        for parameter in self.module.parameters():
            parameter.grad = self.reduce(parameter.grad, "mean")

    def clip_gradients(self, optimizer, limit, algorithm):
        self.count_ranks("clip_gradients")
        return super().clip_gradients(optimizer, limit, algorithm)

    def step(self, optimizer, **options):
        self.count_ranks("step")
        super().step(optimizer, **options)

    def sync_buffers(self):
        self.count_ranks("sync_buffers")

    def updated_parameters(self, optimizer):
        self.count_ranks("updated_parameters")
        return super().updated_parameters(optimizer)

    def module_state(self):
        self.count_ranks("module_state")
        return super().module_state()


def three_samples_on_two_ranks():
    strategy, model, real_batches = AveragingByReduce(), Net(), []
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    model, optimizer = fabric.setup(model, adam(model), ema=L.callbacks.EMA())

    def count_real_batches():
        assert strategy.is_filler_batch == fabric.is_filler_batch
        real_batches.append(strategy.reduce(1.0, "sum").item())

    for x, y in fabric.setup_dataloaders(loader(3, 1)):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            fabric.backward(loss)
            fabric.clip_gradients(model, optimizer, max_norm=100.0)
            count_real_batches()
            return loss

        optimizer.step(closure)
        model.state_dict()
        fabric.save("state.ckpt", {"model": model})
        count_real_batches()
    count_real_batches()
    return model.state_dict(), real_batches, strategy.undercounted


def test_a_filler_is_left_out_of_the_scripts_reduce_but_not_of_the_strategys():
    model = Net()
    optimizer = adam(model)
    for x, y in loader(3, 2):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    for weights, real_batches, undercounted in run_ranks(2, three_samples_on_two_ranks):
        assert_close(weights, model.state_dict())
        assert (real_batches, undercounted) == ([2, 2, 1, 1, 2], set())
