"""Copies of weights for the optimizer to step: in float32, so that small updates survive, or on the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.engine.shards import share_owned


class Masters(dict[Tensor, Tensor]):
    """The master of each parameter that this rank steps. Until there are owners, that of every parameter."""

    def __init__(self, widens: bool = False, on_host: bool = False) -> None:
        super().__init__()
        self.widens, self.on_host = widens, on_host

    def remember(self, module: nn.Module) -> None:
        """Call this before the weights are rounded."""
        floats = (parameter for parameter in module.parameters() if parameter.is_floating_point())
        self.update({parameter: parameter.data.float() for parameter in floats})

    def add(self, parameter: Tensor) -> None:
        if (self.widens or self.on_host) and parameter not in self and parameter.is_floating_point():
            copy = parameter.detach().to(torch.float32 if self.widens else parameter.dtype, copy=True)
            self[parameter] = self._placed(copy, parameter.device)

    def _placed(self, master: Tensor, device: torch.device) -> Tensor:
        if not self.on_host:
            return master.to(device)
        return master.cpu().pin_memory() if device.type == "cuda" else master.cpu()

    def keep(self, is_owned: Callable[[Tensor], bool], device: torch.device) -> None:
        kept = {parameter: self._placed(master, device) for parameter, master in self.items() if is_owned(parameter)}
        self.clear()
        self.update(kept)

    def current(self, parameter: Tensor) -> Tensor:
        """The master, after taking over any value that the user has written to the weight since the last step."""
        master = self[parameter]
        if master.dtype == parameter.dtype:
            return master.copy_(parameter.detach())
        weight = parameter.detach().to(master.device)
        return master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))

    @contextmanager
    def stepping(self, parameters: list[Tensor], gradient_scale: float) -> Iterator[None]:
        stepped = [(each, each.grad) for each in parameters if each in self and each.grad is not None] if self else []
        for parameter, gradient in stepped:
            self.current(parameter).grad = gradient.to(self[parameter], copy=True).div_(gradient_scale)
        yield
        for parameter, _ in stepped:
            self[parameter].grad = None
            parameter.data.copy_(self[parameter])

    def state(self, module: nn.Module, group: Group) -> dict[str, Any]:
        """The masters by name: a checkpoint holds them, so that it goes on exactly under any strategy."""
        return share_owned({name: self.current(each) for name, each in _named(module) if each in self}, group)

    def load(self, module: nn.Module, weights: dict[str, Any]) -> None:
        for name, parameter in _named(module) if self else ():
            if parameter in self and name in weights:
                self[parameter].copy_(weights[name])

    def put_back(self, module: nn.Module, owners: dict[Tensor, int], group: Group) -> None:
        """The module leaves the run in float32, with all the precision that it has gained."""
        masters = {parameter: self.current(parameter) for parameter in self}
        self.clear()
        module.float()
        for parameter, master in masters.items():
            parameter.data.copy_(master)
        for rank in sorted(set(owners.values())):
            group.broadcast_tensors((parameter for parameter, owner in owners.items() if owner == rank), rank)


def _named(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((plain_name(name), parameter) for name, parameter in module.named_parameters(remove_duplicate=False))
