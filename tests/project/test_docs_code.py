"""Every Python block of the manual runs. A page's blocks run in order, with the objects that a reader would have."""

import os
import re
import textwrap

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from support.paths import DOCS
from support.ranks import run_ranks

#: test_command.py runs cli.md, whose blocks are files and commands.
PAGES = [page for page in sorted(DOCS.glob("*.md")) if "```python" in page.read_text("utf-8") and page.name != "cli.md"]


def stack(layers=2):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))


class MyModule(L.Module):
    def __init__(self):
        super().__init__()
        self.base, self.upsampler, self.encoder, self.head = stack(), stack(), stack(3), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.encoder(self.upsampler(self.base(x))))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def sample(self):
        return self(torch.ones(8))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def readers_objects():
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(20, 8), torch.randn(20, 1)), 20)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[L.callbacks.EMA()])
    trainer.fit(MyModule(), loader)
    for path in ("base.ckpt", "last.ckpt"):
        trainer.save_checkpoint(path)
    if trainer.is_global_zero:
        L.export_checkpoint("base.ckpt", "model.safetensors")
    names = {"L": L, "torch": torch, "nn": nn, "MyModule": MyModule, "Transformer": stack, "Block": nn.Linear}
    names |= {name: getattr(package, name) for package in (L.callbacks, L.strategies) for name in package.__all__}
    names |= dict.fromkeys(("loader", "train", "validation", "train_loader", "val_loader"), loader)
    return names | {"model": MyModule(), "trainer": trainer, "path": "base.ckpt", "__name__": "__main__"}


def run_page(page, ranks):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "FULMEN_STORE") if ranks == 1 else ():
        del os.environ[name]  # a script of its own, which no launcher started
    names, text = readers_objects(), page.read_text("utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE):
        code = block[1]
        if re.match(r"if .*self\.", code):  # a piece of a method
            code = "def method(self):\n" + textwrap.indent(code, "    ")
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + code, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(page):
    ranks = 2 if page.name == "capture.md" else 1
    run_ranks(ranks, run_page, page, ranks)
