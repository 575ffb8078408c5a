"""Logs after a crash, on a full disk, beside another run, and with ever new names."""

import csv
import errno
import resource
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from fulmen.callbacks import Callback, LearningRateMonitor, ModelCheckpoint
from fulmen.loggers import CSVLogger, TensorBoardLogger
from support.matrix import Setup
from support.models.counters import Counter, batches, fit
from support.proc import from_proc, needs_io_counts

# TensorBoard's thread reports a failed write too, perhaps only in the next test.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return [{name: cell for name, cell in row.items() if cell} for row in csv.DictReader(file)]


def metrics_file(logger):
    return Path(logger.log_dir, "metrics.csv")


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        (b"a,step\r\n1.5,34\r\n2.5,3", [{"a": "1.5", "step": "34"}]),
        (b"a,step\n1.5,34\n2.5,3", [{"a": "1.5", "step": "34"}]),
        (b'a,step\r\n1.5,34\r\n"two\n', [{"a": "1.5", "step": "34"}]),
        (b"a,step\r\n1.5,34\r\n\xc3\0\0\0", [{"a": "1.5", "step": "34"}]),
        (b"a,st", []),
    ],
)
def test_a_row_that_was_cut_short_is_dropped(content, kept):
    logger = CSVLogger("logs")
    metrics_file(logger).write_bytes(content)
    logger.log_metrics({"a": 3.5}, 35)
    with pytest.warns(UserWarning, match=r"metrics\.csv was cut short"):
        logger.save()
    assert rows(metrics_file(logger)) == [*kept, {"a": "3.5", "step": "35"}]


@pytest.mark.parametrize("content", [b"a,step\r\n1.5,34\r", b"a,step\n1.5,34\n"])
def test_a_whole_row_with_another_line_end_is_kept(content):
    logger = CSVLogger("logs")
    metrics_file(logger).write_bytes(content)
    logger.log_metrics({"b": 3.5}, 35)
    logger.save()
    assert rows(metrics_file(logger)) == [{"a": "1.5", "step": "34"}, {"b": "3.5", "step": "35"}]


class LogsEveryKind(Counter):
    def training_step(self, batch, batch_idx):
        self.log("mean", self.weight.detach(), on_step=True, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", -self.weight, on_step=True, on_epoch=True)


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == self.step:
            raise RuntimeError("crash")


@pytest.mark.parametrize(
    ("saving", "crashes", "interval"),
    [
        ({"every_n_epochs": 1}, [6], 1),
        ({"every_n_train_steps": 4}, [7, 6, 11], 1),  # saved before the step's row, the validation and the epoch's row
        ({"every_n_train_steps": 3}, [5, 11], 1),
        ({"every_n_train_steps": 7}, [11], 5),
    ],
)
def test_after_crashes_the_log_is_that_of_an_unbroken_run(saving, crashes, interval):
    def train(folder, crash=None):
        logger = CSVLogger(folder, version=0)
        callbacks = ModelCheckpoint(**saving), LearningRateMonitor("step"), Crash(crash)
        fit(LogsEveryKind(), *callbacks, val=3, logger=logger, log_every_n_steps=interval, ckpt_path="last")
        return metrics_file(logger)

    for step in crashes:
        with pytest.raises(RuntimeError, match="crash"):
            train("crashed", step)
    before = rows("crashed/lightning_logs/version_0/metrics.csv")
    resumed = train("crashed")
    assert rows(resumed) == rows(train("unbroken"))
    replaced = rows(max(resumed.parent.glob("metrics.csv.replaced-*")))
    assert replaced and replaced == before[-len(replaced) :]


def test_each_step_appears_once_when_every_start_validates_first():
    def train(crash):
        logger, module = CSVLogger("logs", version=0), Counter()
        Setup("auto", 1).trainer(logger=logger).validate(module, batches(1), verbose=False)
        fit(module, ModelCheckpoint(), Crash(crash), logger=logger, log_every_n_steps=1, ckpt_path="last")
        return rows(metrics_file(logger))

    with pytest.raises(RuntimeError, match="crash"):
        train(6)
    logged = train(None)
    assert [int(row["step"]) for row in logged if "train_loss" in row] == list(range(12))
    assert [int(row["step"]) for row in logged if "val_loss" in row] == [0, 3, 0, 7, 11]


def test_a_resume_keeps_the_rows_of_other_calls():
    def train(**settings):
        logger = CSVLogger("logs", version=0)
        trainer = fit(Counter(), ModelCheckpoint(), logger=logger, log_every_n_steps=1, ckpt_path="last", **settings)
        trainer.validate(trainer.lightning_module, batches(1), verbose=False)
        return rows(metrics_file(logger))

    first = train(max_epochs=1)
    assert train(max_epochs=2)[: len(first)] == first


@contextmanager
def files_limited_to(size):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_a_log_that_cannot_be_written_is_named(kind):
    message = r"logs/lightning_logs/version_0\S* could not be written"
    with pytest.raises(OSError, match=message) as caught, files_limited_to(400):
        fit(Counter(), train=50, logger=kind("logs"), log_every_n_steps=1)
    assert caught.value.errno == errno.EFBIG
    Path("file").touch()
    with pytest.raises(NotADirectoryError, match=r"file/lightning_logs could not be written.*save_dir"):
        fit(Counter(), logger=kind("file"))


def test_a_failed_write_leaves_no_part_of_a_row_and_can_be_repeated():
    logger = CSVLogger("logs")
    for step in range(30):
        logger.log_metrics({"a": 1.5}, step)
    with pytest.raises(OSError, match="could not be written"), files_limited_to(50):
        logger.save()
    logger.save()
    assert rows(metrics_file(logger)) == [{"a": "1.5", "step": str(step)} for step in range(30)]


def test_a_second_live_run_is_warned_and_both_keep_their_rows():
    class LogsNewNames(Counter):
        def on_train_batch_end(self, *args):
            self.logger.log_metrics({f"{self.scores}_{self.global_step}": 1.0}, self.global_step)

    class StartsAnother(Callback):
        def on_train_start(self, trainer, pl_module):
            self.other = pool.submit(train, "second", Begun())
            begun.wait(60)

    class Begun(Callback):
        def on_train_start(self, trainer, pl_module):
            begun.set()

    def train(name, *callbacks):
        logger = CSVLogger("logs", version=0)
        fit(LogsNewNames(name), *callbacks, train=20, val=0, max_epochs=1, logger=logger, log_every_n_steps=1)

    begun, starter = threading.Event(), StartsAnother()
    with pytest.warns(UserWarning, match="Another run is logging to .*version_0"), ThreadPoolExecutor() as pool:
        train("first", starter)
        starter.other.result()
    names = [name for row in rows("logs/lightning_logs/version_0/metrics.csv") for name in row if name[-1].isdigit()]
    assert sorted(names) == sorted(f"{run}_{step}" for run in ("first", "second") for step in range(1, 21))
    with warnings.catch_warnings(), ThreadPoolExecutor() as pool:
        warnings.filterwarnings("error", "Another run")
        pool.submit(train, "third").result()


@needs_io_counts
def test_a_new_name_at_each_step_writes_the_file_a_few_times_and_not_once_for_each():
    logger, expected = CSVLogger("logs"), []
    before = from_proc("io", "wchar")
    for step in range(400):
        logger.log_metrics({f"name_{step}": 0.5}, step)
        logger.save()
        expected.append({f"name_{step}": "0.5", "step": str(step)})
        if step % 37 == 0:  # what a crash would leave
            assert rows(metrics_file(logger)) == expected
    logger.finalize("success")
    assert from_proc("io", "wchar") - before < 4 * metrics_file(logger).stat().st_size
    assert rows(metrics_file(logger)) == expected
    header, *lines = metrics_file(logger).read_text().splitlines()
    assert header.split(",") == sorted(header.split(",")) and {line.count(",") for line in lines} == {400}
