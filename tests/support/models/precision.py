"""Runs in each number format, and the plain loop that they must match, on a CPU or a GPU."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
#: The types of the weights and of a linear layer's output.
FORMATS = {
    "32-true": (torch.float32, torch.float32),
    "64-true": (torch.float64, torch.float64),
    "bf16-true": (torch.bfloat16, torch.bfloat16),
    "16-true": (torch.float16, torch.float16),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
}
CLIP = 0.1


class Automatic(L.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        self.types = set()

    def loss(self, batch):
        inputs, targets, counts = batch
        outputs = self.net(inputs)
        self.types.add((self.net[0].weight.dtype, outputs.dtype, counts.dtype))
        return nn.functional.mse_loss(outputs, targets) / 8

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1, momentum=0.5)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(self.optimizers(), CLIP, "norm")
        self.optimizers().step()
        self.lr_schedulers().step()


def loader(batch_size=8, overflow=False):
    generator = torch.Generator().manual_seed(1)
    inputs, targets = torch.randn(32, 3, generator=generator), torch.randn(32, 1, generator=generator)
    if overflow:
        targets[15] = 1e4  # in the second update, and of two ranks on the second alone
    return DataLoader(TensorDataset(inputs, targets, torch.arange(32)), batch_size)


def plain_loop(precision, overflow=False, device="cpu", always_schedule=False):
    weights, outputs = FORMATS[precision]
    model = Automatic().to(device, weights)
    [optimizer], [config] = model.configure_optimizers()
    scaler = torch.amp.GradScaler(device, enabled=precision == "16-mixed")
    for inputs, targets, counts in loader(overflow=overflow):
        optimizer.zero_grad()
        with torch.autocast(device, outputs if outputs != weights else None, enabled=outputs != weights):
            loss = model.loss((inputs.to(device, weights), targets.to(device, weights), counts))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        if always_schedule or norm.isfinite():
            config["scheduler"].step()
    return model.cpu().state_dict()


def fit(kind, precision, overflow=False, accelerator="cpu", accumulate=1, devices="auto"):
    model, clip = kind(), CLIP if kind is Automatic else None
    options = {"gradient_clip_val": clip, "accumulate_grad_batches": accumulate, **QUIET}
    trainer = L.Trainer(accelerator=accelerator, devices=devices, precision=precision, max_epochs=1, **options)
    trainer.fit(model, loader(8 // trainer.world_size // accumulate, overflow), loader())
    scaler = trainer.strategy.scaler
    return model.state_dict(), model.types, trainer.optimizers[0].param_groups[0]["lr"], scaler and scaler.get_scale()


def assert_near(weights, expected, precision):
    """Splitting a batch changes the rounding."""
    torch.testing.assert_close(weights, expected, rtol=0, atol=4 * torch.finfo(FORMATS[precision][1]).eps)
