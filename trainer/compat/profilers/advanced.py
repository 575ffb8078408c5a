"""Python's cProfile, for each action separately."""

import cProfile
import io
import marshal
import os
import pstats
from collections import defaultdict
from typing import Any

from fulmen.loops.profiler import Profiler


class AdvancedProfiler(Profiler):
    """`line_count_restriction` counts lines, or is a fraction. `dump_stats` writes a .prof file for each action."""

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        line_count_restriction: int | float = 1.0,
        dump_stats: bool = False,
    ) -> None:
        super().__init__(dirpath, filename)
        self.line_count_restriction = line_count_restriction
        self.dump_stats = dump_stats
        self.profiled_actions: dict[str, cProfile.Profile] = defaultdict(cProfile.Profile)
        #: Python runs one profile at a time, so an outer action pauses for an inner one.
        self._running: list[str] = []

    def start(self, action_name: str) -> None:
        self._switch_to([*self._running, action_name])

    def stop(self, action_name: str) -> None:
        if action_name not in self._running:
            raise ValueError(f"The action {action_name!r} is not running. Start it first.")
        running = list(self._running)
        running.remove(action_name)
        self._switch_to(running)

    def summary(self) -> str:
        self._switch_to([])
        reports = {}
        for action, profile in self.profiled_actions.items():
            text = io.StringIO()
            statistics = pstats.Stats(profile, stream=text)
            if self.dump_stats:
                self._write(self._prepare_filename(action, ".prof"), marshal.dumps(vars(statistics)["stats"]), "wb")
            statistics.strip_dirs().sort_stats("cumulative").print_stats(self.line_count_restriction)
            reports[action] = text.getvalue()
        return self._stats_to_str(reports)

    def teardown(self, stage: str | None) -> None:
        self._switch_to([])
        self.profiled_actions.clear()

    def _switch_to(self, running: list[str]) -> None:
        if self._running:
            self.profiled_actions[self._running[-1]].disable()
        self._running = running
        if running:
            self.profiled_actions[running[-1]].enable()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "profiled_actions": defaultdict(cProfile.Profile), "_running": []}
