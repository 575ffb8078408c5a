"""The planner's rows for tensor parallel. test_plan_measured.py compares them with real runs."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.data import DataLoader, TensorDataset

import fulmen as L
from fulmen.strategies import ModelParallelStrategy
from support.matrix import Setup, assert_close, weights
from support.models.planner import MLP_PLAN, Expanding, Net


def plan(strategy, ranks, model=None, **options):
    model = model or Expanding()
    return Setup(strategy, ranks).trainer().plan(model, model.batch(), verbose=False, **options)


@pytest.mark.parametrize("size", [2, 4])
def test_the_split_layers_and_their_activations_fall_with_the_size(size):
    result = plan(ModelParallelStrategy(tensor_parallel_size=size, plan=MLP_PLAN), size)
    whole, split = result["single_device"], result["tensor_parallel"]
    biases, outer, inner = 4 * 4 * 64, 4 * 256 * 64, 4 * 256 * 512
    assert result.current == "tensor_parallel" and f"tensor_parallel_size={size}" in str(result)
    assert split.parameters == split.gradients == split.optimizer == biases + (whole.parameters - biases) / size
    # Each of the 4 blocks keeps one inner tensor, and the backward pass has about two more.
    assert whole.activations - split.activations == pytest.approx(6 * inner * (1 - 1 / size), rel=0.15)
    # Each block sums its output, and all but the first sum the gradient of their input.
    assert split.traffic == 7 * 2 * outer * (size - 1) / size


def test_with_sharding_and_on_other_numbers_of_devices():
    strategy = ModelParallelStrategy(tensor_parallel_size=2, plan=MLP_PLAN)
    result = plan(strategy, 2, devices=8)
    assert result["tensor_parallel_sharded"].parameters == result["tensor_parallel"].parameters / 4
    assert "does not divide" in str(result := plan(strategy, 2, devices=3))
    assert "tensor_parallel" not in result.strategies
    assert "give the Trainer a ModelParallelStrategy" in plan("ddp", 2, budget="100KiB").advice


def test_a_larger_size_is_advised_with_arguments_that_keep_the_global_batch():
    result = plan(ModelParallelStrategy(tensor_parallel_size=2, plan=MLP_PLAN), 4, budget="2.2MiB", accelerator="cpu")
    assert "The smallest is tensor_parallel_sharded, with 2.8 MiB" in result.advice
    option = next(option for option in result.options if "tensor_parallel_size=4" in option.arguments)
    settings = eval(f"dict({option.arguments})", {"L": L})
    assert (settings["strategy"].plan, settings["accumulate_grad_batches"]) == (MLP_PLAN, 2)


def test_with_global_batch_size_a_row_accumulates_over_its_data_ranks():
    strategy, model = ModelParallelStrategy(tensor_parallel_size=2, plan=MLP_PLAN), Expanding()
    given = Setup(strategy, 4).trainer(global_batch_size=1024).plan(model, model.batch(), verbose=False)
    by_hand = Setup(strategy, 4).trainer(accumulate_grad_batches=2).plan(model, model.batch(), verbose=False)
    assert (given.accumulate_grad_batches, given["tensor_parallel"]) == (2, by_hand["tensor_parallel"])
    assert given["fsdp"] == plan(strategy, 4)["fsdp"]


def fit_expanding(setup, arguments, batch_size):
    torch.manual_seed(0)
    model, x = Expanding(), torch.randn(24, 64)
    names = {kind.__name__: kind for kind in (ColwiseParallel, RowwiseParallel, Replicate, Shard)}
    trainer = setup.trainer(**eval(f"dict({arguments})", {"L": L, **names}))
    trainer.fit(model, DataLoader(TensorDataset(x, x.argmax(1)), batch_size))
    return weights(trainer)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("ranks", "planned_on", "row"), [(2, 2, "tensor_parallel"), (2, 4, "tensor_parallel_sharded"), (1, 2, "zero2")]
)
def test_pasted_arguments_train_to_the_same_weights(ranks, planned_on, row):
    styles = {"blocks.*.0": ColwiseParallel(), "blocks.*.2": RowwiseParallel()}
    strategy = ModelParallelStrategy(tensor_parallel_size=1, plan=styles) if ranks > 1 else "auto"
    trainer, batch = Setup(strategy, ranks).trainer(), [torch.randn(8 // ranks, 64), torch.zeros(8 // ranks).long()]
    budget = trainer.plan(Expanding(), batch, devices=planned_on, verbose=False)[row].peak
    result = trainer.plan(Expanding(), batch, budget=budget * 1.1, headroom=0, verbose=False)
    option = [
        option for option in result.options if (f"devices={planned_on}" in option.arguments) == (planned_on > ranks)
    ][-1]
    assert ("ModelParallelStrategy" in option.arguments) == (ranks > 1)
    found, *_ = Setup("auto", planned_on).run(fit_expanding, option.arguments, option.batch_size or 8 // ranks)
    assert_close(found, fit_expanding(Setup("auto", 1), "", 8))


class Llama(Net):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, use_cache=False, **sizes))

    def forward(self, tokens):
        return self.model(tokens).logits

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit_llama(setup, budget):
    tokens = (torch.arange(4 * 128) * 7 % 16).view(4, 128)
    trainer = setup.trainer(global_batch_size=2, memory_budget=budget)
    trainer.fit(Llama(), DataLoader(TensorDataset(tokens, tokens.roll(1, 1))))
    return trainer.strategy.label, weights(trainer)


@pytest.mark.thorough
def test_a_model_with_its_own_plan_gets_rows_and_fit_may_take_them():
    two = Setup("auto", 2)
    tokens = torch.zeros(1, 128, dtype=torch.long)
    result = two.trainer(global_batch_size=2).plan(Llama(), [tokens, tokens], budget="100KiB", verbose=False)
    assert result["tensor_parallel"].peak < 0.7 * result["ddp"].peak
    (label, found), _ = two.run(fit_llama, "1.75MiB")
    assert label == "tensor_parallel"
    assert_close(found, fit_llama(Setup("auto", 1), None)[1])
