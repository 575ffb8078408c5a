"""The first contact of the ranks, through a store that may still hold the keys of an earlier start.

torchrun's store outlives a restart, and its agents do not agree on the number of restarts. So rank 0 draws a token for
each start. The others sign in under the newest token that they see, each with a random number of its own, and wait for
the answer to that number. No key of an earlier start can pass for it.
"""

import json
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from fulmen.strategies.comm import network
from fulmen.strategies.comm.cluster import World

_TOKEN = "fulmen/handshake/token"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25
#: A wait is explained after this long, and again after ten times as long.
NOTICE_SECONDS = 30.0


class RendezvousError(RuntimeError):
    """The ranks could not reach each other."""


class Meeting(NamedTuple):
    """What all ranks learn."""

    token: str
    #: The address of some rank on the network, or None if all reach the store over loopback.
    outside_address: str | None
    host_count: int


class Handshake:
    def __init__(self, world: World, timeout: timedelta) -> None:
        self._world = world
        self._deadline = time.monotonic() + timeout.total_seconds()
        #: On rank 0: the ranks that have not signed in.
        self._missing: list[int] = []

    def meet(self, store: Any) -> Meeting:
        greeting = [uuid.uuid4().hex, network.own_address_towards(self._world.address), socket.gethostname()]
        return self._welcome(store, greeting) if self._world.rank == 0 else self._sign_in(store, greeting)

    def _welcome(self, store: Any, greeting: list[Any]) -> Meeting:
        token = greeting[0]
        store.set(_TOKEN, token)
        keys = {rank: _greeting_key(token, rank) for rank in range(1, self._world.size)}
        self._missing = list(keys)
        for _ in self._polls():
            self._missing = [rank for rank in self._missing if not store.check([keys[rank]])]
            if not self._missing:
                break
        greetings = [greeting, *(json.loads(store.get(key)) for key in keys.values())]
        numbers, addresses, hosts = zip(*greetings, strict=True)
        outside = next((address for address in addresses if address and not network.is_loopback(address)), None)
        meeting = Meeting(token, outside, len(set(hosts)))
        for number in numbers[1:]:
            store.set(_answer_key(number), json.dumps(meeting))
        return meeting

    def _sign_in(self, store: Any, greeting: list[Any]) -> Meeting:
        answer, signed_under = _answer_key(greeting[0]), None
        for _ in self._polls():
            if store.check([answer]):
                break
            if store.check([_TOKEN]) and (token := store.get(_TOKEN).decode()) != signed_under:
                store.set(_greeting_key(token, self._world.rank), json.dumps(greeting))
                signed_under = token
        return Meeting(*json.loads(store.get(answer)))

    def _polls(self) -> Iterator[None]:
        pause = _SHORTEST_PAUSE
        while time.monotonic() < self._deadline:
            yield
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        raise RendezvousError(f"The ranks did not meet in time. {self.describe_wait()}")

    @contextmanager
    def explaining_the_wait(self) -> Iterator[None]:
        """A thread speaks, since opening the store blocks inside torch."""
        done = threading.Event()

        def explain() -> None:
            seconds = NOTICE_SECONDS
            while not done.wait(seconds):
                print(self.describe_wait(), file=sys.stderr, flush=True)
                seconds *= 10

        if self._world.local_rank == 0:
            threading.Thread(target=explain, name="fulmen-rendezvous", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def describe_wait(self) -> str:
        world, missing = self._world, self._missing
        text = (
            f"Rank {world.rank} on {socket.gethostname()} is waiting for {world.size} ranks to meet at "
            f"{world.address}:{world.port}. "
        )
        if missing:
            text += f"Missing: {', '.join(map(str, missing[:16]))}{', ...' if missing[16:] else ''}. "
        text += "Every rank must reach the Trainer, and every node that address and port (MASTER_ADDR, MASTER_PORT)."
        if network.is_loopback(world.address) and not world.is_loopback:
            text += f" Other machines cannot reach {world.address}: give the first node's address on every node."
        if world.by_slurm:
            text += " If this is a shell and no task of a launch, unset SLURM_PROCID."
        return text


def _greeting_key(token: str, rank: int) -> str:
    return f"fulmen/handshake/{token}/{rank}"


def _answer_key(number: str) -> str:
    return f"fulmen/handshake/answer/{number}"
