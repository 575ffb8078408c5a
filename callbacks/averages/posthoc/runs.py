"""The folder of snapshots, and the index of each run in it. A run is one `fit`. It changes no other run's files.

run-0001-3fa85f64.json              the snapshots that count for this run, with those that it has resumed from
run-0001-3fa85f64/step-00001000/    one snapshot of one sub-network, whose name would stand before "step"
    rank-0.json                     what this rank's files hold. It is written after them.
    rank-0-0.safetensors
unaveraged/                         the module's other tensors, named by content, so that frozen ones are there once
"""

from __future__ import annotations

import dataclasses
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from fulmen.callbacks.rows.checksums import decode_line, encode_line
from fulmen.checkpoints.errors import CheckpointError, DamagedCheckpointError
from fulmen.checkpoints.storage import StoragePath

FORMAT_VERSION = 1
_INDEX_NAME = re.compile(r"run-(\d+)-[0-9a-f]{8}\.json")


@dataclass(frozen=True)
class Entry:
    """A snapshot in an index."""

    #: From the top of the folder.
    path: str
    network: str
    #: The steps that each sub-network had taken.
    steps: dict[str, int]
    #: If `network` is the weights that several sub-networks share: those.
    owners: list[str]
    #: The ranks that write a part.
    ranks: list[int]
    #: It was taken only because a fit ended. It serves no later step, so that it does not matter where a run stopped.
    is_closing: bool
    #: All ranks have finished it. Otherwise a kill may have come first.
    is_confirmed: bool = False

    @property
    def step(self) -> int:
        return self.steps[self.network]

    def is_beyond(self, steps: Mapping[str, int]) -> bool:
        return any(step > steps.get(network, 0) for network, step in self.steps.items())

    def manifest(self, folder: StoragePath, rank: int) -> StoragePath:
        return folder / self.path / f"rank-{rank}.json"

    def counts_in(self, folder: StoragePath) -> bool:
        """Not if its writing was cut off, or if it has been deleted as a whole."""
        if self.is_confirmed:
            return (folder / self.path).exists()
        return all(self.manifest(folder, rank).exists() for rank in self.ranks)


@dataclass
class Run:
    name: str
    #: The name of the run that began the training which this one resumes.
    origin: str
    entries: list[Entry] = field(default_factory=list)
    #: The shape of each tensor in the module's state dict, and the keys that belong to each sub-network.
    shapes: dict[str, list[int]] = field(default_factory=dict)
    members: dict[str, list[str]] = field(default_factory=dict)
    #: Parameters that it has trained, if it averages only some. An older run's average of those is out of date.
    trained: list[str] = field(default_factory=list)

    @classmethod
    def new(cls, folder: StoragePath) -> Run:
        number = max(map(_number, run_names(folder)), default=0) + 1
        name = f"run-{number:04}-{uuid.uuid4().hex[:8]}"
        return cls(name, origin=name)

    @classmethod
    def read(cls, folder: StoragePath, name: str) -> Run:
        content = read_json(index_file(folder, name))
        entries = [Entry(**entry) for entry in content["entries"]]
        return cls(name, content["origin"], entries, content["shapes"], content["members"], content["trained"])

    def path_for(self, network: str, step: int) -> str:
        prefix = f"{quote(network, safe='+')}-" if network else ""
        return f"{self.name}/{prefix}step-{step:08}"

    def until(self, folder: StoragePath, steps: Mapping[str, int] | None) -> list[Entry]:
        """The snapshots that count when the sub-networks have taken these steps, or else at the run's end."""
        return [entry for entry in self.entries if not (steps and entry.is_beyond(steps)) and entry.counts_in(folder)]

    def confirm(self) -> None:
        self.entries = [dataclasses.replace(entry, is_confirmed=True) for entry in self.entries]


def index_file(folder: StoragePath, name: str) -> StoragePath:
    return folder / f"{name}.json"


def is_index(file: StoragePath) -> bool:
    return _INDEX_NAME.fullmatch(file.name) is not None


def holds_snapshots(place: StoragePath) -> bool:
    return is_index(place) or bool(run_names(place))


def run_names(folder: StoragePath) -> list[str]:
    """The newest first."""
    names = [file.name.removesuffix(".json") for file in folder.children("run-") if is_index(file)]
    return sorted(names, key=lambda name: (_number(name), name), reverse=True)


def _number(name: str) -> int:
    return int(name.split("-")[1])


def write_file(file: StoragePath, data: bytes) -> None:
    """It appears whole or not at all."""
    with file.replacement() as temporary, temporary.writing() as stream:
        stream.write(data)


def write_json(file: StoragePath, content: dict[str, Any]) -> None:
    write_file(file, encode_line({"version": FORMAT_VERSION, **content}))


def read_json(file: StoragePath) -> dict[str, Any]:
    if not file.exists():
        raise damaged(file, "it is missing")
    with file.open("rb") as stream:
        text = stream.read()
    try:
        content = decode_line(text, needs_checksum=True)
    except ValueError as error:
        raise damaged(file, f"it {error}") from None
    if content["version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{file} has format version {content['version']}, and this Fulmen reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return content


def damaged(file: StoragePath, cause: object) -> DamagedCheckpointError:
    is_in_snapshot = file.name.startswith("rank-")
    remedy = f", or delete the folder {file.parent} to do without this snapshot" if is_in_snapshot else ""
    return DamagedCheckpointError(f"{file} is damaged: {cause}. Restore the file{remedy}.")
