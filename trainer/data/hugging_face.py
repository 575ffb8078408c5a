"""What a resume must know of the streams of Hugging Face's `datasets`, whose `state_dict` does not say it all."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

#: A longer list or dict holds samples rather than streams, and is not searched.
_MAX_MEMBERS = 256


def streams_in(loader: Any) -> list[Any]:
    """The streams that `loader` reads, also inside the user's own iterables."""
    stream_class = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if stream_class is None or not hasattr(stream_class, "from_generator"):  # A project may have its own `datasets`.
        return []
    return [part for part in _iterables_in(loader, set()) if isinstance(part, stream_class)]


def has_shuffle_buffer(loader: Any) -> bool:
    """The samples in such a buffer are in no `state_dict`, and are lost when one is loaded."""
    parts = _iterables_in(streams_in(loader), set())
    return any(type(part).__name__.startswith("BufferShuffled") for part in parts)


def epochs(loader: Any) -> list[int]:
    """What `set_epoch` last gave each stream. It decides the order, and a state of another epoch is ignored."""
    return [stream.epoch for stream in streams_in(loader)]


def set_epochs(loader: Any, saved: list[int]) -> None:
    for stream, epoch in zip(streams_in(loader), saved, strict=False):
        stream.set_epoch(epoch)


def forget_loaded_state(loader: Any) -> None:
    """A stream would begin every later pass from the state that it has loaded."""
    for stream in streams_in(loader):
        stream.load_state_dict({})


def _iterables_in(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen or not isinstance(value, Iterable):
        return
    seen.add(id(value))
    yield value
    members = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    if len(members) <= _MAX_MEMBERS:
        for member in list(members.values() if isinstance(members, dict) else members):
            yield from _iterables_in(member, seen)
