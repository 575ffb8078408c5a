"""The folder of snapshots: resumes, several runs, damage, failed writes, and the stored format."""

import json
import os
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint, PostHocEMA, reconstruct_ema
from fulmen.callbacks.averages.posthoc.runs import Entry, Run
from fulmen.callbacks.averages.posthoc.writer import OBJECTS, SnapshotWriter, as_piece, pieces_of
from fulmen.callbacks.rows.checksums import encode_line
from fulmen.checkpoints import storage
from fulmen.checkpoints.errors import CheckpointError, DamagedCheckpointError
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.shards import Shard
from support.matrix import Setup, assert_close
from support.models.posthoc import BATCH, NETWORKS, Cascade, X, plain_loop, power_mean, tracked
from support.paths import ROOT
from support.ranks import RankFailure, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*badly")
ONE = Setup("auto", 1)
LOADER = DataLoader(X, BATCH)


def fit(steps, model=None, *callbacks, dirpath="snapshots", modules=None, every_n_steps=4, **options):
    posthoc = PostHocEMA(dirpath, every_n_steps=every_n_steps, modules=modules)
    trainer = ONE.trainer(max_steps=steps, callbacks=[posthoc, *callbacks])
    trainer.fit(model or Cascade(), LOADER, **options)
    return trainer


def saving_at(step):
    return ModelCheckpoint(".", "{step}", every_n_train_steps=step, save_top_k=-1)


def assert_same(first, second):
    assert_close(dict(first), dict(second), tolerance=0)


def files():
    return {path: path.read_bytes() for path in Path("snapshots").rglob("*") if path.is_file()}


# Resuming


def test_it_does_not_matter_where_a_run_stopped():
    fit(22, dirpath="straight", modules=NETWORKS)
    fit(9, modules=NETWORKS).save_checkpoint("stopped.ckpt")
    at_nine = reconstruct_ema("snapshots", 0.075)
    fit(22, modules=NETWORKS, ckpt_path="stopped.ckpt")
    assert_same(reconstruct_ema("snapshots", 0.075), reconstruct_ema("straight", 0.075))
    assert_same(reconstruct_ema("snapshots", 0.075, {"a": 6, "b": 3}), at_nine)


def test_snapshots_beyond_a_resumed_step_do_not_count_and_are_kept():
    fit(24, None, saving_at(10))
    first, before = reconstruct_ema("snapshots", 0.075), files()
    fit(10, ckpt_path="step=10.ckpt")  # This trains nothing.
    with pytest.raises(ConfigurationError, match=r"stored steps: 4, 8\."):
        reconstruct_ema("snapshots", 0.075, 12)

    fit(16, Cascade(only="a"), ckpt_path="step=10.ckpt")
    fit(10, dirpath="other").save_checkpoint("other.ckpt")
    fit(16, Cascade(only="a"), dirpath="other", ckpt_path="other.ckpt")
    assert_same(reconstruct_ema("snapshots", 0.075), reconstruct_ema("other", 0.075))

    assert before.items() <= files().items()
    assert_same(reconstruct_ema(next(Path("snapshots").glob("run-0001-*.json")), 0.075), first)
    fit(24, ckpt_path="step=20.ckpt")  # The first run's checkpoint brings its snapshots back.
    assert_same(reconstruct_ema("snapshots", 0.075), first)


def test_starting_a_finished_script_again_keeps_its_last_snapshot():
    fit(10, None, saving_at(10))
    expected = reconstruct_ema("snapshots", 0.075, 10)
    fit(10, ckpt_path="step=10.ckpt")
    assert_same(reconstruct_ema("snapshots", 0.075), expected)


def test_a_resume_into_another_folder_warns():
    fit(6).save_checkpoint("last.ckpt")
    with pytest.warns(UserWarning, match="elsewhere lacks the snapshots from before this resume"):
        fit(8, dirpath="elsewhere", ckpt_path="last.ckpt")


def test_a_second_fit_goes_on():
    model, posthoc = Cascade(only="a", shares=False), PostHocEMA("snapshots", every_n_steps=4, modules=NETWORKS)
    ONE.trainer(max_steps=6, callbacks=[posthoc]).fit(model, LOADER)
    first = reconstruct_ema("snapshots", 0.075)
    model.hparams.only = "b"
    ONE.trainer(max_steps=5, callbacks=[posthoc]).fit(model, LOADER)
    second = reconstruct_ema("snapshots", 0.075, {"a": 6, "b": 5})
    assert [key for key in first if torch.equal(first[key], second[key])] == [
        key for key in first if key.startswith("a.") or key == "b.offset"
    ]
    assert torch.equal(second["head.bias"], model.head.bias)


# Several runs


@pytest.mark.parametrize("names_both", [False, True])
def test_each_sub_network_may_have_a_run_of_its_own(names_both):
    expected = {}
    for name, steps in (("a", 9), ("b", 6)):
        fit(steps, Cascade(only=name, shares=False), modules=NETWORKS if names_both else [name])
        state = tracked(plain_loop(Cascade(only=name, shares=False), steps), 0.1, shares=False)
        expected |= {key: value for key, value in state.items() if key.startswith((f"{name}.", "head."))}
    assert_close(dict(reconstruct_ema("snapshots", 0.1)), expected)


@pytest.mark.parametrize("modules", [None, NETWORKS, ["a"]])
def test_a_new_run_is_never_mixed_with_an_old_one_of_the_same_weights(modules):
    fit(20, Cascade(seed=1, shares=False), modules=NETWORKS)
    before = files()
    for dirpath in ("snapshots", "clean"):
        fit(13, Cascade(shares=False), dirpath=dirpath, modules=modules)
    assert_same(reconstruct_ema("snapshots", 0.075), reconstruct_ema("clean", 0.075))
    assert before.items() <= files().items()


def test_two_callbacks_cannot_share_a_folder():
    with pytest.raises(ConfigurationError, match="Several PostHocEMAs write to"):
        fit(1, None, PostHocEMA("snapshots", name="other"))
    fabric = L.Fabric(accelerator="cpu")
    fabric.setup(torch.nn.Linear(1, 1), ema=PostHocEMA("snapshots"))
    with pytest.raises(ConfigurationError, match="Several PostHocEMAs write to"):
        fabric.setup(torch.nn.Linear(1, 1), ema=PostHocEMA("snapshots", name="other"))


def test_a_callback_that_goes_on_to_another_module_begins_another_run():
    posthoc = fit(10).callbacks[0]
    posthoc.snapshot()
    ONE.trainer(max_steps=6, callbacks=[posthoc]).fit(Cascade(seed=1), LOADER)
    fit(6, Cascade(seed=1), dirpath="clean")
    assert_same(reconstruct_ema("snapshots", 0.075), reconstruct_ema("clean", 0.075))


def test_a_sub_network_that_was_trained_but_has_no_snapshot_warns():
    fit(12, None, saving_at(7), modules=NETWORKS)
    fit(7, modules=NETWORKS, ckpt_path="step=7.ckpt")
    with pytest.warns(UserWarning, match="'b' has taken 2 step.* no snapshot"):
        reconstruct_ema("snapshots", 0.1)


# Damage


def test_an_empty_folder_and_a_width_out_of_range():
    Path("empty").mkdir()
    with pytest.raises(ConfigurationError, match="empty holds no snapshots"):
        reconstruct_ema("empty", 0.1)
    with pytest.raises(ConfigurationError, match="absent does not exist"):
        reconstruct_ema("absent", 0.1)
    fit(4)
    for width in (0, -0.1, 0.29, float("nan"), "0.1"):
        with pytest.raises(ConfigurationError, match=f"sigma_rel={width!r} is out of range"):
            reconstruct_ema("snapshots", width)


def test_every_file_that_is_cut_short_changed_or_missing_is_named():
    fit(8)
    for path, data in files().items():
        changed = data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]
        for damaged in (data[:-9], data[:20], b"", changed, *([None] if path.parent.name != "snapshots" else [])):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            if damaged is changed and "step-00000004" in str(path) and path.suffix == ".safetensors":
                continue  # Its last bytes are extra state, which only the last snapshot gives.
            with pytest.raises(DamagedCheckpointError, match=re.escape(str(path))):
                reconstruct_ema("snapshots", 0.075)
        path.write_bytes(data)


def test_snapshots_may_be_deleted_as_a_whole():
    fit(16)
    fit(16, dirpath="sparse", every_n_steps=8)
    for step in (4, 12):
        shutil.rmtree(next(Path("snapshots").glob(f"*/step-{step:08}")))
    assert_same(reconstruct_ema("snapshots", 0.075), reconstruct_ema("sparse", 0.075))
    shutil.rmtree(next(Path("snapshots").glob("*/step-00000016")))
    with pytest.warns(UserWarning, match="step 16 is gone"):
        assert_same(reconstruct_ema("snapshots", 0.075), reconstruct_ema("sparse", 0.075, 8))


class Blocks(L.Callback):
    """A file stands where the snapshot of step 8 needs a folder."""

    def on_train_start(self, trainer, pl_module):
        trainer.strategy.barrier()
        self.run = next(Path("snapshots").glob("*.json")).with_suffix("")

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 7:
            self.run.mkdir(exist_ok=True)
            (self.run / "step-00000008").touch()


@pytest.mark.parametrize("steps", [8, 100])
def test_a_write_that_fails_is_raised_and_costs_no_checkpoint(steps):
    with pytest.raises(OSError, match=r"Cannot write a snapshot to .*snapshots: .*step-00000008"):
        fit(steps, None, Blocks(), saving_at(8))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fulmen-snapshots")]
    assert_same(reconstruct_ema("snapshots", 0.1), reconstruct_ema("snapshots", 0.1, 4))
    fit(12, ckpt_path="step=8.ckpt")
    fit(12, dirpath="straight")
    assert_same(reconstruct_ema("snapshots", 0.075), reconstruct_ema("straight", 0.075))


def test_a_folder_that_cannot_be_made_shows_before_the_first_step():
    Path("snapshots").touch()
    model = Cascade()
    with pytest.raises(OSError, match="Cannot write a snapshot to"):
        fit(4, model)
    assert model.global_step == 0


def test_training_goes_on_during_a_write_and_a_checkpoint_waits_for_it():
    class Holds(L.Callback):
        """The writer's thread is busy from step 3 until it is let go."""

        def on_train_batch_end(self, trainer, *_):
            writer = trainer.callbacks[0]._recorder._writer
            if trainer.global_step == 3:
                self.gate = threading.Event()
                writer.wait()
                writer.wait, self.wait = lambda: None, writer.wait
                writer._submit(self.gate.wait)
            if trainer.global_step == 7:
                writer.wait = self.wait
                assert not list(Path("snapshots").glob("*/step-*"))
                threading.Timer(0.05, self.gate.set).start()
                trainer.save_checkpoint("last.ckpt")
                assert list(Path("snapshots").glob("*/step-00000004/rank-0.json"))

    fit(7, None, Holds())
    expected = power_mean([state["head.weight"] for _, state in plain_loop(Cascade(), 4)], 0.1)
    assert_close(reconstruct_ema("snapshots", 0.1, 4)["head.weight"], expected)


def killed_while_writing(setup):
    class Kills(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 8:
                trainer.callbacks[0].state_dict()  # This waits for the rank's write.
                trainer.strategy.barrier()
                if trainer.global_rank == 1:  # as if it had not come so far
                    next(Path("snapshots").glob("*/step-00000008/rank-1.json")).unlink()
                    os.kill(os.getpid(), signal.SIGKILL)

    setup.trainer(callbacks=[PostHocEMA("snapshots", every_n_steps=4), Kills()]).fit(Cascade(), DataLoader(X, 6))


@pytest.mark.thorough
def test_a_snapshot_that_one_rank_has_not_finished_does_not_count():
    with pytest.raises(RankFailure):
        run_ranks(2, killed_while_writing, Setup("zero2", 2))
    assert list(Path("snapshots").glob("*/step-00000008/rank-0.json"))
    assert_same(reconstruct_ema("snapshots", 0.1), reconstruct_ema("snapshots", 0.1, 4))


# The format


def test_parts_may_be_split_along_any_dimension():
    whole, folder = torch.arange(35.0).view(5, 7), storage.resolve("snapshots")
    run, writer = Run.new(folder), SnapshotWriter(folder)
    run.entries = [Entry(run.path_for("", 1), "", {"": 1}, [], [0, 1, 2, 3], False)]
    run.members = {"": ["weight"]}
    for rank, (row, column) in enumerate([(0, 0), (0, 4), (3, 0), (3, 4)]):
        shard = Shard.at((row, column), whole[row : row + 3, column : column + 4], (5, 7))
        pieces = [*pieces_of({"weight": shard}, 0.1, rank), *([as_piece({OBJECTS: {}})] if rank == 0 else [])]
        writer.write(run.entries[0], rank, pieces, [], {"sigma_rels": [0.1], "keys": ["weight"], "aliases": {}})
    writer.write_index(run)
    assert torch.equal(reconstruct_ema("snapshots", 0.1)["weight"], whole)


def test_a_folder_at_a_url():
    fit(6, dirpath="memory://posthoc/snapshots")
    fit(6)
    assert_same(reconstruct_ema("memory://posthoc/snapshots", 0.075), reconstruct_ema("snapshots", 0.075))


def test_format_1_opens_and_a_later_one_is_refused():
    """Two ranks wrote it under zero2. Its weights after step k were k * [1, 2, 3], and `frozen` is 7."""
    shutil.copytree(ROOT / "tests" / "support" / "fixtures" / "posthoc-v1", "snapshots")
    state = reconstruct_ema("snapshots", 0.1)
    assert_close(state["weight"], power_mean([k * torch.tensor([1.0, 2, 3]) for k in range(1, 5)], 0.1))
    assert state["frozen"].tolist() == [7]

    index = next(Path("snapshots").glob("*.json"))
    content = json.loads(index.read_text())
    del content["crc"]
    index.write_bytes(encode_line({**content, "version": 2}))
    with pytest.raises(CheckpointError, match="format version 2"):
        reconstruct_ema("snapshots", 0.1)
