"""What a strategy holds during one run. The Strategy itself holds only settings."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.comm.mesh import Mesh
from fulmen.strategies.comm.step_exchange import StepExchange
from fulmen.strategies.common.optimizers import Behaviour, parameters_of
from fulmen.strategies.engine.layout import Layout
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.scaler import LossScaler


@dataclass(eq=False)
class RunState:
    """The strategy's three parts share it. After the run it stays readable, so that a checkpoint can still be saved."""

    module: nn.Module
    device: torch.device
    precision: Precision
    mesh: Mesh
    layout: Layout
    #: Undoes, when the run ends, what was done to the user's objects.
    cleanup: ExitStack
    optimizers: list[Optimizer] = field(default_factory=list)
    #: Under a sharded strategy: what each optimizer needs, by its id, and which rank has each parameter's state.
    behaviours: dict[int, Behaviour] = field(default_factory=dict)
    state_owners: dict[Tensor, int] = field(default_factory=dict)
    scaler: LossScaler | None = None
    #: The module runs its backward passes and steps its optimizers itself.
    manual: bool = False
    #: The names of tensors that came on the meta device and have no values yet.
    uninitialised: set[str] = field(default_factory=set)
    is_running: bool = False
    #: Every rank takes rank 0's buffers after each batch.
    broadcasts_buffers: bool = False
    #: The user may have written to a whole parameter since the reducer last looked. `set_`, which every
    #: parametrization calls, gives a parameter a new node in autograd, on which the reducer's hook is missing.
    may_have_new_nodes: bool = False
    exchange: StepExchange = field(init=False)

    def __post_init__(self) -> None:
        self.exchange = StepExchange(self.mesh.world, self.mesh.tensor.size)

    @property
    def gradient_scale(self) -> float | Tensor:
        """The loss scale that the gradients carry at present."""
        return 1.0 if self.scaler is None else self.scaler.gradient_scale

    def optimized_parameters(self) -> list[Tensor]:
        """The parameters of all optimizers, in an order that is the same on every rank."""
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    def hook_optimizer_step(
        self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None] = lambda: None
    ) -> None:
        """Until the run ends, also act when the user steps the bare optimizer and not `self.optimizers()`."""
        with suppress(AttributeError):  # a wrapper such as LARC has no hooks
            self.cleanup.enter_context(optimizer.register_step_pre_hook(lambda *_: before()))
            self.cleanup.enter_context(optimizer.register_step_post_hook(lambda *_: after()))
