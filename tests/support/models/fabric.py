"""A plain nn.Module, its data and a Fabric for each entry of the strategy matrix."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from support.matrix import Setup, assert_close


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(5, 5)

    def encode(self, x):
        return self.blocks(x)

    def forward(self, x):
        return self.head(self.encode(x))


def samples(count):
    return torch.randn(2, count, 5, generator=torch.Generator().manual_seed(1)).unbind()


def loader(count, size, **options):
    return DataLoader(TensorDataset(*samples(count)), size, **options)


def adam(*models):
    return torch.optim.AdamW([parameter for model in models for parameter in model.parameters()], lr=0.03, eps=1e-3)


def make(setup, **options):
    strategy = L.strategies.OffloadStrategy(".", resident_blocks=0) if setup.strategy == "disk" else setup.strategy
    return L.Fabric(accelerator="cpu", strategy=strategy, devices=setup.world, **options)


ALONE = Setup("auto", 1)


def saved(fabric, **state):
    fabric.save("state.ckpt", state)
    content = fabric.load("state.ckpt")
    fabric.barrier()
    return content


def close_on_all(results, expected):
    for result in results:
        assert_close(result, expected)


def lightning_script(fabric, path=None):
    fabric.launch()
    with fabric.init_module():
        model = Net(seed=7 if path else 0)
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    model, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
    state, seen = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}, []
    if path:
        fabric.load(path, state)
    for x, y in fabric.setup_dataloaders(loader(8, 2)):
        output = model(x)
        fabric.backward(F.mse_loss(output, y))
        seen.append((output.dtype, fabric.clip_gradients(model, optimizer, max_norm=1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["step"] += 1
    fabric.save(f"{type(fabric).__module__}.ckpt", state)
    return model.state_dict(), [norm for _, norm in seen], seen[0][0] == torch.float32, state["step"]
