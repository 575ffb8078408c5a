"""What capture costs: the time of a validation pass with it and without, and peak memory at ten times the data.

The model is a transformer encoder of 4 layers, width 256 and 128 tokens. Every token's output of the last layer is
stored in fp32, and so are the logits. A model that computes less for each stored byte pays more.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import SaveActivations, SaveLogits, load_activations

WIDTH, TOKENS, HEADS, BATCH = 256, 128, 4, 8  # 1 MiB of activations a batch


class Block(nn.Module):
    """Not torch's TransformerEncoderLayer, which leaves its fused path when it has a hook."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Encoder(L.Module):
    def __init__(self, layers):
        super().__init__()
        self.embedding = nn.Embedding(1000, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.head = nn.Linear(WIDTH, 10)

    def validation_step(self, batch, batch_idx):
        logits = self.head(self.blocks(self.embedding(batch[0])).mean(1))
        self.log("loss", nn.functional.cross_entropy(logits, batch[1]))
        return logits


def validate(model, batches, accelerator, capture):
    """The seconds of one pass, until the last file is written."""
    samples = batches * BATCH
    data = DataLoader(TensorDataset(torch.randint(1000, (samples, TOKENS)), torch.randint(10, (samples,))), BATCH)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [SaveActivations(f"{folder}/a", "blocks"), SaveLogits(f"{folder}/b", labels=1)] if capture else []
        trainer = L.Trainer(
            accelerator=accelerator, devices=1, callbacks=callbacks, logger=False, enable_progress_bar=False
        )
        start = time.perf_counter()
        trainer.validate(model, data, verbose=False)
        seconds = time.perf_counter() - start
        assert not capture or len(load_activations(f"{folder}/a")["blocks"]) == samples
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--peak", action="store_true", help="print only the peak MiB of one pass, in this process")
    args = parser.parse_args()
    if args.peak:
        validate(Encoder(layers=0), args.batches, args.accelerator, capture=True)  # the hardest case for the writer
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
        return

    # First, for a child starts with the peak of its parent.
    command = [sys.executable, __file__, "--peak", f"--accelerator={args.accelerator}"]
    # Left alone, glibc's heap grows by tens of MiB over the first 200 batches, with or without capture.
    env = {"MALLOC_MMAP_THRESHOLD_": str(2**17), **os.environ}
    counts = (args.batches, 10 * args.batches)
    small, large = (float(subprocess.check_output([*command, f"--batches={count}"], env=env)) for count in counts)
    peaks = f"{small:.0f} MiB for {counts[0]} batches, {large:.0f} for {counts[1]}"
    print(f"Peak memory (fixed malloc threshold): {peaks}; target the same peak")

    model = Encoder(layers=4)
    validate(model, 2, args.accelerator, capture=True)
    pairs = []
    for pair in range(args.pairs):
        order = (False, True) if pair % 2 else (True, False)
        pairs.append({capture: validate(model, args.batches, args.accelerator, capture) for capture in order})
    ratios = sorted(pair[True] / pair[False] for pair in pairs)
    plain = statistics.median(pair[False] for pair in pairs)
    print(
        f"Time with capture: {statistics.median(ratios):.3f}x ({ratios[0]:.3f} to {ratios[-1]:.3f}; target 1.1) "
        f"of {plain:.2f} s, on {args.accelerator} with {torch.get_num_threads()} thread(s)"
    )


if __name__ == "__main__":
    main()
