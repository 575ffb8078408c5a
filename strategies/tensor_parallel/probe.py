"""Checking, at its first call, that a module computes the same with split layers as with whole ones.

The code between a colwise and a rowwise layer gets plain tensors with some of the features. If it mixes features, or
takes them for all, nothing else would notice.
"""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn

from fulmen.strategies.common import rng, torch_private
from fulmen.strategies.common.blocks import keeping_buffers
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import tree_map
from fulmen.strategies.engine.placements.block_calls import Hook, tensors_in
from fulmen.strategies.tensor_parallel.layers import StyleHook
from fulmen.strategies.tensor_parallel.plan import Styles, gives_part, takes_part
from fulmen.strategies.tensor_parallel.styles import STYLES, ChangeInput, OnParts, SequenceRowwise

_DRAWS = (
    "{name} draws random numbers for activations that are split, so its masks differ from one device's, and repeat on "
    "every tensor rank. Give an nn.Dropout there the style {style!r}. Attention's own dropout cannot be made the same."
)


def watch_first_calls(layers: dict[str, nn.Module], styles: Styles, device: torch.device, undo: ExitStack) -> None:
    """One of each kind of module that holds a colwise layer and the rowwise one after it is checked."""
    if any(map(_splits_sequence, (style for found in styles.values() for style in found))):
        _warn_of_dropout(layers, styles)  # The modules' inputs are split too, so there is no whole run to compare with.
        return
    kinds = {
        (type(layers[name]), *(part for part in name.split(".") if not part.isdigit())): name
        for name in reversed(_enclosing_modules(layers, styles))
    }
    for name in kinds.values():
        hook = Hook(_Probe(name or type(layers[name]).__name__, device).check_once)
        undo.enter_context(layers[name].register_forward_pre_hook(hook, with_kwargs=True))


def _splits_sequence(style: Any) -> bool:
    """Or may do so, being the user's own."""
    layouts = [layout for side in ("input", "output") for layout in getattr(style, f"{side}_layouts", None) or ()]
    is_known = type(style) in {type(make()) for make in STYLES.values()} - {ChangeInput, SequenceRowwise}
    return not is_known or any(getattr(layout, "dim", -1) != -1 for layout in layouts)


def _warn_of_dropout(layers: dict[str, nn.Module], styles: Styles) -> None:
    for name, layer in layers.items():
        block = name.rpartition(".")[0]
        is_beside_split = block and any(other.startswith(f"{block}.") for other in styles)
        has_style = any(isinstance(style, OnParts) for style in styles.get(name, ()))
        if isinstance(layer, nn.Dropout) and layer.p and is_beside_split and not has_style:
            rank_zero_warn(_DRAWS.format(name=f"It seems that {name}", style="sequence_parallel"))
            return


def _enclosing_modules(layers: dict[str, nn.Module], styles: Styles) -> list[str]:
    """For each layer that gives a part, the innermost module in which another takes it."""
    givers = [name for name in styles if any(map(gives_part, styles[name]))]
    takers = [name for name in styles if any(map(takes_part, styles[name]))]
    enclosing = []
    for name in sorted(layers, key=lambda name: -len(name.split(".")) if name else 0):
        inside = [[layer for layer in side if layer.startswith(f"{name}.".lstrip("."))] for side in (givers, takers)]
        has_forward = type(layers[name]).forward is not nn.Module.forward
        if all(inside) and (has_forward or not name):
            enclosing.append(name)
            givers = [layer for layer in givers if layer not in inside[0]]
            takers = [layer for layer in takers if layer not in inside[1]]
    if givers:
        raise ConfigurationError(
            f"The plan gives each rank a part of the output of {givers[0]}, and no rowwise layer takes that. Use "
            "'colwise_gather_output' for it, or 'vocabulary_colwise' if it gives the logits."
        )
    if takers:
        raise ConfigurationError(
            f"The plan has {takers[0]} take a part of its input on each rank, and no colwise layer gives that. Use "
            "'rowwise_split_input' for it."
        )
    return enclosing


class _Probe:
    def __init__(self, name: str, device: torch.device) -> None:
        self._name = name
        self._device = device
        self._checked_modes: set[bool] = set()

    def check_once(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module.training not in self._checked_modes:
            self._check(module, args, kwargs)

    @torch.compiler.disable
    def _check(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._checked_modes |= {module.training, False}
        if self._agrees(module, (args, kwargs), module.training):
            return
        if module.training and self._agrees(module, (args, kwargs), training=False):
            rank_zero_warn(_DRAWS.format(name=self._name, style="on_split_features"))
            return
        raise ConfigurationError(
            f"{self._name} computes something else when it is split. Between a colwise and a rowwise layer, each rank "
            "has only some of the features, so nothing there may mix them, as a norm or a softmax does. A layer that "
            "gives queries, keys and values at once needs 'qkv_colwise', and one with a gate 'packed_colwise'."
        )

    def _agrees(self, module: nn.Module, arguments: Any, training: bool) -> bool:
        try:
            expected = self._outputs(module, arguments, training, keeps=lambda hook: False)
        except Exception:  # Its code is written for parts, or its arguments cannot be copied.
            return True
        try:
            found = self._outputs(module, arguments, training, keeps=lambda hook: isinstance(hook, StyleHook))
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            raise ConfigurationError(
                f"{self._name} runs whole, but fails when it is split: {error}\nBetween a colwise and a rowwise layer, "
                "each rank has only some of the features. Write -1 for the number of heads or features in `view` and "
                "`reshape`, choose a tensor_parallel_size that divides the heads, or leave these layers whole."
            ) from error
        gc.collect()  # DTensor's reference cycles hold sharded weights, which all peers must let go of together.
        return all(map(self._is_close, found, expected))

    def _outputs(self, module: nn.Module, arguments: Any, training: bool, keeps: Callable[[Any], bool]) -> list[Tensor]:
        args, kwargs = tree_map(lambda value: not isinstance(value, tuple | list | dict), _copied, arguments)
        with torch.no_grad(), rng.isolated(self._device), keeping_buffers(module), _without_effects(module, keeps):
            for layer in module.modules():
                layer.training &= training
            return [tensor.clone() for tensor in tensors_in(module.forward(*args, **kwargs))]

    def _is_close(self, found: Tensor, expected: Tensor) -> bool:
        if found.shape != expected.shape or not expected.is_floating_point():
            return True  # such as the attention weights of this rank's heads
        is_exact = expected.is_cpu and expected.element_size() > 2 and not torch.is_autocast_enabled("cpu")
        found, expected = found.float().nan_to_num(0, 0, 0), expected.float().nan_to_num(0, 0, 0)
        return bool((found - expected).norm() <= (1e-4 if is_exact else 3e-2) * expected.norm())


def _copied(value: Any) -> Any:
    """The module may write to its arguments, as to a cache of keys and values."""
    if isinstance(value, nn.Module) or callable(value):
        return value
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


@contextmanager
def _without_effects(module: nn.Module, keeps: Callable[[Any], bool]) -> Iterator[None]:
    """Inside, the user's hooks and `self.log` do nothing. Afterwards the layers have the attributes that they had."""
    tables: list[Any] = [vars(layer) for layer in module.modules()]
    tables += [value for table in tables for value in table.values() if isinstance(value, list | dict)]
    saved = [(table, copy.copy(table)) for table in tables]
    for table in (table for layer in module.modules() for table in torch_private.forward_hook_tables(layer)[:2]):
        for key in [key for key, hook in table.items() if not keeps(hook)]:
            del table[key]
    for layer in module.modules():  # These may be changed in place, as a metric's states are.
        vars(layer).update({key: value.clone() for key, value in vars(layer).items() if type(value) is Tensor})
    if hasattr(module, "training_step"):
        vars(module).update(dict.fromkeys(["log", "log_dict"], lambda *_args, **_options: None))
    try:
        yield
    finally:
        for table, contents in saved:
            table.clear()
            table.extend(contents) if isinstance(table, list) else table.update(contents)
