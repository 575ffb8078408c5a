"""Logits whose vocabulary is split among the ranks, and the cross-entropy over them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Shard
from torch.nn import functional

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine.placements.split_classes import needs_no_values
from fulmen.strategies.tensor_parallel.outputs import as_ordinary

#: These change at most the type or the leading dimensions, if their result still ends with the vocabulary.
_RESHAPES = {"view", "reshape", "flatten"}
_CONVERSIONS = {"float", "double", "to", "type_as", "contiguous", "detach", "clone"}
_OF_THE_PART = {"requires_grad", "grad_fn"}


class SplitLogits(Tensor):
    """It stands for the whole logits, and holds this rank's columns. Any other use than a loss gathers them, once."""

    part: Tensor
    mesh: DeviceMesh
    gathered: Tensor | None = None
    #: For a view of other logits: those, and what makes this view of them. Each must see writes to the other.
    view_of: tuple[SplitLogits, Callable[[Tensor], Tensor]] | None = None

    @staticmethod
    def of(part: Tensor, vocabulary: int, mesh: DeviceMesh) -> SplitLogits:
        logits = _Placeholder.apply(part, vocabulary, mesh).as_subclass(SplitLogits)
        logits.part, logits.mesh = part, mesh
        return logits

    def whole(self) -> Tensor:
        if self.gathered is None:
            with torch.set_grad_enabled(self.part.requires_grad):  # a metric may come before the loss
                if self.view_of is None:
                    self.gathered = as_ordinary(gather(self.part, -1, self.shape, self.mesh))
                else:
                    base, view = self.view_of
                    self.gathered = view(base.whole())
        return self.gathered

    def is_gathered(self) -> bool:
        return self.gathered is not None or (self.view_of is not None and self.view_of[0].is_gathered())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        logits = args[0] if args and isinstance(args[0], SplitLogits) else None
        if logits is not None and getattr(getattr(function, "__self__", None), "__name__", "") in _OF_THE_PART:
            return function(logits.part, *args[1:])
        if function is Tensor.stride or (needs_no_values(function) and "hook" not in function.__name__):
            with torch_private.without_torch_function():
                return function(*args, **kwargs)
        if logits is not None and not logits.is_gathered():  # The whole ones may have been written to.
            operation = _cross_entropy if function is functional.cross_entropy else _rearranged
            if (result := operation(function, logits, args[1:], kwargs)) is not None:
                return result
        args, kwargs = map_leaves((tuple(args), kwargs), SplitLogits, SplitLogits.whole)
        return function(*args, **kwargs)


class _Placeholder(torch.autograd.Function):
    """An autograd Function of the user's links its graph to this, and hands it the gradient of the whole logits."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, vocabulary: int, mesh: DeviceMesh) -> Tensor:
        ctx.columns = _first_column(vocabulary, mesh), part.shape[-1]
        return part.new_full((), float("nan")).expand(*part.shape[:-1], vocabulary)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient.narrow(-1, *ctx.columns), None, None


def _first_column(vocabulary: int, mesh: DeviceMesh) -> int:
    return mesh.get_local_rank() * -(-vocabulary // mesh.size())


def gather(part: Tensor, dim: int, shape: torch.Size, mesh: DeviceMesh) -> Tensor:
    """The whole tensor. Its gradient must be the same on all ranks, and each takes its part of that."""
    return as_dtensor(part, dim, shape, mesh).full_tensor()


def as_dtensor(part: Tensor, dim: int, shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    strides = [math.prod(shape[index + 1 :]) for index in range(len(shape))]
    return DTensor.from_local(part, mesh, [Shard(dim % len(shape))], shape=shape, stride=tuple(strides))


def _rearranged(function: Callable[..., Any], logits: SplitLogits, args: Any, kwargs: Any) -> SplitLogits | None:
    part = _rearranged_part(function, logits, args, kwargs)
    if part is None or part.device != logits.device:
        return None
    result = SplitLogits.of(part, logits.shape[-1], logits.mesh)
    if part.untyped_storage().data_ptr() == logits.part.untyped_storage().data_ptr():
        result.view_of = logits, lambda whole: function(whole, *args, **kwargs)
    return result


def _rearranged_part(function: Callable[..., Any], logits: SplitLogits, args: Any, kwargs: Any) -> Tensor | None:
    name = getattr(function, "__name__", "")
    if name in _CONVERSIONS:
        return function(logits.part, *args, **kwargs)
    if name == "__getitem__" and _leaves_last_dimension(args[0], logits.dim()):
        return logits.part[args[0]]
    if name in _RESHAPES:
        result = function(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args, **kwargs)
        if result.shape[-1:] == logits.shape[-1:] and result.dtype == logits.dtype:
            return logits.part.reshape(*result.shape[:-1], logits.part.shape[-1])
    return None


def _leaves_last_dimension(index: Any, dims: int) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    if entries and isinstance(entries[-1], slice) and entries[-1] == slice(None):
        entries = tuple(entry for entry in entries[:-1] if entry is not ...)
    if any(entry is ... or entry is None or isinstance(entry, list) for entry in entries):
        return False
    masks = [entry for entry in entries if isinstance(entry, Tensor) and entry.dtype == torch.bool]
    return len(entries) + sum(mask.dim() - 1 for mask in masks) < dims


def _cross_entropy(function: Callable[..., Any], logits: SplitLogits, args: Any, kwargs: Any) -> Tensor | None:
    """Only a few numbers for each token travel. None for a form that needs the whole logits."""
    call = inspect.signature(function).bind(logits, *args, **kwargs)
    call.apply_defaults()
    options, mesh, vocabulary = call.arguments, logits.mesh, logits.shape[-1]
    target, smoothing = options["target"], options["label_smoothing"]
    is_usual = all(options[name] is None for name in ("weight", "size_average", "reduce"))
    is_usual &= options["reduction"] in ("mean", "sum", "none") and vocabulary >= mesh.size() ** 2
    if not is_usual or logits.dim() != 2 or target.dtype != torch.long or target.shape != logits.shape[:1]:
        return None
    part = logits.part.to(torch.promote_types(logits.dtype, torch.float32))
    counts = target != options["ignore_index"]
    torch_private.assert_without_waiting(
        (~counts | ((target >= 0) & (target < vocabulary))).all(),
        f"cross_entropy got a target outside the vocabulary of {vocabulary}.",
    )
    column = target - _first_column(vocabulary, mesh)
    is_here = (column >= 0) & (column < part.shape[1])
    expected = part.gather(1, column.where(is_here, 0)[:, None])[:, 0].where(is_here, 0)
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing / vocabulary * part.sum(1)
    totals = part.logsumexp(1, keepdim=True)
    total = gather(totals, 1, torch.Size([len(part), mesh.size()]), mesh).logsumexp(1)
    losses = (total - DTensor.from_local(expected, mesh, [Partial()]).full_tensor()).where(counts, 0)
    if options["reduction"] != "none":
        losses = losses.sum() / (counts.sum() if options["reduction"] == "mean" else 1)
    return losses if torch.is_autocast_enabled(part.device.type) else losses.to(logits.dtype)
