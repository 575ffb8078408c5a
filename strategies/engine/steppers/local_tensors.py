"""The tensors that the user's optimizer gets on this rank, under ZeRO and full sharding.

| The parameter is | and the optimizer       | This rank steps                                  |
|------------------|-------------------------|--------------------------------------------------|
| whole            | treats tensors alone    | the weight or its master, if it is the owner     |
| split            | treats elements alone   | its shard                                        |
| split            | treats tensors alone    | a gathered copy, if it is the owner              |
| either           | needs the whole model   | the weight, its master or a gathered copy        |

The same holds for the optimizer's other methods that write to weights, such as a schedule-free optimizer's `eval`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.common.optimizer_contents import OptimizerContents, swapped_everywhere
from fulmen.strategies.common.optimizers import Behaviour, is_elementwise, parameters_of, swapped_parameters
from fulmen.strategies.common.shared_memory import warn_of_shared_memory
from fulmen.strategies.common.tree import leaves, map_leaves
from fulmen.strategies.common.user_code import is_user_code
from fulmen.strategies.engine.masters import MasterWeights
from fulmen.strategies.engine.options import ShardingOptions
from fulmen.strategies.engine.placements.base import Placement
from fulmen.strategies.engine.reducers.sharded import ShardedReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.shards import local_tensor
from fulmen.strategies.engine.steppers.gathered import GatheredCopies

#: The tag of a step's exchanges.
STEP = "an optimizer step"


class LocalTensors:
    def __init__(
        self,
        run: RunState,
        options: ShardingOptions,
        placement: Placement,
        reducer: ShardedReducer,
        masters: MasterWeights,
    ) -> None:
        self.run = run
        self._group = run.mesh.data
        self._layout = run.layout
        self._options = options
        self._placement = placement
        self._reducer = reducer
        self._masters = masters
        self._copies = GatheredCopies(run, placement)
        #: By the optimizer's id, the parameters that had a gradient in its last step.
        self.updated: dict[int, list[Tensor]] = {}
        reducer.on_owners_assigned = self._on_owners_assigned

    def close(self) -> None:
        self.updated = {}
        self._copies.clear()

    def behaviour(self, optimizer: Optimizer) -> Behaviour:
        return self.run.behaviours.get(id(optimizer), Behaviour())

    def steps_whole_model(self, optimizer: Optimizer) -> bool:
        return self.behaviour(optimizer).needs_whole_model is not None

    def stepped_tensor(self, optimizer: Optimizer, parameter: Tensor) -> Tensor | None:
        """What the optimizer gets in place of `parameter`, if anything. See the table at the top."""
        layout = self._layout
        is_whole = self.steps_whole_model(optimizer)
        if not layout.is_split(parameter):
            return self._masters.get(parameter, parameter) if is_whole or layout.is_owned_here(parameter) else None
        if is_elementwise(optimizer):
            return self._placement.local_weight(parameter)
        if not is_whole and layout.owner(parameter) is None:
            self.run.state_owners[parameter] = layout.assign_owner([parameter])
        return self._copies.of(parameter) if is_whole or layout.is_owned_here(parameter) else None

    def swapped(self, optimizer: Optimizer, stepped: dict[Tensor, Tensor | None]) -> AbstractContextManager[None]:
        return (swapped_everywhere if is_user_code(type(optimizer)) else swapped_parameters)(optimizer, stepped)

    # State that was made before the first step

    def _on_owners_assigned(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            owner = self._layout.owner(parameter)
            assert owner is not None
            self.run.state_owners[parameter] = owner
        for optimizer in self.run.optimizers:
            held = set(parameters_of(optimizer))
            new = [parameter for parameter in parameters if parameter in held]
            for parameter in new:
                if self._layout.is_owned_here(parameter) or self.steps_whole_model(optimizer):
                    self._masters.add(parameter)
            self.keep_local_state(optimizer, new)

    def keep_local_state(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Some optimizers, such as Adagrad and Lookahead, make state before the first step."""
        contents = OptimizerContents(optimizer)
        for parameter in parameters:
            stepped = self.stepped_tensor(optimizer, parameter)
            if stepped is None:
                contents.drop_state(parameter)
                continue
            for path, key in contents.entries(parameter).items():
                state = self.local_state(optimizer, parameter, contents.tables[path][key])
                contents.tables[path][key] = map_leaves(state, Tensor, partial(self._like, parameter, stepped))

    def local_state(self, optimizer: Optimizer, parameter: Tensor, whole_state: Any) -> Any:
        """The part of a parameter's optimizer state that belongs to `_stepped_tensor`."""
        partition = self._layout.partition(parameter)
        if not (partition.is_split and is_elementwise(optimizer)):
            return whole_state
        return map_leaves(whole_state, Tensor, lambda value: partition.local(value).clone())

    def _like(self, parameter: Tensor, stepped: Tensor, value: Tensor) -> Tensor:
        """A tensor of the parameter's state, on the device and in the type of the tensor that is stepped."""
        if value.dtype != parameter.dtype or (parameter.dim() and not value.dim()):
            return value
        if value.dtype != stepped.dtype and torch.equal(value, parameter):  # a copy of the weight, before its rounding
            return stepped.detach().clone()
        return value.to(self._stepping_device(), stepped.dtype)

    def match_masters(self, optimizer: Optimizer) -> None:
        """Likewise for tensors of which it is unknown to which parameter they belong."""
        mastered = {(weight.shape, weight.dtype): self._masters.get(weight) for weight in parameters_of(optimizer)}

        def like_master(value: Tensor) -> Tensor:
            master = mastered.get((value.shape, value.dtype))
            return value if master is None or not value.dim() else value.to(master)

        OptimizerContents(optimizer).map_tensors(like_master)

    def _stepping_device(self) -> torch.device:
        return torch.device("cpu") if self._options.cpu_offload else self.run.device

    # Running the optimizer's code

    @contextmanager
    def given_to(
        self, optimizer: Optimizer, tag: str, fill: Callable[[Tensor], Tensor] | None = None
    ) -> Iterator[None]:
        """Inside, the optimizer has this rank's tensors, and `fill(parameter)` or nothing in place of the others."""
        self._reducer.arriving.wait()
        self._placement.sync_split_tensors()
        parameters, used = parameters_of(optimizer), self._in_use(optimizer, tag)
        is_whole = self.steps_whole_model(optimizer)
        if not (is_whole or is_elementwise(optimizer)):  # a group may have been added, and with it some state
            added = [
                weight for weight in parameters if self._layout.is_split(weight) and weight not in self.run.state_owners
            ]
            self.keep_local_state(optimizer, added)
        stepped = {parameter: self.stepped_tensor(optimizer, parameter) for parameter in parameters}
        split = list(filter(self._layout.is_split, used))
        split_with_grad = [parameter for parameter in split if parameter.grad is not None]
        owned_with_grad = [
            position
            for position, parameter in enumerate(parameters)
            if parameter in self._reducer.bucket_of and parameter.grad is not None
        ]
        with ExitStack() as stack:
            if is_elementwise(optimizer):
                stack.enter_context(self._grads_on_local_shards(split))
            else:
                stack.enter_context(self._copies.filled(split, on_every_rank=is_whole))
                for parameter in set(filter(self._layout.is_split, parameters)).difference(split):
                    stepped[parameter] = parameter if is_whole else None  # its copy is empty
            if is_whole:
                stack.enter_context(self._whole_gradients(parameters, owned_with_grad))
            if fill is not None:
                stepped = {key: fill(key) if tensor is None else tensor for key, tensor in stepped.items()}
            stack.enter_context(self._masters.stepping(used, self.run.gradient_scale))
            stack.enter_context(self.swapped(optimizer, stepped))
            yield
        updated = self._broadcast_owned_weights(parameters, owned_with_grad, tag)
        if tag == STEP:
            self.updated[id(optimizer)] = updated + split_with_grad
        self._placement.mark_written(split)

    @contextmanager
    def masters_given_to(self, optimizer: Optimizer) -> Iterator[None]:
        """For an optimizer that has the whole model on every rank. This does not communicate."""
        masters: dict[Tensor, Tensor | None] = {
            parameter: self._masters[parameter] for parameter in parameters_of(optimizer) if parameter in self._masters
        }
        with self._masters.stepping(list(masters), self.run.gradient_scale), self.swapped(optimizer, masters):
            yield

    def _in_use(self, optimizer: Optimizer, tag: str) -> list[Tensor]:
        """The parameters that the optimizer may read or write. The split ones are the same on every rank."""
        parameters = list(dict.fromkeys(parameters_of(optimizer)))
        if is_elementwise(optimizer):
            return [parameter for parameter in parameters if parameter.grad is not None]
        used = {position for position, parameter in enumerate(parameters) if parameter.grad is not None}
        if is_user_code(type(optimizer)) or self.steps_whole_model(optimizer):  # it may not wait for a gradient
            used |= {position for position, parameter in enumerate(parameters) if parameter.requires_grad}
            if len(used) < len(parameters):
                state_of = OptimizerContents(optimizer).state_of
                used |= {position for position, weight in enumerate(parameters) if leaves(state_of(weight), Tensor)}
        if self._layout.blocks or tag != STEP:  # a method that one rank calls alone fails here
            used = set().union(*self._group.gather(used, tag))
        return [parameters[position] for position in sorted(used)]

    def _broadcast_owned_weights(self, parameters: list[Tensor], with_grad: list[int], tag: str) -> list[Tensor]:
        """Returns the parameters for which an owner had a gradient. `with_grad` has this rank's positions of those."""
        bucket_of = self._reducer.bucket_of
        owned = [parameter for parameter in parameters if parameter in bucket_of]
        if self._group.is_settled:
            updated = [parameter for parameter in owned if parameter in bucket_of[parameter].reduced]
        else:
            updated = [parameters[position] for position in sorted(set().union(*self._group.gather(with_grad, tag)))]
        for parameter in owned if tag == STEP else ():
            bucket_of[parameter].reduced.discard(parameter)
        buckets = dict.fromkeys(bucket_of[parameter] for parameter in owned)
        for bucket, (wait, is_private) in [(bucket, bucket.broadcast_weights()) for bucket in buckets]:
            if is_private and self._group.is_settled:
                self._reducer.arriving.wait_when_used(bucket.parameters, wait)
            else:
                wait()
        if any(bucket.has_moved_weights for bucket in buckets):
            warn_of_shared_memory(self.run.module.named_parameters())
        return updated

    @contextmanager
    def _whole_gradients(self, parameters: list[Tensor], with_grad: list[int]) -> Iterator[None]:
        """Inside, every rank has the gradients that otherwise only their owners have."""
        received: list[Tensor] = []
        if not self._options.keeps_whole_gradients:
            owned = [position for position in with_grad if self._layout.is_owned_here(parameters[position])]
            for rank, positions in enumerate(self._group.gather(owned, STEP)):
                shared = [parameters[position] for position in positions]
                for parameter in shared if rank != self._group.rank else ():
                    parameter.grad = torch.empty_like(parameter)
                    received.append(parameter)
                self._group.broadcast_tensors(leaves([parameter.grad for parameter in shared], Tensor), rank)
        yield
        for parameter in received:
            parameter.grad = None

    @contextmanager
    def _grads_on_local_shards(self, parameters: list[Tensor]) -> Iterator[None]:
        """The shards are plain tensors, because DTensor's dispatch would cost more than the arithmetic."""
        for parameter in parameters:
            self._placement.local_weight(parameter).grad = local_tensor(parameter.grad)
        yield
        for parameter in parameters:
            self._placement.local_weight(parameter).grad = None
