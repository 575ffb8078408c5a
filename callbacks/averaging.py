"""The hooks that all averaging callbacks share: they tie a WeightAverage to a Trainer's runs and checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Sequence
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

    @property
    def weight_averages(self) -> list[WeightAverage]:
        """All that it keeps, of the same weights. The first is `weight_average`."""
        return [self.weight_average]

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the module holds the averaged weights. If the average is sharded, enter it on every rank."""
        if self.weight_average.module is None:
            raise ConfigurationError(
                f"The average {self.name!r} has no module yet. Pass it to a Trainer's callbacks, and run that first."
            )
        return self.weight_average.swapped_in()

    # The start and the end of a run

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._check_among([callback for callback in trainer.callbacks if isinstance(callback, Averaging)])
        swaps = SwapStack.of(pl_module)
        if swaps.active and stage == "fit":
            raise ConfigurationError("fit inside `averaged()` would train the average. Call it outside.")
        swaps.suspend()
        self._attach(trainer, pl_module)

    def _check_among(self, averages: Sequence[Averaging]) -> None:
        """`averages` are all those of a Trainer or a Fabric, with this one."""
        if [average.name for average in averages].count(self.name) > 1:
            raise ConfigurationError(f"Several averages are called {self.name!r}. Give each EMA its own `name`.")

    def _attach(self, trainer: Trainer, pl_module: Module) -> None:
        average = self.weight_average
        # Evaluating another module must not cost the average.
        keeps_its_module = trainer.state.fn != "fit" and bool(average.parts)
        self._is_other_module = keeps_its_module and average.module not in (None, pl_module)
        if not self._is_other_module:
            for average in self.weight_averages:
                average.attach(pl_module, trainer.strategy)

    def reset(self) -> None:
        """Drop the average, so that the next step starts a new one."""
        for average in self.weight_averages:
            average.reset()

    def _refresh(self) -> None:
        for average in self.weight_averages:
            if not average.is_swapped_in:
                average.refresh()

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._refresh()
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
        if not self._is_other_module:
            self._refresh()  # The average follows the module off the device.
        SwapStack.of(pl_module).resume()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        SwapStack.of(pl_module).clear()

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._refresh()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        self.weight_average.require_live_weights()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        for average in self.weight_averages:
            average.update_buffers()

    # Evaluation

    def _begin_pass(self, trainer: Trainer, pl_module: Module) -> None:
        swaps = SwapStack.of(pl_module)
        if swaps.is_pinned:
            return
        self._check_no_overlap(trainer, pl_module)
        averages = swaps.active
        if self.evaluate and self._is_other_module:
            rank_zero_warn(f"The average {self.name!r} is that of another module, so this one runs as it is.")
        elif self.evaluate:
            averages.append(self.weight_average)
        swaps.set_active([*averages, *swaps.suspended])  # An `averaged()` around the run goes on top.

    def _end_pass(self, trainer: Trainer, pl_module: Module) -> None:
        swaps = SwapStack.of(pl_module)
        if not swaps.is_pinned:
            swaps.set_active([])

    on_validation_start = on_test_start = on_predict_start = _begin_pass
    on_validation_end = on_test_end = on_predict_end = _end_pass

    # Checkpoints

    def _while_saving(self) -> AbstractContextManager[None]:
        return self.weight_average.live_weights()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._is_other_module else self.weight_average.state_dict()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        self._is_other_module = False
        for average in self.weight_averages:
            average.attach(pl_module, trainer.strategy)
        self.reset()  # It belongs to the weights that have just been replaced.
        if self.state_key not in checkpoint.get("callbacks", {}):
            rank_zero_warn(f"The checkpoint holds no average {self.name!r}, so its weights stand in for one.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.weight_average.load_state_dict(state_dict)


class StepAveraging(Averaging):
    """Follows the optimizer steps of each sub-network, and goes on from one fit to the next. Fabric drives it too."""

    def __init__(self, name: str, modules: Any, device: Any, evaluate: bool, average_buffers: bool) -> None:
        require_flags(evaluate=evaluate, average_buffers=average_buffers)
        if not isinstance(name, str) or not name:
            raise ConfigurationError(f"name={name!r} is not valid. Give a word, such as 'slow'.")
        chosen: Any = [modules] if isinstance(modules, str | nn.Module) else modules
        is_list = isinstance(chosen, list | tuple) and all(isinstance(layer, str | nn.Module) for layer in chosen)
        if modules is not None and not (is_list and chosen):
            raise ConfigurationError(
                f"modules={modules!r} is not valid. Give a list of names, such as ['generator'], or None for all."
            )
        super().__init__(name, chosen, device, evaluate, average_buffers)
        #: The average predates this run, and no checkpoint has replaced it.
        self._is_from_earlier_run = False

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._is_from_earlier_run = self.weight_average.module is not None
        super().setup(trainer, pl_module, stage)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        self._is_from_earlier_run = False
        super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._is_from_earlier_run and trainer.ckpt_path is not None:  # `restore` has left the callbacks out.
            self.reset()
        super().on_fit_start(trainer, pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        for average in self.weight_averages:
            average.start(trainer.optimizers)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        self.weight_average.require_live_weights()
        for average in self.weight_averages:
            average.track_new_parameters([optimizer])

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not any(self.steps.values()):
            rank_zero_warn(
                f"The average {self.name!r} saw no optimizer step on its weights. Check `modules`, and under manual "
                "optimization step what self.optimizers() returns."
            )


def require_flags(**settings: Any) -> None:
    for setting, value in settings.items():
        if not isinstance(value, bool):
            raise ConfigurationError(f"{setting}={value!r} is not valid. Give True or False.")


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
