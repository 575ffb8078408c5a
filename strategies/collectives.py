"""What modules and callbacks call on `trainer.strategy`: the place of this process, and collectives."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.strategies.comm.cluster import World
from fulmen.strategies.comm.mesh import Mesh
from fulmen.strategies.common.errors import ConfigurationError, require_choice

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "product": torch.prod, "max": torch.amax, "min": torch.amin}


class Collectives:
    """The names are Lightning's. Every rank must make the same calls in the same order."""

    device: torch.device
    #: The ranks of the job and this process's place among them. It is known before the processes are connected.
    world: World
    #: The groups through which the connected processes communicate.
    mesh: Mesh
    #: In the user's step and batch hooks: this rank is out of data, and runs another's batch only to keep in step.
    is_filler_batch = False

    @property
    def root_device(self) -> torch.device:
        return self.device

    @property
    def global_rank(self) -> int:
        return self.world.rank

    @property
    def local_rank(self) -> int:
        return self.world.local_rank

    @property
    def world_size(self) -> int:
        return self.world.size

    @property
    def is_global_zero(self) -> bool:
        return self.world.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, by rank."""
        return self.mesh.world.gather(value, "strategy.gather")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """The value that rank `src` passed."""
        return self.mesh.world.broadcast(obj, src, "strategy.broadcast")

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. `name` appears in the error if they wait at different places."""
        self.mesh.world.gather(None, f"barrier {name!r}" if name else "a barrier")

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Whether `all` ranks say yes, or else whether any does."""
        votes = self.mesh.world.gather(bool(decision), "strategy.reduce_boolean_decision")
        return min(votes) if all else max(votes)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Every rank's `tensor`, stacked, without those of filler batches. On one process it is returned as it is."""
        if isinstance(group, bool):  # the short form, all_gather(tensor, sync_grads)
            group, sync_grads = None, group
        require_all_ranks(group)
        if self.mesh.data.size > 1:  # A tensor on the CPU would go to gloo, and the other ranks' to NCCL.
            tensor = tensor.to(self.device)
        return self.mesh.data.all_gather(tensor, is_filler=self.is_filler_batch, sync_grads=sync_grads)

    def reduce(self, tensor: Tensor | float, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """The "mean", "sum", "product", "max" or "min" over the ranks, without the values of filler batches."""
        if isinstance(group, str):  # the short form, reduce(tensor, reduce_op)
            group, reduce_op = None, group
        require_all_ranks(group)
        name = str(getattr(reduce_op, "name", "sum" if reduce_op is None else reduce_op)).lower()
        require_choice("reduce_op", name, ["mean", "avg", *_REDUCTIONS])
        tensor = torch.as_tensor(tensor)
        messages = self.mesh.data.gather((tensor, self.is_filler_batch), "strategy.reduce")
        stacked = torch.stack([part.to(tensor.device) for part, is_filler in messages if not is_filler])
        return _REDUCTIONS[name](stacked, 0) if name in _REDUCTIONS else stacked.sum(0) / len(stacked)


def require_all_ranks(group: Any) -> None:
    if group is not None and group is not dist.group.WORLD:
        raise ConfigurationError("Fulmen's collectives work on all ranks. For a sub-group, call torch.distributed.")
