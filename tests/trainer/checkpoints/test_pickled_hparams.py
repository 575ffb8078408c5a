"""Hyperparameters that are Python objects: there for whoever trusts the file, and never run by a resume."""

import dataclasses
import io
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import assert_close, setups, weights


class LeavesTrace:
    def __setstate__(self, state):
        Path("unpickled").touch()
        vars(self).update(state)

    def __init__(self):
        self.factor = 3


class Scaled(L.Module):
    pickles_hparams = True

    def __init__(self, net, scale=None, folder=Path("data"), rate=0.1, callback=None):
        super().__init__()
        self.save_hyperparameters(ignore=[] if callback else "callback")
        self.net = net

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean() * self.hparams.scale.factor

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.5)


def build(**options):
    torch.manual_seed(0)
    return Scaled(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), LeavesTrace(), **options)


def save_and_resume(setup):
    loader = DataLoader(torch.arange(8.0).view(4, 2) / 8)
    whole, first, second = (setup.trainer(max_epochs=epochs) for epochs in (2, 1, 2))
    whole.fit(build(), loader)
    save = L.callbacks.ModelCheckpoint(".", "saved")
    first.callbacks.append(save)
    first.fit(build(), loader)
    second.fit(build(), loader, ckpt_path=save.best_model_path)
    assert_close(weights(second), weights(whole), 0)


@setups(1, 2, thorough=["disk-1", "ddp-2", "zero1-2", "zero2-2", "fsdp-2"])
def test_a_resume_leaves_them_unread_and_trust_gives_them_back(setup):
    setup.run(save_and_resume)
    plain = L.load_checkpoint("saved.ckpt")
    assert plain["hyper_parameters"] == {"folder": Path("data"), "rate": 0.1}
    with pytest.raises(ValueError, match=r"'scale'\] are Python objects.*weights_only=False"):
        Scaled.load_from_checkpoint("saved.ckpt")
    Scaled.load_from_checkpoint("saved.ckpt", net=build().net, scale=None)
    assert not Path("unpickled").exists()

    is_sharded = setup.strategy in ("disk", "fsdp")
    module = Scaled.load_from_checkpoint("saved.ckpt", weights_only=False, **{"net": build().net} if is_sharded else {})
    assert Path("unpickled").exists() and module.hparams.scale.factor == 3 and module.hparams.folder == Path("data")
    assert_close(module.state_dict(), plain["state_dict"], 0)
    assert L.load_checkpoint("saved.ckpt", weights_only=False).keys() == plain.keys()


def test_torch_finds_them_where_lightning_puts_them():
    trainer = L.Trainer(max_steps=1, barebones=True)
    with pytest.warns(UserWarning, match="'callback'.*cannot be pickled"):
        trainer.fit(build(callback=lambda: None), DataLoader(torch.ones(1, 2)))
    trainer.save_checkpoint("saved.ckpt")
    saved = torch.load("saved.ckpt", weights_only=False)
    assert saved["hyper_parameters"]["scale"].factor == 3 and "callback" not in saved["hyper_parameters"]
    assert_close(saved["hyper_parameters"]["net"][0].weight, saved["state_dict"]["net.0.weight"], 0)
    assert "scale" not in L.load_checkpoint(io.BytesIO(Path("saved.ckpt").read_bytes()))["hyper_parameters"]

    Path("unpickled").unlink()
    torch.save({"extra": LeavesTrace(), **saved}, "other.ckpt")
    with pytest.raises(Exception, match="holds Python objects"):
        L.load_checkpoint("other.ckpt")
    assert not Path("unpickled").exists()


class Sizes(dict):
    def total(self):
        return sum(self.values())


@dataclasses.dataclass
class Config:
    sizes: Sizes
    folder: Path = Path("data")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_config_has_its_own_class_for_whoever_trusts_the_file(sharded, monkeypatch):
    configs = [Config(Sizes(a=1, b=2))]
    trainer = L.Trainer(max_steps=1, barebones=True)
    trainer.fit(build(callback=configs), DataLoader(torch.ones(1, 2)))
    trainer.save_checkpoint("saved.ckpt", sharded=sharded)
    (plain,) = L.load_checkpoint("saved.ckpt")["hyper_parameters"]["callback"]
    assert plain == {"sizes": {"a": 1, "b": 2}, "folder": Path("data")} and plain.sizes.b == 2
    assert not Path("unpickled").exists()

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    restored = Scaled.load_from_checkpoint("saved.ckpt").hparams
    assert restored.callback == configs and restored.callback[0].sizes.total() == 3 and restored.folder == Path("data")
    with pytest.raises(ValueError, match="are Python objects"):
        Scaled.load_from_checkpoint("saved.ckpt", weights_only=True)
