"""A checkpoint's containers, a file and a sharded folder: written whole or not at all, read without running code."""

import io
import os
import pickle
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import torch
from torch import Tensor

from fulmen.callbacks.averages.reading import averages_in
from fulmen.checkpoints import storage
from fulmen.checkpoints.lazy import StoredTensor, in_file, open_safetensors, read_all
from fulmen.checkpoints.safe_types import from_safe_types, replace_at, to_safe_types
from fulmen.checkpoints.storage import MANIFEST, StoragePath
from fulmen.strategies import Strategy
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.torch_private import offset_in_checkpoint
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import Offloaded
from fulmen.utilities import rank_zero_warn

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]
#: How tensors are read. "whole" reads all at once. The other two leave them on disk until they are used, so that a
#: rank reads only its share: "mapped" maps a file into memory, and "streamed" does not even take the address space.
Mode = Literal["whole", "mapped", "streamed"]
#: In a folder, the tensors under these keys are kept in the large files even if every rank has them whole.
_BULK = ("state_dict", "optimizer_states")


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read. The message gives its path and the cause."""


class DamagedCheckpointError(CheckpointError):
    """It is empty, cut short, or no checkpoint at all."""


# Writing


class Snapshot:
    """A checkpoint in the types that are stored. With `copies`, it stays as it is while training goes on."""

    def __init__(self, checkpoint: dict[str, Any], *, is_folder: bool, group: Group, copies: bool = False) -> None:
        self.is_folder, self.is_first = is_folder, group.rank == 0
        plain = to_safe_types(checkpoint, keeps_tensors=self.is_first, copies=copies)
        for where, kind in plain.unsafe.items():
            rank_zero_warn(
                f"checkpoint{''.join(f'[{key!r}]' for key in where)} is a {kind}, so the file may load only with "
                "weights_only=False. Store tensors, numbers, text, lists and dicts."
            )
        self.content = plain.value
        own = {"version": FORMAT_VERSION, "saved_at": time.time_ns(), "conversions": plain.conversions}
        self.content["fulmen"] = {**self.content.get("fulmen", {}), **own}
        self.shards: dict[str, Shard] = {}
        if is_folder:
            self.content["fulmen"]["tensors"] = [
                (where, self._take(where, value))
                for where, value in plain.tensors.items()
                if isinstance(value, Shard | Offloaded)
                or (where[0] in _BULK and value.dim() and value.numel() and not value.is_sparse)
            ]

    def _take(self, where: tuple[Any, ...], value: Any) -> str:
        """Move a tensor from the content to the large files, and return its key there."""
        key = ".".join(map(str, where))
        while key in self.shards:
            key += "'"
        self.shards[key] = value if isinstance(value, Shard) else Shard.whole(value)
        replace_at(self.content, where, lambda _: None)
        return key

    def write(self, path: PathLike, group: Group) -> None:
        """For a folder, every rank of `group` must call this."""
        destination = storage.resolve(path)
        with explaining_write_errors(destination), ExitStack() as stack:
            new = stack.enter_context(destination.replacement()) if self.is_first else None
            if self.is_folder:
                from fulmen.checkpoints.folder import open_tensors, write_tensors

                folder = storage.resolve(group.broadcast(new and new.path, 0, "save_checkpoint"))
                write_tensors(self.shards, folder, group)
                if new is not None:
                    open_tensors(new)  # fails if the ranks do not share a file system
            if new is not None:
                with (new / MANIFEST if self.is_folder else new).writing() as file:
                    torch.save(self.content, file)


@contextmanager
def explaining_write_errors(destination: StoragePath) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        cause = storage.first_cause(error)
        raise storage.os_error(
            cause,
            f"{destination} could not be written, and any earlier checkpoint is unchanged: {cause}. Check that the "
            "disk has room, that the folder is writable, and that all ranks share it.",
        ) from error


# Reading


def load_checkpoint(path: PathLike | IO[bytes], *, weights_only: bool | None = True) -> dict[str, Any]:
    """A checkpoint file or folder as one dict with Lightning's keys, on the CPU.

    No code in it is run, unless you trust it and pass `weights_only=False`.
    """
    return open_checkpoint(path, weights_only, "whole")


def mode_for(strategy: Strategy) -> Mode:
    return "streamed" if strategy.streams_checkpoints else "mapped"


def open_checkpoint(path: PathLike | IO[bytes], weights_only: bool | None, mode: Mode = "mapped") -> dict[str, Any]:
    checkpoint = open_saved_dict(path, weights_only, mode)
    if "state_dict" not in checkpoint:
        raise _damaged(path, "it has no 'state_dict'; for bare weights, use module.load_state_dict")
    return checkpoint


def open_saved_dict(path: PathLike | IO[bytes], weights_only: bool | None, mode: Mode) -> dict[str, Any]:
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
        own = content.get("fulmen", {})
        if own.get("version", 0) > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {own['version']}, and this Fulmen reads up to {FORMAT_VERSION}. Upgrade it."
            )
        content = _with_tensors(content, folder, mode) if folder else content
        return from_safe_types(content, own.pop("conversions", []))
    except (CheckpointError, PermissionError, MemoryError):
        raise
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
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


def _open_file(file: StoragePath | IO[bytes], weights_only: bool | None, mode: Mode) -> Any:
    if not isinstance(file, StoragePath):
        return _load(file, weights_only)
    if file.path.endswith(".safetensors"):
        weights = open_safetensors(file)
        return {"state_dict": read_all(weights) if mode == "whole" else weights}
    if mode == "whole" or storage.is_remote(file.path) or not zipfile.is_zipfile(file.path):
        return _load(file, weights_only)
    if mode == "streamed" and weights_only is not False:  # a pickled object may hide tensors from us
        layouts = _load(file, True, device="meta")
        if isinstance(layouts, dict) and None not in map(offset_in_checkpoint, leaves(layouts, Tensor)):
            stored = map_leaves(layouts, Tensor, lambda each: in_file(file, offset_in_checkpoint(each) or 0, each))
            return _read_extras(stored)
    return _load(file, weights_only, mmap=True)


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


def _with_tensors(manifest: dict[str, Any], folder: StoragePath, mode: Mode) -> dict[str, Any]:
    """The manifest, with the tensors of the folder's large files in their places."""
    from fulmen.checkpoints.folder import open_tensors

    tensors = open_tensors(folder)
    for where, key in manifest.get("fulmen", {}).pop("tensors", []):
        tensor = read_all(tensors[key]) if mode == "whole" else tensors[key]
        replace_at(manifest, where, lambda _, tensor=tensor: tensor)
    return manifest if mode == "whole" else _read_extras(manifest)


def _read_extras(stored: dict[str, Any]) -> dict[str, Any]:
    """Read all but the parts that a strategy loads share by share. The rest goes to code that may keep it."""
    if "state_dict" not in stored:  # only Fabric takes such a dict, and it copies what it hands on
        return stored
    own = stored.get("fulmen", {})
    large = [stored.get(key) for key in (*_BULK, *own.get("fabric", {}).get("keys", ()))]
    averages = averages_in(stored) if isinstance(stored.get("callbacks"), dict) else {}
    left = {id(each) for each in leaves([large, averages, own.get("window")], StoredTensor)}
    return map_leaves(stored, StoredTensor, lambda each: each if id(each) in left else each.read())


def read_hparams_file(path: PathLike) -> dict[str, Any]:
    """The hyperparameters in a YAML file, such as the one that a logger writes."""
    import yaml

    values = yaml.safe_load(Path(path).read_bytes())
    if not isinstance(values, dict | None):
        raise CheckpointError(f"{path} holds no hyperparameters. Give a YAML file of names and values.")
    return values or {}
