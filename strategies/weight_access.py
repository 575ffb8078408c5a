"""The methods of a Strategy through which code reads and writes weights between steps."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.common.optimizers import members_of, parameters_of
from fulmen.strategies.engine.gradients import total_norm
from fulmen.strategies.engine.parts import Parts
from fulmen.strategies.engine.replicas.keeper import Replicas


class WeightAccess:
    _parts: Parts

    # After the user's code

    def sync_weights(self) -> None:
        """Make what the user's code has written to weights, on any rank, hold on all ranks. Call it on every rank."""
        self._parts.placement.sync_weights()

    def sync_announced_weights(self) -> None:
        """The same for writes that `weight_replicas` has announced. Whole weights cost an exchange only if written."""
        self._parts.placement.sync_split_tensors()
        self.weight_replicas.merge_announced()

    @property
    def weight_replicas(self) -> Replicas:
        """What keeps the copies of whole weights equal. The loops tell it when the user's code runs."""
        return self._parts.placement.replicas

    # For code that works on this rank's share, such as an average

    def reshard(self) -> None:
        """Under full sharding, free the blocks that are still gathered."""
        self._parts.placement.reshard()

    def replicated_tensors(self) -> list[Tensor]:
        """The parameters and buffers of which every rank holds a whole copy."""
        return self._parts.placement.replicated_tensors()

    def updated_parameters(self, optimizer: Optimizer) -> list[Tensor]:
        """The parameters that had a gradient in the step that `optimizer` has just taken. Equal on all ranks."""
        stepper = self._parts.stepper
        return [parameter for member in members_of(optimizer) for parameter in stepper.updated_parameters(member)]

    @torch.no_grad()
    def gradient_norm(self, optimizer: Optimizer) -> Tensor:
        """The norm over all ranks of the optimizer's finished gradients. Call it on every rank."""
        placement = self._parts.placement
        placement.sync_gradients()
        gradients = [weight.grad for weight in parameters_of(optimizer) if weight.grad is not None]
        return total_norm(list(map(placement.local_gradient, gradients)), optimizer, self._parts.stepper.run)

    def local_parts(self, parameters: list[Tensor]) -> list[Tensor]:
        """Views of this rank's share of the live weights. This never communicates."""
        return self._parts.placement.local_parts(parameters)

    def local_masters(self) -> dict[Tensor, Tensor]:
        """By parameter, the float32 copies of 16-bit weights that this rank keeps."""
        return self._parts.placement.local_masters()

    def share_parts(self, parameters: list[Tensor]) -> None:
        """After every rank has written to its `local_parts`, make the module compute with those values."""
        self._parts.placement.share_parts(parameters)

    def hold(self, tensor: Tensor) -> Tensor:
        """`tensor`, which is as large as a weight's part, in the memory in which this strategy keeps such state."""
        return self._parts.placement.hold(tensor)
