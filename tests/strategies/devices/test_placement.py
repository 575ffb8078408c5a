"""Where the module, the batches and the state live, on a simulated second device."""

import collections
import copy
import dataclasses
import gc

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import TQDMProgressBar
from fulmen.loggers import CSVLogger
from fulmen.strategies import Strategy
from support.models.placement import QUIET, Tied, devices_in, loader, plain_loop
from support.simulated_device import NAME, OnSimulatedDevice, ledger, on_simulated_device


def new_trainer(device, **options):
    return L.Trainer(strategy=Strategy(device=device), gradient_clip_val=0.5, **{**QUIET, **options})


def keeps_accounts(device):
    values = torch.arange(6.0).to(device, non_blocking=True)
    view = values[:2]
    assert (ledger.resident_bytes, ledger.uploads, ledger.host_reads) == (24, [((6,), True)], 0)
    assert (values.sum().item(), view.tolist(), bool(values[1])) == (15, [0, 1], True)
    assert ledger.host_reads == 3
    with pytest.raises(RuntimeError, match="two devices"):
        values + torch.ones(6)
    assert torch.tensor([1, 2], device=device).add(torch.arange(2, device=device)).tolist() == [1, 3]
    del values, view
    gc.collect()
    assert ledger.resident_bytes == 0 < 24 <= ledger.peak_bytes


def fit_places_the_module_and_brings_it_back(device):
    model, trainer = Tied(), new_trainer(device, max_epochs=2)
    parameters = list(model.parameters())
    trainer.fit(model, loader(), loader())
    assert model.seen == {NAME}
    assert model.device.type == "cpu"
    assert devices_in([model.state_dict(), trainer.optimizers[0].state_dict()]) == {"cpu"}
    assert devices_in([parameter.grad for parameter in parameters]) <= {"cpu"}
    assert devices_in([dict(trainer.callback_metrics), dict(trainer.logged_metrics)]) == {"cpu"}
    assert model.head.weight is model.embedding.weight
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(model.state_dict(), plain_loop(4, 2)[0].state_dict())
    gc.collect()
    assert ledger.resident_bytes == 0 < ledger.peak_bytes


def evaluation_gives_results_on_the_cpu(device):
    model, trainer, reference = Tied(), new_trainer(device, max_epochs=1), Tied().eval()
    [metrics] = trainer.validate(model, loader(), verbose=False)
    predictions = trainer.predict(model, loader())
    assert model.seen == {NAME}
    assert metrics["val_loss"] == pytest.approx(reference.loss(loader().dataset[:]).item())
    torch.testing.assert_close(predictions, [{"logits": reference(tokens)} for tokens, _ in loader()])
    trainer.fit(model, loader())
    torch.testing.assert_close(model.state_dict(), plain_loop(4, 1)[0].state_dict())


def a_checkpoint_is_on_the_cpu_and_resumes_on_the_device(device):
    saver = L.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    new_trainer(device, max_steps=3, callbacks=saver, enable_checkpointing=True).fit(Tied(), loader())
    checkpoint = torch.load("saved/step=3.ckpt", weights_only=True)
    assert devices_in(checkpoint) == {"cpu"}
    weights = checkpoint["state_dict"]
    assert weights["head.weight"].data_ptr() == weights["embedding.weight"].data_ptr()
    model = Tied()
    new_trainer(device, max_epochs=2).fit(model, loader(), ckpt_path="saved/step=3.ckpt")
    assert model.seen == {NAME}
    torch.testing.assert_close(model.state_dict(), plain_loop(4, 2)[0].state_dict())


Pair = collections.namedtuple("Pair", "tensor text")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor
    inner: list


class Graph:
    """Like many libraries' batches: its `to` takes a device alone, and works in place."""

    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        self.tensor = self.tensor.to(device)


def nested_batches_arrive_without_blocking(device):
    def tensor():
        return torch.ones(11)

    batch = {
        "list": [tensor(), "text", None, 3, [tensor()]],
        "tuple": (tensor(), b"bytes"),
        "pair": Pair(tensor(), "text"),
        "record": Record(tensor(), [{"deep": tensor()}]),
        "ordered": collections.OrderedDict(tensor=tensor()),
        "packed": pack_sequence([torch.ones(3), torch.ones(2)]),
        "graph": Graph(torch.ones(2)),
    }
    received = []

    class Receiver(Tied):
        def training_step(self, batch, batch_idx):
            received.append(copy.copy(batch))

    new_trainer(device, max_steps=1).fit(Receiver(), DataLoader([batch], batch_size=None, collate_fn=lambda x: x))
    [moved] = received
    assert {key: type(value) for key, value in moved.items()} == {key: type(value) for key, value in batch.items()}
    plain = [moved[key] for key in ("list", "tuple", "pair", "ordered")]
    assert devices_in([plain, vars(moved["record"]), moved["packed"].data, moved["graph"].tensor]) == {NAME}
    assert moved["packed"].batch_sizes.is_cpu
    assert (moved["list"][1:4], moved["tuple"][1], moved["pair"].text) == (["text", None, 3], b"bytes", "text")
    assert [non_blocking for shape, non_blocking in ledger.uploads if shape == (11,)] == [True] * 7
    assert devices_in([batch["list"], vars(batch["record"])]) == {"cpu"}


@pytest.mark.parametrize(
    "check",
    [
        keeps_accounts,
        fit_places_the_module_and_brings_it_back,
        evaluation_gives_results_on_the_cpu,
        a_checkpoint_is_on_the_cpu_and_resumes_on_the_device,
        nested_batches_arrive_without_blocking,
    ],
)
def test_on_a_second_device(check):
    on_simulated_device(check)


class Waits(L.Callback):
    """The steps during which the host waited for the device: for a read, or for a copy that blocks."""

    def __init__(self):
        self.steps, self.count = set(), None

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        count = ledger.host_reads + sum(not non_blocking for _, non_blocking in ledger.uploads)
        if self.count not in (None, count):
            self.steps.add(batch_idx)  # counted from 1, this is the step that has just ended
        self.count = count


class Redraws(TQDMProgressBar):
    def __init__(self):
        super().__init__()
        self.steps = set()

    def get_metrics(self, trainer, pl_module):
        self.steps.add(trainer.progress.batches_done)
        return super().get_metrics(trainer, pl_module)


def count_waits(device, accumulate):
    waits, bar = Waits(), Redraws()
    trainer = L.Trainer(
        strategy=Strategy(device=device),
        max_epochs=1,
        gradient_clip_val=0.5,
        accumulate_grad_batches=accumulate,
        logger=CSVLogger("logs"),
        callbacks=[waits, bar],
    )
    trainer.fit(Tied(), loader(140))
    return waits.steps, bar.steps, {name: float(value) for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize(("accumulate", "logging_steps"), [(1, {50, 100}), (2, {100})])
def test_a_step_that_writes_no_log_does_not_wait_for_the_device(accumulate, logging_steps):
    waited, redrawn, metrics = on_simulated_device(count_waits, accumulate)
    assert logging_steps <= waited <= logging_steps | redrawn
    assert len(redrawn) < 20
    if accumulate == 1:
        losses = plain_loop(140, 1)[1]
        expected = {"loss_epoch": sum(losses) / 140, "weighted_epoch": sum(losses) / 140, "worst": max(losses)}
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def gather_from_the_host(setup):
    strategy = setup.trainer().strategy
    strategy.connect()
    gathered = strategy.all_gather(torch.full((1,), strategy.global_rank, device=[NAME, "cpu"][strategy.global_rank]))
    return gathered.device.type, gathered.tolist()


def test_all_gather_moves_a_tensor_that_one_rank_has_on_the_host():
    assert OnSimulatedDevice("ddp", 2).run(gather_from_the_host) == [(NAME, [[0], [1]])] * 2
