"""The interface of a logger, and what the loggers that write to a local folder share."""

from __future__ import annotations

import dataclasses
import os
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_only

from fulmen.checkpoints import omegaconf_types
from fulmen.strategies.common.errors import ConfigurationError, require_int
from fulmen.strategies.common.members import alias_of, with_lazy_subclasses, with_members

if TYPE_CHECKING:
    from fulmen.callbacks import ModelCheckpoint
    from fulmen.strategies import Strategy


@with_lazy_subclasses("fulmen.loggers")
class Logger(ABC):
    """A destination for metrics. The Trainer calls its methods on global rank 0 only."""

    @property
    @abstractmethod
    def name(self) -> str | None:
        """The name of the experiment."""

    @property
    @abstractmethod
    def version(self) -> int | str | None:
        """The name of this run within the experiment."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Record one value for each name, at the x value `step`."""

    @abstractmethod
    def log_hyperparams(self, params: Mapping[str, Any] | Namespace) -> None:
        """Record the run's settings. The values can be any objects."""

    @property
    def save_dir(self) -> str | None:
        """The folder of all experiments, if the logger writes to one."""
        return None

    @property
    def root_dir(self) -> str | None:
        """The folder of all versions of this experiment."""
        return None

    @property
    def log_dir(self) -> str | None:
        """The folder of this run."""
        return None

    @property
    def group_separator(self) -> str:
        """The character that nests one metric name under another."""
        return "/"

    def log_graph(self, model: Any, input_array: Any = None) -> None:  # noqa: B027
        """Record the structure of `model`, which is the Module that is trained."""

    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:  # noqa: B027
        """Called when a ModelCheckpoint has written a file."""

    def save(self) -> None:  # noqa: B027
        """Write out whatever is buffered."""

    def finalize(self, status: str) -> None:
        """Called when a run ends. The logger may be used again afterwards."""
        self.save()


@with_members("fulmen.compat.members.files:LoggerMembers", "_fs")
class FolderLogger(Logger):
    """A logger that writes to `save_dir/name/version_N`."""

    LOGGER_JOIN_CHAR = "-"
    NAME_HPARAMS_FILE = "hparams.yaml"
    #: Subclasses that were written for Lightning know `save_dir` by this name.
    _root_dir = alias_of("_save_dir")

    def __init__(
        self, save_dir: str | os.PathLike[str], name: str | None, version: int | str | None, prefix: str
    ) -> None:
        if not isinstance(save_dir, (str, os.PathLike)) or "://" in os.fspath(save_dir):
            raise ConfigurationError(f"save_dir={save_dir!r} is not a local folder. Give one, such as 'logs'.")
        if version is not None and not isinstance(version, str):
            require_int("version", version, 0)
        self._save_dir = os.path.expanduser(save_dir)
        self._name = name or ""
        self._version = version
        self._prefix = prefix
        self._experiment: Any = None
        #: The process that opened the writer. It stays 0 if a subclass opens its own.
        self._pid = 0
        self.hparams: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        return os.path.join(self.save_dir, self.name)

    @property
    def log_dir(self) -> str:
        version = self.version
        return os.path.join(self.root_dir, version if isinstance(version, str) else f"version_{version}")

    @property
    def version(self) -> int | str:
        """The version given, or the next free number, whose folder the first read creates."""
        if self._version is not None:
            return self._version
        if not is_rank_zero():
            return max(self._newest_version(), 0)  # A guess, until the Trainer assigns what rank 0 chose.
        self._version = self._get_next_version()
        return self._version

    @version.setter
    def version(self, version: int | str) -> None:
        self.adopt_version(version)

    def adopt_version(self, version: int | str) -> None:
        """The Trainer calls this and not the setter, which a subclass with its own `version` does not have."""
        if version != self._version:
            self._version = version
            self._experiment = None

    def _get_next_version(self) -> int:
        root = Path(self.root_dir)
        with explaining_errors(root):
            root.mkdir(parents=True, exist_ok=True)
            while True:
                number = self._newest_version() + 1
                with suppress(FileExistsError):  # Another run may take it first.
                    (root / f"version_{number}").mkdir()
                    return number

    def _newest_version(self) -> int:
        suffixes = (path.name.removeprefix("version_") for path in Path(self.root_dir).glob("version_*"))
        return max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=-1)

    @property
    def has_version(self) -> bool:
        """Whether a version has been given or chosen."""
        return self._version is not None

    @property
    def experiment(self) -> Any:
        """The writer. On ranks other than 0 it is an object that accepts any call and does nothing."""
        if not is_rank_zero():
            return NoWriter()
        # A forked process must not share its parent's buffers, and has none of its threads.
        if not self._is_open:
            with explaining_errors(self.log_dir):
                os.makedirs(self.log_dir, exist_ok=True)
                self._experiment = self._open()
            self._pid = os.getpid()
        return self._experiment

    def begin_run(self) -> None:
        """Called on rank 0 once the folder is settled. `finalize` ends the run."""

    def resume_at(self, step: int) -> None:
        """Called on rank 0 when a fit goes on from a checkpoint, with the step of its next update."""

    @property
    def writes_on_a_thread(self) -> bool:
        """Whether rows reach the file by themselves, so that `save` only waits for them."""
        return False

    @property
    def _is_open(self) -> bool:
        return self._experiment is not None and self._pid in (0, os.getpid())

    @abstractmethod
    def _open(self) -> Any:
        """A new writer on `log_dir`."""

    def _prefixed(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self._prefix:
            return metrics
        return {f"{self._prefix}{self.LOGGER_JOIN_CHAR}{name}": value for name, value in metrics.items()}

    def _write_hparams(self, params: Mapping[str, Any] | Namespace | None) -> dict[str, Any]:
        """Add `params` to hparams.yaml, and return them as plain values."""
        return add_hparams(self.hparams, params, Path(self.log_dir, self.NAME_HPARAMS_FILE))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_experiment": None, "_pid": 0}


def add_hparams(known: dict[str, Any], params: Mapping[str, Any] | Namespace | None, path: Path) -> dict[str, Any]:
    """Add `params` to `known`, and write that to `path`. Returns `params` as plain values."""
    import yaml

    added: dict[str, Any] = as_plain(params) or {}
    known.update(added)
    if added or not path.exists():
        with explaining_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(yaml.safe_dump(known, allow_unicode=True), encoding="utf-8")
    return added


@contextmanager
def explaining_errors(path: str | Path) -> Iterator[None]:
    """A failed write does not name its file. The error keeps its class and its number."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(
            error.errno,
            f"The log {os.path.abspath(path)} could not be written: {error.strerror}. Check that its disk has room "
            "and that the folder is writable, or give the logger another save_dir.",
        ) from error


def start_loggers(loggers: list[Any], strategy: Strategy) -> None:
    """Give every rank the folders that rank 0 chose, and let rank 0 begin to use them."""
    for logger in loggers:
        if isinstance(logger, FolderLogger):
            logger.adopt_version(strategy.broadcast(logger.version if strategy.is_global_zero else None))
            if strategy.is_global_zero:
                logger.begin_run()


class NoWriter:
    """The writer where nothing is to be written. Any attribute, call or item does nothing."""

    def __getattr__(self, name: str) -> NoWriter:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None

    def __getitem__(self, key: Any) -> NoWriter:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        return None

    def __iter__(self) -> Iterator[Any]:
        """Without this, Python would count up through `__getitem__` without end."""
        return iter(())


def is_rank_zero() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


def as_plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """`value` as numbers, strings, lists and dicts, so that reading it back runs no code."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) in parents:
        return "..."
    parents += (id(value),)
    if omegaconf_types.is_config(value):
        value = omegaconf_types.to_containers(value)
    elif isinstance(value, Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key if type(key) is int else str(key): as_plain(item, parents) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_plain(item, parents) for item in value]
    if getattr(value, "ndim", None) == 0 and type(number := value.item()) in (bool, int, float):
        return number
    return str(value)
