"""Helpers for batches and loaders."""

import numbers
import os
from collections.abc import Iterable
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError, require_int
from fulmen.strategies.common.tree import move_to_device


def move_data_to_device(batch: Any, device: torch.device | str | int) -> Any:
    return move_to_device(batch, torch.device(device))


def move_optimizer(optimizer: Optimizer, device: torch.device | str | int) -> None:
    """A count of steps stays where the optimizer put it, since reading it from a GPU would wait."""
    for state in optimizer.state.values():
        state.update({name: move_data_to_device(value, device) for name, value in state.items() if name != "step"})


def move_optimizers(optimizers: Iterable[Optimizer], device: torch.device | str | int) -> None:
    for optimizer in optimizers:
        move_optimizer(optimizer, device)


def convert_to_tensors(data: Any, device: torch.device | str | int) -> Any:
    """`data` with its numbers and arrays as tensors, and every tensor on `device`."""
    import numpy as np

    return move_data_to_device(apply_to_collection(data, (numbers.Real, np.ndarray), torch.as_tensor), device)


def convert_tensors_to_scalars(data: Any) -> Any:
    def to_number(tensor: Tensor) -> Any:
        if tensor.numel() != 1:
            raise ConfigurationError(f"A tensor of shape {list(tensor.shape)} is not one number. Reduce it first.")
        return tensor.item()

    return apply_to_collection(data, Tensor, to_number)


def has_iterable_dataset(dataloader: object) -> bool:
    return isinstance(getattr(dataloader, "dataset", None), IterableDataset)


def sized_len(dataloader: Any) -> int | None:
    """The number of batches, or None if the loader cannot tell."""
    try:
        return len(dataloader)
    except (TypeError, NotImplementedError):
        return None


def has_len(dataloader: object) -> bool:
    return sized_len(dataloader) is not None


def has_len_all_ranks(
    dataloader: object, strategy: Strategy, allow_zero_length_dataloader_with_multiple_devices: bool = False
) -> bool:
    """Call it on every rank. The last argument is needless: a rank may always be without data."""
    return strategy.reduce_boolean_decision(has_len(dataloader), all=True)


def suggested_max_num_workers(local_world_size: int) -> int:
    """The cores that fall to each of a node's ranks, less one for the rank itself."""
    require_int("local_world_size", local_world_size, 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // local_world_size - 1, 1)
