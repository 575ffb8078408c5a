"""NaN and infinity stop the run and spare its checkpoint, or are skipped on request."""

import os

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Rows, assert_close, setups, weights


class Spoils(L.Module):
    """The batch with the value 5 has a NaN loss, or a finite loss with a NaN gradient."""

    def __init__(self, spoiled, is_manual=False, normalises=False):
        super().__init__()
        torch.manual_seed(0)
        self.spoiled, self.automatic_optimization = spoiled, not is_manual
        self.blocks = nn.Sequential(
            nn.Linear(1, 2), nn.Linear(2, 2), nn.BatchNorm1d(1) if normalises else nn.Identity()
        )

    def training_step(self, batch, batch_idx):
        is_spoiled = bool(batch == 5)
        output = self.blocks(batch[:, None, None] * (float("nan") if is_spoiled and self.spoiled == "loss" else 0.1))
        loss = output.square().mean() + ((0 * output).sum().sqrt() if is_spoiled else 0)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        return [optimizer], [scheduler] if self.automatic_optimization else []


def data(setup, spoiled_step=3, steps=8):
    """Only the last rank sees the bad batch."""
    values = torch.ones(steps, setup.world)
    if spoiled_step:
        values[spoiled_step - 1, -1] = 5
    return DataLoader(values.flatten())


def stops(setup):
    outcomes = []
    for spoiled, is_manual, every in (
        ("loss", False, 2),
        ("loss", True, 2),
        ("gradient", False, 1),
        ("gradient", False, 2),
    ):
        folder = f"{spoiled}-{is_manual}-{every}"
        saver = L.callbacks.ModelCheckpoint(folder, "kept", every_n_train_steps=every)
        trainer = setup.trainer(callbacks=[saver])
        with pytest.raises(FloatingPointError) as caught:
            trainer.fit(Spoils(spoiled, is_manual), data(setup))
        kept = L.load_checkpoint(f"{folder}/kept.ckpt")
        assert all(value.isfinite().all() for value in kept["state_dict"].values())
        assert os.listdir(folder) == ["kept.ckpt"]
        with pytest.raises(FloatingPointError, match="is not replaced"):
            trainer.save_checkpoint(f"{folder}/kept.ckpt")
        outcomes.append((str(caught.value).split(". ")[0], kept["global_step"], trainer.global_step))
    return outcomes


@setups(1, 2)
def test_the_run_stops_by_the_next_save_and_names_the_step(setup):
    last, first = (" on rank 1", " on rank 0") if setup.world > 1 else ("", "")
    expected = [(f"The loss of step 3 is not finite{last}", 2, 2)] * 2
    expected += [("A gradient of step 3 made the weights non-finite", 2, 3)]
    expected += [(f"The loss of step 4 is not finite{first}, from its batch or from a gradient of step 3", 2, 3)]
    assert setup.run(stops) == [expected] * setup.world


@setups(1)
@pytest.mark.parametrize("logger", [False, Rows()], ids=["no-logger", "logger"])
def test_the_run_stops_by_the_next_log(setup, logger):
    module, trainer = Spoils("loss"), setup.trainer(logger=logger, log_every_n_steps=100)
    step = module.training_step
    module.training_step = lambda batch, batch_idx: step(batch, batch_idx).reshape(1)  # It is not read at once.
    with pytest.raises(FloatingPointError, match="loss of step 3 "):
        trainer.fit(module, data(setup, steps=300))
    assert trainer.global_step == 100


def skips(setup):
    for spoiled, is_manual in (("loss", False), ("gradient", False), ("gradient", True)):
        skipping, clean = setup.trainer(skip_nonfinite=True), setup.trainer()
        skipping.fit(Spoils(spoiled, is_manual, normalises=True), data(setup))
        clean.fit(Spoils(spoiled, is_manual, normalises=True), data(setup, None, steps=7))
        assert_close(weights(skipping), weights(clean), tolerance=0)
    return skipping.global_step


@pytest.mark.filterwarnings("ignore:Step 3 is skipped")
@setups(1, 2)
def test_skipped_updates_leave_weights_buffers_and_schedule_alone(setup):
    assert setup.run(skips) == [8] * setup.world


@setups(1)
def test_an_overflow_under_loss_scaling_is_no_fault_unless_it_never_ends(setup):
    trainer = setup.trainer(precision="16-mixed", log_every_n_steps=1)
    trainer.fit(Spoils("gradient"), data(setup))
    assert trainer.scaler.get_scale() < 2**16
    with pytest.raises(FloatingPointError, match="at any loss scale"):
        setup.trainer(precision="16-mixed").fit(Spoils("loss"), DataLoader(torch.full((60,), 5.0)))


@setups(1)
def test_a_weight_may_hold_an_infinity_on_purpose(setup):
    module, trainer = Spoils("loss"), setup.trainer()
    module.forbidden = nn.Parameter(torch.tensor([0, -float("inf")]))
    trainer.fit(module, data(setup, None))
    assert trainer.global_step == 8


@setups(1)
def test_weights_that_fail_with_another_exception_replace_no_checkpoint(setup):
    class Validates(Spoils):
        def on_train_batch_start(self, batch, batch_idx):
            torch.distributions.Normal(self.blocks[0].weight, 1.0, validate_args=True)

    saver = L.callbacks.ModelCheckpoint("run", every_n_train_steps=2, save_last=True, save_on_exception=True)
    with pytest.raises(ValueError, match="loc"), pytest.warns(UserWarning, match="gradient of step 3"):
        setup.trainer(callbacks=[saver]).fit(Validates("gradient"), data(setup))
    assert L.load_checkpoint("run/last.ckpt")["global_step"] == 2


def spoils_statistics(setup):
    with pytest.raises(FloatingPointError, match=r"running statistics of 'blocks\.2'"):
        setup.trainer(precision="16-mixed").fit(Spoils("loss", normalises=True), DataLoader(torch.full((2,), 5.0)))
    trainer = setup.trainer(precision="16-mixed", skip_nonfinite=True)
    trainer.fit(Spoils("loss", normalises=True), DataLoader(torch.tensor([5.0, 5, 1, 1])))
    return weights(trainer)["blocks.2.num_batches_tracked"].item()


@setups(1, 2, strategies=["ddp"])
def test_a_batch_that_the_scaler_skips_leaves_no_nan_in_batchnorm(setup):
    assert setup.run(spoils_statistics) == [2 // setup.world] * setup.world


@setups(1, strategies=[])
def test_a_failed_evaluation_does_not_make_the_trainer_forget_that_it_diverged(setup):
    module, trainer = Spoils("loss"), setup.trainer()
    with pytest.raises(FloatingPointError):
        trainer.fit(module, data(setup))
    with pytest.raises(NotImplementedError, match="forward"):
        trainer.predict(module, data(setup))
    assert trainer.has_diverged
