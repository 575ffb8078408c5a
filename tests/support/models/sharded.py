"""Steps that are hard on a sharded strategy, which are tried on CPUs and on GPUs."""

from functools import partial

import torch
from torch import optim
from torch.optim import lr_scheduler

import fulmen as L
from fulmen.strategies import DDPStrategy, ShardedStrategy, Strategy
from support.matrix import assert_close
from support.sharding import Net, global_batches, loader


class LARC:
    """Scales each gradient by a ratio of whole-tensor norms. It is no Optimizer, and does not pass `state` on."""

    def __init__(self, parameters):
        self.inner = optim.SGD(parameters, lr=1, momentum=0.9)

    @property
    def param_groups(self):
        return self.inner.param_groups

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    @torch.no_grad()
    def step(self):
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for parameter in parameters:
            if parameter.grad is None:
                continue
            parameter.grad.mul_(0.02 * parameter.norm() / (parameter.grad.norm() + 1e-8))
        self.inner.step()


class WarmsUpWithLARC(Net):
    def configure_optimizers(self):
        optimizer = LARC([{"params": self.blocks.parameters()}, {"params": self.head.parameters(), "lr": 0.1}])
        self.scheduler = lr_scheduler.LambdaLR(optimizer.inner, lambda step: (step + 1) / 4)
        return [optimizer], [{"scheduler": self.scheduler, "interval": "step"}]

    def on_train_batch_end(self, *_):
        self.trainer.save_checkpoint(f"step-{self.global_step}.ckpt")


def larc_resumed_halfway(setup):
    setup.trainer(max_steps=2).fit(WarmsUpWithLARC(), loader(setup, 4))
    setup.trainer().fit(WarmsUpWithLARC(), loader(setup, 4), ckpt_path="step-2.ckpt")
    reference = WarmsUpWithLARC()
    [optimizer], _ = reference.configure_optimizers()
    for step, batch in enumerate(global_batches(setup, 4), 1):
        optimizer.zero_grad()
        reference.loss(batch).backward()
        optimizer.step()
        reference.scheduler.step()
        assert_close(dict(L.load_checkpoint(f"step-{step}.ckpt")["state_dict"]), dict(reference.state_dict()))


class TwoOptimizers(Net):
    automatic_optimization = False

    def configure_optimizers(self):
        return [optim.Adafactor(self.blocks[1:].parameters()), optim.Adam(self.blocks[:2].parameters(), lr=0.01)]

    def update(self, batch, optimizers, backward):
        self.zero_grad()
        backward(self.loss(batch))
        for optimizer in optimizers:
            optimizer.step()

    def training_step(self, batch, batch_idx):
        self.update(batch, self.optimizers(), self.manual_backward)

    def by_hand(self, batches):
        optimizers = self.configure_optimizers()
        for batch in batches:
            self.update(batch, optimizers, torch.Tensor.backward)


class Routes(Net):
    """Each sample picks its blocks, and their order."""

    def forward(self, x):
        rows = []
        for row in self.stem(x).split(1):
            choice = int(x[len(rows)].argmax())
            for index in ([0], [2, 1], [1, 2, 0])[choice]:
                row = self.blocks[index](row)
            rows.append(row)
        return self.head(torch.cat(rows))


class Contrasts(Routes):
    """The ranks' backward passes differ before they reach a collective."""

    def training_step(self, batch, batch_idx):
        x = self.stem(batch)
        return self.loss_around(x, self.all_gather(x, sync_grads=True).flatten(0, 1), batch)

    def loss(self, batch):
        x = self.stem(batch)
        return self.loss_around(x, x, batch)

    def loss_around(self, x, everything, batch):
        return super().forward(batch).mul(x @ everything.T).square().mean()


class SkipsOnRankZero(Net):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 0 and batch_idx == 0:
            return None
        loss = self.loss(batch)
        return None if batch_idx == 2 or (self.global_rank == 0 and batch_idx == 1) else loss

    def by_hand(self, batches):
        super().by_hand([batches[0][2:], batches[1][2:], batches[3]])


class CallsParts(Net):
    def forward(self, x):
        x = self.stem(x)
        x = self.blocks[0].down(self.blocks[1].encode(x)) + self.blocks[2].gate(x) + self.blocks[0].forward(x)
        return self.head(self.blocks[1](x))


class Penalty(Net):
    def penalty(self, batch):
        points = batch.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(points).sum(), points, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    def loss(self, batch):
        terms = [super().loss, self.penalty]
        return sum(term(batch) for term in terms[:: self.options["order"]])


CLASSES = {"auto": Strategy, "ddp": DDPStrategy, "zero1": partial(ShardedStrategy, stage=1)}


def strategy(setup, **options):
    return CLASSES[setup.strategy](**options)


class Overflows(Net):
    """The second update overflows on the last rank, in one small weight."""

    def training_step(self, batch, batch_idx):
        spoils = batch_idx == 1 and self.global_rank == self.trainer.world_size - 1
        x = self.blocks[1].gate(batch).float().sum() * (1e30 if spoils else 0)
        return self.loss(batch).float() / 16 + x

    def by_hand(self, batches):
        loss = self.loss
        self.loss = lambda batch: loss(batch) / 16
        super().by_hand(batches[::2])
