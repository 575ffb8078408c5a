"""What a skipped update leaves behind: for `skip_nonfinite`, and for spikes."""

import itertools
import random
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, default_collate
from torchmetrics import SumMetric

import fulmen as L
from support.matrix import DISTRIBUTED, assert_close, setups, weights
from support.models.faults import Regressor, samples

one_device = setups(1, strategies=[])


class Counts(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.total, self.steps = SumMetric(), []

    def training_step(self, batch, batch_idx):
        self.steps.append(batch_idx)
        self.total.update(batch[1].sum())
        self.log("total", self.total, on_step=False, on_epoch=True)
        self.log("median", batch[1].sum(), on_step=False, on_epoch=True, reduce_fx=torch.median)
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("largest", batch[0].max(), on_step=False, on_epoch=True, reduce_fx="max")


def fit(setup, module, loader, ckpt_path=None, **options):
    trainer = setup.trainer(**options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, loader, ckpt_path=ckpt_path)
    return trainer, [str(warning.message) for warning in caught if "is skipped" in str(warning.message)]


def skips_the_fifth_update(setup):
    without = Subset(samples(), [*range(40), *range(50, 60)])
    found = []
    for value, is_manual in ((1e30, False), (0, False), (1e30, True)):
        per_update = 1 if is_manual else 2 // setup.world
        size, options = 10 // setup.world // per_update, {"accumulate_grad_batches": per_update}
        module, loader = Counts(is_manual=is_manual), DataLoader(samples([47], value), size)
        skipping, warned = fit(setup, module, loader, skip_nonfinite=True, **options)
        clean, _ = fit(setup, Counts(is_manual=is_manual), DataLoader(without, size), **options)
        assert_close(dict(skipping.callback_metrics), dict(clean.callback_metrics), 1e-6)
        assert_close(weights(skipping), weights(clean), 1e-6)
        assert module.steps == list(range(6 * per_update))
        found.append(warned)
    return found


@setups(1, 2, strategies=["disk", *DISTRIBUTED, "tensor"], thorough=["ddp-2", "zero1-2", "zero2-2", "tensor-1"])
def test_a_skipped_update_is_named_and_stays_out_of_the_epochs_values(setup):
    [loss], [gradient], [manual] = setup.run(skips_the_fifth_update)[0]
    for warning in (loss, gradient):
        assert warning.startswith("Step 5 is skipped: its loss or gradient is not finite.")
        assert f"on rank {setup.processes - setup.processes // setup.world}: sample 47 of the data set." in warning
    assert "45, 46, 47, 48, 49 of the data set" in manual


@one_device
def test_the_replay_of_a_skip_leaves_random_draws_and_written_weights_alone(setup):
    class Writes(Regressor):
        def __init__(self):
            super().__init__(dropout=0.5)
            self.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)

        def loss(self, batch):
            self.teacher.data += 1
            return super().loss(batch)

    module, loader = Writes(), DataLoader(samples([17]), 10)
    fit(setup, module, loader, skip_nonfinite=True)
    plain = Writes()
    optimizer = plain.configure_optimizers()
    for batch in loader:
        optimizer.zero_grad()
        if (loss := plain.loss(batch)).isfinite():
            loss.backward()
            optimizer.step()
    assert_close(module.state_dict(), plain.state_dict(), 0)


@one_device
def test_under_loss_scaling_only_a_bad_loss_counts_as_skipped(setup):
    trainer, warned = fit(
        setup, Regressor(), DataLoader(samples([17], 1e3), 10), precision="16-mixed", skip_nonfinite=True
    )
    assert trainer.scaler.get_scale() < 2**16
    assert len(warned) == 1
    assert "sample 17 of" in warned[0]
    assert trainer.callback_metrics["loss"].isfinite()


@one_device
def test_a_run_that_skips_everything_stops(setup):
    for spoiled, size, count in ((range(60), 20, 9), (range(60), 10, 12), (range(2, 60), 1, 50)):
        with pytest.raises(FloatingPointError, match=f"The last {count} updates, .* were all skipped"):
            fit(setup, Regressor(), DataLoader(samples(spoiled), size), skip_nonfinite=True, max_epochs=3)


@one_device
def test_short_epochs_that_are_skipped_by_chance_do_not_stop_the_run(setup):
    class BeginsBadly(Regressor):
        def loss(self, batch):
            return super().loss(batch) * (torch.nan if self.current_epoch < 2 else 1)

    trainer, warned = fit(setup, BeginsBadly(), DataLoader(samples(), 60), skip_nonfinite=True, max_epochs=3)
    assert (trainer.global_step, len(warned)) == (3, 2)


class Given(L.Module):
    """A sample is its loss and its gradient."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))

    def training_step(self, batch, batch_idx):
        loss = batch[:, 0].mean() + batch[:, 1].mean() * (self.weight - self.weight.detach()).sum()
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def noisy(count):
    return 1 + 0.1 * torch.rand(count, 2, generator=torch.Generator().manual_seed(0))


SPIKY = noisy(60)
SPIKY[2 * 12 + 1, 0] = SPIKY[2 * 15, 0] = SPIKY[2 * 20 + 1, 1] = 50


def skips_spikes(setup):
    def run(ckpt_path=None, **limit):
        spikes, loader = L.callbacks.SkipSpikes(window=16), DataLoader(SPIKY, 2 // setup.world)
        trainer, warned = fit(setup, Given(), loader, ckpt_path, callbacks=[spikes], gradient_clip_val=3.0, **limit)
        return trainer, spikes.skipped_steps, warned

    whole, steps, warned = run()
    run(max_steps=14)[0].save_checkpoint("middle.ckpt")
    whole.strategy.barrier()
    resumed, resumed_steps, _ = run("middle.ckpt")
    assert resumed_steps == steps
    assert_close(weights(resumed), weights(whole), 0)
    assert_close(resumed.callback_metrics["loss"], whole.callback_metrics["loss"], 1e-6)
    return steps, weights(whole)["weight"], whole.callback_metrics["loss"], warned


@setups(1, 2, thorough=["ddp-2", "zero1-2", "fsdp-2"])
def test_all_ranks_skip_spikes_together_and_resume_exactly(setup):
    applied = SPIKY.view(30, 2, 2).mean(1)[[step for step in range(30) if step not in (12, 15, 20)]]
    results = setup.run(skips_spikes)
    for steps, weight, loss, _ in results:
        assert steps == [13, 16, 21]
        assert_close(weight, -applied[:, 1].sum().expand(4))
        assert_close(loss, applied[:, 0].mean())
    assert "Step 21 is skipped: its gradient norm of 51" in results[0][3][2]
    assert "41 of the data set" in results[0][3][2]


@one_device
@pytest.mark.parametrize("every", [1, 3])
def test_a_lasting_change_of_level_is_accepted(setup, every):
    values, spikes = noisy(300), L.callbacks.SkipSpikes()
    values[100::every] *= 100
    fit(setup, Given(), DataLoader(values), callbacks=[spikes])
    assert spikes.skipped_steps == [101 + every * count for count in range(5)]


def test_a_history_of_the_first_version_loads():
    spikes = L.callbacks.SkipSpikes()
    saved = {"version": 1, "histories": {0: [[1.0, 2.0, False], [9.0, 2.0, True]]}, "skipped_steps": [2]}
    spikes.load_state_dict(saved)
    assert spikes.state_dict() == saved


class Memory:
    def __init__(self):
        self.generator, self.seen = torch.Generator().manual_seed(0), defaultdict(list)


class Remembers(Regressor):
    def __init__(self, has_iterator):
        super().__init__()
        self.memory, self.draws = Memory(), {"numpy": np.random.default_rng(0), "sum": np.zeros(1)}
        self.extra = itertools.count() if has_iterator else None

    def loss(self, batch):
        self.memory.seen["sizes"].append(len(batch[0]))
        self.draws["sum"] += self.draws["numpy"].random() + (next(self.extra) if self.extra else 0)
        factor = torch.rand((), generator=self.memory.generator) + self.draws["sum"][0] + len(self.memory.seen["sizes"])
        return super().loss(batch) * factor / 10


class Augments(Dataset):
    def __init__(self):
        self.samples, self.random = samples([17]), random.Random(0)

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return self.samples[index][0] * self.random.random(), self.samples[index][1]


@one_device
@pytest.mark.parametrize("has_iterator", [False, True])
def test_the_replay_of_a_skip_leaves_the_users_objects_alone_or_does_not_run(setup, has_iterator):
    def loader():
        return DataLoader(Augments(), 10, collate_fn=lambda pairs: default_collate(pairs))

    module, plain = Remembers(has_iterator), Remembers(has_iterator)
    _, [warning] = fit(setup, module, loader(), skip_nonfinite=True)
    assert ("samples 10, 11," if has_iterator else "sample 17 of") in warning
    optimizer = plain.configure_optimizers()
    for batch in loader():
        optimizer.zero_grad()
        if (loss := plain.loss(batch)).isfinite():
            loss.backward()
            optimizer.step()
    assert_close(module.state_dict(), plain.state_dict(), 0)


@one_device
def test_a_skip_halves_the_loss_scale_as_gradscaler_does_but_not_below_one(setup):
    values, plain, scaler = noisy(40), Given(), torch.amp.GradScaler("cpu")
    values[1::2] = torch.nan
    optimizer = plain.configure_optimizers()
    for batch in values[:8].split(1):
        optimizer.zero_grad()
        scaler.scale(batch[0, 1] * plain.weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    for count, scale in ((8, scaler.get_scale()), (40, 1)):
        trainer, _ = fit(setup, Given(), DataLoader(values[:count]), precision="16-mixed", skip_nonfinite=True)
        assert trainer.scaler.get_scale() == scale


def resumes_inside_a_spike(setup):
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            if batch_idx == 30:
                trainer.save_checkpoint("inside.ckpt")

    states, loader = [], DataLoader(SPIKY.repeat_interleave(setup.world, 0))
    for path in (None, "inside.ckpt"):
        spikes = L.callbacks.SkipSpikes(window=16)
        fit(setup, Given(), loader, path, callbacks=[spikes, Saves()], accumulate_grad_batches=2)
        states.append(spikes.state_dict())
    return states


@setups(1, 2, strategies=["fsdp"], thorough=["fsdp-2"])
def test_a_spike_from_before_a_save_inside_an_update_is_skipped_after_the_resume(setup):
    for whole, resumed in setup.run(resumes_inside_a_spike):
        assert resumed == whole
        assert resumed["skipped_steps"] == [13, 16, 21]
