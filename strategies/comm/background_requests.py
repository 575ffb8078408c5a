"""Serving requests from a thread, for a module that stays sharded when its run has ended.

No loop runs then, so a rank may be anywhere in the user's script when another asks it for its shards.
"""

import itertools
import threading
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist

from fulmen.strategies.comm import rendezvous
from fulmen.strategies.comm.group import Connections, Group
from fulmen.strategies.comm.mesh import Mesh
from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.comm.schedule import Request
from fulmen.strategies.common import streams, torch_private

#: The pause between looks at the store. It doubles while nobody asks.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.2
_channel_numbers = itertools.count()


class BackgroundRequests(RequestChannel):
    """It has connections of its own. Every rank must make it, and close it, at the same point."""

    is_thread_safe = True

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        world = self._world = mesh.world
        super().__init__(Group(world.rank, world.size, Connections(dist.new_group(None, world.timeout, "gloo"))))
        self.shard_group, _ = dist.new_subgroups_by_enumeration(mesh.sizes.groups("shard"), world.timeout)
        self._store = torch_private.default_store()
        #: The store has the number of the newest exchange that some rank has begun.
        self._key = f"fulmen/requests/{next(_channel_numbers)}"
        self._store.add(self._key, 0)
        self._exchanges = 0
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(device,), name="fulmen-requests", daemon=True)

    def start(self) -> None:
        """Call this once the handlers are set."""
        self._thread.start()
        rendezvous.before_leaving.append(self.close)

    def request(self, request: Request, handler: Callable[[], None] | None = None) -> None:
        with self._lock:
            self._exchanges += 1
            self._store.set(self._key, str(self._exchanges))
            super().request(request, handler)
            self.schedule.begin_batch(None)  # No exchange ever comes to clear its record.

    def request_jointly(self, request: Request, or_at: str) -> bool:
        return False  # a thread cannot know what its rank is about to ask for

    def close(self) -> None:
        """Go on serving until every rank has come here."""
        rendezvous.before_leaving.remove(self.close)
        try:
            self._world.gather(None, "the next run or the end of the program")
        finally:
            self._is_closed.set()
        self._thread.join()
        super().close()
        for process_group in (self.group.control, self.shard_group):
            dist.destroy_process_group(process_group)

    def _watch(self, device: torch.device) -> None:
        streams.use_device(device)
        pause = _SHORTEST_PAUSE
        with suppress(RuntimeError):  # another rank has gone, which the main thread notices by itself
            while not self._is_closed.wait(pause):
                pause = min(2 * pause, _LONGEST_PAUSE)
                with self._lock:
                    if int(self._store.get(self._key)) > self._exchanges:
                        self._exchanges += 1
                        self.serve(self.group.exchange_messages(("no request", None)))
                        pause = _SHORTEST_PAUSE
