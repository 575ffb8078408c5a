"""What `Trainer.plan` returns, and how it is printed."""

import math
import re
from dataclasses import dataclass
from numbers import Real

from fulmen.planner.footprint import Footprint
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.memory import size_text

_HEADINGS = {"ema": "EMA", "offload_traffic": "Offload traffic"}
_ALWAYS = ("parameters", "gradients", "optimizer", "ema", "activations", "buffers", "peak", "traffic")
_IF_USED = ("host", "disk", "offload_traffic")


@dataclass(frozen=True)
class Plan:
    """The expected memory and traffic of one rank. `plan["fsdp"].peak` is in bytes."""

    parameters: int
    trainable: int
    devices: int
    accelerator: str
    precision: str
    accumulate_grad_batches: int
    strategies: dict[str, Footprint]
    #: The row of the Trainer's own strategy.
    current: str
    #: False if the step could not be run, so that activations are missing.
    is_traced: bool
    budget: int | None
    #: The cheapest strategy that fits in the budget, if there is one.
    best: str | None
    advice: str
    notes: list[str]

    def __getitem__(self, strategy: str) -> Footprint:
        if strategy not in self.strategies:
            raise KeyError(f"For devices={self.devices}, the plan has {list(self.strategies)}, and no {strategy!r}.")
        return self.strategies[strategy]

    def __str__(self) -> str:
        title = (
            f"{self.parameters:,} parameters ({self.trainable:,} trained), devices={self.devices} "
            f"({self.accelerator}), precision={self.precision}, accumulate_grad_batches={self.accumulate_grad_batches}"
        )
        legend = "Memory is the fullest rank's, and traffic what it sends for one update. * is this Trainer's strategy."
        hint = "Give a budget, such as 80GB, for the cheapest strategy that fits."
        return "\n".join([title, "", *_aligned(self._table()), "", legend, *self.notes, self.advice or hint])

    def _table(self) -> list[list[str]]:
        used = [column for column in _IF_USED if any(getattr(row, column) for row in self.strategies.values())]
        columns = [*_ALWAYS, *used]
        table = [["Strategy", *(_HEADINGS.get(column, column.capitalize()) for column in columns)]]
        for name, row in self.strategies.items():
            label = f"{name} *" if name == self.current else name
            table.append([label, *(self._cell(row, column) for column in columns)])
        return table

    def _cell(self, row: Footprint, column: str) -> str:
        if column == "activations" and not self.is_traced:
            return "?"
        nbytes = getattr(row, column)
        return size_text(nbytes) if nbytes else "-"


def _aligned(table: list[list[str]]) -> list[str]:
    """The lines of a table, with names to the left and figures to the right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in table]


def read_size(size: object) -> int:
    """Bytes, from a number or from text such as "80GB" or "23.5 GiB"."""
    nbytes = float(size) if isinstance(size, Real) else 0.0
    if isinstance(size, str) and (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt])(i?)b\s*", size.lower())):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        nbytes = float(number) * base ** ("kmgt".index(prefix) + 1)
    if not 1024 <= nbytes < math.inf:  # a bare 80 surely does not mean bytes
        raise ConfigurationError(
            f"budget={size!r} is not valid. Give the memory of one device, in bytes or as text: '80GB', '23.5GiB'."
        )
    return int(nbytes)
