"""What gpu_check.py measures: a transformer's step under each contestant, in processes of its own."""

import gc
import logging
import os
import sys
import time
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.distributed as dist
from common import QUIET
from torch import nn
from torch.utils.data import DataLoader

import fulmen
from support.matrix import SINGLE

PEERS = ("Plain loop", "Lightning")
AUTOCAST_TYPES = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
#: Layers, width, batch size and tokens. The first has 57M parameters.
SIZES = {"cuda": (8, 768, 8, 256), "cpu": (2, 16, 2, 4)}
WARM_STEPS = 5
#: On a GPU, and where a step is slow because it ends on the host.
TIMED_STEPS, FEW_STEPS = 20, 2


class Figures(NamedTuple):
    seconds: float
    peak_bytes: int | None
    loss: float


def contestants(strategies, devices):
    """Each one's name and number of devices. The peers come first, since the others are compared with them."""
    ours = [(name, 1 if name in SINGLE else devices) for name in strategies]
    everyone = [(name, world) for world in {world for _, world in ours} for name in PEERS] + ours
    return sorted(everyone, key=lambda contestant: contestant[1])


def lightning_package():
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    return next((package for top_level, package in packages.items() if find_spec(top_level)), None)


class Network(nn.Module):
    """It reads the clock itself, so that all contestants are timed alike and need no hook."""

    def __init__(self, device, timed_steps):
        super().__init__()
        torch.manual_seed(0)
        depth, width, _, _ = SIZES[device.type]
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, max(2, width // 64), 4 * width, **options) for _ in range(depth))
        self.layers, self.timed_steps, self.steps, self.readings = nn.Sequential(*layers), timed_steps, 0, []

    def forward(self, batch):
        if self.steps in (WARM_STEPS, WARM_STEPS + self.timed_steps):
            self.read_clock(batch.is_cuda)
        self.steps += 1
        loss = nn.functional.mse_loss(self.layers(batch), batch.flip(-1))
        if self.steps == WARM_STEPS:
            self.warm_loss = loss.detach()
        return loss

    def read_clock(self, is_cuda):
        peak_bytes = None
        if is_cuda:
            torch.cuda.synchronize()
            peak_bytes = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        self.readings.append((time.perf_counter(), peak_bytes))


def adamw(parameters, precision):
    """Under loss scaling, only a fused optimizer lets the host run ahead."""
    return torch.optim.AdamW(parameters, lr=1e-4, fused=True if precision == "16-mixed" else None)


def plain_loop(network, batches, device, world, precision):
    model = network.to(device)
    if world > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, dtype = adamw(model.parameters(), precision), AUTOCAST_TYPES[precision]
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "16-mixed")
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = model(batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def with_trainer(package, network, batches, device, world, precision, **options):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch, batch_idx):
            return self.network(batch)

        def configure_optimizers(self):
            return adamw(self.parameters(), precision)

    hardware = {"accelerator": device.type, "devices": world, "precision": precision}
    trainer = package.Trainer(max_epochs=1, use_distributed_sampler=False, **hardware, **options, **QUIET)
    trainer.fit(Model(), DataLoader(batches, batch_size=None))


def train(name, network, batches, device, world, precision):
    job = network, batches, device, world, precision
    if name == "Plain loop":
        plain_loop(*job)
    elif name == "Lightning":
        lightning = import_module(lightning_package())
        strategy = lightning.strategies.DDPStrategy(gradient_as_bucket_view=True) if world > 1 else "auto"
        environment = import_module(f"{lightning.__name__}.plugins.environments").LightningEnvironment()
        with_trainer(lightning, *job, strategy=strategy, plugins=[environment])  # or it would look for MPI and SLURM
    else:
        with_trainer(fulmen, *job, strategy=fulmen.strategies.OffloadStrategy(".") if name == "disk" else name)


def measure(name, kind):
    """This rank's Figures for each precision."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, precisions = torch.device(kind), list(AUTOCAST_TYPES)
    if kind == "cuda":
        torch.cuda.set_device(device := torch.device(kind, rank))
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // world))  # for the optimizers on the host
        if not torch.cuda.is_bf16_supported():
            precisions.remove("bf16-mixed")
    has_own_group = name in PEERS and world > 1
    if has_own_group:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        store = dist.FileStore(os.environ["FULMEN_STORE"], world)
        dist.init_process_group("nccl" if kind == "cuda" else "gloo", store=store, rank=rank, world_size=world)

    _, width, batch_size, tokens = SIZES[kind]
    batch = torch.randn(batch_size, tokens, width, generator=torch.Generator().manual_seed(rank)).to(device)
    steps = FEW_STEPS if kind == "cpu" or name == "disk" or "offload" in name else TIMED_STEPS
    results = {}
    for precision in precisions:
        network = Network(device, steps)
        train(name, network, [batch] * (WARM_STEPS + steps + 1), device, world, precision)
        (start, _), (end, peak_bytes) = network.readings
        results[precision] = Figures((end - start) / steps, peak_bytes, network.warm_loss.item())
        del network
        gc.collect()
    if has_own_group:
        dist.destroy_process_group()
    return results


def slowest_and_fullest(by_rank):
    """For each precision: the largest time and peak of any rank, and the first rank's loss."""
    results = {}
    for precision, first in by_rank[0].items():
        seconds, peaks, _ = zip(*(of_rank[precision] for of_rank in by_rank), strict=True)
        results[precision] = Figures(max(seconds), first.peak_bytes and max(peaks), first.loss)
    return results
