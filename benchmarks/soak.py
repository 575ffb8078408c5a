"""Kills random ranks at random moments, restarts with ckpt_path="last", and compares with an unbroken run.

After each kill, every process must end by itself and every checkpoint must open. Linux only.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fulmen as L

RANKS = 2
#: How long the survivors may take to end.
PATIENCE = 10
#: Files written at once, and sharded folders written in the background.
SETUPS = {"ddp": {}, "fsdp": {"save_in_background": True}}


class Noisy(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.full((64,), index / 100) + torch.randn(64) + random.random()


class Model(L.Module):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Linear(64, 512), nn.Dropout(0.1), nn.Linear(512, 64)) for _ in range(2)]
        self.net = nn.Sequential(*blocks)

    def on_train_start(self):
        Path(self.trainer.default_root_dir, f"pid-{self.global_rank}").write_text(f"{os.getpid()}\n")

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch) - batch.flip(1)).square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)]


def train(folder, strategy, steps, save_every=2):
    logging.getLogger("fulmen").setLevel(logging.WARNING)
    L.seed_everything(0)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=strategy,
        max_steps=steps,
        max_epochs=-1,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[L.callbacks.ModelCheckpoint(every_n_train_steps=save_every)],
        **SETUPS[strategy],
    )
    loader = DataLoader(Noisy(), batch_size=4, shuffle=True, num_workers=1, multiprocessing_context="fork")
    trainer.fit(Model(), loader, ckpt_path="last")
    trainer.save_checkpoint(Path(folder, "final.ckpt"))


def rank_main(rank, store, *arguments):
    os.setsid()
    os.dup2(os.open(Path(arguments[0], "log"), os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), FULMEN_STORE=store)
    train(*arguments)


class Attempt:
    """One start of the run: by Fulmen's own launcher, or, which is far quicker, as ranks from a forkserver."""

    def __init__(self, context, folder, *arguments, by_script=False):
        self.folder = folder
        for path in folder.glob("pid-*"):
            path.unlink()
        if by_script:
            command = [sys.executable, __file__, "--train", str(folder), *map(str, arguments)]
            with (folder / "log").open("a") as log:
                environment = {**os.environ, "TMPDIR": str(folder)}
                self.leaders = [subprocess.Popen(command, stderr=log, env=environment, start_new_session=True)]
        else:
            store = str(folder / f"store-{time.monotonic_ns()}")
            jobs = [(rank, store, str(folder), *arguments) for rank in range(RANKS)]
            self.leaders = [context.Process(target=rank_main, args=job) for job in jobs]
            for process in self.leaders:
                process.start()

    def alive(self):
        """Every process of the attempt, with its loader's workers."""
        leaders, found = {process.pid for process in self.leaders}, []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                pid, (state, _, _, session) = int(path.parent.name), path.read_text().rpartition(")")[2].split()[:4]
                if (pid in leaders or int(session) in leaders) and state != "Z":
                    found.append(pid)
        return found

    def wait_until(self, condition, seconds, complaint):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                for pid in self.alive():
                    os.kill(pid, signal.SIGKILL)
                sys.exit(f"{complaint}\n{(self.folder / 'log').read_text()[-3000:]}")
            time.sleep(0.02)

    def pids(self):
        texts = [path.read_text() for path in sorted(self.folder.glob("pid-*"))]
        return [int(text) for text in texts if text.endswith("\n")]

    def end(self, seconds):
        start = time.monotonic()
        self.wait_until(lambda: not self.alive(), seconds, "A process hangs or was left behind.")
        for process in self.leaders:
            process.wait() if isinstance(process, subprocess.Popen) else process.join()
        return time.monotonic() - start


def soak(context, root, strategy, kills, dice):
    folder, unbroken = root / strategy, root / f"{strategy}-unbroken"
    folder.mkdir(), unbroken.mkdir()
    counts, step, slowest = Counter(), 0, 0.0
    for index in range(kills):
        attempt = Attempt(context, folder, strategy, -1, by_script=index % 10 == 9)
        attempt.wait_until(lambda attempt=attempt: len(attempt.pids()) == RANKS, 120, "The run did not start.")
        time.sleep(dice.uniform(0, 0.6))
        number = dice.choice([signal.SIGKILL, signal.SIGTERM])
        counts["during a save"] += any(folder.glob("checkpoints/.*.partial"))
        os.kill(dice.choice(attempt.pids()), number)
        counts[number.name] += 1
        slowest = max(slowest, attempt.end(PATIENCE))
        steps = [L.load_checkpoint(path)["global_step"] for path in folder.glob("checkpoints/[!.]*.ckpt")]
        if max(steps, default=0) < step:
            sys.exit(f"The checkpoint of step {step} was lost.")
        step = max(steps, default=0)

    Attempt(context, folder, strategy, step + 10).end(120)
    Attempt(context, unbroken, strategy, step + 10, 10**6).end(600)
    restarted, expected = (
        L.load_checkpoint(run_folder / "final.ckpt")["state_dict"] for run_folder in (folder, unbroken)
    )
    torch.testing.assert_close(restarted, expected, rtol=0, atol=0)
    if leftovers := list(folder.glob("checkpoints/.*")):
        sys.exit(f"Temporary files were left: {leftovers}")
    print(
        f"{strategy}: {kills} kills {dict(counts)}, all ended within {slowest:.1f} s; step {step + 10} is bit-identical"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    if arguments.train:
        folder, strategy, steps = arguments.train
        return train(folder, strategy, int(steps))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "fulmen"]
    )
    with tempfile.TemporaryDirectory() as root:
        for strategy in SETUPS:
            soak(context, Path(root), strategy, arguments.kills // len(SETUPS), random.Random(arguments.seed))


if __name__ == "__main__":
    main()
