"""Telling apart the samples that make a batch fail, by replaying parts of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fulmen.strategies.common.tree import map_batch, tree_map

_MOST_TRIALS = 64
_SINGLES_TRIED = 8

#: Takes, for each row, the position of the sample that fills it. Says if the step is finite, or None if it cannot run.
Trial = Callable[[list[int]], bool | None]


@dataclass
class Narrowed:
    #: Each of these makes the step fail, or they do so together.
    faulty: list[int]
    #: A batch of the same size from healthy samples only.
    healthy: list[int] | None
    #: No time was left to clear some of the faulty ones.
    is_rough: bool = False


def narrow(size: int, trial: Trial, has_time: Callable[[], bool]) -> Narrowed | None:
    """None if no part of the batch can be run.

    Each trial has the batch's size, and the samples that it tries keep their rows. So they get the same dropout, and
    the layers the same shapes.
    """
    everything = list(range(size))
    outcomes = []
    for part in _parts_to_try(everything):
        outcomes.append(trial(_filled(size, part, part)))
        if outcomes[-1] or not has_time():
            break
    if not any(outcomes):
        return Narrowed(everything, None, not has_time()) if False in outcomes else None
    healthy, result = part, Narrowed([], _filled(size, part, part))
    waiting = [[position for position in everything if position not in healthy]]
    trials = len(outcomes)
    while waiting:
        suspects = waiting.pop()
        is_over = len(suspects) > 1 and (trials >= _MOST_TRIALS or not has_time())
        failing = []
        if len(suspects) > 1 and not is_over:
            failing = [half for half in _halves(suspects) if not trial(_filled(size, half, healthy))]
            trials += 2
        result.is_rough |= is_over
        result.faulty += [] if failing else suspects
        waiting += reversed(failing)
    return result


def _parts_to_try(positions: list[int]) -> list[list[int]]:
    halves = _halves(positions)
    quarters = [quarter for half in halves for quarter in _halves(half)]
    singles = [[position] for position in positions[:: max(1, len(positions) // _SINGLES_TRIED)]]
    parts = dict.fromkeys(tuple(part) for part in (*halves, *quarters, *singles) if part)
    return [list(part) for part in parts]


def _halves(positions: list[int]) -> list[list[int]]:
    return [positions[: len(positions) // 2], positions[len(positions) // 2 :]]


def _filled(size: int, kept: list[int], others: list[int]) -> list[int]:
    stays = set(kept)
    return [position if position in stays else others[position % len(others)] for position in range(size)]


def take_rows(batch: Any, order: list[int]) -> tuple[Any, float]:
    """`batch` with its samples in this order, and the share of its tensors that have a row for each sample."""
    size, has_rows = len(order), []

    def is_texts(value: Any) -> bool:
        return type(value) in (list, tuple) and len(value) == size and all(isinstance(item, str) for item in value)

    def take(value: Any) -> Any:
        if is_texts(value):
            has_rows.append(True)
            return type(value)(value[position] for position in order)
        if not value.ndim:
            return value
        has_rows.append(len(value) == size)
        return value[order] if has_rows[-1] else value

    def is_array(value: Any) -> bool:
        return type(value).__module__ == "numpy" and hasattr(value, "ndim")

    rows = map_batch(tree_map(lambda value: is_texts(value) or is_array(value), take, batch), Tensor, take)
    return rows, sum(has_rows) / max(1, len(has_rows))
