"""Checkpoints that leave out frozen weights: what they hold, and who may load them."""

import itertools
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.callbacks import EMA, ModelCheckpoint
from fulmen.checkpoints.errors import CheckpointError
from fulmen.checkpoints.fingerprints import take_fingerprints
from fulmen.cli.main import main
from fulmen.strategies import DeepSpeedStrategy, FSDPStrategy, ShardedStrategy
from fulmen.strategies.comm.group import Group
from fulmen.strategies.engine.shards import Shard
from support.matrix import Setup, assert_close, setups

ONE = Setup("auto", 1)
FROZEN = {f"blocks.{index}.0.{name}" for index in range(3) for name in ("weight", "bias")} | {"first", "last"}


class Adapted(L.Module):
    """Each block has a frozen layer and a trained one. `first` and `last` are one frozen weight."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7), nn.Tanh()) for _ in range(3)))
        self.first = self.last = nn.Parameter(torch.randn(7, 7), requires_grad=False)
        for block in self.blocks:
            block[0].requires_grad_(False)

    def forward(self, x):
        return self.blocks(x @ self.first) @ self.last

    def training_step(self, batch):
        return (self(batch[0]) - batch[0]).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def loader():
    return DataLoader(TensorDataset(torch.linspace(-1, 1, 16 * 7).view(16, 7).sin()), batch_size=2)


def fit(setup, module, path="adapter.ckpt", ckpt_path=None, restore=None, **options):
    trainer = setup.trainer(**{"save_frozen_weights": False, **options})
    trainer.fit(module, loader(), ckpt_path=ckpt_path, restore=restore)
    trainer.save_checkpoint(path)
    trainer.strategy.barrier()
    return trainer


def left_out(path="adapter.ckpt"):
    return L.load_checkpoint(path)["fulmen"].get("frozen", {})


def with_changed_weight():
    module = Adapted()
    module.blocks[1][0].weight.data[6, 3] += 1e-7
    return module


def save_resume_and_refuse(setup):
    unbroken = Adapted()
    fit(setup, unbroken, "whole.ckpt", max_epochs=2, save_frozen_weights=True)
    saver = ModelCheckpoint(".", "inside", every_n_train_steps=3, enable_version_counter=False)
    fit(setup, Adapted(), callbacks=[saver, EMA()])
    fit(setup, Adapted(), "resumed.ckpt", "inside.ckpt", max_epochs=2, callbacks=[EMA()])
    with pytest.raises(CheckpointError, match=r"'blocks.1.0.weight' has other values \(1 of 8"):
        setup.trainer().validate(with_changed_weight(), loader(), ckpt_path="inside.ckpt")


@setups(1, 2, 3, thorough=["ddp-2", "zero1-2", "zero2-2", "zero2-3", "fsdp-3"])
def test_every_strategy_leaves_out_the_same_and_resumes(setup):
    setup.run(save_resume_and_refuse)
    fit(ONE, Adapted(), "one.ckpt")
    for path in ("inside.ckpt", "adapter.ckpt", "resumed.ckpt"):
        saved = L.load_checkpoint(path)
        assert saved["fulmen"]["frozen"] == left_out("one.ckpt") and saved["fulmen"]["frozen"].keys() == FROZEN
        assert saved["state_dict"].keys() == Adapted().state_dict().keys() - FROZEN
        assert saved["fulmen"]["version"] == 3
        (average,) = (state for state in saved["callbacks"].values() if "parameters" in state)
        assert FROZEN.isdisjoint(average["parameters"])
    resumed = Adapted.load_from_checkpoint("resumed.ckpt").state_dict()
    assert_close(dict(resumed), dict(L.load_checkpoint("whole.ckpt")["state_dict"]), tolerance=0)


def in_other_forms(setup):
    fit(setup, Adapted(), "file.ckpt", strategy=FSDPStrategy(state_dict_type="full"), save_in_background=True)
    masters = {"strategy": ShardedStrategy(master_weights=True), "precision": "bf16-true"}
    fit(setup, Adapted(), "masters.ckpt", "file.ckpt", max_epochs=2, **masters)
    deepspeed = DeepSpeedStrategy(stage=3, exclude_frozen_parameters=True)
    fit(setup, Adapted(), "deepspeed.ckpt", "masters.ckpt", max_epochs=3, strategy=deepspeed, save_frozen_weights=True)
    use_fabric(setup.strategy, setup.world)


@pytest.mark.thorough
def test_one_file_masters_deepspeed_and_fabric_on_two_ranks():
    Setup("fsdp", 2).run(in_other_forms)
    assert all(left_out(f"{name}.ckpt").keys() == FROZEN for name in ("file", "masters", "deepspeed", "fabric"))


@pytest.mark.thorough
def test_a_save_after_forked_workers(start):
    Path("spawn.py").write_text(
        f"import sys; sys.path[:0] = {[str(Path(__file__).parent), str(Path(__file__).parents[2])]}\n"
        "from test_frozen_weights import *\n"
        "fit(Setup('ddp_fork', 2), Eventful())\n"
    )
    start("spawn.py").finish()
    assert left_out().keys() == FROZEN - {"blocks.0.0.bias"}


def test_the_fingerprint_is_the_stored_one():
    """Checkpoints hold these numbers. The expected ones come from Python's integers."""

    def factor(dim, index):
        number = index + (dim + 1) * 2**40
        for mixer in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x27BB2EE687B0B0FD):
            number = (number * mixer + 2**63) % 2**64 - 2**63
            number ^= number >> 31
        return number | 1

    weight = torch.tensor([[1.0, -2.5, 0.1], [3.0, 0.0, 7.0]])
    bits = weight.view(torch.int32).tolist()
    expected = sum(bits[i][j] * factor(0, i) * factor(1, j) for i in range(2) for j in range(3)) % 2**64
    fingerprint = {"shape": [2, 3], "dtype": "float32", "sums": {"float32": expected}}
    module = Adapted()
    module.extra = nn.Parameter(weight)
    torch.save({"state_dict": Adapted().state_dict(), "fulmen": {"version": 3, "frozen": {"extra": fingerprint}}}, "a")
    ONE.trainer().validate(module, loader(), ckpt_path="a", verbose=False)
    assert take_fingerprints({"": weight}, Group(), with_rounding=False) == {"": fingerprint}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
def test_the_fingerprint_adds_up_over_any_split_and_sees_small_changes(dtype):
    def total(value):
        return next(iter(take_fingerprints({"": value}, Group(), with_rounding=False)[""]["sums"].values()))

    torch.manual_seed(0)
    whole = (torch.randn(3, 300, 250, dtype=torch.float64) * 30).to(dtype)
    whole[0, 0, :2] = torch.tensor([1, 2])
    parts = [
        Shard.at((0, row, column), whole[:, row : row + 170, column : column + 130], whole.shape)
        for row, column in itertools.product((0, 170), (0, 130))
    ]
    assert sum(map(total, parts)) % 2**64 == total(whole)
    swapped, negated = whole.clone(), whole.clone()
    swapped[0, 0, :2] = torch.tensor([2, 1])
    negated[0, 0, :2] *= -1
    assert len({total(whole), total(swapped), total(negated), total(whole.flip(0))}) == 4


class Eventful(Adapted):
    """One frozen weight is written to, one is trained and then frozen, and one is frozen before it is trained."""

    def on_train_start(self):
        self.blocks[1][1].bias.requires_grad_(False)

    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.blocks[0][0].bias.data.mul_(0.5)
            self.blocks[2][1].weight.requires_grad_(False)


def test_a_frozen_weight_that_has_changed_is_kept_also_after_a_resume():
    with pytest.warns(UserWarning, match="holds 2 frozen weight.*'blocks.0.0.bias'"):
        fit(ONE, Eventful())
        fit(ONE, resumed := Eventful(), "resumed.ckpt", "adapter.ckpt", max_epochs=2)
    assert left_out("resumed.ckpt").keys() == left_out().keys() == FROZEN - {"blocks.0.0.bias"} | {"blocks.1.1.bias"}
    assert_close(Adapted.load_from_checkpoint("resumed.ckpt").state_dict(), resumed.state_dict(), tolerance=0)


@pytest.mark.filterwarnings("ignore:The checkpoint holds")
@pytest.mark.parametrize("source", ["fit", "load_from_checkpoint", "ckpt_path"])
def test_what_an_earlier_run_has_trained_is_no_base(source):
    fit(ONE, module := Adapted(), "first.ckpt", save_frozen_weights=source != "load_from_checkpoint")
    if source != "fit":
        module = Adapted() if source == "ckpt_path" else Adapted.load_from_checkpoint("first.ckpt")
    module.blocks[0].requires_grad_(False)
    fit(ONE, module, **({"ckpt_path": "first.ckpt", "restore": "weights"} if source == "ckpt_path" else {}))
    assert left_out().keys() == FROZEN
    assert_close(Adapted.load_from_checkpoint("adapter.ckpt").state_dict(), module.state_dict(), tolerance=0)


class Failing(Adapted):
    def on_train_batch_end(self, *_):
        if self.trainer.save_frozen_weights:
            self.blocks[0].requires_grad_(False)
            self.blocks[1].requires_grad_(True)
            if self.global_step == 2:
                raise ValueError("It ends here.")


@pytest.mark.filterwarnings("ignore:The checkpoint holds")
def test_what_a_failed_run_has_trained_is_no_base():
    with pytest.raises(ValueError, match="It ends here"):
        fit(ONE, module := Failing(), save_frozen_weights=True)
    module.blocks[1].requires_grad_(False)
    fit(ONE, module)
    assert_close(Adapted.load_from_checkpoint("adapter.ckpt").state_dict(), module.state_dict(), tolerance=0)


def test_a_frozen_weight_that_a_hook_rounds_is_kept():
    module = Adapted()
    module.on_train_start = lambda: module.first.data.copy_(module.first.bfloat16())
    with pytest.warns(UserWarning, match="holds 2 frozen weight.*'first'"):
        fit(ONE, module)
    assert_close(Adapted.load_from_checkpoint("adapter.ckpt").first, module.first, tolerance=0)


class Normalised(Adapted):
    def __init__(self):
        super().__init__()
        self.blocks.append(nn.BatchNorm1d(7).requires_grad_(False))


def test_the_statistics_of_a_frozen_batchnorm_are_kept():
    fit(ONE, module := Normalised())
    assert left_out().keys() == FROZEN | {"blocks.3.weight", "blocks.3.bias"}
    assert_close(Normalised.load_from_checkpoint("adapter.ckpt").state_dict(), module.state_dict(), tolerance=0)


def test_a_base_in_another_type():
    precisions = ["64-true", "32-true", "bf16-true"]
    for saved_in in precisions:
        fit(ONE, Adapted(), precision=saved_in, max_steps=1)
        for loaded_in in precisions:
            ONE.trainer(precision=loaded_in).validate(Adapted(), loader(), "adapter.ckpt", verbose=False)
            with pytest.raises(CheckpointError, match="'first' has other values"):
                ONE.trainer(precision=loaded_in).validate(Adapted(seed=1), loader(), "adapter.ckpt")
    with pytest.raises(CheckpointError, match="is float16, which cannot be compared with the bfloat16"):
        ONE.trainer(precision="16-true").validate(Adapted(), loader(), "adapter.ckpt")


def test_another_base_or_other_layers_are_refused_before_anything_is_loaded():
    fit(ONE, Adapted())
    with pytest.raises(CheckpointError, match=r"adapter.ckpt leaves out.*'first' has other values"):
        Adapted.load_from_checkpoint("adapter.ckpt", seed=1, strict=False)
    with pytest.raises(CheckpointError, match=r"Not in the checkpoint: \['blocks.3.weight'"):
        Normalised.load_from_checkpoint("adapter.ckpt")
    module = with_changed_weight()
    with pytest.raises(CheckpointError, match="another base"):
        fit(ONE, module, ckpt_path="adapter.ckpt")
    assert_close(module.state_dict(), with_changed_weight().state_dict(), tolerance=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Adapted.load_from_checkpoint("adapter.ckpt", strict=False)


@pytest.mark.parametrize("out", ["out.ckpt", "out.safetensors"])
def test_an_export_keeps_the_fingerprints(out, capsys):
    fit(ONE, Adapted(), callbacks=[EMA(0.5)])
    with pytest.warns(UserWarning, match="leaves out 8 frozen"):
        L.export_checkpoint("adapter.ckpt", out, ema=True)
    averaged = Adapted.load_from_checkpoint("adapter.ckpt", ema=True)
    assert_close(Adapted.load_from_checkpoint(out).state_dict(), averaged.state_dict(), tolerance=0)
    with pytest.raises(CheckpointError, match="another base"):
        Adapted.load_from_checkpoint(out, seed=1)
    main(["inspect", out])
    assert "266 values in 8 frozen tensors" in capsys.readouterr().out


def use_fabric(strategy, devices):
    def set_up(module):
        fabric = L.Fabric(accelerator="cpu", strategy=strategy, devices=devices, save_frozen_weights=False)
        fabric.launch()
        model, optimizer = fabric.setup(module, module.configure_optimizers())
        return fabric, {"model": model, "optimizer": optimizer, "teacher": fabric.setup(Adapted(5).freeze())}

    fabric, state = set_up(Adapted(seed=1))
    torch.save(Adapted().state_dict(), base := f"base-{fabric.global_rank}.pt")
    fabric.barrier()
    fabric.load_raw("base-0.pt", state["model"])
    fabric.backward(state["model"](torch.ones(2, 7)).sum())
    state["optimizer"].step()
    fabric.save("fabric.ckpt", state)
    expected = state["model"](torch.ones(2, 7)).detach()
    fabric.teardown()
    Path(base).unlink()

    fabric, state = set_up(Adapted())
    fabric.load("fabric.ckpt", state)
    assert_close(state["model"](torch.ones(2, 7)), expected, tolerance=0)
    with pytest.raises(CheckpointError, match="another base"):
        fabric.load("fabric.ckpt", {"teacher": state["model"]})
    with pytest.raises(CheckpointError, match="another base"):
        fabric.load_raw("fabric.ckpt", state["teacher"])
    fabric.teardown()


def test_fabric():
    use_fabric("auto", 1)
    assert left_out("fabric.ckpt").keys() == FROZEN and L.load_checkpoint("fabric.ckpt")["teacher"] == {}
    Adapted.load_from_checkpoint("fabric.ckpt")


def under_tensor_parallel(setup):
    plan = {"blocks.*.0": "colwise_gather_output"}  # 7 rows, which two ranks split unevenly
    strategy = L.strategies.ModelParallelStrategy(tensor_parallel_size=2, plan=plan)
    fit(setup, Adapted(), "split.ckpt", "adapter.ckpt", max_epochs=2, strategy=strategy)
    with pytest.raises(CheckpointError, match=r"'blocks.1.0.weight' has other values \(1 of 8"):
        setup.trainer(strategy=strategy).validate(with_changed_weight(), loader(), ckpt_path="split.ckpt")


@pytest.mark.thorough
def test_a_base_that_tensor_peers_split():
    fit(ONE, Adapted())
    Setup("auto", 2).run(under_tensor_parallel)
    assert left_out("split.ckpt") == left_out()
    fit(ONE, unbroken := Adapted(), max_epochs=2)
    assert_close(Adapted.load_from_checkpoint("split.ckpt").state_dict(), unbroken.state_dict())
