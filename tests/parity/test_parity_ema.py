"""The weight-averaging callbacks against Lightning's, and resuming from the checkpoints that those write."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn, get_ema_multi_avg_fn

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from support.matrix import assert_close
from support.models.ema import Counter, Layers, Net, assert_equal, ones, samples, trainer


def late_epochs(base):
    class LateEpochs(base):
        def should_update(self, step_idx=None, epoch_idx=None):
            return step_idx == 0 or (epoch_idx or 0) >= 1

    return LateEpochs()


@pytest.mark.parametrize(
    "make",
    [
        lambda names: names.WeightAveraging(),
        lambda names: names.WeightAveraging("cpu", False, multi_avg_fn=get_ema_multi_avg_fn(0.7)),
        lambda names: names.WeightAveraging(avg_fn=get_ema_avg_fn(0.7)),
        lambda names: late_epochs(names.WeightAveraging),
        lambda names: names.EMAWeightAveraging(decay=0.8, update_every_n_steps=2, update_starting_at_step=1),
        lambda names: names.EMAWeightAveraging(decay=0.8, update_every_n_steps=0, update_starting_at_epoch=0),
    ],
)
def test_lightnings_callbacks_give_lightnings_results(make):
    lightning = pytest.importorskip("lightning.pytorch")
    options = {"max_epochs": 3, "accumulate_grad_batches": 2}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}

    def floats(weights):  # Lightning averages the integer buffers too
        return {name: tensor for name, tensor in weights.items() if tensor.is_floating_point()}

    def our_fit(**resume):
        model = Net()
        callbacks = [make(L.callbacks), ModelCheckpoint("ours", "{epoch}", save_top_k=-1, save_last=True)]
        trainer(callbacks=callbacks, **options).fit(model, samples(6), samples(1), **resume)
        return model

    theirs = type("Theirs", (Layers, lightning.LightningModule), {})()
    callbacks = [make(lightning.callbacks), lightning.callbacks.ModelCheckpoint("theirs", "{epoch}", save_top_k=-1)]
    lightning.Trainer(accelerator="cpu", callbacks=callbacks, **options, **quiet).fit(theirs, samples(6), samples(1))
    ours, expected = our_fit(), floats(theirs.state_dict())
    assert_close(ours.seen[1:], theirs.seen[1:])  # before its first update, Lightning validates the initial weights
    assert_close(floats(ours.state_dict()), expected)
    for path in ("ours/last.ckpt", "theirs/epoch=2.ckpt"):
        assert_close(floats(Net.load_from_checkpoint(path, ema=True).state_dict()), expected)
    assert_equal(our_fit(ckpt_path="ours/epoch=1.ckpt").state_dict(), ours.state_dict())
    assert_close(floats(our_fit(ckpt_path="theirs/epoch=1.ckpt").state_dict()), expected)


def test_a_16_bit_buffer_keeps_its_average_from_a_checkpoint_of_lightning():
    lightning = pytest.importorskip("lightning.pytorch")

    def fit(library, epochs, **resume):
        class Counting(library.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.zeros(()))
                self.register_buffer("batches", torch.zeros((), dtype=torch.bfloat16))

            def training_step(self, batch, batch_idx):
                self.batches += 1
                return -self.weight

            configure_optimizers = Counter.configure_optimizers

        model = Counting()
        callbacks = [library.callbacks.WeightAveraging(), library.callbacks.ModelCheckpoint(".", "{epoch}")]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        run = library.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet)
        run.fit(model, ones(2), **resume)
        return model.batches.item()

    assert fit(lightning, 1) == (1 + 2) / 2
    assert fit(L, 2, ckpt_path="epoch=0.ckpt") == (1 + 2 + 3 + 4) / 4
