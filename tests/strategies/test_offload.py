"""Offload: any structure, optimizer and number format gives a plain loop's weights."""

import copy
import os
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn, optim
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies.offloading.tensor import Offloaded
from support.matrix import assert_close
from support.models.offload import ONE, Tied, Twice, disk
from support.sharding import Block, Net, compare, loader, samples


class Frozen(Net):
    def build(self):
        self.blocks[1].requires_grad_(False)

    def before_update(self, step, optimizer):
        self.blocks[1].up.requires_grad_(step >= 2)


class Penalised(Net):
    def loss(self, batch):
        batch = batch.clone().requires_grad_()
        [slope] = torch.autograd.grad(self(batch).sum(), batch, create_graph=True)
        outside = self.blocks[1].encode(batch).mean() + sum(parameter.square().sum() for parameter in self.parameters())
        return slope.square().mean() + 0.1 * outside


class Taught(Net):
    def build(self):
        self.teacher = copy.deepcopy(self.blocks).requires_grad_(False)

    def loss(self, batch):
        for mine, theirs in zip(self.teacher.parameters(), self.blocks.parameters(), strict=True):
            mine.data = 0.5 * mine.data + 0.5 * theirs.data
        return super().loss(batch) + (self.teacher(batch) - self.blocks(batch)).square().mean()


class Assorted(Net):
    def build(self):
        self.scale, self.lstm = nn.Parameter(torch.ones(())), nn.LSTM(3, 3)
        self.table, self.norm = nn.Embedding(4, 3, max_norm=1.0), nn.BatchNorm1d(3)
        self.attention = nn.MultiheadAttention(3, 1)
        self.convolution = nn.Conv2d(3, 3, 2, padding=1).to(memory_format=torch.channels_last)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
        self.stem.weight.register_hook(lambda gradient: gradient * 3)

    def forward(self, x):
        x = self.norm(self.lstm(x)[0] + self.table((x[:, 0] > 0).long()))
        x = self.attention(x, x, x)[0] + self.convolution(x[:, :, None, None]).mean((2, 3))
        return super().forward(self.normed(x)) * self.scale


class Complex(Net):
    def build(self):
        self.poles = nn.Parameter(torch.randn(3, 2) / 4)

    def forward(self, x):  # its backward pass takes the conjugate of a view of the weight
        waves = torch.view_as_complex(self.poles) * torch.fft.fft(x)
        return super().forward(waves.imag + self.stem.weight.clone().t_().unsqueeze_(0)[:, 0])


def matrices_only(parameters):
    return optim.Muon([parameter for parameter in parameters if parameter.dim() == 2], lr=0.01)


STRUCTURES = [Net, Twice, Tied, Frozen, Penalised, Taught, Assorted, Complex]
OPTIMIZERS = {
    "fused": partial(optim.AdamW, lr=0.05, fused=True),
    "foreach": partial(optim.AdamW, lr=0.05, foreach=True, amsgrad=True),
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "muon": matrices_only,
}


@pytest.mark.parametrize("options", [{"resident_blocks": 0}, {"offload_activations": True}], ids=str)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_any_structure_equals_a_plain_loop(structure, options):
    compare(ONE, structure, strategy=disk(**options), clip=0.5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_equal_a_plain_loop_and_keep_their_state_in_the_store(name):
    trainer, _, _ = compare(
        ONE, partial(Net, OPTIMIZERS[name]), strategy=disk(resident_blocks=1), rounds=4, accumulate=2
    )
    kept = [value for state in trainer.optimizers[0].state.values() for value in state.values() if value.dim()]
    assert {type(tensor) for tensor in kept} == {Offloaded}


LBFGS = partial(optim.LBFGS, lr=0.1, max_iter=2)


@pytest.mark.parametrize(
    ("precision", "optimizer"),
    [("bf16-mixed", None), ("bf16-mixed", LBFGS), ("16-mixed", optim.Adam), ("bf16-true", None), ("64-true", LBFGS)],
)
def test_number_formats_give_what_they_give_in_memory(precision, optimizer):
    results, rounds = [], 8 if precision == "16-mixed" else 3  # there the first updates overflow
    for strategy in ("auto", disk(resident_blocks=0)):
        module, ema = Net(optimizer), L.callbacks.EMA(0.5)
        trainer = ONE.trainer(strategy=strategy, precision=precision, callbacks=[ema])
        trainer.fit(module, loader(ONE, rounds), loader(ONE, 1))
        with ema.averaged():
            results.append([copy.deepcopy(module.state_dict()), trainer.callback_metrics["loss"]])
        results[-1].append(module.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_module_comes_back_with_its_own_ordinary_parameters_and_trains_on():
    module = Tied()
    before, module.stem.weight.role = list(module.parameters()), "stem"
    trainer = ONE.trainer(strategy=disk())
    trainer.fit(torch.compile(module, backend="eager"), loader(ONE))
    assert all(type(now) is nn.Parameter and now is then for now, then in zip(module.parameters(), before, strict=True))
    assert vars(module.stem.weight) == {"role": "stem"}
    save_model(module, "weights.safetensors")
    assert os.listdir("a store, with spaces") == []
    assert trainer.validate(module, loader(ONE), verbose=False) == ONE.trainer().validate(
        module, loader(ONE), verbose=False
    )


def test_a_step_between_forward_and_backward_is_refused_as_in_memory():
    class Stale(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            first, second = self.loss(batch), self.loss(batch)
            self.manual_backward(first)
            self.optimizers().step()
            self.manual_backward(second)

    for strategy in ("auto", disk(), disk(offload_activations=True)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            ONE.trainer(strategy=strategy).fit(Stale(), loader(ONE))


class Doing(L.Callback):
    def __init__(self, work):
        self.work = work

    def on_train_batch_end(self, trainer, pl_module, *args):
        self.work(pl_module)


def test_other_libraries_read_and_write_a_weight_through_its_memory():
    def work(module):
        module.stem.weight.data.numpy()[0] = 0.5
        seen.append([torch.from_dlpack(module.stem.weight.detach()).clone(), float(f"{module.stem.bias[0]:.6f}")])
        save_model(module, "weights.safetensors")
        seen.append(copy.deepcopy(load_file("weights.safetensors")))

    seen = []
    for strategy in ("auto", "offload", disk(resident_blocks=0)):
        ONE.trainer(strategy=strategy, callbacks=[Doing(work)]).fit(Tied(), loader(ONE, 2))
    assert_close(seen[4:], seen[:4] * 2)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda module: setattr(torch.ones(3), "data", module.stem.bias.data.clone()), r"other\.data\.copy_"),
        (lambda module: torch.mul(torch.ones(4), 2, out=module.head.bias.data), "other memory"),
        (lambda module: module.share_memory(), "cannot be shared"),
        (lambda module: list(DataLoader(samples(1), num_workers=1, collate_fn=lambda x: module(x[0]))), "num_workers"),
    ],
    ids=["data", "out", "shared", "worker"],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_what_would_crash_or_spoil_the_store_is_an_error(work, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        ONE.trainer(strategy=disk(resident_blocks=0), callbacks=[Doing(work)]).fit(Net(), loader(ONE, 1))


class OwnAverage(L.Callback):
    kept = None

    def on_train_batch_end(self, trainer, pl_module, *args):
        weights = [parameter.detach() for parameter in pl_module.stem.parameters()]
        self.kept = self.kept or [weight.clone() for weight in weights]
        torch._foreach_lerp_(self.kept, weights, 0.5)

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]


def test_copies_of_weights_that_a_callback_keeps_resume_as_ordinary_tensors():
    def fit(strategy, epochs, **options):
        trainer = ONE.trainer(strategy=strategy, callbacks=[average := OwnAverage()], max_epochs=epochs)
        trainer.fit(Net(lambda parameters: optim.SGD(parameters, lr=0.1)), loader(ONE, 1), **options)
        return trainer, average.kept

    fit(disk(), 1)[0].save_checkpoint("first.ckpt")
    assert_close(fit(disk(), 2, ckpt_path="first.ckpt")[1], fit("auto", 2)[1])


# Micro-batches


class Counted(Block):
    def forward(self, x):
        Pieces.sizes.add((len(x), torch.is_grad_enabled()))
        return super().forward(x)


class Pieces(Net):
    sizes = set()

    def build(self):
        self.blocks = nn.Sequential(Counted(), Counted())


def test_micro_batches_equal_whole_batches():
    module, reference, batches = Pieces(), Pieces(), samples(14).split(7)
    reference.by_hand(batches)
    Pieces.sizes.clear()
    ONE.trainer(strategy=disk(micro_batches=3)).fit(module, DataLoader(batches, None))
    assert_close(module.state_dict(), reference.state_dict())
    assert {size for size, trains in Pieces.sizes if trains} == {3, 1}


class Centred(Block):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return super().forward(self.norm(x))


class Remembers(Block):
    def forward(self, x):
        self.size = x.norm()
        return super().forward(x)


class Gated(Block):
    """Until it has been trained, it gives the same in pieces."""

    def __init__(self):
        super().__init__()
        self.opening = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return super().forward(x + self.opening * x.cumsum(0))


@pytest.mark.parametrize(
    ("block", "reason"),
    [(Centred, "changes its result"), (Gated, "changes its result"), (Normed, "keeps"), (Remembers, "keeps")],
)
def test_a_block_that_needs_the_whole_batch_gets_it(block, reason):
    class Whole(Net):
        def build(self):
            self.blocks = nn.Sequential(block(), block())

    with pytest.warns(UserWarning, match=f"{block.__name__} runs on whole batches.*{reason}"):
        compare(ONE, Whole, strategy=disk(micro_batches=2))
