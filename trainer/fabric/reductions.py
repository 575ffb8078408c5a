"""`fabric.all_reduce` for one tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import require_choice

#: Takes the ranks' values, stacked, and the dimension to reduce.
Reduction = Callable[[Tensor, int], Tensor]


def _mean(stacked: Tensor, dim: int) -> Tensor:
    """Unlike `torch.mean`, this takes integers."""
    return stacked.sum(dim) / stacked.size(dim)


_REDUCTIONS: dict[str, Reduction] = {
    "mean": _mean,
    "avg": _mean,
    "sum": torch.sum,
    "product": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}


def choose_reduction(reduce_op: Any) -> Reduction:
    """`reduce_op` is a name, a `torch.distributed.ReduceOp`, or None for the sum."""
    name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
    require_choice("reduce_op", name, _REDUCTIONS)
    return _REDUCTIONS[name]


def reduce_in_place(tensor: Tensor, group: Group, reduction: Reduction, is_filler: bool) -> Tensor:
    """Reduce over the ranks that hold no filler. `tensor` gets the result too: Lightning's scripts often drop it."""
    parts = group.gather((tensor.detach(), is_filler), "all_reduce")
    stacked = torch.stack([part.to(tensor.device) for part, is_left_out in parts if not is_left_out])
    result = reduction(stacked, 0)
    if group.size > 1:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(result)
    return result
