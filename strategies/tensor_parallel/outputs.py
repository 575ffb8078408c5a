"""Making what DTensors give into ordinary tensors."""

from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.common.errors import ConfigurationError


def as_ordinary(output: Any) -> Any:
    if torch.compiler.is_compiling() or not (type(output) is Tensor or is_on_its_way(output)):
        return output
    return _OrdinaryOutput.apply(output)


def is_on_its_way(tensor: Any) -> bool:
    """Whether it is the result of a DTensor's collective, for which the first use waits."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


class _OrdinaryOutput(torch.autograd.Function):
    """What torch's styles give is a view that cannot be changed in place, as `ReLU(inplace=True)` would."""

    @staticmethod
    def forward(ctx: Any, output: Any) -> Tensor:
        return (output.wait() if is_on_its_way(output) else output).data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise ConfigurationError(
                "A gradient with create_graph=True passes through a split layer, and torch's DTensor would get its "
                "derivative wrong. Leave the layers of a gradient penalty out of the plan, or use strategy='fsdp'."
            )
        return gradient
