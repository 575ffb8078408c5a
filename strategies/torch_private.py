"""Every use of a private torch API, in one place, so that a torch upgrade has one file to check."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

#: What `torch.compile(module)` adds to the names of the module's parameters.
COMPILED_PREFIX = "_orig_mod."


def unwrap_compiled(module: Any) -> tuple[Any, Callable[..., Any] | None]:
    """The module inside `torch.compile(module)`, and a function that compiles with the same settings."""
    inner = getattr(module, "_orig_mod", None)
    return (module, None) if inner is None else (inner, module.dynamo_ctx)


def persistent_buffers(module: nn.Module) -> Iterator[Tensor]:
    """The buffers that `state_dict` holds. The others are caches, whose shapes may differ between ranks."""
    for owner in module.modules():
        for name, buffer in owner._buffers.items():
            if buffer is not None and name not in owner._non_persistent_buffers_set:
                yield buffer


def collectives_issued() -> int:
    """How many collectives this process has issued on the default group."""
    return dist.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]


def loader_with_order(loader: DataLoader[Any], order: Iterable[Any]) -> DataLoader[Any]:
    """A copy of `loader` that fetches the indices which `order` yields.

    A copy keeps a subclass's behaviour without calling its constructor, whose arguments are unknown.
    """
    clone = copy.copy(loader)
    vars(clone)["sampler" if loader.batch_sampler is None else "batch_sampler"] = order
    clone._iterator = None
    clone.in_order = True  # a batch is matched to its indices by position
    return clone
