"""What all strategies on several processes share: launching, joining, and equal weights at the start."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fulmen.strategies.base import Strategy
from fulmen.strategies.comm import launch, rendezvous
from fulmen.strategies.comm.cluster import World, is_interactive, launched_world
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.torch_private import persistent_buffers
from fulmen.strategies.engine.precision import Precision

_TIMEOUT = timedelta(minutes=30)


class DistributedStrategy(Strategy):
    """One process per device. Subclasses decide how gradients are reduced and who holds what."""

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        start_method: str = "popen",
        broadcast_buffers: bool = True,
        **options: Any,
    ) -> None:
        if "device" in options:
            raise ConfigurationError(f"{type(self).__name__} takes its devices from Trainer(accelerator=, devices=).")
        super().__init__(**options)
        require_choice("start_method", start_method, ["popen", "fork", "spawn", "forkserver"])
        if timeout is not None and not isinstance(timeout, timedelta):
            raise ConfigurationError(f"timeout={timeout!r} is not valid. Give a datetime.timedelta.")
        self.process_group_backend = process_group_backend
        self.timeout = timeout or _TIMEOUT
        self.start_method = start_method
        self.broadcast_buffers = broadcast_buffers

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        self.hardware, self.precision = hardware, precision
        if hardware.devices[0].type == "mps":
            raise ConfigurationError("MPS cannot run several processes. Use strategy='auto', or accelerator='cpu'.")
        self._take_place(self._existing_world() or World(size=hardware.world_size, local_size=len(hardware.devices)))

    @property
    def worker_start_method(self) -> str | None:  # type: ignore[override]
        if self._existing_world() is not None or self.hardware.world_size == 1:
            return None
        if self.start_method == "popen":
            return "fork" if is_interactive() else None
        return self.start_method

    def connect(self) -> None:
        launch.follow_parent()
        self._take_place(self._existing_world() or launch.start_script_copies(self.hardware))
        super().connect()
        backend = self.process_group_backend or ("cpu:gloo,cuda:nccl" if torch.cuda.device_count() else "gloo")
        # The watchdog ends a stuck run, and can say who is stuck. torch's own timeout is only the last resort.
        last_resort = max(self.timeout or _TIMEOUT, _TIMEOUT) + timedelta(minutes=1)
        self.group = rendezvous.join(self.world, backend, last_resort)
        self.group.on_next_collective, self.group.timeout = None, last_resort

    def check_module(self) -> None:
        super().check_module()
        lazy = [name for name, parameter in self.module.named_parameters() if nn.parameter.is_lazy(parameter)]
        if lazy:
            raise ConfigurationError(
                f"{lazy[0]} is lazy, so the ranks cannot agree on its value. Run one forward pass in setup()."
            )
        self._check_same_model()

    def materialize(self) -> set[str]:
        buffers = [buffer for buffer in self.module.buffers() if buffer.is_meta]
        unset = self.give_memory(initialise=self.group.rank == 0)
        self.group.broadcast_tensors(buffers)  # also those that no checkpoint holds; the parameters follow later
        return self.group.broadcast(unset, 0, "the start of the run")

    def place_module(self) -> None:
        super().place_module()
        self.group.broadcast_tensors(self.replicated_tensors())

    def around_bare_step(
        self, optimizer: Optimizer, before: Callable[[Optimizer], None], after: Callable[[], None] = lambda: None
    ) -> None:
        """Until the run ends, also act when the user steps the optimizer itself and not `self.optimizers()`."""
        # A wrapper such as LARC has no hooks of its own.
        with suppress(AttributeError):
            self.cleanup.enter_context(optimizer.register_step_pre_hook(lambda *_: before(optimizer)))
            self.cleanup.enter_context(optimizer.register_step_post_hook(lambda *_: after()))

    def sync_buffers(self) -> None:
        if self.broadcast_buffers:
            self.group.broadcast_tensors(persistent_buffers(self.module))

    def teardown(self, failed: bool) -> None:
        if failed:
            rendezvous.mark_failed()
        super().teardown(failed)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "group": Group()}

    def _existing_world(self) -> World | None:
        """The processes that are running already, if any. They must be what the Trainer asked for."""
        world = rendezvous.joined_world() or launched_world()
        if world is None:
            return None
        devices, nodes = len(self.hardware.devices), self.hardware.num_nodes
        if world.size == devices * nodes:
            return replace(world, local_size=devices)
        if devices == world.local_size and nodes == 1:  # the launcher knows the number of nodes
            return world
        if world.size == 1 and launched_world() is None:
            raise ConfigurationError(
                "An earlier run in this process used a distributed strategy on one device, and its process group lasts "
                "until exit. Restart the process, and give that run strategy='auto' or as many devices as this one."
            )
        raise ConfigurationError(
            f"The Trainer asks for devices={devices} on num_nodes={nodes}, but {world.size} processes are running, "
            f"{world.local_size} on this node. Use devices={world.local_size} or 'auto', or launch another number."
        )

    def _take_place(self, world: World) -> None:
        self.world = world
        self.device = self.hardware.devices[world.local_rank % len(self.hardware.devices)]

    def _check_same_model(self) -> None:
        tensors = [*self.module.named_parameters(), *(("a buffer", b) for b in persistent_buffers(self.module))]
        layout = [f"{name} {list(tensor.shape)} {tensor.dtype}" for name, tensor in tensors]
        first = self.group.broadcast(layout, 0, "the start of the run")
        differences = self.group.gather(sorted(set(first) ^ set(layout))[:4], "the start of the run")
        for rank, difference in enumerate(differences):
            if difference:
                raise ConfigurationError(
                    f"Ranks 0 and {rank} built different models: only one of them has {difference}. "
                    "Build the same layers on every rank."
                )
