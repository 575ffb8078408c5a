"""Reads the tensors of stored batches, whole or a few rows at a time. Each is verified when it is first read."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.callbacks.rows.checksums import DamagedCaptureError, damaged, tensor_checksum
from fulmen.callbacks.rows.passes import StoredBatch
from fulmen.callbacks.rows.writer import tensor_key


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

    def read(
        self, number: int, name: str, start: int = 0, stop: int | None = None, is_extra: bool = False, axes: int = 1
    ) -> Tensor:
        """The tensor's entries from `start` to `stop`, along its first `axes` as if they were one."""
        offset, dtype, whole = self.place(number, name, is_extra)
        length, shape = math.prod(whole[:axes]), whole[axes:]
        count, row_bytes = (length if stop is None else stop) - start, math.prod(shape) * dtype.itemsize
        if not count * row_bytes:
            return torch.empty(count, *shape, dtype=dtype, device="cpu")
        data, path = bytearray(count * row_bytes), self.batches[number].path
        with open(path, "rb", buffering=0) as file:
            file.seek(offset + start * row_bytes)
            if file.readinto(data) != len(data):
                raise damaged(path, "it is cut short")
        return torch.frombuffer(data, dtype=dtype).view(count, *shape)

    def fingerprints(self, number: int, row: int) -> list[list[int]]:
        return self.read(number, "fingerprints", row, row + 1, is_extra=True).tolist()[0]


@lru_cache(maxsize=8)
def _offsets(path: Path, version: int) -> dict[str, int]:
    """safetensors does not tell where a tensor lies. It has checked this header already."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    return {key: 8 + size + entry["data_offsets"][0] for key, entry in header.items()}
