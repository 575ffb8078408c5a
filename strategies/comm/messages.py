"""What ranks tell each other, as bytes. A steady step sends only a few numbers; anything else is pickled."""

import enum
import io
import pickle
import struct
from typing import Any

from torch import Tensor

#: A tag that says where in the program the sender is, and a value.
Message = tuple[str, Any]

#: A zero, with which no pickle begins; the flags; how many numbers follow. The tag comes last.
_HEADER = struct.Struct("<xBB")


class Flag(enum.IntEnum):
    """News that travels with the next exchange, whatever that is for."""

    WRITTEN_WEIGHTS = 1
    NEW_PARAMETERS = 2
    #: A rank wants to stop, to validate, or to act on a signal.
    STOP = 4
    #: A rank has not kept to the Schedule. This holds for one exchange only.
    DEPARTURE = 8
    #: The total batch weight must be known before each backward pass.
    NO_FORECASTS = 16
    #: A rank has a loss that is not finite.
    NON_FINITE = 32


def encode(message: Message) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


def encode_numbers(message: Message) -> bytes:
    """The value must be a pair of some numbers and the flags."""
    tag, (numbers, flags) = message
    text = tag.encode()
    return _HEADER.pack(flags, len(numbers)) + struct.pack(f"<{len(numbers)}d{len(text) + 1}p", *numbers, text)


def decode(data: bytes) -> Message:
    """`data` may have padding at its end."""
    if data[0]:
        return pickle.loads(data)
    flags, count = _HEADER.unpack_from(data)
    *numbers, text = struct.unpack_from(f"<{count}d{len(data) - _HEADER.size - 8 * count}p", data, _HEADER.size)
    return text.decode(), (tuple(numbers), flags)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return NotImplemented
        # Left alone, a slice would send its whole storage, and a GPU tensor would land on the sender's GPU.
        return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
