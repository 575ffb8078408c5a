"""Collectives among one group of ranks. In a group of one, each returns its input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.strategies.comm.messages import Flag, Message, decode, encode, encode_numbers
from fulmen.strategies.common import torch_private

#: Every message starts in a slot of this many bytes, so that even ranks that disagree exchange equal sizes.
_SLOT = 256
_LENGTH_BYTES = 8
BUCKET_BYTES = 25 * 2**20


class OutOfStepError(RuntimeError):
    """The ranks reached different collectives. Going on would hang or mix unrelated values."""


class RequestServer(Protocol):
    def before_exchange(self) -> bool:
        """Take part in the collectives that are still planned. Returns whether this rank has departed from the plan."""

    def serve(self, messages: list[Message]) -> bool:
        """Handle the requests among these, and say whether there were any."""

    def after_exchange(self, tag: str, has_any_departed: bool) -> None: ...


@dataclass
class Connections:
    """torch's process groups for one set of ranks. They last until the process exits, and all runs share them."""

    #: A gloo group for Python values, so that exchanging them never waits for a GPU.
    control: Any = None
    #: The group for tensors. None stands for torch's default group.
    tensors: Any = None
    timeout: timedelta | None = None
    #: The backend of further groups that carry only the device's tensors. None stands for the default group's.
    device_backend: str | None = None
    #: How many exchanges this rank has taken part in: of any kind, and through `Group.gather`.
    exchange_count: int = 0
    gather_count: int = 0
    #: The flags that this rank sends with every `Group.gather`, and those that any rank has sent.
    raised_flags: int = 0
    seen_flags: int = 0
    #: The process group for which the running backward pass is about to wait, where Python cannot see it.
    awaited_in_backward: Any = None
    #: The one on which DTensors communicate, which a rank's stack does not show either.
    awaited_by_dtensors: Any = None
    recent_works: deque[Any] = field(default_factory=lambda: deque(maxlen=4))
    _derived: dict[Any, Any] = field(default_factory=dict)

    def cached(self, key: Any, make: Callable[[], Any]) -> Any:
        """Further process groups are made only once, since each holds sockets and threads."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]


class Group:
    """Some ranks of one run. All of them must make the same calls in the same order."""

    def __init__(self, rank: int = 0, size: int = 1, connections: Connections | None = None) -> None:
        self.rank = rank
        self.size = size
        self.connections = connections or Connections()
        #: Called once, before this rank's next collective. A FillerVote sets it.
        self.on_next_collective: Callable[[], None] | None = None
        #: A RequestChannel sets it.
        self.request_server: RequestServer | None = None
        #: All ranks know that none has a request to make or a write to report, because none runs the user's code.
        self.is_settled = False

    @property
    def control(self) -> Any:
        return self.connections.control

    @property
    def timeout(self) -> timedelta | None:
        return self.connections.timeout

    @property
    def exchange_count(self) -> int:
        return self.connections.exchange_count

    @property
    def serves_requests(self) -> bool:
        return self.request_server is not None

    @property
    def collectives_issued(self) -> int:
        """A count that grows whenever this process communicates, through Fulmen or through torch.distributed."""
        return self.connections.gather_count + self.direct_collectives

    @property
    def direct_collectives(self) -> int:
        """How many this process has issued on torch's default group."""
        return torch_private.collectives_issued() if self.size > 1 else 0

    # Other connections among the same ranks. Every rank of the run must make the first call.

    def channel(self) -> Any:
        """A process group for a strategy's tensors, which must be on its device. The user's go on the default one."""
        if self.connections.tensors is not None:
            return self.connections.tensors
        backend = self.connections.device_backend
        return self.connections.cached(("channel", backend), lambda: dist.new_group(None, self.timeout, backend))

    def for_another_thread(self) -> "Group":
        """All ranks on connections of their own: two threads cannot share one order of collectives."""
        if self.size == 1:
            return Group()
        control = self.connections.cached("thread", lambda: dist.new_group(backend="gloo", timeout=self.timeout))
        return Group(self.rank, self.size, Connections(control))

    # Python values

    def gather(self, value: Any, tag: str) -> list[Any]:
        """Every rank's `value`, by rank. Tensors of other ranks arrive on the CPU.

        `tag` names this place in the program. If another rank is at another place, all raise instead of hanging.
        """
        return [value] if self.size == 1 else self._meet(value, tag, encode)

    def gather_numbers(self, numbers: Sequence[float], tag: str) -> list[Sequence[float]]:
        """The same for a few numbers, which fit one tensor of fixed size and need no pickle."""
        return [numbers] if self.size == 1 else self._meet(numbers, tag, encode_numbers)

    def gather_if_any(self, value: Any, tag: str) -> list[Any]:
        """The same for a value that is nearly always empty. If it is on every rank, so is the result."""
        return [received for _, received in self.exchange_messages((tag, value))] if self.any(bool(value), tag) else []

    def announce_collective(self) -> None:
        if self.on_next_collective is not None:
            callback = self.on_next_collective
            self.on_next_collective = None
            callback()

    def _meet(self, value: Any, tag: str, encoder: Callable[[Message], bytes]) -> list[Any]:
        self.announce_collective()
        connections, server = self.connections, self.request_server
        connections.gather_count += 1
        has_departed = server is not None and server.before_exchange()
        payload = encoder((tag, (value, connections.raised_flags | has_departed * Flag.DEPARTURE)))
        messages = self._all_gather_messages(payload)
        while server is not None and server.serve(messages):
            messages = self._all_gather_messages(payload)
        if any(other_tag != tag for other_tag, _ in messages):
            places = "; ".join(f"rank {rank} is at {other_tag}" for rank, (other_tag, _) in enumerate(messages))
            raise OutOfStepError(
                f"The processes are out of step: {places}. Call save_checkpoint, all_gather, manual_backward and "
                "optimizer steps on every rank, equally often and in the same order. A strategy of your own must also "
                "communicate on a rank that has no batch and no gradients. With global_batch_size, batch_idx differs "
                "from rank to rank, so choose the moment by trainer.global_step."
            )
        flags = 0
        for _, (_, rank_flags) in messages:
            flags |= rank_flags
        connections.seen_flags |= flags & ~Flag.DEPARTURE
        if server is not None:
            server.after_exchange(tag, bool(flags & Flag.DEPARTURE))
        return [value if rank == self.rank else received for rank, (_, (received, _)) in enumerate(messages)]

    @property
    def _flags(self) -> Connections:
        return self.connections

    def raise_flag(self, flag: Flag) -> None:
        """Tell all ranks something at no cost: after the next `gather`, `has_seen` is true on all of them."""
        self._flags.raised_flags |= flag

    def has_seen(self, flag: Flag) -> bool:
        return bool(self._flags.seen_flags & flag)

    def lower_flag(self, flag: Flag) -> None:
        """Every rank must call this between the same two gathers."""
        self._flags.raised_flags &= ~flag
        self._flags.seen_flags &= ~flag

    def exchange_messages(self, message: Message) -> list[Message]:
        """Every rank's next message, whatever its tag."""
        return [message] if self.size == 1 else self._all_gather_messages(encode(message))

    def any(self, flag: bool, tag: str) -> bool:
        """Whether `flag` is set on any rank."""
        return flag if self.size == 1 else any(number for (number,) in self.gather_numbers([flag], tag))

    def broadcast(self, value: Any, source: int, tag: str) -> Any:
        """The `value` of rank `source`."""
        return self.gather(value if self.rank == source else None, tag)[source]

    # Tensors

    def broadcast_tensors(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Overwrite `tensors` with those of rank `source`."""

        def broadcast(flat: Tensor) -> None:
            dist.broadcast(flat, group=self.control if flat.is_cpu else self.connections.tensors, group_src=source)

        self._in_buckets(tensors, broadcast)

    def sum_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with their sums over the ranks."""
        self._in_buckets(tensors, lambda flat: dist.all_reduce(flat, group=self.connections.tensors))

    def _in_buckets(self, tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
        tensors = list(tensors) if self.size > 1 else []
        if tensors and self.serves_requests and not self.is_settled:  # inside torch.distributed, a rank serves nobody
            self.gather_numbers([], "a collective on tensors")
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
        kept = [rank for rank, (_, _, has_filler) in enumerate(headers) if is_filler or not has_filler]
        parts = [stacked[rank, : counts[rank]] if dims else stacked[rank, 0] for rank in kept]
        return torch.stack(parts) if len({counts[rank] for rank in kept}) == 1 else torch.cat(parts)[None]

    # Bytes

    def _all_gather_messages(self, payload: bytes) -> list[Message]:
        self.connections.exchange_count += 1
        return [decode(received) for received in self._all_gather_any_length(payload)]

    def _all_gather_any_length(self, message: bytes) -> list[bytes]:
        slots = self._all_gather_bytes(len(message).to_bytes(_LENGTH_BYTES, "little") + message, _SLOT)
        lengths = [int.from_bytes(slot[:_LENGTH_BYTES], "little") for slot in slots]
        messages = [slot[_LENGTH_BYTES:] for slot in slots]
        long_senders = [rank for rank, length in enumerate(lengths) if length > _SLOT - _LENGTH_BYTES]
        if len(long_senders) > 1:
            return self._all_gather_bytes(message, max(lengths))
        for rank in long_senders:
            buffer = bytearray(message if rank == self.rank else lengths[rank])
            with torch.inference_mode(False):
                self._finish(dist.broadcast(_as_tensor(buffer), group=self.control, group_src=rank, async_op=True))
            messages[rank] = bytes(buffer)
        return messages

    def _finish(self, work: Any) -> None:
        """Wait, and stay the last to hold `work`, so that gloo's thread need not enter Python to free its tensors.

        Before Python 3.12, a DataLoader's worker that is forked just as a thread enters hangs for good.
        """
        work.wait()
        self.connections.recent_works.append(work)

    def _all_gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        sent = bytearray(data[:size].ljust(size, b"\0"))
        received = bytearray(size * self.size)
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
        dist.all_gather(list(stacked), tensor.contiguous(), group.connections.tensors)
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        ctx.group.sum_tensors([gradient])
        return gradient[ctx.group.rank], None


def _as_tensor(buffer: bytearray) -> Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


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
