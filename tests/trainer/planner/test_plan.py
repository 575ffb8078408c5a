"""The planner's arithmetic, its advice, and what it does with modules that are hard to run without values."""

import copy
import random
import re
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fulmen as L
from fulmen.callbacks import EMA
from fulmen.cli.main import main
from fulmen.strategies import FSDPStrategy, ShardedStrategy
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup
from support.models.planner import GPT, Convolutions, Net, TakingTurns, TwoOptimizers, Wide
from support.paths import DOCS

trainer = Setup("auto", 1).trainer


def plan(model, batch=None, settings={}, **options):  # noqa: B006
    return trainer(**settings).plan(model, model.batch() if batch is None else batch, verbose=False, **options)


class Stack(Net):
    def __init__(self, layers: int, width: int):
        super().__init__()
        self.shape, self.layers = (layers, width), None

    def configure_model(self):
        count, width = self.shape
        self.layers = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))

    def forward(self, x):
        return self.layers(x)

    def batch(self, size=2):
        return [torch.randn(size, self.shape[1]), torch.zeros(size, dtype=torch.long)]

    def train_dataloader(self):
        return DataLoader([0], collate_fn=lambda _: self.batch())


def test_the_figures_of_the_zero_paper():
    model = Stack(layers=64, width=10_816)
    wide, narrow = (
        plan(model, settings={"precision": precision}, devices=64) for precision in ("32-true", "bf16-true")
    )
    assert model.layers is None
    assert wide.parameters == pytest.approx(7.5e9, rel=0.002)
    rows = [wide["ddp"], narrow["zero1 with masters"], narrow["zero2 with masters"], wide["fsdp"]]
    assert [float(f"{row.model_state / 1e9:.3g}") for row in rows] == [120, 31.4, 16.6, 1.87]
    # Without masters, every part has half the size.
    assert narrow["fsdp"].model_state * 2 == wide["fsdp"].model_state


def test_a_tensor_has_one_owner_however_many_ranks_there_are():
    with torch.device("meta"):
        model = GPT(width=16_384, depth=10, words=128_000)
    result = plan(model, devices=1024, accelerator="cuda")
    assert result.is_traced
    assert result.parameters == pytest.approx(10 * 12 * 16_384**2 + 128_000 * 16_384, rel=1e-3)  # the tie counts once
    embedding = 4 * 128_000 * 16_384
    assert result["zero1"].optimizer == pytest.approx(2 * embedding, rel=1e-3)
    assert result["fsdp"].parameters == pytest.approx(embedding + (4 * result.parameters - embedding) / 1024, rel=1e-3)


@pytest.mark.parametrize("batches", [1, 5])
def test_traffic_is_that_of_the_table_of_strategies(batches):
    result = plan(Stack(8, 64), settings={"accumulate_grad_batches": batches}, devices=4, accelerator="cuda")
    size = 4 * result.parameters
    sent = {name: row.traffic / (size * 3 / 4) for name, row in result.strategies.items()}
    # The first layer's input needs no gradient, but its block is gathered all the same.
    fsdp = (3 - 1 / 8) * batches  # The last of the 8 blocks stays gathered for its backward pass.
    expected = {"single_device": 0, "ddp": 2, "zero1": 2, "zero2": 1 + batches, "fsdp": fsdp}
    assert {name: sent[name] for name in expected} == expected
    if batches == 1:
        assert result["offload to disk"].offload_traffic == (6 + 4) * size
    assert (result["offload to disk"].disk, result["offload"].disk) == (4 * size, 0)
    assert (result["zero2_offload"].optimizer, result["fsdp_offload"].model_state) == (0, 0)
    assert result["fsdp_offload"].host >= 4 * size / 4


@pytest.mark.parametrize("layout", [{"device_mesh": (2, 2)}, {"sharding_strategy": "HYBRID_SHARD"}], ids=str)
def test_hybrid_sharding_divides_by_the_shards_alone(layout):
    planning_trainer = Setup(FSDPStrategy(**layout), 2).trainer(num_nodes=2)
    result = planning_trainer.plan(Stack(8, 64), verbose=False)
    assert (result.current, result.devices, result["fsdp"].model_state) == ("fsdp", 4, 16 * result.parameters / 2)


def test_averages_cover_what_is_trained_in_their_sub_networks():
    model = Wide()
    model.layers[0].requires_grad_(False)
    layer, averages = 4 * 257 * 256, [EMA(), EMA(modules=[model.layers[1]], device="cpu", name="host")]
    result = plan(model, settings={"callbacks": averages, "precision": "bf16-true"}, devices=4, accelerator="cuda")
    assert (result["ddp"].ema, result["ddp"].host, result["zero2"].ema) == (7 * layer, layer, 7 * layer / 4)
    assert (result["ddp"].parameters, result["ddp"].gradients) == (8 * layer / 2, 7 * layer / 2)


def test_it_names_the_cheapest_strategy_that_fits():
    model = Stack(32, 256)
    rows = plan(model, devices=8, accelerator="cuda")
    for name in ("ddp", "zero2", "fsdp", "fsdp_offload"):
        result = plan(model, devices=8, accelerator="cuda", budget=rows[name].peak, headroom=0)
        assert result.best == name
        assert f"strategy={name!r}" in str(result)
    # With much accumulation, stage 1 sends less than stage 2.
    settings, budget = {"accumulate_grad_batches": 8}, rows["ddp"].peak - 1
    assert plan(model, settings=settings, devices=8, accelerator="cuda", budget=budget, headroom=0).best == "zero1"
    settings = {"precision": "bf16-true", "strategy": ShardedStrategy(master_weights=True)}
    assert "ShardedStrategy(master_weights=True)" in plan(model, settings=settings, devices=8, budget="1GB").advice


def test_under_mixed_precision_fsdp_is_planned_without_16_bit_weights_whatever_the_trainers_strategy():
    model, mixed = Stack(16, 512), {"precision": "bf16-mixed"}
    batch, copies, options = model.batch(256), 2 * 16 * 512**2, {"devices": 64, "accelerator": "cuda"}
    result = plan(model, batch, mixed, **options)
    assert result["fsdp"] == plan(model, batch, {**mixed, "strategy": "fsdp"}, **options)["fsdp"]
    assert result["fsdp"].activations < copies < result["ddp"].activations


class UnlikeAgain(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x.repeat(self.calls, 1)).relu()[: len(x)]


def test_checkpointing_that_would_fail_is_not_advised():
    model = Wide()
    model.layers = nn.Sequential(*(UnlikeAgain(256, 256) for _ in range(3)))
    result = plan(model, budget="1MB")
    assert (result.is_traced, result.best) == (True, None)
    assert "checkpointing" not in result.advice
    assert "Activation checkpointing is not advised" in str(result)


class Stateful(Convolutions):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.seen, self.lock, self.total = [], threading.Lock(), torch.zeros(())
        self.blocks[0].register_forward_hook(lambda layer, inputs, output: self.seen.append(output.shape))

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.total += random.random() + torch.rand(())
        batch[0].mul_(2)
        self.eval()
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)]


def test_nothing_is_changed(capsys):
    model, planning_trainer = Stateful(), trainer(precision="bf16-mixed", callbacks=[EMA()])
    batch, parameters = model.batch(), list(model.parameters())

    def state():
        return copy.deepcopy([model.state_dict(), model.total, batch, torch.get_rng_state(), random.getstate()[1]])

    before, attributes, trainers = state(), dict(vars(model)), dict(vars(planning_trainer))
    result = planning_trainer.plan(model, batch)
    assert result.is_traced
    assert capsys.readouterr().out == f"{result}\n"
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(
        parameter is old and parameter.grad is None
        for parameter, old in zip(model.parameters(), parameters, strict=True)
    )
    assert (vars(model), vars(planning_trainer), model.seen, model.training) == (attributes, trainers, [], True)
    assert (planning_trainer.global_step, planning_trainer.callback_metrics, list(Path().iterdir())) == (0, {}, [])


class WithStep(Wide):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return self.extra(self, logits, batch[1], F.cross_entropy(logits, batch[1]))


def reads_values(module, logits, labels, loss):
    assert torch.isfinite(loss)
    if loss.isnan():
        return None
    module.history = [loss.item(), f"{loss:.2f}", logits.argmax(1).tolist(), logits.detach().numpy().mean()]
    module.log_dict({"loss": loss, "right": (logits.argmax(1) == labels).sum().item()})
    return {"loss": loss + logits[logits > 0].sum(), "num_items": (labels >= 0).sum()}


def test_a_step_may_read_values():
    result = plan(WithStep(reads_values))
    assert result["single_device"].activations == pytest.approx(plan(Wide())["single_device"].activations, rel=0.1)
    assert re.search(r"guessed, at test_plan.py:\d+.*\n.*A mask at test_plan.py", str(result))


def test_what_follows_from_the_batch_is_exact():
    def by_labels(module, logits, labels, loss):
        return loss + logits[labels > 0].repeat(int(labels.max()), 1).square().sum()

    result = plan(WithStep(by_labels), [torch.randn(8, 256), torch.tensor([0, 0, 0, 0, 0, 0, 200, 255])])
    rows = 2 * 255 * 256 * 4
    assert result.notes == []
    assert 2 * rows < result["single_device"].activations < 5 * rows


def uses_outsider(outsider, module, logits, labels, loss):
    return loss + outsider().sum()


def test_a_step_that_cannot_be_traced_gives_the_model_state():
    outsider, known = nn.Parameter(torch.ones(3)), plan(Wide(), devices=2)
    for extra in (lambda module, logits, labels, loss: logits.unique().sum(), partial(uses_outsider, lambda: outsider)):
        result = plan(WithStep(extra), devices=2, budget="1GB")
        assert not result.is_traced
        assert re.search(r"Activations are not counted: .* at test_plan.py:\d+", str(result))
        assert "Activations come on top" in result.advice
        for name in ("ddp", "zero2", "fsdp"):
            assert (result[name].model_state, result[name].traffic) == (known[name].model_state, known[name].traffic)
    assert outsider.grad is None
    assert "there is no batch" in str(trainer().plan(Wide(), verbose=False))


def test_steps_that_take_turns_are_all_counted():
    result, layer = plan(TakingTurns()), 4 * 257 * 256
    assert (result["single_device"].optimizer, result["single_device"].gradients) == (2 * 8 * layer, 6 * layer)
    assert result.notes == []
    one_alone = TakingTurns()
    one_alone.forward = one_alone.layers[:2].forward
    assert f"{6 * 257 * 256:,} parameters got no gradient" in str(plan(one_alone))


class ExpectsWeights(Stack):
    def configure_model(self):
        super().configure_model()
        self.layers.to("cpu").load_state_dict({f"{at}.weight": torch.eye(8) for at in range(2)})
        first = self.layers[0].weight
        first.data, first.is_frozen = torch.ones(8, 8, device=first.device), True
        self.logger.log_hyperparams({"width": 8})

    def configure_optimizers(self):
        return torch.optim.Adam(parameter for parameter in self.parameters() if not hasattr(parameter, "is_frozen"))


def test_hooks_may_treat_the_weights_and_the_logger_as_real():
    result = plan(ExpectsWeights(2, 8), settings={"logger": L.loggers.CSVLogger(".")})
    assert (result.is_traced, result["single_device"].optimizer) == (True, 2 * 4 * 8 * 8)
    assert list(Path().iterdir()) == []


class SharedOut(L.DataModule):
    def __init__(self, needs_group=False):
        super().__init__()
        self.needs_group, self.sizes = needs_group, []

    def setup(self, stage):
        self.sizes.append(64 // self.trainer.world_size)

    def train_dataloader(self):
        rows = TensorDataset(*Stack(1, 8).batch(64))
        sampler = DistributedSampler(rows) if self.needs_group and self.trainer.world_size > 1 else None
        return DataLoader(rows, self.sizes[0], sampler=sampler)


def test_hooks_see_the_planned_number_of_ranks():
    model, data = Stack(2, 8), SharedOut()
    assert plan(model, data, devices=4).strategies == plan(model, model.batch(16), devices=4).strategies
    assert (data.sizes, data.trainer) == ([], None)
    result = plan(model, SharedOut(needs_group=True), devices=4)
    assert result.is_traced
    assert "needs a process group, so it was run as for one" in str(result)


def test_the_batch_may_be_several_loaders():
    model = Stack(2, 8)
    loaders = [DataLoader(tensor, batch_size=2) for tensor in model.batch(4)]
    assert plan(model, loaders).strategies == plan(model).strategies


def test_compiled_modules_loaders_and_manual_optimization():
    model = Wide()
    expected = plan(model).strategies
    model.layers[0].compile()
    model.layers[1] = torch.compile(model.layers[1])
    assert plan(torch.compile(model), DataLoader([0], collate_fn=lambda _: model.batch())).strategies == expected
    assert plan(TwoOptimizers())["single_device"].gradients == expected["single_device"].gradients / 2


def test_strategies_that_would_refuse_the_optimizer_are_left_out():
    model = Wide()
    model.configure_optimizers = partial(lambda module: torch.optim.LBFGS(module.parameters()), model)
    result = plan(model, devices=2)
    assert list(result.strategies) == ["single_device", "ddp", "offload", "offload to disk"]
    assert "LBFGS looks at all parameters" in str(result)


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 0},
        {"devices": 1025},
        {"budget": 80},
        {"headroom": 0.2},
        {"headroom": "2GB", "budget": "1GB"},
        {"budget": "80 gigs"},
        {"accelerator": "tpu"},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(ConfigurationError, match=f"{next(iter(options))}="):
        plan(Wide(), **options)


@pytest.mark.parametrize("batch", [TensorDataset(torch.ones(2)), iter([])], ids=["dataset", "iterator"])
def test_what_is_neither_a_batch_nor_a_loader(batch):
    with pytest.raises(ConfigurationError, match="Give one batch, or a DataLoader"):
        plan(Wide(), batch)


@pytest.mark.parametrize("is_real", [True, False], ids=["cpu", "cuda"])
def test_running_out_of_memory_points_to_the_planner(is_real, caplog):
    def fail(module, logits, labels, loss):
        if not is_real:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return torch.empty(2**60, dtype=torch.uint8)

    model = WithStep(fail)
    with pytest.raises(RuntimeError, match=r"allocate|CUDA out") as caught:
        trainer().fit(model, [model.batch()])
    assert type(caught.value) is (RuntimeError if is_real else torch.OutOfMemoryError)
    assert "trainer.plan(" in "".join(getattr(caught.value, "__notes__", [])) + caplog.text
    with pytest.raises(RuntimeError) as caught:
        trainer().fit(WithStep(lambda module, logits, labels, loss: logits.view(7)), [model.batch()])
    assert not hasattr(caught.value, "__notes__")


class BuiltAtOnce(Stack):
    def __init__(self, layers: int, width: int):
        super().__init__(layers, width)
        super().configure_model()

    def configure_model(self):
        pass


def test_the_command_plans_a_run_that_this_machine_cannot_hold(capsys):
    pytest.importorskip("jsonargparse")
    Path("run.yaml").write_text(
        "model: {class_path: test_plan.BuiltAtOnce, init_args: {layers: 16, width: 65536}}\n"
        "trainer: {accelerator: gpu, devices: 8, num_nodes: 32, strategy: fsdp, precision: bf16-mixed}\n"
    )
    main(["plan", "--config", "run.yaml", "--budget", "300GB"])
    printed = capsys.readouterr().out
    assert f"{16 * 65536**2:,} parameters" in printed
    assert "devices=256 (cuda), precision=bf16-mixed" in printed
    assert re.search(r"^fsdp \* +1.0 GiB +1.0 GiB +2.0 GiB", printed, re.MULTILINE)
    assert "fits in 279 GiB is strategy='fsdp'" in printed
    main(["plan", "--config", "run.yaml", "--devices", "128"])
    assert re.search(r"^fsdp \* +2.0 GiB", capsys.readouterr().out, re.MULTILINE)
    assert [path.name for path in Path().iterdir()] == ["run.yaml"]
    Path("misplaced.yaml").write_text(
        "model: {class_path: test_plan.Stack, init_args: {layers: 2, width: 4}}\ndevices: 2"
    )
    with pytest.raises(SystemExit):
        main(["fit", "--config", "misplaced.yaml"])
    assert "devices" in capsys.readouterr().err


def test_the_manual(capsys):
    page = (DOCS / "planner.md").read_text("utf-8")
    blocks = re.findall(r"^```(python|text)\n(.*?)^```", page, flags=re.DOTALL | re.MULTILINE)
    names = {"MyModule": Wide, "train_loader": [Wide().batch()]}
    for kind, text in blocks:
        if kind == "python":
            exec(text, names)
        else:
            assert text.split()[:20] == capsys.readouterr().out.split()[:20]  # the rest depends on the kernels
    assert names["plan"].best == "fsdp"
