"""A network that reads and writes its weights in the places where real code does, and its plain loop.

A habit is a function of the module. It runs at a place: inside a block's forward, in the step, or in a hook.
"""

import copy
import io

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize, prune
from torch.utils.data import DataLoader

import fulmen as L

WIDTH, BATCH = 5, 2
HOOKS = ["on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_optimizer_step"]
HOOKS += ["on_train_batch_end", "on_train_epoch_end"]


# Writes. Each takes a layer.


def clamps_data(layer):
    layer.weight.data.clamp_(-0.3, 0.3)


def shrinks_in_place(layer):
    with torch.no_grad():
        layer.weight.mul_(0.9)


def assigns_data(layer):
    layer.weight.data = layer.weight.data.flip(0) * 0.9


def writes_a_view(layer):
    layer.weight.detach().view(-1)[::3] *= 0.5


def writes_a_row(layer):
    with torch.no_grad():
        layer.weight[-1] = layer.weight.mean(0)


def writes_through_numpy(layer):
    layer.weight.detach().numpy()[0] *= 0.5


def initialises(layer):
    nn.init.constant_(layer.bias, 0.1)


def loads_state(layer):
    layer.load_state_dict({name: value * 0.9 for name, value in layer.state_dict().items()})


def writes_state(layer):
    for value in layer.state_dict().values():
        value.mul_(0.9)


WRITES = [clamps_data, shrinks_in_place, assigns_data, writes_a_view, writes_a_row, writes_through_numpy]
WRITES += [initialises, loads_state, writes_state]


# Reads. Each takes the module and a batch, and returns a number that depends on the weights.


def norm(module, x):
    return module.blocks[1].inner.weight.norm()


def squares(module, x):
    return sum(parameter.square().sum() for parameter in module.parameters()) / 10


def number(module, x):
    return module.blocks[0].inner.weight.detach().abs().max().item() * module.head.bias.sum()


def projection(module, x):
    return (x @ module.blocks[2].inner.weight.T).square().mean()


def teacher(module, x):
    halved = {name: parameter.detach() / 2 for name, parameter in module.blocks.named_parameters()}
    return (module.blocks(x) - functional_call(module.blocks, halved, (x,))).square().mean()


def shifted_teacher(module, x):
    """The second block's own parameters, in the first block."""
    return functional_call(module.blocks[0], dict(module.blocks[1].named_parameters()), (x,)).square().mean()


def target_network(module, x):
    return (module.blocks(x) - copy.deepcopy(module.blocks).requires_grad_(False)(x.flip(1))).square().mean()


def pickled_network(module, x):
    torch.save(module.blocks[0], file := io.BytesIO())
    file.seek(0)
    return (module.blocks[1](x) * torch.load(file, weights_only=False)(x).detach()).mean()


def second_order(module, x):
    """One inner step of meta-learning, on an input that all ranks share."""
    parameters, support = dict(module.blocks.named_parameters()), torch.ones(1, WIDTH)
    with torch.enable_grad():
        inner_loss = module.blocks(support).square().mean()
        gradients = torch.autograd.grad(inner_loss, list(parameters.values()), create_graph=True)
    adapted = {name: value - 0.1 * step for (name, value), step in zip(parameters.items(), gradients, strict=True)}
    return functional_call(module.blocks, adapted, (x,)).square().mean()


def function_transform(module, x):
    parameters = {name: parameter.detach() for name, parameter in module.blocks[0].named_parameters()}
    gradients = torch.func.grad(lambda values: (values["inner.weight"] ** 3).sum())(parameters)
    return (module.blocks[1](x) @ gradients["inner.weight"]).mean()


def early_reference(module, x):
    return module.early[0].square().mean()


READS = [norm, squares, number, projection, teacher, shifted_teacher, target_network, pickled_network]
READS += [second_order, function_transform, early_reference]


# Changes to how a weight is computed. Each takes a layer, and can be applied once.


class Symmetric(nn.Module):
    def forward(self, weight):
        return (weight + weight.T) / 2


def parametrizes(layer):
    parametrize.register_parametrization(layer, "weight", Symmetric())


def prunes(layer):
    prune.l1_unstructured(layer, "weight", 0.3)


def prunes_for_good(layer):
    prune.remove(prune.l1_unstructured(layer, "weight", 0.3), "weight")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(WIDTH, WIDTH)
        self.pending = []

    def forward(self, x):
        while self.pending:
            self.pending.pop(0)(self.inner)
        return x + self.inner(x).tanh()


class Habits(L.Module):
    """`writes` has a place, a write, a layer's name, and the one update at which it is made or None for all.

    `reads` has a place and a read. In the step it is a term of the loss, and in a hook it is noted in `seen`.
    Sample 0 of a batch decides whether it `skips` the last block, or `weighs_nothing` and alone runs a spare one.
    """

    def __init__(self, writes=(), reads=(), optimizer=None, skips=False, weighs_nothing=False):
        super().__init__()
        self.writes, self.reads, self.skips, self.weighs_nothing = writes, reads, skips, weighs_nothing
        self.make_optimizer = optimizer or (lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.5))
        torch.manual_seed(0)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.more = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, 1)
        self.early = [self.blocks[1].inner.weight]
        self.seen, self.update = [], 0

    def act(self, place):
        for where, write, name, update in self.writes:
            if where == place and update in (None, self.update):
                if place == "forward":
                    self.get_submodule(name.rpartition(".")[0]).pending.append(write)
                else:
                    write(self.get_submodule(name))
        if place in HOOKS:
            x = torch.ones(1, WIDTH)
            self.seen += [(place, self.update, read(self, x).item()) for where, read in self.reads if where == place]

    def loss(self, x):
        """The loss and its weight."""
        hidden = self.blocks(x)
        if self.weighs_nothing and x[0, 0] > 0.5:
            return self.head(self.more[1](hidden)).mean(), 0
        if not (self.skips and x[0, 1] > 0):
            hidden = self.more[0](hidden)
        loss = (self.head(hidden) - x.sum(1, keepdim=True).sin()).square().mean()
        return loss + sum(read(self, x) for where, read in self.reads if where == "step") / 10, len(x)

    def training_step(self, batch, batch_idx):
        self.act("step")
        self.act("forward")
        loss, weight = self.loss(batch)
        return {"loss": loss, "num_items": weight}

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def on_train_start(self):
        self.update = self.global_step
        if self.update == 0:
            self.act("on_train_start")

    def on_train_epoch_start(self):
        self.act("on_train_epoch_start")

    def on_train_batch_start(self, batch, batch_idx):
        self.act("on_train_batch_start")

    def on_before_optimizer_step(self, optimizer):
        self.act("on_before_optimizer_step")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.act("on_train_batch_end")
        self.update += 1

    def on_train_epoch_end(self):
        self.act("on_train_epoch_end")

    def by_hand(self, data, ranks, epochs):
        """A plain loop, in which an update is the weighted mean over one batch from each rank."""
        optimizer, batches = self.configure_optimizers(), list(data)
        self.act("on_train_start")
        for _ in range(epochs):
            self.act("on_train_epoch_start")
            for start in range(0, len(batches), ranks):
                self.act("on_train_batch_start")
                optimizer.zero_grad()
                self.act("step")
                self.act("forward")
                for block in self.blocks:
                    while block.pending:
                        block.pending.pop(0)(block.inner)
                terms = [(loss, weight) for loss, weight in map(self.loss, batches[start : start + ranks]) if weight]
                if terms:
                    total = sum(weight for _, weight in terms)
                    sum(loss * weight / total for loss, weight in terms).backward()
                self.act("on_before_optimizer_step")
                if terms:
                    optimizer.step()
                self.on_train_batch_end(None, None, 0)
            self.act("on_train_epoch_end")
        return self


def habit_loader(batches, seed=1):
    return DataLoader(torch.randn(batches * BATCH, WIDTH, generator=torch.Generator().manual_seed(seed)), BATCH)
