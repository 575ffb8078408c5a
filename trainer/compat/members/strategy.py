"""What code that was written for Lightning reads from `trainer.strategy`, and calls on it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from fulmen.checkpoints.frozen import load_weights
from fulmen.checkpoints.io import PathLike
from fulmen.checkpoints.saver import save_now
from fulmen.checkpoints.store import store_of
from fulmen.compat.accelerators import CPUAccelerator, CUDAAccelerator, MPSAccelerator
from fulmen.compat.members.precision import PrecisionView
from fulmen.compat.plugins.checkpoint_io import CheckpointIO, TorchCheckpointIO
from fulmen.compat.plugins.environment import ClusterEnvironment
from fulmen.compat.plugins.launchers import found_environment
from fulmen.loops.session import set_up_optimizers
from fulmen.module import Module
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.members import Absent
from fulmen.strategies.common.tree import move_to_device
from fulmen.strategies.engine.shards import consolidate
from fulmen.strategies.plugins import Plugins


def _constant(value: Any) -> property:
    return property(lambda strategy: value)


def _use(alternative: str) -> Absent:
    return Absent(f"Use {alternative}.")


class StrategyMembers:
    handles_gradient_accumulation = _constant(False)
    lightning_restore_optimizer = _constant(True)
    restore_checkpoint_after_setup = _constant(True)
    #: The Trainer starts the processes itself.
    launcher = _constant(None)

    @property
    def strategy_name(self: Any) -> str:
        return self.label

    # The hardware

    @property
    def accelerator(self: Any) -> str:
        """An Accelerator, which is the text of its name. For another backend it is the text alone."""
        kinds = {kind.name(): kind for kind in (CPUAccelerator, CUDAAccelerator, MPSAccelerator)}
        return kinds[self.device.type]() if self.device.type in kinds else self.device.type

    @property
    def precision_plugin(self: Any) -> PrecisionView:
        return PrecisionView(self)

    @property
    def parallel_devices(self: Any) -> list[torch.device]:
        return list(self.hardware.devices)

    @property
    def num_processes(self: Any) -> int:
        return len(self.hardware.devices)

    @property
    def num_nodes(self: Any) -> int:
        return -(-self.world.size // self.world.local_size)

    @property
    def node_rank(self: Any) -> int:
        return self.world.rank // self.world.local_size

    @property
    def distributed_sampler_kwargs(self: Any) -> dict[str, int]:
        peers = self._mesh_sizes(self.world_size).tensor
        return {"num_replicas": self.world_size // peers, "rank": self.global_rank // peers}

    # The plugins

    @property
    def cluster_environment(self: Any) -> ClusterEnvironment:
        return _given(self.plugins, ClusterEnvironment) or found_environment()

    @cluster_environment.setter
    def cluster_environment(self: Any, environment: ClusterEnvironment) -> None:
        if "_configured_with" in vars(self):
            raise ConfigurationError("The Trainer has chosen its processes already. Pass it in Trainer(plugins=[...]).")
        _replace_plugin(self, ClusterEnvironment, environment)

    @property
    def checkpoint_io(self: Any) -> CheckpointIO:
        return _given(self.plugins, CheckpointIO) or TorchCheckpointIO()

    @checkpoint_io.setter
    def checkpoint_io(self: Any, plugin: CheckpointIO) -> None:
        if "_configured_with" in vars(self) and Plugins.of(plugin).saves_in_background:
            raise ConfigurationError("Pass it in Trainer(plugins=[...]), or use save_in_background=True.")
        _replace_plugin(self, CheckpointIO, plugin)

    # The module

    @property
    def lightning_module(self: Any) -> Module | None:
        return self.module if isinstance(self.module, Module) else None

    model = lightning_module

    @property
    def lr_scheduler_configs(self: Any) -> list[Any]:
        trainer = getattr(self.module, "_trainer", None)
        return trainer.lr_scheduler_configs if trainer else []

    def model_to_device(self: Any) -> None:
        if not self._run.is_running:  # During a run it is there already.
            self.module.to(self.device)

    def batch_to_device(self: Any, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self.lightning_module is None:
            return move_to_device(batch, device or self.device)
        return self.module._apply_batch_transfer_handler(batch, device or self.device, dataloader_idx)

    @contextmanager
    def tensor_init_context(self: Any, empty_init: bool | None = None) -> Iterator[None]:
        with self.device, self.precision.default_dtype():
            yield

    def model_sharded_context(self: Any) -> AbstractContextManager[None]:
        return self.building()

    def block_backward_sync(self: Any) -> AbstractContextManager[None]:
        """It is needless: the result is the same either way."""
        return nullcontext()

    def _configure_optimizers_again(self: Any, trainer: Any) -> None:
        """Lightning's `setup_optimizers(trainer)`."""
        session = getattr(trainer, "_session", None)
        if session is None or not trainer.optimizers:
            raise ConfigurationError("setup_optimizers(trainer) works in a hook of a fit, from on_fit_start on.")
        set_up_optimizers(session, again=True)

    # Checkpoints. Call these on every rank.

    def lightning_module_state_dict(self: Any) -> dict[str, Any]:
        """The weights. Those that are sharded are whole on rank 0 only."""
        self.sync_weights()
        return consolidate(self.module_state(), self.mesh.world)

    def load_model_state_dict(self: Any, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        load_weights(self, checkpoint, strict, "The checkpoint")

    def load_optimizer_state_dict(self: Any, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            self.load_optimizer_state(optimizer, saved)

    def save_checkpoint(self: Any, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        save_now(checkpoint, filepath, False, self.mesh.world, store_of(self).with_options(storage_options))

    def load_checkpoint(self: Any, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        return store_of(self).open(checkpoint_path, weights_only, "whole")

    def remove_checkpoint(self: Any, filepath: PathLike) -> None:
        if self.is_global_zero:
            store_of(self).remove(filepath)

    # The steps of Lightning's own strategies

    setup = _use("setup_module(module)")
    setup_environment = _use("connect()")
    setup_distributed = _use("connect()")
    set_world_ranks = _use("connect()")
    setup_precision_plugin = _use("Trainer(precision=...)")
    configure_ddp = _use("the arguments of DDPStrategy")
    determine_ddp_device_ids = _use("strategy.device")
    register_strategies = _use("an instance, as Trainer(strategy=...)")
    process_dataloader = _use("the module's train_dataloader and its siblings")
    training_step = _use("run_step(step, *args)")
    validation_step = _use("run_step(step, *args)")
    test_step = _use("run_step(step, *args)")
    predict_step = _use("run_step(step, *args)")
    post_training_step = _use("run_step(step, *args)")
    pre_backward = _use("backward(loss, scale, run, last)")
    post_backward = _use("backward(loss, scale, run, last)")
    on_exception = _use("a callback")
    on_train_start = _use("a callback")
    on_train_batch_start = _use("a callback")
    on_train_end = _use("a callback")
    on_validation_start = _use("a callback")
    on_validation_end = _use("a callback")
    on_test_start = _use("a callback")
    on_test_end = _use("a callback")
    on_predict_start = _use("a callback")
    on_predict_end = _use("a callback")


def _given(plugins: Plugins, kind: type) -> Any:
    return next((plugin for plugin in plugins.given if isinstance(plugin, kind)), None)


def _replace_plugin(strategy: Any, kind: type, new: Any) -> None:
    strategy.own_plugins, strategy.plugins = (
        Plugins.of([plugin for plugin in plugins.given if not isinstance(plugin, kind)], new)
        for plugins in (strategy.own_plugins, strategy.plugins)
    )
