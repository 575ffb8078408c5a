"""Weights that are still on their way, or that travel in 16 bits, never change what the user's code computes."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn import functional

import fulmen as L
from fulmen.strategies.comm import transfers
from support.matrix import Setup, assert_close
from support.proc import from_proc, needs_io_counts
from support.sharding import Net, compare, loader

WIDTH = 128


class Large(Net):
    """It has no hook, and weights that are large enough to arrive during the next forward pass."""

    on_train_batch_start = L.Module.on_train_batch_start

    def build(self):
        self.stem, self.head = nn.Linear(3, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.Sequential(*(self.block() for _ in range(4)))
        weight = self.blocks[2][0].weight
        self.held = lambda: weight
        self.notes = []

    def block(self):
        return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh())


READERS = {
    "by its layer": lambda module: module.blocks[2][0].weight.sum(),
    "held": lambda module: module.held().sum(),
    "data": lambda module: module.held().data.sum(),
    "parameter": lambda module: nn.Parameter(module.held()).sum(),
    "subclass": lambda module: module.held().as_subclass(torch.Tensor).sum(),
    "in a list": lambda module: torch.stack([module.held(), module.held()]).mean(0).sum(),
    "state dict": lambda module: module.state_dict()["blocks.2.0.weight"].sum(),
    "copy": lambda module: copy.deepcopy(module.blocks[2])[0].weight.sum(),
    "parameters": lambda module: list(module.blocks.parameters())[2].sum(),
    # Last, because it may be a write, and the steps after one wait for their weights.
    "numpy": lambda module: module.held().detach().numpy().sum(),
}


class ReadsFirst(Large):
    def loss(self, batch):
        self.was_on_its_way = getattr(self, "was_on_its_way", []) + [type(self.held()) is not nn.Parameter]
        reader = list(READERS.values())[max(0, len(self.notes) - 3)]
        with torch.no_grad():
            self.notes.append(float(reader(self)))
        return super().loss(batch)


class KeepsInAList(Large):
    def build(self):
        super().build()
        self.kept = [self.held()]

    def loss(self, batch):
        assert type(self.kept[0]) is nn.Parameter  # Code that goes round torch's operations may read it.
        return super().loss(batch)


class Forks(Large):
    def loss(self, batch):
        if (child := os.fork()) == 0:
            os._exit(type(self.held()) is not nn.Parameter)
        assert os.waitpid(child, 0)[1] == 0
        return super().loss(batch)


def arriving_weights(setup):
    for make in (KeepsInAList, Forks):
        compare(setup, make, rounds=5, strategy=L.strategies.ShardedStrategy(bucket_cap_mb=0.07))
    for stage in (1, 2):
        strategy = L.strategies.ShardedStrategy(stage, bucket_cap_mb=0.07)
        _, module, reference = compare(setup, ReadsFirst, rounds=3 + len(READERS), strategy=strategy)
        assert module.notes == pytest.approx(reference.notes, abs=1e-4)
        assert all(module.was_on_its_way[3:]), module.was_on_its_way
        assert {type(parameter) for parameter in module.parameters()} == {nn.Parameter}


class Scaled(nn.Linear):
    """Autocast would not round its weight for this."""

    def forward(self, x):
        return functional.linear(x, self.weight) * (self.weight * 1000).sin().mean().exp()


class UsesExactValues(Large):
    def block(self):
        return nn.Sequential(Scaled(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))


def rounded_gathers(setup, **options):
    """Two ranks add in one order only, so the strategies agree to the bit."""
    for make in (Large, UsesExactValues):
        for precision in ("bf16-mixed", "16-mixed"):
            modules = {"zero2": make(), L.strategies.FSDPStrategy(**options): make()}
            for strategy, module in modules.items():
                setup.trainer(strategy=strategy, precision=precision).fit(module, loader(setup, 5), loader(setup, 1))
            assert_close(*(module.state_dict() for module in modules.values()), tolerance=0)


class NotesTransfers(Large):
    def loss(self, batch):
        before = sum(transfers.started.values())
        self.notes.append([from_proc("io", "wchar")])
        hidden = self.blocks[0](self.stem(batch))
        self.notes[-1].append(sum(transfers.started.values()) - before)
        return self.head(self.blocks[1:](hidden)).square().mean()


def prefetching_and_traffic(setup):
    sent = {}
    for precision in ("32-true", "bf16-mixed"):
        module = NotesTransfers()
        setup.trainer(precision=precision).fit(module, loader(setup, 7))
        (before, _), (after, gathers_at_first_block) = module.notes[4:6]
        assert gathers_at_first_block == 2
        sent[precision] = (after - before) / (WIDTH * WIDTH * 4 / 2)
    # Half of each block goes out for 4 + 3 gathers and 4 reductions. The last block stays for its backward pass.
    assert sent == pytest.approx({"32-true": 7 + 4, "bf16-mixed": 7 / 2 + 4}, abs=0.4)


class Router(nn.Module):
    """It keeps a loss that it computes after its result, and returns that result inside an object."""

    def __init__(self):
        super().__init__()
        self.scale, self.gate = nn.Parameter(torch.rand(3)), nn.Parameter(torch.rand(4, 3))

    def forward(self, x):
        result = torch.distributions.Independent(torch.distributions.Normal(x * self.scale, 1), 1)
        self.balance = functional.linear(x, self.gate).square().mean()
        return result


class Routes(Net):
    def build(self):
        self.blocks = nn.ModuleList([Router(), Router(), Router()])

    def loss(self, batch):
        x = self.stem(batch)
        for block in self.blocks:
            x = block(x).mean
        return x.square().mean() + sum(block.balance for block in self.blocks)


class Tiny(Net):
    def build(self):
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(60)))

    def on_before_backward(self, loss):
        self.gathers = sum(transfers.started.values()) - self.started

    def loss(self, batch):
        self.started = sum(transfers.started.values())
        return super().loss(batch)


def all_checks(setup):
    arriving_weights(setup)
    rounded_gathers(setup)
    prefetching_and_traffic(setup)
    compare(setup, Routes, rounds=5)
    assert compare(setup, Tiny)[1].gathers == 12


@needs_io_counts
def test_overlap_and_smaller_gathers_leave_the_result_alone():
    Setup("fsdp", 2).run(all_checks)


def rounded_gathers_with_other_settings(setup):
    rounded_gathers(setup, activation_checkpointing_policy="auto")
    rounded_gathers(setup, sharding_strategy="SHARD_GRAD_OP")
    rounded_gathers(setup, cpu_offload=True)


@pytest.mark.thorough
def test_rounded_gathers_with_other_settings():
    Setup("fsdp", 2).run(rounded_gathers_with_other_settings)


def compiled_blocks(setup):
    for make in (Large, UsesExactValues):
        modules = {"zero2": make(), "fsdp": make()}
        for strategy, module in modules.items():
            for block in module.blocks:
                block.compile(backend="aot_eager", fullgraph=False)
            setup.trainer(strategy=strategy, precision="bf16-mixed").fit(module, loader(setup, 5))
        assert_close(*(module.state_dict() for module in modules.values()), tolerance=1e-6)


@pytest.mark.thorough
def test_compiled_blocks_under_mixed_precision():
    Setup("fsdp", 2).run(compiled_blocks)
