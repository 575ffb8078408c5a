"""The tensors of a sharded checkpoint, in torch.distributed.checkpoint's files. No rank holds them all."""

import io
import pickle
import warnings
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from fulmen.storage import Place, first_cause
from fulmen.strategies.group import Group
from fulmen.strategies.shards import Shard, map_leaves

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
#: What a StoredTensor can answer without reading.
_DESCRIPTIONS = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex, Tensor.__len__}
_DESCRIBING_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_meta", "is_cpu", "is_sparse", "requires_grad")


def write_tensors(shards: dict[str, Shard], folder: Place, group: Group) -> None:
    """Each rank writes its rows, and rank 0 the metadata."""
    writer = dcp.FileSystemWriter(folder.path)
    if "://" in folder.path:
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

        writer = FsspecWriter(folder.path, sync_files=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            planner = _Planner(shards)
            dcp.save({}, storage_writer=writer, planner=planner, process_group=group.control, no_dist=group.size == 1)
    except dcp.CheckpointException as error:  # it is no Exception, and would slip through `except Exception`
        rank, (cause, _) = next(iter(error.failures.items()))
        cause = first_cause(cause)
        raise OSError(getattr(cause, "errno", None), f"on rank {rank}, {cause}") from None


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
        return self._shards[write_item.index.fqn].rows


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # where the folder was written
            return PurePosixPath
        if name not in _ALLOWED.get(module, ()):
            raise ValueError(f"its metadata names {module}.{name}, which is not allowed there")
        return super().find_class(module, name)


def open_tensors(folder: Place) -> dict[str, Tensor]:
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
            chunks.append(
                (chunk.offsets[0], chunk.sizes[0], folder / stored.relative_path, stored.offset, stored.length)
            )
        if sum(chunk[1] for chunk in chunks) != entry.size[0]:
            raise ValueError(f"some rows of {key} are missing")
        tensor = torch.empty((), dtype=entry.properties.dtype).expand(entry.size).as_subclass(StoredTensor)
        tensor.chunks = chunks
        tensors[key] = tensor
    return tensors


class StoredTensor(Tensor):
    """A tensor that stays in its files, and is read for each operation. A slice of rows reads only those."""

    #: For each run of rows: the first, their number, the file, and the bytes' offset and length in it.
    chunks: list[tuple[int, int, Place, int, int]]
    #: Its value, once something has changed it in place.
    edited: Tensor | None = None

    def read(self, rows: slice = slice(None)) -> Tensor:
        if self.edited is not None:
            return self.edited[rows]
        start, stop, _ = rows.indices(len(self))
        result = torch.empty((max(0, stop - start), *self.shape[1:]), dtype=self.dtype)
        for first, count, file, offset, length in self.chunks:
            low, high = max(start, first), min(stop, first + count)
            if low < high:
                with file.open("rb") as stream:
                    stream.seek(offset)
                    chunk = torch.load(io.BytesIO(stream.read(length)), map_location="cpu", weights_only=True)
                result[low - start : high - start] = chunk[low - first : high - first]
        return result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if function in _DESCRIPTIONS or (name == "__get__" and function.__self__.__name__ in _DESCRIBING_PROPERTIES):
            return super().__torch_function__(function, types, args, kwargs)
        if name == "__getitem__" and isinstance(args[1], slice) and args[1].step is None:
            return args[0].read(args[1])
        changes = name in ("__setitem__", "__iadd__", "__isub__", "__imul__") or (name[-1:] == "_" and name[0] != "_")
        if changes and isinstance(args[0], cls):
            args[0].edited = args[0].read()
        args, kwargs = map_leaves((args, kwargs or {}), cls, cls.read)
        return function(*args, **kwargs)
