"""What all weight averages share: holding each rank's share, swapping it in, and its place in a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.callbacks.averages.selection import Selection, TensorSelection, select
from fulmen.callbacks.averages.swap import Swap, Swaps
from fulmen.callbacks.base import Callback
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine.shards import Slicing

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class _Pairs(NamedTuple):
    """What an update of one sub-network works on."""

    averages: list[Tensor]
    parameters: list[Tensor]
    #: The parameters are plain and undivided, so an update need not ask the strategy for this rank's parts.
    are_whole: bool


class Averaging(Callback):
    """An average of a module's weights. A subclass says when it moves, and how.

    Its state has plain names as keys, and nothing that depends on the strategy:

    - "name": what `averaged_state_dict` knows it by.
    - "parameters": the average of each parameter that has been trainable, in at least float32.
    - "buffers": the buffers that go with them.
    - "aliases": for each further name of a tied tensor, the name under which it is kept.
    - "steps" and "counts": for each sub-network, its optimizer steps and the updates of its average.
    """

    def __init__(self, name: str, modules: Selection | None, device: Any, evaluate: bool, buffers: bool) -> None:
        self.name, self.modules, self.evaluate, self.average_buffers = name, modules, evaluate, buffers
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ConfigurationError(
                f"device={device!r} is not valid. Give 'cpu', or None to keep the average beside the weights."
            ) from error
        self._detach()
        self._forget()

    def _detach(self) -> None:
        """Let go of the module and its tensors. The average stays."""
        self._module: Module | None = None
        self._strategy = Strategy()
        self._layout = TensorSelection()
        #: The run evaluates another module than the one that was averaged.
        self._has_guest = False
        #: By sub-network.
        self._pairs: dict[str, _Pairs] = {}
        #: The parameters that have no average, by name.
        self._waiting: dict[str, Tensor] = {}
        #: How many parameters each optimizer had at its last step, by its id.
        self._optimizer_sizes: dict[int, int] = {}

    def _forget(self) -> None:
        """Drop the average. The module stays."""
        #: For each sub-network, how often it was stepped and how often its average was updated. The whole module is "".
        self.steps: dict[str, int] = {}
        self.counts: dict[str, int] = {}
        #: This rank's share of each parameter's average, and the shape of the whole.
        self._averages: dict[str, Tensor] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._buffers: dict[str, Tensor] = {}
        self._aliases: dict[str, str] = {}
        #: How `_averages` are divided, and among whom.
        self._slicing, self._group = Slicing(), self._strategy.group
        #: Updates whose buffers are still to follow.
        self._due: list[tuple[str, Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        twin = object.__new__(type(self))  # a copy must not drag the module and the processes along
        vars(twin).update(vars(self), _averages=self._unswapped_averages())
        twin._detach()
        return {**vars(twin), "_group": twin._strategy.group}

    def _unswapped_averages(self) -> dict[str, Tensor]:
        if self._module is None or self not in Swaps.of(self._module).owners:
            return self._averages
        with self._holding([]):  # a swapped average is in the module, and its own tensors hold the live weights
            return map_leaves(self._averages, Tensor, Tensor.clone)

    # Updating

    def _blend(self, averages: list[Tensor], weights: list[Tensor], amount: Any, /) -> None:
        """Move `averages` towards `weights`, in place. `amount` is whatever the subclass gave to `_update`."""
        raise NotImplementedError

    @torch.no_grad()
    def _update(self, network: str, amount: Any) -> None:
        averages, parameters, are_whole = self._pairs[network]
        weights = parameters if are_whole else self._strategy.local_parts(parameters)
        if averages:
            self._blend(averages, weights, amount)
        if self._layout.buffers[network]:
            self._due.append((network, amount))

    def _update_buffers(self) -> None:
        """This waits for the end of the batch, when all ranks have the same buffers."""
        due, self._due = self._due, []
        for network, amount in due:
            averages, values = [], []
            for name, live in self._layout.live_buffers(network):
                kept = self._buffers.get(name)
                if kept is None or (kept.shape, kept.dtype) != (live.shape, _wide(live)):
                    self._buffers[name] = self._copy(live)
                elif self.average_buffers and live.is_floating_point():
                    averages.append(kept)
                    values.append(live)
                else:
                    kept.copy_(live)
            if averages:
                self._blend(averages, values, amount)

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device or tensor.device, _wide(tensor), copy=True)

    def _admit(self, *optimizers: Optimizer) -> None:
        """Start an average for each parameter that these optimizers can now move for the first time."""
        for optimizer in optimizers:
            size = sum(len(group["params"]) for group in optimizer.param_groups)
            if self._optimizer_sizes.setdefault(id(optimizer), size) != size:  # perhaps a new layer
                self._optimizer_sizes[id(optimizer)] = size
                self._bind()
        new = {name: each for name, each in self._waiting.items() if each.requires_grad}
        if new:
            trained = {each for optimizer in optimizers for each in parameters_of(optimizer)}
            new = {name: each for name, each in new.items() if each in trained and not nn.parameter.is_lazy(each)}
        if new:
            for name, part in zip(new, self._strategy.local_parts(list(new.values())), strict=True):
                self._averages[name], self._shapes[name] = self._copy(part), tuple(new[name].shape)
            self._bind()

    def _start(self, trainer: Trainer) -> None:
        """Whatever has no average yet starts from its present value."""
        self._admit(*trainer.optimizers)
        for network in self._layout.buffers:
            for name, live in self._layout.live_buffers(network):
                if name not in self._buffers:
                    self._buffers[name] = self._copy(live)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._optimizer_sizes = {}
        self._bind()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        if Swaps.of(pl_module).owners:
            raise ConfigurationError("This optimizer step would train the average. Step outside `averaged()`.")

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._update_buffers()

    # Finding the module's tensors

    def _adopt(self, module: Module, strategy: Strategy) -> None:
        """From now on this is the average of `module`. That of another module is dropped."""
        is_other = self._module not in (None, module)
        self._module, self._strategy, self._has_guest = module, strategy, False
        if is_other:
            self._forget()

    def _attach(self, trainer: Trainer, pl_module: Module) -> None:
        if self._module not in (None, pl_module) and trainer.state.fn != "fit" and self._averages:
            self._has_guest = True  # evaluating another module must not cost the average
        else:
            self._adopt(pl_module, trainer.strategy)

    def _follow(self, module: Any, strategy: Strategy) -> None:
        """Under Fabric, whenever the strategy has placed the module or given it back."""
        self._adopt(module, strategy)
        self._bind()

    @torch.inference_mode(False)
    def _bind(self) -> None:
        """Look the tensors up by name, for a strategy may replace them, and give the averages their layout."""
        assert self._module is not None
        self._strategy.local_parts([])  # a block that is gathered shows stand-ins for its parameters
        layout = self._layout = TensorSelection(self._module, self.modules)
        self._check_fit(layout, getattr(self._module, "strict_loading", True))
        self._aliases = layout.aliases
        self._redivide()
        self._waiting = {}
        self._pairs = {}
        for network, named in layout.parameters.items():
            self._waiting |= {name: each for name, each in named.items() if name not in self._averages}
            own = {name: each for name, each in named.items() if name in self._averages}
            parameters = list(own.values())
            parts = self._strategy.local_parts(parameters)
            for name, part in zip(own, parts, strict=True):
                held = self._strategy.hold(self._averages[name])
                self._averages[name] = held.to(self.device or part.device, _wide(part))
            are_whole = self._slicing.parts == 1 and all(map(_is_same, parts, parameters))
            self._pairs[network] = _Pairs([self._averages[name] for name in own], parameters, are_whole)
            for name, live in layout.live_buffers(network):
                if name in self._buffers:
                    self._buffers[name] = self._buffers[name].to(self.device or live.device)
            self.steps.setdefault(network, 0)
            self.counts.setdefault(network, 0)

    def _check_fit(self, layout: TensorSelection, strict: bool) -> None:
        present = {name: each for named in layout.parameters.values() for name, each in named.items()}
        strays = [name for name, shape in self._shapes.items() if name not in present or present[name].shape != shape]
        if strict and (strays or self.counts.keys() - layout.parameters.keys()):
            raise ConfigurationError(
                f"The average {self.name!r} was made for the sub-networks {list(self.counts)} ('' is the whole module)"
                f"{f', with parameters such as {strays[0]!r}' if strays else ''}, and does not fit "
                f"{list(layout.parameters)} of this module. Use the same layers and `modules`, or another `name`."
            )
        for name in strays:
            del self._averages[name], self._shapes[name]

    def _redivide(self) -> None:
        """After a change of strategy. Only one tensor is whole at a time."""
        old, new = self._slicing, self._strategy.slicing
        if old != new and old.parts > self._group.size and self._averages:
            raise ConfigurationError("This copy of a sharded average holds one share. Pass it on in a checkpoint.")
        for name, part in self._averages.items() if old != new else ():
            whole = part
            if old.parts > 1 and part.dim():
                whole = part.new_empty(self._shapes[name])
                old.part_of(whole).copy_(part)
                for rank in range(old.parts):
                    self._group.broadcast_tensors(filter(Tensor.numel, [old.part_of(whole, rank)]), rank)
            self._averages[name] = new.part_of(whole).clone()
        self._slicing, self._group = new, self._strategy.group

    # The start and the end of a run

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if sum(isinstance(each, Averaging) and each.name == self.name for each in trainer.callbacks) > 1:
            raise ConfigurationError(f"Several averages are called {self.name!r}. Give each EMA its own `name`.")
        swaps = Swaps.of(pl_module)
        if swaps.owners and stage == "fit":
            raise ConfigurationError("fit inside `averaged()` would train the average. Call it outside.")
        swaps.around_run += swaps.owners  # they wait outside while the strategy converts and shards the module
        swaps.show([])
        self._attach(trainer, pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._bind()
        if trainer.limit_val_batches:
            self._refuse_rivals(trainer, pl_module)

    def _refuse_rivals(self, trainer: Trainer, pl_module: Module) -> None:
        def covered(average: Averaging) -> set[Tensor]:
            return {each for network in select(pl_module, average.modules).values() for each in network.parameters()}

        for other in trainer.callbacks if self.evaluate else ():
            if isinstance(other, Averaging) and other is not self and other.evaluate and covered(self) & covered(other):
                raise ConfigurationError(
                    f"The averages {self.name!r} and {other.name!r} cover the same weights, and evaluation can use "
                    "only one. Give the other evaluate=False, and reach it with its `averaged()`."
                )

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        swaps = Swaps.of(pl_module)
        if not self._has_guest and self not in swaps.owners:
            self._bind()  # the average follows the module off the device
        if swaps.around_run:
            owners, swaps.around_run = swaps.around_run, []
            swaps.show(owners)

    # Swapping

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the module holds the averaged weights. If the average is sharded, enter it on every rank."""
        if self._module is None:
            raise ConfigurationError(
                f"The average {self.name!r} has no module yet. Pass it to a Trainer's callbacks, and run that first."
            )
        return self._holding(None)

    @contextmanager
    def _holding(self, owners: list[Averaging] | None) -> Iterator[None]:
        """The module holds the averages of `owners`, or, for None, this one on top of what it holds now."""
        assert self._module is not None
        swaps = Swaps.of(self._module)
        before, failed = swaps.owners, True
        try:
            swaps.show([*before, self] if owners is None else owners)
            yield
            failed = False
        finally:
            swaps.show(before, failed)

    def _put(self, swap: Swap) -> None:
        self._bind()
        self._update_buffers()
        parameters = [each for pairs in self._pairs.values() for each in pairs.parameters]
        swap.put_parameters(parameters, [each for pairs in self._pairs.values() for each in pairs.averages])
        for places in self._layout.buffers.values():
            for name, layer, attribute in places:
                if name in self._buffers:
                    swap.put_buffer(layer, attribute, self._buffers[name])

    def _begin_pass(self, trainer: Trainer, pl_module: Module) -> None:
        self._refuse_rivals(trainer, pl_module)
        if self.evaluate and self._has_guest:
            rank_zero_warn(f"The average {self.name!r} is that of another module, so this one runs as it is.")
        swaps = Swaps.of(pl_module)
        own = [self] if self.evaluate and not self._has_guest else []
        swaps.show([*swaps.owners, *own, *swaps.around_run])  # an `averaged()` around the run has the last word

    def _end_pass(self, trainer: Trainer, pl_module: Module) -> None:
        Swaps.of(pl_module).show([])

    on_validation_start = on_test_start = on_predict_start = _begin_pass
    on_validation_end = on_test_end = on_predict_end = _end_pass

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        swaps = Swaps.of(pl_module)
        swaps.show([])
        swaps.around_run = []

    # Checkpoints

    def _while_saving(self) -> AbstractContextManager[None]:
        return nullcontext() if self._module is None else self._holding([])

    def state_dict(self) -> dict[str, Any]:
        if self._has_guest:
            return {}
        averages = self._unswapped_averages()
        self._update_buffers()
        return {
            "name": self.name,
            "parameters": {name: self._slicing.as_shard(part, self._shapes[name]) for name, part in averages.items()},
            "buffers": dict(self._buffers),
            "aliases": dict(self._aliases),
            "steps": dict(self.steps),
            "counts": dict(self.counts),
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        self._adopt(pl_module, trainer.strategy)
        self._forget()  # it belongs to the weights that have just been replaced
        if self.state_key not in checkpoint.get("callbacks", {}):
            rank_zero_warn(f"The checkpoint holds no average {self.name!r}, so its weights stand in for one.")

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._while_saving():
            self._forget()
            self._slicing = self._strategy.slicing
            for name, whole in state_dict["parameters"].items():
                self._averages[name] = self._strategy.hold(self._copy(self._slicing.part_of(whole)))
                self._shapes[name] = tuple(whole.shape)
            self._buffers = {name: self._copy(each) for name, each in state_dict["buffers"].items()}
            self._aliases = dict(state_dict["aliases"])
            self.steps, self.counts = dict(state_dict["steps"]), dict(state_dict["counts"])
            if self._module is not None:
                self._bind()


def _wide(tensor: Tensor) -> torch.dtype:
    """The type of the tensor's average. In 16 bits, a small update would be rounded away."""
    is_fractional = tensor.is_floating_point() or tensor.is_complex()
    return torch.promote_types(tensor.dtype, torch.float32) if is_fractional else tensor.dtype


def _is_same(part: Tensor, parameter: Tensor) -> bool:
    return type(part) is Tensor and part.shape == parameter.shape and part.data_ptr() == parameter.data_ptr()
