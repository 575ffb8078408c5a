"""The stepper of a rank that has all weights, gradients and optimizer state. The other steppers derive from it."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.common import names
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.scaler import LossScaler


class Stepper:
    def __init__(self, run: RunState) -> None:
        self.run = run

    def check_optimizers(self) -> None:
        """Refuse optimizers that this stepper would step wrongly."""

    def setup_optimizers(self) -> None:
        """The reducer has been set up."""

    def make_scaler(self) -> LossScaler | None:
        return LossScaler() if self.run.precision.name == "16-mixed" else None

    def step(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        optimizer.step(**options)

    def updated_parameters(self, optimizer: Optimizer) -> list[Tensor]:
        return [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """This must still work after `close`."""
        return names.optimizer_state(self.run.module, optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """`saved` lists the parameters in this optimizer's order."""
        optimizer.load_state_dict(names.clone_state(saved))

    def close(self) -> None:
        """Free what only the run has needed."""
