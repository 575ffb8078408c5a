"""With offload, the optimizer's arithmetic runs on the host, where its tensors rest."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.common.optimizers import needs_closure, parameters_of, states_of
from fulmen.strategies.common.streams import CPU
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine.placements.offload import OffloadPlacement, map_optimizer_state
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.steppers.base import Stepper
from fulmen.strategies.offloading.tensor import Offloaded, can_offload, offload, pages_of


class OffloadStepper(Stepper):
    def __init__(self, run: RunState, placement: OffloadPlacement) -> None:
        super().__init__(run)
        self._placement = placement

    def step(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        if needs_closure(optimizer):  # it runs the model between its own operations, so those stay on the device
            optimizer.step(**options)
            return
        with ExitStack() as on_host:
            if (closure := options.get("closure")) is not None:

                def closure_on_device() -> Any:
                    on_host.close()
                    loss = closure()
                    on_host.enter_context(self._computing_on_host(optimizer))
                    return loss

                options = {**options, "closure": closure_on_device}
            on_host.enter_context(self._computing_on_host(optimizer))
            optimizer.step(**options)

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        with self._computing_on_host(optimizer):
            optimizer.load_state_dict(map_leaves(saved, Tensor, lambda value: self._placement.hold(value.clone())))

    @contextmanager
    def _computing_on_host(self, optimizer: Optimizer) -> Iterator[None]:
        parameters, states = parameters_of(optimizer), states_of(optimizer)
        devices = {
            weight: weight.device for weight in parameters if isinstance(weight, Offloaded) and not weight.is_cpu
        }
        operands = [(weight, weight.grad, states.get(weight)) for weight in parameters if weight.grad is not None]
        order = pages_of(operands)
        for parameter in devices:
            _compute_on(CPU, parameter, states.get(parameter))
        try:
            with self._placement.store.expecting(order):
                yield
            map_optimizer_state(optimizer, self._placement.hold)
        finally:
            for parameter, device in devices.items():
                _compute_on(device, parameter, states_of(optimizer).get(parameter))


def _compute_on(device: torch.device, parameter: Offloaded, state: Any) -> None:
    """Nothing that is offloaded is copied. The parameter stays the object that a wrapper optimizer knows."""
    gradient = parameter.grad
    parameter.data = parameter.on(device)
    if gradient is not None:
        parameter.grad = gradient.on(device) if isinstance(gradient, Offloaded) else gradient.to(device)

    def move(value: Tensor) -> Tensor:
        if can_offload(value):
            return offload(value, parameter.page.store).on(device)
        return value.to(device if value.dim() else CPU)

    if isinstance(state, dict):
        state.update(map_leaves(state, Tensor, move))
