"""Samplers that give each rank its share, and collectives for code that has no strategy at hand."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from fulmen.strategies.base import Strategy, running_strategies


class UnrepeatedDistributedSampler(DistributedSampler[Any]):
    """It repeats no sample, so some ranks get one fewer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.total_size = len(self.dataset)  # type: ignore[arg-type]
        self.num_samples = len(range(self.rank, self.total_size, self.num_replicas))


class DistributedSamplerWrapper(DistributedSampler[Any]):
    """This rank's share of what `sampler` draws. The other arguments are those of a DistributedSampler."""

    def __init__(self, sampler: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(sampler, *args, **kwargs)  # type: ignore[arg-type]
        self.sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        drawn = list(self.sampler)
        return (drawn[position] for position in super().__iter__())

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)


class UnrepeatedDistributedSamplerWrapper(DistributedSamplerWrapper, UnrepeatedDistributedSampler):
    """The same, without repeating a sample."""


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def all_gather(tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
    """`strategy.all_gather` of the run that is going on. On one process, the tensor itself."""
    strategy = _connected_strategy()
    return tensor if strategy is None else strategy.all_gather(tensor, group, sync_grads)


def reduce(result: Tensor, group: Any = None, reduce_op: Any = None) -> Tensor:
    """The same for `strategy.reduce`, by default with the sum. `result` gets the values too."""
    strategy = _connected_strategy()
    if strategy is not None:
        with torch.no_grad():
            result.copy_(strategy.reduce(result, group, reduce_op))
    return result


def _connected_strategy() -> Strategy | None:
    if not is_initialized() or dist.get_world_size() == 1:
        return None
    for strategy in running_strategies:
        if strategy.mesh.world.size > 1:
            return strategy
    raise RuntimeError(
        "No Trainer or Fabric is running a module. Call trainer.strategy's method, or torch.distributed."
    )
