"""What the Trainer and Fabric share about processes: starting a worker, and collectives over nested data."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fulmen.strategies.base import Strategy
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError


def prepare_worker(strategy: Strategy, random_state: rng.RandomState) -> None:
    """The first call in a forked or spawned worker. `random_state` is the parent's."""
    rng.restore(random_state)  # A spawned process has a state of its own, and Python reseeds a forked one.
    torch.cuda.manual_seed_all(torch.initial_seed())  # The parent's state covers only the CPU.
    strategy.plugins.launcher.configure(strategy.hardware)
    strategy.configure(strategy.hardware, strategy.precision)


def map_as_tensors(data: Any, device: torch.device, function: Callable[[Tensor], Tensor]) -> Any:
    """`data` with `function` applied to each tensor, array or number in it, as a tensor on `device`."""

    def apply(value: Any) -> Tensor:
        # An array is copied, so that `function` never writes to it.
        return function(value.to(device) if isinstance(value, Tensor) else torch.tensor(value, device=device))

    return apply_to_collection(data, _numeric_types(), apply)


def all_gather_collection(
    strategy: Strategy, data: Any, device: torch.device, is_filler: bool, sync_grads: bool
) -> Any:
    """Each tensor, array or number in `data` from the ranks that hold no filler, as `(ranks, ...)` on `device`."""
    group = strategy.mesh.data
    if not isinstance(data, _numeric_types()):
        values: list[Any] = []
        apply_to_collection(data, _numeric_types(), values.append)
        counts = group.gather(len(values), "all_gather of a collection")
        if len(set(counts)) > 1:
            raise ConfigurationError(
                f"all_gather got collections of {counts} values on the ranks, which may have had different numbers "
                "of batches. Join each rank's values with torch.cat or torch.stack, and gather that."
            )
    return map_as_tensors(data, device, partial(group.all_gather, is_filler=is_filler, sync_grads=sync_grads))


def _numeric_types() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy")  # If nobody has imported it, there are no arrays.
    if numpy is None:
        return Tensor, int, float
    return Tensor, int, float, numpy.ndarray, numpy.number, numpy.bool_
