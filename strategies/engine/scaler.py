"""Loss scaling for float16. torch's GradScaler decides alone whether to skip; sharded ranks must decide together."""

from typing import Any

import torch
from torch import Tensor

_GROWTH_INTERVAL = 2000


class LossScaler:
    """The scale halves at each overflow and doubles after 2000 updates without one, as GradScaler's does."""

    def __init__(self) -> None:
        self._scale = 2.0**16
        self._good_updates = 0

    def get_scale(self) -> float:
        return self._scale

    def update(self, overflowed: bool) -> None:
        self._good_updates = 0 if overflowed else self._good_updates + 1
        if overflowed:
            self._scale /= 2
        elif self._good_updates == _GROWTH_INTERVAL:
            self._scale, self._good_updates = self._scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "_growth_tracker": self._good_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale, self._good_updates = float(state["scale"]), int(state["_growth_tracker"])


def all_finite(tensors: list[Tensor]) -> Tensor:
    """A boolean tensor, which the caller reads when it can afford to wait for the device."""
    dense = [each.coalesce().values() if each.is_sparse else each for each in tensors]
    if dense and all(each.is_cpu for each in dense):  # there a sum is many times quicker than a maximum
        return (
            torch.stack([each.sum(dtype=torch.promote_types(each.dtype, torch.float32)) for each in dense])
            .isfinite()
            .all()
        )
    return torch.nn.utils.get_total_norm([each for each in dense if each.numel()], float("inf")).isfinite()
