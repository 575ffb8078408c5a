"""Putting averaged weights into a module and taking them out again, with no second copy on the device.

A rank that has failed can take them out alone.
"""

from __future__ import annotations

import logging
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError

#: How many elements are moved at once. This bounds the temporary memory.
_CHUNK_ELEMENTS = 2**18

_ENTRY = (
    "`averaged()`, which needs them all because the average is sharded. Write `with ema.averaged():` for every rank, "
    "and `if trainer.is_global_zero:` inside it"
)
_REMINDER_SECONDS = 10
_log = logging.getLogger("fulmen")

#: Finds live weights. They are looked up again when they are restored, because the module may have been moved.
_FindWeights = Callable[[], Tensor]


class Swap:
    """One average inside a module, until `undo`."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._parameters: list[Tensor] = []
        self._parts: list[Tensor] = []
        self._undo = ExitStack()
        self._file: IO[bytes] | None = None

    def put_parameters(self, parameters: list[Tensor], averages: list[Tensor]) -> None:
        """`averages` are this rank's parts. Those of the weights' own type hold the live weights until `undo`."""
        layout = self._strategy.layout
        if layout.state_partition().is_split or any(map(layout.is_split, parameters)):
            self._wait_for_all_ranks()
        self._parameters = parameters
        self._parts = self._strategy.local_parts(parameters)
        for index, (parameter, part, average) in enumerate(zip(parameters, self._parts, averages, strict=True)):
            find_part = partial(self._part, index)
            if parameter.dim() and layout.state_partition(parameter) != layout.partition(parameter):
                # The other ranks' parts will be overwritten too, and the average has no room for those.
                self._set_aside(partial(_held_values, parameter, layout.is_split(parameter)))
                _overwrite(part, average)
            elif part.dtype != average.dtype:
                self._set_aside(find_part)
                _overwrite(part, average)
            else:
                self._exchange_until_undo(find_part, average)
        self._strategy.share_parts(parameters)
        torch.clear_autocast_cache()  # It holds 16-bit copies of the weights that have just left.

    def _wait_for_all_ranks(self) -> None:
        # After a run, nothing tells a slow rank from one that waits in a direct torch.distributed call.
        reminder = threading.Timer(_REMINDER_SECONDS, _log.warning, [f"Not all ranks have come to {_ENTRY}."])
        reminder.start()
        try:
            self._strategy.mesh.world.gather(None, _ENTRY)
        except RuntimeError as error:  # The others are somewhere else, or have ended.
            raise ConfigurationError(f"Only some of the ranks came to {_ENTRY}.") from error
        finally:
            reminder.cancel()
            reminder.join()
        self._sync_split_weights()

    def _sync_split_weights(self) -> None:
        """No rank may change its shards while another still computes with them."""
        if self._strategy.layout.has_splits:
            self._strategy.sync_weights()

    def put_buffer(self, layer: nn.Module, attribute: str, average: Tensor) -> None:
        """What the layer then writes to its buffer reaches neither the average nor training."""
        live = getattr(layer, attribute)
        if live is None or live.shape != average.shape:
            return
        kept = live.detach().clone()

        def restore() -> None:
            live.data.copy_(kept)
            present = getattr(layer, attribute)
            if present is not live:  # It has been replaced, or moved to another device.
                setattr(layer, attribute, live if present is None else live.to(present.device))

        self._undo.callback(restore)
        live.data.copy_(average)

    def undo(self, failed: bool) -> None:
        try:
            if not failed:
                self._sync_split_weights()
        finally:
            self._parts = self._strategy.local_parts(self._parameters)
            self._undo.close()
            torch.clear_autocast_cache()
        if not failed:
            self._sync_split_weights()  # This updates any view of a weight that the user holds.

    def _part(self, index: int) -> Tensor:
        return self._parts[index]

    def _exchange_until_undo(self, find_weights: _FindWeights, average: Tensor) -> None:
        for rows in _chunks(average):
            _exchange(find_weights, average, rows)
            self._undo.callback(_exchange, find_weights, average, rows)

    def _set_aside(self, find_weights: _FindWeights) -> None:
        """Keep live weights until `undo`: in host memory, or, if they are there already, in a temporary file."""
        weights = _without_autograd(find_weights())
        for rows in _chunks(weights):
            read = self._write_to_file(weights[rows]) if weights.is_cpu else _copy_to_host(weights[rows])
            self._undo.callback(_restore, find_weights, rows, read)

    def _write_to_file(self, values: Tensor) -> Callable[[], Tensor]:
        """Returns the function that reads them back."""
        if self._file is None:
            self._file = self._undo.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start = self._file.tell()
        data = bytearray(values.nbytes)
        torch.frombuffer(data, dtype=values.dtype).view(values.shape).copy_(values)
        self._file.write(data)
        self._file.flush()  # A full disk must show before the weights are overwritten.
        return partial(_read_from_file, self._file, start, values.shape, values.dtype)


def _copy_to_host(values: Tensor) -> Callable[[], Tensor]:
    """Returns the function that gives them back."""
    copy = values.cpu()
    return lambda: copy


def _read_from_file(file: IO[bytes], start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    file.seek(start)
    data = bytearray(file.read(shape.numel() * dtype.itemsize))
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _held_values(parameter: Any, is_split: bool) -> Tensor:
    """All that this rank holds of a weight."""
    return parameter.to_local() if is_split else parameter


def _without_autograd(tensor: Tensor) -> Tensor:
    """A view whose changes autograd does not see. The values come back, so a graph from before stays valid."""
    return torch.atleast_1d(tensor.data)


def _chunks(tensor: Tensor) -> Iterator[slice]:
    """The tensor's rows, about `_CHUNK_ELEMENTS` elements at a time."""
    if not tensor.numel():
        return
    row_count = len(tensor) if tensor.dim() else 1
    rows_per_chunk = max(1, _CHUNK_ELEMENTS * row_count // tensor.numel())
    for start in range(0, row_count, rows_per_chunk):
        yield slice(start, start + rows_per_chunk)


def _overwrite(part: Tensor, average: Tensor) -> None:
    for rows in _chunks(average):
        _without_autograd(part)[rows].copy_(_without_autograd(average)[rows].to(part.dtype))


def _exchange(find_weights: _FindWeights, average: Tensor, rows: slice) -> None:
    in_module = _without_autograd(find_weights())[rows]
    in_average = _without_autograd(average)[rows]
    kept = in_average.clone()
    in_average.copy_(in_module)
    in_module.copy_(kept)


def _restore(find_weights: _FindWeights, rows: slice, read: Callable[[], Tensor]) -> None:
    _without_autograd(find_weights())[rows].copy_(read())


class Swappable(Protocol):
    """What a SwapStack needs of an average."""

    @property
    def is_split(self) -> bool:
        """Whether `swap_in` communicates."""

    def swap_in(self) -> Swap:
        """Put the average into the module. If this fails, the module is as it was."""


class SwapStack:
    """The averages that one module holds. Each lies on top of the one before, so they leave in reverse order."""

    _by_module: WeakKeyDictionary[nn.Module, SwapStack] = WeakKeyDictionary()

    def __init__(self) -> None:
        self._swaps: list[tuple[Swappable, Swap]] = []
        #: Averages that `suspend` has taken out, and that `resume` puts back.
        self.suspended: list[Swappable] = []
        #: A sweep has chosen the weights for this pass, and callbacks leave them in.
        self.is_pinned = False

    @classmethod
    def of(cls, module: nn.Module) -> SwapStack:
        stack = cls._by_module.get(module)
        if stack is None:
            stack = cls._by_module[module] = cls()
        return stack

    @property
    def active(self) -> list[Swappable]:
        """The averages in the module, the topmost last."""
        return [average for average, _ in self._swaps]

    @torch.inference_mode(False)
    def set_active(self, averages: Sequence[Swappable], failed: bool = False) -> None:
        """Make the module hold these averages, the last on top. After a failure, only those that need no other rank."""
        # An average that is named twice keeps its upper place.
        wanted = [average for place, average in enumerate(averages) if average not in averages[place + 1 :]]
        while self.active != wanted[: len(self._swaps)]:
            _, swap = self._swaps.pop()
            swap.undo(failed)
        for average in wanted[len(self._swaps) :]:
            if not (failed and average.is_split):
                self._swaps.append((average, average.swap_in()))

    @contextmanager
    def holding(self, averages: Sequence[Swappable]) -> Iterator[None]:
        """Inside, the module holds these averages. Afterwards it holds those from before."""
        before = self.active
        try:
            self.set_active(averages)
            yield
        except BaseException:
            self.set_active(before, failed=True)
            raise
        self.set_active(before)

    def suspend(self) -> None:
        """Take all averages out until `resume`, so that a strategy can convert and shard the module."""
        self.suspended += self.active
        self.set_active([])

    def resume(self) -> None:
        if averages := self.suspended:
            self.suspended = []
            self.set_active(averages)

    def clear(self) -> None:
        """Restore the live weights, and forget what was suspended. This never communicates."""
        self.set_active([], failed=True)
        self.suspended = []
