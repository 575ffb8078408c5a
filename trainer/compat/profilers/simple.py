"""A table of the time that each action took."""

import math
import os
import time
from collections import defaultdict

from fulmen.loops.profiler import Profiler

_INNER = " (inner)"


class SimpleProfiler(Profiler):
    """`recorded_durations` has each call's seconds, of all runs. With `extended`, the table has counts and shares."""

    def __init__(
        self, dirpath: str | os.PathLike[str] | None = None, filename: str | None = None, extended: bool = True
    ) -> None:
        super().__init__(dirpath, filename)
        self.extended = extended
        self.current_actions: dict[str, float] = {}
        self.recorded_durations: dict[str, list[float]] = defaultdict(list)
        self.start_time = time.perf_counter()
        self._earlier_calls: dict[str, int] = {}

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        self.start_time = time.perf_counter()
        self._earlier_calls = {name: len(durations) for name, durations in self.recorded_durations.items()}

    def start(self, action_name: str) -> None:
        while action_name in self.current_actions:  # A script's own action may have the name of one of the loop's.
            action_name += _INNER
        self.current_actions[action_name] = time.perf_counter()

    def stop(self, action_name: str) -> None:
        now = time.perf_counter()
        if action_name not in self.current_actions:
            raise ValueError(f"The action {action_name!r} is not running. Start it first.")
        while action_name + _INNER in self.current_actions:
            action_name += _INNER
        self.recorded_durations[action_name].append(now - self.current_actions.pop(action_name))

    def summary(self) -> str:
        """The table of the newest run."""
        total = time.perf_counter() - self.start_time
        runs = {name: times[self._earlier_calls.get(name, 0) :] for name, times in self.recorded_durations.items()}
        actions = sorted(((name, len(times), math.fsum(times)) for name, times in runs.items() if times), key=_slowest)
        rows = [["", "calls", "ms a call", "seconds", "share"]]
        for name, calls, seconds in [("Whole run", 1, total), *actions]:
            rows.append([name, str(calls), f"{1000 * seconds / calls:.3f}", f"{seconds:.3f}", f"{seconds / total:.1%}"])
        width = max(len(row[0]) for row in rows)
        columns = (1, 2, 3, 4) if self.extended else (2, 3)
        return "\n".join(row[0].ljust(width) + "".join(row[column].rjust(12) for column in columns) for row in rows)


def _slowest(action: tuple[str, int, float]) -> float:
    return -action[2]
