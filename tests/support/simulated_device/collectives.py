"""Collectives on the device's tensors. gloo moves the values, and the order is NCCL's.

Each process group has a stream, which waits for the current one when a collective starts. `work.wait()` makes the
current stream wait for it: not the host, and no other stream.
"""

from collections import defaultdict
from functools import partial

import torch
import torch.distributed as dist

from support.simulated_device import kernels
from support.simulated_device.streams import Stream, caller, current_stream

_OPERATIONS = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "send", "recv_", "gather_", "scatter_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)
_streams = defaultdict(Stream)
#: torch keeps only the C++ half of a work alive.
_works = []


class Work(dist.Work):
    def __init__(self, tensors):
        super().__init__()
        #: As NCCL's does, it holds its tensors until someone has waited for it.
        self.tensors = tensors
        self.event = self.of_gloo = None
        _works.append(self)

    def finish(self):
        """Make the values real. For the order of streams, this does not count."""
        work, self.of_gloo = self.of_gloo, None
        if work is not None:
            work.wait()

    def wait(self, timeout=None):
        self.finish()
        stream = current_stream()
        stream.wait_event(self.event)
        stream.enqueue()
        for tensor in self.tensors:  # From here on, nothing keeps their memory from being used again.
            if tensor.numel() and kernels.allocation_of(tensor).nbytes:
                kernels.allocation_of(tensor).last_uses[stream] = stream.clock[stream], caller()
        self.tensors = []
        return True

    def is_completed(self):
        return self.event.query()

    def get_future(self):
        """torch waits for a future in C++, where it cannot be seen. So this is trusted, and counts as the wait."""
        future = torch.futures.Future()
        future.set_result(self.tensors[:1])
        self.wait()
        return future


def _collective(operation, *args):
    named = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False))
    group = dist.ProcessGroup.unbox(named["process_group"])
    name = operation.overloadpacket.__name__
    is_root = named.get("root_rank") == group.rank()
    only_reads = name == "send" or (name == "broadcast_" and is_root) or (name == "reduce_" and not is_root)
    tensors = kernels.tensors_in(args)
    written = [] if only_reads else kernels.tensors_in(args[0])

    stream, work = _streams[group.group_name], Work(tensors)
    stream.name = f"the stream of group {group.group_name}"
    stream.wait_stream(current_stream())
    kernels.enter(stream, tensors, written, name, work)
    work.event = stream.record_event()

    def for_gloo(value):  # gloo may write to its inputs, and reads them later than NCCL would
        if not isinstance(value, torch.Tensor):
            return value
        return kernels.on_host(value) if any(value is tensor for tensor in written) else kernels.on_host(value).clone()

    with torch.inference_mode(False), torch.no_grad():
        result = operation(*kernels.mapped(for_gloo, args))
    work.of_gloo = dist.Work.unbox(result[1] if isinstance(result, tuple) else result)
    return (args[0], work.boxed()) if isinstance(result, tuple) else work.boxed()


def register():
    library = kernels.library("c10d")
    for name in _OPERATIONS:
        operation = getattr(torch.ops.c10d, name).default
        library.impl(name, partial(_collective, operation), "PrivateUse1")
