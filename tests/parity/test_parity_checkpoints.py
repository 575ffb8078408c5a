"""Lightning itself loads Fulmen's checkpoints, and goes on from them as it does from its own."""

from argparse import Namespace

import pytest
import torch

import fulmen as L
from support.matrix import assert_close, setups
from support.parity import QUIET, Session, close, lightning, loader, regression


def scheduled(package):
    class Scheduled(regression(package)):
        def __init__(self, lr=0.5):
            torch.manual_seed(0)
            super().__init__()
            self.save_hyperparameters()

        def configure_optimizers(self):
            groups = [{"params": self.net[2].parameters()}, {"params": self.net[0].parameters(), "lr": 0.02}]
            optimizer = torch.optim.Adam(groups, self.hparams.lr)
            per_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
            return [optimizer], [per_step, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    return Scheduled


def stateful_callbacks(package, **saving):
    checkpoints = package.callbacks.ModelCheckpoint(package.__name__, "{step}", save_top_k=-1, **saving)
    return [
        package.callbacks.EarlyStopping("val", patience=9, min_delta=100, check_on_train_epoch_end=False),
        checkpoints,
    ]


@pytest.mark.parametrize(
    ("saving", "step", "limit"),
    [
        ({}, 4, {"max_epochs": 3}),
        ({"every_n_train_steps": 1}, 6, {"max_epochs": 3}),
        ({"every_n_train_steps": 1}, 4, {"max_steps": 11}),
        ({"save_on_train_epoch_end": False}, 8, {"max_epochs": 3}),
        ({"save_on_train_epoch_end": False}, 6, {"max_steps": 11, "val_check_interval": 2}),
    ],
    ids=["epoch's end", "inside an epoch", "last batch", "last validation", "earlier validation"],
)
@pytest.mark.filterwarnings("ignore:You're resuming", "ignore:.*exists and is not empty", "ignore:The dirpath")
def test_lightning_resumes_our_checkpoint_as_it_does_its_own(saving, step, limit):
    seen = []
    for writer in (lightning, L):
        trainer = Session(writer).trainer(
            stateful_callbacks(writer, **saving), watch=False, **limit, enable_checkpointing=True
        )
        trainer.fit(scheduled(writer)(0.01), loader(), loader(1))
        s, (stopping, checkpoints) = Session(lightning), stateful_callbacks(lightning, **saving)
        checkpoints.dirpath, checkpoints.filename = trainer.checkpoint_callback.dirpath, "resumed"
        model = scheduled(lightning)(0.01)
        resumed = s.trainer([stopping, checkpoints], enable_checkpointing=True, **limit)
        resumed.fit(model, loader(), loader(1), ckpt_path=f"{writer.__name__}/step={step}.ckpt")
        s.see(model.state_dict(), resumed.global_step, stopping.wait_count, stopping.best_score)
        s.see(len(checkpoints.best_k_models))
        seen.append(s.seen)
    assert [pair for pair in zip(*seen, strict=True) if not close(*pair)] == []


def _fit_one_epoch(setup):
    trainer = setup.trainer()
    trainer.fit(scheduled(L)(0.01), loader(4))
    trainer.save_checkpoint("whole.ckpt", sharded=False)
    trainer.save_checkpoint("weights.ckpt", weights_only=True, sharded=False)


@setups(1, 2, thorough=["ddp-2", "zero1-2", "zero2-2", "fsdp-2", "disk-1"])
def test_lightning_goes_on_from_every_strategy(setup):
    setup.run(_fit_one_epoch)
    options = {"max_epochs": 2, "accumulate_grad_batches": setup.world, "logger": False, **QUIET}
    expected, resumed = scheduled(lightning)(0.01), scheduled(lightning).load_from_checkpoint("weights.ckpt")
    assert resumed.hparams == {"lr": 0.01}
    assert_close(dict(resumed.state_dict()), dict(L.load_checkpoint("whole.ckpt")["state_dict"]))
    lightning.Trainer(**options).fit(expected, loader(4))
    trainer = lightning.Trainer(**options)
    assert trainer.validate(resumed, loader(), ckpt_path="whole.ckpt", verbose=False)
    trainer.fit(resumed, loader(4), ckpt_path="whole.ckpt")
    assert (trainer.current_epoch, trainer.global_step) == (2, 8 // setup.world)
    assert_close(resumed.state_dict(), expected.state_dict(), 1e-4)


def test_the_loss_scale_is_one_that_torchs_scaler_loads():
    trainer = L.Trainer(precision="16-mixed", max_epochs=1, logger=False, **QUIET)
    trainer.fit(regression(L)(), loader())
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(torch.load(trainer.checkpoint_callback.best_model_path)["MixedPrecision"])
    assert scaler.get_scale() == trainer.scaler.get_scale() < 2**16


def test_lightnings_hparams_file():
    module = scheduled(lightning)((0.1, "object"))
    lightning.core.saving.save_hparams_to_yaml("./hparams.yaml", module.hparams, use_omegaconf=False)
    torch.save({"state_dict": module.state_dict()}, "weights.ckpt")
    assert scheduled(L).load_from_checkpoint("weights.ckpt", hparams_file="hparams.yaml").hparams.lr == (0.1, "object")


@pytest.mark.parametrize("whole", [True, False], ids=["the config", "an argument"])
def test_lightning_reads_a_configs_entries_as_attributes(whole):
    config = pytest.importorskip("omegaconf").OmegaConf.create({"net": {"sizes": [{"out": 2}], "items": 1}, "none": {}})

    def configured(package):
        class Configured(regression(package)):
            def __init__(self, config, args=None):
                super().__init__()
                self.save_hyperparameters(*[config] if whole else [])
                self.seen = config.net.sizes[0].out, config["net"]["items"], whole or args.rate, type(config.net)

        return Configured

    trainer = L.Trainer(max_steps=1, logger=False, **QUIET)
    trainer.fit(configured(L)(config, Namespace(rate=True)), loader())
    path = trainer.checkpoint_callback.best_model_path
    assert configured(lightning).load_from_checkpoint(path).seen[:3] == (2, 1, True)
    assert configured(L).load_from_checkpoint(path).seen == (2, 1, True, type(config))
