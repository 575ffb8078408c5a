"""The checksums in a capture: one at the end of each line of JSON, and one for each tensor in a chunk."""

import json
import re
from collections.abc import Callable
from typing import Any

import torch
from isal.isal_zlib import crc32
from torch import Tensor

#: A reader that does not know this version can still read the rows.
CHECKSUMS_VERSION = 1
_LINE_END = re.compile(rb',"crc":(\d+)\}\r?\n?')


class DamagedCaptureError(RuntimeError):
    """A file of a capture is not as it was written. The message gives its path and the cause."""


def damaged(path: object, cause: object) -> DamagedCaptureError:
    return DamagedCaptureError(f"{path} is damaged: {cause}. Restore the file, or capture this pass again.")


def tensor_checksum(tensor: Tensor) -> int:
    """It covers the type and the shape too, as nothing else protects a chunk's header."""
    description = f"{tensor.dtype}{list(tensor.shape)}".encode()
    return crc32(tensor.view(-1).view(torch.uint8).numpy() if tensor.numel() else b"", crc32(description))


def encode_line(entry: dict[str, Any]) -> bytes:
    """`entry` as JSON, with one more key that has the checksum of the text before it."""
    text = json.dumps(entry, separators=(",", ":")).removesuffix("}").encode()
    return b'%s,"crc":%d}\n' % (text, crc32(text))


def decode_line(line: bytes, needs_checksum: bool, convert: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """The entry of a line, with `convert` applied to each dict in it. Raises ValueError if the line is damaged."""
    ending = _LINE_END.fullmatch(line, max(0, line.rfind(b",")))
    if ending is None and needs_checksum:
        raise ValueError("has no checksum")
    if ending is not None and crc32(memoryview(line)[: ending.start()]) != int(ending[1]):
        raise ValueError("does not match its checksum")
    try:
        return json.loads(line, object_hook=convert)
    except (ValueError, TypeError, OverflowError):
        raise ValueError("is empty, cut short or not in the format") from None
