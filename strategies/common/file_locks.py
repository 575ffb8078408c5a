"""Locks between runs that write to one place. The system releases them when a process dies, however it dies.

On Windows, and on a file system without locks, nothing is locked and no other run is noticed.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

#: For each descriptor that holds a folder in this process: the folder, and the thread whose run uses it.
_held: dict[int, tuple[Path, int]] = {}


@contextmanager
def using_folder(path: str) -> Iterator[bool]:
    """Mark a local folder as in use. Yields whether a run in another process or thread is using it too.

    The lock is on the folder itself, so there is no file to leave behind. A folder that had to be created for it is
    removed again if it stays empty.
    """
    folder = Path(path).resolve()
    user = folder, threading.get_ident()
    is_shared = False
    with ExitStack() as stack:
        with suppress(OSError):  # The first write says what is wrong with the folder.
            if sys.platform != "win32" and user not in _held.values():
                missing = [parent for parent in (folder, *folder.parents) if not parent.exists()]
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY)
                _held[descriptor] = user
                stack.callback(_release, descriptor, missing)
                is_shared = not _is_only_user(descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield is_shared


@contextmanager
def locked_file(path: str) -> Iterator[None]:
    """Wait until no other process is inside this block for `path`, which is created if need be and may be replaced."""
    while True:
        with open(path, "ab") as file:
            if sys.platform == "win32":  # An open file could not be replaced there.
                break
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                yield
                return
    yield


def _is_only_user(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release(descriptor: int, created: list[Path]) -> None:
    if _held.pop(descriptor, None) is None:  # This is a forked process, which has closed it already.
        return
    with suppress(OSError):
        if created and _is_only_user(descriptor):
            for folder in created:
                folder.rmdir()
    os.close(descriptor)


def _close_inherited() -> None:
    """A loader's worker outlives a killed run by seconds, and would keep its lock from the restart."""
    while _held:
        os.close(_held.popitem()[0])


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited)
