"""Models drawn from the habits of real code equal their plain loop, under any strategy and across a resume."""

import os
import random
import traceback
from functools import partial

import pytest
from torch import optim

import fulmen as L
from support.matrix import DISTRIBUTED, Setup, assert_close
from support.models import habits
from support.models.habits import HOOKS, READS, WRITES, Habits, habit_loader
from support.ranks import run_ranks

EPOCHS = 2
STRATEGIES = {1: ["auto", "offload", "disk"], 2: [*DISTRIBUTED, "fsdp", "zero2_offload", "fsdp_offload"]}
# A large eps, because dividing by a gradient near zero would magnify rounding.
OPTIMIZERS = [
    partial(optim.SGD, lr=0.02, momentum=0.5, weight_decay=0.1),
    partial(optim.AdamW, lr=0.01, eps=1e-2, weight_decay=0.5),
    partial(optim.Adagrad, lr=0.02, eps=1e-2),
    partial(optim.Adafactor, lr=0.01, eps=(1e-3, 1e-3)),
]
RESTRUCTURINGS = [habits.parametrizes, habits.prunes, habits.prunes_for_good]


def draw(seed, ranks):
    """A strategy, the arguments of a module, the number of batches, and the update to resume from, if any."""
    generator = random.Random(seed)
    choice = generator.choice
    batches = generator.randint(ranks + 1, 3 * ranks)
    updates = EPOCHS * -(-batches // ranks)
    resume = choice([None, generator.randint(1, updates - 1)])
    writes = []
    for _ in range(generator.randint(0, 3)):
        place = choice(["forward", "forward", "step", *HOOKS])
        layer = choice(["blocks.0.inner", "blocks.1.inner", *([] if place == "forward" else ["head", "more.0.inner"])])
        writes.append((place, choice(WRITES), layer, choice([None, 0, generator.randrange(updates)])))
    reads = [(choice(["step", "step", *HOOKS]), choice(READS)) for _ in range(generator.randint(0, 2))]
    if resume is None and generator.random() < 0.3:  # a checkpoint would have other keys than a new module
        writes.append(("on_train_batch_start", choice(RESTRUCTURINGS), "more.0.inner", generator.randrange(updates)))
        writes = [write for write in writes if write[2] != "more.0.inner" or write[1] in RESTRUCTURINGS]
    arguments = {"writes": writes, "reads": reads, "optimizer": choice(OPTIMIZERS)}
    arguments |= {"skips": generator.random() < 0.4, "weighs_nothing": generator.random() < 0.4}
    return choice(STRATEGIES[min(ranks, 2)]), arguments, batches, resume


def check(seed, ranks):
    strategy, arguments, batches, resume = draw(seed, ranks)
    setup, data = Setup(strategy, ranks), habit_loader(batches, seed)
    reference, module = Habits(**arguments).by_hand(data, ranks, EPOCHS), Habits(**arguments)
    saving = L.callbacks.ModelCheckpoint(str(seed), "{step}", every_n_train_steps=resume, save_top_k=-1)
    setup.trainer(max_epochs=EPOCHS, callbacks=[saving] if resume else []).fit(module, data)
    assert_close(module.state_dict(), reference.state_dict(), 1e-4)
    assert [value for *_, value in module.seen] == pytest.approx([value for *_, value in reference.seen], abs=1e-4)
    if resume:
        module, other = Habits(**arguments), Setup(random.Random(seed).choice(STRATEGIES[min(ranks, 2)]), ranks)
        other.trainer(max_epochs=EPOCHS).fit(module, data, ckpt_path=os.path.join(str(seed), f"step={resume}.ckpt"))
        assert_close(module.state_dict(), reference.state_dict(), 1e-4)


def check_all(seeds, ranks):
    for seed in seeds:
        try:
            check(seed, ranks)
        except Exception as error:
            raise AssertionError(f"Seed {seed}: {draw(seed, ranks)}\n{traceback.format_exc()}") from error


def cases():
    """A few draws by default, and 500 in all."""
    for ranks, first, count in ((1, 0, 100), (2, 100, 250), (3, 350, 150)):
        marks = [pytest.mark.thorough] if ranks == 3 else []
        yield pytest.param(range(first, first + 4), ranks, id=f"{ranks}-{first}", marks=marks)
        for start in range(first + 4, first + count, 25):
            seeds = range(start, min(start + 25, first + count))
            yield pytest.param(seeds, ranks, id=f"{ranks}-{start}", marks=pytest.mark.thorough)


@pytest.mark.parametrize(("seeds", "ranks"), list(cases()))
def test_a_random_model_equals_its_plain_loop(seeds, ranks):
    check_all(seeds, ranks) if ranks == 1 else run_ranks(ranks, check_all, seeds, ranks, timeout=220)
