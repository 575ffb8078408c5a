"""A copy of the module's weights and buffers, to undo or to find what a hook has written."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fulmen.strategies import Strategy
from fulmen.strategies.common.torch_private import own_persistent_buffers


class WeightBackup:
    """Each rank keeps its share, by name, since pruning replaces its masks. Every rank must call each method."""

    def __init__(self, strategy: Strategy, device: torch.device | None = None) -> None:
        """The copies are on `device`, or else beside the weights."""
        self._strategy = strategy
        self._copies = {
            name: tensor.to(device or tensor.device, copy=True) for name, tensor in self._local_tensors().items()
        }

    def changed_names(self) -> list[str]:
        local = [name for name, tensor, copy in self._pairs() if not torch.allclose(tensor, copy, 0, 0, equal_nan=True)]
        return sorted(set().union(*self._strategy.mesh.world.gather(local, "comparing weights")))

    def restore(self) -> None:
        for _, tensor, copy in self._pairs():
            tensor.copy_(copy)
        self._strategy.share_parts(list(self._parameters().values()))

    def _pairs(self) -> list[tuple[str, Tensor, Tensor]]:
        self._strategy.sync_weights()
        return [
            (name, tensor, self._copies[name].to(tensor.device, tensor.dtype))
            for name, tensor in self._local_tensors().items()
            if name in self._copies and self._copies[name].shape == tensor.shape
        ]

    def _parameters(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._strategy.module.named_parameters() if not is_lazy(weight)}

    def _local_tensors(self) -> dict[str, Tensor]:
        self._strategy.reshard()
        parameters = self._parameters()
        tensors = dict(zip(parameters, self._strategy.local_parts(list(parameters.values())), strict=True))
        masters = self._strategy.local_masters()
        tensors |= {
            f"{name} (master)": masters[weight].data for name, weight in parameters.items() if weight in masters
        }
        for prefix, layer in self._strategy.module.named_modules():
            for name, buffer in own_persistent_buffers(layer).items():
                if not is_lazy(buffer):
                    tensors[f"{prefix}.{name}".lstrip(".")] = buffer.data
        return {name: tensor for name, tensor in tensors.items() if not tensor.is_sparse}
