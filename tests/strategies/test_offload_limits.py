"""Offload within limits: models that are never in memory, too little room, and a disk that fails."""

import io
import logging
import os
import re
import resource
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_model, save_file, save_model
from torch import nn, optim
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.strategies import OffloadStrategy
from fulmen.strategies.engine import meta_init
from fulmen.strategies.offloading.tensor import Offloaded
from support.matrix import Setup, assert_close
from support.models.offload import ONE, Tied, Twice, disk
from support.proc import from_proc, needs_io_counts
from support.ranks import run_ranks
from support.sharding import Net, compare, loader, samples

# Models that are never in memory


def on_meta(make):
    with torch.device("meta"):
        return make()


def test_a_meta_model_starts_from_the_weights_that_it_gets_in_memory():
    results = []
    for strategy in ("auto", disk()):
        module = on_meta(Tied)
        torch.manual_seed(3)
        ONE.trainer(strategy=strategy).fit(module, loader(ONE))
        assert module.blocks[2].up.weight is module.blocks[0].up.weight
        results.append(module.state_dict())
    assert_close(*results, tolerance=0)


def test_a_model_that_stays_on_disk_can_be_saved_and_used(monkeypatch):
    class Late(Tied):
        def configure_model(self):
            self.head, self.codes = nn.Linear(3, 1), nn.Parameter(torch.arange(3), requires_grad=False)

    monkeypatch.setattr(meta_init, "IN_MEMORY_BYTES", 0)
    module, twin = Late(), Late()
    ONE.trainer(strategy=disk()).fit(module, loader(ONE, 1))
    assert isinstance(module.stem.weight, Offloaded)
    save_model(module, "weights.safetensors")
    twin.configure_model()
    load_model(twin, "weights.safetensors")
    assert_close([twin.state_dict(), twin(samples(2))], [module.state_dict(), module(samples(2))], tolerance=0)


@pytest.mark.parametrize("path", ["start.ckpt", "start.safetensors"])
def test_a_meta_model_is_loaded_from_a_file(path):
    start, reference = Tied(), Tied()
    ONE.trainer(max_steps=1).fit(start, loader(ONE))
    start.trainer.save_checkpoint("start.ckpt")
    save_model(start, "start.safetensors")  # which keeps one name of a tied weight
    reference.load_state_dict(start.state_dict())
    reference.by_hand(samples(6).split(2))
    module = on_meta(Tied)
    ONE.trainer(strategy=disk()).fit(module, loader(ONE), ckpt_path=path, restore="weights")
    assert_close(module.state_dict(), reference.state_dict())


def test_a_safetensors_file_reads_as_the_library_wrote_it_and_a_damaged_one_is_named():
    tensors = {
        "a": torch.randn(3, 2).bfloat16(),
        "b": torch.tensor(7),
        "c": torch.ones(2).bool(),
        "d": torch.ones(0, 2),
    }
    save_file(tensors, "weights.safetensors")
    torch.testing.assert_close(L.load_checkpoint("weights.safetensors")["state_dict"], tensors, rtol=0, atol=0)
    os.truncate("weights.safetensors", os.path.getsize("weights.safetensors") - 1)
    with pytest.raises(RuntimeError, match=r"weights\.safetensors is empty, cut short"):
        L.load_checkpoint("weights.safetensors")


class Large(L.Module):
    """48 MiB of weights: 240 MiB with gradients, Adam's moments and an average."""

    def configure_model(self):
        if not hasattr(self, "net"):
            torch.manual_seed(0)
            self.net = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(48)))

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - 1).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return optim.AdamW(self.parameters())


def fit_large(strategy, ckpt_path=None, **options):
    trainer = ONE.trainer(strategy=strategy, callbacks=[L.callbacks.EMA(0.5)], gradient_clip_val=1.0, **options)
    data = DataLoader(torch.ones(2, 512), 2)
    trainer.fit(Large(), data, data, ckpt_path=ckpt_path)
    return trainer


def resume_within(spare_mib):
    compare(ONE, Net, strategy=disk())[0].save_checkpoint("small.ckpt")  # whatever is imported on first use
    before = from_proc("status", "VmHWM")
    resource.setrlimit(resource.RLIMIT_DATA, (from_proc("status", "VmData") * 1024 + spare_mib * 2**20, -1))
    fit_large(disk(), "first.ckpt", max_epochs=2).save_checkpoint("second.ckpt")
    trainer = fit_large(disk(), "second.ckpt", max_epochs=3)
    [metrics] = trainer.validate(trainer.lightning_module, DataLoader(torch.ones(2, 512), 2), verbose=False)
    growth = (from_proc("status", "VmHWM") - before) / 1024
    with pytest.raises((RuntimeError, MemoryError), match="alloc"):
        fit_large("auto")
    return growth, metrics["loss"]


@needs_io_counts
def test_a_large_model_trains_saves_and_resumes_under_a_cap_that_memory_would_break():
    fit_large("auto").save_checkpoint("first.ckpt")
    [(growth, loss)] = run_ranks(1, resume_within, 100)
    assert growth < 40
    assert loss == pytest.approx(fit_large("auto", max_epochs=3).callback_metrics["loss"].item(), rel=1e-6)


@needs_io_counts
def test_frozen_blocks_are_read_and_never_written_back():
    class Adapted(Large):
        def configure_optimizers(self):
            self.net.requires_grad_(False)[0].bias = nn.Parameter(torch.zeros(512))
            return optim.SGD([self.net[0].bias])

        def on_train_batch_end(self, *args):
            traffic.append((from_proc("io", "rchar"), from_proc("io", "wchar")))

    traffic = []
    ONE.trainer(strategy=disk()).fit(Adapted(), DataLoader(torch.ones(3, 512), 1))
    read, written = (last - first for first, last in zip(*traffic[1:], strict=True))
    assert 80 * 2**20 < read < 100 * 2**20  # each weight once in each direction, less those that are still loaded
    assert written < 2**16


# Messages and faults


def test_it_says_what_it_expects_to_use(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fulmen"), "handlers", [caplog.handler])
    module = Large()
    module.training_step = lambda batch, batch_idx: None
    ONE.trainer(strategy=disk(), callbacks=[L.callbacks.EMA(0.5)]).fit(module, loader(ONE, 1))
    compare(ONE, Net, strategy="offload")
    said = caplog.text
    assert re.search(r"expect 6\.0 MiB of host memory, 240 MiB of disk in .*a store, with spaces\.", said)
    assert "saves nothing" in said


def said_by_a_rank(setup):
    text = io.StringIO()
    logging.getLogger("fulmen").addHandler(logging.StreamHandler(text))
    setup.trainer(max_steps=1).fit(Large(), DataLoader(torch.ones(2, 512)))
    return text.getvalue()


@pytest.mark.parametrize(("name", "whole"), [("zero2_offload", "48.0 MiB"), ("fsdp_offload", "0 bytes")])
def test_so_do_the_flags_for_several_processes(name, whole):
    said = Setup(name, 2).run(said_by_a_rank)[0]
    assert re.search(rf"expect 96\.0 MiB of host memory.* {whole} of whole weights.*saves nothing", said), said


def fail_before_the_first_step(limit, size, strategy):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    in_use = from_proc("status", "VmData") * 1024 if limit == resource.RLIMIT_DATA else 0
    resource.setrlimit(limit, (in_use + size, -1))
    trainer = ONE.trainer(strategy=strategy)
    with pytest.raises(ValueError) as caught:
        trainer.fit(on_meta(lambda: (module := Large(), module.configure_model())[0]), DataLoader(torch.ones(2, 512)))
    return trainer.global_step, str(caught.value)


@needs_io_counts
@pytest.mark.parametrize(
    ("limit", "mib", "strategy", "message"),
    [
        (resource.RLIMIT_FSIZE, 10, disk(), r"needs 48\.0 MiB in .*a store, with spaces.*a larger disk"),
        (resource.RLIMIT_FSIZE, 100, disk(), r"needs 192 MiB in"),
        (
            resource.RLIMIT_DATA,
            60,
            disk(resident_blocks=100),
            r"largest block, a Linear, has 1\.0 MiB.*resident_blocks",
        ),
        (resource.RLIMIT_DATA, 120, "offload", r"needs 144 MiB more host memory.*OffloadStrategy\(to=folder\)"),
    ],
    ids=["weights", "state", "block", "host"],
)
def test_too_little_room_is_an_error_before_the_first_step(limit, mib, strategy, message):
    [(step, error)] = run_ranks(1, fail_before_the_first_step, limit, mib * 2**20, strategy)
    assert step == 0
    assert re.search(message, error), error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "a file/store"}, "Cannot offload to .*a file/store.*a folder that you can write to"),
        ({"to": "disk"}, "the path of a folder"),
        ({"to": "s3://bucket/store"}, "the path of a folder"),
        ({"micro_batches": 0}, "1 or more"),
        ({"resident_block": 2}, "resident_blocks"),
        ({"blocks": {nn.LSTM}}, "matches no layer"),
    ],
)
def test_bad_arguments(options, message):
    Path("a file").touch()
    with pytest.raises((ValueError, TypeError), match=message):
        ONE.trainer(strategy=OffloadStrategy(**options)).fit(Net(), loader(ONE))


def test_several_devices_are_sent_to_the_flags_for_them():
    with pytest.raises(ValueError, match="'zero2_offload' or 'fsdp_offload'"):
        Setup("offload", 2).trainer()


class BreaksTheDisk(L.Callback):
    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step == 2:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, -1))


def fail_and_resume():
    def options(*more):
        saver = L.callbacks.ModelCheckpoint("run", every_n_train_steps=1)
        return {"strategy": disk(resident_blocks=0), "callbacks": [saver, *more]}

    with pytest.raises(OSError, match=r"offload file in .* failed.*Checkpoints are unchanged"):
        ONE.trainer(**options(BreaksTheDisk())).fit(Net(), loader(ONE, 4))
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    assert [L.load_checkpoint(path)["global_step"] for path in Path("run").iterdir()] == [2]
    module, reference = Net(), Net()
    ONE.trainer(**options()).fit(module, loader(ONE, 4), ckpt_path="last")
    reference.by_hand(samples(8).split(2))
    assert_close(module.state_dict(), reference.state_dict())


def test_a_write_that_fails_mid_run_leaves_the_last_checkpoint_whole():
    run_ranks(1, fail_and_resume)


def test_two_runs_share_a_folder_and_leave_it_as_it_was():
    class Meanwhile(L.Callback):
        def on_before_backward(self, *args):
            compare(ONE, Twice, strategy=disk(resident_blocks=0))

    theirs = Path("a store, with spaces", "fulmen-offload-mine")
    theirs.parent.mkdir()
    theirs.write_text("mine")
    compare(ONE, Net, strategy=disk(resident_blocks=0), callbacks=[Meanwhile()])
    assert [(path, path.read_text()) for path in theirs.parent.iterdir()] == [(theirs, "mine")]
