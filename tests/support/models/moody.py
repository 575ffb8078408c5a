"""A run that keeps one routine for some steps, so that the ranks learn it, and then departs from it at random."""

import random
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L

WIDTH, BLOCKS, BATCH = 6, 4, 2
LIMIT = 1.0


class Routine(NamedTuple):
    """What one batch does."""

    blocks: tuple[int, ...] = tuple(range(BLOCKS))
    #: The block whose weight the step reads from outside it, if any.
    penalised: int | None = None
    items: int = BATCH
    has_loss: bool = True
    unfreezes: bool = False


def random_routine(draw):
    blocks = draw.choices(range(BLOCKS), k=draw.randint(0, BLOCKS + 1))
    changes = {"blocks": tuple(blocks), "penalised": draw.randrange(BLOCKS), "items": draw.randint(0, 5)}
    changes["has_loss"] = False
    return Routine(**{name: changes[name] for name in draw.sample(sorted(changes), draw.randint(1, 2))})


def routines(seed, world, rounds):
    """One for each batch. Each rank keeps its own for a while, with a single exception now and then."""
    draw, usual, chosen = random.Random(seed), [Routine()] * world, []
    unfrozen_from = draw.randrange(3, rounds)
    for number in range(rounds):
        if draw.random() < 0.15:
            usual = [random_routine(draw) if draw.random() < 0.5 else Routine() for _ in range(world)]
        present = list(usual)
        if draw.random() < 0.2:
            present[draw.randrange(world)] = random_routine(draw)
        chosen += [routine._replace(unfreezes=number >= unfrozen_from) for routine in present]
    return chosen[: len(chosen) - draw.randrange(world)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.layer(x).tanh()


class Moody(L.Module):
    """It has no hooks, which would bring exchanges of their own."""

    def __init__(self, routines):
        super().__init__()
        torch.manual_seed(0)
        self.routines, self.exchanges = routines, []
        self.first, self.last = nn.Linear(3, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.first.requires_grad_(False)
        self.blocks[1].layer.bias.requires_grad_(False)

    def loss(self, rows):
        routine = self.routines[int(rows[0, 0])]
        if routine.unfreezes:
            self.requires_grad_(True)
        x = self.first(rows[:, 1:])
        for index in routine.blocks:
            x = self.blocks[index](x)
        loss = (self.last(x) - rows[:, 1:2].sin()).square().mean()
        if routine.penalised is not None:
            loss = loss + self.blocks[routine.penalised].layer.weight.square().mean()
        return {"loss": loss, "num_items": routine.items} if routine.has_loss else None

    def training_step(self, batch, batch_idx):
        self.exchanges.append(self.trainer.strategy.mesh.world.exchange_count)
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5, weight_decay=0.05)


def loader(batches):
    """The first column is the batch's number."""
    values = torch.randn(batches * BATCH, 3, generator=torch.Generator().manual_seed(0))
    return DataLoader(torch.cat([torch.arange(batches).repeat_interleave(BATCH)[:, None], values], 1), BATCH)


def plain_loop(routines, batches_in_update, epochs=1):
    module = Moody(routines)
    optimizer, batches = module.configure_optimizers(), list(loader(len(routines)))
    for start in list(range(0, len(batches), batches_in_update)) * epochs:
        optimizer.zero_grad()
        outputs = [module.loss(batch) for batch in batches[start : start + batches_in_update]]
        weighed = [output for output in outputs if output is not None and output["num_items"]]
        if weighed:
            total = sum(output["num_items"] for output in weighed)
            sum(output["loss"] * output["num_items"] / total for output in weighed).backward()
            nn.utils.clip_grad_norm_(module.parameters(), LIMIT)
            optimizer.step()
    return module.state_dict()


def with_small_buckets(name, **options):
    """So that a step has many collectives."""
    options["bucket_cap_mb"] = 100 / 2**20
    if name == "ddp":
        return L.strategies.DDPStrategy(**options)
    options["cpu_offload"] = name.endswith("offload")
    if name.startswith("fsdp"):
        return L.strategies.FSDPStrategy(**options)
    return L.strategies.ShardedStrategy(int(name[4]), **options)
