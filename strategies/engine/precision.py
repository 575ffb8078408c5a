"""Number formats: the type of the weights, autocast, and loss scaling."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.common.errors import require_choice
from fulmen.strategies.common.tree import map_batch

_SHORT_NAMES = {"64": "64-true", "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_TRUE = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
_MIXED = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Precision:
    """One value of `Trainer(precision=...)`. Under `32-true` nothing is converted."""

    def __init__(self, name: str | int | None = None) -> None:
        self.name = "32-true" if name is None else _SHORT_NAMES.get(str(name), str(name))
        require_choice("precision", self.name, ["32-true", *_TRUE, *_MIXED])
        self.weight_dtype = _TRUE.get(self.name)
        self.autocast_dtype = _MIXED.get(self.name)
        self.is_plain = self.name == "32-true"

    def convert_batch(self, batch: Any) -> Any:
        """`batch` with its floating-point tensors in the type of the weights."""
        dtype = self.weight_dtype
        if dtype is None:
            return batch
        return map_batch(batch, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    @contextmanager
    def default_dtype(self) -> Iterator[None]:
        """Inside, new tensors have the type of the weights."""
        previous = torch.get_default_dtype()
        torch.set_default_dtype(self.weight_dtype or previous)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)

    def forward_context(self, device: torch.device) -> Any:
        """The context in which a step runs."""
        if self.autocast_dtype is None:
            return self.default_dtype()
        # Autocast's cached copy of a weight would outlive an optimizer step or a freeze that the step makes.
        return torch.autocast(device.type, self.autocast_dtype, cache_enabled=False)
