"""Copies of weights for the optimizer to step: in float32, so that small updates survive, or on the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fulmen.strategies.common import streams
from fulmen.strategies.common.torch_private import copy_all
from fulmen.strategies.offloading import bulk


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
        return master.to("cpu" if self.on_host else device)

    def current(self, parameter: Tensor) -> Tensor:
        """The master, after taking over any value that the user has written to the weight since the last step."""
        master = self[parameter]
        return _take_over(master, parameter.detach().to(master.device))

    @contextmanager
    def stepping(self, parameters: list[Tensor], gradient_scale: float | Tensor) -> Iterator[None]:
        """Inside, the masters have the gradients. Afterwards the weights have the masters' new values."""
        stepped = [parameter for parameter in parameters if parameter in self]
        travels = bool(stepped) and self.on_host and streams.has_streams(stepped[0].device)
        self._take_weights_and_gradients(stepped, gradient_scale, travels)
        yield
        for parameter in stepped:
            if self[parameter].grad is None:  # the optimizer may have called its own `zero_grad`
                parameter.grad = None
            self[parameter].grad = None
        masters, weights = [self[parameter] for parameter in stepped], [parameter.data for parameter in stepped]
        if travels:
            bulk.start_upload(masters, weights)
        else:
            copy_all(weights, [master.detach() for master in masters])

    def _take_weights_and_gradients(self, stepped: list[Tensor], gradient_scale: float | Tensor, travels: bool) -> None:
        with_grad = {parameter: parameter.grad for parameter in stepped if parameter.grad is not None}
        weights, gradients = [parameter.detach() for parameter in stepped], list(with_grad.values())
        if travels:
            weights, gradients = bulk.start_download(weights), bulk.start_download(gradients)
            streams.wait_for(streams.record_event(stepped[0].device))
        for parameter, weight in zip(stepped, weights, strict=True):
            _take_over(self[parameter], weight.to(self[parameter].device))
        if travels and isinstance(gradient_scale, Tensor):
            gradient_scale = gradient_scale.item()  # The device has caught up already.
        is_scaled = isinstance(gradient_scale, Tensor) or gradient_scale != 1
        for parameter, gradient in zip(with_grad, gradients, strict=True):
            converted = gradient.to(self[parameter], copy=not travels)
            self[parameter].grad = converted.div_(gradient_scale) if is_scaled else converted


def _take_over(master: Tensor, weight: Tensor) -> Tensor:
    if master.dtype == weight.dtype:
        return master.copy_(weight)
    return master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
