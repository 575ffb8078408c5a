"""A checkpoint's containers, a file and a sharded folder: written whole or not at all, read without running code."""

import errno
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from fulmen.callbacks.averages.reading import averages_in
from fulmen.checkpoints import pickled_hparams, storage
from fulmen.checkpoints.archive import Opened, ReadMode, open_archive, read_archive, storage_address
from fulmen.checkpoints.checksums import Record, on_every_rank, verify
from fulmen.checkpoints.errors import CheckpointError, DamagedCheckpointError, explaining_damage
from fulmen.checkpoints.lazy import StoredTensor, read_all, verified_when_used
from fulmen.checkpoints.safe_types import KeyPath, from_safe_types, replace_at, to_safe_types
from fulmen.checkpoints.storage import MANIFEST, StoragePath
from fulmen.checkpoints.weights_file import open_safetensors
from fulmen.strategies import Strategy
from fulmen.strategies.comm.failures import is_lost_peer
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import Offloaded
from fulmen.utilities import rank_zero_warn

#: The version of files, and of folders whose tensors are split by rows only.
FORMAT_VERSION = 1
#: The version of a folder with a tensor that is split on another dimension. A reader of version 1 would misread it.
ANY_SPLIT_FORMAT_VERSION = 2
#: The version of a checkpoint that leaves out frozen weights. An older reader would not check the base.
WITHOUT_BASE_FORMAT_VERSION = 3

PathLike = str | os.PathLike[str]
#: In a folder, the tensors under these keys are kept in the large files even if every rank has them whole.
_BULK_KEYS = ("state_dict", "optimizer_states")


# Writing


class Snapshot:
    """A checkpoint in the types that are stored. With `copies`, it stays as it is while training goes on."""

    def __init__(self, checkpoint: dict[str, Any], *, is_folder: bool, group: Group, copies: bool = False) -> None:
        self.is_folder = is_folder
        converted = to_safe_types(checkpoint, keeps_tensors=group.rank == 0, copies=copies)
        for where, kind in converted.unsafe.items():
            if len(where) > 1 and where[0] in pickled_hparams.KEYS:
                continue
            keys = "".join(f"[{key!r}]" for key in where)
            rank_zero_warn(
                f"checkpoint{keys} is a {kind}, so the file may load only with "
                "weights_only=False. Store tensors, numbers, text, lists and dicts."
            )
        #: What rank 0 writes with `torch.save`: the whole checkpoint, or a folder's manifest.
        self.content = converted.value
        # The content may be another snapshot's, whose conversions still hold.
        header = self.content.get("fulmen", {})
        earlier = header.get("conversions", [])
        lacks_base = header.get("frozen") or header.get("fabric", {}).get("frozen")
        self.content["fulmen"] = {
            **header,
            "version": WITHOUT_BASE_FORMAT_VERSION if lacks_base else FORMAT_VERSION,
            "saved_at": time.time_ns(),
            "conversions": list(dict.fromkeys([*earlier, *converted.conversions])),
        }
        pickled_hparams.move_behind_marker(self.content, converted, checkpoint)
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
            checksums = self.content["fulmen"]["checksums"] = write_tensors(self.shards, temporary, group)
            written = list_tensors(temporary, checksums)  # This fails if the ranks do not share a file system.
            if not all(tensor.has_only_whole_rows for tensor in written.values()):
                self.content["fulmen"]["version"] = max(self.content["fulmen"]["version"], ANY_SPLIT_FORMAT_VERSION)
            self._write_content(temporary / MANIFEST)

    def _write_content(self, file: StoragePath) -> None:
        with file.writing() as stream, _writing_checksums():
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
def _writing_checksums() -> Iterator[None]:
    """`torch.save` writes checksums inside, even if the script has switched them off for its own files."""
    was_on = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(was_on)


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


def open_checkpoint(
    path: PathLike | IO[bytes], weights_only: bool | None, mode: ReadMode = "mapped", **verifying: Any
) -> dict[str, Any]:
    """A checkpoint that has a `state_dict`. The arguments are those of `open_saved_dict`."""
    return require_weights(open_saved_dict(path, weights_only, mode, **verifying), path)


def require_weights(checkpoint: dict[str, Any], path: object) -> dict[str, Any]:
    if "state_dict" not in checkpoint:
        raise DamagedCheckpointError(
            f"{path} is no checkpoint: it has no 'state_dict'. For bare weights, use module.load_state_dict."
        )
    return checkpoint


def open_saved_dict(
    path: PathLike | IO[bytes],
    weights_only: bool | None,
    mode: ReadMode,
    *,
    loads: Collection[str] | None = None,
    group: Group | None = None,
    is_verified: bool = False,
) -> dict[str, Any]:
    """What a file or a folder holds, whatever its keys are. Its large tensors stay on disk, unless `mode` is "whole".

    It is verified now, unless that has just been done and it `is_verified`. If `loads` lists the keys that the caller
    needs, the large tensors under the other keys are verified only when they are used.

    Every rank of `group` must call this. They share the work of verifying, and if one fails, all raise.
    """
    group = group or Group()
    content: dict[str, Any] = {}
    due: list[Record] = []

    def open_on_this_rank() -> object:
        nonlocal content, due
        source = _find(path) if isinstance(path, str | os.PathLike) else path
        with explaining_damage(path):
            opened = _open(source, weights_only, mode)
            if is_verified:
                for record in opened.records:
                    record.is_verified = True
            content, due = _postpone_unneeded(opened, loads)
        identity = source.identity() if isinstance(source, StoragePath) and due else None
        return identity, hash(tuple((record.checksum, record.length, record.is_verified) for record in due))

    # Each node may have its own copy of the file.
    identities = on_every_rank(group, open_on_this_rank)
    verify(due, group, [rank for rank, identity in enumerate(identities) if identity == identities[group.rank]])
    with explaining_damage(path):
        conversions = content.get("fulmen", {}).pop("conversions", [])
        return from_safe_types(content if mode == "whole" else _read_all_but_bulk(content), conversions)


def _find(path: PathLike) -> StoragePath:
    source = storage.resolve(path).readable()
    if source.exists():
        return source
    raise FileNotFoundError(f"There is no checkpoint at {source}.")


def _open(source: StoragePath | IO[bytes], weights_only: bool | None, mode: ReadMode) -> Opened:
    if not isinstance(source, StoragePath):
        return _require_readable(Opened(read_archive(source, source, weights_only), [], {}), source)
    if not source.is_whole():
        return _open_other_folder(source, weights_only, mode)
    if source.is_folder():
        manifest = open_archive(source / MANIFEST, weights_only, "whole" if mode == "whole" else "mapped")
        return _with_folder_tensors(_require_readable(manifest, source), source, mode)
    if source.path.endswith(".safetensors"):
        weights, records, left_out = open_safetensors(source)
        content: dict[str, Any] = {"state_dict": read_all(weights) if mode == "whole" else weights}
        return Opened(content | ({"fulmen": {"frozen": left_out}} if left_out else {}), records, {})
    return _require_readable(open_archive(source, weights_only, mode), source)


def _open_other_folder(folder: StoragePath, weights_only: bool | None, mode: ReadMode) -> Opened:
    """A folder that Fulmen has not written, or not to its end."""
    from fulmen.checkpoints import deepspeed

    found = deepspeed.find_tag_folder(folder)
    if found is None:
        raise DamagedCheckpointError(f"{folder} is a folder without a {MANIFEST}: unfinished, or no checkpoint.")
    opened = deepspeed.open_tag_folder(found, weights_only)
    return Opened(read_all(opened.content), [], {}) if mode == "whole" else opened


def _require_readable(opened: Opened, source: object) -> Opened:
    if not isinstance(opened.content, dict):
        raise ValueError(f"it holds a {type(opened.content).__name__}, not a dict")
    version = opened.content.get("fulmen", {}).get("version", 0)
    if version > WITHOUT_BASE_FORMAT_VERSION:
        raise CheckpointError(
            f"{source} has format version {version}, and this Fulmen reads up to {WITHOUT_BASE_FORMAT_VERSION}. "
            "Upgrade it."
        )
    pickled_hparams.finish_reading(opened.content)
    return opened


def _with_folder_tensors(manifest: Opened, folder: StoragePath, mode: ReadMode) -> Opened:
    """The manifest, with the tensors of the folder's large files in their places."""
    from fulmen.checkpoints.folder import list_tensors

    header = manifest.content.get("fulmen", {})
    tensors = list_tensors(folder, header.pop("checksums", None))
    for where, key in header.pop("tensors", []):
        stored = tensors[key].lazy()
        tensor = stored.read() if mode == "whole" else stored
        replace_at(manifest.content, where, lambda _, tensor=tensor: tensor)
        manifest.records.extend([] if mode == "whole" else stored.records)
    return manifest


def _postpone_unneeded(opened: Opened, loads: Collection[str] | None) -> tuple[dict[str, Any], list[Record]]:
    """The content, in which the large tensors outside `loads` verify themselves; and the records of all the rest."""
    content, records, by_address = opened
    if loads is None:
        return content, records

    def mapped_record(tensor: Tensor) -> Record | None:
        return by_address.get(storage_address(tensor) or 0)

    def records_in(tree: Any) -> set[Record | None]:
        found: set[Record | None] = set()
        for tensor in leaves(tree, Tensor):
            found.update(tensor.records if isinstance(tensor, StoredTensor) else [mapped_record(tensor)])
        return found

    postponed = records_in([part for key, part in _bulk(content).items() if key not in loads])
    postponed -= records_in([content.get(key) for key in loads])

    def verifying_itself(tensor: Tensor) -> Tensor:
        record = mapped_record(tensor)
        if record is None or record.is_verified or record not in postponed:
            return tensor
        if type(tensor) is Tensor and tensor.dim() and not tensor.is_quantized:
            return verified_when_used(tensor, record)
        postponed.remove(record)  # A StoredTensor could not stand for it.
        return tensor

    if by_address:
        content = map_leaves(content, Tensor, verifying_itself)
    return content, [record for record in records if record not in postponed]


def _bulk(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What a strategy loads shard by shard, by the key that it is under."""
    header = checkpoint.get("fulmen", {})
    bulk = {"callbacks": averages_in(checkpoint), "fulmen": header.get("window")}  # A window holds gradients.
    return bulk | {key: checkpoint.get(key) for key in (*_BULK_KEYS, *header.get("fabric", {}).get("keys", ()))}


def _read_all_but_bulk(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Leave on disk only what a strategy loads shard by shard. The rest goes to code that may keep it."""
    if "state_dict" not in checkpoint:  # Only Fabric takes such a dict, and it copies what it passes on.
        return checkpoint
    bulk_ids = {id(tensor) for tensor in leaves(_bulk(checkpoint), StoredTensor)}
    return map_leaves(checkpoint, StoredTensor, lambda tensor: tensor if id(tensor) in bulk_ids else tensor.read())


def read_hparams_file(path: PathLike) -> dict[str, Any]:
    """The hyperparameters in a YAML file, such as the one that a logger writes."""
    import yaml

    class Loader(yaml.SafeLoader):
        """Lightning's loggers mark a tuple as one."""

    def as_tuple(loader: Any, node: Any) -> tuple[Any, ...]:
        return tuple(loader.construct_sequence(node, True))

    Loader.add_constructor("tag:yaml.org,2002:python/tuple", as_tuple)
    try:
        values = yaml.load(Path(path).read_bytes(), Loader)
    except yaml.YAMLError as error:
        raise CheckpointError(f"{path} is not YAML with plain values. Pass the others as keywords. {error}") from error
    if not isinstance(values, dict | None):
        raise CheckpointError(f"{path} holds no hyperparameters. Give a YAML file of names and values.")
    return values or {}
