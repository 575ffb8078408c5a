"""Writing this rank's part of the snapshots, on a thread. Nothing here communicates."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from fulmen.callbacks.averages.posthoc.runs import Entry, Run, index_file, write_file, write_json
from fulmen.checkpoints.safe_types import to_safe_types
from fulmen.checkpoints.storage import StoragePath, os_error
from fulmen.checkpoints.weights_file import safetensors_bytes
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.streams import CPU
from fulmen.strategies.engine.shards import Shard
from fulmen.strategies.offloading.tensor import Offloaded
from fulmen.strategies.offloading.tiers import Disk

#: A file holds about this much, or one larger tensor. It bounds the memory that serialising takes.
_FILE_BYTES = 2**25
#: The key of the piece that holds whatever safetensors cannot, such as a layer's extra state.
OBJECTS = ""
_PLAIN_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}

_writers: WeakSet[SnapshotWriter] = WeakSet()


class Piece(NamedTuple):
    """This rank's part of one tensor of a snapshot."""

    key: str
    #: None for a tensor that is not averaged.
    sigma_rel: float | None
    values: Tensor
    offsets: tuple[int, ...]
    #: That of the whole tensor.
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.key if self.sigma_rel is None else f"{self.key}@{self.sigma_rel:g}"


def pieces_of(tensors: dict[str, Tensor | Shard], sigma_rel: float | None, rank: int) -> list[Piece]:
    """What this rank writes: its Shards, and on rank 0 the tensors that all ranks have."""
    pieces = []
    for key, value in tensors.items():
        if isinstance(value, Tensor):
            if rank == 0:
                pieces.append(Piece(key, sigma_rel, value, (0,) * value.dim(), tuple(value.shape)))
        elif value.rows is not None and (value.rows.numel() or rank == 0):
            pieces.append(Piece(key, sigma_rel, value.rows, value.offsets, tuple(value.shape)))
    return pieces


def is_plain(value: Any) -> bool:
    """Whether safetensors can hold it."""
    if not isinstance(value, Tensor):
        return isinstance(value, Shard)
    is_ordinary = type(value) in (Tensor, torch.nn.Parameter, Offloaded, type(torch.empty(0, device=value.device)))
    return is_ordinary and value.layout is torch.strided and value.dtype in _PLAIN_TYPES


def as_piece(objects: dict[str, Any]) -> Piece:
    """The `OBJECTS`, as bytes that load without running code."""
    safe = to_safe_types(objects)
    if safe.unsafe:
        where, kind = next(iter(safe.unsafe.items()))
        raise ConfigurationError(
            f"A snapshot cannot hold the {kind} in the module's state_dict()[{where[0]!r}]. Let get_extra_state return "
            "tensors, numbers, text, lists and dicts."
        )
    stream = io.BytesIO()
    torch.save((safe.value, safe.conversions), stream)
    stream.seek(0)
    try:  # Otherwise this would show only after training.
        torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ConfigurationError(
            "A snapshot cannot hold the tensor subclasses in the module's state_dict(), because loading them would run "
            "code. Allow them with torch.serialization.add_safe_globals, here and wherever you reconstruct."
        ) from error
    data = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
    return Piece(OBJECTS, None, data, (0,), tuple(data.shape))


class SnapshotWriter:
    """Training waits only for a copy of this rank's part. After a failure nothing more is written."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: list[Future[None]] = []
        self.error: BaseException | None = None
        _writers.add(self)

    def write(
        self, entry: Entry, rank: int, changing: list[Piece], lasting: Iterable[list[Piece]], facts: dict[str, Any]
    ) -> None:
        """Each group of `lasting` pieces may well be the same as in an earlier snapshot, and then shares its files."""
        files: dict[str, list[dict[str, Any]]] = {}
        for number, pieces in enumerate(self._copied_by_file(changing)):
            self._submit(partial(self._write_pieces, files, pieces, f"{entry.path}/rank-{rank}-{number}.safetensors"))
        for group in lasting:
            for pieces in self._copied_by_file(group):
                self._submit(partial(self._write_pieces, files, pieces, None))
        self._submit(partial(write_json, entry.manifest(self.folder, rank), {**facts, "files": files}))

    def write_index(self, run: Run) -> None:
        self._submit(partial(write_json, index_file(self.folder, run.name), dataclasses.asdict(run)))

    def wait(self) -> None:
        """Until all is on disk, or `error` says why not. No thread is left."""
        if self._thread is not None:
            self._thread.shutdown()
        self._thread, self._jobs = None, []

    def _copied_by_file(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        copies: list[Piece] = []
        size = 0
        for piece in pieces:
            if copies and size + piece.values.nbytes > _FILE_BYTES:
                yield copies
                copies, size = [], 0
            if not copies and _is_on_disk(piece.values):  # Such state need not fit in memory, so the writer keeps up.
                wait(self._jobs[:-1])
            copies.append(piece._replace(values=_copy_to_host(piece.values)))
            size += piece.values.nbytes
        if copies:
            yield copies

    def _write_pieces(self, files: dict[str, Any], pieces: list[Piece], path: str | None) -> None:
        # Older versions of safetensors have no complex types.
        tensors = {piece.name: _as_real(piece.values) for piece in pieces}
        path = path or f"unaveraged/{_digest(tensors)}.safetensors"
        if not (self.folder / path).exists():
            write_file(self.folder / path, safetensors_bytes(tensors, {}))
        files.setdefault(path, []).extend(
            {
                **{"name": piece.name, "key": piece.key, "sigma_rel": piece.sigma_rel},
                **{"offsets": piece.offsets, "shape": piece.shape, "is_complex": piece.values.is_complex()},
            }
            for piece in pieces
        )
        pieces.clear()  # The caller may hold the list for longer.

    def _submit(self, work: Callable[[], None]) -> None:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "fulmen-snapshots")  # Python joins it at exit.
        self._jobs.append(self._thread.submit(self._attempt, work))

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            if self.error is None:
                work()
        except Exception as cause:
            message = (
                f"Cannot write a snapshot to {self.folder}: {cause}. Earlier snapshots are whole. Check that the disk "
                "has room and that the folder is writable."
            )
            error = os_error(cause, message)
            error.__cause__ = cause
            self.error = error
            logging.getLogger("fulmen").error(message)  # A script may end before anything can raise it.


def finish_writing(folder: StoragePath) -> None:
    """Before reading: wait for what this process is still writing there."""
    for writer in list(_writers):
        if writer.folder.path == folder.path:
            writer.wait()


def _is_on_disk(tensor: Tensor) -> bool:
    return isinstance(tensor, Offloaded) and isinstance(tensor.page.store.tier, Disk)


def _copy_to_host(tensor: Tensor) -> Tensor:
    values = tensor.loaded(CPU) if isinstance(tensor, Offloaded) else tensor.detach()
    return torch.empty(values.shape, dtype=values.dtype, device=CPU).copy_(values)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name!r}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
