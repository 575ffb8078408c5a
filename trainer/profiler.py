"""`Trainer(profiler=...)`: where the time went. Without one, nothing is wrapped and nothing is paid."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch

from fulmen.utilities import rank_zero_info

T = TypeVar("T")
_END: Any = object()
#: A trace grows quickly, so it skips the first step, warms up on the second and records five.
_TRACED_STEPS = {"wait": 1, "warmup": 1, "active": 5, "repeat": 1}


class Profiler:
    """ "simple" prints a table of times. "pytorch" writes a trace of a few steps as well."""

    def __init__(self, kind: str | None) -> None:
        self.kind = kind
        self._seconds: dict[str, float] = defaultdict(float)
        self._calls: dict[str, int] = defaultdict(int)
        self._trace: Any = None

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

    def timed_iterator(self, name: str, rounds: Iterator[T]) -> Iterator[T]:
        if self.kind is None:
            return rounds
        fetch = self.timed(name, next)

        def timed_rounds() -> Iterator[T]:
            while (turn := fetch(rounds, _END)) is not _END:
                yield turn
                if self._trace:
                    self._trace.step()

        return timed_rounds()

    @contextmanager
    def recording(self, trace_path: Path) -> Iterator[None]:
        def write(trace: Any) -> None:
            trace_path.parent.mkdir(parents=True, exist_ok=True)
            trace.export_chrome_trace(str(trace_path))
            rank_zero_info(f"Trace written to {trace_path}")

        if self.kind == "pytorch":
            self._trace = torch.profiler.profile(
                schedule=torch.profiler.schedule(**_TRACED_STEPS), on_trace_ready=write
            )
        start = time.perf_counter()
        with self._trace or nullcontext():
            yield
        if self.kind is not None:
            rank_zero_info(self._table(time.perf_counter() - start))

    def _table(self, total: float) -> str:
        width = max(map(len, ["Whole run", *self._seconds]))
        lines = [f"{'':{width}}  {'calls':>8}  {'ms a call':>10}  {'seconds':>9}  {'share':>6}"]
        for name, seconds in [("Whole run", total), *sorted(self._seconds.items(), key=lambda item: -item[1])]:
            calls = self._calls.get(name, 1)
            lines.append(
                f"{name:{width}}  {calls:8}  {1000 * seconds / calls:10.3f}  {seconds:9.3f}  {seconds / total:6.1%}"
            )
        return "\n".join(lines)
