"""`Trainer(profiler=...)`: the interface, and how the loops call it. Without one, nothing is wrapped or paid."""

from __future__ import annotations

import os
import pkgutil
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from fulmen.checkpoints import storage
from fulmen.strategies.common.errors import ConfigurationError, suggest
from fulmen.utilities import rank_zero_info

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

T = TypeVar("T")
_END: Any = object()
_BY_NAME = {
    "simple": "fulmen.compat.profilers.simple:SimpleProfiler",
    "advanced": "fulmen.compat.profilers.advanced:AdvancedProfiler",
    "pytorch": "fulmen.compat.profilers.pytorch:TimesAndTrace",
}


class Profiler(ABC):
    """Is told when each action starts and stops. The summary is printed, or with a `filename` added to a file."""

    _stage: str | None = None
    _local_rank: int | None = None
    #: The module of the run in progress.
    _lightning_module: Any = None
    dirpath: str | os.PathLike[str] | None = None
    filename: str | None = None

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, filename: str | None = None) -> None:
        self.dirpath = dirpath
        self.filename = filename

    @abstractmethod
    def start(self, action_name: str) -> None: ...

    @abstractmethod
    def stop(self, action_name: str) -> None: ...

    @contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        """What runs inside is one call of this action."""
        self.start(action_name)
        try:
            yield action_name
        finally:
            self.stop(action_name)

    def next_batch(self) -> None:  # noqa: B027
        """Called after each batch of any loop."""

    def summary(self) -> str:
        return ""

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        """Called when a run starts. On several processes `local_rank` is the global rank, so that files differ."""
        self._stage = stage
        self._local_rank = local_rank
        self.dirpath = self.dirpath or log_dir

    def describe(self) -> None:
        """Print or write the summary, and tear down."""
        text = self.summary()
        if text and self.filename:
            self._write(self._prepare_filename(), f"{text}\n".encode(), "ab")
        elif text:
            rank_zero_info("%s", text)
        self.teardown(self._stage)

    def teardown(self, stage: str | None) -> None:  # noqa: B027
        """Called when a run ends, after a failure too."""

    @property
    def local_rank(self) -> int:
        return self._local_rank or 0

    def _prepare_filename(self, action_name: str | None = None, extension: str = ".txt") -> str:
        parts = (self._stage, self.filename, self._local_rank, action_name)
        name = "-".join(str(part) for part in parts if part is not None)
        return (re.sub(r'[\\/:*?"<>|\x00-\x1f]+', "_", name) or "profile") + extension

    def _stats_to_str(self, stats: Mapping[str, str]) -> str:
        return "\n".join(f"{action}, in {self._stage or 'all'}:\n{report}" for action, report in stats.items())

    def _write(self, name: str, content: bytes, mode: str) -> None:
        folder = storage.resolve(self.dirpath or ".")
        folder.make_folder()
        with (folder / name).open(mode) as file:
            file.write(content)


class PassThroughProfiler(Profiler):
    """Measures nothing. It is `trainer.profiler` when none was given."""

    def start(self, action_name: str) -> None:
        pass

    def stop(self, action_name: str) -> None:
        pass


def choose_profiler(given: object) -> Profiler:
    if given is None or isinstance(given, Profiler):
        return given or PassThroughProfiler()
    if not isinstance(given, str) or given.lower() not in _BY_NAME:
        remedy = suggest(given, _BY_NAME) if isinstance(given, str) else "Give a name, or one of fulmen.profilers."
        raise ConfigurationError(f"profiler={given!r} is not known. {remedy}")
    return pkgutil.resolve_name(_BY_NAME[given.lower()])()


class Timing:
    """Wraps the parts of one run for its profiler, and times the wait for batches."""

    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        self._is_on = type(profiler) is not PassThroughProfiler
        self._times_data = self._is_on
        self._data_seconds = 0.0

    def data_seconds(self) -> float:
        """The time spent waiting for batches. Without a profile, only the passes after the first call are timed."""
        self._times_data = True
        return self._data_seconds

    def timed(self, name: str, function: Callable[..., T]) -> Callable[..., T]:
        if not self._is_on:
            return function

        def call(*args: Any, **kwargs: Any) -> T:
            with self._profiler.profile(name):
                return function(*args, **kwargs)

        return call

    def timed_iterator(self, name: str, batches: Iterator[T]) -> Iterator[T]:
        if not self._times_data:
            return batches
        fetch = self.timed(name, next)

        def timed_batches() -> Iterator[T]:
            while True:
                start = time.perf_counter()
                batch = fetch(batches, _END)
                self._data_seconds += time.perf_counter() - start
                if batch is _END:
                    return
                yield batch
                self._profiler.next_batch()

        return timed_batches()

    @contextmanager
    def recording(self, trainer: Trainer, stage: str) -> Iterator[None]:
        """Set the profiler up, and report afterwards."""
        if not self._is_on:
            yield
            return
        profiler = self._profiler
        profiler._lightning_module = trainer.lightning_module
        profiler.setup(stage, trainer.global_rank if trainer.world_size > 1 else None, trainer.log_dir)
        try:
            yield
        except BaseException:
            profiler.teardown(stage)
            raise
        else:
            profiler.describe()
        finally:
            profiler._lightning_module = None
