"""Step time and peak memory per rank under each strategy, beside torch's own DDP and FSDP2.

python benchmarks/sharding.py
python benchmarks/sharding.py --device cuda --ranks 8
python benchmarks/sharding.py --only zero2 fsdp

The model is 8 transformer layers with 25M parameters, trained by AdamW on 2 x 64 tokens a rank. Every contestant gets
new processes. On a CPU, peak memory is the growth of VmHWM from before the model is built, which needs Linux. On a
GPU it is the peak of torch's allocator. Both are those of the larger rank, and include setting up and tearing down.
"""

import argparse
import itertools
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import fulmen as L

BASELINE = "torch-ddp"
CONTESTANTS = [BASELINE, "ddp", "zero1", "zero2", "fsdp", "torch-fsdp2"]
LAYERS, WIDTH, BATCH, TOKENS = 8, 512, 2, 64
#: Steps that are not timed: the optimizer makes its state, and DDP reorders its buckets.
WARM_UP = 2


class Model(L.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(LAYERS))
        self.layers = nn.Sequential(*layers)
        self.clock_device, self.times, self.losses = device, [], []

    def forward(self, batch):
        loss = nn.functional.mse_loss(self.layers(batch), batch.flip(-1))
        self.losses.append(loss.detach())
        return loss

    def training_step(self, batch, batch_idx):
        return self(batch)

    def on_train_batch_end(self, *_):
        if self.clock_device.type == "cuda":
            torch.cuda.synchronize(self.clock_device)
        self.times.append((time.perf_counter(), time.process_time()))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train_with_fulmen(name, model, data, device, ranks):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator=device.type, devices=ranks, strategy=name, max_epochs=1, **quiet)
    trainer.fit(model, DataLoader(data, BATCH))


def train_with_torch(name, model, data, device, ranks):
    if name == BASELINE:
        wrapped = nn.parallel.DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    else:
        mesh = init_device_mesh(device.type, (ranks,))
        for part in (*model.layers, model):
            wrapped = fully_shard(part, mesh=mesh)
    optimizer = model.configure_optimizers()
    for batch in data.split(BATCH)[dist.get_rank() :: ranks]:
        optimizer.zero_grad()
        wrapped(batch.to(device)).backward()
        optimizer.step()
        model.on_train_batch_end()


def peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def work(name, rank, args, folder, port):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": args.ranks, "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in places.items()}, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if args.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=(folder / "store").as_uri(), rank=rank, world_size=args.ranks)
    count = (WARM_UP + args.steps) * args.ranks * BATCH
    data = torch.randn(count, TOKENS, WIDTH, generator=torch.Generator().manual_seed(1))

    before = peak_bytes(device)
    model = Model(device)
    (train_with_torch if name.startswith("torch") else train_with_fulmen)(name, model, data, device, args.ranks)
    steps = list(itertools.pairwise(model.times[WARM_UP - 1 :]))
    result = {
        "wall": statistics.median(end[0] - start[0] for start, end in steps),
        "cpu": statistics.median(end[1] - start[1] for start, end in steps),
        "peak": peak_bytes(device) - before,
        "losses": [loss.item() for loss in model.losses],
    }
    (folder / f"{rank}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def measure(name, args, context):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=work, args=(name, n, args, Path(folder), port)) for n in range(args.ranks)]
        for process in ranks:
            process.start()
        while running := [process for process in ranks if process.exitcode is None]:
            multiprocessing.connection.wait([process.sentinel for process in running])
            for process in running if any(each.exitcode for each in ranks) else ():
                process.kill()
        if any(process.exitcode for process in ranks):
            sys.exit(f"{name} failed.")
        results = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(args.ranks)]
    largest = {key: max(result[key] for result in results) for key in ("wall", "cpu", "peak")}
    return {**largest, "losses": [result["losses"] for result in results]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2, help="processes (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=12, help="timed steps (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS, help="besides the baseline")
    args = parser.parse_args()
    if args.ranks < 2 or args.steps < 1:
        parser.error("give at least 2 ranks and 1 step")
    if args.device == "cuda" and torch.cuda.device_count() < args.ranks:
        parser.error(f"{args.ranks} ranks need as many GPUs, and there are {torch.cuda.device_count()}")

    context = multiprocessing.get_context("spawn")
    print(f"torch {torch.__version__}, {args.ranks} ranks on {args.device}, median of {args.steps} steps\n")
    print("| | ms a step | ratio | CPU ms a step | ratio | Peak MiB | ratio |\n|---|---|---|---|---|---|---|")
    results = {}
    for name in dict.fromkeys([BASELINE, *args.only]):
        own = results[name] = measure(name, args, context)
        torch.testing.assert_close(own["losses"], results[BASELINE]["losses"], rtol=1e-3, atol=0)
        units = {"wall": 1e-3, "cpu": 1e-3, "peak": 2**20}
        cells = [f"{own[key] / unit:.0f} | {own[key] / results[BASELINE][key]:.2f}" for key, unit in units.items()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("\nEvery rank's losses agree with the baseline's at every step.")


if __name__ == "__main__":
    main()
