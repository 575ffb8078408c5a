"""examples/own_loop.py against a plain loop."""

import copy
import runpy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import EVERY, SINGLE, Setup, assert_close
from support.paths import EXAMPLES
from support.ranks import run_ranks

EXAMPLE = str(EXAMPLES / "own_loop.py")


@cache
def plain_loop(epochs):
    example = runpy.run_path(EXAMPLE)
    torch.manual_seed(0)
    model = example["build_model"]()
    average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    training, held_out = example["load_data"]()
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 0.1 * 0.9**epoch
        for index, (images, labels) in enumerate(DataLoader(training, 48, shuffle=True)):
            (F.cross_entropy(model(images), labels) / 2).backward()
            if index % 2:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                for averaged, live in zip(average.parameters(), model.parameters(), strict=True):
                    averaged.data.lerp_(live.data, 0.1)
        right = sum((average(images).argmax(1) == labels).sum() for images, labels in DataLoader(held_out, 48))
    return model.state_dict(), average.state_dict(), right / len(held_out)


def run(setup, *arguments):
    where = ["--offload-to=scratch"] if setup.strategy == "disk" else [f"--strategy={setup.strategy}"]
    runpy.run_path(EXAMPLE)["main"](["--accelerator=cpu", f"--devices={setup.world}", *where, *arguments])


def check(path, epochs):
    checkpoint = L.load_checkpoint(path)
    assert_close((checkpoint["state_dict"], L.callbacks.averaged_state_dict(checkpoint)), plain_loop(epochs)[:2], 1e-4)


def run_all(cases):
    for setup in cases:
        run(setup, "--epochs=1", f"--out={setup}.ckpt")


@pytest.mark.thorough
def test_on_two_processes():
    cases = [Setup(name, 2) for name in EVERY if name not in SINGLE]
    run_ranks(2, run_all, cases, timeout=200)  # one after another, for importing scikit-learn takes longest
    for setup in cases:
        check(f"{setup}.ckpt", 1)


def test_on_one_process_and_resumed_under_another_strategy(capsys, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what the example sets is undone
    run(Setup("offload", 1), "--epochs=1")
    run(Setup("disk", 1), "--epochs=2", "--resume=own_loop.ckpt")
    check("own_loop.ckpt", 2)
    assert f"Epoch 2: the average is right on {plain_loop(2)[2]:.2%}" in capsys.readouterr().out
    assert plain_loop(2)[2] > 0.5
