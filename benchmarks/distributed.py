"""Step time and peak memory per rank under each strategy, beside torch's own engines and the peers.

python benchmarks/distributed.py --plot docs/images/strategies.png
python benchmarks/distributed.py --device cuda --ranks 8
python benchmarks/distributed.py --only fulmen deepspeed

The model is 8 transformer layers with 25M parameters, trained by AdamW on 2 x 64 tokens a rank. Every contestant has
processes of its own. They take their steps in turn, so that all meet the same noise, and a ratio is the median over the
turns. On a CPU, peak memory is the growth of VmHWM from before the model is built, which needs Linux. On a GPU it is
the peak of torch's allocator. Both are those of the larger rank, and include setting up and tearing down. A heap's
layout differs from one process to the next, so the whole race is run several times.
"""

import argparse
import logging
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
import warnings
from operator import truediv
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, and that is no contestant's memory
import torch.distributed as dist
import torch.distributed.fsdp
from common import memory
from contestants import BASELINE, BATCH, CONTESTANTS, OPTIONAL, TOKENS, WIDTH, Network

#: Steps that are not timed: the optimizer makes its state, and DDP reorders its buckets.
WARM_UP = 2
PATIENCE = 900
#: As multiples of the baseline's step time and peak memory, on 2 CPU ranks.
TIME_TARGETS = {"Fulmen ddp": 1.03, "Fulmen zero2": 1.0, "Fulmen fsdp": 1.5}
MEMORY_TARGETS = {"Fulmen ddp": 1.02, "Fulmen zero2": 0.66, "Fulmen fsdp": 0.62}


def peak_bytes(device):
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else memory("VmHWM")


def work(name, rank, args, store, port, pipe):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": args.ranks, "LOCAL_WORLD_SIZE": args.ranks}
    os.environ.update({key: str(value) for key, value in places.items()}, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if args.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    train = (CONTESTANTS | OPTIONAL)[name]()
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store.as_uri(), rank=rank, world_size=args.ranks
    )
    shape, losses = (WARM_UP + args.steps, BATCH, TOKENS, WIDTH), []
    batches = list(torch.randn(shape, generator=torch.Generator().manual_seed(rank)))

    def wait_for_turn():
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        pipe.send(None)
        pipe.recv()

    before = peak_bytes(device)
    wait_for_turn()
    train(Network(losses), batches, device, wait_for_turn)
    pipe.send((peak_bytes(device) - before, [loss.item() for loss in losses]))
    dist.barrier()
    dist.destroy_process_group()


class Contestant:
    def __init__(self, name, args, folder):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        context, self.name, self.pipes, self.seconds = multiprocessing.get_context("spawn"), name, [], []
        for rank in range(args.ranks):
            parent_end, child_end = context.Pipe()
            context.Process(
                target=work, args=(name, rank, args, Path(folder, name), port, child_end), daemon=True
            ).start()
            self.pipes.append(parent_end)
        child_end.close()
        self.answers()

    def answers(self):
        try:
            return [pipe.recv() if pipe.poll(PATIENCE) else sys.exit(f"{self.name} is stuck.") for pipe in self.pipes]
        except (EOFError, ConnectionError):
            sys.exit(f"{self.name} failed.")

    def take_turn(self):
        start = time.perf_counter()
        for pipe in self.pipes:
            pipe.send(None)
        answers = self.answers()
        self.seconds.append(time.perf_counter() - start)
        return answers

    def finish(self):
        self.seconds, answers = self.seconds[WARM_UP:], self.take_turn()
        self.peak, self.losses = max(peak for peak, _ in answers), [losses for _, losses in answers]


def race(names, args):
    """The finished contestants, the baseline first."""
    print(f"A race of {len(names)} contestants starts.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        contestants = [Contestant(name, args, folder) for name in names]
        for _ in range(WARM_UP + args.steps):
            for contestant in contestants:
                contestant.take_turn()
        for contestant in contestants:
            contestant.finish()
        for process in multiprocessing.active_children():
            process.join(30)
    expected = torch.tensor(contestants[0].losses)
    tolerance = torch.where(torch.arange(expected.shape[1]) < 5, 1e-4, 1e-2)  # rounding errors grow with each step
    for contestant in contestants:
        if not ((torch.tensor(contestant.losses) / expected - 1).abs() <= tolerance).all():
            sys.exit(f"{contestant.name} has other losses: {contestant.losses}, against {expected.tolist()}")
    return contestants


class Result:
    """One contestant's figures over all races."""

    def __init__(self, entries):
        self.name = entries[0].name
        self.seconds = [seconds for contestant in entries for seconds in contestant.seconds]
        self.peaks = [contestant.peak / 2**20 for contestant in entries]

    def row(self, baseline):
        low, ratio, high = statistics.quantiles(map(truediv, self.seconds, baseline.seconds))
        times = f"{1e3 * statistics.median(self.seconds):.0f} | {ratio:.2f} ({low:.2f} to {high:.2f})"
        peak = f"{statistics.median(self.peaks):.0f} ({min(self.peaks):.0f} to {max(self.peaks):.0f})"
        peak_ratio = statistics.median(map(truediv, self.peaks, baseline.peaks))
        time_target = TIME_TARGETS.get(self.name, "")
        memory_target = MEMORY_TARGETS.get(self.name, "")
        return f"| {self.name} | {times} | {time_target} | {peak} | {peak_ratio:.2f} | {memory_target} |"


def draw(results, ranks, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    for result, marker in zip(results, "XosD^v<>Pph*", strict=False):
        place = (statistics.median(result.peaks), ranks * BATCH * TOKENS / statistics.median(result.seconds))
        is_ours = result.name.startswith("Fulmen")
        axes.scatter(*place, s=70, marker=marker, color="#c2410c" if is_ours else "#64748b", label=result.name)
    axes.set(xlabel="Peak memory of a rank, MiB", ylabel="Tokens a second", xlim=0, ylim=0)
    axes.set(title=f"25M parameters on {ranks} ranks: up and left is better", ylim=(0, 1.08 * axes.get_ylim()[1]))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2, help="processes (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=12, help="timed steps of a race (default: %(default)s)")
    parser.add_argument("--races", type=int, default=3, help="each with new processes (default: %(default)s)")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the contestants with one of these in their names")
    parser.add_argument("--deepspeed", action="store_true", help="add DeepSpeed, which you install yourself")
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw throughput against peak memory")
    args = parser.parse_args()
    if args.ranks < 2 or args.steps < 2 or args.races < 1:
        parser.error("give at least 2 ranks, 2 steps and 1 race")
    if args.device == "cuda" and torch.cuda.device_count() < args.ranks:
        parser.error(f"{args.ranks} ranks need as many GPUs, and there are {torch.cuda.device_count()}")
    names = [*CONTESTANTS, *(OPTIONAL if args.deepspeed or args.only else ())]
    chosen = [name for name in names if any(word.lower() in name.lower() for word in args.only or [""])]
    if not chosen:
        parser.error(f"--only matches none of {names}")

    races = [race(dict.fromkeys([BASELINE, *chosen]), args) for _ in range(args.races)]
    results = [Result(entries) for entries in zip(*races, strict=True)]
    print(f"torch {torch.__version__}, {args.ranks} ranks on {args.device}, {args.races} races of {args.steps} steps\n")
    print("| | ms a step | Ratio (quartiles) | Target | Peak MiB (range) | Ratio | Target |")
    print("|---|---|---|---|---|---|---|")
    for result in results:
        print(result.row(results[0]))
    print("\nEvery rank's losses agree with the baseline's at every step.")
    if args.plot:
        draw(results, args.ranks, args.plot)


if __name__ == "__main__":
    main()
