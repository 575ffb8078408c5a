"""Folders whose tensors are split on any dimension, and lazy reading of a part of a tensor."""

import itertools
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import save

import fulmen as L
from fulmen.checkpoints.io import open_checkpoint
from fulmen.checkpoints.lazy import StoredTensor
from fulmen.checkpoints.saver import save_now
from fulmen.strategies.comm.mesh import MeshSizes
from fulmen.strategies.engine.layout import ROWS, Partition, Split
from support.matrix import assert_close
from support.ranks import run_ranks

COLUMNS = Split("tensor", 1)
# The lengths are odd, so the parts differ in size. Only the first rank has a part of "narrow".
WEIGHTS = {
    "matrix": torch.arange(35.0).view(5, 7),
    "kernel": torch.arange(30).view(3, 5, 2),
    "narrow": torch.arange(3.0).view(3, 1).bfloat16(),
}


def save_split(splits_by_path, sizes):
    fabric = L.Fabric(accelerator="cpu", devices=sizes.world, strategy="ddp")
    fabric.launch()
    world = fabric.strategy.mesh.world
    for path, splits in splits_by_path.items():
        partition = Partition(splits, sizes, world.rank)
        shards = {name: partition.as_shard(partition.local(whole), whole.shape) for name, whole in WEIGHTS.items()}
        save_now({"state_dict": shards}, path, True, world)
    fabric.teardown()


def assert_every_region_reads(stored, whole):
    assert isinstance(stored, StoredTensor)
    slices = [slice(None), slice(1, 2), slice(2, 99), slice(-2, None), slice(2, 1), slice(None, None, 2)]
    for index in [*slices, *itertools.product(slices, slices), 1, (..., 0)]:
        assert torch.equal(stored[index], whole[index]), index


def assert_reads_whole_and_lazily(path):
    assert_close(L.load_checkpoint(path)["state_dict"], WEIGHTS, tolerance=0)
    for name, stored in open_checkpoint(path, True, "streamed")["state_dict"].items():
        assert_every_region_reads(stored, WEIGHTS[name])


def version_of(path):
    return L.load_checkpoint(path)["fulmen"]["version"]


def test_a_folder_that_is_split_by_columns_reads_in_one_process():
    splits_by_path = {"columns.ckpt": (COLUMNS,), "rows.ckpt": (Split("tensor", 0),)}
    run_ranks(2, save_split, splits_by_path, MeshSizes(tensor=2))
    assert_reads_whole_and_lazily("columns.ckpt")
    assert_reads_whole_and_lazily("rows.ckpt")

    L.export_checkpoint("columns.ckpt", "file.ckpt")
    assert_reads_whole_and_lazily("file.ckpt")
    # Only the folder that a reader of version 1 would misread has the higher version.
    assert [version_of(path) for path in ("columns.ckpt", "rows.ckpt", "file.ckpt")] == [2, 1, 1]

    # A rank needs only the chunks that overlap its part.
    stored = open_checkpoint("columns.ckpt", True, "streamed")["state_dict"]["matrix"]
    Path("columns.ckpt/__0_0.distcp").unlink()
    second_rank = Partition((COLUMNS,), MeshSizes(tensor=2), 1)
    assert torch.equal(second_rank.local(stored), WEIGHTS["matrix"][:, 4:])
    with pytest.raises(RuntimeError, match="missing or cut short"):
        L.load_checkpoint("columns.ckpt")


def test_a_folder_that_is_split_on_two_dimensions_reads_in_one_process():
    run_ranks(4, save_split, {"blocks.ckpt": (COLUMNS, ROWS)}, MeshSizes(shard=2, tensor=2))
    assert_reads_whole_and_lazily("blocks.ckpt")
    assert version_of("blocks.ckpt") == 2


def test_a_slice_of_a_file_reads_only_its_rows():
    data = save({"matrix": WEIGHTS["matrix"]})
    Path("weights.safetensors").write_bytes(data)
    stored = open_checkpoint("weights.safetensors", True, "streamed")["state_dict"]["matrix"]
    Path("weights.safetensors").write_bytes(data[:-1])
    first_rank = Partition((ROWS,), MeshSizes(shard=2), 0)
    assert torch.equal(first_rank.local(stored), WEIGHTS["matrix"][:3])


def test_a_remote_safetensors_file_reads_whole_and_lazily(tmp_path):
    url = f"memory://{tmp_path.name}/weights.safetensors"
    with fsspec.open(url, "wb") as file:
        file.write(save(WEIGHTS))
    assert_reads_whole_and_lazily(url)
