"""Files and folders that appear whole or not at all, on a local disk or, through fsspec, anywhere else."""

import io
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

from fulmen.checkpoints.errors import CheckpointError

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

    def sizes_of_children(self) -> dict[str, int]:
        return {child.name: child.size() for child in self.children()}

    def modified(self) -> float:
        return os.lstat(self.path).st_mtime

    def identity(self) -> object:
        """A value on which machines agree if they share this file, and not if each has a copy."""
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def open(self, mode: str) -> IO[bytes]:
        return open(self.path, mode)

    def open_range(self, offset: int, length: int) -> IO[bytes]:
        """The file at `offset`, for a reader that stays within `length` bytes. A store sends only those, at once."""
        file = self.open("rb")
        file.seek(offset)
        return file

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


class _DownloadedRange(io.BytesIO):
    """A part of a file, with the positions that it has there."""

    def __init__(self, data: bytes, offset: int) -> None:
        super().__init__(data)
        self._offset = offset

    def seek(self, position: int, whence: int = os.SEEK_SET, /) -> int:
        return super().seek(position - self._offset if whence == os.SEEK_SET else position, whence) + self._offset

    def tell(self) -> int:
        return super().tell() + self._offset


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
        return [self / name for name in self._listing() if name.startswith(prefix)]

    def sizes_of_children(self) -> dict[str, int]:
        # A web server's index gives no sizes.
        return {name: entry.get("size") or (self / name).size() for name, entry in self._listing().items()}

    def _listing(self) -> dict[str, dict[str, Any]]:
        """What fsspec knows of each child, by name, without a request for each."""
        entries = self._file_system.ls(self._inner_path, detail=True) if self.is_folder() else []
        by_path = {entry["name"].rstrip("/"): entry for entry in entries}
        return {path.rpartition("/")[2]: by_path[path] for path in sorted(by_path) if path != self._inner_path}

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

    def open_range(self, offset: int, length: int) -> IO[bytes]:
        # fsspec's files read a block ahead, of 50 MiB on S3. Its generic `cat_file` opens such a file.
        options = {"cache_type": "none"} if self._has_generic("cat_file") else {}
        end = offset + length
        data = self._file_system.cat_file(self._inner_path, start=offset, end=end, **options) if length else b""
        if len(data) > length:
            raise CheckpointError(f"The server of {self} cannot send a part of a file. Download the checkpoint first.")
        return _DownloadedRange(data, offset)

    def _has_generic(self, method: str) -> bool:
        """Whether the store has no `method` of its own."""
        from fsspec import AbstractFileSystem

        return getattr(getattr(self._file_system, method), "__func__", None) is getattr(AbstractFileSystem, method)

    def make_folder(self) -> None:
        self._file_system.makedirs(self._inner_path, exist_ok=True)

    def sync(self) -> None:
        """Closing a remote file is what stores it."""

    def flush(self, file: IO[bytes]) -> None:
        file.flush()

    def move(self, destination: Any) -> None:
        if self.is_folder():
            self._copy_folder(destination)  # An object store cannot rename one. At every moment, one of two is whole.
            self.remove()
        elif self._file_system.async_impl or self._has_generic("mv"):  # It would read `[` and `*` as a pattern.
            self._file_system.cp_file(self._inner_path, destination._inner_path)
            self._file_system.rm_file(self._inner_path)
        else:
            self._file_system.mv(self._inner_path, destination._inner_path)

    def _copy_folder(self, destination: "_RemotePath") -> None:
        """The store copies the files itself, if it can. The manifest comes last."""
        names = sorted(self._listing(), key=lambda name: name == MANIFEST)
        sources, targets = ([f"{folder._inner_path}/{name}" for name in names] for folder in (self, destination))
        destination.make_folder()
        if self._file_system.async_impl:
            with suppress(NotImplementedError):
                self._file_system.copy(sources[:-1], targets[:-1])  # All at once. In two lists, no name is a pattern.
                del sources[:-1], targets[:-1]
        for source, target in zip(sources, targets, strict=True):
            try:
                self._file_system.cp_file(source, target)
            except NotImplementedError:
                with self._file_system.open(source, "rb") as old, self._file_system.open(target, "wb") as new:
                    shutil.copyfileobj(old, new, 2**24)

    def remove(self) -> None:
        if self.is_folder():
            for name, entry in sorted(self._listing().items(), key=lambda child: child[0] != MANIFEST):
                if entry["type"] == "directory":
                    (self / name).remove()
                else:
                    self._file_system.rm_file(entry["name"])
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
