"""What capture costs: the time of a validation pass with it and without, and peak memory at ten times the data.

The model is a transformer encoder of 4 layers, width 256 and 128 tokens. Every token's output of the last layer is
stored in fp32, and so are the logits. A model that computes less for each stored byte pays more.

Then what a store of top-k logits costs: its size, a student's step from it beside a step without a teacher, and the
memory for reading it. The student is the GPT of examples/gpt.py, and loads its batches in the training process.
"""

import argparse
import os
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from common import QUIET, memory
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import SaveActivations, SaveLogits, collate_records, load_activations, top_k_distillation_loss

WIDTH, TOKENS, HEADS, BATCH = 256, 128, 4, 8  # 1 MiB of activations a batch
TOP_K, CONTEXT, STUDENT_BATCH = 8, 64, 16
GPT = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gpt.py"))["GPT"]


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


class Teacher(GPT):
    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def pad(samples):
    """The tokens, and those that follow them."""
    return [pad_sequence(part, True, value) for part, value in zip(zip(*samples, strict=True), (0, -100), strict=True)]


def teach(folder, vocabulary, count, accelerator):
    """Capture an untrained teacher on `count` random texts of 16 to 64 tokens. Returns the texts."""
    torch.manual_seed(0)
    texts = [torch.randint(vocabulary, (length + 1,)) for length in torch.randint(16, CONTEXT + 1, (count,)).tolist()]
    texts = [(text[:-1], text[1:]) for text in texts]
    callback = SaveLogits(folder, top_k=TOP_K, mask=1, dtype=torch.float16)
    trainer = L.Trainer(accelerator=accelerator, devices=1, callbacks=[callback], **QUIET)
    teacher = Teacher("x" * vocabulary, layers=0, width=32, dropout=0.0, max_steps=1)
    trainer.predict(teacher, DataLoader(texts, STUDENT_BATCH, collate_fn=pad), return_predictions=False)
    return texts


class Turns:
    """Each loader's batches in turn, so that both meet the same state of the machine."""

    def __init__(self, *loaders):
        self.loaders = loaders
        #: For each loader, the seconds of each of its batches: to load it, and then to train on it.
        self.seconds = [[] for _ in loaders]

    def __len__(self):
        return sum(map(len, self.loaders))

    def __iter__(self):
        iterators = list(map(iter, self.loaders))
        for number in range(len(self)):
            which, start = (number + number // 2) % 2, time.perf_counter()  # A B B A
            batch = next(iterators[which])
            self.seconds[which].append(time.perf_counter() - start)
            yield which, number // 2, batch


class Student(GPT):
    def on_train_batch_start(self, batch, batch_idx):
        self.start = time.perf_counter()

    def training_step(self, batch, batch_idx):
        which, _, batch = batch
        return top_k_distillation_loss(self(batch[0][0]), batch[1], temperature=2) if which else self.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.trainer.train_dataloader.seconds[batch[0]][batch[1]] += time.perf_counter() - self.start


def time_student(vocabulary, steps, accelerator):
    with tempfile.TemporaryDirectory() as folder:
        texts = teach(folder, vocabulary, steps * STUDENT_BATCH, accelerator)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*.*")) / sum(len(text[0]) for text in texts)
        pairs = load_activations(folder).paired_with(texts)
        order = torch.randperm(len(texts)).view(steps, -1).tolist()
        turns = Turns(
            DataLoader(texts, batch_sampler=order, collate_fn=pad),
            DataLoader(pairs, batch_sampler=order, collate_fn=partial(collate_records, collate_fn=pad)),
        )
        model = Student("x" * vocabulary, layers=3, width=96, dropout=0.0, max_steps=len(turns))
        L.Trainer(accelerator=accelerator, devices=1, max_epochs=1, **QUIET).fit(model, turns)
    alone = statistics.median(turns.seconds[0])
    ratio = statistics.median(taught / alone for alone, taught in zip(*turns.seconds, strict=True))
    print(
        f"Vocabulary of {vocabulary}: the store is {size / (TOP_K * 4 + 4):.2f}x the least size (target 1.3), and a "
        f"student's step takes {ratio:.3f}x (target 1.1) of {alone * 1000:.1f} ms"
    )


class Texts:
    """Samples that take no memory, so that only the reader's is measured."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.arange(TOKENS) + index


class Widens(L.Module):
    def predict_step(self, batch, batch_idx):
        return batch[..., None].expand(-1, -1, WIDTH).half()


def read_store(folder):
    """Print by how many MiB this process grows while it reads every record in random order, and every token."""
    before = memory("VmHWM")
    rows = load_activations(folder)
    for _ in DataLoader(rows.paired_with(Texts(len(rows.indices))), BATCH, shuffle=True, collate_fn=collate_records):
        pass
    for _ in rows.token_batches("logits", 4096, buffer_bytes=2**24):
        pass
    print((memory("VmHWM") - before) / 2**20, memory("VmHWM") / 2**20)


def measure_reading(env):
    results = []
    for mebibytes in (40, 400):
        with tempfile.TemporaryDirectory() as folder:
            callback = SaveLogits(folder, mask=lambda batch: batch >= 0)
            data = DataLoader(Texts(mebibytes * 2**20 // (TOKENS * WIDTH * 2)), BATCH)
            L.Trainer(accelerator="cpu", callbacks=[callback], **QUIET).predict(
                Widens(), data, return_predictions=False
            )
            output = subprocess.check_output([sys.executable, __file__, f"--read={folder}"], env=env)
            growth, peak = map(float, output.split())
            results.append(f"{peak:.0f} MiB (+{growth:.0f}) for a store of {mebibytes} MiB")
    print(f"Peak memory for reading, with a buffer of 16 MiB: {', '.join(results)}; target the same peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--peak", action="store_true", help="print only the peak MiB of one pass, in this process")
    parser.add_argument("--read", metavar="FOLDER", help="print only the MiB for reading that store")
    parser.add_argument("--only", choices=["capture", "student", "reading"])
    args = parser.parse_args()
    if args.read:
        read_store(args.read)
        return
    if args.peak:
        validate(Encoder(layers=0), args.batches, args.accelerator, capture=True)  # the hardest case for the writer
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
        return

    # Left alone, glibc's heap grows by tens of MiB over the first 200 batches, with or without capture.
    env = {"MALLOC_MMAP_THRESHOLD_": str(2**17), **os.environ}
    if args.only in (None, "capture"):  # First, for a child starts with the peak of its parent.
        measure_capture(args, env)
    if args.only in (None, "reading"):
        measure_reading(env)
    if args.only in (None, "student"):
        time_student(100, 3 * args.batches, args.accelerator)
        time_student(8192, args.batches, args.accelerator)


def measure_capture(args, env):
    command = [sys.executable, __file__, "--peak", f"--accelerator={args.accelerator}"]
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
