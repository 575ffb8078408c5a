"""LearningRateMonitor writes the names, values and steps that Lightning's does."""

import csv
from pathlib import Path

import pytest
import torch
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import StepLR

from fulmen.callbacks import LearningRateMonitor
from fulmen.loggers import CSVLogger
from fulmen.strategies.errors import ConfigurationError
from support.models.counters import COUNTERS, LIBRARIES, Counter, fit


def unscheduled(model):
    return SGD(model.parameters(), lr=0.5, momentum=0.25)


def each_epoch(model):
    optimizer = Adam([{"params": [model.weight]}, {"params": [model.extra], "lr": 0.5, "name": "head"}], lr=1)
    return [optimizer], [StepLR(optimizer, 1, 0.5)]


def each_step(model):
    optimizer = SGD(model.parameters(), lr=1, weight_decay=0.125)
    return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.5), "interval": "step", "name": "rate"}]


def several(model):
    optimizers = [SGD([model.weight], lr=1), SGD([model.extra], lr=0.5)]
    return optimizers, [StepLR(optimizers[1], 1, 0.5)]


def build(base, configure):
    class Model(base):
        def __init__(self):
            super().__init__()
            self.extra = torch.nn.Parameter(torch.zeros(()))
            self.automatic_optimization = configure is not several

        def training_step(self, batch, batch_idx):
            if self.automatic_optimization:
                return self.weight + self.extra
            self.manual_backward(self.weight + self.extra)
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return configure(self)

    return Model()


@pytest.mark.parametrize("interval", [None, "step", "epoch"])
@pytest.mark.parametrize("configure", [unscheduled, each_epoch, each_step, several])
def test_matches_lightning(configure, interval):
    results = []
    for name, library in LIBRARIES.items():
        callback = library.callbacks.LearningRateMonitor(interval, log_momentum=True, log_weight_decay=True)
        logger = library.loggers.CSVLogger(name)
        trainer = fit(build(COUNTERS[name], configure), callback, logger=logger, log_every_n_steps=3, val=0)
        with Path(logger.log_dir, "metrics.csv").open() as file:
            rows = [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]
        metrics = {key: float(value) for key, value in trainer.callback_metrics.items()}
        results.append((rows, metrics, callback.lrs, callback.last_momentum_values, callback.last_weight_decay_values))
    assert results[0] == results[1]


def test_a_group_added_mid_run():
    class Unfreezing(Counter):
        def __init__(self):
            super().__init__()
            self.extra = torch.nn.Parameter(torch.zeros(()))

        def configure_optimizers(self):
            return SGD([self.weight], lr=1)

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.trainer.optimizers[0].add_param_group({"params": [self.extra], "lr": 0.5})

    callback = LearningRateMonitor("epoch")
    fit(Unfreezing(), callback, logger=CSVLogger("logs"))
    assert callback.lrs == {"lr-SGD/pg1": [1, 1, 1], "lr-SGD/pg2": [0.5, 0.5]}


def test_bad_settings():
    def twins(model):
        return SGD([{"params": [model.weight], "name": "a"}, {"params": [model.extra], "name": "a"}], lr=1)

    with pytest.raises(ConfigurationError, match="Did you mean 'step'"):
        LearningRateMonitor("steps")
    with pytest.raises(ConfigurationError, match="logger"):
        fit(Counter(), LearningRateMonitor())
    with pytest.raises(ConfigurationError, match="its own 'name'"):
        fit(build(Counter, twins), LearningRateMonitor(), logger=CSVLogger("logs"))
