"""A module's layers with their parameter counts, sizes and operations, as numbers and as a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fulmen.callbacks.summary.example_input import example_input, undisturbed
from fulmen.strategies.common.errors import require_int
from fulmen.strategies.common.names import plain_name

if TYPE_CHECKING:
    from fulmen.module import Module

UNKNOWN_SIZE = "?"
#: A heading, and a cell for each layer.
Column = tuple[str, list[str]]


class LayerSummary:
    """One layer. It notes the shapes of its first forward pass from now on."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.in_size: str | list[Any] = UNKNOWN_SIZE
        self.out_size: str | list[Any] = UNKNOWN_SIZE
        self._hook_handle = None
        if not isinstance(module, torch.jit.ScriptModule):
            self._hook_handle = module.register_forward_hook(self._record, with_kwargs=True)

    def _record(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        inputs = (*args, *kwargs.values())
        self.in_size = parse_batch_shape(inputs[0] if len(inputs) == 1 else inputs)
        self.out_size = parse_batch_shape(output)
        self.detach_hook()

    def detach_hook(self) -> None:
        if self._hook_handle is not None:
            self._hook_handle.remove()

    @property
    def layer_type(self) -> str:
        return type(self._module).__name__

    @property
    def num_parameters(self) -> int:
        return _count(self._module.parameters())

    @property
    def training(self) -> bool:
        return self._module.training

    @property
    def is_lazy(self) -> bool:
        return any(map(is_lazy, self._module.parameters()))


class ModelSummary:
    """The layers of `model` down to `max_depth` (-1: all). `str` gives the table.

    If the model has an `example_input_array`, one forward pass finds the sizes, under the Trainer's `precision` if
    that is given. Under full sharding every rank must take part in it.
    """

    def __init__(self, model: Module, max_depth: int = 1, *, precision: str = "", count_flops: bool = True) -> None:
        require_int("max_depth", max_depth, -1)
        self._model = model
        self._max_depth = max_depth
        self._precision = precision
        self._counts_flops = count_flops
        #: For each layer's path, and for "Global", the operations by kind.
        self._flops: dict[str, dict[Any, int]] = {}
        self._layer_summary = self.summarize()

    @property
    def named_modules(self) -> list[tuple[str, nn.Module]]:
        return list(_layers(self._model, self._max_depth, set())) if self._max_depth else []

    @property
    def layer_names(self) -> list[str]:
        return list(self._layer_summary)

    @property
    def layer_types(self) -> list[str]:
        return self._of_layers("layer_type")

    @property
    def in_sizes(self) -> list[Any]:
        return self._of_layers("in_size")

    @property
    def out_sizes(self) -> list[Any]:
        return self._of_layers("out_size")

    @property
    def param_nums(self) -> list[int]:
        return self._of_layers("num_parameters")

    @property
    def training_modes(self) -> list[bool]:
        return self._of_layers("training")

    def _of_layers(self, attribute: str) -> list[Any]:
        return [getattr(layer, attribute) for layer in self._layer_summary.values()]

    @property
    def total_training_modes(self) -> dict[str, int]:
        modes = [layer.training for _, layer in _layers(self._model, -1, set())]
        return {"train": sum(modes), "eval": len(modes) - sum(modes)}

    @property
    def total_parameters(self) -> int:
        return _count(self._model.parameters())

    @property
    def trainable_parameters(self) -> int:
        return _count(parameter for parameter in self._model.parameters() if parameter.requires_grad)

    @property
    def total_layer_params(self) -> int:
        return sum(self.param_nums)

    @property
    def model_size(self) -> float:
        """The megabytes of the parameters."""
        return sum(_count([parameter]) * parameter.dtype.itemsize for parameter in self._model.parameters()) / 1e6

    @property
    def total_flops(self) -> int:
        return sum(self._flops.get("Global", {}).values())

    @property
    def flop_counts(self) -> dict[str, dict[Any, int]]:
        return {name: self._flops.get(f"{type(self._model).__name__}.{name}", {}) for name in self.layer_names}

    def summarize(self) -> dict[str, LayerSummary]:
        summaries = {name: LayerSummary(layer) for name, layer in self.named_modules}
        # A forward pass would initialise lazy parameters, and cannot use those on the meta device.
        can_run = not any(is_lazy(parameter) or parameter.is_meta for parameter in self._model.parameters())
        self._has_run = can_run and self._model.example_input_array is not None
        try:
            if self._has_run:
                self._forward_example_input()
        finally:
            for summary in summaries.values():
                summary.detach_hook()
        return summaries

    def _forward_example_input(self) -> None:
        model = self._model
        with undisturbed(model), torch.no_grad(), ExitStack() as stack:
            if self._precision.endswith("mixed"):
                dtype = torch.bfloat16 if self._precision.startswith("bf16") else torch.float16
                stack.enter_context(torch.autocast(model.device.type, dtype))
            example = example_input(model, model.example_input_array)
            if self._counts_flops:
                from torch.utils.flop_counter import FlopCounterMode

                counter = stack.enter_context(FlopCounterMode(display=False))
            if isinstance(example, Mapping):
                model(**example)
            else:
                model(*(example if isinstance(example, list | tuple) else [example]))
        if self._counts_flops:
            self._flops = {plain_name(path): counts for path, counts in counter.get_flop_counts().items()}

    def _get_summary_data(self) -> list[Column]:
        layers = self._layer_summary.values()
        columns = {
            " ": [str(number) for number in range(len(layers))],
            "Name": self.layer_names,
            "Type": self.layer_types,
            "Params": [UNKNOWN_SIZE if layer.is_lazy else f"{layer.num_parameters:,}" for layer in layers],
            "Mode": ["train" if layer.training else "eval" for layer in layers],
        }
        if self._counts_flops:
            columns["FLOPs"] = [f"{sum(counts.values()):,}" for counts in self.flop_counts.values()]
        if self._has_run:
            columns["In sizes"] = [_shape_text(size) for size in self.in_sizes]
            columns["Out sizes"] = [_shape_text(size) for size in self.out_sizes]
        return list(columns.items())

    def __repr__(self) -> str:
        totals = self.total_parameters, self.trainable_parameters, self.model_size, self.total_training_modes
        return format_summary(*totals, self.total_flops, *self._get_summary_data())


def summarize(lightning_module: Module, max_depth: int = 1) -> ModelSummary:
    return ModelSummary(lightning_module, max_depth)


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


def parse_batch_shape(batch: Any) -> str | list[Any]:
    """The shape of a tensor or an array, and a list of such for a collection. "?" for anything else."""
    if isinstance(batch, Mapping | list | tuple):
        return [parse_batch_shape(part) for part in (batch.values() if isinstance(batch, Mapping) else batch)]
    return list(batch.shape) if hasattr(batch, "shape") else UNKNOWN_SIZE


# Text


def format_summary(
    total: int, trainable: int, megabytes: float, modes: Mapping[str, int], flops: int, *columns: Column
) -> str:
    """The table, and the totals under it."""
    aligned = []
    for heading, cells in columns:
        if heading.strip():  # The rows need no numbers.
            width = max(len(text) for text in (heading, *cells))
            align = str.rjust if heading in ("Params", "FLOPs") else str.ljust
            aligned.append([align(text, width) for text in (heading, "-" * width, *cells)])
    rows = ["  ".join(row).rstrip() for row in zip(*aligned, strict=True)]
    return "\n".join([*rows, format_totals(total, trainable, megabytes, modes, flops, columns)])


def format_totals(
    total: int, trainable: int, megabytes: float, modes: Mapping[str, int], flops: int, columns: Sequence[Column]
) -> str:
    lazy = " Lazy parameters are not counted." if UNKNOWN_SIZE in dict(columns).get("Params", []) else ""
    operations = f"\n{flops:,} floating-point operations on the example input." if flops else ""
    return (
        f"{total:,} parameters ({get_formatted_model_size(megabytes)} MB): "
        f"{trainable:,} trainable, {total - trainable:,} frozen.{lazy}\n"
        f"{modes['train']} modules in train mode, {modes['eval']} in eval mode.{operations}"
    )


def _shape_text(shape: Any) -> str:
    return str(shape).replace("'", "")


def get_formatted_model_size(total_model_size: float) -> str:
    return format(total_model_size, ",.3f")


def get_human_readable_count(number: int) -> str:
    """A count in thousands, millions, billions or trillions, such as "1.2 K" or "123 M"."""
    for unit, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if number >= size:
            return f"{int(number // size):,} {unit}" if number >= 100 * size else f"{number / size:.1f} {unit}"
    return f"{int(number)}  "
