"""TensorBoard's rows are written while training goes on, and are at most one behind."""

import threading
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from fulmen.loggers import TensorBoardLogger
from support.models.counters import Counter, fit


def steps_in_file(logger):
    reader = EventAccumulator(logger.log_dir).Reload()
    return [point.step for point in reader.Scalars("value29")] if "value29" in reader.Tags()["scalars"] else []


class LogsWideRows(Counter):
    def training_step(self, batch, batch_idx):
        self.log_dict({f"value{number}": 1.0 for number in range(30)})
        return super().training_step(batch, batch_idx)


def test_the_next_step_does_not_wait_for_a_slow_disk(monkeypatch):
    is_disk_free, write, found = threading.Event(), RecordWriter.write, []

    def write_when_free(self, data):
        if b"value" in data:
            is_disk_free.wait(10)
            is_disk_free.set()
        write(self, data)

    class Watches(LogsWideRows):
        def on_train_batch_start(self, batch, batch_idx):
            found.append(steps_in_file(self.logger))
            if batch_idx == 1:
                is_disk_free.set()

    monkeypatch.setattr(RecordWriter, "write", write_when_free)
    logger = TensorBoardLogger("logs")
    fit(Watches(), train=4, logger=logger, log_every_n_steps=1, max_epochs=1)
    assert (found[1], found[2][:1], found[3][:2]) == ([], [0], [0, 1])
    assert steps_in_file(logger) == [0, 1, 2, 3]


def test_an_error_loses_no_row():
    class Fails(LogsWideRows):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                raise ZeroDivisionError

    logger = TensorBoardLogger("logs")
    with pytest.raises(ZeroDivisionError):
        fit(Fails(), train=4, logger=logger, log_every_n_steps=1, max_epochs=1)
    assert steps_in_file(logger) == [0, 1, 2]


def test_the_save_of_a_subclass_follows_each_row():
    class Uploads(TensorBoardLogger):
        def save(self):
            super().save()
            Path("uploaded").write_text(str(steps_in_file(self)))

    fit(LogsWideRows(), train=2, logger=Uploads("logs"), log_every_n_steps=1, max_epochs=1)
    assert Path("uploaded").read_text() == "[0, 1]"
