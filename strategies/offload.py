"""Offload: weights, gradients and optimizer state rest in host memory or on disk, and a few blocks are loaded."""

import os
import re
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.base import Strategy
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common import allocator, blocks
from fulmen.strategies.common import names as state
from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info, require_int
from fulmen.strategies.common.memory import free_memory, size_text, state_copies
from fulmen.strategies.common.optimizers import needs_closure, parameters_of, requiring_gradients, states_of
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine import meta_init
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.offloading.activations import offloading_activations
from fulmen.strategies.offloading.micro_batches import MicroBatched
from fulmen.strategies.offloading.store import LOCK, Page, PrefetchOrder, Store
from fulmen.strategies.offloading.tensor import (
    Offloaded,
    can_offload,
    in_memory,
    offload,
    on_host,
    pages_of,
    replace_storage_,
)
from fulmen.strategies.offloading.tiers import CPU, Disk, HostMemory, padded_size

#: What was meant as a kind of memory or as an address, and would become a folder of that name.
_NO_FOLDER = r"|CPU|host|disk|nvme|cuda(:\d+)?|\w+://.*"


class OffloadStrategy(Strategy):
    """Trains on one device a model that does not fit on it. `to` is "cpu" for host memory, or a folder.

    As many bytes as `resident_blocks` of the largest of the `blocks` stay loaded, the next block's among them.
    `offload_activations` also sends what the backward pass needs to the store. With `micro_batches`, each block runs
    on that many pieces of the batch in turn, and again in the backward pass.
    """

    takes_offloaded_weights = True

    def __init__(
        self,
        to: str | os.PathLike[str] = "cpu",
        *,
        blocks: blocks.Policy = "auto",
        resident_blocks: int = 3,
        offload_activations: bool = False,
        micro_batches: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(to, str | os.PathLike) or (isinstance(to, str) and re.fullmatch(_NO_FOLDER, to)):
            raise ConfigurationError(f"to={to!r} is not valid. Give 'cpu' for host memory, or the path of a folder.")
        require_int("resident_blocks", resident_blocks, 0)
        require_int("micro_batches", micro_batches, 1)
        self.folder = None if to == "cpu" else Path(to).expanduser().absolute()
        self.blocks, self.resident_blocks = blocks, resident_blocks
        self.offload_activations, self.micro_batches = offload_activations, micro_batches
        self.saves_folders = self.streams_checkpoints = self.folder is not None
        self._last_store: Callable[[], Store | None] | None = None
        self._forget_run()

    def _forget_run(self) -> None:
        self._store: Store | None = None
        self._block_bytes = self._tensor_bytes = 0
        self._stays_offloaded = self._has_reported = False
        #: What the last step used, in training and in evaluation. The next one will probably use the same.
        self._last_steps: dict[bool, PrefetchOrder] = {}
        self._forward_only: Container[Page] = ()

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        if hardware.world_size > 1:
            raise ConfigurationError(
                f"OffloadStrategy runs on one device, but {hardware.world_size} were asked for. Use devices=1, or "
                "strategy='zero2_offload' or 'fsdp_offload'."
            )
        super().configure(hardware, precision)

    @property
    def store(self) -> Store:
        """That of an earlier run, if anything is still in it. Between runs only its tensors keep it alive."""
        if self._store is None:
            device = torch.empty(0, device=self.device).device  # with its index, as tensors report it
            self._store = (self._last_store and self._last_store()) or Store(
                HostMemory(device) if self.folder is None else Disk(self.folder, device)
            )
            self._last_store = weakref.ref(self._store)
        return self._store

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_store": None}

    # Setting up

    @contextmanager
    def building(self) -> Iterator[None]:
        """Each parameter goes to the store as soon as its layer registers it."""

        def move(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
            if parameter is not None and can_offload(parameter) and not isinstance(parameter, Offloaded):
                self._set_limits(parameter)
                replace_storage_(parameter, offload(parameter, self.store))

        with super().building(), nn.modules.module.register_module_parameter_registration_hook(move):
            yield

    def setup_module(self, module: nn.Module) -> None:
        if self.folder is not None:
            allocator.return_freed_memory(CPU)
        super().setup_module(module)
        # Compiled code reads a weight's memory without asking for it.
        self.cleanup.enter_context(torch.compiler.set_stance("force_eager"))

    def check_module(self) -> None:
        super().check_module()
        parameters = [each for each in self.module.parameters() if not nn.parameter.is_lazy(each)]
        found = blocks.find_blocks(self.module, self.blocks, "blocks")
        sizes = {each: self._bytes(each.parameters()) for each in found}
        sizes = sizes or {each: self._bytes(each.parameters(recurse=False)) for each in self.module.modules()}
        self._block_bytes = max(sizes.values())
        self._set_limits(*parameters)
        for place, needed in self._working_memory().items():
            if needed > free_memory(place):
                raise ConfigurationError(
                    f"The largest block, a {type(max(sizes, key=sizes.__getitem__)).__name__}, has "
                    f"{size_text(self._block_bytes)} and the largest tensor {size_text(self._tensor_bytes)}. Working "
                    f"on them takes {size_text(needed)} on {place}, where {size_text(free_memory(place))} are free. "
                    "Name smaller ones in `blocks`, or lower `resident_blocks`."
                )
        self._claim([each for each in parameters if each.is_meta or (self.folder and not isinstance(each, Offloaded))])

    def give_memory(self, initialise: bool) -> set[str]:
        def empty_like(tensor: Tensor) -> Tensor:
            empty = torch.empty_like(tensor, device=CPU)
            return offload(empty, self.store) if isinstance(tensor, nn.Parameter) and can_offload(empty) else empty

        return meta_init.materialize(self.module, empty_like, initialise)

    def place_module(self) -> None:
        parameters = [each for each in self.module.parameters() if can_offload(each) and each.is_floating_point()]
        built = sum(each.nbytes for each in parameters if isinstance(each, Offloaded))
        self._stays_offloaded = self.folder is not None and built > meta_init.IN_MEMORY_BYTES
        for buffer in self.module.buffers():
            if isinstance(buffer, Offloaded):  # made from a weight; kernels such as BatchNorm's write to it unseen
                replace_storage_(buffer, in_memory(buffer))
        for parameter in parameters:
            values = offload(on_host(parameter.detach()).to(self.precision.weight_dtype or parameter.dtype), self.store)
            replace_storage_(parameter, values.on(self.store.tier.link.device))
        self.convert(self.module)
        if self.micro_batches > 1:
            for block in blocks.outermost(self.module, self.blocks, "blocks"):
                blocks.replace_method(block, "forward", MicroBatched(block, self.micro_batches), self.cleanup)

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool) -> None:
        super().setup_optimizers(optimizers, manual)
        floats = (each for each in self.module.parameters() if each.is_floating_point())
        offloaded: list[Tensor] = [each for each in floats if isinstance(each, Offloaded)]
        with requiring_gradients(offloaded):
            for parameter in offloaded:
                self.cleanup.enter_context(parameter.register_post_accumulate_grad_hook(self._offload_gradient))

    def _offload_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None and can_offload(parameter.grad):
            parameter.grad = offload(parameter.grad, self.store)

    def teardown(self, failed: bool) -> None:
        """The weights return to host memory, unless they were never there. State that is on disk stays there."""
        store, stays = self._store, self._stays_offloaded
        self.cleanup.close()
        self._forget_run()
        if store is not None and not failed:

            def taken_out(tensor: Tensor, keep: Callable[[Tensor], Tensor]) -> Tensor:
                store.tier.link.free_unused()  # or the host would hold everything twice
                return keep(tensor)

            for parameter in self.module.parameters():
                if isinstance(parameter, Offloaded):
                    replace_storage_(parameter, taken_out(parameter, on_host if stays else in_memory))
            for optimizer in self.optimizers:
                _map_state(optimizer, lambda each: taken_out(each, self.hold))
            with LOCK:
                store.evict_all()
        super().teardown(failed)

    # What it takes

    def _bytes(self, parameters: Any) -> int:
        dtype = self.precision.weight_dtype
        return sum(
            each.numel() * (dtype or each.dtype).itemsize for each in parameters if not nn.parameter.is_lazy(each)
        )

    def limits(self, block_bytes: int, tensor_bytes: int) -> tuple[int, int]:
        """The bytes that stay loaded on the device and on the host, given the largest block and the largest tensor."""
        # An optimizer works on several tensors of a weight's size at once.
        return self.resident_blocks * block_bytes, self.resident_blocks * max(block_bytes, 2 * tensor_bytes)

    def _set_limits(self, *parameters: Tensor) -> None:
        store = self.store
        self._tensor_bytes = max([self._tensor_bytes, *(self._bytes([each]) for each in parameters)])
        store.device_limit, store.host_limit = self.limits(self._block_bytes, self._tensor_bytes)
        store.lookahead = self._block_bytes * (self.resident_blocks > 1)

    def _working_memory(self) -> dict[torch.device, int]:
        """What is loaded at most, with the operands and the result of one operation."""
        store, operands = self.store, 2 * self._tensor_bytes
        return {self.device: store.device_limit + operands, CPU: store.host_limit * bool(self.folder) + operands}

    def _claim(self, coming: list[Tensor]) -> int:
        """Make sure that the store has room for tensors like these, and return all that it will then hold."""
        tier, sizes = self.store.tier, [self._bytes([each]) for each in coming]
        total = sum(map(padded_size if self.folder else int, [*sizes, *(page.nbytes for page in self.store.pages)]))
        if isinstance(tier, Disk):
            tier.reserve(total)
        elif sum(sizes) > free_memory(CPU):
            raise ConfigurationError(
                f"Offloading needs {size_text(sum(sizes))} more host memory, and {size_text(free_memory(CPU))} are "
                "free. Offload to disk with OffloadStrategy(to=folder)."
            )
        return total

    def _report(self) -> None:
        """Before the first step, when the optimizers exist and callbacks have taken their part of the store."""
        coming: list[Tensor] = []
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                copies, states = state_copies(optimizer, group), states_of(optimizer)
                for each in filter(lambda each: each.requires_grad and isinstance(each, Offloaded), group["params"]):
                    coming += [each] * ((each.grad is None) + copies * (each not in states))
        stored, working = self._claim(coming), self._working_memory()
        if self.folder is None and self.device == CPU:
            rank_zero_info(
                f"Offload: the model computes on the CPU, so keeping its {size_text(stored)} in host memory saves "
                "nothing. Use OffloadStrategy(to=folder) for the disk."
            )
            return
        uses = [] if self.device == CPU else [f"{size_text(working[self.device])} on {self.device}"]
        uses.append(f"{size_text(working[CPU] + stored * (self.folder is None))} of host memory")
        uses.append(f"{size_text(stored)} of disk in {self.folder}" if self.folder else "no disk")
        rank_zero_info(f"Offload: expect {', '.join(uses)}. Activations come on top.")

    # Steps. The store works without any of this: it only learns here what to fetch ahead.

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        trains = torch.is_grad_enabled()
        if trains and self.optimizers and not self._has_reported:
            self._has_reported = True
            self._report()
        last = self._last_steps.get(trains)
        expected = last.order() if last else pages_of(list(self.module.parameters()))
        saves = self.offload_activations and trains and (self.folder is not None or self.device != CPU)
        with self.store.expecting(expected) as plan, offloading_activations(self.store) if saves else nullcontext():
            self._last_steps[trains] = plan
            with self.precision.forward_context(self.device):
                return step(*args)

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        with self._retracing():
            super().backward(loss, scale, run, last)

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        with self._retracing():
            super().manual_backward(loss, run)

    @contextmanager
    def _retracing(self) -> Iterator[None]:
        """A backward pass uses what the forward pass did, in reverse."""
        forward = self._last_steps.get(True, PrefetchOrder()).order()
        with self.store.expecting(page for page in forward[::-1] if page not in self._forward_only) as plan:
            yield
        self._forward_only = weakref.WeakSet(page for page in forward if page not in plan.used)

    def gradients(self, *optimizers: Optimizer) -> list[Tensor]:
        return [on_host(gradient) for gradient in super().gradients(*optimizers)]

    def local_parts(self, parameters: list[Tensor]) -> list[Tensor]:
        return [on_host(part) for part in super().local_parts(parameters)]

    def hold(self, tensor: Tensor) -> Tensor:
        if self._store is not None and can_offload(tensor):
            return offload(tensor, self._store)
        return in_memory(tensor) if self.folder is None else on_host(tensor)

    def step(self, optimizer: Optimizer, **options: Any) -> None:
        if needs_closure(optimizer):  # it runs the model between its own operations, so those stay on the device
            optimizer.step(**options)
            return
        closure, at_store = options.get("closure"), ExitStack()

        def on_device() -> Any:
            at_store.close()
            loss = closure()  # type: ignore[misc]
            at_store.enter_context(self._at_store(optimizer))
            return loss

        with at_store:
            at_store.enter_context(self._at_store(optimizer))
            optimizer.step(**{**options, **({} if closure is None else {"closure": on_device})})

    @contextmanager
    def _at_store(self, optimizer: Optimizer) -> Iterator[None]:
        """Inside, the optimizer's tensors are the host's, so that its arithmetic runs where they rest."""
        parameters, states = parameters_of(optimizer), states_of(optimizer)
        moved = {each: each.device for each in parameters if isinstance(each, Offloaded) and not each.is_cpu}
        order = pages_of([(each, each.grad, states.get(each)) for each in parameters if each.grad is not None])
        for parameter in moved:
            _compute_on(CPU, parameter, states.get(parameter))
        try:
            with self.store.expecting(order):
                yield
            _map_state(optimizer, self.hold)
        finally:
            for parameter, device in moved.items():
                _compute_on(device, parameter, states_of(optimizer).get(parameter))

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        saved = state.in_own_order(self.module, optimizer, saved)
        with self._at_store(optimizer):
            optimizer.load_state_dict(map_leaves(saved, Tensor, lambda each: self.hold(each.clone())))


def _compute_on(device: torch.device, parameter: Offloaded, own_state: Any) -> None:
    """Nothing that is offloaded is copied. The parameter stays the object that a wrapper optimizer knows."""
    gradient, parameter.data = parameter.grad, parameter.on(device)
    if gradient is not None:
        parameter.grad = gradient.on(device) if isinstance(gradient, Offloaded) else gradient.to(device)

    def follow(value: Tensor) -> Tensor:
        if can_offload(value):
            return offload(value, parameter.page.store).on(device)
        return value.to(device if value.dim() else CPU)

    if isinstance(own_state, dict):
        own_state.update(map_leaves(own_state, Tensor, follow))


def _map_state(optimizer: Optimizer, change: Callable[[Tensor], Tensor]) -> None:
    for values in states_of(optimizer).values():
        if isinstance(values, dict):
            values.update(map_leaves(values, Tensor, change))
