"""Steps that freeze, recompute, or drive their optimizers themselves, against a plain loop under every strategy."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup, assert_close, setups, weights

# In these modules, `loss(x)` is a mean over samples, and `by_hand` is the reference.


def samples(count=12):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(1))


class Compared(L.Module):
    epochs = 2

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.build()

    def training_step(self, batch, batch_idx):
        return self.loss(batch, self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)

    def by_hand(self, global_batches):
        optimizer = self.configure_optimizers()
        for step, batch in enumerate(global_batches):
            optimizer.zero_grad()
            self.loss(batch, step).backward()
            optimizer.step()


class Heads(Compared):
    """A sample's position picks head A or B, so ranks use different heads. Nobody uses C."""

    def build(self):
        self.trunk, self.a, self.b, self.c = nn.Linear(3, 3), nn.Linear(3, 1), nn.Linear(3, 1), nn.Linear(3, 1)

    def loss(self, batch, step):
        return torch.stack([(self.a if row[0] > 0 else self.b)(self.trunk(row)).square() for row in batch]).mean()


class FreezesInItsStep(Compared):
    def build(self):
        self.first, self.second, self.head = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3), nn.Linear(3, 1)

    def on_train_batch_start(self, batch, batch_idx):
        self.set_flags(self.global_step)

    def set_flags(self, step):
        self.first.requires_grad_(step >= 1)
        self.second.requires_grad_(step != 2)

    def training_step(self, batch, batch_idx):
        return self.head(self.second(self.first(batch))).square().mean()

    def loss(self, batch, step):
        self.set_flags(step)
        return self.training_step(batch, 0)


class Recomputes(Compared):
    def build(self):
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 1)

    def loss(self, batch, step):
        return checkpoint(self.second, self.first(batch), use_reentrant=True).square().mean()


class Tied(Compared):
    def build(self):
        self.embedding, self.head, self.scale = nn.Embedding(5, 3), nn.Linear(3, 5), nn.Parameter(torch.tensor(0.5))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))
        self.head.weight = self.embedding.weight

    def loss(self, batch, step):
        x = self.embedding(batch.argmax(1))
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x) * self.scale, batch.argmin(1))


class WarmsUpInItsStep(Compared):
    """Changes the rate and a frozen teacher inside the step, which a rank without a batch does not run."""

    def build(self):
        self.student, self.teacher = nn.Linear(3, 1), nn.Linear(3, 1).requires_grad_(False)

    def configure_optimizers(self):
        self.optimizer = torch.optim.SGD(self.student.parameters(), lr=0.1)
        return self.optimizer

    def loss(self, batch, step):
        self.optimizer.param_groups[0]["lr"] = 0.02 * (step + 1)
        self.teacher.weight.data.lerp_(self.student.weight.data, 0.5)
        return (self.student(batch) - self.teacher(batch) - 1).square().mean()


class GAN(Compared):
    automatic_optimization = False

    def build(self):
        self.generator = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
        self.critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5) for net in (self.generator, self.critic)]

    def turns(self, batch, optimizers, backward):
        optimizers[1].zero_grad()
        backward(self.critic_loss(batch))
        optimizers[1].step()
        optimizers[0].zero_grad()
        backward(-self.critic(self.generator(batch.sin())).mean())
        optimizers[0].step()

    def critic_loss(self, batch):
        return (self.critic(self.generator(batch.sin()).detach()) - self.critic(batch)).mean()

    def training_step(self, batch, batch_idx):
        self.turns(batch, self.optimizers(), self.manual_backward)

    def by_hand(self, global_batches):
        optimizers = self.configure_optimizers()
        for batch in global_batches:
            self.turns(batch, optimizers, torch.Tensor.backward)


class GANWithPenalty(GAN):
    def critic_loss(self, batch):
        points = batch.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(points).sum(), points, create_graph=True)
        return super().critic_loss(batch) + (slope.norm(dim=1) - 1).square().mean()


class GANCallingBackward(GAN):
    def training_step(self, batch, batch_idx):
        self.turns(batch, self.optimizers(), torch.Tensor.backward)


class GANOnBareOptimizers(GAN):
    def training_step(self, batch, batch_idx):
        self.turns(batch, self.optimizers(use_pl_optimizer=False), torch.Tensor.backward)


class SharedTrunk(Compared):
    automatic_optimization = False

    def build(self):
        self.frozen, self.trunk = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3)
        self.left, self.right = nn.Linear(3, 1), nn.Linear(3, 1)

    def configure_optimizers(self):
        parts = [[*self.trunk.parameters(), *head.parameters()] for head in (self.left, self.right)]
        return [torch.optim.SGD(part, lr=0.1, momentum=0.5) for part in parts]

    def loss(self, batch, step):
        x = self.trunk(self.frozen(batch))
        return (self.left(x) + self.right(x) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch, 0))
                optimizer.step()
        assert [parameter.requires_grad for parameter in self.parameters()] == [False] * 2 + [True] * 6

    def by_hand(self, global_batches):
        optimizers = self.configure_optimizers()
        for batch in global_batches:
            for optimizer in optimizers:
                self.zero_grad()
                self.loss(batch, 0).backward()
                optimizer.step()


class OverridesOptimizerStep(Compared):
    def build(self):
        self.net = nn.Linear(3, 1)

    def loss(self, batch, step):
        return (self.net(batch) - 1).square().mean()

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)


class LineSearch(OverridesOptimizerStep):
    optimizer_step = L.Module.optimizer_step

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    def by_hand(self, global_batches):
        optimizer = self.configure_optimizers()
        for batch in global_batches:

            def closure(batch=batch):
                optimizer.zero_grad()
                loss = self.loss(batch, 0)
                loss.backward()
                return loss

            optimizer.step(closure)


class SparseEmbedding(Compared):
    def build(self):
        self.embedding, self.head = nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def loss(self, batch, step):
        return (self.head(self.embedding(batch.argmax(1))) - 1).square().mean()


def train_compared(setup, cls):
    module = cls()
    trainer = setup.trainer(max_epochs=cls.epochs)
    trainer.fit(module, DataLoader(samples(13), batch_size=2))
    ties = len(list(module.parameters()))
    return weights(trainer), ties, trainer.strategy.module_state() if setup.strategy == "ddp" else None


def check_against_plain_loop(setup, cls):
    reference = cls()
    initial = copy.deepcopy(reference.state_dict())
    reference.by_hand(samples(13).split(2 * setup.world) * cls.epochs)
    expected = dict(reference.state_dict())
    assert any(not torch.equal(initial[name], expected[name]) for name in expected)
    results = setup.run(train_compared, cls)
    for state, ties, replica in results:
        assert_close(state, expected)
        assert ties == len(list(reference.parameters()))
        if replica is not None:
            assert_close(dict(replica), state, tolerance=0)


COMPARED = [Heads, FreezesInItsStep, Recomputes, Tied, WarmsUpInItsStep, OverridesOptimizerStep, SharedTrunk]
COMPARED += [GAN, GANWithPenalty, GANCallingBackward, GANOnBareOptimizers]


@setups(1, 2, 3, thorough=["zero1-2", "zero2-3", "fsdp-3"])
@pytest.mark.parametrize("cls", COMPARED)
def test_equals_a_plain_loop(setup, cls):
    check_against_plain_loop(setup, cls)


@setups(1, 2, 3, strategies=["ddp"], thorough=["ddp-3"])
@pytest.mark.parametrize("cls", [LineSearch, SparseEmbedding])
def test_equals_a_plain_loop_where_each_rank_holds_everything(setup, cls):
    check_against_plain_loop(setup, cls)


def test_an_optimizers_hooks_its_own_zero_grad_and_a_profiler_see_every_step():
    """The loop goes round torch's wrappers only where they have nothing to do."""
    calls = []

    class Counting(torch.optim.SGD):
        def zero_grad(self, set_to_none=True):
            calls.append("zero_grad")
            super().zero_grad(set_to_none)

    class Line(L.Module):
        def __init__(self, has_hook):
            super().__init__()
            self.layer, self.has_hook = nn.Linear(2, 1), has_hook

        def training_step(self, batch, batch_idx):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer = Counting(self.parameters())
            if self.has_hook:
                optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
            return optimizer

    data = DataLoader(torch.ones(3, 2))
    Setup("auto", 1).trainer().fit(Line(has_hook=True), data)
    assert calls == ["zero_grad", "hook"] * 3
    with torch.profiler.profile() as profile:
        Setup("auto", 1).trainer().fit(Line(has_hook=False), data)
    assert sum(event.name == "Optimizer.step#Counting.step" for event in profile.events()) == 3
