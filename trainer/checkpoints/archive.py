"""Opening what `torch.save` wrote. That is a zip archive, whose CRC-32 of each entry `torch.load` does not verify."""

import ctypes
import io
import mmap
import os
import pickle
import struct
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any, Literal, NamedTuple

import torch
from isal.isal_zlib import crc32, crc32_combine
from torch import Tensor, nn

from fulmen.checkpoints.checksums import Record, read_summed, read_summed_in_parts, thread_pool
from fulmen.checkpoints.errors import CheckpointError, explaining_damage
from fulmen.checkpoints.lazy import tensor_in_file
from fulmen.checkpoints.pickled_hparams import before_marker
from fulmen.checkpoints.storage import StoragePath, is_remote
from fulmen.strategies.common.torch_private import offset_in_checkpoint, weights_only_pickle_module
from fulmen.strategies.common.tree import leaves, map_leaves

#: How a file begins that is no zip archive.
_OLDEST_FORMAT = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
#: How tensors are read. "whole" reads all at once. The other two leave them on disk until they are used, so that a
#: rank reads only its share: "mapped" maps a file into memory, and "streamed" does not even take the address space.
ReadMode = Literal["whole", "mapped", "streamed"]

#: What comes before an entry's name and bytes: a signature, and at the end the lengths of the name and of some padding.
_ENTRY_HEADER = struct.Struct("<4s22xHH")
_SIGNATURE = b"PK\x03\x04"
#: torch skips an entry that has this attribute, and leaves the tensor's memory as it finds it.
_FOLDER_ATTRIBUTE = 0x10
#: For a smaller tensor, a second copy costs less than reading around it.
_LARGE_BYTES = 2**20
#: Above this size, one tensor is worth starting threads for.
_THREADED_BYTES = 2**22
#: Fills a buffer from a stream, and returns the checksum of those bytes.
_Fill = Callable[[IO[bytes], memoryview], int]


class Opened(NamedTuple):
    """What a file holds, with the records of its tensors that are still to be verified."""

    content: Any
    records: list[Record]
    #: Those of the records that are mapped into memory, by their storage's address.
    by_address: dict[int, Record]


def open_archive(file: StoragePath, weights_only: bool | None, mode: ReadMode) -> Opened:
    with explaining_damage(file), file.open("rb") as stream:
        if is_remote(file.path):
            return Opened(read_archive(io.BytesIO(stream.read()), file, weights_only), [], {})
        records = None if mode == "whole" else _storage_records(stream, file)
        if records is None:
            with thread_pool() as threads:
                fill = partial(read_summed_in_parts, threads=threads)
                return Opened(read_archive(stream, file, weights_only, fill), [], {})
        # A pickled object may hide its tensors, so only a file that is opened with `weights_only` can be streamed.
        streamed = _open_streamed(file, records) if mode == "streamed" and weights_only is not False else None
        return streamed or _open_mapped(file, records, weights_only)


def read_archive(stream: IO[bytes], file: object, weights_only: bool | None, fill: _Fill = read_summed) -> Any:
    """All that `stream` holds, verified. Errors call it `file`."""
    with explaining_damage(file):
        if not hasattr(stream, "readinto"):
            stream = io.BytesIO(stream.read())
        records = _storage_records(stream, file)
        if not records:
            return _load(stream, file, weights_only)
        places = {(record.offset, record.length) for record in records}
        reader = _SummingReader(stream, fill, lambda *place: place in places)
        content = reader.load(file, weights_only)
        for record in records:
            checksum = reader.checksums.get((record.offset, record.length))  # None if torch has read it in parts.
            record.require(record.sum_range(stream, 0, record.length) if checksum is None else checksum)
        return content


def read_tensor(record: Record) -> Tensor:
    """The one tensor of the archive that is `record`. A large one goes from the file straight into its memory."""
    with explaining_damage(record.file), record.file.open_range(record.offset, record.length) as stream:
        if record.length < _LARGE_BYTES or is_remote(record.file.path):
            data = stream.read(record.length)
            record.require(crc32(data))
            return _load(io.BytesIO(data), record.file, weights_only=True)
        with thread_pool() as threads:
            fill = partial(read_summed_in_parts, threads=threads) if record.length > _THREADED_BYTES else read_summed
            end = record.offset + record.length
            reader = _SummingReader(stream, fill, lambda _, length: length > record.length // 2, end)
            try:
                tensor = reader.load(record.file, weights_only=True)
            except Exception:
                record.require(record.sum_range(stream, 0, record.length))  # Damage would be the cause.
                raise
        # If torch has read the values in parts, all of the record is summed below.
        (offset, length), of_values = next(iter(reader.checksums.items()), ((end, 0), 0))
        start, stop = offset - record.offset, offset - record.offset + length
        checksum = crc32_combine(record.sum_range(stream, 0, start), of_values, length)
        record.require(crc32_combine(checksum, record.sum_range(stream, stop, record.length), record.length - stop))
        return tensor


def _storage_records(stream: IO[bytes], file: object) -> list[Record] | None:
    """Verify all entries but the tensors' storages, and list those. None if they cannot be read in place.

    The directory has no checksum. If it is damaged, an entry is missing, or some bytes do not match their checksum.
    """
    start = stream.tell()
    try:
        if stream.read(len(_SIGNATURE)) != _SIGNATURE:  # torch's oldest format has no checksums.
            return None
        with zipfile.ZipFile(stream) as archive:
            entries = [entry for entry in archive.infolist() if entry.file_size or entry.CRC]
            if not any(entry.CRC for entry in entries):  # `torch.serialization.set_crc32_options` can leave them out.
                return []
            if any(entry.external_attr & _FOLDER_ATTRIBUTE for entry in entries):
                raise ValueError("its directory marks a file as a folder")
            is_compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in entries)
            records = []
            for entry in entries:
                if not is_compressed and entry.filename.split("/")[-2:-1] == ["data"] and entry.filename[-1].isdigit():
                    records.append(_record_of(entry, stream, file))
                else:
                    archive.read(entry)  # This verifies it.
            return None if is_compressed else records
    finally:
        stream.seek(start)


def _record_of(entry: zipfile.ZipInfo, stream: IO[bytes], file: object) -> Record:
    stream.seek(entry.header_offset)
    signature, name_length, padding = _ENTRY_HEADER.unpack(stream.read(_ENTRY_HEADER.size))
    name = stream.read(name_length)
    # torch finds a storage by the directory's name, so that name must be the one that it was written with.
    if signature != _SIGNATURE or name.rpartition(b"/")[2] != entry.filename.rpartition("/")[2].encode():
        raise ValueError(f"the header of {entry.filename} does not match the directory")
    offset = entry.header_offset + _ENTRY_HEADER.size + name_length + padding
    return Record(file, f"the tensor in {entry.filename}", offset, entry.file_size, entry.CRC)


class _SummingReader:
    """A stream that sums a range while torch reads it into its tensor, if that range `is_summed`."""

    def __init__(self, stream: Any, fill: _Fill, is_summed: Callable[[int, int], bool], end: int | None = None) -> None:
        self._stream = stream
        self._fill = fill
        self._is_summed = is_summed
        #: Where the archive ends, if the stream goes on.
        self._end = end
        #: torch would turn what `readinto` raises, such as Ctrl-C, into another error. So it waits here.
        self._error: BaseException | None = None
        #: By each range's offset and length.
        self.checksums: dict[tuple[int, int], int] = {}
        self.tell, self.read, self.readline = stream.tell, stream.read, stream.readline

    def load(self, file: object, weights_only: bool | None) -> Any:
        try:
            return _load(self, file, weights_only)
        finally:
            if self._error is not None:
                raise self._error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._end is not None:
            return self._stream.seek(self._end + offset)
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: memoryview) -> int:
        try:
            place = self._stream.tell(), len(buffer)
            if not self._is_summed(*place):
                return self._stream.readinto(buffer)
            if self._error is None:
                self.checksums[place] = self._fill(self._stream, buffer)
        except BaseException as error:
            self._error = error
        return len(buffer)


def _open_streamed(file: StoragePath, records: list[Record]) -> Opened | None:
    """The file's dict with lazy tensors, or None unless each tensor is just some bytes whose place torch tells."""
    try:
        content = _load(file.path, file, weights_only=True, device="meta")
    except NotImplementedError:  # A quantized tensor cannot be on the meta device.
        return None
    by_offset = {record.offset: record for record in records}
    templates = [template for template in leaves(content, Tensor) if not _is_empty(template)]
    offsets = [None if tensor.is_conj() or tensor.is_neg() else offset_in_checkpoint(tensor) for tensor in templates]
    if not isinstance(content, dict) or None in offsets or (records and not by_offset.keys() >= set(offsets)):
        return None

    def lazy(template: Tensor) -> Tensor:
        offset = offset_in_checkpoint(template) or 0
        return tensor_in_file(file, offset, template, by_offset.get(offset))

    return Opened(map_leaves(content, Tensor, lazy), records, {})


def _is_empty(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() == 0


def _open_mapped(file: StoragePath, records: list[Record], weights_only: bool | None) -> Opened:
    content = _load(file.path, file, weights_only, maps=True)
    base = _address_of_mapping(content, records)
    if base is None:
        return Opened(content, records, {})
    # This view does not keep the mapping alive. The tensors do, and a record is used only through one of them.
    end = max(record.offset + record.length for record in records)
    memory = memoryview((ctypes.c_char * min(end, file.size())).from_address(base))
    for record in records:
        record.mapped = memory[record.offset : record.offset + record.length]
    return Opened(content, records, {base + record.offset: record for record in records})


def storage_address(tensor: Tensor) -> int | None:
    """Where an ordinary tensor's storage starts in memory."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() if is_ordinary and tensor.numel() else None


def _address_of_mapping(content: Any, records: list[Record]) -> int | None:
    """Where torch has mapped the file: the one address that puts each of its tensors on a record of the same size."""
    found = ((storage_address(tensor), tensor) for tensor in leaves(content, Tensor))
    sizes = {address: tensor.untyped_storage().nbytes() for address, tensor in found if address}
    lengths = {record.offset: record.length for record in records}
    first = min(sizes, default=0)
    bases = [
        base
        for base in (first - offset for offset in lengths if sizes)
        if base % mmap.PAGESIZE == 0 and all(lengths.get(address - base) == size for address, size in sizes.items())
    ]
    return bases[0] if len(bases) == 1 else None


def _load(source: Any, file: object, weights_only: bool | None, device: str = "cpu", maps: bool = False) -> Any:
    load = partial(torch.load, source, map_location=device, mmap=maps)
    start = None if isinstance(source, str) else source.tell()
    try:
        return load(weights_only=weights_only is not False)
    except pickle.UnpicklingError as error:
        if start is not None:
            source.seek(start)
        if "GLOBAL" not in str(error):
            if start is not None and source.read(len(_OLDEST_FORMAT)) == _OLDEST_FORMAT and "zipfile" in str(error):
                raise CheckpointError(
                    f"{file} is in the format of torch before 1.6, which torch {torch.__version__} cannot load safely. "
                    "If you trust the file, pass weights_only=False."
                ) from error
            raise ValueError("it is not in torch's format") from error
        with suppress(pickle.UnpicklingError):  # The objects may all be hyperparameters, which can be left unread.
            return load(weights_only=False, pickle_module=weights_only_pickle_module(before_marker))
        name = str(error).partition("GLOBAL ")[2].split()[0]
        raise CheckpointError(
            f"{file} holds Python objects, such as {name}, whose loading would run code. "
            "If you trust the file, pass weights_only=False."
        ) from error
