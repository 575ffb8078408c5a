"""The arithmetic of power-function averages, after Karras et al. (2024).

A *profile* says how much each step weighs in an average. Of T steps, the first k together weigh (k / T)^(exponent + 1).
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen.strategies.common.errors import ConfigurationError

#: The width of the plain mean of all steps, which is 1 / sqrt(12), rounded up.
WIDEST = 0.2887
#: `misfit` compares profiles at this many steps at most.
_SAMPLED_STEPS = 20_000
#: The factors multiply the float32 rounding errors of the stored averages by their norm, so it is kept under this.
_LARGEST_NORM = 100


class Profile(NamedTuple):
    step: int
    sigma_rel: float


def require_width(width: Any, setting: str = "sigma_rel") -> float:
    value = width.item() if isinstance(width, Tensor) and width.numel() == 1 else width
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= WIDEST:
        raise ConfigurationError(
            f"{setting}={width!r} is out of range. Give a width above 0 and at most {WIDEST}, such as 0.075: it is a "
            "fraction of the run, not a decay."
        )
    return float(value)


def require_widths(widths: Any) -> tuple[float, ...]:
    try:
        listed = [] if isinstance(widths, str) else list(widths)
    except TypeError:
        listed = [widths]
    checked = tuple(require_width(width, f"sigma_rels[{place}]") for place, width in enumerate(listed))
    if not checked or len({f"{width:g}" for width in checked}) < len(checked):
        raise ConfigurationError(f"sigma_rels={widths!r} is not valid. Give different widths, such as (0.05, 0.10).")
    return checked


def exponent_of(sigma_rel: float) -> float:
    """The largest g with sigma_rel^2 = (g + 1) / ((g + 2)^2 (g + 3)). That function falls between these bounds."""
    low, high = -0.25, min(1 / sigma_rel, 1e100)
    for _ in range(100):
        middle = (low + high) / 2
        if math.sqrt((middle + 1) / (middle + 3)) / (middle + 2) > sigma_rel:
            low = middle
        else:
            high = middle
    return high


def decay_at(step: int, exponent: float) -> float:
    return (1 - 1 / step) ** (exponent + 1)


def coefficients(stored: Sequence[Profile], target: Profile) -> list[float]:
    """The factors, with a sum of 1, by which the `stored` averages come closest to the `target`."""
    if target in stored:
        return [float(profile == target) for profile in stored]
    products = _inner_products([*stored, target])
    among_stored, with_target = products[:-1, :-1], products[:-1, -1]
    for ridge in (0, *(10.0**power for power in range(-14, 1))):  # Nearly equal profiles need one above 0.
        solution, _ = torch.linalg.solve_ex(among_stored + ridge * among_stored.diag().diag(), with_target)
        factors = solution / solution.sum()
        if factors.norm() <= _LARGEST_NORM:
            break
    return factors.tolist()


def _inner_products(profiles: Sequence[Profile]) -> Tensor:
    exponent_by_width = {width: exponent_of(width) for width in {profile.sigma_rel for profile in profiles}}
    pairs = [(step, exponent_by_width[width]) for step, width in profiles]
    steps, exponents = torch.tensor(pairs, dtype=torch.float64, device="cpu").T
    other_steps, other_exponents = steps[:, None], exponents[:, None]
    later_step = torch.maximum(steps, other_steps)
    later_exponent = torch.where(steps > other_steps, exponents, other_exponents)
    overlap = (torch.minimum(steps, other_steps) / later_step) ** later_exponent
    return (exponents + 1) * (other_exponents + 1) * overlap / ((exponents + other_exponents + 1) * later_step)


def misfit(stored: Sequence[Profile], factors: Sequence[float], target: Profile) -> float:
    """The error to expect, as a fraction of the distance between the target and the live weights.

    It is exact for weights that take independent random steps. An average lags behind the live weights by each of
    those steps, times what the steps before it weigh.
    """
    count = min(target.step, _SAMPLED_STEPS)
    steps = torch.linspace(0, target.step - 1, count, dtype=torch.float64, device="cpu").round()

    def weight_up_to(profile: Profile) -> Tensor:
        return (steps / profile.step).clamp(max=1) ** (exponent_of(profile.sigma_rel) + 1)

    wanted = weight_up_to(target)
    error = wanted.clone()
    for profile, factor in zip(stored, factors, strict=True):
        error -= factor * weight_up_to(profile)
    return float(error.norm() / wanted.norm().clamp(min=1e-6))  # A very narrow average is the live weights.
