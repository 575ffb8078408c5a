"""Runs one piece of user code under Lightning and under Fulmen, and compares all that it can observe."""

import difflib
import importlib
import math
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fulmen

lightning = pytest.importorskip("lightning.pytorch")
importlib.import_module("lightning.pytorch.loggers")

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
WATCHED = [
    *("on_fit_start", "on_fit_end", "on_sanity_check_start", "on_sanity_check_end", "on_before_optimizer_step"),
    *(
        f"on_{stage}{part}_{edge}"
        for stage in ("train", "validation", "test", "predict")
        for part in ("", "_epoch", "_batch")
        for edge in ("start", "end")
    ),
]


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 3, generator=generator), torch.randn(count, 1, generator=generator))


def loader(batches=4, seed=0, **options):
    return DataLoader(samples(int(2 * batches), seed), batch_size=2, **options)


class Endless(IterableDataset):
    """Samples whose number the loader cannot tell."""

    def __init__(self, count):
        self.data = samples(count)

    def __iter__(self):
        return iter(self.data)


def regression(L):
    class Regression(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

        def forward(self, batch):
            return self.net(batch[0])

        def loss(self, batch):
            return nn.functional.mse_loss(self(batch), batch[1])

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("train", loss, on_epoch=True, prog_bar=True)
            return loss

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("val", self.loss(batch), prog_bar=True)

        def test_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("test", self.loss(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    return Regression


class Session:
    """One package's side of a comparison. `seen` is the list of lines that must be equal."""

    def __init__(self, L):
        self.L, self.seen, self.Model = L, [], regression(L)

    def see(self, *values):
        self.seen.append(plain(values))

    def trainer(self, callbacks=(), watch=True, **options):
        """A Trainer whose logger rows, and with `watch` whose counters and metrics at each hook, are seen."""
        see = self.see

        class Rows(self.L.loggers.Logger):
            name, version = "rows", 0

            def log_metrics(self, metrics, step=None):
                see("row", step, metrics)

            def log_hyperparams(self, params):
                see("hparams", dict(params))

        def watcher(name):
            def hook(self, trainer, module, *args, **kwargs):
                indices = [arg for arg in (*args, *kwargs.values()) if type(arg) is int]
                rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
                see(name, indices, "epoch", trainer.current_epoch, "step", trainer.global_step, "lr", rates)
                if name == "on_train_batch_end":
                    see("last", trainer.is_last_batch, "of", trainer.num_training_batches)
                if name in ("on_train_batch_end", "on_train_epoch_end", "on_validation_end", "on_train_end"):
                    see("metrics", trainer.callback_metrics)

            return hook

        Watch = type("Watch", (self.L.Callback,), {name: watcher(name) for name in WATCHED if watch})
        defaults = {"logger": Rows(), "log_every_n_steps": 1, "enable_checkpointing": False, "num_sanity_val_steps": 0}
        return self.L.Trainer(callbacks=[Watch(), *callbacks], **(QUIET | defaults | options))

    def see_result(self, trainer):
        self.see("counters", trainer.current_epoch, trainer.global_step, trainer.should_stop)
        self.see("callback", trainer.callback_metrics)
        self.see("logged", trainer.logged_metrics)
        self.see("bar", trainer.progress_bar_metrics)
        self.see("weights", trainer.lightning_module.state_dict())
        self.see("files", sorted(str(path) for path in Path().rglob("*.ckpt")))

    def fit(self, model=None, train=None, val=None, **options):
        trainer = self.trainer(**options)
        trainer.fit(model or self.Model(), loader() if train is None else train, val)
        self.see_result(trainer)
        return trainer


def compare(script):
    """Run `script(session)` under both packages, each in its own folder and from the same seed."""
    seen, root = [], Path.cwd()
    for L in (lightning, fulmen):
        (root / L.__name__).mkdir()
        os.chdir(root / L.__name__)
        torch.manual_seed(0)
        session = Session(L)
        script(session)
        seen.append(session.seen)
    os.chdir(root)
    assert seen[0], "the script observed nothing"
    if not close(*seen):
        lines = ([repr(rounded(line)) for line in side] for side in seen)
        pytest.fail("\n".join(difflib.unified_diff(*lines, "lightning", "fulmen", n=1, lineterm="")), pytrace=False)
    return seen[1]


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(value[key]) for key in sorted(value)}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return getattr(value, "value", value)  # Lightning's enums are equal to their text


def close(left, right):
    if isinstance(left, dict) and isinstance(right, dict):
        return list(left) == list(right) and close(list(left.values()), list(right.values()))
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(close, left, right))
    if isinstance(left, float) and isinstance(right, int | float):
        return math.isclose(left, right, rel_tol=1e-5, abs_tol=1e-6)
    return left == right


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return round(float(value), 4) if isinstance(value, float) else value
