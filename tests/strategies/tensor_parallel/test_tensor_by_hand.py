"""Lightning's form of tensor parallel: the user's code splits the layers."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import fulmen as L
from fulmen.strategies import ModelParallelStrategy
from support.matrix import assert_close, weights
from support.models.tensor_parallel import CLIP, Mesh, Net, loader, plain_loop, sgd
from support.ranks import run_ranks


class ByHand(Net):
    """As Lightning's documentation has it."""

    shards = False

    def configure_model(self):
        if self.device_mesh is None or getattr(self, "is_configured", False):
            return
        self.is_configured = True
        for block in self.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], plan)
            if self.shards:
                fully_shard(block, mesh=self.device_mesh["data_parallel"])


def lightnings_form(mesh):
    for shards, device in [(False, "cpu"), (False, "meta"), (True, "cpu"), (True, "meta")][: 2 if mesh.sharded else 4]:
        with torch.device(device):
            module = ByHand(seed=0 if device == "cpu" else None)
        module.shards, ema = shards, L.callbacks.EMA(0.0)
        torch.manual_seed(0)
        trainer = mesh.trainer(ModelParallelStrategy(mesh.data, 2, sharded=mesh.sharded), callbacks=[ema])
        trainer.fit(module, loader(), loader(5))
        plain = Net()
        assert_close(weights(trainer), dict(plain_loop(plain, loader(), mesh.data)))
        right = plain.loss(loader(5).dataset.tensors).item()
        assert_close(trainer.callback_metrics["val"].item(), right)
        another = mesh.trainer(ModelParallelStrategy(mesh.data, 2, sharded=mesh.sharded))
        assert_close(another.validate(module, loader(5), verbose=False), [{"val": right}])
        trainer.save_checkpoint("by_hand.ckpt")
        resumed = mesh.trainer(ModelParallelStrategy(mesh.data, 2, sharded=mesh.sharded), max_epochs=2)
        module = ByHand()
        module.shards = shards
        resumed.fit(module, loader(), ckpt_path="by_hand.ckpt")
        assert_close(weights(resumed), dict(plain_loop(Net(), loader(), mesh.data, epochs=2)))


def lightnings_form_with_torchs_loss_parallel(mesh):
    class SplitLoss(Net):
        def configure_model(self):
            parallelize_module(self.head, self.device_mesh["tensor_parallel"], ColwiseParallel(use_local_output=False))

        def training_step(self, batch, batch_idx):
            with loss_parallel():
                loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True)
            return loss

        def backward(self, loss):
            with loss_parallel():
                loss.backward()

    mesh.compare(SplitLoss, mesh.strategy(plan=None))


def split_sequence(module, device_mesh, shards=False):
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    parallelize_module(module, device_mesh["tensor_parallel"], plan)
    for layer in [*module.blocks, module] if shards else []:
        fully_shard(layer, mesh=device_mesh["data_parallel"])
    return module


def initialised_after_the_split(mesh):
    class Empty(Net):
        def configure_model(self):
            if self.device_mesh is not None:
                split_sequence(self, self.device_mesh, shards=not mesh.sharded)
            self.to_empty(device="cpu")
            torch.manual_seed(0)
            for layer in self.modules():
                getattr(layer, "reset_parameters", lambda: None)()
            nn.init.trunc_normal_(self.head.weight, a=-1, b=1)
            return self

    with torch.device("meta"):
        module = Empty()
    trainer = mesh.trainer(mesh.strategy(plan=None))
    trainer.fit(module, loader())
    assert_close(weights(trainer), dict(plain_loop(Empty().configure_model(), loader(), mesh.data)))


def peers_with_other_seeds(mesh):
    class Sharded(ByHand):
        def configure_model(self):
            super().configure_model()
            fully_shard(self.head, mesh=self.device_mesh["data_parallel"])

    trainer = mesh.trainer(mesh.strategy(plan=None, sharded=False))
    trainer.fit(Sharded(seed=trainer.global_rank % 2), loader())
    assert_close(weights(trainer), dict(plain_loop(Net(), loader(), mesh.data)))


def wrapped_blocks_resume_without_their_wrappers(mesh):
    class Wrapped(Net):
        def configure_model(self):
            split_sequence(self, self.device_mesh)
            self.blocks = nn.ModuleList(map(checkpoint_wrapper, self.blocks))

    trainer, resumed = mesh.trainer(mesh.strategy(plan=None)), mesh.trainer(max_epochs=2)
    trainer.fit(Wrapped(), loader(8))
    trainer.save_checkpoint("wrapped.ckpt")
    resumed.fit(Net(), loader(8), ckpt_path="wrapped.ckpt")
    assert_close(weights(resumed), dict(plain_loop(Net(), loader(8), mesh.data, epochs=2)))


def fabrics_parallelize_fn(mesh):
    strategy = mesh.strategy(plan=None, parallelize_fn=split_sequence)
    fabric = L.Fabric(accelerator="cpu", devices=2 * mesh.data, strategy=strategy)
    module, ema = Net(), L.callbacks.EMA(0.0)
    model, optimizer = fabric.setup(module, sgd(module.parameters()), ema=ema)
    teacher = fabric.setup(Net(seed=1))
    for batch in fabric.setup_dataloaders(loader()):
        optimizer.zero_grad()
        fabric.backward(model.loss(batch))
        fabric.clip_gradients(model, optimizer, max_norm=CLIP)
        optimizer.step()
    plain, tokens = Net(), loader().dataset.tensors[0]
    assert_close(dict(model.state_dict()), dict(plain_loop(plain, loader(), mesh.data)))
    with ema.averaged(), torch.no_grad():
        assert_close((model(tokens), teacher(tokens)), (plain(tokens), Net(seed=1)(tokens)))
    assert teacher.head.weight.to_local().numel() < teacher.head.weight.numel()
    fabric.teardown()


CASES = [
    lightnings_form,
    lightnings_form_with_torchs_loss_parallel,
    fabrics_parallelize_fn,
    initialised_after_the_split,
    peers_with_other_seeds,
    wrapped_blocks_resume_without_their_wrappers,
]


def run_cases(data, sharded):
    for case in CASES if data > 1 else CASES[:3]:
        case(Mesh(data, sharded))


@pytest.mark.parametrize(
    ("data", "sharded"),
    [(1, False), *(pytest.param(2, sharded, marks=pytest.mark.thorough) for sharded in (False, True))],
)
def test_layers_that_are_split_by_hand(data, sharded):
    run_ranks(2 * data, run_cases, data, sharded, timeout=280)
