"""What a restart must remember besides the weights and the place in the data."""

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from support.matrix import Setup, assert_close, setups, weights
from support.resuming import Model, Samples

ONE = Setup("auto", 1)


class Reloads(Model):
    def train_dataloader(self):
        return DataLoader(torch.randn(4, 3) + self.current_epoch, 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Samples(3, False), 2)


@pytest.mark.parametrize("every", [1, 2])
def test_reloaded_loaders_are_those_of_the_unbroken_run(every):
    def fit(seed, ckpt_path=None, **options):
        L.seed_everything(seed, verbose=False)
        trainer = ONE.trainer(max_epochs=4, reload_dataloaders_every_n_epochs=every, **options)
        trainer.fit(Reloads(), ckpt_path=ckpt_path)
        return weights(trainer)

    unbroken = fit(0, callbacks=[ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_top_k=-1)])
    for step in range(1, 8):
        assert_close(fit(1, f"run/step={step}.ckpt"), unbroken, tolerance=0)


def test_a_run_that_stopped_early_goes_on_only_with_more_patience_or_as_a_new_run():
    def epochs(patience, **options):
        callbacks = [EarlyStopping("val", min_delta=1e9, patience=patience), ModelCheckpoint(f"run-{patience}")]
        trainer, data = ONE.trainer(max_epochs=9, callbacks=callbacks), DataLoader(Samples(2, False), 2)
        trainer.fit(Model(), data, data, **options)
        return trainer.global_step

    assert epochs(2) == 3
    saved = {"ckpt_path": "run-2/epoch=2-step=3.ckpt"}
    assert [epochs(4, **saved), epochs(2, **saved)] == [5, 3]
    assert epochs(2, **saved, restore=["weights", "callbacks"]) > 0


class Spoils(L.Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        trainer.save_checkpoint("good.ckpt")
        pl_module.head.weight.data.fill_(float("nan"))
        raise KeyError("as a NaN index would")


def rescue(setup):
    trainer = setup.trainer(callbacks=[Spoils()])
    with pytest.raises(KeyError):
        trainer.fit(Model(), DataLoader(Samples(4, False), 2), DataLoader(Samples(4, False), 2))
    with pytest.raises(FloatingPointError, match="is not replaced"):
        trainer.save_checkpoint("good.ckpt")


@setups(1)
def test_a_rescue_save_of_nan_weights_leaves_the_good_checkpoint(setup):
    setup.run(rescue)
    assert L.load_checkpoint("good.ckpt")["state_dict"]["head.weight"].isfinite().all()
