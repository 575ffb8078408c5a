"""The styles that a plan can name. They are torch's, and a few more in the same form."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.tensor_parallel.logits import SplitLogits

_SEQUENCE, _FEATURES = 1, -1


class PackedColwise(ColwiseParallel):
    """For a layer whose output is several results side by side. Each rank goes on with its part of every one.

    The weight is cut as any other, so that it keeps its order. That costs an all-gather of the output.
    """

    def __init__(self, packs: int) -> None:
        super().__init__(use_local_output=False)
        self.packs = packs

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def take_parts(_module: nn.Module, _args: Any, output: DTensor) -> Tensor:
            whole = output.full_tensor(grad_placements=[Partial()])
            parts = whole.unflatten(-1, (self.packs, device_mesh.size(), -1))
            return parts.select(-2, device_mesh.get_local_rank()).flatten(-2)

        super()._apply(module, device_mesh).register_forward_hook(take_parts)
        return module


class VocabularyColwise(ColwiseParallel):
    """For the output layer. Its logits stay split until something other than the loss needs them."""

    def __init__(self) -> None:
        super().__init__(use_local_output=False)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def keep_split(_module: nn.Module, _args: Any, output: DTensor) -> Tensor:
            if torch.compiler.is_compiling():  # which cannot trace that class
                return output.full_tensor()
            return SplitLogits.of(output.to_local(), output.shape[-1], device_mesh)

        super()._apply(module, device_mesh).register_forward_hook(keep_split)
        return module


class OnParts(ParallelStyle):
    """For a layer that stays whole, and gets each rank's part of `dim`: a norm, or dropout.

    Its gradients are added up over the ranks. Dropout draws the mask of the whole tensor, as one device does.
    """

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, nn.Dropout):
            size, rank = device_mesh.size(), device_mesh.get_local_rank()

            def repeat(layer: nn.Module, args: Any) -> Any:
                return torch.cat([args[0]] * size, self.dim) if layer.training else None

            def cut(layer: nn.Module, _args: Any, output: Tensor) -> Tensor:
                return output.chunk(size, self.dim)[rank].clone() if layer.training else output

            module.register_forward_pre_hook(repeat)
            module.register_forward_hook(cut)
        return module


class ChangeInput(ParallelStyle):
    """Splits the sequence in a module's first tensor argument, or gathers it."""

    def __init__(self, scatters: bool) -> None:
        self.scatters = scatters

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def change(_module: nn.Module, args: Any, kwargs: Any) -> Any:
            if args:
                return (self._change(args[0], device_mesh), *args[1:]), kwargs
            name = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
            return args, kwargs | {name: self._change(kwargs[name], device_mesh)}

        module.register_forward_pre_hook(change, with_kwargs=True)
        return module

    def _change(self, tensor: Tensor, mesh: DeviceMesh) -> Tensor:
        if not self.scatters:
            return DTensor.from_local(tensor, mesh, [Shard(_SEQUENCE)]).full_tensor()
        _require_even_sequence(tensor, mesh)
        return DTensor.from_local(tensor, mesh, [Replicate()]).redistribute(placements=[Shard(_SEQUENCE)]).to_local()


class SequenceRowwise(RowwiseParallel):
    def __init__(self) -> None:
        super().__init__(output_layouts=Shard(_SEQUENCE))

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, nn.Embedding):
            self.input_layouts = (Replicate(),)
        module.register_forward_pre_hook(lambda _module, args: _require_even_sequence(args[0], device_mesh))
        return super()._apply(module, device_mesh)


def _require_even_sequence(tensor: Tensor, mesh: DeviceMesh) -> None:
    if tensor.shape[_SEQUENCE] % mesh.size():
        raise ConfigurationError(
            f"Sequence parallel cannot split {tensor.shape[_SEQUENCE]} positions (dimension 1 of {list(tensor.shape)}) "
            f"among {mesh.size()} ranks. Pad each batch to a multiple of {mesh.size()}."
        )


_gathering_colwise = partial(ColwiseParallel, output_layouts=Replicate())
_splitting_rowwise = partial(RowwiseParallel, input_layouts=Replicate())

STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": _gathering_colwise,
    "rowwise_split_input": _splitting_rowwise,
    "embedding_colwise": _gathering_colwise,
    "embedding_rowwise": _splitting_rowwise,
    "packed_colwise": partial(PackedColwise, 2),
    "qkv_colwise": partial(PackedColwise, 3),
    "vocabulary_colwise": VocabularyColwise,
    "on_split_features": partial(OnParts, _FEATURES),
    "sequence_parallel": partial(OnParts, _SEQUENCE),
    "scatter_sequence": partial(ChangeInput, scatters=True),
    "gather_sequence": partial(ChangeInput, scatters=False),
    "rowwise_scatter_sequence": SequenceRowwise,
    # Further names in the plans of transformers' models
    "colwise_rep": _gathering_colwise,
    "rowwise_rep": _splitting_rowwise,
    "replicated_with_grad_allreduce": partial(OnParts, _FEATURES),
}
