"""Small updates whose right result can be worked out by hand, under every strategy."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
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
