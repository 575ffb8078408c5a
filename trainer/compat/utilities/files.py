"""Helpers for files, which may be remote."""

import os
import time
import uuid
from typing import IO, Any

import fsspec
import torch
import yaml

from fulmen.checkpoints import storage
from fulmen.checkpoints.io import PathLike, load_checkpoint
from fulmen.compat.utilities.loggers import as_params
from fulmen.loggers.base import as_plain
from fulmen.strategies import Strategy


def get_filesystem(path: PathLike, **kwargs: Any) -> Any:
    """fsspec's file system for a path or a URL."""
    return fsspec.core.url_to_fs(os.fspath(path), **kwargs)[0]


def is_local(path: PathLike) -> bool:
    return bool(fsspec.utils.get_protocol(os.fspath(path)) == "file")


def is_folder(fs: Any, path: PathLike, strict: bool = False) -> bool:
    """An object store has no empty folders, so there any path without a file counts, unless `strict`."""
    return bool(fs.isdir(path) if strict or "file" in fs.protocol else not fs.isfile(path))


def load(path_or_url: PathLike | IO[bytes], map_location: Any = None, weights_only: bool | None = None) -> Any:
    """`torch.load` for a path, a URL or an open file. A sharded checkpoint is read whole, onto the CPU."""
    if not isinstance(path_or_url, str | os.PathLike):
        return torch.load(path_or_url, map_location, weights_only=weights_only)
    source = storage.resolve(path_or_url)
    if source.is_folder():
        return load_checkpoint(path_or_url, weights_only=weights_only)
    with source.open("rb") as file:
        return load(file, map_location, weights_only)


def load_on_demand(filename: PathLike) -> Any:
    """A file of `torch.save`'s, whose tensors take memory only once they are read."""
    return torch.load(filename, "cpu", mmap=True, weights_only=True)


def save(checkpoint: Any, filepath: PathLike) -> None:
    """`torch.save`, whole or not at all."""
    destination = storage.resolve(filepath)
    temporary = destination.temporary()
    try:
        with temporary.open("wb") as file:
            torch.save(checkpoint, file)
        temporary.move(destination)
    finally:
        temporary.remove()


def migrate_checkpoint(
    checkpoint: dict[str, Any], target_version: str | None = None
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Needless: Fulmen's readers take the checkpoints of older versions as they are."""
    return checkpoint, {}


def load_hparams_from_yaml(config_yaml: PathLike, use_omegaconf: bool = True) -> dict[str, Any]:
    """The values are plain, with or without `use_omegaconf`."""
    with storage.resolve(config_yaml).open("rb") as file:
        return yaml.safe_load(file) or {}


def save_hparams_to_yaml(config_yaml: PathLike, hparams: Any, use_omegaconf: bool = True) -> None:
    """The values are plain, with or without `use_omegaconf`."""
    text = yaml.safe_dump(as_plain(as_params(hparams)), allow_unicode=True)
    with storage.resolve(config_yaml).open("wb") as file:
        file.write(text.encode())


def is_shared_filesystem(strategy: Strategy, path: PathLike | None = None, timeout: float = 3) -> bool:
    """Whether all ranks see the same files at `path`, by default the working folder. Call it on every rank."""
    if strategy.world_size == 1 or (path is not None and not is_local(path)):
        return True
    folder = os.path.realpath(os.getcwd() if path is None else path)
    if not strategy.broadcast(os.path.exists(folder)):
        raise FileNotFoundError(f"{folder} does not exist. Give a path that does.")
    marker = os.path.join(folder if os.path.isdir(folder) else os.path.dirname(folder), f".{uuid.uuid4().hex}")
    if strategy.is_global_zero:
        open(marker, "x").close()
    try:
        seen_at = os.path.join(os.path.dirname(marker), os.path.basename(strategy.broadcast(marker)))
        deadline = time.monotonic() + timeout
        while not os.path.exists(seen_at) and time.monotonic() < deadline:
            time.sleep(0.05)
        return strategy.reduce_boolean_decision(os.path.exists(seen_at), all=True)
    finally:
        if strategy.is_global_zero:
            os.remove(marker)
