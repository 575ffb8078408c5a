"""Runs the Trainer's own training step on a copy of the module without weights, to see what it allocates."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fulmen.attributes import TrainerState
from fulmen.callbacks import Callback
from fulmen.callbacks.averages.selection import TensorSelection
from fulmen.callbacks.averaging import Averaging
from fulmen.checks.defaults import as_callbacks
from fulmen.checks.findings import enforce
from fulmen.checks.hooks import check_hooks
from fulmen.checks.signatures import with_stage
from fulmen.data import sampler_state
from fulmen.data.combined import CombinedLoader
from fulmen.data.iterable import RankBatch
from fulmen.data.stream import flatten_loaders
from fulmen.datamodule import DataModule
from fulmen.loggers.null import NullLogger
from fulmen.loops.data_sources import find_data_hook
from fulmen.loops.forward import TrainingForward
from fulmen.loops.session import dry_session
from fulmen.loops.step import automatic_step, manual_step
from fulmen.module import Module
from fulmen.planner.fake_tensors import REAL_BYTES, NeedsValuesError, WithoutValues
from fulmen.planner.meta_copy import as_parameter_like, building_without_weights, meta_copy
from fulmen.planner.recorder import Recorder
from fulmen.planner.workload import Average, Trace
from fulmen.strategies import Strategy
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common import rng
from fulmen.strategies.common.blocks import Policy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import leaves, map_batch, map_leaves
from fulmen.trainer import Trainer
from fulmen.utilities import rank_zero_warn

#: The length of an epoch, for schedulers that ask. They take no memory, so any number will do.
_BATCHES_PER_EPOCH = 100_000


class FitData(NamedTuple):
    """In place of a batch: what `fit` was given to train on, if anything, and the ranks that all plan at once."""

    loaders: Any
    group: Group


class DryRun:
    """A copy of the Trainer and one of the module, which can run a real training step on fake tensors.

    The hooks that build the model and the data are told that there are `ranks` processes. The step runs as one alone.
    """

    def __init__(self, trainer: Trainer, module: Module, batch: Any, datamodule: DataModule | None, ranks: int) -> None:
        self.values = WithoutValues()
        self.recorder = Recorder(trainer.strategy, self.values)
        self._trainer = _dry_trainer(trainer, self.recorder, module, datamodule)
        # The copies of the module share these objects with the user's.
        shared = (
            trainer,
            module._trainer,
            *trainer.callbacks,
            *trainer.loggers,
            self._trainer,
            self._trainer.datamodule,
        )
        replacements = {id(value): value for value in shared} | {id(datamodule): self._trainer.datamodule}

        # Hooks build on the meta device, which any code can copy and convert. Only then do the tensors become fakes.
        meta_module, self._meta_copies = meta_copy(module, _without_values, replacements)
        self._attach(meta_module)
        nodes = trainer.num_nodes if ranks == trainer.world_size else 1
        is_fit = isinstance(batch, FitData)
        group = batch.group if is_fit else Group()
        with self.recorder.reporting_ranks(ranks, nodes, trainer.strategy.world if group.size > 1 else None):
            self._run_setup_hooks(meta_module, group, needs_data=batch is None or is_fit)
            is_batch = not (batch is None or is_fit or leaves(batch, DataLoader) or isinstance(batch, CombinedLoader))
            #: None if there is no data.
            self.batch = batch if is_batch else self._first_batch(batch.loaders if is_fit else batch)
        #: What the loader says, if there is one loader.
        self.batch_size = getattr(self._trainer.train_dataloader, "batch_size", None)

        registered = {*meta_module.parameters(), *meta_module.buffers()}
        self.module, self._fake_copies = meta_copy(meta_module, partial(self._placed, registered), replacements)
        self._attach(self.module)
        self._session = dry_session(self._trainer)
        self._forward = TrainingForward(self._session)

    def record_step(self, batch: Any, number: int, strategy: Strategy, policy: Policy | None) -> Trace:
        """Run the update `number` on `batch`, as `Recorder.recording` describes."""
        session = self._session
        session.progress.global_step = number
        session.updater.discard_pending_gradients()  # a step that failed may have left a micro-batch
        rank_batch = RankBatch(batch, number, None, None, is_last=False, global_batches=1)
        try:
            with self.recorder.recording(strategy, policy) as trace, session.metrics.in_hook("training_step"):
                rank_batch.data = map_batch(batch, Tensor, self._counted_copy)
                session.data.enter_batch(rank_batch, 0, number)
                if self.module.automatic_optimization:
                    automatic_step(session, self._forward, rank_batch, ends_update=True)
                else:
                    manual_step(session, self._forward, rank_batch)
        finally:
            session.data.leave_batch()
        if any(parameter.requires_grad for parameter in self.module.parameters()) and not trace.subjects("gradient"):
            raise NeedsValuesError("it gave no weight a gradient")
        return trace

    def averages(self, trainer_callbacks: list[Callback]) -> list[Average]:
        """Those of the callbacks that `fit` would have: the module's replace the Trainer's of the same class."""
        added = as_callbacks(self.module.configure_callbacks())
        kept = [old for old in trainer_callbacks if not any(isinstance(new, type(old)) for new in added)]
        averages = []
        for callback in kept + added:
            if isinstance(callback, Averaging):
                networks = callback.modules and [self._copy_of(network) for network in callback.modules]
                tensors = set(TensorSelection(self.module, networks).network_of)
                on_host = callback.device is not None and callback.device.type == "cpu"
                averages += [Average(tensors, on_host=on_host) for _ in callback.weight_averages]
        return averages

    def _copy_of(self, network: Any) -> Any:
        """What became of one of the user's layers. A name stays as it is."""
        on_meta = self._meta_copies.get(id(network), network)
        return self._fake_copies.get(id(on_meta), on_meta)

    def _attach(self, module: Module) -> None:
        module.trainer = self._trainer
        self._trainer.lightning_module = module
        self.recorder.module = module

    def _run_setup_hooks(self, module: Module, group: Group, needs_data: bool) -> None:
        """These may add layers."""
        datamodule = self._trainer.datamodule
        for owner in (datamodule, module):
            if needs_data and owner is not None:
                rank = self._trainer.local_rank if owner.prepare_data_per_node else self._trainer.global_rank
                if rank == 0:
                    with rng.isolated():
                        owner.prepare_data()
        group.gather(None, "prepare_data")
        if datamodule is not None:
            with_stage(datamodule.setup)("fit")
        with building_without_weights():
            with_stage(module.setup)("fit")
            with self.recorder.building():
                module.configure_model()

    def _first_batch(self, loaders: Any) -> Any:
        if loaders is None and (hook := find_data_hook(self._trainer, "train_dataloader")):
            loaders = hook()
        self._trainer.loaders["train"] = loaders
        if loaders is None:
            return None
        if isinstance(loaders, CombinedLoader):
            return loaders.nested(map(_peek, loaders.flattened))
        members = flatten_loaders(loaders, "train_dataloader")
        if members[0] is loaders:
            return _peek(loaders)
        batches = {id(loader): _peek(loader) for loader in members}
        return map_leaves(loaders, tuple(map(type, members)), lambda loader: batches[id(loader)])

    def _placed(self, registered: set[Tensor], tensor: Tensor) -> Tensor:
        """On the run's device and in its number format, as far as the tensor is `registered` with the module."""
        device = self.recorder.device if tensor in registered or tensor.is_meta else tensor.device
        dtype = tensor.dtype
        if tensor in registered and tensor.is_floating_point():
            dtype = self.recorder.precision.weight_dtype or dtype
        placed = self.values.fake(tensor, device, dtype) if tensor.is_meta else tensor.detach().to(device, dtype)
        return as_parameter_like(tensor, placed)

    def _counted_copy(self, tensor: Tensor) -> Tensor:
        """The batch is copied, so that it counts among the activations and the step may change it."""
        source = self.values.fake(tensor, self.recorder.device) if tensor.is_meta else tensor.detach()
        return source.clone().requires_grad_(tensor.requires_grad)


def _dry_trainer(trainer: Trainer, recorder: Recorder, module: Module, datamodule: DataModule | None) -> Trainer:
    """A Trainer with the user's settings, which hooks may read, at the start of a fit."""
    dry = copy.copy(trainer)
    dry._clear_state()
    dry.strategy = recorder
    dry.state = TrainerState("running", "fit", "train")
    dry.batch_counts["train"] = [_BATCHES_PER_EPOCH]
    dry.lightning_module = module
    if datamodule is not None:
        dry.datamodule = _shallow_copy(datamodule)
        dry.datamodule.trainer = dry
    enforce(check_hooks(dry))
    # Nothing but the step runs, and nothing is written.
    dry.callbacks = []
    dry.loggers = [NullLogger() for _ in trainer.loggers]
    dry.profiler = None
    dry.limit_val_batches = 0
    # The simulator accounts for these two.
    dry.accumulate_grad_batches = 1
    dry.gradient_clip_val = None
    return dry


def _shallow_copy(datamodule: DataModule) -> DataModule:
    """Its lists and dicts are copied too, because what `setup` adds to them may depend on the number of ranks."""
    copied = copy.copy(datamodule)
    for name, value in vars(datamodule).items():
        if isinstance(value, list | dict):
            vars(copied)[name] = copy.copy(value)
    return copied


def _peek(loader: Any) -> Any:
    """The first batch, if any. A DataLoader's order stays as it was, and it keeps no persistent workers."""
    if isinstance(loader, Iterator):
        raise ConfigurationError(
            f"To plan, a batch is read, which this {type(loader).__name__} would lose. Give a DataLoader."
        )
    is_stream = isinstance(loader.dataset, IterableDataset) if isinstance(loader, DataLoader) else True
    if is_stream and not isinstance(loader, Sequence):
        try:
            loader = copy.deepcopy(loader)  # Reading may move a stream on.
        except Exception as error:
            if not getattr(loader, "num_workers", 0):  # Workers read their own copies.
                rank_zero_warn(
                    f"To plan, a batch is read from the training data itself, which cannot be copied ({error}). If it "
                    "goes on where it stopped, the fit lacks that batch. Open files and generators in `__iter__`."
                )
    if not isinstance(loader, DataLoader):
        return next(iter(loader), None)
    order = sampler_state.capture(loader)
    try:
        return next(iter(copy.copy(loader)), None)
    finally:
        sampler_state.restore(loader, order)


def _without_values(tensor: Tensor) -> Tensor:
    """A copy on the meta device. Small buffers keep their values, for a step may count with them."""
    if type(tensor) is Tensor and (tensor.is_sparse or tensor.nbytes <= REAL_BYTES):
        return as_parameter_like(tensor, tensor.detach().clone())
    on_meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return as_parameter_like(tensor, on_meta)
