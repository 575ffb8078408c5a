"""What ZeRO's two stages and full sharding have in common, against plain loops."""

import copy
from functools import partial

import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup, assert_close, setups
from support.models.sharded import Contrasts, Routes, SkipsOnRankZero, TwoOptimizers, larc_resumed_halfway
from support.ranks import run_ranks
from support.sharding import SHARDED, Net, compare, global_batches, held_bytes, loader, refused, run_checks, samples

# Optimizers and schedulers


def muon(parameters):
    return optim.Muon([parameter for parameter in parameters if parameter.dim() == 2], lr=0.01)


def torch_optimizers(setup):
    for options in ({}, {"foreach": True}, {"fused": True}):
        compare(setup, partial(Net, optim.AdamW, lr=0.01, **options), clip=0.5)
    compare(setup, partial(Net, optim.Adam, lr=0.01, amsgrad=True), rounds=4, accumulate=2)
    compare(setup, partial(Net, optim.Adagrad, lr=0.01, initial_accumulator_value=0.1))
    compare(setup, partial(Net, optim.Adafactor))
    compare(setup, partial(Net, muon), tolerance=1e-3)  # it computes in bfloat16


class AddsAGroup(Net):
    def configure_optimizers(self):
        self.later = [*self.blocks[0].parameters(), *self.stem.parameters()]
        return optim.Adam([*self.blocks[1:].parameters(), *self.head.parameters()], lr=0.01)

    def before_update(self, step, optimizer):
        if step == 1:
            optimizer.add_param_group({"params": self.later, "lr": 0.02})


class AddsAGroupOfEarlyReferences(AddsAGroup):
    def build(self):
        self.early = [*self.blocks[0].parameters(), *self.stem.parameters()]

    def before_update(self, step, optimizer):
        self.later = self.early
        super().before_update(step, optimizer)


class FreezesInsideBlocks(Net):
    def build(self):
        self.blocks[0].up.requires_grad_(False)
        self.blocks[2].requires_grad_(False)

    def before_update(self, step, optimizer):
        self.blocks[0].up.requires_grad_(step >= 1)
        self.blocks[1].down.requires_grad_(step != 1)
        self.blocks[2].requires_grad_(step == 2)


class MixesTypes(Net):
    def build(self):
        self.blocks[1].double()
        self.blocks[2].extra = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.turn = nn.Parameter(torch.ones(3, dtype=torch.complex64))

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](self.stem(x)).double()) * self.blocks[2].extra.sum() / 3
        return self.head(self.blocks[2](x.float()) * (self.turn * 1j).imag)


def changing_parameters(setup):
    for cls in (AddsAGroup, AddsAGroupOfEarlyReferences, FreezesInsideBlocks, MixesTypes):
        compare(setup, cls, rounds=4)


class AssignsGradients(Net):
    """Each head is used by one rank alone, which may or may not be its owner."""

    automatic_optimization = False

    def build(self):
        del self.blocks, self.head
        self.first, self.second = nn.Linear(3, 1), nn.Bilinear(3, 3, 1)

    def loss(self, batch):
        x = self.stem(batch)
        heads = [self.first, lambda row: self.second(row, row)][:: -1 if self.options else 1]
        is_first = [self.global_rank == 0] * len(x) if len(x) == 2 else [at < 2 for at in range(len(x))]
        return torch.stack([heads[first](row).square() for first, row in zip(is_first, x, strict=True)]).mean()

    def training_step(self, batch, batch_idx):
        parameters = list(self.parameters())
        gradients = torch.autograd.grad(self.loss(batch), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self.optimizers().step()


class ReworksReducedGradients(Net):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch) * 4)
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad / 4
        self.optimizers().step()


def manual_optimization(setup):
    for cls in (TwoOptimizers, AssignsGradients, partial(AssignsGradients, swaps=True), ReworksReducedGradients):
        compare(setup, cls)


@setups(2, 3, strategies=SHARDED, thorough=["zero1-3", "zero1-2", "zero2-2", "fsdp-2"])
def test_optimizers_equal_a_plain_loop(setup):
    checks = {2: [changing_parameters, manual_optimization], 3: [torch_optimizers, larc_resumed_halfway]}
    run_checks(setup, checks[setup.world])


SCHEDULERS = [
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    lambda optimizer: lr_scheduler.MultiplicativeLR(optimizer, lambda step: 0.9),
    lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
    lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 2]),
    lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 4),
    lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
    lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2),
    lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
    lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 1)], [1]
    ),
    lambda optimizer: optim.swa_utils.SWALR(optimizer, 0.01, anneal_epochs=2),
]


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.scheduler = self.options["scheduler"](optimizer)
        return [optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    def by_hand(self, batches):
        [optimizer], _ = self.configure_optimizers()
        for batch in batches:
            optimizer.zero_grad()
            self.loss(batch).backward()
            optimizer.step()
            self.scheduler.step()


def schedulers(setup):
    for scheduler in SCHEDULERS:
        compare(setup, partial(Scheduled, scheduler=scheduler))


def make_adam():
    return Net(optim.Adam, lr=0.01)


def adam_update(setup, steps, ckpt_path):
    """Updates on the same six samples, however many ranks share them."""
    trainer, module = setup.trainer(max_epochs=steps), make_adam()
    trainer.fit(module, DataLoader(samples(6), 6 // setup.world), ckpt_path=ckpt_path)
    trainer.validate(module, loader(setup), verbose=False)
    trainer.save_checkpoint(path := f"{setup}-{steps}.ckpt")
    saved = L.load_checkpoint(path)
    return dict(saved["state_dict"]), saved["optimizer_states"][0]["state"]


def adam_updates(jobs):
    return [adam_update(*job) for job in jobs]


def test_adam_resumes_on_other_ranks_under_another_strategy():
    reference, expected = make_adam(), []
    optimizer = reference.configure_optimizers()
    for _ in range(2):
        optimizer.zero_grad()
        reference.loss(samples(6)).backward()
        optimizer.step()
        moments = {name: optimizer.state[parameter] for name, parameter in reference.named_parameters()}
        expected.append(copy.deepcopy((dict(reference.state_dict()), moments)))
    saved = run_ranks(2, adam_updates, [(Setup(name, 2), 1, None) for name in SHARDED])
    assert_close(saved, [[expected[0]] * 3] * 2)
    jobs = [(Setup(name, 3), 2, f"{source}-2-1.ckpt") for name, source in zip(SHARDED, SHARDED[::-1], strict=True)]
    jobs.append((Setup("fsdp", 3), 2, "fsdp-2-1.ckpt"))
    assert_close(run_ranks(3, adam_updates, jobs), [[expected[1]] * 4] * 3)
    assert_close(adam_updates([(Setup("auto", 1), 2, f"{name}-2-1.ckpt") for name in SHARDED]), [expected[1]] * 3)


# Ranks that do different things


class SamplesOnRankZero(Net):
    def sample(self, *_):
        if self.global_rank == 0:
            with torch.no_grad():
                self.sampled = self(samples(4))

    on_train_batch_end = on_train_epoch_end = on_train_end = on_validation_end = sample


def ranks_that_differ(setup):
    compare(setup, Routes, rounds=4, accumulate=2, clip=0.5)
    compare(setup, Contrasts)
    compare(setup, SkipsOnRankZero, rounds=4)
    trainer, module, reference = compare(setup, SamplesOnRankZero)
    trainer.validate(module, loader(setup), verbose=False)
    if trainer.is_global_zero:
        assert_close(module.sampled, reference(samples(4)))


def evaluation_alone(setup):
    module, data = Net(), DataLoader(samples(7), 2)
    for name in ("validate", "test"):
        [metrics] = getattr(setup.trainer(), name)(module, data, verbose=False)
        assert_close(metrics["loss"], Net().loss(samples(7)).item())
    assert_close(torch.cat(setup.trainer().predict(module, data)), Net()(samples(7)))
    compare(setup, Net, prepare=lambda module: (setup.trainer().predict(module, data), module)[1])


def module_comes_back_whole(setup):
    module, reference = Net(), Net()
    parameters, types = list(module.parameters()), list(map(type, module.modules()))
    attributes = [set(vars(layer)) for layer in module.blocks.modules()]
    for name in (setup.strategy, "ddp", "fsdp", "zero2"):
        setup.trainer(strategy=name).fit(module, loader(setup))
        reference.by_hand(global_batches(setup))
        assert list(map(id, module.parameters())) == list(map(id, parameters))
        assert list(map(type, module.modules())) == types
        assert [set(vars(layer)) for layer in module.blocks.modules()] == attributes
        assert held_bytes(parameters[:1]) == parameters[0].nbytes
        assert_close(copy.deepcopy(module)(samples(4)), reference(samples(4)))


class ClipsLocally(Net):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)

    def by_hand(self, batches):
        super().by_hand(batches, clip=0.5)


def what_cannot_work(setup):
    refused(setup, Net(optim.SparseAdam), "SparseAdam.*strategy='ddp'")
    if setup.strategy == "zero1":
        compare(setup, ClipsLocally)
    else:
        refused(setup, ClipsLocally(), "clip_grad_norm_.*strategy='zero1'")


@setups(3, strategies=SHARDED, thorough=["zero1-3"])
def test_ranks_may_differ_and_the_module_stays_the_users(setup):
    run_checks(setup, [ranks_that_differ, evaluation_alone, module_comes_back_whole, what_cannot_work])


@setups(2, strategies=["zero2"])
def test_every_scheduler(setup):
    run_checks(setup, [schedulers])


def alone():
    for name in SHARDED:
        compare(Setup(name, 1), make_adam, clip=0.5)


def test_one_process():
    run_ranks(1, alone)
