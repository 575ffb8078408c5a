"""The tensors of a sharded checkpoint, in torch.distributed.checkpoint's files. No rank holds them all."""

import io
import math
import pickle
import warnings
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from fulmen.checkpoints.lazy import Region, StoredTensor
from fulmen.checkpoints.storage import StoragePath, first_cause, is_remote, os_error
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.torch_private import remote_checkpoint_writer
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import Offloaded, as_ordinary

#: All that the metadata may name. torch itself would unpickle anything.
_ALLOWED_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


# Writing


def write_tensors(shards: dict[str, Shard], folder: StoragePath, group: Group) -> None:
    """Each rank writes its shards, and rank 0 the metadata."""
    # The writer holds on to all tensors of a file, so offloaded ones get a file each.
    one_file = not any(isinstance(shard.rows, Offloaded) for shard in shards.values())
    is_local = not is_remote(folder.path)
    writer_class = dcp.FileSystemWriter if is_local else remote_checkpoint_writer()
    writer = writer_class(folder.path, single_file_per_rank=one_file, sync_files=is_local, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            planner = _ShardPlanner(shards)
            dcp.save({}, storage_writer=writer, planner=planner, process_group=group.control, no_dist=group.size == 1)
    except dcp.CheckpointException as error:  # It is no Exception, so `except Exception` would miss it.
        rank, (cause, _) = next(iter(error.failures.items()))
        cause = first_cause(cause)
        raise os_error(cause, f"on rank {rank}, {cause}") from None


class _ShardPlanner(dcp.DefaultSavePlanner):
    """Tells torch to write one chunk for each shard that this rank holds."""

    def __init__(self, shards: dict[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._shards = shards

    def create_local_plan(self) -> SavePlan:
        items = []
        for key, shard in self._shards.items():
            if shard.rows is not None and shard.rows.numel():
                offsets = torch.Size(shard.offsets)
                chunk = ChunkStorageMetadata(offsets, shard.rows.shape)
                data = TensorWriteData(chunk, TensorProperties(shard.dtype), torch.Size(shard.shape))
                items.append(WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Any:
        part = self._shards[write_item.index.fqn].rows
        return None if part is None else as_ordinary(part)


# Reading


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # It records where it was written.
            return PurePosixPath
        if name not in _ALLOWED_IN_METADATA.get(module, ()):
            raise ValueError(f"its metadata names {module}.{name}, which is not allowed there")
        return super().find_class(module, name)


class _Chunk(NamedTuple):
    """The part of a tensor that one rank wrote, and where its bytes lie."""

    region: Region
    file: StoragePath
    offset: int
    length: int

    def read(self) -> Tensor:
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            return torch.load(io.BytesIO(stream.read(self.length)), map_location="cpu", weights_only=True)


class ChunkedTensor(NamedTuple):
    """A tensor as a folder holds it. Each element is in exactly one chunk."""

    shape: torch.Size
    dtype: torch.dtype
    chunks: list[_Chunk]

    @property
    def has_only_whole_rows(self) -> bool:
        """Whether it is split on no other dimension than the first."""
        return all(_shape_of(chunk.region)[1:] == self.shape[1:] for chunk in self.chunks)

    def lazy(self) -> StoredTensor:
        return StoredTensor.of(self.shape, self.dtype, self.read_region)

    def read_region(self, region: Region) -> Tensor:
        """Only the chunks that overlap `region` are read."""
        values = torch.empty(_shape_of(region), dtype=self.dtype)
        for chunk in self.chunks:
            overlap = _overlap(region, chunk.region)
            if all(indices.start < indices.stop for indices in overlap):
                values[_relative_to(region, overlap)] = chunk.read()[_relative_to(chunk.region, overlap)]
        return values


def list_tensors(folder: StoragePath) -> dict[str, ChunkedTensor]:
    """The folder's tensors by key, from its metadata alone. Raises if a file is missing or cut short."""
    with (folder / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(io.BytesIO(file.read())).load()
    file_sizes = {child.name: child.size() for child in folder.children()}
    tensors = {}
    for key, entry in metadata.state_dict_metadata.items():
        chunks = []
        for chunk in entry.chunks:
            stored = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            if stored.offset + stored.length > file_sizes.get(stored.relative_path, 0):
                raise ValueError(f"{stored.relative_path} is missing or cut short")
            region = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
            chunks.append(_Chunk(region, folder / stored.relative_path, stored.offset, stored.length))
        if sum(math.prod(chunk.sizes) for chunk in entry.chunks) != math.prod(entry.size):
            raise ValueError(f"some rows of {key} are missing")
        tensors[key] = ChunkedTensor(entry.size, entry.properties.dtype, chunks)
    return tensors


def _shape_of(region: Region) -> tuple[int, ...]:
    return tuple(indices.stop - indices.start for indices in region)


def _overlap(first: Region, second: Region) -> Region:
    """What both regions hold. If that is nothing, one of the slices does not stop after it starts."""
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def _relative_to(outer: Region, inner: Region) -> Region:
    """`inner` as indices into a tensor that holds only `outer`."""
    return tuple(
        slice(indices.start - origin.start, indices.stop - origin.start)
        for origin, indices in zip(outer, inner, strict=True)
    )
