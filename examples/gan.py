"""Train a GAN on handwritten digits, and draw digits with the moving average of its generator.

python examples/gan.py
python examples/gan.py --devices 2 --strategy zero2
"""

import argparse
import math
import struct
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import EMA

NOISE = 16


class Network(nn.Module):
    """An MLP that is also told the digit."""

    def __init__(self, inputs, outputs, width=256):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs + 10, width),
            nn.LeakyReLU(0.2),
            nn.Linear(width, width),
            nn.LeakyReLU(0.2),
            nn.Linear(width, outputs),
        )

    def forward(self, x, digits):
        return self.layers(torch.cat([x, 4 * F.one_hot(digits, 10).to(x)], dim=1))


class GAN(L.LightningModule):
    def __init__(self, lr=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator, self.discriminator = Network(NOISE, 64), Network(64, 1)

    def forward(self, digits):
        return self.generator(torch.randn(len(digits), NOISE, device=self.device), digits).tanh()

    def judge(self, images, digits):
        # Without the noise, it would tell real pixels by their 17 exact values.
        return self.discriminator(images + 0.2 * torch.randn_like(images), digits)

    def training_step(self, batch, batch_idx):
        real, digits = batch
        generator_optimizer, discriminator_optimizer = self.optimizers()

        with self.toggled_optimizer(discriminator_optimizer):
            loss = F.softplus(-self.judge(real, digits)).mean() + F.softplus(self.judge(self(digits), digits)).mean()
            self.descend(discriminator_optimizer, loss, "discriminator_loss")

        with self.toggled_optimizer(generator_optimizer):  # the average moves with this step only
            loss = F.softplus(-self.judge(self(digits), digits)).mean()
            self.descend(generator_optimizer, loss, "generator_loss")

    def descend(self, optimizer, loss, name):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log(name, loss, prog_bar=True)

    def configure_optimizers(self):
        networks = (self.generator, self.discriminator)
        return [torch.optim.Adam(network.parameters(), lr=self.hparams.lr, betas=(0.5, 0.99)) for network in networks]


def write_png(path, images, zoom=4):
    """Rows of images with values from -1 to 1, as one grey picture."""
    cells = F.pad((1 - images.float().clamp(-1, 1)) * 127.5, (1, 1, 1, 1), value=255).round().byte()
    pixels = cells.transpose(1, 2).flatten(0, 1).flatten(1).repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 0, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(bytes([0, *row]) for row in pixels.tolist()), 9),
        b"IEND": b"",
    }
    with open(path, "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for kind, data in chunks.items():
            file.write(struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--devices", default="auto", help="how many GPUs, or processes on a CPU")
    parser.add_argument("--strategy", default="auto", help="such as ddp, zero2 or fsdp")
    parser.add_argument("--max-steps", type=int, default=6000, help="two for each batch (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=64, help="over all devices together (default: %(default)s)")
    args = parser.parse_args()
    if min(args.max_steps, args.batch_size) < 1:
        parser.error("counts and sizes must be positive")
    return args


def main():
    args = parse_arguments()
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32) / 8 - 1

    L.seed_everything(0)
    model = GAN()
    ema = EMA(decay=0.99, modules=["generator"], warmup=True)
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        strategy=args.strategy,
        max_steps=args.max_steps,
        callbacks=[ema],
    )
    batch_size = math.ceil(args.batch_size / trainer.world_size)
    trainer.fit(model, DataLoader(TensorDataset(images, torch.tensor(labels)), batch_size, shuffle=True))
    folder = Path(trainer.log_dir)
    trainer.save_checkpoint(folder / "final.ckpt")

    if trainer.is_global_zero:  # a checkpoint holds the whole average, so one rank can go on alone
        wanted = torch.arange(10).repeat(6)
        drawn = GAN.load_from_checkpoint(folder / "final.ckpt", ema=True).freeze()(wanted)
        write_png(folder / "digits.png", drawn.view(6, 10, 8, 8))
        reader = SVC().fit(images.numpy(), labels)
        print(f"Updates of each average: {ema.counts}")
        print(f"Read as the digit that was asked for: {reader.score(drawn.numpy(), wanted.numpy()):.0%}")
        print(f"Saved: {folder / 'digits.png'} and {folder / 'final.ckpt'}")


if __name__ == "__main__":
    main()
