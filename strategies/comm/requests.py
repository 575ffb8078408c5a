"""Collectives on demand: one rank asks, and the others take part, wherever they are in their own step.

So the ranks of a sharded run may use different layers, in any order, or have no batch at all.
"""

from collections.abc import Callable, Mapping
from typing import Any

from fulmen.strategies.comm.group import Group, Message

_TAG = "a request"
_JOINT_TAG = "a joint request"

#: The kind of collective, and the number or key of the block, bucket or tensor that it is for.
Request = tuple[str, Any]


class RequestChannel:
    """Until it is closed, this rank serves the others' requests whenever it gathers or makes a request itself."""

    is_thread_safe = False

    def __init__(self, group: Group) -> None:
        self.group = group
        #: For each kind of request, this rank's side of the collective. It gets the request's number.
        self.handlers: dict[str, Callable[[Any], object]] = {}
        group.request_server = self._serve

    def request(self, request: Request, handler: Callable[[], None] | None = None) -> None:
        """Have every rank take part in a collective. This rank runs `handler`, if given, in place of the usual one."""
        messages = self.group.exchange_messages((_TAG, request))
        self._serve_requests(messages, {} if handler is None else {request: handler})

    def request_jointly(self, request: Request, or_at: str) -> bool:
        """A collective that takes place only if each other rank asks for it too, or is at the gather `or_at`.

        This waits for the ranks that have other requests to make first. Returns whether it took place.
        """
        message = _JOINT_TAG, (request, or_at)
        messages = self.group.exchange_messages(message)
        while self._serve_requests(messages, {}):
            messages = self.group.exchange_messages(message)
        return self._serve_joint_request(messages)

    def close(self) -> None:
        self.handlers.clear()
        self.group.request_server = None

    def _serve(self, messages: list[Message]) -> bool:
        if not self._serve_requests(messages, {}):
            self._serve_joint_request(messages)
        return any(tag in (_TAG, _JOINT_TAG) for tag, _ in messages)

    def _serve_requests(self, messages: list[Message], special_handlers: Mapping[Request, Callable[[], None]]) -> bool:
        requests = sorted({request for tag, request in messages if tag == _TAG})  # the same order on every rank
        for kind, number in requests:
            if (kind, number) in special_handlers:
                special_handlers[kind, number]()
            else:
                self.handlers[kind](number)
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
