"""Running a model without its weights: on torch's fake tensors, which have a shape and a device but no memory.

Whatever follows from the batch alone, such as a mask or a length, is really computed, so code may depend on it.
Fake tensors and dispatch modes are private to torch, and slow to import, so they are here and not in torch_private.py.
"""

import inspect
import logging
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fulmen.strategies.common.torch_versions import requiring_private_apis
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.strategies.offloading.dispatch import describe_operation

with requiring_private_apis():
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode

#: A larger result is never really computed.
REAL_BYTES = 16 * 2**20
#: A line that reads an unknown value this often is taken for an endless loop.
_MOST_GUESSES = 10_000
_aten = torch.ops.aten

#: Takes an operation's name, its operands and its results.
Observer = Callable[[str, list[Tensor], list[Tensor]], None]


class NeedsValuesError(RuntimeError):
    """The step cannot go on without the weights' values."""


class ObservingMode(TorchDispatchMode):
    """Tells `observe` the name, the operands and the results of every operation."""

    def __init__(self, observe: Observer = lambda *_: None) -> None:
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


class WithoutValues(ObservingMode):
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
        self._unknown_storages: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, every operation goes through this mode, and nothing is compiled."""
        logger = logging.getLogger(FakeTensor.__module__)  # it logs each error as well as raising it
        was_disabled = logger.disabled
        logger.disabled = True
        try:
            with torch.compiler.set_stance("force_eager"), _GuessingConversions(self), self:
                yield
        finally:
            logger.disabled = was_disabled

    def fake(self, like: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor without values, which is not observed."""
        device = device or like.device
        observe = self.observe
        self.observe = lambda *_: None
        with self._fakes:
            fake = torch.empty_strided(like.shape, like.stride(), dtype=dtype or like.dtype, device=device)
        self.observe = observe
        return fake

    def is_known(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and storage_of(tensor) not in self._unknown_storages

    def guess(self, dtype: torch.dtype) -> Any:
        """What the calling line gets for a value that is not known."""
        line = _calling_line()
        self.guesses[line] = self.guesses.pop(line, 0) + 1
        if self.guesses[line] > _MOST_GUESSES:
            raise NeedsValuesError("a loop waits for a value")
        if dtype is torch.bool:
            return line in self.true_at
        return 1.0 if dtype.is_floating_point else 1

    def _run(self, operation: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        if any(isinstance(tensor, torch.nn.Parameter) and not isinstance(tensor, FakeTensor) for tensor in operands):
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
            matrices = (self.fake(matrix, dtype=torch.bfloat16) for matrix in args[:2])
            return self.fake(self._on_fakes(operation, (*matrices, *args[2:]), kwargs), dtype=args[0].dtype)
        if operation is _aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._without_mask(index)]
        result = self._on_fakes(operation, args, kwargs)
        written = [args[position] if position < len(args) else kwargs.get(name) for position, name in kind.writes]
        self._unknown_storages.update(storage_of(tensor) for tensor in leaves(written, Tensor) if self.is_known(tensor))
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    def _result_if_large(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """The fake result, if the real one would take too much memory. Else None."""
        try:
            result = self._on_fakes(operation, args, kwargs)
        except Exception:  # its shape depends on the values
            return None
        return result if sum(tensor.nbytes for tensor in leaves(result, Tensor)) > REAL_BYTES else None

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
        def as_fake(tensor: Tensor) -> Tensor:
            return tensor if isinstance(tensor, FakeTensor) else self.fake(tensor)

        args, kwargs = map_leaves((args, kwargs), Tensor, as_fake)
        with self._fakes:
            return operation(*args, **kwargs)

    def _without_mask(self, index: Tensor | None) -> Any:
        """Integer indices in place of a boolean one, so that the shape of the result is known."""
        if index is not None and index.dtype is torch.bool:
            return self._positions(index).unbind(1)
        return [index]

    def _positions(self, mask: Tensor) -> Tensor:
        if self.is_known(mask):
            return mask.nonzero()
        self.masks.add(_calling_line())
        return self.fake(torch.empty(mask.numel(), mask.dim(), dtype=torch.long, device="meta"), mask.device)


class _GuessingConversions(TorchFunctionMode):
    """Guesses the values for numpy and for format strings, which read a tensor without any operation."""

    def __init__(self, mode: WithoutValues) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.__array__, Tensor.__format__) and not self._mode.is_known(args[0]):
            value = torch.tensor(self._mode.guess(args[0].dtype), dtype=args[0].dtype)
            args = value.expand(args[0].shape), *args[1:]
        return function(*args, **(kwargs or {}))


class Reading(NamedTuple):
    """The bytes of live tensors."""

    current: int = 0
    #: The most since the reading before.
    peak: int = 0
    #: The same, without 16-bit copies of weights.
    peak_without_casts: int = 0


class Meter:
    """Counts the bytes of the results of operations for as long as they live."""

    def __init__(self, device: torch.device) -> None:
        #: The most bytes that 16-bit copies of weights have ever taken.
        self.most_cast_bytes = 0
        self._device_type = device.type
        self._bytes = 0
        self._cast_bytes = 0
        self._peak = 0
        self._peak_without_casts = 0
        #: By storage: the bytes that it counts with, and whether it is a 16-bit copy of a weight.
        self._counted: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        #: Under tensor parallel: the storages of which a rank holds one of `peers` parts.
        self._split: weakref.WeakSet[Any] = weakref.WeakSet()
        self.peers = 1

    def count(self, operands: list[Tensor], results: list[Tensor], is_cast: bool = False) -> None:
        """Count the results that have new memory. `is_cast` says that they are 16-bit copies of weights."""
        existing = [id(storage_of(operand)) for operand in operands]
        for tensor in results:
            storage = storage_of(tensor)
            is_new = id(storage) not in existing and storage not in self._counted
            if is_new and tensor.device.type == self._device_type:
                entry = self._counted[storage] = [0, is_cast]
                self.set_split(tensor, self.peers > 1 and any(map(self.is_split, operands)))
                weakref.finalize(storage, self._resize, entry, 0).atexit = False

    def is_split(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._split

    def set_split(self, tensor: Tensor, is_split: bool) -> None:
        storage = storage_of(tensor)
        (self._split.add if is_split else self._split.discard)(storage)
        if storage in self._counted:
            self._resize(self._counted[storage], storage.nbytes() // (self.peers if is_split else 1))

    def read(self) -> Reading:
        """Each reading starts the peaks anew."""
        reading = Reading(self._bytes, self._peak, self._peak_without_casts)
        self._peak = self._peak_without_casts = 0
        return reading

    def _resize(self, entry: list[Any], size: int) -> None:
        nbytes, is_cast = size - entry[0], entry[1]
        entry[0] = size
        self._bytes += nbytes
        if is_cast:
            self._cast_bytes += nbytes
            self.most_cast_bytes = max(self.most_cast_bytes, self._cast_bytes)
        self._peak = max(self._peak, self._bytes)
        self._peak_without_casts = max(self._peak_without_casts, self._bytes - self._cast_bytes)


def storage_of(tensor: Tensor) -> Any:
    """The memory that a tensor shares with its views."""
    return (tensor if tensor.layout is torch.strided else tensor._values()).untyped_storage()


def innermost_user_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of `frames`, which come innermost first, that is neither torch's nor Fulmen's."""
    for frame, number in frames:
        if frame.f_globals.get("__name__", "").split(".")[0] not in ("torch", "fulmen"):
            return f"{Path(frame.f_code.co_filename).name}:{number}"
    return None


def _calling_line() -> str:
    return innermost_user_line(traceback.walk_stack(inspect.currentframe())) or "?"
