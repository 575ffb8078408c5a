"""Every number format gives the weights of a plain loop that uses torch's own autocast and loss scaler."""

import pytest
import torch
from torch import nn

import fulmen as L
from support.models.precision import FORMATS, QUIET, Automatic, Manual, assert_near, fit, loader, plain_loop
from support.ranks import run_ranks


@pytest.mark.parametrize("kind", [Automatic, Manual])
@pytest.mark.parametrize("precision", FORMATS)
def test_one_device_equals_a_plain_loop(precision, kind):
    weights, types, lr, _ = fit(kind, precision)
    torch.testing.assert_close(weights, plain_loop(precision), rtol=0, atol=0)
    assert types == {(*FORMATS[precision], torch.int64)}
    assert lr == 0.5**4
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("precision", FORMATS)
def test_accumulation(precision):
    assert_near(fit(Automatic, precision, accumulate=2)[0], plain_loop(precision), precision)


@pytest.mark.parametrize(
    ("short", "name"),
    [
        *[(32, "32-true"), ("32", "32-true"), (None, "32-true"), (64, "64-true"), ("64", "64-true")],
        *[(16, "16-mixed"), ("16", "16-mixed"), ("bf16", "bf16-mixed")],
    ],
)
def test_short_spellings(short, name):
    assert L.Trainer(precision=short).precision == name
    torch.testing.assert_close(fit(Automatic, short)[0], plain_loop(name), rtol=0, atol=0)


def test_a_misspelt_precision_names_the_closest():
    with pytest.raises(ValueError, match="bf16-mixed"):
        L.Trainer(precision="bf16_mixed")


@pytest.mark.parametrize(("kind", "scheduler_steps"), [(Automatic, 3), (Manual, 4)])
def test_an_overflow_skips_the_update_and_the_automatic_scheduler(kind, scheduler_steps):
    weights, _, lr, scale = fit(kind, "16-mixed", overflow=True)
    expected = plain_loop("16-mixed", overflow=True, always_schedule=kind is Manual)
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert (lr, scale) == (0.5**scheduler_steps, 2**15)


def fit_in_every_format(kind):
    return {**{precision: fit(kind, precision) for precision in FORMATS}, "overflow": fit(kind, "16-mixed", True)}


@pytest.mark.parametrize("kind", [Automatic, Manual])
def test_two_ranks_equal_a_plain_loop_and_skip_together(kind):
    first, second = run_ranks(2, fit_in_every_format, kind)
    for name in first:
        torch.testing.assert_close(first[name][0], second[name][0], rtol=0, atol=0)
        assert first[name][1:] == second[name][1:]
    for precision in FORMATS:
        assert_near(first[precision][0], plain_loop(precision), precision)
    assert_near(first["overflow"][0], plain_loop("16-mixed", True, always_schedule=kind is Manual), "16-mixed")
    assert first["overflow"][3] == 2**15


def test_the_loss_scale_is_resumed():
    trainer = L.Trainer(accelerator="cpu", precision=16, max_epochs=1, **QUIET)
    trainer.fit(Automatic(), loader(overflow=True))
    trainer.save_checkpoint("scaled.ckpt")
    resumed = L.Trainer(accelerator="cpu", precision=16, max_steps=5, **QUIET)
    resumed.fit(Automatic(), loader(), ckpt_path="scaled.ckpt")
    assert resumed.strategy.scaler.get_scale() == trainer.strategy.scaler.get_scale() < 2**16


def test_tensors_made_in_a_step_or_in_init_module_have_the_type_of_the_weights():
    class Noisy(Automatic):
        def predict_step(self, batch, batch_idx):
            return self.net(torch.randn(2, 3))

    trainer = L.Trainer(accelerator="cpu", precision="64-true", **QUIET)
    with trainer.init_module():
        model = Noisy()
    assert model.dtype == torch.float64
    assert trainer.predict(model, loader())[0].dtype == torch.float64


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_forward_pass_after_a_manual_update_sees_the_new_weights(precision):
    """Autocast keeps its low-precision copy of each weight until it exits, which here is after the update."""
    losses = []

    class Twice(Manual):
        def training_step(self, batch, batch_idx):
            losses.append(self.loss(batch).item())
            super().training_step(batch, batch_idx)
            losses.append(self.loss(batch).item())

    L.Trainer(accelerator="cpu", precision=precision, max_steps=1, **QUIET).fit(Twice(), loader())
    assert losses[1] < losses[0]


@pytest.mark.parametrize("overflow", [False, True])
def test_two_optimizers_that_share_a_backward_pass_are_each_unscaled_once(overflow):
    class Two(L.Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.first, self.second = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.first * (torch.inf if overflow else 1) + self.second)
            for optimizer in [] if overflow else self.optimizers():
                self.clip_gradients(optimizer, 10, "norm")
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([parameter], lr=1) for parameter in self.parameters()]

    model = Two()
    L.Trainer(accelerator="cpu", precision="16-mixed", max_steps=2, **QUIET).fit(model, loader())
    assert (model.first.item(), model.second.item()) == (0 if overflow else -1, -1)
