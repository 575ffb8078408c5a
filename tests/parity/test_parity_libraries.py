"""What libraries and configs do that a hand-written script would not, under Lightning and under Fulmen."""

import importlib
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fulmen as L
from fulmen.strategies.errors import ConfigurationError
from support.parity import QUIET, compare, loader, regression

OUTDATED = """
class Model(Base):
    def __init__(self):
        super().__init__()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def on_epoch_end(self):
        raise AssertionError

    def on_predict_epoch_end(self, results):
        raise AssertionError

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        schedule = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "verbose": True}
        return {"optimizer": optimizer, "lr_scheduler": schedule, "interval": "step"}
"""


def outdated_model(base, folder):
    file = Path(folder, "outdated.py").resolve()
    file.parent.mkdir(exist_ok=True)
    file.write_text(OUTDATED)
    return runpy.run_path(str(file), {"Base": base, "torch": torch})["Model"]


def test_what_an_installed_library_asks_for_in_vain_is_a_warning():
    def script(s):
        Model = outdated_model(s.Model, "site-packages")
        s.fit(Model(), max_epochs=2).save_checkpoint("saved.ckpt")
        s.see(Model.load_from_checkpoint("saved.ckpt", spare=1).state_dict())

    with pytest.warns(UserWarning) as caught:
        compare(script)
    ours = " ".join(str(warning.message) for warning in caught if "lightning/" not in warning.filename)
    for name in ("on_epoch_end", "on_predict_epoch_end", "'verbose'", "'interval'", "'spare'"):
        assert name in ours
    with pytest.raises(ConfigurationError, match="on_epoch_end"):
        L.Trainer(**QUIET).fit(outdated_model(regression(L), "project")(), loader())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_library_may_pass_an_empty_loader():
    def script(s):
        Model = outdated_model(s.Model, "site-packages")
        s.fit(Model(), val=loader(0), max_epochs=1, num_sanity_val_steps=2, watch=False).save_checkpoint("saved.ckpt")
        trainer, model = s.trainer(max_epochs=3, watch=False), Model()
        trainer.fit(model, loader(0), ckpt_path="saved.ckpt")  # It only restores the Trainer.
        s.see(trainer.global_step, model.state_dict())

    compare(script)


def test_a_loader_that_has_only_getitem():
    class Batches:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return list(loader(3))[index]

    compare(lambda s: s.fit(train=Batches(), max_epochs=2, watch=False))


class Rewinding:
    """A loader that is its own iterator."""

    def __iter__(self):
        self.batches = list(loader())
        return self

    def __next__(self):
        if not self.batches:
            raise StopIteration
        return self.batches.pop()


class RewindingWithLength(Rewinding):
    def __len__(self):
        return 4


@pytest.mark.parametrize("kind", [Rewinding, RewindingWithLength])
def test_a_loader_that_is_its_own_iterator(kind):
    compare(lambda s: s.fit(train=kind(), max_epochs=2, max_steps=20, watch=False))

    def fit(steps, **resume):
        torch.manual_seed(0)
        trainer = L.Trainer(max_steps=steps, barebones=True)
        trainer.fit(regression(L)(), kind(), **resume)
        return trainer

    fit(2).save_checkpoint("saved.ckpt")
    torch.testing.assert_close(fit(7, ckpt_path="saved.ckpt").model.state_dict(), fit(7).model.state_dict())


def test_which_strategies_are_for_a_single_device():
    def script(s):
        for options in ({}, {"strategy": "ddp", "devices": 2}):
            s.see(isinstance(s.trainer(**options).strategy, s.L.strategies.SingleDeviceStrategy))
        s.L.strategies.FSDPStrategy(use_orig_params=True, limit_all_gathers=True, sync_module_states=True)

    compare(script)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": None, "max_steps": 6e0, "log_every_n_steps": 2.0, "accumulate_grad_batches": np.int64(2)},
        {"fast_dev_run": None, "profiler": False, "num_sanity_val_steps": False, "limit_val_batches": False},
        {"reload_dataloaders_every_n_epochs": True, "gradient_clip_val": 0.01, "gradient_clip_algorithm": "Value"},
    ],
    ids=["numbers", "off", "on"],
)
def test_other_spellings_of_the_trainers_settings(options):
    compare(lambda s: s.fit(val=loader(1), **{"max_epochs": 2} | options))


def test_a_module_without_optimizers_that_sets_private_attributes():
    def script(s):
        class Counting(s.Model):
            example_input_array = property(lambda self: self._example_input_array)

            def __init__(self):
                super().__init__()
                s.see(self._example_input_array, self._automatic_optimization, self._fabric)
                self._automatic_optimization, self._example_input_array = False, torch.ones(1)

            def configure_optimizers(self):
                return []

            def training_step(self, batch, batch_idx):
                self.net[2].bias.data += batch[1].sum()

        model = Counting()
        s.fit(model, max_epochs=1, watch=False)
        s.see(model.automatic_optimization, model.example_input_array)

    compare(script)


@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_epochs": 2, "max_steps": 6}], ids=["whole", "cut short"])
def test_the_epochs_start_over_after_a_reset(limit):
    def script(s):
        trainer = s.fit(watch=False, **limit)
        s.see(trainer.fit_loop.skip, trainer.fit_loop.epoch_loop.done, trainer.fit_loop.restarted_mid_epoch)
        trainer.fit_loop.epoch_progress.reset()
        trainer.fit_loop.epoch_loop.max_steps = -1
        s.see(trainer.current_epoch, trainer.fit_loop.skip)
        trainer.fit(trainer.lightning_module, loader())
        s.see(trainer.current_epoch, trainer.global_step)

    compare(script)


def test_a_registered_strategy_has_its_name():
    def script(s):
        strategies = importlib.import_module(f"{s.L.__name__}.strategies")
        registry = strategies.StrategyRegistry

        @registry.register("mine", description="for a test", device="cpu")
        class Mine(strategies.SingleDeviceStrategy):
            pass

        try:
            s.see(
                type(s.fit(strategy="mine", max_epochs=1).strategy) is Mine, "mine" in registry.available_strategies()
            )
            with pytest.raises(Exception, match="override"):
                registry.register("mine", Mine)
            registry.register("mine", strategy=strategies.SingleDeviceStrategy, override=True)
            s.see(type(registry.get("mine")) is Mine, "ddp" in registry)
        finally:
            registry.remove("mine")

    compare(script)


def test_other_hardware_can_be_registered_and_is_refused_when_it_is_asked_for():
    class Quantum(L.accelerators.Accelerator):
        name = property(lambda self: "quantum")

        def setup_device(self, device):
            pass

    L.accelerators.AcceleratorRegistry.register(Quantum().name, Quantum, description="for a test")
    for accelerator in ("quantum", L.accelerators.AcceleratorRegistry.get("quantum")):
        with pytest.raises(ConfigurationError, match=r"accelerator=.*uantum"):
            L.Trainer(accelerator=accelerator)
    L.accelerators.AcceleratorRegistry.remove("quantum")


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_a_plain_model_under_fabric_tells_its_device_and_dtype(precision):
    packages = (importlib.import_module("lightning"), L)
    models = [package.Fabric(accelerator="cpu", precision=precision).setup(nn.Linear(1, 1)) for package in packages]
    assert models[0].device == models[1].device and models[1].dtype == models[1].weight.dtype
