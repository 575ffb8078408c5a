"""Small stand-ins for large values, by which two trials can be compared."""

import hashlib
import math
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.common import rng
from fulmen.strategies.common.tree import map_batch
from fulmen.strategies.offloading.tensor import as_ordinary

_SAMPLED = 2048
_MOST_ITEMS = 1000
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def sample_of(tensor: Tensor) -> Tensor:
    """Some elements as float64 on the CPU: for one shape always the same ones, spread over every dimension."""
    values = as_ordinary(tensor).detach()
    values = values.to_dense() if values.is_sparse else values
    if values.numel() > _SAMPLED:
        places = torch.arange(_SAMPLED, dtype=torch.float64, device="cpu").mul_(_GOLDEN_RATIO).frac_()
        values = values.take(places.mul_(values.numel()).long().to(values.device))
    return (values.abs() if values.is_complex() else values).flatten().to("cpu", copy=True).double()


def on_host(batch: Any) -> Any:
    """A copy that no step can change."""
    return map_batch(batch, Tensor, lambda tensor: as_ordinary(tensor).detach().to("cpu", copy=True))


def tensors_in(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_batch(batch, Tensor, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def size_of(tensor: Tensor) -> float:
    """The root of the mean square."""
    return float(torch.linalg.vector_norm(tensor.flatten().abs().double())) / math.sqrt(max(1, tensor.numel()))


def digest(value: Any, depth: int = 6) -> str:
    """Equal for equal values, in any process. Objects count by their attributes, down to this `depth`."""
    return hashlib.blake2b(repr(_content(value, depth)).encode(), digest_size=8).hexdigest()


def _content(value: Any, depth: int) -> Any:
    numpy = sys.modules.get("numpy")
    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        return value
    if isinstance(value, Tensor):
        has_values = not (value.is_meta or value.is_nested or torch.nn.parameter.is_lazy(value))
        return (tuple(value.shape), (sample_of(value) + 0.0).tolist()) if has_values else None  # -0.0 becomes 0.0.
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        return value.shape, _content(value.flat[:: 1 + value.size // _SAMPLED].tolist(), 1)
    if (state := rng.state_of(value)) is not None:
        return state.tolist() if isinstance(state, Tensor) else _content(state, 4)
    if depth == 0:
        return None
    if isinstance(value, Mapping):
        return _content(list(value.values()), depth)
    if isinstance(value, set | frozenset):
        return len(value)
    if isinstance(value, list | tuple | deque):
        return len(value), [_content(item, depth - 1) for item in list(value)[-_MOST_ITEMS:]]
    if isinstance(value, torch.nn.Module):
        return _content(value.state_dict(), 2)
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return getattr(value, "last_epoch", None)
    if isinstance(value, torch.optim.Optimizer):
        return _content(value.state, 2)
    is_plain = not callable(value) and type(value).__module__.partition(".")[0] not in ("fulmen", "torch", "logging")
    return _content(getattr(value, "__dict__", None), depth - 1) if is_plain else None
