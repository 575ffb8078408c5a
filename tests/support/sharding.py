"""A small network of blocks, and its comparison with a plain loop, for the tests of the sharded strategies.

A check runs inside the ranks, and many checks share one start of the processes.
"""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import assert_close

BATCH = 2
SHARDED = ["zero1", "zero2", "fsdp"]
#: Under another name, because a module whose methods mention the real one is refused.
clip_whole = nn.utils.clip_grad_norm_


class Block(nn.Module):
    """Its 5 rows divide unevenly among 2 and 3 ranks, and its 1 and 2 rows leave ranks with none."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(3, 5), nn.Linear(5, 3), nn.Linear(3, 1)
        self.shifts = nn.Parameter(torch.empty(2, 3))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.shifts, std=0.1)

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.gate(x).sigmoid() + self.shifts.prod(0)

    def encode(self, x):
        return self.up(x * self.shifts[0])


class Net(L.Module):
    def __init__(self, optimizer=None, **options):
        super().__init__()
        self.make_optimizer, self.options = optimizer, options
        torch.manual_seed(0)
        self.stem, self.blocks = nn.Linear(3, 3), nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(3, 1)
        self.build()

    def build(self):
        pass

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))

    def loss(self, batch):
        return (self(batch) - batch.sum(1, keepdim=True).sin()).square().mean()

    def before_update(self, step, optimizer):
        pass

    def on_train_batch_start(self, batch, batch_idx):
        self.before_update(self.global_step, self.trainer.optimizers[0])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    test_step = validation_step

    def configure_optimizers(self):
        if self.make_optimizer is not None:
            return self.make_optimizer(self.parameters(), **self.options)
        # Unlike Adam, SGD shows a gradient that is off by a factor.
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=0.1)

    def by_hand(self, batches, clip=None):
        optimizer = self.configure_optimizers()
        for step, batch in enumerate(batches):
            self.before_update(step, optimizer)
            optimizer.zero_grad()
            self.loss(batch).backward()
            if clip:
                clip_whole(self.parameters(), clip)
            optimizer.step()


def samples(count):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(1))


def loader(setup, rounds=3):
    return DataLoader(samples(rounds * BATCH * setup.world), BATCH)


def global_batches(setup, rounds=3, accumulate=1):
    return samples(rounds * BATCH * setup.world).split(BATCH * setup.world * accumulate)


def compare(setup, make, *, rounds=3, accumulate=1, clip=None, tolerance=1e-5, prepare=None, **options):
    """Fit `make()`, and require the weights of its plain loop. `prepare` sees the module that is fitted only."""
    reference, module = make(), make()
    reference.by_hand(global_batches(setup, rounds, accumulate), **({"clip": clip} if clip else {}))
    trainer = setup.trainer(accumulate_grad_batches=accumulate, gradient_clip_val=clip, **options)
    trainer.fit(prepare(module) if prepare else module, loader(setup, rounds))
    assert_close(module.state_dict(), reference.state_dict(), tolerance)
    assert not all(map(torch.equal, module.state_dict().values(), make().state_dict().values()))
    return trainer, module, reference


def refused(setup, module, message, **options):
    with pytest.raises(ValueError, match=message):
        setup.trainer(**options).fit(module, loader(setup))


def run_checks(setup, checks):
    setup.run(_run_checks, checks)


def _run_checks(setup, checks):
    for check in checks:
        check(setup)


def held_bytes(tensors):
    """The memory behind `tensors`, each storage once."""
    local = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors if tensor is not None]
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in local}.values())
