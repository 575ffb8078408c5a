"""Running a model without its weights: on torch's fake tensors, which have a shape and a device but no memory.

Whatever follows from the batch alone, such as a mask or a length, is really computed, so code may depend on it.
Fake tensors and dispatch modes are private to torch, and slow to import, so they are here and not in torch_private.py.
"""

import inspect
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fulmen.strategies.common.torch_private import describe_operation
from fulmen.strategies.common.tree import leaves, map_leaves

#: A larger result is never really computed.
REAL_BYTES = 16 * 2**20
_MOST_GUESSES = 10_000
_aten = torch.ops.aten


class NeedsValuesError(RuntimeError):
    """The step cannot go on without the weights' values."""


class Observing(TorchDispatchMode):
    """Tells `observe` the name, the operands and the results of every operation."""

    def __init__(self, observe: Callable[[str, list[Tensor], list[Tensor]], None] = lambda *_: None) -> None:
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.prim.device.default:  # how a fake tensor is asked for its device
            return args[0].fake_device
        operands = leaves((args, kwargs), Tensor)
        result = self._run(operation, args, kwargs or {}, operands)
        self.observe(describe_operation(operation).name, operands, leaves(result, Tensor))
        return result

    def _run(self, operation: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        return operation(*args, **kwargs)


class WithoutValues(Observing):
    """An operation runs for real if its operands are known and its result is small, and else on fake tensors."""

    def __init__(self) -> None:
        super().__init__()
        #: How often each line of code has read a value that is not known, the latest last.
        self.guesses: Counter[str] = Counter()
        #: The lines at which an unknown condition holds. At all others it does not.
        self.true_at: set[str] = set()
        #: The lines at which an unknown mask was taken to select everything.
        self.masks: set[str] = set()
        self._fakes = FakeTensorMode(allow_fallback_kernels=False)
        #: Real memory that an unknown value was written to.
        self._spoiled: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextmanager
    def running(self) -> Iterator[None]:
        logger = logging.getLogger(FakeTensor.__module__)  # it logs each error as well as raising it
        was_disabled, logger.disabled = logger.disabled, True
        try:
            with torch.compiler.set_stance("force_eager"), _Reading(self), self:
                yield
        finally:
            logger.disabled = was_disabled

    def fake(self, like: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor without values, which is not observed."""
        shape, stride, device = like.shape, like.stride(), device or like.device
        observe, self.observe = self.observe, lambda *_: None
        with self._fakes:
            fake = torch.empty_strided(shape, stride, dtype=dtype or like.dtype, device=device)
        self.observe = observe
        return fake

    def is_known(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and memory_of(tensor) not in self._spoiled

    def guess(self, dtype: torch.dtype) -> Any:
        line = calling_line()
        self.guesses[line] = self.guesses.pop(line, 0) + 1
        if self.guesses[line] > _MOST_GUESSES:
            raise NeedsValuesError("a loop waits for a value")
        if dtype is torch.bool:
            return line in self.true_at
        return 1.0 if dtype.is_floating_point else 1

    def _run(self, operation: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        if any(isinstance(each, torch.nn.Parameter) and not isinstance(each, FakeTensor) for each in operands):
            raise NeedsValuesError("it uses a parameter from outside the module")  # which must get no gradient
        kind = describe_operation(operation)
        if kind.is_view or kind.reshapes_in_place:
            return operation(*args, **kwargs)
        if all(map(self.is_known, operands)):
            large = None if kind.writes else self._result_if_large(operation, args, kwargs)
            return operation(*args, **kwargs) if large is None else large
        if (answer := self._with_guess(operation, args)) is not None:
            return answer
        if kind.name == "_grouped_mm":  # for mixtures of experts. Its fake takes only bfloat16, and its kernel any type
            halves = (self.fake(each, dtype=torch.bfloat16) for each in args[:2])
            return self.fake(self._on_fakes(operation, (*halves, *args[2:]), kwargs), dtype=args[0].dtype)
        if operation is _aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._without_mask(index)]
        result = self._on_fakes(operation, args, kwargs)
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in kind.writes]
        self._spoiled.update(memory_of(each) for each in leaves(written, Tensor) if self.is_known(each))
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    def _result_if_large(self, operation: Any, args: Any, kwargs: Any) -> Any:
        try:
            result = self._on_fakes(operation, args, kwargs)
        except Exception:  # its shape depends on the values
            return None
        return result if sum(each.nbytes for each in leaves(result, Tensor)) > REAL_BYTES else None

    def _with_guess(self, operation: Any, args: Any) -> Any:
        """The result of an operation that reads unknown values. None for any other."""
        if operation is _aten._local_scalar_dense.default:
            return self.guess(args[0].dtype)
        if operation is _aten.equal.default or operation is _aten.allclose.default:
            return self.guess(torch.bool)
        if operation is _aten.nonzero.default:
            return self._positions(args[0])
        if operation is _aten.masked_select.default:
            return self._run(_aten.index.Tensor, (args[0], [args[1].expand_as(args[0])]), {}, list(args))
        return None

    def _on_fakes(self, operation: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_leaves((args, kwargs), Tensor, lambda t: t if isinstance(t, FakeTensor) else self.fake(t))
        with self._fakes:
            return operation(*args, **kwargs)

    def _without_mask(self, index: Tensor | None) -> Any:
        return self._positions(index).unbind(1) if index is not None and index.dtype is torch.bool else [index]

    def _positions(self, mask: Tensor) -> Tensor:
        if self.is_known(mask):
            return mask.nonzero()
        self.masks.add(calling_line())
        return self.fake(torch.empty(mask.numel(), mask.dim(), dtype=torch.long, device="meta"), mask.device)


class _Reading(TorchFunctionMode):
    """The ways to read values that are no operations."""

    def __init__(self, mode: WithoutValues) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.__array__, Tensor.__format__) and not self._mode.is_known(args[0]):
            value = torch.tensor(self._mode.guess(args[0].dtype), dtype=args[0].dtype)
            args = value.expand(args[0].shape), *args[1:]
        return function(*args, **(kwargs or {}))


class Meter:
    """Counts the bytes of the results of operations for as long as they live."""

    def __init__(self, device: torch.device) -> None:
        self._kind = device.type
        self._level = self._cast = self._highest = self._highest_uncast = self.most_cast = 0
        self._counted: weakref.WeakSet[Any] = weakref.WeakSet()

    def count(self, operands: list[Tensor], results: list[Tensor], is_cast: bool = False) -> None:
        old = [id(memory_of(each)) for each in operands]
        for tensor in results:
            memory = memory_of(tensor)
            if id(memory) not in old and memory not in self._counted and tensor.device.type == self._kind:
                self._counted.add(memory)
                self._change(memory.nbytes(), is_cast)
                weakref.finalize(memory, self._change, -memory.nbytes(), is_cast).atexit = False

    def _change(self, nbytes: int, is_cast: bool) -> None:
        self._level += nbytes
        self._cast += nbytes * is_cast
        self._highest, self.most_cast = max(self._highest, self._level), max(self.most_cast, self._cast)
        self._highest_uncast = max(self._highest_uncast, self._level - self._cast)

    def read(self) -> tuple[int, int, int]:
        """The bytes now, the most since the last reading, and the latter without 16-bit copies of weights."""
        reading = self._level, self._highest, self._highest_uncast
        self._highest = self._highest_uncast = 0
        return reading


def memory_of(tensor: Tensor) -> Any:
    """What a tensor shares with its views."""
    return (tensor if tensor.layout is torch.strided else tensor._values()).untyped_storage()


def calling_line() -> str:
    """The innermost line that is neither torch's nor Fulmen's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in ("torch", "fulmen"):
        frame = frame.f_back
    return "?" if frame is None else f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
