"""Finding ranks that wait for each other in different collectives, long before the timeout.

A collective cannot end until all ranks of its process group have begun it. So a rank that is blocked in one waits for
those that have issued fewer collectives on that group. If all ranks are blocked and these waits form a cycle, no rank
can ever go on. A slow rank is not blocked, and so is never part of a finding.
"""

import graphlib
import json
import linecache
import sys
import threading
import traceback
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from fulmen.strategies.comm import transfers
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.torch_private import collectives_by_group

_COLLECTIVES_MODULE = dist.distributed_c10d.__name__
_CAUSE_AND_REMEDY = (
    "The ranks wait for each other in different collectives, so the run ends. A rank inside a direct torch.distributed "
    "call cannot answer the others, which may need it to gather a weight, to reduce gradients, or to go on.\n"
    "Every rank must make that call. If they all do, call trainer.strategy.barrier() (or fabric.barrier()) just before "
    "it, or use self.all_gather or trainer.strategy.reduce in its place. If torchmetrics makes the call, compute the "
    "metric on every rank at the end of the epoch. With global_batch_size, batch_idx differs from rank to rank, so "
    "choose the moment by trainer.global_step."
)


class _Wait(NamedTuple):
    """What a blocked rank tells the others. Process groups go by their names."""

    process_group: str
    #: The number of the collective for which it waits.
    number: int
    collectives: dict[str, int]
    #: Grows for as long as the rank stays blocked, which tells a present wait from one that has ended.
    checks: int


class DeadlockDetector:
    """A thread of every rank calls `check` about once a second. Only a rank that stays blocked uses the store."""

    def __init__(self, group: Group, store: Any, watched_thread: int) -> None:
        self._group = group
        self._store = store
        self._watched_thread = watched_thread
        self._keys = [f"fulmen/waiting/{rank}" for rank in range(group.size)]
        self._collectives: dict[str, int] = {}
        self._checks = 0
        #: On rank 0: the waits of all ranks when they were first seen to form a cycle.
        self._suspected: list[_Wait] = []

    def check(self) -> bool:
        """True, on rank 0 only, if the ranks are in a deadlock."""
        self._checks += 1
        before, self._collectives = self._collectives, collectives_by_group() | dict(transfers.started)
        frame = top_frames(self._watched_thread)[-1]
        place = _blocked_at(frame, before, self._group) if before == self._collectives else None
        if place is None:
            self._suspected = []
            return False
        self._store.set(self._keys[self._group.rank], json.dumps(_Wait(*place, before, self._checks)))
        if self._group.rank > 0 or not self._store.check(self._keys):
            return False
        waits = [_Wait(*json.loads(value)) for value in self._store.multi_get(self._keys)]
        if not _has_cycle(waits):
            self._suspected = []
            return False
        if [wait[:3] for wait in waits] != [wait[:3] for wait in self._suspected]:
            self._suspected = waits
        return all(now.checks > first.checks for now, first in zip(waits, self._suspected, strict=True))


def top_frames(thread: int) -> list[FrameType]:
    """The top frame of `thread`; and after it that of autograd's, which runs the hooks of a backward pass on a GPU."""
    frames = sys._current_frames()
    top_frame = frames.pop(thread)
    if not top_frame.f_globals.get("__name__", "").startswith("torch.autograd"):
        return [top_frame]
    frames.pop(threading.main_thread().ident or 0, None)
    # Python has not started autograd's threads, so their stacks do not begin in `threading`.
    foreign = [frame for frame in frames.values() if traceback.extract_stack(frame)[0].filename != threading.__file__]
    return [top_frame, *foreign[:1]]


def describe_wait(top_frame: FrameType) -> str:
    """Where a blocked thread is, as the end of a sentence."""
    call = "a split layer, for its tensor peers" if _waits_for_dtensor(top_frame) else "a torch.distributed collective"
    for frame, _ in traceback.walk_stack(top_frame):
        if frame.f_code is Group._meet.__code__:
            return f"for all ranks at {frame.f_locals['tag']}"
        if frame.f_code in (Group.exchange_messages.__code__, transfers.Transfer.wait.__code__):
            return "for the other ranks to help it gather a weight or reduce gradients"
        if frame.f_globals.get("__name__") == _COLLECTIVES_MODULE:
            call = f"torch.distributed.{frame.f_code.co_name}"
    return f"in {call}"


def describe_deadlock(reports: dict[int, Any]) -> str:
    """Each report has a rank's `wait` and `stack`. Ranks at the same place are named together."""
    ranks_at: dict[tuple[str, str], list[int]] = {}
    for rank, report in reports.items():
        ranks_at.setdefault((report["wait"], report["stack"]), []).append(rank)
    stacks, waits = [], []
    for (wait, stack), ranks in ranks_at.items():
        names = ", ".join(map(str, ranks))
        waits.append(f"Rank {names} waits {wait}." if len(ranks) == 1 else f"Ranks {names} wait {wait}.")
        stacks.append(f"{waits[-1]} The stack:\n{stack}")
    return "\n".join(["", *stacks, *waits, _CAUSE_AND_REMEDY])


def _blocked_at(frame: FrameType, collectives: dict[str, int], group: Group) -> tuple[str, int] | None:
    """The process group and the number of the collective for which the thread with this top frame waits, if it does."""
    if frame.f_code is transfers.Transfer.wait.__code__:  # Later ones may have been started.
        return frame.f_locals["self"].channel, frame.f_locals["self"].number
    if frame.f_code is Group._finish.__code__:
        process_group = frame.f_locals["self"].control
    elif frame.f_globals.get("__name__") == _COLLECTIVES_MODULE:
        process_group = frame.f_locals.get("group")
    elif frame.f_globals.get("__name__") == "torch.autograd.graph" and group.connections.awaited_in_backward:
        process_group = group.connections.awaited_in_backward
    elif group.connections.awaited_by_dtensors and _waits_for_dtensor(frame):
        process_group = group.connections.awaited_by_dtensors
    elif linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).partition("#")[0].strip().endswith(".wait()"):
        process_group = None  # The handle of an `async_op` does not tell its group.
    else:
        return None
    name = getattr(process_group or dist.group.WORLD, "group_name", None)
    return None if name is None else (name, collectives.get(name, 0))


def _waits_for_dtensor(top_frame: FrameType) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top_frame))
    caller = next((name for name in modules if not name.startswith(("torch._ops", "torch._library"))), None)
    return caller == "torch.distributed._functional_collectives"


def _has_cycle(waits: list[_Wait]) -> bool:
    # Ranks that wait at the same collective share a node, or the graph would grow with the square of their number.
    places = [(wait.process_group, wait.number) for wait in waits]
    waits_for = {
        (name, count): {
            place for place, other in zip(places, waits, strict=True) if other.collectives.get(name, count) < count
        }
        for name, count in set(places)
    }
    try:
        graphlib.TopologicalSorter(waits_for).prepare()
    except graphlib.CycleError:
        return True
    return False
