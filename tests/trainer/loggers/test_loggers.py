"""The TensorBoard and CSV loggers, read back with the real readers."""

import csv
import dataclasses
import os
import pickle
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from fulmen.loggers import CSVLogger, TensorBoardLogger
from fulmen.loggers.csv import ExperimentWriter
from fulmen.strategies.errors import ConfigurationError
from support.models.counters import COUNTERS, LIBRARIES, Counter, batches, fit
from support.ranks import run_ranks

both_loggers = pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])


def rows(folder):
    with Path(folder, "metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def curves(folder):
    reader = events(folder)
    return {tag: sorted((p.step, p.value) for p in reader.Scalars(tag)) for tag in reader.Tags()["scalars"]}


def hparams(folder):
    return yaml.safe_load(Path(folder, "hparams.yaml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("options", [{}, {"name": None, "prefix": "p"}, {"name": "run", "version": "first"}])
def test_a_run_matches_lightning(options):
    results = []
    for name, library in LIBRARIES.items():
        board, table = library.loggers.TensorBoardLogger(name, **options), library.loggers.CSVLogger(name, **options)
        trainer = fit(COUNTERS[name](), logger=[board, table], log_every_n_steps=3)
        trainer.validate(trainer.lightning_module, batches(1), verbose=False)
        folders = [os.path.relpath(folder, name) for folder in (board.log_dir, board.root_dir, table.log_dir)]
        numbers = [{key: value and float(value) for key, value in row.items()} for row in rows(table.log_dir)]
        results.append((folders, curves(board.log_dir), numbers, hparams(board.log_dir)))
    assert results[0] == results[1]


@both_loggers
def test_runs_that_start_together_get_their_own_versions(kind):
    for name in ("version_4", "version_x", "other"):
        Path("logs [1]/lightning_logs", name).mkdir(parents=True)
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: kind("logs [1]").version, range(16))) == list(range(5, 21))


@dataclasses.dataclass
class Schedule:
    warmup: int = 10


@both_loggers
def test_any_hyperparameter_gives_safe_yaml(kind):
    loop = {}
    loop["self"] = loop
    logger = kind("logs")
    logger.log_hyperparams(Namespace(loss=torch.nn.ReLU(), data=Path("é"), sizes=(1, 2), loop=loop))
    logger.log_hyperparams({"lr": np.float32(0.5), "nested": {"schedule": Schedule(), 3: None}, "text": "1e-3"})
    logger.finalize("success")
    assert hparams(logger.log_dir) == {
        "loss": "ReLU()",
        "data": "é",
        "sizes": [1, 2],
        "loop": {"self": "..."},
        "lr": 0.5,
        "nested": {"schedule": {"warmup": 10}, 3: None},
        "text": "1e-3",
    }


def test_the_hparams_tab_matches_lightning():
    results = []
    for name, library in LIBRARIES.items():
        logger = library.loggers.TensorBoardLogger(name, sub_dir="board")
        logger.log_hyperparams({"lr": 0.5, "net": {"sizes": [1, 2], "bias": True}, "blocks": [{"a": None}]}, {"acc": 1})
        logger.finalize("success")
        folder = Path(name, "lightning_logs/version_0/board")
        content = events(folder).PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
        results.append((dict(parse_session_start_info_plugin_data(content).hparams), curves(folder)))
    assert results[0] == results[1]


def test_log_graph():
    class Traced(Counter):
        def forward(self, x):
            return x * self.weight

    model = Traced()
    with pytest.raises(ConfigurationError, match="example_input_array"):
        fit(model, logger=TensorBoardLogger("logs", log_graph=True))
    model.example_input_array = torch.zeros(2)
    logger = TensorBoardLogger("logs", log_graph=True)
    fit(model, logger=logger)
    assert any(node.op == "aten::mul" for node in events(logger.log_dir).Graph().node)


def test_csv_keeps_rows_through_new_columns_and_reopening():
    logger = CSVLogger("logs")
    logger.log_metrics({"b": torch.tensor(1.0)}, 0)
    logger.finalize("success")
    logger.log_metrics({"a": 2.0}, 1)
    logger.finalize("success")
    for step, reopened in enumerate([CSVLogger("logs", version=0), pickle.loads(pickle.dumps(logger)), logger], 2):
        reopened.log_metrics({"c": -3.0}, step)
        reopened.save()
    assert [",".join(row.values()) for row in rows(logger.log_dir)] == [
        ",1.0,,0",
        "2.0,,,1",
        ",,-3.0,2",
        ",,-3.0,3",
        ",,-3.0,4",
    ]


def test_csv_appends_and_flushes_on_crossing_the_interval():
    logger = CSVLogger("logs", flush_logs_every_n_steps=10)
    for step in (2, 5, 8, 11, 14):
        logger.log_metrics({"a": 1.0}, step)
    assert len(rows(logger.log_dir)) == 4
    with open(logger.experiment.metrics_file_path) as follower:
        follower.read()
        logger.save()
        assert follower.read() == "1.0,14\n"


def test_a_writer_that_a_subclass_opens_is_saved():
    class OwnWriter(CSVLogger):
        @property
        def experiment(self):
            if self._experiment is None:
                self._experiment = ExperimentWriter(self.log_dir)
            return self._experiment

    logger = OwnWriter("logs")
    logger.log_metrics({"loss": 0.5}, 3)
    logger.finalize("success")
    assert list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())) == [
        {"loss": "0.5", "step": "3"}
    ]


def test_csv_names_stay_text():
    names = ["a/b", 'c,"d"', "e\nf", "{g}", "λ"]
    formulas = ["=1+1", "'=1+1", "+a", "-a", "@a"]
    logger = CSVLogger("logs", flush_logs_every_n_steps=1)
    for name in names + formulas:
        logger.log_metrics({name: -1.0})
    written = [[key for key, value in row.items() if value == "-1.0"] for row in rows(logger.log_dir)]
    assert written == [[name] for name in names] + [[f"'{name}"] for name in formulas]


@both_loggers
def test_pickles_while_open(kind):
    logger = kind("logs")
    logger.log_metrics({"a": 1.0}, 0)
    assert pickle.loads(pickle.dumps(logger)).log_dir == logger.log_dir
    logger.finalize("success")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CSVLogger(None), "local folder"),
        (lambda: CSVLogger("memory://logs"), "local folder"),
        (lambda: CSVLogger("logs", version=1.5), "version"),
        (lambda: CSVLogger("logs", flush_logs_every_n_steps=0), "flush_logs_every_n_steps"),
        (lambda: TensorBoardLogger("logs", flush_sec=1), "Did you mean 'flush_secs'"),
        (lambda: TensorBoardLogger("logs").log_metrics({"a": torch.zeros(2)}), "not one number"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ConfigurationError, match=message):
        call()


class WritesOnEveryRank(Counter):
    def on_train_end(self):
        self.loggers[0].experiment.add_image("picture", torch.zeros(3, 2, 2))
        for logger in self.loggers:
            logger.log_metrics({"rank": float(self.global_rank)}, 0)


def log_on_two_ranks(folder):
    loggers = [TensorBoardLogger(folder, "board"), CSVLogger(folder, "table")]
    fit(WritesOnEveryRank(), logger=loggers, devices=2, strategy="ddp")
    return [logger.version for logger in loggers]


def test_only_rank_zero_writes(tmp_path):
    (tmp_path / "table/version_6").mkdir(parents=True)
    assert run_ranks(2, log_on_two_ranks, str(tmp_path)) == [[0, 7], [0, 7]]
    assert len(list(tmp_path.glob("*/version_*"))) == 3
    assert curves(tmp_path / "board/version_0")["rank"] == [(0, 0)]
    assert len(events(tmp_path / "board/version_0").Images("picture")) == 1
    assert [row["rank"] for row in rows(tmp_path / "table/version_7") if row["rank"]] == ["0.0"]


class Stranger:
    """Lightning's logger methods on a class that derives from nothing."""

    name, version, save_dir, log_dir = "stranger", "one", None, None

    def __init__(self):
        self.calls = []

    def log_metrics(self, metrics, step=None):
        self.calls.append((step, metrics))

    def log_hyperparams(self, params):
        self.calls.append(dict(params))

    def log_graph(self, model, input_array=None):
        self.calls.append("graph")

    def after_save_checkpoint(self, checkpoint_callback):
        self.calls.append(Path(checkpoint_callback.best_model_path).relative_to(Path.cwd()))

    def save(self):
        pass

    def finalize(self, status):
        self.calls.append(status)


def test_any_object_with_lightnings_methods_is_a_logger():
    results = []
    for name in LIBRARIES:
        trainer = fit(COUNTERS[name](), logger=Stranger(), log_every_n_steps=1, enable_checkpointing=True)
        results.append(trainer.logger.calls)
        os.remove(trainer.checkpoint_callback.best_model_path)
    assert results[0] == results[1] and results[0][-1] == "success"
    assert Path("stranger/one/checkpoints/epoch=2-step=12.ckpt") in results[0]


def test_lightnings_own_loggers_work():
    results = []
    for name, library in LIBRARIES.items():
        board, table = library.loggers.TensorBoardLogger(name, "board"), library.loggers.CSVLogger(name, "table")
        fit(Counter(), logger=[board, table], log_every_n_steps=1)
        results.append((curves(board.log_dir), rows(table.log_dir)))
    assert results[0] == results[1] and results[0][1]
