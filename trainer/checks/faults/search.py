"""Which of the recent batches is at fault, and in it which samples. Every rank must make the same calls."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, default_collate

from fulmen.checks.faults import layers
from fulmen.checks.faults.replay import TAG, Batch, Outcome, Replayer, set_random_state
from fulmen.checks.faults.samples import Narrowed, narrow, take_rows
from fulmen.checks.faults.state import ObjectState
from fulmen.metrics.batch_size import guess_batch_size
from fulmen.optim.recent import BatchRecord
from fulmen.strategies.comm.messages import encode
from fulmen.strategies.common.torch_private import version

if TYPE_CHECKING:
    from fulmen.loops.parts import Session

#: Of an update with more failing batches, only these are looked into.
_MOST_FAULTS = 4


@dataclass
class Fault:
    batch: Batch
    #: In `mesh.data`.
    rank: int
    indices: list[Any] | None
    size: int
    #: None if the samples cannot be run apart.
    samples: Narrowed | None
    #: Sentences about the layer.
    where: list[str]
    #: The samples were told apart by their rows, which need not be in the order of `indices`.
    may_be_reordered: bool


class Search:
    def __init__(self, session: Session, replayer: Replayer) -> None:
        self._session = session
        self._group = session.strategy.mesh.data
        self._replayer = replayer
        #: Sentences about what could not be tried.
        self.gaps: list[str] = []
        loader = session.trainer.train_dataloader
        self._loader = loader if isinstance(loader, DataLoader) and loader.batch_sampler is not None else None
        #: From before the first load: a data set may draw from its own generator, or open a file that workers inherit.
        self._loader_state: ObjectState | None = None
        # A collate function or a hook may sort the samples, as for a packed sequence.
        is_stacked = self._loader is not None and self._loader.collate_fn is default_collate
        self._keeps_order = is_stacked and not session.data.has_transfer_hooks

    def find(self, records: list[BatchRecord]) -> list[Fault]:
        """The faults of the newest update that has any."""
        try:
            for _, update in groupby(reversed(records), lambda record: record.step):
                earlier_gaps = list(self.gaps)
                for attempt in self._versions_of(list(update)[::-1]):
                    failed_gaps, self.gaps = self.gaps, list(earlier_gaps)
                    if faults := self._find_in_update(attempt):
                        return faults
                    self.gaps = list(dict.fromkeys(failed_gaps + self.gaps))
            return []
        finally:
            if self._loader_state is not None:
                self._loader_state.restore()

    def _versions_of(self, update: list[BatchRecord]) -> list[list[BatchRecord]]:
        """On the CPU the kept batch is the step's own, which may have written to it or taken a key out of it."""
        kept = [record.data for record in update if record.data is not None and record.indices is not None]
        if not self._group.any(self._session.strategy.device.type == "cpu" and bool(kept), TAG):
            return [update]
        loaded = [record if record.indices is None else replace(record, data=None) for record in update]
        is_written = any(version(tensor) for tensor in layers.tensors_in(kept) if not tensor.is_inference())
        return [loaded, update] if self._group.any(is_written, TAG) else [update, loaded]

    def _find_in_update(self, update: list[BatchRecord]) -> list[Fault]:
        faults: list[Fault] = []
        for record in update:
            if not self._replayer.has_time:
                self._note("The search has run out of time.")
                break
            batch = self._own_batch(record)
            for rank in self._suspects(batch, record):
                if len(faults) == _MOST_FAULTS:
                    self._note("More batches of this update fail.")
                    return faults
                suspect, indices = self._shared((batch, record.indices), rank)
                faults += self._examine(suspect, indices, rank)
        return faults

    def _suspects(self, batch: Batch | None, record: BatchRecord) -> list[int]:
        """The ranks whose batch may be at fault, after all have run theirs at once."""
        has_batch = self._group.gather(batch is not None, TAG)
        if self._group.any(record.is_real and batch is None, TAG):
            self._note("Some of the batches are no longer in memory, and cannot be loaded again.")
        ranks = [rank for rank, has in enumerate(has_batch) if has]
        if len(ranks) < 2:
            return ranks
        if len(ranks) < self._group.size:
            borrowed = self._shared(batch, ranks[0])
            batch = batch or borrowed
        assert batch is not None
        outcome = self._run(batch, is_traced=True)
        if outcome.is_finite and outcome.error is None:
            return []
        is_suspect = self._group.gather(outcome.trace.has_bad_loss or bool(outcome.trace.origins), TAG)
        return [rank for rank in ranks if is_suspect[rank]] or ranks

    def _examine(self, batch: Batch, indices: list[Any] | None, rank: int) -> list[Fault]:
        """All ranks run the batch of `rank`."""
        outcome = self._run(batch, is_traced=True)
        if outcome.error is not None:
            self._note(f"A replay has raised {outcome.error}")
        if outcome.is_finite:
            return []
        size = guess_batch_size(batch.data) if indices is None else len(indices)
        samples, healthy, may_be_reordered = Narrowed([0], None) if size == 1 else None, None, False
        for arrange, is_guess in self._ways_to_arrange(batch, indices, size, rank) if size > 1 else ():

            def trial(order: list[int], arrange: Callable[[list[int]], Batch | None] = arrange) -> bool | None:
                part = arrange(order)
                result = None if part is None else self._run(part)
                return None if result is None or result.error is not None else result.is_finite

            if trial(list(range(size))) is False and (samples := narrow(size, trial, lambda: self._replayer.has_time)):
                if samples.healthy is not None and (part := arrange(samples.healthy)) is not None:
                    healthy = self._run(part, is_traced=True).trace
                may_be_reordered = is_guess
                break
        return [Fault(batch, rank, indices, size, samples, layers.describe(outcome.trace, healthy), may_be_reordered)]

    def _ways_to_arrange(
        self, batch: Batch, indices: list[Any] | None, size: int, rank: int
    ) -> list[tuple[Callable[[list[int]], Batch | None], bool]]:
        """Rows of the batch keep their augmentation. But only the collate function can build any kind of batch.

        With each way comes whether it only guesses which row holds which sample.
        """

        def by_rows(order: list[int]) -> Batch:
            return batch._replace(data=take_rows(batch.data, order)[0])

        def by_loading(order: list[int]) -> Batch | None:
            assert indices is not None
            data = self._load([indices[position] for position in order]) if self._group.rank == rank else None
            data = self._shared(None if data is None else self._transferred(data), rank)
            return None if data is None else batch._replace(data=data)

        share = 0.0
        with suppress(Exception):  # Sparse and nested tensors, among others.
            share = take_rows(batch.data, list(range(size)))[1]
        rows = [(by_rows, indices is not None and not self._keeps_order)] if share else []
        loading = [] if indices is None else [(by_loading, False)]
        return [*rows, *loading] if share == 1 and self._keeps_order else [*loading, *rows]

    def _run(self, batch: Batch, is_traced: bool = False) -> Outcome:
        outcome = self._replayer.run(batch, is_traced)
        if not is_traced:
            return outcome
        traces = self._session.strategy.mesh.tensor.gather(outcome.trace, TAG)
        return outcome._replace(trace=reduce(layers.Trace.joined, traces))

    # Getting a batch back

    def _own_batch(self, record: BatchRecord) -> Batch | None:
        if not record.is_real:
            return None
        data, device = record.data, self._session.strategy.device
        if data is None or device.type != "cpu":
            set_random_state(record.random_state, device)
            data = self._load(record.indices) if data is None else data
            data = None if data is None else self._transferred(data)
        return None if data is None else Batch(data, record.index, record.step, record.random_state)

    def _load(self, indices: list[Any] | None) -> Any:
        """These samples from the data set, collated. Their random augmentation is drawn anew."""
        if indices is None or (loader := self._loader) is None:
            return None
        self._loader_state = self._loader_state or ObjectState(loader.dataset, loader.collate_fn)
        with suppress(Exception):  # The data set may work only in a loader's worker.
            fetch_all = getattr(loader.dataset, "__getitems__", None)
            return loader.collate_fn(fetch_all(indices) if fetch_all else [loader.dataset[index] for index in indices])
        return None

    def _transferred(self, data: Any) -> Any:
        with suppress(Exception):
            return self._session.data.transfer(data)
        return None

    def _shared(self, value: Any, rank: int) -> Any:
        """The `value` of `rank`. If it cannot be sent, all ranks raise."""
        if self._group.size == 1:
            return value
        payload = None
        with suppress(Exception):
            payload = encode((TAG, value)) if self._group.rank == rank else None
        if (payload := self._group.broadcast(payload, rank, TAG)) is None:
            raise UnsendableBatchError("The batch cannot be pickled, so the other ranks cannot replay it.")
        return pickle.loads(payload)[1]

    def _note(self, gap: str) -> None:
        if gap not in self.gaps:
            self.gaps.append(gap)


class UnsendableBatchError(Exception):
    """All ranks raise it together."""
