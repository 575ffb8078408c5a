"""A trace of a step's operations, and which of them mix the samples of a batch.

The step runs with some samples replaced, and then with the others replaced. An element that changes both times
depends on several samples. That holds whichever dimension of a tensor the samples are in.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fulmen.checks.trials.trial import is_users_frame
from fulmen.checks.trials.values import sample_of, size_of
from fulmen.strategies.common import rng
from fulmen.strategies.common.tree import leaves

_QUERIES = ("__get__", "size", "dim", "numel", "__len__", "is_floating_point", "is_contiguous", "stride", "item")
#: The operation, its place in the user's code, and how often it had been reached before.
Key = tuple[str, str, int]
#: A tensor's shape and some of its elements, if they can be read.
Sample = tuple[tuple[int, ...], Tensor | None]


@dataclass
class Operation:
    inputs: list[Sample]
    outputs: list[Sample]
    #: The innermost layer that is running. For a whole call of a layer, whose name is "forward", that layer.
    layer: str
    has_drawn: bool = False


class Trace(TorchFunctionMode):
    """The operations and the layers' calls, in the order in which they end."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self._counts: Counter[tuple[str, str]] = Counter()
        self._calls: list[tuple[str, list[Sample], bytes]] = []
        self._is_paused = False
        self.operations: dict[Key, Operation] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, layer in self._module.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    name = f"{path} ({type(layer).__name__})" if path else type(layer).__name__
                    stack.enter_context(layer.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                    stack.enter_context(layer.register_forward_hook(self._leave))
            with self:
                yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if self._is_paused or name in _QUERIES:
            return function(*args, **(kwargs or {}))
        inputs = self._samples([list(args), kwargs])
        result = function(*args, **(kwargs or {}))
        if inputs and (outputs := self._samples(args[0] if name == "__setitem__" else result)):
            self._add(name, _users_line(), Operation(inputs, outputs, self._calls[-1][0] if self._calls else ""))
        return result

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._calls.append((name, self._samples([list(args), kwargs]), self._random_state()))

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        name, inputs, random_state = self._calls.pop()
        self._add("forward", name, Operation(inputs, self._samples(output), name, random_state != self._random_state()))

    def _add(self, name: str, place: str, operation: Operation) -> None:
        self.operations[name, place, self._counts[name, place]] = operation
        self._counts[name, place] += 1

    def _random_state(self) -> bytes:
        with self._paused():
            return rng.torch_fingerprint(self._module.device) + repr(rng.host_fingerprint()).encode()  # type: ignore[arg-type]

    def _samples(self, values: Any) -> list[Sample]:
        with self._paused():
            return [_sample(tensor) for tensor in leaves(values, Tensor) if not isinstance(tensor, nn.Parameter)]

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False


def _sample(tensor: Tensor) -> Sample:
    try:
        return tuple(tensor.shape), sample_of(tensor).nan_to_num(0.0, 0.0, 0.0)
    except Exception:  # It is nested, or inside vmap.
        return (), None


def _users_line() -> str:
    frame: Any = sys._getframe()
    while frame is not None and not is_users_frame(frame):
        frame = frame.f_back
    return "" if frame is None else f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@dataclass
class Dependence:
    """How the inputs and the outputs of one operation depend on the samples.

    Each is "none", "one" if each element depends on one sample, "mixed", or "unknown" if its shape changes.
    """

    key: Key
    operation: Operation
    inputs: list[str]
    outputs: list[str]

    @property
    def mixes(self) -> bool:
        return "mixed" in self.outputs and {"mixed", "unknown"}.isdisjoint(self.inputs)


def dependences(base: Trace, repeated: Trace, pairs: list[tuple[Trace, Trace]], tolerance: float) -> list[Dependence]:
    """In each of the `pairs`, the two runs had different samples replaced."""
    traces = [base, repeated, *(trace for pair in pairs for trace in pair)]
    found = []
    for key, operation in base.operations.items():
        if all(key in trace.operations for trace in traces):
            runs = [trace.operations[key] for trace in traces]
            inputs = [
                _dependence(samples, tolerance, 0.0) for samples in zip(*(run.inputs for run in runs), strict=False)
            ]
            outputs = [
                _dependence(samples, tolerance, 0.01) for samples in zip(*(run.outputs for run in runs), strict=False)
            ]
            found.append(Dependence(key, operation, inputs, outputs))
    return found


def _dependence(samples: tuple[Sample, ...], tolerance: float, least_share: float) -> str:
    """An input counts as mixed at the least sign of it, and an output only clearly, so that no blame is misplaced."""
    shape, base = samples[0]
    others = [values for other_shape, values in samples[1:] if other_shape == shape and values is not None]
    if base is None or len(others) < len(samples) - 1:
        return "unknown"
    limit = tolerance * size_of(base) if least_share else 0.0
    unstable, *changed = [(values - base).abs() > limit for values in others]
    if unstable.any():
        return "unknown"
    mixed = torch.stack([first & second for first, second in zip(changed[::2], changed[1::2], strict=True)]).any(0)
    if mixed.sum() > least_share * len(base):
        return "mixed"
    return "one" if any(mask.any() for mask in changed) else "none"
