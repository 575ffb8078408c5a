"""Small updates whose right result can be worked out by hand, or by a plain loop, under every strategy."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import fulmen as L
from support.matrix import assert_close, setups, weights
from support.ranks import RankFailure


class Linear(L.Module):
    """A batch is its own gradient. A batch that holds a NaN is skipped."""

    def __init__(self, size=1, start=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), start))

    def training_step(self, batch, batch_idx):
        loss = (batch.reshape(-1, len(self.weight)) @ self.weight).mean()
        return None if batch.isnan().any() else loss

    def validation_step(self, batch, batch_idx):
        self.log("val", 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class PerRank(IterableDataset):
    def __init__(self, *values_by_rank):
        self.values_by_rank = values_by_rank

    def __iter__(self):
        return iter(torch.tensor(self.values_by_rank[dist.get_rank() if dist.is_initialized() else 0]))


def batches(*values):
    return DataLoader(torch.tensor(values))


def fit(setup, module, data, val=None, **options):
    trainer = setup.trainer(**options)
    trainer.fit(module, data, val)
    return weights(trainer), trainer.global_step


@setups(1)
@pytest.mark.parametrize("data", [batches(*[1.0] * 5), DataLoader(PerRank([1.0] * 5))], ids=["sized", "unsized"])
def test_a_short_last_window_is_a_whole_update(setup, data):
    assert fit(setup, Linear(), data, accumulate_grad_batches=4) == ({"weight": -2}, 2)


def short_window(setup):
    return fit(setup, Linear(), batches(*[1.0] * 5 * setup.world), accumulate_grad_batches=4)


@setups(2, 3)
def test_a_short_last_window_on_several_ranks(setup):
    for state, steps in setup.run(short_window):
        assert_close((state["weight"].item(), steps), (-2.0, 2))


class Tokens(Linear):
    def training_step(self, batch, batch_idx):
        tokens = batch[batch >= 0]
        return {"loss": (tokens * self.weight).sum() / len(tokens), "num_items": len(tokens)}


class TokensThatCommunicate(Tokens):
    def training_step(self, batch, batch_idx):
        self.all_gather(batch)
        outputs = super().training_step(batch, batch_idx)
        return {**outputs, "loss": outputs["loss"] + self.weight.sum() * 0 / outputs["num_items"]}


def token_weighting(setup):
    rows = [[4.0, -1, -1], [0.0, 0, 0], [-1.0, -1, -1]]
    orders = [rows, rows[::-1], [rows[2], rows[0], rows[1]]]
    accumulate = -(-3 // setup.world)
    return [
        fit(setup, cls(), batches(*order), accumulate_grad_batches=accumulate)[0]["weight"].item()
        for order in orders
        for cls in (Tokens, TokensThatCommunicate)
    ]


@setups(1, 2, 3)
def test_batches_weigh_by_their_tokens_and_an_empty_one_brings_no_nan(setup):
    for results in setup.run(token_weighting):
        assert_close(results, [-1.0] * 6)


class ClipsItself(Linear):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.norm = float(self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm))


def clipping(setup):
    module = ClipsItself(2)
    state, _ = fit(setup, module, batches(*[[3.0, 4.0]] * setup.world), gradient_clip_val=1)
    return module.norm, state["weight"]


@setups(1, 2, 3)
def test_clipping_uses_the_global_norm(setup):
    for result in setup.run(clipping):
        assert_close(result, (5.0, torch.tensor([-0.6, -0.8])))


class TwoBackwardCalls(Linear):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        for value in batch.flatten():
            self.manual_backward(value * self.weight.sum() / batch.numel())
        self.optimizers().step()


def micro_batches(setup):
    accumulated, _ = fit(setup, Linear(), batches(1.0, 2, 3, 4), accumulate_grad_batches=4 // setup.world)
    manual, _ = fit(setup, TwoBackwardCalls(), DataLoader(torch.tensor([1.0, 2, 3, 4]), batch_size=4 // setup.world))
    return accumulated["weight"].item(), manual["weight"].item()


@setups(1, 2)
def test_micro_batches_and_repeated_backward_calls_average(setup):
    for result in setup.run(micro_batches):
        assert_close(result, (-2.5, -2.5))


def uneven_streams(setup, second):
    data = DataLoader(PerRank([1.0, 2, 3, 4, 5], second))
    module, trainer = Linear(), setup.trainer(val_check_interval=2)
    trainer.fit(module, data, batches(0.0))
    return weights(trainer)["weight"].item(), trainer.global_step, trainer.progress.validations


@setups(2)
@pytest.mark.parametrize(("second", "weight"), [([3.0, 4, 5], -18.0), ([], -15.0)])
def test_streams_of_different_lengths(setup, second, weight):
    assert setup.run(uneven_streams, second) == [(weight, 5, 2)] * 2


class Scheduled(Linear):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1, weight_decay=self.decay)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def skipped_steps(setup):
    module, trainer, nan = Scheduled(), setup.trainer(), float("nan")
    module.decay = 0.5
    trainer.fit(module, batches(1.0, 3, 4, nan, nan, nan))
    return weights(trainer)["weight"].item(), trainer.optimizers[0].param_groups[0]["lr"]


@setups(2)
def test_a_step_that_returns_none_weighs_nothing(setup):
    # First the mean of 1 and 3. Then rank 0's 4 alone, with a decay of 0.5 * -2, at half the rate. Then nothing.
    assert setup.run(skipped_steps) == [(-2 - 0.5 * (4 - 1), 0.25)] * 2


def halving(setup, accumulate):
    module, trainer = Scheduled(), setup.trainer(accumulate_grad_batches=accumulate)
    module.decay = 0
    trainer.fit(module, batches(*[1.0] * 3 * accumulate * setup.world))
    return trainer.optimizers[0].param_groups[0]["lr"]


@setups(1, 2)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_step_scheduler_steps_once_an_update(setup, accumulate):
    assert set(setup.run(halving, accumulate)) == {0.125}


class Plateau(Linear):
    def configure_optimizers(self):
        self.rates, optimizer = [], super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val"}}

    def validation_step(self, batch, batch_idx):
        # Alone, rank 0 would see a score that improves and rank 1 one that worsens.
        self.log("val", 10 + (2 * batch.item() - 1) * self.current_epoch)

    def on_train_epoch_start(self):
        self.rates.append(self.optimizers().param_groups[0]["lr"])


def plateau(setup):
    module = Plateau()
    setup.trainer(max_epochs=8, check_val_every_n_epoch=2).fit(module, batches(1.0, 1), batches(0.0, 1))
    return module.rates


@setups(1, 2)
def test_a_plateau_scheduler_steps_only_on_a_fresh_global_score(setup):
    assert setup.run(plateau) == [[1] * 6 + [0.5] * 2] * setup.world


@setups(1)
def test_misplaced_scheduler_settings_are_reported(setup):
    class Misplaced(Linear):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, total_steps=5)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, **self.extra}

    module = Misplaced()
    module.extra = {"interval": "step"}
    with pytest.raises(ValueError, match="one level down"):
        fit(setup, module, batches(1.0))
    module.extra = {}
    with pytest.warns(UserWarning, match="OneCycleLR"):
        fit(setup, module, batches(1.0))


# Modules that are compared with a plain loop. `loss(x)` is a mean over samples, and `by_hand` is the reference.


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


@setups(1, 2, 3)
@pytest.mark.parametrize("cls", COMPARED)
def test_equals_a_plain_loop(setup, cls):
    check_against_plain_loop(setup, cls)


@setups(1, 2, 3, strategies=["ddp"])
@pytest.mark.parametrize("cls", [LineSearch, SparseEmbedding])
def test_equals_a_plain_loop_where_each_rank_holds_everything(setup, cls):
    check_against_plain_loop(setup, cls)


class DecaysMatrices(L.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.vector = nn.Parameter(torch.ones(5, 3)), nn.Parameter(torch.ones(3))

    def training_step(self, batch, batch_idx):
        return 0 * (self.matrix.sum() + self.vector.sum())

    def configure_optimizers(self):
        decayed = [parameter for parameter in self.parameters() if parameter.ndim > 1]
        others = [parameter for parameter in self.parameters() if parameter.ndim <= 1]
        groups = [{"params": decayed, "weight_decay": 0.5}, {"params": []}, {"params": others, "weight_decay": 0}]
        return torch.optim.AdamW(groups, lr=0.1)


def decay_and_resume(setup):
    data = batches(*[0.0] * setup.world)
    first = setup.trainer()
    first.fit(DecaysMatrices(), data)
    first.save_checkpoint("first.ckpt")
    second = setup.trainer(max_epochs=2)
    second.fit(DecaysMatrices(), data, ckpt_path="first.ckpt")
    return weights(first), weights(second)


@setups(1, 2, 3)
def test_groups_keep_their_shapes_and_settings_over_a_resume(setup):
    expected = tuple({"matrix": torch.full((5, 3), value), "vector": torch.ones(3)} for value in (0.95, 0.9025))
    for result in setup.run(decay_and_resume):
        assert_close(result, expected)


class StepsOnRankZeroOnly(TwoBackwardCalls):
    def training_step(self, batch, batch_idx):
        loss = self.weight.sum()
        if self.global_rank == 0:
            self.manual_backward(loss)
            self.optimizers().step()


@setups(2)
def test_ranks_that_step_differently_get_an_error_and_no_hang(setup):
    with pytest.raises(RankFailure, match="out of step"):
        setup.run(fit, StepsOnRankZeroOnly(), batches(1.0, 1, 1, 1))


class StopsOnOneRank(Linear):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = batch_idx == 1 and self.global_rank == self.trainer.world_size - 1


class SkipsOnOneRank(Linear):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 and self.global_rank == self.trainer.world_size - 1 else None


def stop_and_skip(setup):
    data = batches(*[1.0] * 6 * setup.world)
    return fit(setup, StopsOnOneRank(), data, max_epochs=5), fit(
        setup, SkipsOnOneRank(), data, accumulate_grad_batches=2
    )


@setups(1, 2)
def test_one_rank_can_stop_the_run_or_end_the_epoch(setup):
    assert setup.run(stop_and_skip) == [(({"weight": -2}, 2), ({"weight": -2}, 2))] * setup.world
