"""`strategy.is_filler_batch` is true in the user's code on a filler rank, and false in the strategy's own methods."""

from collections import defaultdict

import torch
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup

USER_CODE = {"step", "closure", "on_train_batch_start", "on_train_batch_end", "validation_step"}
METHODS = ["exchange", "backward", "manual_backward", "finish_gradients", "clip_gradients", "optimizer_step"]
METHODS += ["sync_buffers", "module_state", "optimizer_state"]


class Observed(L.Module):
    def __init__(self, mode):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.automatic_optimization = mode != "manual"
        self.flags = defaultdict(set)
        if mode == "closure":
            self.optimizer_step = lambda epoch, batch_idx, optimizer, closure: optimizer.step(closure)

    def observe(self, place):
        if self.trainer.is_filler_batch:
            self.flags[place].add(self.trainer.strategy.is_filler_batch)

    def loss(self, batch):
        self.all_gather(batch)  # A step that communicates runs on a filler too.
        return self.weight * batch.sum()

    def training_step(self, batch, batch_idx):
        def closure():
            self.manual_backward(self.loss(batch))
            self.clip_gradients(self.optimizers(), 1.0)
            self.observe("closure")

        if not self.automatic_optimization:
            self.optimizers().step(closure)
        self.observe("step")
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.loss(batch)
        self.observe("validation_step")

    def on_train_batch_start(self, batch, batch_idx):
        self.observe("on_train_batch_start")

    def on_after_backward(self):
        self.observe("on_after_backward")

    def on_before_optimizer_step(self, optimizer):
        self.observe("on_before_optimizer_step")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.save_checkpoint("batch.ckpt")
        self.observe("on_train_batch_end")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def observing(name):
    def method(self, *args, **kwargs):
        self.module.observe(name)
        return getattr(L.strategies.DDPStrategy, name)(self, *args, **kwargs)

    return method


def observed_flags(setup):
    strategy_class = type("Observing", (L.strategies.DDPStrategy,), {name: observing(name) for name in METHODS})
    flags = {}
    for mode in ("automatic", "closure", "manual"):
        module = Observed(mode)
        trainer = setup.trainer(strategy=strategy_class(), gradient_clip_val=None if mode == "manual" else 1)
        trainer.fit(module, DataLoader([1.0, 2.0, 3.0]), DataLoader([1.0, 2.0, 3.0]))
        assert not trainer.strategy.is_filler_batch
        flags[mode] = dict(module.flags)
    return flags


def test_the_flag_is_true_only_in_the_users_code():
    _, on_filler_rank = Setup("ddp", 2).run(observed_flags)
    places = {*USER_CODE, *METHODS, "on_after_backward", "on_before_optimizer_step"}
    for mode, flags in on_filler_rank.items():
        unused = {"backward"} if mode == "manual" else {"manual_backward", "closure"}
        assert flags == {place: {place in USER_CODE} for place in places - unused}, mode
