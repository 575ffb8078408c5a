"""The sharded strategies' memory and traffic, number formats, recomputation, compilation, and the GPT example."""

import gc
import random
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn, optim
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies import FSDPStrategy, ShardedStrategy
from support.matrix import DISTRIBUTED, Setup, assert_close, setups
from support.models.sharded import CLASSES, Overflows, strategy
from support.paths import EXAMPLES
from support.ranks import run_ranks
from support.sharding import SHARDED, Block, Net, compare, global_batches, held_bytes, loader, run_checks, samples

CLASSES |= {"zero2": ShardedStrategy, "fsdp": FSDPStrategy}


# What a rank holds and sends


class Wide(Net):
    """Measures its own run: 48 tensors, of 1.5 MiB in all."""

    def build(self):
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(24)))
        self.stem, self.head = nn.Linear(3, 128), nn.Linear(128, 1)
        self.whole = held_bytes(self.parameters())
        self.held = {}

    def forward(self, x):
        x = self.stem(x)
        if self.global_step == 1:
            x.register_hook(self.late_in_backward)
        return self.head(self.blocks(x))

    def late_in_backward(self, _):
        gc.collect()
        alive = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter) and value.is_cpu]
        self.held["peak"] = held_bytes(alive) / self.whole
        self.held["early"] = collectives(self) - self.sent

    def on_before_backward(self, loss):
        self.sent = collectives(self)

    def on_before_optimizer_step(self, optimizer):
        self.held["sent"] = collectives(self) - self.sent
        self.held["gradients"] = held_bytes(parameter.grad for parameter in self.parameters()) / self.whole

    def on_train_end(self):
        moments = [value for state in self.trainer.optimizers[0].state.values() for value in state.values()]
        self.held["state"] = held_bytes(moments) / self.whole / 2
        self.held["weights"] = held_bytes(self.parameters()) / self.whole


def collectives(module):
    return module.trainer.strategy.group.channel()._get_sequence_number_for_group()


def holdings(setup):
    gc.collect()
    gc.freeze()  # so that looking at every object is quick
    module = Wide(optim.Adam)
    setup.trainer(accumulate_grad_batches=2).fit(module, loader(setup, 4))
    return module.held


@setups(3, strategies=SHARDED)
def test_each_rank_holds_its_share_and_sends_buckets_during_backward(setup):
    third = pytest.approx(1 / 3, abs=0.08)
    weights = third if setup.strategy == "fsdp" else pytest.approx(1, abs=0.01)
    gradients = pytest.approx(1, abs=0.01) if setup.strategy == "zero1" else third
    for held in setup.run(holdings):
        assert (held["weights"], held["gradients"], held["state"]) == (weights, gradients, third)
        # Every tensor in the process, late in an accumulating backward pass. One bucket is being filled, and another is
        # on its way to its owner, in two parts. The 4 KiB of each weight that are kept for a replay count here too.
        excerpts = 1024 / 128**2
        assert held["peak"] < held["weights"] + held["gradients"] + 2 * held["state"] + 0.55 + excerpts
        # Each collective is a message to or from each other rank. zero1 shows a hook all gradients afterwards.
        assert held["sent"] <= {"fsdp": 24 * 8 + 8, "zero2": 12, "zero1": 24}[setup.strategy]
        assert held["early"] >= (0.35 if setup.strategy == "zero1" else 0.7) * held["sent"]


# Precision, recomputation and compilation


def mixed_precision(setup):
    trainer, *_ = compare(setup, Overflows, precision="16-mixed", tolerance=1e-4)
    assert trainer.strategy.scaler.get_scale() == 2**15
    compare(setup, Net, precision="bf16-mixed", tolerance=5e-3)
    for dtype, tolerance in ((torch.bfloat16, 2e-3), (torch.float16, 2e-4)):
        halving = strategy(setup, reduce_dtype=dtype)
        _, module, reference = compare(setup, Net, rounds=4, accumulate=2, strategy=halving, tolerance=tolerance)
        assert not torch.allclose(module.blocks[0].up.weight, reference.blocks[0].up.weight, rtol=0, atol=1e-7)


def master_loop(setup, dtype, scale):
    """Each rank's gradient in 16 bits, and float32 for the optimizer."""
    masters = Net(optim.SGD, lr=1e-3, momentum=0.9)
    optimizer, module = masters.configure_optimizers(), Net().to(dtype)
    for batch in global_batches(setup, 4):
        module.load_state_dict(masters.state_dict())
        module.zero_grad()
        for part in batch.to(dtype).split(2):
            (module.loss(part).float() * scale / setup.world).backward()
        for master, parameter in zip(masters.parameters(), module.parameters(), strict=True):
            master.grad = parameter.grad.float() / scale
        nn.utils.clip_grad_norm_(masters.parameters(), 0.5)
        optimizer.step()
    return dict(masters.state_dict())


class SetsLossScale(L.Callback):
    def on_train_start(self, trainer, module):
        assert {parameter.dtype for parameter in module.parameters()} == {trainer.strategy.precision.weight_dtype}
        if trainer.strategy.scaler:
            trainer.strategy.scaler.load_state_dict({"scale": 256, "_growth_tracker": 0})

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"masters-{trainer.global_step}.ckpt")


def master_weights(setup):
    for precision, dtype, scale in (("bf16-true", torch.bfloat16, 1), ("16-true", torch.float16, 256)):
        results = []
        for ckpt_path in (None, "masters-2.ckpt"):
            module = Net(optim.SGD, lr=1e-3, momentum=0.9)
            options = {"precision": precision, "callbacks": [SetsLossScale()], "gradient_clip_val": 0.5}
            trainer = setup.trainer(strategy=strategy(setup, master_weights=True), **options)
            trainer.fit(module, loader(setup, 4), ckpt_path=ckpt_path)
            results += [dict(module.state_dict()), dict(L.load_checkpoint("masters-4.ckpt")["state_dict"])]
        # A weight moves by about 1e-3, which 16 bits alone would round away or get wrong by far more than this.
        torch.testing.assert_close(results[0], master_loop(setup, dtype, scale), rtol=0, atol=2e-5)
        torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@setups(2, strategies=SHARDED, thorough=["zero1-2"])
def test_number_formats(setup):
    run_checks(setup, [mixed_precision] if setup.strategy == "fsdp" else [mixed_precision, master_weights])


class Noisy(Block):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(3), nn.Dropout(0.3)

    def forward(self, x):
        return super().forward(x) + self.dropout(self.norm(x)) / 4


class CountsActivations(Net):
    def build(self):
        self.blocks = nn.Sequential(Noisy(), Noisy(), Noisy())

    def training_step(self, batch, batch_idx):
        self.kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: self.kept.append(tensor.shape) or tensor, lambda x: x
        ):
            return self.loss(batch)


def recomputation(setup):
    modules = []
    for policy in (None, "auto", {Noisy}):
        random.seed(0)  # a rank's stream derives from the state of every generator
        numpy.random.seed(0)
        modules.append(CountsActivations())
        trainer = setup.trainer(strategy=strategy(setup, activation_checkpointing_policy=policy))
        trainer.fit(modules[-1], DataLoader(samples(12 * setup.world), 4))
    plain, *recomputed = modules
    for module in recomputed:
        assert_close(module.state_dict(), plain.state_dict(), 1e-6)
        assert module.blocks[0].norm.num_batches_tracked == 3
        assert len(module.kept) < len(plain.kept) / 4
        assert "forward" not in vars(module.blocks[0])


@setups(1, 2, strategies=DISTRIBUTED, thorough=["zero1-2", "zero2-2"])
def test_recomputing_keeps_less_and_changes_nothing(setup):
    run_checks(setup, [recomputation])


def compile_blocks(module):
    for block in module.blocks:
        block.compile(backend="aot_eager")
    return module


class CallsALayer(Net):
    def forward(self, x):
        return super().forward(x) + self.blocks[0].gate(x)


def compilation(prepare):
    for name in ("zero2", "fsdp"):
        compare(Setup(name, 2), CallsALayer, prepare=prepare)


def test_compiled_blocks():
    run_ranks(2, compilation, compile_blocks)


@pytest.mark.thorough
def test_a_compiled_module():
    run_ranks(2, compilation, partial(torch.compile, backend="aot_eager"))


# The example


def gpt_curves():
    main, curves = runpy.run_path(str(EXAMPLES / "gpt.py"))["main"], []
    for version, name in enumerate(DISTRIBUTED):
        sys.argv = ["gpt.py", "--accelerator=cpu", "--layers=2", "--width=32", "--batch-size=4", "--text=text.txt"]
        sys.argv += ["--max-steps=30", "--dropout=0", f"--strategy={name}"]
        main()
        dist.barrier()
        events = EventAccumulator(f"lightning_logs/version_{version}").Reload()
        curves.append([event.value for tag in ("train_loss", "val_loss") for event in events.Scalars(tag)])
    return curves


@pytest.mark.thorough
def test_the_gpt_has_one_loss_curve_under_every_strategy():
    Path("text.txt").write_text("".join(f"{number} squared is {number**2}.\n" for number in range(150)))
    ddp, *sharded = run_ranks(2, gpt_curves)[0]
    assert len(ddp) == 4 and ddp[2] < ddp[0]
    assert_close(sharded, [ddp] * 3, 1e-4)


class StepsTooEarly(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        first, second = self.blocks(batch).sum(), self.blocks(batch).sum()
        self.manual_backward(first)
        self.optimizers().step()
        self.manual_backward(second)


def step_too_early(setup, precision):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        setup.trainer(precision=precision).fit(StepsTooEarly(), loader(setup))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_backward_pass_after_a_step_of_its_weights_is_refused_as_on_one_device(precision):
    Setup("fsdp", 2).run(step_too_early, precision)
