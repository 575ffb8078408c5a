"""Fetching split tensors for the rank that touches them, and merging what the ranks write to them into the shards.

Each rank works on a copy of its own, as it would under DDP, until the copies are merged:

| The ranks                      | and the shards get                                                      |
|--------------------------------|-------------------------------------------------------------------------|
| all wrote the same             | those values. Nothing is sent.                                          |
| wrote differently in a hook    | the values of the first rank that wrote                                 |
| wrote differently in a step    | each rank's changed elements; the first rank's, where they disagree     |
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from fulmen.strategies.comm import transfers
from fulmen.strategies.comm.group import Group
from fulmen.strategies.comm.mesh import Mesh
from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common import allocator, streams, torch_private
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.shared_memory import warn_of_shared_memory
from fulmen.strategies.engine.layout import ROWS, Partition
from fulmen.strategies.engine.placements.split_tensor import Key, SplitTensor

_SYNC = "the merging of written weights"


class WholeCopies:
    """The split tensors of one module."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._device = device
        self._group = mesh.data
        self._shard_group: Any = None
        self.rows = Partition((ROWS,), mesh.sizes, mesh.world.rank)
        self._process = os.getpid()
        self._requests: RequestChannel | None = None
        self._tensors: weakref.WeakValueDictionary[Key, SplitTensor] = weakref.WeakValueDictionary()
        self.touched: dict[Key, SplitTensor] = {}
        self.in_step = False
        #: This rank has begun the backward pass of a step, and others may not have.
        self.in_backward = False
        self.autocast_dtype: torch.dtype | None = None
        self.device_mesh = mesh.device_mesh(device.type)
        self.placements = (*[Replicate()] * (self.device_mesh.ndim - 1), Shard(0))
        #: For shards that rest on the host.
        self.uploads, self.downloads = streams.CopyStream(device), streams.CopyStream(device)

    def add(self, tensor: Tensor, shard: Tensor, key: Key, name: str, placeholder: Tensor | None = None) -> SplitTensor:
        """Every rank must add the same keys."""
        split = self._tensors[key] = SplitTensor(tensor, shard, key, name, self, placeholder)
        return split

    def connect(self, group: Group, requests: RequestChannel, shard_group: Any) -> None:
        self._group = group
        self._thread = threading.get_ident()
        self._requests = requests
        self._shard_group = shard_group
        requests.handlers["fetch"] = self._gather
        requests.handlers["fetch exactly"] = self._gather_exactly
        requests.handlers["merge"] = self._merge

    def disconnect(self) -> None:
        self._requests = None

    @contextmanager
    def stepping(self) -> Iterator[None]:
        outer = self.in_step
        self.in_step = True
        try:
            yield
        finally:
            self.in_step = outer

    @property
    def may_round(self) -> bool:
        """Whether a block that is called now can do with weights in autocast's type."""
        return self.in_step and self.autocast_dtype is not None

    def prepare_for_writes(self) -> None:
        """The host runs ahead of the device, and must not write to shards that a gather has yet to read."""
        self.uploads.finish()

    # Reading

    def fetch(self, split: SplitTensor, is_needed_exactly: bool = False) -> Tensor:
        """The whole values, in new memory. This rank may ask alone."""
        if self._requests is None or os.getpid() != self._process:
            raise ConfigurationError(
                f"{split.name} is sharded, and the other ranks cannot be asked for their parts: the run has ended, or "
                "this is a loader's worker. Use a copy.deepcopy that was made during the run, or load a checkpoint."
            )
        if not (self._requests.is_thread_safe or self._is_runs_thread()):
            raise ConfigurationError(
                f"{split.name} is sharded, and only the run's thread can fetch it. Give yours `weight.detach()`."
            )
        fetched: list[Any] = []
        kind = "fetch exactly" if is_needed_exactly else "fetch"
        gather = self._requests.handlers[kind]
        self._requests.request((kind, split.key), lambda: fetched.append(gather(split.key)))
        if fetched[0] is None:
            raise ConfigurationError(f"The other ranks have freed {split.name}. Keep `parameter.grad.clone()` instead.")
        return fetched[0]

    def _is_runs_thread(self) -> bool:
        return threading.get_ident() == self._thread or torch_private.is_in_backward()

    def _gather_exactly(self, key: Key) -> Tensor | None:
        """For a weight that was gathered in 16 bits. It will not be again."""
        self._tensors[key].is_needed_exactly = True
        return self._gather(key)

    def _can_gather_gradient(self, split: SplitTensor | None) -> bool:
        exists, in_backward = zip(*self._exchange((split is not None, self.in_backward)), strict=True)
        if split is not None and len(set(in_backward)) > 1:
            rank_zero_warn(
                f"Only some ranks' steps have read {split.name}, so it may hold part of the present batch's gradient. "
                "Read it on every rank, or in a hook such as on_after_backward."
            )
        return all(exists)

    def _gather(self, key: Key) -> Tensor | None:
        split = self._tensors.get(key)
        is_gradient = key[2] > 0
        if (is_gradient and not self._can_gather_gradient(split)) or split is None:
            return None
        with torch_private.plain_computation():
            ranks, rank = self._shard_group.size(), self._shard_group.rank()
            rows = -(-split.shape[0] // ranks)
            padded = split.shard.new_zeros(ranks, rows, *split.shape[1:], device=self._device)
            padded[rank, : len(split.shard)] = split.shard
            transfers.all_gather(self._shard_group, padded.view(ranks, -1)).wait()
            allocator.count_temporary(self._device, padded.nbytes)
            whole = padded.flatten(0, 1)[: split.shape[0]]
            # With padding behind it, a saved copy would hold that too.
            return whole.data if whole.numel() == padded.numel() else whole.clone()

    def refresh(self) -> None:
        """After the shards have changed: bring the copies that someone still refers to up to date."""
        for split in list(self.touched.values()):
            if split.is_stale and split.is_in_use and not split.is_gradient:
                split.make_whole()

    # Freeing and writing

    def free_unused(self) -> None:
        """Free the copies to which nothing refers. One that was written to goes only if all ranks merge it now."""
        for split in list(self.touched.values()):
            if split.is_kept or split.is_in_use or split.whole is None:
                continue
            if split.written_checksum() is None:
                split.free()
            elif self._requests is None or not self._requests.request_jointly(("merge", split.key), or_at=_SYNC):
                split.is_kept = True

    def free_unwritten(self) -> None:
        """This never communicates."""
        for split in list(self.touched.values()):
            if not split.is_in_use and split.written_checksum() is None:
                split.free()

    def merge_gradients(self) -> None:
        """Before a backward pass that no exchange precedes. It costs one only for a gradient that was written."""
        assert self._requests is not None
        for key, split in sorted(self.touched.items()):
            if not split.is_gradient or split.written_checksum() is None:
                continue
            if not self._requests.request_jointly(("merge", key), or_at=_SYNC):
                raise ConfigurationError(
                    f"Only some ranks' steps have written to {split.name}, and the others have added to it since. "
                    "Write to it on every rank, or in a hook such as on_before_backward."
                )

    def sync(self, gradients_only: bool = False) -> None:
        """Merge the writes. Every rank must call this, and no rank reads the old shards afterwards."""
        if self._group.is_settled:
            return
        splits = [split for split in self.touched.values() if split.is_gradient or not gradients_only]
        weights = (split for split in splits if not split.is_gradient)
        warn_of_shared_memory((split.name, split.whole) for split in weights if split.whole is not None)
        written = [split.key for split in splits if split.written_checksum() is not None]
        for key in sorted(set().union(*self._group.gather_if_any(written, _SYNC))):
            self._merge(key)
        for split in splits:
            split.is_kept = False
            split.forget_writes()
            if not split.is_in_use:
                split.free()

    def _merge(self, key: Key) -> None:
        split = self._tensors.get(key)
        report = None if split is None else (split.written_checksum(), split.was_used_in_step, split.is_in_use)
        reports = self._exchange(report)
        if split is None or None in reports:  # a gradient that is no longer a parameter's
            return
        checksums, in_step, in_use = zip(*reports, strict=True)
        writers = [rank for rank, checksum in enumerate(checksums) if checksum is not None]
        if not writers:
            return
        split.changes += 1
        self.prepare_for_writes()
        with torch_private.plain_computation():
            if len(set(checksums)) == 1:
                merged = split.whole
                split.shard.zero_() if merged is None else split.shard.copy_(self.rows.local(merged))
            else:
                self._unite(split, writers if any(in_step[rank] for rank in writers) else writers[:1])
                merged = self._gather(key) if any(in_use) else None
            if not split.is_in_use:
                split.free()
            elif merged is not None and split.whole is not None:
                split.update(merged)
                split.forget_writes()

    def _unite(self, split: SplitTensor, writers: list[int]) -> None:
        """Give the shard the elements that these ranks have changed."""
        group = self._group
        before = split.shard.clone()
        is_taken = torch.zeros_like(before, dtype=torch.bool)
        disagrees = False
        for writer in writers:
            values = before.new_zeros(split.shape, device=self._device)
            if writer == group.rank and split.whole is not None:
                values.copy_(split.whole)
            dist.broadcast(values, group=group.channel(), group_src=writer)
            rows = self.rows.local(values).to(before.device)
            is_changed = rows != before
            disagrees |= bool((is_changed & is_taken & ~rows.isclose(split.shard, atol=1e-6)).any())
            split.shard.copy_(rows.where(is_changed & ~is_taken, split.shard))
            is_taken |= is_changed
        if any(self._exchange(disagrees)):
            rank_zero_warn(
                f"The ranks wrote different values to {split.name} in a step, and those of rank {writers[0]} are kept. "
                "One device would give another result. Compute the values from all ranks' data, with self.all_gather."
            )

    def _exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, from inside a collective that all have joined."""
        return [received for _, received in self._group.exchange_messages((_SYNC, value))]
