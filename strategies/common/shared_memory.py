"""Parameters that are tied only through their memory, which a sharded strategy cannot keep tied."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor

from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.torch_private import is_sharded


def warn_of_shared_memory(named_tensors: Iterable[tuple[str, Tensor]]) -> None:
    first_names: dict[tuple[Any, int], str] = {}
    for name, tensor in named_tensors:
        has_no_memory = is_sharded(tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if has_no_memory or tensor.layout != torch.strided or not tensor.numel():
            continue
        first = first_names.setdefault((tensor.untyped_storage(), int(tensor.storage_offset())), name)
        if first != name:
            rank_zero_warn(
                f"{plain_name(first)} and {plain_name(name)} share their memory, but a sharded strategy steps them "
                "apart. To tie them, give both layers the same Parameter, or use strategy='ddp'."
            )
