"""What the Trainer adds to a step of a tiny MLP, beside a plain loop and Lightning.

The contestants take turns, so that all meet the same noise. Each figure is the median of the turns' ratios.
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings

import lightning.pytorch as lightning
import torch
from common import target_note
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen

BATCH = 32
OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}


class Terminal(io.StringIO):
    """So that the bars are drawn as they would be for a person."""

    def isatty(self):
        return True


class Ready:
    """Batches that cost nothing to load. A plain list of lists would be taken for several loaders."""

    def __init__(self, loader):
        self.batches = list(loader)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))


def plain_loop(data, make_optimizer, device):
    net = network().to(device)
    optimizer = make_optimizer(net.parameters(), lr=1e-3)
    start = time.perf_counter()
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x.to(device)), y.to(device)).backward()
        optimizer.step()
    weight = net[0].weight.cpu()
    return time.perf_counter() - start, weight


def with_trainer(package, is_full):
    def run(data, make_optimizer, device):
        class Model(package.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = network()

            def on_train_epoch_start(self):
                self.start = time.perf_counter()

            def training_step(self, batch, batch_idx):
                loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
                if is_full:
                    self.log("loss", loss, prog_bar=True)
                return loss

            def on_train_epoch_end(self):
                weight = self.net[0].weight.cpu()
                self.result = time.perf_counter() - self.start, weight

            def configure_optimizers(self):
                return make_optimizer(self.parameters(), lr=1e-3)

        model = Model()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(Terminal()):
            package.Trainer(
                accelerator=device,
                devices=1,
                max_epochs=1,
                default_root_dir=folder,
                logger=is_full,
                enable_progress_bar=is_full,
                enable_checkpointing=False,
                enable_model_summary=False,
            ).fit(model, data)
        return model.result

    return run


CONTESTANTS = {
    "Fulmen, bare": with_trainer(fulmen, False),
    "Fulmen, with logger, bar and self.log": with_trainer(fulmen, True),
    "Lightning, bare": with_trainer(lightning, False),
    "Lightning, with logger, bar and self.log": with_trainer(lightning, True),
}
#: As multiples of a plain step.
TARGETS = {
    "adam": {"Fulmen, bare": "1.10x", "Fulmen, with logger, bar and self.log": "1.25x"},
    "sgd": {"Fulmen, bare": "1.15x", "Fulmen, with logger, bar and self.log": "1.35x"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--without-lightning", action="store_true", help="which takes most of the time")
    arguments = parser.parse_args()
    left_out = "Lightning" if arguments.without_lightning else None
    contestants = {name: run for name, run in CONTESTANTS.items() if name.partition(",")[0] != left_out}
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    count = arguments.steps * BATCH
    loader = DataLoader(TensorDataset(torch.randn(count, 32), torch.randint(10, (count,))), batch_size=BATCH)
    workloads = {
        "Adam, from a DataLoader": (loader, "adam"),
        "SGD, from a list of ready batches": (Ready(loader), "sgd"),
    }

    for title, (data, optimizer) in workloads.items():
        job = (data, OPTIMIZERS[optimizer], arguments.device)
        ratios, plain_times = {name: [] for name in contestants}, []
        for _ in range(arguments.turns + 1):  # the first turn warms up
            before, expected = plain_loop(*job)
            for name, contestant in contestants.items():
                seconds, weight = contestant(*job)
                torch.testing.assert_close(weight, expected)
                after, _ = plain_loop(*job)
                ratios[name].append(2 * seconds / (before + after))
                plain_times.append(before := after)
        print(f"\n{title}: a plain step takes {1e6 * statistics.median(plain_times) / arguments.steps:.0f} us")
        for name, values in ratios.items():
            low, median, high = statistics.quantiles(values[1:], n=4)
            target = target_note(TARGETS[optimizer].get(name))
            print(f"  {name:42} {median:5.2f}x  (quartiles {low:.2f} to {high:.2f}){target}")


if __name__ == "__main__":
    main()
