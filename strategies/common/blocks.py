"""Finding a model's repeated blocks, and recomputing their activations instead of keeping them."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fulmen.strategies.common.errors import ConfigurationError, suggest

#: "auto", classes, or a function that says of a module whether it is a block.
Policy = str | bool | type | Collection[type] | Callable[..., bool]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
#: A repeated module that holds more of the model than this, such as one of two equal networks, is searched further.
_LARGEST_SHARE = 0.25
_LARGEST_GROUP_BYTES = 4 * 2**20
_FEWEST_GROUPS = 12


def find_blocks(module: nn.Module, policy: Policy, setting: str) -> list[nn.Module]:
    """The blocks that `policy` names, each before any block that contains it."""
    if policy in ("auto", True):
        return list(dict.fromkeys(_repeated_blocks(module)))
    is_block = _as_predicate(policy, setting)
    blocks = [layer for layer in children_first(module)[:-1] if _has_forward(layer) and is_block(layer)]
    if not blocks:
        wanted = next(iter(policy)).__name__ if isinstance(policy, Collection) and policy else policy  # type: ignore[attr-defined]
        hint = suggest(wanted, {type(layer).__name__ for layer in module.modules()})
        raise ConfigurationError(f"{setting}={policy!r} matches no layer of the model. {hint}")
    return blocks


def children_first(module: nn.Module) -> list[nn.Module]:
    """Every module once, in the order in which constructors finish."""
    descendants = [layer for child in module.children() for layer in children_first(child)]
    return list(dict.fromkeys([*descendants, module]))


def _as_predicate(policy: Any, setting: str) -> Callable[[nn.Module], bool]:
    classes = [policy] if isinstance(policy, type) else policy
    is_collection = isinstance(classes, Collection) and not isinstance(classes, str)
    if is_collection and all(isinstance(cls, type) for cls in classes):
        return lambda module: isinstance(module, tuple(classes))
    if not callable(policy):
        raise ConfigurationError(f"{setting}={policy!r} is not valid. Give 'auto', a set of classes or a predicate.")
    if "recurse" in inspect.signature(policy).parameters:  # This is the form of torch's wrap policies.
        return lambda module: policy(module=module, recurse=False, nonwrapped_numel=_size(module))
    return policy


def _repeated_blocks(root: nn.Module) -> Iterator[nn.Module]:
    """The modules with weights whose class occurs more than once."""
    counts = Counter(type(layer) for layer in root.modules() if _size(layer))
    largest_size = _size(root) * _LARGEST_SHARE

    def search(parent: nn.Module, takes_single_layers: bool) -> Iterator[nn.Module]:
        is_listed = isinstance(parent, _CONTAINERS)
        for child in parent.children():
            is_block = _size(child) > 0 and counts[type(child)] > 1 and _has_forward(child)
            if not any(map(_size, child.children())):
                # A single layer, such as a Linear, is a block only as an entry of a list.
                is_block = is_block and is_listed and takes_single_layers
            if not is_block:
                yield from search(child, takes_single_layers)
                continue
            inner_blocks: list[nn.Module] = []
            if _size(child) > largest_size:
                inner_blocks = list(search(child, takes_single_layers and isinstance(child, _CONTAINERS)))
            yield from inner_blocks
            if is_listed or not inner_blocks:
                yield child

    return search(root, takes_single_layers=True)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def parameters_by_block(module: nn.Module, blocks: list[nn.Module]) -> Iterator[tuple[nn.Module, list[Tensor]]]:
    """What each block can shard: parameters of one type, with rows, that only it uses and no inner block has taken."""
    uses_in_model = _count_uses(module)
    parents_in_model = _count_parents(module)
    taken: set[Tensor] = set()
    for block in blocks:
        shared_layers = [layer for layer, count in _count_parents(block).items() if count < parents_in_model[layer]]
        shared = {parameter for layer in shared_layers for parameter in layer.parameters()}
        candidates = [
            parameter
            for parameter, count in _count_uses(block).items()
            if count == uses_in_model[parameter] and parameter not in shared and parameter not in taken
        ]
        candidates = list(filter(_has_float_rows, candidates))
        if candidates:
            dtype = max(candidates, key=Tensor.numel).dtype
            parameters = [parameter for parameter in candidates if parameter.dtype == dtype]
            taken.update(parameters)
            yield block, parameters


def group_small_blocks(blocks: dict[nn.Module, list[Tensor]], cap_bytes: float) -> list[dict[nn.Module, list[Tensor]]]:
    """Neighbours that are too small for a collective each. No group has more than a small share of the weights."""
    sizes = {block: sum(parameter.nbytes for parameter in parameters) for block, parameters in blocks.items()}
    cap_bytes = min(cap_bytes, _LARGEST_GROUP_BYTES, sum(sizes.values()) / _FEWEST_GROUPS)
    groups: list[dict[nn.Module, list[Tensor]]] = []
    filled, dtype = 0, None
    for block, parameters in blocks.items():
        if filled + sizes[block] > cap_bytes or parameters[0].dtype != dtype:
            groups.append({})
            filled, dtype = 0, parameters[0].dtype
        groups[-1][block] = parameters
        filled += sizes[block]
    return groups


def _count_uses(root: nn.Module) -> Counter[Tensor]:
    """How many layers hold each parameter. A layer that the model holds twice is still one layer."""
    return Counter(parameter for layer in root.modules() for parameter in layer.parameters(recurse=False))


def _count_parents(root: nn.Module) -> Counter[nn.Module]:
    return Counter(child for layer in root.modules() for child in layer.children())


def _has_float_rows(parameter: Tensor) -> bool:
    return parameter.dim() > 0 and parameter.numel() > 0 and parameter.is_floating_point()


def replace_method(module: nn.Module, name: str, replacement: Any, undo: ExitStack) -> None:
    """Give this one module another method until `undo` closes. Unlike a wrapper module, it changes no names."""
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = replacement


def outermost(module: nn.Module, policy: Policy, setting: str) -> list[nn.Module]:
    """The blocks that lie in no other block. There must be some."""
    blocks = find_blocks(module, policy, setting)
    if not blocks:
        raise ConfigurationError(f"{setting}='auto' found no repeated blocks. Give their classes, such as {{Block}}.")
    inner = {layer for block in blocks for layer in block.modules() if layer is not block}
    return [block for block in blocks if block not in inner]


def recompute_activations(module: nn.Module, policy: Policy, undo: ExitStack) -> None:
    """Each block keeps only its inputs, and runs again in the backward pass."""
    for block in outermost(module, policy, "activation_checkpointing_policy"):
        replace_method(block, "forward", partial(recomputed, block, block.forward), undo)


def recomputed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the block's `forward` under activation checkpointing."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {}
    if not torch.compiler.is_compiling() and next(block.buffers(), None) is not None:
        options["context_fn"] = lambda: (nullcontext(), keeping_buffers(block))
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **options)


@contextmanager
def keeping_buffers(block: nn.Module) -> Iterator[None]:
    """Undo what happens to the buffers inside, so that BatchNorm does not count a batch that runs twice."""
    saved = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)
