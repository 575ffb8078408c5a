"""Loss scaling for float16. torch's GradScaler decides alone whether to skip; sharded ranks must decide together.

An overflow is found and agreed on the device. The host waits for the answer only if it needs it: to leave out the step
of an optimizer that cannot do so by itself, or to hold back a scheduler or an average.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common import streams, torch_private
from fulmen.strategies.common.user_code import is_user_code

_GROWTH_INTERVAL = 2000
#: The largest power of two in float32.
_MAX_SCALE = 2.0**127


class AreFinite:
    """Whether the gradients of all ranks are. `bool` waits for that answer, and not for what was queued after it."""

    def __init__(self, gradients: list[Tensor], ranks: Group, device: torch.device) -> None:
        on_device = [gradient for gradient in gradients if not gradient.is_cpu and gradient.numel()]
        host_overflows = not all_finite([gradient for gradient in gradients if gradient.is_cpu])
        place = device if on_device or ranks.size > 1 else streams.CPU
        #: 1 after an overflow and otherwise 0, as torch's fused optimizers take it.
        self.overflow = torch.full((), host_overflows, dtype=torch.float32, device=place)
        if on_device:
            self.overflow += all_finite(on_device).logical_not()
        ranks.sum_tensors([self.overflow])
        self._on_host = self.overflow.clamp_(max=1).to("cpu", non_blocking=streams.has_streams(place))
        #: None once the host has the answer.
        self._event = streams.record_event(place)

    @property
    def is_known(self) -> bool:
        return self._event is None

    def __bool__(self) -> bool:
        streams.wait_for(self._event)
        self._event = None
        return not self._on_host.item()


#: Whether an update has moved the weights. Test it last, and only if something depends on it.
Moved = bool | AreFinite


class LossScaler:
    """The scale halves at each overflow and doubles after 2000 updates without one, as GradScaler's does.

    After an update whose outcome the host has not waited for, the scale is a tensor on the device.
    """

    #: The scale that the gradients carry at present.
    gradient_scale: float | Tensor = 1.0

    def __init__(self, unscales: bool = True) -> None:
        #: False if the gradients are float16 themselves, and would underflow again.
        self.unscales = unscales
        #: For each optimizer whose gradients are finished.
        self.checks: dict[Optimizer, AreFinite] = {}
        self._scale: float | Tensor = 2.0**16
        self._good_updates: int | Tensor = 0

    def get_scale(self) -> float:
        return float(self._scale)

    def begin_backward(self, scale_gradients: Callable[[Any], None]) -> float | Tensor:
        """The factor for the loss. Gradients that are still there, perhaps another optimizer's, are brought to it."""
        self.checks.clear()
        self._rescale(self._scale, scale_gradients)
        return self._scale

    def unscale(self, scale_gradients: Callable[[Any], None]) -> None:
        if self.unscales:
            self._rescale(1.0, scale_gradients)

    def _rescale(self, scale: float | Tensor, scale_gradients: Callable[[Any], None]) -> None:
        if scale is self.gradient_scale:
            return
        factor = scale / self.gradient_scale
        if isinstance(factor, Tensor) or factor != 1:
            scale_gradients(factor)
        self.gradient_scale = scale

    def update(self, are_finite: Moved) -> None:
        if isinstance(are_finite, AreFinite) and (isinstance(self._scale, Tensor) or not are_finite.is_known):
            self._update_on_device(are_finite.overflow)
            return
        self._good_updates = self._good_updates + 1 if are_finite else 0
        if not are_finite:
            self._scale = self._scale / 2
        elif self._good_updates == _GROWTH_INTERVAL:
            self._scale = self._scale * 2
            self._good_updates = 0

    def _update_on_device(self, overflow: Tensor) -> None:
        good_updates = (1 - overflow) * (self._good_updates + 1)
        grows = good_updates == _GROWTH_INTERVAL
        self._scale = (self._scale * (1 + grows - overflow / 2)).clamp(max=_MAX_SCALE)
        self._good_updates = good_updates.masked_fill(grows, 0)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": float(self._scale), "_growth_tracker": int(self._good_updates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale = float(state["scale"])
        self._good_updates = int(state["_growth_tracker"])

    def move_to_host(self) -> None:
        self.load_state_dict(self.state_dict())
        self.gradient_scale = float(self.gradient_scale)
        self.checks.clear()

    def __getstate__(self) -> dict[str, Any]:
        """An event cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "checks"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, checks={})


def can_skip_on_device(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's with `fused=True`, whose kernels do nothing after an overflow."""
    return not is_user_code(type(optimizer)) and all(group.get("fused") for group in optimizer.param_groups)


def step_unless_overflowed(optimizer: Any, are_finite: AreFinite, step: Callable[..., Any], **options: Any) -> None:
    """Takes the place of such an optimizer's `step`, when it holds the tensors that this rank steps."""
    if _acts_beside_its_kernels(optimizer, are_finite.overflow.device):
        if are_finite:
            step(**options)
        return
    optimizer.found_inf = are_finite.overflow
    try:
        step(**options)
    finally:
        del optimizer.found_inf


def _acts_beside_its_kernels(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether a step would call hooks, make state or compute on the host, which an overflow must not lead to.

    A float16 weight counts too: a kernel would round a scale that is on the device to the gradient's type.
    """
    return torch_private.has_step_hooks(optimizer) or any(
        weight.device != device
        or weight.dtype == torch.float16
        or (weight not in optimizer.state and group.get("momentum") != 0)
        for group in optimizer.param_groups
        for weight in group["params"]
        if weight.grad is not None
    )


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
