"""`Trainer.check` on modules that are hard to copy, batches that are hard to read, and steps that write."""

import copy
import os
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup
from support.models.mistakes import loader, samples


class Small(L.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers, nn.Linear(6, 3))

    def forward(self, x):
        return self.net(x.mean(1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def check(model, data=None, **options):
    trainer = Setup("auto", 1).trainer(max_epochs=2, **options)
    validation = loader(16) if "validation_step" in vars(type(model)) else None
    return trainer.check(model, loader() if data is None else data, validation, verbose=False)


def assert_clean(report):
    assert not report.findings and not report.not_checked, report


def test_lazy_layers_stay_lazy():
    model = Small(nn.LazyLinear(6), nn.LazyBatchNorm1d())
    assert_clean(check(model))
    assert nn.parameter.is_lazy(model.net[1].running_mean) and model.net[1].num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_is_copied():
    model = Small(torch.jit.script(nn.Linear(6, 6)))
    assert_clean(check(model))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_buffer_that_cannot_be_copied_stops_the_trials():
    class Refuses(torch.Tensor):
        def __deepcopy__(self, memo):
            raise TypeError

    model = Small(nn.BatchNorm1d(6))
    model.net[0].register_buffer("odd", torch.zeros(1).as_subclass(Refuses))
    assert "refuses a tensor of BatchNorm1d" in check(model).not_checked[0]
    assert model.net[0].num_batches_tracked == 0


class Tokens(Small):
    def training_step(self, batch, batch_idx):
        x, y = batch
        labels = y[:, None].where(x[..., 0] > -0.5, -100)
        return F.cross_entropy(self.net(x.view(-1, 6)), labels.view(-1))


def test_a_width_that_equals_the_batch_size_is_no_leak():
    assert_clean(check(Tokens(), DataLoader(samples(), batch_size=6)))


class OneByOne(Small):
    def training_step(self, batch, batch_idx):
        return torch.stack([F.cross_entropy(self.net(x).amax(0), y) for x, y in zip(*batch, strict=True)]).mean()


def test_samples_in_lists_are_exchanged_whole():
    data = DataLoader(samples(), batch_size=5, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    assert_clean(check(OneByOne(), data))


class KeepsInput(Small):
    def forward(self, x):
        self.inputs = x.requires_grad_()
        return super().forward(x)


def test_an_input_with_a_gradient_is_no_parameter():
    assert_clean(check(KeepsInput()))


class Converted(Small):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3, dtype=torch.float64)).to(torch.float32)

    def forward(self, x):
        return super().forward(x) * self.scale


class NewLayer(Small):
    def forward(self, x):
        return nn.Linear(3, 3)(super().forward(x))


class HiddenScheduler(Small):
    def configure_optimizers(self):
        self.schedule = torch.optim.lr_scheduler.StepLR(super().configure_optimizers(), 100)
        return self.schedule.optimizer

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.schedule.step()


class TeacherFromTheStart(Small):
    def on_fit_start(self):
        self.teacher = [copy.deepcopy(self.net).requires_grad_(False)]

    def forward(self, x):
        return super().forward(x) + self.teacher[0](x.mean(1))


@pytest.mark.parametrize(
    ("kind", "level", "words"),
    [
        (Converted, "error", "a parameter that is not registered, so they never change: scale."),
        (NewLayer, "warning", "creates layers that are in no optimizer: Linear.bias, Linear.weight."),
        (HiddenScheduler, "warning", "A resume loses HiddenScheduler.schedule."),
        (TeacherFromTheStart, "error", "A resume loses TeacherFromTheStart.teacher,"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_mistake_is_named(kind, level, words):
    [finding] = check(kind()).findings
    assert finding.level == level and words in finding.message


def test_a_validation_that_writes_is_left_out_with_what_needs_it():
    class Saves(Small):
        def validation_step(self, batch, batch_idx):
            self.log("score", 1.0)
            torch.save(batch, "kept.pt")

        def on_train_epoch_end(self):
            self.trainer.callback_metrics["score"]

    Path("kept.pt").write_text("An earlier run's")
    report = check(Saves(), callbacks=[L.callbacks.EarlyStopping("score")])
    assert not report.findings and "Saves.validation_step, since it would write" in str(report), report
    assert "A resumed run goes on exactly." in report.passed
    assert Path("kept.pt").read_text() == "An earlier run's"


def test_only_the_trial_is_kept_from_writing():
    class Saves(Small):
        def training_step(self, batch, batch_idx):
            other = threading.Thread(target=Path("thread.txt").touch)
            other.start()
            other.join()
            Path("step.txt").touch()

    report = check(Saves())
    assert report.ok and "training_step would write to" in report.not_checked[0]
    Path("later.txt").touch()
    assert sorted(os.listdir()) == ["later.txt", "thread.txt"]


def test_a_hook_may_use_the_loggers_folder():
    class Notes(Small):
        def on_train_start(self):
            Path(self.logger.log_dir, "notes.txt").touch()

    assert_clean(check(Notes(), logger=L.loggers.CSVLogger("logs")))
    assert os.listdir() == []
