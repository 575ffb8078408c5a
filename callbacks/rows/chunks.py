"""Reads the tensors of stored batches, whole or a few rows at a time. Each is verified when it is first read."""

import json
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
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
            place = self._places[number, name, is_extra] = Place(offset, values.dtype, tuple(values.shape))
        return place

    def open(self, number: int) -> "OpenBatch":
        return OpenBatch(self, number)


class OpenBatch:
    """A context with the batch's chunk open. A student reads every sample through it, so it avoids small tensors."""

    def __init__(self, reader: RowReader, number: int) -> None:
        self._reader = reader
        self._number = number
        self.batch = reader.batches[number]
        self._file: Any = None

    def __enter__(self) -> "OpenBatch":
        return self

    def __exit__(self, *error: object) -> None:
        if self._file is not None:
            self._file.close()

    def read(self, name: str, start: int, stop: int, axes: int = 1) -> Tensor:
        """A column's entries from `start` to `stop`, along its first `axes` as if they were one."""
        offset, dtype, whole = self._reader.place(self._number, name)
        shape = whole[axes:]
        row_bytes = math.prod(shape) * dtype.itemsize
        if not (size := (stop - start) * row_bytes):
            return torch.empty(stop - start, *shape, dtype=dtype, device="cpu")
        values = torch.frombuffer(self._bytes(offset + start * row_bytes, size), dtype=dtype)
        return values.view(-1, *shape) if shape else values

    def runs(self, name: str) -> np.ndarray:
        offset, dtype, (count, _) = self._reader.place(self._number, name, True)
        return np.frombuffer(self._bytes(offset, count * 3 * dtype.itemsize), f"<i{dtype.itemsize}").reshape(count, 3)

    def fingerprints(self, row: int) -> list[tuple[int, ...]]:
        offset, _, (_, inputs, _) = self._reader.place(self._number, "fingerprints", True)
        size = inputs * _FINGERPRINT.size
        return list(_FINGERPRINT.iter_unpack(self._bytes(offset + row * size, size)))

    def _bytes(self, offset: int, size: int) -> bytearray:
        self._file = self._file or open(self.batch.path, "rb", buffering=0)  # noqa: SIM115
        data = bytearray(size)
        self._file.seek(offset)
        if self._file.readinto(data) != size:
            raise damaged(self.batch.path, "it is cut short")
        return data


@lru_cache(maxsize=8)
def _offsets(path: Path, version: int) -> dict[str, int]:
    """safetensors does not tell where a tensor lies. It has checked this header already."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    return {key: 8 + size + entry["data_offsets"][0] for key, entry in header.items()}
