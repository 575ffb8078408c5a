"""Prints the table of the module's layers with Rich."""

from typing import Any

from fulmen.callbacks.model_summary import ModelSummary
from fulmen.callbacks.summary.layers import Column, format_totals
from fulmen.strategies.common.errors import reject_unknown, require_extra


class RichModelSummary(ModelSummary):
    """ModelSummary as a Rich table, with a column of FLOPs. `header_style` is the Rich style of its first row."""

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        require_extra(type(self).__name__, "rich", "rich")
        if self.summarize is RichModelSummary.summarize:
            reject_unknown(RichModelSummary, summarize_kwargs.keys() - {"header_style"})
        super().__init__(max_depth, **summarize_kwargs)

    @staticmethod
    def summarize(
        summary_data: list[Column],
        total_parameters: int,
        trainable_parameters: int,
        model_size: float,
        total_training_modes: dict[str, int],
        total_flops: int = 0,
        **summarize_kwargs: Any,
    ) -> None:
        import rich
        from rich.table import Table
        from rich.text import Text

        table = Table(header_style=summarize_kwargs.get("header_style", "bold"))
        for heading, _ in summary_data:
            table.add_column(heading, justify="right" if heading in ("Params", "FLOPs") else "left", overflow="fold")
        for row in zip(*(cells for _, cells in summary_data), strict=True):
            table.add_row(*map(Text, row))  # As plain strings, shapes and names would be read as markup.
        totals = total_parameters, trainable_parameters, model_size, total_training_modes, total_flops
        rich.get_console().print(table, Text(format_totals(*totals, summary_data)))
