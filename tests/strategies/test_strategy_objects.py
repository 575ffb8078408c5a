"""One Strategy object in several Trainers, and what it holds on to after a run."""

import gc
import weakref
from datetime import timedelta

import torch

from fulmen.strategies import DDPStrategy, Strategy
from support.matrix import Setup, setups
from support.sharding import Net, loader

ONE = Setup("auto", 1)


class NotesItsType(Net):
    def forward(self, x):
        output = super().forward(x)
        self.computed_in = output.dtype
        return output


def test_a_second_trainer_does_not_change_the_first_ones_precision():
    strategy = Strategy()
    first = ONE.trainer(strategy=strategy, precision="bf16-mixed")
    second = ONE.trainer(strategy=strategy)
    assert (first.precision, second.precision) == ("bf16-mixed", "32-true")
    for trainer, dtype in (first, torch.bfloat16), (second, torch.float32), (first, torch.bfloat16):
        module = NotesItsType()
        trainer.validate(module, loader(ONE), verbose=False)
        assert module.computed_in == dtype


def test_each_trainer_keeps_its_devices_and_its_timeout():
    strategy = DDPStrategy(timeout=timedelta(seconds=70), bucket_cap_mb=3)
    first = ONE.trainer(strategy=strategy, devices=2, timeout=5)
    second = ONE.trainer(strategy=strategy, devices=3)
    assert (first.world_size, first.strategy.timeout) == (2, timedelta(seconds=5))
    assert (second.world_size, second.strategy.timeout) == (3, timedelta(seconds=70))
    assert second.strategy.ddp_options["bucket_cap_mb"] == 3


def test_trainers_with_the_same_settings_share_the_object():
    strategy = Strategy()
    assert ONE.trainer(strategy=strategy).strategy is ONE.trainer(strategy=strategy, max_epochs=2).strategy is strategy


def drop_after_the_next_run(setup):
    module, trainer = Net(), setup.trainer()
    trainer.fit(module, loader(setup))
    weight, strategy = weakref.ref(module.blocks[0].up.weight), trainer.strategy
    assert not strategy.mesh.data.serves_requests
    del module, trainer
    setup.trainer(strategy=strategy).fit(Net(), loader(setup))
    gc.collect()
    return weight() is None


@setups(1, 2, thorough=["zero1-2", "zero2-2"])
def test_a_strategy_keeps_nothing_of_a_module_once_it_has_run_another(setup):
    assert all(setup.run(drop_after_the_next_run))
