"""A project may build the Trainer with its own jsonargparse parser, which goes by the annotations."""

import inspect

import pytest

import fulmen as L

jsonargparse = pytest.importorskip("jsonargparse")

CSV = "{class_path: fulmen.loggers.CSVLogger, init_args: {save_dir: logs, version: 3}}"
BOARD = "{class_path: TensorBoardLogger, init_args: {save_dir: logs}}"


@pytest.fixture(scope="module")
def parser():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(L.Trainer, "trainer")
    return parser


def build(parser, settings):
    return parser.instantiate(parser.parse_string(f"trainer: {{{settings}}}")).trainer


@pytest.mark.parametrize(
    ("text", "names"),
    [(CSV, ["CSV"]), (f"[{CSV}, {BOARD}]", ["CSV", "TensorBoard"]), ("false", []), ("true", ["TensorBoard"])],
)
def test_a_config_names_the_loggers(parser, text, names):
    assert [type(logger).__name__ for logger in build(parser, f"logger: {text}").loggers] == [
        f"{name}Logger" for name in names
    ]


def test_each_form_of_the_other_arguments_keeps_its_meaning(parser):
    trainer = build(
        parser,
        "strategy: {class_path: fulmen.strategies.ShardedStrategy, init_args: {stage: 1, timeout: '0:02:00'}}, "
        "callbacks: [{class_path: EarlyStopping, init_args: {monitor: loss}}, {class_path: ModelCheckpoint}], "
        "accelerator: cpu, devices: 2, precision: 64, limit_train_batches: 1, limit_val_batches: 1.0, "
        "max_time: {hours: 1}, val_check_interval: '00:00:01:00', gradient_clip_val: 1, default_root_dir: runs",
    )
    assert isinstance(trainer.strategy, L.strategies.ShardedStrategy)
    assert (trainer.num_devices, trainer.precision, trainer.early_stopping_callback.monitor) == (2, "64-true", "loss")
    assert (type(trainer.limit_train_batches), type(trainer.limit_val_batches)) == (int, float)
    assert (trainer.max_seconds, trainer.val_check_seconds, trainer.default_root_dir) == (3600, 60, "runs")
    assert trainer.strategy.timeout.total_seconds() == 120


@pytest.mark.parametrize("name", L.strategies.__all__)
def test_a_config_names_each_strategy(parser, name):
    trainer = build(parser, f"accelerator: cpu, devices: 1, strategy: {{class_path: fulmen.strategies.{name}}}")
    assert type(trainer.strategy) is getattr(L.strategies, name)


def test_every_argument_has_a_type_that_refuses_other_values(parser):
    for name in inspect.signature(L.Trainer).parameters.keys() - {"unknown"}:
        with pytest.raises(jsonargparse.ArgumentError, match=name):
            parser.parse_object({"trainer": {name: [[0.5]]}})
