"""PyTorch Geometric: a graph network that classifies generated graphs."""

import json

import lightning.pytorch as pl
import torch
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.datasets import FakeDataset
from torch_geometric.nn import GIN, global_add_pool
from torchmetrics import Accuracy


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = GIN(4, 8, num_layers=2, out_channels=3, dropout=0.2)
        self.accuracy = Accuracy(task="multiclass", num_classes=3)

    def forward(self, graphs):
        return global_add_pool(self.network(graphs.x, graphs.edge_index), graphs.batch)

    def training_step(self, graphs, batch_idx):
        return torch.nn.functional.cross_entropy(self(graphs), graphs.y)

    def validation_step(self, graphs, batch_idx):
        self.accuracy(self(graphs), graphs.y)
        self.log_dict({"accuracy": self.accuracy, "loss": self.training_step(graphs, 0)}, batch_size=graphs.num_graphs)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


pl.seed_everything(0)
graphs = FakeDataset(num_graphs=40, avg_num_nodes=8, avg_degree=2, num_channels=4, num_classes=3)
data = LightningDataset(graphs[:24], graphs[24:32], graphs[32:], batch_size=8)
checkpoints = pl.callbacks.ModelCheckpoint(monitor="accuracy", mode="max")
trainer = pl.Trainer(strategy=pl.strategies.SingleDeviceStrategy("cpu"), max_epochs=3, callbacks=[checkpoints])
trainer.fit(Classifier(), data)
results = trainer.test(ckpt_path="best", datamodule=data)
print("numbers", json.dumps([*results[0].values(), checkpoints.best_model_score.item()]))
