"""Weights that rest in host memory or on disk, of which a few blocks are loaded at a time."""

import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.common import allocator
from fulmen.strategies.common.blocks import outermost, replace_method
from fulmen.strategies.common.optimizers import states_of
from fulmen.strategies.common.streams import CPU
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine import meta_init
from fulmen.strategies.engine.options import OffloadOptions
from fulmen.strategies.engine.placements.base import Placement, refuse_sharded
from fulmen.strategies.engine.placements.offload_memory import OffloadMemory
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.offloading.activations import offloading_activations
from fulmen.strategies.offloading.micro_batches import MicroBatched
from fulmen.strategies.offloading.store import LOCK, Page, PrefetchOrder, Store
from fulmen.strategies.offloading.tensor import (
    Offloaded,
    as_ordinary,
    can_offload,
    offload,
    on_host,
    pages_of,
    replace_storage_,
)


class OffloadPlacement(Placement):
    def __init__(self, run: RunState, options: OffloadOptions, memory: OffloadMemory) -> None:
        super().__init__(run)
        self._options = options
        self._memory = memory
        memory.open(options, run.device, run.precision.weight_dtype)
        #: The module was built straight onto the disk, so it may not fit in memory after the run either.
        self._stays_offloaded = False
        self._has_reported = False
        #: What the last step used, with gradients on and off. The next one will probably use the same.
        self._last_steps: dict[bool, PrefetchOrder] = {}
        self._forward_only: Container[Page] = ()

    @property
    def store(self) -> Store:
        return self._memory.store

    def place(self) -> None:
        if self._options.folder is not None:
            allocator.return_freed_memory(CPU)
        super().place()
        # Compiled code reads a weight's memory without asking for it.
        self.run.cleanup.enter_context(torch.compiler.set_stance("force_eager"))

    def check_module(self) -> None:
        refuse_sharded(self.run.module)
        self._memory.make_room_for(self.run.module)

    def materialize(self, initialise: bool) -> set[str]:
        def empty_like(tensor: Tensor) -> Tensor:
            empty = torch.empty_like(tensor, device=CPU)
            return offload(empty, self.store) if isinstance(tensor, nn.Parameter) and can_offload(empty) else empty

        return meta_init.materialize(self.run.module, empty_like, initialise)

    def move_to_device(self) -> None:
        module, options = self.run.module, self._options
        parameters = [weight for weight in module.parameters() if can_offload(weight) and weight.is_floating_point()]
        built_in_store = sum(parameter.nbytes for parameter in parameters if isinstance(parameter, Offloaded))
        self._stays_offloaded = options.folder is not None and built_in_store > meta_init.IN_MEMORY_BYTES
        for buffer in module.buffers():
            if isinstance(buffer, Offloaded):  # made from a weight; kernels such as BatchNorm's write to it unseen
                replace_storage_(buffer, as_ordinary(buffer))
        for parameter in parameters:
            values = on_host(parameter.detach()).to(self.run.precision.weight_dtype or parameter.dtype)
            replace_storage_(parameter, offload(values, self.store).on(self.store.tier.copier.device))
        self.convert(module)
        if options.micro_batches > 1:
            for block in outermost(module, options.blocks, "blocks"):
                replace_method(block, "forward", MicroBatched(block, options.micro_batches), self.run.cleanup)

    def close(self, failed: bool) -> None:
        """The weights return to host memory, unless they were never there. State that is on disk stays there."""
        store = self._memory.close()
        self._last_steps = {}
        self._forward_only = ()
        if store is not None and not failed:
            keep_weight = on_host if self._stays_offloaded else as_ordinary
            for parameter in self.run.module.parameters():
                if isinstance(parameter, Offloaded):
                    replace_storage_(parameter, _take_out(store, keep_weight, parameter))
            for optimizer in self.run.optimizers:
                map_optimizer_state(optimizer, partial(_take_out, store, self.hold))
            with LOCK:
                store.evict_all()
        super().close(failed)

    # Prefetching. The store works without any of this: it only learns here what to fetch ahead.

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        trains = torch.is_grad_enabled()
        if trains and self.run.optimizers and not self._has_reported:
            # Only now have the callbacks taken their part of the store.
            self._has_reported = True
            self._memory.report(self.run.optimizers)
        last_step = self._last_steps.get(trains)
        expected = last_step.order() if last_step else pages_of(list(self.run.module.parameters()))
        store_is_elsewhere = self._options.folder is not None or self.run.device != CPU
        saves_activations = self._options.offload_activations and trains and store_is_elsewhere
        with (
            self.store.expecting(expected) as order,
            offloading_activations(self.store) if saves_activations else nullcontext(),
        ):
            self._last_steps[trains] = order
            yield

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """A backward pass uses what the forward pass did, in reverse."""
        forward = self._last_steps.get(True, PrefetchOrder()).order()
        with self.store.expecting(page for page in forward[::-1] if page not in self._forward_only) as order:
            yield
        self._forward_only = weakref.WeakSet(page for page in forward if page not in order.used)

    # Arithmetic outside the step runs on the host, where the tensors rest

    def local_weight(self, parameter: Tensor) -> Tensor:
        return on_host(parameter.detach())

    def local_gradient(self, gradient: Tensor) -> Tensor:
        return on_host(gradient)

    def hold(self, tensor: Tensor) -> Tensor:
        if self._memory.has_store and can_offload(tensor):
            return offload(tensor, self.store)
        return as_ordinary(tensor) if self._options.folder is None else on_host(tensor)


def _take_out(store: Store, keep: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    store.tier.copier.free_unused()  # or the host would hold everything twice
    return keep(tensor)


def map_optimizer_state(optimizer: Optimizer, change: Callable[[Tensor], Tensor]) -> None:
    for state in states_of(optimizer).values():
        if isinstance(state, dict):
            state.update(map_leaves(state, Tensor, change))
