"""Train a cascade of two diffusion U-Nets on handwritten digits, and draw digits through the averages of both.

The first U-Net draws a digit of 4 x 4 pixels, and the second makes 8 x 8 of it. They take turns in training.
With --sweep, the run ends by comparing averages of many widths, none of which it had to choose beforehand.

python examples/cascade_diffusion.py
python examples/cascade_diffusion.py --devices 2 --strategy fsdp
python examples/cascade_diffusion.py --unet 1
python examples/cascade_diffusion.py --unet 2 --resume lightning_logs/version_0/final.ckpt
python examples/cascade_diffusion.py --sweep snapshots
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
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import EMA, PostHocEMA, sweep_ema

CONDITION = 64  # the width of the vector that tells each block the noise level and the digit
SAMPLING_STEPS = 25
SNAPSHOT_STEPS = 50  # of one U-Net
WIDTHS = [0.015, 0.03, 0.05, 0.075, 0.1, 0.125, 0.15, 0.175, 0.2]


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.norm = nn.GroupNorm(4, outputs)
        self.scale_and_shift = nn.Linear(CONDITION, 2 * outputs)
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, condition):
        scale, shift = self.scale_and_shift(condition)[:, :, None, None].chunk(2, dim=1)
        return self.shortcut(x) + self.second(F.silu(self.norm(self.first(x)) * (1 + scale) + shift))


class UNet(nn.Module):
    """Predicts the velocity of a noisy image of `size` pixels a side. `guides` are channels that it may look at."""

    def __init__(self, size, width, guides):
        super().__init__()
        self.size = size
        self.digit = nn.Embedding(10, CONDITION)
        self.time = nn.Sequential(nn.Linear(8, CONDITION), nn.SiLU(), nn.Linear(CONDITION, CONDITION))
        self.enter = nn.Conv2d(1 + guides, width, 3, padding=1)
        self.down, self.middle, self.up = Block(width, width), Block(width, width), Block(2 * width, width)
        self.leave = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, noisy, time, digits, guide):
        waves = torch.cos(time[:, None] * math.pi * torch.arange(1, 9, device=time.device))
        condition = F.silu(self.time(waves) + self.digit(digits))
        if guide is not None:
            noisy = torch.cat([noisy, F.interpolate(guide, self.size)], dim=1)
        skip = self.down(self.enter(noisy), condition)
        x = F.interpolate(self.middle(F.avg_pool2d(skip, 2), condition), self.size)
        return self.leave(self.up(torch.cat([x, skip], dim=1), condition))


class Cascade(L.LightningModule):
    def __init__(self, width, only=None, lr=2e-3):
        super().__init__()
        self.save_hyperparameters()
        self.base = UNet(4, width, guides=0)
        self.upsampler = UNet(8, width, guides=1)

    def loss(self, number, images, digits):
        small = F.avg_pool2d(images, 2)
        if number == 1:
            unet, clean, guide = self.base, small, None
        else:  # with a little noise, for in sampling it is given the first net's imperfect drawings
            unet, clean, guide = self.upsampler, images, small + 0.1 * torch.randn_like(small)
        time, noise = torch.rand_like(clean[:, 0, 0, 0]), torch.randn_like(clean)
        signal, spread = levels(time)
        velocity = unet(signal * clean + spread * noise, time, digits, guide)
        return F.mse_loss(velocity, signal * noise - spread * clean)

    def training_step(self, batch, batch_idx):
        # The other net gets no gradient, so neither the optimizer nor the EMA touches it.
        number = self.hparams.only or 1 + self.global_step % 2
        loss = self.loss(number, *batch)
        self.log(f"train_loss_{number}", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log_dict({f"val_loss_{number}": self.loss(number, *batch) for number in (1, 2)})  # of the averages

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr, betas=(0.9, 0.99))

    @torch.no_grad()
    def draw(self, digits):
        image = None
        for unet in (self.base, self.upsampler):
            guide, image = image, torch.randn(len(digits), 1, unet.size, unet.size, device=self.device)
            for step in range(SAMPLING_STEPS, 0, -1):
                time = torch.full((len(digits),), step / SAMPLING_STEPS, device=self.device)
                signal, spread = levels(time)
                clean = (signal * image - spread * unet(image, time, digits, guide)).clamp(-1, 1)
                noise = (image - signal * clean) / spread
                signal, spread = levels(time - 1 / SAMPLING_STEPS)
                image = signal * clean + spread * noise
        return image


def levels(time):
    """How much of the image and of the noise there is, from time 0 (clean) to 1 (noise alone)."""
    angle = time[:, None, None, None] * math.pi / 2
    return angle.cos(), angle.sin()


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
    parser.add_argument("--max-steps", type=int, default=3000, help="updates in this run (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=64, help="over all devices together (default: %(default)s)")
    parser.add_argument("--width", type=int, default=32, help="a multiple of 4 (default: %(default)s)")
    parser.add_argument("--unet", type=int, choices=[1, 2], help="train this one only")
    parser.add_argument("--resume", metavar="CHECKPOINT", help="go on from a checkpoint of the same width")
    parser.add_argument("--sweep", metavar="FOLDER", help="keep snapshots there, and plot the loss against the width")
    args = parser.parse_args()
    if min(args.max_steps, args.batch_size, args.width) < 1 or args.width % 4:
        parser.error("counts and sizes must be positive, and --width a multiple of 4")
    return args


def main():
    args = parse_arguments()
    pixels, labels = load_digits(return_X_y=True)
    images, digits = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1, torch.tensor(labels)

    L.seed_everything(0)
    model = Cascade(args.width, only=args.unet)
    ema = EMA(decay=0.995, modules=["base", "upsampler"], warmup=True)
    callbacks = [ema]
    if args.sweep:
        callbacks.append(PostHocEMA(args.sweep, every_n_steps=SNAPSHOT_STEPS, modules=["base", "upsampler"]))
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=args.devices,
        strategy=args.strategy,
        max_steps=args.max_steps + (L.load_checkpoint(args.resume)["global_step"] if args.resume else 0),
        gradient_clip_val=1.0,
        val_check_interval=500,
        check_val_every_n_epoch=None,  # count those 500 batches across epochs
        callbacks=callbacks,
    )
    batch_size = math.ceil(args.batch_size / trainer.world_size)
    train = DataLoader(TensorDataset(images[:-128], digits[:-128]), batch_size, shuffle=True)
    validation = DataLoader(TensorDataset(images[-128:], digits[-128:]), batch_size)

    trainer.fit(model, train, validation, ckpt_path=args.resume)
    folder = Path(trainer.log_dir)
    trainer.save_checkpoint(folder / "final.ckpt")

    wanted = torch.arange(10).repeat(6)
    with ema.averaged():  # on every rank, for each may hold only a share of the averages
        drawn = model.eval().draw(wanted.to(model.device)).cpu()
    if trainer.is_global_zero:
        write_png(folder / "digits.png", drawn.view(6, 10, 8, 8))
        reader = SVC().fit(images.flatten(1).numpy(), labels)
        print(f"Updates of each average: {ema.counts}")
        print(f"Read as the digit that was asked for: {reader.score(drawn.flatten(1).numpy(), wanted.numpy()):.0%}")
        print(f"Saved: {folder / 'digits.png'} and {folder / 'final.ckpt'}")

    if args.sweep:
        held_out = DataLoader(ConcatDataset([validation.dataset] * 8), 128)  # each image at eight noise levels
        sweep = sweep_ema(trainer, model, args.sweep, held_out, sigma_rels=WIDTHS)
        if trainer.is_global_zero:
            print(sweep)
            print(f"Best widths: base={sweep.best('val_loss_1')}, upsampler={sweep.best('val_loss_2')}")
            sweep.plot(path=folder / "widths.png")
            print(f"Saved: {folder / 'widths.png'}")


if __name__ == "__main__":
    main()
