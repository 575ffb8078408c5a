"""One config under Lightning's LightningCLI and under Fulmen's, and the configs that Lightning itself writes."""

import csv
from datetime import timedelta
from pathlib import Path

import pytest

import fulmen as L
from fulmen.cli import LightningCLI
from support.cli_models import Bare, Data, Loaders, Steps, layers, run
from support.matrix import assert_close

lightning = pytest.importorskip("lightning.pytorch")
their_cli = pytest.importorskip("lightning.pytorch.cli")
pytestmark = pytest.mark.filterwarnings("ignore")

CONFIG = """
seed_everything: 3
model: {width: 4}
data: {batch_size: 3}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 3e-2, betas: [0.8, 0.9]}
lr_scheduler: SCHEDULER
trainer:
  accelerator: cpu
  max_epochs: 6
  accumulate_grad_batches: 2
  gradient_clip_val: 0.5
  log_every_n_steps: 2
  enable_progress_bar: false
  enable_model_summary: false
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: logs}
  callbacks:
    - class_path: lightning.pytorch.callbacks.LearningRateMonitor
    - class_path: lightning.pytorch.callbacks.early_stopping.EarlyStopping
      init_args: {monitor: val_loss, min_delta: 10, patience: 3}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {filename: "{epoch}", monitor: val_loss}
"""
SCHEDULERS = [
    "{class_path: torch.optim.lr_scheduler.CosineAnnealingLR, init_args: {T_max: 6}}",
    "{class_path: lightning.pytorch.cli.ReduceLROnPlateau, init_args: {monitor: val_loss, patience: 0, mode: max}}",
]


class TheirBare(Steps, lightning.LightningModule):
    def __init__(self, width: int = 5):
        super().__init__()
        self.save_hyperparameters()
        self.layers = layers(width)


class TheirData(Loaders, lightning.LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.batch_size = batch_size


@pytest.fixture(autouse=True)
def own_seed(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")


def outcome(cli):
    with Path(cli.trainer.log_dir, "metrics.csv").open() as file:
        rates = [float(row["lr-AdamW"]) for row in csv.DictReader(file) if row["lr-AdamW"]]
    return {**cli.model.state_dict(), "steps": cli.trainer.global_step, "rates": rates}


@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=["cosine", "plateau"])
def test_one_config_trains_to_the_same_weights(scheduler):
    Path("run.yaml").write_text(CONFIG.replace("SCHEDULER", scheduler))
    theirs = their_cli.LightningCLI(TheirBare, TheirData, args=["fit", "--config=run.yaml"])
    expected = outcome(theirs)
    assert expected["steps"] == 16 and expected["rates"][-1] < 0.03  # it stopped early, and the rate fell
    best = theirs.trainer.checkpoint_callback.best_model_path
    for config in ("run.yaml", "logs/lightning_logs/version_0/config.yaml"):
        ours = run("fit", "--config", config, model=Bare, trainer_defaults=None)
        assert_close(outcome(ours), expected, 1e-6)
        assert Path(ours.trainer.checkpoint_callback.best_model_path).name == Path(best).name

    tested = run("test", "--ckpt_path", best, "--data.batch_size=3", model=Bare)
    assert_close(tested.trainer.callback_metrics["test_loss"], theirs.trainer.checkpoint_callback.best_model_score)


def printed_by_lightning(capsys, *args):
    with pytest.raises(SystemExit):
        their_cli.LightningCLI(TheirBare, TheirData, run=False, args=[*args, "--print_config"])
    Path("printed.yaml").write_text(capsys.readouterr().out)
    return LightningCLI(Bare, Data, run=False, args=["--config=printed.yaml"]).trainer


def test_every_default_that_lightning_prints_for_callbacks_and_loggers(capsys):
    pytest.importorskip("wandb")
    names = ["ModelCheckpoint", "TQDMProgressBar", "ModelSummary", "LearningRateMonitor", "EMAWeightAveraging"]
    args = [f"--trainer.callbacks+=lightning.pytorch.callbacks.{name}" for name in names]
    args += ["--trainer.logger+=TensorBoardLogger", "--trainer.logger.save_dir=tb", "--trainer.logger.flush_secs=7"]
    args += ["--trainer.logger+=WandbLogger", "--trainer.logger.offline=true", "--trainer.logger.group=sweep"]
    trainer = printed_by_lightning(capsys, *args)
    assert {getattr(L.callbacks, name) for name in names} <= set(map(type, trainer.callbacks))
    assert list(map(type, trainer.loggers)) == [L.loggers.TensorBoardLogger, L.loggers.WandbLogger]
    assert trainer.loggers[1]._options["group"] == "sweep"
    assert trainer.loggers[0].experiment.flush_secs == 7
    trainer.loggers[0].finalize("success")


@pytest.mark.parametrize("name", ["DDPStrategy", "FSDPStrategy"])
def test_every_default_that_lightning_prints_for_a_strategy(capsys, name):
    spec = f"{{class_path: lightning.pytorch.strategies.{name}, init_args: {{timeout: '0:02:00'}}}}"
    strategy = printed_by_lightning(capsys, "--trainer.accelerator=cpu", f"--trainer.strategy={spec}").strategy
    assert (type(strategy), strategy.timeout) == (getattr(L.strategies, name), timedelta(minutes=2))
