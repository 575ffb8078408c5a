"""From three ranks on, a sum depends on the order of its terms, so a resumed run must keep that order too."""

import pytest
import torch

from support.matrix import setups
from support.resuming import SavesEverywhere, assert_identical, train

STRATEGIES = ["ddp", "zero2", "fsdp"]


class SavesWithoutGradients(SavesEverywhere):
    on_train_batch_end = torch.no_grad()(SavesEverywhere.save)


def resume_from(setup, points, options):
    saver = SavesWithoutGradients()
    unbroken = train(setup, callbacks=[saver], **options)
    assert_identical(train(setup, **options), unbroken, "saving changed the run")
    for point in points:
        assert_identical(train(setup, saver.paths[point], seed=1, **options), unbroken, saver.paths[point])
    return unbroken["counts"]["update"]


@setups(3, strategies=STRATEGIES)
@pytest.mark.parametrize(
    ("points", "options", "updates"),
    [
        pytest.param([0, 4], {}, 6, marks=pytest.mark.thorough),
        ([0, 8], {"accumulate_grad_batches": 2, "val_check_interval": 1}, 4),
    ],
    ids=["plain", "inside-a-window"],
)
def test_a_resume_on_three_ranks_is_bit_identical(setup, points, options, updates):
    assert setup.run(resume_from, points, {"max_epochs": 2, **options}) == [updates] * 3
