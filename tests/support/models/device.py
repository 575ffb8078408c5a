"""One fit that uses all parts of a step, and its plain loop, for the simulated device and for real GPUs."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import assert_close
from support.models.precision import FORMATS

WIDTH, BATCH, STEPS, CLIP, DECAY = 6, 2, 7, 0.05, 0.5
#: The first steps learn the order of collectives and compare the ranks, and the last one ends the epoch.
STEADY_STEPS = range(4, STEPS - 1)
#: Under "16-mixed", these overflow on the last rank alone.
OVERFLOWS = (0, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 5), nn.Linear(5, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(L.Module):
    """`on_step(index)` is called as each step begins. With `fused`, Adam can skip an update by itself."""

    def __init__(self, on_step=lambda index: None, fused=False, schedules=True):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head = nn.Sequential(Block(), Block(), Block()), nn.Linear(WIDTH, 1)
        self.register_buffer("offset", torch.tensor(0.5))
        self.on_step, self.fused, self.schedules, self.seen = on_step, fused, schedules, set()

    def loss(self, batch):
        outputs = self.head(self.blocks(batch[:, 1:]))
        self.seen.add((outputs.device.type, outputs.dtype))
        return nn.functional.mse_loss(outputs + self.offset, batch[:, :1]) / 16

    def training_step(self, batch, batch_idx):
        self.on_step(batch_idx // self.trainer.accumulate_grad_batches)
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        if self.fused:  # With so large an eps, it shows a gradient that is off by a factor.
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1, eps=0.1, fused=True)
        else:
            optimizer = torch.optim.SGD(self.parameters(), lr=1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        interval = "step" if self.schedules else "epoch"
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}


def global_batches(precision, size):
    batches = torch.randn(STEPS, size, 1 + WIDTH, generator=torch.Generator().manual_seed(1))
    if precision == "16-mixed":
        batches[OVERFLOWS, -1, 0] = 1e4
    return batches


def plain_loop(module, precision, size, device="cpu"):
    """The weights, their moving average and the loss scale."""
    weight_dtype, output_dtype = FORMATS[precision]
    config = module.to(device, weight_dtype).configure_optimizers()
    optimizer, scheduler = config["optimizer"], config["lr_scheduler"]["scheduler"]
    scaler = torch.amp.GradScaler(device, enabled=precision == "16-mixed")
    average = {name: weight.detach().double().cpu().clone() for name, weight in module.named_parameters()}
    is_mixed = output_dtype != weight_dtype
    for batch in global_batches(precision, size):
        optimizer.zero_grad()
        with torch.autocast(device, output_dtype if is_mixed else None, enabled=is_mixed):
            loss = module.loss(batch.to(device, weight_dtype))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(module.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        if norm.isfinite():
            for name, weight in module.named_parameters():
                average[name].lerp_(weight.detach().double().cpu(), 1 - DECAY)
            if module.schedules:
                scheduler.step()
    return module.cpu().state_dict(), average, scaler.get_scale()


def compare_with_plain_loop(setup, precision, on_step, *, fused=False, follows_steps=True, accumulate=1, **options):
    """With `follows_steps`, a scheduler and an average act after each update."""
    size = BATCH * setup.world * accumulate
    module, ema = Stack(on_step, fused, follows_steps), L.callbacks.EMA(DECAY)
    trainer = setup.trainer(
        precision=precision,
        gradient_clip_val=CLIP,
        accumulate_grad_batches=accumulate,
        callbacks=[ema] if follows_steps else [],
        limit_val_batches=1,
        **options,
    )
    if trainer.strategy.sharding is not None:
        trainer.strategy.bucket_cap_mb = 2**-14  # so that each block travels alone, beside the next one's work
    data = DataLoader(global_batches(precision, size).flatten(0, 1), BATCH)
    trainer.fit(module, data, data)
    assert module.seen == {(trainer.strategy.device.type, FORMATS[precision][1])}

    device = "cuda" if trainer.strategy.device.type == "cuda" else "cpu"  # so that both round alike
    weights, average, scale = plain_loop(Stack(fused=fused, schedules=follows_steps), precision, size, device)
    tolerance = max(1e-5, 2 * torch.finfo(FORMATS[precision][1]).eps)
    assert_close(module.state_dict(), weights, tolerance)
    assert (module.head.weight - Stack().head.weight).abs().max() > 2 * tolerance
    if precision == "16-mixed":
        assert trainer.scaler.get_scale() == scale == 2.0 ** (16 - len(OVERFLOWS))
    if follows_steps:
        trainer.save_checkpoint("saved.ckpt")
        assert_close(dict(L.load_checkpoint("saved.ckpt")["callbacks"]["EMA[ema]"]["parameters"]), average, tolerance)
        trainer.strategy.barrier()
