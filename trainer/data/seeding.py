"""A run's random numbers: the seed, seeds derived from it, and a separate stream for each data rank."""

import hashlib
import os

import torch

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.rng import RandomState, capture, restore, seed_host
from fulmen.utilities import rank_zero_info


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seed Python, NumPy and torch, and return the seed: by default `PL_GLOBAL_SEED`, or 0.

    `workers` is needless: loader workers are always seeded, differently on each rank.
    """
    given = os.environ.get("PL_GLOBAL_SEED", 0) if seed is None else seed
    try:
        seed = int(given)
    except (TypeError, ValueError):
        seed = -1
    if not 0 <= seed < 2**32:
        raise ConfigurationError(f"{given!r} is not a valid seed. Give a whole number from 0 to {2**32 - 1}.")
    if verbose:
        rank_zero_info(f"Seed: {seed}")
    os.environ["PL_GLOBAL_SEED"] = str(seed)  # Copies of this script that Fulmen starts inherit it.
    seed_host(seed)
    torch.manual_seed(seed)
    return seed


def derive_seed(*parts: object) -> int:
    """A seed that depends on all of `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def fingerprint(state: RandomState) -> int:
    return derive_seed({name: value.tolist() if torch.is_tensor(value) else value for name, value in state.items()})


def is_shared(group: Group, device: torch.device) -> bool:
    """Whether there are several ranks, and all would draw the same numbers."""
    return group.size > 1 and len(set(group.gather(fingerprint(capture(device)), "seeding"))) == 1


def separate_ranks(group: Group, device: torch.device) -> None:
    """Give each rank its own draws. Rank 0 goes on as a single process would."""
    if group.rank > 0:
        branch_from(capture(device), group.rank)


def branch_from(state: RandomState, *labels: int) -> None:
    """Seed the global generators with a new stream, which depends on `state` and `labels` alone."""
    seed = derive_seed(fingerprint(state), *labels)
    seed_host(seed)
    torch.manual_seed(seed)


def rejoin_ranks(group: Group, device: torch.device) -> None:
    """Give every rank the state of rank 0, so that the rest of the script draws the same on all of them."""
    restore(group.broadcast(capture(device), 0, "seeding"), device)
