"""Tensor parallel over NCCL. The same test runs on the CPU, so that it is known to be sound."""

from functools import partial

import pytest
import torch

import fulmen as L
from support.gpus import GPUS, OnGPUs, needs_two_gpus
from support.matrix import Setup, assert_close, weights
from support.models.tensor_parallel import CLIP, PLAN, Net, loader, plain_loop
from support.ranks import run_ranks


def fit_in_every_precision(kind, ranks):
    plan = PLAN | {"embedding": "embedding_rowwise", "head": "vocabulary_colwise"}
    right = dict(plain_loop(Net(), loader(), ranks // 2))
    for sharded, precision in [(False, "32-true"), (True, "32-true"), (False, "16-mixed"), (True, "bf16-mixed")]:
        if kind is OnGPUs and "bf16" in precision and not torch.cuda.is_bf16_supported():
            continue
        strategy = L.strategies.ModelParallelStrategy(tensor_parallel_size=2, plan=plan, sharded=sharded)
        trainer = kind(strategy, ranks).trainer(
            precision=precision, gradient_clip_val=CLIP, callbacks=[L.callbacks.EMA()]
        )
        module = Net(optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.01, fused=True))
        trainer.fit(module, loader(), loader(5))
        assert_close(weights(trainer), right, 1e-4 if precision == "32-true" else 0.1)
        first, *others = trainer.strategy.gather(module.state_dict())
        assert_close(others, [first] * len(others), 0)


@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=pytest.mark.thorough), pytest.param("cuda", marks=needs_two_gpus)]
)
def test_the_weights_are_those_of_a_plain_loop_and_equal_on_all_ranks(kind):
    ranks = 4 if GPUS >= 4 and kind == "cuda" else 2
    run_ranks(ranks, fit_in_every_precision, OnGPUs if kind == "cuda" else Setup, ranks)
