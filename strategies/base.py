"""The Strategy: everything that depends on the hardware. This class runs on one device; subclasses run on several.

A Strategy holds settings. For each run it makes a RunState and three parts, which do the work: a placement, a reducer
and a stepper. The built-in strategies differ in which parts they choose.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.collectives import Collectives
from fulmen.strategies.comm.cluster import World
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.comm.group import Group
from fulmen.strategies.comm.mesh import Mesh, MeshSizes
from fulmen.strategies.comm.messages import Flag
from fulmen.strategies.comm.step_exchange import StepExchange
from fulmen.strategies.common.blocks import Policy, recompute_activations
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.fit_setup import FitSetup, TrainerSettings
from fulmen.strategies.common.members import with_lazy_subclasses, with_members
from fulmen.strategies.common.names import for_loading
from fulmen.strategies.common.optimizers import members_of, parameters_of
from fulmen.strategies.common.streams import has_streams, use_device
from fulmen.strategies.common.torch_private import multiply_all
from fulmen.strategies.engine.gradients import clip_by_norm, clip_by_value
from fulmen.strategies.engine.layout import Layout
from fulmen.strategies.engine.options import OffloadOptions, ShardingOptions, reject_other_arguments
from fulmen.strategies.engine.parts import Parts
from fulmen.strategies.engine.placements.base import Placement
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.reducers.base import Reducer
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.scaler import AreFinite, LossScaler, Moved, can_skip_on_device, step_unless_overflowed
from fulmen.strategies.engine.steppers.base import Stepper
from fulmen.strategies.engine.steppers.methods import intercepted
from fulmen.strategies.plugins import Plugin, Plugins
from fulmen.strategies.weight_access import WeightAccess

#: What a pickle or a copy keeps of the last run.
_PICKLED_RUN_STATE = ("module", "optimizers", "scaler")
#: For code that is given only a layer, and must know where its gradients are.
running_strategies: "WeakSet[Strategy]" = WeakSet()


def _of_run(name: str) -> Any:
    """An attribute of the Strategy that is kept in its RunState."""
    return property(attrgetter(f"_run.{name}"), lambda strategy, value: setattr(strategy._run, name, value))


@with_members(
    "fulmen.compat.members.strategy:StrategyMembers",
    """accelerator precision_plugin launcher parallel_devices num_processes num_nodes node_rank strategy_name
    distributed_sampler_kwargs lightning_module model lr_scheduler_configs model_to_device batch_to_device
    tensor_init_context model_sharded_context block_backward_sync handles_gradient_accumulation
    lightning_restore_optimizer restore_checkpoint_after_setup lightning_module_state_dict load_model_state_dict
    load_optimizer_state_dict save_checkpoint load_checkpoint remove_checkpoint _configure_optimizers_again
    setup setup_environment setup_distributed setup_precision_plugin set_world_ranks configure_ddp
    determine_ddp_device_ids register_strategies process_dataloader training_step validation_step test_step predict_step
    post_training_step pre_backward post_backward on_exception on_train_start on_train_batch_start on_train_end
    on_validation_start on_validation_end on_test_start on_test_end on_predict_start on_predict_end""",
    settable="checkpoint_io cluster_environment",
)
@with_lazy_subclasses("fulmen.strategies")
class Strategy(Collectives, WeightAccess):
    """Trains on one device.

    `device` overrides the Trainer's `accelerator`, for a backend that it does not know. Under every strategy,
    `activation_checkpointing_policy` names blocks that are recomputed in the backward pass: "auto" for the model's
    repeated ones, a set of classes, or a predicate.
    """

    #: How to start workers that hand their results back ("fork" or "spawn"), or None if this process takes part.
    worker_start_method: str | None = None
    #: Whether checkpoints are sharded folders rather than single files.
    saves_folders = False
    #: Whether the strategy's own arguments ask for `save_frozen_weights=False`.
    exclude_frozen_parameters = False
    #: Whether a checkpoint's tensors must pass through memory one at a time.
    streams_checkpoints = False
    #: How long nothing may move before the run is ended as stuck.
    timeout: timedelta | None = None
    #: Whether a rank without a batch must still run the training step, which may write to weights that only it holds.
    needs_fillers = False
    #: Whether `build_optimizers` can do without the module's `configure_optimizers`.
    provides_optimizer = False
    #: What a module sees as `self.device_mesh`.
    named_mesh: Any = None
    #: The plugins that it was built with, and those together with the Trainer's.
    own_plugins = plugins = Plugins()

    # What the planner knows of a strategy, together with `layout_for`
    label = "single_device"
    is_distributed = False
    sharding: ShardingOptions | None = None
    offloading: OffloadOptions | None = None
    broadcast_buffers = False
    ddp_options: Mapping[str, Any] = {}

    # The state of the present run, or of the last one. RunState describes it.
    module: nn.Module = _of_run("module")
    optimizers: list[Optimizer] = _of_run("optimizers")
    manual: bool = _of_run("manual")
    layout: Layout = _of_run("layout")
    scaler: LossScaler | None = _of_run("scaler")
    gradient_scale: float | Tensor = _of_run("gradient_scale")
    uninitialised: set[str] = _of_run("uninitialised")
    step_exchange: StepExchange = _of_run("exchange")

    def __init__(
        self,
        device: torch.device | str | None = None,
        *,
        activation_checkpointing_policy: Policy | None = None,
        cluster_environment: Plugin | None = None,
        checkpoint_io: Plugin | None = None,
        precision_plugin: Plugin | None = None,
        **unknown: Any,
    ) -> None:
        reject_other_arguments(type(self), unknown)
        self.activation_checkpointing_policy = activation_checkpointing_policy
        self.own_plugins = self.plugins = Plugins.of(cluster_environment, checkpoint_io, precision_plugin)
        self._fixed_device = None if device is None else torch.device(device)
        # `configure` replaces these four.
        self.hardware = Hardware()
        self.precision = Precision()
        self.world = World()
        self.device = torch.device("cpu")
        self._start_unconnected()

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        """Take the Trainer's settings. Nothing is started yet."""
        if hardware.world_size > 1:
            raise ConfigurationError(
                f"{type(self).__name__} runs on one device, but {hardware.world_size} were asked for. "
                "Use devices=1, or strategy='ddp'."
            )
        self.hardware = hardware
        self.precision = precision
        self.device = self._fixed_device or hardware.devices[0]

    # The twelve core methods, in the order in which a fit calls them

    def connect(self, model: nn.Module | None = None) -> None:
        """Start or join the processes of the run. Lightning's form only takes a `model`, for the Trainer to save."""
        if model is None:
            use_device(self.device)
        else:
            self.module = model

    def setup_module(self, module: nn.Module) -> None:
        """Give the module its memory, device and number format. Weights are loaded and optimizers built afterwards."""
        self._start_run(module)
        self._parts.placement.place()
        self._parts.reducer.setup_module()
        if self.activation_checkpointing_policy:
            recompute_activations(module, self.activation_checkpointing_policy, self.cleanup)

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool | None = None) -> None:
        """Prepare to train with `optimizers`, which under `manual` optimization the module steps itself."""
        if manual is None:  # Lightning's form takes the Trainer.
            return self._configure_optimizers_again(optimizers)  # type: ignore[attr-defined]
        if not self._run.is_running:  # a subclass has placed the module in its own way
            self._start_run(self.module)
        _, reducer, stepper = self._parts
        self.optimizers = optimizers
        self.manual = manual
        self.scaler = stepper.make_scaler()
        stepper.check_optimizers()
        with self.weight_replicas.watching_bare_steps():
            reducer.setup_optimizers()
            stepper.setup_optimizers()

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        """Call one of the module's `*_step` hooks."""
        if self.precision.is_plain:
            return step(*args)
        with self.precision.forward_context(self.device):
            return step(*args)

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        """Add the gradient of `scale * loss`, which `run(loss)` computes. `loss` is None if this rank has none.

        After the `last` backward pass of an update, the gradients are the mean over the ranks.
        """
        scaler = self._run.scaler
        factor = scale if scaler is None else scale * scaler.begin_backward(self.scale_gradients)
        if loss is not None and scaler is not None:
            loss = loss.float()
        if loss is not None and (isinstance(factor, Tensor) or factor != 1):
            loss = loss * factor
        self._parts.reducer.backward(loss, run, last, scale == 0)

    @torch.no_grad()
    def clip_gradients(self, optimizer: Optimizer, limit: float, algorithm: str) -> Tensor | None:
        """Clip by "value", or by the "norm" over all ranks, which is returned as it was before."""
        self._parts.placement.sync_gradients()
        if algorithm == "value":
            clip_by_value(self.gradients(optimizer), limit * self.gradient_scale)
            return None
        return clip_by_norm(self.gradients(optimizer), optimizer, limit, self._run)

    def optimizer_step(self, optimizer: Optimizer, **options: Any) -> Moved:
        """Step, and say whether the weights moved: an overflow of scaled gradients skips the update on every rank.

        Under loss scaling the answer may still be on the device, and testing it waits for it.
        """
        scaler = self._run.scaler
        moves = True if scaler is None else scaler.checks.pop(optimizer, True)
        may_go_ahead = scaler is not None and has_streams(self.device) and type(self).step is Strategy.step
        for member in members_of(optimizer):
            if may_go_ahead and isinstance(moves, AreFinite) and can_skip_on_device(member):
                with intercepted(member, "step", partial(step_unless_overflowed, member, moves)):
                    self.step(member, **options)
            elif moves := bool(moves):
                self.step(member, **options)
        if scaler is not None:
            scaler.update(moves)
        return moves

    def module_state(self) -> dict[str, Any]:
        """The module's state dict under plain names. It holds a Shard for a tensor of which this rank has a part."""
        return self._parts.placement.module_state()

    def load_module_state(self, weights: dict[str, Any], strict: bool) -> None:
        """`weights` are whole on every rank."""
        self._parts.placement.load_module_state(weights, strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's state dict, keyed by parameter name. It may hold Shards."""
        return self._parts.stepper.optimizer_state(optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """`saved` is whole on every rank."""
        self._parts.stepper.load_optimizer_state(optimizer, for_loading(self.module, optimizer, saved))

    def teardown(self, failed: bool) -> None:
        """Give the module back and free the device. After a failure this must not communicate."""
        placement, reducer, stepper = self._parts
        self._run.is_running = self.mesh.data.is_settled = False
        running_strategies.discard(self)
        reducer.close(failed)
        stepper.close(failed)
        self.cleanup.close()
        placement.close(failed)
        if self.scaler is not None and not failed:
            self.scaler.move_to_host()

    # Smaller steps of a run, which a subclass may override too

    def adjust_trainer(self, trainer: TrainerSettings) -> None:
        """Give a new Trainer the accumulation and the clipping that the strategy's own settings ask for, if any."""

    def build_optimizers(self, fit: FitSetup) -> tuple[list[Optimizer], list[Any]]:
        """The optimizers and the schedulers of a fit."""
        return fit.module_optimizers()

    def building(self) -> AbstractContextManager[None]:
        """The context in which `configure_model` runs."""
        return self.precision.default_dtype()

    def exchange(self, weight: float) -> float:
        """The sum of the weights of the ranks' present batches. This comes between `run_step` and `backward`."""
        return self._parts.reducer.exchange(weight)

    def track_parameters(self) -> None:
        """Take up parameters that were unfrozen or added, without waiting for `exchange`. Call it on every rank."""
        self._parts.reducer.track_parameters()

    def announce_new_parameters(self) -> None:
        """Have the next exchange tell all ranks if a hook has unfrozen or added parameters on this one."""
        if self._parts.reducer.has_untracked_parameters():
            self.mesh.data.raise_flag(Flag.NEW_PARAMETERS)

    def track_announced_parameters(self) -> None:
        if self.mesh.data.has_seen(Flag.NEW_PARAMETERS):
            self.mesh.data.lower_flag(Flag.NEW_PARAMETERS)
            self.track_parameters()

    def begin_batch(self, kind: str | None) -> None:
        """Expect the collectives that the last batches of this `kind` have made. With None, negotiate each.

        Every rank must call this, and none may have used a sharded weight alone since the last exchange.
        """
        self.mesh.data.is_settled = False  # The user's code may run from here on.
        self._parts.reducer.begin_batch(kind)

    def show_gradients(self) -> None:
        """After a batch, before a rare hook: under zero1, give every rank the gradients that only their owners have."""
        self._parts.reducer.show_gradients()

    def reduction_state(self) -> dict[str, Any]:
        """What a resume on as many ranks needs, to add up this rank's gradients in the same order."""
        return self._parts.reducer.state_dict()

    def load_reduction_state(self, state: dict[str, Any]) -> None:
        """Call it on every rank, before the optimizers get their state."""
        self._parts.reducer.load_state_dict(state)

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        """A backward pass from inside a step. Afterwards the gradients are the weighted mean over the ranks."""
        is_mixed = self.precision.autocast_dtype is not None
        with torch.autocast(self.device.type, enabled=False) if is_mixed else nullcontext():
            if self.scaler is not None:
                loss = loss.float() * self.scaler.begin_backward(self.scale_gradients)
            self._parts.reducer.manual_backward(loss, run)

    def gradients(self, *optimizers: Optimizer) -> list[Tensor]:
        """The gradients that this rank holds, as plain tensors."""
        parameters = dict.fromkeys(parameter for optimizer in optimizers for parameter in parameters_of(optimizer))
        local_gradient = self._parts.placement.local_gradient
        return [local_gradient(parameter.grad) for parameter in parameters if parameter.grad is not None]

    def empty_gradient(self, parameter: Tensor) -> Tensor:
        """A tensor for the parameter's `grad`, of which this rank stores as much as it does of any gradient."""
        return self._parts.placement.empty_gradient(parameter)

    def scale_gradients(self, factor: float | Tensor) -> None:
        """Multiply the gradients that have accumulated so far."""
        multiply_all(self.gradients(*self.optimizers), factor)

    def finish_gradients(self, optimizer: Optimizer) -> None:
        """Make the gradients the true ones: reduced over the ranks and free of the loss scale. Safe to repeat."""
        if self._run.manual:
            self._parts.reducer.flush()
        scaler = self._run.scaler
        if scaler is not None and optimizer not in scaler.checks:
            scaler.unscale(self.scale_gradients)
            scaler.checks[optimizer] = AreFinite(self.gradients(optimizer), self.mesh.world, self.device)

    def step(self, optimizer: Optimizer, **options: Any) -> None:
        """`optimizer_step` calls this, unless the update is skipped."""
        self._parts.stepper.step(optimizer, options)

    def sync_buffers(self) -> None:
        """Make the buffers equal on all ranks after a batch."""

    # What distinguishes the built-in strategies

    def _mesh_sizes(self, ranks: int) -> MeshSizes:
        return MeshSizes()

    def _build_parts(self, run: RunState) -> Parts:
        return _single_device_parts(run)

    def layout_for(self, module: nn.Module, optimizers: list[Optimizer], ranks: int, rank: int = 0) -> Layout:
        """The layout that a run on `ranks` processes would have. This changes nothing, and needs no processes."""
        return Layout(self._mesh_sizes(ranks), rank)

    # The state of a run

    @property
    def group(self) -> Group:
        """All processes: short for `mesh.world`."""
        return self.mesh.world

    def _start_run(self, module: nn.Module) -> None:
        layout = Layout(self.mesh.sizes, self.mesh.world.rank)
        run = RunState(module, self.device, self.precision, self.mesh, layout, self.cleanup, is_running=True)
        # After a fit and then a validation, a checkpoint still takes these.
        run.optimizers = self.optimizers
        run.behaviours = self._run.behaviours
        run.state_owners = self._run.state_owners
        run.scaler = self.scaler
        run.broadcasts_buffers = self.broadcast_buffers
        self._run: RunState = run
        self._parts = self._build_parts(run)
        running_strategies.add(self)

    def _start_unconnected(self) -> None:
        self.mesh = Mesh()
        #: Undoes, when the run ends, what the strategy did to the user's objects.
        self.cleanup = ExitStack()
        self._run = RunState(nn.Module(), self.device, self.precision, self.mesh, Layout(), self.cleanup)
        self._parts = _single_device_parts(self._run)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy has the settings, but neither the connections nor the parts."""
        dropped = ("mesh", "cleanup", "is_filler_batch", "_run", "_parts", "_between_runs")
        settings = {name: value for name, value in vars(self).items() if name not in dropped}
        return settings | {name: getattr(self, name) for name in _PICKLED_RUN_STATE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name not in _PICKLED_RUN_STATE})
        self._start_unconnected()
        for name in _PICKLED_RUN_STATE:
            setattr(self, name, state[name])


def _single_device_parts(run: RunState) -> Parts:
    return Parts(Placement(run), Reducer(run), Stepper(run))
