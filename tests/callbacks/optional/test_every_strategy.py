"""The optional callbacks give one process's weights under every strategy, and resume exactly."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.func import functional_call
from torch.nn.utils import prune

import fulmen as L
from fulmen import callbacks
from fulmen.callbacks.optional.spike import TrainingSpikeException
from support.matrix import EVERY, Rows, Setup, assert_close, setups
from support.models.tuned import Model
from support.sharding import run_checks

SLOW = ["offload-1", "disk-1", "ddp-2", "zero1-2", "zero2-2", "zero2_offload-2", "fsdp_offload-2"]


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


class SavesAt(callbacks.ModelCheckpoint):
    def __init__(self, folder, steps):
        super().__init__(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
        self.steps = steps

    def _should_skip_saving_checkpoint(self, trainer):
        return trainer.global_step not in self.steps or super()._should_skip_saving_checkpoint(trainer)


def train(setup, case, folder=None, ckpt_path=None):
    make, has_norm, steps = CASES[case]
    model = Model(has_norm, seed=ckpt_path is not None, batch_size=4 // setup.world)
    savers = [SavesAt(folder, steps)] if folder else []
    trainer = setup.trainer(callbacks=[make(), *savers], max_epochs=3, limit_val_batches=0)
    trainer.fit(model, ckpt_path=ckpt_path)
    return model.state_dict()


def same_weights_and_exact_resumes(setup, cases=CASES):
    for case in cases:
        _, has_norm, steps = CASES[case]
        weights = train(setup, case, case)
        if setup.world == 1 or not has_norm:  # Each rank normalises its own batch.
            assert_close(weights, train(Setup("auto", 1), case))
        for step in steps:
            assert_close(train(setup, case, None, f"{case}/step={step}.ckpt"), weights, 0)


def test_each_pruning_rewinds_to_the_first_weights():
    model, reference = Model(), Model()
    pruning = callbacks.ModelPruning("l1_unstructured", [(model.backbone[0].up, "weight")], amount=3)
    Setup("auto", 1).trainer(callbacks=[pruning], max_epochs=4, max_steps=14).fit(model)

    layer, optimizer = reference.backbone[0].up, reference.configure_optimizers()
    weight, first, mask = layer.weight, layer.weight.detach().clone(), torch.ones(15)
    for step, batch in enumerate([*reference.train_dataloader()] * 3 + [*reference.train_dataloader()][:2], 1):
        optimizer.zero_grad()
        masked = {"backbone.0.up.weight": weight * mask.view(5, 3)}
        (functional_call(reference, masked, batch) - batch.sum(1, keepdim=True).sin()).square().mean().backward()
        optimizer.step()
        if step % 4 == 0:
            mask[(weight.flatten().abs() / mask).topk(3, largest=False).indices] = 0
            weight.data.copy_(first)
    weight.data.mul_(mask.view(5, 3))
    assert mask.sum() == 6
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(("rates", "start"), [(0.1, 1), ([0.1, 0.02], 2)], ids=["during", "before"])
def test_swa_with_a_group_that_fine_tuning_adds(rates, start):
    def fit(*savers, ckpt_path=None):
        both = [Unfreezing(), callbacks.StochasticWeightAveraging(rates, start, annealing_epochs=1)]
        model, trainer = Model(), Setup("auto", 1).trainer(callbacks=[*both, *savers], max_epochs=3)
        trainer.fit(model, ckpt_path=ckpt_path)
        assert trainer.optimizers[0].param_groups[1]["lr"] == pytest.approx(0.1 if rates == 0.1 else 0.02)
        return model.state_dict()

    expected = fit(SavesAt("out", [6]))
    assert_close(fit(ckpt_path="out/step=6.ckpt"), expected, 0)


def test_pruning_with_fine_tuning_resumes_also_with_no_epoch_left():
    def fit(*savers, ckpt_path=None):
        model, both = Model(), [Unfreezing(), callbacks.ModelPruning("l1_unstructured", amount=0.2)]
        Setup("auto", 1).trainer(callbacks=[*both, *savers], max_epochs=3).fit(model, ckpt_path=ckpt_path)
        return model.state_dict()

    expected = fit(SavesAt("out", [6]), callbacks.ModelCheckpoint("out", "{epoch}", save_top_k=-1))
    for name in ("step=6", "epoch=1", "epoch=2"):
        assert_close(fit(ckpt_path=f"out/{name}.ckpt"), expected, 0)


def test_a_second_fit_unfreezes_the_backbone_again():
    trainer, model = Setup("auto", 1).trainer(callbacks=[callbacks.BackboneFinetuning(0)]), Model()
    trainer.fit(model)
    trainer.max_epochs = 2
    trainer.fit(model)
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == pytest.approx([0.05, 0.005])
    assert all(parameter.requires_grad for parameter in model.parameters())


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


def model_checkpoint_saves_after_all_ranks_fail(setup):
    class FailsInsideTheStep(Model):
        def training_step(self, batch, batch_idx):
            if self.global_step == 6:
                self.backbone[0](batch)
                raise KeyError("the user's own")
            return self.loss(batch)

    model = FailsInsideTheStep(batch_size=4 // setup.world)
    with pytest.raises(KeyError, match="the user's own"):
        setup.trainer(callbacks=[callbacks.ModelCheckpoint("failed", save_on_exception=True)], max_epochs=2).fit(model)
    expected = Model()
    Setup("auto", 1).trainer(max_epochs=2, max_steps=6).fit(expected)
    assert_close(dict(L.load_checkpoint("failed/epoch=1-step=6.ckpt")["state_dict"]), dict(expected.state_dict()))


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


@pytest.mark.filterwarnings("ignore:This resume may not be exact")
@setups(1, 2, strategies=EVERY, thorough=[*SLOW, "fsdp-2"])
def test_every_callback(setup):
    pytest.importorskip("rich")
    failures = [resumes_after_all_ranks_fail, model_checkpoint_saves_after_all_ranks_fail]
    run_checks(setup, [same_weights_and_exact_resumes, *failures, stops_on_time_and_on_a_spike])


def test_some_on_sharded_weights():
    cases = partial(same_weights_and_exact_resumes, cases=["random pruning"])
    run_checks(Setup("fsdp", 2), [cases, model_checkpoint_saves_after_all_ranks_fail])


def fails_alone(setup):
    with pytest.raises((KeyError, RuntimeError)) as caught:  # The other rank loses its connection.
        fit_with_rescue(setup, [1], wait_seconds=0.2)
    return caught.type


@pytest.mark.thorough
@setups(2, strategies=["ddp", "fsdp"])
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


def test_a_timer_keeps_running_when_a_resume_repeats_the_start_of_an_epoch():
    class EpochTimer(callbacks.Timer):
        def on_train_epoch_start(self, trainer, pl_module):
            self.before = self.time_elapsed()

    timer, saver = EpochTimer(), callbacks.ModelCheckpoint("out", "{step}", every_n_train_steps=3)
    Setup("auto", 1).trainer(callbacks=[EpochTimer(), saver]).fit(Model())
    Setup("auto", 1).trainer(callbacks=[timer]).fit(Model(), ckpt_path="out/step=3.ckpt")
    assert timer.end_time() > timer.start_time() and timer.time_elapsed() > timer.before


def test_pruning_refuses_an_average():
    both = [callbacks.ModelPruning("l1_unstructured"), callbacks.StochasticWeightAveraging(0.1)]
    with pytest.raises(ValueError, match="prune in another"):
        Setup("auto", 1).trainer(callbacks=both).fit(Model())


class OwnTransfer(callbacks.StochasticWeightAveraging):
    def transfer_weights(self, source, target):
        pass


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: callbacks.LambdaCallback(on_trian_start=print), {}, "'on_train_start'"),
        (lambda: callbacks.Timer("an hour"), {}, "DD:HH:MM:SS"),
        (lambda: callbacks.GradientAccumulationScheduler({0: 0}), {}, r"scheduling\[0\]"),
        (lambda: callbacks.GradientAccumulationScheduler({0: 2}), {"accumulate_grad_batches": 3}, "would override"),
        (lambda: callbacks.StochasticWeightAveraging([0.1, 0.2], 1), {}, "one for each"),
        (lambda: callbacks.StochasticWeightAveraging(0.1), {"max_epochs": -1}, "Give an epoch"),
        (lambda: OwnTransfer(0.1), {}, "Override avg_fn"),
        (lambda: callbacks.ModelPruning("l1_unstructurd"), {}, "'l1_unstructured'"),
        (lambda: callbacks.ModelPruning("random_structured", pruning_dim=0), {}, "use_global_unstructured=False"),
        (lambda: callbacks.ModelPruning("l1_unstructured", [(Model().head, "weight")]), {}, "no parameter of Model"),
        (lambda: callbacks.DeviceStatsMonitor(), {}, "Give the Trainer a logger"),
    ],
)
def test_bad_settings(make, options, message):
    with pytest.raises(ValueError, match=message):
        Setup("auto", 1).trainer(callbacks=[make()], **options).fit(Model())
