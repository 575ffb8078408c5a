"""Streams and events that run nothing, but know what is ordered after what: each has a vector clock."""

import contextlib
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fulmen.strategies.common import streams


@dataclass
class Ledger:
    resident_bytes: int = 0
    peak_bytes: int = 0
    #: Operations that bring a value to the host, and block until it is there.
    host_reads: int = 0
    #: Each time that the host would wait for a GPU, reads included: for what, and where in the source.
    waits: list = field(default_factory=list)
    #: The shape of each tensor that was copied to the device, and whether the copy was `non_blocking`.
    uploads: list = field(default_factory=list)
    #: Each copy in either direction: its bytes, and whether the host's side was pinned.
    copies: list = field(default_factory=list)
    #: Uses of memory whose result would depend on timing. They are not raised, which in a backward pass would abort.
    races: list = field(default_factory=list)


ledger = Ledger()
_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parent), contextlib.__file__, streams.__file__)


def caller():
    """The innermost line that is neither torch's nor the device's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


class Clock(dict):
    """For each stream, how many of its operations are known to be over."""

    def merge(self, other):
        for stream, count in list(other.items()):
            self[stream] = max(count, self.get(stream, 0))


#: What the host has waited for.
host_clock = Clock()


def wait_on_host(clock, what):
    ledger.waits.append(f"{what} at {caller()}")
    host_clock.merge(clock)


class Stream:
    everyone = []

    def __init__(self, device=None, priority=0):
        self.clock = Clock({self: 0})
        self.name = f"stream {len(self.everyone)}"
        self.everyone.append(self)

    def enqueue(self):
        self.clock.merge(host_clock)
        self.clock[self] += 1

    def wait_stream(self, other):
        self.clock.merge(other.clock)

    def wait_event(self, event):
        self.clock.merge(event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait_on_host(self.clock, "a stream")


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock = Clock()

    def record(self, stream=None):
        self.clock = Clock((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        """The device is as slow as it may be: nothing is over until the host has waited for it."""
        return all(host_clock.get(stream, 0) >= count for stream, count in self.clock.items())

    def synchronize(self):
        wait_on_host(self.clock, "an event")


_default_stream = Stream()
_thread = threading.local()


def current_stream():
    return getattr(_thread, "stream", _default_stream)


class DeviceModule:
    """What `torch.get_device_module` returns."""

    Stream, Event = Stream, Event

    def current_stream(self, device=None):
        return current_stream()

    @contextlib.contextmanager
    def stream(self, stream):
        outer = current_stream()
        _thread.stream = stream or outer
        try:
            yield
        finally:
            _thread.stream = outer

    def synchronize(self, device=None):
        for stream in Stream.everyone:
            host_clock.merge(stream.clock)
        wait_on_host({}, "the device")

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()  # its kernels draw from the host's generator

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def set_device(self, device):
        assert getattr(device, "index", device) in (0, None)

    def manual_seed_all(self, seed):
        """The host's generator has been seeded."""

    def current_device(self):
        return 0

    def device_count(self):
        return 1

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False


class Uses:
    """Who has used which bytes of one allocation, on the device or in pinned memory."""

    def __init__(self):
        #: By stream and then by (first byte, end, is a write): the stream's count, the place, and gloo's work if any.
        self._by_stream = {}

    def check(self, stream, tensor, is_write, name):
        """Note a race with any use that `stream`, or the host if that is None, does not come after."""
        start, end = _span(tensor)
        clock = host_clock if stream is None else stream.clock
        for other, uses in list(self._by_stream.items()):
            if other is stream and other is _default_stream:
                continue
            for (first, last, was_write), (count, place, work) in list(uses.items()):
                if not (is_write or was_write) or max(start, first) >= min(end, last):
                    continue
                if work is not None:
                    work.finish()
                if count > clock.get(other, 0):
                    ledger.races.append(
                        f"{name} on {stream.name if stream else 'the host'} at {caller()} "
                        f"{'writes' if is_write else 'reads'} what {other.name} "
                        f"{'writes' if was_write else 'reads'} at {place}"
                    )

    def add(self, stream, tensor, is_write, place, work=None):
        self._by_stream.setdefault(stream, {})[(*_span(tensor), is_write)] = stream.clock[stream], place, work


def _span(tensor):
    start = tensor.storage_offset()
    length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.itemsize, (start + length * bool(tensor.numel())) * tensor.itemsize
