"""What one device holds and moves when the model is in an offload store, which evicts the least recently used."""

import math
from collections.abc import Hashable

from torch import Tensor
from torch.optim import Optimizer

from fulmen.planner.footprint import Footprint, MemoryCounter
from fulmen.planner.simulate import total_bytes
from fulmen.planner.workload import Event, Trace, Workload
from fulmen.strategies.engine.options import OffloadOptions


class OffloadSimulator:
    """Loaded tensors count as buffers, whether they are weights, gradients or optimizer state.

    `stored` is the footprint of the same run on a CPU without offload, whose parts are what the store holds.
    """

    def __init__(self, options: OffloadOptions, stored: Footprint, workload: Workload, trace: Trace) -> None:
        self._on_disk = options.folder is not None
        self._stored = stored
        self._workload = workload
        self._trace = trace
        self._trained: set[Tensor] = trace.subjects("gradient")

        _, block_bytes = options.largest_block(workload.module, total_bytes)
        self._tensor_bytes = max((parameter.nbytes for parameter in workload.module.parameters()), default=0)
        device_limit, self._host_limit = options.limits(block_bytes, self._tensor_bytes)
        self._limit = self._host_limit if workload.on_cpu else device_limit

        self._memory = MemoryCounter(workload.on_cpu)
        #: The size of each loaded tensor, the least recently used first.
        self._loaded: dict[Hashable, int] = {}
        self._loaded_bytes = 0

    def run(self) -> Footprint:
        if self._workload.on_cpu and not self._on_disk:  # the store is the device's own memory
            return self._stored
        self._allocate_store()
        for update in self._trace.updates(self._workload.accumulate):
            for micro_batch in update:
                for event in micro_batch.events:
                    self._apply(event)
        return self._memory.footprint(traffic=0, offload_traffic=self._offload_traffic())

    def _allocate_store(self) -> None:
        nbytes = self._stored.model_state + self._stored.ema + self._trace.cast_bytes + self._trace.offloaded_bytes
        self._memory.allocate("disk" if self._on_disk else "host", nbytes)
        self._memory.allocate("parameters", total_bytes(self._workload.module.buffers()))
        if not self._workload.on_cpu:
            self._memory.allocate("host", 2 * self._tensor_bytes)  # the optimizer's temporaries
            if self._on_disk:
                self._memory.allocate("host", min(nbytes, self._host_limit))

    def _apply(self, event: Event) -> None:
        # The 16-bit copies of weights go to the store too.
        self._memory.set_activations(0, event.activations.peak_without_casts)
        match event.kind:
            case "read":
                self._load((id(event.subject), "weight"), event.subject.nbytes)
            case "gradient":
                self._load((id(event.subject), "gradient"), event.subject.nbytes)
            case "zero_grad":
                self._evict((id(event.subject), "gradient"))
            case "optimizer_step" if self._workload.on_cpu:  # it works on the host, and loads nothing to another device
                self._step(event.subject)

    def _step(self, optimizer: Optimizer) -> None:
        for parameter, memory in self._workload.optimizer_memory(optimizer, on_host=True).items():
            if parameter not in self._trained:
                continue
            for name in ("weight", "gradient", *range(math.ceil(memory.state))):
                self._load((id(parameter), name), parameter.nbytes)
            for number in range(round(memory.temporaries)):
                self._memory.allocate_briefly(parameter.nbytes)  # a result is made before the store makes room for it
                self._load(("temporary", number), parameter.nbytes)

    def _load(self, key: Hashable, nbytes: int) -> None:
        self._evict(key)  # it becomes the most recently used
        while self._loaded and self._loaded_bytes + nbytes > self._limit:
            self._evict(next(iter(self._loaded)))
        self._loaded[key] = nbytes
        self._loaded_bytes += nbytes
        self._memory.allocate("buffers", nbytes)

    def _evict(self, key: Hashable) -> None:
        nbytes = self._loaded.pop(key, 0)
        self._loaded_bytes -= nbytes
        self._memory.free("buffers", nbytes)

    def _offload_traffic(self) -> int:
        """The bytes that move to and from the store for one update."""
        stored = self._stored
        micro_batches = self._workload.accumulate
        weights = total_bytes(self._workload.module.parameters())
        # Weights are loaded for both passes. Activations and 16-bit copies go out and come back.
        moved = micro_batches * 2 * (weights + self._trace.offloaded_bytes + self._trace.cast_bytes)
        # Gradients go out after each micro-batch, and come back for the next one to add to them.
        moved += (2 * micro_batches - 1) * stored.gradients
        if not self._on_disk:  # the update works on the host, so it moves only what is on disk
            return moved
        # The step reads the gradients, and reads and writes the state and the trained weights, which are as large.
        moved += 3 * stored.gradients + 2 * stored.optimizer
        if self._workload.clips:  # a read for the norm, then a read and a write
            moved += 3 * stored.gradients
        if stored.ema:  # the trained weights are read, and the averages read and written
            moved += stored.gradients + 2 * stored.ema
        return moved
