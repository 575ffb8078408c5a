"""ThroughputMonitor's counts against worked values, and its rates against its own clock."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

from fulmen.callbacks import ThroughputMonitor
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Rows, Setup, setups
from support.models.throughput import Model

ALONE = Setup("auto", 1)


def fit(setup, monitor, train, model=None, **options):
    rows = Rows()
    trainer = setup.trainer(**{"logger": rows, "log_every_n_steps": 1, "callbacks": [monitor], **options})
    trainer.fit(model or Model(), train, DataLoader(torch.zeros(5, 3), 2))
    return rows


def counted(setup):
    monitor = ThroughputMonitor(available_flops=1e6)
    return fit(setup, monitor, DataLoader(torch.zeros(9, 3), 2), num_sanity_val_steps=2).rows


@setups(1, 2, strategies=["ddp"])
def test_counts_are_over_all_ranks_without_fillers(setup):
    [*training, validation], *others = setup.run(counted)
    assert not any(others)
    assert [row["train/samples"] for row in training] == ([2, 4, 6, 8, 9] if setup.world == 1 else [4, 8, 9])
    assert [row["step"] for row in training] == list(range(len(training)))
    last = training[-1]
    expected = {"samples_per_sec": 9, "items_per_sec": 27, "batches_per_sec": 5, "flops_per_sec": 5000}
    expected |= {"device/samples_per_sec": 9 / setup.world, "device/mfu": 5000 / 1e6 / setup.world}
    seconds = 9 / last["train/samples_per_sec"]
    assert {name: last[f"train/{name}"] * seconds for name in expected} == pytest.approx(expected)
    assert seconds >= last["train/time"] * (1 - 1e-9)
    assert (last["train/lengths"], validation["validate/samples"], validation["validate/batches"]) == (27, 5, 3)
    assert 50 < last["train/peak_memory_mib"] < 50_000


def test_rates_cover_the_window_and_the_functions_count():
    monitor = ThroughputMonitor(lambda batch: 10, lambda batch: batch.sum(), window_size=2, separator=".")
    rows = fit(ALONE, monitor, [torch.tensor([count]) for count in (1, 2, 4, 8)])
    times, last = rows.column("train.time"), rows.rows[3]
    assert rows.column("train.lengths") == [1, 3, 7, 15]
    assert last["train.items_per_sec"] == pytest.approx(12 / (times[3] - times[1]))
    assert last["train.samples_per_sec"] == pytest.approx(20 / (times[3] - times[1]))


def test_waiting_is_the_loaders_time_alone_and_validation_is_not_training():
    """Each check is an order of nested intervals, so it holds however slow the machine is."""
    spent = {"data": 0.0, "step": 0.0, "validation": 0.0}

    def pause(name):
        start = time.perf_counter()
        time.sleep(0.02)
        spent[name] += time.perf_counter() - start

    class Slow(Model):
        def on_before_backward(self, loss):
            pause("step")

        def on_validation_batch_start(self, batch, batch_idx):
            pause("validation")

    class Timed(ThroughputMonitor):
        def on_train_start(self, trainer, pl_module):
            self.began = time.perf_counter()
            super().on_train_start(trainer, pl_module)

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.elapsed, self.spent = time.perf_counter() - self.began, dict(spent)

    monitor = Timed()
    rows = fit(
        ALONE, monitor, DataLoader([1, 2], collate_fn=lambda batch: pause("data") or batch), Slow(), max_epochs=2
    )
    seconds, share = rows.column("train/time")[-1], rows.column("train/data_wait_share")[-1]
    assert monitor.spent["data"] <= share * seconds <= seconds - monitor.spent["step"]
    assert seconds <= monitor.elapsed - monitor.spent["validation"]


def test_prediction_and_batches_that_no_sampler_counts():
    rows = Rows()
    batches = iter([{"scale": torch.tensor(1), "x": torch.zeros(size)} for size in (3, 4)])
    ALONE.trainer(logger=rows, callbacks=[ThroughputMonitor()]).predict(Model(), batches)
    assert rows.column("predict/samples") == [7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ThroughputMonitor(32), "function of the batch"),
        (lambda: ThroughputMonitor(window_size=0), "window_size"),
        (lambda: fit(ALONE, ThroughputMonitor(), ["text"]), "batch_size_fn"),
        (lambda: fit(ALONE, ThroughputMonitor(), ["text"], logger=False), "nowhere to write"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ConfigurationError, match=message):
        call()
