"""Logging, data, optimizers and checkpoints: the same code under Lightning and under Fulmen."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from support.parity import Endless, compare, loader

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"on_step": True, "on_epoch": True, "prog_bar": True},
        {"on_step": False, "on_epoch": True},
        {"on_step": True, "on_epoch": False},
        {"on_epoch": True, "logger": False, "prog_bar": True},
        {"on_epoch": True, "reduce_fx": "sum"},
        {"on_epoch": True, "reduce_fx": torch.max},
        {"on_epoch": True, "reduce_fx": min},
        {"on_epoch": True, "batch_size": 7},
        {"on_epoch": True, "sync_dist": True, "rank_zero_only": True},
        {"on_epoch": True, "enable_graph": False},
    ],
)
def test_log_options(options):
    def script(s):
        class Logging(s.Model):
            def training_step(self, batch, batch_idx):
                self.log_dict({"loss": (loss := self.loss(batch)), "index": batch_idx}, **options)
                return loss

            def validation_step(self, batch, batch_idx):
                self.log("val", self.loss(batch), **options)

            test_step = validation_step

        model = Logging()
        watch = not options.get("on_step")  # Fulmen writes the rows of evaluation steps when the pass has ended
        trainer = s.fit(model, loader(2.5), loader(1.5), max_epochs=2, num_sanity_val_steps=1, watch=watch)
        s.see(trainer.test(model, loader(2.5)))
        s.see_result(trainer)

    compare(script)


@pytest.mark.parametrize(
    "hook",
    [
        *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"),
        *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
        *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start", "on_validation_batch_end"),
        *("on_validation_epoch_end", "backward", "optimizer_step", "optimizer_zero_grad"),
        "configure_gradient_clipping",
    ],
)
def test_logging_from_a_hook(hook):
    def script(s):
        def logs(self, *args, **kwargs):
            self.log("extra", 1.0 + self.current_epoch)
            return getattr(s.Model, hook)(self, *args, **kwargs)

        s.fit(type("Logging", (s.Model,), {hook: logs})(), loader(2), loader(2), max_epochs=2, watch=False)

    compare(script)


def test_callbacks_log_and_a_logged_step_is_the_x_value():
    def script(s):
        class Logging(s.L.Callback):
            def on_train_epoch_end(self, trainer, module):
                self.log("step", 100.0 + trainer.current_epoch)
                module.log("doubled", 2 * trainer.callback_metrics["train_epoch"])

            def on_validation_epoch_end(self, trainer, module):
                self.log_dict({"halved": trainer.callback_metrics["val"] / 2})

        s.fit(val=loader(2), callbacks=[Logging()], max_epochs=2)

    compare(script)


def test_a_value_that_is_logged_now_and_then():
    def script(s):
        class Logging(s.Model):
            def training_step(self, batch, batch_idx):
                if batch_idx == 0:
                    self.log("rare", float(self.global_step))
                return self.loss(batch)

        s.fit(Logging(), val=loader(1), max_epochs=2, log_every_n_steps=2, val_check_interval=3)

    compare(script)


@pytest.mark.parametrize("style", ["object", "collection", "by hand"])
def test_torchmetrics(style):
    def script(s):
        class Measuring(s.Model):
            def __init__(self):
                super().__init__()
                errors = [torchmetrics.MeanAbsoluteError(), torchmetrics.MeanSquaredError()]
                self.train_errors = torchmetrics.MetricCollection(errors, prefix="train_")
                self.val_errors = self.train_errors.clone(prefix="val_")
                self.single = torchmetrics.MeanAbsoluteError()

            def training_step(self, batch, batch_idx):
                values = self.train_errors(self(batch), batch[1])
                self.single(self(batch), batch[1])
                if style == "object":
                    self.log("single", self.single, on_epoch=True)
                else:
                    self.log_dict(self.train_errors if style == "collection" else values, on_epoch=True)
                return self.loss(batch)

            def validation_step(self, batch, batch_idx):
                self.val_errors.update(self(batch), batch[1])
                if style != "by hand":
                    self.log_dict(self.val_errors)

            def on_validation_epoch_end(self):
                if style == "by hand":
                    self.log_dict(self.val_errors.compute())
                    self.val_errors.reset()

        s.fit(Measuring(), loader(2.5), loader(2.5, seed=1), max_epochs=2, num_sanity_val_steps=1)

    compare(script)


def test_a_metric_object_logged_at_the_epoch_end():
    def script(s):
        class Measuring(s.Model):
            def __init__(self):
                super().__init__()
                self.error = torchmetrics.MeanAbsoluteError()

            def validation_step(self, batch, batch_idx):
                self.error.update(self(batch), batch[1])

            def on_validation_epoch_end(self):
                self.log("error", self.error)

        s.fit(Measuring(), val=loader(2), max_epochs=2, num_sanity_val_steps=1)

    compare(script)


@pytest.mark.parametrize("container", [list, tuple, lambda loaders: dict(zip("ab", loaders, strict=True))])
def test_several_evaluation_loaders(container):
    def script(s):
        class Several(s.Model):
            def validation_step(self, batch, batch_idx, dataloader_idx):
                self.log("val", self.loss(batch), on_step=True)
                self.log(f"own{dataloader_idx}", self.loss(batch), add_dataloader_idx=False)

            def on_validation_epoch_end(self):
                self.log("all", 1.0)

        model, loaders = Several(), container([loader(2), loader(3, seed=1)])
        trainer = s.fit(model, val=loaders, max_epochs=2, num_sanity_val_steps=1, watch=False)
        s.see(trainer.validate(model, loaders), type(trainer.val_dataloaders).__name__, len(trainer.val_dataloaders))
        s.see(trainer.predict(model, loaders))

    compare(script)


@pytest.mark.parametrize("limit", [1.0, 3, 0.5])
@pytest.mark.parametrize("container", [list, tuple, lambda loaders: dict(enumerate(loaders))])
def test_several_training_loaders(container, limit):
    def script(s):
        class Several(s.Model):
            def training_step(self, batch, batch_idx):
                s.see(type(batch).__name__, batch)
                return self.loss(batch[0]) + self.loss(batch[1])

        s.fit(Several(), container([loader(4), loader(1.5, seed=1)]), max_epochs=2, limit_train_batches=limit)

    compare(script)


class Batches:
    """A loader that is no DataLoader."""

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(loader())


@pytest.mark.parametrize(
    "options", [{}, {"val_check_interval": 2}, {"limit_train_batches": 3}, {"accumulate_grad_batches": 2}], ids=str
)
@pytest.mark.parametrize("kind", ["iterable", "sized"])
def test_data_that_is_no_map(kind, options):
    def script(s):
        train = DataLoader(Endless(8), batch_size=2) if kind == "iterable" else Batches()
        s.fit(None, train, DataLoader(Endless(5), batch_size=2), max_epochs=2, num_sanity_val_steps=2, **options)

    compare(script)


def halving(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=10)


FORMS = {
    "list": lambda o: [o],
    "tuple": lambda o: (o,),
    "two lists": lambda o: ([o], [halving(o), halving(o)]),
    "no schedulers": lambda o: ([o], []),
    "list of settings": lambda o: ([o], [{"scheduler": halving(o), "interval": "step"}]),
    "list and one scheduler": lambda o: ([o], halving(o)),
    "dict": lambda o: {"optimizer": o},
    "dict with scheduler": lambda o: {"optimizer": o, "lr_scheduler": halving(o)},
    "list of dicts": lambda o: [{"optimizer": o, "lr_scheduler": {"scheduler": halving(o), "frequency": 2}}],
    "step frequency": lambda o: ([o], [{"scheduler": halving(o), "interval": "step", "frequency": 3}]),
    "outer monitor": lambda o: {"optimizer": o, "lr_scheduler": plateau(o), "monitor": "val"},
    "inner monitor": lambda o: {"optimizer": o, "lr_scheduler": {"scheduler": plateau(o), "monitor": "train_epoch"}},
    "step plateau": lambda o: ([o], [{"scheduler": plateau(o), "monitor": "train", "interval": "step"}]),
    "lenient plateau": lambda o: ([o], [{"scheduler": plateau(o), "monitor": "absent", "strict": False}]),
    "idle monitor": lambda o: ([o], [{"scheduler": halving(o), "monitor": "val", "name": "rate"}]),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_configure_optimizers(form):
    def script(s):
        class Configured(s.Model):
            def configure_optimizers(self):
                return FORMS[form](super().configure_optimizers())

        s.fit(Configured(), val=loader(1), max_epochs=3)

    compare(script)


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_clip_val": 0.1},
        {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value", "accumulate_grad_batches": 2},
        {"precision": "64-true"},
        {"precision": "bf16-mixed"},
    ],
    ids=str,
)
def test_weights_with_shuffling_and_dropout(options):
    def script(s):
        model = s.Model()
        model.net.insert(1, nn.Dropout(0.3))
        s.fit(model, loader(shuffle=True), max_epochs=3, **options)

    compare(script)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"monitor": "val", "save_top_k": 2, "filename": "{epoch:02d}-{val:.2f}"},
        {"every_n_train_steps": 3, "save_top_k": -1, "save_last": True},
        {"every_n_epochs": 2, "save_top_k": -1, "save_weights_only": True},
    ],
    ids=str,
)
def test_checkpoints(settings):
    def script(s):
        class Saving(s.Model):
            def __init__(self, rate=0.1):
                super().__init__()
                self.save_hyperparameters()

            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                return [optimizer], [halving(optimizer)]

        saver = s.L.callbacks.ModelCheckpoint(**settings)
        options = {"logger": s.L.loggers.CSVLogger("."), "enable_checkpointing": True, "watch": False}
        s.fit(Saving(), val=loader(1), callbacks=[saver], max_epochs=3, **options)
        saved = torch.load(saver.best_model_path, weights_only=True)
        exempt = {"fulmen", "loops"} if saver.save_weights_only else {"fulmen"}  # Nothing resumes from weights alone.
        s.see(sorted(saved.keys() - exempt), list(saved.get("callbacks", [])))
        s.see([saved.get(key) for key in ("epoch", "global_step", "state_dict", "hyper_parameters", "lr_schedulers")])

    compare(script)


@pytest.mark.parametrize("saved_by", ["callback", "hand"])
def test_a_resume_at_an_epoch_end(saved_by):
    def script(s):
        first = s.fit(val=loader(1), max_epochs=2, enable_checkpointing=True)
        first.save_checkpoint("by_hand.ckpt")
        path = first.checkpoint_callback.best_model_path if saved_by == "callback" else "by_hand.ckpt"
        second = s.trainer(max_epochs=3, watch=False)
        second.fit(s.Model(), loader(), loader(1), ckpt_path=path)
        s.see_result(second)
        s.see(s.trainer().test(s.Model(), loader(1), ckpt_path=path))

    compare(script)


def test_the_best_checkpoint_of_a_callback_that_the_module_configures():
    def script(s):
        class Saving(s.Model):
            def configure_callbacks(self):
                return s.L.callbacks.ModelCheckpoint(monitor="val", mode="max")

        trainer = s.fit(Saving(), val=loader(1), max_epochs=3, enable_checkpointing=True, watch=False, logger=False)
        s.see(trainer.test(dataloaders=loader(1)), len(trainer.checkpoint_callbacks))

    compare(script)


def test_a_datamodule_stays_attached_when_loaders_are_given_later():
    def script(s):
        class Data(s.L.LightningDataModule):
            def setup(self, stage):
                s.see("setup", stage)

            def train_dataloader(self):
                return loader(2)

            def val_dataloader(self):
                return loader(1)

        first, second, data, trainer = s.Model(), s.Model(), Data(), s.trainer(max_epochs=1)
        trainer.fit(first, data)
        s.see(trainer.test(second, loader(1)), trainer.datamodule is data)
        trainer.fit_loop.max_epochs += 1
        trainer.fit(second, loader(1))

    compare(script)


def test_batch_transfer_hooks():
    def script(s):
        class Moving(s.Model):
            def on_before_batch_transfer(self, batch, dataloader_idx):
                s.see("before", dataloader_idx, self.trainer.training)
                return [2 * part for part in batch]

            def transfer_batch_to_device(self, batch, device, dataloader_idx):
                s.see("transfer", str(device), dataloader_idx)
                return super().transfer_batch_to_device(batch, device, dataloader_idx)

            def on_after_batch_transfer(self, batch, dataloader_idx):
                return [part + 1 for part in batch]

        s.fit(Moving(), val=[loader(1), loader(1)], max_epochs=1)

    compare(script)


def test_manual_optimization_reads_and_writes_through_the_wrapped_optimizer():
    def script(s):
        class Manual(s.Model):
            automatic_optimization = False

            def training_step(self, batch, batch_idx):
                optimizer = self.optimizers()
                optimizer.param_groups[0]["lr"] = 0.1 / (batch_idx + 1)

                def closure():
                    self.manual_backward(loss := self.loss(batch))
                    self.log("loss", loss, on_epoch=True)
                    return loss

                if batch_idx % 2:
                    s.see(optimizer.step(closure=closure), isinstance(optimizer, torch.optim.SGD))
                    optimizer.zero_grad()
                else:
                    closure()

            def on_train_epoch_end(self):
                self.lr_schedulers().step(self.trainer.callback_metrics["val"])

            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                return [optimizer], [plateau(optimizer)]

        saver = s.L.callbacks.ModelCheckpoint(every_n_train_steps=2, save_top_k=-1)
        s.fit(Manual(), val=loader(1), max_epochs=3, log_every_n_steps=3, callbacks=[saver], enable_checkpointing=True)

    compare(script)


def test_a_scheduler_of_another_library():
    class ByEpoch:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

        def step(self, epoch):
            self.optimizer.param_groups[0]["lr"] = 0.1 / (epoch + 2)

    def script(s):
        class Scheduled(s.Model):
            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                return [optimizer], [{"scheduler": ByEpoch(optimizer), "interval": "epoch"}]

            def lr_scheduler_step(self, scheduler, metric):
                scheduler.step(epoch=self.current_epoch)

        s.fit(Scheduled(), val=loader(1), max_epochs=3)

    compare(script)


@pytest.mark.parametrize("interval", [1.0, 2])
def test_early_stopping_with_a_schedule_and_a_frozen_layer(interval):
    def script(s):
        class Scheduled(s.Model):
            def configure_optimizers(self):
                self.net[0].requires_grad_(False).eval()
                optimizer = torch.optim.AdamW(self.net[2].parameters())
                steps = self.trainer.estimated_stepping_batches
                return [optimizer], [{"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, steps), "interval": "step"}]

            def on_train_epoch_end(self):
                s.see([layer.training for layer in self.modules()])

        callbacks = [s.L.callbacks.EarlyStopping("val", 9.0, patience=2), s.L.callbacks.LearningRateMonitor()]
        s.fit(Scheduled(), val=loader(1), max_epochs=5, callbacks=callbacks, val_check_interval=interval)

    compare(script)


def test_what_a_failure_calls():
    def script(s):
        class Failing(s.Model):
            def validation_step(self, batch, batch_idx):
                raise KeyError("mine")

            def teardown(self, stage):
                s.see("teardown")

        class Told(s.L.Callback):
            def on_exception(self, trainer, module, exception):
                s.see(repr(exception), trainer.interrupted)

        trainer = s.trainer([Told()], max_epochs=1)
        with pytest.raises(KeyError, match="mine"):
            trainer.fit(Failing(), loader(2), loader(1))
        s.see(torch.is_grad_enabled(), trainer.state.status, trainer.global_step)

    compare(script)
