"""PostHocEMA under every strategy, against one plain loop. Starting ranks is the cost, so each call checks a lot."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EMA, ModelCheckpoint, PostHocEMA, reconstruct_ema, sweep_ema
from support.gpus import OnGPUs, needs_cuda
from support.matrix import EVERY, TENSOR, Setup, assert_close, setups, weights
from support.models.posthoc import BATCH, NETWORKS, Cascade, X, plain_loop, power_mean, relative_error, tracked
from support.ranks import run_ranks
from support.simulated_device import OnSimulatedDevice

WIDTH = 0.075
STEPS = 62


def loader(setup):
    return DataLoader(X, BATCH // setup.world)


def fit(setup, steps, ckpt_path=None, callbacks=()):
    posthoc = PostHocEMA("snapshots", every_n_steps=4, modules=NETWORKS)
    trainer = setup.trainer(max_steps=steps, callbacks=[posthoc, EMA(0.5), *callbacks])
    model = Cascade()
    trainer.fit(model, loader(setup), ckpt_path=ckpt_path)
    return trainer, model, posthoc


def validation_loss(state):
    model = Cascade()
    model.load_state_dict(state)
    return (model.loss("a", X[:24]) + model.loss("b", X[:24])).item()


def train_resume_and_sweep(setup):
    fit(setup, 40, callbacks=[ModelCheckpoint(".", "middle", every_n_train_steps=31)])
    trainer, model, posthoc = fit(setup, STEPS, "middle.ckpt")
    reconstructed = reconstruct_ema("snapshots", WIDTH)
    before = weights(trainer)
    with posthoc.averaged(0.1):
        held = model.b[0][0].weight.detach().clone()
    validation = DataLoader(X[:24], BATCH // setup.world)
    sweep = sweep_ema(trainer, model, "snapshots", validation, sigma_rels=[0.05, WIDTH])
    assert_close(weights(trainer), before, tolerance=0)
    fresh = sweep_ema(setup.trainer(), Cascade(seed=1), "snapshots", validation, sigma_rels=[WIDTH])
    return reconstructed, held, sweep.table + fresh.table, trainer.validate(model, validation, verbose=False)


SLOW = ["offload-1", "tensor-1", "ddp-2", "zero1-2", "zero2_offload-2", "fsdp_offload-2"]


@setups(1, 2, strategies=[*EVERY, *TENSOR], thorough=SLOW)
def test_a_width_that_was_never_tracked_across_a_resume(setup):
    history = plain_loop(Cascade(), STEPS)
    expected = tracked(history, WIDTH)
    for reconstructed, held, table, with_ema in setup.run(train_resume_and_sweep):
        assert relative_error(reconstructed, expected, history[-1][1]) < 0.01
        assert_close(held, tracked(history, 0.1)["b.0.0.weight"])
        losses = [validation_loss(reconstruct_ema("snapshots", row["sigma_rel"])) for row in table]
        assert [row["val_loss"] for row in table] == pytest.approx(losses, rel=1e-5)
        assert with_ema[0]["val_loss"] != pytest.approx(validation_loss(history[-1][1]), rel=1e-4)
    assert_close(dict(reconstruct_ema("snapshots", 0.05)), tracked(history, 0.05))

    last = max(Path("snapshots").glob("run-0002-*/a-step-*"))
    sizes = [sum(map(torch.numel, load_file(file).values())) for file in last.glob("*.safetensors")]
    assert len(sizes) == {"ddp": 1, "tensor": 2}.get(setup.strategy, setup.processes)  # Each part is written once.


def on_a_device(setup):
    trainer, model, _ = fit(setup, 30)
    return sweep_ema(trainer, model, "snapshots", DataLoader(X[:24], BATCH), sigma_rels=[0.1]).table


@pytest.mark.parametrize("strategy", ["auto", "offload"])
@pytest.mark.parametrize(
    "kind", [pytest.param(OnSimulatedDevice, marks=pytest.mark.thorough), pytest.param(OnGPUs, marks=needs_cuda)]
)
def test_on_a_device(kind, strategy):
    [[row]] = kind(strategy, 1).run(on_a_device)
    expected = tracked(plain_loop(Cascade(), 30), 0.1)
    assert_close(dict(reconstruct_ema("snapshots", 0.1)), expected, tolerance=1e-4)
    assert row["val_loss"] == pytest.approx(validation_loss(expected), rel=1e-4)


def first_half(setup):
    fit(setup, 31)[0].save_checkpoint("middle.ckpt")


def second_half(setup):
    fit(setup, STEPS, "middle.ckpt")


@pytest.mark.thorough
def test_the_ranks_and_the_strategy_may_change():
    Setup("fsdp", 3).run(first_half)
    Setup("zero2", 2).run(second_half)
    history = plain_loop(Cascade(), STEPS)
    assert relative_error(reconstruct_ema("snapshots", WIDTH), tracked(history, WIDTH), history[-1][1]) < 0.01


def with_rare_snapshots(setup):
    setup.trainer(max_steps=40, callbacks=[PostHocEMA("snapshots", every_n_steps=15)]).fit(Cascade(), loader(setup))


@setups(2, strategies=["ddp", "fsdp"], thorough=["ddp-2", "fsdp-2"])
def test_a_snapshot_between_steady_steps(setup):
    setup.run(with_rare_snapshots)
    states = [state for _, state in plain_loop(Cascade(), 40)]
    for step in (15, 30, 40):
        expected = power_mean([state["a.0.0.weight"] for state in states[:step]], 0.1)
        assert_close(reconstruct_ema("snapshots", 0.1, step)["a.0.0.weight"], expected)


def own_loop(setup, start, stop):
    strategy = L.strategies.OffloadStrategy(".", resident_blocks=0) if setup.strategy == "disk" else setup.strategy
    fabric = L.Fabric(accelerator="cpu", devices=setup.world, strategy=strategy)
    fabric.launch()
    fabric.setup_module(torch.nn.Linear(1, 1))  # The names in the snapshots are the model's own all the same.
    module = Cascade()
    module.forward = module.loss
    posthoc = PostHocEMA("snapshots", every_n_steps=4, modules=NETWORKS)
    model, optimizer = fabric.setup(module, module.configure_optimizers(), ema=posthoc)
    state = {"model": model, "optimizer": optimizer}
    if start:
        fabric.load("middle.ckpt", state)
    for step in range(start, stop):
        optimizer.zero_grad()
        fabric.backward(model(module.turn(step), X.split(BATCH)[step].chunk(setup.world)[fabric.global_rank]))
        optimizer.step()
        if step == 30:
            fabric.save("middle.ckpt", state)
    fabric.teardown()


def own_loop_with_resume(setup):
    own_loop(setup, 0, 40)
    own_loop(setup, 31, STEPS)
    return reconstruct_ema("snapshots", WIDTH)


@setups(1, 2, strategies=["disk", "zero2", "fsdp"], thorough=["disk-1", "zero2-2", "fsdp-2"])
def test_fabric(setup):
    history = plain_loop(Cascade(), STEPS)
    for reconstructed in setup.run(own_loop_with_resume):
        assert relative_error(reconstructed, tracked(history, WIDTH), history[-1][1]) < 0.01


def in_workers(setup):

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "FULMEN_STORE"):
        del os.environ[name]
    posthoc, model = PostHocEMA("snapshots", every_n_steps=4, modules=NETWORKS), Cascade()
    trainer = setup.trainer(max_steps=STEPS, callbacks=[posthoc])
    trainer.fit(model, loader(setup))
    return posthoc.steps, sweep_ema(trainer, model, "snapshots", DataLoader(X[:24], 6), sigma_rels=[WIDTH]).table


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_workers_of_a_notebook(strategy):

    [(steps, table)] = run_ranks(1, in_workers, Setup(strategy, 2))
    assert steps == {"a": 41, "b": 21, "a+b": STEPS}
    expected = tracked(plain_loop(Cascade(), STEPS), WIDTH)
    assert table[0]["val_loss"] == pytest.approx(validation_loss(expected), rel=1e-3)
