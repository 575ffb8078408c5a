"""What the planner advises for a budget must run and keep the result. So must the strategy that `fit` then takes."""

import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import fulmen as L
from fulmen.strategies import FSDPStrategy
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup, assert_close, weights
from support.models.planner import GPT, Block, Convolutions, Net, TwoOptimizers, Wide

ONE, TWO = Setup("auto", 1), Setup("auto", 2)


class Deep(Net):
    """With rows of 64 tokens most of its memory is activations, and with rows of 1 most is model state."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        block = lambda: nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Dropout(dropout), nn.Linear(128, 32))  # noqa: E731
        self.blocks = nn.Sequential(*(block() for _ in range(6)))

    def forward(self, x):
        return self.blocks(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def loader(batch_size=12, tokens=64, **options):
    x = torch.arange(48.0 * tokens * 32).sin().view(48, tokens, 32)
    return DataLoader(TensorDataset(x, x.argmax(2)), batch_size, **options)


def plan(trainer, model, batch, **options):
    return trainer.plan(model, batch, verbose=False, **options)


def pasted(option):
    return eval(f"dict({option.arguments})", {"L": L, "torch": torch, "Block": Block})


def trained(setup, data, model=None, ckpt_path=None, **options):
    trainer = setup.trainer(**options)
    trainer.fit(model or Deep(), data, ckpt_path=ckpt_path)
    return trainer


def test_it_leaves_headroom_and_says_how_much():
    model = Wide()
    peak = plan(ONE.trainer(), model, model.batch())["single_device"].peak
    tight = plan(ONE.trainer(), model, model.batch(), budget=peak / 0.95)
    assert (tight.best, tight.headroom) == ("offload to disk", round(tight.budget / 10))
    assert re.search(r"Of 9.0 MiB, a plan may take 8.1 MiB. That leaves 9\d\d KiB \(10%\) of headroom", str(tight))
    for headroom in (0.04, "100KiB"):
        assert plan(ONE.trainer(), model, model.batch(), budget=peak / 0.95, headroom=headroom).best == "single_device"


@pytest.mark.parametrize("batches", [{"accumulate_grad_batches": 2}, {"global_batch_size": 24}], ids=str)
@pytest.mark.parametrize(
    ("budget", "changes"), [("3MiB", [(True, None), (False, 6)]), ("0.95MiB", [(True, 1)])], ids=["each", "both"]
)
def test_pasted_remedies_fit_and_give_the_same_weights(budget, changes, batches):
    result = plan(ONE.trainer(**batches), Deep(), loader(), budget=budget, accelerator="cpu")
    options = [option for option in result.options if not re.search("devices|Offload", option.arguments)]
    assert [("checkpointing" in option.arguments, option.batch_size) for option in options] == changes
    expected = weights(trained(ONE, loader(), **batches))
    for option in options:
        assert f"\n    {option.arguments}" in str(result)
        data, settings = loader(option.batch_size or 12), batches | pasted(option)
        again = plan(ONE.trainer(**settings), Deep(), data, budget=budget)
        assert (again.best, again[again.best].peak) == ("single_device", option.footprint.peak)
        assert_close(weights(trained(ONE, data, **settings)), expected)


def test_more_devices_and_fewer_keep_the_global_batch():
    model = Wide()
    result = plan(ONE.trainer(accumulate_grad_batches=2), model, model.batch(), budget="4MiB", accelerator="cuda")
    *_, more = result.options
    assert (more.arguments, more.batch_size) == ("strategy='fsdp', devices=4, accumulate_grad_batches=1", 4)
    assert plan(ONE.trainer(), model, model.batch(), budget="4MiB", devices=2, accelerator="cuda").best != "fsdp"

    result = plan(TWO.trainer(num_nodes=2), Deep(), loader(tokens=1), budget="200KiB")
    assert result.best == "offload to disk"
    assert result.options[0].arguments.endswith("devices=1, num_nodes=1, accumulate_grad_batches=4")
    alone = trained(ONE, loader(tokens=1), **pasted(result.options[0]))
    assert_close(weights(alone), weights(trained(ONE, loader(48, tokens=1))))


def test_what_cannot_keep_the_global_batch_says_so():
    model = TwoOptimizers()
    advice = plan(ONE.trainer(), model, [torch.randn(4096, 256), torch.zeros(4096).long()], budget="16MiB").advice
    assert re.search(r"batch_size=(\d+). An update then has \1 samples, not 4096", advice)
    assert "accumulate" not in advice


def test_the_arguments_keep_the_settings_of_the_trainers_strategy():
    strategy = FSDPStrategy(auto_wrap_policy={Block}, reduce_dtype=torch.bfloat16, state_dict_type="full")
    trainer, model = TWO.trainer(strategy=strategy, timeout=60), GPT(depth=12)
    peak = plan(trainer, model, model.batch())["fsdp"].peak
    (option,) = plan(trainer, model, model.batch(), budget=peak, headroom=0).options
    again = pasted(option)["strategy"]
    assert (again.auto_wrap_policy, again.reduce_dtype, again.saves_folders) == ({Block}, torch.bfloat16, False)


def test_batchnorm_is_advised_no_batch_that_it_refuses():
    model = Convolutions()
    model.head = nn.Sequential(model.head, nn.BatchNorm1d(10))
    sizes = [option.batch_size for option in plan(ONE.trainer(), model, model.batch(), budget="1.6MiB").options]
    assert 2 in sizes and 1 not in sizes


# memory_budget


@pytest.mark.parametrize(
    ("budget", "tokens", "expected"),
    [
        ("1GB", 64, ("single_device", None)),
        ("3MiB", 64, ("single_device", "auto")),
        ("400KiB", 1, ("offload to disk", None)),
    ],
)
def test_fit_takes_the_fastest_that_fits_and_its_result_stays(budget, tokens, expected):
    def run(**options):
        return trained(ONE, loader(tokens=tokens, shuffle=True), Deep(dropout=0.2), **options)

    trainer = run(memory_budget=budget)
    assert (trainer.strategy.label, trainer.strategy.activation_checkpointing_policy) == expected
    trainer.save_checkpoint("first.ckpt")
    resumed = run(memory_budget=budget, max_epochs=2, ckpt_path="first.ckpt")
    assert resumed.strategy.label == expected[0]
    assert_close(weights(resumed), weights(run(max_epochs=2)), tolerance=0)


def test_fit_refuses_what_nothing_fits_and_what_it_cannot_count():
    with pytest.raises(ConfigurationError, match=r"(?s)No strategy keeps.*batch_size=\d.*accumulate_grad_batches=\d"):
        trained(ONE, loader(), memory_budget="1MiB")
    model = Deep()
    model.forward = lambda x: model.blocks(x).unique()
    with pytest.raises(ConfigurationError, match=r"cannot be kept\. Activations are not counted"):
        trained(ONE, loader(), model, memory_budget="1GB")
    with pytest.raises(ConfigurationError, match="would lose"):
        trained(ONE, iter(loader()), memory_budget="1GB")
    with pytest.raises(ConfigurationError, match="chooses the strategy, but one was given"):
        ONE.trainer(memory_budget="1GB", strategy="offload")
    with pytest.raises(ConfigurationError, match="memory_budget=80 is not valid"):
        ONE.trainer(memory_budget=80)


class Queue(IterableDataset):
    def __init__(self):
        self.waiting = list(loader())

    def __iter__(self):
        while self.waiting:
            yield self.waiting.pop(0)


class QueuedData(L.DataModule):
    def __init__(self):
        super().__init__()
        self.queue = Queue()

    def train_dataloader(self):
        return DataLoader(self.queue, batch_size=None)


def test_planning_takes_no_batch_from_the_fit():
    expected = weights(trained(ONE, loader()))
    for data in (QueuedData(), list(loader())):
        assert_close(weights(trained(ONE, data, memory_budget="1GB")), expected, tolerance=0)


def test_a_stream_that_cannot_be_copied_gets_a_warning():
    data = QueuedData()
    data.queue.source = (batch for batch in ())
    with pytest.warns(UserWarning, match="cannot be copied.*lacks that batch"):
        trained(ONE, data, memory_budget="1GB")


def on_two_ranks(setup):
    found = []
    for budget in ("1GB", "560KiB"):
        trainer = trained(setup, loader(6, tokens=1), memory_budget=budget)
        found.append((trainer.strategy.label, weights(trainer)))
    # Only the second rank's own data needs activation checkpointing.
    data = loader(tokens=64 if trainer.global_rank else 1)
    trainer = trained(setup, data, memory_budget="3MiB", use_distributed_sampler=False)
    with pytest.raises(ConfigurationError, match="No strategy keeps"):
        trained(setup, data, memory_budget="1MiB", use_distributed_sampler=False)
    return found, trainer.strategy.activation_checkpointing_policy


def test_all_ranks_take_one_strategy_that_fits_on_each():
    expected = weights(trained(ONE, loader(tokens=1)))
    for found, policy in TWO.run(on_two_ranks):
        assert [label for label, _ in found] == ["ddp", "fsdp"] and policy == "auto"
        assert_close([result for _, result in found], [expected, expected])
