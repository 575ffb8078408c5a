"""The order of a batch's collectives, learnt from earlier batches, so that the ranks need not negotiate it.

The exchanges of a batch divide it into segments. When every rank has made the same requests in a segment twice in a
row, the collectives that served them become its plan. The exchange that ends the segment tells all ranks whether that
is so, and therefore all have the same plans. Nothing here communicates.
"""

from collections import Counter, deque
from typing import Any, NamedTuple

#: The kind of collective, and the number or key of the block, bucket or tensor that it is for.
Request = tuple[str, Any]
#: The kind of batch, the tag of the exchange before the segment, and how often the batch has had that tag.
_Key = tuple[str, str, int]


class _Segment(NamedTuple):
    #: What this rank asked for the last time.
    requests: list[Request]
    plan: list[Request]


class Schedule:
    def __init__(self) -> None:
        self._segments: dict[_Key, _Segment] = {}
        self._tags: Counter[str] = Counter()
        #: None between batches.
        self._key: _Key | None = None
        #: The part of the present segment's plan that is still to come. Every rank must go through all of it.
        self.remaining: deque[Request] = deque()
        #: In the present segment: what this rank has asked for, and the collectives that have taken place.
        self.requests: list[Request] = []
        self.performed: list[Request] = []
        #: The present segment must not get a plan.
        self.is_irregular = False

    @property
    def has_departed(self) -> bool:
        """Whether this rank's requests in the present segment differ from those of the last time."""
        if self._key is None:
            return False
        return self.is_irregular or self.requests != self._segment().requests

    def begin_batch(self, kind: str | None) -> None:
        """With None, there are no plans until the next call."""
        self._learn([])  # No exchange ends the last segment of the batch before, so that gets no plan.
        self._tags.clear()
        self._begin(None if kind is None else (kind, "", 0))

    def pass_exchange(self, tag: str, has_any_departed: bool) -> None:
        if self._key is None:
            self._begin(None)
            return
        self._learn([] if has_any_departed else self.performed)
        self._tags[tag] += 1
        self._begin((self._key[0], tag, self._tags[tag]))

    def _segment(self) -> _Segment:
        return self._segments.get(self._key) or _Segment([], [])  # type: ignore[arg-type]

    def _learn(self, plan: list[Request]) -> None:
        if self._key is not None and (self.requests or plan or self._key in self._segments):
            self._segments[self._key] = _Segment(self.requests, plan)

    def _begin(self, key: _Key | None) -> None:
        self._key = key
        self.remaining = deque(self._segment().plan)
        self.requests = []
        self.performed = []
        self.is_irregular = False

    # Where the ranks use different layers, the plan decides in which order their gradients are added.

    def state_dict(self) -> list[Any]:
        return [(key, *segment) for key, segment in self._segments.items()]

    def load_state_dict(self, state: list[Any]) -> None:
        self._segments = {key: _Segment(requests, plan) for key, requests, plan in state}
