"""What decides a DataLoader's order besides the global random state: its generators, and samplers with a state_dict."""

import copy
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from fulmen.data.iterable import is_stateful, samplers_of


def capture(loader: DataLoader[Any]) -> list[Any]:
    return [_state_of(part) for part in _parts(loader)]


def restore(loader: DataLoader[Any], states: list[Any]) -> None:
    for part, state in zip(_parts(loader), states, strict=False):
        _set_state(part, state)


@contextmanager
def keeping_generators(loader: DataLoader[Any]) -> Iterator[None]:
    """What the samplers draw from their own generators inside is forgotten afterwards."""
    states = [(part, _state_of(part)) for part in _parts(loader) if _is_generator(part)]
    yield
    for part, state in states:
        _set_state(part, state)


def _parts(loader: DataLoader[Any]) -> list[Any]:
    """Checkpoints hold the states in this order."""
    parts = [loader.generator] if _is_generator(loader.generator) else []
    samplers = samplers_of(loader)
    stateful_ids = {id(sampler) for sampler in samplers if is_stateful(sampler)}
    for sampler in samplers:
        if id(sampler) in stateful_ids:
            parts.append(sampler)
        else:
            attributes = getattr(sampler, "__dict__", {}).values()
            parts += [value for value in attributes if id(value) in stateful_ids or _is_generator(value)]
    return parts


def _is_generator(value: Any) -> bool:
    """Whether `value` is a random generator of NumPy, torch or Python that has a state."""
    kind = type(value)
    is_numpys = kind.__module__.startswith("numpy.random") and kind.__name__ in ("Generator", "RandomState")
    return is_numpys or isinstance(value, torch.Generator) or kind is random.Random


def _state_of(part: Any) -> Any:
    if is_stateful(part):
        return copy.deepcopy(part.state_dict())
    if hasattr(part, "bit_generator"):
        # NumPy's state has 128-bit numbers, so it is stored as text.
        return json.dumps(part.bit_generator.state, default=lambda array: array.tolist())
    return part.getstate() if isinstance(part, random.Random) else part.get_state()


def _set_state(part: Any, state: Any) -> None:
    if is_stateful(part):
        part.load_state_dict(copy.deepcopy(state))
    elif hasattr(part, "bit_generator"):
        part.bit_generator.state = json.loads(state)
    elif isinstance(part, random.Random):
        part.setstate(state)
    else:
        part.set_state(state)
