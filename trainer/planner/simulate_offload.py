"""What OffloadStrategy holds and moves. This follows store.py, where what was used longest ago leaves first."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.planner.recorder import Event
from fulmen.planner.simulate import Footprint, MemorySimulator, total_bytes
from fulmen.strategies.common.blocks import find_blocks


class OffloadReplay(MemorySimulator):
    """Loaded tensors count as buffers, whether they are weights, gradients or optimizer state."""

    steps_on_host = True

    def footprint(self) -> Footprint:
        #: The same run without offload, whose parts are what the store holds.
        self.whole = MemorySimulator(self.strategy, replace(self.work, on_cpu=True), self.trace).footprint()
        if self.work.on_cpu and self.strategy.folder is None:  # the store is the device's own memory
            return self.whole
        return replace(super().footprint(), offload_traffic=self._moved())

    def set_up(self) -> None:
        module, whole, on_disk = self.work.module, self.whole, self.strategy.folder is not None
        sizes = [total_bytes(each.parameters()) for each in find_blocks(module, self.strategy.blocks, "blocks")]
        block = max(sizes or [total_bytes(each.parameters(recurse=False)) for each in module.modules()])
        tensor = max((each.nbytes for each in module.parameters()), default=0)
        device_limit, host_limit = self.strategy.limits(block, tensor)
        self.limit = host_limit if self.work.on_cpu else device_limit
        #: The bytes of each loaded tensor, the longest unused first.
        self.loaded: dict[Any, int] = {}
        self.loaded_bytes = 0
        stored = whole.model_state + whole.ema + self.trace.casts + self.trace.saved
        self.hold("disk" if on_disk else "host", stored)
        self.hold("parameters", total_bytes(module.buffers()))
        if not self.work.on_cpu:
            self.hold("host", min(stored, host_limit) * on_disk + 2 * tensor)

    def play(self, event: Event) -> None:
        super().play(event._replace(highest=event.highest_uncast, level=0))  # 16-bit copies go to the store too

    def _load(self, key: Any, nbytes: int) -> None:
        self._drop(key)
        while self.loaded and self.loaded_bytes + nbytes > self.limit:
            self._drop(next(iter(self.loaded)))
        self.loaded[key] = nbytes
        self.loaded_bytes += nbytes
        self.hold("buffers", nbytes)

    def _drop(self, key: Any) -> None:
        nbytes = self.loaded.pop(key, 0)
        self.loaded_bytes -= nbytes
        self.hold("buffers", -nbytes)

    def on_use(self, parameter: Tensor) -> None:
        self._load(id(parameter), parameter.nbytes)

    def on_gradient(self, parameter: Tensor) -> None:
        self._load((id(parameter), "gradient"), parameter.nbytes)

    def on_clear(self, parameter: Tensor) -> None:
        self._drop((id(parameter), "gradient"))

    def on_step(self, optimizer: Optimizer) -> None:
        if not self.work.on_cpu:  # the optimizer works on the host, and loads nothing to the device
            return
        for parameter, appetite in self.appetites(optimizer).items():
            if parameter in self.reached:
                self.on_use(parameter)
                for name in ("gradient", *range(math.ceil(appetite.state))):
                    self._load((id(parameter), name), parameter.nbytes)
                for number in range(round(appetite.own)):  # a result is made before the store makes room for it
                    self.borrow(parameter.nbytes)
                    self._load(("temporary", number), parameter.nbytes)

    def _moved(self) -> int:
        """In each batch, weights travel twice, and gradients once or, to be added to, there and back."""
        whole, batches = self.whole, self.work.accumulate
        passes = 2 * (total_bytes(self.work.module.parameters()) + self.trace.saved + self.trace.casts)
        moved = batches * passes + (2 * batches - 1) * whole.gradients
        if self.strategy.folder is not None:  # the update works on the host, so it moves only what is on disk
            moved += 3 * whole.gradients * (1 + self.work.clips) + 2 * whole.optimizer
            moved += 2 * whole.ema + whole.gradients * bool(whole.ema)
        return moved
