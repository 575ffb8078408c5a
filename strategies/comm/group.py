"""Collectives among the processes of a run. On one process each returns its input."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.strategies.common import torch_private

#: Every message starts in a slot of this many bytes, so that even ranks that disagree exchange equal sizes.
_SLOT = 256
_LENGTH_BYTES = 8
_REQUEST = "a request"
BUCKET_BYTES = 25 * 2**20


class OutOfStepError(RuntimeError):
    """The ranks reached different collectives. Going on would hang or mix unrelated values."""


class Group:
    """The processes of a run.

    Python values travel on `control`, a gloo group, so that exchanging them never waits for a GPU. Tensors travel
    on torch's default group.
    """

    def __init__(self, rank: int = 0, size: int = 1, control: Any = None) -> None:
        self.rank, self.size, self.control = rank, size, control
        self.timeout: timedelta | None = None
        #: How many messages this rank has exchanged, of any kind.
        self.exchange_count = 0
        self._gathers = 0
        self.recent_works: deque[Any] = deque(maxlen=4)
        self._channels: dict[Any, Any] = {}
        #: What this rank does when another one asks, by the first item of the request. It gets the second.
        self.services: dict[str, Callable[[int], None]] = {}
        #: Called once, before this rank's next collective.
        self.on_next_collective: Callable[[], None] | None = None

    @property
    def collectives_issued(self) -> int:
        """A count that grows whenever this process communicates, through Fulmen or through torch.distributed."""
        return self._gathers + torch_private.collectives_issued() if self.size > 1 else 0

    def gather(self, value: Any, at: str) -> list[Any]:
        """Every rank's `value`, by rank. Tensors of other ranks arrive on the CPU. `at` names the meeting point."""
        if self.size == 1:
            return [value]
        if self.on_next_collective is not None:
            callback, self.on_next_collective = self.on_next_collective, None
            callback()
        self._gathers += 1
        message = _serialize((at, value))
        messages = self._meet(message)
        while any(place == _REQUEST for place, _ in messages):
            self._serve(messages)
            messages = self._meet(message)
        if any(place != at for place, _ in messages):
            places = "; ".join(f"rank {rank} is at {place}" for rank, (place, _) in enumerate(messages))
            raise OutOfStepError(
                f"The processes are out of step: {places}. Call save_checkpoint, all_gather, manual_backward and "
                "optimizer steps on every rank, equally often and in the same order."
            )
        return [value if rank == self.rank else theirs for rank, (_, theirs) in enumerate(messages)]

    def request(self, request: tuple[str, int], own_part: Callable[[], None] | None = None) -> None:
        """Have every rank take part in a collective that perhaps only this one needs.

        The others do so at their next request or gather, through their `services`; this one does `own_part`.
        """
        messages = self._meet(_serialize((_REQUEST, request))) if self.size > 1 else [(_REQUEST, request)]
        self._serve(messages, {request: own_part} if own_part else {})

    def _serve(self, messages: list[Any], own_parts: Mapping[tuple[str, int], Callable[[], None]] = {}) -> None:
        for kind, number in sorted({request for place, request in messages if place == _REQUEST}):
            own_parts.get((kind, number), partial(self.services[kind], number))()

    def channel(self) -> Any:
        """A process group for a strategy's own traffic, apart from whatever the user's step sends."""
        if "all" not in self._channels:
            self._channels["all"] = dist.new_group(timeout=self.timeout)
        return self._channels["all"]

    def for_another_thread(self) -> "Group":
        """The same ranks on connections of their own: two threads cannot share one order of collectives."""
        if self.size > 1 and "thread" not in self._channels:
            self._channels["thread"] = dist.new_group(backend="gloo", timeout=self.timeout)
        return Group(self.rank, self.size, self._channels.get("thread"))

    def mesh(self, device_type: str, replicas: int, shards: int) -> Any:
        """The ranks as `replicas` rows of `shards`, with process groups of their own."""
        from torch.distributed.device_mesh import DeviceMesh

        key = (device_type, replicas, shards)
        if key not in self._channels and replicas == 1:
            self._channels[key] = DeviceMesh.from_group(self.channel(), device_type)
        elif key not in self._channels:  # init_device_mesh would take no timeout
            grid = torch.arange(self.size, device="cpu").view(replicas, shards)
            own = [dist.new_subgroups_by_enumeration(lines.tolist(), self.timeout)[0] for lines in (grid.T, grid)]
            self._channels[key] = DeviceMesh.from_group(own, device_type, grid, mesh_dim_names=("replicate", "shard"))
        return self._channels[key]

    def any(self, flag: bool, at: str) -> bool:
        """Whether `flag` is set on any rank."""
        return flag if self.size == 1 else any(self.gather(flag, at))

    def broadcast(self, value: Any, source: int, at: str) -> Any:
        """The `value` of rank `source`."""
        return self.gather(value if self.rank == source else None, at)[source]

    def broadcast_tensors(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Overwrite `tensors` with those of rank `source`."""
        self._in_buckets(tensors, lambda flat: dist.broadcast(flat, source, self.control if flat.is_cpu else None))

    def sum_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with their sums over the ranks."""
        self._in_buckets(tensors, dist.all_reduce)

    def _in_buckets(self, tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
        tensors = list(tensors) if self.size > 1 else []
        if tensors and self.services:  # a rank that waits inside torch.distributed could serve nobody
            self.gather(None, "a collective on tensors")
        _in_buckets(tensors, collective)

    def all_gather(self, tensor: Tensor, *, is_filler: bool = False, sync_grads: bool = False) -> Tensor:
        """Every rank's `tensor`, stacked; or, if their row counts differ, all rows in one entry.

        A filler's tensor is left out for the ranks that have real data.
        """
        if self.size == 1:
            return tensor
        headers = self.gather((tuple(tensor.shape), tensor.dtype, is_filler), "all_gather")
        shapes = [shape for shape, _, _ in headers]
        # A rank that saw no data cannot know the type or the width of the rows that it lacks.
        kinds = {(len(shape), shape[1:], dtype) for shape, dtype, _ in headers if shape[:1] != (0,)}
        if len(kinds) > 1:
            found = ", ".join(f"{list(shape)} {dtype}" for shape, dtype, _ in headers)
            raise ValueError(f"all_gather got {found} on the ranks. Only the first dimension may differ: pad the rest.")
        dims, width, dtype = kinds.pop() if kinds else (tensor.dim(), tuple(tensor.shape[1:]), tensor.dtype)
        counts = [shape[0] if shape else 1 for shape in shapes]
        rows = tensor.reshape(counts[self.rank], *width).to(dtype)
        padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *width)])
        stacked = _AllGather.apply(padded if sync_grads else padded.detach(), self)
        kept = [rank for rank, header in enumerate(headers) if is_filler or not header[2]]
        parts = [stacked[rank, : counts[rank]] if dims else stacked[rank, 0] for rank in kept]
        return torch.stack(parts) if len({counts[rank] for rank in kept}) == 1 else torch.cat(parts)[None]

    def _meet(self, message: bytes) -> list[Any]:
        self.exchange_count += 1
        return [pickle.loads(theirs) for theirs in self._exchange(message)]

    def _exchange(self, message: bytes) -> list[bytes]:
        slots = self._all_gather_bytes(len(message).to_bytes(_LENGTH_BYTES, "little") + message, _SLOT)
        lengths = [int.from_bytes(slot[:_LENGTH_BYTES], "little") for slot in slots]
        messages = [slot[_LENGTH_BYTES:] for slot in slots]
        long = [rank for rank, length in enumerate(lengths) if length > _SLOT - _LENGTH_BYTES]
        if len(long) > 1:
            return self._all_gather_bytes(message, max(lengths))
        for rank in long:
            buffer = bytearray(message if rank == self.rank else lengths[rank])
            with torch.inference_mode(False):
                self._finish(dist.broadcast(_as_tensor(buffer), rank, self.control, async_op=True))
            messages[rank] = bytes(buffer)
        return messages

    def _finish(self, work: Any) -> None:
        """Wait, and stay the last to hold `work`, so that gloo's thread need not enter Python to free its tensors.

        Before Python 3.12, a DataLoader's worker that is forked just as a thread enters hangs for good.
        """
        work.wait()
        self.recent_works.append(work)

    def _all_gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        sent, received = bytearray(data[:size].ljust(size, b"\0")), bytearray(size * self.size)
        with torch.inference_mode(False):  # gloo's threads may not write to inference tensors
            slots = _as_tensor(received)
            if size == _SLOT:  # in one hop, where all_gather goes round a ring
                work = dist.all_to_all_single(slots, _as_tensor(sent * self.size), group=self.control, async_op=True)
            else:
                work = dist.all_gather(list(slots.split(size)), _as_tensor(sent), self.control, async_op=True)
            self._finish(work)
        return [bytes(received[start : start + size]) for start in range(0, len(received), size)]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        stacked = tensor.new_empty(group.size, *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous())
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        ctx.group.sum_tensors([gradient])
        return gradient[ctx.group.rank], None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return NotImplemented
        # Left alone, a slice would send its whole storage, and a GPU tensor would land on the sender's GPU.
        return value.detach().to("cpu", copy=True).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _as_tensor(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _serialize(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
    """Run an in-place `collective` over `tensors` in few calls."""
    # `.data`, so that a graph that is waiting for its backward pass does not see the write.
    for bucket in _buckets(tensor.data for tensor in tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0])
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        if tensor.nbytes >= BUCKET_BYTES:
            yield [tensor]
            continue
        bucket, size = filling.pop((tensor.dtype, tensor.device), ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= BUCKET_BYTES:
            yield bucket
        else:
            filling[tensor.dtype, tensor.device] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())
