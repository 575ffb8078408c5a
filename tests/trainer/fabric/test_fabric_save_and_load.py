"""What Fabric saves and loads, and that a resumed loop is the unbroken loop."""

import copy
from collections import deque
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen as L
from fulmen.callbacks import EMA, averaged_state_dict
from fulmen.checkpoints.io import open_checkpoint, open_saved_dict
from fulmen.checkpoints.lazy import StoredTensor
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup, assert_close, setups
from support.models.fabric import ALONE, Net, adam, close_on_all, loader, make, samples, saved


def resumable(setup, noise, load_from=None):
    fabric, model, ema = make(setup), Net(seed=5 if load_from else 0), EMA(0.5, warmup=True)
    model, optimizer = fabric.setup(model, adam(model), ema=ema)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    data = fabric.setup_dataloaders(loader(18, 3, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data, "step": 0}
    if load_from:
        assert fabric.load(load_from, state) == {"note": Path("a")}
    while state["step"] < 6:
        for index, (x, y) in enumerate(data):
            fabric.backward(F.mse_loss(model(x + torch.randn_like(x) if noise else x), y) * setup.world / 2)
            if setup.world == 1 and index % 2 == 0:  # two batches an update, on one process or two
                continue
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            state["step"] += 1
            if not load_from and state["step"] in (2, 3):
                fabric.save(f"{state['step']}.ckpt", {**state, "note": Path("a")})
    return saved(fabric, model=model)["model"], averaged_state_dict(L.load_checkpoint("state.ckpt"))


def unbroken_and_resumed(setup):
    return [resumable(setup, True, path) for path in (None, "2.ckpt", "3.ckpt")]


@setups(1, 2, strategies=["disk", "zero2", "fsdp"], thorough=["zero2-2"])
def test_a_resume_is_exact_in_and_after_an_epoch(setup):
    for unbroken, *resumed in setup.run(unbroken_and_resumed):
        assert_close(resumed, [unbroken] * 2, 0)


def test_a_sharded_checkpoint_resumes_under_other_strategies():
    [expected, _] = Setup("fsdp", 2).run(resumable, False)
    assert Path("2.ckpt").is_dir()
    for setup in (ALONE, Setup("disk", 1), Setup("zero2", 2)):
        close_on_all(setup.run(resumable, False, "2.ckpt"), expected)


def test_a_folders_optimizer_state_stays_on_disk_until_it_is_loaded():
    fabric, model = make(Setup("disk", 1)), Net()
    model, optimizer = fabric.setup(model, adam(model))
    fabric.backward(model(samples(1)[0]).sum())
    optimizer.step()
    fabric.save("run.ckpt", {"model": model, "optimizer": optimizer})
    moment = open_checkpoint("run.ckpt", True)["optimizer"]["state"]["blocks.0.linear.weight"]["exp_avg"]
    assert isinstance(moment, StoredTensor)
    assert_close(moment.read(), optimizer.state_dict()["state"][0]["exp_avg"].clone(), 0)


def test_disk_offload_loads_a_file_without_holding_it_and_hands_back_real_tensors():
    source, alone, fabric, model = Net(3), make(ALONE), make(Setup("disk", 1)), Net()
    extras = {"recent": deque([torch.ones(2)]), "callbacks": [torch.ones(3)]}
    alone.save("run.ckpt", {"model": source, **extras})
    torch.save(source.state_dict(), "raw.pt")
    for state in (open_saved_dict("run.ckpt", True, "streamed")["model"], open_saved_dict("raw.pt", True, "streamed")):
        assert isinstance(state["blocks.0.linear.weight"], StoredTensor)
    model = fabric.setup(model)
    for path in ("run.ckpt", "folder.ckpt"):
        fabric.save("folder.ckpt", {"model": model, **extras})
        rest = fabric.load(path, {"model": model})
        assert [(type(tensor), tensor.sum()) for [tensor] in rest.values()] == [(torch.Tensor, 2), (torch.Tensor, 3)]
    assert_close(model.state_dict(), source.state_dict(), 0)


def by_state_dicts(fabric=None):
    """Two steps, a third, and then back to after the second for another. Without a Fabric it is the plain loop."""
    model, optimizer = (net := Net()), adam(net)
    if fabric is not None:
        model, optimizer = fabric.setup(model, optimizer)
    for step in range(4):
        if step == 2:
            kept = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
            kept = kept if fabric is None else saved(fabric, **kept)
        if step == 3:
            assert model.load_state_dict(kept["model"]) == ([], [])
            optimizer.load_state_dict(kept["optimizer"])
        (torch.Tensor.backward if fabric is None else fabric.backward)(model(samples(4)[0]).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    states = copy.deepcopy((dict(model.state_dict()), optimizer.state_dict()["state"]))
    if fabric is not None:
        fabric.teardown()
    return states, model(samples(4)[0]).detach()


def by_state_dicts_under(setup):
    return by_state_dicts(make(setup))


@setups(1, 2, strategies=["disk", "zero2", "fsdp"])
def test_state_dicts_are_whole_and_load_back_and_the_model_outlives_teardown(setup):
    close_on_all(setup.run(by_state_dicts_under), by_state_dicts())


def test_raw_weights_filters_and_strictness():
    fabric, source, ema = make(ALONE), Net(3), EMA(1.0)
    with torch.device("meta"):
        model = Net()
        model.scale = nn.Parameter(torch.ones(2))
    model, optimizer = fabric.setup(model, adam(model), ema=ema)
    with pytest.raises(ConfigurationError, match=r"\['scale'\] came on the meta device"):
        model(samples(1)[0])
    torch.save(source.state_dict(), "raw.pt")
    with pytest.raises(ConfigurationError, match=r"Missing: \['scale'\]"):
        fabric.load_raw("raw.pt", model)
    fabric.load_raw("raw.pt", model, strict=False)
    source.scale = nn.Parameter(torch.ones(2))
    torch.save(source.state_dict(), "raw.pt")
    for _ in range(2):  # the average follows the weights that are loaded, also once it has begun
        fabric.load_raw("raw.pt", model)
        fabric.backward(model(samples(1)[0]).sum())
        optimizer.step()
        with ema.averaged():
            assert_close(model.state_dict(), source.state_dict(), 0)

    fabric.save("part.ckpt", {"model": model, "body": model.blocks}, {"model": lambda name, _: "head" in name})
    content = torch.load("part.ckpt", weights_only=True)
    assert list(content["model"]) == ["head.weight", "head.bias"]
    assert_close(content["body"], model.blocks.state_dict(), 0)
    with pytest.raises(KeyError, match="Did you mean 'model'"):
        fabric.load("part.ckpt", {"modle": model})
    torch.save({"object": Net()}, "code.pt")
    with pytest.raises(RuntimeError, match="would run code"):
        fabric.load("code.pt")
