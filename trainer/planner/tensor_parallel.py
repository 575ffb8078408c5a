"""Tensor parallel in a plan: the sizes that the model allows, and which of a step's tensors the peers divide.

The step is traced with whole shapes. What is computed from a split tensor counts as split too, until a planned layer
gives all of it to every peer.
"""

import copy
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from fulmen import strategies
from fulmen.planner.fake_tensors import Meter
from fulmen.planner.workload import Trace, Workload
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.optimizers import is_elementwise

#: The peers should be on one node.
_LARGEST_SIZE = 8


def is_tensor_parallel(strategy: Strategy) -> bool:
    return hasattr(strategy, "tensor_parallel_size")


def peers_of(strategy: Strategy) -> int:
    """How many ranks compute one batch: for a Trainer's strategy, or for one that `find_strategies` gave."""
    size = getattr(strategy, "tensor_parallel_size", 1)
    return strategy._mesh_sizes(strategy.world.size).tensor if size == "auto" else size


def has_plan(current: Strategy, module: nn.Module) -> bool:
    configs = (getattr(layer, "config", None) for layer in module.modules())
    return bool(getattr(current, "plan", None)) or any(
        getattr(config, "base_model_tp_plan", None) for config in configs
    )


def find_strategies(current: Strategy, workload: Workload, ranks: int, notes: list[str]) -> list[Strategy]:
    """With each size that works on `ranks`, replicated and sharded. The `current` size or the smallest is first."""
    if ranks == 1 or not has_plan(current, workload.module):
        return []
    if unfit := [optimizer for optimizer in workload.optimizers if not is_elementwise(optimizer)]:
        notes.append(f"Tensor parallel is left out. {type(unfit[0]).__name__} needs whole matrices.")
        return []
    template = current if is_tensor_parallel(current) else strategies.ModelParallelStrategy()
    sizes = dict.fromkeys([peers_of(current), *range(2, _LARGEST_SIZE + 1)])
    found, causes = [], []
    for size in (size for size in sizes if size > 1 and ranks % size == 0):
        try:
            _styles(template, workload.module, size)
        except ConfigurationError as error:
            causes.append(f"Tensor parallel is left out. {error}")
            continue
        for sharded in (False, True):
            if size < ranks or sharded == getattr(template, "sharded", False):
                strategy: Any = copy.copy(template)
                strategy.data_parallel_size, strategy.tensor_parallel_size, strategy.sharded = "auto", size, sharded
                strategy.auto_wrap_policy = strategy.auto_wrap_policy if sharded else "auto"
                found.append(strategy)
    notes += [] if found else causes[:1]
    return found


def _styles(strategy: Any, module: nn.Module, size: int) -> dict[str, list[Any]]:
    from fulmen.strategies.tensor_parallel.plan import resolve_plan  # It imports DTensor, which takes a second.

    return resolve_plan(module, strategy.plan, size)


class SplitActivations:
    """Until `cleanup`, the planned layers tell `meter` which tensors are split, and `trace` what the peers exchange."""

    def __init__(self, strategy: Strategy, module: nn.Module, meter: Meter, trace: Trace, cleanup: ExitStack) -> None:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

        self._meter, self._trace = meter, trace
        meter.peers = peers_of(strategy)
        layout = strategy.layout_for(module, [], meter.peers)
        for parameter in filter(layout.is_split, module.parameters()):
            meter.set_split(parameter, True)
        layers = {plain_name(name): layer for name, layer in module.named_modules()}
        for name, styles in _styles(strategy, module, meter.peers).items():
            layer = layers[name]
            for style in styles:
                takes_part, is_rowwise = _takes_part(style), isinstance(style, RowwiseParallel)
                if is_planned := is_rowwise or isinstance(style, ColwiseParallel):
                    takes_part = is_rowwise if isinstance(layer, nn.Linear) else None
                    leave = partial(self._leave, is_rowwise, not style.output_layouts[0].is_replicate())
                    cleanup.enter_context(layer.register_forward_hook(leave))
                if takes_part is not None:
                    enter = partial(self._enter, takes_part, is_planned and not is_rowwise)
                    cleanup.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))

    def _enter(self, takes_part: bool, sums_gradient: bool, _layer: nn.Module, args: Any, kwargs: Any) -> Any:
        """The first tensor is divided or gathered as the layer needs it. Its gradient is split as the tensor was."""
        key = None if args else next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        given = args[0] if args else kwargs[key]
        was_split = self._meter.is_split(given)
        tensor = given.view_as(given)
        if tensor.requires_grad:
            tensor.register_hook(partial(self._hand_back, was_split, sums_gradient))
        if was_split != takes_part:
            tensor = tensor.clone()
            self._meter.set_split(tensor, takes_part)
            self._trace.exchanged_bytes += tensor.nbytes
        return ((tensor, *args[1:]), kwargs) if args else (args, kwargs | {key: tensor})

    def _hand_back(self, is_split: bool, is_summed: bool, gradient: Tensor) -> None:
        self._meter.set_split(gradient, is_split)
        self._count_exchange(gradient, is_summed, is_split)

    def _leave(self, is_summed: bool, is_split: bool, _layer: nn.Module, _args: Any, output: Tensor) -> None:
        self._meter.set_split(output, is_split)
        self._count_exchange(output, is_summed, is_split)

    def _count_exchange(self, tensor: Tensor, is_summed: bool, is_split: bool) -> None:
        """An all-reduce is a reduce-scatter and an all-gather."""
        self._trace.exchanged_bytes += tensor.nbytes * (is_summed + (not is_split))


def _takes_part(style: Any) -> bool | None:
    """For a style that only prepares a layer's input, whether that is split afterwards. None for any other."""
    layouts = getattr(style, "desired_input_layouts", None) or [None]
    return getattr(style, "scatters", None if layouts[0] is None else not layouts[0].is_replicate())
