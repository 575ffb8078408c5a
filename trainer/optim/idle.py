"""Noticing, in the first steps of a fit, that its optimizers train nothing."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from fulmen.strategies import Strategy
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.utilities import rank_zero_warn

#: So many updates may pass without a gradient.
_PATIENCE = 10


class TrainsNothingWarning(UserWarning):
    """No loss is returned, the optimizer holds other parameters, or no parameter gets a gradient."""


class _Seen(NamedTuple):
    has_loss: bool
    #: The positions of the optimizers that have had a gradient.
    optimizers: set[int]
    #: A parameter that has a gradient and no optimizer, or an empty string.
    stray: str
    has_moved: bool


class IdleWatch:
    """It stops watching at the first gradient, so a run that trains pays for one exchange.

    An optimizer over a part of the module may wait for its turn, as in a cascade, while another trains.
    """

    def __init__(self, module: nn.Module, strategy: Strategy, have_weights_moved: Callable[[], bool]) -> None:
        self._module = module
        self._strategy = strategy
        self._have_weights_moved = have_weights_moved
        self.is_watching = False
        self.has_loss = False
        self._with_gradient: set[int] = set()
        self._batches = 0

    def start(self) -> None:
        self.is_watching = any(map(parameters_of, self._strategy.optimizers))

    def look_at_gradients(self) -> None:
        for position, optimizer in enumerate(self._strategy.optimizers):
            if any(parameter.grad is not None for parameter in parameters_of(optimizer)):
                self._with_gradient.add(position)

    def end_update(self) -> None:
        """Under manual optimization, after each batch. Every rank must call this."""
        self._batches += 1
        self.look_at_gradients()
        self._judge(is_final=self._batches >= _PATIENCE)

    def end_fit(self) -> None:
        """Every rank must call this."""
        if self.is_watching and self._batches:
            self._judge(is_final=True)

    def _judge(self, is_final: bool) -> None:
        optimizers = self._strategy.optimizers
        held = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        names = {parameter: plain_name(name) for name, parameter in self._module.named_parameters()}
        stray = next((name for weight, name in names.items() if weight not in held and weight.grad is not None), "")
        # A step may change the weights by hand, or through a bare optimizer whose gradients it clears.
        local = _Seen(self.has_loss, self._with_gradient, stray, is_final and self._have_weights_moved())
        seen = self._strategy.mesh.world.gather(local, "the first updates")
        with_gradient = set().union(*(rank.optimizers for rank in seen))
        foreign = [
            f"optimizer {position} ({type(optimizer).__name__})"
            for position, optimizer in enumerate(optimizers)
            if position not in with_gradient and parameters_of(optimizer)
            if names.keys().isdisjoint(parameters_of(optimizer))
        ]
        self.is_watching = not is_final and bool(foreign or not with_gradient)
        if not is_final or (not with_gradient and any(rank.has_moved for rank in seen)):
            return
        if foreign:
            why = (
                f"{foreign[0]} holds other parameters than the module's, and they get no gradient. Build it in "
                "configure_optimizers from self.parameters(), after any layer has been replaced or copied."
            )
        elif with_gradient:
            return
        else:
            why = self._reason(any(rank.has_loss for rank in seen), max(rank.stray for rank in seen))
        subject = "An optimizer" if with_gradient else "This run"
        steps = f"{self._batches} steps" if self._batches > 1 else "step"
        rank_zero_warn(f"{subject} has trained nothing in its first {steps}: {why}", category=TrainsNothingWarning)

    def _reason(self, has_loss: bool, stray: str) -> str:
        if stray:
            return (
                f"the optimizer holds other parameters than those that get a gradient, such as {stray!r}. Give it "
                "those in configure_optimizers."
            )
        if not has_loss and self._strategy.manual:
            return "no loss was given to manual_backward. Call self.manual_backward(loss), and step the optimizers."
        if not has_loss:
            return "training_step returned no loss, or one with num_items=0. End it with `return loss`."
        return _no_gradient(self._module)


def explain_missing_graph(module: nn.Module, error: RuntimeError) -> None:
    """torch refuses a backward pass from a loss that depends on no parameter, and does not say why."""
    if "does not require grad and does not have a grad_fn" in str(error):
        rank_zero_warn(f"This step trains nothing: {_no_gradient(module)}", category=TrainsNothingWarning)


def _no_gradient(module: nn.Module) -> str:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return "no parameter gets a gradient, because all are frozen. Call requires_grad_(True) on those to train."
    return (
        "no parameter gets a gradient. Look for detach(), .item(), torch.no_grad() or a new tensor between the layers "
        "and the loss."
    )
