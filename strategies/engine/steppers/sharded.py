"""For ZeRO and full sharding: the user's own optimizer steps only this rank's tensors."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.common import names
from fulmen.strategies.common.errors import rank_zero_info
from fulmen.strategies.common.memory import size_text, state_copies
from fulmen.strategies.common.optimizers import Behaviour, Method, is_elementwise, parameters_of
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.common.user_code import accepts, is_user_code
from fulmen.strategies.engine import optimizer_checks
from fulmen.strategies.engine.masters import MasterWeights
from fulmen.strategies.engine.options import ShardingOptions
from fulmen.strategies.engine.placements.base import Placement
from fulmen.strategies.engine.reducers.sharded import ShardedReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.scaler import LossScaler
from fulmen.strategies.engine.shards import share_owned
from fulmen.strategies.engine.steppers.base import Stepper
from fulmen.strategies.engine.steppers.local_tensors import STEP, LocalTensors
from fulmen.strategies.engine.steppers.methods import OwnMethods, call_inside, with_inner_optimizers
from fulmen.strategies.engine.steppers.trial import find_behaviour
from fulmen.strategies.engine.steppers.whole_state import complete_state, drop_state_of_others, with_complete_state

#: For this many steps of each optimizer, the ranks compare its settings.
_CHECKED_STEPS = 3


class ShardedStepper(Stepper):
    def __init__(
        self,
        run: RunState,
        options: ShardingOptions,
        placement: Placement,
        reducer: ShardedReducer,
        masters: MasterWeights,
    ) -> None:
        super().__init__(run)
        self._group = run.mesh.data
        self._layout = run.layout
        self._options = options
        self._placement = placement
        self._reducer = reducer
        self._masters = masters
        self._tensors = LocalTensors(run, options, placement, reducer, masters)
        self._steps_taken = 0
        #: By the optimizer's id.
        self._last_writers: dict[int, Method] = {}

    # Setting up

    def check_optimizers(self) -> None:
        super().check_optimizers()
        optimizer_checks.refuse_sparse_optimizers(self.run.optimizers)
        if self._group.size > 1 and not self._options.keeps_whole_gradients:
            optimizer_checks.refuse_local_clipping(self.run.module)
        self.run.behaviours, self.run.state_owners = {}, {}
        for optimizer in self.run.optimizers:
            behaviour = self.run.behaviours[id(optimizer)] = self._find_behaviour(optimizer)
            if behaviour.needs_whole_model and self._group.size > 1:
                rank_zero_warn(
                    f"{type(optimizer).__name__} {behaviour.needs_whole_model}, so every rank keeps its whole state "
                    "and steps all its tensors, and the step takes as much memory as under strategy='ddp'. To save "
                    "memory, use an optimizer that treats each tensor alone."
                )

    def _find_behaviour(self, optimizer: Optimizer) -> Behaviour:
        if not is_user_code(type(optimizer)):
            return find_behaviour(optimizer, self.run.device)
        if self._group.size == 1:
            return Behaviour("runs on one process")
        return self._group.broadcast(find_behaviour(optimizer, self.run.device), 0, "the start of the run")

    def make_scaler(self) -> LossScaler | None:
        if self._options.master_weights and self.run.precision.name == "16-true":
            return LossScaler(unscales=False)  # the scale is taken out of the masters' float32 gradients
        return super().make_scaler()

    def setup_optimizers(self) -> None:
        stepped_everywhere = {
            parameter
            for optimizer in filter(self._tensors.steps_whole_model, self.run.optimizers)
            for parameter in parameters_of(optimizer)
            if parameter in self.run.state_owners
        }
        self._masters.keep(
            lambda weight: self._layout.is_owned_here(weight) or weight in stepped_everywhere, self.run.device
        )
        if self._options.cpu_offload:
            self._report_offload()
        for optimizer in self.run.optimizers:
            split = list(filter(self._layout.is_split, parameters_of(optimizer)))
            if split:
                self._tensors.keep_local_state(optimizer, split)
            if self._tensors.steps_whole_model(optimizer):
                self._tensors.match_masters(optimizer)
            if self._may_differ_by_rank(optimizer):
                self._share_generators(optimizer)
            self._intercept_methods(optimizer)

    def _intercept_methods(self, optimizer: Optimizer) -> None:
        is_whole, inner_optimizers = self._tensors.steps_whole_model(optimizer), with_inner_optimizers(optimizer)
        if self.run.manual and (inner_optimizers or is_whole):
            self._intercept(optimizer, "step", partial(self._bare_step, optimizer))
        elif self.run.manual:
            bare_step = ExitStack()
            begin = partial(self._begin_bare_step, optimizer, bare_step)
            self.run.hook_optimizer_step(optimizer, before=begin, after=bare_step.close)
        for index, name in self._tensors.behaviour(optimizer).writers:
            self._intercept(inner_optimizers[index], name, partial(self._call_writer, optimizer, (index, name)))
        for inner in inner_optimizers if is_whole else ():
            methods = OwnMethods(type(inner))
            for name in methods.reaching_weights():
                if methods.names_used(name) & {"grad", "step"}:  # such as the two halves of SAM's step
                    self._intercept(inner, name, partial(self._bare_step, optimizer))
                elif self._masters and not methods.is_generator(name):
                    self._intercept(inner, name, partial(call_inside, partial(self._on_masters, optimizer)))

    def _report_offload(self) -> None:
        on_host = 0
        for optimizer in self.run.optimizers:
            for group in optimizer.param_groups:
                trained = [parameter for parameter in group["params"] if parameter.requires_grad]
                stepped = [self._tensors.stepped_tensor(optimizer, parameter) for parameter in trained]
                nbytes = sum(tensor.nbytes for tensor in stepped if tensor is not None)
                on_host += nbytes * (2 + state_copies(optimizer, group))  # with the weights and their gradients
                if self.run.device.type != "cpu":  # and the pinned buffers in which whole weights travel
                    on_host += sum(weight.nbytes for weight in trained if weight in self._masters)
        whole = sum(tensor.nbytes for tensor in self._placement.replicated_tensors())
        remark = " The model computes on the CPU, so this saves nothing." if self.run.device.type == "cpu" else ""
        rank_zero_info(
            f"Offload: expect {size_text(on_host)} of host memory on this rank, no disk, and {size_text(whole)} of "
            f"whole weights on {self.run.device}. Gradient buckets, running blocks and activations come on top.{remark}"
        )

    def close(self, failed: bool) -> None:
        for optimizer in () if failed else self.run.optimizers:
            behaviour = self._tensors.behaviour(optimizer)
            if behaviour.writers or not behaviour.has_plain_state:  # from now on, its methods are on their own
                complete_state(optimizer, self.run.state_owners, self._group)
                self.run.behaviours[id(optimizer)] = Behaviour("has finished its run")
        self._tensors.close()
        if not self._options.master_weights:  # otherwise the placement puts them back into the module
            self._masters.clear()

    # The step

    def step(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        self._call_step(optimizer, partial(self._stepping, optimizer), optimizer.step, (), dict(options))

    def updated_parameters(self, optimizer: Optimizer) -> list[Tensor]:
        return self._tensors.updated.get(id(optimizer), [])

    def _call_step(
        self, optimizer: Optimizer, context: Any, step: Callable[..., Any], args: Any, options: dict[str, Any]
    ) -> Any:
        if self._tensors.steps_whole_model(optimizer) and (args or accepts(step, 0, *options)):
            return call_inside(context, step, *args, **options)
        closure = options.pop("closure", None)
        if args and callable(args[0]):
            closure, args = args[0], (None, *args[1:])
        if closure is None:
            return call_inside(context, step, *args, **options)
        with torch.enable_grad():  # first, while the optimizer has all its parameters
            loss = closure()
        call_inside(context, step, *args, **options)
        return loss

    def _call_writer(
        self, optimizer: Optimizer, method: Method, call: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        is_repeated = self._last_writers.get(id(optimizer)) == method
        if is_repeated and method in self._tensors.behaviour(optimizer).repeatable:  # many call it at every batch
            return call(*args, **options)
        self._last_writers[id(optimizer)] = method
        with self._on_local_tensors(optimizer, f"{type(optimizer).__name__}.{method[1]}(), which every rank must call"):
            return call(*args, **options)

    def _bare_step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return self._call_step(optimizer, partial(self._stepping, optimizer, flushes=True), step, args, options)

    def _begin_bare_step(self, optimizer: Optimizer, stack: ExitStack) -> None:
        if not self._is_inside:
            stack.enter_context(self._stepping(optimizer, flushes=True))

    @contextmanager
    def _stepping(self, optimizer: Optimizer, flushes: bool = False) -> Iterator[None]:
        """Inside, `optimizer.step()` updates this rank's tensors. Afterwards every rank has its new weights."""
        if flushes and self.run.manual:
            self._reducer.flush()
        with self._on_local_tensors(optimizer, STEP):
            yield
        self._steps_taken += 1
        if self._steps_taken <= _CHECKED_STEPS * len(self.run.optimizers):
            optimizer_checks.compare_settings(optimizer, self._group)

    @contextmanager
    def _on_local_tensors(
        self, optimizer: Optimizer, tag: str, fill: Callable[[Tensor], Tensor] | None = None
    ) -> Iterator[None]:
        is_whole = self._tensors.steps_whole_model(optimizer)
        with self._tensors.given_to(optimizer, tag, fill), self._same_draws() if is_whole else self._inside():
            yield

    @contextmanager
    def _on_masters(self, optimizer: Optimizer) -> Iterator[None]:
        with self._tensors.masters_given_to(optimizer), self._inside():
            yield

    # Checkpoints

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._tensors.steps_whole_model(optimizer):
            return super().optimizer_state(optimizer)
        if is_user_code(type(optimizer)):
            optimizer_checks.warn_of_unshared_state(optimizer, self._group)
            drop_state_of_others(optimizer, self.run.state_owners, self._group.rank)  # a `reset` may have made some
            if not self._tensors.behaviour(optimizer).has_plain_state:
                return self._state_in_own_layout(optimizer)
        saved = super().optimizer_state(optimizer)
        parameter_names = names.parameter_names(self.run.module, optimizer)
        split = {}
        if is_elementwise(optimizer):
            for name, parameter in zip(parameter_names, parameters_of(optimizer), strict=True):
                partition = self._layout.optimizer_partition(parameter)
                if partition.is_split and parameter in optimizer.state:
                    as_shard = partial(partition.as_shard, shape=parameter.shape)
                    split[name] = map_leaves(optimizer.state[parameter], Tensor, as_shard)
        owned = {name: state for name, state in saved["state"].items() if name not in split}
        merged = share_owned(owned, self.run.mesh.world) | split
        return {**saved, "state": {name: merged[name] for name in parameter_names if name in merged} | merged}

    def _state_in_own_layout(self, optimizer: Optimizer) -> dict[str, Any]:
        """Only the optimizer knows its layout, so it gets all the state, on the host."""
        with with_complete_state(optimizer, self.run.state_owners, self._group):
            return super().optimizer_state(optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        self._last_writers.pop(id(optimizer), None)
        behaviour = self._tensors.behaviour(optimizer)
        if behaviour.needs_whole_model:
            with self._on_local_tensors(optimizer, "loading an optimizer's state"):
                super().load_optimizer_state(optimizer, saved)
        elif behaviour.has_plain_state:
            self._load_plain_state(optimizer, saved)
        else:
            with (
                with_complete_state(optimizer, self.run.state_owners, self._group),
                self._on_local_tensors(optimizer, "loading an optimizer's state", self._placeholder),
            ):
                super().load_optimizer_state(optimizer, saved)

    def _placeholder(self, parameter: Tensor) -> Tensor:
        """For another rank's parameter. The state that is loaded for it stays on the host, until it is dropped."""
        if self.run.state_owners.get(parameter, self._group.rank) == self._group.rank:
            return parameter
        return torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu")

    def _load_plain_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        keys = names.parameter_keys(saved)
        parameters = dict(zip(keys, parameters_of(optimizer), strict=True))
        # A layer that was trained and then frozen has state, so it needs an owner.
        with_state = {parameters[key] for key in saved["state"] if key in parameters}
        self._reducer.assign_owners(
            [
                position
                for position, parameter in enumerate(self.run.optimized_parameters())
                if parameter in with_state and self._reducer.needs_owner(parameter)
            ]
        )
        local_keys = {key for key in keys if self._tensors.stepped_tensor(optimizer, parameters[key]) is not None}
        groups = [
            {**group, "params": [key for key in group["params"] if key in local_keys]}
            for group in saved["param_groups"]
        ]
        states = {
            key: names.clone_state(self._tensors.local_state(optimizer, parameters[key], whole_state))
            for key, whole_state in saved["state"].items()
            if key in local_keys
        }
        states |= names.clone_state({key: value for key, value in saved["state"].items() if key not in parameters})
        stepped = {parameter: self._tensors.stepped_tensor(optimizer, parameter) for parameter in parameters.values()}
        with self._tensors.swapped(optimizer, stepped), self._inside():
            optimizer.load_state_dict({**saved, "state": states, "param_groups": groups})
