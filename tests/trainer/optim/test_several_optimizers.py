"""Several optimizers under automatic optimization make one update, which equals a plain loop's."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import EVERY, Setup, assert_close, setups, weights

SAMPLES = torch.randn(96, 8, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


class TwoOptimizers(L.Module):
    """Muon has the blocks' matrices, and AdamW the rest."""

    def __init__(self, for_matrices=torch.optim.Muon):
        super().__init__()
        self.for_matrices = for_matrices
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)))
        self.head = nn.Linear(8, 1)
        self.double()  # Muon rounds to bfloat16, which would magnify the rounding of float32 sums.

    def training_step(self, batch, batch_idx):
        return (self.head(self.blocks(batch)) - batch[:, :1]).square().mean()

    def configure_optimizers(self):
        muon = self.for_matrices([block[0].weight for block in self.blocks], lr=0.02)
        adam = torch.optim.AdamW([*(block[0].bias for block in self.blocks), *self.head.parameters()], lr=0.01)
        return [muon, adam], [{"scheduler": ExponentialLR(muon, 0.9), "interval": "step"}, StepLR(adam, 1, 0.5)]


def plain_loop(*optimizer):
    module = TwoOptimizers(*optimizer)
    optimizers, (per_step, per_epoch) = module.configure_optimizers()
    average = {name: value.clone() for name, value in module.state_dict().items()}
    for _ in range(2):
        for batch in SAMPLES.split(12):
            module.zero_grad()
            module.training_step(batch, 0).backward()
            assert nn.utils.clip_grad_norm_(module.parameters(), 0.1) > 0.1
            for optimizer in optimizers:
                optimizer.step()
            per_step["scheduler"].step()
            for name, value in module.state_dict().items():
                average[name].lerp_(value, 0.2)
        per_epoch.step()
    return dict(module.state_dict()), average


def fits_and_resumes(setup, *optimizer):
    def fit(ckpt_path=None, **limit):
        ema, accumulate = L.callbacks.EMA(0.8), 2 // setup.world
        options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": accumulate, "precision": "64-true"}
        trainer = setup.trainer(max_epochs=2, callbacks=[ema], **options, **limit)
        trainer.fit(TwoOptimizers(*optimizer), DataLoader(SAMPLES, 6), ckpt_path=ckpt_path)
        trainer.save_checkpoint(path := f"step-{trainer.global_step}.ckpt")
        trainer.strategy.barrier()
        return trainer, path

    _, path = fit(max_steps=6)
    trainer, path = fit(path)
    average = TwoOptimizers.load_from_checkpoint(path, ema=True).state_dict()
    return trainer.global_step, weights(trainer), dict(average)


@setups(
    1,
    2,
    strategies=EVERY,
    thorough=["offload-1", "ddp-2", "zero1-2", "zero2_offload-2", "fsdp_offload-2"],
)
def test_muon_with_adamw_equals_a_plain_loop_with_clipping_schedulers_an_average_and_a_resume(setup):
    for global_step, *result in setup.run(fits_and_resumes):
        assert global_step == 16
        assert_close(result, list(plain_loop()), tolerance=1e-6)


def refuses_muon(setup):
    result = fits_and_resumes(setup, torch.optim.SGD)
    with pytest.raises(ValueError, match="Muon needs whole matrices"):
        fits_and_resumes(setup)
    return result


@pytest.mark.thorough
def test_tensor_parallel_refuses_muon_and_takes_two_other_optimizers():
    [(_, *result)] = Setup("tensor", 1).run(refuses_muon)
    assert_close(result, list(plain_loop(torch.optim.SGD)), tolerance=1e-6)


class Overflows(L.Module):
    """In the second step, only the gradient of `second` overflows."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx):
        return (self.first + self.second * (1e38 if batch_idx == 1 else 1)).sum()

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], lr=1) for parameter in self.parameters()]


@setups(1, strategies=[])
def test_an_overflow_skips_all_optimizers_and_halves_the_scale_once(setup):
    module, trainer = Overflows(), setup.trainer(precision="16-mixed")
    trainer.fit(module, DataLoader(range(3)))
    assert (module.first.item(), module.second.item(), trainer.scaler.get_scale()) == (-2, -2, 2**15)


@setups(1, strategies=[])
def test_each_hook_runs_once_an_update_and_sees_all_groups(setup):
    calls = []

    class Hooked(Overflows):
        def training_step(self, batch, batch_idx):
            calls.append("forward")
            return (self.first + self.second).sum()

        def on_before_optimizer_step(self, optimizer):
            calls.append(optimizer.optimizers == self.trainer.optimizers)

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            for group in optimizer.param_groups:
                group["lr"] = 3
            optimizer.step(closure=optimizer_closure)

    module = Hooked()
    setup.trainer().fit(module, DataLoader(range(2)))
    assert calls == ["forward", True] * 2
    assert (module.first.item(), module.second.item()) == (-6, -6)


@setups(1, strategies=[])
def test_optimizers_that_cannot_share_an_update_are_refused(setup):
    module = Overflows()
    module.configure_optimizers = lambda: [torch.optim.SGD(module.parameters()), torch.optim.Adam([module.second])]
    with pytest.raises(ValueError, match=r"optimizer 0 \(SGD\) and optimizer 1 \(Adam\) would step second"):
        setup.trainer().fit(module, DataLoader(range(2)))
    module.configure_optimizers = lambda: [torch.optim.SGD([module.first]), torch.optim.LBFGS([module.second])]
    with pytest.raises(ValueError, match=r"\(LBFGS\) evaluates the loss itself"):
        setup.trainer().fit(module, DataLoader(range(2)))
    module = Overflows()
    module.on_train_epoch_end = lambda: module.trainer.optimizers[0].add_param_group({"params": [module.second]})
    with pytest.raises(ValueError, match="would step second"):
        setup.trainer(max_epochs=2).fit(module, DataLoader(range(1)))
