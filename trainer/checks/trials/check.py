"""The trials of `Trainer.check` in their order, and the report from all ranks."""

from __future__ import annotations

import copy
import dataclasses
import io
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from fulmen.checks.findings import Finding
from fulmen.checks.trials.comparison import Comparer
from fulmen.checks.trials.copies import Copier
from fulmen.checks.trials.observer import Observer, Resumer
from fulmen.checks.trials.parameters import find_converted_parameters
from fulmen.checks.trials.report import Report, counted
from fulmen.checks.trials.resuming import compare_updates, judge_resume
from fulmen.checks.trials.samples import SampleProbe
from fulmen.checks.trials.trial import Failure, Trials, copy_strategy
from fulmen.loops.call import CallArguments, attach
from fulmen.strategies import Strategy
from fulmen.strategies.comm import launch
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.memory import free_memory, size_text
from fulmen.strategies.common.torch_private import is_sharded
from fulmen.strategies.processes import prepare_worker

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_ALL_TRIALS = "Gradients, the strategy, resuming, leaks between samples and the data, since"


def run_check(trainer: Trainer, call: CallArguments, verbose: bool) -> Report:
    try:
        trainer = trainer if trainer.memory_budget is None else _with_planned_strategy(trainer, call)
    except ConfigurationError as error:
        report = Report([Finding("error", str(error), "")], [], [f"{_ALL_TRIALS} there is no strategy."])
    else:
        report = _check_on_all_ranks(trainer, call)
    if verbose and trainer.is_global_zero:
        print(report, flush=True)
    return report


def _with_planned_strategy(trainer: Trainer, call: CallArguments) -> Trainer:
    """A copy of the Trainer, with the strategy that `fit` would choose."""
    copier = Copier({id(call.module): call.module, id(trainer): trainer})
    loaders, datamodule = copier.copy((call.loaders, call.datamodule or trainer.datamodule), is_data=True)
    if copier.shared_iterators:  # Planning would read from them. The trials say so.
        return trainer
    call = dataclasses.replace(call, loaders=loaders, datamodule=datamodule)
    planned, _ = _attached_copy(trainer, call)
    with rng.isolated(), _quiet():
        planned._apply_budget(call)
    copier.close()
    trainer = copy.copy(trainer)
    trainer.strategy = planned.strategy
    return trainer


def _check_on_all_ranks(trainer: Trainer, call: CallArguments) -> Report:
    strategy = trainer.strategy
    if method := strategy.worker_start_method:
        work = partial(_check_in_worker, trainer, call, rng.capture())
        return launch.run_in_workers(work, strategy.hardware, method, is_interruptible=False)
    connected = copy_strategy(strategy)
    with rng.isolated():
        connected.connect()
    with rng.isolated(connected.device), _quiet(), _scratch_folder(trainer, connected) as scratch:
        report = _check(Trials(trainer, call, connected, scratch))
        connected.connect()  # Each trial has ended as a failed run does, which this makes the process forget.
        report = connected.mesh.world.broadcast(report, 0, "the report")
    if connected.device.type == "cuda":
        torch.cuda.empty_cache()
    return report


def _check_in_worker(trainer: Trainer, call: CallArguments, random_state: rng.RandomState) -> Report:
    prepare_worker(trainer.strategy, random_state)
    return _check_on_all_ranks(trainer, call)


def _check(trials: Trials) -> Report:
    report, call, world = Report(), trials.call, trials.connected.mesh.world
    if call.ckpt_path == "last":
        trials.call = dataclasses.replace(call, ckpt_path=None, restore=None)
        report.not_checked.append('The checkpoint "last", since looking for it tidies its folder. Give its path.')
    if call.compiler is not None:
        report.not_checked.append("The compiled code. The trials run the module as it is written.")
    if reason := next(filter(None, world.gather(_why_no_copy(call.module, trials.connected), "copying")), None):
        report.add(_attached_copy(trials.trainer, call)[1])
        report.not_checked.append(f"{_ALL_TRIALS} {reason}")
        return report
    observer = _observe(trials, report)
    if observer is not None:
        _compare(trials, observer, report)
        _resume(trials, observer, report)
        _exchange_samples(trials, observer, report)
    report.not_checked += trials.writers.values()
    return report


def _attached_copy(trainer: Trainer, call: CallArguments) -> tuple[Trainer, list[Finding]]:
    """A shallow copy that has the call's module, and what `fit` would say before it starts."""
    trainer, findings = copy.copy(trainer), list[Finding]()
    trainer.strategy = copy_strategy(trainer.strategy)
    trainer._clear_state()
    trainer.max_epochs = trainer.max_epochs or -1
    vars(trainer).pop("_planned_for", None)
    attach(trainer, call, findings.extend)
    return trainer, findings


def _why_no_copy(module: nn.Module, strategy: Strategy) -> str | None:
    weights = [weight for weight in module.parameters() if not (weight.is_meta or nn.parameter.is_lazy(weight))]
    if any(map(is_sharded, weights)):
        return "an earlier run has left the module sharded. Check a new one."
    size = sum(weight.nbytes for weight in weights if weight.device.type == "cpu") * strategy.world.local_size
    if size > free_memory(torch.device("cpu")):
        return f"a copy of the module would take {size_text(size)}. Build it in configure_model, or on the meta device."
    return None


def _observe(trials: Trials, report: Report) -> Observer | None:
    """The first trial. None if the others would add nothing to what it has found."""
    make_observer = partial(Observer, trials.scratch / "trial.ckpt", set(trials.call.module.parameters()))
    observer, failure = trials.run(partial(make_observer, ends_epoch=True))
    report.add(trials.static_findings)
    world = trials.connected.mesh.world
    if failure is not None and world.any(observer.is_between_epochs, "a trial's failure"):
        if trials.writers or failure.is_limit:  # It may need what was left out.
            report.not_checked.append(f"The end of an epoch, since {failure}")
        else:
            message = f"When an epoch was ended after {observer.updates} updates, {failure}"
            remedy = "Unless that is only because the epoch was short, fit will fail at the end of its first epoch."
            report.add([Finding("warning", message, remedy)])
        observer, failure = trials.run(partial(make_observer, ends_epoch=False))
    for messages in world.gather(trials.warnings, "a trial's warnings"):
        report.add(Finding("warning", message, "") for message in messages)
    if failure is not None or not observer.parameters.batches:
        _add_failure(trials, report, failure or "the Trainer's limits leave no batch to train on.", _ALL_TRIALS)
        return None
    findings = [*find_converted_parameters(trials.call.module), *observer.parameters.findings]
    report.add(findings, "Every trainable parameter is in an optimizer and gets a gradient.")
    report.add([] if trials.writers else observer.unlogged)  # What was left out may log it.
    if observer.duplicates is not None:
        report.add(observer.duplicates, "No two ranks or workers yield the same data.")
    if not observer.parameters.trains:
        report.not_checked.append("The strategy, resuming and leaks between samples, since nothing is trained.")
        return None
    return observer


def _add_failure(trials: Trials, report: Report, failure: Failure | str, what: str, prefix: str = "") -> None:
    """`what` is not checked. That is the user's mistake, unless it may come from a hook that was left out."""
    if isinstance(failure, str) or failure.is_limit or (failure.is_absence and trials.writers):
        report.not_checked.append(f"{what} {failure}")
        return
    prefix += f"On rank {', '.join(map(str, failure.ranks))}: " if failure.ranks else ""
    report.add(finding._replace(message=prefix + finding.message) for finding in failure.findings)
    report.not_checked.append(f"{what} the trial failed.")


def _compare(trials: Trials, observer: Observer, report: Report) -> None:
    recording, world, what = observer.recording, trials.connected.mesh.world, "The strategy against a plain device,"
    recording.communicates = world.any(recording.communicates, "a trial's collectives")
    if recording.is_plain:
        return
    if recording.no_comparison is not None:
        report.not_checked.append(f"{what} since {recording.no_comparison}")
        return
    comparer, failure = trials.run(partial(Comparer, recording, trials.connected))
    recording.steps, recording.first_weights = [], {}
    if recording.communicates and (failure or comparer.difference):
        report.not_checked.append(f"{what} since training_step uses the other ranks' batches.")
    elif failure is not None:
        report.not_checked.append(f"{what} since there {failure}")
    elif not comparer.compared:
        report.not_checked.append(f"{what} since no step of self.optimizers() had finite gradients.")
    elif comparer.difference and recording.draws and trials.connected.mesh.tensor.size > 1:
        remedy = "Dropout inside split attention has other masks than on one device. Check again without dropout."
        report.add([Finding("warning", comparer.difference.message, remedy)])
    else:
        steps = counted(comparer.compared, "optimizer step")
        report.add(filter(None, [comparer.difference]), f"The strategy equals a plain device in {steps}.")


def _resume(trials: Trials, observer: Observer, report: Report) -> None:
    unbroken = observer.next_update
    if unbroken is None or not unbroken.is_complete:
        report.not_checked.append(f"Resuming, since {observer.why_unsaved}")
        return
    resumer, failure = trials.run(partial(Resumer, unbroken), ckpt_path=observer.checkpoint, restore=None)
    if failure is not None or not resumer.resumed.is_complete:
        _add_failure(
            trials, report, failure or "the resumed run made no update.", "Resuming, since", "A resume fails. "
        )
        return
    losses = compare_updates(observer.first_attributes, unbroken, resumer.resumed)
    findings = judge_resume(trials.connected.mesh.world.gather(losses, "a trial's resume"))
    report.add(findings, "A resumed run goes on exactly.")


def _exchange_samples(trials: Trials, observer: Observer, report: Report) -> None:
    recording, what = observer.recording, "Leaks between samples, and a loss that is a sum, since"
    if recording.no_replay is not None or recording.communicates:
        report.not_checked.append(f"{what} {recording.no_replay or 'training_step uses the other ranks on purpose.'}")
        return
    parts = trials.connected.mesh.data.size * observer.accumulation
    probe, failure = trials.run(
        partial(SampleProbe, recording, trials.connected, parts, observer.parameters.first_trained)
    )
    if failure is not None or probe.why_not is not None:
        report.not_checked.append(f"{what} {f'on a plain device {failure}' if failure else probe.why_not}")
    else:
        report.add(probe.findings, "No sample leaks into another, and the loss is no sum.")


@contextmanager
def _quiet() -> Iterator[None]:
    """What the trials print would be taken for the run's."""
    log = logging.getLogger("fulmen")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        log.setLevel(level)


@contextmanager
def _scratch_folder(trainer: Trainer, strategy: Strategy) -> Iterator[Path]:
    """One folder for all ranks. It is removed afterwards, and so are the folders that offloading has made."""
    world, offloading = strategy.mesh.world, strategy.offloading
    with ExitStack() as stack:
        if offloading is not None and offloading.folder is not None:
            for folder in reversed([offloading.folder, *offloading.folder.parents]):
                if not folder.exists():
                    stack.callback(_remove_if_empty, folder)
        path = None
        if world.rank == 0:
            root = Path(trainer.default_root_dir).absolute()
            shared = next(folder for folder in (root, *root.parents) if folder.is_dir())
            is_needed = strategy.world.num_nodes > 1 and os.access(shared, os.W_OK)
            path = tempfile.mkdtemp(prefix="fulmen-check-", dir=shared if is_needed else None)
            stack.callback(shutil.rmtree, path, ignore_errors=True)
        yield Path(world.broadcast(path, 0, "a trial's folder"))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
