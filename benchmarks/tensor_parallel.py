"""Tensor parallel: the step beside a hand-written loop on `parallelize_module`, and the memory of the split layers.

python benchmarks/tensor_parallel.py
python benchmarks/tensor_parallel.py --device cuda --sizes 2 4 8

The model is 4 transformer blocks of width 512 with 13M parameters, trained by AdamW with clipping on 4 x 64 tokens. The
two contestants take their steps in turn in the same processes, and the ratio is the median over the turns. Memory is
measured in fresh processes, with 50M parameters from the meta device and 8 tokens, so that it is all weights, gradients
and optimizer state: on a CPU the growth of VmHWM, which needs Linux, and on a GPU the allocator's peak.
"""

import argparse
import itertools
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, and that is no contestant's memory
import torch.nn.functional as F
from common import QUIET, memory, target_note
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies import ModelParallelStrategy

PLAN = {f"blocks.*.{name}": "colwise" for name in ("query", "key", "value", "up")}
PLAN |= {"blocks.*.output": "rowwise", "blocks.*.down": "rowwise"}
HEAD_WIDTH, WARM_UP, TARGET = 64, 6, 1.05


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        normed = F.layer_norm(x, x.shape[-1:])
        heads = [layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for layer in self.attention_inputs()]
        x = x + self.output(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.layer_norm(x, x.shape[-1:]))))

    def attention_inputs(self):
        return self.query, self.key, self.value


class Network(L.Module):
    """All its weights are split, because torch's clipping refuses a mix of whole and split ones."""

    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))

    def training_step(self, batch, batch_idx=0):
        return self.blocks(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def trainer_for(size, device):
    strategy = ModelParallelStrategy(tensor_parallel_size=size, plan=PLAN)
    return L.Trainer(accelerator=device, devices=size, strategy=strategy, max_epochs=1, gradient_clip_val=1.0, **QUIET)


class Turns:
    """A data set that takes a step of the hand-written loop before each batch, and times both."""

    def __init__(self, trainer, steps):
        self.trainer, self.steps, self.marks = trainer, steps, []
        self.batch = torch.randn(4, 64, 512, generator=torch.Generator().manual_seed(0))
        self.network = None

    def __len__(self):
        return WARM_UP + self.steps + 2

    def mark(self):
        if self.trainer.strategy.device.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    def __getitem__(self, index):
        strategy = self.trainer.strategy
        if self.network is None:
            self.network = Network(512).to(strategy.device)
            styles = {
                name: ColwiseParallel() if style == "colwise" else RowwiseParallel() for name, style in PLAN.items()
            }
            parallelize_module(self.network, strategy.device_mesh["tensor_parallel"], styles)
            self.optimizer = self.network.configure_optimizers()
        self.mark()
        self.optimizer.zero_grad()
        self.network.training_step(self.batch.to(strategy.device)).backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        self.optimizer.step()
        self.mark()
        return self.batch


def time_steps(size, args):
    trainer = trainer_for(size, args.device)
    turns = Turns(trainer, args.steps)
    trainer.fit(Network(512), DataLoader(turns, batch_size=None))
    seconds = [end - start for start, end in itertools.pairwise(turns.marks)][2 * WARM_UP :]
    by_hand, fulmen = seconds[::2], seconds[1::2]
    ratio = statistics.median(mine / theirs for mine, theirs in zip(fulmen, by_hand, strict=False))
    times = f"{statistics.median(fulmen) * 1e3:.0f} ms, by hand {statistics.median(by_hand) * 1e3:.0f} ms"
    return f"T={size}: a step takes {times}: {ratio:.2f}x{target_note(TARGET)}"


def measure_memory(size, args):
    def peak():
        return torch.cuda.max_memory_allocated() if args.device == "cuda" else memory("VmHWM")

    before = peak()
    with torch.device("meta"):
        network = Network(1024)
    whole = 16 * sum(parameter.numel() for parameter in network.parameters())
    trainer_for(size, args.device).fit(network, DataLoader(torch.randn(3, 8, 1024)))
    used = peak() - before
    return f"T={size}: {used / 2**20:.0f} MiB a rank, {used / whole:.2f} of the whole model's 16 bytes a parameter"


def work(rank, size, measure, args, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), FULMEN_STORE=str(store))
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    line = measure(size, args)
    if rank == 0:
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4], help="the time is measured at the first")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    for measure, size in [(time_steps, args.sizes[0]), *((measure_memory, size) for size in [1, *args.sizes])]:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(work, (size, measure, args, Path(folder, "store")), size)


if __name__ == "__main__":
    main()
