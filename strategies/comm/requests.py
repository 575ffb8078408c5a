"""Collectives on demand: one rank asks, and the others take part, wherever they are in their own step.

So the ranks of a sharded run may use different layers, in any order, or have no batch at all.
"""

from collections.abc import Callable, Mapping

from fulmen.strategies.comm.group import Group, Message

_TAG = "a request"

#: The kind of collective, and the number of the block or bucket that it is for.
Request = tuple[str, int]


class RequestChannel:
    """Until it is closed, this rank serves the others' requests whenever it gathers or makes a request itself."""

    def __init__(self, group: Group) -> None:
        self._group = group
        #: For each kind of request, this rank's side of the collective. It gets the request's number.
        self.handlers: dict[str, Callable[[int], None]] = {}
        group.request_server = self._serve

    def request(self, request: Request, handler: Callable[[], None] | None = None) -> None:
        """Have every rank take part in a collective. This rank runs `handler`, if given, in place of the usual one."""
        messages = self._group.exchange_messages((_TAG, request))
        self._serve(messages, {} if handler is None else {request: handler})

    def close(self) -> None:
        self.handlers.clear()
        self._group.request_server = None

    def _serve(self, messages: list[Message], special_handlers: Mapping[Request, Callable[[], None]] = {}) -> bool:
        requests = sorted({request for tag, request in messages if tag == _TAG})  # the same order on every rank
        for kind, number in requests:
            if (kind, number) in special_handlers:
                special_handlers[kind, number]()
            else:
                self.handlers[kind](number)
        return bool(requests)
