"""A steady step has one exchange, and a rank that departs from the learnt order still gets a plain loop's result."""

import sys
from itertools import pairwise

import pytest
import torch
from torch import nn

import fulmen as L
from fulmen.strategies.comm import messages
from support.matrix import DISTRIBUTED, Setup, assert_close, setups, weights
from support.models import moody
from support.models.moody import Moody, Routine

ALL = [*DISTRIBUTED, "zero2_offload", "fsdp_offload"]


def fit(setup, module, strategy_options=None, ckpt_path=None, **options):
    strategy = moody.with_small_buckets(setup.strategy, **strategy_options or {})
    trainer = setup.trainer(strategy=strategy, gradient_clip_val=moody.LIMIT, **options)
    trainer.fit(module, moody.loader(len(module.routines)), ckpt_path=ckpt_path)
    return trainer


def exchanges_of_steps(module):
    return [after - before for before, after in pairwise(module.exchanges)]


class Watched(Moody):
    """It notes the steps in which anything was pickled for another rank."""

    def __init__(self, steps, depth):
        super().__init__([Routine(blocks=tuple(range(depth)))] * steps)
        self.blocks = nn.ModuleList(moody.Block() for _ in range(depth))
        self.pickled_in = set()

    def training_step(self, batch, batch_idx):
        def watch(frame, event, argument):
            if frame.f_code is messages.encode.__code__:
                self.pickled_in.add(batch_idx)

        sys.setprofile(watch if batch_idx == 9 else None)
        outputs = super().training_step(batch, batch_idx)
        self.log("loss", outputs["loss"], on_epoch=True)
        return outputs


def one_exchange_a_step(setup):
    for depth, options in [(2, {}), (8, {"callbacks": [L.callbacks.EMA()]}), (3, {"accumulate_grad_batches": 2})]:
        module = Watched(12 * setup.world, depth)
        fit(setup, module, **options)
        assert exchanges_of_steps(module)[6:] == [1] * 5, (depth, exchanges_of_steps(module))
        assert not module.pickled_in


def departures(setup, seeds, strategy_options=None):
    steady = 0
    for seed in seeds:
        routines, accumulate = moody.routines(seed, setup.world, rounds=24), 1 + seed % 2
        module = Moody(routines)
        trainer = fit(setup, module, strategy_options, accumulate_grad_batches=accumulate, max_epochs=2)
        expected = moody.plain_loop(routines, setup.world * accumulate, epochs=2)
        torch.testing.assert_close(weights(trainer), expected, rtol=1e-4, atol=1e-5, msg=lambda text: f"{seed} {text}")  # noqa: B023
        steady += exchanges_of_steps(module).count(1)
    assert steady > len(seeds), "the ranks never kept to a learnt order"


def resumes(setup, seed, stops, strategy_options=None):
    routines, options = moody.routines(seed, setup.world, rounds=16), {"accumulate_grad_batches": 1 + seed % 2}
    saves = L.callbacks.ModelCheckpoint(f"run-{seed}", "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = weights(fit(setup, Moody(routines), strategy_options, callbacks=[saves], **options))
    assert_close(weights(fit(setup, Moody(routines), strategy_options, **options)), unbroken, tolerance=0)
    for step in stops:
        trainer = fit(setup, Moody(routines), strategy_options, f"run-{seed}/step={step}.ckpt", **options)
        assert_close(weights(trainer), unbroken, tolerance=0)


def quick_checks(setup):
    one_exchange_a_step(setup)
    departures(setup, [1])
    resumes(setup, 0, [7])


@setups(2, strategies=ALL, thorough=["zero1-2", "zero2_offload-2", "fsdp_offload-2"])
def test_steady_steps_and_departures(setup):
    setup.run(quick_checks)


def many_checks(setup, strategy_options=None):
    departures(setup, [0, *range(2, 10)], strategy_options)
    for seed in (1, 2):
        resumes(setup, seed, range(1, 8), strategy_options)


@pytest.mark.thorough
@setups(3, strategies=DISTRIBUTED)
def test_many_departures_and_resumes_among_them(setup):
    setup.run(many_checks)


@pytest.mark.thorough
@pytest.mark.parametrize("sharding", ["FULL_SHARD", "SHARD_GRAD_OP"])
def test_departures_under_hybrid_sharding(sharding):
    Setup("fsdp", 4).run(departures, range(4), {"device_mesh": (2, 2), "sharding_strategy": sharding})


class StopsAlone(Moody):
    def training_step(self, batch, batch_idx):
        self.trainer.should_stop |= batch_idx == 6 and self.global_rank == 1
        return super().training_step(batch, batch_idx)


def stops_in_steady_state(setup):
    for name in DISTRIBUTED:
        assert fit(Setup(name, setup.world), StopsAlone([Routine()] * 24)).global_step == 7


def test_one_rank_can_stop_a_steady_run_in_the_same_step():
    Setup("ddp", 2).run(stops_in_steady_state)
