"""A training loader whose batches make updates of a fixed number of samples, on any number of ranks.

An update is the loader's next `per_update` batches. The ranks take them in steps of one batch each, and no step reaches
into the next update. With 4 batches to an update, 3 ranks run the steps (0, 1, 2), (3), (4, 5, 6), (7) and so on.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fulmen.data.iterable import IterableSource, RankBatch, samplers_of
from fulmen.data.map_style import MapStyleSource, StepIndices, require_splittable
from fulmen.data.stream import BatchStream
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError


def batch_size_of(loader: Any) -> int:
    """The samples in a batch of `loader`. It is an error if its batches could depend on the number of ranks."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        kind = "an IterableDataset" if isinstance(loader, DataLoader) else f"a {type(loader).__name__}"
        raise ConfigurationError(
            f"global_batch_size deals out the batches of one DataLoader over a map-style data set, but the training "
            f"data is {kind}. Give such a loader (ConcatDataset joins several data sets), or use "
            "accumulate_grad_batches instead."
        )
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(loader)):
        raise ConfigurationError(
            "global_batch_size deals out the batches itself, and those of a DistributedSampler depend on the number "
            "of processes. Remove the sampler, and give the loader shuffle=True."
        )
    batches = loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
    size = getattr(batches, "batch_size", None)
    if not hasattr(size, "__index__") or size < 1:  # type: ignore[operator]
        raise ConfigurationError(
            "global_batch_size needs the number of samples in a batch, which the training loader does not tell. Give "
            "the loader a batch_size, or its batch sampler an attribute batch_size."
        )
    return int(size)  # type: ignore[arg-type]


class GlobalBatchSource(MapStyleSource):
    def __init__(self, loader: Any, group: Group, same_batches: bool, global_batch_size: int) -> None:
        self.batch_size = batch_size_of(loader)
        require_splittable(loader)
        super().__init__(loader, group, True, same_batches, seeds_loading=True)
        self._drops_last |= getattr(loader.sampler, "drop_last", False)
        self._drops_short_update = False
        self.resize(global_batch_size)

    def resize(self, global_batch_size: int) -> None:
        self.global_batch_size = global_batch_size
        self.per_update, rest = divmod(global_batch_size, self.batch_size)
        if rest:
            lower = global_batch_size - rest
            sizes = " or ".join(str(size) for size in (lower, lower + self.batch_size) if size)
            fitting = next(size for size in range(self.batch_size, 0, -1) if global_batch_size % size == 0)
            raise ConfigurationError(
                f"global_batch_size={global_batch_size} is no multiple of the loader's batch size, {self.batch_size}. "
                f"Give global_batch_size={sizes}, or a batch size that divides it, such as {fitting}."
            )
        self.steps_per_update = math.ceil(self.per_update / self.ranks)

    @property
    def _kept_together(self) -> int:
        return self.per_update

    def local_count(self, global_count: int) -> int:
        """The steps that the epoch's first `global_count` batches take."""
        updates, rest = divmod(global_count, self.per_update)
        return updates * self.steps_per_update + math.ceil(rest / self.ranks)

    def batches(
        self, epoch: int, start: int, stop: int | None, is_whole: bool = False, cycle: bool = False
    ) -> Iterator[RankBatch]:
        self._drops_short_update = self._drops_last and is_whole  # A limit may cut an update short.
        return super().batches(epoch, start, stop, is_whole, cycle)

    def _group_into_steps(self, numbered: Iterator[tuple[int, Any]]) -> Iterator[StepIndices]:
        wanted = self.per_update - self.start % self.per_update  # A resume may begin inside an update.
        while update := list(itertools.islice(numbered, wanted)):
            if len(update) < wanted and self._drops_short_update:
                return
            for first in range(0, len(update), self.ranks):
                yield update[first : first + self.ranks]
            wanted = self.per_update


class GlobalBatchStream(BatchStream):
    def __init__(self, loader: Any, hook: str, limit: float, group: Group, size: int, **options: Any) -> None:
        self.source = GlobalBatchSource(loader, group, options["same_batches"], size)
        super().__init__(loader, hook, limit, group, **options)

    def batch_count(self) -> float:
        """The loader's batches in an epoch, or infinity if that is not known."""
        stop = self._stop(self.source)
        return math.inf if stop is None else stop

    def _source_for(self, loader: Any, **options: Any) -> IterableSource:
        return self.source

    def _no_batches_error(self) -> ConfigurationError:
        return ConfigurationError(
            f"{self.hook} gives no batches. Check that the data set is not empty, and that with drop_last=True it has "
            f"the {self.source.global_batch_size} samples of one global batch."
        )
