"""Applying styles to layers, and giving those layers DTensors while they compute, and only then."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import parallelize_module

from fulmen.strategies.common import torch_private
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.placements.block_calls import Hook
from fulmen.strategies.tensor_parallel.copies import SplitWeights
from fulmen.strategies.tensor_parallel.logits import as_dtensor
from fulmen.strategies.tensor_parallel.outputs import as_ordinary
from fulmen.strategies.tensor_parallel.plan import Styles
from fulmen.strategies.tensor_parallel.styles import OnParts
from fulmen.strategies.tensor_parallel.weights import weight_of


class Slot(NamedTuple):
    """A parameter or buffer of one layer, and the placement that the layer expects it in."""

    layer: nn.Module
    name: str
    #: None for a whole weight that meets only a part of the activations, and so gets a part of its gradient.
    placement: Any

    @property
    def tensor(self) -> Tensor:
        return getattr(self.layer, self.name)


def named_tensors(layer: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """Its parameters and buffers, without its children's, each with the dict that holds it."""
    for registry in torch_private.registries(layer)[1:]:
        yield from ((registry, name, tensor) for name, tensor in list(registry.items()) if tensor is not None)


@contextmanager
def replaced(module: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside, the layers hold other tensors. Afterwards they have their own again, whatever was put there since."""
    originals = [entry for layer in module.modules() for entry in named_tensors(layer)]
    for registry, name, tensor in originals:
        registry[name] = replace(tensor)
    try:
        yield
    finally:
        for registry, name, tensor in originals:
            registry[name] = tensor


def apply_styles(layers: dict[str, nn.Module], styles: Styles, mesh: DeviceMesh, undo: ExitStack) -> list[Slot]:
    """torch's styles add their hooks, and split stand-ins on the meta device. So the weights keep their identity."""
    slots = []
    for name, found in styles.items():
        layer = layers[name]
        with replaced(layer, _on_meta_device), _undone_later(layer, undo):
            for style in found:
                parallelize_module(layer, mesh, style, src_data_rank=None)
            sums_gradients = any(isinstance(style, OnParts) for style in found)
            for inner in layer.modules():
                for _, key, tensor in named_tensors(inner):
                    if isinstance(tensor, DTensor):
                        slots.append(Slot(inner, key, tensor.placements[0]))
                    elif sums_gradients and isinstance(tensor, nn.Parameter):
                        slots.append(Slot(inner, key, None))
    return slots


def _on_meta_device(tensor: Tensor) -> Tensor:
    stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(stand_in, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else stand_in


@contextmanager
def _undone_later(module: nn.Module, undo: ExitStack) -> Iterator[None]:
    """The hooks and attributes that are added inside go with `undo`. Copies of the module get none of those hooks."""
    tables: list[dict[Any, Any]] = [vars(layer) for layer in module.modules()]
    tables += [table for layer in module.modules() for table in torch_private.forward_hook_tables(layer)]
    before = [(table, set(table)) for table in tables]
    yield
    for table, keys in before:
        for key in table.keys() - keys:
            undo.callback(table.pop, key, None)
            if isinstance(key, int) and callable(table[key]):
                table[key] = StyleHook(table[key])


class StyleHook(Hook):
    """One of tensor parallel's."""


def lend_dtensors(slots: list[Slot], weights: SplitWeights, undo: ExitStack) -> None:
    for layer in dict.fromkeys(slot.layer for slot in slots):
        lender = _Lender([slot for slot in slots if slot.layer is layer], weights)
        undo.enter_context(layer.register_forward_pre_hook(StyleHook(lender.prepare), prepend=True))
        undo.enter_context(layer.register_forward_pre_hook(StyleHook(lender.begin)))
        undo.enter_context(layer.register_forward_hook(StyleHook(lender.end), prepend=True, always_call=True))
        undo.enter_context(layer.register_forward_hook(StyleHook(_as_ordinary_output)))


def _as_ordinary_output(_layer: nn.Module, _args: Any, output: Any) -> Any:
    return as_ordinary(output)


class _Lender:
    """An attribute of the layer hides the Parameter of that name.

    A compiled graph must not break while a DTensor is alive, so `begin` and `end` are simple enough to trace.
    """

    def __init__(self, slots: list[Slot], weights: SplitWeights) -> None:
        self._slots = [(slot, weight_of(slot.tensor)) for slot in slots]
        self._weights = weights
        for slot, weight in self._slots:
            if weight is not None and getattr(slot.placement, "dim", None) != weight.dim:
                raise ConfigurationError(f"{weight.name} is tied, and the plan places it in two ways. Leave one out.")

    def prepare(self, layer: nn.Module, _args: Any) -> None:
        if self._weights.copies or not self._weights.in_step or not torch.compiler.is_compiling():
            self._prepare(layer)

    @torch.compiler.disable
    def _prepare(self, layer: nn.Module) -> None:
        weights = self._weights
        if not (weights.in_step or torch_private.is_in_backward()):
            weights.require_peers(f"a call of a split {type(layer).__name__}")
        weights.write_back(keeps_used=True)
        for slot, weight in self._slots:
            if weight is not None and slot.tensor is not weight.parameter:
                raise ConfigurationError(
                    f"{weight.name} is split, and something has taken its place, as pruning and functional_call do. "
                    "Write to the present weight, as with `copy_`, or leave the layer out of the plan."
                )

    def begin(self, layer: nn.Module, _args: Any) -> None:
        mesh = self._weights.device_mesh
        for slot, weight in self._slots:
            if weight is not None:
                # The view fetches a sharded part that is used outside its block.
                lent: Tensor = as_dtensor(weight.part.view_as(weight.part), weight.dim, weight.shape, mesh)
            else:
                whole = DTensor.from_local(slot.tensor, mesh, [Replicate()])
                lent = whole.to_local(grad_placements=[Partial()]) if slot.placement is None else whole
            object.__setattr__(layer, slot.name, lent)

    def end(self, layer: nn.Module, _args: Any, _output: Any) -> None:
        for slot, _ in self._slots:
            layer.__dict__.pop(slot.name, None)
