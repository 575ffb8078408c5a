"""The optional callbacks, and subclasses of the usual ones, give what they give under Lightning."""

import importlib
import inspect
import json
import types
from pathlib import Path

import pytest
import torch

import fulmen as L
from support.models.tuned import Model, under
from support.parity import close, compare, lightning, loader


class Scheduled:
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def pruning(method="l1_unstructured", **options):
    return "ModelPruning", {"pruning_fn": method, "amount": 0.2, **options}, {}


CASES = {
    "accumulation": ("GradientAccumulationScheduler", {"scheduling": {1: 2, 3: 4}}, {}),
    "swa": ("StochasticWeightAveraging", {"swa_lrs": 0.1, "swa_epoch_start": 0.5, "annealing_epochs": 2}, {}),
    "swa with BatchNorm": (
        "StochasticWeightAveraging",
        {"swa_lrs": [0.1], "swa_epoch_start": 2, "annealing_strategy": "linear"},
        {"norm": True},
    ),
    "backbone": ("BackboneFinetuning", {"unfreeze_backbone_at_epoch": 1, "backbone_initial_ratio_lr": 0.3}, {}),
    "backbone with BatchNorm": (
        "BackboneFinetuning",
        {"unfreeze_backbone_at_epoch": 2, "train_bn": False},
        {"norm": True},
    ),
    # On a CPU, Lightning trains its copy of the first weights after it has put them back once.
    "lottery ticket": pruning(use_lottery_ticket_hypothesis=lambda epoch: epoch == 1),
    "masks that stay": pruning(use_lottery_ticket_hypothesis=False, make_pruning_permanent=False),
    "rows": pruning(
        "ln_structured",
        use_global_unstructured=False,
        pruning_dim=0,
        pruning_norm=2,
        parameter_names=["weight"],
        use_lottery_ticket_hypothesis=False,
    ),
}
QUICK = ["accumulation", "swa with BatchNorm", "backbone", "lottery ticket"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "case", [case if case in QUICK else pytest.param(case, marks=pytest.mark.thorough) for case in CASES]
)
def test_weights_and_counters(case):
    name, options, model_options = CASES[case]

    def script(session):
        model = under(session.L, *([Scheduled] if "swa" in case else []))(**model_options)
        callback = getattr(session.L.callbacks, name)(**options)
        trainer = session.trainer([callback], watch=False, max_epochs=4, enable_checkpointing=True, logger=False)
        trainer.fit(model)
        session.see(model.state_dict(), trainer.global_step, trainer.current_epoch, trainer.max_epochs)
        session.see([group["lr"] for group in trainer.optimizers[0].param_groups], trainer.callback_metrics)
        session.see(torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)["state_dict"])

    compare(script)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ["swa", "backbone"])
def test_a_checkpoint_of_lightning_resumes(case):
    name, options, _ = CASES[case]

    def fit(library, ckpt_path=None):
        model = under(library)()
        saver = library.callbacks.ModelCheckpoint(library.__name__, "{epoch}", save_top_k=-1)
        callbacks = [getattr(library.callbacks, name)(**options), saver]
        trainer = library.Trainer(max_epochs=4, callbacks=callbacks, logger=False, enable_progress_bar=False)
        trainer.fit(model, ckpt_path=ckpt_path)
        return model.state_dict()

    expected = fit(lightning)
    torch.testing.assert_close(fit(L, "lightning.pytorch/epoch=2.ckpt"), expected)


def test_lambda_callback_device_stats_and_timer():
    def script(session):
        callbacks = session.L.callbacks
        watch = callbacks.LambdaCallback(
            setup=lambda trainer, module, stage: session.see(stage),
            on_train_batch_end=lambda *args: session.see(args[-1]),
        )
        timer = callbacks.Timer({"seconds": 1e-6}, interval="epoch")
        rows = []
        trainer = session.trainer([watch, callbacks.DeviceStatsMonitor()], False, max_epochs=1, log_every_n_steps=2)
        trainer.logger.log_metrics = lambda metrics, step: rows.append((step, sorted(metrics)))
        trainer.fit(session.Model(), loader(), loader())
        session.see([row for row in rows if "Device" in row[1][0]])
        torch.manual_seed(0)  # Lightning's validation has drawn from training's stream.
        session.fit(val=loader(), callbacks=[timer], watch=False, max_epochs=3, min_epochs=2)
        session.see(timer.time_elapsed("train") > timer.time_elapsed("validate") > 0, timer.time_elapsed("test"))

    assert len(compare(script)[5][0]) == 8  # Before and after two batches of training and two of validation.


def test_spike_detection():
    def script(session):
        class Spiking(session.Model):
            def training_step(self, batch, batch_idx):
                return self.loss(batch) * 0 + [3.0, 1.0, 2.0, 5.0, 9.0, 1.0][batch_idx]

        with pytest.raises(RuntimeError, match=r"spike.* batch 4"):
            session.fit(Spiking(), loader(6), callbacks=[session.L.callbacks.SpikeDetection(window=3)], max_epochs=1)
        session.see(json.loads(Path("skip_batches.json").read_text()))

    assert compare(script)[-1] == [[3, 4]]


def test_spike_detection_under_fabric():
    def script(session):
        root = "fulmen" if session.L is L else "lightning"
        detector = importlib.import_module(f"{root}.fabric.utilities.spike").SpikeDetection(window=2, rtol=0.5)
        fabric = importlib.import_module(root).Fabric(accelerator="cpu", callbacks=[detector])
        with pytest.raises(RuntimeError, match=r"spike.* batch 3"):
            for index, loss in enumerate(torch.tensor([3.0, 1.0, 2.0, 5.0])):
                fabric.call("on_train_batch_end", fabric=fabric, loss=loss, batch=None, batch_idx=index)
                session.see(detector.running_mean.compute(), detector.last_val)
        session.see(json.loads(Path("skip_batches.json").read_text()))

    assert compare(script)[-2:] == [[1.5, 2.0], [[2, 3]]]


def test_the_helpers_of_swa():
    def script(session):
        swa = session.L.callbacks.StochasticWeightAveraging
        mean, count, target = Model(), torch.tensor(0), Model()
        for seed in (1, 2, 3):
            swa.update_parameters(mean, Model(seed=seed), count, swa.avg_fn)
        swa.transfer_weights(mean, target)
        session.see(count, target.state_dict())

    compare(script)


ARGUMENTS = {
    "EarlyStopping": "val",
    "GradientAccumulationScheduler": {0: 1},
    "ModelPruning": "l1_unstructured",
    "OnExceptionCheckpoint": ".",
    "StochasticWeightAveraging": 0.1,
    "ThroughputMonitor": len,
}


@pytest.mark.parametrize("name", lightning.callbacks.__all__)
def test_every_public_member_is_there_with_its_arguments(name):
    def arguments(method):
        parameters = inspect.signature(method).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    pytest.importorskip("rich")
    given = [ARGUMENTS[name]] if name in ARGUMENTS else []
    theirs, ours = (getattr(library.callbacks, name)(*given) for library in (lightning, L))
    members = [member for member in dir(theirs) if member[0] != "_"]
    assert [member for member in members if member not in dir(ours)] == []
    for member in members if name == "LambdaCallback" else [*members, "__init__"]:  # That takes its hooks by name.
        if isinstance(inspect.getattr_static(theirs, member), types.FunctionType | staticmethod):
            expected = arguments(getattr(theirs, member))
            assert arguments(getattr(ours, member))[: len(expected)] == expected, member
    bases = [base.__name__ for base in type(theirs).__mro__ if base.__name__ in lightning.callbacks.__all__]
    assert all(isinstance(ours, getattr(L.callbacks, base)) for base in bases)


def test_subclasses_of_model_checkpoint_and_early_stopping():
    def script(session):
        class Saver(session.L.callbacks.ModelCheckpoint):
            def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
                if trainer.global_step == 2:
                    self._save_checkpoint(trainer, f"{self.dirpath}/own.ckpt")
                    self._save_topk_checkpoint(trainer, self._monitor_candidates(trainer))

            def _save_checkpoint(self, trainer, filepath):
                session.see("save", Path(filepath).name)
                super()._save_checkpoint(trainer, filepath)

            def _remove_checkpoint(self, trainer, filepath):
                removed.append(Path(filepath).name)
                super()._remove_checkpoint(trainer, filepath)

        class AfterWarmUp(session.L.callbacks.EarlyStopping):
            def _run_early_stopping_check(self, trainer):
                if trainer.current_epoch >= 2:
                    super()._run_early_stopping_check(trainer)

        class AtValidation(session.L.callbacks.EarlyStopping):
            def on_train_epoch_end(self, trainer, pl_module):
                pass

            def on_validation_end(self, trainer, pl_module):
                if not self._should_skip_check(trainer):
                    self._run_early_stopping_check(trainer)
                    session.see(self.wait_count, self._check_on_train_epoch_end, self.monitor_op is torch.gt)

        removed = []
        stops = [AfterWarmUp("val", 10, patience=1), AtValidation("val", 10, patience=9, mode="max")]
        callbacks = [Saver("out", save_last=True), *stops]
        session.fit(val=loader(), callbacks=callbacks, watch=False, enable_checkpointing=True, max_epochs=9)
        session.see(removed)

    assert len(compare(script)[-1][0]) == 4


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_subclasses_that_use_the_file_system_or_replace_on_train_start():
    def script(session):
        class Saver(session.L.callbacks.ModelCheckpoint):
            def on_train_start(self, trainer, pl_module):
                pass

            def _save_checkpoint(self, trainer, filepath):
                super()._save_checkpoint(trainer, filepath)
                session.see(Path(filepath).name, self._fs.exists(filepath), trainer.logger._fs.isdir("logs"))

        for epochs, ckpt_path in ((1, None), (2, "out/step=3.ckpt")):
            saver = Saver("out", "{step}", save_top_k=-1, every_n_train_steps=3)
            options = {"logger": session.L.loggers.CSVLogger("logs"), "enable_checkpointing": True}
            trainer = session.trainer([saver], watch=False, max_epochs=epochs, **options)
            trainer.fit(under(session.L)(), ckpt_path=ckpt_path)

    assert [seen[0] for seen in compare(script)] == ["step=3.ckpt", "step=6.ckpt"]


def test_the_summarys_numbers():
    from lightning.pytorch.utilities import model_summary as theirs

    from fulmen.utilities import model_summary as ours

    seen = []
    for module, model in ((theirs, under(lightning)(norm=True)), (ours, Model(norm=True))):
        model.example_input_array = torch.zeros(7, 3)
        model.head.eval().requires_grad_(False)
        summaries = [module.summarize(model, depth) for depth in (0, 1, 2, -1)]
        names = [name for name, value in vars(theirs.ModelSummary).items() if isinstance(value, property)]
        names.remove("named_modules")  # Lightning's goes deeper than its table.
        seen.append([getattr(summary, name) for summary in summaries for name in names])
        seen[-1] += [module.get_formatted_model_size(summaries[0].model_size * 1e6)]
        seen[-1] += map(module.get_human_readable_count, [0, 999, 1000, 1234, 99_950, 123_456, 5 * 10**9, 5 * 10**15])
    assert close(*seen)
