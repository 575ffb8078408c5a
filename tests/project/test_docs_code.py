"""Every Python block of the manual runs. A page's blocks run in order, with the objects that a reader would have."""

import os
import re
import runpy
import shlex
import sys
import textwrap
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from support.paths import DOCS
from support.ranks import run_ranks

#: The blocks of these pages are files and commands. test_command.py runs cli.md.
PAGES_OF_FILES = ("cli.md", "tutorial.md")
PAGES = [
    page
    for page in sorted(DOCS.glob("*.md"))
    if "```python" in page.read_text("utf-8") and page.name not in PAGES_OF_FILES
]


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


def forget_the_launcher():
    """Make this process look like a script that a reader started."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "FULMEN_STORE"):
        del os.environ[name]


def run_page(page, ranks):
    if ranks == 1:
        forget_the_launcher()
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


def run_script(arguments, ranks):
    """What `python ARGUMENTS` prints on this rank."""
    if ranks == 1:
        forget_the_launcher()
    sys.argv = arguments
    sys.path.insert(0, os.getcwd())
    with redirect_stdout(StringIO()) as output:
        runpy.run_path(arguments[0], run_name="__main__")
    return output.getvalue()


def words_and_numbers(text):
    return [float(word) if re.fullmatch(r"\d+\.\d+", word) else word for word in text.split()]


def test_the_tutorial_prints_what_it_shows():
    """A Python block is saved under the name in its first line, and a text block is the end of the last output."""
    page = (DOCS / "tutorial.md").read_text("utf-8")
    losses = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, flags=re.DOTALL | re.MULTILINE):
        if language == "python":
            Path(re.match(r"# (\S+)\n", code)[1]).write_text(code, "utf-8")
        elif language == "bash":
            for line in code.splitlines():
                _, *arguments = shlex.split(line)
                ranks = 2 if "devices=2" in Path(arguments[0]).read_text("utf-8") else 1
                printed = words_and_numbers(run_ranks(ranks, run_script, arguments, ranks)[0])
                if "val_loss" in printed:
                    losses[arguments[0]] = printed[-1]
        elif language == "text":
            shown = words_and_numbers(code)
            assert printed[-len(shown) :] == pytest.approx(shown, abs=0.02)  # kernels differ between machines
    assert losses["train_sharded.py"] == pytest.approx(losses["train_ema.py"], abs=0.0011)
