"""A stage's batches, with the ranks in step: in each step, every rank gets a batch or learns that it has none."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from fulmen.data.iterable import IterableSource, RankBatch, not_exact
from fulmen.data.map_style import MapStyleSource, make_source
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError


def flatten_loaders(loaders: Any, hook: str) -> list[Any]:
    """The loaders in a loader, or in nested lists and dicts of them. A list of batches is one loader."""
    if _is_collection(loaders):
        members = loaders.values() if isinstance(loaders, Mapping) else loaders
        return [loader for member in members for loader in flatten_loaders(member, hook)]
    is_sequence = hasattr(type(loaders), "__getitem__") and not isinstance(loaders, Dataset)  # `iter` takes it too.
    if isinstance(loaders, str) or not (isinstance(loaders, Iterable) or is_sequence):
        raise ConfigurationError(
            f"{hook} gave a {type(loaders).__name__}, which is no loader. Give a DataLoader or another iterable."
        )
    return [loaders]


def make_streams(loaders: Any, hook: str, limit: float, group: Group, **options: Any) -> "list[BatchStream]":
    """Training loaders make one stream, and other loaders one each. An object with `as_streams` decides for itself."""
    if hasattr(type(loaders), "as_streams"):
        return loaders.as_streams(hook, limit, group, **options)
    members = [loaders] if hook == "train_dataloader" else flatten_loaders(loaders, hook)
    return [BatchStream(member, hook, limit, group, **options) for member in members]


class BatchStream:
    """One loader, or several whose batches come together until the longest has ended."""

    def __init__(
        self,
        loaders: Any,
        hook: str,
        limit: float,
        group: Group,
        *,
        split: bool,
        same_batches: bool = False,
        may_be_empty: bool = False,
        as_one_process: bool = False,
    ) -> None:
        """`hook` is the name of the hook that gives such loaders, and `limit` the stage's `limit_*_batches`.

        With `as_one_process`, that limit and the seeds of loading do not depend on the number of ranks.
        """
        self.loaders = loaders
        self.hook = hook
        self.limit = limit
        self.group = group
        self._may_be_empty = may_be_empty
        self._as_one_process = as_one_process
        self.sources = [self._source_for(loader, split=split, same_batches=same_batches) for loader in self._members()]
        self.is_split = all(isinstance(source, MapStyleSource) for source in self.sources)
        self.length = self.measure()
        #: Where the last call of `batches` began. A resume with other batches moves it.
        self.position = 0
        #: In this epoch they have, so that the position does not tell each loader's place.
        self._goes_by_samples = False

    def measure(self) -> Any:
        """The number of steps, or infinity if it is not known. Every rank must call this."""
        self.length = max(self.group.gather(self._local_length(), "measuring the data"))
        if self.length == 0 and not self._may_be_empty:
            raise self._no_batches_error()
        return self.length

    def batches(self, epoch: int, position: int = 0, at_most: float = math.inf) -> Iterator[RankBatch]:
        """This rank's batches of `epoch`, after the first `position` batches of all ranks together.

        Loading begins at once. Every rank must iterate to the end.
        """
        source = self.sources[0]
        if self._is_combined():
            batches = self._combined(epoch, position, at_most)
        else:
            batches = self._open(source, epoch, position, at_most)
        self.position = position
        if position:
            self._agree_on_resumed_place()
        else:
            self._goes_by_samples = False
        first_index = math.ceil(self.position / self.group.size)
        if source.ranks == self.group.size and not self._is_combined():
            return self._sync_by_count(batches, first_index)
        return self._sync_by_message(batches, first_index)

    def state_dict(self) -> list[dict[str, Any]]:
        """This rank's place in each loader."""
        return [{**source.state_dict(), "by_samples": self._goes_by_samples} for source in self.sources]

    def load_state_dict(self, states: list[dict[str, Any]], is_inside_epoch: bool) -> None:
        """The next call of `batches` goes on in the epoch in which `states` were taken, or begins the one after it."""
        if len(states) != len(self.sources):
            not_exact(f"the checkpoint has {len(states)} training loader(s), and this run has {len(self.sources)}")
        self._goes_by_samples = any(state.get("by_samples") for state in states)
        for source, state in zip(self.sources, states, strict=False):
            if is_inside_epoch:
                source.resume_epoch(state)
            else:
                source.resume_before_epoch(state)

    def _source_for(self, loader: Any, **options: Any) -> IterableSource:
        is_training = self.hook == "train_dataloader"
        return make_source(loader, self.group, is_training=is_training, seeds_loading=self._as_one_process, **options)

    def _members(self) -> list[Any]:
        return flatten_loaders(self.loaders, self.hook)

    def _is_combined(self) -> bool:
        return _is_collection(self.loaders)

    def _local_length(self) -> float:
        if any(source.count() == 0 for source in self.sources):
            return 0
        return max(self._steps_from(0, source) for source in self.sources)

    def _open(self, source: IterableSource, epoch: int, position: int, at_most: float) -> Iterator[RankBatch]:
        stop = self._stop(source)
        if at_most < math.inf:
            cap = int(at_most) * source.ranks
            stop = cap if stop is None else min(stop, cap)
        is_whole = at_most == math.inf and isinstance(self.limit, float) and self.limit == 1
        return source.batches(epoch, self._start(source, position), stop, is_whole)

    def _agree_on_resumed_place(self) -> None:
        """Each rank may have a loader of its own, which alone has changed or cannot find its place."""
        place = max(source.start * self.group.size // source.ranks for source in self.sources)
        has_changed = any(source.has_changed for source in self.sources)
        doubts = [doubt for source in self.sources for doubt in source.doubts]
        places, changes, all_doubts = zip(*self.group.gather((place, has_changed, doubts), "a resume"), strict=True)
        if any(changes):
            self.position = max(places)
            self._goes_by_samples = True
        for doubt in dict.fromkeys(itertools.chain(*all_doubts)):
            not_exact(doubt)
        for source in self.sources:
            source.doubts.clear()

    def _sync_by_count(self, batches: Iterator[RankBatch], first_index: int) -> Iterator[RankBatch]:
        """All ranks share one loader, so each can count which of them have a batch. Rank 0 always has one."""
        batch = None
        for batch in batches:
            if batch.global_batches < self.group.size:
                self._share_filler(batch, source_rank=0)
            yield batch
        if batch is None and first_index == 0:
            raise self._no_batches_error()

    def _sync_by_message(self, batches: Iterator[RankBatch], first_index: int) -> Iterator[RankBatch]:
        """Each rank has separate data, so in every step the ranks tell each other whether they have a batch."""
        size = self.group.size
        for index in itertools.count(first_index):
            batch = next(batches, None) or RankBatch.filler(index, is_last=True, global_batches=size)
            messages = self.group.gather_numbers((not batch.is_filler, batch.is_last), "loading a batch")
            ranks_with_data = [rank for rank, (has_data, _) in enumerate(messages) if has_data]
            if not ranks_with_data:
                if index == 0:
                    raise self._no_batches_error()
                return
            batch.index = index
            batch.global_batches = size
            batch.is_last = all(is_last for _, is_last in messages)
            if len(ranks_with_data) < size:
                self._share_filler(batch, source_rank=ranks_with_data[0])
            yield batch
            if batch.is_last:
                return

    def _share_filler(self, batch: RankBatch, source_rank: int) -> None:
        """Send the data of `source_rank` to the ranks that have none. Every rank must call this."""
        batch.filler_source_rank = source_rank
        data = self.group.broadcast(batch.data, source_rank, "sending a filler batch to the ranks without one")
        if batch.is_filler:
            batch.data = data

    def _combined(self, epoch: int, position: int, at_most: float) -> Iterator[RankBatch]:
        """A batch of each loader in every step. Shorter loaders start over. Loading begins at once."""
        iterators = [source.endless_batches(epoch, self._start(source, position)) for source in self.sources]
        steps_left = [min(at_most, self._steps_from(source.start, source)) for source in self.sources]
        return self._zip_batches(iterators, steps_left)

    def _zip_batches(self, iterators: list[Iterator[RankBatch]], steps_left: list[float]) -> Iterator[RankBatch]:
        """`_sync_by_message` sets the index and `global_batches` of these."""
        while max(steps_left) > 0:
            parts = [part for iterator in iterators if (part := next(iterator, None)) is not None]
            if len(parts) < len(iterators):
                return
            # A loader without a length has infinitely many steps left, until it gives its last batch.
            steps_left = [0 if part.is_last else steps - 1 for part, steps in zip(parts, steps_left, strict=True)]
            yield self._joined(parts, is_last=max(steps_left) <= 0)

    def _joined(self, parts: list[RankBatch], is_last: bool) -> RankBatch:
        indices = joined_indices(parts)
        data = _nested_like(self.loaders, (part.data for part in parts))
        return RankBatch(data, 0, indices, None if indices is None else len(indices), is_last, global_batches=1)

    def _steps_from(self, start: int, source: IterableSource) -> float:
        """How many batches this rank gets from the source's batch `start` on. Infinite if that is not known."""
        stop = self._stop(source)
        return math.inf if stop is None else source.local_count(stop - start)

    def _start(self, source: IterableSource, position: int) -> int:
        """The source's batch at `position`, which counts the batches of all ranks."""
        return position if source.ranks == self.group.size else math.ceil(position / self.group.size)

    def _stop(self, source: IterableSource) -> int | None:
        """How many of the source's batches an epoch takes, or None if it takes all and they cannot be counted."""
        count = source.count()
        if isinstance(self.limit, int):
            limit = self.limit if self._as_one_process else self.limit * source.ranks
            return limit if count is None else min(count, limit)
        setting = f"limit_{self.hook.removesuffix('_dataloader')}_batches={self.limit}"
        if count is None:
            if self.limit != 1:
                raise ConfigurationError(f"{setting} is a fraction, but the loader has no length. Give a count.")
            return None
        stop = int(count * self.limit)
        if count > 0 and stop == 0:
            raise ConfigurationError(f"{setting} leaves none of {count} batches. Give at least {1 / count}.")
        return stop

    def _no_batches_error(self) -> ConfigurationError:
        return ConfigurationError(
            f"{self.hook} gives no batches. Check that the data set is not empty, that drop_last=True leaves a whole "
            f"batch for each of the {self.group.size} process(es), and that it is no generator that is used up."
        )


def _is_collection(value: Any) -> bool:
    """Whether `value` is a list, tuple or dict of loaders, at any depth."""
    if not isinstance(value, list | tuple | Mapping) or not value:
        return False
    members = value.values() if isinstance(value, Mapping) else value
    return all(_is_collection(member) or is_loader(member) for member in members)


def is_loader(value: Any) -> bool:
    """Whether `value`, found inside a list or a dict, is a loader rather than a batch or a part of one."""
    is_data = isinstance(value, list | tuple | Mapping | Tensor | str | bytes) or hasattr(value, "__array__")
    return isinstance(value, Iterable) and not is_data and not hasattr(value, "to")


def joined_indices(parts: list[RankBatch]) -> list[Any] | None:
    """The indices of all samples in `parts`, or None unless every loader tells them."""
    indices = []
    for part in parts:
        if part.indices is None:
            return None
        indices += part.indices
    return indices


def _nested_like(loaders: Any, batches: Iterator[Any]) -> Any:
    """One batch for each loader, in the lists and dicts that hold the loaders."""
    if not _is_collection(loaders):
        return next(batches)
    if isinstance(loaders, Mapping):
        return {key: _nested_like(member, batches) for key, member in loaders.items()}
    members = [_nested_like(member, batches) for member in loaders]
    return members if isinstance(loaders, list) else tuple(members)
