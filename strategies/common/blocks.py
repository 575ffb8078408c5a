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
#: A repeated module that holds more of the model than this, such as one of two twin networks, is searched further.
_LARGEST_SHARE = 0.25


def find_blocks(module: nn.Module, policy: Policy, setting: str) -> list[nn.Module]:
    """The blocks that `policy` names, each before any block that contains it."""
    if policy in ("auto", True):
        return list(dict.fromkeys(_repeated_blocks(module)))
    is_block = _as_predicate(policy, setting)
    blocks = [each for each in children_first(module)[:-1] if _has_forward(each) and is_block(each)]
    if not blocks:
        wanted = next(iter(policy)).__name__ if isinstance(policy, Collection) and policy else policy  # type: ignore[attr-defined]
        hint = suggest(wanted, {type(each).__name__ for each in module.modules()})
        raise ConfigurationError(f"{setting}={policy!r} matches no layer of the model. {hint}")
    return blocks


def children_first(module: nn.Module) -> list[nn.Module]:
    """Every module once, in the order in which constructors finish."""
    return list(dict.fromkeys([*(each for child in module.children() for each in children_first(child)), module]))


def _as_predicate(policy: Any, setting: str) -> Callable[[nn.Module], bool]:
    classes = [policy] if isinstance(policy, type) else policy
    if isinstance(classes, Collection) and not isinstance(classes, str) and all(isinstance(c, type) for c in classes):
        return lambda module: isinstance(module, tuple(classes))
    if not callable(policy):
        raise ConfigurationError(f"{setting}={policy!r} is not valid. Give 'auto', a set of classes or a predicate.")
    if "recurse" in inspect.signature(policy).parameters:  # the form of torch's own wrap policies
        return lambda module: policy(module=module, recurse=False, nonwrapped_numel=_size(module))
    return policy


def _repeated_blocks(root: nn.Module) -> Iterator[nn.Module]:
    counts = Counter(type(each) for each in root.modules() if _size(each))
    largest = _size(root) * _LARGEST_SHARE

    def search(parent: nn.Module, takes_layers: bool) -> Iterator[nn.Module]:
        for child in parent.children():
            is_listed, is_layer = isinstance(parent, _CONTAINERS), not any(map(_size, child.children()))
            is_repeated = _size(child) and counts[type(child)] > 1 and _has_forward(child)
            if not is_repeated or (is_layer and not (is_listed and takes_layers)):
                yield from search(child, takes_layers)
                continue
            is_large = _size(child) > largest
            inner = list(search(child, takes_layers and isinstance(child, _CONTAINERS))) if is_large else []
            yield from inner
            if is_listed or not inner:
                yield child

    return search(root, takes_layers=True)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def parameters_by_block(module: nn.Module, blocks: list[nn.Module]) -> Iterator[tuple[nn.Module, list[Tensor]]]:
    """What each block can shard: parameters of one type, with rows, that only it uses and no inner block has taken."""

    def uses(root: nn.Module) -> Counter[Tensor]:
        layers = root.modules()  # a layer that the model holds twice is still one layer
        return Counter(each for layer in layers for each in layer.parameters(recurse=False))

    everywhere, taken = uses(module), set()
    parents = Counter(child for layer in module.modules() for child in layer.children())
    for block in blocks:
        inside = Counter(child for layer in block.modules() for child in layer.children())
        borrowed = {each for layer, count in inside.items() if count < parents[layer] for each in layer.parameters()}
        own = [each for each, count in uses(block).items() if count == everywhere[each] and each not in taken]
        own = [
            each for each in own if each not in borrowed and each.dim() and each.numel() and each.is_floating_point()
        ]
        if own:
            dtype = max(own, key=Tensor.numel).dtype
            own = [each for each in own if each.dtype == dtype]
            taken.update(own)
            yield block, own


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
    inner = {each for block in blocks for each in block.modules() if each is not block}
    return [block for block in blocks if block not in inner]


def recompute_activations(module: nn.Module, policy: Policy, undo: ExitStack) -> None:
    """Each block keeps only its inputs, and runs again in the backward pass."""
    for block in outermost(module, policy, "activation_checkpointing_policy"):
        replace_method(block, "forward", partial(recomputed, block, block.forward), undo)


def recomputed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {}
    if not torch.compiler.is_compiling() and next(block.buffers(), None) is not None:
        options["context_fn"] = lambda: (nullcontext(), keeping_buffers(block))
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **options)


@contextmanager
def keeping_buffers(block: nn.Module) -> Iterator[None]:
    """Or BatchNorm would count the batch twice."""
    saved = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)
