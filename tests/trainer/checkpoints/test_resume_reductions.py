"""Sharded gradients are added up in an order that earlier steps have decided, and a resumed run must keep it."""

from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import DISTRIBUTED, assert_close, setups
from support.sharding import Net, samples


class Skips(Net):
    """Its layers are unfrozen in two stages. The ranks skip other blocks, and so finish a block at different times."""

    def build(self):
        for layer in (self.stem, self.blocks[0], self.blocks[1].up, self.head.weight):
            layer.requires_grad_(False)

    def forward(self, x):
        depth = 1 + (self.trainer.progress.batches_done + self.global_rank) % 3
        return self.head(self.blocks[:depth](self.stem(x)))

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
        trainer = setup.trainer(accumulate_grad_batches=2, gradient_clip_val=0.1, callbacks=[SavesAfter(points)])
        trainer.fit(Skips(), DataLoader(samples(16 * setup.world), 2), ckpt_path=ckpt_path)
        trainer.save_checkpoint("end.ckpt")
        saved = L.load_checkpoint("end.ckpt")
        trainer.strategy.barrier()
        # The momentum shows a gradient's last bit, which the weights may round away.
        return saved["state_dict"], saved["optimizer_states"][0]["state"]

    unbroken = fit()
    for point in points:
        assert_close(fit(f"{point}.ckpt"), unbroken, tolerance=0)


@setups(2, 3, strategies=DISTRIBUTED, thorough=["ddp-2", "zero1-2", "ddp-3", "zero1-3", "zero2-3", "fsdp-3"])
def test_a_save_inside_an_accumulation_after_layers_were_unfrozen(setup):
    setup.run(resume_inside_accumulations, [7])
