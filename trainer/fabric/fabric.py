"""Fabric: the Trainer's strategies, for a loop that the user writes."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.callbacks.averaging import Averaging, StepAveraging
from fulmen.checkpoints.io import PathLike
from fulmen.checks.absent import ABSENT_ARGUMENTS
from fulmen.checks.defaults import choose_loggers
from fulmen.data import seeding
from fulmen.fabric import checkpoints
from fulmen.fabric.batches import BatchTracker
from fulmen.fabric.loaders import FabricLoader
from fulmen.fabric.models import Models
from fulmen.fabric.proxies import FabricModule, FabricOptimizer
from fulmen.fabric.reductions import choose_reduction, reduce_in_place
from fulmen.fabric.reporting import Reporting
from fulmen.fabric.watchdog import FabricWatchdog
from fulmen.loggers import Logger
from fulmen.loggers.base import start_loggers
from fulmen.module import Module
from fulmen.optim.proxy import unwrap
from fulmen.optim.updater import Updater, clip_gradients, filler_flag
from fulmen.strategies import Strategy
from fulmen.strategies.comm import launch
from fulmen.strategies.comm.devices import Devices
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown
from fulmen.strategies.common.members import with_members
from fulmen.strategies.common.torch_private import unwrap_compiled
from fulmen.strategies.common.tree import map_batch, move_to_device
from fulmen.strategies.plugins import Plugin
from fulmen.strategies.processes import all_gather_collection, map_as_tensors, prepare_worker
from fulmen.strategies.registry import choose_strategy
from fulmen.utilities import rank_zero_only, rank_zero_warn


@with_members(
    "fulmen.compat.members.fabric:FabricMembers",
    "accelerator sharded_model _accelerator _precision _strategy _loggers _callbacks _launched _attach",
)
class Fabric(Reporting):
    """Runs your own loop under any strategy. The arguments are Lightning's; docs/fabric.md describes each."""

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        strategy: str | Strategy = "auto",
        devices: Devices = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        plugins: Plugin | list[Plugin] | None = None,
        callbacks: Any = None,
        loggers: Logger | Iterable[Logger] | None = None,
        save_frozen_weights: bool = True,
        **unknown: Any,
    ) -> None:
        reject_unknown(Fabric, unknown, ABSENT_ARGUMENTS)
        self.strategy = choose_strategy(strategy, accelerator, devices, num_nodes, precision, plugins=plugins)
        if self.strategy.plugins.saves_in_background or self.strategy.plugins.sync_batchnorm:
            raise ConfigurationError("AsyncCheckpointIO and TorchSyncBatchNorm are for the Trainer. Leave them out.")
        self.callbacks = _as_list(callbacks)
        self.loggers = choose_loggers(loggers or False, os.getcwd(), is_trial=False)
        if any(isinstance(callback, Averaging) for callback in self.callbacks):
            raise ConfigurationError("An average belongs to one model. Use fabric.setup(model, optimizer, ema=EMA()).")
        self._is_launched = False
        self._build_parts()
        self._models.saves_frozen = save_frozen_weights and not self.strategy.exclude_frozen_parameters
        if (run := getattr(type(self), "run", None)) is not None:  # A subclass's `run` launches itself.
            self.run = partial(self.launch, run)

    def _build_parts(self) -> None:
        self._models = Models(self.strategy)
        self._tracker = BatchTracker(self.strategy)
        self._updater = Updater(self.strategy)
        self._watchdog = FabricWatchdog()
        #: False inside `no_backward_sync`.
        self._syncs_gradients = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_tracker" not in state:  # Version 0.1.0 had other parts. It could be pickled only without models.
            for name in ("_batches", "_syncs", "_forward_calls", "_share"):
                delattr(self, name)
            self._build_parts()

    # Processes

    @property
    def device(self) -> torch.device:
        return self.strategy.device

    @property
    def is_filler_batch(self) -> bool:
        """This rank is out of data, and holds another's batch only to keep in step."""
        return self._tracker.is_filler

    def _counting_every_rank(self) -> AbstractContextManager[None]:
        """For calls to the strategy. A user's strategy may call its `reduce` there, which must not skip a filler."""
        return filler_flag(self.strategy, False)

    def launch(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Start or join the processes. Each calls `function(fabric, *args, **kwargs)`, if one is given."""
        if function is not None and not (callable(function) and inspect.signature(function).parameters):
            raise ConfigurationError(f"launch cannot call {function!r}. Give a function that takes the Fabric first.")
        strategy = self.strategy
        if not self._is_launched and (start_method := strategy.worker_start_method):
            if function is None:
                raise ConfigurationError(
                    f"The workers start by {start_method!r}, so they need a function to run. Put the loop in one, "
                    "and call fabric.launch(function)."
                )
            work = partial(self._run_in_worker, rng.capture(), function, args, kwargs)
            return launch.run_in_workers(work, strategy.hardware, start_method, is_interruptible=False)
        if not self._is_launched:
            self._connect()
        self._watchdog.start(strategy)  # Every call does this, because `teardown` stops it.
        return None if function is None else function(self, *args, **kwargs)

    def _connect(self) -> None:
        self.strategy.connect()
        self._is_launched = True
        if self.world_size > 1:
            rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]
        start_loggers(self.loggers, self.strategy)

    def _run_in_worker(self, random_state: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        prepare_worker(self.strategy, random_state)
        result = self.launch(function, *args, **kwargs)
        self.teardown()
        return move_to_device(result, torch.device("cpu"))

    def teardown(self) -> None:
        """Give the models back whole and on the CPU, and close the loggers. Call it on every rank."""
        with self._counting_every_rank():
            self._models.release()
        if self.is_global_zero:
            for logger in self.loggers:
                logger.finalize("success")
        self.strategy.mesh.world.gather(None, "teardown")
        self._watchdog.stop()

    @staticmethod
    def seed_everything(seed: int | None = None, workers: bool | None = None, verbose: bool = True) -> int:
        return seeding.seed_everything(seed, bool(workers), verbose)

    # Setting up

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        """Inside, a model may be larger than memory if the strategy allows. It is initialised, `empty_init` or not."""
        return self.strategy.building()

    @contextmanager
    def init_tensor(self) -> Iterator[None]:
        """Inside, new tensors are on the device and in the number format of the weights."""
        with self.device, self.strategy.precision.default_dtype():
            yield

    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        ema: StepAveraging | list[StepAveraging] | None = None,
        _reapply_compile: bool = True,
    ) -> Any:
        """Returns what to use in place of the arguments. `_reapply_compile` is needless: a model stays compiled."""
        self.launch()
        emas = _as_list(ema)
        self._models.check_new(module, optimizers, emas)
        if not move_to_device and any(parameter.device != self.device for parameter in module.parameters()):
            raise ConfigurationError(f"The strategy places the model on {self.device}. Leave move_to_device out.")
        self._tracker.compare_random_states()
        with self._counting_every_rank():
            self._models.add(module, optimizers, emas)
        model = FabricModule(module, self._run_step, self._models)
        proxies = self._optimizer_proxies(optimizers)
        if isinstance(original := unwrap_compiled(module)[0], Module):
            self._attach(original, proxies)  # type: ignore[attr-defined]
        self.call("on_after_setup", fabric=self, module=model)
        return _one_or_all([model, *proxies, *_as_list(scheduler)])

    def setup_module(
        self,
        module: nn.Module,
        move_to_device: bool = True,
        ema: StepAveraging | list[StepAveraging] | None = None,
        _reapply_compile: bool = True,
    ) -> Any:
        return self.setup(module, move_to_device=move_to_device, ema=ema)

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        """For optimizers that are built after `setup_module`. One may span several models."""
        self._models.check_new(None, optimizers, [])
        with self._counting_every_rank():
            self._models.add(None, optimizers, [])
        return _one_or_all(self._optimizer_proxies(optimizers))

    def _optimizer_proxies(self, optimizers: tuple[Optimizer, ...]) -> list[FabricOptimizer]:
        return [FabricOptimizer(optimizer, self._optimizer_step, self._models) for optimizer in optimizers]

    def setup_dataloaders(
        self, *dataloaders: Any, use_distributed_sampler: bool = True, move_to_device: bool = True
    ) -> Any:
        """Loaders that split their batches among the ranks, as the Trainer's do."""
        if not dataloaders or any(type(loader) is FabricLoader for loader in dataloaders):
            raise ConfigurationError("setup_dataloaders takes one or more loaders, and each of them only once.")
        self.launch()
        self._tracker.compare_random_states()
        return _one_or_all(
            [FabricLoader(loader, self._tracker, use_distributed_sampler, move_to_device) for loader in dataloaders]
        )

    # A step, in order

    def to_device(self, obj: Any) -> Any:
        return move_to_device(obj, self.device)

    def autocast(self) -> AbstractContextManager[None]:
        """The precision's context, for work outside the models, which enter it by themselves."""
        return self.strategy.precision.forward_context(self.device)

    def _run_step(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._models.require_values()
        self._tracker.record_forward()
        self._watchdog.forward_calls += 1
        precision = self.strategy.precision
        args, kwargs = precision.convert_batch((args, kwargs))
        if self._models.root:
            replicas = self.strategy.weight_replicas
            replicas.begin_step()
            try:
                output = self.strategy.run_step(partial(step, *args, **kwargs))
            finally:
                replicas.end_step()
        else:  # After `teardown` the strategy has no part in it.
            with self.autocast():
                output = step(*args, **kwargs)
        if precision.is_plain:
            return output
        dtype = torch.get_default_dtype()  # The script computes its loss outside `autocast`.
        return map_batch(output, Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    @contextmanager
    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> Iterator[None]:
        """Inside, gradients stay on their rank if the strategy has room for them. The result is the same."""
        self._models.require_set_up(module)
        before = self._syncs_gradients
        self._syncs_gradients = before and not enabled
        try:
            yield
        finally:
            self._syncs_gradients = before

    def backward(
        self, tensor: Tensor, *args: Any, model: Any = None, num_items: float | Tensor | None = None, **kwargs: Any
    ) -> None:
        """Add the gradient of the mean over the ranks, each weighted by its batch's size or by `num_items`."""
        weight = self._tracker.take_weight(num_items)
        if model is not None:
            self._models.require_set_up(model)
        self._models.prepare_training()
        if not self._models.optimizers:
            rank_zero_warn("No optimizer is set up. Sharding, loss scaling and EMA need it: use fabric.setup.")
        self._updater.weighted_backward(tensor, weight, self._syncs_gradients, *args, **kwargs)

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clip the optimizer's gradients by value, or by their norm over all ranks, which is returned."""
        self._models.require_set_up(module, optimizer)
        limit = max_norm if clip_val is None else clip_val
        if limit is None or None not in (clip_val, max_norm) or not limit >= 0:
            raise ConfigurationError("clip_gradients needs either clip_val or max_norm, as a number that is 0 or more.")
        if norm_type != 2:
            raise ConfigurationError(f"norm_type={norm_type!r} is not supported. Use the 2-norm, or clip_val.")
        algorithm = "norm" if clip_val is None else "value"
        norm = clip_gradients(self.strategy, unwrap(optimizer), limit, algorithm)
        # Under loss scaling an overflow is routine, and skips the step.
        if error_if_nonfinite and norm is not None and self.strategy.scaler is None and not norm.isfinite():
            raise RuntimeError(f"The gradients' norm is {norm.item()}. To go on, pass error_if_nonfinite=False.")
        return norm

    def _optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None, **options: Any) -> Any:
        self._models.require_set_up(optimizer)
        if closure is not None and self.strategy.mesh.data.size > 1:
            closure = partial(self._shared_loss, closure)
        self._models.averages.before_step(optimizer)
        loss = self._updater.step_with_closure(optimizer, closure, **options)
        self._updater.sync_buffers()
        self._models.averages.after_step(optimizer, self._updater.weights_moved)
        if self.strategy.layout.blocks:  # A rank that holds a whole weight may be asking for its new values.
            self.strategy.mesh.data.gather_numbers([], "the end of an optimizer step")
        self.strategy.begin_batch(f"after optimizer {self.strategy.optimizers.index(optimizer)}")
        self._tracker.update_strategy_flag()  # The closure may have fetched another batch.
        return loss

    def _shared_loss(self, closure: Callable[[], Any]) -> Tensor | None:
        """The closure's loss as the mean over the ranks, so that a line search takes the same step on all of them."""
        loss = closure()
        if loss is None:
            return None
        mean = self._updater.shared_loss(loss)
        return torch.zeros(()) if mean is None else mean

    # Checkpoints

    def save(
        self, path: PathLike, state: Mapping[str, Any], filter: Mapping[str, Callable[[str, Any], bool]] | None = None
    ) -> None:
        """Write models, optimizers and any other values, whole or not at all. Call it on every rank."""
        self.launch()
        with self._counting_every_rank():
            checkpoints.save(self._models, path, state, filter or {})

    def load(
        self, path: PathLike, state: dict[str, Any] | None = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Restore what `state` names, in place. Returns the rest of the checkpoint."""
        self.launch()
        with self._counting_every_rank():
            return checkpoints.load(self._models, path, state or {}, strict, weights_only)

    def load_raw(self, path: PathLike, obj: Any, strict: bool = True, weights_only: bool | None = None) -> None:
        """Restore a model or an optimizer from a file that `torch.save(obj.state_dict())` wrote."""
        self.launch()
        with self._counting_every_rank():
            checkpoints.load_raw(self._models, path, obj, strict, weights_only)

    # Collectives. Every rank must make the same calls in the same order.

    def barrier(self, name: str | None = None) -> None:
        self.launch()
        self.strategy.barrier(name)
        self.strategy.sync_weights()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self.launch()
        return map_batch(self.strategy.broadcast(obj, src), Tensor, lambda tensor: tensor.to(self.device))

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Each tensor or number in `data` from all ranks, as `(ranks, ...)`. On one process it is returned as it is."""
        _refuse_sub_group(group)
        self.launch()
        return all_gather_collection(self.strategy, data, self.device, self._tracker.is_left_out, sync_grads)

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """The "mean", "sum", "product", "max" or "min" over the ranks of each number, and each tensor in place."""
        reduction = choose_reduction(reduce_op)
        _refuse_sub_group(group)
        self.launch()
        is_filler = self._tracker.is_left_out
        reduce = partial(reduce_in_place, group=self.strategy.mesh.data, reduction=reduction, is_filler=is_filler)
        return map_as_tensors(data, self.device, reduce)

    @contextmanager
    def rank_zero_first(self, local: bool = False) -> Iterator[None]:
        """The first rank, or each node's if `local`, runs the block before the others do."""
        self.launch()
        is_first = (self.local_rank if local else self.global_rank) == 0
        if not is_first:
            self.barrier("rank_zero_first")
        yield
        if is_first:
            self.barrier("rank_zero_first")
        self.barrier("the end of rank_zero_first")


def _refuse_sub_group(group: Any) -> None:
    if group is not None and group is not torch.distributed.group.WORLD:
        raise ConfigurationError("Fabric's collectives work on all ranks. For a sub-group, call torch.distributed.")


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)
