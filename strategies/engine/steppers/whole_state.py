"""Giving every rank the state that the owners hold, for an optimizer's code that expects all of it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.optimizer_contents import OptimizerContents, Path
from fulmen.strategies.common.optimizers import parameters_of


def complete_state(optimizer: Optimizer, owners: Mapping[Tensor, int], group: Group) -> None:
    """Fill the optimizer's tables with the other ranks' entries, on the CPU. Every rank must call this."""
    contents, parameters = OptimizerContents(optimizer), parameters_of(optimizer)
    tables: dict[Path, list[tuple[Any, Any]]] = {}
    for parameter in dict.fromkeys(parameters):
        entries = [
            (path, type(key) is int, contents.tables[path][key]) for path, key in contents.entries(parameter).items()
        ]
        if parameter in owners:
            entries = group.broadcast(entries, owners[parameter], "an optimizer's state")
        for path, is_by_id, value in entries:
            tables.setdefault(path, []).append((id(parameter) if is_by_id else parameter, value))
    for path, items in tables.items():
        table = contents.dicts[path]
        for key, value in items:  # in the parameters' order, on which a list of the table's values relies
            table.pop(key, None)
            table[key] = value


@contextmanager
def with_complete_state(optimizer: Optimizer, owners: Mapping[Tensor, int], group: Group) -> Iterator[None]:
    complete_state(optimizer, owners, group)
    try:
        yield
    finally:
        drop_state_of_others(optimizer, owners, group.rank)


def drop_state_of_others(optimizer: Optimizer, owners: Mapping[Tensor, int], rank: int) -> None:
    contents = OptimizerContents(optimizer)
    for parameter in parameters_of(optimizer):
        if owners.get(parameter, rank) != rank:
            contents.drop_state(parameter)
