"""The simulator knows a strategy only by its Layout and its options."""

import pytest
import torch

from fulmen.strategies import DDPStrategy, ShardedStrategy
from support.matrix import Setup
from support.models.planner import GPT, Wide

LAYER_BYTES = 4 * 257 * 256


def plan(model, strategy="auto", **options):
    return Setup(strategy, 1).trainer().plan(model, model.batch(), accelerator="cuda", verbose=False, **options)


class OneOwner(ShardedStrategy):
    def layout_for(self, module, optimizers, ranks, rank=0):
        layout = DDPStrategy().layout_for(module, optimizers, ranks, rank)
        layout.buckets.append(list(module.parameters()))
        layout.assign_owner(layout.buckets[0])
        return layout


def test_the_plan_follows_a_strategys_layout():
    assert plan(Wide(), devices=4)["zero1"].optimizer == pytest.approx(2 * 2 * LAYER_BYTES, rel=0.01)
    assert plan(Wide(), OneOwner(stage=1), devices=4)["zero1"].optimizer == 2 * 8 * LAYER_BYTES


def test_the_host_has_room_for_the_owner_of_the_largest_weight():
    with torch.device("meta"):
        model = GPT(width=64, words=100_000)
    embedding = model.embed.weight.nbytes
    # A copy of the weight, its gradient, and Adam's two moments.
    assert plan(model, devices=8)["zero2_offload"].host >= 4 * embedding
