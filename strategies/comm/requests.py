"""Collectives on demand: one rank asks, and the others take part, wherever they are in their own step.

So the ranks of a sharded run may use different layers, in any order, or have no batch at all. Asking costs an exchange,
unless the request is in the Schedule's plan. A rank then takes part in all that the plan has before it, and sends no
message. If it is not in the plan, the rank goes through the rest of the plan, and asks. The others answer at their next
exchange, before which they too go through the rest.
"""

from collections.abc import Callable, Mapping
from typing import Any

from fulmen.strategies.comm.group import Group
from fulmen.strategies.comm.messages import Message
from fulmen.strategies.comm.schedule import Request, Schedule

_TAG = "a request"
_JOINT_TAG = "a joint request"


class RequestChannel:
    """Until it is closed, this rank serves the others' requests whenever it gathers or makes a request itself."""

    is_thread_safe = False

    def __init__(self, group: Group) -> None:
        self.group = group
        #: For each kind of request, this rank's side of the collective. It gets the request's number.
        self.handlers: dict[str, Callable[[Any], object]] = {}
        #: For the kinds that may begin early: what starts the collective, which the handler then finishes.
        self.prefetchers: dict[str, Callable[[Any], object]] = {}
        self.schedule = Schedule()
        #: The count of direct torch.distributed calls at this rank's last request.
        self._direct_calls = 0
        group.request_server = self

    def request(self, request: Request, handler: Callable[[], None] | None = None) -> None:
        """Have every rank take part in a collective. This rank runs `handler`, if given, in place of the usual one."""
        self._note(request)
        if not self._replay(until=request, handler=handler):
            messages = self.group.exchange_messages((_TAG, request))
            self._serve_requests(messages, {} if handler is None else {request: handler})

    def request_jointly(self, request: Request, or_at: str) -> bool:
        """A collective that takes place only if each other rank asks for it too, or is at the gather `or_at`.

        This waits for the ranks that have other requests to make first. Returns whether it took place.
        """
        self.schedule.is_irregular = True
        self._replay()
        message = _JOINT_TAG, (request, or_at)
        messages = self.group.exchange_messages(message)
        while self._serve_requests(messages, {}):
            messages = self.group.exchange_messages(message)
        return self._serve_joint_request(messages)

    def begin_batch(self, kind: str | None) -> None:
        """Every rank must call this, and none may have made a request alone since the last exchange."""
        self._replay()
        self.schedule.begin_batch(kind)

    def close(self) -> None:
        self.handlers.clear()
        self.prefetchers.clear()
        self.group.request_server = None

    # What the Group calls at each of its exchanges

    def before_exchange(self) -> bool:
        self._replay()
        return self.schedule.has_departed

    def serve(self, messages: list[Message]) -> bool:
        if not self._serve_requests(messages, {}):
            self._serve_joint_request(messages)
        return any(tag in (_TAG, _JOINT_TAG) for tag, _ in messages)

    def after_exchange(self, tag: str, has_any_departed: bool) -> None:
        self.schedule.pass_exchange(tag, has_any_departed)

    # Following the plan

    def _note(self, request: Request) -> None:
        # A rank inside a direct call cannot go through the plan, which a rank that departs from it would need.
        before, self._direct_calls = self._direct_calls, self.group.direct_collectives
        self.schedule.is_irregular |= bool(self.schedule.requests) and before != self._direct_calls
        self.schedule.requests.append(request)

    def _replay(self, until: Request | None = None, handler: Callable[[], None] | None = None) -> bool:
        """Take part in the plan's collectives, up to and including `until`. Returns whether the plan had that."""
        remaining = self.schedule.remaining
        while remaining:
            request = remaining.popleft()
            self._perform(request, handler if request == until else None)
            if request[0] in self.prefetchers:
                self._prefetch_after(request)
            if request == until:
                return True
        return False

    def _prefetch_after(self, request: Request) -> None:
        following = next((entry for entry in self.schedule.remaining if entry[0] in self.prefetchers), request)
        if following != request:  # What is fetched twice in a row has changed in between.
            self.prefetchers[following[0]](following[1])

    def _perform(self, request: Request, handler: Callable[[], None] | None) -> None:
        self.schedule.performed.append(request)
        if handler is None:
            self.handlers[request[0]](request[1])
        else:
            handler()

    # Negotiating

    def _serve_requests(self, messages: list[Message], own_handlers: Mapping[Request, Callable[[], None]]) -> bool:
        requests = sorted({request for tag, request in messages if tag == _TAG})  # the same order on every rank
        for request in requests:
            self._perform(request, own_handlers.get(request))
        return bool(requests)

    def _serve_joint_request(self, messages: list[Message]) -> bool:
        asked = {content for tag, content in messages if tag == _JOINT_TAG}
        if len(asked) != 1:
            return False
        (kind, number), or_at = asked.pop()
        is_agreed = all(tag in (_JOINT_TAG, or_at) for tag, _ in messages)
        if is_agreed:
            self.handlers[kind](number)
        return is_agreed
