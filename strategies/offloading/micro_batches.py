"""Running a block on micro-batches: it is loaded once, and one micro-batch's activations exist at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.blocks import keeping_buffers, recomputed
from fulmen.strategies.common.tree import leaves, map_leaves

_SIMPLE_TYPES = (Tensor, type(None), bool, int, float, str)
#: What a block may raise on arguments that should not have been split.
_SPLIT_ERRORS = (AssertionError, RuntimeError, TypeError, ValueError, IndexError)
_CHANGES_RESULT = "cutting its arguments along their first axis changes its result"


class MicroBatched:
    """Replaces a block's `forward`. The first call tries whether micro-batches give what the whole batch gives."""

    def __init__(self, block: nn.Module, count: int) -> None:
        self._block = block
        self._forward = block.forward
        self._count = count
        #: The result of each trial. Its key says which of the tensors among the arguments would be split.
        self._can_split: dict[tuple[bool, ...], bool] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(recomputed, self._block, self._forward)
        tensors = leaves((args, kwargs), Tensor)
        size = len(tensors[0]) if tensors and tensors[0].dim() else 0
        # A hook on an inner layer expects to see the whole batch.
        has_hooks = any(torch_private.has_forward_hooks(layer) for layer in list(self._block.modules())[1:])
        if size < 2 or has_hooks or not torch.is_grad_enabled():
            return run(*args, **kwargs)
        pattern = tuple(_is_batched(tensor, size) for tensor in tensors)
        if pattern not in self._can_split:
            obstacle = self.obstacle((args, kwargs), size)
            self._can_split[pattern] = not obstacle
            if obstacle:
                rank_zero_warn(f"{type(self._block).__name__} runs on whole batches, not micro-batches: {obstacle}.")
        if self._can_split[pattern]:
            return self._run_split(run, (args, kwargs), size)
        return run(*args, **kwargs)

    def _run_split(self, run: Callable[..., Any], arguments: Any, size: int) -> Any:
        micro_batch_size = math.ceil(size / self._count)
        outputs = []
        for start in range(0, size, micro_batch_size):
            rows = slice(start, start + micro_batch_size)
            args, kwargs = map_leaves(arguments, Tensor, partial(_take_rows, size, rows))
            outputs.append(run(*args, **kwargs))
        return _concatenate(outputs)

    def obstacle(self, arguments: Any, size: int) -> str:
        """Why the block cannot run on micro-batches of these `(args, kwargs)`, or "" if it can."""
        if not _is_simple(arguments):
            return "it takes objects that cannot be cut, such as a cache"
        block = self._block
        device = leaves(arguments, Tensor)[0].device
        gpus = [device] if device.type == "cuda" else []
        modes = {layer: layer.training for layer in block.modules()}
        try:
            with torch.no_grad(), torch.random.fork_rng(gpus), keeping_buffers(block):
                if self._keeps_state(arguments):
                    return "it keeps something of each batch, as BatchNorm does"
                if _mixes_rows(self._run_on_copies, arguments, size):
                    return _CHANGES_RESULT
                block.eval()  # Dropout would make the two results differ.
                return "" if self._gives_same_result(arguments, size, device) else _CHANGES_RESULT
        finally:
            for layer, is_training in modes.items():
                layer.training = is_training

    def _run_on_copies(self, /, *args: Any, **kwargs: Any) -> Any:
        """A trial must leave the arguments alone, and the block may change them in place."""
        args, kwargs = map_leaves((args, kwargs), Tensor, Tensor.clone)
        return self._forward(*args, **kwargs)

    def _keeps_state(self, arguments: Any) -> bool:
        """Whether a forward pass changes an attribute or a buffer of one of the block's layers."""
        attributes_before = {layer: dict(vars(layer)) for layer in self._block.modules()}
        buffers_before = [buffer.clone() for buffer in self._block.buffers()]
        args, kwargs = arguments
        self._run_on_copies(*args, **kwargs)
        for layer, before in attributes_before.items():
            if any(value is not before.get(name) for name, value in vars(layer).items()):
                return True
        return not all(map(torch.equal, buffers_before, self._block.buffers()))

    def _gives_same_result(self, arguments: Any, size: int, device: torch.device) -> bool:
        args, kwargs = arguments
        whole = self._run_on_copies(*args, **kwargs)
        try:
            tolerance = 0.05 if torch.is_autocast_enabled(device.type) else _tolerance(whole)
            split = self._run_split(self._run_on_copies, arguments, size)
            torch.testing.assert_close(split, whole, rtol=tolerance, atol=tolerance)
        except _SPLIT_ERRORS:
            return False
        return True


def _mixes_rows(run: Callable[..., Any], arguments: Any, size: int) -> bool:
    """Whether NaN in the first or the last row reaches another one. It does so even through weights that start at 0."""

    def with_nan(row: int, tensor: Tensor) -> Tensor:
        if _is_batched(tensor, size) and tensor.is_floating_point():
            tensor = tensor.clone()
            tensor[row] = float("nan")
        return tensor

    for row, other_rows in ((0, slice(1, None)), (-1, slice(-1))):
        args, kwargs = map_leaves(arguments, Tensor, partial(with_nan, row))
        try:
            if any(output[other_rows].isnan().any() for output in leaves(run(*args, **kwargs), Tensor)):
                return True
        except _SPLIT_ERRORS:
            return True
    return False


def _is_batched(tensor: Tensor, size: int) -> bool:
    return tensor.shape[:1] == (size,)


def _take_rows(size: int, rows: slice, tensor: Tensor) -> Tensor:
    return tensor[rows] if _is_batched(tensor, size) else tensor


def _tolerance(output: Any) -> float:
    dtypes = (tensor.dtype for tensor in leaves(output, Tensor) if tensor.is_floating_point())
    return max((min(0.05, 200 * torch.finfo(dtype).eps) for dtype in dtypes), default=0.0)


def _is_simple(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_simple, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_simple, value))
    return isinstance(value, _SIMPLE_TYPES)


def _concatenate(outputs: list[Any]) -> Any:
    """The micro-batches' outputs as one output of the same structure."""
    first = outputs[0]
    if type(first) is dict:
        return {key: _concatenate([output[key] for output in outputs]) for key in first}
    if type(first) in (list, tuple):
        return type(first)(_concatenate(list(parts)) for parts in zip(*outputs, strict=True))
    return None if first is None else torch.cat(outputs)
