"""What needs a GPU, and skips without one; and the parts of the GPU paths that a CPU can check."""

from functools import partial

import pytest
import torch
from torch import nn

import fulmen as L
from fulmen.loggers import CSVLogger
from fulmen.strategies.comm.devices import device_indices
from fulmen.strategies.engine.batchnorm import synchronized_batchnorm
from support import sharding
from support.gpus import GPUS, OnGPUs, needs_cuda, needs_two_gpus
from support.matrix import EVERY, SINGLE, Setup
from support.models import placement, sharded
from support.models import precision as precisions
from support.models.device import STEADY_STEPS, compare_with_plain_loop
from support.ranks import run_ranks

needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
QUIET = placement.QUIET


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)])
def test_a_run_happens_on_the_device_and_ends_on_the_cpu(kind):
    model, data = placement.Tied(), placement.loader()
    trainer = L.Trainer(accelerator=kind, devices=1, max_epochs=2, gradient_clip_val=0.5, logger=CSVLogger("logs"))
    trainer.fit(model, data, data)
    predictions = trainer.predict(model, data)
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert model.seen == {kind}
    assert model.head.weight is model.embedding.weight
    left = [model.state_dict(), trainer.optimizers[0].state_dict(), predictions, saved]
    assert placement.devices_in(left) == {"cpu"}
    torch.testing.assert_close(model.state_dict(), placement.plain_loop(4, 2)[0].state_dict(), rtol=1e-3, atol=1e-4)


@needs_cuda
@pytest.mark.parametrize("overflow", [False, True])
@pytest.mark.parametrize("precision", precisions.FORMATS)
def test_precision_on_cuda(precision, overflow):
    if "bf16" in precision and not torch.cuda.is_bf16_supported():
        pytest.skip("needs bfloat16")
    overflow = overflow and precision == "16-mixed"
    weights, types, _, _ = precisions.fit(precisions.Automatic, precision, overflow, accelerator="cuda", devices=1)
    assert types == {(*precisions.FORMATS[precision], torch.int64)}
    torch.testing.assert_close(weights, precisions.plain_loop(precision, overflow, "cuda"))


def fit_in_every_precision(setup):
    """A steady step may wait for an event, as a host optimizer must. Any other wait for the GPU raises."""
    is_on_gpus = isinstance(setup, OnGPUs)

    def forbid_waiting(step):
        if is_on_gpus:
            torch.cuda.set_sync_debug_mode("error" if step in STEADY_STEPS else "default")

    for precision in precisions.FORMATS:
        if "bf16" not in precision or not is_on_gpus or torch.cuda.is_bf16_supported():
            compare_with_plain_loop(setup, precision, forbid_waiting)
    compare_with_plain_loop(setup, "16-mixed", forbid_waiting, fused=True, follows_steps=False, accumulate=2)


@pytest.mark.parametrize("strategy", EVERY)
@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=pytest.mark.thorough), pytest.param("cuda", marks=needs_cuda)]
)
def test_every_strategy_and_precision(kind, strategy):
    world = GPUS if kind == "cuda" and strategy not in SINGLE else 1
    run_ranks(world, fit_in_every_precision, (OnGPUs if kind == "cuda" else Setup)(strategy, world))


class ForbidWaiting(L.Callback):
    """From the start of a step that writes no log to the start of the next, a wait for the GPU raises."""

    guarded = 0

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        guard = batch_idx > 2 and not trainer.is_logging_step and not trainer.is_last_batch
        self.guarded += guard
        torch.cuda.set_sync_debug_mode("error" if guard else "default")

    def teardown(self, *args):
        torch.cuda.set_sync_debug_mode("default")

    on_exception = teardown


def count_steps_without_a_wait(precision, devices):
    guard = ForbidWaiting()
    options = {**QUIET, "logger": CSVLogger("logs"), "gradient_clip_val": 0.5, "callbacks": guard}
    trainer = L.Trainer(accelerator="cuda", devices=devices, precision=precision, max_epochs=1, **options)
    trainer.fit(placement.Tied(), placement.loader(140 * devices))
    return guard.guarded


@needs_cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_step_that_writes_no_log_does_not_wait_for_the_gpu(precision):
    assert count_steps_without_a_wait(precision, 1) == 134


@needs_two_gpus
def test_nor_does_it_under_ddp():
    assert run_ranks(2, count_steps_without_a_wait, "32-true", 2) == [134, 134]


@needs_two_gpus
@pytest.mark.parametrize("kind", [precisions.Automatic, precisions.Manual])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_ddp_on_two_gpus(kind, precision):
    for weights, *_ in run_ranks(2, precisions.fit, kind, precision, False, "cuda"):
        precisions.assert_near(weights, precisions.plain_loop(precision), precision)


def sharded_on_gpus(name):
    setup = OnGPUs(name, 2)
    sharding.compare(setup, partial(sharding.Net, torch.optim.AdamW, fused=True), clip=0.5, tolerance=1e-4)
    for make in (
        sharding.Net,
        sharded.Routes,
        sharded.Contrasts,
        sharded.CallsParts,
        partial(sharded.Penalty, order=1),
    ):
        sharding.compare(setup, make, rounds=4, accumulate=2, clip=0.5, tolerance=1e-4)
    sharding.compare(setup, sharded.TwoOptimizers, tolerance=1e-4)
    sharding.compare(setup, sharded.SkipsOnRankZero, rounds=4, tolerance=1e-4)
    sharding.compare(setup, sharded.Overflows, precision="16-mixed", tolerance=1e-3)
    sharding.compare(setup, sharding.Net, strategy=sharded.strategy(setup, reduce_dtype=torch.float16), tolerance=1e-3)
    sharded.larc_resumed_halfway(setup)


@needs_two_gpus
@pytest.mark.parametrize("name", sharding.SHARDED)
def test_sharding_over_nccl(name):
    run_ranks(2, sharded_on_gpus, name)


def fit_with_batchnorm(accelerator, devices):
    model = placement.Tied()
    data = torch.utils.data.DataLoader(placement.loader(8).dataset, 10 // devices)
    L.Trainer(accelerator=accelerator, devices=devices, sync_batchnorm=True, max_epochs=1, **QUIET).fit(model, data)
    assert type(model.norm) is nn.BatchNorm1d
    return model.state_dict()


@needs_two_gpus
def test_sync_batchnorm_gives_the_statistics_of_the_whole_batch():
    for weights in run_ranks(2, fit_with_batchnorm, "cuda", 2):
        torch.testing.assert_close(weights, fit_with_batchnorm("cpu", 1), rtol=1e-3, atol=1e-4)


# The stand-ins of sync_batchnorm


def test_stand_ins_share_the_layers_state_and_leave_afterwards():
    shared, frozen = nn.BatchNorm1d(2, momentum=1.0), nn.BatchNorm1d(2).eval().requires_grad_(False)
    model = nn.Sequential(shared, nn.Sequential(frozen), shared)
    before = {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    with pytest.raises(KeyError), synchronized_batchnorm(model):
        assert {type(model[0]), type(model[1][0]), type(model[2])} == {nn.SyncBatchNorm}
        assert {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items()} == before
        assert (model[0].training, model[1][0].training) == (True, False)
        model[0](torch.tensor([[1.0, 2.0], [3.0, 6.0]])).sum().backward()
        model.eval()
        raise KeyError
    assert [model[0], model[1][0], model[2]] == [shared, frozen, shared]
    assert (shared.running_mean.tolist(), shared.num_batches_tracked, shared.bias.grad.tolist()) == ([2, 4], 1, [2, 2])
    assert not shared.training and not frozen.weight.requires_grad


def test_a_layer_inside_a_shared_block_comes_back_too():
    layer = nn.BatchNorm2d(2)
    block = nn.Sequential(layer)
    with synchronized_batchnorm(nn.Sequential(block, block)):
        assert type(block[0]) is nn.SyncBatchNorm
    assert block[0] is layer


def test_a_batchnorm_that_does_more_is_refused_rather_than_cut_down():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    with (
        pytest.raises(ValueError, match="0, a WithActivation"),
        synchronized_batchnorm(nn.Sequential(WithActivation(2))),
    ):
        pass


def test_sync_batchnorm_is_refused_on_cpu_ranks():
    with pytest.raises(ValueError, match="CUDA only"):
        L.Trainer(accelerator="cpu", devices=2, sync_batchnorm=True)


# The accelerator and devices arguments


@pytest.mark.parametrize(("devices", "count"), [("auto", 1), (-1, 1), (1, 1), (3, 3), ("2", 2), (" 2", 2)])
def test_cpu_devices_are_a_number_of_processes(devices, count):
    trainer = L.Trainer(accelerator="cpu", devices=devices)
    assert (trainer.world_size, trainer.strategy.device.type) == (count, "cpu")


@pytest.mark.parametrize("devices", [0, -2, 1.5, True, None, "", ",", "two", "0,1", [], [0, 1]])
def test_other_cpu_devices_are_an_error(devices):
    with pytest.raises(ValueError, match="Give a number of processes or 'auto'"):
        L.Trainer(accelerator="cpu", devices=devices)


@pytest.mark.parametrize(
    ("devices", "indices"), [(2, [0, 1]), ("2", [0, 1]), ("2,", [2]), ("3, 1", [3, 1]), ([1, 0], [1, 0]), ((2,), [2])]
)
def test_gpu_indices(devices, indices):
    assert device_indices(devices, "cuda") == indices


@pytest.mark.parametrize("devices", [0, "0", [], [1, 1], [-1], ["0"], "0;1", "0,,1"])
def test_other_gpu_indices_are_an_error(devices):
    with pytest.raises(ValueError, match="a list of different indices"):
        device_indices(devices, "cuda")


@needs_cuda
def test_gpu_devices():
    assert L.Trainer(accelerator="gpu", devices=-1).world_size == GPUS
    assert L.Trainer(devices=[GPUS - 1]).strategy.device == torch.device("cuda", GPUS - 1)
    with pytest.raises(ValueError, match=f"has {GPUS} such"):
        L.Trainer(devices=GPUS + 1)


@pytest.mark.skipif(GPUS > 0, reason="needs a machine without CUDA")
def test_a_missing_accelerator_is_an_error():
    with pytest.raises(ValueError, match="finds no such device"):
        L.Trainer(accelerator="cuda")


def test_a_misspelt_accelerator_names_the_closest():
    with pytest.raises(ValueError, match="'cuda'"):
        L.Trainer(accelerator="cudda")
