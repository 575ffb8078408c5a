"""The reducer of one process, which has nothing to reduce. The other reducers derive from it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fulmen.strategies.engine.run_state import RunState

#: Runs autograd on a loss.
RunBackward = Callable[[Tensor], None]


class Reducer:
    """The methods are in the order in which a run calls them."""

    def __init__(self, run: RunState) -> None:
        self.run = run

    def setup_module(self) -> None:
        """The module has been placed."""

    def setup_optimizers(self) -> None:
        """The optimizers exist."""

    def track_parameters(self) -> None:
        """Take up the parameters that were unfrozen or added to an optimizer on any rank."""

    def has_untracked_parameters(self) -> bool:
        """Whether this rank has any that `track_parameters` would take up."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """What earlier steps have decided about the order in which this rank's gradients are added up."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` comes from the same rank of as many ranks, but maybe from another strategy."""

    def begin_batch(self, kind: str | None) -> None:
        """Expect the collectives that the last batches of this kind have made."""

    def show_gradients(self) -> None:
        """The user's code may look at the last batch's gradients after all."""

    def before_forward(self) -> None:
        """A step is about to run."""

    def exchange(self, weight: float) -> float:
        """The sum of the ranks' batch weights."""
        return weight

    def backward(self, loss: Tensor | None, run_backward: RunBackward, last: bool, is_weightless: bool) -> None:
        """`loss` includes its batch's weight. After the `last` pass, gradients are the plain mean over the ranks."""
        if loss is not None:
            run_backward(loss)

    def _watch_backward(self, loss: Tensor, run_backward: RunBackward) -> None:
        """Run it, and note if a layer uses the default process group in it."""
        before = self.run.mesh.data.direct_collectives
        run_backward(loss)
        self.run.exchange.backward_communicates |= self.run.mesh.data.direct_collectives != before

    def manual_backward(self, loss: Tensor, run_backward: RunBackward) -> None:
        """Afterwards the gradients are the mean over the ranks, weighted as in the last `exchange`."""
        run_backward(loss)

    def flush(self) -> None:
        """Before a manual optimizer step: reduce the gradients that the user has computed in some other way."""

    def close(self, failed: bool) -> None:
        """After a failure this must not communicate."""


class WeighingReducer(Reducer):
    """For a user's strategy on several processes, which combines the gradients itself."""

    def exchange(self, weight: float) -> float:
        return sum(number for (number,) in self.run.mesh.data.gather_numbers([weight], "a training step"))
