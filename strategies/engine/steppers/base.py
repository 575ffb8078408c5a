"""The stepper of a rank that has all weights, gradients and optimizer state. The other steppers derive from it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.common import names, rng
from fulmen.strategies.common.optimizer_contents import OptimizerContents
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import step_function
from fulmen.strategies.common.user_code import is_user_code
from fulmen.strategies.engine.optimizer_checks import warn_of_gradient_hooks
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.scaler import LossScaler
from fulmen.strategies.engine.steppers.methods import call_inside, intercepted


class Stepper:
    def __init__(self, run: RunState) -> None:
        self.run = run
        #: One of an optimizer's methods is running, and the tensors have been prepared for it.
        self._is_inside = False

    def check_optimizers(self) -> None:
        """Refuse optimizers that this stepper would step wrongly."""
        for optimizer in filter(self._may_differ_by_rank, self.run.optimizers):
            warn_of_gradient_hooks(optimizer)

    def setup_optimizers(self) -> None:
        """The reducer has been set up."""
        for optimizer in filter(self._may_differ_by_rank, self.run.optimizers):
            self._share_generators(optimizer)
            if self.run.manual:
                self._intercept(optimizer, "step", partial(call_inside, self._same_draws))

    def make_scaler(self) -> LossScaler | None:
        return LossScaler() if self.run.precision.name == "16-mixed" else None

    def step(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        if self._may_differ_by_rank(optimizer):
            call_inside(self._same_draws, optimizer.step, **options)
        else:
            step_function(optimizer)(**options)

    def updated_parameters(self, optimizer: Optimizer) -> list[Tensor]:
        return [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """This must still work after `close`."""
        return names.optimizer_state(self.run.module, optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """`saved` lists the parameters in this optimizer's order."""
        optimizer.load_state_dict(names.clone_state(saved))

    def close(self, failed: bool) -> None:
        """Free what only the run has needed."""

    def _may_differ_by_rank(self, optimizer: Optimizer) -> bool:
        """torch's optimizers draw no random numbers. Another may do so at any step."""
        return self.run.mesh.data.size > 1 and is_user_code(type(optimizer))

    def _share_generators(self, optimizer: Optimizer) -> None:
        """An optimizer's own generators go on from the state of rank 0's."""
        group = self.run.mesh.data
        values = OptimizerContents(optimizer).other_values()
        states = {path: state for path, value in values.items() if (state := rng.state_of(value)) is not None}
        for path, state in group.broadcast(states, 0, "the start of the run").items():
            rng.set_state(values[path], state)

    @contextmanager
    def _same_draws(self) -> Iterator[None]:
        """Inside, every rank draws what rank 0 does. The others' own streams go on afterwards where they were."""
        group, device = self.run.mesh.data, self.run.device
        own_state = rng.capture(device)
        shared_state = group.broadcast(own_state, 0, "an optimizer step")
        if group.rank > 0:
            rng.restore(shared_state, device)
        try:
            with self._inside():
                yield
        finally:
            if group.rank > 0:
                rng.restore(own_state, device)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        outer, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = outer

    def _intercept(self, optimizer: Any, name: str, call: Callable[..., Any]) -> None:
        """Until the run ends, `call(method, ...)` takes the place of the user's own calls of a method."""

        def call_unless_inside(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs) if self._is_inside else call(method, *args, **kwargs)

        self.run.cleanup.enter_context(intercepted(optimizer, name, call_unless_inside))
