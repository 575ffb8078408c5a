"""A CheckpointIO takes over every save, load and removal. Precision plugins stand for the Trainer's argument."""

import gzip
import io
import threading
from pathlib import Path

import pytest
import torch

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.plugins import AsyncCheckpointIO, CheckpointIO, DoublePrecision, MixedPrecision, TorchCheckpointIO
from support.matrix import EVERY, SINGLE, Setup, assert_close
from support.sharding import Net, global_batches, loader

ONE = Setup("auto", 1)


class Zipped(CheckpointIO):
    """A format that Fulmen cannot read."""

    def __init__(self):
        self.calls = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.calls.append(("save", storage_options, threading.current_thread() is threading.main_thread()))
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(gzip.compress(buffer.getvalue()))

    def load_checkpoint(self, path, map_location=None):
        return torch.load(io.BytesIO(gzip.decompress(Path(path).read_bytes())), weights_only=True)

    def remove_checkpoint(self, path):
        Path(path).unlink()

    def teardown(self):
        self.calls.append("teardown")


def stop_and_resume(setup, in_background):
    plugin = Zipped()
    for steps in (2, 4):
        module, saver = Net(), ModelCheckpoint("saved", every_n_train_steps=1)
        given = AsyncCheckpointIO(plugin) if in_background else plugin
        trainer = setup.trainer(plugins=[given], callbacks=[saver], max_steps=steps)
        trainer.fit(module, loader(setup, 4), ckpt_path="last")
    reference = Net()
    reference.by_hand(global_batches(setup, 4))
    assert_close(module.state_dict(), reference.state_dict())
    assert trainer.strategy.checkpoint_io is given
    assert [path.name for path in Path("saved").iterdir()] == ["epoch=0-step=4.ckpt"]
    assert_close(plugin.load_checkpoint(saver.best_model_path)["state_dict"], reference.state_dict())
    saves = 2 * [("save", None, not in_background)] if trainer.is_global_zero else []
    assert plugin.calls == 2 * [*saves, "teardown"]


@pytest.mark.parametrize(("setup", "in_background"), [(ONE, False), (ONE, True), (Setup("fsdp", 2), True)], ids=str)
def test_a_run_resumes_through_the_plugin(setup, in_background):
    setup.run(stop_and_resume, in_background)


def fabric_saves_and_loads(setup):
    fabric = L.Fabric(
        accelerator="cpu", devices=setup.world, strategy=setup.strategy, plugins=[Zipped(), DoublePrecision()]
    )
    network = Net()
    model, optimizer = fabric.setup(network, network.configure_optimizers())
    fabric.save("a.ckpt", {"model": model, "optimizer": optimizer, "step": 3})
    saved = Zipped().load_checkpoint("a.ckpt")["model"]
    torch.testing.assert_close(dict(saved), dict(Net().double().state_dict()))
    assert fabric.load("a.ckpt", {"model": model, "optimizer": optimizer}) == {"step": 3}


def with_every_plugin(setup):
    stop_and_resume(setup, False)
    module = Net()
    setup.trainer(plugins=DoublePrecision()).fit(module, loader(setup, 1))
    assert module.head.weight.dtype == torch.float64
    if setup.strategy not in ("offload", "disk"):
        fabric_saves_and_loads(setup)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*EVERY, "deepspeed_stage_3"])
def test_plugins_under_every_strategy(name):
    Setup(name, 1 if name in SINGLE else 2).run(with_every_plugin)


class WithPath(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["folder"] = Path("data")


def test_a_subclass_adds_to_fulmens_files():
    class Tagging(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint({**checkpoint, "tag": storage_options}, path)

    class Later(AsyncCheckpointIO):
        pass

    trainer = ONE.trainer()
    trainer.fit(WithPath(), loader(ONE, 1))
    with pytest.raises(ValueError, match="storage_options"):
        trainer.save_checkpoint("a.ckpt", storage_options="first")
    trainer.strategy.checkpoint_io = Later(Tagging())
    trainer.save_checkpoint("a.ckpt", storage_options="first")
    for saved in (trainer.strategy.load_checkpoint("a.ckpt"), L.load_checkpoint("a.ckpt")):
        assert (saved["tag"], saved["folder"], saved["global_step"]) == ("first", Path("data"), 1)
    with pytest.raises(ValueError, match="whole checkpoints"):
        trainer.save_checkpoint("b.ckpt", sharded=True)


def test_fabric_uses_the_plugins():
    fabric_saves_and_loads(ONE)


def test_a_strategy_keeps_no_plugin_of_an_earlier_trainer():
    strategy, plugin = L.strategies.Strategy(), Zipped()
    first, second = ONE.trainer(strategy=strategy, plugins=plugin), ONE.trainer(strategy=strategy)
    assert first.strategy.checkpoint_io is plugin
    assert type(second.strategy.checkpoint_io) is TorchCheckpointIO


def test_a_precision_plugin_sets_the_precision():
    module, trainer = Net(), ONE.trainer(plugins=DoublePrecision())
    trainer.fit(module, loader(ONE, 1))
    assert module.head.weight.dtype == torch.float64
    assert not isinstance(trainer.precision_plugin, MixedPrecision)
    assert isinstance(ONE.trainer(plugins=MixedPrecision("bf16-mixed", "cpu")).precision_plugin, MixedPrecision)


class OwnBackward(MixedPrecision):
    def backward(self, *args):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plugins": [Zipped(), Zipped()]}, "second plugin"),
        ({"plugins": DoublePrecision(), "precision": "bf16-mixed"}, "Leave one out"),
        ({"plugins": OwnBackward("bf16-mixed", "cpu")}, r"never call OwnBackward\.backward"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        ONE.trainer(**options)
