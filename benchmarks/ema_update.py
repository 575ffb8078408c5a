"""What an EMA update costs, as a multiple of one bare `torch._foreach_lerp_` over the same tensors.

python benchmarks/ema_update.py

Fulmen's time is that of all the hooks that a training step calls on the callback. The contenders take turns, and each
figure is the median of the ratios within a round. ema-pytorch comes with `pip install -e ".[benchmark]"`.
"""

import argparse
import random
import statistics
import time

import torch
from common import QUIET, target_note
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EMA

DECAY = 0.999
BARE = "torch._foreach_lerp_"
TARGETS = {"Fulmen": "1.1x"}


class Transformer(L.Module):
    """25 million parameters. The measurement runs inside its first batch, where a real update would."""

    def __init__(self, ema, rounds):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(8)))
        self.ema, self.rounds = ema, rounds

    def training_step(self, batch, batch_idx):
        return self.blocks(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seconds = race(contenders(self), self.rounds, self.device)


def contenders(model):
    ema, trainer, optimizer = model.ema, model.trainer, model.trainer.optimizers[0]
    weights = [parameter.detach() for parameter in model.parameters()]
    averages = list(ema.state_dict()["parameters"].values())

    def fulmen():
        ema.on_before_optimizer_step(trainer, model, optimizer)
        ema.on_after_optimizer_step(trainer, model, optimizer)
        ema.on_train_batch_end(trainer, model, None, None, 0)

    torchs = AveragedModel(model.blocks, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    updates = {
        BARE: lambda: torch._foreach_lerp_(averages, weights, 1 - DECAY),
        "Fulmen": fulmen,
        "torch AveragedModel": lambda: torchs.update_parameters(model.blocks),
    }
    try:
        import ema_pytorch
    except ImportError:
        print("ema-pytorch is not installed, so it is left out.")
        return updates
    for name, fused in (("ema-pytorch", False), ("ema-pytorch, use_foreach", True)):
        peer = ema_pytorch.EMA(model.blocks, beta=DECAY, update_after_step=0, update_every=1, use_foreach=fused)
        updates[name] = peer.to(model.device).update
    return updates


def race(updates, rounds, device):
    wait = (lambda: None) if device.type == "cpu" else torch.accelerator.synchronize
    seconds = {name: [] for name in updates}
    for _ in range(rounds + 3):
        for name in random.sample(list(updates), len(updates)):  # so that none always finds its tensors in a cache
            wait()
            start = time.perf_counter()
            updates[name]()
            wait()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[3:] for name, times in seconds.items()}  # the peers' first updates are plain copies


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--rounds", type=int, default=100, help="(default: %(default)s)")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be positive")

    L.seed_everything(0)
    model = Transformer(EMA(DECAY), args.rounds)
    trainer = L.Trainer(accelerator=args.accelerator, devices=1, max_steps=1, callbacks=[model.ema], **QUIET)
    trainer.fit(model, DataLoader(torch.randn(2, 8, 512), 2))
    assert model.ema.counts[""] > args.rounds  # each timed call was a real update

    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{count:,} parameters on {trainer.strategy.device}, {torch.get_num_threads()} CPU thread(s)")
    for name, times in model.seconds.items():
        ratio = statistics.median(seconds / bare for seconds, bare in zip(times, model.seconds[BARE], strict=True))
        print(f"{name:26} {1000 * statistics.median(times):8.2f} ms {ratio:6.2f}x{target_note(TARGETS.get(name))}")


if __name__ == "__main__":
    main()
