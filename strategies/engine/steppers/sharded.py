"""For ZeRO and full sharding: the user's own optimizer steps only this rank's tensors.

| The parameter is | and the optimizer       | This rank steps                                  |
|------------------|-------------------------|--------------------------------------------------|
| whole            | any                     | the weight or its master, if it is the owner     |
| split            | treats elements alone   | its shard                                        |
| split            | needs whole tensors     | a gathered copy, if it is the owner              |
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.common import names
from fulmen.strategies.common.errors import rank_zero_info
from fulmen.strategies.common.memory import size_text, state_copies
from fulmen.strategies.common.optimizers import is_elementwise, parameters_of, states_of, swapped_parameters
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine import optimizer_checks
from fulmen.strategies.engine.masters import MasterWeights
from fulmen.strategies.engine.options import ShardingOptions
from fulmen.strategies.engine.placements.base import Placement
from fulmen.strategies.engine.reducers.sharded import ShardedReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.scaler import LossScaler
from fulmen.strategies.engine.shards import local_tensor, share_owned, whole_tensor
from fulmen.strategies.engine.steppers.base import Stepper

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
        #: For split parameters that are stepped whole: the tensor that holds the weight during the step.
        self._gathered_copies: dict[Tensor, Tensor] = {}
        self._updated: list[Tensor] = []
        self._steps_taken = 0
        self._is_stepping = False
        reducer.on_owner_assigned = self._on_owner_assigned

    # Setting up

    def check_optimizers(self) -> None:
        optimizer_checks.refuse_sparse_optimizers(self.run.optimizers)
        if self._group.size > 1:
            optimizer_checks.refuse_whole_model_optimizers(self.run.optimizers)
            if not self._options.keeps_whole_gradients:
                optimizer_checks.refuse_local_clipping(self.run.module)

    def make_scaler(self) -> LossScaler | None:
        if self._options.master_weights and self.run.precision.name == "16-true":
            return LossScaler(unscales=False)  # the scale is taken out of the masters' float32 gradients
        return super().make_scaler()

    def setup_optimizers(self) -> None:
        self._masters.keep_owned(self._layout, self.run.device)
        if self._options.cpu_offload:
            self._report_offload()
        for optimizer in self.run.optimizers:
            for parameter in list(states_of(optimizer)):
                if self._layout.is_split(parameter):
                    self._keep_local_state(optimizer, parameter)
            if self.run.manual:
                bare_step = ExitStack()
                begin = partial(self._begin_bare_step, optimizer, bare_step)
                self.run.hook_optimizer_step(optimizer, before=begin, after=bare_step.close)

    def _on_owner_assigned(self, parameter: Tensor) -> None:
        if self._layout.is_owned_here(parameter):
            self._masters.add(parameter)
        for optimizer in self.run.optimizers:
            self._keep_local_state(optimizer, parameter)

    def _keep_local_state(self, optimizer: Optimizer, parameter: Tensor) -> None:
        """Some optimizers, such as Adagrad, make their whole state before the first step."""
        states = states_of(optimizer)
        stepped = self._stepped_tensor(optimizer, parameter)
        if stepped is None:
            states.pop(parameter, None)
        elif parameter in states:
            state = states[parameter] = self._local_state(optimizer, parameter, states[parameter])
            for key, value in state.items():
                if isinstance(value, Tensor) and value.dtype == parameter.dtype and key != "step":
                    state[key] = value.to(stepped.device, stepped.dtype)

    def _report_offload(self) -> None:
        on_host = 0
        for optimizer in self.run.optimizers:
            for group in optimizer.param_groups:
                trained = [parameter for parameter in group["params"] if parameter.requires_grad]
                stepped = [self._stepped_tensor(optimizer, parameter) for parameter in trained]
                nbytes = sum(tensor.nbytes for tensor in stepped if tensor is not None)
                on_host += nbytes * (2 + state_copies(optimizer, group))  # with the weights and their gradients
        whole = sum(tensor.nbytes for tensor in self._placement.replicated_tensors())
        remark = " The model computes on the CPU, so this saves nothing." if self.run.device.type == "cpu" else ""
        rank_zero_info(
            f"Offload: expect {size_text(on_host)} of host memory on this rank, no disk, and {size_text(whole)} of "
            f"whole weights on {self.run.device}. Gradient buckets, running blocks and activations come on top.{remark}"
        )

    def close(self) -> None:
        self._updated = []
        self._gathered_copies = {}
        if not self._options.master_weights:  # otherwise the placement puts them back into the module
            self._masters.clear()

    # What this rank steps

    def _stepped_tensor(self, optimizer: Optimizer, parameter: Tensor) -> Tensor | None:
        """What the optimizer gets in place of `parameter`, if anything. See the table at the top."""
        layout = self._layout
        if not layout.is_split(parameter):
            return self._masters.get(parameter, parameter) if layout.is_owned_here(parameter) else None
        if is_elementwise(optimizer):
            return self._placement.local_weight(parameter)
        if parameter not in self._gathered_copies:
            layout.assign_owner([parameter])
            self._gathered_copies[parameter] = self._placement.local_weight(parameter).new_empty(0)
        return self._gathered_copies[parameter] if layout.is_owned_here(parameter) else None

    def _local_state(self, optimizer: Optimizer, parameter: Tensor, whole_state: dict[str, Any]) -> dict[str, Any]:
        """The part of a parameter's optimizer state that belongs to `_stepped_tensor`."""
        partition = self._layout.partition(parameter)
        if not (partition.is_split and is_elementwise(optimizer)):
            return whole_state
        return map_leaves(whole_state, Tensor, lambda value: partition.local(value).clone())

    def _with_local_tensors(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        stepped = {parameter: self._stepped_tensor(optimizer, parameter) for parameter in parameters_of(optimizer)}
        return swapped_parameters(optimizer, stepped)

    # The step

    def step(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        options = dict(options)
        if (closure := options.pop("closure", None)) is not None:  # first, while the optimizer has all its parameters
            with torch.enable_grad():
                closure()
        with self._stepping(optimizer):
            optimizer.step(**options)

    def updated_parameters(self, optimizer: Optimizer) -> list[Tensor]:
        return self._updated

    def _begin_bare_step(self, optimizer: Optimizer, stack: ExitStack) -> None:
        if not self._is_stepping:
            self._reducer.flush()
            stack.enter_context(self._stepping(optimizer))

    @contextmanager
    def _stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """Inside, `optimizer.step()` updates this rank's tensors. Afterwards every rank has its new weights."""
        self._placement.sync_split_tensors()
        parameters = parameters_of(optimizer)
        split = [weight for weight in parameters if self._layout.is_split(weight) and weight.grad is not None]
        for_split = self._grads_on_local_shards if is_elementwise(optimizer) else self._gathered_at_owner
        with for_split(optimizer, split):
            self._is_stepping = True
            try:
                with self._masters.stepping(parameters, self.run.gradient_scale), self._with_local_tensors(optimizer):
                    yield
            finally:
                self._is_stepping = False
            self._steps_taken += 1
            if self._steps_taken <= _CHECKED_STEPS * len(self.run.optimizers):
                optimizer_checks.compare_settings(optimizer, self._group)
            self._updated = self._broadcast_owned_weights(parameters) + split
        self._placement.mark_written(split)

    def _broadcast_owned_weights(self, parameters: list[Tensor]) -> list[Tensor]:
        """Returns the parameters that an owner has updated."""
        bucket_of = self._reducer.bucket_of
        owned = {position: parameter for position, parameter in enumerate(parameters) if parameter in bucket_of}
        with_grad = [position for position, parameter in owned.items() if parameter.grad is not None]
        updated = set().union(*self._group.gather(with_grad, "an optimizer step"))
        for parameter in owned.values():
            bucket_of[parameter].reduced.discard(parameter)
        buckets = dict.fromkeys(bucket_of[parameter] for parameter in owned.values())
        works = [bucket.broadcast_weights() for bucket in buckets]
        for work in works:
            work.wait()
        return [parameters[position] for position in sorted(updated)]

    @contextmanager
    def _grads_on_local_shards(self, optimizer: Optimizer, parameters: list[Tensor]) -> Iterator[None]:
        """The shards are plain tensors, because DTensor's dispatch would cost more than the arithmetic."""
        for parameter in parameters:
            self._placement.local_weight(parameter).grad = local_tensor(parameter.grad)
        yield
        for parameter in parameters:
            self._placement.local_weight(parameter).grad = None

    @contextmanager
    def _gathered_at_owner(self, optimizer: Optimizer, parameters: list[Tensor]) -> Iterator[None]:
        for parameter in parameters:
            weight, gradient = whole_tensor(parameter), whole_tensor(parameter.grad)
            if (copy := self._stepped_tensor(optimizer, parameter)) is not None:
                copy.data = weight
                copy.grad = gradient
        yield
        for parameter in parameters:
            copy, shard = self._gathered_copies[parameter], self._placement.local_weight(parameter)
            weight = copy.data if self._layout.is_owned_here(parameter) else shard.new_empty(parameter.shape)
            owner = self._layout.owner(parameter)
            assert owner is not None
            self._group.broadcast_tensors([weight], owner)
            shard.copy_(self._layout.partition(parameter).local(weight))
            copy.grad = None
            copy.data = shard.new_empty(0)

    # Checkpoints

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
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
        return {**saved, "state": {name: merged[name] for name in parameter_names if name in merged}}

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        keys = [key for group in saved["param_groups"] for key in group["params"]]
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
        local_keys = {key for key in keys if self._stepped_tensor(optimizer, parameters[key]) is not None}
        groups = [
            {**group, "params": [key for key in group["params"] if key in local_keys]}
            for group in saved["param_groups"]
        ]
        states = {
            key: names.clone_state(self._local_state(optimizer, parameters[key], whole_state))
            for key, whole_state in saved["state"].items()
            if key in local_keys
        }
        with self._with_local_tensors(optimizer):
            optimizer.load_state_dict({**saved, "state": states, "param_groups": groups})
