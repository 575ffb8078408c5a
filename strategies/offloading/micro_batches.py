"""Running a block on pieces of its batch in turn: it is loaded once, and one piece's activations exist at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.blocks import keeping_buffers, recomputed
from fulmen.strategies.common.tree import leaves, map_leaves

_SIMPLE = (Tensor, type(None), bool, int, float, str)
_MISFITS = (AssertionError, RuntimeError, TypeError, ValueError, IndexError)
_CHANGES_RESULT = "cutting its arguments along their first axis changes its result"


class MicroBatched:
    """Stands in for a block's `forward`. The first call tries whether pieces give what the whole batch gives."""

    def __init__(self, block: nn.Module, pieces: int) -> None:
        self._block, self._forward, self._pieces = block, block.forward, pieces
        #: By which of the tensors among the arguments would be cut.
        self._can_split: dict[tuple[bool, ...], bool] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            return recomputed(self._block, self._forward, *args, **kwargs)

        tensors = leaves((args, kwargs), Tensor)
        size = len(tensors[0]) if tensors and tensors[0].dim() else 0
        is_watched = any(torch_private.has_forward_hooks(layer) for layer in list(self._block.modules())[1:])
        if size < 2 or is_watched or not torch.is_grad_enabled():
            return run(*args, **kwargs)
        pattern = tuple(each.shape[:1] == (size,) for each in tensors)
        if pattern not in self._can_split:
            obstacle = self.obstacle((args, kwargs), size)
            self._can_split[pattern] = not obstacle
            if obstacle:
                rank_zero_warn(f"{type(self._block).__name__} runs on whole batches, not micro-batches: {obstacle}.")
        return self._in_pieces(run, (args, kwargs), size) if self._can_split[pattern] else run(*args, **kwargs)

    def _in_pieces(self, run: Callable[..., Any], arguments: Any, size: int) -> Any:
        step, outputs = -(-size // self._pieces), []
        for start in range(0, size, step):
            args, kwargs = map_leaves(arguments, Tensor, partial(_piece, size, slice(start, start + step)))
            outputs.append(run(*args, **kwargs))
        return _joined(outputs)

    def obstacle(self, arguments: Any, size: int) -> str:
        block = self._block
        if not _is_simple(arguments):
            return "it takes objects that cannot be cut, such as a cache"

        def run(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_leaves((args, kwargs), Tensor, Tensor.clone)  # it may change its input in place
            return self._forward(*args, **kwargs)

        layers = {layer: dict(vars(layer)) for layer in block.modules()}
        buffers = [buffer.clone() for buffer in block.buffers()]
        device = leaves(arguments, Tensor)[0].device
        try:
            with torch.no_grad(), torch.random.fork_rng([device] * (device.type == "cuda")), keeping_buffers(block):
                run(*arguments[0], **arguments[1])
                is_same = all(
                    vars(layer)[name] is old.get(name) for layer, old in layers.items() for name in vars(layer)
                )
                if not is_same or not all(map(torch.equal, buffers, block.buffers())):
                    return "it keeps something of each batch, as BatchNorm does"
                if _mixes_rows(run, arguments, size):
                    return _CHANGES_RESULT
                block.eval()
                whole = run(*arguments[0], **arguments[1])
                try:
                    tolerance = 0.05 if torch.is_autocast_enabled(device.type) else _tolerance(whole)
                    torch.testing.assert_close(
                        self._in_pieces(run, arguments, size), whole, rtol=tolerance, atol=tolerance
                    )
                except _MISFITS:
                    return _CHANGES_RESULT
        finally:
            for layer, old in layers.items():
                layer.training = old["training"]
        return ""


def _mixes_rows(run: Callable[..., Any], arguments: Any, size: int) -> bool:
    """Whether NaN in the first or the last row reaches another one. It does so even through weights that start at 0."""

    def spoiled(row: int, tensor: Tensor) -> Tensor:
        if tensor.shape[:1] == (size,) and tensor.is_floating_point():
            tensor = tensor.clone()
            tensor[row] = float("nan")
        return tensor

    for row, others in ((0, slice(1, None)), (-1, slice(-1))):
        args, kwargs = map_leaves(arguments, Tensor, partial(spoiled, row))
        try:
            if any(each[others].isnan().any() for each in leaves(run(*args, **kwargs), Tensor)):
                return True
        except _MISFITS:
            return True
    return False


def _piece(size: int, rows: slice, tensor: Tensor) -> Tensor:
    return tensor[rows] if tensor.shape[:1] == (size,) else tensor


def _tolerance(output: Any) -> float:
    floats = (each.dtype for each in leaves(output, Tensor) if each.is_floating_point())
    return max((min(0.05, 200 * torch.finfo(dtype).eps) for dtype in floats), default=0.0)


def _is_simple(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_simple, value.values() if type(value) is dict else value))
    return isinstance(value, _SIMPLE)


def _joined(outputs: list[Any]) -> Any:
    first = outputs[0]
    if type(first) is dict:
        return {key: _joined([each[key] for each in outputs]) for key in first}
    if type(first) in (list, tuple):
        return type(first)(_joined(list(parts)) for parts in zip(*outputs, strict=True))
    return None if first is None else torch.cat(outputs)
