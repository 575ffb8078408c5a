"""SIGTERM, SIGUSR1 and Ctrl-C. A handler only notes the signal; the loop acts on it at a point that all ranks share."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fulmen.strategies.comm.cluster import is_interactive

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
#: The first signal since `listening` began, or 0.
received = 0
#: The exit code on which all ranks have agreed, which is then no failure of any of them.
agreed_exit_code: int | None = None


class Interrupted(SystemExit):
    """A signal ended training, in good order. `path` is the checkpoint that was saved."""

    def __init__(self, code: int, path: str | None = None) -> None:
        super().__init__(code)
        self.path = path


def listen_also_for(number: int) -> None:
    if number not in _SIGNALS:
        _SIGNALS.append(signal.Signals(number))


@contextmanager
def listening(on_signal: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Only the main thread can set handlers. Handlers that the program has set are still called."""
    global received
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    listener_pid = os.getpid()

    def record(number: int, frame: Any) -> None:
        global received
        if os.getpid() != listener_pid:  # This is a forked helper, which must still end when it is told to.
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        received = received or number
        if number == signal.SIGINT:
            # The default action needs no Python, so it also ends a process that waits inside torch.
            signal.signal(number, signal.default_int_handler if is_interactive() else signal.SIG_DFL)
            if os.environ.get("LOCAL_RANK", "0") == "0":
                os.write(sys.__stderr__.fileno(), b"\nSaving after this step. Ctrl-C again ends at once.\n")  # type: ignore[union-attr]
        on_signal()
        if callable(handler := previous[number]) and handler is not signal.default_int_handler:
            handler(number, frame)

    received = 0
    previous = {number: signal.getsignal(number) for number in _SIGNALS}
    # A background job ignores Ctrl-C, and a handler from C could not be put back.
    caught = [number for number, handler in previous.items() if handler not in (None, signal.SIG_IGN)]
    for number in caught:
        signal.signal(number, record)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, previous[number])


def shield_loader_worker(then: Callable[[int], None] | None, worker_id: int) -> None:
    """SLURM and torchrun signal every process. A loader's worker that died of it would end the run before it saves."""
    for number in _SIGNALS:
        if number != signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
    starter = multiprocessing.parent_process()  # Under a forkserver, this is not the parent.
    if hasattr(signal, "sigtimedwait") and starter is not None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from_starter, args=(os.getppid(), starter.pid), daemon=True).start()
        # A program that the data set starts inherits the mask, and must stay killable.
        os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]))
    if then is not None:
        then(worker_id)


def _exit_on_sigterm_from_starter(parent: int, starter: int) -> None:
    """Ignore SIGTERM from anyone else. An orphan exits at once, since it holds its dead rank's connections open."""
    while os.getppid() == parent:
        sent = signal.sigtimedwait([signal.SIGTERM], 0.2)
        if sent is not None and sent.si_pid == starter:
            break
    os._exit(0)
