"""The tensors of a sharded checkpoint, in torch.distributed.checkpoint's files. No rank holds them all."""

import io
import pickle
import warnings
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from fulmen.checkpoints.lazy import StoredTensor
from fulmen.checkpoints.storage import StoragePath, first_cause, is_remote, os_error
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.torch_private import remote_checkpoint_writer
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import Offloaded, in_memory

#: All that the metadata may name. torch itself would unpickle anything.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "StorageMeta", "MetadataIndex", "TensorStorageMetadata", "BytesStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


def write_tensors(shards: dict[str, Shard], folder: StoragePath, group: Group) -> None:
    """Each rank writes its rows, and rank 0 the metadata."""
    # The writer holds on to all tensors of a file, so offloaded ones get a file each.
    one_file = not any(isinstance(shard.rows, Offloaded) for shard in shards.values())
    is_local = not is_remote(folder.path)
    writer_class = dcp.FileSystemWriter if is_local else remote_checkpoint_writer()
    writer = writer_class(folder.path, single_file_per_rank=one_file, sync_files=is_local, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            planner = _Planner(shards)
            dcp.save({}, storage_writer=writer, planner=planner, process_group=group.control, no_dist=group.size == 1)
    except dcp.CheckpointException as error:  # it is no Exception, and would slip through `except Exception`
        rank, (cause, _) = next(iter(error.failures.items()))
        cause = first_cause(cause)
        raise os_error(cause, f"on rank {rank}, {cause}") from None


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, shards: dict[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._shards = shards

    def create_local_plan(self) -> SavePlan:
        items = []
        for key, shard in self._shards.items():
            if shard.rows is not None and shard.rows.numel():
                offsets = torch.Size([shard.start] + [0] * (len(shard.shape) - 1))
                chunk = ChunkStorageMetadata(offsets, shard.rows.shape)
                data = TensorWriteData(chunk, TensorProperties(shard.dtype), torch.Size(shard.shape))
                items.append(WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Any:
        rows = self._shards[write_item.index.fqn].rows
        return rows if rows is None else in_memory(rows)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # where the folder was written
            return PurePosixPath
        if name not in _ALLOWED.get(module, ()):
            raise ValueError(f"its metadata names {module}.{name}, which is not allowed there")
        return super().find_class(module, name)


class _Chunk(NamedTuple):
    """The rows of a tensor that one rank wrote, and where their bytes lie."""

    rows: range
    file: StoragePath
    offset: int
    length: int


def open_tensors(folder: StoragePath) -> dict[str, Tensor]:
    """Each tensor of the folder, to be read when it is used. Raises if a file is missing or cut short."""
    with (folder / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(io.BytesIO(file.read())).load()
    sizes = {child.name: child.size() for child in folder.children()}
    tensors: dict[str, Tensor] = {}
    for key, entry in metadata.state_dict_metadata.items():
        chunks = []
        for chunk in entry.chunks:
            stored = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            if stored.offset + stored.length > sizes.get(stored.relative_path, 0):
                raise ValueError(f"{stored.relative_path} is missing or cut short")
            rows = range(chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0])
            chunks.append(_Chunk(rows, folder / stored.relative_path, stored.offset, stored.length))
        if sum(len(chunk.rows) for chunk in chunks) != entry.size[0]:
            raise ValueError(f"some rows of {key} are missing")
        read_rows = partial(_read_rows, chunks, entry.size[1:], entry.properties.dtype)
        tensors[key] = StoredTensor.of(entry.size, entry.properties.dtype, read_rows)
    return tensors


def _read_rows(chunks: list[_Chunk], row_shape: torch.Size, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    result = torch.empty((stop - start, *row_shape), dtype=dtype)
    for rows, file, offset, length in chunks:
        low, high = max(start, rows.start), min(stop, rows.stop)
        if low < high:
            with file.open("rb") as stream:
                stream.seek(offset)
                values = torch.load(io.BytesIO(stream.read(length)), map_location="cpu", weights_only=True)
            result[low - start : high - start] = values[low - rows.start : high - rows.start]
    return result
