"""Byte ranges that have a CRC-32, and verifying them: as they are read, or beforehand with the work shared out."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeVar

from isal.isal_zlib import crc32, crc32_combine

from fulmen.checkpoints.errors import CheckpointError, explaining_damage, mismatch
from fulmen.checkpoints.storage import StoragePath
from fulmen.strategies.comm.group import Group

#: The version of the checksums that Fulmen itself stores. A reader that does not know them can still read the values.
CHECKSUMS_VERSION = 1
#: Bytes are moved and summed in blocks that stay in the processor's cache, so that memory is read only once.
_BLOCK_BYTES = 2**18
#: The most that one thread verifies at a time.
_TASK_BYTES = 2**23
_THREADS = min(4, os.cpu_count() or 1)
#: The least that is worth handing to another thread.
_THREAD_BYTES = 2**19
#: A smaller record is not split among the ranks.
_SPLIT_BYTES = 2**16

Result = TypeVar("Result")


@dataclass(eq=False)
class Record:
    """A range of a file, with the checksum that it was written with."""

    file: Any
    #: What an error calls it.
    name: str
    offset: int
    length: int
    checksum: int
    #: If it is one of a tensor's shards: where its middle lies in that tensor, from 0 to 1.
    position: float | None = None
    #: Its bytes, if the file is mapped into memory.
    mapped: memoryview | None = None
    is_verified: bool = False

    def require(self, checksum: int) -> None:
        """Raise unless its bytes, which gave `checksum`, are those that were written."""
        if checksum != self.checksum:
            raise mismatch(self.file, self.name)
        self.is_verified = True

    def sum_range(self, stream: IO[bytes] | None, start: int, stop: int) -> int:
        """The checksum of some of its bytes. `stream` is the open file, unless that is mapped."""
        if self.mapped is not None:
            return crc32(self.mapped[start:stop])
        assert stream is not None
        stream.seek(self.offset + start)
        checksum, block = 0, memoryview(bytearray(min(_BLOCK_BYTES, stop - start)))
        for first in range(start, stop, _BLOCK_BYTES):
            checksum = read_summed(stream, block[: stop - first], checksum)
        return checksum

    @property
    def can_split(self) -> bool:
        return self.length >= _SPLIT_BYTES


def require_known_version(path: object, version: int) -> None:
    if version > CHECKSUMS_VERSION:
        raise CheckpointError(
            f"{path} has checksums of version {version}, and this Fulmen reads up to {CHECKSUMS_VERSION}. Upgrade it."
        )


def read_summed(stream: Any, buffer: memoryview, checksum: int = 0) -> int:
    """Fill `buffer` from `stream`, and return `checksum` continued over those bytes."""
    for start in range(0, len(buffer), _BLOCK_BYTES):
        block = buffer[start : start + _BLOCK_BYTES]
        if stream.readinto(block) != len(block):
            raise ValueError("it ends too early")
        checksum = crc32(block, checksum)
    return checksum


def thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "fulmen-verify")


def read_summed_in_parts(file: IO[bytes], buffer: memoryview, threads: ThreadPoolExecutor) -> int:
    """`read_summed` for a local file. Several threads fill a large buffer, which makes up for the time of the sums."""
    count = min(_THREADS, len(buffer) // _THREAD_BYTES)
    if count < 2 or not hasattr(os, "preadv"):
        return read_summed(file, buffer)
    offset = file.tell()
    spans = list(itertools.pairwise(len(buffer) * number // count for number in range(count + 1)))

    def read_part(start: int, stop: int) -> int:
        return read_summed(_Cursor(file.fileno(), offset + start), buffer[start:stop])

    others = [threads.submit(read_part, *span) for span in spans[1:]]
    try:
        checksum = read_part(*spans[0])
        for (start, stop), other in zip(spans[1:], others, strict=True):
            checksum = crc32_combine(checksum, other.result(), stop - start)
    finally:
        wait(others)  # After a failure the buffer is freed.
    file.seek(offset + len(buffer))
    return checksum


@dataclass
class _Cursor:
    """A position of one thread's own in an open file."""

    descriptor: int
    offset: int

    def readinto(self, buffer: memoryview) -> int:
        count = os.preadv(self.descriptor, [buffer], self.offset)
        self.offset += count
        return count


class SummingWriter:
    """Writes to a stream, and keeps the checksum of all that it has written."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.checksum = 0

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _BLOCK_BYTES):
            block = view[start : start + _BLOCK_BYTES]
            self.checksum = crc32(block, self.checksum)
            self._stream.write(block)
        return len(view)

    def flush(self) -> None:
        """The stream's owner flushes it, once."""


class _Piece(NamedTuple):
    """A range within the record that has this number in a list."""

    number: int
    start: int
    stop: int


def on_every_rank(group: Group, work: Callable[[], Result]) -> list[Result]:
    """Every rank's result of `work`. If it fails on one rank, all raise."""
    try:
        result = work()
    except Exception as error:
        kind = type(error) if isinstance(error, CheckpointError | OSError) else CheckpointError
        group.gather((kind, str(error)), "loading a checkpoint")
        raise
    outcomes = group.gather((None, result), "loading a checkpoint")
    for rank, (failure, message) in enumerate(outcomes):
        if failure is not None:
            raise failure(f"{message} Rank {rank} found this.")
    return [result for _, result in outcomes]


def verify(records: Iterable[Record], group: Group | None = None, peers: Sequence[int] = (0,)) -> None:
    """Raise on every rank of `group` unless all `records` match their checksums.

    `peers` are the ranks, this one included, that have the same records in the same files. Each reads only its share.
    """
    group = group or Group()
    wanted = [record for record in records if not record.is_verified]
    pieces = _share(wanted, peers.index(group.rank), len(peers))
    sums_by_rank = on_every_rank(group, lambda: _sum_pieces(wanted, pieces))

    def compare() -> None:
        totals: dict[int, int] = defaultdict(int)
        for rank in peers:  # Their pieces follow each other.
            for number, length, checksum in sums_by_rank[rank]:
                totals[number] = crc32_combine(totals[number], checksum, length) if totals[number] else checksum
        for number, record in enumerate(wanted):
            record.require(totals[number])

    if len(peers) == group.size:
        compare()
    else:  # Only some of the ranks may have a damaged copy.
        on_every_rank(group, compare)


def _share(records: list[Record], index: int, count: int) -> Iterator[_Piece]:
    """What peer `index` of `count` verifies. Under full sharding these are about the bytes that it goes on to load."""
    for number, record in enumerate(records):
        if record.position is None and record.can_split:
            start, stop = record.length * index // count, record.length * (index + 1) // count
        elif index == (number % count if record.position is None else int(record.position * count)):
            start, stop = 0, record.length
        else:
            continue
        step = _TASK_BYTES if record.can_split else max(1, record.length)
        yield from (_Piece(number, first, min(first + step, stop)) for first in range(start, stop, step))


def _sum_pieces(records: list[Record], pieces: Iterable[_Piece]) -> list[tuple[int, int, int]]:
    """For each piece: its record's number, its length and its checksum. A record's pieces stay in order."""
    tasks: list[list[_Piece]] = [[]]
    size = 0
    for piece in pieces:
        if size >= _TASK_BYTES:
            tasks.append([])
            size = 0
        tasks[-1].append(piece)
        size += piece.stop - piece.start

    def run(task: list[_Piece]) -> list[tuple[int, int, int]]:
        sums = []
        for neighbours in _adjoining(records, task):
            first = records[neighbours[0].number]
            file: StoragePath = first.file
            offset, length = first.offset + neighbours[0].start, sum(stop - start for _, start, stop in neighbours)
            with (
                explaining_damage(file),
                file.open_range(offset, length) if first.mapped is None else nullcontext() as stream,
            ):
                for number, start, stop in neighbours:
                    sums.append((number, stop - start, records[number].sum_range(stream, start, stop)))
        return sums

    if len(tasks) == 1:
        return run(tasks[0])
    with thread_pool() as threads:
        return [entry for sums in threads.map(run, tasks) for entry in sums]


def _adjoining(records: list[Record], pieces: list[_Piece]) -> list[list[_Piece]]:
    """The pieces in groups that lie side by side in one file, which a store can send in one request."""
    groups: list[list[_Piece]] = []
    end = None
    for piece in sorted(pieces, key=lambda piece: (records[piece.number].file.path, records[piece.number].offset)):
        record = records[piece.number]
        if (record.file.path, record.offset + piece.start) != end:
            groups.append([])
        groups[-1].append(piece)
        end = record.file.path, record.offset + piece.stop
    return groups
