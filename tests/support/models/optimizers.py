"""Optimizers that are not torch's, and a module that switches them as their authors ask."""

import warnings

import torch
from torch import optim
from torch.utils.data import DataLoader

from support.matrix import assert_close
from support.sharding import Net, samples

STEPS, GLOBAL_BATCH = 7, 6
WHOLE_STATE = "every rank keeps its whole state"


class Lookahead:
    """Its slow weights are made in the constructor, and are keyed by parameter. It is no Optimizer."""

    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, lr=0.05, momentum=0.9)
        self.count = 0
        self.slow = self.make_slow()

    @property
    def param_groups(self):
        return self.inner.param_groups

    def make_slow(self):
        return {self.key(weight): weight.detach().clone() for weight in self.param_groups[0]["params"]}

    def key(self, weight):
        return weight

    def pairs(self, group):
        return [(weight, self.slow[self.key(weight)]) for weight in group["params"]]

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 3 == 0:
            for weight, slow in self.pairs(self.param_groups[0]):
                weight.copy_(slow.lerp_(weight, 0.5))

    def state_dict(self):
        slow = [slow.clone() for _, slow in self.pairs(self.param_groups[0])]
        return {"slow": slow, "count": self.count, "inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.load_slow(state)

    def load_slow(self, state):
        self.count = state["count"]
        for (_, slow), saved in zip(self.pairs(self.param_groups[0]), state["slow"], strict=True):
            slow.copy_(saved)


class LookaheadById(Lookahead):
    """Its state dict is the usual one plus two keys."""

    def key(self, weight):
        return id(weight)

    def state_dict(self):
        return {**self.inner.state_dict(), "slow": list(self.slow.values()), "count": self.count}

    def load_state_dict(self, state):
        assert state["param_groups"][0]["params"] == list(range(len(self.slow)))
        self.inner.load_state_dict({key: state[key] for key in ("state", "param_groups")})
        self.load_slow(state)


class LookaheadSavingItsTable(Lookahead):
    """The keys in its state dict are the parameters themselves."""

    def state_dict(self):
        return {"slow": self.slow, "count": self.count, "inner": self.inner.state_dict()}

    def load_slow(self, state):
        self.slow, self.count = state["slow"], state["count"]


class LookaheadInLists(Lookahead):
    def make_slow(self):
        self.fast = list(self.param_groups[0]["params"])
        return [weight.detach().clone() for weight in self.fast]

    def pairs(self, group):
        return list(zip(self.fast, self.slow, strict=True))


class ClipsAllAtOnce(optim.SGD):
    """Neither its name nor its settings show that it takes a norm over all parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.5)

    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.3)
        super().step()


class Langevin(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05)

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for weight in self.param_groups[0]["params"]:
            weight.add_(torch.randn(weight.shape), alpha=0.01)


def switch(optimizer, mode):
    if hasattr(optimizer, mode):
        getattr(optimizer, mode)()


class Switches(Net):
    """It validates after every second update, and saves after the fourth. `make(module)` builds the optimizer."""

    saves_to = None

    def __init__(self, make):
        super().__init__()
        self.make, self.validation_losses = make, []

    def configure_optimizers(self):
        self.optimizer = self.make(self)
        return self.optimizer

    def on_train_start(self):
        switch(self.optimizer, "train")

    def on_train_batch_end(self, *_):
        if self.saves_to and self.global_step == 4:
            self.trainer.save_checkpoint(self.saves_to)

    def on_validation_start(self):
        switch(self.optimizer, "eval")

    def validation_step(self, batch, batch_idx):
        self.validation_losses.append(self.loss(samples(5)).item())

    def on_validation_end(self):
        switch(self.optimizer, "train")

    def by_hand(self):
        optimizer = self.configure_optimizers()
        self.on_train_start()
        for step, batch in enumerate(samples(STEPS * GLOBAL_BATCH).split(GLOBAL_BATCH), 1):
            self.update(optimizer, batch, torch.Tensor.backward)
            if step % 2 == 0:
                self.on_validation_start()
                self.validation_step(None, 0)
                self.on_validation_end()
        switch(optimizer, "eval")
        return self

    def update(self, optimizer, batch, backward):
        optimizer.zero_grad()
        backward(self.loss(batch))
        optimizer.step()


class EvaluatesInClosure(Switches):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.update(self.optimizers(), batch, self.manual_backward)

    def update(self, optimizer, batch, backward):
        def closure():
            optimizer.zero_grad()
            backward(loss := self.loss(batch))
            return self.trainer.strategy.reduce(loss.detach()) if self._trainer else loss.detach()

        closure()  # SAM expects the first gradient to be there
        optimizer.step(closure)


def training_loader(world):
    # With a generator of its own, the loader draws nothing that the plain loop would not.
    return DataLoader(samples(STEPS * GLOBAL_BATCH), GLOBAL_BATCH // world, generator=torch.Generator())


def fit(setup, module, ckpt_path=None, **options):
    """Returns the Trainer, and the warnings that came before the first step."""
    trainer = setup.trainer(val_check_interval=2, **options)
    validation = DataLoader(samples(setup.world), generator=torch.Generator())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, training_loader(setup.world), validation, ckpt_path=ckpt_path)
    if trainer.is_global_zero:  # as a script does before it exports the weights
        switch(module.optimizer, "eval")
    return trainer, [str(warning.message) for warning in caught]


def assert_same_run(trainer, module, reference, tolerance=1e-5):
    losses = module.validation_losses
    assert losses
    assert_close(losses, reference.validation_losses[-len(losses) :], tolerance)
    if trainer.is_global_zero:
        assert_close(module.state_dict(), reference.state_dict(), tolerance)
