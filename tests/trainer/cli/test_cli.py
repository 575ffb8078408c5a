"""LightningCLI: its arguments and hooks, what it saves, and resuming, against a plain loop."""

import pickle
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR, StepLR

import fulmen as L
from fulmen.cli import LightningCLI, SaveConfigCallback, instantiate_class
from fulmen.strategies.errors import ConfigurationError
from support.cli_models import QUIET, Bare, Data, Injected, Net, Steps, layers, plain_loop, run
from support.matrix import assert_close
from support.ranks import run_ranks

SAVING = ["--trainer.enable_checkpointing=true", "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=."]
LOGS = Path("lightning_logs")


@pytest.fixture(autouse=True)
def own_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what a run sets is undone


def weights(cli):
    return dict(cli.model.state_dict())


def test_later_settings_win_and_the_saved_config_reproduces_the_run():
    Path("a.yaml").write_text("seed_everything: 7\nmodel: {lr: 0.5, width: 2}\ntrainer: {max_epochs: 2}")
    Path("b.json").write_text('{"model": {"lr": 0.3}, "data": {"batch_size": 8}}')
    first = run("fit", "-c", "a.yaml", "--config", "b.json", "--data.batch_size", "6", "--model.note=1e-3", *SAVING)
    expected = plain_loop(partial(SGD, lr=0.3), epochs=2, batch_size=6, width=2, seed=7)
    assert_close(weights(first), expected)

    saved = str(LOGS / "version_0/config.yaml")
    again = run("fit", "--config", saved, trainer_defaults={"enable_progress_bar": True}, seed_everything_default=1)
    assert_close(weights(again), expected)
    assert (LOGS / "version_1/config.yaml").read_text() == Path(saved).read_text()

    path = first.trainer.checkpoint_callback.best_model_path
    tested = run("test", "--config", saved, "--ckpt_path", path, every_subcommand=True)  # `restore` is fit's alone
    assert_close(tested.trainer.callback_metrics["test_loss"], first.trainer.callback_metrics["val_loss"])


def test_hooks_links_and_added_callbacks():
    calls = []

    class Own(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--scale", type=float, default=1.0)
            parser.link_arguments("scale", "model.lr", compute_fn=lambda scale: scale / 10)
            parser.link_arguments("data.features", "model.width", apply_on="instantiate")
            parser.add_lightning_class_args(L.callbacks.EarlyStopping, "stop")
            parser.set_defaults({"stop.monitor": "val_loss", "stop.patience": 9})

        def before_instantiate_classes(self):
            self.config.fit.data.batch_size = 3

        def after_instantiate_classes(self):
            calls.append(("built", self.trainer.early_stopping_callback.patience))

        def before_fit(self):
            calls.append(("before", self.trainer.global_step))

        def after_fit(self):
            calls.append(("after", self.trainer.global_step))

    always = L.Callback()
    cli = run("fit", "--scale=2", "--stop.patience=4", cli=Own, trainer_defaults={**QUIET, "callbacks": [always]})
    assert calls == [("built", 4), ("before", 0), ("after", 8)]
    assert always in cli.trainer.callbacks
    assert_close(weights(cli), plain_loop(partial(SGD, lr=0.2), batch_size=3, width=6))


def test_a_subcommand_of_ones_own():
    class Own(LightningCLI):
        @staticmethod
        def subcommands():
            return {"count": {"model", "datamodule"}}

        def count(self, model, datamodule, times: int = 1):
            self.result = times * sum(parameter.numel() for parameter in model.parameters())

    assert Own(Net, Data, args=["count", "--times=2", "--model.width=2"]).result == 2 * (8 + 3)


def test_dicts_functions_the_environment_and_default_files(monkeypatch):
    def make_model(half_width: int) -> Net:
        return Net(2 * half_width)

    def make_trainer(epochs: int = 1) -> L.Trainer:
        return L.Trainer(**QUIET | {"max_epochs": epochs})

    Path("defaults.yaml").write_text("data: {batch_size: 8}")
    monkeypatch.setenv("PL_FIT__TRAINER__EPOCHS", "2")
    cli = LightningCLI(
        make_model,
        Data,
        trainer_class=make_trainer,
        parser_kwargs={"default_env": True, "fit": {"default_config_files": ["defaults.yaml"]}},
        args={"subcommand": "fit", "fit": {"model": {"half_width": 3}}},
    )
    assert_close(weights(cli), plain_loop(partial(SGD, lr=0.1), epochs=2, batch_size=8, width=6))
    assert yaml.safe_load(Path("config.yaml").read_text())["trainer"]["epochs"] == 2


def test_seeds():
    assert run().config.seed_everything == 0
    torch.manual_seed(11)
    unseeded = run("--seed_everything=false")
    assert_close(weights(unseeded), plain_loop(partial(SGD, lr=0), seed=11))


class Late(Steps, L.Module):
    def configure_model(self):
        torch.manual_seed(0)
        self.layers = layers(5)


class Linked(Bare):
    def __init__(self, recipe: dict):
        super().__init__()

    def configure_optimizers(self):
        return instantiate_class(self.parameters(), self.hparams.recipe)


def with_arguments(add):
    return type("Own", (LightningCLI,), {"add_arguments_to_parser": lambda self, parser: add(parser)})


def test_an_optimizer_and_a_scheduler_from_the_config_fit_layers_that_are_built_late():
    options = ["--optimizer=Adam", "--optimizer.lr=1e-2", "--lr_scheduler=StepLR", "--lr_scheduler.step_size=1"]
    cli = run("fit", *options, "--trainer.max_epochs=2", model=Late)
    assert_close(weights(cli), plain_loop(partial(Adam, lr=0.01), 2, make_scheduler=partial(StepLR, step_size=1)))


def test_the_plateau_scheduler_by_its_name_alone_takes_a_monitor():
    cli = run("fit", "--optimizer=Adam", "--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=val_loss")
    [config] = cli.trainer.lr_scheduler_configs
    assert config.scheduler.best == pytest.approx(float(cli.trainer.callback_metrics["val_loss"]))


def test_fixed_optimizer_and_scheduler_classes_replace_the_modules_own():
    cli_class = with_arguments(
        lambda parser: (parser.add_optimizer_args(Adam), parser.add_lr_scheduler_args(ExponentialLR))
    )
    with pytest.warns(UserWarning, match="replaces Net.configure_optimizers"):
        cli = run("fit", "--optimizer.lr=1e-2", "--lr_scheduler.gamma=0.5", "--trainer.max_epochs=2", cli=cli_class)
    assert_close(weights(cli), plain_loop(partial(Adam, lr=0.01), 2, make_scheduler=partial(ExponentialLR, gamma=0.5)))


@pytest.mark.parametrize(("choice", "options"), [(Adam, []), ((SGD, Adam), ["--first=Adam"])])
def test_a_linked_optimizer(choice, options):
    cli_class = with_arguments(lambda parser: parser.add_optimizer_args(choice, "first", link_to="model.recipe"))
    cli = run("fit", *options, "--first.lr=1e-2", model=Linked, cli=cli_class)
    assert_close(weights(cli), plain_loop(partial(Adam, lr=0.01)))


def test_injected_layers_optimizer_and_scheduler_in_subclass_mode():
    Path("run.yaml").write_text("""
model:
  class_path: support.cli_models.Injected
  init_args:
    layers: {class_path: support.cli_models.Layers, init_args: {width: 2}}
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.5, momentum: 0.5}}
    scheduler: {class_path: StepLR, init_args: {step_size: 1}}
data: support.cli_models.Data
""")
    args = ["fit", "--config=run.yaml", "--model.optimizer.lr=2e-1", "--trainer.max_epochs=2"]
    cli = LightningCLI(args=args, trainer_defaults=QUIET)
    assert type(cli.model) is Injected
    expected = plain_loop(partial(SGD, lr=0.2, momentum=0.5), 2, width=2, make_scheduler=partial(StepLR, step_size=1))
    assert_close(weights(cli), expected)


def test_what_would_be_ignored_is_refused():
    with pytest.raises(ConfigurationError, match="lr_scheduler but no optimizer"):
        run("--lr_scheduler=ConstantLR")
    two = with_arguments(lambda parser: [parser.add_optimizer_args(SGD, key) for key in "ab"])
    with pytest.raises(ConfigurationError, match=r"Only one of \['a', 'b'\]"):
        run(cli=two)
    with pytest.raises(ConfigurationError, match="nothing would be saved"):
        run(save_config_kwargs={"save_to_log_dir": False})
    with pytest.raises(ConfigurationError, match="is not a Trainer, Module"):
        run(model=torch.nn.Linear)


def test_a_constructors_exception_comes_out_as_it_is():
    with pytest.raises(ConfigurationError, match=r"^mode='down' is not known"):
        run("--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=x", "--trainer.callbacks.mode=down")


def test_the_saved_config_replaces_no_other_unless_asked():
    Path("config.yaml").write_text("model: {lr: 0.2}  # mine")
    for _ in range(2):
        run("validate", "--config=config.yaml")
    assert Path("config.yaml").read_text().endswith("# mine")
    assert sorted(path.name for path in Path().iterdir()) == ["config-1.yaml", "config.yaml"]
    run("validate", "--model.lr=0.7", save_config_kwargs={"overwrite": True})
    assert yaml.safe_load(Path("config.yaml").read_text())["model"]["lr"] == 0.7


def test_saving_in_several_files_and_elsewhere():
    class Own(SaveConfigCallback):
        def save_config(self, trainer, pl_module, stage):
            with Path("elsewhere").open("a") as file:
                file.write(f"{stage} {self.config.model.lr}")

    Path("net.yaml").write_text("lr: 0.2")
    options = {"save_config_callback": Own, "save_config_kwargs": {"multifile": True, "config_filename": "run.yaml"}}
    cli = run("fit", "--model=net.yaml", "--trainer.default_root_dir=out", **options)
    cli.trainer.test(cli.model)
    assert Path("elsewhere").read_text() == "fit 0.2"
    assert yaml.safe_load(Path("out/run.yaml").read_text())["model"] == "net.yaml"
    assert run("fit", "--config=out/run.yaml").model.hparams.lr == 0.2


@pytest.fixture
def checkpoint():
    cli = run("fit", "--model.lr=0.2", "--model.width=2", "--model.extra='1e-3'", *SAVING)
    return cli.trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize("subclass_mode", [False, True])
def test_a_checkpoint_gives_the_defaults_and_another_lr_takes_effect(checkpoint, subclass_mode):
    resume = ["fit", "--trainer.max_epochs=2", f"--ckpt_path={checkpoint}", *["--model=Net"] * subclass_mode]
    same = run(*resume, subclass_mode_model=subclass_mode)
    assert_close(weights(same), plain_loop(partial(SGD, lr=0.2), 2, width=2))
    assert same.model.hparams.extra == "1e-3"
    # 0.1 is also the class's default, which must not pass for "not given".
    halved = run(*resume, "--model.lr=1e-1", subclass_mode_model=subclass_mode)
    expected = plain_loop(partial(SGD, lr=0.2), 2, width=2, make_scheduler=partial(ExponentialLR, gamma=0.5))
    assert_close(weights(halved), expected)


def test_a_checkpoint_gives_no_defaults_if_that_is_switched_off(checkpoint):
    cli = run("validate", "--model.width=2", f"--ckpt_path={checkpoint}", load_from_checkpoint_support=False)
    assert cli.model.hparams.lr == 0.1


def test_another_lr_under_a_saved_schedule_is_refused_or_starts_a_new_one():
    args = ["fit", "--optimizer=SGD", "--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5", "--ckpt_path=last"]
    run(*args, *SAVING, "--optimizer.lr=0.2", model=Bare)
    args += [*SAVING, "--optimizer.lr=0.02", "--trainer.max_epochs=2"]
    with pytest.raises(ConfigurationError, match=r"was 0\.2 and is now 0\.02"):
        run(*args, model=Bare)
    cli = run(*args, "--restore=[weights,optimizer,progress,callbacks]", model=Bare)
    assert_close(weights(cli), plain_loop(partial(SGD, lr=0.2), 2, make_scheduler=partial(ExponentialLR, gamma=0.1)))


class Calling(Bare):
    def __init__(self, hook: Callable | None = None):
        super().__init__()
        if hook is not None:
            hook("made")


def test_a_checkpoint_cannot_choose_code(capsys):
    torch.save({"state_dict": {}, "hyper_parameters": {"hook": "torch.manual_seed"}}, "other.ckpt")
    with pytest.raises(SystemExit):
        run("validate", "--ckpt_path=other.ckpt", model=Calling)
    assert "other.ckpt names code for model.hook" in capsys.readouterr().err


STRATEGIES = {
    "DDPStrategy": "{class_path: lightning.pytorch.strategies.DDPStrategy, init_args: {timeout: '0:01:00'}}",
    "FSDPStrategy": "fulmen.strategies.FSDPStrategy",
}


def start_and_restart():
    paths = {}
    for name, strategy in STRATEGIES.items():
        args = ["fit", "--trainer.devices=2", f"--trainer.strategy={strategy}", "--optimizer=Adam", "--ckpt_path=last"]
        for epochs in (1, 2):
            cli = run(*args, *SAVING, f"--trainer.logger.name={name}", f"--trainer.max_epochs={epochs}", model=Bare)
        paths[type(cli.trainer.strategy).__name__] = cli.trainer.checkpoint_callback.best_model_path
    return paths


def test_several_processes_save_a_config_once_and_restart_into_the_same_folder():
    paths, _ = run_ranks(2, start_and_restart)
    for name in STRATEGIES:
        configs = sorted(path.relative_to(name).as_posix() for path in Path(name).rglob("config*"))
        assert configs == ["version_0/config-1.yaml", "version_0/config.yaml"]
        assert_close(dict(L.load_checkpoint(paths[name])["state_dict"]), plain_loop(Adam, 2, batch_size=8))


@pytest.mark.parametrize("limit", [timedelta(hours=2), {"hours": 2}, "00:02:00:00"])
def test_a_duration_survives_saving(limit):
    cli = run(trainer_defaults={"max_time": limit})
    Path("saved.yaml").write_text(cli.parser.dump(cli.config))
    assert run("--config=saved.yaml").trainer.max_seconds == 7200


def test_a_run_can_be_sent_to_spawned_workers():
    cli = run("--optimizer=Adam", model=Bare)
    trainer, model = pickle.loads(pickle.dumps((cli.trainer, cli.model)))
    trainer.fit(model, Data())
    assert_close(dict(model.state_dict()), plain_loop(Adam))
    assert yaml.safe_load(Path("config.yaml").read_text())["optimizer"]["class_path"] == "torch.optim.Adam"
