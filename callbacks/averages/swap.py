"""Putting averaged weights into a module and taking them out again, with no second copy on the device.

Taking them out never communicates, so a rank that has failed can do it alone.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fulmen.strategies import Strategy
from fulmen.strategies.common.torch_private import is_sharded

#: How many elements are moved at once. This bounds the temporary memory.
_RUN = 2**18
#: The two 16-bit numbers that mark a rounding loss which 16 bits cannot hold.
_TIE, _FAR = -(2**15), -(2**15) + 1


class Swap:
    """One average inside a module, until `undo`."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._parameters: list[Tensor] = []
        self._parts: list[Tensor] = []
        self._undo = ExitStack()
        self._file: IO[bytes] | None = None

    def put_parameters(self, parameters: list[Tensor], averages: list[Tensor]) -> None:
        """`averages` are this rank's shares. Some hold the live weights until `undo`."""
        self._parameters = parameters
        for index, part in enumerate(self._strategy.local_parts(parameters)):
            parameter, average = parameters[index], _raw(averages[index])
            if part.numel() < parameter.numel() and not is_sharded(parameter):
                # The other ranks' rows will be overwritten too, and the average has no room for those.
                for rows in _runs(parameter):
                    self._set_aside(parameter, rows)
                _raw(part).copy_(average)
                continue
            for rows in _runs(part):
                put = _exchange if part.dtype == average.dtype else _pack
                self._undo.callback(self._take_back, index, rows, put(average[rows], _raw(part)[rows]))
        self._strategy.share_parts(parameters)
        torch.clear_autocast_cache()  # it holds 16-bit copies of the weights that have just left

    def put_buffer(self, layer: nn.Module, attribute: str, average: Tensor) -> None:
        """What the layer then writes to its buffer reaches neither the average nor training."""
        live = getattr(layer, attribute)
        if live is None or live.shape != average.shape:
            return
        kept = live.detach().clone()

        def restore() -> None:
            live.data.copy_(kept)
            present = getattr(layer, attribute)
            if present is not live:  # replaced, or moved to another device
                setattr(layer, attribute, live if present is None else live.to(present.device))

        self._undo.callback(restore)
        live.data.copy_(average)

    def undo(self) -> None:
        self._parts = self._strategy.local_parts(self._parameters)  # afresh, for the module may have been moved
        self._undo.close()
        torch.clear_autocast_cache()

    def _take_back(self, index: int, rows: slice, reverse: Callable[[Tensor], Any]) -> None:
        reverse(_raw(self._parts[index])[rows])

    def _set_aside(self, parameter: Tensor, rows: slice) -> None:
        """Keep live weights one level further away: in host memory, or, if they are there already, in a file."""
        live = _raw(parameter)[rows]
        if not live.is_cpu:
            kept = live.cpu()
            self._undo.callback(lambda: _raw(parameter)[rows].copy_(kept))
            return
        file = self._file = self._file or self._undo.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start, size, dtype, shape = file.tell(), live.nbytes, live.dtype, live.shape
        data = bytearray(size)
        torch.frombuffer(data, dtype=dtype).view(shape).copy_(live)
        file.write(data)
        file.flush()  # a full disk must show before the weights are overwritten

        def read() -> None:
            file.seek(start)
            _raw(parameter)[rows].copy_(torch.frombuffer(bytearray(file.read(size)), dtype=dtype).view(shape))

        self._undo.callback(read)


def _raw(tensor: Tensor) -> Tensor:
    """A view whose changes autograd does not see. The values come back, so a graph from before stays valid."""
    return torch.atleast_1d(tensor.data)


def _runs(tensor: Tensor) -> Iterator[slice]:
    """The tensor's rows, about `_RUN` elements at a time."""
    count = len(tensor) if tensor.dim() else 1
    if tensor.numel():
        step = max(1, _RUN * count // tensor.numel())
        yield from (slice(start, start + step) for start in range(0, count, step))


def _exchange(average: Tensor, part: Tensor) -> Callable[[Tensor], Any]:
    """Like `_pack`, this returns its own undoing, which is given `part` again."""
    held = average.clone()
    average.copy_(part)
    part.copy_(held)
    return partial(_exchange, average)


def _pack(average: Tensor, part: Tensor) -> Callable[[Tensor], Any]:
    """Round a float32 average into 16-bit weights. Its 32 bits then hold the live weight and what rounding lost."""
    dtype, bits = part.dtype, average.view(torch.int32)
    rounded = average.to(dtype)
    lost = bits - rounded.float().view(torch.int32)
    # Halfway between two bfloat16 values, the loss needs a 17th bit for its sign. Few others do not fit.
    is_tie = (lost == _TIE) | (lost == -_TIE)
    is_far = ((lost <= _FAR) | (lost > -_TIE)) & ~is_tie
    signs, far = _to_bytes(lost[is_tie] < 0), average[is_far]
    live = part.to(average.device).view(torch.int16).int() & 0xFFFF
    bits.copy_(lost.masked_fill_(is_tie, _TIE).masked_fill_(is_far, _FAR) << 16 | live)
    part.copy_(rounded)

    def unpack(part: Tensor) -> None:
        lost, live = bits >> 16, bits.to(torch.int16).view(dtype)
        is_tie, is_far = lost == _TIE, lost == _FAR
        lost.masked_scatter_(is_tie, torch.where(_from_bytes(signs), _TIE, -_TIE).int())
        bits.copy_(part.to(average.device, torch.float32).view(torch.int32) + lost)
        average[is_far] = far
        part.copy_(live)

    return unpack


def _to_bytes(flags: Tensor) -> Tensor:
    eights = nn.functional.pad(flags.byte(), (0, -len(flags) % 8)).view(-1, 8)
    return (eights << torch.arange(8, dtype=torch.uint8, device=flags.device)).sum(1, dtype=torch.uint8)


def _from_bytes(packed: Tensor) -> Tensor:
    return (packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=packed.device) & 1).bool().flatten()


class Swaps:
    """The averages that one module holds. Each lies on top of the one before, so they leave in reverse order."""

    _by_module: WeakKeyDictionary[nn.Module, Swaps] = WeakKeyDictionary()

    def __init__(self) -> None:
        self._stack: list[tuple[Any, Swap]] = []
        #: Those that were in the module when the run began, and go back when it ends.
        self.around_run: list[Any] = []

    @classmethod
    def of(cls, module: nn.Module) -> Swaps:
        if module not in cls._by_module:
            cls._by_module[module] = cls()
        return cls._by_module[module]

    @property
    def owners(self) -> list[Any]:
        return [owner for owner, _ in self._stack]

    @torch.inference_mode(False)
    def show(self, owners: list[Any], failed: bool = False) -> None:
        """Make the module hold these callbacks' averages, the last on top. After a failure, without communicating."""
        owners = list(dict.fromkeys(reversed(owners)))[::-1]  # one that is named twice keeps its upper place
        while self.owners != owners[: len(self._stack)]:
            self._stack.pop()[1].undo()
        for owner in owners[len(self._stack) :]:
            if not (failed and owner._strategy.slicing.parts > 1):
                self._stack.append((owner, Swap(owner._strategy)))
                try:
                    owner._put(self._stack[-1][1])
                except BaseException:
                    self._stack.pop()[1].undo()
                    raise
