"""A module whose weight counts its updates, under Fulmen and under Lightning, for the callbacks and the loggers."""

import lightning
import torch
from torch.utils.data import DataLoader

import fulmen as L

LIBRARIES = {"fulmen": L, "lightning": lightning.pytorch}


class Counting:
    """Its weight counts the updates. `val_loss` is `scores[epoch]`, or else minus the weight."""

    def __init__(self, scores=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.scores = scores

    def training_step(self, batch, batch_idx):
        self.log("train_loss", -self.weight.detach(), prog_bar=True)
        return -self.weight

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.scores[self.current_epoch] if self.scores else -self.weight))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class Counter(Counting, L.Module):
    pass


class LightningCounter(Counting, lightning.LightningModule):
    pass


COUNTERS = {"fulmen": Counter, "lightning": LightningCounter}


def batches(count):
    return DataLoader(torch.arange(float(count)))


def fit(model, *callbacks, train=4, val=1, ckpt_path=None, **settings):
    library = L if isinstance(model, L.Module) else lightning
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 3}
    quiet["enable_checkpointing"] = any(type(callback).__name__ == "ModelCheckpoint" for callback in callbacks)
    trainer = library.Trainer(accelerator="cpu", callbacks=list(callbacks), **{**quiet, **settings})
    trainer.fit(model, batches(train), batches(val) if val else None, ckpt_path=ckpt_path)
    return trainer


class Disagreeing(Counter):
    """Rank 1 alone would prefer epoch 0, and rank 0 alone epoch 2. The mean is lowest in epoch 1."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", [[9.0, 2.0, 1.0], [1.0, 2.0, 9.0]][self.global_rank][self.current_epoch])
