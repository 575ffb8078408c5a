"""What a Module offers beyond the loops: compiling, copying, freezing, exporting and profiling."""

import copy
import json
import logging
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import fulmen as L
from fulmen.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from support.parity import QUIET, loader


class Model(L.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.trunk, self.head = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.trunk(x))

    def training_step(self, batch, batch_idx):
        loss = self.hparams.scale * nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", nn.functional.mse_loss(self(batch[0]), batch[1]))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def fit(model, ckpt_path=None, **options):
    trainer = L.Trainer(**{"max_epochs": 2, "logger": False, **QUIET, **options})
    trainer.fit(model, loader(), loader(1), ckpt_path=ckpt_path)
    return trainer


def assert_same_weights(left, right):
    torch.testing.assert_close(list(left.parameters()), list(right.parameters()))


def test_a_compiled_module_trains_and_logs_like_a_plain_one():
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    plain, inner = Model(), Model()
    expected, trainer = fit(plain, max_epochs=4), fit(torch.compile(inner, backend=backend), max_epochs=4)
    assert trainer.lightning_module is inner
    assert 0 < len(graphs) <= 4  # neither eager, nor compiled anew for each batch
    assert_same_weights(inner, plain)
    torch.testing.assert_close(trainer.callback_metrics, expected.callback_metrics)


def test_hyperparameters_and_the_device_do_not_break_a_graph():
    class Reading(Model):
        def forward(self, x):
            return x * self.hparams.scale + torch.ones(1, device=self.device, dtype=self.dtype)

    assert torch.compile(Reading(), backend="eager", fullgraph=True)(torch.ones(1)).item() == 3


@pytest.mark.parametrize("compiled_first", [True, False])
def test_checkpoints_pass_between_compiled_and_plain_modules(compiled_first):
    def build(compiled):
        model = Model()
        if compiled:
            model.trunk = torch.compile(model.trunk, backend="eager")
        return model

    first, second, reference = build(compiled_first), build(not compiled_first), Model()
    path = fit(first, max_epochs=1).checkpoint_callback.best_model_path
    assert list(torch.load(path)["state_dict"]) == list(reference.state_dict())
    assert_same_weights(Model.load_from_checkpoint(path), first)
    fit(second, path)
    fit(reference)
    assert_same_weights(second, reference)


def test_toggling_with_a_shared_trunk_and_a_frozen_layer():
    flags = []

    class Toggling(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                flags.append([parameter.requires_grad for parameter in self.parameters()])
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            self.trunk.bias.requires_grad_(False)
            return [torch.optim.SGD([*self.trunk.parameters(), parameter]) for parameter in self.head.parameters()]

    model = Toggling()
    fit(model, max_epochs=1, limit_train_batches=1)
    assert flags == [[True, False, True, False], [True, False, False, True]]
    assert [parameter.requires_grad for parameter in model.parameters()] == [True, False, True, True]


def test_freeze_and_unfreeze():
    model = Model()
    model.freeze()
    assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())
    model.unfreeze()
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_after_a_fit(duplicate):
    model, saver = Model(), ModelCheckpoint(monitor="val")
    callbacks = [saver, EarlyStopping("val"), LearningRateMonitor()]
    trainer = fit(model, callbacks=callbacks, logger=True, enable_progress_bar=True, enable_model_summary=True)

    twin = duplicate(model)
    assert_same_weights(twin, model)
    assert (twin.hparams.scale, twin.logger, model.trainer) == (2.0, None, trainer)
    assert duplicate(saver).best_model_path == saver.best_model_path

    second = duplicate(trainer)
    assert second.global_step == 8
    assert second.validate(twin, loader(1), verbose=False) == trainer.validate(model, loader(1), verbose=False)


def test_a_copy_made_during_a_fit_has_no_trainer():
    class Teaching(Model):
        def on_train_epoch_end(self):
            self.copies = [copy.deepcopy(self)]

    model = Teaching()
    fit(model, max_epochs=1)
    assert_same_weights(model.copies[0], model)
    with pytest.raises(RuntimeError, match="has no Trainer"):
        _ = model.copies[0].trainer


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize("method", ["script", "trace", "export"])
def test_torch_can_export_a_module(method, fitted):
    model, x = Model(), torch.ones(2, 3)
    if fitted:
        fit(model)
        model.last_output = model(x)  # It is a part of a graph.
    exporters = {
        "script": lambda: model.to_torchscript("model.pt"),
        "trace": lambda: model.to_torchscript(method="trace", example_inputs=x),
        "export": lambda: torch.export.export(model, (x,)).module(),
    }
    if method != "export" and not hasattr(torch.jit, "script"):
        with pytest.raises(NotImplementedError, match=r"no TorchScript. Use torch\.export"):
            exporters[method]()
        return
    torch.testing.assert_close(exporters[method]()(x), model(x))
    assert model.training and Path("model.pt").exists() == (method == "script")


def test_a_subclass_may_use_any_everyday_name():
    class Crowded(Model):
        def __init__(self):
            super().__init__()
            self._tensors, self.run, self.metrics, self.progress, self.step, self.model = [], 1, {}, 0, 0, nn.Identity()

        def _run(self, batch):
            return self(batch[0]).sum().to(self.device, self.dtype)

        def training_step(self, batch):
            self.log("loss", loss := self._run(batch))
            return loss

    assert "loss" in fit(Crowded()).callback_metrics


def test_an_inner_module_sees_the_trainer_and_logs():
    class Outer(Model):
        def __init__(self):
            super().__init__()
            self.inner = Model()

        def training_step(self, batch, batch_idx):
            return self.inner.training_step(batch, batch_idx)

    model = Outer()
    assert "loss_epoch" in fit(model).callback_metrics
    assert model.inner.global_step == 8


def test_lightnings_long_paths_resolve():
    assert L.pytorch.callbacks.ModelCheckpoint is ModelCheckpoint


@pytest.mark.parametrize("kind", ["simple", "pytorch"])
def test_profilers(kind, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fulmen"), "propagate", True)
    fit(Model(), profiler=kind)
    calls = {line.split()[0]: line.split()[1] for line in caplog.text.splitlines() if "_step " in line}
    assert (calls["training_step"], calls["validation_step"]) == ("8", "3")
    traces = list(Path().rglob("*.trace.json"))
    assert len(traces) == (kind == "pytorch")
    for trace in traces:
        assert "training_step" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}


def test_max_time_counts_the_time_before_a_resume():
    class Aged(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["fulmen"]["progress"]["seconds"] = 7200.0

    path = fit(Aged(), max_epochs=1).checkpoint_callback.best_model_path
    assert fit(Model(), path, max_time="00:01:00:00", enable_checkpointing=False).global_step == 4
    assert fit(Model(), path, max_time={"hours": 3}, enable_checkpointing=False).global_step == 8
    assert fit(Model(), max_time={"seconds": 0}, min_steps=3).global_step == 3
