"""Reads a pass's index and row lists, and notices what is damaged or lost."""

import re
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fulmen.callbacks.rows.checksums import CHECKSUMS_VERSION, damaged, decode_line
from fulmen.callbacks.rows.fingerprints import StoredInput
from fulmen.callbacks.rows.writer import FORMAT_VERSION, chunk_path, log_path
from fulmen.strategies.common.errors import ConfigurationError

_FACTS = {"stage", "epoch", "step", "loaders", "world_size", "start"}


class Layout(NamedTuple):
    """What format 2 adds to a batch. Batches that have the same share one."""

    #: The names of the tensors beside the columns.
    extras: Sequence[str] = ()
    #: For each column that holds tokens instead of rows, the extra tensor with their runs.
    runs: dict[str, str] = {}
    #: What the fingerprints were made from.
    inputs: Sequence[StoredInput] = ()
    #: The captured sequences were as long as the first input, or shorter by one position. Otherwise None.
    shorter_by: int | None = None
    #: They had as many positions as the batch had samples, and `batch_dim` was not given.
    is_square: bool = False


class StoredBatch(NamedTuple):
    """A batch in a chunk."""

    path: Path
    number: int
    rank: int
    loader: int
    place: int
    step: int
    size: int
    indices: Any
    columns: list[str]
    #: One for each column and extra tensor, unless the pass has none.
    checksums: list[int] | None = None
    layout: Layout = Layout()


def has_begun(folder: Path) -> bool:
    """Rank 0 writes the index before anything else, so an empty folder is not damaged."""
    return (folder / "index.json").exists() or log_path(folder, 0).exists()


def read_facts(folder: Path) -> dict[str, Any]:
    """The content of the pass's index."""
    path = folder / "index.json"
    if not path.exists():
        raise damaged(path, "it is missing")
    text = path.read_bytes()
    try:
        facts = decode_line(text, needs_checksum=b'"checksums"' in text)
    except ValueError as error:
        raise damaged(path, f"it {error}") from None
    if not isinstance(facts, dict) or "version" not in facts:
        raise damaged(path, "it has no version")
    for key, name, known in (("version", "format", FORMAT_VERSION), ("checksums", "checksum", CHECKSUMS_VERSION)):
        if facts.get(key, known) not in range(1, known + 1):
            raise ConfigurationError(
                f"{folder} has {name} version {facts[key]}, and this Fulmen reads up to {known}. Upgrade it."
            )
    if missing := _FACTS - facts.keys():
        raise damaged(path, f"it lacks {sorted(missing)}")
    return facts


def read_batches(folder: Path, facts: dict[str, Any]) -> tuple[list[StoredBatch], bool]:
    """The batches of a pass, and whether all ranks finished it."""
    # The files are counted before the lists are read, because a running pass adds to both.
    chunk_counts: dict[int, int] = {}
    for path in folder.iterdir():
        if match := re.fullmatch(r"rank-(\d+)-(\d+)\.safetensors", path.name):
            rank, number = int(match[1]), int(match[2])
            chunk_counts[rank] = max(chunk_counts.get(rank, 0), number + 1)
    batches: list[StoredBatch] = []
    complete = True
    for rank in range(facts["world_size"]):
        listed, has_ended = _read_row_list(folder, rank, "checksums" in facts, batches)
        # A kill may come between a chunk and its line, but no later chunk is then written.
        if chunk_counts.get(rank, 0) > listed + (0 if has_ended else 1):
            raise damaged(log_path(folder, rank), f"the line of {chunk_path(folder, rank, listed).name} is lost")
        complete &= has_ended
    return batches, complete


def read_continued(folder: Path, facts: dict[str, Any]) -> tuple[list[StoredBatch], bool]:
    """The same, with the batches of the passes that were cut off and that this one continues."""
    batches, complete = read_batches(folder, facts)
    while name := facts.get("continues"):
        if not (folder.parent / name).is_dir():
            raise damaged(folder, f"it continues {folder.parent / name}, which is missing")
        folder = folder.parent / name
        facts = read_facts(folder)
        batches += read_batches(folder, facts)[0]
    return batches, complete


def is_finished(folder: Path, facts: dict[str, Any]) -> bool:
    """Whether each rank's list ends with its last line. It does not read the rest."""
    for path in (log_path(folder, rank) for rank in range(facts["world_size"])):
        if not path.exists():
            return False
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 80))
            if not re.search(rb'"complete": ?true.*\n', file.read()):
                return False
    return True


def _read_row_list(folder: Path, rank: int, has_checksums: bool, batches: list[StoredBatch]) -> tuple[int, bool]:
    """Add a rank's batches to `batches`. Returns its number of chunks, and whether it has finished."""
    path = log_path(folder, rank)
    if not path.exists():
        return 0, False
    chunks = 0
    names: dict[tuple[str, ...], list[str]] = {}
    layouts: dict[str, Layout] = {}

    def compact(entry: dict[str, Any]) -> dict[str, Any]:
        """As Python objects, a million indices would take many times their size on disk."""
        if not isinstance(entry.get("size"), int):  # It is not a batch.
            return entry
        if entry.get("indices") is not None:
            entry["indices"] = array("q", entry["indices"])
        if "columns" in entry:
            entry["columns"] = names.setdefault(tuple(entry["columns"]), entry["columns"])
        if layout := entry.get("layout"):
            layout["inputs"] = [StoredInput(tuple(keys), dtype, unit) for keys, dtype, unit in layout["inputs"]]
            entry["layout"] = layouts.setdefault(repr(layout), Layout(**layout))
        return entry

    with path.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n") and not re.search(rb'"crc":\d+\}.\Z', line[-24:], re.DOTALL):
                break  # A kill has cut the last line short.
            try:
                entry = decode_line(line, has_checksums, compact)
                is_last = bool(entry.get("complete"))
                if (entry.get("chunks", chunks) if is_last else entry["chunk"]) != chunks:
                    raise damaged(path, f"the line of {chunk_path(folder, rank, chunks).name} is lost or repeated")
                if is_last:
                    return chunks, True
                file = chunk_path(folder, rank, chunks)
                for number, batch in enumerate(entry["batches"]):
                    checksums = entry["checksums"][number] if has_checksums else None
                    batches.append(StoredBatch(file, number, rank, **batch, checksums=checksums))
            except ValueError as error:
                raise damaged(path, f"line {chunks + 1} {error}") from None
            except (KeyError, TypeError, AttributeError):
                raise damaged(path, f"line {chunks + 1} is not in the format") from None
            chunks += 1
    return chunks, False
