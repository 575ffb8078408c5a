"""The table of layers, and that making it changes nothing."""

import logging
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fulmen.callbacks import ModelSummary, RichModelSummary
from fulmen.strategies.errors import ConfigurationError
from support.models.counters import Counter, fit


class Net(Counter):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.head = nn.Linear(3, 3).eval()
        self.head.weight = self.body[0].weight
        self.head.bias.requires_grad = False
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.head(self.body(x + torch.rand(()) + random.random() + np.random.rand()))


def summary(model, depth=1, **settings):
    """The printed lines, each split into its cells."""
    handler, logger = logging.FileHandler("summary.txt", "w"), logging.getLogger("fulmen")
    logger.addHandler(handler)
    try:
        fit(model, ModelSummary(depth), enable_model_summary=True, max_epochs=1, val=0, **settings)
    finally:
        logger.removeHandler(handler)
        handler.close()
    return [re.split(r"\s{2,}", line) for line in Path("summary.txt").read_text().splitlines()]


def test_layers_and_totals_count_a_tied_weight_once():
    rows = summary(Net())
    assert ["body", "Sequential", "18", "train"] in rows
    assert ["head", "Linear", "12", "eval"] in rows
    assert ["22 parameters (0.000 MB): 19 trainable, 3 frozen."] in rows
    assert ["3 modules in train mode, 1 in eval mode."] in rows


@pytest.mark.parametrize(("depth", "names"), [(0, []), (1, ["body"]), (-1, ["body", "body.0", "body.1"])])
def test_depth_looks_through_compiled_layers(depth, names):
    model = Net()
    model.body = torch.compile(model.body, backend="eager")
    model.example_input_array = torch.zeros(2, 3)
    assert [row[0] for row in summary(model, depth) if row[0].startswith("body")] == names


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-true", "bf16-mixed"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_sizes(wrap, precision):
    model = Net()
    model.example_input_array = wrap(torch.zeros(5, 3))
    assert ["head", "Linear", "12", "eval", "[5, 3]", "[5, 3]"] in summary(model, precision=precision)


def test_the_example_pass_leaves_no_trace():
    def run(example):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = Net()
        model.example_input_array = example
        summary(model)
        draws = torch.rand(()).item(), random.random(), np.random.rand()
        return draws, [b.tolist() for b in model.buffers()], [layer.training for layer in model.modules()]

    assert run(torch.ones(4, 3)) == run(None)


def test_lazy_layers_stay_lazy():
    model = Net()
    model.head = nn.LazyLinear(2)
    model.example_input_array = torch.zeros(2, 3)
    assert ["head", "LazyLinear", "?", "train"] in summary(model)
    assert model.head.has_uninitialized_params()


def test_bad_depth():
    with pytest.raises(ConfigurationError, match="max_depth"):
        ModelSummary(-2)


def test_the_rich_table_counts_operations(capsys):
    pytest.importorskip("rich")
    model = Net()
    model.example_input_array = torch.zeros(5, 3)
    fit(model, RichModelSummary(header_style="blue"), enable_model_summary=True, max_epochs=1, val=0)
    text = capsys.readouterr().out
    assert re.search(r"head\W+Linear\W+12\W+eval\W+90 . \[5, 3\]", text)  # 5 rows, 9 products and sums each
    assert "180 floating-point operations" in text
    with pytest.raises(ConfigurationError, match="max_dept"):
        RichModelSummary(max_dept=2)
