"""Writes to weights that are whole on every rank, beside a plain loop, and the warnings when the copies must differ."""

import random
import warnings
from contextlib import contextmanager
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies.engine.replicas import repeats
from support.matrix import Setup, assert_close, setups
from support.ranks import run_ranks
from support.sharding import BATCH, run_checks, samples

ROUNDS, EPOCHS = 3, 2
#: A step after the first updates, in which all values are compared anyway.
LATE = 4


class Net(L.Module):
    """`writes` maps a hook's name, or "forward", to a function of the module. Full sharding splits only `blocks`."""

    def __init__(self, writes=(), rows=12, max_norm=None):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(rows, 3, max_norm=max_norm)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2)))
        self.stem, self.head = nn.Linear(3, 3), nn.Linear(3, 1)
        self.writes, self.rank, self.step, self.batch, self.optimizer = dict(writes), 0, 0, None, None
        for hook in self.writes.keys() - {"forward"}:
            setattr(self, hook, self.as_hook(hook))

    def as_hook(self, name):
        if name == "optimizer_step":
            return lambda _, __, optimizer, closure: (optimizer.step(closure), self.write(name))
        return lambda *_: self.write(name)

    def write(self, place):
        if isinstance(self._trainer, L.Trainer):
            self.rank, self.step = self.global_rank, self.global_step
        if place in self.writes:
            with torch.no_grad():
                self.writes[place](self)

    def forward(self, batch):
        self.batch = batch
        self.write("forward")
        tokens = (batch[:, 0].abs() * 1000).long() % 12
        return self.head(self.blocks(self.stem(batch) + self.embedding(tokens)))

    def loss(self, batch):
        return (self(batch) - batch.sum(1, keepdim=True).sin()).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def configure_optimizers(self):
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=0.1)
        return self.optimizer

    def by_hand(self, batches, validation=()):
        optimizer = self.configure_optimizers()
        self.write("on_fit_start")
        self.write("on_train_start")
        for _ in range(EPOCHS):
            self.write("on_train_epoch_start")
            for batch in batches:
                self.write("on_train_batch_start")
                optimizer.zero_grad()
                self.loss(batch).backward()
                self.write("on_after_backward")
                self.write("on_before_optimizer_step")
                optimizer.step()
                self.write("optimizer_step")
                self.step += 1
                self.write("on_train_batch_end")
            for batch in validation:
                self.loss(batch)
            self.write("on_train_epoch_end")
        self.write("on_train_end")
        return self


class Manual(Net):
    def __init__(self, *args, is_bare=False, **options):
        super().__init__(*args, **options)
        self.automatic_optimization, self.is_bare = False, is_bare

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizer if self.is_bare else self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


def data(setup, missing=0):
    return samples((ROUNDS * setup.world - missing) * BATCH)


def loader(rows):
    return DataLoader(rows, BATCH, generator=torch.Generator())  # It draws nothing from the stream that hooks use.


@contextmanager
def told(setup, *phrases):
    """Inside, rank 0 gets a warning with all `phrases`; without any, it gets none about weights."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught]
    if not phrases:
        assert [message for message in messages if "ranks" in message or "exact" in message] == []
    elif setup.world == 1 or torch.distributed.get_rank() == 0:
        assert any(all(phrase in message for phrase in phrases) for message in messages), messages


def assert_equal_on_all_ranks(strategy, module):
    for state in strategy.gather({name: value.clone() for name, value in module.state_dict().items()}):
        assert_close(state, dict(module.state_dict()), 0)


def compare(setup, make, missing=0, validation=None, accumulate=1):
    rows = data(setup, missing)
    passes = [] if validation is None else [validation]
    reference = make().by_hand(rows.split(BATCH * setup.world * accumulate), passes)
    module, trainer = make(), setup.trainer(max_epochs=EPOCHS, accumulate_grad_batches=accumulate)
    with told(setup):
        trainer.fit(module, loader(rows), *map(loader, passes))
    assert_close(module.state_dict(), reference.state_dict())
    assert_equal_on_all_ranks(trainer.strategy, module)


def fit(setup, module, *phrases, **options):
    trainer = setup.trainer(max_epochs=EPOCHS, **options)
    with told(setup, *phrases):
        trainer.fit(module, loader(data(setup)))
    return trainer


# Writes


def reset(module):
    module.head.reset_parameters()


def clamp(module):
    module.stem.weight.data.clamp_(-0.2, 0.2)


def assign(module):
    module.stem.weight.data = module.stem.weight.data.clamp(-0.2, 0.2)


def halve_on_first_rank(module):
    if module.rank == 0:
        for parameter in (*module.stem.parameters(), *module.head.parameters()):
            parameter.data.mul_(0.5)


def redraw_through_data(module):
    for parameter in (*module.stem.parameters(), *module.head.parameters()):
        parameter.data.normal_(std=0.3)


def at_step(step, write):
    return lambda module: write(module) if module.step == step else None


def replace_head(module):
    module.head = nn.Linear(3, 1)
    module.optimizer.add_param_group({"params": list(module.head.parameters())})


def prune_at_random(module):
    with torch.enable_grad():
        prune.random_unstructured(module.stem, "weight", 0.3)


def parametrize(module):
    parametrizations.spectral_norm(module.stem)
    parametrizations.orthogonal(module.head)


def check_reset_clamp_and_max_norm(setup):
    compare(setup, partial(Net, {"on_train_start": reset, "forward": clamp}))
    compare(setup, partial(Net, {"on_train_epoch_start": reset}, max_norm=0.5))


def check_drawn_in_rare_hooks(setup):
    compare(setup, partial(Net, {"on_fit_start": reset, "on_train_epoch_end": halve_on_first_rank}))
    compare(setup, partial(Net, {"on_train_end": redraw_through_data}))


def check_first_written_late_in_batch_hooks(setup):
    for hook in ("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"):
        for write in (redraw_through_data, halve_on_first_rank):
            compare(setup, partial(Net, {hook: at_step(LATE, write)}))


def check_layers_added_by_hooks(setup):
    compare(setup, partial(Net, {"on_train_epoch_start": replace_head}))
    compare(setup, partial(Net, {"on_train_epoch_start": prune_at_random}))
    compare(setup, partial(Net, {"on_train_batch_start": at_step(LATE, parametrize)}))


def check_max_norm(setup):
    renormalised = partial(Net, max_norm=0.5)
    compare(setup, renormalised, missing=setup.world > 1, validation=samples(40)[33:])
    compare(setup, partial(renormalised, rows=6000))  # Its changes are found by row.
    compare(setup, partial(Manual, max_norm=0.5))


def check_further_variants(setup):
    def with_odd_tensors():
        module = Net({"on_train_batch_end": at_step(LATE, lambda module: module.borrowed.data.normal_())})
        module.empty = nn.Parameter(torch.empty(0, 3))
        module.borrowed = nn.Parameter(torch.from_numpy(numpy.ones(3, "f")))  # Its memory shows no writes.
        return module

    compare(setup, with_odd_tensors)
    compare(setup, partial(Net, {"on_after_backward": redraw_through_data}))
    compare(setup, partial(Net, {"optimizer_step": at_step(LATE, redraw_through_data)}))
    compare(setup, partial(Net, {"on_train_batch_end": clamp, "forward": assign}, max_norm=0.5))
    compare(setup, partial(Net, max_norm=0.5), accumulate=2)
    compare(setup, partial(Manual, max_norm=0.5, is_bare=True))
    compare(setup, partial(Manual, {"on_before_optimizer_step": at_step(LATE, reset)}))


WRITES = [
    check_drawn_in_rare_hooks,
    check_first_written_late_in_batch_hooks,
    check_layers_added_by_hooks,
    check_max_norm,
]


@setups(1, 2, thorough=["zero1-2", "auto-1"])
def test_common_writes_take_effect_as_in_a_plain_loop(setup):
    run_checks(setup, [check_reset_clamp_and_max_norm])


@setups(1, 2, 3, thorough=["auto-1", "zero1-2", "fsdp-2", "zero2-3", "fsdp-3"])
def test_writes_of_every_kind_take_effect_as_in_a_plain_loop(setup):
    run_checks(setup, WRITES)


@pytest.mark.thorough
@setups(1, 2, strategies=["offload", "disk", "ddp", "zero2", "fsdp", "zero2_offload", "fsdp_offload"])
def test_further_writes_and_strategies(setup):
    run_checks(setup, [*WRITES, check_further_variants])


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_a_parametrization_under_a_distributed_strategy_on_one_process(strategy):
    run_ranks(1, check_layers_added_by_hooks, Setup(strategy, 1))


# What cannot be exact is told


def initialise_from_batch(module):
    module.stem.bias.data.copy_(-module.batch.mean(0))


def check_first_batch_initialisation(setup):
    module = Net({"forward": at_step(0, initialise_from_batch)})
    trainer = fit(setup, module, "stem.bias", "steps wrote different values", "all_gather")
    assert_equal_on_all_ranks(trainer.strategy, module)


def check_late_write_from_batch(setup):
    """Under ZeRO the owner's copy would replace the others without a trace."""
    fit(setup, Net({"forward": at_step(LATE, initialise_from_batch)}), "stem.bias", "differ")
    for step in (0, LATE):  # The other rank has computed with the old values.
        fit(setup, Net({"forward": at_step(step, halve_on_first_rank)}), "stem.bias", "differ")


def check_values_of_each_rank(setup):
    module = Net({"on_train_end": lambda module: module.head.bias.data.fill_(module.rank + 1)})
    fit(setup, module, "head.bias", "persistent=False")
    assert module.head.bias.item() == 1

    module = Net({"on_train_end": lambda module: module.rank == 1 and module.head.bias.data.fill_(5)})
    fit(setup, module, "head.bias", "rank 0 alone")
    assert module.head.bias.item() == 5


def check_frozen_values_stay_with_their_rank(setup):
    module = Net({"on_train_start": lambda module: module.offset.data.fill_(module.rank)})
    module.offset = nn.Parameter(torch.zeros(()), requires_grad=False)
    module.configure_optimizers = lambda: torch.optim.SGD(module.head.parameters(), lr=0.1)
    trainer = fit(setup, module, "copies of offset differ")
    assert module.offset.item() == trainer.global_rank


def check_rows_that_another_rank_renormalises(setup):
    tied = Net(max_norm=0.5)
    tied.unused = nn.Linear(3, 12)
    tied.unused.weight = tied.embedding.weight
    fit(setup, tied, "embedding.weight", "max_norm")

    penalised = Net(max_norm=0.5)
    penalised.training_step = lambda batch, _: penalised.loss(batch) + penalised.embedding.weight.square().sum()
    fit(setup, penalised, "embedding.weight", "differs from that of one device")


def check_pruning_on_one_rank_is_refused(setup):
    module = Net({"on_train_start": lambda module: module.rank == 0 and prune_at_random(module)})
    with pytest.raises(ValueError, match=r"Only some ranks have stem.weight_mask.* on every rank"):
        setup.trainer().fit(module, loader(data(setup)))


def check_steady_writes_on_an_accelerator(setup):
    """There, a write that has been equal for some updates is only summed up."""
    repeats.DEVICES_WITHOUT_WAIT.clear()

    def clamp_and_deviate(module):
        clamp(module)
        if module.step == LATE:
            module.stem.weight.data.add_(module.rank)

    compare(setup, partial(Net, {"forward": clamp, "on_train_batch_end": at_step(LATE, reset)}, max_norm=0.5))
    assert exchanges_in_last_step(setup, Net({"forward": clamp})) == exchanges_in_last_step(setup, Net())
    fit(setup, Net({"forward": clamp_and_deviate}), "stem.weight", "copies of")
    repeats.DEVICES_WITHOUT_WAIT.add("cpu")


def exchanges_in_last_step(setup, module, **options):
    counts = []

    def training_step(batch, batch_idx):
        counts.append(module.trainer.strategy.mesh.data.connections.gather_count)
        return module.loss(batch)

    module.training_step = training_step
    fit(setup, module, **options)
    return counts[-1] - counts[-2]


def check_exchanges_of_a_step(setup):
    assert exchanges_in_last_step(setup, Net()) == 1
    assert exchanges_in_last_step(setup, Net({"on_train_epoch_start": reset}), callbacks=[L.callbacks.EMA()]) == 1
    if setup.strategy != "fsdp":  # Its blocks need exchanges of their own.
        assert exchanges_in_last_step(setup, Net({"on_train_batch_end": lambda _: None})) == 2
        inside_update = exchanges_in_last_step(setup, Net({"on_before_optimizer_step": lambda _: None}))
        assert inside_update == (4 if setup.strategy == "ddp" else 5)


def check_random_streams_stay_apart(setup):
    """The same draws follow, whether or not the hook's own draws go into a weight."""

    def draw_into_weight(module):
        module.head.bias.copy_(torch.tensor(random.random() + numpy.random.rand()))

    def note(_):
        draws.append((random.random(), numpy.random.rand(), torch.rand(()).item()))

    draws = []
    for first in (draw_into_weight, lambda _: random.random() + numpy.random.rand()):
        L.seed_everything(0, verbose=False)
        trainer = fit(setup, Net({"on_train_start": first, "on_train_end": note}))
    assert draws[0] == draws[1]
    assert len(set(trainer.strategy.gather(draws[0]))) == setup.world


@setups(2, strategies=["ddp", "zero1", "zero2", "fsdp"], thorough=["zero1-2", "fsdp-2"])
def test_what_cannot_be_exact_is_told_by_name(setup):
    checks = [
        check_first_batch_initialisation,
        check_late_write_from_batch,
        check_values_of_each_rank,
        check_frozen_values_stay_with_their_rank,
        check_rows_that_another_rank_renormalises,
        check_steady_writes_on_an_accelerator,
        check_exchanges_of_a_step,
        check_random_streams_stay_apart,
        check_pruning_on_one_rank_is_refused,
    ]
    run_checks(setup, checks)


def check_drift_is_told_at_each_point(setup):
    def drifting():
        return Net({"on_before_optimizer_step": lambda module: module.head.bias.grad.add_(module.rank)})

    class Stop(Exception):
        pass

    def stop(*_):
        raise Stop

    def save_and_stop(module):
        module.trainer.save_checkpoint("drifted.ckpt")
        raise Stop

    fit(setup, drifting(), "copies of head.bias differ")
    validated, saved = drifting(), drifting()
    validated.validation_step = stop
    saved.on_train_epoch_end = lambda: save_and_stop(saved)
    for module, loaders in ((validated, 2), (saved, 1)):
        with told(setup, "copies of head.bias differ"), pytest.raises(Stop):
            setup.trainer().fit(module, *[loader(data(setup))] * loaders)


def check_masters_take_merged_writes(setup):
    modules = [Net({"on_train_batch_end": at_step(LATE, redraw_through_data)}) for _ in range(2)]
    modules[1].writes = {"on_train_batch_end": at_step(LATE, lambda module: module.rank or redraw_through_data(module))}
    for module in modules:
        torch.manual_seed(1)
        strategy = L.strategies.ShardedStrategy(master_weights=True)
        trainer = fit(setup, module, strategy=strategy, precision="bf16-true")
        assert_equal_on_all_ranks(trainer.strategy, module)
    assert_close(modules[0].state_dict(), modules[1].state_dict(), 0)
    reference = Net({"on_train_batch_end": at_step(LATE, redraw_through_data)}).bfloat16()
    torch.manual_seed(1)
    reference.by_hand(data(setup).bfloat16().split(BATCH * setup.world))
    assert_close(modules[0].head.state_dict(), reference.head.state_dict(), 0.03)


def test_drift_and_master_weights():
    run_checks(Setup("ddp", 2), [check_masters_take_merged_writes, check_drift_is_told_at_each_point])


# Fabric


def train_with_fabric(setup, module, has_barrier):
    L.seed_everything(0, verbose=False)
    fabric = L.Fabric(accelerator="cpu", strategy=setup.strategy, devices=setup.world)
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    batches = fabric.setup_dataloaders(loader(data(setup)))
    module.rank = fabric.global_rank
    for _ in range(EPOCHS):
        module.write("on_train_epoch_start")
        for batch in batches:
            optimizer.zero_grad()
            fabric.backward(model.loss(batch))
            optimizer.step()
            module.step += 1
            module.write("on_train_batch_end")
            if has_barrier:
                fabric.barrier()
    fabric.teardown()
    assert_equal_on_all_ranks(fabric.strategy, module)
    return module


def check_fabric(setup):
    batches = data(setup).split(BATCH * setup.world)
    late = {"on_train_batch_end": at_step(LATE, redraw_through_data)}
    for writes in ({"on_train_epoch_start": reset, "on_train_batch_end": clamp}, late):
        with told(setup):
            module = train_with_fabric(setup, Net(writes, max_norm=0.5), has_barrier=writes is late)
        reference = Net(writes, max_norm=0.5)
        torch.manual_seed(0)
        assert_close(module.state_dict(), reference.by_hand(batches).state_dict())
    with told(setup, "of stem.weight", "fabric.barrier()"):
        train_with_fabric(setup, Net(late), has_barrier=False)


@setups(2, strategies=["ddp", "zero2", "fsdp"], thorough=["fsdp-2"])
def test_writes_in_a_loop_under_fabric(setup):
    run_checks(setup, [check_fabric])


# Resumes


def check_resume_inside_an_epoch(setup):
    def shrink_and_redraw(module):
        reset(module)
        module.blocks[0][0].weight.mul_(0.9)
        prune_at_random(module)
        module.optimizer.state.clear()

    def make(**writes):
        module = Net({"on_train_epoch_start": shrink_and_redraw, **writes})
        prune.identity(module.stem, "weight")
        return module

    unbroken, resumed = make(on_train_batch_end=at_step(LATE, lambda net: net.trainer.save_checkpoint("late"))), make()
    fit(setup, unbroken)
    with told(setup):
        setup.trainer(max_epochs=EPOCHS).fit(resumed, loader(data(setup)), ckpt_path="late")
    assert_close(resumed.state_dict(), unbroken.state_dict(), 0)

    with told(setup, "not be exact", "on_train_start", "head.weight"):
        setup.trainer(max_epochs=EPOCHS).fit(make(on_train_start=reset), loader(data(setup)), ckpt_path="late")


@setups(1, 2, strategies=["disk", "ddp", "zero2", "fsdp"], thorough=["ddp-2", "disk-1"])
def test_a_hook_that_a_resume_repeats_does_not_write_twice(setup):
    run_checks(setup, [check_resume_inside_an_epoch])
