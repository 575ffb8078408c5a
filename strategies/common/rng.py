"""The state of the global random generators of Python, NumPy and torch: reading it, and putting it back."""

import ctypes
import functools
import importlib.util
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

RandomState = dict[str, Any]
_CPU = torch.device("cpu")


def seed_host(seed: int) -> None:
    """Seed the generators on the CPU, and leave those of the accelerators alone."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy_random := _numpy_random():
        numpy_random.seed(seed % 2**32)


def seed(value: int, device: torch.device) -> None:
    """Seed the generators on the CPU and that of `device`. It is cheap enough for every step."""
    seed_host(value)
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[index].manual_seed(value)
    elif device.type == "mps":
        torch.mps.manual_seed(value)


def capture(device: torch.device = _CPU) -> RandomState:
    """The state of the CPU's generators and of `device`'s, in types that a checkpoint can hold."""
    state: RandomState = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy_random := _numpy_random():
        kind, keys, *rest = numpy_random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    if device.type in ("cuda", "mps"):
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def restore(state: RandomState, device: torch.device = _CPU) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state and (numpy_random := _numpy_random()):
        numpy_random.set_state(state["numpy"])
    if device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)


def torch_fingerprint(device: torch.device) -> bytes:
    """It changes when torch draws, and is cheap enough for every step."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return b"".join(ctypes.string_at(state.data_ptr(), len(state)) for state in states)


def host_fingerprint() -> object:
    """It changes when Python or NumPy draws."""
    return {name: state for name, state in capture().items() if name != "torch"}


@contextmanager
def isolated(device: torch.device = _CPU) -> Iterator[RandomState]:
    """Whatever is drawn or seeded inside is forgotten afterwards. Yields the state that comes back."""
    state = capture(device)
    try:
        yield state
    finally:
        restore(state, device)


def state_of(generator: Any) -> Any:
    """The state of a generator of Python's, NumPy's or torch's. None for any other object."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if type(generator) is random.Random:
        return generator.getstate()
    if (numpy_random := _numpy_random()) and isinstance(generator, numpy_random.RandomState):
        return generator.get_state()
    return generator.bit_generator.state if numpy_random and isinstance(generator, numpy_random.Generator) else None


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


@functools.cache
def _numpy_random() -> Any:
    return importlib.import_module("numpy.random") if importlib.util.find_spec("numpy") else None
