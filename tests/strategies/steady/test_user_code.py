"""What a steady step saves must not show in the user's hooks, optimizers and loss scale."""

import pytest
import torch

import fulmen as L
from fulmen.strategies.comm import transfers
from support.matrix import Setup, assert_close
from support.sharding import Net, clip_whole, compare, global_batches, loader

ROUNDS = 8


class Plain(Net):
    on_train_batch_start = L.Module.on_train_batch_start


class CountsItems(Plain):
    """The ranks have equal counts, so they change nothing."""

    def training_step(self, batch, batch_idx):
        if self.options.get("clamps") and batch_idx == 0:
            self.head.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        counts = self.options["counts"]
        return {"loss": self.loss(batch), "num_items": counts[batch_idx % len(counts)]}


def counts_that_vary(setup):
    for clamps, precision in [(True, "32-true"), (False, "16-mixed")]:
        modules = [CountsItems(counts=counts, clamps=clamps) for counts in ([2], [2, 2, 2, 2, 2048])]
        for module in modules:
            setup.trainer(precision=precision).fit(module, loader(setup, ROUNDS))
        assert_close(modules[1].state_dict(), modules[0].state_dict(), tolerance=0)


class WrapsItsStep(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        step = optimizer.step
        optimizer.step = lambda: (clip_whole(self.parameters(), 0.1), step())
        return optimizer


class ReadsAfterTheLastStep(Plain):
    def on_train_epoch_end(self):
        self.gradients = [parameter.grad.clone() for parameter in self.parameters()]


def readers_under_zero1(setup):
    compare(setup, WrapsItsStep, rounds=ROUNDS, strategy="zero1")
    module, reference = ReadsAfterTheLastStep(), Plain()
    setup.trainer(strategy="zero1", max_steps=5).fit(module, loader(setup, ROUNDS))
    reference.by_hand(global_batches(setup, ROUNDS)[:5])
    assert_close(module.gradients, [parameter.grad for parameter in reference.parameters()])


class WatchesOnRankZero(Plain):
    def on_train_start(self):
        if self.global_rank == 0:
            self.trainer.optimizers[0].register_step_post_hook(lambda *_: None)


class OwnSGD(torch.optim.SGD):
    pass


class HoldsOnRankZero(Plain):
    """Under full sharding, that rank alone asks for the new values after each step."""

    def on_train_start(self):
        if self.global_rank == 0:
            self.kept = self.blocks[0].up.weight.detach()


def optimizers_that_need_exchanges(setup):
    for strategy in ("zero1", "fsdp"):
        compare(setup, WatchesOnRankZero, rounds=ROUNDS, strategy=strategy)
    for make in (Plain, HoldsOnRankZero):
        for optimizer in (torch.optim.Adafactor, OwnSGD):
            compare(setup, lambda: make(optimizer, lr=0.01), rounds=ROUNDS, strategy="fsdp")  # noqa: B023


def holds_a_weight_under_fabric(setup):
    module, reference = Plain(), Plain()
    fabric = L.Fabric(accelerator="cpu", strategy="fsdp", devices=setup.world)
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    kept = module.blocks[0].up.weight.detach() if fabric.is_global_zero else None
    for batch in fabric.setup_dataloaders(loader(setup, 5)):
        optimizer.zero_grad()
        fabric.backward(model.loss(batch))
        optimizer.step()
    fabric.teardown()
    assert not transfers._unfinished
    reference.by_hand(global_batches(setup, 5))
    assert_close(module.state_dict(), reference.state_dict())
    if kept is not None:
        assert_close(kept, reference.blocks[0].up.weight)


def all_checks(setup):
    holds_a_weight_under_fabric(setup)
    counts_that_vary(setup)
    readers_under_zero1(setup)
    optimizers_that_need_exchanges(setup)


def test_user_code_sees_what_it_would_in_any_step():
    Setup("ddp", 2).run(all_checks)


@pytest.mark.thorough
@pytest.mark.parametrize("strategy", ["zero2", "fsdp"])
def test_counts_that_vary_under_sharding(strategy):
    Setup(strategy, 2).run(counts_that_vary)
