"""What Fulmen costs outside the step: its import, a background save, seeding, and growth with the job's size."""

import argparse
import itertools
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import QUIET, memory, target_note
from torch import nn
from torch.profiler import profile

import fulmen as L

MIB = 2**20
IMPORT = """
import re, time
start = time.perf_counter()
for name in ("torch", "{}"):  # in one process, so that both meet the same noise
    __import__(name)
    print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def spread(values, digits=2):
    low, median, high = statistics.quantiles(values)
    return f"{median:.{digits}f}x (quartiles {low:.{digits}f} to {high:.{digits}f})"


class Layers(L.Module):
    def __init__(self, count, width):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).square().mean()
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def imports(turns):
    def run(name):
        output = subprocess.run([sys.executable, "-c", IMPORT.format(name)], capture_output=True, check=True).stdout
        return [float(word) for word in output.split()]

    for name, target in (("fulmen", "1.10x, +10 MiB"), ("lightning", None)):
        runs = [run(name) for _ in range(turns)]
        extra = statistics.median(peak - torch_peak for _, torch_peak, _, peak in runs) / 1024
        ratios = [seconds / torch_seconds for torch_seconds, _, seconds, _ in runs]
        print(f"import {name}, against torch: {spread(ratios)}, +{extra:.0f} MiB{target_note(target)}")


def tensor_memory(_):
    def peak(work):
        with profile(profile_memory=True) as recording:
            work()
        events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
        total = largest = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            total += event.nbytes()
            largest = max(largest, total)
        return largest

    def plain():
        module = Layers(2, 256)
        optimizer = module.configure_optimizers()
        for batch in batches:
            optimizer.zero_grad()
            module.net(batch).square().mean().backward()
            optimizer.step()

    def trainer():
        L.Trainer(accelerator="cpu", max_epochs=1, **QUIET).fit(Layers(2, 256), batches)

    batches = torch.utils.data.DataLoader(torch.ones(200 * 32, 256), 32)
    with_trainer, base = peak(trainer), peak(plain)
    measured = f"{with_trainer / base:.3f}x, {with_trainer - base:+} bytes"
    print(f"Peak tensor memory, against a plain loop: {measured}; target no extra memory")


def background_save(turns):
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            moments = trainer.optimizers[0].state.values()
            state = [*module.parameters(), *(tensor for entry in moments for tensor in entry.values())]
            start = time.perf_counter()
            copies = [tensor.detach().clone() for tensor in state]
            copying = time.perf_counter() - start
            del copies
            Path("/proc/self/clear_refs").write_text("5")  # VmHWM starts again
            before, start = memory(), time.perf_counter()
            trainer.save_checkpoint(Path(folder, "saved.ckpt"))
            stalls.append((time.perf_counter() - start) / copying)
            trainer._saver.wait()
            peaks.append((memory("VmHWM") - before) / sum(tensor.nbytes for tensor in state))

    stalls, peaks = [], []
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, save_in_background=True, callbacks=Saves(), **QUIET)
        trainer.fit(Layers(3, 3072), torch.utils.data.DataLoader(torch.ones(turns + 1, 3072)))
    measured = f"{spread(stalls[1:])}, {max(peaks):.2f} copies"
    print(f"Stall of a background save of 324 MiB, against one copy: {measured}; target 1.5x, one copy")


def growth(turns):
    def fit(layers, steps, strategy="auto"):
        module, batches = Layers(layers, 8), torch.utils.data.DataLoader(torch.ones(steps, 8))
        with tempfile.TemporaryDirectory() as folder:
            options = {**QUIET, "logger": L.loggers.CSVLogger(folder), "callbacks": L.callbacks.EMA()}
            start = time.perf_counter()
            L.Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, **options).fit(module, batches)
            return time.perf_counter() - start

    fit(1, 1000)
    before = memory()
    ratios = [fit(1, 10_000) / fit(1, 1000) for _ in range(turns // 2)]
    print(f"10,000 steps, against 1,000: {spread(ratios)}, {(memory() - before) / MIB:+.1f} MiB; target 10x, +0 MiB")
    for strategy in ("auto", "ddp", "zero2"):
        ratios = [fit(500, 10, strategy) / fit(50, 10, strategy) for _ in range(turns // 2)]
        print(f"1,000 parameter tensors, against 100, under {strategy} on one process: {spread(ratios)}; target 10x")


def file_growth(turns):
    class NewNames(Layers):
        def on_train_batch_end(self, *_):
            # `self.log` would repeat all earlier names in each row, as it does in Lightning.
            self.logger.log_metrics({f"name_{self.global_step}": 1.0}, self.global_step)

    def seconds(steps, kind):
        with tempfile.TemporaryDirectory() as folder:
            if kind == "names":
                module, options = NewNames(1, 8), {"logger": L.loggers.CSVLogger(folder), "log_every_n_steps": 1}
            else:
                keeps_all = L.callbacks.ModelCheckpoint(folder, monitor="loss", save_top_k=-1, every_n_train_steps=1)
                module, options = Layers(1, 8), {"callbacks": keeps_all, "enable_checkpointing": True}
            trainer = L.Trainer(accelerator="cpu", max_epochs=1, **{**QUIET, **options})
            start = time.process_time()
            trainer.fit(module, torch.utils.data.DataLoader(torch.ones(steps, 8)))
            return time.process_time() - start

    for kind, few, many, label in (
        ("names", 80, 400, "400 steps with a new name each, to CSV, against 80"),
        ("saves", 50, 500, "500 saves with save_top_k=-1, against 50"),
    ):
        seconds(few, kind)
        ratios = [seconds(many, kind) / seconds(few, kind) for _ in range(turns // 2)]
        print(f"{label}, in CPU time: {spread(ratios)}; target {many // few}x")


def global_batch(turns):
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import gpt

    class Clock(L.Callback):
        def on_train_batch_end(self, *_):
            ends.append(time.thread_time())

    def step_seconds(size, is_gpt):
        ends.clear()
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, global_batch_size=size, callbacks=Clock(), **QUIET)
        module = gpt.GPT(alphabet, 3, 96, dropout=0.1, max_steps=12) if is_gpt else Layers(1, 8)
        trainer.fit(module, torch.utils.data.DataLoader(passages if is_gpt else torch.ones(200 * 16, 8), 16))
        return statistics.median(end - start for start, end in itertools.pairwise(ends))

    ends, text = [], gpt.read_text(None)
    alphabet = "".join(sorted(set(text)))
    passages = gpt.Passages(gpt.encode(text[: 12 * 16 * gpt.CONTEXT + 1], alphabet))
    step_seconds(None, is_gpt=True)
    ratios, shares = [], []
    for _ in range(turns):  # in an order that cancels a drift of the machine's speed
        before, first, second, after = (step_seconds(size, is_gpt=True) for size in (None, 16, 16, None))
        ratios.append((first + second) / (before + after))
        # The added work is the same for any model, and the noise of a tiny one's step does not hide it.
        shares.append(1 + (step_seconds(16, is_gpt=False) - step_seconds(None, is_gpt=False)) / after)
    print(f"The GPT's step with global_batch_size, against without, in CPU time: {spread(ratios, 3)}; target 1.02x")
    print(f"The same, from the time that it adds to a tiny model's step: {spread(shares, 3)}; target 1.02x")


def main():
    every_part = imports, tensor_memory, background_save, growth, file_growth, global_batch
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    if args.turns < 4:
        parser.error("give at least 4 turns")
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    for name in args.only:
        parts[name](args.turns)


if __name__ == "__main__":
    main()
