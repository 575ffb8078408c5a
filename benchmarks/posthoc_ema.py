"""What PostHocEMA adds to a step of examples/gpt.py, and the memory that a reconstruction takes.

python benchmarks/posthoc_ema.py

Short fits with and without the callback take turns, and the figure is the median of the ratios within a round. Each
fit writes a snapshot, which is far more often than the default, and its time includes waiting for that.
"""

import argparse
import ctypes
import random
import runpy
import statistics
import string
import tempfile
import time
from pathlib import Path

import torch
from common import QUIET, memory
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import EMA, PostHocEMA, reconstruct_ema

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gpt.py"))
WARM_UP = 2
MIB = 2**20


class Timed(EXAMPLE["GPT"]):
    def training_step(self, batch, batch_idx):
        if batch_idx == WARM_UP:
            self.start = self.now()
        return super().training_step(batch, batch_idx)

    def on_train_end(self):  # after the callbacks' hooks
        self.seconds = self.now() - self.start

    def now(self):
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()


def fit(args, callbacks):
    steps = WARM_UP + args.steps
    model = Timed(string.printable, args.layers, args.width, 0.0, steps)
    tokens = torch.randint(len(string.printable), (2, 16 * steps, EXAMPLE["CONTEXT"]))
    trainer = L.Trainer(accelerator=args.accelerator, devices=1, max_steps=steps, callbacks=callbacks, **QUIET)
    trainer.fit(model, DataLoader(TensorDataset(*tokens), 16))
    return model


def step_times(args):
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "Plain": list,
            "EMA": lambda: [EMA()],
            "PostHocEMA": lambda: [PostHocEMA(tempfile.mkdtemp(dir=folder))],
        }
        seconds = {name: [] for name in contenders}
        for _ in range(args.rounds):
            for name in random.sample(list(contenders), len(contenders)):
                model = fit(args, contenders[name]())
                seconds[name].append(model.seconds)
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"A GPT of {count:,} parameters, {torch.get_num_threads()} CPU thread(s), a snapshot in {args.steps} steps")
    for name, times in seconds.items():
        ratios = [timed / plain for timed, plain in zip(times, seconds["Plain"], strict=True)]
        spread = f"{statistics.median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        target = "; target 1.1x" if name == "PostHocEMA" else ""
        print(f"{name:11} {1000 * statistics.median(times) / args.steps:8.1f} ms a step  {spread}{target}")


class Wide(L.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(2)))

    def training_step(self, batch, batch_idx):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def reconstruction_memory():
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(accelerator="cpu", max_steps=8, callbacks=[PostHocEMA(folder, every_n_steps=1)], **QUIET)
        trainer.fit(Wide(), DataLoader(torch.randn(8, 2048)))
        stored = sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))
        ctypes.CDLL(None).malloc_trim(0)  # or the reconstruction would reuse what training has freed
        Path("/proc/self/clear_refs").write_text("5")  # VmHWM starts again
        before = memory()
        size = sum(tensor.nbytes for tensor in reconstruct_ema(folder, 0.075).values())
        peak = memory("VmHWM") - before
    print(f"Reconstructing {size / MIB:.0f} MiB from {stored / MIB:.0f} MiB of snapshots takes {peak / MIB:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", default="auto", help="cpu, cuda or mps")
    for name, default in (("layers", 3), ("width", 96), ("steps", 40), ("rounds", 9)):
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    args = parser.parse_args()
    if min(args.layers, args.width, args.steps, args.rounds) < 1:
        parser.error("counts and sizes must be positive")
    L.seed_everything(0)
    step_times(args)
    reconstruction_memory()


if __name__ == "__main__":
    main()
