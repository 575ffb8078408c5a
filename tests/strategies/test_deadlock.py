"""Steps and hooks that call torch.distributed themselves: the right result, or an error long before the timeout."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup, assert_close, setups
from support.ranks import RankFailure, run_ranks
from support.sharding import BATCH, Net, compare, loader, samples


class CommunicatesInTheLastRound(Net):
    """Of the `world + 1` batches, only rank 0 has one in the second round."""

    def communicate(self, batch_idx):
        if batch_idx == 1:
            if self.options.get("barrier_first"):
                self.trainer.strategy.barrier()
            ranks = torch.ones(())
            dist.all_reduce(ranks)
            assert ranks == self.trainer.world_size

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.communicate(batch_idx)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))
        self.communicate(batch_idx)


def uneven_samples(setup):
    return samples(BATCH * (setup.world + 1))


def fit_and_validate(setup):
    module, reference = CommunicatesInTheLastRound(), Net()
    data = uneven_samples(setup)
    reference.by_hand(data.split(BATCH * setup.world))
    trainer = setup.trainer()
    trainer.fit(module, DataLoader(data, BATCH))
    assert_close(module.state_dict(), reference.state_dict())
    module.options["barrier_first"] = setup.strategy == "fsdp"  # the remedy that its error names
    [metrics] = trainer.validate(module, DataLoader(data, BATCH), verbose=False)
    assert_close(metrics["loss"], reference.loss(data).item())


@setups(2, 3, thorough=["ddp-2", "zero1-2", "zero2-3", "fsdp-3"])
def test_a_first_collective_in_an_uneven_last_round_gives_the_right_result(setup):
    setup.run(fit_and_validate)


def validate_without_the_barrier(setup):
    setup.trainer().validate(CommunicatesInTheLastRound(), DataLoader(uneven_samples(setup), BATCH))


class RunsDifferentLayers(Net):
    def training_step(self, batch, batch_idx):
        loss = self.blocks[: self.global_rank + 1](batch).mean()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.wait()
        return loss


def run_different_layers(setup):
    setup.trainer().fit(RunsDifferentLayers(), loader(setup))


class CallsAloneInASteadyRun(Net):
    def training_step(self, batch, batch_idx):
        if batch_idx == 5 and self.global_rank == 0:
            dist.barrier()
        return self.loss(batch)


def call_alone_in_a_steady_run(setup):
    setup.trainer().fit(CallsAloneInASteadyRun(), loader(setup, 8))


class SamplesOnRankZero(Net):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self(samples(1))
        dist.barrier()


def sample_on_rank_zero(setup):
    setup.trainer().fit(SamplesOnRankZero(), loader(setup))


class GathersOnRankZero(Net):
    def on_fit_end(self):
        if self.global_rank == 0:
            dist.all_gather_object([None] * self.trainer.world_size, "text")


def gather_on_rank_zero(setup):
    setup.trainer().fit(GathersOnRankZero(), loader(setup))


def wait_in_fabric(setup):
    fabric = L.Fabric(accelerator="cpu", devices=setup.world, strategy=setup.strategy)
    fabric.launch()
    fabric.setup(Net())
    dist.barrier() if fabric.is_global_zero else fabric.barrier()


def with_errors_in_a_file(function, setup):
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    function(setup)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("setup", "function", "expected"),
    [
        (Setup("fsdp", 2), validate_without_the_barrier, ["0 waits in torch.distributed.all_reduce", "in communicate"]),
        thorough(Setup("fsdp", 2), run_different_layers, ["work.wait()", "1 waits for the other ranks to help it"]),
        thorough(Setup("fsdp", 2), call_alone_in_a_steady_run, ["1 waits for the other ranks to help it"]),
        thorough(Setup("zero2", 2), call_alone_in_a_steady_run, ["0 waits in torch.distributed.barrier"]),
        thorough(Setup("ddp", 2), call_alone_in_a_steady_run, ["0 waits in torch.distributed.barrier"]),
        thorough(Setup("fsdp", 3), sample_on_rank_zero, ["Ranks 1, 2 wait in torch.distributed.barrier"]),
        thorough(
            Setup("ddp", 2), gather_on_rank_zero, ["all_gather_object", "Rank 1 waits for all ranks at the end of fit"]
        ),
        thorough(Setup("zero2", 2), wait_in_fabric, ["Rank 1 waits for all ranks at a barrier"]),
    ],
    ids=lambda value: getattr(value, "__name__", str(value) if isinstance(value, Setup) else ""),
)
def test_ranks_that_wait_for_each_other_are_named_with_the_remedy(setup, function, expected):
    with pytest.raises(RankFailure, match="Exit codes"):  # The run's own timeout is 30 minutes.
        run_ranks(setup.world, with_errors_in_a_file, function, setup)
    errors = Path("errors.txt").read_text()
    assert errors.count("wait for each other") == 1, errors
    assert all(part in errors for part in [*expected, "trainer.strategy.barrier()"]), errors


class HasASlowRank(Net):
    """Rank 0 is slow with a collective outstanding, which rank 1 begins only after an exchange."""

    def on_train_start(self):
        work = None if self.global_rank == 1 else dist.all_reduce(torch.ones(1), async_op=True)
        if self.global_rank == 0:
            time.sleep(6)
        self.trainer.strategy.barrier()
        (work or dist.all_reduce(torch.ones(1), async_op=True)).wait()

    def on_train_end(self):
        if self.global_rank == 1:
            time.sleep(6)
        dist.barrier()


def fit_with_a_slow_rank(setup):
    compare(setup, HasASlowRank)


@pytest.mark.thorough
def test_a_slow_rank_is_no_deadlock():
    Setup("zero2", 3).run(fit_with_a_slow_rank)
