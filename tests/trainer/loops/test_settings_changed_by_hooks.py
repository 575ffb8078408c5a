"""What a hook changes on the Trainer, a loader or the module takes effect."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup, assert_close, setups, weights

ONE = Setup("auto", 1)


class Sums(L.Module):
    """A batch's mean is the gradient of both weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
        self.validated = []

    def training_step(self, batch, batch_idx):
        return (batch.mean() * (self.first + self.second)).sum()

    def validation_step(self, batch, batch_idx):
        self.validated.append(self.current_epoch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([self.first], lr=1)
        return [optimizer], [StepLR(optimizer, 1, 1.0)]


def ones(count, batch_size=1):
    return DataLoader(torch.ones(count), batch_size)


class Sets(L.Callback):
    def __init__(self, name, *values):
        self.name, self.values = name, values

    def on_train_epoch_start(self, trainer, pl_module):
        setattr(trainer, self.name, self.values[trainer.current_epoch])


class SwapsOptimizer(Sums):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            optimizer = torch.optim.SGD([self.second], lr=1)
            config = dataclasses.replace(self.trainer.lr_scheduler_configs[0], scheduler=StepLR(optimizer, 1, 0.5))
            self.trainer.optimizers, self.trainer.lr_scheduler_configs = [optimizer], [config]


def swap(setup):
    trainer = setup.trainer(max_epochs=3, accumulate_grad_batches=2)
    trainer.fit(SwapsOptimizer(), ones(2 * setup.world + 1, 2))  # the short batch makes the window rescale
    return weights(trainer)


@setups(1, 2)
def test_a_new_optimizer_and_scheduler(setup):
    assert_close(setup.run(swap)[0], {"first": torch.tensor([-1.0]), "second": torch.tensor([-1.5])})


def test_clipping_that_is_switched_on():
    module = Sums()
    ONE.trainer(max_epochs=2, callbacks=[Sets("gradient_clip_val", None, 0.25)]).fit(module, ones(1))
    assert module.first.item() == pytest.approx(-1.25)


@pytest.mark.parametrize("at_first", [0, 1.0])
def test_validation_that_is_switched_on_and_off(at_first):
    module = Sums()
    callbacks = [Sets("limit_val_batches", 0, 1, 1.0, 0)]
    ONE.trainer(max_epochs=4, limit_val_batches=at_first, callbacks=callbacks).fit(module, ones(1), ones(2))
    assert module.validated == [1, 2, 2]


def test_a_new_limit_of_training_batches_holds_from_the_next_epoch():
    trainer = ONE.trainer(max_epochs=2, callbacks=[Sets("limit_train_batches", 1, 1)])
    trainer.fit(Sums(), ones(3))
    assert trainer.global_step == 4


def test_callbacks_that_come_and_go():
    class Once(L.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            self.log("epoch_seen", trainer.current_epoch)
            trainer.callbacks.remove(self)

    class Adds(Sums):
        def on_fit_start(self):
            self.trainer.callbacks.append(once)

    once, trainer = Once(), ONE.trainer(max_epochs=2)
    trainer.fit(Adds(), ones(1))
    assert trainer.callback_metrics == {"epoch_seen": 0} and not vars(once)


def test_a_new_collate_function():
    class Doubles(Sums):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.collate_fn = lambda rows: 2 * torch.stack(rows)

    module = Doubles()
    ONE.trainer(max_epochs=2).fit(module, ones(1))
    assert module.first.item() == -3


def test_setup_gets_its_stage_by_name_and_may_add_a_validation_loader():
    stages = []

    class Folds(L.DataModule):
        def setup(self, fold=0, stage=None):
            stages.append((fold, stage))
            self.val_dataloader = lambda: ones(1)

        def train_dataloader(self):
            return ones(1)

    class Keywords(L.Callback):
        def teardown(self, trainer, pl_module, **options):
            stages.append(options)

    module = Sums()
    ONE.trainer(callbacks=[Keywords()]).fit(module, Folds())
    assert stages == [(0, "fit"), {"stage": "fit"}] and module.validated == [0]


class Halves(Sums):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.ones(4))

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self.first.mul_(0.5)
        return self.first.sum()


def halve(setup):
    trainer = setup.trainer()
    trainer.fit(Halves(), ones(1))
    return weights(trainer)["first"].tolist()


@setups(2)
def test_a_step_that_writes_to_a_weight_while_a_rank_has_no_batch(setup):
    assert setup.run(halve)[0] == [-0.5] * 4


class AccumulatesByHand(Sums):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx == 2:
            self.optimizers().step()


def accumulate(setup):
    trainer = setup.trainer(val_check_interval=1)
    trainer.fit(AccumulatesByHand(), ones(3 * setup.world), ones(2))
    return weights(trainer)["first"].item()


@setups(1, 2)
def test_validation_keeps_gradients_that_are_accumulated_by_hand(setup):
    assert setup.run(accumulate)[0] == -3
