"""What a fit must remember as it goes, so that a checkpoint can be resumed exactly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fulmen.data.iterable import RankBatch
from fulmen.data.rank_streams import RankStreams
from fulmen.optim.config import built_settings
from fulmen.progress import Progress
from fulmen.strategies import Strategy
from fulmen.strategies.common import rng
from fulmen.strategies.common.names import plain_name


def train_flags(module: nn.Module) -> dict[str, bool]:
    """Which parameters are trained, and which layers are in training mode."""
    flags = {}
    for name, parameter in module.named_parameters():
        flags[f"requires_grad {plain_name(name)}"] = parameter.requires_grad
    for name, layer in module.named_modules():
        flags[f"training {plain_name(name)}"] = layer.training
    return flags


def set_train_flags(module: nn.Module, flags: dict[str, bool]) -> None:
    """What `flags` does not name stays as it is."""
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(flags.get(f"requires_grad {plain_name(name)}", parameter.requires_grad))
    for name, layer in module.named_modules():
        layer.training = flags.get(f"training {plain_name(name)}", layer.training)


class ResumeState:
    """Training's random state, and what the fit began with.

    A checkpoint holds only the flags that the run itself has changed, so a script may freeze other layers than before.
    """

    def __init__(self, module: nn.Module, strategy: Strategy) -> None:
        self._module = module
        self._strategy = strategy
        #: The fit goes on from a checkpoint's progress.
        self.is_resumed = False
        self.initial_flags: dict[str, bool] = {}
        self._initial_settings: list[Any] = []
        #: Each optimizer's number of parameter groups before `on_train_epoch_start`, which a resume repeats.
        self.groups_at_epoch_start: list[int] = []
        #: From a checkpoint, until training goes on.
        self._resumed_random_state: rng.RandomState | None = None
        #: Only after a resume on another number of ranks.
        self._streams: RankStreams | None = None
        #: Training's random state and flags, while a validation pass has different ones.
        self._before_validation: tuple[rng.RandomState, dict[str, bool]] | None = None

    def begin_fit(self, is_resumed: bool) -> None:
        self.is_resumed = is_resumed
        self.initial_flags = train_flags(self._module)

    def switched(self, flags: dict[str, bool]) -> dict[str, bool]:
        """Those that the run has changed. A new name counts too, since pruning renames a parameter."""
        return {name: flag for name, flag in flags.items() if self.initial_flags.get(name) != flag}

    def record_initial_settings(self, optimizers: list[Optimizer]) -> None:
        self._initial_settings = [built_settings(optimizer) for optimizer in optimizers]

    def record_epoch_start(self, optimizers: list[Optimizer]) -> None:
        self.groups_at_epoch_start = [len(optimizer.param_groups) for optimizer in optimizers]

    def restore_random_state(self) -> None:
        """The first call after a resume sets the generators. Later calls do nothing."""
        if self._resumed_random_state is not None:
            rng.restore(self._resumed_random_state, self._strategy.device)
            self._resumed_random_state = None

    def with_saved_streams(self, batches: Iterator[RankBatch], progress: Progress) -> Iterator[RankBatch]:
        """Until `leave_batches`, the batches draw random numbers as on the number of ranks that the run began with."""
        return batches if self._streams is None else self._streams.follow(batches, progress)

    def leave_batches(self, ends_epoch: bool) -> None:
        """Every rank must call this."""
        if self._streams is not None:
            self._streams.leave_batches(ends_epoch)

    @property
    def is_validating(self) -> bool:
        return self._before_validation is not None

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Draws inside leave training's random state alone, and a save inside holds training's state."""
        with rng.isolated(self._strategy.device) as random_state:
            self._before_validation = random_state, train_flags(self._module)
            yield
        self._before_validation = None  # After a failure it stays, for a save in `on_exception`.

    def state_dict(self) -> dict[str, Any]:
        """What is equal on all ranks."""
        flags = train_flags(self._module) if self._before_validation is None else self._before_validation[1]
        return {
            "switched": self.switched(flags),
            "initial_settings": self._initial_settings,
            "groups_at_epoch_start": self.groups_at_epoch_start,
            **({} if self._streams is None else {"first_ranks": self._streams.first_ranks}),
        }

    def local_state_dict(self) -> dict[str, Any]:
        """What differs from rank to rank."""
        if self._resumed_random_state is not None:
            random_state = self._resumed_random_state
        elif self._before_validation is not None:
            random_state = self._before_validation[0]
        else:
            random_state = rng.capture(self._strategy.device)
        return {"random": random_state} if self._streams is None else self._streams.local_state_dict(random_state)

    def load_state_dict(self, state: dict[str, Any], needs_random_state: bool) -> None:
        """Take the keys of `state_dict`, and every saved rank's `local_state_dict` in the list `state["ranks"]`."""
        group, ranks = self._strategy.mesh.data, state["ranks"]
        if not needs_random_state:
            self._resumed_random_state = None
        elif len(ranks) == group.size and "first_ranks" not in state:
            self._resumed_random_state = ranks[group.rank]["random"]
        else:
            self._streams = RankStreams(state.get("first_ranks", len(ranks)), ranks, group, self._strategy.device)
            self._resumed_random_state = self._streams.own_state
        set_train_flags(self._module, state["switched"])
        self.groups_at_epoch_start = state["groups_at_epoch_start"]
