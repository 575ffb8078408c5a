"""On one device with offload: each gradient goes to the store as soon as it is complete."""

from torch import Tensor

from fulmen.strategies.common.optimizers import requiring_gradients
from fulmen.strategies.engine.placements.offload import OffloadPlacement
from fulmen.strategies.engine.reducers.base import Reducer, RunBackward
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.offloading.tensor import Offloaded, can_offload, offload


class OffloadReducer(Reducer):
    def __init__(self, run: RunState, placement: OffloadPlacement) -> None:
        super().__init__(run)
        self._placement = placement

    def setup_optimizers(self) -> None:
        parameters: list[Tensor] = [
            parameter
            for parameter in self.run.module.parameters()
            if isinstance(parameter, Offloaded) and parameter.is_floating_point()
        ]
        with requiring_gradients(parameters):
            for parameter in parameters:
                self.run.cleanup.enter_context(parameter.register_post_accumulate_grad_hook(self._offload_gradient))

    def _offload_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None and can_offload(parameter.grad):
            parameter.grad = offload(parameter.grad, self._placement.store)

    def backward(self, loss: Tensor | None, run_backward: RunBackward, last: bool, is_weightless: bool) -> None:
        with self._placement.backward_pass():
            super().backward(loss, run_backward, last, is_weightless)

    def manual_backward(self, loss: Tensor, run_backward: RunBackward) -> None:
        with self._placement.backward_pass():
            run_backward(loss)
