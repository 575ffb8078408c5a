"""What all strategies on several processes share: launching, joining, and equal weights at the start."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fulmen.strategies.base import Strategy
from fulmen.strategies.comm import allocation, launch, rendezvous
from fulmen.strategies.comm.cluster import World, is_interactive
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.comm.mesh import MeshSizes, build_mesh
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.torch_private import persistent_buffers
from fulmen.strategies.engine.parts import Parts
from fulmen.strategies.engine.placements.base import ReplicatedPlacement
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.reducers.base import WeighingReducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.steppers.base import Stepper

_TIMEOUT = timedelta(minutes=30)


class DistributedStrategy(Strategy):
    """One process per device, each starting with the whole module and rank 0's weights.

    It does not combine the ranks' gradients. A subclass does that: by overriding `backward` and `manual_backward`, or,
    as the built-in ones do, by choosing other parts.
    """

    label = ""
    is_distributed = True

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        start_method: str = "popen",
        broadcast_buffers: bool = True,
        **options: Any,
    ) -> None:
        if options.get("device") is not None:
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
        self.hardware = hardware
        self.precision = precision
        if hardware.devices[0].type == "mps":
            raise ConfigurationError("MPS cannot run several processes. Use strategy='auto', or accelerator='cpu'.")
        self._set_world(self._existing_world() or World(size=hardware.world_size, local_size=len(hardware.devices)))
        if self.sharding is not None and self.sharding.cpu_offload:
            allocation.warn_of_one_thread(self.world)

    @property
    def worker_start_method(self) -> str | None:  # type: ignore[override]
        if self._existing_world() is not None or self.hardware.world_size == 1:
            return None
        if self.start_method == "popen":
            return "fork" if is_interactive() else None
        return self.start_method

    def connect(self, model: torch.nn.Module | None = None) -> None:
        if model is not None:
            return super().connect(model)
        launch.follow_parent()
        self._set_world(self._existing_world() or launch.start_script_copies(self.hardware))
        super().connect()
        # The group lasts until exit, and a later run may want the GPUs. NCCL connects only on first use.
        has_nccl = torch.cuda.device_count() > 0 and dist.is_nccl_available()
        backend = self.process_group_backend or ("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
        is_first_run = not dist.is_initialized()
        # The watchdog ends a stuck run, and can say who is stuck. torch's own timeout is only the last resort.
        last_resort = max(self.timeout or _TIMEOUT, _TIMEOUT) + timedelta(minutes=1)
        world = rendezvous.join(self.world, backend, last_resort)
        if is_first_run and self.device.type == "cuda" and self.process_group_backend != "gloo":
            allocation.require_separate_gpus(world, self.device)
        # A group with a gloo side costs a socket to every other rank.
        uses_nccl = self.device.type == "cuda" and "nccl" in dist.get_backend_config()
        world.connections.device_backend = "nccl" if uses_nccl else None
        self.mesh = build_mesh(world, self._mesh_sizes(world.size))

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        self._parts.reducer.before_forward()
        return super().run_step(self._parts.placement.wrap_step(step), *args)

    def sync_buffers(self) -> None:
        self.reshard()  # the batch may have had no backward pass
        if self.broadcast_buffers:
            self.weight_replicas.require_same_buffers()
            self.mesh.data.broadcast_tensors(persistent_buffers(self.module))

    def teardown(self, failed: bool) -> None:
        if failed:
            rendezvous.mark_failed()
        super().teardown(failed)

    def _mesh_sizes(self, ranks: int) -> MeshSizes:
        return MeshSizes(replicate=ranks)

    def _build_parts(self, run: RunState) -> Parts:
        return Parts(ReplicatedPlacement(run), WeighingReducer(run), Stepper(run))

    def _existing_world(self) -> World | None:
        """The processes that are running already, if any. They must be what the Trainer asked for."""
        world = rendezvous.joined_world() or self.plugins.launcher.world()
        if world is None:
            return None
        devices, nodes = len(self.hardware.devices), self.hardware.num_nodes
        if world.size == devices * nodes:
            return world if world.node_count else replace(world, local_size=devices)
        if devices == world.local_size and nodes in (1, world.node_count):  # the launcher knows the number of nodes
            return world
        if world.size == 1 and self.plugins.launcher.world() is None:
            raise ConfigurationError(
                "An earlier run in this process used a distributed strategy on one device, and its process group lasts "
                "until exit. Restart the process, and give that run strategy='auto' or as many devices as this one."
            )
        raise ConfigurationError(
            f"The Trainer asks for devices={devices} on num_nodes={nodes}, but {world.size} processes are running, "
            f"{world.local_size} on this node. Use devices={world.local_size} or 'auto', or launch another number."
        )

    def _set_world(self, world: World) -> None:
        devices = self.hardware.devices
        # One device may be all that each process sees. `connect` finds out whether it is shared.
        is_one_device = len(set(devices)) == 1
        if not is_one_device and (processes := max(world.local_size, world.local_rank + 1)) > len(devices):
            raise ConfigurationError(
                f"The Trainer has {len(devices)} devices on each node, but this node runs {processes} processes. Use "
                f"devices='auto', or launch {len(devices)} on every node (under SLURM, with --ntasks-per-node)."
            )
        self.world = world
        self.device = devices[0 if is_one_device else world.local_rank]
