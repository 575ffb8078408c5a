"""Objects that 20ea10d pickled: "fresh" from their constructor, or "used" after a run. write_fixtures.py has both."""

import csv
import pickle
from pathlib import Path

import pytest
import torch
from compat_models import (
    Net,
    assert_close,
    fabric_epoch,
    loader,
    moving_average,
    new_trainer,
    plain_loop,
    samples,
    unpickle,
    weights,
)
from compat_strategies import observed_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fulmen as L
from fulmen.callbacks import load_activations
from fulmen.loggers import CSVLogger

both = pytest.mark.parametrize("age", ["fresh", "used"])


def fit(callback, model=None, **arguments):
    trainer = new_trainer(callbacks=[callback], **arguments)
    trainer.fit(Net() if model is None else model, loader(), loader())
    return trainer


def net_with(state):
    model = Net()
    model.load_state_dict(state)
    return model


def test_a_fresh_module_has_its_hyperparameters_and_trains():
    model, hparams = unpickle("module_fresh"), {"width": 4, "lr": 0.05, "dropout": 0.0, "gamma": 1.0}
    assert (model.hparams, model.hparams_initial, model.hparams.lr) == (hparams, hparams, 0.05)
    trainer = new_trainer()
    trainer.fit(model, loader())
    trainer.save_checkpoint("model.ckpt")
    assert_close(weights(Net.load_from_checkpoint("model.ckpt")), plain_loop(model=Net(width=4, lr=0.05))[-1])


def test_a_used_module_and_a_datamodule_train():
    model, rows = unpickle("module_used"), unpickle("datamodule")
    assert rows.hparams.batch_size == 8
    assert_close(weights(model), plain_loop(epochs=2)[-1])
    expected = plain_loop(8, model=net_with(weights(model)))[-1]
    new_trainer().fit(model, datamodule=rows)
    assert_close(weights(model), expected)


# Callbacks


def test_a_fresh_ema_averages():
    ema = unpickle("ema_fresh")
    assert (ema.decay, ema.name, ema.evaluate) == (0.8, "slow", False)
    model = fit(ema).lightning_module
    with ema.averaged():
        assert_close(weights(model), moving_average(plain_loop(), 0.8))


def test_a_used_ema_has_its_average_and_goes_on():
    ema, history = unpickle("ema_used"), plain_loop(epochs=2)
    assert (ema.decay, ema.name, ema.evaluate, ema.steps, ema.counts) == (0.8, "slow", False, {"": 16}, {"": 16})
    assert_close(ema.state_dict()["parameters"], moving_average(history, 0.8))
    assert_close(pickle.loads(pickle.dumps(ema)).state_dict()["parameters"], moving_average(history, 0.8))

    model = fit(ema, net_with(history[-1])).lightning_module
    history += plain_loop(model=net_with(history[-1]))[1:]
    assert ema.counts == {"": 24}
    with ema.averaged():
        assert_close(weights(model), moving_average(history, 0.8))


@both
def test_an_ema_of_sub_networks(age):
    ema, history = unpickle(f"ema_parts_{age}"), plain_loop(epochs=2 if age == "used" else 0)
    fit(ema, net_with(history[-1]))
    history += plain_loop(model=net_with(history[-1]))[1:]
    assert ema.counts == {"stem": len(history) - 1, "head": len(history) - 1}
    expected = {name: value for name, value in moving_average(history, 0.8).items() if "blocks" not in name}
    assert_close(ema.state_dict()["parameters"], expected)


@both
@pytest.mark.parametrize("name", ["weight_averaging", "ema_weight_averaging"])
def test_lightnings_averages(name, age):
    def average(history):
        if name == "ema_weight_averaging":
            return moving_average(history, 0.5)
        return {key: torch.stack([state[key] for state in history]).mean(0) for key in history[0]}

    callback = unpickle(f"{name}_{age}")
    if age == "used":
        assert_close(callback.state_dict()["parameters"], average(plain_loop(epochs=2)[1:]))
    assert_close(weights(fit(callback).lightning_module), average(plain_loop()[1:]))  # these start anew in each fit


@both
def test_model_checkpoint(age):
    best = unpickle(f"model_checkpoint_{age}")
    assert (best.monitor, best.mode, best.save_top_k, best.save_last) == ("epoch", "max", 2, True)
    if age == "used":
        assert {Path(path).name: score for path, score in best.best_k_models.items()} == {
            "epoch=0.ckpt": 0,
            "epoch=1.ckpt": 1,
        }
        assert (Path(best.best_model_path).name, best.best_model_score, best.kth_value) == ("epoch=1.ckpt", 1, 0)
    fit(best, max_epochs=4, enable_checkpointing=True)
    assert {path.name for path in Path("kept").glob("*.ckpt")} == {"epoch=2.ckpt", "epoch=3.ckpt", "last.ckpt"}
    assert L.load_checkpoint(best.best_model_path)["global_step"] == 32


def test_a_fresh_early_stopping_stops():
    stop = unpickle("early_stopping_fresh")
    assert (stop.monitor, stop.patience, stop.mode, stop.wait_count) == ("val_loss", 1, "min", 0)
    assert fit(stop, max_epochs=5).global_step == 16


def test_a_used_early_stopping_has_its_reason_and_its_count():
    stop, model = unpickle("early_stopping_used"), net_with(plain_loop()[-1])
    assert (stop.stopped_epoch, stop.wait_count, stop.stopping_reason.name) == (1, 1, "PATIENCE_EXHAUSTED")
    assert "val_loss" in stop.stopping_reason_message
    assert_close(float(stop.best_score), model.loss(samples()).item())
    stop.patience = 4
    assert fit(stop, max_epochs=9).global_step == 24


@both
def test_the_progress_bar(age, capsys):
    bar = unpickle(f"progress_bar_{age}")
    assert bar.refresh_rate == 2
    assert fit(bar, enable_progress_bar=True).progress_bar_callback is bar
    shown = "".join(capsys.readouterr())
    assert "8/8" in shown
    assert "val_loss" in shown


@both
def test_the_model_summary(age, capsys, caplog):
    fit(unpickle(f"model_summary_{age}"), enable_model_summary=True)
    shown = "".join(capsys.readouterr()) + caplog.text
    assert "blocks.1" in shown
    assert "blocks.1.linear" not in shown


@both
def test_the_learning_rate_monitor(age):
    monitor = unpickle(f"lr_monitor_{age}")
    assert monitor.lrs == ({"lr-Adam": [0.02, 0.02]} if age == "used" else {})
    metrics = fit(monitor, logger=CSVLogger("logs")).callback_metrics
    assert_close([float(metrics["lr-Adam"]), float(metrics["lr-Adam-momentum"])], [0.02, 0.9])


@both
def test_the_throughput_monitor(age):
    metrics = fit(unpickle(f"throughput_{age}"), logger=CSVLogger("logs"), log_every_n_steps=1).callback_metrics
    assert (metrics["train|samples"], metrics["train|batches"], metrics["validate|samples"]) == (30, 8, 30)


@both
def test_the_writers_of_predictions(age):
    writer, activations, logits = (unpickle(f"{name}_{age}") for name in ("writer", "activations", "logits"))
    model, (x, y) = Net().requires_grad_(False), samples(6)
    new_trainer(callbacks=[writer, activations, logits]).predict(model, loader(count=6))
    assert_close(writer.written[0], model(x))
    assert writer.written[1] == [[[0, 1, 2, 3], [4, 5]]]
    assert_close(
        {name: rows[:] for name, rows in load_activations("logits").items()}, {"scores": model(x), "labels": y}
    )
    rows = load_activations("activations")
    assert set(rows) == {"blocks.0", "blocks.1"}
    assert_close(rows["blocks.1"][:], model.blocks(model.stem(x)).half(), 2e-3)


# Loggers


@both
def test_the_csv_logger(age):
    logger = unpickle(f"csv_{age}")
    assert (logger.name, logger.save_dir) == ("table", "logs")
    new_trainer(logger=logger).fit(Net(), loader())
    with open("logs/table/version_0/metrics.csv") as file:
        assert [float(row["run-samples"]) for row in csv.DictReader(file)] == [30]


@both
def test_the_tensorboard_logger(age):
    logger = unpickle(f"tensorboard_{age}")
    assert (logger.name, logger.version) == ("board", "first")
    new_trainer(logger=logger).fit(Net(), loader())
    assert [event.value for event in EventAccumulator("logs/board/first/sub").Reload().Scalars("run-samples")] == [30]


def test_the_wandb_logger():
    pytest.importorskip("wandb")
    logger = unpickle("wandb_fresh")  # reading these starts no run
    assert (logger.name, logger.version, logger.save_dir) == ("birds", "abc123", "logs")


# Strategies on one device. test_released_strategies.py has the others.


@both
@pytest.mark.parametrize("name", ["single", "offload", "disk"])
def test_a_strategy_trains_with_its_settings(name, age):
    seen = observed_run(unpickle(f"{name}_{age}"), name)
    assert_close(seen["weights"], plain_loop(count=16)[-1])
    assert seen["saves_folder"] == Path("scratch").is_dir() == (name == "disk")
    if name == "offload":  # two micro-batches, run again in the backward pass
        assert seen["block_calls"][-8:] == [2] * 8
    else:  # two blocks and four batches, which "single" runs again
        assert seen["block_calls"] == [4] * (16 if name == "single" else 8)


# Trainer and Fabric


class Double(Net):
    def forward(self, x):
        return super().forward(x.double())

    def loss(self, batch):
        return super().loss([tensor.double() for tensor in batch])


def double_loop(start=None, **arguments):
    model = Double().double()
    if start:
        model.load_state_dict(start)
    return plain_loop(model=model, **arguments)


def check_settings(trainer):
    assert (trainer.max_epochs, trainer.accumulate_grad_batches, trainer.gradient_clip_val) == (2, 2, 0.5)
    assert (trainer.precision, trainer.default_root_dir, trainer.world_size) == ("64-true", "root", 1)


def check_checkpoint(path, history, steps_of_optimizer):
    checkpoint = L.load_checkpoint(path)
    assert checkpoint["global_step"] == len(history) - 1
    assert_close(dict(checkpoint["state_dict"]), history[-1])
    assert_close(dict(L.callbacks.averaged_state_dict(checkpoint)), moving_average(history, 0.8))
    state = checkpoint["optimizer_states"][0]["state"]
    assert {name: int(values["step"]) for name, values in state.items()} == dict.fromkeys(
        history[0], steps_of_optimizer
    )


def test_a_fresh_trainer_fits_with_its_defaults():
    trainer = unpickle("trainer_fresh")
    check_settings(trainer)
    assert (trainer.global_step, trainer.callback_metrics) == (0, {})
    trainer.fit(Net(), loader(), loader())
    assert Path(trainer.log_dir).resolve() == Path("root/lightning_logs/version_0").resolve()
    check_checkpoint(trainer.checkpoint_callback.best_model_path, double_loop(batch_size=8, epochs=2, clip=0.5), 8)


def test_a_used_trainer_saves_a_checkpoint_that_resumes():
    trainer, history = unpickle("trainer_used"), double_loop(batch_size=8, epochs=3, clip=0.5)
    check_settings(trainer)
    assert (trainer.global_step, trainer.current_epoch, trainer.state.finished) == (8, 2, True)
    assert trainer.callback_metrics["samples"] == 30
    trainer.save_checkpoint("saved.ckpt")
    check_checkpoint("saved.ckpt", history[:9], 8)

    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "precision": "64-true"}
    model = Net()
    new_trainer(max_epochs=3, callbacks=[L.callbacks.EMA(0.8)], **settings).fit(model, loader(), ckpt_path="saved.ckpt")
    assert_close(weights(model), history[-1])


def test_a_used_trainer_goes_on_fitting():
    trainer, history = unpickle("trainer_used"), double_loop(batch_size=8, epochs=2, clip=0.5)
    trainer.max_epochs = 3
    trainer.fit(trainer.lightning_module, loader(), loader())
    trainer.save_checkpoint("saved.ckpt")
    check_checkpoint("saved.ckpt", history + double_loop(history[-1], batch_size=8, clip=0.5)[1:], 4)


def test_a_used_trainer_keeps_its_loss_scale():
    trainer = unpickle("trainer_scaled")
    scale = trainer.scaler.get_scale()
    assert 1 < scale <= 2**16
    trainer.save_checkpoint("saved.ckpt")
    assert L.load_checkpoint("saved.ckpt")["fulmen"]["scaler"]["scale"] == scale


def test_a_trainer_for_a_trial_runs_its_batches_and_writes_nothing():
    trainer = unpickle("trainer_trial")
    trainer.fit(Net(), loader(), loader())
    assert_close(weights(trainer.lightning_module), plain_loop()[2])
    assert not Path("root").exists()


@both
def test_a_fabric_sets_up_and_steps(age):
    fabric = unpickle(f"fabric_{age}")
    assert (fabric.device.type, fabric.world_size, fabric.logger.name) == ("cpu", 1, "fabric")
    fabric.log("answer", 42)
    assert_close(fabric_epoch(fabric), double_loop()[-1])
    assert "42" in Path("logs/fabric/version_0/metrics.csv").read_text()
