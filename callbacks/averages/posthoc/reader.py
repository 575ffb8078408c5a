"""Reading snapshots on one machine, however many ranks wrote them and however they divided each tensor."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.callbacks.averages.posthoc.runs import Entry, damaged, read_json
from fulmen.callbacks.averages.posthoc.writer import OBJECTS
from fulmen.checkpoints.lazy import Region
from fulmen.checkpoints.safe_types import from_safe_types
from fulmen.checkpoints.storage import StoragePath
from fulmen.checkpoints.weights_file import open_safetensors


class _Part(NamedTuple):
    offsets: list[int]
    #: They are read when they are used.
    values: Tensor


@dataclass
class TensorInParts:
    shape: tuple[int, ...]
    is_complex: bool
    parts: list[_Part] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        stored = self.parts[0].values.dtype
        return stored.to_complex() if self.is_complex else stored

    def read(self, region: Region) -> Tensor:
        result = torch.empty([indices.stop - indices.start for indices in region], dtype=self.dtype, device="cpu")
        real = torch.view_as_real(result) if self.is_complex else result
        for offsets, values in self.parts:
            overlap = [
                (max(indices.start, offset), min(indices.stop, offset + length))
                for indices, offset, length in zip(region, offsets, values.shape, strict=False)
            ]
            if all(start < stop for start, stop in overlap):
                in_result = _relative_to([indices.start for indices in region], overlap)
                real[in_result] = values[_relative_to(offsets, overlap)]
        return result

    def whole(self) -> Tensor:
        return self.read(tuple(slice(0, length) for length in self.shape))

    @property
    def is_whole(self) -> bool:
        count = sum(math.prod(part.values.shape[: len(self.shape)]) for part in self.parts)
        return count == math.prod(self.shape)


def _relative_to(origin: list[int], bounds: list[tuple[int, int]]) -> Region:
    return tuple(slice(start - first, stop - first) for first, (start, stop) in zip(origin, bounds, strict=True))


class Snapshot:
    """Opening one reads its headers, and so notices a file that is missing or cut short."""

    def __init__(self, folder: StoragePath, entry: Entry, opened: dict[str, dict[str, Tensor]]) -> None:
        """`opened` holds the files that have been opened so far, which snapshots may share."""
        self.entry = entry
        manifests = [read_json(entry.manifest(folder, rank)) for rank in entry.ranks]
        facts = manifests[0]
        self.sigma_rels: list[float] = facts["sigma_rels"]
        #: The keys of the module's state dict. A tied tensor is stored under one of them.
        self.keys: list[str] = facts["keys"]
        self.aliases: dict[str, str] = facts["aliases"]
        #: By key and width. The width of a tensor that is not averaged is None.
        self.tensors: dict[tuple[str, float | None], TensorInParts] = {}
        for manifest in manifests:
            for path, pieces in manifest["files"].items():
                if path not in opened:
                    opened[path] = _open(folder / path)
                for piece in pieces:
                    self._add(piece, opened[path], folder / path)
        for (key, _), tensor in self.tensors.items():
            if not tensor.is_whole:
                raise damaged(entry.manifest(folder, 0), f"the ranks' parts of {key} do not make up the tensor")

    def _add(self, piece: dict[str, Any], tensors: dict[str, Tensor], file: StoragePath) -> None:
        if piece["name"] not in tensors:
            raise damaged(file, f"it lacks {piece['name']}")
        empty = TensorInParts(tuple(piece["shape"]), piece["is_complex"])
        tensor = self.tensors.setdefault((piece["key"], piece["sigma_rel"]), empty)
        tensor.parts.append(_Part(piece["offsets"], tensors[piece["name"]]))

    def objects(self) -> dict[str, Any]:
        """The entries of the state dict that are no plain tensors, and its `_metadata` under the key `OBJECTS`."""
        data = self.tensors[OBJECTS, None].whole().numpy().tobytes()
        return from_safe_types(*torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))


def _open(file: StoragePath) -> dict[str, Tensor]:
    if not file.exists():
        raise damaged(file, "it is missing")
    try:
        return open_safetensors(file)[0]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(file, f"it is cut short or not in the format ({error})") from error
