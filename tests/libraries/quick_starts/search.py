"""Optuna: a search over the learning rate, in which poor trials are pruned."""

import json

import lightning.pytorch as pl
import optuna
import torch
from optuna_integration import PyTorchLightningPruningCallback
from torch.utils.data import DataLoader


class Regression(pl.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


def objective(trial):
    pl.seed_everything(0)
    rows = torch.randn(48, 4)
    callbacks = [PyTorchLightningPruningCallback(trial, monitor="val_loss")]
    trainer = pl.Trainer(max_epochs=3, accelerator="cpu", enable_checkpointing=False, callbacks=callbacks)
    model = Regression(trial.suggest_float("rate", 1e-3, 0.3, log=True))
    trainer.logger.log_hyperparams(trial.params)
    trainer.fit(model, DataLoader(rows[:32], 8, shuffle=True), DataLoader(rows[32:], 8))
    return trainer.callback_metrics["val_loss"].item()


study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=optuna.pruners.MedianPruner(2))
study.optimize(objective, n_trials=6)
assert any(trial.state == optuna.trial.TrialState.PRUNED for trial in study.trials)
print("numbers", json.dumps([value for trial in study.trials for value in trial.intermediate_values.values()]))
