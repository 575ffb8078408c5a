"""Whether a rank that is out of data must run a filler batch: only if the others' step communicates.

That is not known beforehand, so in a step where some rank has no batch, all vote. A rank without a batch votes at once
and waits for the result. A rank with one votes yes just before its step's first collective, or no when the step has
ended without any. Once a step has communicated, later votes are yes, and are cast at once.
"""

import threading

from fulmen.strategies.comm.group import Group

_POLL_SECONDS = 0.02


class FillerVote:
    """Call `begin` and `end` around each step of one stage. It communicates only when some rank has no batch."""

    def __init__(self, group: Group, always: bool, gathers_weights: bool) -> None:
        self.group = group
        #: The forward pass asks the other ranks for weights, over the connection that the vote uses.
        self._gathers_weights = gathers_weights
        #: The step has used a collective before, or is known to.
        self.communicates = always
        #: The last step has used one.
        self.has_communicated = False
        #: All ranks ran the last step.
        self.all_ran = True
        #: The group's count of collectives when the step began.
        self._collectives_at_begin = 0
        self._watcher: threading.Thread | None = None
        self._stop_watching = threading.Event()
        self._vote_pending = False

    def begin(self, is_filler: bool, is_uneven: bool) -> bool:
        """Whether this rank runs the step."""
        self.all_ran = True
        self._vote_pending = is_uneven
        if self._vote_pending and (self.communicates or is_filler):
            self._vote(self.communicates)
        self._collectives_at_begin = self.group.collectives_issued
        if self._vote_pending:  # The step may yet communicate for the first time.
            self.group.on_next_collective = lambda: self._vote(True)
            self._start_watcher()
        return not is_filler or self.all_ran

    def end(self) -> None:
        self.has_communicated = self.group.collectives_issued != self._collectives_at_begin
        self.communicates |= self.has_communicated
        if self.group.on_next_collective is not None:
            self.group.on_next_collective = None
            self._vote(self.communicates)

    def _vote(self, needs_all: bool) -> None:
        if self._watcher is not None:
            self._stop_watching.set()
            self._watcher.join()
            self._watcher = None
        self._cast(self.group, needs_all)

    def _cast(self, group: Group, needs_all: bool) -> None:
        if self._vote_pending:
            self._vote_pending = False
            self.all_ran = group.any(needs_all, "the vote on whether a rank without a batch must run the step")

    def _start_watcher(self) -> None:
        """A step that calls torch.distributed itself, as torchmetrics does, waits there: a thread votes for it."""
        group = self.group
        pending = group.on_next_collective
        if self._gathers_weights:  # The waiting step could not serve a filler's requests. The watchdog reports that.
            return

        def watch() -> None:
            # A step that has failed never calls `end`, but the end of the run clears `on_next_collective`.
            while not self._stop_watching.wait(_POLL_SECONDS) and group.on_next_collective is pending:
                if group.collectives_issued != self._collectives_at_begin:
                    # The first Group would call `on_next_collective`, and so wait for this very thread.
                    self._cast(Group(group.rank, group.size, group.connections), True)
                    return

        self._stop_watching.clear()
        self._watcher = threading.Thread(target=watch, name="fulmen-filler-vote", daemon=True)
        self._watcher.start()
