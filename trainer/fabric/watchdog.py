"""The strategy's timeout under Fabric, which cannot know how long the script's work between two steps may take."""

import atexit
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from functools import partial

from fulmen.strategies import Strategy
from fulmen.strategies.comm.watchdog import watching

_STRATEGIES_PACKAGE = "fulmen.strategies"


class FabricWatchdog:
    """Ends the run if a process stays inside the strategy for longer than the strategy's timeout."""

    def __init__(self) -> None:
        #: A loop may be inside the strategy at every look. This count shows that it moves.
        self.forward_calls = 0
        self._running: ExitStack | None = None

    def start(self, strategy: Strategy) -> None:
        """Watch the calling thread, unless one is being watched already."""
        if self._running is not None or strategy.timeout is None:
            return
        pulse = partial(self._pulse, threading.get_ident())
        self._running = ExitStack()
        self._running.enter_context(watching(strategy.mesh.world, strategy.timeout.total_seconds(), pulse))
        atexit.register(self.stop)

    def stop(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None
            atexit.unregister(self.stop)

    def _pulse(self, thread: int) -> object:
        """A value that keeps changing for as long as the thread is not stuck."""
        return self.forward_calls if _is_inside_strategy(thread) else time.monotonic()


def _is_inside_strategy(thread: int) -> bool:
    top_frame = sys._current_frames().get(thread)
    if top_frame is None:
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top_frame))
    return any(module.startswith(_STRATEGIES_PACKAGE) for module in modules)
