"""Reads what SaveActivations and SaveLogits wrote."""

import json
import operator
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.callbacks.rows.writer import FORMAT_VERSION, chunk_path, log_path, pass_folders
from fulmen.strategies.common.errors import ConfigurationError, suggest

#: The columns of a row table: the index in the data set, the step, the batch's number, and the row in that batch.
_INDEX, _STEP, _BATCH, _ROW = range(4)


class _StoredBatch(NamedTuple):
    """A batch in a chunk."""

    path: Path
    number: int
    rank: int
    loader: int
    place: int
    step: int
    size: int
    indices: Tensor | None
    columns: list[str]


class _Pass(NamedTuple):
    folder: Path
    #: The content of its index.json.
    facts: dict[str, Any]


class Column:
    """The rows of one captured tensor, in the data set's order. They stay on disk until they are indexed."""

    def __init__(self, name: str, batches: list[_StoredBatch], table: Tensor) -> None:
        self.name = name
        self._batches = batches
        #: Each row's index in the data set, and the `global_step` at which it was captured.
        self.indices = table[:, _INDEX]
        self.steps = table[:, _STEP]
        #: Each row's batch, and its row in that batch.
        self._places = table[:, _BATCH : _ROW + 1]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> Any:
        """A row; or for a slice or a list of rows one tensor, or a list of tensors if their shapes differ."""
        if isinstance(rows, tuple) or getattr(rows, "ndim", 0) > 1:
            raise IndexError("A column is indexed by its rows alone. Read them first, as in rows[name][:][:, 0].")
        if isinstance(rows, slice):
            rows = list(range(len(self))[rows])
        places = self._places[rows]
        ordered = self._read(places.reshape(-1, 2).tolist())
        if places.ndim == 1:
            return ordered[0]
        if not ordered:
            return self[0].unsqueeze(0)[:0] if len(self) else torch.empty(0)
        return torch.stack(ordered) if len({row.shape for row in ordered}) == 1 else ordered

    def _read(self, places: list[list[int]]) -> list[Tensor]:
        """The rows at these places, in their order. Each chunk is opened once."""
        from safetensors import safe_open

        wanted_by_chunk = defaultdict(list)
        for position, (batch_number, row) in enumerate(places):
            batch = self._batches[batch_number]
            wanted_by_chunk[batch.path].append((position, f"{batch.number}/{self.name}", row))
        found = {}
        for path, wanted in wanted_by_chunk.items():
            with safe_open(path, "pt") as file:  # This maps the file, so only the rows that are touched are read.
                tensors = {key: file.get_tensor(key) for key in {key for _, key, _ in wanted}}
                for position, key, row in wanted:
                    found[position] = tensors[key][row].clone()
        return [found[position] for position in range(len(places))]


class Activations(Mapping[str, Column]):
    """One loader's share of one pass: a column for each captured tensor."""

    def __init__(self, folder: Path, facts: dict[str, Any], batches: list[_StoredBatch], complete: bool) -> None:
        self.folder = folder
        self.complete = complete
        self.stage = facts["stage"]
        self.epoch = facts["epoch"]
        self.step = facts["step"]
        batches = sorted(batches, key=operator.attrgetter("place", "rank"))
        table = _row_table(batches)
        unique_rows = _without_repeats(table)
        self.indices = unique_rows[:, _INDEX]
        self.steps = unique_rows[:, _STEP]
        self._columns = {}
        for name in dict.fromkeys(name for batch in batches for name in batch.columns):
            has_column = torch.tensor([name in batch.columns for batch in batches])
            rows = unique_rows if has_column.all() else _without_repeats(table[has_column[table[:, _BATCH]]])
            self._columns[name] = Column(name, batches, rows)

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            raise KeyError(f"{name!r} was not captured. {suggest(name, self._columns)}")
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        state = "" if self.complete else ", incomplete"
        return f"<{self.stage}, epoch {self.epoch}, step {self.step}{state}: {len(self.indices)} rows of {list(self)}>"


def load_activations(
    dirpath: str | os.PathLike[str],
    stage: str | None = None,
    epoch: int | None = None,
    *,
    step: int | None = None,
    dataloader_idx: int = 0,
) -> Activations:
    """The newest pass in `dirpath` that has this stage, epoch and step, where they are given."""
    folders = reversed(pass_folders(Path(dirpath).expanduser().absolute()).values())
    passes = [_Pass(folder, _read_facts(folder)) for folder in folders if (folder / "index.json").exists()]
    if not passes:
        raise FileNotFoundError(f"{dirpath} holds no capture. Give the dirpath of a SaveActivations or a SaveLogits.")
    chosen = list(range(len(passes)))  # These are positions, as a resumed epoch also needs the passes before it.
    for name, value in {"stage": stage, "epoch": epoch, "step": step}.items():
        present = sorted({passes[position].facts[name] for position in chosen})
        if value is not None and value not in present:
            hint = suggest(value, present) if name == "stage" else f"Choose from {present}."
            raise ConfigurationError(f"{dirpath} holds no such pass with {name}={value!r}. {hint}")
        chosen = [position for position in chosen if value in (None, passes[position].facts[name])]
    for position in chosen:
        folder, facts = passes[position]
        batches, complete = _read_with_predecessors(passes[position:])
        if batches or not complete or facts["stage"] != "train":  # An epoch may have had no step to capture.
            break
    if dataloader_idx not in range(facts["loaders"]):
        raise ConfigurationError(f"dataloader_idx={dataloader_idx!r}, but the pass had {facts['loaders']} loader(s).")
    if not complete:
        warnings.warn(f"{folder} is incomplete: its run is still going or was cut off.", stacklevel=2)
    return Activations(folder, facts, [batch for batch in batches if batch.loader == dataloader_idx], complete)


def _read_facts(folder: Path) -> dict[str, Any]:
    facts = json.loads((folder / "index.json").read_text("utf-8"))
    if facts.get("version") != FORMAT_VERSION:
        raise ConfigurationError(
            f"{folder} has format version {facts.get('version')}, and this Fulmen reads {FORMAT_VERSION}. Upgrade it."
        )
    return facts


def _read_with_predecessors(passes: list[_Pass]) -> tuple[list[_StoredBatch], bool]:
    """The first of `passes`. If it resumed an epoch halfway, the earlier batches come from the passes before it."""
    folder, facts = passes[0]
    batches, complete = _read_batches(folder, facts["world_size"])
    start = facts["start"]
    for folder, earlier in passes[1:]:
        if (earlier["stage"], earlier["epoch"]) == (facts["stage"], facts["epoch"]) and earlier["start"] < start:
            earlier_batches, _ = _read_batches(folder, earlier["world_size"])
            batches += [batch for batch in earlier_batches if batch.place < start]
            start = earlier["start"]
    return batches, complete


def _read_batches(folder: Path, world_size: int) -> tuple[list[_StoredBatch], bool]:
    """The batches of a pass, and whether all ranks finished it."""
    batches = []
    finished = 0
    for rank in range(world_size):
        if not log_path(folder, rank).exists():
            continue
        with log_path(folder, rank).open(encoding="utf-8") as lines:
            # A kill may have cut the last line short.
            for entry in (json.loads(line) for line in lines if line.endswith("\n")):
                if entry.get("complete"):
                    finished += 1
                for number, batch in enumerate(entry.get("batches", [])):
                    if batch["indices"] is not None:
                        batch["indices"] = torch.tensor(batch["indices"], dtype=torch.int64)
                    batches.append(_StoredBatch(chunk_path(folder, rank, int(entry["chunk"])), number, rank, **batch))
    return batches, finished == world_size


def _row_table(batches: list[_StoredBatch]) -> Tensor:
    """For every stored row: its index, its step, the number of its batch, and its row in that batch."""
    parts = [torch.empty(0, 4, dtype=torch.int64)]
    count = 0
    for number, batch in enumerate(batches):
        rows = torch.arange(batch.size)
        indices = rows + count if batch.indices is None else batch.indices
        parts.append(torch.stack([indices, torch.full_like(rows, batch.step), torch.full_like(rows, number), rows], 1))
        count += batch.size
    return torch.cat(parts)


def _without_repeats(table: Tensor) -> Tensor:
    """Sorted by index. Of a sample that a sampler repeated, the first row stays."""
    table = table[table[:, _INDEX].argsort(stable=True)]
    is_first = torch.ones(len(table), dtype=torch.bool)
    is_first[1:] = table[1:, _INDEX] != table[:-1, _INDEX]
    return table[is_first]
