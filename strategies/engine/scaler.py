"""Loss scaling for float16. torch's GradScaler decides alone whether to skip; sharded ranks must decide together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_GROWTH_INTERVAL = 2000


class LossScaler:
    """The scale halves at each overflow and doubles after 2000 updates without one, as GradScaler's does."""

    #: The scale that the gradients carry at present.
    gradient_scale = 1.0

    def __init__(self, unscales: bool = True) -> None:
        #: False if the gradients are float16 themselves, and would underflow again.
        self.unscales = unscales
        #: For each optimizer whose gradients are finished: whether they overflowed on any rank.
        self.overflowed: dict[Optimizer, bool] = {}
        self._scale = 2.0**16
        self._good_updates = 0

    def get_scale(self) -> float:
        return self._scale

    def begin_backward(self, scale_gradients: Callable[[float], None]) -> float:
        """The factor for the loss. Gradients that are still there, perhaps another optimizer's, are brought to it."""
        self.overflowed.clear()
        self._rescale(self._scale, scale_gradients)
        return self._scale

    def unscale(self, scale_gradients: Callable[[float], None]) -> None:
        if self.unscales:
            self._rescale(1.0, scale_gradients)

    def _rescale(self, scale: float, scale_gradients: Callable[[float], None]) -> None:
        if scale != self.gradient_scale:
            scale_gradients(scale / self.gradient_scale)
            self.gradient_scale = scale

    def update(self, overflowed: bool) -> None:
        self._good_updates = 0 if overflowed else self._good_updates + 1
        if overflowed:
            self._scale /= 2
        elif self._good_updates == _GROWTH_INTERVAL:
            self._scale *= 2
            self._good_updates = 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "_growth_tracker": self._good_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale = float(state["scale"])
        self._good_updates = int(state["_growth_tracker"])


def all_finite(tensors: list[Tensor]) -> Tensor:
    """A boolean tensor, which the caller reads when it can afford to wait for the device."""
    dense = [stored_values(tensor) for tensor in tensors]
    if dense and all(tensor.is_cpu for tensor in dense):  # there a sum is many times quicker than a maximum
        sums = [tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)) for tensor in dense]
        return torch.stack(sums).isfinite().all()
    return torch.nn.utils.get_total_norm([tensor for tensor in dense if tensor.numel()], float("inf")).isfinite()


def stored_values(tensor: Tensor) -> Tensor:
    """A dense tensor as it is, and of a sparse one the values that it stores."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor
