"""The models of communication.py, and how Fulmen and each peer train them."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from common import QUIET
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import fulmen as L

BATCH, LEARNING_RATE = 2, 0.1


class SleepingProduct(torch.autograd.Function):
    """It needs the weight before it sleeps, and has the gradient only afterwards, as a long kernel does."""

    @staticmethod
    def forward(ctx, rows, weight, seconds):
        ctx.save_for_backward(rows, weight)
        ctx.seconds = seconds
        product = rows @ weight
        time.sleep(seconds)
        return product

    @staticmethod
    def backward(ctx, gradient):
        rows, weight = ctx.saved_tensors
        gradients = gradient @ weight.T, rows.T @ gradient, None
        time.sleep(2 * ctx.seconds)
        return gradients


class SleepingBlock(nn.Module):
    def __init__(self, width, forward_seconds=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width, width).sub_(0.5).div_(width**0.5))
        self.forward_seconds = forward_seconds

    def forward(self, rows):
        return rows + SleepingProduct.apply(rows, self.weight, self.forward_seconds).tanh()


class TinyLayer(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, rows):
        return rows + super().forward(rows) / 10


class Network(nn.Module):
    """It tells `on_step` itself when a step begins, because a Trainer's hook could change what the ranks exchange."""

    def __init__(self, make_block, blocks, width, on_step):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(make_block(width) for _ in range(blocks)))
        self.on_step, self.losses = on_step, []

    def forward(self, batch):
        self.on_step(len(self.losses))
        loss = nn.functional.mse_loss(self.blocks(batch), batch.flip(-1))
        self.losses.append(loss.detach())
        return loss


# Each of these trains a network on the samples of all ranks: train(network, samples, bucket_mb).


class Model(L.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch, batch_idx):
        return self.network(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LEARNING_RATE)


def fulmen(make_strategy, network, samples, bucket_mb):
    hardware = {"accelerator": "cpu", "devices": dist.get_world_size()}
    trainer = L.Trainer(max_epochs=1, strategy=make_strategy(bucket_cap_mb=bucket_mb), **hardware, **QUIET)
    trainer.fit(Model(network), DataLoader(samples, BATCH))


def loop(model, samples, make_optimizer=torch.optim.SGD):
    optimizer = make_optimizer(model.parameters(), lr=LEARNING_RATE)
    for batch in samples.split(BATCH)[dist.get_rank() :: dist.get_world_size()]:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def without_communication(network, samples, bucket_mb):
    loop(network, samples)


def torch_ddp(network, samples, bucket_mb, make_optimizer=torch.optim.SGD):
    model = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True)
    loop(model, samples, make_optimizer)


def torch_zero(network, samples, bucket_mb):
    sharded = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD, parameters_as_bucket_view=True)
    torch_ddp(network, samples, bucket_mb, sharded)


def torch_fsdp(network, samples, bucket_mb):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*network.blocks, network):
        fully_shard(part, mesh=mesh)
    loop(network, samples)


class Contestant(NamedTuple):
    train: Callable[..., None]
    #: What it must send at the least during the forward and the backward pass, in all-reduces of the gradients.
    forward_traffic: float
    backward_traffic: float


DDP, ZERO, FSDP = (0.0, 1.0), (0.5, 0.5), (0.5, 1.0)
BASELINE = "torch DDP"
CONTESTANTS = {
    BASELINE: Contestant(torch_ddp, *DDP),
    "Fulmen ddp": Contestant(partial(fulmen, L.strategies.DDPStrategy), *DDP),
    "Fulmen zero1": Contestant(partial(fulmen, partial(L.strategies.ShardedStrategy, stage=1)), *ZERO),
    "Fulmen zero2": Contestant(partial(fulmen, partial(L.strategies.ShardedStrategy, stage=2)), *ZERO),
    "Fulmen fsdp": Contestant(partial(fulmen, L.strategies.FSDPStrategy), *FSDP),
    "torch ZeroRedundancyOptimizer": Contestant(torch_zero, *ZERO),
    "torch FSDP2": Contestant(torch_fsdp, *FSDP),
}
