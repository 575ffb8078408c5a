"""Files and folders that appear whole or not at all, on a local disk or, through fsspec, anywhere else."""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

#: The file that makes a folder a checkpoint. It is written last and deleted first.
MANIFEST = "checkpoint.pt"
_TEMPORARY_NAME = re.compile(r"\.fulmen-([0-9a-f]{8})-(\d+)-[0-9a-f]+\.partial")
_BACKUP_SUFFIX = ".replaced"
#: Another machine's temporary file is taken as abandoned when nothing has been written to it for this long.
_ABANDONED_SECONDS = 3600
#: The names of the temporary files and folders that this process is writing.
_being_written: set[str] = set()


def is_remote(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def first_cause(error: BaseException) -> BaseException:
    """torch hides a failed write behind the error of closing the archive."""
    hidden = error.__context__
    return hidden if isinstance(hidden, OSError) or (hidden and is_loader_failure(hidden)) else error


def is_loader_failure(error: BaseException) -> bool:
    """torch raises a worker's death from a signal handler, and so in the middle of whatever is running."""
    return "DataLoader worker (pid" in str(error)


def os_error(cause: BaseException, message: str) -> OSError:
    """An OSError with the cause's error number, if it has one."""
    number = getattr(cause, "errno", None)
    return OSError(message) if number is None else OSError(number, message)


def resolve(path: "str | os.PathLike[str]") -> "StoragePath":
    """A URL or a local path as a StoragePath. A local one becomes absolute."""
    path = os.fspath(path)
    if is_remote(path):
        return _RemotePath(path.rstrip("/"))
    return StoragePath(os.path.abspath(os.path.expanduser(path)))


class StoragePath:
    """A local path, and the base of remote ones. Make one with `resolve`.

    It does not use fsspec's local file system, which reads `[` and `*` in a name as a pattern.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "StoragePath":
        return type(self)(f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> "StoragePath":
        return type(self)(os.path.dirname(self.path))

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def children(self, prefix: str = "") -> list["StoragePath"]:
        names = os.listdir(self.path) if self.is_folder() else []
        return [self / name for name in sorted(name for name in names if name.startswith(prefix))]

    def size(self) -> int:
        return os.path.getsize(self.path)

    def modified(self) -> float:
        return os.lstat(self.path).st_mtime

    def identity(self) -> object:
        """A value on which machines agree if they share this file, and not if each has a copy."""
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def open(self, mode: str) -> IO[bytes]:
        return open(self.path, mode)

    def make_folder(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def sync(self) -> None:
        """Make a folder's entries survive a power cut, where the file system can."""
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def flush(self, file: IO[bytes]) -> None:
        file.flush()
        os.fsync(file.fileno())

    def move(self, destination: "StoragePath") -> None:
        os.replace(self.path, destination.path)

    def remove(self) -> None:
        if self.is_folder() and not os.path.islink(self.path):
            renamed = self.temporary()
            self.move(renamed)  # No half-deleted folder may keep the name.
            shutil.rmtree(renamed.path, ignore_errors=True)
        else:
            Path(self.path).unlink(missing_ok=True)

    # The methods below are the same for local and remote paths.

    def temporary(self) -> "StoragePath":
        """An unused name beside this one, which tells whether its writer is still alive."""
        return self.parent / f".fulmen-{_host_id()}-{os.getpid()}-{uuid.uuid4().hex}.partial"

    @contextmanager
    def replacement(self) -> Iterator["StoragePath"]:
        """Write a file or a folder to the path that this yields. It takes this one's name once it is whole."""
        if self.is_folder() and self.children() and not (self / MANIFEST).exists() and not self._backup.exists():
            raise IsADirectoryError(f"{self} is a folder that is no checkpoint. Give the path of a new file.")
        self.parent.make_folder()
        self.parent.tidy()
        temporary = self.temporary()
        _being_written.add(temporary.name)
        try:
            yield temporary
            temporary.sync()
            # Only a file can replace a file in one move. Otherwise the old one becomes a backup for `recover`.
            if self.exists() and (self.is_folder() or temporary.is_folder()):
                self.move(self._backup)
            temporary.move(self)
            self.parent.sync()
        finally:
            _being_written.remove(temporary.name)
            temporary.remove()
            self.recover()
        self._backup.remove()

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """Open the file for writing, and flush it to the disk afterwards."""
        with self.open("wb") as file:
            yield file
            self.flush(file)

    def is_whole(self) -> bool:
        return (self / MANIFEST).exists() if self.is_folder() else self.exists()

    def readable(self) -> "StoragePath":
        """This path, or its backup while it is being replaced."""
        return self._backup if not self.is_whole() and self._backup.is_whole() else self

    def recover(self) -> None:
        """Undo a replacement that was cut off between its two moves."""
        if self.readable() is not self:
            self.remove()
            self._backup.move(self)

    def tidy(self) -> None:
        """Clear what writers that have died left in this folder."""
        for child in self.children(prefix="."):
            with suppress(OSError):  # Another process may be tidying too.
                if child.name.endswith(_BACKUP_SUFFIX):
                    (self / child.name[1 : -len(_BACKUP_SUFFIX)]).recover()
                    child.remove()
                elif child._is_abandoned():
                    child.remove()

    @property
    def _backup(self) -> "StoragePath":
        return self.parent / f".{self.name}{_BACKUP_SUFFIX}"

    def _is_abandoned(self) -> bool:
        match = _TEMPORARY_NAME.fullmatch(self.name)
        if match is None or self.name in _being_written:
            return False
        host_id, pid = match[1], int(match[2])
        if host_id == _host_id() and (pid == os.getpid() or not _is_alive(pid)):
            return True
        last_write = max(path.modified() for path in (self, *self.children()))
        return time.time() - last_write > _ABANDONED_SECONDS


class _RemotePath(StoragePath):
    """A URL that fsspec can open."""

    def __init__(self, path: str) -> None:
        from fsspec.core import url_to_fs

        super().__init__(path)
        self._file_system, self._inner_path = url_to_fs(path)

    @property
    def parent(self) -> StoragePath:
        parent = self.path.rpartition("/")[0]
        if self.path.count("/") == 2:  # The parent of "s3://bucket" is "s3://".
            parent += "/"
        return type(self)(parent)

    def exists(self) -> bool:
        self._file_system.invalidate_cache()
        return self._file_system.exists(self._inner_path)

    def is_folder(self) -> bool:
        return self.exists() and self._file_system.isdir(self._inner_path)

    def children(self, prefix: str = "") -> list[StoragePath]:
        paths = self._file_system.ls(self._inner_path, detail=False) if self.is_folder() else []
        names = (path.rstrip("/").rpartition("/")[2] for path in sorted(paths) if path != self._inner_path)
        return [self / name for name in names if name.startswith(prefix)]

    def size(self) -> int:
        return self._file_system.size(self._inner_path)

    def modified(self) -> float:
        if self.is_folder():
            return max((child.modified() for child in self.children()), default=0.0)
        return self._file_system.modified(self._inner_path).timestamp()

    def identity(self) -> object:
        return self.path

    def open(self, mode: str) -> IO[bytes]:
        return self._file_system.open(self._inner_path, mode)

    def make_folder(self) -> None:
        self._file_system.makedirs(self._inner_path, exist_ok=True)

    def sync(self) -> None:
        """Closing a remote file is what stores it."""

    def flush(self, file: IO[bytes]) -> None:
        file.flush()

    def move(self, destination: Any) -> None:
        if not self.is_folder():
            self._file_system.mv(self._inner_path, destination._inner_path)
            return
        # An object store cannot rename a folder. At every moment, one of the two is whole.
        destination.make_folder()
        for child in sorted(self.children(), key=lambda path: path.name == MANIFEST):
            with child.open("rb") as source, (destination / child.name).open("wb") as target:
                shutil.copyfileobj(source, target, 2**24)
        self.remove()

    def remove(self) -> None:
        if self.is_folder():
            for child in sorted(self.children(), key=lambda path: path.name != MANIFEST):
                child.remove()
            with suppress(OSError):  # An object store's folders go with their last file.
                self._file_system.rmdir(self._inner_path)
        elif self.exists():
            self._file_system.rm_file(self._inner_path)


def _host_id() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _is_alive(pid: int) -> bool:
    try:
        if os.name == "posix":  # Elsewhere this call would end the process.
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
