"""Mistakes are refused before the first step, with their remedy, and what only looks like one is let through."""

import pytest
import torch
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies.errors import ConfigurationError
from support.parity import QUIET, Endless, lightning, loader, regression

Regression = regression(L)
OPTIONS = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, **QUIET}


def subclass(base, *definitions):
    """A subclass with methods such as "name(self, batch)", as if from a file in which nothing else names them."""
    methods = {"__name__": "users_file"}
    for definition in definitions:
        exec(f"def {definition}" if ":" in definition else f"def {definition}: pass", methods)
    return type("Users", (base,), {name: value for name, value in methods.items() if callable(value)})


def assert_refused(match, model=None, data=None, val=None, **options):
    model = model or Regression()
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(ConfigurationError, match=match):
        L.Trainer(**OPTIONS | options).fit(model, loader() if data is None else data, val)
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"max_epoch": 1}, "'max_epochs'"),
        ({"acumulate_grad_batches": 2}, "'accumulate_grad_batches'"),
        ({"callback": []}, "'callbacks'"),
        ({"strategy": "dpp"}, "'ddp'"),
        ({"strategy": "horovod"}, "Use strategy="),
        ({"accelerator": "cpus"}, "'cpu'"),
        ({"precision": "bf16-mix"}, "'bf16-mixed'"),
        ({"profiler": "simpel"}, "'simple'"),
        ({"gradient_clip_algorithm": "nrom"}, "'norm'"),
        ({"gpus": 0}, "devices="),
        ({"resume_from_checkpoint": "a.ckpt"}, "ckpt_path="),
        ({"plugins": [object()]}, "precision="),
        ({"max_epochs": -2}, "whole number"),
        ({"max_epochs": "3"}, "whole number"),
        ({"max_steps": None}, "whole number"),
        ({"accumulate_grad_batches": 0}, "1 or more"),
        ({"accumulate_grad_batches": {0: 2}}, "whole number"),
        ({"gradient_clip_val": -1}, "positive"),
        ({"gradient_clip_val": "1"}, "positive"),
        ({"limit_train_batches": 1.5}, "fraction"),
        ({"limit_train_batches": 0.01}, "at least 0.25"),
        ({"limit_val_batches": -1}, "fraction"),
        ({"val_check_interval": 0}, "limit_val_batches=0"),
        ({"val_check_interval": 5}, "check_val_every_n_epoch=None"),
        ({"val_check_interval": 0.5, "check_val_every_n_epoch": None}, "count of batches"),
        ({"max_time": "2h"}, "DD:HH:MM:SS"),
        ({"max_time": 60}, "DD:HH:MM:SS"),
        ({"devices": 0}, "number of processes"),
        ({"deterministic": "yes"}, "'warn'"),
        ({"logger": "tensorboard"}, "fulmen.loggers"),
        ({"logger": L.loggers.CSVLogger}, "instance"),
        ({"callbacks": [L.Callback]}, "instance"),
        ({"callbacks": [lightning.Callback()]}, "change that import"),
        ({"callbacks": [L.callbacks.ModelCheckpoint()]}, "Remove one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_bad_trainer_arguments(options, remedy):
    assert_refused(remedy, val=loader(), **options)


@pytest.mark.parametrize(
    ("entry", "argument", "meant"),
    [
        ("fit", "train_dataloader", "train_dataloaders"),
        ("validate", "val_dataloaders", "dataloaders"),
        ("test", "test_dataloaders", "dataloaders"),
        ("predict", "ckpt", "ckpt_path"),
    ],
)
def test_misspelt_arguments_of_the_entry_points(entry, argument, meant):
    with pytest.raises(ConfigurationError, match=f"Did you mean '{meant}'"):
        getattr(L.Trainer(**OPTIONS), entry)(Regression(), **{argument: loader()})


@pytest.mark.parametrize(
    ("definition", "remedy"),
    [
        ("on_train_epoch_ends(self)", "'on_train_epoch_end'"),
        ("on_training_epoch_end(self)", "'on_train_epoch_end'"),
        ("on_val_epoch_end(self)", "'on_validation_epoch_end'"),
        ("on_validaton_epoch_start(self)", "'on_validation_epoch_start'"),
        ("on_train_begin(self)", "'on_train_start'"),
        ("on_fit_strat(self)", "'on_fit_start'"),
        ("val_loader(self)", "'val_dataloader'"),
        ("setpu(self, stage)", "'setup'"),
        ("configure_callback(self)", "'configure_callbacks'"),
        ("validation_epoch_end(self, outputs)", "on_validation_epoch_end"),
        ("training_epoch_end(self, outputs)", "on_train_epoch_end"),
        ("training_step_end(self, outputs)", "on_train_batch_end"),
        ("on_epoch_end(self)", "on_train_epoch_end"),
        ("configure_sharded_model(self)", "configure_model"),
        ("training_step(self, batch, batch_idx, optimizer_idx)", "automatic_optimization = False"),
        ("training_step(self, batch, batch_idx, hiddens)", "attribute"),
        ("validation_step(self, batch, dataloader_iter)", "only parameter"),
        ("optimizer_step(self, epoch, batch_idx, optimizer, optimizer_idx=0, closure=None)", "Remove it"),
        ("on_train_epoch_end(self, outputs)", r"Use \(self\)"),
        ("on_train_batch_end(self, outputs, batch, batch_idx, unused)", r"Use \(self, outputs, batch, batch_idx\)"),
        ("lr_scheduler_step(self, scheduler, optimizer_idx, metric)", r"Use \(self, scheduler, metric\)"),
    ],
)
def test_misspelt_and_outdated_module_hooks(definition, remedy):
    assert_refused(remedy, subclass(Regression, definition)())


def test_misspelt_hooks_of_callbacks_and_datamodules():
    assert_refused("'on_train_end'", callbacks=[subclass(L.Callback, "on_trian_end(self, trainer, module)")()])
    assert_refused("trainer, pl_module", callbacks=[subclass(L.Callback, "on_train_end(self)")()])
    assert_refused("'train_dataloader'", data=subclass(L.DataModule, "train_data_loader(self)")())


@pytest.mark.parametrize(
    ("definitions", "remedy"),
    [
        (["train_step(self, batch, batch_idx)", "configure_optimizers(self)"], "Did you mean 'training_step'"),
        (["train_step(self, x, i)", "configure_optimizers(self)"], "Is 'train_step' meant"),
        (["training_step(self, batch)", "configure_optimizer(self)"], "Did you mean 'configure_optimizers'"),
        (["training_step(self, batch)"], "needs configure_optimizers"),
    ],
)
def test_a_missing_required_hook(definitions, remedy):
    assert_refused(remedy, subclass(L.Module, *definitions)())


def test_a_slip_that_this_run_would_not_meet_is_a_warning():
    model = subclass(Regression, "on_test_epoch_ends(self)")()
    with pytest.warns(UserWarning, match="'on_test_epoch_end'"):
        L.Trainer(**OPTIONS).fit(model, loader())
    with pytest.raises(ConfigurationError, match="'on_test_epoch_end'"):
        L.Trainer(**OPTIONS).test(model, loader())


def run_everything(model):
    trainer = L.Trainer(**OPTIONS)
    trainer.fit(model, loader(2), loader(1))
    trainer.test(model, loader(1), verbose=False)
    return trainer.global_step, len(trainer.predict(model, loader(1)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "definitions",
    [
        ["train_step(self, batch)", "_training_step(self, batch, batch_idx)", "shared_step(self, batch, batch_idx)"],
        ["val_step(self, batch)", "eval_step(self, batch)", "test_steps(self, batch)", "step(self, batch)"],
        ["predict_steps(self, x, count=3)", "predict(self, batch)", "predict_batch(self, batch)", "pred_step(self, x)"],
        ["setup_model(self)", "setup_metrics(self, stage)", "prepare_dataset(self)", "prepare_batch(self, batch)"],
        ["on_train_end_cleanup(self)", "on_epoch_end_common(self)", "shared_epoch_end(self, stage)"],
        ["configure_losses(self)", "configure_schedulers(self)", "backward_pass(self, loss)", "backbone(self, x)"],
        ["train_dataset(self)", "get_dataloader(self)", "make_val_dataloader(self)", "optimizer_steps(self)"],
        ["on_epoch_end(self)", "on_train_epoch_end(self): self.on_epoch_end()"],
        ["validation_epoch_end(self, outputs)", "on_validation_epoch_end(self): self.validation_epoch_end([])"],
        ["on_batch_end(self)", "on_train_end(self): [getattr(self, name)() for name in ['on_batch_end']]"],
        ["on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx)", "on_train_batch_end(self, *a)"],
    ],
    ids=lambda definitions: definitions[0],
)
def test_helpers_that_resemble_hooks_stop_nothing(definitions):
    assert run_everything(subclass(Regression, *definitions)()) == (2, 1)


def test_an_old_name_may_be_an_alias_of_the_hook():
    cls = subclass(Regression, "test_epoch_end(self): self.ended = True")
    cls.on_test_epoch_end = vars(cls)["test_epoch_end"]
    run_everything(model := cls())
    assert model.ended


def test_a_mixin_from_another_framework_only_warns():
    mixin = subclass(object, "on_epoch_start(self, logs=None)", "on_train_begin(self)", "state_dicts(self)")
    with pytest.warns(UserWarning, match="is not a hook"):
        assert run_everything(type("Mixed", (mixin, Regression), {})()) == (2, 1)


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        (loader(0), "gives no batches"),
        (loader(0.5, drop_last=True), "drop_last"),
        (DataLoader(Endless(0)), "gives no batches"),
        ([loader(), loader(0)], "gives no batches"),
        ([], "gives no batches"),
        (3, "no loader"),
        (L.DataModule(), "define train_dataloader"),
        (lightning.LightningDataModule(), "change that import"),
    ],
)
def test_bad_training_data(data, remedy):
    assert_refused(remedy, data=data)


@pytest.mark.parametrize("sanity", [0, 2])
def test_bad_validation_data(sanity):
    assert_refused("val_dataloader gives no batches", val=loader(0), num_sanity_val_steps=sanity)
    model = subclass(Regression, "validation_step(self, batch, batch_idx)")()
    assert_refused("dataloader_idx=0", model, val=[loader(), loader()], num_sanity_val_steps=sanity)


@pytest.mark.parametrize(
    ("configure", "remedy"),
    [
        (lambda o: [o, SGD(o.param_groups[0]["params"])], "Give each parameter to one optimizer"),
        (lambda o: (o, lr_scheduler.StepLR(o, 1)), "StepLR as an optimizer"),
        (lambda o: {"optimiser": o}, "'optimizer'"),
        (lambda o: {"optimizer": o, "scheduler": lr_scheduler.StepLR(o, 1)}, "'lr_scheduler'"),
        (lambda o: {"optimizer": o, "lr_scheduler": lr_scheduler.StepLR(o, 1), "interval": "step"}, "one level down"),
        (lambda o: {"optimizer": o, "frequency": 2}, "1.x"),
        (lambda o: ([o], [{"scheduler": lr_scheduler.StepLR(o, 1), "interval": "steps"}]), "'step'"),
        (lambda o: ([o], [{"scheduler": lr_scheduler.StepLR(o, 1), "intervall": "step"}]), "'interval'"),
        (lambda o: ([o], [lr_scheduler.ReduceLROnPlateau(o)]), "monitor"),
        (lambda o: ([o], [lr_scheduler.StepLR(SGD([torch.ones(1)]), 1)]), "does not return"),
    ],
)
def test_bad_optimizer_configurations(configure, remedy):
    class Configured(Regression):
        def configure_optimizers(self):
            return configure(super().configure_optimizers())

    assert_refused(remedy, Configured())


def test_a_one_cycle_schedule_left_per_epoch_warns():
    class Cycling(Regression):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)]

    with pytest.warns(UserWarning, match='"interval": "step"'):
        L.Trainer(**OPTIONS).fit(Cycling(), loader())


@pytest.mark.parametrize(
    ("definition", "remedy"),
    [
        ("training_step(self, batch): return 1.0", "Return the loss tensor"),
        ("training_step(self, batch): return {'los': self.loss(batch)}", "'los'"),
        ("training_step(self, batch): self.log('a', batch[0])", "shape"),
        ("training_step(self, batch): self.log('a', {'b': 1})", "log_dict"),
        ("training_step(self, batch): self.log('a', 1, reduce_fx='means')", "'mean'"),
        ("training_step(self, batch): self.manual_backward(self.loss(batch))", "automatic_optimization"),
        ("on_fit_start(self): self.log('a', 1)", "log_metrics"),
        ("on_train_epoch_start(self): self.log('a', 1, on_step=True)", "Leave both out"),
    ],
)
def test_mistakes_inside_hooks(definition, remedy):
    assert_refused(remedy, subclass(Regression, definition)())


@pytest.mark.parametrize("option", ["gradient_clip_val", "accumulate_grad_batches"])
def test_settings_that_manual_optimization_would_ignore(option):
    model = Regression()
    model.automatic_optimization = False
    assert_refused(f"ignores {option}", model, **{option: 2})


def test_the_wrong_kind_of_model():
    assert_refused("change that import", regression(lightning)())
    assert_refused("subclass of fulmen.Module", torch.nn.Linear(1, 1))
