"""A short run inside a Trainer's own run, after which the Trainer, the module and the random state are as before."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fulmen.callbacks import Callback
from fulmen.data import sampler_state
from fulmen.datamodule import DataModule
from fulmen.loggers.null import NullLogger
from fulmen.loops.parts import Session
from fulmen.loops.resume_state import set_train_flags, train_flags
from fulmen.loops.session import build_session, set_up_optimizers
from fulmen.metrics.recorder import LatestMetrics
from fulmen.optim.weight_backup import WeightBackup
from fulmen.progress import Progress
from fulmen.strategies import Strategy
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import persistent_buffers
from fulmen.trainer import Trainer

#: The stage whose data each entry point runs on.
STAGES = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}
_PLAIN = (bool, int, float, str)


def running_session(trainer: Trainer) -> Session:
    if trainer._session is None or not trainer._session.is_placed:
        raise ConfigurationError("A finder runs inside a hook, from on_fit_start on. Outside a run, use the Tuner.")
    return trainer._session


@contextmanager
def trial(trainer: Trainer, callbacks: list[Callback], **settings: Any) -> Iterator[Session]:
    """A session for the loops, with these callbacks and Trainer settings, new optimizers, and no logs or checkpoints.

    Every rank must enter it. After an exception the weights are put back only on one process, since that communicates.
    """
    outer, strategy = running_session(trainer), trainer.strategy
    if lazy := [name for name, parameter in outer.module.named_parameters() if is_lazy(parameter)]:
        raise ConfigurationError(f"{lazy[0]} is lazy, so a trial could not be undone. Run one forward pass in setup().")
    optimizers = trainer.optimizers
    with rng.isolated(strategy.device), _keeping_module(strategy), _keeping_trainer(trainer), ExitStack() as stack:
        _keep_python_state(stack, outer.module, trainer.datamodule)
        _start_afresh(trainer, callbacks, settings)
        session = build_session(trainer, outer.data.given, outer.compiler)
        trainer._session = session
        session.lifecycle.is_placed = True
        stack.callback(session.metrics.abandon)
        stack.callback(session.data.close)
        for loader in loaders_of(session):
            stack.callback(sampler_state.restore, loader, sampler_state.capture(loader))
        if trainer.state.fn == "fit":
            set_up_optimizers(session, again=True)
            for optimizer, original in zip(trainer.optimizers, optimizers, strict=False):
                _add_later_groups(optimizer, original)
            session.guard.start(trainer.skip_nonfinite, stops=False)  # It may diverge: its weights are thrown away.
        yield session


def few_validation_batches(trainer: Trainer, most: int) -> int:
    """A trial still validates, since the module's hooks may read the results."""
    limit = trainer.limit_val_batches
    return min(int(limit), most) if isinstance(limit, int) or not limit else most


def loaders_of(session: Session) -> list[DataLoader[Any]]:
    """The DataLoaders that the session's entry point runs on."""
    stage = STAGES[session.trainer.state.fn]
    streams = [session.data.training()] if stage == "train" else session.data.evaluation(stage)
    loaders = (source.loader for stream in streams for source in stream.sources)
    return [loader for loader in loaders if isinstance(loader, DataLoader)]


def _start_afresh(trainer: Trainer, callbacks: list[Callback], settings: dict[str, Any]) -> None:
    trainer.state = copy.copy(trainer.state)
    trainer.progress = Progress(trainer.current_epoch, trainer.global_step)
    trainer.published = LatestMetrics()
    trainer.loaders = {}
    trainer.batch_counts = {}
    trainer.callbacks = callbacks
    trainer.loggers = [NullLogger()] if trainer.loggers else []
    trainer.should_stop = False
    trainer.min_epochs = trainer.min_steps = trainer.num_sanity_val_steps = 0
    trainer.fast_dev_run = True  # So that a signal does not save the trial's weights as the run's.
    for name, value in settings.items():
        setattr(trainer, name, value)


@contextmanager
def _keeping_trainer(trainer: Trainer) -> Iterator[None]:
    attributes, scaler = dict(vars(trainer)), trainer.strategy.scaler
    loss_scale = None if scaler is None else copy.deepcopy(scaler.state_dict())
    try:
        yield
    finally:
        vars(trainer).update(attributes)
        if trainer.state.fn == "fit":
            trainer.optimizers = trainer.optimizers  # This tells the strategy.
        if scaler is not None and loss_scale is not None:
            scaler.load_state_dict(loss_scale)


@contextmanager
def _keeping_module(strategy: Strategy) -> Iterator[None]:
    module = strategy.module
    strategy.sync_weights()
    weights = WeightBackup(strategy, torch.device("cpu"))  # On the device it would take the batches' room.
    flags, caches = train_flags(module), _unsaved_tensors(module)
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        if not has_failed or strategy.mesh.world.size == 1:
            module.zero_grad()
            weights.restore()
            set_train_flags(module, flags)
            for layer, name, value in caches:
                setattr(layer, name, value)


def _keep_python_state(stack: ExitStack, module: nn.Module, datamodule: DataModule | None) -> None:
    """Have `stack` put back the layers' counters, flags and extra state, and the DataModule's state."""
    for layer in module.modules():
        stack.callback(_restore_plain_values, layer, dict(vars(layer)))
        if type(layer).get_extra_state is not nn.Module.get_extra_state:
            stack.callback(layer.set_extra_state, copy.deepcopy(layer.get_extra_state()))
    if datamodule is not None and (state := datamodule.state_dict()):
        stack.callback(datamodule.load_state_dict, copy.deepcopy(state))


def _restore_plain_values(layer: nn.Module, before: dict[str, Any]) -> None:
    attributes = vars(layer)
    for name in list(attributes):
        if type(before.get(name)) in _PLAIN:
            attributes[name] = before[name]
        elif name not in before and type(getattr(type(layer), name, None)) in _PLAIN:
            del attributes[name]  # The class's value shows again.


def _unsaved_tensors(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Buffers that no checkpoint holds, and plain attributes, such as the states of a torchmetrics metric."""
    saved = set(persistent_buffers(module))
    return [
        (layer, name, value.clone())
        for layer in module.modules()
        for name, value in (*layer.named_buffers(recurse=False), *vars(layer).items())
        if type(value) is Tensor and not value.requires_grad and value not in saved
    ]


def _add_later_groups(optimizer: Optimizer, original: Optimizer) -> None:
    """What the run has added to its optimizer, as fine-tuning does, is trained in the trial too."""
    known = set(parameters_of(optimizer))
    for group in original.param_groups[len(optimizer.param_groups) :]:
        if parameters := [parameter for parameter in group["params"] if parameter not in known]:
            optimizer.add_param_group({**group, "params": parameters})
