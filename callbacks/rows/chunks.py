"""Reads the tensors of stored batches, whole or a few rows at a time. Each is verified when it is first read."""

import io
import itertools
import json
import math
import operator
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fulmen.callbacks.rows.checksums import DamagedCaptureError, damaged, tensor_checksum
from fulmen.callbacks.rows.passes import StoredBatch
from fulmen.callbacks.rows.writer import tensor_key

_FINGERPRINT = struct.Struct("<4i")


@contextmanager
def open_chunk(path: Path, name: str) -> Iterator[Any]:
    """The chunk is mapped, so only what is used of it is read. `name` is the column that is wanted."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            yield file
    except DamagedCaptureError:
        raise
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise damaged(path, error) from error
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{path} is missing, and it has rows of {name!r}.") from error


def verify(batch: StoredBatch, name: str, values: Tensor, is_extra: bool = False) -> None:
    key = tensor_key(batch.number, name, is_extra)
    if not is_extra and name not in batch.layout.runs and values.shape[:1] != (batch.size,):
        raise damaged(batch.path, f"{key} should have {batch.size} rows")
    place = len(batch.columns) + batch.layout.extras.index(name) if is_extra else batch.columns.index(name)
    if batch.checksums and tensor_checksum(values) != batch.checksums[place]:
        raise damaged(batch.path, f"{key} does not match its checksum")


class Place(NamedTuple):
    """Where a tensor lies in its chunk."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: The size of one entry along the first axis.
    entry_bytes: int


class RowReader:
    """Plain reads of some rows of a tensor. It keeps no file open or mapped, so it pickles and takes no memory."""

    def __init__(self, batches: list[StoredBatch]) -> None:
        self.batches = batches
        self._places: dict[tuple[int, str, bool], Place] = {}

    def place(self, number: int, name: str, is_extra: bool = False) -> Place:
        """Of a column, or of one of the format's own tensors, in the batch with this number."""
        if (place := self._places.get((number, name, is_extra))) is None:
            batch = self.batches[number]
            key = tensor_key(batch.number, name, is_extra)
            with open_chunk(batch.path, name) as file:
                values = file.get_tensor(key)
                verify(batch, name, values, is_extra)
                offset = _offsets(batch.path, batch.path.stat().st_mtime_ns)[key]
            place = Place(offset, values.dtype, tuple(values.shape), math.prod(values.shape[1:]) * values.itemsize)
            self._places[number, name, is_extra] = place
        return place

    def open(self) -> "closing[OpenChunks]":
        return closing(OpenChunks(self))


class OpenChunks:
    """Keeps the last chunk open. A student reads every sample through it, so it makes few tensors."""

    def __init__(self, reader: RowReader) -> None:
        self.place = reader.place
        self._batches = reader.batches
        self._path: Path | None = None
        self._file: Any = None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def read(self, number: int, name: str, start: int, stop: int, axes: int = 1) -> Tensor:
        """A column's entries from `start` to `stop`, along its first `axes` as if they were one."""
        offset, dtype, whole, _ = self.place(number, name)
        row_bytes = math.prod(whole[axes:]) * dtype.itemsize
        data = self.bytes(number, offset + start * row_bytes, (stop - start) * row_bytes)
        return _tensor_of(data, dtype, (stop - start, *whole[axes:]))

    def runs(self, number: int, name: str) -> np.ndarray:
        offset, dtype, shape, size = self.place(number, name, True)
        return np.ndarray(
            shape, np.int16 if dtype == torch.int16 else np.int32, self.bytes(number, offset, shape[0] * size)
        )

    def fingerprints(self, number: int, row: int) -> list[tuple[int, ...]]:
        offset, _, _, size = self.place(number, "fingerprints", True)
        return list(_FINGERPRINT.iter_unpack(self.bytes(number, offset + row * size, size)))

    def bytes(self, number: int, offset: int, size: int) -> bytearray:
        path = self._batches[number].path
        if path is not self._path:
            self.close()
            self._path, self._file = path, io.FileIO(path)
        data = bytearray(size)
        self._file.seek(offset)
        if self._file.readinto(data) != size:
            raise damaged(path, "it is cut short")
        return data


class Gathered:
    """Rows of one column from anywhere in the store."""

    def __init__(self) -> None:
        #: For each: its type, the shape of an entry and whether it is just one; its bytes; and its number of entries.
        self._rows: list[tuple[tuple[torch.dtype, tuple[int, ...], bool], bytearray, int]] = []

    def add(self, files: OpenChunks, number: int, name: str, start: int, tokens: int | None) -> None:
        """Read so many `tokens` from `start` on or, with None, the row `start`."""
        offset, dtype, shape, size = files.place(number, name)
        count = 1 if tokens is None else tokens
        data = files.bytes(number, offset + start * size, count * size)
        self._rows.append(((dtype, shape[1:], tokens is None), data, count))

    def tensors(self, wanted: torch.dtype | None) -> Iterator[Tensor]:
        for (dtype, shape, is_whole), alike in itertools.groupby(self._rows, operator.itemgetter(0)):
            _, parts, counts = zip(*alike, strict=True)
            values = _tensor_of(bytearray().join(parts), dtype, (sum(counts), *shape)).to(wanted or dtype)
            yield from values.unbind() if is_whole else values.split_with_sizes(counts)


def _tensor_of(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype, device="cpu")


@lru_cache(maxsize=8)
def _offsets(path: Path, version: int) -> dict[str, int]:
    """safetensors does not tell where a tensor lies. It has checked this header already."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    return {key: 8 + size + entry["data_offsets"][0] for key, entry in header.items()}
