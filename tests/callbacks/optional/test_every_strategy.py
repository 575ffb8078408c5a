"""The optional callbacks give one process's weights under every strategy, and resume exactly."""

import os
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

import fulmen as L
from fulmen import callbacks
from fulmen.callbacks.optional.spike import TrainingSpikeException
from support.matrix import Rows, Setup, assert_close, setups
from support.models.tuned import Model
from support.sharding import run_checks

STRATEGIES = ["disk", "ddp", "zero2", "fsdp"]


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone, train_bn=False)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.backbone, optimizer, initial_denom_lr=2)


#: Each with whether the model has BatchNorm, and the steps to resume from. An epoch has 4.
CASES = {
    "accumulation": (lambda: callbacks.GradientAccumulationScheduler({1: 2}), False, [5]),
    "swa": (lambda: callbacks.StochasticWeightAveraging(0.1, 2, annealing_epochs=2), False, [4, 6, 12]),
    "swa and BatchNorm": (lambda: callbacks.StochasticWeightAveraging(0.1, 2), True, [10, 13]),
    "backbone": (lambda: callbacks.BackboneFinetuning(1), False, [6, 10]),
    "unfreezing BatchNorm": (Unfreezing, True, [2, 10]),
    "pruning": (lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2), False, [2, 6]),
    "random pruning": (
        lambda: callbacks.ModelPruning("random_unstructured", resample_parameters=True, make_pruning_permanent=False),
        False,
        [6],
    ),
}


def train(setup, case, folder, ckpt_path=None):
    make, has_norm, _ = CASES[case]
    model = Model(has_norm, seed=ckpt_path is not None, batch_size=4 // setup.world)
    saver = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    savers = [] if ckpt_path else [saver]
    trainer = setup.trainer(callbacks=[make(), *savers], max_epochs=3, limit_val_batches=0)
    trainer.fit(model, ckpt_path=ckpt_path)
    return model.state_dict()


def same_weights_and_exact_resumes(setup, cases):
    for case in cases:
        _, has_norm, steps = CASES[case]
        weights = train(setup, case, case)
        if setup.world == 1 or not has_norm:  # Each rank normalises its own batch.
            assert_close(weights, train(Setup("auto", 1), case, f"{case}-alone-{os.getpid()}"))
        for step in steps:
            assert_close(train(setup, case, None, f"{case}/step={step}.ckpt"), weights, 0)


@setups(1, 2, strategies=STRATEGIES, thorough=["disk-1", "ddp-2", "zero2-2", "fsdp-2"])
def test_weights_and_resumes(setup):
    setup.run(same_weights_and_exact_resumes, list(CASES))


def test_a_run_that_is_cut_short_resumes_its_pruning_and_the_file_loads_plainly():
    def fit(ckpt_path=None, **options):
        model = Model()
        saver = callbacks.ModelCheckpoint("out", save_top_k=0, save_last=True, every_n_train_steps=99)
        pruning = callbacks.ModelPruning("l1_unstructured", use_lottery_ticket_hypothesis=False)
        Setup("auto", 1).trainer(callbacks=[pruning, saver], max_epochs=3, **options).fit(model, ckpt_path=ckpt_path)
        assert not prune.is_pruned(model)
        return model.state_dict()

    stopped = fit(max_steps=6)
    assert_close(Model.load_from_checkpoint("out/last.ckpt").state_dict(), stopped, 0)
    assert_close(fit("out/last.ckpt"), fit(), 0)


class Failing(Model):
    """After 6 updates, on the ranks in `failing`."""

    failing = ()

    def on_train_batch_end(self, *args):
        if self.global_step == 6 and self.global_rank in self.failing:
            raise KeyError("the user's own")


def fit_with_rescue(setup, failing=(), **options):
    model = Failing(batch_size=4 // setup.world)
    model.failing = failing
    rescue = callbacks.OnExceptionCheckpoint("rescue", **options)
    setup.trainer(callbacks=[rescue], max_epochs=3, enable_checkpointing=True).fit(model)
    return model


def resumes_after_all_ranks_fail(setup):
    expected = fit_with_rescue(setup).state_dict()
    with pytest.raises(KeyError, match="the user's own"):
        fit_with_rescue(setup, range(setup.world), wait_seconds=60)
    assert L.load_checkpoint("rescue/on_exception.ckpt")["global_step"] == 6
    resumed = fit_with_rescue(setup, range(setup.world))  # From the start, it would fail again.
    assert_close(resumed.state_dict(), expected, 0)
    assert not Path("rescue/on_exception.ckpt").exists()


def stops_on_time_and_on_a_spike(setup):
    class Spiking(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + 1000 * (self.global_step == 6 and self.global_rank == setup.world - 1)

    rows = Rows()
    timer = callbacks.Timer({"hours": 0 if int(os.environ.get("RANK", 0)) == setup.world - 1 else 1})
    monitors = [timer, callbacks.DeviceStatsMonitor(), callbacks.RichProgressBar(), callbacks.RichModelSummary()]
    trainer = setup.trainer(callbacks=monitors, logger=rows, log_every_n_steps=1, min_steps=2, enable_progress_bar=True)
    model = Model(batch_size=2)
    model.example_input_array = torch.zeros(2, 3)
    trainer.fit(model)
    assert trainer.global_step == 2
    assert len(rows.column("DeviceStatsMonitor.on_train_batch_end/cpu_percent")) == 2 * trainer.is_global_zero
    with pytest.raises(TrainingSpikeException, match="batch 2"):
        setup.trainer(callbacks=[callbacks.SpikeDetection(rtol=50)], max_epochs=2).fit(
            Spiking(batch_size=4 // setup.world)
        )


@setups(1, 2, strategies=STRATEGIES, thorough=["disk-1", "ddp-2", "zero2-2"])
def test_failures_and_stops(setup):
    pytest.importorskip("rich")
    run_checks(setup, [resumes_after_all_ranks_fail, stops_on_time_and_on_a_spike])


def fails_alone(setup):
    with pytest.raises((KeyError, RuntimeError)) as caught:  # The other rank loses its connection.
        fit_with_rescue(setup, [1], wait_seconds=0.2)
    return caught.type


@setups(2, strategies=STRATEGIES, thorough=["ddp-2", "zero2-2"])
def test_a_rank_that_fails_alone_leaves_the_last_epochs_checkpoint(setup):
    assert setup.run(fails_alone)[1] is KeyError
    assert L.load_checkpoint("rescue/on_exception.ckpt")["global_step"] == 4


def test_a_timer_and_a_spike_detector_go_on_where_they_were():
    def fit(*extra, ckpt_path=None, **options):
        timer, spikes = callbacks.Timer("00:01:00:00"), callbacks.SpikeDetection(window=3, rtol=99)
        trainer = Setup("auto", 1).trainer(callbacks=[timer, spikes, *extra], **options)
        trainer.fit(Model(), ckpt_path=ckpt_path)
        return trainer, timer, spikes

    def add_an_hour(trainer, module, checkpoint):
        checkpoint["callbacks"]["Timer"]["time_elapsed"]["train"] += 3600

    fit(callbacks.ModelCheckpoint("out", "{step}", every_n_train_steps=3))
    assert fit(ckpt_path="out/step=3.ckpt")[2].state_dict() == fit()[2].state_dict()
    trainer, timer, _ = fit(callbacks.LambdaCallback(on_load_checkpoint=add_an_hour), ckpt_path="out/step=3.ckpt")
    assert trainer.global_step == 3 and timer.time_remaining() < 0


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: callbacks.LambdaCallback(on_trian_start=print), {}, "'on_train_start'"),
        (lambda: callbacks.Timer("an hour"), {}, "DD:HH:MM:SS"),
        (lambda: callbacks.GradientAccumulationScheduler({0: 0}), {}, r"scheduling\[0\]"),
        (lambda: callbacks.GradientAccumulationScheduler({0: 2}), {"accumulate_grad_batches": 3}, "would override"),
        (lambda: callbacks.StochasticWeightAveraging([0.1, 0.2], 1), {}, "one for each"),
        (lambda: callbacks.StochasticWeightAveraging(0.1), {"max_epochs": -1}, "Give an epoch"),
        (lambda: callbacks.ModelPruning("l1_unstructurd"), {}, "'l1_unstructured'"),
        (lambda: callbacks.ModelPruning("random_structured", pruning_dim=0), {}, "use_global_unstructured=False"),
        (lambda: callbacks.ModelPruning("l1_unstructured", [(Model().head, "weight")]), {}, "no parameter of Model"),
        (lambda: callbacks.DeviceStatsMonitor(), {}, "Give the Trainer a logger"),
    ],
)
def test_bad_settings(make, options, message):
    with pytest.raises(ValueError, match=message):
        Setup("auto", 1).trainer(callbacks=[make()], **options).fit(Model())
