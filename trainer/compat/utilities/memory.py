"""Freeing memory, and telling when it has run out."""

import gc
from typing import Any

import torch
from torch import Tensor

from fulmen.loops.out_of_memory import is_out_of_memory
from fulmen.strategies.common.tree import map_batch


def recursive_detach(in_dict: Any, to_cpu: bool = False) -> Any:
    """A copy of any container, whose tensors no longer keep the graph alive."""
    return map_batch(in_dict, Tensor, lambda tensor: tensor.detach().cpu() if to_cpu else tensor.detach())


def is_oom_error(exception: BaseException) -> bool:
    return is_out_of_memory(exception)


def is_cuda_out_of_memory(exception: BaseException) -> bool:
    return is_out_of_memory(exception) and "CUDA" in str(exception)


def is_out_of_cpu_memory(exception: BaseException) -> bool:
    return is_out_of_memory(exception) and "CPUAllocator" in str(exception)


def garbage_collection_cuda() -> None:
    gc.collect()
    torch.cuda.empty_cache()
