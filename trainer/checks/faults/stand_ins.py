"""Lending a replay weights where an update has spoiled them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fulmen.checks.faults.state import is_plain
from fulmen.optim.nonfinite import NonFiniteGuard
from fulmen.strategies import Strategy


@contextmanager
def with_finite_values(
    module: nn.Module, strategy: Strategy, guard: NonFiniteGuard, always: bool = False
) -> Iterator[int | None]:
    """Inside, spoiled weights and buffers have stand-ins. Yields the step that the weights' are from, if any are.

    With `always`, finite weights get them too. Every rank must enter it.
    """
    parameters, excerpts = guard.trained_parameters(), guard.excerpts
    known = {} if excerpts is None else excerpts.values
    parts = dict(zip(parameters, strategy.local_parts(parameters), strict=True))
    is_spoiled = any(_is_spoiled(part, known.get(parameter)) for parameter, part in parts.items())
    is_spoiled = strategy.mesh.world.any(is_spoiled or always, "a replay")
    buffers = [buffer.data for buffer in module.buffers() if not is_lazy(buffer) and is_plain(buffer)]
    originals: list[tuple[Tensor, Tensor]] = []

    def replace(tensor: Tensor, values: Tensor) -> None:
        is_lost = bool(tensor.isnan().all())  # As most are by now, and they need no copy.
        originals.append((tensor, torch.tensor(torch.nan) if is_lost else tensor.to("cpu", copy=True)))
        tensor.copy_(values)

    try:
        for buffer in buffers:
            if buffer.is_floating_point() and buffer.isnan().any():
                replace(buffer, buffer.nan_to_num(1.0, 1.0, 1.0))
        if is_spoiled:
            for parameter, part in parts.items():
                if part.numel() and not part.is_sparse:
                    replace(part, _stand_in(part, known.get(parameter)))
            strategy.share_parts(parameters)
        yield excerpts.step if is_spoiled and excerpts is not None else None
    finally:
        strategy.local_parts([])  # This makes it safe to write.
        for tensor, original in originals:
            tensor.copy_(original)
    if is_spoiled:
        strategy.share_parts(parameters)


def _is_spoiled(part: Tensor, excerpt: Tensor | None) -> bool:
    if part.is_sparse:
        return False
    has_meant_infinity = excerpt is not None and bool(excerpt.isinf().any())
    return bool(part.isnan().any() if has_meant_infinity else not part.isfinite().all())


def _stand_in(part: Tensor, excerpt: Any) -> Tensor:
    """The earlier values if all were kept. Else those that are still sound, and draws from the excerpt for the rest."""
    if excerpt is not None and len(excerpt) == part.numel():
        return excerpt.view(part.shape)
    generator = torch.Generator().manual_seed(0)
    if excerpt is None or not (excerpt := excerpt[excerpt.isfinite()]).numel():
        excerpt = (0.02 * torch.randn(1024, generator=generator)).to(part.device, part.dtype)
    drawn = excerpt[torch.randint(len(excerpt), part.shape, generator=generator, dtype=torch.int32).to(excerpt.device)]
    return torch.where(part.abs() <= 100 * (1 + excerpt.abs().max()), part, drawn)
