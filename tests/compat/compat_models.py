"""A user's code. The fixtures name these classes, and hold what they computed."""

import pickle
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import EMA, BasePredictionWriter, EarlyStopping, ModelCheckpoint

FIXTURES = Path(__file__).parent / "fixtures"
QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Block(nn.Module):
    #: The batch size of each call of any block.
    calls = []

    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        Block.calls.append(len(x))
        return x + self.linear(x).tanh()


class Head(nn.Linear):
    pass


class Net(L.Module):
    def __init__(self, width: int = 5, lr: float = 0.02, dropout: float = 0.0, gamma: float = 1.0):
        super().__init__()
        self.save_hyperparameters()
        self.stem = nn.Linear(3, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = Head(width, 2)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.data.copy_(torch.rand(parameter.shape, generator=generator) - 0.5)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        if self.training and self.hparams.dropout:  # nn.Dropout draws other masks with MKL than without
            x = x * (torch.rand(x.shape) >= self.hparams.dropout)
        return self.head(x)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        self.log("samples", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), prog_bar=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = adam(self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.hparams.gamma)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Rows(L.DataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(self.hparams.batch_size)

    def val_dataloader(self):
        return loader(self.hparams.batch_size)


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
        self.written = torch.cat(predictions), batch_indices


def counting_hook(state, bucket):
    """A DDP communication hook that averages, as DDP would."""
    counting_hook.states.append(state)
    mean = bucket.buffer().div_(torch.distributed.get_world_size())
    return torch.distributed.all_reduce(mean, async_op=True).get_future().then(lambda done: done.value()[0])


counting_hook.states = []


def samples(count=30):
    x = torch.arange(count * 3.0).square().remainder(17).view(count, 3) / 8 - 1
    return x, torch.stack([x.sum(1), x[:, 0] * x[:, 1]], 1)


def loader(batch_size=4, count=30, shuffle=False):
    return DataLoader(TensorDataset(*samples(count)), batch_size, shuffle=shuffle)


def adam(model):
    """With an `eps` that does not magnify another processor's rounding."""
    return torch.optim.Adam(model.parameters(), model.hparams.lr, eps=1e-2)


def new_trainer(**arguments):
    return L.Trainer(**{**QUIET, "max_epochs": 1, **arguments})


def weights(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def plain_loop(batch_size=4, epochs=1, count=30, clip=None, model=None, before_step=None):
    """The weights at the start and after each update, without Fulmen's loops."""
    model = Net() if model is None else model
    optimizer, history = adam(model), [weights(model)]
    for batch in list(loader(batch_size, count)) * epochs:
        optimizer.zero_grad()
        model.loss(batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        if before_step:
            before_step(model)
        optimizer.step()
        history.append(weights(model))
    return history


def moving_average(history, decay):
    average = history[0]
    for later in history[1:]:
        average = {name: decay * average[name] + (1 - decay) * later[name] for name in average}
    return average


def assert_close(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def unpickle(name):
    return pickle.loads((FIXTURES / "pickles" / f"{name}.pkl").read_bytes())


def stored(name):
    """What 20ea10d computed."""
    return torch.load(FIXTURES / "expected.pt", weights_only=True)[name]


# The runs that wrote the checkpoints, and that resume from them


def long_run(*callbacks, ckpt_path=None):
    """Four epochs of eight shuffled batches, three to an update, unless it stops early."""
    best = ModelCheckpoint("checkpoints", monitor="val_loss", save_top_k=2)
    callbacks = [EMA(0.8, warmup=True), EarlyStopping("val_loss", min_delta=10.0, patience=3), best, *callbacks]
    trainer = new_trainer(max_epochs=9, accumulate_grad_batches=3, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(Net(dropout=0.25, gamma=0.95), loader(shuffle=True), loader(), ckpt_path=ckpt_path)
    return trainer


def sharded_run(*callbacks, ckpt_path=None, **arguments):
    trainer = new_trainer(max_epochs=2, callbacks=[EMA(0.8), *callbacks], **arguments)
    trainer.fit(Net(gamma=0.95), loader(shuffle=True), ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    """Every rank must call this."""
    with next(each for each in trainer.callbacks if isinstance(each, EMA)).averaged():
        average = weights(trainer.lightning_module)
    return {
        "weights": weights(trainer.lightning_module),
        "average": average,
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "lr": trainer.optimizers[0].param_groups[0]["lr"],
        "global_step": trainer.global_step,
    }


def fabric_run(save_to=None, load_from=None):
    """Two shuffled epochs. The checkpoint is from the middle of the first."""
    fabric, ema, model = L.Fabric(accelerator="cpu", devices=1), EMA(0.8), Net(dropout=0.25)
    model, optimizer = fabric.setup(model, adam(model), ema=ema)
    batches = fabric.setup_dataloaders(loader(shuffle=True))
    state, rest = {"model": model, "optimizer": optimizer, "loader": batches, "step": 0}, None
    if load_from:
        rest = fabric.load(load_from, state)
    for _ in range(2):
        for x, y in batches:
            fabric.backward(F.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            if save_to and state["step"] == 3:
                fabric.save(save_to, {**state, "note": "kept"})
    result = {"weights": weights(model), "average": ema.state_dict()["parameters"], "step": state["step"]}
    fabric.teardown()
    return result, rest


def fabric_epoch(fabric):
    model = Net()
    model, optimizer = fabric.setup(model, adam(model))
    for x, y in fabric.setup_dataloaders(loader()):
        fabric.backward(F.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    fabric.teardown()
    return weights(model.module)
