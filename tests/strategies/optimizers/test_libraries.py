"""Every optimizer of pytorch_optimizer and schedulefree, beside a plain loop: in one run, and resumed halfway."""

import copy
import inspect
import warnings

import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn, optim
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup
from support.models.optimizers import switch
from support.ranks import run_ranks
from support.sharding import samples

STEPS, SAVED_AT, WORLD = 6, 3, 2
CLASSES = {
    f"{library.__name__}.{name}": cls
    for library in (pytorch_optimizer, schedulefree)
    for name, cls in vars(library).items()
    if inspect.isclass(cls) and all(hasattr(cls, method) for method in ("step", "zero_grad", "state_dict"))
}
#: These cannot train through `loss.backward()` and `step()` in one process either.
NO_PLAIN_LOOP = {
    "AdaHessian": "differentiates the gradients",
    "SophiaH": "differentiates the gradients",
    "LOMO": "steps inside the backward pass",
    "AdaLOMO": "steps inside the backward pass",
    "GSAM": "runs the backward pass itself",
    "DeMo": "reduces the gradients itself",
    "DistributedMuon": "shares the step among the ranks itself",
    "CPUOffloadOptimizer": "needs a GPU",
    "SafeFP16Optimizer": "runs the backward pass itself",
}
NAMES = [name for name, cls in CLASSES.items() if cls.__name__ not in NO_PLAIN_LOOP]
PARTS = 4


def build(cls, module):
    arguments = inspect.signature(cls).parameters
    first, parameters = next(iter(arguments)), list(module.parameters())
    if first in ("optimizer", "base"):
        return cls(optim.SGD(parameters, lr=0.05, momentum=0.5))
    matrices = [weight for weight in parameters if weight.dim() == 2]
    if "use_muon" in inspect.getsource(cls):
        vectors = [weight for weight in parameters if weight.dim() == 1]
        parameters = [{"params": matrices, "use_muon": True}, {"params": vectors, "use_muon": False}]
    elif cls is pytorch_optimizer.SpectralSphere:
        parameters = matrices
    elif cls is pytorch_optimizer.LoRARite:  # it takes pairs of factors
        parameters = matrices[1:]
    known = {"params": parameters, "model": module, "base_optimizer": optim.SGD, "num_data": 9, "num_iterations": 20}
    options = {"lr": 0.01} if "lr" in arguments or "base_optimizer" in arguments else {}
    return cls(**{name: value for name, value in known.items() if name in arguments}, **options)


def needs_closure(cls):
    closure = inspect.signature(cls.step).parameters.get("closure")
    is_required = closure is not None and closure.default is closure.empty
    return is_required or cls.__name__.endswith(("SAM", "AliG"))


class Small(L.Module):
    automatic_optimization = False

    def __init__(self, cls, saves_to=None):
        super().__init__()
        torch.manual_seed(0)
        self.cls, self.saves_to = cls, saves_to
        self.blocks = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4))
        self.head = nn.Parameter(torch.randn(4, 1))

    def loss(self, batch):
        return (self.blocks(batch) @ self.head - batch.sum(1, keepdim=True).sin()).square().mean()

    def configure_optimizers(self):
        self.optimizer = build(self.cls, self)
        return self.optimizer

    def on_train_start(self):
        switch(self.optimizer, "train")

    def update(self, optimizer, backward):
        @torch.enable_grad()
        def closure():
            optimizer.zero_grad()
            return backward()

        closure()
        optimizer.step(closure) if needs_closure(self.cls) else optimizer.step()

    def training_step(self, batch, batch_idx):
        def backward():
            self.manual_backward(loss := self.loss(batch))
            return self.trainer.strategy.reduce(loss.detach())

        self.update(self.optimizers(), backward)

    def on_train_batch_end(self, *_):
        if self.saves_to and self.global_step == SAVED_AT:
            self.trainer.save_checkpoint(self.saves_to)

    def on_train_end(self):
        switch(self.optimizer, "eval")


def by_hand(cls, resumes):
    """The halves of a batch are summed as two ranks sum them, since some optimizers magnify any rounding."""
    module = Small(cls)
    module.configure_optimizers()
    module.on_train_start()
    for step, batch in enumerate(samples(STEPS * 4).split(4)):
        if resumes and step == SAVED_AT:
            saved, random_state = (
                copy.deepcopy([module.state_dict(), module.optimizer.state_dict()]),
                torch.get_rng_state(),
            )
            module = Small(cls)
            module.load_state_dict(saved[0])
            module.configure_optimizers().load_state_dict(saved[1])
            module.on_train_start()
            torch.set_rng_state(random_state)

        def backward(module=module, batch=batch):
            halves = [module.loss(half) / 2 for half in batch.split(2)]
            for half in halves:
                half.backward()
            return sum(halves).detach()

        module.update(module.optimizer, backward)
    module.on_train_end()
    return module.state_dict()


def compare(setup, name):
    cls, path = CLASSES[name], f"{name}.ckpt"
    for resumes in (False, True):
        L.seed_everything(0, verbose=False)
        expected = by_hand(cls, resumes)
        L.seed_everything(0, verbose=False)
        module = Small(cls, saves_to=None if resumes else path)
        loader = DataLoader(samples(STEPS * 4), 2, generator=torch.Generator())
        setup.trainer().fit(module, loader, ckpt_path=path if resumes else None, weights_only=False)
        if any(not torch.allclose(module.state_dict()[key], value, 1e-5, 1e-7) for key, value in expected.items()):
            return f"{name} differs" + " after a resume" * resumes

    return None


def differences(setup, names):
    warnings.filterwarnings("ignore", ".*keeps its whole state")
    return [difference for name in names if (difference := compare(setup, name))]


def named_before_the_first_step(setup):
    for name in NO_PLAIN_LOOP.keys() - {
        "CPUOffloadOptimizer",
        "GSAM",
        "SafeFP16Optimizer",
    }:  # no run can begin with these
        module = Small(getattr(pytorch_optimizer, name))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            setup.trainer(max_steps=0).fit(module, DataLoader(samples(4), 2))
        named = [text for warning in caught if (text := str(warning.message)).startswith(name)]
        assert named or module.global_rank > 0, name
        assert any("gradient hooks" in text for text in named) == ("LOMO" in name and module.global_rank == 0)


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", ["zero2", "fsdp"])
def test_the_others_are_named(strategy):
    Setup(strategy, WORLD).run(named_before_the_first_step)


@pytest.mark.thorough
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("strategy", ["zero2", "fsdp"])
def test_every_optimizer_is_exact(strategy, part):
    assert run_ranks(WORLD, differences, Setup(strategy, WORLD), NAMES[part::PARTS], timeout=230) == [[], []]
