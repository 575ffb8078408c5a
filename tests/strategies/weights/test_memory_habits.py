"""Code that holds on to a weight's memory, replaces it, or lets a view of it out of its block."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from fulmen.strategies.common.checksum import checksum
from support.matrix import Setup, assert_close, setups
from support.sharding import Block, Net, compare, loader, refused, run_checks


class LetsViewsOut(Block):
    def forward(self, x):
        self.transposed = self.up.weight.t()
        self.prior = torch.distributions.Normal(self.shifts[0], torch.ones(2, 3))
        return super().forward(x) + x @ self.down.weight[:, :3].t()


class UsesViews(Net):
    def build(self):
        self.blocks = nn.Sequential(LetsViewsOut(), LetsViewsOut())

    def loss(self, batch):
        loss = super().loss(batch)
        for block in self.blocks:
            loss = loss + (batch @ block.transposed).square().mean() - block.prior.log_prob(torch.zeros(3)).mean()
        return loss


class ReplacesMemory(Net):
    def before_update(self, step, optimizer):
        first, second, third = self.blocks
        if step == 0:
            with torch.no_grad():
                first.up.weight.set_(first.up.weight * 2)
            parametrizations.weight_norm(first.down)
            self.kept = [parameter.data for parameter in (second.up.weight, self.head.weight)]
            second.up.weight.data, self.head.weight.data = (values * 0.5 for values in self.kept)
        if step == 2:
            parametrize.remove_parametrizations(first.down, "weight")
            second.up.weight.data, self.head.weight.data = self.kept
            third.up.bias = nn.Parameter(third.up.bias)


class Penalises(Net):
    def loss(self, batch):
        return super().loss(batch) + sum(parameter.square().sum() for parameter in self.parameters())


class MergesForEvaluation(nn.Linear):
    """As loralib's layers do."""

    is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.is_merged = not mode
            self.weight.data += -0.5 if mode else 0.5
        return super().train(mode)


class Merges(Net):
    def build(self):
        self.blocks = nn.Sequential(MergesForEvaluation(3, 3), MergesForEvaluation(3, 3))

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(2, 3))


def exact(setup):
    for make in (UsesViews, ReplacesMemory):
        compare(setup, make)
    compare(setup, Penalises, precision="bf16-mixed", tolerance=0.02)
    compare(setup, Merges, val_check_interval=1, num_sanity_val_steps=1)


class TiesMemory(Net):
    def build(self):
        self.before_update(-1, None)

    def before_update(self, step, optimizer):
        if step == self.options["step"]:
            self.blocks[1].up.weight.data = self.blocks[0].up.weight.data


def named(setup):
    for step in (-1, 1):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if setup.strategy == "ddp":
                compare(setup, partial(TiesMemory, step=step), tolerance=1e-5)
            else:
                (trainer := setup.trainer()).fit(TiesMemory(step=step), loader(setup))
        if setup.strategy != "ddp" and trainer.is_global_zero:
            assert any("blocks.1.up.weight share their memory" in str(warning.message) for warning in caught)


@setups(2, thorough=["ddp-2", "zero1-2"])
def test_the_result_is_exact_or_the_weight_is_named(setup):
    run_checks(setup, [exact, named])


def test_a_layers_own_train_is_called_after_validation():
    compare(Setup("auto", 1), Merges, val_check_interval=1, num_sanity_val_steps=1)


class ReadsInAThread(Net):
    def before_update(self, step, optimizer):
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(self.blocks[0].up.weight.norm).result(), self.blocks[0].up.weight.norm())


class GrowsInPlace(Net):
    def before_update(self, step, optimizer):
        if step == 1:
            self.head.weight.data, self.head.bias.data = torch.zeros(2, 3), torch.zeros(2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("strategy", "module", "message"),
    [
        ("fsdp", ReadsInAThread(), r"blocks\.0\.up\.weight is sharded.*weight\.detach\(\)"),
        ("zero2", GrowsInPlace(), r"from \[1.*\] to \[2.*strategy='ddp'"),
    ],
)
def test_what_cannot_work_is_refused(strategy, module, message):
    Setup(strategy, 2).run(refused, module, message)


@pytest.mark.parametrize("side", [8, 64, 1024])
def test_the_checksum_sees_changes_that_cancel_out_in_a_sum(side):
    values = torch.randn(side, side, generator=torch.Generator().manual_seed(0))
    variants = [values, -values, values.t(), values.flip(0), torch.zeros_like(values), torch.ones_like(values)]
    assert len(set(map(checksum, variants))) == len(variants)
    assert checksum(values.t().contiguous().t()) == checksum(values)
