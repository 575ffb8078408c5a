"""16-bit weights on every rank, with a float32 master of each at its owner."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fulmen.strategies.common.names import plain_name
from fulmen.strategies.engine.masters import MasterWeights
from fulmen.strategies.engine.placements.base import ReplicatedPlacement
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.shards import share_owned


class MasterWeightsPlacement(ReplicatedPlacement):
    """A checkpoint holds the masters, so that the run goes on exactly under any strategy."""

    def __init__(self, run: RunState, masters: MasterWeights) -> None:
        super().__init__(run)
        self._masters = masters

    def move_to_device(self) -> None:
        self.run.mesh.world.broadcast_tensors(self.run.module.parameters())
        self._masters.add_all(self.run.module)
        super().move_to_device()

    def close(self, failed: bool) -> None:
        """The module leaves the run in float32, with all the precision that it has gained."""
        super().close(failed)
        if failed:
            self._masters.clear()
            return
        masters = {parameter: self._masters.current(parameter) for parameter in self._masters}
        self._masters.clear()
        self.run.module.float()
        for parameter, master in masters.items():
            parameter.data.copy_(master)
        layout = self.run.layout
        for rank in range(self.run.mesh.data.size):
            owned = (parameter for bucket in layout.buckets if layout.owner(bucket[0]) == rank for parameter in bucket)
            self.run.mesh.data.broadcast_tensors(owned, rank)

    def local_masters(self) -> dict[Tensor, Tensor]:
        return self._masters

    def module_state(self) -> dict[str, Any]:
        weights = super().module_state()
        if self.run.is_running and self.run.layout.buckets:
            masters = {name: self._masters.current(parameter) for name, parameter in self._named_with_master()}
            weights.update(share_owned(masters, self.run.mesh.world))
        return weights

    def load_module_state(self, weights: dict[str, Any], strict: bool) -> None:
        super().load_module_state(weights, strict)
        for name, parameter in self._named_with_master():
            if name in weights:
                self._masters[parameter].copy_(weights[name])

    def _named_with_master(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.run.module.named_parameters(remove_duplicate=False):
            if parameter in self._masters:
                yield plain_name(name), parameter
