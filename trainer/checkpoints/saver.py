"""Writing and deleting checkpoints in order: at once, or on a thread while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from fulmen.checkpoints import storage
from fulmen.checkpoints.io import PathLike, Snapshot
from fulmen.checkpoints.store import FILES, Store
from fulmen.strategies.comm.group import Group


def save_now(checkpoint: dict[str, Any], path: PathLike, is_folder: bool, group: Group, store: Store = FILES) -> None:
    """Every rank must call this. If one fails, all raise."""
    _write(Snapshot(checkpoint, is_folder=is_folder, group=group), path, group, store)


def _write(snapshot: Snapshot, path: PathLike, group: Group, store: Store) -> None:
    try:
        store.write(snapshot, path, group)
    except OSError as error:
        # If a folder fails, the other ranks have the error too, or are waiting in another collective.
        if group.rank == 0 and not snapshot.is_folder:
            group.gather(str(error), "the end of save_checkpoint")
        raise
    for failure in group.gather(None, "the end of save_checkpoint"):
        if failure is not None:
            raise OSError(failure)


class BackgroundSaver:
    """Training waits only for a copy of the state. After a failure nothing more is written or deleted."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._thread_group = group.for_another_thread()
        self._thread = ThreadPoolExecutor(1, "fulmen-saver")  # Python joins it at exit.
        self._jobs: list[Future[None]] = []
        self._moment: object = None
        #: The paths that are about to exist.
        self.pending: set[str] = set()
        self.error: BaseException | None = None

    def save(
        self, checkpoint: dict[str, Any], path: PathLike, is_folder: bool, moment: object, store: Store = FILES
    ) -> None:
        """Saves of one `moment`, such as the best and the last, queue up. A later one first waits for them."""
        if moment != self._moment:
            self.wait()
        self._moment = moment
        # The job empties this list, so that nothing holds the copy once it is written.
        snapshots = [Snapshot(checkpoint, is_folder=is_folder, group=self._group, copies=True)]
        absolute = storage.resolve(path).path  # The script may change directory meanwhile.
        self.pending.add(absolute)
        self._submit(lambda: _write(snapshots.pop(), absolute, self._thread_group, store))

    def remove(self, path: PathLike, store: Store = FILES) -> None:
        self._submit(partial(store.remove, storage.resolve(path).path))

    def wait(self) -> None:
        """Wait until all is on disk. Raises what went wrong."""
        while self._jobs:
            self._jobs.pop(0).result()
        self.pending.clear()
        self.raise_error()

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error

    def close(self) -> None:
        self._thread.shutdown()

    def _submit(self, work: Callable[[], None]) -> None:
        def job() -> None:
            try:
                if self.error is None:
                    work()
            except BaseException as error:
                self.error = error

        self._jobs.append(self._thread.submit(job))
