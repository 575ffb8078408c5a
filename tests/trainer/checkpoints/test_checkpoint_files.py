"""The two containers: what is in them, that they are whole or absent, and that reading them runs no code."""

import errno
import os
import pickle
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from support.matrix import Setup, assert_close, setups
from support.paths import FIXTURES
from support.ranks import RankFailure, run_ranks
from support.resuming import Model, Samples, assert_identical, train

ONE = Setup("auto", 1)
containers = pytest.mark.parametrize("sharded", [False, True], ids=["file", "folder"])


def fitted(setup=ONE, **options):
    L.seed_everything(0, verbose=False)
    trainer, data = setup.trainer(**options), DataLoader(Samples(6, False), 6 // setup.world)
    trainer.fit(Model(is_noisy=False), data, data)
    return trainer


def tensors(checkpoint):
    return dict(checkpoint["state_dict"]), checkpoint["optimizer_states"][0]["state"]


def save_both(setup):
    trainer = fitted(setup)
    trainer.save_checkpoint("default.ckpt")
    trainer.save_checkpoint("file.ckpt", sharded=False)
    trainer.save_checkpoint("folder.ckpt", sharded=True)
    trainer.save_checkpoint("folder.ckpt", sharded=True)


@setups(1, 3, thorough=["zero1-3"])
def test_both_containers_hold_the_same_under_every_strategy(setup):
    from safetensors.torch import load_file
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    setup.run(save_both)
    assert sorted(os.listdir()) == ["default.ckpt", "file.ckpt", "folder.ckpt"]
    assert os.path.isdir("default.ckpt") == (setup.strategy in ("fsdp", "disk"))
    reference = fitted()
    expected = torch.load("file.ckpt", weights_only=True)
    assert_close(dict(expected["state_dict"]), dict(reference.lightning_module.state_dict()))
    moments = reference.optimizers[0].state[reference.lightning_module.blocks[0].layer.weight]
    assert_close(expected["optimizer_states"][0]["state"]["blocks.0.layer.weight"], moments)

    L.export_checkpoint("folder.ckpt", "joined.ckpt")
    L.export_checkpoint("folder.ckpt", "weights.safetensors")
    for found in (L.load_checkpoint("folder.ckpt"), torch.load("joined.ckpt", weights_only=True)):
        assert_close(tensors(found), tensors(expected), tolerance=0)
        assert found["hyper_parameters"] == expected["hyper_parameters"]
    assert_close(load_file("weights.safetensors"), dict(expected["state_dict"]), tolerance=0)
    assert_close(Model.load_from_checkpoint("folder.ckpt").state_dict(), expected["state_dict"], tolerance=0)
    dcp_to_torch_save("folder.ckpt", "by_torch.pt")
    assert_close(torch.load("by_torch.pt")["state_dict.head.weight"], expected["state_dict"]["head.weight"])


@pytest.mark.parametrize("name", ["version_1.ckpt", "version_1_sharded.ckpt"])
def test_format_version_1_still_resumes(name):
    """Both were saved at step 4 of this same run, the folder by 2 fully sharded processes."""
    options = {"is_noisy": False, "samples": 6, "batch_size": 1, "accumulate_grad_batches": 2}
    assert L.load_checkpoint(FIXTURES / name)["fulmen"]["version"] == 1
    resumed, unbroken = train(ONE, FIXTURES / name, **options), train(ONE, **options)
    assert resumed["counts"] == unbroken["counts"]
    assert_close(resumed["weights"], unbroken["weights"], tolerance=1e-4)


def edit(weights):
    weights["head.bias"].fill_(7)
    weights["head.weight"] = weights["head.weight"].abs()
    weights["blocks.0.layer.weight"][0].zero_()
    weights["blocks.0.layer.weight"][1:3].mul_(2)
    weights["blocks.1.layer.weight"].data.view(-1).add_(1)
    torch.nn.init.constant_(weights["blocks.1.layer.weight"][4], 3)


@pytest.mark.parametrize(("strategy", "sharded"), [("auto", True), ("disk", False)])
def test_a_hook_may_edit_tensors_that_are_still_on_disk(strategy, sharded):
    class Edits(Model):
        def on_load_checkpoint(self, checkpoint):
            edit(checkpoint["state_dict"])

    fitted().save_checkpoint("first.ckpt", sharded=sharded)
    trainer = Setup(strategy, 1).trainer()
    trainer.validate(Edits(is_noisy=False), DataLoader(Samples(1, False)), "first.ckpt", verbose=False)
    trainer.save_checkpoint("edited.ckpt")
    expected = dict(L.load_checkpoint("first.ckpt")["state_dict"])
    edit(expected)
    assert_close(dict(L.load_checkpoint("edited.ckpt")["state_dict"]), expected, tolerance=0)


# Reading


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_file_that_needs_pickle_loads_only_on_request():
    torch.save({"state_dict": {}, "extra": RunsCode()}, "pickled.ckpt")
    with pytest.raises(RuntimeError, match=r"pickled\.ckpt holds Python objects.*weights_only=False"):
        L.load_checkpoint("pickled.ckpt")
    assert not os.path.exists("ran")
    L.load_checkpoint("pickled.ckpt", weights_only=False)
    assert os.path.exists("ran")


def test_a_folders_metadata_runs_no_code():
    shutil.copytree(FIXTURES / "version_1_sharded.ckpt", "folder.ckpt")  # No checksum covers this one's metadata.
    Path("folder.ckpt/.metadata").write_bytes(pickle.dumps(RunsCode()))
    with pytest.raises(RuntimeError, match=r"folder\.ckpt.*mkdir, which is not allowed"):
        L.load_checkpoint("folder.ckpt")
    assert not os.path.exists("ran")


def halve(path):
    os.truncate(path, os.path.getsize(path) // 2)


DAMAGE = {
    "truncated": (False, halve, "cut short"),
    "empty": (False, lambda path: os.truncate(path, 0), "empty"),
    "text": (False, lambda path: Path(path).write_text("<html>Not found</html>"), "not in torch's format"),
    "bare-weights": (False, lambda path: torch.save({"weight": torch.ones(1)}, path), "no 'state_dict'"),
    "newer": (
        False,
        lambda path: torch.save({"state_dict": {}, "fulmen": {"version": 99}}, path),
        "version 99.*Upgrade",
    ),
    "short-shard": (True, lambda path: halve(f"{path}/__0_0.distcp"), r"__0_0\.distcp is missing or cut short"),
    "no-manifest": (True, lambda path: os.remove(f"{path}/checkpoint.pt"), "unfinished"),
    "no-metadata": (True, lambda path: os.remove(f"{path}/.metadata"), "metadata"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_named_with_its_cause(kind):
    sharded, damage, cause = DAMAGE[kind]
    fitted().save_checkpoint("bad.ckpt", sharded=sharded)
    damage("bad.ckpt")
    for read in (L.load_checkpoint, lambda path: train(ONE, path)):
        with pytest.raises(RuntimeError, match=rf"bad\.ckpt .*{cause}"):
            read("bad.ckpt")


# Writing


def save_to_a_full_disk(setup, sharded):
    """The kernel refuses to let any file grow beyond 1000 bytes."""
    trainer = fitted(setup)
    trainer.save_checkpoint("kept.ckpt", sharded=sharded)
    before = tensors(L.load_checkpoint("kept.ckpt"))
    trainer.lightning_module.head.bias.data += 1
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"kept\.ckpt could not be written.*File too large") as caught:
            trainer.save_checkpoint("kept.ckpt", sharded=sharded)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_close(tensors(L.load_checkpoint("kept.ckpt")), before, tolerance=0)
    return caught.value.errno


@setups(1, 2, strategies=["disk", "fsdp"])
@containers
def test_a_write_that_fails_halfway_leaves_the_earlier_checkpoint(setup, sharded):
    assert setup.run(save_to_a_full_disk, sharded)[0] == errno.EFBIG
    assert os.listdir() == ["kept.ckpt"]


@containers
def test_one_container_replaces_the_other_but_never_a_folder_of_the_users(sharded):
    trainer, name = fitted(), "é [1] *.ckpt"
    trainer.save_checkpoint(name, sharded=not sharded)
    trainer.save_checkpoint(name, sharded=sharded)
    assert (os.listdir(), os.path.isdir(name), L.load_checkpoint(name)["global_step"]) == ([name], sharded, 1)
    Path("data").mkdir()
    Path("data/notes.txt").write_text("mine")
    with pytest.raises(OSError, match="no checkpoint"):
        trainer.save_checkpoint("data", sharded=sharded)
    assert os.listdir("data") == ["notes.txt"]


def die_while_saving(_, moves):
    """Dies without clean-up just before the rename with this number."""
    trainer, replace, count = fitted(), os.replace, iter(range(9))
    os.replace = lambda *paths: os._exit(3) if next(count) == moves else replace(*paths)
    trainer.save_checkpoint("run/last.ckpt", sharded=True)


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_crash_between_the_moves_of_a_folder_loses_nothing_and_is_tidied_up(moves):
    fitted().save_checkpoint("run/last.ckpt", sharded=True)
    with pytest.raises(RankFailure, match=r"Exit codes \[3\]"):
        run_ranks(1, die_while_saving, ONE, moves)
    assert os.listdir("run") != ["last.ckpt"]
    trainer, data = ONE.trainer(callbacks=[ModelCheckpoint("run")]), DataLoader(Samples(6, False), 6)
    trainer.fit(Model(is_noisy=False), data, data, ckpt_path="last")
    assert (trainer.ckpt_path, os.listdir("run")) == (os.path.abspath("run/last.ckpt"), ["last.ckpt"])


@containers
def test_a_remote_folder_is_written_rotated_and_resumed(sharded, tmp_path):
    import fsspec

    class Saves(L.strategies.Strategy):
        saves_folders = sharded

    def run(**options):
        saver = ModelCheckpoint(f"memory://{tmp_path.name}/run", every_n_train_steps=2, save_last="link")
        return train(ONE, "last", strategy=Saves(), callbacks=[saver], **options)

    run(max_steps=4)
    assert_close(run(seed=1)["weights"], train(ONE)["weights"], tolerance=0)
    names = [os.path.basename(path) for path in fsspec.filesystem("memory").ls(f"{tmp_path.name}/run", detail=False)]
    assert sorted(names) == ["epoch=2-step=8.ckpt", "last.ckpt"]


# In the background


class HoldsTheWriter:
    """Pickling it waits, so the writer is still at work while training goes on."""

    released = threading.Event()

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        assert self.released.wait(60)
        return int, ()


class SlowToWrite(L.Callback):
    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        if trainer.global_step == 2:
            checkpoint["slow"] = HoldsTheWriter()

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if trainer.global_step == 2:
            trainer.save_checkpoint("background.ckpt")
        if trainer.global_step == 8:
            assert not os.path.exists("background.ckpt")
            trainer.strategy.barrier()
            HoldsTheWriter.released.set()


def save_in_background(setup):
    HoldsTheWriter.released.clear()
    train(setup, callbacks=[SlowToWrite()], save_in_background=True)
    train(setup, callbacks=[ModelCheckpoint(".", "at-once", every_n_train_steps=2)], max_steps=2)
    saver = ModelCheckpoint("run", every_n_train_steps=1, save_last=True)
    train(setup, callbacks=[saver], save_in_background=True)


@pytest.mark.filterwarnings("ignore:.*HoldsTheWriter")
@setups(1, 2, strategies=["disk", "zero2", "fsdp"], thorough=["zero2-2"])
def test_a_background_save_holds_one_step_while_training_goes_on(setup):
    setup.run(save_in_background)
    found = L.load_checkpoint("background.ckpt", weights_only=False)
    assert_close(tensors(found), tensors(L.load_checkpoint("at-once.ckpt")), tolerance=0)
    assert sorted(os.listdir("run")) == ["epoch=2-step=9.ckpt", "last.ckpt"]


@pytest.mark.parametrize("step", [3, 9], ids=["mid-run", "last-save"])
def test_a_background_error_surfaces_and_nothing_older_is_deleted(step):
    blocked = Path(f"run/step={step}.ckpt/notes.txt")
    blocked.parent.mkdir(parents=True)
    blocked.touch()
    saver = ModelCheckpoint("run", "{step}", every_n_train_steps=1, enable_version_counter=False)
    with pytest.raises(OSError, match=f"step={step}.ckpt could not be written"):
        train(ONE, callbacks=[saver], save_in_background=True)
    assert L.load_checkpoint(f"run/step={step - 1}.ckpt")["global_step"] == step - 1


# "last"


def start(**options):
    """The same command each time, with the default logger and its numbered folders."""
    trainer = ONE.trainer(logger=True, enable_checkpointing=True, **options)
    data = DataLoader(Samples(4, False), 2)
    trainer.fit(Model(), data, data, ckpt_path="last")
    return trainer


def test_one_command_serves_the_first_start_and_every_restart(caplog):
    import logging

    logging.getLogger("fulmen").addHandler(caplog.handler)
    assert start().ckpt_path is None
    assert "Starting afresh" in caplog.text
    for epochs in (2, 3):
        trainer = start(max_epochs=epochs)
        assert trainer.ckpt_path.endswith(f"version_0/checkpoints/epoch={epochs - 2}-step={2 * epochs - 2}.ckpt")
    assert start(max_epochs=3).global_step == 6
    assert os.listdir("lightning_logs") == ["version_0"]
    assert os.listdir("lightning_logs/version_0/checkpoints") == ["epoch=2-step=6.ckpt"]


def test_last_passes_over_a_damaged_checkpoint_and_ignores_file_times():
    def saver(folder):
        return [ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)]

    unbroken = train(ONE, callbacks=saver("run"))
    shutil.copytree("run", "copy")
    os.utime("copy/step=1.ckpt")
    halve("copy/step=9.ckpt")
    with pytest.warns(UserWarning, match=r"Passing over a damaged checkpoint.*step=9\.ckpt"):
        resumed = train(ONE, "last", callbacks=saver("copy"))
    assert resumed["rows"][0]["step"] == 8
    assert_identical(resumed, unbroken)


def test_last_does_not_start_afresh_over_a_checkpoint_that_is_merely_newer():
    os.mkdir("run")
    torch.save({"state_dict": {}, "fulmen": {"version": 99}}, "run/last.ckpt")
    with pytest.raises(RuntimeError, match="version 99"):
        train(ONE, "last", callbacks=[ModelCheckpoint("run")])


def test_last_takes_no_export_for_new_and_explains_why_weights_alone_will_not_do():
    fitted(max_epochs=2, callbacks=[ModelCheckpoint("run", "{epoch}", save_top_k=-1)])
    L.export_checkpoint("run/epoch=0.ckpt", "run/copy.ckpt")
    assert "epoch=1" in two_epochs("last", callbacks=[ModelCheckpoint("run")]).ckpt_path
    fitted(callbacks=[ModelCheckpoint("weights", save_weights_only=True)])
    with pytest.warns(UserWarning, match="holds weights alone"):
        assert two_epochs("last", callbacks=[ModelCheckpoint("weights")]).ckpt_path is None


def two_epochs(ckpt_path, module=None, **options):
    trainer, data = ONE.trainer(max_epochs=2, **options), DataLoader(Samples(6, False), 6)
    trainer.fit(module or Model(is_noisy=False), data, data, ckpt_path=ckpt_path)
    return trainer


def folds(count, restarts):
    os.environ.update(SLURM_JOB_ID="77", SLURM_RESTART_COUNT=str(restarts))
    del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"], os.environ["FULMEN_STORE"]
    trainers = [two_epochs(None, callbacks=[ModelCheckpoint("run", f"fold-{fold}")]) for fold in range(count)]
    return [trainer.ckpt_path and Path(trainer.ckpt_path).stem for trainer in trainers]


def test_each_fit_of_a_requeued_job_goes_on_from_its_own_checkpoint():
    run_ranks(1, folds, 2, 0)
    assert run_ranks(1, folds, 3, 1) == [["fold-0", "fold-1", None]]


def test_a_checkpoint_from_the_middle_of_a_step_is_not_passed_off_as_exact():
    class Saves(L.Callback):
        def on_before_optimizer_step(self, trainer, *args):
            trainer.save_checkpoint("inside.ckpt")

    fitted(callbacks=[Saves()])
    with pytest.warns(UserWarning, match="middle of a training step"):
        two_epochs("inside.ckpt")


def test_another_kind_of_optimizer_is_refused_with_the_remedy():
    class Other(Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    fitted().save_checkpoint("adam.ckpt")
    with pytest.raises(ValueError, match=r"another kind of optimizer.*restore="):
        two_epochs("adam.ckpt", Other(is_noisy=False))
