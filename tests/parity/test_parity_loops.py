"""Hook order, counters and stopping: the same code under Lightning and under Fulmen."""

import inspect

import pytest
import torch
from torch.utils.data import DataLoader

from fulmen import Callback, DataModule
from fulmen.checks.signatures import hook_names
from fulmen.hooks import ModuleHooks
from support.parity import Endless, compare, loader

pytestmark = pytest.mark.filterwarnings("ignore")


def shape_of(value):
    """What is worth comparing of a hook's argument."""
    if isinstance(value, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(value, dict) and "state_dict" in value:
        return "checkpoint"
    if isinstance(value, list | tuple):
        return [shape_of(item) for item in value]
    return value if isinstance(value, torch.Tensor | dict | int | float | str | None) else "object"


def traced(s, base, names, who):
    """A subclass of `base` that reports each of the hooks `names`, with its arguments and the modes in force."""

    def wrap(name):
        def hook(self, *args, **kwargs):
            shown = [*args, *kwargs.values()][2 if who == "callback" else 0 :]
            modes = [torch.is_grad_enabled(), self.training] if who == "module" and "_step" in name else []
            s.see(who, name, shape_of(shown), modes)
            return getattr(base, name)(self, *args, **kwargs)

        hook.__signature__ = inspect.signature(getattr(base, name))
        return hook

    return type(base.__name__, (base,), {name: wrap(name) for name in names})


def traced_parts(s, model=None, also=()):
    class Data(s.L.LightningDataModule):
        def train_dataloader(self):
            return loader(4)

        def val_dataloader(self):
            return loader(3, seed=1)

        def test_dataloader(self):
            return [loader(2, seed=2), loader(1, seed=3)]

        def predict_dataloader(self):
            return loader(2, seed=4)

    transfers = ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
    # Overriding these changes what happens, so only the tests that are about them do.
    apart = ("optimizer_step", "on_validation_model_train", "on_test_model_train", *transfers)
    apart += ("on_after_optimizer_step",)  # Lightning has no such hook
    module_hooks = [name for name in hook_names(ModuleHooks) if name not in apart and "dataloader" not in name]
    callback_hooks = [name for name in hook_names(Callback) if name not in ("state_dict", "on_after_optimizer_step")]
    return (
        traced(s, model or s.Model, [*module_hooks, *also], "module")(),
        traced(s, Data, hook_names(DataModule), "data")(),
        traced(s, s.L.Callback, callback_hooks, "callback")(),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"num_sanity_val_steps": 2},
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
        {"enable_checkpointing": True},
        {"reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 1},
    ],
    ids=str,
)
def test_hooks_of_a_fit(options):
    def script(s):
        model, data, callback = traced_parts(s)
        s.trainer([callback], watch=False, max_epochs=2, **options).fit(model, data)

    compare(script)


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
def test_hooks_and_results_of_an_evaluation(entry):
    def script(s):
        model, data, callback = traced_parts(s)
        trainer = s.trainer([callback])
        s.see(getattr(trainer, entry)(model, datamodule=data))
        s.see_result(trainer)

    compare(script)


def test_hooks_of_a_resumed_fit():
    def script(s):
        trainer = s.fit(max_epochs=1, enable_checkpointing=True)
        model, data, callback = traced_parts(s)
        path = trainer.checkpoint_callback.best_model_path
        s.trainer([callback], watch=False, max_epochs=2, enable_checkpointing=True).fit(model, data, ckpt_path=path)

    compare(script)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_hooks_with_an_overridden_optimizer_step(accumulate):
    def script(s):
        class Warmed(s.Model):
            def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
                optimizer.step(closure=optimizer_closure)
                optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)

        model, data, callback = traced_parts(s, Warmed, ["optimizer_step"])
        trainer = s.trainer([callback], max_epochs=1, accumulate_grad_batches=accumulate)
        trainer.fit(model, data)
        s.see_result(trainer)

    compare(script)


def test_hooks_with_lbfgs():
    def script(s):
        class Searching(s.Model):
            def configure_optimizers(self):
                return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

        model, data, callback = traced_parts(s, Searching)
        trainer = s.trainer([callback], max_epochs=1, limit_train_batches=2)
        trainer.fit(model, data)
        s.see_result(trainer)

    compare(script)


def test_hooks_of_manual_optimization():
    def script(s):
        class Manual(s.Model):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False

            def training_step(self, batch, batch_idx):
                for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
                    with self.toggled_optimizer(optimizer):
                        optimizer.zero_grad()
                        self.manual_backward(loss := self.loss(batch))
                        self.clip_gradients(optimizer, 0.5, "norm")
                        optimizer.step()
                self.lr_schedulers().step()
                self.log("loss", loss)
                return [None, loss, {"other": 1}, {"loss": loss}][batch_idx]

            def configure_optimizers(self):
                optimizers = [torch.optim.Adam(self.net[index].parameters(), lr=0.1) for index in (0, 2)]
                return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1)]

        model, data, callback = traced_parts(s, Manual)
        trainer = s.trainer([callback], max_epochs=2)
        trainer.fit(model, data)
        s.see_result(trainer)

    compare(script)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 2, "num_sanity_val_steps": -1},
        {"max_epochs": 0, "num_sanity_val_steps": 2},
        {"max_steps": 0},
        {"max_steps": 6},
        {"max_steps": 8},
        {"max_steps": 3, "accumulate_grad_batches": 2},
        {"max_steps": 6, "val_check_interval": 2},
        {"max_steps": 5, "max_epochs": 1},
        {"max_epochs": 2, "val_check_interval": 3},
        {"max_epochs": 2, "val_check_interval": 0.5},
        {"max_epochs": 1, "val_check_interval": 0.1},
        {"max_epochs": 2, "val_check_interval": 1, "accumulate_grad_batches": 2},
        {"max_epochs": 4, "check_val_every_n_epoch": 2},
        {"max_epochs": 2, "check_val_every_n_epoch": 2, "val_check_interval": 2},
        {"max_epochs": 3, "check_val_every_n_epoch": None, "val_check_interval": 5},
        {"max_epochs": 2, "check_val_every_n_epoch": None},
        {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 1},
        {"max_epochs": 2, "limit_train_batches": 0.6, "limit_val_batches": 0.7},
        {"max_epochs": 1, "limit_train_batches": 9, "limit_val_batches": 0, "num_sanity_val_steps": 2},
        {"max_epochs": 1, "limit_train_batches": 0},
        {"fast_dev_run": True},
        {"fast_dev_run": 2},
        {"max_epochs": 2, "overfit_batches": 2},
        {"max_epochs": 2, "overfit_batches": 0.5},
        {"max_epochs": 2, "log_every_n_steps": 3},
        {"max_epochs": 3, "log_every_n_steps": 2, "accumulate_grad_batches": 2},
        {"max_time": {"seconds": 0}},
    ],
    ids=str,
)
def test_counters(options):
    def script(s):
        trainer = s.fit(val=loader(3, seed=1), **options)
        s.see(trainer.max_epochs, trainer.max_steps, trainer.num_training_batches, trainer.num_val_batches)

    compare(script)


@pytest.mark.parametrize(
    "options", [{}, {"min_epochs": 2}, {"min_steps": 7}, {"min_epochs": 1, "min_steps": 2}], ids=str
)
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_should_stop(hook, options):
    def script(s):
        stop = type("Stop", (s.L.Callback,), {hook: lambda self, trainer, *_: setattr(trainer, "should_stop", True)})
        s.fit(val=loader(1), callbacks=[stop()], max_epochs=4, log_every_n_steps=3, **options)

    compare(script)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3},
        {"max_epochs": 3, "accumulate_grad_batches": 3},
        {"max_epochs": 3, "max_steps": 5},
        {"max_steps": 5},
        {"max_epochs": 2, "limit_train_batches": 0.5},
        {"fast_dev_run": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("sized", [True, False])
def test_estimated_stepping_batches(options, sized):
    def script(s):
        class Asking(s.Model):
            def configure_optimizers(self):
                s.see(self.trainer.estimated_stepping_batches, self.trainer.num_training_batches)
                return super().configure_optimizers()

        data = loader() if sized or "limit_train_batches" in options else DataLoader(Endless(8), batch_size=2)
        s.trainer(watch=False, logger=False, **options).fit(Asking(), data)

    compare(script)


@pytest.mark.parametrize("every", [1, 2])
def test_reloading(every):
    def script(s):
        class Growing(s.Model):
            def train_dataloader(self):
                s.see("train_dataloader", self.current_epoch)
                return loader(self.current_epoch + 1)

            def val_dataloader(self):
                s.see("val_dataloader", self.current_epoch)
                return loader(self.current_epoch + 1)

        s.trainer(max_epochs=4, reload_dataloaders_every_n_epochs=every).fit(Growing())

    compare(script)


def test_minus_one_skips_the_rest_of_the_epoch():
    def script(s):
        class Skipping(s.Model):
            def on_train_batch_start(self, batch, batch_idx):
                return -1 if batch_idx == 2 else None

            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

        s.fit(Skipping(), val=loader(1), max_epochs=2)

    compare(script)


def test_a_step_that_returns_none():
    def script(s):
        class Skipping(s.Model):
            def training_step(self, batch, batch_idx):
                return None if batch_idx == 1 else super().training_step(batch, batch_idx)

        s.fit(Skipping(), max_epochs=2)

    compare(script)


def test_one_trainer_runs_again_and_again():
    def script(s):
        model = s.Model()
        trainer = s.fit(model, val=loader(1), max_epochs=1)
        s.see(trainer.test(model, loader(2)), trainer.validate(model, loader(2)))
        trainer.fit(model, loader(), loader(1))
        s.see_result(trainer)
        trainer.fit_loop.max_epochs += 1
        trainer.fit(model, loader(), loader(1))
        s.see_result(trainer)

    compare(script)


def test_what_user_code_reads_from_the_trainer():
    def script(s):
        class Reading(s.L.Callback):
            def read(self, trainer, module, stage=None):
                flags = ("training", "validating", "testing", "predicting", "sanity_checking", "evaluating")
                s.see(trainer.state.fn, trainer.state.stage, trainer.state.status)
                s.see({flag: getattr(trainer, flag) for flag in flags}, module.training, torch.is_grad_enabled())

            setup = teardown = on_fit_start = on_fit_end = on_train_start = on_train_end = read
            on_validation_start = on_validation_end = on_test_start = on_predict_start = read

        model, trainer = s.Model(), s.trainer([Reading()], watch=False, max_epochs=1, num_sanity_val_steps=1)
        trainer.fit(model, loader(), loader(3))
        trainer.validate(model, loader(3))
        trainer.test(model, loader(2))
        trainer.predict(model, loader(3))
        names = [
            *("num_training_batches", "num_val_batches", "num_test_batches", "num_predict_batches", "precision"),
            *("num_sanity_val_batches", "world_size", "num_nodes", "num_devices", "device_ids", "node_rank"),
            *("min_epochs", "min_steps", "limit_train_batches", "val_check_interval", "gradient_clip_val"),
            *("overfit_batches", "fast_dev_run", "ckpt_path", "datamodule", "interrupted", "checkpoint_callback"),
        ]
        s.see({name: getattr(trainer, name) for name in names}, trainer.state.finished, trainer.model is model)

    compare(script)
