"""The hooks that all averaging callbacks share: they tie a WeightAverage to a Trainer's runs and checkpoints."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.callbacks.averages.average import AveragedPart, WeightAverage
from fulmen.callbacks.averages.selection import Selection, select
from fulmen.callbacks.averages.swap import SwapStack
from fulmen.callbacks.base import Callback
from fulmen.strategies.comm.mesh import MeshSizes
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.torch_private import lerp_all
from fulmen.strategies.engine.layout import ROWS, Partition

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

T = TypeVar("T")


class _KeptByAverage(Generic[T]):
    """A callback's attribute that reads and writes the one of the same name on its `weight_average`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, callback: Averaging | None, owner: type) -> T:
        return self if callback is None else getattr(callback.weight_average, self._name)  # type: ignore[return-value]

    def __set__(self, callback: Averaging, value: T) -> None:
        setattr(callback.weight_average, self._name, value)


class Averaging(Callback):
    """Keeps a `weight_average`, evaluates with it and saves it. A subclass says when it moves, and how."""

    name = _KeptByAverage[str]()
    modules = _KeptByAverage[Selection | None]()
    device = _KeptByAverage[torch.device | None]()
    average_buffers = _KeptByAverage[bool]()
    steps = _KeptByAverage[dict[str, int]]()
    counts = _KeptByAverage[dict[str, int]]()

    def __init__(self, name: str, modules: Selection | None, device: Any, evaluate: bool, buffers: bool) -> None:
        try:
            device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ConfigurationError(
                f"device={device!r} is not valid. Give 'cpu', or None to keep the average beside the weights."
            ) from error
        self.weight_average = WeightAverage(name, modules, device, buffers)
        self.evaluate = evaluate
        #: The run evaluates another module than the one that was averaged.
        self._is_other_module = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "weight_average": copy.copy(self.weight_average), "_is_other_module": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "weight_average" in state else _from_first_release(state))

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the module holds the averaged weights. If the average is sharded, enter it on every rank."""
        if self.weight_average.module is None:
            raise ConfigurationError(
                f"The average {self.name!r} has no module yet. Pass it to a Trainer's callbacks, and run that first."
            )
        return self.weight_average.swapped_in()

    # The start and the end of a run

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        names = [callback.name for callback in trainer.callbacks if isinstance(callback, Averaging)]
        if names.count(self.name) > 1:
            raise ConfigurationError(f"Several averages are called {self.name!r}. Give each EMA its own `name`.")
        swaps = SwapStack.of(pl_module)
        if swaps.active and stage == "fit":
            raise ConfigurationError("fit inside `averaged()` would train the average. Call it outside.")
        swaps.suspend()
        self._attach(trainer, pl_module)

    def _attach(self, trainer: Trainer, pl_module: Module) -> None:
        average = self.weight_average
        # Evaluating another module must not cost the average.
        keeps_its_module = trainer.state.fn != "fit" and bool(average.parts)
        self._is_other_module = keeps_its_module and average.module not in (None, pl_module)
        if not self._is_other_module:
            average.attach(pl_module, trainer.strategy)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.weight_average.refresh()
        if trainer.limit_val_batches:
            self._check_no_overlap(trainer, pl_module)

    def _check_no_overlap(self, trainer: Trainer, pl_module: Module) -> None:
        if not self.evaluate:
            return
        for other in trainer.callbacks:
            if not isinstance(other, Averaging) or other is self or not other.evaluate:
                continue
            if _parameters_in(pl_module, self.modules) & _parameters_in(pl_module, other.modules):
                raise ConfigurationError(
                    f"The averages {self.name!r} and {other.name!r} cover the same weights, and evaluation can use "
                    "only one. Give the other evaluate=False, and reach it with its `averaged()`."
                )

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if not self._is_other_module and not self.weight_average.is_swapped_in:
            self.weight_average.refresh()  # The average follows the module off the device.
        SwapStack.of(pl_module).resume()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        SwapStack.of(pl_module).clear()

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self.weight_average.refresh()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        self.weight_average.require_live_weights()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.weight_average.update_buffers()

    # Evaluation

    def _begin_pass(self, trainer: Trainer, pl_module: Module) -> None:
        self._check_no_overlap(trainer, pl_module)
        swaps = SwapStack.of(pl_module)
        averages = swaps.active
        if self.evaluate and self._is_other_module:
            rank_zero_warn(f"The average {self.name!r} is that of another module, so this one runs as it is.")
        elif self.evaluate:
            averages.append(self.weight_average)
        swaps.set_active([*averages, *swaps.suspended])  # An `averaged()` around the run goes on top.

    def _end_pass(self, trainer: Trainer, pl_module: Module) -> None:
        SwapStack.of(pl_module).set_active([])

    on_validation_start = on_test_start = on_predict_start = _begin_pass
    on_validation_end = on_test_end = on_predict_end = _end_pass

    # Checkpoints

    def _while_saving(self) -> AbstractContextManager[None]:
        return self.weight_average.live_weights()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._is_other_module else self.weight_average.state_dict()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        self._is_other_module = False
        self.weight_average.attach(pl_module, trainer.strategy)
        self.weight_average.reset()  # It belongs to the weights that have just been replaced.
        if self.state_key not in checkpoint.get("callbacks", {}):
            rank_zero_warn(f"The checkpoint holds no average {self.name!r}, so its weights stand in for one.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.weight_average.load_state_dict(state_dict)


def _parameters_in(module: nn.Module, selection: Selection | None) -> set[Tensor]:
    return {parameter for network in select(module, selection).values() for parameter in network.parameters()}


def _from_first_release(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes for a pickle of version 0.1.0, in which the callback held the average itself."""
    state = dict(state)
    average = WeightAverage(state.pop("name"), state.pop("modules"), state.pop("device"), state.pop("average_buffers"))
    average.steps = state.pop("steps")
    average.counts = state.pop("counts")
    average.buffers = state.pop("_buffers")
    average.aliases = state.pop("_aliases")
    average.pending = [(network, partial(lerp_all, weight=amount)) for network, amount in state.pop("_due")]
    slicing = state.pop("_slicing")
    partition = Partition()
    if slicing.parts > 1:
        sizes = MeshSizes(replicate=slicing.rank // slicing.parts + 1, shard=slicing.parts)
        partition = Partition((ROWS,), sizes, slicing.rank)
    shapes = state.pop("_shapes")
    for name, values in state.pop("_averages").items():
        average.parts[name] = AveragedPart(values, shapes[name], partition)
    for name in ("_module", "_strategy", "_group", "_layout", "_pairs", "_waiting", "_optimizer_sizes", "_has_guest"):
        del state[name]
    return {**state, "weight_average": average, "_is_other_module": False}
