"""A CSV file that gains rows and columns, and that is valid after every write and after a crash."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from fulmen.strategies.common.file_locks import locked_file
from fulmen.utilities import rank_zero_warn

#: A new column rewrites the file this many times. After that, the header gets room to grow in place.
_PLAIN_REWRITES = 8
_ROW_END = b"\r\n"

Row = Mapping[str, Any]


class CSVFile:
    """The columns are sorted and every row has all cells, except in a file that keeps gaining columns.

    There, until `tidy`, blank lines follow the header, which new names overwrite, and older rows have fewer cells.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.columns: list[str] = []
        #: In bytes: the header without its line end, and the blank lines after it.
        self._header_size = self._room = 0
        self._rewrites = 0
        #: Tells whether anyone else has written to the file since this object did.
        self._signature: tuple[int, int, int] | None = None

    def read(self) -> list[dict[str, str]]:
        """The rows, each without its empty cells."""
        if not os.path.exists(self.path):
            return []
        with self._editing():
            return list(self._rows())

    def append(self, rows: Sequence[Row]) -> None:
        """If this fails, none of the rows is in the file."""
        names = set().union(*rows)
        while True:
            with self._editing():
                new_columns = names.difference(self.columns)
                if not new_columns:
                    self._append_bytes(_encode(_cells(rows, self.columns)))
                    return
                self._add_columns(sorted(new_columns))  # This may replace the file, so the rows need a new lock.

    def move_rows(self, indices: set[int], destination: str) -> None:
        """Move some rows to a new file."""
        with self._editing():
            rows = list(self._rows())
            _write(destination, self.columns, (row for index, row in enumerate(rows) if index in indices))
            self._rewrite(self.columns, (row for index, row in enumerate(rows) if index not in indices))

    def tidy(self) -> None:
        if self._room:
            with self._editing():
                self._rewrite(self.columns, self._rows())

    @contextmanager
    def _editing(self) -> Iterator[None]:
        with locked_file(self.path):
            if self._signature != self._present_signature():
                self._drop_cut_row()
                self._read_header()
            inode = self._present_signature()[0]
            self._signature = None
            yield
            signature = self._present_signature()
            if signature[0] == inode:  # The lock does not cover a file that has replaced this one.
                self._signature = signature

    def _append_bytes(self, data: bytes) -> None:
        size = os.path.getsize(self.path)
        try:
            with open(self.path, "ab") as file:
                file.write(data)
        except OSError:
            os.truncate(self.path, size)
            raise

    def _present_signature(self) -> tuple[int, int, int]:
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _drop_cut_row(self) -> None:
        """A kill or a full disk may have cut the last row short, and `35` would be read as `3`."""
        with open(self.path, "rb+") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - len(_ROW_END)))
            ending = file.read()
            if ending.endswith(b"\r"):
                file.write(b"\n")
            elif ending not in (b"", _ROW_END):
                file.seek(0)
                content = file.read(size)
                whole_size = _size_of_whole_rows(content)
                if whole_size < size:
                    file.truncate(whole_size)
                    cut_row = content[whole_size:][:200].decode(errors="replace")
                    rank_zero_warn(f"The last row of {self.path} was cut short, and is dropped: {cut_row!r}")

    def _read_header(self) -> None:
        with open(self.path, "rb") as file:
            self.columns = next(csv.reader(_decoded(file)), [])
            end = file.tell()
            self._header_size = end - len(_ROW_END)
            self._room = sum(1 for _ in itertools.takewhile(b"\n".__eq__, file))
            file.seek(max(0, self._header_size))
            if file.read(len(_ROW_END)) != _ROW_END:  # Another program has written this file.
                self._room = 0

    def _rows(self) -> Iterator[dict[str, str]]:
        with open(self.path, "rb") as file:
            lines = csv.reader(_decoded(file))
            columns = next(lines, [])
            for cells in filter(None, lines):
                yield dict(itertools.compress(zip(columns, cells, strict=False), cells))

    def _add_columns(self, names: list[str]) -> None:
        added = _encode([["", *names]])
        growth = len(added) - len(_ROW_END)
        if growth < self._room:  # One blank line stays, as the sign that the file needs `tidy`.
            with open(self.path, "rb+") as file:
                file.seek(self._header_size)
                file.write(added)
            self.columns += names
            self._header_size += growth
            self._room -= growth
            return
        self._rewrites += 1
        room = self._header_size + growth if self._rewrites > _PLAIN_REWRITES else 0
        self._rewrite([*self.columns, *names], self._rows(), room)

    def _rewrite(self, columns: list[str], rows: Iterable[Row], room: int = 0) -> None:
        _write(self.path, sorted(columns), rows, room)
        self._room = room


def _write(path: str, columns: list[str], rows: Iterable[Row], room: int = 0) -> None:
    temporary = f"{path}.tmp"
    try:
        with open(temporary, "w", newline="", encoding="utf-8", errors="surrogateescape") as file:
            writer = csv.writer(file)
            writer.writerow(columns)
            file.write("\n" * room)
            writer.writerows(_cells(rows, columns))
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
    os.replace(temporary, path)


def _cells(rows: Iterable[Row], columns: list[str]) -> Iterator[Iterable[Any]]:
    return (map(row.get, columns) for row in rows)


def _encode(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text).writerows(lines)
    return text.getvalue().encode()


def _decoded(file: IO[bytes]) -> Iterator[str]:
    return (line.decode(errors="surrogateescape") for line in file)


def _size_of_whole_rows(content: bytes) -> int:
    """A row may also end in a bare newline, as other programs write it, unless that is inside quotes."""
    size = position = content.rfind(_ROW_END) + len(_ROW_END) if _ROW_END in content else 0
    quotes = 0
    for line in content[size:].split(b"\n")[:-1]:
        position += len(line) + 1
        quotes += line.count(b'"')
        if quotes % 2 == 0:
            size = position
    return size
