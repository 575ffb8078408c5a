"""Reads what SaveActivations and SaveLogits wrote."""

import itertools
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.callbacks.rows.checksums import DamagedCaptureError
from fulmen.callbacks.rows.chunks import open_chunk, verify
from fulmen.callbacks.rows.masks import token_starts
from fulmen.callbacks.rows.pairs import AMBIGUOUS_AXIS, Pairs
from fulmen.callbacks.rows.passes import StoredBatch, has_begun, read_batches, read_continued, read_facts
from fulmen.callbacks.rows.table import RowTable, batch_starts
from fulmen.callbacks.rows.token_batches import TokenBatches
from fulmen.callbacks.rows.writer import pass_folders, tensor_key
from fulmen.strategies.common.errors import ConfigurationError, suggest

#: Rows are looked up this many at a time, so that the look-up takes little memory beside the rows.
_ROWS_AT_ONCE = 2**16
_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
#: Pickles from the first release name the class so.
_StoredBatch = StoredBatch


class _Pass(NamedTuple):
    folder: Path
    #: The content of its index.json, which is empty if there is an `error`.
    facts: dict[str, Any]
    error: DamagedCaptureError | None = None


class _TokenRows:
    """A batch of tokens, which is indexed by row."""

    def __init__(self, tokens: Tensor, runs: Tensor, rows: int) -> None:
        self._tokens = tokens
        self._starts = token_starts(runs.numpy(), rows)

    def __getitem__(self, row: int) -> Tensor:
        return self._tokens[self._starts[row] : self._starts[row + 1]]


class Column:
    """The rows of one captured tensor, in the data set's order. They stay on disk until they are indexed."""

    def __init__(self, name: str, table: RowTable) -> None:
        self.name = name
        self._table = table
        #: Each row's index in the data set.
        self.indices = table.indices
        #: The numbers of the batches that have matched their checksums.
        self._verified: set[int] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_places" in state:  # The first release pickled each row's batch, and its row in that batch.
            numbers, rows = state["_places"].T
            positions = batch_starts(state["_batches"])[numbers] + rows
            state = vars(Column(state["name"], RowTable(state["_batches"], state["indices"].contiguous(), positions)))
        vars(self).update(state)

    @cached_property
    def steps(self) -> Tensor:
        """The `global_step` at which each row was captured."""
        return self._table.steps()

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Any) -> Any:
        """A row; or for a slice or a list of rows one tensor, or a list of tensors if their shapes differ."""
        if isinstance(rows, tuple) or getattr(rows, "ndim", 0) > 1:
            raise IndexError("A column is indexed by its rows alone. Read them first, as in rows[name][:][:, 0].")
        if isinstance(rows, slice):
            return self._read(range(len(self))[rows])
        indices = self.indices[rows]  # Thus any kind of index means what it does for a tensor.
        if indices.ndim:
            return self._read(torch.searchsorted(self.indices, indices.flatten()))
        number, row = self._table.locate_one(operator.index(rows) % len(self))
        [values] = self._tensors_of([number])
        return values[row].clone()

    def _read(self, samples: range | Tensor) -> Tensor | list[Tensor]:
        if not len(samples):
            return self[0].unsqueeze(0)[:0] if len(self) else torch.empty(0)
        result: Any = None
        for destinations, values, rows in self._parts(samples):
            if isinstance(values, _TokenRows):
                listed = self._read_as_list(samples)
                return torch.stack(listed) if len({row.shape for row in listed}) == 1 else listed
            if result is None:
                result = values.new_empty(len(samples), *values.shape[1:])
            if result.shape[1:] != values.shape[1:]:
                del result
                return self._read_as_list(samples)
            if result.dtype != values.dtype:
                result = result.to(torch.promote_types(result.dtype, values.dtype))
            _copy_rows(values.to(result.dtype), rows, result, destinations)
        return result

    def _read_as_list(self, samples: range | Tensor) -> list[Tensor]:
        result: list[Any] = [None] * len(samples)
        for destinations, values, rows in self._parts(samples):
            for destination, row in zip(destinations.tolist(), rows.tolist(), strict=True):
                result[destination] = values[row].clone()
        return result

    def _parts(self, samples: range | Tensor) -> Iterator[tuple[Tensor, Any, Tensor]]:
        """Batch by batch: some places among `samples`, the batch's tensor, and those samples' rows in it."""
        for first in range(0, len(samples), _ROWS_AT_ONCE):
            part = samples[first : first + _ROWS_AT_ONCE]
            numbers, rows = self._table.locate(
                torch.arange(part.start, part.stop, part.step, device="cpu") if isinstance(part, range) else part
            )
            numbers, order = numbers.sort(stable=True)
            needed, counts = (values.tolist() for values in numbers.unique_consecutive(return_counts=True))
            destinations, rows = order + first, rows[order]
            spans = dict(zip(needed, itertools.pairwise(itertools.accumulate(counts, initial=0)), strict=True))
            needed.sort(key=lambda number: str(self._table.batches[number].path))
            for number, values in zip(needed, self._tensors_of(needed), strict=True):
                start, stop = spans[number]
                yield destinations[start:stop], values, rows[start:stop]

    def _tensors_of(self, numbers: list[int]) -> Iterator[Tensor | _TokenRows]:
        """This column's tensor in each of these batches."""
        batches = self._table.batches
        for path, neighbours in itertools.groupby(numbers, key=lambda number: batches[number].path):
            with open_chunk(path, self.name) as file:
                yield from (self._checked(number, file) for number in neighbours)

    def _checked(self, number: int, file: Any) -> Tensor | _TokenRows:
        batch = self._table.batches[number]
        values, runs_name = file.get_tensor(tensor_key(batch.number, self.name)), batch.layout.runs.get(self.name)
        runs: Any = runs_name and file.get_tensor(tensor_key(batch.number, runs_name, is_extra=True))
        if number not in self._verified:
            verify(batch, self.name, values)
            if runs_name:
                verify(batch, runs_name, runs, is_extra=True)
            self._verified.add(number)
        return _TokenRows(values, runs, batch.size) if runs_name else values


def _copy_rows(source: Tensor, rows: Tensor, target: Tensor, destinations: Tensor) -> None:
    """`target[destinations] = source[rows]`, where `destinations` ascend."""
    if not source.numel():
        return
    word = _WORD_TYPES.get(source.itemsize, torch.int64)  # torch cannot index every type.
    source, target = (tensor.view(len(tensor), -1).view(word) for tensor in (source, target))
    first, last = int(destinations[0]), int(destinations[-1])
    if last - first + 1 == len(rows):
        torch.index_select(source, 0, rows, out=target[first : last + 1])
    else:
        target[destinations] = source.index_select(0, rows)


class Activations(Mapping[str, Column]):
    """One loader's share of one pass: a column for each captured tensor."""

    #: The start of the columns' names in a top-k capture. A record's keys do without it.
    _prefix = ""

    def __init__(self, folder: Path, facts: dict[str, Any], batches: list[StoredBatch], complete: bool) -> None:
        self._prefix = facts.get("prefix", "")
        self.folder = folder
        self.complete = complete
        self.stage = facts["stage"]
        self.epoch = facts["epoch"]
        self.step = facts["step"]
        batches = sorted(batches, key=operator.attrgetter("place", "rank"))
        self._table = RowTable.of(batches)
        self.indices = self._table.indices
        self._columns = {}
        for name in dict.fromkeys(name for batch in batches for name in batch.columns):
            included = {number for number, batch in enumerate(batches) if name in batch.columns}
            table = self._table if len(included) == len(batches) else RowTable.of(batches, included)
            self._columns[name] = Column(name, table)

    @cached_property
    def steps(self) -> Tensor:
        return self._table.steps()

    def paired_with(
        self,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        *,
        verify: bool = True,
        check_first: int | None = None,
        batch_first: bool = False,
    ) -> Pairs:
        """A Dataset whose item i is sample i of `dataset` and its record: a dict with its row of each column.

        Each sample is verified whenever it is read, and all of them now, or the first `check_first`. Give `collate_fn`
        if it made the captured inputs from the samples, as one that tokenises does.
        """
        batches = self._table.batches
        if not batch_first and batches and all(batch.layout.is_square for batch in batches):
            raise ConfigurationError(f"{AMBIGUOUS_AXIS} If the first is right, pass batch_first=True here.")
        keys = {name: name.removeprefix(self._prefix) for name, rows in self.items() if len(rows) == len(self.indices)}
        pairs = Pairs(dataset, self._table, keys, collate_fn, verify, f"the capture in {self.folder}")
        pairs.check(check_first)
        return pairs

    def token_batches(
        self, names: str | Sequence[str], batch_size: int, *, buffer_bytes: int = 64 * 2**20, seed: int | None = None
    ) -> TokenBatches:
        """An IterableDataset of shuffled batches of single tokens: tensors for one name, and dicts for a list."""
        columns = [self[name] for name in ([names] if isinstance(names, str) else names)]
        if not columns or not all(torch.equal(column.indices, columns[0].indices) for column in columns):
            raise ConfigurationError(f"names={names!r} is not valid. Give columns that have the same samples.")
        names = names if isinstance(names, str) else list(names)
        return TokenBatches(columns[0]._table, names, batch_size, buffer_bytes, seed)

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
    passes = [_open_pass(folder) for folder in folders if has_begun(folder)]
    if not passes:
        raise FileNotFoundError(f"{dirpath} holds no capture. Give the dirpath of a SaveActivations or a SaveLogits.")
    wanted = {"stage": stage, "epoch": epoch, "step": step}
    if passes[0].error and all(value is None for value in wanted.values()):
        raise passes[0].error
    for position in _matching(dirpath, passes, wanted):
        folder, facts, _ = passes[position]
        batches, complete, used = _read_with_predecessors(passes[position:])
        if batches or not complete or facts["stage"] != "train":  # An epoch may have had no step to capture.
            break
    for _, _, error in passes[: position + used]:
        if error:
            warnings.warn(f"Passing over a pass that may have had newer rows. {error}", stacklevel=2)
    if dataloader_idx not in range(facts["loaders"]):
        raise ConfigurationError(f"dataloader_idx={dataloader_idx!r}, but the pass had {facts['loaders']} loader(s).")
    if not complete:
        warnings.warn(f"{folder} is incomplete: its run is still going or was cut off.", stacklevel=2)
    return Activations(folder, facts, [batch for batch in batches if batch.loader == dataloader_idx], complete)


def _open_pass(folder: Path) -> _Pass:
    try:
        return _Pass(folder, read_facts(folder))
    except DamagedCaptureError as error:
        return _Pass(folder, {}, error)


def _matching(dirpath: object, passes: list[_Pass], wanted: dict[str, Any]) -> list[int]:
    """The passes that have the `wanted` facts. These are positions, as a resumed epoch also needs earlier passes."""
    chosen = [position for position, found in enumerate(passes) if not found.error]
    for name, value in wanted.items():
        present = sorted({passes[position].facts[name] for position in chosen})
        if value is not None and value not in present:
            _raise_first_error(passes)  # That may be the one.
            hint = suggest(value, present) if name == "stage" else f"Choose from {present}."
            raise ConfigurationError(f"{dirpath} holds no such pass with {name}={value!r}. {hint}")
        chosen = [position for position in chosen if value in (None, passes[position].facts[name])]
    return chosen


def _raise_first_error(passes: list[_Pass]) -> None:
    for found in passes:
        if found.error:
            raise found.error


def _read_with_predecessors(passes: list[_Pass]) -> tuple[list[StoredBatch], bool, int]:
    """The first of `passes`. If it resumed an epoch halfway, the earlier batches come from the passes before it.

    Returns the batches, whether the pass is complete, and how far into `passes` they reach.
    """
    folder, facts, _ = passes[0]
    batches, complete = read_continued(folder, facts)
    start, used = facts["start"], 1
    for count, (folder, earlier, error) in enumerate(passes, 1):
        is_same_epoch = not error and (earlier["stage"], earlier["epoch"]) == (facts["stage"], facts["epoch"])
        if is_same_epoch and earlier["start"] < start:
            batches += [batch for batch in read_batches(folder, earlier)[0] if batch.place < start]
            start, used = earlier["start"], count
    if start:
        _raise_first_error(passes)  # It may have had the epoch's first batches.
    return batches, complete, used
