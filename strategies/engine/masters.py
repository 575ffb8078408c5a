"""Copies of weights for the optimizer to step: in float32, so that small updates survive, or on the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class MasterWeights(dict[Tensor, Tensor]):
    """The master of each parameter that this rank steps. Until there are owners, that of every parameter."""

    def __init__(self, in_float32: bool, on_host: bool) -> None:
        super().__init__()
        self.in_float32 = in_float32
        self.on_host = on_host

    def add_all(self, module: nn.Module) -> None:
        """Call this before the weights are rounded."""
        for parameter in module.parameters():
            if parameter.is_floating_point():
                self[parameter] = parameter.data.float()

    def add(self, parameter: Tensor) -> None:
        if (self.in_float32 or self.on_host) and parameter not in self and parameter.is_floating_point():
            copy = parameter.detach().to(torch.float32 if self.in_float32 else parameter.dtype, copy=True)
            self[parameter] = self._placed(copy, parameter.device)

    def keep(self, is_kept: Callable[[Tensor], bool], device: torch.device) -> None:
        for parameter in list(self):
            if is_kept(parameter):
                self[parameter] = self._placed(self[parameter], device)
            else:
                del self[parameter]

    def _placed(self, master: Tensor, device: torch.device) -> Tensor:
        if not self.on_host:
            return master.to(device)
        return master.cpu().pin_memory() if device.type == "cuda" else master.cpu()

    def current(self, parameter: Tensor) -> Tensor:
        """The master, after taking over any value that the user has written to the weight since the last step."""
        master = self[parameter]
        if master.dtype == parameter.dtype:
            return master.copy_(parameter.detach())
        weight = parameter.detach().to(master.device)
        return master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))

    @contextmanager
    def stepping(self, parameters: list[Tensor], gradient_scale: float) -> Iterator[None]:
        """Inside, the masters have the gradients. Afterwards the weights have the masters' new values."""
        stepped = [parameter for parameter in parameters if parameter in self]
        for parameter in stepped:
            master = self.current(parameter)
            if parameter.grad is not None:
                master.grad = parameter.grad.to(master, copy=True).div_(gradient_scale)
        yield
        for parameter in stepped:
            master = self[parameter]
            if master.grad is None:  # the optimizer may have called its own `zero_grad`
                parameter.grad = None
            master.grad = None
            parameter.data.copy_(master)
