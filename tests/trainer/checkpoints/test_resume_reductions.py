"""Sharded gradients are added up in an order that earlier steps have decided, and a resumed run must keep it."""

import torch
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import DISTRIBUTED, assert_close, setups, weights
from support.sharding import Block, Net, samples


class Skips(Net):
    """Its layers are unfrozen in two stages, and each batch leaves out other blocks and other layers in them."""

    def build(self):
        self.blocks.append(Block())
        for layer in (self.stem, self.blocks[0], self.blocks[1].up, self.head):
            layer.requires_grad_(False)
        for block in self.blocks:
            block.forward = lambda x, block=block: x + block.down(block.up(x).tanh()) * self.gate_of(block, x)

    def gate_of(self, block, x):
        return block.gate(x).sigmoid() if torch.rand(()) < 0.5 else block.shifts.prod(0)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            if torch.rand(()) < 0.7:
                x = block(x)
        return self.head(x + self.blocks[3].shifts[0])

    def before_update(self, step, optimizer):
        for layer in {1: [self.head, self.blocks[0]], 2: [self.stem, self.blocks[1]]}.get(step, []):
            layer.requires_grad_()


class SavesAfter(L.Callback):
    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx + 1 in self.batches:
            trainer.save_checkpoint(f"{batch_idx + 1}.ckpt")


def resume_inside_accumulations(setup, points):
    def fit(ckpt_path=None):
        L.seed_everything(0, verbose=False)
        trainer = setup.trainer(accumulate_grad_batches=3, gradient_clip_val=0.1, callbacks=[SavesAfter(points)])
        trainer.fit(Skips(), DataLoader(samples(30 * setup.world), 2), ckpt_path=ckpt_path)
        return weights(trainer)

    unbroken = fit()
    for point in points:
        assert_close(fit(f"{point}.ckpt"), unbroken, tolerance=0)


@setups(2, 3, strategies=DISTRIBUTED, thorough=["ddp-2", "zero1-2", "ddp-3", "zero1-3", "zero2-3", "fsdp-3"])
def test_a_save_inside_an_accumulation_after_layers_were_unfrozen(setup):
    setup.run(resume_inside_accumulations, [4, 10])
