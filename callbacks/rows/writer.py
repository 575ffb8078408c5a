"""Writes captured batches to disk in the background. docs/capture.md describes the format."""

import itertools
import mmap
import re
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fulmen.callbacks.rows.checksums import CHECKSUMS_VERSION, encode_line, tensor_checksum
from fulmen.strategies.common.streams import has_streams, record_event

FORMAT_VERSION = 1
#: Tiny batches make a chunk at this count, so that its header stays quick to read and a kill loses little.
_MAX_BATCHES_PER_CHUNK = 256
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
    draft = folder / "index.tmp"
    draft.write_bytes(encode_line({"version": FORMAT_VERSION, "checksums": CHECKSUMS_VERSION, **facts}))
    draft.rename(folder / "index.json")
    return folder.name


@dataclass
class Batch:
    """One step's tensors on the host, with the samples along their first axis."""

    loader: int
    #: Orders the batches of one rank. Batches that the ranks compute at the same time have the same place.
    place: int
    step: int
    indices: list[int] | None = None
    columns: dict[str, Tensor] = field(default_factory=dict)
    #: The events of copies from an accelerator that may still be under way.
    copies: list[Any] = field(default_factory=list)

    def put(self, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
        """Always a copy, for the model may go on to change `tensor` in place."""
        size = tensor.numel() * dtype.itemsize
        is_async = has_streams(tensor.device)
        if is_async or size < _MMAP_BYTES:
            host = torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=is_async)
        else:
            host = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(tensor.shape)
        self.columns[name] = host.copy_(tensor.detach(), non_blocking=is_async)
        if is_async:
            self.copies.append(record_event(tensor.device))

    def describe(self) -> dict[str, Any]:
        """The batch's entry in its rank's log."""
        size = len(next(iter(self.columns.values())))
        return {
            "loader": self.loader,
            "place": self.place,
            "step": self.step,
            "size": size,
            "indices": self.indices,
            "columns": list(self.columns),
        }


class PassWriter:
    """One data rank's share of a pass. It holds two chunks at most: one that fills, and one that is being written."""

    def __init__(self, folder: Path, rank: int, chunk_bytes: int) -> None:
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
        self._writing: Future[None] | None = None
        folder.mkdir(parents=True, exist_ok=True)  # This node may not share rank 0's disk.
        log_path(folder, rank).touch(exist_ok=False)
        self._thread = ThreadPoolExecutor(1, "fulmen-capture")

    def add(self, batch: Batch) -> None:
        self.names.update(batch.columns)
        self._batches.append(batch)
        self._bytes += sum(tensor.nbytes for tensor in batch.columns.values())
        if self._bytes >= self.chunk_bytes or len(self._batches) >= _MAX_BATCHES_PER_CHUNK:
            self._submit_chunk()
        elif self._writing is not None and self._writing.done():
            self._wait()  # This reports a failure at once, rather than a chunk later.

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
            self._batches = []
            self._bytes = 0
            self._chunks += 1

    def _wait(self) -> None:
        if self._writing is not None and (error := self._writing.exception()):
            raise OSError(f"The capture could not be written to {self.folder}: {error}") from error

    def _write(self, batches: list[Batch], number: int) -> None:
        tensors = {}
        for position, batch in enumerate(batches):
            for copy in batch.copies:
                copy.synchronize()
            for name, tensor in batch.columns.items():
                tensors[f"{position}/{name}"] = tensor
        checksums = [[tensor_checksum(tensor) for tensor in batch.columns.values()] for batch in batches]
        path = chunk_path(self.folder, self.rank, number)
        self._save_file(tensors, path)
        shutil.copymode(log_path(self.folder, self.rank), path)  # safetensors lets only the owner read its files.
        # A chunk counts once its line is whole, so a kill at any moment leaves a readable pass.
        self._log({"chunk": number, "batches": [batch.describe() for batch in batches], "checksums": checksums})

    def _log(self, entry: dict[str, Any]) -> None:
        with log_path(self.folder, self.rank).open("ab") as file:
            file.write(encode_line(entry))
