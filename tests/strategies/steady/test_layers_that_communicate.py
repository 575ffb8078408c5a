"""SyncBatchNorm runs on CUDA only, so a layer with a collective in each direction stands in for it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from support.matrix import Setup, assert_close
from support.sharding import BATCH, Block, Net, global_batches, loader, samples


class MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        values = values.clone()
        dist.all_reduce(values)
        return values / dist.get_world_size()

    @staticmethod
    def backward(ctx, gradient):
        return MeanOverRanks.forward(ctx, gradient)


class Centres(Net):
    def forward(self, x):
        x = self.stem(x)
        mean = x.mean(0) if self._trainer is None else MeanOverRanks.apply(x.mean(0))
        return self.head(self.blocks(x - mean))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return None if (batch_idx, self.global_rank) == self.options.get("skips") else loss


class Normalises(Net):
    def build(self):
        self.blocks = nn.Sequential(*(nn.Sequential(nn.BatchNorm1d(3).eval(), Block()) for _ in range(2)))

    def on_train_start(self):
        assert type(self.blocks[0][0]) is nn.SyncBatchNorm


def sync_batchnorm_under_full_sharding(setup):
    trainer, module, reference = setup.trainer(strategy="fsdp"), Normalises(), Normalises()
    trainer.sync_batchnorm = True  # The constructor refuses it on a CPU, where it works in eval mode only.
    trainer.fit(module, loader(setup))
    reference.by_hand(global_batches(setup))
    assert_close(module.state_dict(), reference.state_dict())


def one_rank_has_no_loss(setup):
    module, reference = Centres(), Centres()
    setup.trainer().fit(module, loader(setup, 5))
    reference.by_hand(global_batches(setup, 5))
    assert_close(module.state_dict(), reference.state_dict())
    with pytest.raises(ValueError, match=r"returned None on rank 1.*SyncBatchNorm.*num_items"):
        setup.trainer().fit(Centres(skips=(3, 1)), DataLoader(samples(10 * BATCH), BATCH))


def both(setup):
    sync_batchnorm_under_full_sharding(setup)
    one_rank_has_no_loss(setup)


def test_sync_batchnorm_under_fsdp_and_a_missing_loss_under_ddp():
    Setup("ddp", 2).run(both)


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", ["zero2", "fsdp"])
def test_a_missing_loss_is_refused_under_sharding_too(strategy):
    Setup(strategy, 2).run(one_rank_has_no_loss)
