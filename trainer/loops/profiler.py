"""`Trainer(profiler=...)`: where the time went. Without one, nothing is wrapped and nothing is paid."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch

from fulmen.utilities import rank_zero_info

T = TypeVar("T")
_END: Any = object()
#: A trace grows quickly, so it holds five batches. The slow first two are kept only if the run has no others.
_FIRST_BATCHES, _TRACED_BATCHES = 2, 5


class Profiler:
    """The `kind` "simple" prints a table of times, and "pytorch" writes a trace of a few steps as well."""

    def __init__(self, kind: str | None) -> None:
        self.kind = kind
        self._seconds: dict[str, float] = defaultdict(float)
        self._calls: dict[str, int] = defaultdict(int)
        self._trace: Any = None
        self._times_data = kind is not None
        self._data_seconds = 0.0

    def data_seconds(self) -> float:
        """The time spent waiting for batches. Without a profile, only the passes after the first call are timed."""
        self._times_data = True
        return self._data_seconds

    def timed(self, name: str, function: Callable[..., T]) -> Callable[..., T]:
        if self.kind is None:
            return function

        def call(*args: Any, **kwargs: Any) -> T:
            start = time.perf_counter()
            with torch.profiler.record_function(name) if self._trace else nullcontext():
                result = function(*args, **kwargs)
            self._seconds[name] += time.perf_counter() - start
            self._calls[name] += 1
            return result

        return call

    def timed_iterator(self, name: str, batches: Iterator[T]) -> Iterator[T]:
        if not self._times_data:
            return batches
        fetch = self.timed(name, next)

        def timed_batches() -> Iterator[T]:
            while True:
                start = time.perf_counter()
                batch = fetch(batches, _END)
                self._data_seconds += time.perf_counter() - start
                if batch is _END:
                    return
                yield batch
                if self._trace:
                    self._trace.step()

        return timed_batches()

    @contextmanager
    def recording(self, trace_path: Path) -> Iterator[None]:
        written: list[int] = []

        def write(trace: Any) -> None:
            if trace.step_num not in written:  # The run may end just as the second recording begins.
                trace_path.parent.mkdir(parents=True, exist_ok=True)
                trace.export_chrome_trace(str(trace_path))
                written.append(trace.step_num)

        if self.kind == "pytorch":
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # The second recording replaces the first.
            self._trace = torch.profiler.profile(schedule=_action, on_trace_ready=write)
        start = time.perf_counter()
        with self._trace or nullcontext():
            yield
        rank_zero_info(self._table(time.perf_counter() - start))
        if written:
            rank_zero_info(f"Trace written to {trace_path}")

    def _table(self, total: float) -> str:
        width = max(map(len, ["Whole run", *self._seconds]))
        lines = [f"{'':{width}}  {'calls':>8}  {'ms a call':>10}  {'seconds':>9}  {'share':>6}"]
        for name, seconds in [("Whole run", total), *sorted(self._seconds.items(), key=lambda item: -item[1])]:
            calls = self._calls.get(name, 1)
            lines.append(
                f"{name:{width}}  {calls:8}  {1000 * seconds / calls:10.3f}  {seconds:9.3f}  {seconds / total:6.1%}"
            )
        return "\n".join(lines)


def _action(batch: int) -> torch.profiler.ProfilerAction:
    actions = torch.profiler.ProfilerAction
    end = _FIRST_BATCHES + _TRACED_BATCHES
    if batch + 1 in (_FIRST_BATCHES, end):
        return actions.RECORD_AND_SAVE
    return actions.RECORD if batch < end else actions.NONE
