"""For a step that takes `dataloader_iter`, and so decides itself how many batches it reads."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fulmen.data.iterable import RankBatch
from fulmen.data.stream import BatchStream


def takes_iterator(step: Callable[..., Any]) -> bool:
    return "dataloader_iter" in inspect.signature(step).parameters


class IteratorStream:
    """A BatchStream that gives the loop one RankBatch for each step. The loop's position then counts steps."""

    _batches_read: int

    def __init__(self, stream: BatchStream) -> None:
        vars(self).update(_stream=stream, position=0, _batches_read=0, _batches=iter(()), _waiting=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self if name in vars(self) else self._stream)[name] = value

    def batches(self, epoch: int, position: int = 0, at_most: float = math.inf) -> Iterator[RankBatch]:
        self._batches = self._stream.batches(epoch, self._batches_read if position else 0, at_most)
        self._batches_read = self._stream.position
        self._waiting: RankBatch | None = None
        self.position = position
        return self._steps(math.ceil(position / self.group.size))

    def state_dict(self) -> list[dict[str, Any]]:
        return [{**state, "batches_read": self._batches_read} for state in self._stream.state_dict()]

    def load_state_dict(self, states: list[dict[str, Any]], is_inside_epoch: bool) -> None:
        self._batches_read = max(state.get("batches_read", 0) for state in states)
        self._stream.load_state_dict(states, is_inside_epoch)

    def peek(self) -> RankBatch | None:
        if self._waiting is None:
            self._waiting = next(self._batches, None)
        return self._waiting

    def take(self, batch: RankBatch) -> None:
        self._batches_read += batch.global_batches
        self._waiting = None

    def _steps(self, index: int) -> Iterator[RankBatch]:
        """Every step uses up at least one batch, so ranks that sit a step out stay in place too."""
        while (first := self.peek()) is not None:
            self.take(first)
            step = replace(first, index=index, global_batches=self.group.size)
            step.iterator = StepIterator(self, step, first)
            yield step
            index += 1


class StepIterator:
    """Gives `(batch, batch_idx, dataloader_idx)`. The batches are as the loader made them, and not on the device."""

    def __init__(self, stream: IteratorStream, step: RankBatch, first: RankBatch) -> None:
        self._stream = stream
        self._step = step
        self._newest = first
        self._has_given_first = False
        self.loader = 0

    @property
    def done(self) -> bool:
        return self._has_given_first and self._newest.is_last

    @property
    def fetched(self) -> int:
        return self._newest.index + self._has_given_first

    @property
    def length(self) -> int | None:
        return None if self._stream.length == math.inf else self._stream.length

    def __iter__(self) -> "StepIterator":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if self._has_given_first:
            self._read_further()
        self._has_given_first = True
        return self._newest.data, self._newest.index, self.loader

    def _read_further(self) -> None:
        """A batch that only some ranks have is a step by itself, in which the others get fillers."""
        is_alone = self._newest.is_last or self._newest.filler_source_rank is not None
        batch = None if is_alone else self._stream.peek()
        if batch is None or batch.filler_source_rank is not None:
            raise StopIteration
        self._stream.take(batch)
        step, self._newest = self._step, batch
        step.data = batch.data  # The hooks after the step get the newest batch.
        step.size = None if step.size is None or batch.size is None else step.size + batch.size
        step.indices = None if step.indices is None or batch.indices is None else step.indices + batch.indices
