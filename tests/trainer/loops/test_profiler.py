"""The profiler's table and traces, for runs of any length and on several ranks."""

import json
import logging
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from support.matrix import Setup
from support.models.throughput import Model


def fit(setup, batches, kind="pytorch"):
    setup.trainer(profiler=kind, limit_val_batches=0).fit(Model(), DataLoader(torch.zeros(batches, 1)))


def steps_in(path):
    return sum(event.get("name") == "training_step" for event in json.loads(Path(path).read_text())["traceEvents"])


@pytest.mark.parametrize(("batches", "traced"), [(1, 1), (2, 2), (4, 2), (12, 5)])
def test_a_run_of_any_length_leaves_a_trace(batches, traced):
    fit(Setup("auto", 1), batches)
    assert steps_in("fit-rank0.trace.json") == traced


def test_each_rank_writes_its_own_trace():
    Setup("ddp", 2).run(fit, 16)
    assert [steps_in(f"fit-rank{rank}.trace.json") for rank in range(2)] == [5, 5]


def test_the_table_counts_each_part_within_the_whole(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fulmen"), "propagate", True)
    fit(Setup("auto", 1), 3, "simple")
    [table] = [message for message in dict.fromkeys(caplog.messages) if "Whole run" in message]
    rows = {name: cells for name, *cells in (line.rsplit(maxsplit=4) for line in table.splitlines()[1:])}
    calls = {name: int(cells[0]) for name, cells in rows.items()}
    assert calls == {"Whole run": 1, "training data": 3, "training_step": 3, "backward": 3, "optimizer step": 3}
    assert sum(float(cells[3].rstrip("%")) for cells in rows.values()) <= 200.3
    assert not list(Path().glob("*.json"))
