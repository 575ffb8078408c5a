"""A checkpoint's containers, a file and a sharded folder: written whole or not at all, read without running code."""

import errno
import io
import os
import pickle
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import torch
from torch import Tensor

from fulmen.callbacks.averages.reading import averages_in
from fulmen.checkpoints import storage
from fulmen.checkpoints.lazy import StoredTensor, open_safetensors, read_all, tensor_in_file
from fulmen.checkpoints.safe_types import KeyPath, from_safe_types, replace_at, to_safe_types
from fulmen.checkpoints.storage import MANIFEST, StoragePath
from fulmen.strategies import Strategy
from fulmen.strategies.comm.failures import is_lost_peer
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.torch_private import offset_in_checkpoint
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import Offloaded
from fulmen.utilities import rank_zero_warn

#: The version of files, and of folders whose tensors are split by rows only.
FORMAT_VERSION = 1
#: The version of a folder with a tensor that is split on another dimension. A reader of version 1 would misread it.
ANY_SPLIT_FORMAT_VERSION = 2

PathLike = str | os.PathLike[str]
#: How tensors are read. "whole" reads all at once. The other two leave them on disk until they are used, so that a
#: rank reads only its share: "mapped" maps a file into memory, and "streamed" does not even take the address space.
ReadMode = Literal["whole", "mapped", "streamed"]
#: In a folder, the tensors under these keys are kept in the large files even if every rank has them whole.
_BULK_KEYS = ("state_dict", "optimizer_states")


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read. The message gives its path and the cause."""


class DamagedCheckpointError(CheckpointError):
    """It is empty, cut short, or no checkpoint at all."""


# Writing


class Snapshot:
    """A checkpoint in the types that are stored. With `copies`, it stays as it is while training goes on."""

    def __init__(self, checkpoint: dict[str, Any], *, is_folder: bool, group: Group, copies: bool = False) -> None:
        self.is_folder = is_folder
        converted = to_safe_types(checkpoint, keeps_tensors=group.rank == 0, copies=copies)
        for where, kind in converted.unsafe.items():
            keys = "".join(f"[{key!r}]" for key in where)
            rank_zero_warn(
                f"checkpoint{keys} is a {kind}, so the file may load only with "
                "weights_only=False. Store tensors, numbers, text, lists and dicts."
            )
        #: What rank 0 writes with `torch.save`: the whole checkpoint, or a folder's manifest.
        self.content = converted.value
        self.content["fulmen"] = {
            **self.content.get("fulmen", {}),
            "version": FORMAT_VERSION,
            "saved_at": time.time_ns(),
            "conversions": converted.conversions,
        }
        #: What this rank writes to a folder's large files.
        self.shards: dict[str, Shard] = {}
        if is_folder:
            self.content["fulmen"]["tensors"] = [
                (where, self._move_to_shards(where, tensor))
                for where, tensor in converted.tensors.items()
                if _belongs_in_large_files(where, tensor)
            ]

    def write(self, path: PathLike, group: Group) -> None:
        """For a folder, every rank of `group` must call this."""
        destination = storage.resolve(path)
        with explaining_write_errors(destination):
            if self.is_folder:
                self._write_folder(destination, group)
            elif group.rank == 0:
                with destination.replacement() as temporary:
                    self._write_content(temporary)

    def _write_folder(self, destination: StoragePath, group: Group) -> None:
        # torch.distributed.checkpoint is slow to import.
        from fulmen.checkpoints.folder import list_tensors, write_tensors

        if group.rank > 0:
            write_tensors(self.shards, storage.resolve(group.broadcast(None, 0, "save_checkpoint")), group)
            return
        with destination.replacement() as temporary:
            group.broadcast(temporary.path, 0, "save_checkpoint")
            write_tensors(self.shards, temporary, group)
            written = list_tensors(temporary)  # This fails if the ranks do not share a file system.
            if not all(tensor.has_only_whole_rows for tensor in written.values()):
                self.content["fulmen"]["version"] = ANY_SPLIT_FORMAT_VERSION
            self._write_content(temporary / MANIFEST)

    def _write_content(self, file: StoragePath) -> None:
        with file.writing() as stream:
            torch.save(self.content, stream)

    def _move_to_shards(self, where: KeyPath, tensor: Tensor | Shard) -> str:
        """Move a tensor from the content to the shards, and return its key there."""
        key = ".".join(map(str, where))
        while key in self.shards:
            key += "'"
        self.shards[key] = tensor if isinstance(tensor, Shard) else Shard.whole(tensor)
        replace_at(self.content, where, lambda _: None)
        return key


def _belongs_in_large_files(where: KeyPath, tensor: Tensor | Shard) -> bool:
    if isinstance(tensor, Shard | Offloaded):
        return True
    return where[0] in _BULK_KEYS and tensor.dim() > 0 and tensor.numel() > 0 and not tensor.is_sparse


@contextmanager
def explaining_write_errors(destination: StoragePath) -> Iterator[None]:
    """Turn a failure into an OSError that gives the path, the cause and what to check."""
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        cause = storage.first_cause(error)
        if is_lost_peer(cause):
            raise
        if storage.is_loader_failure(cause):
            raise RuntimeError(
                f"A loader's worker died while {destination} was being saved. The disk is not at fault, and any "
                f"earlier checkpoint is whole. If it ran out of memory, use fewer workers. The cause: {cause}"
            ) from error
        remedy = "Check that the disk has room, that the folder is writable, and that all ranks share it."
        if getattr(cause, "errno", None) == errno.ENAMETOOLONG:
            remedy = f"Its name has a length of {len(os.fsencode(destination.name))} bytes. Give a shorter path."
        raise storage.os_error(
            cause, f"{destination} could not be written, and any earlier checkpoint is unchanged: {cause}. {remedy}"
        ) from error


# Reading


def load_checkpoint(path: PathLike | IO[bytes], *, weights_only: bool | None = True) -> dict[str, Any]:
    """A checkpoint file or folder as one dict with Lightning's keys, on the CPU.

    No code in it is run, unless you trust it and pass `weights_only=False`.
    """
    return open_checkpoint(path, weights_only, "whole")


def mode_for(strategy: Strategy) -> ReadMode:
    """How to read a checkpoint that `strategy` is to load."""
    return "streamed" if strategy.streams_checkpoints else "mapped"


def open_checkpoint(path: PathLike | IO[bytes], weights_only: bool | None, mode: ReadMode = "mapped") -> dict[str, Any]:
    """A checkpoint that has a `state_dict`. Its large tensors stay on disk, unless `mode` is "whole"."""
    checkpoint = open_saved_dict(path, weights_only, mode)
    if "state_dict" not in checkpoint:
        raise _damaged(path, "it has no 'state_dict'; for bare weights, use module.load_state_dict")
    return checkpoint


def open_saved_dict(path: PathLike | IO[bytes], weights_only: bool | None, mode: ReadMode) -> dict[str, Any]:
    """What a file or a folder holds, whatever its keys are."""
    source = _find(path) if isinstance(path, str | os.PathLike) else path
    folder = source if isinstance(source, StoragePath) and source.is_folder() else None
    try:
        if folder:
            content = _open_file(folder / MANIFEST, weights_only, "whole" if mode == "whole" else "mapped")
        else:
            content = _open_file(source, weights_only, mode)
        if not isinstance(content, dict):
            raise ValueError(f"it holds a {type(content).__name__}, not a dict")
        header = content.get("fulmen", {})
        if header.get("version", 0) > ANY_SPLIT_FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {header['version']}, and this Fulmen reads up to "
                f"{ANY_SPLIT_FORMAT_VERSION}. Upgrade it."
            )
        if folder:
            content = _with_folder_tensors(content, folder, mode)
        return from_safe_types(content, header.pop("conversions", []))
    except (CheckpointError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        raise _damaged(path, str(error).split(". ")[0] or type(error).__name__) from error


def _damaged(path: object, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is empty, cut short or no checkpoint: {cause}.")


def _find(path: PathLike) -> StoragePath:
    source = storage.resolve(path).readable()
    if source.is_whole():
        return source
    if source.exists():
        raise DamagedCheckpointError(f"{source} is a folder without a {MANIFEST}: unfinished, or no checkpoint.")
    raise FileNotFoundError(f"There is no checkpoint at {source}.")


def _open_file(file: StoragePath | IO[bytes], weights_only: bool | None, mode: ReadMode) -> Any:
    if not isinstance(file, StoragePath):
        return _load(file, weights_only)
    if file.path.endswith(".safetensors"):
        weights = open_safetensors(file)
        return {"state_dict": read_all(weights) if mode == "whole" else weights}
    if mode == "whole" or storage.is_remote(file.path) or not zipfile.is_zipfile(file.path):
        return _load(file, weights_only)
    # A pickled object may hide its tensors, so only a file that is opened with `weights_only` can be streamed.
    if mode == "streamed" and weights_only is not False:
        streamed = _open_streamed(file)
        if streamed is not None:
            return streamed
    return _load(file, weights_only, mmap=True)


def _open_streamed(file: StoragePath) -> dict[str, Any] | None:
    """The file's dict with lazy tensors, or None if torch does not tell where all of them lie."""
    content = _load(file, weights_only=True, device="meta")
    if not isinstance(content, dict) or None in map(offset_in_checkpoint, leaves(content, Tensor)):
        return None

    def lazy(template: Tensor) -> Tensor:
        return tensor_in_file(file, offset_in_checkpoint(template) or 0, template)

    return _read_all_but_bulk(map_leaves(content, Tensor, lazy))


def _load(file: StoragePath | IO[bytes], weights_only: bool | None, device: str = "cpu", mmap: bool = False) -> Any:
    source: Any = file.path if isinstance(file, StoragePath) else file
    if isinstance(file, StoragePath) and storage.is_remote(file.path):
        with file.open("rb") as stream:
            source = io.BytesIO(stream.read())
    try:
        return torch.load(source, map_location=device, weights_only=weights_only is not False, mmap=mmap)
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise ValueError("it is not in torch's format") from error
        name = str(error).partition("GLOBAL ")[2].split()[0]
        raise CheckpointError(
            f"{file} holds Python objects, such as {name}, whose loading would run code. "
            "If you trust the file, pass weights_only=False."
        ) from error


def _with_folder_tensors(manifest: dict[str, Any], folder: StoragePath, mode: ReadMode) -> dict[str, Any]:
    """The manifest, with the tensors of the folder's large files in their places."""
    from fulmen.checkpoints.folder import list_tensors

    tensors = list_tensors(folder)
    for where, key in manifest.get("fulmen", {}).pop("tensors", []):
        stored = tensors[key].lazy()
        tensor = stored.read() if mode == "whole" else stored
        replace_at(manifest, where, lambda _, tensor=tensor: tensor)
    return manifest if mode == "whole" else _read_all_but_bulk(manifest)


def _read_all_but_bulk(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Leave on disk only what a strategy loads shard by shard. The rest goes to code that may keep it."""
    if "state_dict" not in checkpoint:  # Only Fabric takes such a dict, and it copies what it passes on.
        return checkpoint
    header = checkpoint.get("fulmen", {})
    fabric_keys = header.get("fabric", {}).get("keys", ())
    bulk = [checkpoint.get(key) for key in (*_BULK_KEYS, *fabric_keys)]
    bulk.append(header.get("window"))  # This holds the gradients of an unfinished accumulation.
    if isinstance(checkpoint.get("callbacks"), dict):
        bulk.append(averages_in(checkpoint))
    bulk_ids = {id(tensor) for tensor in leaves(bulk, StoredTensor)}
    return map_leaves(checkpoint, StoredTensor, lambda tensor: tensor if id(tensor) in bulk_ids else tensor.read())


def read_hparams_file(path: PathLike) -> dict[str, Any]:
    """The hyperparameters in a YAML file, such as the one that a logger writes."""
    import yaml

    values = yaml.safe_load(Path(path).read_bytes())
    if not isinstance(values, dict | None):
        raise CheckpointError(f"{path} holds no hyperparameters. Give a YAML file of names and values.")
    return values or {}
