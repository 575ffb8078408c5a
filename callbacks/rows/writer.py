"""Writes captured batches to disk in the background. docs/capture.md describes the format."""

import itertools
import mmap
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fulmen.callbacks.rows.checksums import CHECKSUMS_VERSION, encode_line, tensor_checksum
from fulmen.strategies.common.streams import has_streams, record_event

FORMAT_VERSION = 2
#: Tiny batches make a chunk at this count, so that its header stays quick to read and a kill loses little.
_MAX_BATCHES_PER_CHUNK = 256
#: A pass that can be continued writes a chunk this often, and at first after few batches, so that a kill loses little.
_MAX_SECONDS, _PARTS_OF_PASS = 30, 8
#: Such an early chunk has at least this size, beside which its header and its line are small.
_MIN_BYTES = 10 * 2**10
#: Batches of selected values are joined up to this size. Their entries in the header could otherwise outweigh them.
_JOINED_BYTES = 2**20
#: A copy this large stays off the heap, which would fragment as the copies outlive the model's own tensors.
_MMAP_BYTES = 2**17


def pass_folders(dirpath: Path) -> dict[int, Path]:
    """The passes by number, oldest first."""
    found = (re.fullmatch(r"pass-([0-9]+)", path.name) for path in dirpath.glob("pass-*"))
    return dict(sorted((int(match[1]), dirpath / match[0]) for match in found if match))


def log_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.jsonl"


def chunk_path(folder: Path, rank: int, number: int) -> Path:
    return folder / f"rank-{rank}-{number:05}.safetensors"


def tensor_key(number: int, name: str, is_extra: bool = False) -> str:
    """The name in a chunk of a batch's column, or of one of the format's own tensors."""
    return f"{number}{':' if is_extra else '/'}{name}"


def begin_pass(dirpath: Path, **facts: Any) -> str:
    """Make a folder that no earlier or concurrent run has used. Returns its name."""
    dirpath.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(max(pass_folders(dirpath), default=-1) + 1):
        folder = dirpath / f"pass-{number:05}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    write_index(folder, facts)
    return folder.name


def write_index(folder: Path, facts: dict[str, Any]) -> None:
    draft = folder / "index.tmp"
    draft.write_bytes(encode_line({"version": FORMAT_VERSION, "checksums": CHECKSUMS_VERSION, **facts}))
    draft.replace(folder / "index.json")


@dataclass
class Batch:
    """One step's tensors on the host, with the samples along their first axis, or else their tokens."""

    loader: int
    #: Orders the batches of one rank. Batches that the ranks compute at the same time have the same place.
    place: int
    step: int
    indices: list[int] | None = None
    columns: dict[str, Tensor] = field(default_factory=dict)
    #: The events of copies from an accelerator that may still be under way.
    copies: list[Any] = field(default_factory=list)
    size: int | None = None
    #: The fingerprints and the runs of real tokens. `runs` names the latter for each column of tokens.
    extras: dict[str, Tensor] = field(default_factory=dict)
    runs: dict[str, str] = field(default_factory=dict)
    #: These three are described with `passes.Layout`.
    inputs: list[Any] = field(default_factory=list)
    shorter_by: int | None = None
    is_square: bool = False
    #: Whether it may be stored as one batch with its neighbours.
    may_join: bool = False
    #: They raise if the values must not be stored. The writer calls them, so that the step need not wait for a device.
    checks: list[Callable[[], None]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.columns.values())

    def put(self, name: str, tensor: Tensor, dtype: torch.dtype, is_extra: bool = False) -> None:
        """Always a copy, for the model may go on to change `tensor` in place."""
        size = tensor.numel() * dtype.itemsize
        is_async = has_streams(tensor.device)
        if is_async or size < _MMAP_BYTES:
            host = torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=is_async)
        else:
            host = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(tensor.shape)
        (self.extras if is_extra else self.columns)[name] = host.copy_(tensor.detach(), non_blocking=is_async)
        if is_async:
            self.copies.append(record_event(tensor.device))

    def describe(self) -> dict[str, Any]:
        """The batch's entry in its rank's log."""
        size = len(next(iter(self.columns.values()))) if self.size is None else self.size
        return {
            "loader": self.loader,
            "place": self.place,
            "step": self.step,
            "size": size,
            "indices": self.indices,
            "columns": list(self.columns),
            "layout": self.layout(),
        }

    def layout(self) -> dict[str, Any]:
        layout = {"extras": list(self.extras), "runs": self.runs, "inputs": self.inputs}
        return {**layout, "shorter_by": self.shorter_by, "is_square": self.is_square}


def _joined(batches: list[Batch]) -> Iterator[Batch]:
    """Neighbours of one kind as one batch, where they have indices."""

    def kind(batch: Batch) -> object:
        if batch.indices is None or not batch.may_join:
            return id(batch)
        shapes = [(name, tensor.dtype, tensor.shape[1:]) for name, tensor in batch.columns.items()]
        return batch.loader, batch.step, shapes, {**batch.layout(), "is_square": None}

    for _, alike in itertools.groupby(batches, kind):
        group: list[Batch] = []
        for batch in alike:
            if group and sum(member.nbytes for member in (*group, batch)) > _JOINED_BYTES:
                yield _join(group)
                group = []
            group.append(batch)
        yield _join(group)


def _join(group: list[Batch]) -> Batch:
    first = group[0]
    extras = {}
    for name in first.extras:
        parts = [batch.extras[name] for batch in group]
        if name in first.runs.values():
            starts = itertools.accumulate((batch.size or 0 for batch in group), initial=0)
            runs = torch.cat(
                [part + part.new_tensor([start, 0, 0]) for part, start in zip(parts, starts, strict=False)]
            )
            extras[name] = runs.short() if (runs < 2**15).all() else runs.int()
        else:
            extras[name] = torch.cat(parts)
    if len(group) == 1:
        return replace(first, extras=extras)
    columns = {name: torch.cat([batch.columns[name] for batch in group]) for name in first.columns}
    indices = [index for batch in group for index in batch.indices or ()]
    is_square = all(batch.is_square for batch in group)
    return replace(first, columns=columns, extras=extras, indices=indices, size=len(indices), is_square=is_square)


class PassWriter:
    """One data rank's share of a pass. It holds two chunks at most: one that fills, and one that is being written."""

    def __init__(self, folder: Path, rank: int, chunk_bytes: int, writes_early: bool = False) -> None:
        from safetensors.torch import save_file

        self.folder = folder
        self.rank = rank
        self.chunk_bytes = chunk_bytes
        #: The names of all columns so far.
        self.names: set[str] = set()
        self._save_file = save_file
        self._batches: list[Batch] = []
        self._bytes = 0
        self._chunks = 0
        self._writes_early = writes_early
        self._batches_before = 0
        self._chunk_began = time.monotonic()
        self._writing: Future[None] | None = None
        folder.mkdir(parents=True, exist_ok=True)  # This node may not share rank 0's disk.
        log_path(folder, rank).touch(exist_ok=False)
        self._thread = ThreadPoolExecutor(1, "fulmen-capture")

    def add(self, batch: Batch) -> None:
        self.names.update(batch.columns)
        self._batches.append(batch)
        self._bytes += batch.nbytes
        if self._bytes >= self.chunk_bytes or len(self._batches) >= _MAX_BATCHES_PER_CHUNK or self._is_due():
            self._submit_chunk()
        elif self._writing is not None and self._writing.done():
            self._wait()  # This reports a failure at once, rather than a chunk later.

    def _is_due(self) -> bool:
        is_large_part = self._bytes >= _MIN_BYTES and len(self._batches) >= self._batches_before // _PARTS_OF_PASS
        return self._writes_early and (is_large_part or time.monotonic() - self._chunk_began > _MAX_SECONDS)

    def flush(self) -> None:
        """Returns when all batches so far are in files."""
        self._submit_chunk()
        self._wait()

    def close(self, complete: bool) -> None:
        try:
            self.flush()
            if complete:
                self._log({"complete": True, "chunks": self._chunks})
        finally:
            self._thread.shutdown()

    def _submit_chunk(self) -> None:
        self._wait()  # A slow disk slows the run down instead of filling the memory.
        if self._batches:
            self._writing = self._thread.submit(self._write, self._batches, self._chunks)
            self._batches_before += len(self._batches)
            self._chunk_began = time.monotonic()
            self._batches = []
            self._bytes = 0
            self._chunks += 1

    def _wait(self) -> None:
        if self._writing is not None and (error := self._writing.exception()):
            raise OSError(f"The capture could not be written to {self.folder}: {error}") from error

    def _write(self, batches: list[Batch], number: int) -> None:
        for batch in batches:
            for copy in batch.copies:
                copy.synchronize()
            for check in batch.checks:
                check()
        batches = list(_joined(batches))
        tensors: dict[str, Tensor] = {}
        checksums = []
        for position, batch in enumerate(batches):
            named = {tensor_key(position, name): tensor for name, tensor in batch.columns.items()}
            named |= {tensor_key(position, name, is_extra=True): tensor for name, tensor in batch.extras.items()}
            checksums.append([tensor_checksum(tensor) for tensor in named.values()])
            tensors |= named
        path = chunk_path(self.folder, self.rank, number)
        self._save_file(tensors, path)
        shutil.copymode(log_path(self.folder, self.rank), path)  # safetensors lets only the owner read its files.
        # A chunk counts once its line is whole, so a kill at any moment leaves a readable pass.
        self._log({"chunk": number, "batches": [batch.describe() for batch in batches], "checksums": checksums})

    def _log(self, entry: dict[str, Any]) -> None:
        with log_path(self.folder, self.rank).open("ab") as file:
            file.write(encode_line(entry))
