"""A model that notes the devices that it sees, and its plain loop, for the simulated device and for real ones."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Tied(L.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm, self.head = nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7)
        self.head.weight = self.embedding.weight
        self.seen = set()

    def forward(self, tokens):
        self.seen |= {holder.device.type for holder in (self, tokens, *self.parameters(), *self.buffers())}
        return self.head(self.norm(self.embedding(tokens)))

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("weighted", loss, on_epoch=True, batch_size=(batch[0] >= 0).sum())
        self.log("number", 1.0, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return {"logits": self(batch[0])}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def loader(batches=4):
    tokens = torch.randint(7, (2, 5 * batches), generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(*tokens), batch_size=5)


def plain_loop(batches, epochs):
    model, losses = Tied(), []
    optimizer = model.configure_optimizers()
    for batch in list(loader(batches)) * epochs:
        optimizer.zero_grad()
        loss = model.loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def devices_in(value):
    return {leaf.device.type for leaf in torch.utils._pytree.tree_leaves(value) if torch.is_tensor(leaf)}
