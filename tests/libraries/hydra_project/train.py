"""A project in the usual shape: Hydra builds everything from class paths, and nothing mentions Fulmen."""

import os
import signal

import hydra
import lightning as L
import torch
from hydra.utils import instantiate
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.types import STEP_OUTPUT, OptimizerLRScheduler
from torch import nn
from torch.utils.data import DataLoader


class Rows(L.LightningDataModule):
    def __init__(self, batch_size: int):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def setup(self, stage):
        self.rows = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.rows[:32], self.hparams.batch_size // self.trainer.world_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows[32:], self.hparams.batch_size)

    test_dataloader = val_dataloader


class Regression(L.LightningModule):
    def __init__(self, net: nn.Module, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    def loss(self, name, batch):
        loss = (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.log(f"{name}/loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def training_step(self, batch, batch_idx) -> STEP_OUTPUT:
        if self.global_rank == 0 and str(self.global_step) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)  # as a scheduler would
        return self.loss("train", batch)

    def validation_step(self, batch, batch_idx):
        self.loss("val", batch)

    def test_step(self, batch, batch_idx):
        self.loss("test", batch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = {"scheduler": self.hparams.scheduler(optimizer=optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


@rank_zero_only
def save_result(trainer, path):
    torch.save((trainer.global_step, trainer.callback_metrics["test/loss"], trainer.model.state_dict()), path)


@hydra.main(version_base="1.3", config_path="configs", config_name="train")
def main(config):
    L.seed_everything(config.seed, workers=True)
    data, model = instantiate(config.data), instantiate(config.model)
    callbacks, loggers = (
        [instantiate(entry) for entry in group.values()] for group in (config.callbacks, config.logger)
    )
    trainer = instantiate(config.trainer, callbacks=callbacks, logger=loggers)
    for logger in trainer.loggers:
        logger.log_hyperparams({"model": config.model, "seed": config.seed})
    trainer.fit(model=model, datamodule=data, ckpt_path=config.ckpt_path)
    trainer.test(model=model, datamodule=data, ckpt_path=trainer.checkpoint_callback.best_model_path)
    save_result(trainer, os.path.join(config.output_dir, "result.pt"))


if __name__ == "__main__":
    main()
