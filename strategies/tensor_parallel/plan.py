"""Reading a plan: which layers it splits, and whether their sizes allow that. Nothing here needs a process."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from fulmen.strategies.common.errors import ConfigurationError, suggest
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.tensor_parallel.styles import STYLES, PackedColwise

#: From patterns to a style, its name, or several of those.
Plan = Mapping[str, Any]
#: The styles of each layer, by its name, in the order in which they act on its input.
Styles = dict[str, list[ParallelStyle]]

#: The attributes in which attention layers keep the width of a head, and the number of heads.
_HEAD_WIDTHS = ("head_dim", "head_size", "head_width", "attention_head_size", "d_head", "dim_head", "d_k")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")
_SPLITTING = ColwiseParallel, RowwiseParallel


def named_layers(module: nn.Module) -> dict[str, nn.Module]:
    return {plain_name(name): layer for name, layer in module.named_modules()}


def resolve_plan(module: nn.Module, plan: Plan | None, size: int) -> Styles:
    """What `plan` does on `size` ranks. Without one, the plans that transformers' models carry are used."""
    layers = named_layers(module)
    matches = _own_plans(layers) if plan is None else _matches(plan, layers)
    styles: Styles = {}
    for pattern, name, entry in matches:
        for given in entry if isinstance(entry, list | tuple) else [entry]:
            for inner, style in _within_adapter(name, _read_style(pattern, given, layers[name]), layers[name]):
                styles.setdefault(inner, []).append(style)
    for name, found in styles.items():
        found.sort(key=lambda style: isinstance(style, _SPLITTING))
        _check_layer(name, layers[name], found)
    _check_sizes(layers, styles, size)
    shapes = {plain_name(name): value.shape for name, value in module.named_parameters(remove_duplicate=False)}
    for name, dim in split_dims(module, styles).items():
        if (size - 1) * math.ceil(shapes[name][dim] / size) >= shapes[name][dim]:
            raise ConfigurationError(
                f"{name} {list(shapes[name])} is too small to give each of {size} ranks a part. Leave it whole."
            )
    return styles


def split_dims(module: nn.Module, styles: Styles) -> dict[str, int]:
    """By parameter name, the dimension that colwise and rowwise styles split."""
    layers = named_layers(module)
    first: dict[Tensor, tuple[str, int]] = {}
    for name, style in _splitting(styles):
        is_colwise, layer = isinstance(style, ColwiseParallel), layers[name]
        for key, parameter in layer.named_parameters(recurse=False):
            if key == "bias" and not is_colwise:
                continue
            dim = int(is_colwise == isinstance(layer, nn.Embedding))
            other, other_dim = first.setdefault(parameter, (f"{name}.{key}", dim))
            if other_dim != dim:
                raise ConfigurationError(
                    f"{other} and {name}.{key} are one tied weight, and the plan splits it in two ways. Use "
                    "'embedding_rowwise' for an embedding and 'vocabulary_colwise' for its head, or leave one out."
                )
    return dict(first.values())


def gives_part(style: ParallelStyle) -> bool:
    """Whether the layer's output is a plain tensor with some of the features."""
    if isinstance(style, PackedColwise):
        return True
    return isinstance(style, ColwiseParallel) and style.use_local_output and _is_features(style.output_layouts)


def takes_part(style: ParallelStyle) -> bool:
    return isinstance(style, RowwiseParallel) and _is_features(style.input_layouts)


def _is_features(layouts: Sequence[Any]) -> bool:
    return getattr(layouts[0], "dim", None) == -1


def _splitting(styles: Styles) -> Iterator[tuple[str, ParallelStyle]]:
    return ((name, style) for name, found in styles.items() for style in found if isinstance(style, _SPLITTING))


def _matching(pattern: str, names: Mapping[str, Any]) -> list[str]:
    """As in torch, a `*` stands within one part of a name."""
    wanted = pattern.split(".")
    parts = {name: name.split(".") for name in names if name.count(".") + 1 == len(wanted)}
    return [name for name in parts if all(map(fnmatchcase, parts[name], wanted)) and (name or not pattern)]


def _matches(plan: Plan, layers: dict[str, nn.Module]) -> Iterator[tuple[str, str, Any]]:
    prefix = "*." if type(layers[""]) is nn.ModuleList else ""  # Fabric keeps its models in a list.
    for pattern, entry in plan.items():
        names = _matching(prefix + plain_name(pattern), layers)
        if not names:
            general = {".".join("*" if part.isdigit() else part for part in name.split(".")) for name in layers}
            general = {name.removeprefix(prefix) for name in general}
            longer = sorted(name for name in general if name.endswith(f".{pattern}"))
            hint = f"Did you mean {longer[0]!r}?" if longer else suggest(pattern, general)
            raise ConfigurationError(f"The plan's pattern {pattern!r} matches no layer of the model. {hint}")
        yield from ((pattern, name, entry) for name in names)


def _own_plans(layers: dict[str, nn.Module]) -> Iterator[tuple[str, str, Any]]:
    """Such a plan names the layers from the base model on, and may name some that this model lacks."""
    for prefix, layer in layers.items():
        plan = getattr(getattr(layer, "config", None), "base_model_tp_plan", None)
        if plan and getattr(layer, "base_model", None) is layer:
            for pattern, entry in plan.items():
                whole_pattern = f"{prefix}.{pattern}".lstrip(".")
                yield from ((whole_pattern, name, entry) for name in _matching(whole_pattern, layers))


def _read_style(pattern: str, given: Any, layer: nn.Module) -> ParallelStyle:
    if isinstance(given, ParallelStyle):
        return copy.copy(given)  # torch's styles note the kind of their layer on themselves
    if not isinstance(given, str) or given not in STYLES:
        raise ConfigurationError(
            f"The plan gives {pattern!r} the style {given!r}, which is unknown. {suggest(str(given), STYLES)} Pass a "
            "plan with those names or with torch's ParallelStyle objects. It may leave layers out."
        )
    # An embedding's input is ids, and what follows it expects all features.
    is_embedding = isinstance(layer, nn.Embedding) and given in ("colwise", "rowwise")
    return STYLES[f"embedding_{given}" if is_embedding else given]()


def _within_adapter(name: str, style: ParallelStyle, layer: Any) -> Iterator[tuple[str, ParallelStyle]]:
    """peft puts its own layer in place of a planned one. That holds the old layer, and LoRA's two matrices."""
    if not (isinstance(style, _SPLITTING) and isinstance(getattr(layer, "base_layer", None), nn.Linear)):
        yield name, style
        return
    if not hasattr(layer, "lora_A") or getattr(layer, "lora_variant", None):
        raise ConfigurationError(f"The plan splits {name}, whose adapter is not plain LoRA. Pass a plan without it.")
    yield f"{name}.base_layer", style
    for adapter in layer.lora_A:
        yield f"{name}.lora_{'B' if isinstance(style, ColwiseParallel) else 'A'}.{adapter}", copy.copy(style)
        if takes_part(style):
            yield f"{name}.lora_dropout.{adapter}", STYLES["on_split_features"]()


def _check_layer(name: str, layer: nn.Module, styles: list[ParallelStyle]) -> None:
    count = sum(isinstance(style, _SPLITTING) for style in styles)
    if count > 1:
        raise ConfigurationError(f"Several of the plan's patterns split {name}. Let only one of them match it.")
    if not count:
        return
    if not isinstance(layer, nn.Linear | nn.Embedding):
        inner = [key for key, child in layer.named_modules() if isinstance(child, nn.Linear)]
        remedy = f"Name its layers, such as '{name}.{inner[0]}'." if inner else "Leave it out."
        raise ConfigurationError(
            f"The plan splits {name}, a {type(layer).__name__}, but only nn.Linear and nn.Embedding can be. {remedy}"
        )
    has_options = getattr(layer, "sparse", False) or getattr(layer, "max_norm", None) is not None
    if has_options or "weight" not in dict(layer.named_parameters(recurse=False)) or any(layer.children()):
        raise ConfigurationError(
            f"The plan splits {name}, which is sparse, has max_norm, is pruned or parametrized, or holds further "
            "layers. That needs its whole weight. Leave it out of the plan."
        )


def _check_sizes(layers: dict[str, nn.Module], styles: Styles, size: int) -> None:
    counts = [(count, what) for name, style in _splitting(styles) for count, what in _to_divide(name, style, layers)]
    for count, what in counts:
        if count % size:
            common = math.gcd(*(count for count, _ in counts))
            sizes = [number for number in range(1, common + 1) if common % number == 0]
            raise ConfigurationError(
                f"tensor_parallel_size={size} does not divide the {count} {what}. With this plan, the sizes that "
                f"would work are {sizes}."
            )


def _to_divide(name: str, style: ParallelStyle, layers: dict[str, nn.Module]) -> Iterator[tuple[int, str]]:
    """A vocabulary, or any other output that is gathered, may be split unevenly."""
    layer, parent = layers[name], layers[name.removesuffix(".base_layer").rpartition(".")[0]]
    if not isinstance(layer, nn.Linear):
        return
    if isinstance(style, RowwiseParallel):
        yield layer.in_features, f"input features of {name}"
    if not gives_part(style):
        return
    features, rest = divmod(layer.out_features, getattr(style, "packs", 1))
    if rest:
        raise ConfigurationError(f"The {layer.out_features} outputs of {name} are not equal packs. Use 'colwise'.")
    width, heads = _whole_number(parent, _HEAD_WIDTHS), _whole_number(parent, _HEAD_COUNTS)
    if width and features % width == 0:
        yield features // width, f"heads of {name}"
    elif heads and features % heads == 0:
        yield heads, f"heads of {name}"
    yield features, f"output features of {name}"


def _whole_number(layer: nn.Module, attributes: Sequence[str]) -> int | None:
    return next((value for name in attributes if type(value := getattr(layer, name, None)) is int), None)
