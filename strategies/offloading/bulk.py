"""Copying many tensors between a device and the host: by bucket, through pinned memory, while the host goes on."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from fulmen.strategies.common import streams
from fulmen.strategies.common.torch_private import copy_all

#: A power of two, to which torch would round pinned memory up anyway.
BUCKET_BYTES = 2**25


@torch.no_grad()
def start_download(tensors: list[Tensor]) -> list[Tensor]:
    """Copies on the host. They have their values once the work that is now on the current stream has ended."""
    copies: dict[int, Tensor] = {}
    for positions in _buckets(tensors):
        bucket = [tensors[position] for position in positions]
        flat, parts = _host_buffer(bucket)
        if len(bucket) == 1:
            parts[0].copy_(bucket[0], non_blocking=True)
        else:
            on_device = bucket[0].new_empty(len(flat))
            copy_all(_views(on_device, bucket), bucket)
            flat.copy_(on_device, non_blocking=True)
        copies.update(zip(positions, parts, strict=True))
    return [copies[position] for position in range(len(tensors))]


@torch.no_grad()
def start_upload(values: list[Tensor], targets: list[Tensor]) -> None:
    """Write `values` to `targets`, on the current stream. The host may change `values` at once."""
    for positions in _buckets(targets):
        bucket = [targets[position] for position in positions]
        flat, parts = _host_buffer(bucket)
        copy_all(parts, [values[position] for position in positions])
        if len(bucket) == 1:
            bucket[0].copy_(parts[0], non_blocking=True)
        else:
            copy_all(bucket, _views(flat.to(bucket[0].device, non_blocking=True), bucket))


def _buckets(tensors: list[Tensor]) -> Iterator[list[int]]:
    """Positions in `tensors`. A tensor that is larger than a bucket is alone."""
    filling: dict[torch.dtype, list[int]] = defaultdict(list)
    nbytes: dict[torch.dtype, int] = defaultdict(int)
    for position, tensor in enumerate(tensors):
        dtype = tensor.dtype
        if filling[dtype] and nbytes[dtype] + tensor.nbytes > BUCKET_BYTES:
            yield filling.pop(dtype)
            nbytes[dtype] = 0
        filling[dtype].append(position)
        nbytes[dtype] += tensor.nbytes
    yield from filling.values()


def _host_buffer(bucket: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    flat = streams.host_buffer(sum(tensor.numel() for tensor in bucket), bucket[0].dtype, bucket[0].device)
    return flat, _views(flat, bucket)


def _views(flat: Tensor, bucket: list[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in bucket])
    return [
        part.view(like.shape) if like.is_contiguous() else part.as_strided(like.shape, _dense_strides(like))
        for part, like in zip(parts, bucket, strict=True)
    ]


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """They keep channels_last."""
    return torch.empty_like(tensor, device="meta").stride()
