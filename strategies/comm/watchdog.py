"""Ending a run that has stopped moving, with the name and the Python stack of the rank that is stuck.

Ranks that provably wait for each other are ended within seconds, and any other run after its timeout.
"""

import faulthandler
import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fulmen.strategies.comm import failures, launch, transfers
from fulmen.strategies.comm.deadlock import DeadlockDetector, describe_deadlock, describe_wait, top_frames
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common import torch_private

#: How long the ranks get to answer an alarm.
_ANSWER_SECONDS = 3.0


@contextmanager
def watching(group: Group, seconds: float | None = None, pulse: Callable[[], object] = lambda: None) -> Iterator[None]:
    """End the process if `pulse()` and the group's traffic stay the same for `seconds`, here or on another rank.

    Without `seconds`, only a deadlock ends it.
    """
    if seconds is None and group.size == 1:
        yield
        return
    done = threading.Event()
    watchdog = _Watchdog(group, math.inf if seconds is None else seconds, pulse, threading.get_ident())
    thread = threading.Thread(target=watchdog.watch, args=(done,), name="fulmen-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(1)


class _Watchdog:
    def __init__(self, group: Group, seconds: float, pulse: Callable[[], object], watched_thread: int) -> None:
        self._group = group
        self._seconds = seconds
        self._pulse = pulse
        self._watched_thread = watched_thread
        # The ranks talk through the store, which works while their process groups wait.
        self._store = torch_private.default_store() if group.size > 1 else None
        self._detector = DeadlockDetector(group, self._store, watched_thread) if group.size > 1 else None
        #: Stuck code may never let the watchdog's thread run again. Then faulthandler prints the stack.
        self._has_fallback = group.size > 1 and seconds < math.inf
        self._interval = min(1.0, seconds / 4)

    def watch(self, done: threading.Event) -> None:
        last_pulse = None
        idle_seconds = 0.0
        try:
            while not done.wait(self._interval):
                if self._has_fallback:
                    faulthandler.dump_traceback_later(self._seconds + 2 * self._interval + 1, file=2)
                pulse = (self._pulse(), self._group.exchange_count, sum(transfers.started.values()))
                # This counts intervals and reads no clock, so a run that was suspended as a whole is not stuck.
                idle_seconds = idle_seconds + self._interval if pulse == last_pulse else 0.0
                last_pulse = pulse
                is_stuck = idle_seconds >= self._seconds or self._store_has("alarm") or self._finds_deadlock()
                if is_stuck and not done.is_set():
                    self._end_run()
        finally:
            if self._has_fallback:
                faulthandler.cancel_dump_traceback_later()

    def _finds_deadlock(self) -> bool:
        with suppress(RuntimeError):  # The store has gone, as below.
            if self._store is not None and self._detector is not None and self._detector.check():
                self._store.set("fulmen/stuck/deadlock", "")
                return True
        return False

    def _store_has(self, *keys: str) -> bool:
        with suppress(RuntimeError):  # The store has gone with rank 0, which the run notices by itself.
            return self._store is not None and self._store.check([f"fulmen/stuck/{key}" for key in keys])
        return False

    def _end_run(self) -> None:
        try:
            reports = self._collect_reports()
            if self._group.rank == min(reports):
                is_deadlock = self._store_has("deadlock")
                text = (
                    describe_deadlock(reports) if is_deadlock else _describe(reports, self._group.size, self._seconds)
                )
                print(text, file=sys.stderr, flush=True)
                failures.record(self._group.rank, text)  # A notebook shows it in the error.
            if self._group.size > 1:
                time.sleep(2 * self._interval)  # An early exit would cut the report off.
        finally:
            launch.kill_script_copies()
            os._exit(1)

    def _collect_reports(self) -> dict[int, Any]:
        frames = top_frames(self._watched_thread)
        stack = [entry for frame in frames for entry in traceback.extract_stack(frame)]
        report = {
            "wait": describe_wait(frames[-1]),
            "is_waiting": frames[-1].f_code in (Group._finish.__code__, transfers.Transfer.wait.__code__),
            "collectives": (self._group.collectives_issued, sum(torch_private.collectives_by_group().values())),
            "stack": "".join(traceback.format_list(stack)),
        }
        if self._store is None:
            return {0: report}
        faulthandler.cancel_dump_traceback_later()
        self._store.set("fulmen/stuck/alarm", "")
        self._store.set(f"fulmen/stuck/{self._group.rank}", json.dumps(report))
        ranks = [str(rank) for rank in range(self._group.size)]
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not self._store_has(*ranks) and time.monotonic() < deadline:
            time.sleep(0.1)
        answered = filter(self._store_has, ranks)
        return {int(rank): json.loads(self._store.get(f"fulmen/stuck/{rank}")) for rank in answered}


def _describe(reports: dict[int, Any], size: int, seconds: float) -> str:
    remedy = "If it is only slow, raise Trainer(timeout=...), or under Fabric the strategy's timeout."
    lines = [f"\nNothing has moved for {seconds:g} s, so the run ends. {remedy}"]
    silent = [rank for rank in range(size) if rank not in reports]
    for rank in silent:
        lines.append(f"Rank {rank} is stuck and does not answer: it is suspended, or inside compiled code.")
    if silent:
        return "\n".join(lines)
    # Ranks may also wait inside torch. They have begun a collective that the stuck one has not.
    busy = {rank: report for rank, report in reports.items() if not report["is_waiting"]} or reports
    fewest = min(report["collectives"] for report in busy.values())
    for rank, report in busy.items():
        if report["collectives"] == fewest:
            lines.append(f"Rank {rank} is stuck here:\n{report['stack']}")
    return "\n".join(lines)
