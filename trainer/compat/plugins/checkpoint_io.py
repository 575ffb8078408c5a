"""Plugins that save, load and remove checkpoints."""

import copy
from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from fulmen.checkpoints import storage
from fulmen.checkpoints.checksums import on_every_rank
from fulmen.checkpoints.errors import CheckpointError
from fulmen.checkpoints.io import PathLike, ReadMode, Snapshot, open_saved_dict
from fulmen.checkpoints.safe_types import from_safe_types
from fulmen.checkpoints.store import Store
from fulmen.strategies import Strategy
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.strategies.plugins import Plugin


class CheckpointIO(Plugin, ABC):
    """Rank 0 saves and removes. Every rank loads."""

    @abstractmethod
    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        """`checkpoint` is whole under every strategy, and holds only CPU tensors, numbers, text and containers."""

    @abstractmethod
    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """What `save_checkpoint` was given."""

    @abstractmethod
    def remove_checkpoint(self, path: PathLike) -> None: ...

    def choices(self) -> dict[str, Any]:
        return {"checkpoint_store": _PluginStore(self)}


class TorchCheckpointIO(CheckpointIO):
    """Fulmen's own files, written whole or not at all. Passing it changes nothing; a subclass can add to it."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("TorchCheckpointIO has no use for storage_options. Read them in a subclass.")
        Snapshot(checkpoint, is_folder=False, group=Group()).write(path, Group())

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint = open_saved_dict(path, weights_only, "whole")
        if not isinstance(map_location, str | torch.device):  # A function or a dict is there to keep them on the CPU.
            return checkpoint
        return map_leaves(checkpoint, torch.Tensor, lambda tensor: tensor.to(map_location))

    def remove_checkpoint(self, path: PathLike) -> None:
        storage.resolve(path).remove()

    def choices(self) -> dict[str, Any]:
        return {"checkpoint_store": None} if type(self) is TorchCheckpointIO else super().choices()


class AsyncCheckpointIO(CheckpointIO):
    """Saves through `checkpoint_io` while training goes on.

    For a Trainer it means `save_in_background=True`. The methods below serve direct calls, and subclasses.
    """

    _thread: ThreadPoolExecutor | None = None
    _job: Future[None] | None = None

    def __init__(self, checkpoint_io: CheckpointIO | None = None) -> None:
        if not isinstance(checkpoint_io, CheckpointIO | None):
            raise ConfigurationError(f"checkpoint_io={checkpoint_io!r} is not valid. Give a CheckpointIO, or None.")
        self.checkpoint_io = checkpoint_io or TorchCheckpointIO()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        self._wait()
        content = Snapshot(checkpoint, is_folder=False, group=Group(), copies=True).content
        self._thread = self._thread or ThreadPoolExecutor(1)
        self._job = self._thread.submit(
            self.checkpoint_io.save_checkpoint, content, path, storage_options=storage_options
        )

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._wait()
        return _load(self.checkpoint_io, path, weights_only=weights_only, map_location=map_location)

    def remove_checkpoint(self, path: PathLike) -> None:
        self._wait()
        self.checkpoint_io.remove_checkpoint(path)

    def teardown(self) -> None:
        self._wait()
        self.checkpoint_io.teardown()

    def _wait(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.result()

    def choices(self) -> dict[str, Any]:
        if type(self) is not AsyncCheckpointIO:
            return super().choices()
        return {**self.checkpoint_io.choices(), "saves_in_background": True}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_thread": None, "_job": None}


@dataclass(frozen=True)
class _PluginStore(Store):
    """Hands whole checkpoints to a CheckpointIO."""

    plugin: CheckpointIO
    options: Any = None

    def with_options(self, storage_options: Any) -> Store:
        return replace(self, options=storage_options)

    def chooses_folder(self, strategy: Strategy, sharded: bool | None = None) -> bool:
        if sharded:
            raise ConfigurationError(f"{type(self.plugin).__name__} writes whole checkpoints. Leave sharded=True out.")
        return False

    def write(self, snapshot: Snapshot, path: PathLike, group: Group) -> None:
        if group.rank == 0:
            self.plugin.save_checkpoint(snapshot.content, path, storage_options=self.options)

    def open(self, path: PathLike, weights_only: bool | None, mode: ReadMode, **verifying: Any) -> dict[str, Any]:
        content: dict[str, Any] = {}
        group = verifying.get("group") or Group()
        on_every_rank(group, lambda: content.update(_load(self.plugin, path, weights_only=weights_only)))
        # Loading changes containers, and the plugin may have kept these. The copy shares the tensors.
        content = copy.deepcopy(content, {id(tensor): tensor for tensor in leaves(content, torch.Tensor)})
        return from_safe_types(content, content.get("fulmen", {}).pop("conversions", []))

    def remove(self, path: PathLike) -> None:
        self.plugin.remove_checkpoint(path)


def _load(plugin: CheckpointIO, path: PathLike, **options: Any) -> dict[str, Any]:
    """The plugin's method may lack an argument for which nobody asks."""
    content = plugin.load_checkpoint(path, **{name: value for name, value in options.items() if value is not None})
    if not isinstance(content, dict):
        raise CheckpointError(f"{type(plugin).__name__}.load_checkpoint returned no dict for {path}. Return one.")
    return content
