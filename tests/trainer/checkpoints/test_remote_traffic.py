"""What saving and loading send to an object store, counted by stores that keep their objects in a local folder."""

import os
import shutil
from collections import Counter
from datetime import datetime
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.asyn import AsyncFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from safetensors.torch import save as safetensors_bytes
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from support.matrix import Setup, assert_close, weights
from support.sharding import run_checks

ONE = Setup("auto", 1)
LAYERS, WIDTH = 12, 96
#: Of this process: bytes "up" and "down", and requests by their kind.
traffic = Counter()


class Object(AbstractBufferedFile):
    """Like s3fs's files, it reads 50 MiB ahead, and appears when it is closed."""

    DEFAULT_BLOCK_SIZE = 50 * 2**20

    def _fetch_range(self, start, end):
        return download(self.path, start, end)

    def _upload_chunk(self, final=False):
        if final:
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
            traffic["up"] += Path(self.path).write_bytes(self.buffer.getvalue())
        return final


def download(path, start, end):
    data = Path(path).read_bytes()[start:end]
    traffic.update(get=1, down=len(data))
    return data


def describe(path):
    return {"name": str(path), "size": os.path.getsize(path), "type": "directory" if os.path.isdir(path) else "file"}


def list_objects(path, detail):
    entries = [describe(child) for child in Path(path).iterdir()] if os.path.isdir(path) else [describe(path)]
    return entries if detail else [entry["name"] for entry in entries]


class Store:
    root_marker = "/"

    def _open(self, path, mode="rb", **options):
        return Object(self, path, mode, **options)

    def modified(self, path):
        return datetime.fromtimestamp(os.path.getmtime(path))

    def rmdir(self, path):
        os.rmdir(path)


class StoreWithoutCopies(Store, AbstractFileSystem):
    """It has only what fsspec requires, and inherits the rest."""

    protocol = "nocopy"

    def ls(self, path, detail=True, **options):
        return list_objects(path, detail)

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def _rm(self, path):
        os.remove(path)


class BlockingStore(StoreWithoutCopies):
    protocol = "blocking"

    def cp_file(self, source, target, **options):
        shutil.copyfile(self._strip_protocol(source), self._strip_protocol(target))


class AsyncStore(Store, AsyncFileSystem):
    """It has the methods that s3fs and gcsfs have."""

    protocol = "async"

    async def _ls(self, path, detail=True, **options):
        return list_objects(path, detail)

    async def _info(self, path, **options):
        return describe(path)

    async def _makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    async def _cat_file(self, path, start=None, end=None):
        return download(path, start, end)

    async def _cp_file(self, source, target):
        shutil.copyfile(self._strip_protocol(source), self._strip_protocol(target))

    async def _rm_file(self, path):
        os.remove(path)


for store in (StoreWithoutCopies, BlockingStore, AsyncStore):
    fsspec.register_implementation(store.protocol, store)

stores = pytest.mark.parametrize("protocol", ["async", "blocking"])
containers = pytest.mark.parametrize("sharded", [False, True], ids=["file", "folder"])


class Net(L.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))

    def training_step(self, batch, batch_idx):
        return (self.blocks(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(setup=ONE, steps=1, ckpt_path=None):
    torch.manual_seed(0)
    trainer = setup.trainer(max_steps=steps)
    trainer.fit(Net(), DataLoader(torch.ones(8, WIDTH)), ckpt_path=ckpt_path)
    return trainer


def counted(action):
    traffic.clear()
    return action(), traffic.copy()


def size_of(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


@stores
@containers
def test_a_save_uploads_once_and_downloads_nothing(protocol, sharded, tmp_path):
    path = tmp_path / "run" / "last.ckpt"
    for steps in (1, 2):  # The second save replaces the first.
        trainer = fit(steps=steps)
        _, sent = counted(partial(trainer.save_checkpoint, f"{protocol}://{path}", sharded=sharded))
        assert sent["up"] == size_of(path)
        assert sent["down"] == (size_of(path / ".metadata") if sharded else 0)
        assert_close(L.load_checkpoint(path)["state_dict"], weights(trainer), tolerance=0)
        assert os.listdir(path.parent) == ["last.ckpt"]


def test_a_store_that_cannot_copy_still_takes_a_folder(tmp_path):
    for steps in (1, 2):
        fit(steps=steps).save_checkpoint(f"nocopy://{tmp_path}/last.ckpt", sharded=True)
    assert (L.load_checkpoint("last.ckpt")["global_step"], os.listdir()) == (2, ["last.ckpt"])


@stores
def test_loading_a_folder_downloads_it_once_and_a_resume_once_more_to_verify(protocol, tmp_path):
    path, chunks = tmp_path / "last.ckpt", 3 * LAYERS
    trainer = fit()
    trainer.save_checkpoint(path, sharded=True)

    loaded, sent = counted(lambda: L.load_checkpoint(f"{protocol}://{path}"))
    assert_close(loaded["state_dict"], weights(trainer), tolerance=0)
    assert (sent["down"], sent["get"]) == (size_of(path), chunks + 2)

    resumed, sent = counted(lambda: fit(steps=2, ckpt_path=f"{protocol}://{path}"))
    assert_close(weights(resumed), weights(fit(steps=2)), tolerance=0)
    assert sent["down"] <= 2 * size_of(path)
    assert sent["get"] <= chunks + 5


@stores
def test_loading_safetensors_downloads_them_once(protocol, tmp_path):
    path, saved = tmp_path / "weights.safetensors", Net().state_dict()
    path.write_bytes(safetensors_bytes(saved))
    loaded, sent = counted(lambda: L.load_checkpoint(f"{protocol}://{path}"))
    assert_close(loaded["state_dict"], saved, tolerance=0)
    assert sent["down"] == size_of(path)


def test_a_server_that_ignores_ranges_is_refused(tmp_path):
    class IgnoresRanges(BlockingStore):
        protocol = "whole"

        def cat_file(self, path, start=None, end=None):
            return download(path, None, None)

    fsspec.register_implementation("whole", IgnoresRanges, clobber=True)
    Path("weights.safetensors").write_bytes(safetensors_bytes(Net().state_dict()))
    with pytest.raises(RuntimeError, match="cannot send a part of a file"):
        L.load_checkpoint(f"whole://{tmp_path}/weights.safetensors")


@stores
@containers
def test_brackets_and_stars_in_a_path_are_no_pattern(protocol, sharded, tmp_path):
    trainer = fit()
    for folder in ("lr=1x", "lr=[12]*", "lr=[12]*"):  # As a pattern, the second name would match the first.
        trainer.save_checkpoint(f"{protocol}://{tmp_path}/{folder}/a[0].ckpt", sharded=sharded)
    for folder in ("lr=1x", "lr=[12]*"):
        assert os.listdir(folder) == ["a[0].ckpt"]
        assert L.load_checkpoint(f"{protocol}://{tmp_path}/{folder}/a[0].ckpt")["global_step"] == 1


@pytest.mark.parametrize("failing_copy", range(6))
def test_a_failed_copy_leaves_a_whole_checkpoint(failing_copy, tmp_path):
    copies = []

    class FailsOnce(BlockingStore):
        protocol = "fails"
        cachable = False

        def cp_file(self, source, target, **options):
            copies.append(source)
            if len(copies) == failing_copy + 1:
                raise ConnectionError("the store has gone")
            super().cp_file(source, target)

    fsspec.register_implementation("fails", FailsOnce, clobber=True)
    fit().save_checkpoint("last.ckpt", sharded=True)
    with pytest.raises(OSError, match="any earlier checkpoint is unchanged"):
        fit(steps=2).save_checkpoint(f"fails://{tmp_path}/last.ckpt", sharded=True)
    assert L.load_checkpoint("last.ckpt")["global_step"] == 1


def check_each_rank_moves_its_share(setup):
    """After a fit the weights, a third of the checkpoint, are whole. Rank 0 saves them, and both ranks load them."""
    path = Path("last.ckpt").absolute()
    trainer = fit(setup)
    for _ in range(2):
        _, sent = counted(lambda: trainer.save_checkpoint(f"async://{path}"))
        assert sent["up"] + sent["down"] < 0.75 * size_of(path)
    resumed, sent = counted(lambda: fit(setup, steps=2, ckpt_path=f"async://{path}"))
    assert sent["down"] < 1.25 * size_of(path)
    assert_close(weights(resumed), weights(fit(setup, steps=2)), tolerance=0)


@pytest.mark.thorough
def test_each_of_two_ranks_moves_its_share():
    run_checks(Setup("fsdp", 2), [check_each_rank_moves_its_share])
