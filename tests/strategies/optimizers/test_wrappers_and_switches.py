"""Optimizers from outside torch: wrappers, switches, any layout of their state, and those that need the whole model."""

import copy
import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import optim

import fulmen as L
from fulmen.strategies import OffloadStrategy, ShardedStrategy
from fulmen.strategies.common.optimizers import states_of
from fulmen.strategies.engine.steppers.trial import find_behaviour
from support.matrix import EVERY, Setup, assert_close, setups
from support.models.optimizers import (
    STEPS,
    WHOLE_STATE,
    ClipsAllAtOnce,
    EvaluatesInClosure,
    Langevin,
    Lookahead,
    LookaheadById,
    LookaheadInLists,
    LookaheadSavingItsTable,
    Switches,
    assert_same_run,
    fit,
    switch,
    training_loader,
)
from support.sharding import SHARDED, Net, compare, loader, refused, run_checks, samples

CPU = torch.device("cpu")
SPLIT = {
    "schedulefree": lambda net: schedulefree.AdamWScheduleFree(net.parameters(), lr=0.02, eps=1e-3),
    "by parameter": lambda net: Lookahead(net.parameters()),
    "by id": lambda net: LookaheadById(net.parameters()),
    "saves its table": lambda net: LookaheadSavingItsTable(net.parameters()),
    "by position": lambda net: pytorch_optimizer.Lookahead(optim.Adam(net.parameters(), lr=0.02, eps=1e-3), k=3),
}
WHOLE = {
    "in lists": lambda net: LookaheadInLists(net.parameters()),
    "clips": lambda net: ClipsAllAtOnce(net.parameters()),
    "draws": lambda net: Langevin(net.parameters()),
}
OPTIMIZERS = SPLIT | WHOLE


def is_sharded(setup):
    return setup.world > 1 and setup.strategy != "ddp"


def fit_and_resume(setup, names):
    for name in names:
        make = OPTIMIZERS[name]
        reference, module = Switches(make).by_hand(), Switches(make)
        module.saves_to = f"{name}.ckpt"
        trainer, messages = fit(setup, module)
        assert_same_run(trainer, module, reference)
        if trainer.is_global_zero:
            assert any(WHOLE_STATE in text for text in messages) == (name in WHOLE and is_sharded(setup)), messages
        resume(setup, [name])


def resume(setup, names):
    for name in names:
        reference, module = Switches(OPTIMIZERS[name]).by_hand(), Switches(OPTIMIZERS[name])
        trainer, _ = fit(setup, module, f"{name}.ckpt")
        assert_same_run(trainer, module, reference)


@setups(1, 2, strategies=["disk", "ddp", "zero2", "fsdp"], thorough=["auto-1", "disk-1", "fsdp-2"])
def test_switches_and_wrappers_equal_a_plain_loop_and_resume(setup):
    names = ["schedulefree", "draws"] if setup.strategy == "ddp" else ["schedulefree", "by id", "in lists"]
    setup.run(fit_and_resume, names)


@pytest.mark.thorough
@setups(1, 3, strategies=EVERY)
def test_every_layout_resumes_under_another_strategy_too(setup):
    setup.run(fit_and_resume, list(OPTIMIZERS))
    without_draws = [name for name in OPTIMIZERS if name != "draws"]  # random numbers depend on the number of ranks
    Setup("fsdp" if setup.strategy == "zero2" else "zero2", 2).run(resume, without_draws)
    Setup("auto", 1).run(resume, without_draws)


class StepsInTwoHalves(EvaluatesInClosure):
    def update(self, optimizer, batch, backward):
        backward(self.loss(batch))
        optimizer.first_step(zero_grad=True)
        backward(self.loss(batch))
        optimizer.second_step(zero_grad=True)


class StepsTheBareOptimizer(Switches):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.update(self.optimizer, batch, self.manual_backward)


def sam(net):
    return pytorch_optimizer.SAM(net.parameters(), optim.SGD, lr=0.05, momentum=0.5)


class WithLBFGS(Net):
    def by_hand(self, batches):
        optimizer = self.configure_optimizers()
        for batch in batches:

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := self.loss(batch)).backward()
                return loss

            optimizer.step(closure)


def closures_and_bare_steps(setup):
    cases = [(EvaluatesInClosure, sam), (StepsInTwoHalves, sam)]
    cases += [(StepsTheBareOptimizer, OPTIMIZERS[name]) for name in ("by parameter", "draws")]
    for cls, make in cases:
        reference, module = cls(make).by_hand(), cls(make)
        assert_same_run(fit(setup, module)[0], module, reference)
    compare(setup, partial(WithLBFGS, optim.LBFGS, lr=0.1, max_iter=3), tolerance=1e-4)


@setups(2, strategies=["ddp", *SHARDED], thorough=["ddp-2", "zero1-2", "fsdp-2"])
def test_optimizers_that_evaluate_the_model_or_are_stepped_bare(setup):
    run_checks(setup, [closures_and_bare_steps])


class SwitchesOnRankZero(Switches):
    def on_validation_start(self):
        if self.global_rank == 0:
            self.optimizer.eval()


def switch_alone(setup):
    with pytest.raises(RuntimeError, match=r"AdamWScheduleFree\.eval\(\), which every rank must call"):
        fit(setup, SwitchesOnRankZero(SPLIT["schedulefree"]))


class SavesAveragedWeights(Switches):
    def training_step(self, batch, batch_idx):
        exchanges = self.trainer.strategy.group.exchange_count
        self.optimizer.train()
        assert self.trainer.strategy.group.exchange_count == exchanges, "it is in that mode already"
        return self.loss(batch)

    def on_save_checkpoint(self, checkpoint):
        self.optimizer.eval()
        checkpoint["averaged"] = self.blocks[0].up.weight.detach().clone()
        self.optimizer.train()

    def on_train_end(self):
        self.held = sum(len(state) > 0 for state in states_of(self.optimizer).values())
        self.trainer.save_checkpoint("end.ckpt")


def switches_in_a_save_and_after_fit(setup):
    reference, module = Switches(SPLIT["schedulefree"]).by_hand(), SavesAveragedWeights(SPLIT["schedulefree"])
    trainer = setup.trainer()
    trainer.fit(module, training_loader(setup.world))
    assert 0 < module.held < len(list(module.parameters())), "the state is sharded during the run"
    assert_close(L.load_checkpoint("end.ckpt")["averaged"], reference.blocks[0].up.weight.detach())
    assert "eval" not in vars(module.optimizer)
    module.optimizer.eval()
    trainer.validate(module, training_loader(setup.world), verbose=False)
    trainer.save_checkpoint("after.ckpt")
    assert_close(module.validation_losses[-1], reference.loss(samples(5)).item())
    saved = L.load_checkpoint("after.ckpt")["optimizer_states"][0]["state"]
    for name, weight in reference.named_parameters():
        assert_close(saved[name]["z"], reference.optimizer.state[weight]["z"])


@setups(2, strategies=SHARDED, thorough=["zero2-2", "fsdp-2"])
def test_switches_keep_the_state_sharded_and_work_after_fit(setup):
    run_checks(setup, [switches_in_a_save_and_after_fit, switch_alone])


class DrawsFromItsOwnGenerators(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05)
        self.generators = [random.Random(), np.random.default_rng(), torch.Generator()]
        self.generators[2].seed()

    def step(self, closure=None):
        python, numpy, generator = self.generators
        self.param_groups[0]["lr"] = (
            python.random() + numpy.random() + torch.rand((), generator=generator).item()
        ) / 30
        super().step()


def own_generators(setup):
    module = Net(DrawsFromItsOwnGenerators)
    module.on_train_batch_end = lambda *_: rates.append(module.trainer.optimizers[0].param_groups[0]["lr"])
    rates = []
    setup.trainer().fit(module, loader(setup))
    return rates


@setups(2, strategies=["ddp", "zero2"], thorough=["ddp-2", "zero2-2"])
def test_an_optimizers_own_generators_agree_between_ranks(setup):
    first, second = setup.run(own_generators)
    assert first == second and len(set(first)) == 3


class AdaptsLate(optim.SGD):
    """Only after more steps than the trial takes does it look at all gradients."""

    count, scale = 0, 1.0

    def step(self, closure=None):
        self.count += 1
        if self.count > 8:
            self.scale = sum(weight.grad.norm().item() for weight in self.param_groups[0]["params"])
        super().step()


def what_the_trial_misses(setup):
    trainer = setup.trainer()
    trainer.fit(Net(AdaptsLate), loader(setup, 9))
    with pytest.warns(match="AdaptsLate.scale.*not exact") if trainer.is_global_zero else nullcontext():
        trainer.save_checkpoint("late.ckpt")
    refused(setup, Net(optim.SGD, lr=0.1 + trainer.global_rank), "another 'lr' on each rank")


@pytest.mark.thorough
def test_what_the_trial_misses_is_reported_later():
    Setup("zero2", 2).run(what_the_trial_misses)


def with_masters(setup):
    for name in ("schedulefree", "by id", "by position", "in lists", "clips"):
        reference, ends = Switches(OPTIMIZERS[name]).by_hand(), []
        for ckpt_path in (None, f"{name}.ckpt"):
            module = Switches(OPTIMIZERS[name])
            module.saves_to = None if ckpt_path else f"{name}.ckpt"
            module.loss = lambda batch, module=module: Net.loss(module, batch.to(module.head.weight.dtype))
            strategy = ShardedStrategy(master_weights=True)
            trainer, _ = fit(setup, module, ckpt_path, strategy=strategy, precision="bf16-true")
            assert_same_run(trainer, module, reference, tolerance=0.05)
            ends.append(module.state_dict())
        assert_close(*ends, tolerance=1e-6)


@pytest.mark.thorough
def test_master_weights_are_what_switches_and_wrappers_work_on():
    Setup("zero2", 2).run(with_masters)


def in_fabric(setup, names):
    for name in names:
        reference = Switches(OPTIMIZERS[name]).by_hand()
        for first_step in (0, 4):
            strategy = OffloadStrategy(".", resident_blocks=0) if setup.strategy == "disk" else setup.strategy
            fabric = L.Fabric(accelerator="cpu", devices=setup.world, strategy=strategy)
            fabric.launch()
            net = Switches(OPTIMIZERS[name])
            model, optimizer = fabric.setup(net, net.configure_optimizers())
            state = {"model": model, "optimizer": optimizer, "random": None}
            if first_step:
                fabric.load(f"{name}.ckpt", state)
                torch.set_rng_state(state["random"])
            switch(optimizer, "train")
            batches = list(training_loader(setup.world))[fabric.global_rank :: setup.world]
            for step in range(first_step, STEPS):
                optimizer.zero_grad()
                fabric.backward(model.loss(batches[step]))
                optimizer.step()
                if step == 3:
                    fabric.save(f"{name}.ckpt", state | {"random": torch.get_rng_state()})
            switch(optimizer, "eval")
            assert_close(dict(model.state_dict()), dict(reference.state_dict()))
            fabric.teardown()


@setups(1, 2, strategies=["disk", "ddp", *SHARDED], thorough=["disk-1", "ddp-2", "zero1-2", "zero2-2", "fsdp-2"])
def test_fabric_saves_and_resumes_them(setup):
    setup.run(in_fabric, ["in lists", "draws"])
    setup.run(in_fabric, ["schedulefree", "by id", "by position"])


class SavesInEvaluationMode(Switches):
    def on_train_start(self):
        pass

    def on_train_epoch_start(self):
        self.optimizer.train()

    def on_validation_end(self):
        if self.global_step == 4:
            self.trainer.save_checkpoint("evaluating.ckpt")
        self.optimizer.train()


def resume_from_evaluation_mode(setup):
    reference = Switches(SPLIT["schedulefree"]).by_hand()
    for ckpt_path in (None, "evaluating.ckpt"):
        module = SavesInEvaluationMode(SPLIT["schedulefree"])
        assert_same_run(fit(setup, module, ckpt_path)[0], module, reference)


@setups(1, 2, strategies=SHARDED, thorough=["zero1-2", "zero2-2", "fsdp-2"])
def test_a_checkpoint_from_evaluation_mode_resumes(setup):
    setup.run(resume_from_evaluation_mode)


@pytest.mark.parametrize("name", ["schedulefree", "by id", "clips"])
def test_the_planner_shards_what_the_run_would(name):
    plan = Setup("ddp", 2).trainer().plan(Switches(OPTIMIZERS[name]), training_loader(2))
    assert ("zero2" in plan.strategies) == (name in SPLIT), str(plan)


def test_a_changed_rate_takes_effect_in_a_layout_of_its_own():
    setup, module = Setup("auto", 1), Switches(SPLIT["by parameter"])
    module.saves_to = "saved.ckpt"
    fit(setup, module)

    def slower(net):
        optimizer = Lookahead(net.parameters())
        optimizer.param_groups[0]["lr"] = 0.01
        return optimizer

    fit(setup, resumed := Switches(slower), "saved.ckpt")
    assert (resumed.optimizer.param_groups[0]["lr"], resumed.optimizer.count) == (0.01, STEPS)


def test_another_order_is_refused_where_the_state_goes_by_position():
    setup, module = Setup("auto", 1), Switches(SPLIT["by id"])
    module.saves_to = "saved.ckpt"
    fit(setup, module)
    with pytest.raises(ValueError, match="another order, and its 'slow'"):
        fit(setup, Switches(lambda net: LookaheadById(list(net.parameters())[::-1])), "saved.ckpt")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_trial_leaves_everything_as_it_was(name):
    net = Net()
    optimizer = OPTIMIZERS[name](net)
    if isinstance(optimizer, optim.Optimizer):
        optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)  # it patches `step`, and begins at 0

    def everything():
        state = {key: value for key, value in optimizer.state_dict().items() if name != "saves its table"}
        return repr(copy.deepcopy([net.state_dict(), state, torch.get_rng_state().tolist(), random.getstate()]))

    before = everything()
    assert (find_behaviour(optimizer, CPU).needs_whole_model is not None) == (name in WHOLE)
    assert everything() == before
    assert all(weight.grad is None for weight in net.parameters())


def test_an_optimizer_that_fails_the_trial_gets_the_whole_model_unless_it_is_vouched_for():
    class ReadsTheModel(optim.SGD):
        def step(self, closure=None):
            self.net.head.bias.data.zero_()

    optimizer = ReadsTheModel((net := Net()).parameters())
    optimizer.net = net
    assert "could not be tried" in find_behaviour(optimizer, CPU).needs_whole_model
    assert net.head.bias != 0
    optimizer.treats_tensors_alone = True
    assert find_behaviour(optimizer, CPU).needs_whole_model is None
