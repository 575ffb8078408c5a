"""The tensors of a sharded checkpoint, in torch.distributed.checkpoint's files. No rank holds them all."""

import io
import math
import pickle
import warnings
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from isal.isal_zlib import crc32
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from fulmen.checkpoints.archive import read_archive, read_tensor
from fulmen.checkpoints.checksums import CHECKSUMS_VERSION, Record, SummingWriter, require_known_version
from fulmen.checkpoints.errors import explaining_damage, mismatch
from fulmen.checkpoints.lazy import Region, StoredTensor
from fulmen.checkpoints.storage import StoragePath, first_cause, os_error
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.torch_private import checkpoint_storage_info
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import as_ordinary

_METADATA = ".metadata"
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


def write_tensors(shards: dict[str, Shard], folder: StoragePath, group: Group) -> dict[str, Any]:
    """Each rank writes its shards, and rank 0 the metadata. Rank 0 gets the checksums of all that, for the manifest."""
    writer = _Writer(folder, group.rank)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            planner = _ShardPlanner(shards)
            dcp.save({}, storage_writer=writer, planner=planner, process_group=group.control, no_dist=group.size == 1)
    except dcp.CheckpointException as error:  # It is no Exception, so `except Exception` would miss it.
        rank, (cause, _) = next(iter(error.failures.items()))
        cause = first_cause(cause)
        raise os_error(cause, f"on rank {rank}, {cause}") from None
    return writer.checksums


@dataclass(frozen=True)
class _SummedResult(WriteResult):
    checksum: int


class _Writer(dcp.StorageWriter):
    """Writes the files that torch's own writer would, with a checksum of each chunk, and holds one tensor at a time."""

    def __init__(self, folder: StoragePath, rank: int) -> None:
        self._folder = folder
        self._file = folder / f"__{rank}_0.distcp"
        self.checksums: dict[str, Any] = {}

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._folder.make_folder()
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        with self._file.writing() as stream:
            results = [self._write_chunk(item, planner.resolve_data(item), stream) for item in plan.items]
        future: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        future.set_result(results)
        return future

    def _write_chunk(self, item: WriteItem, values: Any, stream: IO[bytes]) -> WriteResult:
        values = values.detach().cpu()
        if values.untyped_storage().nbytes() != values.nbytes:  # A view would be saved with all that it is a view of.
            values = values.clone()
        offset = stream.tell()
        summing: Any = SummingWriter(stream)
        torch.save(values, summing)
        length = stream.tell() - offset
        place = checkpoint_storage_info(self._file.name, offset, length)
        return _SummedResult(item.index, length, place, summing.checksum)

    def finish(self, metadata: Metadata, results: list[list[Any]]) -> None:
        written = [result for results_of_rank in results for result in results_of_rank]
        metadata.storage_data = {result.index: result.storage_data for result in written}
        metadata.version = dcp.filesystem.CURRENT_DCP_VERSION
        data = pickle.dumps(metadata)
        with (self._folder / _METADATA).writing() as stream:
            stream.write(data)
        chunks: dict[str, dict[int, int]] = {}
        for result in written:
            chunks.setdefault(result.storage_data.relative_path, {})[result.storage_data.offset] = result.checksum
        self.checksums = {"version": CHECKSUMS_VERSION, "metadata": crc32(data), "chunks": chunks}

    # torch requires these three, and there is nothing to set up.

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None: ...

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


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


class _ArchiveRecord(Record):
    """A chunk that was written without a checksum. It is an archive, so the checksums inside it are verified."""

    def load(self, stream: IO[bytes]) -> Tensor:
        stream.seek(self.offset)
        return read_archive(io.BytesIO(stream.read(self.length)), self.file, weights_only=True)

    def sum_range(self, stream: IO[bytes] | None, start: int, stop: int) -> int:
        assert stream is not None
        self.load(stream)
        return self.checksum

    @property
    def can_split(self) -> bool:
        return False


class _Chunk(NamedTuple):
    """The part of a tensor that one rank wrote, and where its bytes lie."""

    region: Region
    record: Record

    def read(self) -> Tensor:
        record = self.record
        if not isinstance(record, _ArchiveRecord):
            return read_tensor(record)
        with explaining_damage(record.file), record.file.open_range(record.offset, record.length) as stream:
            return record.load(stream)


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
        return StoredTensor.of(self.shape, self.dtype, self.read_region, [chunk.record for chunk in self.chunks])

    def read_region(self, region: Region) -> Tensor:
        """Only the chunks that overlap `region` are read."""
        for chunk in self.chunks:
            if chunk.region == region:  # This saves a copy.
                return chunk.read().contiguous()
        values = torch.empty(_shape_of(region), dtype=self.dtype)
        for chunk in self.chunks:
            overlap = _overlap(region, chunk.region)
            if all(indices.start < indices.stop for indices in overlap):
                values[_relative_to(region, overlap)] = chunk.read()[_relative_to(chunk.region, overlap)]
        return values


def list_tensors(folder: StoragePath, checksums: dict[str, Any] | None) -> dict[str, ChunkedTensor]:
    """The folder's tensors by key, from its metadata alone. Raises if a file is missing or cut short.

    `checksums` is what `write_tensors` gave. The first release wrote none.
    """
    file_sizes = folder.sizes_of_children()
    if _METADATA not in file_sizes:
        raise ValueError(f"its {_METADATA} is missing")
    with explaining_damage(folder / _METADATA), (folder / _METADATA).open("rb") as file:
        data = file.read()
        if checksums is not None:
            require_known_version(folder, checksums["version"])
            if crc32(data) != checksums["metadata"]:
                raise mismatch(folder / _METADATA, "its content")
        metadata = _MetadataUnpickler(io.BytesIO(data)).load()
    files = {name: folder / name for name in file_sizes}
    tensors = {}
    for key, entry in metadata.state_dict_metadata.items():
        chunks = []
        for chunk in entry.chunks:
            stored = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
            if stored.offset + stored.length > file_sizes.get(stored.relative_path, 0):
                raise ValueError(f"{stored.relative_path} is missing or cut short")
            region = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
            place = (files[stored.relative_path], key, stored.offset, stored.length)
            if checksums is None:
                record: Record = _ArchiveRecord(*place, checksum=0)
            else:
                record = Record(*place, checksums["chunks"][stored.relative_path][stored.offset])
            if chunk.sizes[:1] != entry.size[:1]:
                record.position = (chunk.offsets[0] + chunk.sizes[0] / 2) / entry.size[0]
            chunks.append(_Chunk(region, record))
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
