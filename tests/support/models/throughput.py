"""A module that reports its items and FLOPs, for ThroughputMonitor and the profiler."""

import torch

import fulmen as L


class Model(L.Module):
    flops_per_batch = 1000

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return {"loss": self.weight * 2, "num_items": 3 * len(batch)}

    def validation_step(self, batch, batch_idx):
        self.all_gather(1)  # so that a rank out of data runs a filler

    def predict_step(self, batch, batch_idx):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
