"""What `Trainer.plan` returns, and how it is printed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fulmen.planner.footprint import Footprint
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.memory import read_size, size_text

_HEADINGS = {"ema": "EMA", "offload_traffic": "Offload traffic"}
_ALWAYS = ("parameters", "gradients", "optimizer", "ema", "activations", "buffers", "peak", "traffic")
_IF_USED = ("host", "disk", "offload_traffic")
#: The share of a budget that a plan leaves free, unless it is told otherwise.
_HEADROOM = 0.1


class Budget(NamedTuple):
    """One device's bytes, and those of them that a plan leaves free."""

    total: int
    headroom: int

    @property
    def room(self) -> int:
        return self.total - self.headroom

    def __str__(self) -> str:
        return (
            f"Of {size_text(self.total)}, a plan may take {size_text(self.room)}. That leaves "
            f"{size_text(self.headroom)} ({self.headroom / self.total:.0%}) of headroom for what is not counted, such "
            "as the allocator's cache."
        )


@dataclass(frozen=True)
class Option:
    """A way to run within the budget."""

    #: What to give the Trainer in place of its present arguments of these names, after `import fulmen as L`.
    arguments: str
    #: For the training loader, if it must change.
    batch_size: int | None
    footprint: Footprint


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
    #: The bytes of the budget that are left free.
    headroom: int = 0
    #: What `advice` describes: the best strategy if there is one, and then the remedies.
    options: list[Option] = field(default_factory=list)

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


def read_budget(budget: object, headroom: object = None) -> Budget:
    """`headroom` is a share of the budget, or a size."""
    total = read_size("budget", budget)
    headroom = _HEADROOM if headroom is None else headroom
    is_share = isinstance(headroom, int | float) and 0 <= headroom < 1
    left_free = round(total * headroom) if is_share else read_size("headroom", headroom)  # type: ignore[operator]
    if left_free >= total:
        raise ConfigurationError(f"headroom={headroom!r} leaves nothing of budget={budget!r}. Give less.")
    return Budget(total, left_free)
