"""Prints a table of the module's layers when fitting starts."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fulmen.callbacks.base import Callback
from fulmen.callbacks.example_input import example_input, undisturbed
from fulmen.strategies.common.errors import require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class ModelSummary(Callback):
    """Lists the layers down to `max_depth` (-1: all, 0: no table), with sizes if `example_input_array` is set."""

    def __init__(self, max_depth: int = 1) -> None:
        require_int("max_depth", max_depth, -1)
        self._max_depth = max_depth

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._max_depth:
            return
        layers = dict(_layers(pl_module, self._max_depth, set()))
        sizes = _sizes(pl_module, layers, trainer.precision)  # On every rank, because a forward pass may communicate.
        if trainer.is_global_zero:
            logging.getLogger("fulmen").info("%s\n%s", _table(layers, sizes), _totals(pl_module))


def _layers(module: nn.Module, depth: int, seen: set[nn.Module], prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        layer = getattr(child, "_orig_mod", child)  # Look through torch.compile's wrapper.
        if layer not in seen:
            seen.add(layer)
            yield prefix + name, layer
            if depth != 1:
                yield from _layers(layer, depth - 1, seen, f"{prefix}{name}.")


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters if not is_lazy(parameter))


def _table(layers: dict[str, nn.Module], sizes: dict[str, list[str]]) -> str:
    headings = ["Name", "Type", "Params", "Mode"]
    if sizes:
        headings += ["In sizes", "Out sizes"]
    rows = [headings]
    for name, layer in layers.items():
        count = "?" if any(map(is_lazy, layer.parameters())) else f"{_count(layer.parameters()):,}"
        row = [name, type(layer).__name__, count, "train" if layer.training else "eval"]
        if sizes:
            row += sizes.get(name, ["?", "?"])
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = []
    for row in rows:
        cells = [
            text.rjust(width) if heading == "Params" else text.ljust(width)
            for heading, text, width in zip(headings, row, widths, strict=True)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _totals(module: nn.Module) -> str:
    parameters = [parameter for parameter in module.parameters() if not is_lazy(parameter)]
    total = _count(parameters)
    trainable = _count(parameter for parameter in parameters if parameter.requires_grad)
    megabytes = sum(parameter.numel() * parameter.element_size() for parameter in parameters) / 1e6
    modes = [layer.training for _, layer in _layers(module, -1, set())]
    lazy = " Lazy parameters are not counted." if any(map(is_lazy, module.parameters())) else ""
    return (
        f"{total:,} parameters ({megabytes:,.3f} MB): {trainable:,} trainable, {total - trainable:,} frozen.{lazy}\n"
        f"{modes.count(True)} modules in train mode, {modes.count(False)} in eval mode."
    )


def _sizes(module: Module, layers: dict[str, nn.Module], precision: str) -> dict[str, list[str]]:
    """The shapes into and out of each layer that the example input reaches."""
    sizes: dict[str, list[str]] = {}
    if module.example_input_array is None:
        return sizes
    # A forward pass would initialise lazy parameters, and cannot use those on the meta device.
    if any(is_lazy(parameter) or parameter.is_meta for parameter in module.parameters()):
        return sizes

    def record(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        inputs = (*args, *kwargs.values())
        sizes.setdefault(name, [_shape(inputs[0] if len(inputs) == 1 else inputs), _shape(output)])

    with undisturbed(module), torch.no_grad(), ExitStack() as stack:
        for name, layer in layers.items():
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_hook(partial(record, name), with_kwargs=True))
        if precision.endswith("mixed"):
            dtype = torch.bfloat16 if precision.startswith("bf16") else torch.float16
            stack.enter_context(torch.autocast(module.device.type, dtype))
        example = example_input(module, module.example_input_array)
        if isinstance(example, Mapping):
            module(**example)
        elif isinstance(example, (list, tuple)):
            module(*example)
        else:
            module(example)
    return sizes


def _shape(value: Any) -> str:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_shape, value))}]"
    return str(list(value.shape)) if isinstance(value, Tensor) else "?"
