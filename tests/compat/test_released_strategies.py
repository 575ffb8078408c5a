"""Users' subclasses of the strategies, and all that needs two processes."""

import contextlib
import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from compat_models import (
    Net,
    assert_close,
    fabric_epoch,
    loader,
    moving_average,
    new_trainer,
    plain_loop,
    stored,
    unpickle,
    weights,
)
from compat_strategies import CALLED, CLIP, SET_UP, UPDATE, Recording, recorded_runs

import fulmen as L
from fulmen.strategies import OffloadStrategy, Strategy


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("compat_two_ranks.py")],
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(200)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == 0, (folder / "log").read_text()
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]


def check_recorded_runs(results):
    for name, methods in CALLED.items():
        calls, missing = results[name]["fit"], methods - set(results[name]["all"])
        assert not missing, f"In the run {name!r}, these overrides were not called: {missing}"
        assert [call for call in dict.fromkeys(calls) if call in SET_UP] == SET_UP, calls
        # An average may still be moved after the teardown.
        steps = [call for call in calls if call in (*SET_UP, *UPDATE, "teardown", "cleanup")]
        assert steps[-2:] == ["teardown", "cleanup"], calls
    calls = results["fit"]["fit"]
    assert [call for call in dict.fromkeys(calls) if call in UPDATE] == UPDATE, calls
    assert (calls.count("optimizer_step"), calls.count("step")) == (2, 2), calls

    history = plain_loop(16, epochs=2, clip=CLIP)
    assert_close(results["fit"]["weights"], history[2], 1e-5)
    assert_close(results["resume"]["weights"], history[4], 1e-5)
    assert_close(results["manual"]["weights"], moving_average(plain_loop(8, clip=CLIP)[1:], 0.5), 1e-5)


class Recorder(Recording, Strategy):
    pass


class NoisyGradients(L.strategies.Strategy):
    def step(self, optimizer, **options):  # as in docs/architecture.md
        for gradient in self.gradients(optimizer):
            gradient.add_(torch.randn_like(gradient), alpha=1e-3)
        super().step(optimizer, **options)


def test_the_recorded_runs_cover_all_25_methods():
    methods = {name for name in vars(Recording) if not name.startswith("_")}
    assert len(methods) == 25
    assert methods == {*SET_UP, "teardown"}.union(*CALLED.values())


@pytest.mark.parametrize("base", [Strategy, OffloadStrategy])
def test_every_override_is_called_on_one_device(base):
    check_recorded_runs(recorded_runs(base, devices=1))


def test_cleanup_is_closed_after_a_failure():
    class Failing(Net):
        def training_step(self, batch, batch_idx):
            raise KeyError("the user's own")

    strategy = Recorder()
    with pytest.raises(KeyError, match="the user's own"):
        new_trainer(strategy=strategy).fit(Failing(), loader())
    assert strategy.recorded[-2:] == ["teardown after a failure", "cleanup"]


def test_fabric_calls_the_overrides():
    strategy = Recorder()
    assert_close(fabric_epoch(L.Fabric(accelerator="cpu", devices=1, strategy=strategy)), plain_loop()[-1])
    assert set(strategy.recorded) >= {*SET_UP, *UPDATE, "sync_buffers"} - {"building", "clip_gradients"}
    assert strategy.recorded[-2:] == ["teardown", "cleanup"]


def test_noisy_gradients(monkeypatch):
    def add_noise(model):
        for parameter in model.parameters():
            parameter.grad.add_(1e-3)

    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    model = Net()
    new_trainer(strategy=NoisyGradients()).fit(model, loader())
    assert_close(weights(model), plain_loop(before_step=add_noise)[-1])
    assert not torch.allclose(model.head.weight, plain_loop()[-1]["head.weight"], atol=1e-4)


def test_collectives_on_one_process():
    strategy, value = new_trainer().strategy, torch.tensor([3.0])
    assert_close([strategy.all_gather(value), strategy.all_gather(tensor=value, sync_grads=True)], [value] * 2)
    assert_close([strategy.reduce(value, "sum"), strategy.reduce(tensor=value, reduce_op="mean")], [value] * 2)


@pytest.mark.parametrize("base", ["DDPStrategy", "ShardedStrategy", "FSDPStrategy"])
def test_every_override_is_called_on_two_processes(ranks, base):
    for results in ranks:
        check_recorded_runs(results[base])


@pytest.mark.parametrize("name", ["Averaging", "AveragingByReduce"])
def test_a_users_distributed_strategy_equals_a_plain_loop(ranks, name):
    for results in ranks:
        assert_close(results[name], plain_loop(16, count=26, clip=CLIP)[-1], 1e-5)


def test_collectives_on_two_processes(ranks):
    for rank, results in enumerate(ranks):
        seen = results["collectives"]
        assert [each.tolist() for each in seen["all_gather"]] == [[[1.0], [2.0]]] * 5
        assert [each.requires_grad for each in seen["all_gather"]] == [False, False, False, True, True]
        assert [each.tolist() for each in seen["mean"]] == [[1.5]] * 3
        assert [each.tolist() for each in seen["sum"]] == [[3.0]] * 2
        assert (seen["number"], seen["input"].tolist()) == (1.5, [rank + 1.0])
        assert (seen["gather"], seen["broadcast"], seen["decision"]) == ([0, 1], [True, False], [False, True])


def test_a_sharded_folder_resumes_under_fsdp(ranks):
    for results in ranks:
        assert_close(results["folder"], stored("fsdp"))


@pytest.mark.parametrize("age", ["fresh", "used"])
@pytest.mark.parametrize("name", ["ddp", "zero1", "zero2", "masters", "fsdp", "fsdpoffload"])
def test_a_pickled_strategy_trains_with_its_settings(ranks, name, age):
    strategy, expected = unpickle(f"distributed_{name}_{age}"), plain_loop(8, count=16)[-1]
    assert (strategy.timeout, strategy.broadcast_buffers) == (timedelta(minutes=7), name != "ddp")
    if name != "ddp":
        assert strategy.cpu_offload == (name in ("zero2", "masters", "fsdpoffload"))
    sharded = {"fsdp": "head.", "fsdpoffload": "blocks."}.get(name, "nothing")
    seen_by_rank = [results[f"distributed_{name}_{age}"] for results in ranks]
    for seen in seen_by_rank:
        assert seen["block_calls"] == [4] * 8  # two blocks and two batches, run again in the backward pass
        assert seen["sharded"] == [key for key in expected if key.startswith(sharded)]
        assert seen["saves_folder"] == (name == "fsdpoffload")
        assert set(seen["hook_states"]) == ({"state"} if name == "ddp" else set())
        assert seen["dtype"] == ("torch.bfloat16" if name == "masters" else "torch.float32")
        assert seen["moment_dtype"] == "torch.float32"
        if name in ("zero2", "masters"):  # their gradients have 16 bits
            assert_close(seen["weights"], expected, 1e-2)
            assert any(not torch.allclose(seen["weights"][key], expected[key], 0, 2e-6) for key in expected)
        else:
            assert_close(seen["weights"], expected, 1e-5)
    assert any(seen["without_gradient"] for seen in seen_by_rank) == (name not in ("ddp", "zero1"))
