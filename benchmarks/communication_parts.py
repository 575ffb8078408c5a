"""The measurements of communication.py. The ranks start once, every rank runs every part, and rank 0 prints."""

import gc
import logging
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it: better once than on each rank
import torch.distributed as dist
from communication_contestants import (
    BASELINE,
    BATCH,
    CONTESTANTS,
    Network,
    SleepingBlock,
    TinyLayer,
    without_communication,
)

#: Steps that are not measured, in which the engines learn the order of the gradients and of the collectives.
WARM_UP = 4
#: A collective of fewer values than this carries no part of a block that is 256 wide.
SMALL = 4096
#: One all-reduce of the gradients on the slow link, as a share of the time that a step sleeps.
ALL_REDUCE_SHARE = 0.95
#: As multiples of the baseline's step time on the slow link.
SLOW_TARGETS = {"Fulmen ddp": 1.03, "Fulmen zero1": 1.0, "Fulmen zero2": 1.0, "Fulmen fsdp": 1.25}


def fit(train, model, steps, args, on_step=lambda step: None):
    """Train a new network of `model`, which is (block, count, width). Returns this rank's losses."""
    network = Network(*model, on_step)
    samples = torch.randn(steps * args.ranks * BATCH, model[-1])
    gc.collect()
    dist.barrier()
    train(network, samples, args.bucket_mb)
    dist.barrier()
    return torch.stack(network.losses)


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (["", *header], ["---"] * (len(header) + 1), *rows):
        print(f"| {' | '.join(map(str, row))} |")


def ours(name, target):
    return target if name.startswith("Fulmen") else ""


def exchanges_in_a_step(train, blocks, args):
    """torch's profiler sees each call of gloo, on any process group, also those that come from C++."""

    def mark(step):
        with torch.autograd.profiler.record_function(f"step {step}"):
            pass

    # The whole fit, because the profiler must outlast each transfer that it has seen begin.
    with torch.autograd.profiler.profile(enabled=dist.get_rank() == 0, record_shapes=True) as profiler:
        fit(train, (SleepingBlock, blocks, 256), WARM_UP + 2, args, mark)
    if dist.get_rank() > 0:
        return None
    events = profiler.kineto_results.events()
    start, end = (event.start_ns() for event in events if event.name() in (f"step {WARM_UP}", f"step {WARM_UP + 1}"))
    calls = [event for event in events if event.name().startswith("gloo:") and start < event.start_ns() < end]
    if not calls:
        sys.exit("torch's profiler has recorded no call of gloo, so the exchanges cannot be counted.")
    return sum(sum(map(math.prod, call.shapes())) < SMALL for call in calls if call.name() != "gloo:recv")


def count_exchanges(contestants, args):
    rows = [
        [name, *(exchanges_in_a_step(contestant.train, blocks, args) for blocks in (8, 32)), ours(name, 1)]
        for name, contestant in contestants.items()
    ]
    print_table("Small exchanges in a step", ["8 blocks", "32 blocks", "Target"], rows)


def all_reduce_bytes(args):
    """What all ranks together send in one ring all-reduce of the gradients."""
    return 2 * (args.ranks - 1) * args.blocks * args.width**2 * 4


def bytes_sent_so_far():
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[8])


def bytes_of_a_fit(train, steps, args):
    before = bytes_sent_so_far()
    fit(train, (SleepingBlock, args.blocks, args.width), steps, args)
    return bytes_sent_so_far() - before


def count_bytes(contestants, args):
    rows = []
    for name, (train, *traffic) in contestants.items():
        # Two fits differ by whole steps, whatever is still on its way when a step ends.
        short, long = (bytes_of_a_fit(train, steps, args) for steps in (WARM_UP + 1, WARM_UP + 3))
        sent = (long - short) / 2
        ratio = sent / (sum(traffic) * all_reduce_bytes(args))
        rows.append([name, f"{sent / 2**20:.1f}", f"{ratio:.2f}", ours(name, 1.05)])
    print_table("Bytes that all ranks send in a step", ["MiB", "Over the ring's", "Target"], rows)


def time_steps(train, model, steps, args):
    """From the start of one step to the start of the next, with no pause in which traffic could hide."""
    starts = []
    losses = fit(train, model, WARM_UP + steps + 1, args, lambda _: starts.append(time.perf_counter()))
    return [end - start for start, end in pairwise(starts[WARM_UP:])], losses


def race(contestants, model, steps, args):
    """Each contestant's median step time. All must have the baseline's losses."""
    seconds, losses = {name: [] for name in contestants}, {}
    for _ in range(args.rounds):
        for name, contestant in contestants.items():
            times, losses[name] = time_steps(contestant.train, model, steps, args)
            seconds[name] += times
            if not torch.allclose(losses[name], losses[BASELINE], rtol=1e-3):
                sys.exit(f"{name} has other losses: {losses[name]}, against {losses[BASELINE]}")
    return {name: statistics.median(times) for name, times in seconds.items()}


@contextmanager
def slow_link(bytes_a_second):
    """All ranks share it. Its queue is so long that no packet is dropped."""

    def change_link(verb, *options):
        dist.barrier()
        if dist.get_rank() == 0:
            subprocess.run(["tc", "qdisc", verb, "dev", "lo", "root", *options], check=True)
        dist.barrier()

    change_link("add", "tbf", "rate", f"{bytes_a_second:.0f}bps", "burst", "512kb", "limit", "256mb")
    yield
    change_link("del")


def time_all_reduce(args):
    gradients, seconds = torch.zeros(args.blocks * args.width**2), []
    for _ in range(3):
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(gradients)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def time_on_slow_link(contestants, args):
    model = partial(SleepingBlock, forward_seconds=args.compute / 3 / args.blocks), args.blocks, args.width
    compute = statistics.median(time_steps(without_communication, model, args.steps, args)[0])
    with slow_link(all_reduce_bytes(args) / (ALL_REDUCE_SHARE * args.compute)):
        all_reduce = time_all_reduce(args) / compute
        seconds = race(contestants, model, args.steps, args)
    rows = []
    for name, (_, forward_traffic, backward_traffic) in contestants.items():
        perfect = max(1 / 3, forward_traffic * all_reduce) + max(2 / 3, backward_traffic * all_reduce)
        ratios = (f"{ratio:.2f}" for ratio in (seconds[name] / compute, perfect, seconds[name] / seconds[BASELINE]))
        rows.append([name, f"{1e3 * seconds[name]:.0f}", *ratios, SLOW_TARGETS.get(name, "")])
    title = f"The slow link: a step computes for {1e3 * compute:.0f} ms, and an all-reduce takes {all_reduce:.2f} of it"
    print_table(title, ["ms a step", "Over compute", "With perfect overlap", f"Over {BASELINE}", "Target"], rows)


def time_tiny_layers(contestants, args):
    seconds = race(contestants, (TinyLayer, 100, 32), args.steps, args)
    others = [name for name in (BASELINE, "Fulmen zero2") if name in seconds]
    rows = [
        [name, f"{1e3 * step:.1f}", *(f"{step / seconds[other]:.2f}" for other in others)]
        for name, step in seconds.items()
    ]
    print_table("100 tiny layers on the plain loopback", ["ms a step", *(f"Over {other}" for other in others)], rows)


PARTS = {"exchanges": count_exchanges, "bytes": count_bytes, "slow": time_on_slow_link, "tiny": time_tiny_layers}


def work(rank, contestants, args):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": args.ranks, "LOCAL_WORLD_SIZE": args.ranks}
    os.environ.update({key: str(value) for key, value in places.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if rank > 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    dist.init_process_group("gloo")
    for part in args.parts:
        PARTS[part](contestants, args)
        sys.stdout.flush()
    dist.barrier()


def run(args):
    chosen = [name for name in CONTESTANTS if any(word.lower() in name.lower() for word in args.only or [""])]
    if not chosen:
        sys.exit(f"--only matches none of {list(CONTESTANTS)}")
    contestants = {name: CONTESTANTS[name] for name in (BASELINE, *chosen)}
    model = f"{args.blocks} blocks of {args.width**2 * 4 / 2**20:g} MiB in buckets of {args.bucket_mb:g} MiB"
    print(f"torch {torch.__version__}, {args.ranks} ranks, {model}", flush=True)
    gc.freeze()  # The ranks' collections then skip what has been imported.
    torch.multiprocessing.start_processes(work, (contestants, args), args.ranks, start_method="fork")
