"""Offload from a device: a simulated one, and a GPU where there is one."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies import OffloadStrategy, Strategy
from fulmen.strategies.offloading import bulk
from fulmen.strategies.offloading.copier import DeviceCopier
from support.gpus import needs_cuda, needs_two_gpus
from support.matrix import Setup, assert_close
from support.simulated_device import ledger, on_simulated_device

ONE = Setup("auto", 1)
WIDTH, DEPTH = 64, 10
BLOCK_BYTES = 2 * (WIDTH + 1) * WIDTH * 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Deep(L.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.places = nn.Sequential(*(Block() for _ in range(DEPTH))), set()
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("target", torch.ones(WIDTH))

    def training_step(self, batch, batch_idx):
        self.places |= {tensor.device.type for tensor in (batch, self.target, *self.parameters())}
        return (self.blocks(batch) * self.scale - self.target).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return Watched(self.parameters(), self.places, lr=0.01, momentum=0.9, weight_decay=0.1)


class Watched(torch.optim.SGD):
    def __init__(self, parameters, places, **options):
        super().__init__(parameters, **options)
        self.places = places

    def step(self, closure=None):
        self.places.add(f"stepped on {self.param_groups[0]['params'][-1].device.type}")
        super().step(closure)


def fit(strategy, batch_size=1, ckpt_path=None, **options):
    module, ema = Deep(), L.callbacks.EMA(0.5)
    data = DataLoader(torch.randn(2 * batch_size, WIDTH, generator=torch.Generator().manual_seed(0)), batch_size)
    trainer = ONE.trainer(
        strategy=strategy, gradient_clip_val=1.0, accumulate_grad_batches=2, callbacks=[ema], **options
    )
    trainer.fit(module, data, data, ckpt_path=ckpt_path)
    trainer.save_checkpoint("saved.ckpt")
    saved = L.load_checkpoint("saved.ckpt")
    kept = [saved["optimizer_states"][0]["state"], saved["callbacks"]["EMA[ema]"]["parameters"]]
    return module.places, [module.state_dict(), trainer.callback_metrics["loss"].cpu(), *kept]


def fit_and_resume(device, options, batch_size=1):
    fit(OffloadStrategy(device=device, **options), batch_size)
    places, result = fit(OffloadStrategy(device=device, **options), batch_size, "saved.ckpt", max_epochs=2)
    return places, result, ledger.peak_bytes, ledger.resident_bytes


def peak_in_memory(device):
    fit(Strategy(device=device))
    return ledger.peak_bytes


@pytest.mark.parametrize("to", ["cpu", "store"])
def test_a_few_blocks_are_on_the_device_and_the_optimizer_is_not(to):
    places, result, peak, left = on_simulated_device(fit_and_resume, {"to": to})
    assert places == {"simulated", "stepped on cpu"}
    assert_close(result, fit("auto", max_epochs=2)[1])
    assert 2 * BLOCK_BYTES < peak < 5 * BLOCK_BYTES
    assert left < BLOCK_BYTES / 10


def test_without_offload_everything_is_on_the_device():
    assert on_simulated_device(peak_in_memory) > 4 * DEPTH * BLOCK_BYTES


def peaks_of_a_large_batch(device, ways):
    results = []
    for options in ways:
        ledger.peak_bytes, module = 0, Deep()
        data = DataLoader(torch.linspace(-1, 1, 256 * WIDTH).view(256, WIDTH), 256)
        ONE.trainer(strategy=OffloadStrategy("store", device=device, **options)).fit(module, data)
        results.append((ledger.peak_bytes, module.state_dict()))
    return results


def test_activations_leave_the_device_or_are_recomputed():
    ways = [{}, {"offload_activations": True}, {"activation_checkpointing_policy": "auto"}]
    ways.append({"offload_activations": True, "micro_batches": 2})
    peaks, weights = zip(*on_simulated_device(peaks_of_a_large_batch, ways), strict=True)
    assert_close(weights[1:], weights[:1] * 3)
    assert max(peaks[1], peaks[3]) < 0.5 * peaks[0], peaks
    assert peaks[2] < 0.75 * peaks[0], peaks


class Sharp(torch.optim.Optimizer):
    """As SAM and Lookahead: it calls its closure twice, assigns to `data`, wraps Adam and has copies of its own."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, lr=0.01, eps=0.1)
        super().__init__(self.inner.param_groups, {})
        self.slow = {parameter: parameter.detach().clone() for parameter in self.param_groups[0]["params"]}

    def step(self, closure=None):
        closure()
        for parameter in self.slow:
            parameter.data = parameter.data + 0.5 * parameter.grad
        loss = closure()
        self.inner.step()
        for parameter, slow in self.slow.items():
            parameter.data = slow.lerp_(parameter.data, 0.5).clone()
        return loss

    def state_dict(self):
        return self.inner.state_dict()


class Unusual(Deep):
    def __init__(self):
        super().__init__()
        self.blocks, self.scale, self.automatic_optimization = self.blocks[:2], None, False

    def training_step(self, batch, batch_idx):
        def closure():
            sharp.zero_grad()
            other.zero_grad()
            self.manual_backward(loss := (self.blocks(batch) - self.shift).square().mean())
            return loss

        sharp, other = self.optimizers()
        sharp.step(closure=closure)
        other.step()

    def configure_optimizers(self):
        self.shift = torch.ones(WIDTH, device=self.target.device, requires_grad=True)  # it is not offloaded
        return Sharp(self.parameters()), torch.optim.Adam([self.shift])


def fit_unusual(device):
    results = []
    for strategy in ("auto", OffloadStrategy("store"), OffloadStrategy(device=device)):
        module = Unusual()
        ONE.trainer(strategy=strategy).fit(module, DataLoader(torch.ones(2, WIDTH)))
        moments = [state["exp_avg"] for state in module.trainer.optimizers[0].state_dict()["state"].values()]
        results.append([module.state_dict(), *(torch.tensor(tensor.tolist()) for tensor in (module.shift, *moments))])
    return results


def test_unusual_optimizers_step_on_the_host_as_they_do_in_memory():
    expected, *results = on_simulated_device(fit_unusual)
    assert_close(results, [expected] * 2)


def uploads_before_each_block(device):
    module, counts = Deep(), []
    for block in module.blocks:
        block.register_forward_pre_hook(lambda *_: counts.append(len(ledger.uploads)))
    module.on_train_batch_start = lambda *_: ledger.uploads.clear()
    ONE.trainer(strategy=OffloadStrategy(device=device)).fit(module, DataLoader(torch.ones(2, WIDTH)))
    return counts[DEPTH:]


def test_the_next_block_is_fetched_while_this_one_computes():
    counts = on_simulated_device(uploads_before_each_block)
    assert all(count >= 4 * (index + 1) for index, count in enumerate(counts) if index), counts


class Overwrites(Deep):
    def training_step(self, batch, batch_idx):
        loss = (hidden := self.blocks[0](batch)).square().mean()
        hidden.detach().zero_()
        return loss

    def backward(self, loss):
        """On this device an exception in a backward pass aborts the process, so it unpacks what that would."""
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            _ = loss.grad_fn.next_functions[0][0]._saved_self


def overwrite_a_saved_tensor(device):
    strategy = OffloadStrategy(device=device, offload_activations=True)
    ONE.trainer(strategy=strategy).fit(Overwrites(), DataLoader(torch.ones(32, WIDTH), 32))
    races, ledger.races = ledger.races, []
    return len(races)


def test_a_write_that_races_with_the_copy_of_a_saved_tensor_is_an_error():
    assert on_simulated_device(overwrite_a_saved_tensor) == 1


def copy_in_buckets(device):
    bulk.BUCKET_BYTES = 400
    image = torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    values = [torch.randn(50), image, torch.randn(3).bfloat16(), torch.randn(()), torch.randn(200), torch.empty(0, 2)]
    targets = [torch.empty_like(value, device=device) for value in values]
    bulk.start_upload(values, targets)
    copies = bulk.start_download(targets)
    assert not ledger.waits
    torch.get_device_module(device).synchronize()
    torch.testing.assert_close(copies, values, rtol=0, atol=0, check_stride=True)
    return ledger.copies


def test_many_tensors_travel_in_few_pinned_copies():
    assert sorted(on_simulated_device(copy_in_buckets)) == sorted([(size, True) for size in (300, 6, 800, 0)] * 2)


@needs_cuda
@pytest.mark.parametrize("to", ["cpu", "store"])
@pytest.mark.parametrize("options", [{}, {"offload_activations": True, "micro_batches": 2}], ids=str)
def test_a_gpu_gives_the_weights_of_the_cpu(to, options):
    places, result, _, _ = fit_and_resume(torch.device("cuda", 0), {"to": to, **options}, 64)
    assert places == {"cuda", "stepped on cpu"}
    assert_close(result, fit("auto", 64, max_epochs=2)[1], tolerance=1e-3)


@needs_cuda
def test_copies_use_pinned_memory_and_wait_for_the_right_work_on_their_own_stream():
    device = torch.device("cuda", 0)
    copier = DeviceCopier(device)
    host = copier.host_buffer(2**26).fill_(1)
    assert host.is_pinned()
    assert copier.stream != torch.cuda.current_stream(device)
    for turn in range(2, 10):
        data = copier.upload(host, device)()
        torch.ones(4096, 4096, device=device).matrix_power(8)  # so that the addition is still queued below
        copier.download(data.add_(1), host)
        del data
        copier.synchronize()
        assert host.min() == host.max() == turn


@needs_cuda
def test_uploads_do_not_pile_up_behind_slow_kernels():
    device = torch.device("cuda", 0)
    copier, slow = DeviceCopier(device), torch.eye(4096, device=device)
    host = copier.host_buffer(2**26)
    slow.matrix_power(8)
    before = torch.cuda.memory_reserved(device)
    for _ in range(64):
        data = copier.upload(host, device)()
        slow.matrix_power(8)
        data.add_(1)
    assert torch.cuda.memory_reserved(device) - before < 16 * len(host)


def fit_on_gpus(setup):
    module = Deep()
    data = DataLoader(torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0)))
    options = {"logger": False, "max_epochs": 1, "gradient_clip_val": 1.0}
    trainer = L.Trainer(accelerator="cuda", devices=2, strategy=setup.strategy, **options)
    trainer.fit(module, data, data)
    return module.state_dict(), "stepped on cuda" in module.places


@needs_two_gpus
@pytest.mark.parametrize("name", ["zero2_offload", "fsdp_offload"])
def test_shares_step_on_the_host_over_nccl(name):
    for weights, stepped_on_the_device in Setup(name, 2).run(fit_on_gpus):
        assert not stepped_on_the_device
        assert_close(weights, fit("auto")[1][0], tolerance=1e-3)
