"""OmegaConf configs as hyperparameters, with entries that have no value."""

from pathlib import Path

import pytest
import torch
import yaml

import fulmen as L
from support.parity import QUIET, loader, regression

omegaconf = pytest.importorskip("omegaconf")
OmegaConf = omegaconf.OmegaConf

PROJECT = r"""
data: {width: 3}
model:
  unused: ???
  width: ${data.width}
  template: \${name}
  follows: ${.unused}
  layers: [{size: "${data.width}", seed: "???"}, "???"]
  optimizer: {lr: 0.1, decay: "???", schedule: "${nowhere}"}
"""


def owner(base, holds_all):
    class Configured(base):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(*([config] if holds_all else []))
            self.config = config

        def train_dataloader(self):
            return loader()

    return Configured


@pytest.mark.filterwarnings("error:.*hold")
@pytest.mark.parametrize("holds_all", [False, True])
def test_a_config_trains_is_logged_and_comes_back(holds_all):
    config = OmegaConf.create(PROJECT).model
    config.folder = Path("data")
    model, data = owner(regression(L), holds_all)(config), owner(L.DataModule, holds_all)(config)
    trainer = L.Trainer(max_steps=1, logger=L.loggers.CSVLogger("."), enable_checkpointing=False, **QUIET)
    trainer.fit(model, data)
    trainer.save_checkpoint("saved.ckpt")

    stored = torch.load("saved.ckpt", weights_only=True)["hyper_parameters"]
    logged = yaml.safe_load(Path(trainer.log_dir, "hparams.yaml").read_text())
    for plain in (stored, logged):
        assert (plain if holds_all else plain["config"])["layers"] == [{"size": 3, "seed": "???"}, "???"]
    for saved in (model, data):
        loaded = type(saved).load_from_checkpoint("saved.ckpt").config
        assert isinstance(loaded, omegaconf.DictConfig)
        assert (loaded.width, loaded.layers[0].size, loaded.optimizer.lr) == (3, 3, 0.1)
        assert (loaded.template, loaded.folder) == ("${name}", Path("data"))
        assert OmegaConf.is_missing(loaded, "unused") and OmegaConf.is_missing(loaded.optimizer, "decay")
        assert OmegaConf.is_missing(loaded.layers, 1) and OmegaConf.is_interpolation(loaded.optimizer, "schedule")


def test_an_entry_without_a_value_cannot_be_used():
    model = owner(regression(L), holds_all=True)(OmegaConf.create(PROJECT).model)
    with pytest.raises(AttributeError, match="unused"):
        _ = model.hparams.unused
    with pytest.raises(omegaconf.MissingMandatoryValue):
        _ = model.hparams.optimizer.decay
