"""A weight means the same under every strategy, wherever it is read or written."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor, distribute_tensor

import fulmen as L
from fulmen.strategies import FSDPStrategy
from support.matrix import Setup, assert_close, setups
from support.models import habits
from support.models.habits import HOOKS, READS, WRITES, Habits, habit_loader
from support.sharding import Block, Net, compare, held_bytes, loader, run_checks, samples

LAYERS = ["blocks.0.inner", "blocks.1.inner", "blocks.2.inner"]


def same_as_by_hand(setup, make, **options):
    data = habit_loader(2 * setup.world)
    reference, module = make().by_hand(data, setup.world, epochs=2), make()
    setup.trainer(max_epochs=2, **options).fit(module, data)
    assert_close(module.state_dict(), reference.state_dict())
    assert [value for *_, value in module.seen] == pytest.approx([value for *_, value in reference.seen], abs=1e-5)
    return module


def writes(setup, places=("forward", "on_train_batch_end")):
    for place in places:
        chosen = [(place, write, LAYERS[index % 3], None) for index, write in enumerate(WRITES)]
        same_as_by_hand(setup, partial(Habits, chosen))


def writes_in_other_places(setup):
    writes(setup, ["step", *HOOKS])
    same_as_by_hand(setup, partial(Habits, [("forward", habits.assigns_data, LAYERS[1], 0)]))


def reads(setup):
    module = same_as_by_hand(setup, partial(Habits, reads=[("step", read) for read in READS]))
    assert module.early[0] is module.blocks[1].inner.weight
    assert {type(parameter) for parameter in module.parameters()} == {nn.Parameter}


def reads_in_hooks(setup):
    same_as_by_hand(setup, partial(Habits, reads=[(HOOKS[index % 6], read) for index, read in enumerate(READS)]))


def reparametrizes(setup):
    changes = [habits.parametrizes, habits.prunes, habits.prunes_for_good]
    chosen = [("on_train_batch_end", change, layer, 1) for change, layer in zip(changes, LAYERS, strict=True)]
    same_as_by_hand(setup, partial(Habits, chosen, reads=[("step", habits.squares)]))


class Communicates(Habits):
    """Then every rank runs its backward pass, also for a loss of weight 0."""

    def training_step(self, batch, batch_idx):
        self.all_gather(batch)
        return super().training_step(batch, batch_idx)


def weightless_batches(setup):
    assert any(batch[0, 0] > 0.5 for batch in habit_loader(2 * setup.world))
    for cls in (Habits, Communicates):
        make = partial(cls, optimizer=partial(optim.AdamW, lr=0.1, weight_decay=0.5), weighs_nothing=True)
        module = same_as_by_hand(setup, make)
        assert_close(module.more[1].state_dict(), make().more[1].state_dict(), 0)


class Binary(nn.Linear):
    """It computes with the signs, and goes on training the real weights."""

    def forward(self, x):
        real = self.weight.data
        self.weight.data = real.sign()
        output = super().forward(x)
        self.weight.data = real
        return output / 3


class DecaysAfterUse(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        self.weight.data = self.weight.data * 0.9
        return output


class ClampsAfterUse(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        self.weight.data.clamp_(-0.3, 0.3)
        return output


class WritesAroundUse(Net):
    def build(self):
        self.blocks = nn.Sequential(*(cls(3, 3) for cls in (Binary, DecaysAfterUse, ClampsAfterUse) * 2))


class KeepsAnAverage(Net):
    """As torch_ema, timm and hand-written code do it, with references from before the run."""

    def build(self):
        self.tracked = list(self.parameters())
        self.shadows = [parameter.detach().clone() for parameter in self.tracked]
        self.losses, self.views = [], None

    @torch.no_grad()
    def before_update(self, step, optimizer):
        self.views = self.views or self.blocks.state_dict()
        for shadow, parameter in zip(self.shadows, self.tracked, strict=True):
            shadow.sub_((shadow - parameter) / 2)
        live = [parameter.data for parameter in self.tracked]
        for shadow, parameter in zip(self.shadows, self.tracked, strict=True):
            parameter.data = shadow
        self.losses.append(self.loss(samples(2)).item())
        for values, parameter in zip(live, self.tracked, strict=True):
            parameter.data = values


def around_uses(setup):
    compare(setup, WritesAroundUse)
    if setup.strategy != "disk":  # offload separates tensors that share memory
        _, module, reference = compare(setup, KeepsAnAverage)
        assert module.losses == pytest.approx(reference.losses)
        assert_close(module.shadows, reference.shadows)


@setups(1, 2, 3, thorough=["auto-1", "zero1-2", "zero2-3", "fsdp-3"])
def test_weights_are_read_and_written_as_on_one_device(setup):
    run_checks(setup, [writes, reads, reads_in_hooks, reparametrizes, weightless_batches, around_uses])


@pytest.mark.thorough
@setups(1, 2)
def test_weights_are_written_in_any_hook(setup):
    run_checks(setup, [writes_in_other_places])


# What only full sharding could get wrong


class OneRankAlone(Net):
    """Rank 0 is one request ahead of the others, which must not make a write count twice."""

    @torch.no_grad()
    def before_update(self, step, optimizer):
        if self.global_rank == 0:
            self.norms = [parameter.norm().item() for parameter in self.parameters()]
            self.blocks[1].up.weight.neg_()
        for parameter in self.blocks[::2].parameters():
            parameter.mul_(0.9)


class HoldsViews(Net):
    def build(self):
        self.views, self.sums = None, []

    def before_update(self, step, optimizer):
        self.views = self.views or [self.blocks[0].up.weight.data[1:], self.blocks[1].state_dict()["up.weight"]]
        self.sums.append(sum(view.sum().item() for view in self.views))
        self.views[0].mul_(0.9)


class ReworksGradients(Net):
    def build(self):
        self.norms = []

    def on_before_optimizer_step(self, optimizer):
        first, second, third = (block.up.weight for block in self.blocks)
        self.norms.append(first.grad.norm().item())
        first.grad[1:] *= 2
        second.grad = second.grad.flip(0)
        third.grad.zero_()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.zero_grad = partial(optimizer.zero_grad, set_to_none=False)
        return optimizer

    def by_hand(self, batches):
        optimizer = self.configure_optimizers()
        for batch in batches:
            optimizer.zero_grad()
            self.loss(batch).backward()
            self.on_before_optimizer_step(optimizer)
            optimizer.step()


class SetsGradients(Net):
    def build(self):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        parameters = list(self.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(self.loss(batch), parameters), strict=True):
            parameter.grad = gradient
        self.optimizers().step()


def fetches_and_merges(setup):
    for make, record in ((OneRankAlone, "norms"), (HoldsViews, "sums"), (ReworksGradients, "norms")):
        trainer, module, reference = compare(setup, make)
        if trainer.is_global_zero:
            assert getattr(module, record) == pytest.approx(getattr(reference, record), abs=1e-5)
    compare(setup, SetsGradients)


class CountsCopies(Net):
    def on_train_batch_end(self, *_):
        touched = self.trainer.strategy._between_runs.copies.touched
        self.most = 0
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.mul_(1 + 0 * parameter.norm())
                self.most = max(self.most, len(touched))
        state = self.to(self.device).state_dict()
        self.load_state_dict(state)
        self.most = max(self.most, len(touched))
        self.held = held_bytes(self.blocks.parameters())


class Renormalises(Net):
    def build(self):
        self.tables = nn.ModuleList(nn.Embedding(9, 3, max_norm=0.5) for _ in range(2))

    def forward(self, x):
        rows = (x[:, 0] * 4).abs().long().clamp(max=8)
        return super().forward(x + self.tables[0](rows) * self.tables[1](8 - rows))


class FromItsBatch(Block):
    def forward(self, x):
        self.shifts.data.copy_(x[:2])
        return super().forward(x)


class Disagrees(Net):
    def build(self):
        self.blocks = nn.Sequential(FromItsBatch(), FromItsBatch())


class Reshapes(Net):
    def before_update(self, step, optimizer):
        self.blocks[0].shifts.data = torch.zeros(4, 3)


class ExpectsDTensors(Net):
    def on_train_batch_end(self, *_):
        weight = self.blocks[0].up.weight
        assert isinstance(weight, DTensor)
        assert len(weight.to_local()) == len(weight.data.to_local()) == [3, 2][self.global_rank]
        weight.data.copy_(distribute_tensor(weight.detach().clone(), weight.device_mesh, weight.placements))
        self.log("norm", weight.norm())
        path = f"{self.global_rank}.pt"
        torch.save([weight.data, weight.norm(), copy.deepcopy(weight.detach())], path)
        assert [vars(tensor) for tensor in torch.load(path)] == [{}] * 3
        self.last = weight.detach().full_tensor(), weight.norm().full_tensor().detach(), f"{weight.sum():.2f}"


def keeps_memory_and_says_what_differs(setup):
    _, module, reference = compare(setup, ExpectsDTensors)
    weight = reference.blocks[0].up.weight
    assert_close(module.last[:2], (weight, weight.norm()))
    assert module.last[2] == f"{weight.sum():.2f}"
    _, module, _ = compare(setup, CountsCopies)
    assert module.most == 1
    assert module.held < 0.75 * held_bytes(Net().blocks.parameters())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare(setup, Renormalises)
        assert not [warning for warning in caught if "different values" in str(warning.message)]
        (trainer := setup.trainer()).fit(Disagrees(), loader(setup, 1))
    if trainer.is_global_zero:
        assert any("different values to blocks.0.shifts" in str(warning.message) for warning in caught)
    with pytest.raises(ValueError, match=r"blocks\.0\.shifts is sharded as \[2, 3\].*strategy='zero2'"):
        setup.trainer().fit(Reshapes(), loader(setup, 1))


def test_split_weights_are_fetched_and_merged():
    run_checks(Setup("fsdp", 2), [fetches_and_merges, keeps_memory_and_says_what_differs])


def other_settings(setup):
    for options in (
        {"sharding_strategy": "SHARD_GRAD_OP"},
        {"auto_wrap_policy": {habits.Block, nn.Linear}},
        {"device_mesh": (2, 2)},
        {"cpu_offload": True},
    ):
        chosen = [("forward", write, LAYERS[index % 3], None) for index, write in enumerate(WRITES)]
        make = partial(Habits, chosen, [("step", read) for read in READS])
        same_as_by_hand(setup, make, strategy=FSDPStrategy(**options))
        compare(setup, OneRankAlone, strategy=FSDPStrategy(**options | {"auto_wrap_policy": {Block}}))


@pytest.mark.thorough
def test_every_form_of_full_sharding():
    run_checks(Setup("fsdp", 4), [other_settings])


class Compiled(Habits):
    def configure_model(self):
        for block in self.blocks:
            block.compile(backend="aot_eager")


def compiled(setup):
    chosen = [("forward", habits.clamps_data, LAYERS[0], None), ("forward", habits.shrinks_in_place, LAYERS[1], None)]
    reads = [("step", habits.norm), ("step", habits.teacher)]
    same_as_by_hand(setup, partial(Compiled, chosen, reads))
    data = habit_loader(2 * setup.world)
    reference, module = Habits(chosen, reads).by_hand(data, setup.world, epochs=1), Habits(chosen, reads)
    setup.trainer().fit(torch.compile(module, backend="aot_eager"), data)
    assert_close(module.state_dict(), reference.state_dict())


@pytest.mark.thorough
def test_compiled_code_reads_and_writes_split_weights():
    run_checks(Setup("fsdp", 2), [compiled])


# One rank alone


class SamplesAlone(Net):
    def on_train_end(self):
        with self.trainer.callbacks[0].averaged():
            if self.global_rank == 0:
                self.sample = self(samples(2)).detach()


class EntersAlone(Net):
    def on_train_end(self):
        if self.global_rank == 0:
            with self.trainer.callbacks[0].averaged():
                self.sample = self(samples(2)).detach()


def averaged_sample(setup, make):
    expected, average = Net(), Net()
    optimizer = expected.configure_optimizers()
    for batch in samples(6 * setup.world).split(2 * setup.world):
        optimizer.zero_grad()
        expected.loss(batch).backward()
        optimizer.step()
        for shadow, parameter in zip(average.parameters(), expected.parameters(), strict=True):
            shadow.data.lerp_(parameter.data, 0.5)
    trainer, module, _ = compare(setup, make, callbacks=[L.callbacks.EMA(0.5)])
    if trainer.is_global_zero:
        assert_close(module.sample, average(samples(2)))


def samples_alone(setup):
    averaged_sample(setup, SamplesAlone)
    if setup.strategy == "ddp":
        averaged_sample(setup, EntersAlone)
    else:
        with pytest.raises((ValueError, RuntimeError), match=r"Write `with ema\.averaged\(\):` for every rank"):
            averaged_sample(setup, EntersAlone)


@setups(2, thorough=["zero1-2"])
def test_rank_zero_samples_from_the_average(setup):
    run_checks(setup, [samples_alone])


def enters_alone_after_the_run(setup):
    ema = L.callbacks.EMA()
    trainer, _, _ = compare(setup, Net, callbacks=[ema])
    if trainer.is_global_zero:
        with pytest.raises(ValueError, match=r"Write `with ema\.averaged\(\):` for every rank"), ema.averaged():
            pass


def test_rank_zero_alone_is_told_what_to_write_when_the_others_have_ended():
    Setup("zero2", 2).run(enters_alone_after_the_run)


class StaysSharded(Net):
    def configure_model(self):
        if len(self.blocks) == 3:
            self.wide = nn.ModuleList(nn.Linear(1500, 1500) for _ in range(2))
            self.blocks.append(Block())


def uses_the_module_alone(setup):
    module, trainer = StaysSharded(), setup.trainer()
    trainer.fit(module, loader(setup, 1))
    assert held_bytes(module.wide.parameters()) < 0.6 * 2 * 4 * 1500**2
    trainer.save_checkpoint("all.ckpt")
    saved = L.load_checkpoint("all.ckpt")["state_dict"]
    if trainer.is_global_zero:
        torch.save(module.state_dict(), "alone.pt")
        assert_close(dict(torch.load("alone.pt")), dict(saved), 0)
    torch.distributed.barrier()
    trainer.validate(module, loader(setup, 1), verbose=False)
    if trainer.is_global_zero:  # the other rank is about to end
        plain = copy.deepcopy(module.blocks)
        assert_close(plain.state_dict(), {name: saved[f"blocks.{name}"] for name in plain.state_dict()}, 0)
        assert_close(module.blocks(samples(2)), plain(samples(2)), 0)


def test_rank_zero_alone_uses_a_module_that_stays_sharded():
    Setup("fsdp", 2).run(uses_the_module_alone)
