"""Whether a rank that is out of data must run a filler batch: only if the others' step communicates."""

from fulmen.strategies.group import Group
from fulmen.stream import Round


class Lockstep:
    """Brackets the steps of one stage. It communicates only in a round where some rank has no batch."""

    def __init__(self, group: Group, always: bool) -> None:
        self.group = group
        #: The step has used a collective before, or is known to.
        self.communicates = always
        #: All ranks ran the last round's step.
        self.all_ran = True
        self._issued = 0

    def begin(self, turn: Round) -> bool:
        """Whether this rank runs the step."""
        self.all_ran = True
        if turn.lender is not None:
            if self.communicates or not turn.has_data:
                self._vote(self.communicates)
            else:  # it may yet call `self.all_gather` for the first time
                self.group.before_next = lambda: self._vote(True)
        self._issued = self.group.collectives_issued
        return turn.has_data or self.all_ran

    def end(self) -> None:
        self.communicates |= self.group.collectives_issued != self._issued
        if self.group.before_next is not None:
            self.group.before_next = None
            self._vote(False)

    def _vote(self, needs_all: bool) -> None:
        self.all_ran = self.group.any(needs_all, "a round in which a rank has no batch")
