"""Helpers for the global random generators."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fulmen.data.seeding import derive_seed, seed_everything
from fulmen.strategies.common import rng
from fulmen.utilities import rank_zero_only

min_seed_value, max_seed_value = 0, 2**32 - 1


def reset_seed() -> None:
    """Seed again with the last value of `seed_everything`, if it was called."""
    if "PL_GLOBAL_SEED" in os.environ:
        seed_everything(verbose=False)


def capture_all(include_cuda: bool = True) -> rng.RandomState:
    has_cuda = include_cuda and torch.cuda.is_available()
    return rng.capture() | {"torch.cuda": torch.cuda.get_rng_state_all() if has_cuda else []}


def restore_all(rng_state_dict: rng.RandomState) -> None:
    rng.restore(rng_state_dict)
    torch.cuda.set_rng_state_all(rng_state_dict.get("torch.cuda", []))


@contextmanager
def isolate_rng(include_cuda: bool = True) -> Iterator[None]:
    """Whatever is drawn or seeded inside is forgotten afterwards."""
    states = capture_all(include_cuda)
    try:
        yield
    finally:
        restore_all(states)


def pl_worker_init_function(worker_id: int, rank: int | None = None) -> None:
    """A `worker_init_fn` that gives each worker of each rank its own draws. The Trainer's loaders need none."""
    rank = getattr(rank_zero_only, "rank", 0) if rank is None else rank
    rng.seed_host(derive_seed(torch.initial_seed(), worker_id, rank))
