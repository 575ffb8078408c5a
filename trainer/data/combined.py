"""CombinedLoader: several loaders as one. Alone it is a plain iterator; a Trainer splits and resumes each loader."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from fulmen.data.iterable import RankBatch, length_of
from fulmen.data.stream import BatchStream, flatten_loaders, is_loader, joined_indices
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.tree import tree_map

#: How each mode's length follows from those of the loaders.
_LENGTHS: dict[str, Any] = {"min_size": min, "max_size_cycle": max, "max_size": max, "sequential": sum}
_END: Any = object()


class CombinedLoader:
    """Gives `(batch, batch_idx, dataloader_idx)`, where `batch` has the shape of the lists and dicts in `iterables`.

    "min_size" ends with the shortest loader. "max_size_cycle" ends with the longest, and starts the others over.
    "max_size" gives None for those that have ended. "sequential" gives one loader's batches after another's.
    """

    def __init__(self, iterables: Any, mode: str = "min_size") -> None:
        require_choice("mode", mode, _LENGTHS)
        self._iterables = iterables
        self._mode = mode
        self._limits: list[int | float] | None = None
        self._iterator: Iterator[tuple[Any, int, int]] | None = None

    @property
    def iterables(self) -> Any:
        return self._iterables

    @property
    def flattened(self) -> list[Any]:
        found: list[Any] = []
        tree_map(_is_member, found.append, self._iterables)
        return found

    @flattened.setter
    def flattened(self, loaders: list[Any]) -> None:
        self._iterables = self.nested(self._one_each("loaders", loaders))

    @property
    def limits(self) -> list[int | float] | None:
        """The most batches to take from each loader. A Trainer goes by its `limit_*_batches` instead."""
        return self._limits

    @limits.setter
    def limits(self, limits: int | float | list[int | float] | None) -> None:
        if isinstance(limits, int | float):
            limits = [limits] * len(self.flattened)
        self._limits = None if limits is None else self._one_each("limits", limits)

    @property
    def sampler(self) -> Any:
        return self.nested(getattr(loader, "sampler", None) for loader in self.flattened)

    @property
    def batch_sampler(self) -> Any:
        return self.nested(getattr(loader, "batch_sampler", None) for loader in self.flattened)

    def nested(self, values: Iterable[Any]) -> Any:
        """One value for each loader, in the lists and dicts that hold the loaders."""
        remaining = iter(values)
        return tree_map(_is_member, lambda _: next(remaining), self._iterables)

    def __len__(self) -> int:
        lengths = [math.inf if (length := length_of(loader)) is None else length for loader in self.flattened]
        length = _LENGTHS[self._mode](map(min, lengths, self._limits or lengths))
        if length == math.inf:
            raise TypeError("One of the combined loaders has no length.")
        return int(length)

    def __iter__(self) -> "CombinedLoader":
        self._iterator = self._in_sequence() if self._mode == "sequential" else self._together()
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if self._iterator is None:
            raise RuntimeError("Call iter(loader) before next(loader).")
        return next(self._iterator)

    def reset(self) -> None:
        """End the running pass, and its workers."""
        self._iterator = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def as_streams(self, hook: str, limit: float, group: Group, **options: Any) -> list[BatchStream]:
        """What a Trainer reads in place of this object."""
        if type(self).__iter__ is not CombinedLoader.__iter__ or type(self).__next__ is not CombinedLoader.__next__:
            raise ConfigurationError(
                f"{type(self).__name__} changes how a CombinedLoader iterates, but the Trainer reads its loaders "
                "directly, to split and resume them. Write a plain iterable that gives the batches."
            )
        for loader in self.flattened or [self._iterables or None]:
            flatten_loaders(loader, hook)  # This refuses what is no loader.
        if self._mode != "sequential":
            return [_CombinedStream(self, hook, limit, group, **options)]
        if hook == "train_dataloader":
            raise ConfigurationError(
                'CombinedLoader(mode="sequential") is for evaluation: training_step cannot tell the loaders apart. '
                "Use another mode, or one loader over a ConcatDataset."
            )
        return [BatchStream(loader, hook, limit, group, **options) for loader in self.flattened]

    def _one_each(self, name: str, values: list[Any]) -> list[Any]:
        if len(values) != len(self.flattened):
            raise ConfigurationError(f"Got {len(values)} {name} for {len(self.flattened)} loaders. Give one each.")
        return values

    def _in_sequence(self) -> Iterator[tuple[Any, int, int]]:
        for number, loader in enumerate(self.flattened):
            limit = math.inf if self._limits is None else self._limits[number]
            for index, batch in enumerate(itertools.islice(loader, None if limit == math.inf else int(limit))):
                yield batch, index, number

    def _together(self) -> Iterator[tuple[Any, int, int]]:
        loaders = self.flattened
        iterators = [iter(loader) for loader in loaders]
        has_ended = [False] * len(loaders)
        for index in itertools.count():
            parts = []
            for number, loader in enumerate(loaders):
                part = next(iterators[number], _END)
                has_ended[number] |= part is _END
                if all(has_ended) or (part is _END and self._mode == "min_size"):
                    return
                if part is _END and self._mode == "max_size_cycle":
                    iterators[number] = iter(loader)
                    part = next(iterators[number], _END)
                parts.append(None if part is _END else part)
            if not parts or (self._limits is not None and index >= _LENGTHS[self._mode](self._limits)):
                return
            yield self.nested(parts), index, 0


class _CombinedStream(BatchStream):
    """Step k of all ranks together has batch k of each loader, whatever the number of ranks."""

    def __init__(self, combined: CombinedLoader, hook: str, limit: float, group: Group, **options: Any) -> None:
        self._combined_loader = combined
        self._mode = combined._mode
        super().__init__(combined, hook, limit, group, **options)

    def _members(self) -> list[Any]:
        return self._combined_loader.flattened

    def _is_combined(self) -> bool:
        return True

    def _local_length(self) -> float:
        if self._mode == "max_size_cycle":
            return super()._local_length()
        return _LENGTHS[self._mode](self._steps_from(0, source) for source in self.sources)

    def _combined(self, epoch: int, position: int, at_most: float) -> Iterator[RankBatch]:
        if self._mode == "max_size_cycle":
            return super()._combined(epoch, position, at_most)
        iterators = [self._open(source, epoch, position, at_most) for source in self.sources]
        return self._zip_once(iterators)

    def _zip_once(self, iterators: list[Iterator[RankBatch]]) -> Iterator[RankBatch]:
        enough = all if self._mode == "min_size" else any
        while True:
            loaded = [next(iterator, None) for iterator in iterators]
            parts = [None if part is None or part.is_filler else part for part in loaded]
            if not enough(parts):
                return
            batch = self._joined(parts, is_last=not enough(part and not part.is_last for part in parts))
            yield batch
            if batch.is_last:
                return

    def _joined(self, parts: list[Any], is_last: bool) -> RankBatch:
        present = [part for part in parts if part is not None]
        data = self._combined_loader.nested(None if part is None else part.data for part in parts)
        if self.hook != "train_dataloader":  # As in Lightning, a logged mean is weighted by the first loader's batch.
            return RankBatch(data, 0, None, present[0].size, is_last, global_batches=1)
        indices = joined_indices(present)
        return RankBatch(data, 0, indices, None if indices is None else len(indices), is_last, global_batches=1)


def _is_member(value: Any) -> bool:
    """Whether `value` is one loader, which may be a list of batches, and no list or dict of loaders."""
    if isinstance(value, Mapping):
        return False
    if not isinstance(value, list | tuple):
        return True
    return not (_holds_loader(value) or (bool(value) and all(map(_is_list_of_values, value))))


def _holds_loader(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping):
        return any(map(_holds_loader, value.values() if isinstance(value, Mapping) else value))
    return is_loader(value)


def _is_list_of_values(value: Any) -> bool:
    """A list of tensors is taken for a batch. Any other list is taken for a loader."""
    return isinstance(value, list) and not any(isinstance(item, Tensor) for item in value)
