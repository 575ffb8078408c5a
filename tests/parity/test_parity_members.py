"""Lightning's classes and Fulmen's, member by member, and the views that stand for Lightning's loops."""

import copy
import importlib
import inspect
import pickle
import pkgutil
from functools import wraps
from pathlib import Path

import pytest
import torch
from torch import nn

import fulmen as L
from fulmen.checks.absent import ABSENT_HOOKS
from support.parity import QUIET, compare, lightning, loader, regression, samples

_STRATEGY_STEPS = """on_exception on_predict_end on_predict_start on_test_end on_test_start on_train_batch_start
    on_train_end on_train_start on_validation_end on_validation_start post_backward post_training_step pre_backward
    predict_step process_dataloader register_strategies setup setup_environment setup_precision_plugin test_step
    training_step validation_step"""


def fabric_of(package, **options):
    return (L if package is L else importlib.import_module("lightning")).Fabric(accelerator="cpu", **options)


def built(path):
    return lambda package: pkgutil.resolve_name(f"{package.__name__}.{path}")()


#: How to build each class under either package, and the members that Fulmen lacks.
CLASSES = {
    "Trainer": (lambda L: L.Trainer(**QUIET), ""),
    "Module": (lambda L: L.LightningModule(), "configure_sharded_model"),
    "DataModule": (lambda L: L.LightningDataModule(), ""),
    "Strategy": (lambda L: L.Trainer(**QUIET).strategy, _STRATEGY_STEPS),
    "DDPStrategy": (
        lambda L: L.Trainer(strategy="ddp", devices=2, **QUIET).strategy,
        f"{_STRATEGY_STEPS} configure_ddp determine_ddp_device_ids set_world_ranks setup_distributed",
    ),
    "CSVLogger": (lambda L: L.loggers.CSVLogger("logs"), ""),
    "its writer": (lambda L: L.loggers.CSVLogger("logs").experiment, ""),
    "TensorBoardLogger": (lambda L: L.loggers.TensorBoardLogger("logs"), ""),
    "WandbLogger": (lambda L: pytest.importorskip("wandb") and L.loggers.WandbLogger(offline=True), ""),
    "SimpleProfiler": (built("profilers.SimpleProfiler"), ""),
    "AdvancedProfiler": (built("profilers.AdvancedProfiler"), ""),
    "PyTorchProfiler": (built("profilers.PyTorchProfiler"), "STEP_FUNCTIONS"),
    "SLURMEnvironment": (built("plugins.environments.SLURMEnvironment"), ""),
    "LightningEnvironment": (built("plugins.environments.LightningEnvironment"), ""),
    "TorchCheckpointIO": (built("plugins.TorchCheckpointIO"), ""),
    "AsyncCheckpointIO": (built("plugins.AsyncCheckpointIO"), ""),
    "Fabric": (lambda L: fabric_of(L), "run"),
    "state": (lambda L: L.Trainer(**QUIET).state, ""),
}
#: Their arguments differ, because a strategy has other parts here.
_OWN_SIGNATURES = {"backward", "optimizer_step", "setup_optimizers", "optimizer_state", "teardown", "forward"}


def named_arguments(method):
    parameters = inspect.signature(method).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("name", CLASSES)
def test_only_the_listed_members_are_absent(name):
    make, listed = CLASSES[name]
    theirs, ours = make(lightning), make(L)
    absent, other_arguments = set(), {}
    for member in (member for member in dir(theirs) if member[0] != "_"):
        if isinstance(inspect.getattr_static(ours, member, None), property):  # Reading it may need or start a run.
            continue
        try:
            value = getattr(ours, member)
        except AttributeError as error:
            absent.add(member)
            assert "Use " in str(error) or member in (*ABSENT_HOOKS, "run"), error
            continue
        is_exempt = member in ("log_dict", "to_tensorrt", "save_checkpoint", "setup_module") or (
            member in _OWN_SIGNATURES and name.endswith("Strategy")
        )
        if inspect.ismethod(value) and not is_exempt:
            expected = named_arguments(getattr(theirs, member))
            if named_arguments(value)[: len(expected)] != expected:
                other_arguments[member] = expected
    assert (absent, other_arguments) == (set(listed.split()), {})


def counters(trainer, hook):
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    seen = [
        hook,
        trainer.state.fn.value,
        trainer.state.stage.value,
        trainer.state.status.value,
        trainer.val_check_batch,
    ]
    seen += [fit.max_epochs, fit.max_batches, fit.epoch_progress.current.state_dict(), epoch._batches_that_stepped]
    seen += [epoch.batch_progress.total.state_dict(), epoch.total_batch_idx, epoch.global_step]
    seen += [epoch.automatic_optimization.optim_progress.optimizer.step.total.completed]
    if hook != "on_train_epoch_start":  # Lightning still shows the last epoch's there.
        seen += [epoch.batch_progress.current.state_dict(), epoch.batch_idx, fit._should_accumulate()]
    if "validation_batch" in hook:
        seen += [epoch.val_loop.batch_progress.current.state_dict(), epoch.val_loop.max_batches]
    return seen


def test_the_loops_counters_are_lightnings_in_every_hook():
    hooks = [
        f"on_{part}_{edge}" for part in ("train_epoch", "train_batch", "validation_batch") for edge in ("start", "end")
    ]

    def script(s):
        def watcher(hook):
            return lambda self, trainer, *args: s.see(counters(trainer, hook))

        names = [*hooks, "on_before_backward", "on_validation_end"]
        watch = type("Counters", (s.L.Callback,), {hook: watcher(hook) for hook in names})
        options = {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 0.5}
        s.fit(val=loader(2), callbacks=[watch()], watch=False, **options)

    compare(script)


def test_settings_and_counters_can_be_set_through_the_views():
    def script(s):
        trainer = s.trainer(max_epochs=1)
        trainer.fit_loop.max_epochs = 5
        trainer.fit_loop.epoch_loop.max_steps = 26
        trainer.fit_loop.epoch_progress.current.processed = trainer.fit_loop.epoch_progress.current.completed = 3
        trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = 20
        trainer.fit_loop.epoch_loop._batches_that_stepped = 100
        trainer.fit(s.Model(), loader())
        s.see_result(trainer)

    compare(script)


def test_what_a_view_lacks_names_the_alternative():
    trainer = L.Trainer(**QUIET)
    with pytest.raises(AttributeError, match=r"trainer\.progress"):
        trainer.fit_loop.advance()
    with pytest.raises(AttributeError, match="does not let val_loop be set"):
        trainer.fit_loop.epoch_loop.val_loop = None
    with pytest.raises(AttributeError, match="Fabric"):
        trainer.fit_loop = None
    with pytest.raises(AttributeError, match="by name"):
        L.Trainer.from_argparse_args(None)


def test_what_hooks_read_and_call():
    def script(s):
        class Reader(s.Model):
            def configure_optimizers(self):
                self.trainer.fit_loop.setup_data()
                s.see(len(self.trainer.train_dataloader), len(self.trainer.fit_loop._data_source.dataloader()))
                return torch.optim.SGD(self.parameters(), lr=0.1 / (1 + self.current_epoch))

            def setup(self, stage):
                s.see(stage.value, stage == "fit")

            def on_train_epoch_start(self):
                trainer, strategy = self.trainer, self.trainer.strategy
                strategy.setup_optimizers(trainer)
                s.see(type(trainer.accelerator).__name__, trainer.precision_plugin.precision, str(self._device))
                s.see(strategy.lightning_module is self, strategy.model is self, trainer.distributed_sampler_kwargs)
                s.see(self._current_fx_name, trainer.received_sigterm, trainer.barebones, self._log_hyperparams)
                s.see(self.optimizers().optimizer is trainer.optimizers[0], self.CHECKPOINT_HYPER_PARAMS_KEY)
                s.see(strategy.batch_to_device([torch.ones(1)]), strategy.lightning_module_state_dict())

            def on_train_batch_end(self, outputs, batch, batch_idx):
                connector = self.trainer._logger_connector
                s.see(connector.should_update_logs, self.trainer._checkpoint_connector.dump_checkpoint()["global_step"])
                connector.log_metrics({"mine": torch.ones(())})

            def on_predict_epoch_end(self):
                s.see(self.trainer.predict_loop.predictions)

        model = Reader()
        trainer = s.fit(model, max_epochs=2, log_every_n_steps=3)
        s.see(model.optimizers().optimizer is trainer.optimizers[0], trainer.state.stopped)
        trainer.predict(model, loader(2))
        trainer.loggers = None
        s.see(trainer.loggers, trainer.logger)

        unfitted = s.trainer()
        unfitted.strategy.connect(s.Model())
        unfitted.save_checkpoint("unfitted.ckpt")
        trainer.ckpt_path = "unfitted.ckpt"
        s.see(trainer.validate(model, loader(), verbose=False), trainer.ckpt_path)

    compare(script)


def test_strategy_arguments_that_ask_for_nothing():
    strategy = L.strategies.FSDPStrategy(mixed_precision=None, cluster_environment=None, use_orig_params=True)
    trainer = L.Trainer(strategy=strategy, devices=2, **QUIET)
    trainer.strategy.connect(Silent())  # It starts no process.
    trainer.save_checkpoint("unfitted.ckpt", sharded=False)
    assert list(L.load_checkpoint("unfitted.ckpt")["state_dict"]) == ["layer.weight", "layer.bias"]
    with pytest.raises(ValueError, match="always keep their names"):
        L.strategies.FSDPStrategy(use_orig_params=False)


def test_a_module_under_fabric():
    def script(s):
        class Model(s.Model):
            def step(self, batch):
                loss = self.loss(batch)
                self.log("loss", loss)
                self.log("hidden", loss, logger=False)
                self.manual_backward(loss)
                self.optimizers().step()
                s.see(self.fabric.world_size, self.trainer.global_rank, self.logger.name, self.global_step)

            def on_train_epoch_end(self, answer):
                s.see(answer)

        fabric, model = fabric_of(s.L, loggers=s.trainer().logger), Model()
        s.see(model.fabric)
        wrapped, _ = fabric.setup(model, model.configure_optimizers())
        wrapped.mark_forward_method("step")
        for batch in loader():
            wrapped.step(batch)
        fabric.call("on_train_epoch_end", answer=42)
        s.see(model.state_dict(), type(fabric.accelerator).__name__)

    compare(script)


def test_fabrics_loggers_take_root_dir():
    assert Path(importlib.import_module("fulmen.fabric.loggers").CSVLogger(root_dir="a", name="b").log_dir).parts[
        :2
    ] == ("a", "b")


def test_a_logger_may_choose_its_own_version():
    class Numbered(L.loggers.CSVLogger):
        def _get_next_version(self):
            return 7

    class Named(L.loggers.TensorBoardLogger):
        version = property(lambda self: "mine")

    L.Trainer(logger=[Numbered("."), Named(".")], max_epochs=1, **QUIET).fit(regression(L)(), loader())
    assert sorted(path.name for path in Path("lightning_logs").glob("*") if any(path.glob("*.*"))) == [
        "mine",
        "version_7",
    ]


def test_a_strategy_method_that_only_lightning_calls_is_a_warning():
    class Ported(L.strategies.Strategy):
        def post_training_step(self):
            pass

    with pytest.warns(UserWarning, match="post_training_step is a method of Lightning"):
        L.Trainer(strategy=Ported(), fast_dev_run=True, **QUIET).fit(regression(L)(), loader())


def test_wrappers_around_empty_hooks_are_called():
    def script(s):
        def wrapped(hook):
            @wraps(hook)
            def wrapper(*args, **kwargs):
                s.see(hook.__name__)
                return hook(*args, **kwargs)

            return wrapper

        class Wrapped(s.L.Callback):
            on_train_batch_end = wrapped(s.L.Callback.on_train_batch_end)

            def on_train_start(self, trainer, module):
                self.on_train_epoch_end = wrapped(self.on_train_epoch_end)

        model = s.Model()
        for name in ("on_after_batch_transfer", "optimizer_zero_grad", "on_after_backward", "val_dataloader"):
            setattr(model, name, wrapped(getattr(model, name)))
        s.fit(model, callbacks=[Wrapped()], max_epochs=1, watch=False)

    assert ["on_train_epoch_end"] in compare(script)


class Insistent(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        loss = closure()
        super().step()
        return loss


@pytest.mark.parametrize("accumulate", [1, 2, None], ids=["plain", "accumulating", "manual"])
def test_an_optimizer_that_always_calls_its_closure(accumulate):
    def script(s):
        class Model(s.Model):
            def configure_optimizers(self):
                return Insistent(self.parameters(), lr=0.1)

        class Manual(Model):
            def training_step(self, batch, batch_idx):
                optimizer = self.optimizers()
                if batch_idx == 2:  # This leaves one step out of global_step.
                    optimizer._on_before_step = optimizer._on_after_step = lambda: None
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()

        model = Model() if accumulate else Manual()
        model.automatic_optimization = bool(accumulate)
        s.fit(model, max_epochs=1, accumulate_grad_batches=accumulate or 1)

    compare(script)


def test_hooks_that_take_keywords_alone():
    def script(s):
        class Keywords(s.L.loggers.Logger):
            name, version, log_hyperparams = "keywords", 0, print

            def log_metrics(self, **given):
                s.see(given)

        class Model(s.Model):
            def configure_gradient_clipping(self, optimizer, **settings):
                self.clip_gradients(optimizer, settings["gradient_clip_val"] * 1)

        s.fit(Model(), logger=Keywords(), max_epochs=1, gradient_clip_val=0.1, watch=False)

    compare(script)


@pytest.mark.parametrize(("sanity", "every", "epochs"), [(0, 3, [2, 8]), (1, 3, [0, 2, 8]), (1, 1, [0, 5])])
def test_when_reloaded_validation_loaders_are_asked_for(sanity, every, epochs):
    def script(s):
        class Model(s.Model):
            def val_dataloader(self):
                s.see(self.current_epoch)
                return loader(1)

        options = {"reload_dataloaders_every_n_epochs": 5, "check_val_every_n_epoch": every, "logger": False}
        s.trainer(max_epochs=10, num_sanity_val_steps=sanity, watch=False, **options).fit(Model(), loader(1))

    assert compare(script) == [[epoch] for epoch in epochs]


class Silent(L.Module):
    def __init__(self, width=2):
        super().__init__()
        self.layer = nn.Linear(3, width)
        self.example_input_array = torch.ones(2, 3)

    def forward(self, x):
        return nn.functional.dropout(self.layer(x), 0.5, self.training)

    def training_step(self, batch):
        return self(batch[0]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_a_run_that_logs_nothing_has_an_hparams_file():
    trainer = L.Trainer(max_epochs=1, **QUIET)
    trainer.fit(Silent(), loader())
    file = Path(trainer.log_dir, "hparams.yaml")
    assert Silent.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, hparams_file=file).hparams == {}


def test_two_values_for_one_hyperparameter():
    def fit(module_size, **options):
        module, data = Silent(), L.DataModule.from_datasets(samples(4))
        module.save_hyperparameters({"size": module_size, "shape": (1, 2)})
        data.save_hyperparameters({"size": 2, "shape": [1, 2]})
        L.Trainer(max_steps=1, **QUIET, **options).fit(module, data)

    fit(2)
    fit(3, logger=False)
    with pytest.raises(ValueError, match=r"\['size'\] different values"):
        fit(3)


def test_from_datasets():
    def script(s):
        class Data(s.L.LightningDataModule):
            def __init__(self, batch_size, name):
                super().__init__()
                s.see(batch_size, name)

        data = Data.from_datasets(samples(8), [samples(4), samples(6)], samples(2), batch_size=2, name="given")
        trainer, model = s.trainer(max_epochs=1), s.Model()
        trainer.fit(model, data)
        s.see(trainer.test(model, data, verbose=False), type(data.train_dataloader().sampler).__name__)

    compare(script)


class Copier(L.Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == 1:
            Path("trainer.pickle").write_bytes(pickle.dumps(trainer))


def test_a_trainer_can_be_pickled_during_and_after_a_run():
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[Copier()])
    trainer.fit(Silent(), L.DataModule.from_datasets(samples(4)))
    during, after = pickle.loads(Path("trainer.pickle").read_bytes()), copy.deepcopy(trainer)
    assert (during.global_step, after.global_step, after.state.fn.value) == (2, 4, "fit")
    during.fit_loop.max_epochs = 2
    during.fit(during.lightning_module, during.datamodule)
    assert (during.global_step, trainer.global_step) == (6, 4)


@pytest.mark.thorough
def test_to_onnx():
    reference = pytest.importorskip("onnx.reference")
    module, x = Silent(), torch.randn(2, 3)
    module.to_onnx(Path("model.onnx"), input_names=["x"])
    assert module.training
    (result,) = reference.ReferenceEvaluator("model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), module.layer(x).detach())
