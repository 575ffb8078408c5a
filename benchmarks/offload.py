"""A GPT whose training state is ten times the memory that it may use, beside the same run in memory.

python benchmarks/offload.py
python benchmarks/offload.py --folder /mnt/ssd --layers 8 --steps 2

Each run is a new process. It builds the model, trains with AdamW, clipping, an EMA and activation checkpointing, and
saves a checkpoint. The capped runs get RLIMIT_DATA after their imports. Peak memory is the growth of VmHWM from before
the model is built. This needs Linux, the memory for the uncapped run, and twice the training state in disk space.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from common import QUIET, from_proc, memory
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L

VOCABULARY, CONTEXT, MIB = 256, 256, 2**20
#: As a multiple of a step in memory.
TIME_TARGET = 1.3
#: As a fraction of the training state.
MEMORY_TARGET = 0.1


class GPT(L.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.layers, self.width, self.times, self.losses = layers, width, [], []

    def configure_model(self):
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, self.width), nn.Embedding(CONTEXT, self.width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        shape = (self.width, self.width // 64, 4 * self.width)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(*shape, **options) for _ in range(self.layers))
        self.head = nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, VOCABULARY))

    def training_step(self, batch, batch_idx):
        x = self.tokens(batch[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, self.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        loss = nn.functional.cross_entropy(self.head(x).flatten(0, 1), batch[:, 1:].flatten())
        self.losses.append(loss.item())
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        self.times.append(-time.perf_counter())

    def on_train_batch_end(self, *_):
        self.times[-1] += time.perf_counter()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def train(layers, width, batch_size, steps, folder, offloads):
    options = {"activation_checkpointing_policy": "auto"}
    if offloads:
        strategy = L.strategies.OffloadStrategy(folder, resident_blocks=2, offload_activations=True, **options)
    else:
        strategy = L.strategies.Strategy(**options)
    trainer = L.Trainer(
        accelerator="cpu", strategy=strategy, max_epochs=1, gradient_clip_val=1, callbacks=L.callbacks.EMA(), **QUIET
    )
    data = torch.randint(VOCABULARY, (steps * batch_size, CONTEXT + 1), generator=torch.Generator().manual_seed(0))
    model = GPT(layers, width)
    trainer.fit(model, DataLoader(data, batch_size))
    trainer.save_checkpoint(Path(folder, "final.ckpt"))
    return model


def measure(args, offloads, cap):
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        train(2, 64, 1, 1, folder, offloads)  # whatever is imported or started on first use
        before, read = memory("VmHWM"), from_proc("io", "read_bytes")
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + cap, -1))
        try:
            model = train(args.layers, args.width, args.batch_size, 1 + args.steps, folder, offloads)
        except (RuntimeError, MemoryError) as error:
            if "alloc" not in str(error) and not isinstance(error, MemoryError):
                raise
            return None
        return {
            "seconds": statistics.median(model.times[1:]),  # the first step makes the optimizer's state
            "peak": memory("VmHWM") - before,
            "read": from_proc("io", "read_bytes") - read,
            "losses": model.losses,
        }


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--layers", type=int, default=48, help="(default: %(default)s)")
    parser.add_argument("--width", type=int, default=768, help="a multiple of 64 (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=6, help=f"times {CONTEXT} tokens (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=2, help="timed steps (default: %(default)s)")
    parser.add_argument("--cap-mib", type=int, help="(default: a tenth of the training state)")
    args = parser.parse_args()

    with torch.device("meta"):
        layout = GPT(args.layers, args.width)
        layout.configure_model()
    state = 4 * sum(parameter.nbytes for parameter in layout.parameters())
    cap = args.cap_mib * MIB if args.cap_mib else state // 10
    print(f"{state / 16e6:.0f}M parameters: {state / 2**30:.2f} GiB of weights, gradients and moments, and an EMA.")
    print(
        f"The cap is {cap / MIB:.0f} MiB. torch {torch.__version__}, {torch.get_num_threads()} threads.\n", flush=True
    )

    fails_capped = in_new_process(args, False, cap) is None
    disk = in_new_process(args, True, cap) or sys.exit("The offloaded run ran out of memory.")
    uncapped = in_new_process(args, False, None) or sys.exit("The uncapped run ran out of memory.")
    print("| | s a step | Ratio | Target | Peak MiB | Of the state | Target |\n|---|---|---|---|---|---|---|")
    rows = [("in memory, uncapped", uncapped, "", ""), ("offloaded to disk, capped", disk, TIME_TARGET, MEMORY_TARGET)]
    for name, result, time_target, memory_target in rows:
        times = f"{result['seconds']:.1f} | {result['seconds'] / uncapped['seconds']:.2f} | {time_target}"
        print(f"| {name} | {times} | {result['peak'] / MIB:.0f} | {result['peak'] / state:.3f} | {memory_target} |")
    print(f"\nIn memory under the cap: {'runs out of memory' if fails_capped else 'it fits'}.")
    print(
        f"The offloaded run read {disk['read'] / MIB:.0f} MiB from the disk itself, and the rest from the page cache."
    )
    torch.testing.assert_close(disk["losses"], uncapped["losses"], rtol=1e-5, atol=0)
    print(f"The losses agree: {disk['losses']} and {uncapped['losses']}")


if __name__ == "__main__":
    main()
