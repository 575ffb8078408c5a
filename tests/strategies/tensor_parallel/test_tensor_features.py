"""Tensor parallel where it meets the other features, and the user's code. Many cases share one start of the ranks."""

import copy
import random
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import SumMetric

import fulmen as L
from fulmen.strategies import ModelParallelStrategy
from support.matrix import Setup, assert_close, weights
from support.models.tensor_parallel import CLIP, PLAN, Net, loader, plain_loop, sgd
from support.ranks import RankFailure, run_ranks

CASES = []
case = CASES.append


class Mesh:
    def __init__(self, data, sharded):
        self.data, self.sharded = data, sharded

    def strategy(self, **options):
        return ModelParallelStrategy(**{"tensor_parallel_size": 2, "plan": PLAN, "sharded": self.sharded, **options})

    def trainer(self, strategy=None, **options):
        return Setup(strategy or self.strategy(), 2 * self.data).trainer(**{"gradient_clip_val": CLIP, **options})

    def compare(self, make, strategy=None, tolerance=1e-5, **options):
        """Trains `make()` here and in a plain loop."""
        trainer, module = self.trainer(strategy, **options), make()
        trainer.fit(module, loader())
        assert_close(weights(trainer), dict(plain_loop(make(), loader(), self.data)), tolerance)
        return module


@case
def the_module_comes_back_as_it_was(mesh):
    module = Net()
    module.blocks[0].up.weight.requires_grad_(False)
    before, frozen = list(module.parameters()), module.blocks[0].up.weight.clone()
    mesh.trainer().fit(module, loader())
    assert all(new is old and type(new) is nn.Parameter for new, old in zip(module.parameters(), before, strict=True))
    assert torch.equal(module.blocks[0].up.weight, frozen) and not module.blocks[0].up.weight.requires_grad
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    assert module(torch.zeros(1, 3, dtype=torch.long)).isfinite().all()


@case
def torchs_styles_and_a_split_vocabulary(mesh):
    plan = {"blocks.0.up": ColwiseParallel(), "blocks.0.down": RowwiseParallel(), "head": "vocabulary_colwise"}

    class Smoothed(Net):
        def loss(self, batch):
            logits = self(batch[0])[..., 1:, :].float().reshape(-1, 7)
            loss = F.cross_entropy(logits, batch[1][:, 1:].flatten(), ignore_index=3, label_smoothing=0.1)
            assert getattr(logits, "gathered", None) is None
            return loss + 0.01 * logits.logsumexp(-1).square().mean()

    mesh.compare(Smoothed, mesh.strategy(plan=plan | {"embedding": "colwise"}))


@case
def the_meta_device_gives_one_devices_weights(mesh):
    with torch.device("meta"):
        module = Net(seed=None)
    torch.manual_seed(0)
    trainer = mesh.trainer()
    trainer.fit(module, loader())
    assert_close(weights(trainer), dict(plain_loop(Net(), loader(), mesh.data)))


@case
def activation_checkpointing_and_accumulation(mesh):
    trainer = mesh.trainer(mesh.strategy(activation_checkpointing_policy="auto"), accumulate_grad_batches=2)
    trainer.fit(Net(), loader())
    assert_close(weights(trainer), dict(plain_loop(Net(), loader(), 2 * mesh.data)))


@case
def an_activation_in_place(mesh):
    mesh.compare(partial(Net, middle=partial(nn.ReLU, inplace=True)))


@case
def mixed_precision(mesh):
    for precision in "bf16-mixed", "16-mixed", "bf16-true":
        mesh.compare(Net, tolerance=0.05, precision=precision)


@case
def optimizers_with_early_state_and_other_packages(mesh):
    from pytorch_optimizer import AdaBelief

    mesh.compare(partial(Net, optimizer=partial(torch.optim.Adagrad, initial_accumulator_value=0.1, foreach=True)))
    mesh.compare(partial(Net, optimizer=partial(AdaBelief, eps=1e-4)))


@case
def weights_are_whole_in_the_users_code(mesh):
    class Penalised(Net):
        def __init__(self):
            super().__init__()
            self.blocks[0].up.weight.register_hook(lambda gradient: gradient - gradient.mean())

        def loss(self, batch):
            tied = F.linear(self.embedding(batch[0]), self.blocks[1].up.weight).mean()
            return super().loss(batch) + tied + 0.01 * sum(weight.norm() ** 2 for weight in self.parameters())

    mesh.compare(Penalised)


@case
def one_rank_reads_and_writes_alone(mesh):
    def edit(module):
        module.blocks[0].up.weight.data[-1].mul_(0.9)
        module.blocks[1].down.weight.data = module.blocks[1].down.weight.data.flip(1)
        module.head.bias.data.add_(0.1)
        norms.append(torch.stack([weight.norm() for weight in copy.deepcopy(module.blocks).parameters()]).detach())

    class Edits(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.is_global_zero:
                edit(module)

    norms = []
    trainer = mesh.trainer(callbacks=[Edits()])
    trainer.fit(Net(), loader())
    seen, norms, plain = norms, [], Net()
    assert_close(weights(trainer), dict(plain_loop(plain, loader(), mesh.data, after_step=lambda: edit(plain))))
    assert_close(seen, norms if trainer.is_global_zero else [])


@case
def manual_optimization_with_torchs_clipping(mesh):
    class Manual(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            optimizer.zero_grad(set_to_none=False)
            self.manual_backward(self.loss(batch))
            clip(self, optimizer)
            optimizer.step()

    def clip(module, optimizer):
        if mesh.sharded:  # Only its owner has a whole weight's gradient.
            module.clip_gradients(optimizer, CLIP, "norm")
        else:
            nn.utils.clip_grad_norm_(module.parameters(), CLIP)

    mesh.compare(Manual, gradient_clip_val=None)


@case
def peers_draw_alike_whatever_their_seeds(mesh):
    class Draws(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.is_global_zero:
                torch.rand(3), random.random()

    module = Net(seed=random.SystemRandom().randrange(2**31))
    for block in module.blocks:
        block.dropout.p = 0.5
    trainer = mesh.trainer(callbacks=[Draws()])
    trainer.fit(module, DataLoader(loader().dataset, 2, shuffle=True))
    first, *others = trainer.strategy.gather(module.state_dict())
    for other in others:
        assert_close(other, first, 0)


@case
def dropout_on_split_features(mesh):
    make = partial(Net, middle=partial(nn.Dropout, 0.5))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = mesh.trainer(max_steps=1)
        trainer.fit(make(), loader())
    assert any("'on_split_features'" in str(warning.message) for warning in caught) == trainer.is_global_zero
    found = []
    plan = PLAN | {"blocks.*.middle": "on_split_features"}
    for trainer in mesh.trainer(mesh.strategy(plan=plan), global_batch_size=4), None:
        trainer = trainer or mesh.trainer("ddp", global_batch_size=4)
        trainer.fit(make(), loader())
        found.append(weights(trainer))
    assert_close(*found)


@case
def a_layer_with_weights_between_the_split_ones(mesh):
    with pytest.raises(ValueError, match=r"blocks.1.middle.weight is whole.*'on_split_features'"):
        mesh.trainer().fit(Net(middle=nn.PReLU), loader())


@case
def such_a_layer_with_its_style(mesh):
    mesh.compare(partial(Net, middle=nn.PReLU), mesh.strategy(plan=PLAN | {"blocks.*.middle": "on_split_features"}))


@case
def samples_count_once(mesh):
    class Counts(Net):
        def __init__(self):
            super().__init__()
            self.samples = SumMetric()

        def validation_step(self, batch, batch_idx):
            self.samples.update(torch.ones(len(batch[0])))
            self.log("metric", self.samples)
            self.log("sum", float(len(batch[0])), reduce_fx="sum")

    class Writer(L.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            Path(f"predicted-{trainer.global_rank}-{indices[0]}").touch()

    module, data = Counts(), loader(9)
    capture = L.callbacks.SaveActivations("captured", layers=["blocks.1", "head"], stages=["predict"])
    trainer = mesh.trainer(mesh.strategy(plan=PLAN | {"head": "vocabulary_colwise"}), callbacks=[capture, Writer()])
    assert trainer.validate(module, data, verbose=False) == [{"metric": 9, "sum": 9}]
    predictions, right = torch.cat(trainer.predict(module, data)), Counts()(data.dataset.tensors[0]).detach()
    assert_close((predictions, L.callbacks.load_activations("captured")["head"][:]), (right, right))
    assert len(list(Path().glob("predicted-*"))) == len(data)


@case
def ranks_that_use_other_layers_or_have_no_loss(mesh):
    class Moody(Net):
        def loss(self, batch):
            x = self.embedding(batch[0])
            for block in self.blocks[: 1 + int(batch[0][0, 0]) % 2][::-1]:
                x = block(x)
            return F.cross_entropy(self.head(x).flatten(0, 1), batch[1].flatten())

    mesh.compare(Moody)


@case
def a_resume_inside_an_accumulation(mesh):
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 2:
                trainer.save_checkpoint("inside.ckpt")

    options = {"accumulate_grad_batches": 2, "max_epochs": 2}
    make = partial(Net, optimizer=torch.optim.AdamW)
    unbroken = mesh.trainer(callbacks=[Saves()], **options | {"max_epochs": 1})
    unbroken.fit(make(), loader())
    resumed = mesh.trainer(**options | {"max_epochs": 1})
    resumed.fit(make(), loader(), ckpt_path="inside.ckpt")
    assert_close(weights(resumed), weights(unbroken), 0)


@case
def fabric(mesh):
    fabric = L.Fabric(accelerator="cpu", devices=2 * mesh.data, strategy=mesh.strategy())
    fabric.launch()
    module = Net()
    model, optimizer = fabric.setup(module, sgd(module.parameters()))
    for batch in fabric.setup_dataloaders(loader()):
        optimizer.zero_grad()
        fabric.backward(model.loss(batch))
        fabric.clip_gradients(model, optimizer, max_norm=CLIP)
        optimizer.step()
    fabric.save("fabric.ckpt", {"model": model, "optimizer": optimizer})
    right = dict(plain_loop(Net(), loader(), mesh.data))
    assert_close(dict(model.state_dict()), right)
    fabric.load("fabric.ckpt", {"model": model, "optimizer": optimizer})
    fabric.teardown()
    assert_close(dict(module.state_dict()), right)


class ByHand(Net):
    """As Lightning's documentation has it."""

    shards = False

    def configure_model(self):
        if self.device_mesh is None or getattr(self, "is_configured", False):
            return
        self.is_configured = True
        for block in self.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], plan)
            if self.shards:
                fully_shard(block, mesh=self.device_mesh["data_parallel"])


@case
def lightnings_form(mesh):
    for shards, device in [(False, "cpu"), (False, "meta"), (True, "cpu"), (True, "meta")][: 2 if mesh.sharded else 4]:
        with torch.device(device):
            module = ByHand(seed=0 if device == "cpu" else None)
        module.shards, ema = shards, L.callbacks.EMA(0.0)
        torch.manual_seed(0)
        trainer = mesh.trainer(ModelParallelStrategy(mesh.data, 2, sharded=mesh.sharded), callbacks=[ema])
        trainer.fit(module, loader(), loader(5))
        plain = Net()
        assert_close(weights(trainer), dict(plain_loop(plain, loader(), mesh.data)))
        right = plain.loss(loader(5).dataset.tensors).item()
        assert_close(trainer.callback_metrics["val"].item(), right)
        another = mesh.trainer(ModelParallelStrategy(mesh.data, 2, sharded=mesh.sharded))
        assert_close(another.validate(module, loader(5), verbose=False), [{"val": right}])
        trainer.save_checkpoint("by_hand.ckpt")
        resumed = mesh.trainer(ModelParallelStrategy(mesh.data, 2, sharded=mesh.sharded), max_epochs=2)
        module = ByHand()
        module.shards = shards
        resumed.fit(module, loader(), ckpt_path="by_hand.ckpt")
        assert_close(weights(resumed), dict(plain_loop(Net(), loader(), mesh.data, epochs=2)))


@case
def lightnings_form_with_torchs_loss_parallel(mesh):
    class SplitLoss(Net):
        def configure_model(self):
            parallelize_module(self.head, self.device_mesh["tensor_parallel"], ColwiseParallel(use_local_output=False))

        def training_step(self, batch, batch_idx):
            with loss_parallel():
                loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True)
            return loss

        def backward(self, loss):
            with loss_parallel():
                loss.backward()

    mesh.compare(SplitLoss, mesh.strategy(plan=None))


@case
def a_compiled_model(mesh):
    class Compiled(Net):
        def configure_model(self):
            for index, block in enumerate(self.blocks):
                self.blocks[index] = torch.compile(block, backend="aot_eager")

    mesh.compare(Compiled)
    trainer = mesh.trainer(mesh.strategy(plan=PLAN | {"head": "vocabulary_colwise"}))
    trainer.fit(torch.compile(Net(), backend="aot_eager"), loader())
    assert_close(weights(trainer), dict(plain_loop(Net(), loader(), mesh.data)))


@case
def a_large_module_stays_split(mesh):
    def make():
        with torch.device("meta"):
            return Net(width=1200, seed=None)

    torch.manual_seed(0)
    module, trainer = make(), mesh.trainer(max_steps=1)
    trainer.fit(module, loader())
    assert module.blocks[1].up.weight.to_local().numel() <= 1200**2
    assert_close(module.blocks[1].up.weight.clone(), weights(trainer)["blocks.1.up.weight"], 0)
    assert trainer.validate(module, loader(5), verbose=False)[0]["val"] > 0


def run_cases(data, sharded, names):
    for function in CASES:
        if function.__name__ in names:
            try:
                function(Mesh(data, sharded))
            except BaseException as error:
                raise AssertionError(function.__name__) from error


ALL = [function.__name__ for function in CASES]
#: After an error the ranks do not go on.
ALONE = ["a_layer_with_weights_between_the_split_ones"]
SLOW = ["a_large_module_stays_split", "optimizers_with_early_state_and_other_packages", "mixed_precision"]
SLOW += ["a_compiled_model"]
QUICK = [name for name in ALL if name not in ALONE + SLOW]
thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("data", "sharded", "names"),
    [
        pytest.param(1, False, QUICK + ALONE, id="2"),
        pytest.param(1, False, SLOW, id="2-slow", marks=thorough),
        pytest.param(2, False, QUICK + SLOW, id="2x2", marks=thorough),
        pytest.param(2, True, QUICK + SLOW, id="2x2-sharded", marks=thorough),
    ],
)
def test_features(data, sharded, names):
    run_ranks(2 * data, run_cases, data, sharded, names, timeout=280)


def fails(kind):
    mesh = Mesh(1, False)
    trainer, module, data = mesh.trainer(), Net(), loader()
    if kind == "a norm between the split layers":
        module = Net(middle=partial(nn.Softmax, -1))
    elif kind == "a fixed width":
        module = Net(middle=lambda: nn.Sequential(nn.Unflatten(-1, (2, 4)), nn.Flatten(-2)))
    elif kind == "data split by global rank":
        data = DataLoader(data.dataset, 2, sampler=DistributedSampler(data.dataset, 2, trainer.global_rank))
    elif kind == "Adafactor":
        module = Net(optimizer=torch.optim.Adafactor)
    elif kind == "Lamb":
        module = Net(optimizer=__import__("pytorch_optimizer").Lamb)
    elif kind == "a gradient penalty":
        module.loss = lambda batch: torch.autograd.grad(
            Net.loss(module, batch), module.embedding.weight, create_graph=True
        )
    elif kind == "a lone call":
        module.on_train_start = lambda: module(data.dataset.tensors[0]) if trainer.is_global_zero else None
    elif kind == "a capture of split features":
        trainer = mesh.trainer(callbacks=[L.callbacks.SaveActivations("split", layers=["blocks.0.middle"])])
    elif kind == "an odd sequence":
        trainer, data = mesh.trainer(mesh.strategy(plan={"blocks.0": "scatter_sequence"})), loader(length=3)
    try:
        trainer.fit(module, data, loader(4))
    except Exception as error:
        return str(error), trainer.global_step


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("a norm between the split layers", "blocks.0 computes something else when it is split"),
        ("data split by global rank", "have loaded different batches"),
        ("Adafactor", "Adafactor needs whole matrices, but blocks.0.up.weight is split"),
        pytest.param("a fixed width", "Write -1 for the number of heads", marks=thorough),
        pytest.param("a gradient penalty", "create_graph=True passes through a split layer", marks=thorough),
        pytest.param("Lamb", "Lamb needs whole matrices", marks=thorough),
        pytest.param("a lone call", "Only some of the ranks came to a call of a split Linear", marks=thorough),
        pytest.param("a capture of split features", "differs between the ranks that compute", marks=thorough),
        pytest.param("an odd sequence", "cannot split 3 positions", marks=thorough),
    ],
    ids=lambda value: value[:20],
)
def test_what_would_differ_from_one_device_is_an_error(kind, words):
    message, step = run_ranks(2, fails, kind)[0]
    assert words in message
    assert step == 0 or "capture" in kind


def reads_alone_before_a_split_layer():
    class Reads(Net):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 0 and batch_idx == 1:
                self.blocks[0].up.weight.norm()
            return self.loss(batch)

    Mesh(1, False).trainer().fit(Reads(), loader())


@thorough
def test_a_peer_that_waits_in_a_layer_for_one_that_asks_for_a_weight_ends_the_run():
    with pytest.raises(RankFailure, match="Exit codes"):
        run_ranks(2, reads_alone_before_a_split_layer, timeout=60)
