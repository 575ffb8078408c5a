"""The progress bar, written to a file and to a real terminal."""

import contextlib
import io
import itertools
import pickle
import re
import struct
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tqdm import tqdm

import fulmen as L
from fulmen.callbacks import ModelCheckpoint, ProgressBar, RichProgressBar, TQDMProgressBar
from fulmen.callbacks.progress import run_clock
from fulmen.callbacks.progress.rich_progress import RichProgressBarTheme
from fulmen.callbacks.progress.tqdm_line import Tqdm
from fulmen.loggers import CSVLogger
from fulmen.strategies.errors import ConfigurationError
from support.models.counters import Counter, batches, fit


def show(bar=None, model=None, **settings):
    return fit(model or Counter(), bar or TQDMProgressBar(), enable_progress_bar=True, **settings)


def in_terminal(run, size=(24, 120)):
    """What `run` writes to a terminal."""
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    screen, device = pty.openpty()
    pytest.importorskip("fcntl").ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def read():
        text = b""
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while chunk := file.read(4096):
                text += chunk
        return text.decode()

    with ThreadPoolExecutor(1) as pool:
        text = pool.submit(read)
        with open(device, "w", encoding="utf-8") as terminal, contextlib.redirect_stdout(terminal):
            run()
        return text.result()


def test_a_file_gets_plain_lines(capsys):
    show(logger=CSVLogger("logs"))
    text = capsys.readouterr().out
    assert "\r" not in text and "\x1b" not in text
    assert re.findall(r"Epoch (\d): 4/4 .*v_num=0, train_loss=(-\d+)", text) == [("0", "-3"), ("1", "-7"), ("2", "-11")]


def test_many_short_epochs_do_not_flood_a_file(capsys):
    show(train=1, val=0, max_epochs=200)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 50
    assert lines[-1].startswith("Epoch 199: 1/1")


def test_a_terminal_that_reports_no_size_still_gets_a_bar():
    assert "Epoch 2" in in_terminal(show, size=(0, 0))


class Talking(Counter):
    def on_train_epoch_end(self):
        self.print("hello", self.current_epoch)


def test_a_terminal_gets_a_bar_and_prints_above_it():
    bar = TQDMProgressBar()
    text = in_terminal(lambda: show(bar, Talking()))
    assert "Sanity check" in text
    assert re.findall(r"\rhello (\d)\r\n", text) == ["0", "1", "2"]
    assert re.search(r"Epoch 2: 100%.*4/4.*train_loss=-11\] *\r\n$", text)
    assert pickle.loads(pickle.dumps(bar)).is_enabled


@pytest.mark.parametrize(("leave", "epochs"), [(False, ["2"]), (True, ["0", "1", "2"])])
def test_leave_keeps_each_epoch(leave, epochs):
    text = in_terminal(lambda: show(TQDMProgressBar(leave=leave)))
    assert re.findall(r"Epoch (\d)[^\r]*\r\n", text) == epochs


def test_a_resumed_bar_starts_where_the_run_stopped(capsys):
    def resume():
        show(train=100, max_epochs=1, ckpt_path="out/saved.ckpt")

    fit(Counter(), ModelCheckpoint("out", "saved", every_n_train_steps=80), train=100, max_epochs=1)
    resume()
    for text in (capsys.readouterr().out, in_terminal(resume)):
        draws = re.findall(r"Epoch 0:[^\r\n]*? (\d+)/100 \[[^,]*, *([^,\]]*)", text)
        assert draws[0][0] == "80" and draws[-1][0] == "100"
        assert not re.search("[1-9]", draws[0][1])  # The 80 earlier batches give no rate.


def test_evaluation_passes(capsys):
    class Model(Counter):
        def test_step(self, batch, batch_idx, dataloader_idx):
            pass

        def predict_step(self, batch):
            return batch

    trainer = L.Trainer(logger=False)
    trainer.validate(Model(), batches(2), verbose=False)
    trainer.test(Model(), [batches(2), batches(3)], verbose=False)
    trainer.predict(Model(), batches(4))
    text = capsys.readouterr().out
    assert all(line in text for line in ("Validation: 2/2", "Testing: 5/5", "Predicting: 4/4"))


def test_get_metrics_can_be_overridden(capsys):
    class Custom(TQDMProgressBar):
        def get_metrics(self, trainer, pl_module):
            return {"phase": "{warm}", "tokens": 12345.0}

    show(Custom())
    assert "phase={warm}, tokens=12345]" in capsys.readouterr().out


def test_disable_and_enable(capsys):
    bar = TQDMProgressBar()
    bar.disable()
    show(bar)
    show(TQDMProgressBar(refresh_rate=0))
    assert capsys.readouterr().out == ""
    bar.enable()
    show(bar)
    assert "Epoch 2: 4/4" in capsys.readouterr().out


def test_bad_settings():
    with pytest.raises(ConfigurationError, match="refresh_rate"):
        TQDMProgressBar(refresh_rate=-1)


def test_a_subclass_makes_and_reads_the_bars():
    class OwnBars(TQDMProgressBar):
        counts = []

        def init_train_tqdm(self):
            return tqdm(file=sys.stdout, bar_format="mine {desc} {n}/{total}")

        def init_validation_tqdm(self):
            return tqdm(disable=True)

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.counts.append((self.trainer.current_epoch, self.train_progress_bar.n))

    text = in_terminal(lambda: show(OwnBars(), max_epochs=2))
    assert "mine Epoch 1 4/4" in text and "Sanity check" in text and "Validation" not in text
    assert OwnBars.counts == [(epoch, count) for epoch in (0, 1) for count in (1, 2, 3, 4)]


def test_a_subclass_that_redraws_at_every_batch_does_not_flood_a_file(capsys):
    class Eager(TQDMProgressBar):
        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.train_progress_bar.set_postfix(phase="warm")

    show(Eager(), train=100, val=0, max_epochs=1)
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 10 and "\r" not in text


def test_a_subclass_of_the_base_class_replaces_the_default_bar(capsys):
    class Totals(ProgressBar):
        def on_train_batch_end(self, trainer, *args):
            self.print(self.total_train_batches, self.total_val_batches)

    trainer = show(Totals(), max_epochs=-1, max_steps=3, accumulate_grad_batches=2, val=3, check_val_every_n_epoch=2)
    assert type(trainer.progress_bar_callback) is Totals
    assert capsys.readouterr().out.splitlines() == ["4 0"] * 4 + ["2 3"] * 2


def rich_bar(**options):
    screen = io.StringIO()
    return RichProgressBar(console_kwargs={"file": screen, "force_terminal": True, "width": 160}, **options), screen


@pytest.fixture
def plain_console():
    rich = pytest.importorskip("rich")
    yield
    rich.reconfigure()


@pytest.mark.usefixtures("plain_console")
@pytest.mark.parametrize("leave", [False, True])
def test_the_rich_bar_follows_its_theme(leave):
    theme = RichProgressBarTheme(description="red", metrics_format=".1e", metrics_text_delimiter=" [b] ")
    bar, screen = rich_bar(theme=theme, leave=leave)
    show(bar, logger=CSVLogger("logs"))
    text = screen.getvalue()
    assert "\x1b[31mEpoch 2/2" in text and "Sanity check" in text and "Validation" in text
    assert "v_num: 0 [b] train_loss: -1.1e+01" in text
    assert text.count("\x1b[?25h") == (3 if leave else 1)  # Each display gives the cursor back.
    assert (bar.train_progress_bar.completed, bar.train_progress_bar.total) == (4, 4)
    assert pickle.loads(pickle.dumps(bar)).theme == theme


@pytest.mark.usefixtures("plain_console")
def test_the_rich_bar_resumes_and_takes_a_loader_of_unknown_length():
    class Starts(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            counts.append(trainer.progress_bar_callback.train_progress_bar.completed)

    counts = []
    fit(Counter(), ModelCheckpoint("out", "saved", every_n_train_steps=8), train=10, max_epochs=1)
    bar, screen = rich_bar()
    fit(Counter(), bar, Starts(), enable_progress_bar=True, train=10, max_epochs=1, ckpt_path="out/saved.ckpt")
    assert counts == [8, 9]
    L.Trainer(logger=False, callbacks=[bar]).validate(Counter(), (batch for batch in batches(3)), verbose=False)
    assert "3/?" in screen.getvalue()


class Timed(Counter):
    """By the clock that the bar is given, a batch takes a minute. Its metrics take 48 columns."""

    def on_train_batch_start(self, *_):
        self.trainer.progress_bar_callback._next_draw = 0.0
        self.log_dict({"train_accuracy": 0.9876, "grad_norm": 12.34}, prog_bar=True)

    def on_fit_start(self):
        run_clock.time.monotonic = lambda: 60.0 * self.trainer.progress.total_batches


@pytest.fixture
def _own_clock(monkeypatch):
    monkeypatch.setattr(run_clock, "time", types.SimpleNamespace())


def endless():
    return (torch.zeros(1) for _ in itertools.count())


def draws_of(kind, data, ckpt_path=None, **settings):
    """What 80 columns show after each batch: the count, the total, and the minutes left."""
    pytest.importorskip("rich")
    bar = TQDMProgressBar() if kind == "tqdm" else RichProgressBar(console_kwargs={"width": 80, "force_terminal": True})
    trainer = L.Trainer(callbacks=[bar], logger=CSVLogger("logs"), enable_model_summary=False, **settings)
    text = in_terminal(lambda: trainer.fit(Timed(), data, ckpt_path=ckpt_path), size=(24, 80))
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", text))
    assert max(map(len, lines)) <= 80
    last = " ".join(lines[-3:])
    assert all(re.search(metric, last) for metric in (r"accuracy\W+0.98", r"norm\W+12.34", r"train_loss\W+\d")), last
    times = r"\[?(?:[\d:]+<|<)?(?:0:)?(\d+):00" if kind == "tqdm" else r" *[\d:]+<0:(\d+):00"
    found = (re.search(rf"(\d+)/(\d+|\?) {times}(?!<)", line) for line in lines)
    return list(dict.fromkeys(f"{match[1]}/{match[2]} {int(match[3])}" for match in found if match)), trainer


@pytest.mark.usefixtures("plain_console", "_own_clock")
@pytest.mark.parametrize("kind", ["tqdm", "rich"])
@pytest.mark.parametrize(
    ("data", "settings", "expected"),
    [
        (batches(3), {"max_steps": 5}, ["2/5 3", "3/5 2", "4/5 1", "5/5 0"]),
        (batches(3), {"max_steps": 5, "max_epochs": 2}, ["2/5 3", "3/5 2", "4/5 1", "5/5 0"]),
        (batches(3), {"max_steps": 7, "max_epochs": 2}, ["2/3 4", "3/3 3", "1/3 2", "2/3 1", "3/3 0"]),
        (None, {"max_steps": 4, "accumulate_grad_batches": 2}, ["2/4 4", "3/4 2", "4/4 0"]),
    ],
)
def test_the_bar_follows_the_limit_that_ends_the_run_in_80_columns(kind, data, settings, expected):
    draws, _ = draws_of(kind, data or endless(), **settings)
    assert [draw for draw in draws if not draw.startswith("0/")] == expected


@pytest.mark.usefixtures("plain_console", "_own_clock")
@pytest.mark.parametrize("kind", ["tqdm", "rich"])
def test_a_resumed_bar_goes_on_counting_steps(kind):
    draws_of(kind, batches(3), max_steps=4)[1].save_checkpoint("saved.ckpt")
    assert draws_of(kind, batches(3), "saved.ckpt", max_steps=8)[0] == ["6/8 2", "7/8 1", "8/8 0"]


def test_an_epoch_without_a_length_is_measured_and_max_time_caps_the_time_left(capsys):
    class Stream:
        def __iter__(self):
            return iter(batches(3))

    L.Trainer(max_epochs=2, logger=False).fit(Counter(), Stream())
    assert re.search(r"Epoch 0: 0/\? \[00:00<\?.*Epoch 1: 3/\? \[\d+:\d+<00:00", capsys.readouterr().out, re.DOTALL)
    L.Trainer(max_time={"hours": 2}, max_steps=2, logger=False).fit(Counter(), endless())
    assert re.search(r"Epoch 0: 0/2 \[00:00<(2:00:00|1:59:\d+)", capsys.readouterr().out)
    L.Trainer(callbacks=[L.callbacks.Timer({"hours": 3})], max_steps=2, logger=False).fit(Counter(), endless())
    assert re.search(r"Epoch 0: 0/2 \[00:00<(3:00:00|2:59:\d+)", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "train/loss train/perplexity train/accuracy grad_norm",
            "tra/los=1e-05 tra/per=1e-05 tra/acc=1e-05 gra_nor=1e-05",
        ),
        ("discriminator discriminated generator_a generator_b", "discriminator=1e-05 discriminated=1e-05 +2"),
    ],
    ids=["shorter names", "names that would be equal"],
)
def test_metrics_that_do_not_fit_lose_letters_and_no_digits(names, expected):
    with Tqdm(file=io.StringIO(), total=100_000, initial=50_000, ncols=76) as bar:
        bar.set_postfix_str(", ".join(f"{name}=1e-05" for name in names.split()), refresh=False)
        bar.run_times = 0, 60
        assert str(bar) == f"50000/100000 <01:00 {expected}"
