"""Running a module on its `example_input_array` without changing the run, for the summary and TensorBoard's graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn.parameter import is_lazy

from fulmen.strategies.common import rng

if TYPE_CHECKING:
    from fulmen.module import Module


def example_input(module: Module, example: Any) -> Any:
    """`example` as a batch would reach the module: through its transfer hooks, on its device, in its precision."""
    example = module.on_before_batch_transfer(example, 0)
    example = module.transfer_batch_to_device(example, module.device, 0)
    example = module.on_after_batch_transfer(example, 0)
    if module.dtype == torch.float32:
        return example

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(module.dtype) if tensor.is_floating_point() else tensor

    return apply_to_collection(example, Tensor, convert)


@contextmanager
def undisturbed(module: Module) -> Iterator[None]:
    """Let the module run, uncompiled and in eval mode, and leave its modes, its buffers and all generators as found."""
    modes = [(layer, layer.training) for layer in module.modules()]
    buffers = [
        (layer, name, buffer, buffer.clone())
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if not is_lazy(buffer) and not buffer.is_meta
    ]
    with rng.isolated(module.device), torch.compiler.set_stance("force_eager"):
        try:
            for layer, _ in modes:  # Not `eval()`, whose overrides may do more than a flag can undo.
                layer.training = False
            yield
        finally:
            for layer, training in modes:
                layer.training = training
            with torch.no_grad():
                for layer, name, buffer, value in buffers:
                    if not torch.equal(buffer, value):
                        buffer.copy_(value)
                    setattr(layer, name, buffer)
