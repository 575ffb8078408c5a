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
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import SumMetric

import fulmen as L
from fulmen.utilities import grad_norm
from support.matrix import assert_close, weights
from support.models.tensor_parallel import CLIP, PLAN, Mesh, Net, loader, plain_loop, sgd
from support.ranks import RankFailure, run_ranks

CASES = []
case = CASES.append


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
def one_rank_exports_the_weights(mesh):
    from safetensors.torch import load_file, save_file

    class Exports(Net):
        def on_train_end(self):
            if self.global_rank == 0:
                assert len({weight.data_ptr() for weight in self.parameters()}) == len(list(self.parameters()))
                save_file(self.state_dict(), "exported")

    module, trainer = Exports(), mesh.trainer(max_steps=1)
    trainer.fit(module, loader())
    assert_close(load_file("exported"), dict(module.state_dict()), 0)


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
            outside.update(torch.ones(len(batch[0])))
            self.log("metric", self.samples)
            self.log("sum", float(len(batch[0])), reduce_fx="sum")

        def on_validation_end(self):
            assert outside.compute() == 9

    class Writer(L.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            Path(f"predicted-{trainer.global_rank}-{indices[0]}").touch()

    module, data, outside = Counts(), loader(9), SumMetric()
    capture = L.callbacks.SaveActivations("captured", layers=["blocks.1", "head"], stages=["predict"])
    trainer = mesh.trainer(mesh.strategy(plan=PLAN | {"head": "vocabulary_colwise"}), callbacks=[capture, Writer()])
    assert trainer.validate(module, data, verbose=False) == [{"metric": 9, "sum": 9}]
    predictions, right = torch.cat(trainer.predict(module, data)), Counts()(data.dataset.tensors[0]).detach()
    assert_close((predictions, L.callbacks.load_activations("captured")["head"][:]), (right, right))
    assert len(list(Path().glob("predicted-*"))) == len(data)


@case
def what_one_rank_logs_reaches_its_peers(mesh):
    class Scores(Net):
        def __init__(self):
            super().__init__()
            self.samples = SumMetric()

        def on_validation_epoch_end(self):
            if self.global_rank == 0:
                self.samples.update(3.0)
                self.log("samples", self.samples)
                self.log("score", float(self.current_epoch))
            self.log("rank", float(self.global_rank % 2))

        def configure_optimizers(self):
            optimizer = sgd(self.parameters())
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "score"}}

    trainer = mesh.trainer(max_epochs=4, callbacks=[L.callbacks.EarlyStopping("score", patience=1)])
    trainer.fit(Scores(), loader(4), loader(2))
    assert [float(trainer.callback_metrics[name]) for name in ("samples", "score", "rank")] == [3, 1, 0]
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)


@case
def gradient_norms_are_those_of_whole_weights(mesh):
    class Measures(Net):
        def on_before_optimizer_step(self, optimizer):
            self.norms = grad_norm(self, 2)

    module, plain = Measures(), Net()
    mesh.trainer(max_steps=1).fit(module, loader())
    plain.loss(loader().dataset[: 2 * mesh.data]).backward()
    assert_close(module.norms, grad_norm(plain, 2))


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _context, tensor: 2 * tensor)


@case
def split_logits_take_writes_and_the_users_functions(mesh):
    class Writes(Net):
        def loss(self, batch):
            logits = self(batch[0])
            rows, before, doubled = logits.view(-1, 7), logits.clone(), Doubled.apply(self(batch[0]))
            logits[:, 0].mul_(0.5)
            logits[..., 6] = -3.0
            return sum(F.cross_entropy(found.view(-1, 7), batch[1].flatten()) for found in (rows, before, doubled))

    mesh.compare(Writes, mesh.strategy(plan=PLAN | {"head": "vocabulary_colwise"}))


class Flat(Net):
    """Its own `forward` holds the pair, logs and counts."""

    def __init__(self, middle=None):
        super().__init__(middle=middle)
        self.up, self.middle, self.down = self.blocks[0].up, self.blocks[0].middle, self.blocks[0].down
        self.calls = torch.zeros(())
        del self.blocks

    def forward(self, tokens):
        self.calls += 1
        if self._trainer is not None:
            self.log("calls", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        return self.head(self.down(self.middle(self.up(self.embedding(tokens)))))


FLAT_PLAN = {"up": "colwise", "down": "rowwise"}


@case
def the_check_of_the_plan_leaves_no_trace(mesh):
    trainer, module = mesh.trainer(mesh.strategy(plan=FLAT_PLAN), max_steps=2), Flat()
    trainer.fit(module, loader(4 * mesh.data))
    assert (module.calls, trainer.callback_metrics["calls"]) == (2, 2 * mesh.data)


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


@case
def a_compiled_model(mesh):
    class Compiled(Net):
        def configure_model(self):
            for index, block in enumerate(self.blocks):
                self.blocks[index] = torch.compile(block, backend="aot_eager")

    mesh.compare(Compiled)
    if mesh.sharded:  # There torch's compiler may confuse an unevenly split layer with another, and raises.
        return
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
    elif kind == "a norm in the module's own forward":
        trainer, module = mesh.trainer(mesh.strategy(plan=FLAT_PLAN)), Flat(partial(nn.Softmax, -1))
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
    elif kind == "a weight in a Function":
        module.loss = lambda batch: Net.loss(module, batch) + Doubled.apply(module.blocks[0].up.weight).sum()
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
        pytest.param("a norm in the module's own forward", "Flat computes something else", marks=thorough),
        ("data split by global rank", "have loaded different batches"),
        ("Adafactor", "Adafactor needs whole matrices, but blocks.0.up.weight is split"),
        pytest.param("a fixed width", "Write -1 for the number of heads", marks=thorough),
        pytest.param("a gradient penalty", "create_graph=True passes through a split layer", marks=thorough),
        ("a weight in a Function", "blocks.0.up.weight is split, and was given to an autograd Function"),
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


def loads_by_global_rank(in_fabric):
    mesh, data = Mesh(1, False), loader().dataset
    with pytest.raises(ValueError, match="have loaded different batches"):
        if in_fabric:
            fabric = L.Fabric(accelerator="cpu", devices=2, strategy=mesh.strategy())
            fabric.setup(Net())(data[fabric.global_rank][0])
        else:
            trainer = mesh.trainer()
            trainer.fit(Net(), loader(), DataLoader(data, 2, sampler=DistributedSampler(data, 2, trainer.global_rank)))


@pytest.mark.parametrize("in_fabric", [True, pytest.param(False, marks=thorough)])
def test_other_batches_are_noticed_in_fabric_and_in_a_late_validation(in_fabric):
    run_ranks(2, loads_by_global_rank, in_fabric)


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
