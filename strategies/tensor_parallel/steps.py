"""Reducing and stepping the parts of split weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.common import names
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizer_contents import OptimizerContents, swapped_everywhere
from fulmen.strategies.common.optimizers import is_elementwise, parameters_of, swapped_parameters
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine.reducers.base import Reducer, RunBackward
from fulmen.strategies.engine.reducers.ddp import DDPReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.shards import local_tensor
from fulmen.strategies.engine.steppers.base import Stepper
from fulmen.strategies.engine.steppers.methods import call_inside, with_inner_optimizers
from fulmen.strategies.engine.steppers.sharded import ShardedStepper
from fulmen.strategies.engine.steppers.trial import find_behaviour, treats_elements_alone
from fulmen.strategies.tensor_parallel.by_hand import is_sharded_by_torch
from fulmen.strategies.tensor_parallel.placement import TensorParallelPlacement, part_of


class PartsReducer(DDPReducer):
    """DDP among the ranks that hold the same parts. What the user has given to `fully_shard` is reduced by that."""

    def setup_optimizers(self) -> None:
        super().setup_optimizers()
        if any(map(is_sharded_by_torch, self.run.module.parameters())):
            self.run.exchange.backward_communicates, self.run.exchange.can_defer = True, False

    def _add_parameters(self, parameters: Iterable[Tensor]) -> None:
        super()._add_parameters(part_of(parameter) for parameter in parameters if not is_sharded_by_torch(parameter))

    def manual_backward(self, loss: Tensor, run_backward: RunBackward) -> None:
        if self.run.exchange.can_defer:
            return super().manual_backward(loss, run_backward)
        share, self._share = self._share, 1 / self._group.size  # `fully_shard` takes the plain mean.
        super().manual_backward(loss * (share * self._group.size), run_backward)
        self._share = share


def require_elementwise(run: RunState, optimizer: Optimizer) -> None:
    named = zip(names.parameter_names(run.module, optimizer), parameters_of(optimizer), strict=True)
    split = [name for name, weight in named if part_of(weight) is not weight or is_sharded_by_torch(weight)]
    if split and not (is_elementwise(optimizer) or treats_elements_alone(optimizer, run.device)):
        raise ConfigurationError(
            f"{type(optimizer).__name__} needs whole matrices, but {split[0]} is split among the ranks. Use an "
            "optimizer that treats each element alone, such as AdamW, for the split layers; or tensor_parallel_size=1, "
            "as with strategy='fsdp', which gives it whole ones."
        )


class PartsStepper(Stepper):
    """The user's optimizer steps this rank's parts, as plain tensors. So its fused and foreach kernels work."""

    def __init__(self, run: RunState, placement: TensorParallelPlacement, reducer: Reducer) -> None:
        super().__init__(run)
        self._reducer = reducer
        self._placement = placement
        self._sizes: dict[int, int] = {}

    def check_optimizers(self) -> None:
        super().check_optimizers()
        for optimizer in self.run.optimizers:
            self._check(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        """Again when a group has been added. State that was made with the weight's whole shape is cut."""
        parameters = parameters_of(optimizer)
        if self._sizes.get(id(optimizer)) == len(parameters):
            return
        self._sizes[id(optimizer)] = len(parameters)
        require_elementwise(self.run, optimizer)
        contents = OptimizerContents(optimizer)
        for parameter in filter(self.run.layout.is_split, parameters):
            for path, key in contents.entries(parameter).items():
                contents.tables[path][key] = self._local_state(parameter, contents.tables[path][key])

    def _local_state(self, parameter: Tensor, state: Any) -> Any:
        def cut(value: Tensor) -> Tensor:
            if is_sharded_by_torch(value) or value.shape != parameter.shape:
                return local_tensor(value)
            return self.run.layout.partition(parameter).local(value).clone()

        return map_leaves(state, Tensor, cut)

    def setup_optimizers(self) -> None:
        super().setup_optimizers()
        for optimizer in self.run.optimizers:
            on_parts = partial(call_inside, partial(self._on_parts, optimizer))
            for index, name in find_behaviour(optimizer, self.run.device).writers:
                self._intercept(with_inner_optimizers(optimizer)[index], name, on_parts)
            if self.run.manual:
                self._intercept(optimizer, "step", partial(self._bare_step, optimizer))

    def _bare_step(self, optimizer: Optimizer, step: Any, *args: Any, **options: Any) -> Any:
        return call_inside(partial(self._stepping, optimizer, is_bare=True), step, *args, **options)

    def step(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        call_inside(partial(self._stepping, optimizer), optimizer.step, **options)

    @contextmanager
    def _stepping(self, optimizer: Optimizer, is_bare: bool = False) -> Iterator[None]:
        self._check(optimizer)
        if is_bare:
            self._reducer.flush()
        self._placement.peers.match_gradients(optimizer)
        with ExitStack() as stack:
            if self._may_differ_by_rank(optimizer):
                stack.enter_context(self._same_draws())
            stack.enter_context(self._on_parts(optimizer))
            yield

    @contextmanager
    def _on_parts(self, optimizer: Optimizer) -> Iterator[None]:
        self._placement.prepare_for_step()
        parts: dict[Tensor, Any] = {}
        for parameter in filter(self.run.layout.is_split, parameters_of(optimizer)):
            part = parts[parameter] = self._placement.local_weight(parameter).requires_grad_(parameter.requires_grad)
            part.grad = local_tensor(part_of(parameter).grad)
        swapped = swapped_parameters if is_elementwise(optimizer) else swapped_everywhere
        with swapped(optimizer, parts), self._inside():
            yield

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved = super().optimizer_state(optimizer)
        states = dict(saved["state"])
        for name, weight in zip(
            names.parameter_names(self.run.module, optimizer), parameters_of(optimizer), strict=True
        ):
            partition = self.run.layout.optimizer_partition(weight)
            if partition.is_split and name in states:
                states[name] = map_leaves(states[name], Tensor, partial(partition.as_shard, shape=weight.shape))
        return {**saved, "state": states}

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        parameters = dict(zip(names.parameter_keys(saved), parameters_of(optimizer), strict=False))
        states = {
            key: self._local_state(parameters[key], state) if key in parameters else state
            for key, state in saved["state"].items()
        }
        with self._on_parts(optimizer):
            super().load_optimizer_state(optimizer, {**saved, "state": states})


class ShardedPartsStepper(ShardedStepper):
    _placement: TensorParallelPlacement

    def check_optimizers(self) -> None:
        for optimizer in self.run.optimizers:
            require_elementwise(self.run, optimizer)
        super().check_optimizers()

    @contextmanager
    def _stepping(self, optimizer: Optimizer, flushes: bool = False) -> Iterator[None]:
        if flushes and self.run.manual:
            self._reducer.flush()
        self._placement.peers.match_gradients(optimizer)
        with super()._stepping(optimizer):
            yield
