"""Where an EMA is kept, and that swapping it in loses no bit and makes no second copy."""

import pytest
import torch
from torch import nn
from torch.profiler import profile

import fulmen as L
from fulmen.callbacks import EMA
from fulmen.strategies import Strategy
from support.gpus import needs_cuda
from support.matrix import assert_close
from support.models.ema import Net, assert_equal, averages, ones, samples, trainer
from support.simulated_device import ledger, on_simulated_device


class Wide(L.Module):
    def __init__(self, rows):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, 1024))

    def training_step(self, batch, batch_idx):
        return self.weight.sum()

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_swap_into_16_bits_loses_no_bit_of_either(dtype):
    model, ema = Wide(128), EMA()
    trainer(callbacks=[ema], precision="bf16-true" if dtype == torch.bfloat16 else "16-true").fit(model, ones(1))
    assert (model.weight.dtype, averages(ema)["weight"].dtype) == (dtype, torch.float32)
    # Every 16-bit pattern as a weight; exact ties, and any patterns, as averages.
    live = torch.arange(2**17).to(torch.int16).view(128, 1024)
    bits = torch.cat([torch.arange(2**16) << 16 | 2**15, torch.randint(2**32, (2**16,))]).int().view(128, 1024)
    model.weight.data.view(torch.int16).copy_(live)
    ema.load_state_dict(ema.state_dict() | {"parameters": {"weight": bits.view(torch.float32)}})
    with ema.averaged():
        assert_equal(model.weight.data, bits.view(torch.float32).to(dtype))
    assert_equal(model.weight.data.view(torch.int16), live)
    assert_equal(averages(ema)["weight"].view(torch.int32), bits)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_swap_allocates_no_second_copy(precision):
    model, ema = Wide(4096), EMA(0.5)
    trainer(callbacks=[ema], precision=precision).fit(model, ones(1))
    swap = ema.averaged()
    with profile(profile_memory=True) as recorded:
        swap.__enter__()
    swap.__exit__(None, None, None)
    changes = [event.self_cpu_memory_usage for event in recorded.events()]
    assert sum(changes) < model.weight.nbytes / 20
    assert 0 < max(changes) <= model.weight.nbytes / 3


def train_with_the_average_on_the_host(device, precision):
    results = []
    for place in (None, "cpu"):
        model, ema, held = Net(), EMA(0.5, device=place), set()
        model.on_train_end = lambda ema=ema, held=held: held.update(
            average.device.type for average in averages(ema).values()
        )
        run = trainer(callbacks=[ema], strategy=Strategy(device), precision=precision, val_check_interval=2)
        run.fit(model, samples(4), samples(1))
        assert held == {place or torch.device(device).type}
        assert {average.device.type for average in averages(ema).values()} == {"cpu"}
        results.append([averages(ema), [tensor.cpu() for tensor in model.seen]])
        assert_equal(model.state_dict(), plain_run(device, precision))
    assert_close(*results)
    return ledger.peak_bytes


def plain_run(device, precision):
    model = Net()
    trainer(strategy=Strategy(device), precision=precision).fit(model, samples(4))
    return model.state_dict()


def test_the_average_on_the_host_of_a_simulated_device():
    assert on_simulated_device(train_with_the_average_on_the_host, "32-true") > 0


@needs_cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_the_average_on_cuda_and_on_its_host(precision):
    train_with_the_average_on_the_host("cuda:0", precision)
