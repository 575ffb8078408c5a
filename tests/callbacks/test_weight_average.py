"""WeightAverage by itself, and where its swap keeps 16-bit weights."""

import copy

import pytest
import torch
from torch import nn

import fulmen as L
from fulmen.callbacks import EMA
from fulmen.callbacks.averages.average import WeightAverage
from fulmen.strategies import OffloadStrategy, Strategy
from fulmen.strategies.comm.mesh import MeshSizes
from fulmen.strategies.engine.layout import Layout, Split
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup
from support.simulated_device import on_simulated_device


def zero_layer():
    layer = nn.Linear(4, 2)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def add_one(layer, optimizer):
    for parameter in layer.parameters():
        parameter.grad = -torch.ones_like(parameter)
    optimizer.step()


def test_two_averages_follow_one_module_with_schedules_of_their_own():
    layer = zero_layer()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    fast, mean = WeightAverage("fast"), WeightAverage("mean")
    for average in (fast, mean):
        average.bind(layer, Strategy())
        average.start([optimizer])
    for step in (1, 2):
        add_one(layer, optimizer)
        assert fast.stepped_networks(optimizer) == [""]
        fast.update("", 0.5)
        mean.update("", 1 / step)
    with fast.swapped_in():
        with mean.swapped_in():
            assert layer.bias.tolist() == [1.5, 1.5]
            with fast.live_weights():
                assert layer.bias.tolist() == [2, 2]
        assert layer.bias.tolist() == [1.25, 1.25]
    assert layer.bias.tolist() == [2, 2]


def state_of(layer):
    average = WeightAverage("saved")
    average.bind(layer, Strategy())
    average.start([torch.optim.SGD(layer.parameters())])
    return average.state_dict()


def test_a_state_may_be_loaded_before_there_is_a_module():
    source, layer, average = nn.Linear(4, 2), zero_layer(), WeightAverage("loaded")
    average.load_state_dict(state_of(source))
    average.bind(layer, Strategy())
    with average.swapped_in():
        assert torch.equal(layer.weight, source.weight)
    assert not layer.weight.any()


class SecondOfTwoTensorRanks(Strategy):
    """Only the layout of such a rank: the weight is split by columns, and the bias is whole."""

    layout = None

    def __init__(self, layer):
        super().__init__()
        self.layout = Layout(MeshSizes(tensor=2), rank=1)
        self.layout.split([layer.weight], Split("tensor", 1))

    def local_parts(self, parameters):
        return [self.layout.state_partition(parameter).local(parameter.detach()) for parameter in parameters]


@pytest.mark.parametrize("loads_first", [False, True])
def test_each_parameter_has_the_partition_that_the_layout_gives_it(loads_first):
    source, layer, average = nn.Linear(4, 2), zero_layer(), WeightAverage("columns")
    if loads_first:
        average.load_state_dict(state_of(source))
    average.bind(layer, SecondOfTwoTensorRanks(layer))
    if not loads_first:
        average.load_state_dict(state_of(source))
    saved = average.state_dict()["parameters"]
    assert (saved["weight"].shape, saved["weight"].offsets) == ((2, 4), (0, 2))
    assert torch.equal(saved["weight"].rows, source.weight[:, 2:])
    assert torch.equal(saved["bias"], source.bias)
    with pytest.raises(ConfigurationError, match="holds one share"):
        copy.deepcopy(average).bind(zero_layer(), Strategy())


def test_an_ema_passes_its_settings_on_and_a_copy_of_it_has_no_module():
    ema = EMA()
    ema.weight_average.bind(zero_layer(), Strategy())
    ema.average_buffers = True
    ema.counts = {"": 7}
    assert (ema.weight_average.average_buffers, ema.state_dict()["counts"]) == (True, {"": 7})
    assert copy.copy(ema).weight_average.module is None
    assert ema.weight_average.module is not None


class Summing(L.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(600, 600)

    def training_step(self, batch, batch_idx):
        return self.layer.weight.sum() + self.layer.bias.sum()

    def validation_step(self, batch, batch_idx):
        self.seen = self.layer.weight.float().sum().item()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def check_a_16_bit_swap(strategy):
    plain, model, ema = Summing(), Summing(), EMA(0.5)
    trainer = Setup("auto", 1).trainer
    trainer(precision="bf16-true").fit(plain, [1, 2])
    trainer(callbacks=[ema], strategy=strategy, precision="bf16-true", val_check_interval=1).fit(model, [1, 2], [1])
    assert torch.equal(model.layer.weight, plain.layer.weight)
    average = ema.state_dict()["parameters"]["layer.weight"]
    assert model.seen == pytest.approx(average.bfloat16().float().sum().item())


def check_a_16_bit_swap_on(device):
    check_a_16_bit_swap(Strategy(device))


def test_16_bit_weights_come_back_from_the_host():
    on_simulated_device(check_a_16_bit_swap_on)


def test_16_bit_weights_that_are_offloaded_to_disk_come_back(tmp_path):
    check_a_16_bit_swap(OffloadStrategy(tmp_path))
