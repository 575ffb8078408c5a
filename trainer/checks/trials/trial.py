"""One short fit of a copy of the Trainer, the module, the callbacks and the data. A Probe watches it and ends it."""

from __future__ import annotations

import copy
import dataclasses
import gc
import math
import os
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fulmen import callbacks
from fulmen.callbacks import Callback
from fulmen.checks.findings import Finding
from fulmen.checks.hooks import check_stored_state
from fulmen.checks.signatures import STAGE_HOOKS, hook_names
from fulmen.checks.training import check_automatic, check_validation_interval
from fulmen.checks.trials.copies import Copier
from fulmen.checks.trials.writes import WouldWrite, guarded
from fulmen.data.iterable import RankBatch
from fulmen.hooks import ModuleHooks
from fulmen.loggers.null import NullLogger
from fulmen.loops.call import DEFAULT_EPOCHS, CallArguments, attach
from fulmen.loops.fit import fit_loop
from fulmen.loops.out_of_memory import is_out_of_memory
from fulmen.loops.parts import Session
from fulmen.loops.session import explaining_faults, open_session
from fulmen.optim.idle import TrainsNothingWarning
from fulmen.optim.nonfinite import NonFiniteError
from fulmen.strategies import Strategy
from fulmen.strategies.comm.group import Group, OutOfStepError
from fulmen.strategies.comm.watchdog import watching
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import is_user_code, overrides

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_VALIDATION_BATCHES = 2
_FEW_WEIGHTS = 4_000_000
#: Of the built-in callbacks, only these take part in training. The others report, save, search or stop.
_TRAINING_CALLBACKS = (
    *("EMA", "WeightAveraging", "StochasticWeightAveraging", "BaseFinetuning", "ModelPruning"),
    *("GradientAccumulationScheduler", "LambdaCallback", "SkipSpikes"),
)
_TRAINING_STEP, _VALIDATION_STEP = (0, "training_step"), (0, "validation_step")
_RUN_STATE = ("mesh", "cleanup", "_run", "_parts", "plugins", "own_plugins", "_configured_with")


class Stop(BaseException):
    """A probe has seen enough. All ranks raise it at the same place."""


class CannotCheck(Exception):
    """The message says why a trial cannot be made. That is no mistake of the user's."""


class Probe(Callback):
    """It is the first callback of a trial, and also stands between the loop and the batches and the step."""

    runs_last = True
    # It communicates in these hooks, which the ranks expect only of the user's.
    writes_weights_in = ("on_before_optimizer_step", "on_after_optimizer_step", "on_train_batch_end")
    #: That slows them down, and the later trials only repeat the steps of the first.
    guards_steps = False
    session: Session

    def adjust(self, trainer: Trainer) -> None:
        """Change the trial's Trainer before anything runs."""

    def batches(self, load: Callable[[], Iterator[RankBatch]]) -> Iterator[RankBatch]:
        """An epoch's batches. `load` gives the real ones."""
        return load()

    def step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return training_step(*args, **kwargs)

    def finish(self) -> None:
        """After the last batch, on every rank."""


@dataclasses.dataclass
class Failure:
    """Why a trial has ended early."""

    findings: list[Finding]
    #: It says nothing about the user's code.
    is_limit: bool = False
    #: The hook that was about to write, as its owner's number and its name.
    writer: tuple[int, str] | None = None
    #: It only follows from another rank's.
    is_echo: bool = False
    #: Something is missing, which a hook that was left out might have made.
    is_absence: bool = False
    ranks: list[int] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        return self.findings[0].message


class Trials:
    """Every rank must make the same calls."""

    def __init__(self, trainer: Trainer, call: CallArguments, connected: Strategy, scratch: Path) -> None:
        self.trainer = trainer
        self.call = call
        #: A strategy that only holds the connections.
        self.connected = connected
        self.scratch = scratch
        #: What was left out because it writes, by its owner's number and its name.
        self.writers: dict[tuple[int, str], str] = {}
        #: The first trial's: what `fit` refuses or warns of.
        self.static_findings: list[Finding] = []
        self.warnings: list[str] = []
        self._random_state = rng.capture(connected.device)
        self._needs_collection = False

    def run(self, make_probe: Callable[[], Any], **call_changes: Any) -> tuple[Any, Failure | None]:
        """The probe after its trial, and the failure of any rank."""
        while True:
            probe = make_probe()
            with warnings.catch_warnings(record=True) as caught:
                failure = self._run_once(probe, dataclasses.replace(self.call, is_trial=True, **call_changes))
            shown = (warning for warning in caught if warning.category is not TrainsNothingWarning)  # An error here.
            self.warnings = [
                _text_of(warning.message) for warning in shown if issubclass(warning.category, UserWarning)
            ]
            vars(probe).pop("session", None)
            if self._needs_collection:
                gc.collect()
            if failure is None or failure.writer is None:
                return probe, failure
            self.writers[failure.writer] = str(failure)

    def _run_once(self, probe: Probe, call: CallArguments) -> Failure | None:
        rng.restore(self._random_state, self.connected.device)
        world = self.connected.mesh.world
        trainer = copy.copy(self.trainer)
        copier = Copier({id(self.trainer): trainer})
        agreed: list[Failure | None] = []
        try:
            self._prepare(trainer, call, probe, copier)
            with open_session(trainer, call) as session:
                failure = _fit(session, probe)
                # Inside the session, a rank that waits still helps the others to gather weights.
                agreed.append(_agree(session.strategy.mesh.world if trainer.world_size > 1 else world, failure))
                session.hooks.listeners.clear()
                raise Stop  # As after a failure, the copies are dropped where they are.
        except (Exception, Stop, WouldWrite) as error:
            if not agreed:
                with watching(world):
                    agreed.append(_agree(world, _describe(error, trainer)))
        finally:
            copier.close()
            # The next trial needs the memory. For a small module, collecting would take most of the time.
            weights = (weight for weight in call.module.parameters() if not nn.parameter.is_lazy(weight))
            self._needs_collection = sum(weight.numel() for weight in weights) > _FEW_WEIGHTS
            world.connections.raised_flags = world.connections.seen_flags = 0
        return agreed[0]

    def _prepare(self, trainer: Trainer, call: CallArguments, probe: Probe, copier: Copier) -> None:
        try:
            call.module = copier.copy(call.module)
            call.datamodule = copier.copy(call.datamodule or self.trainer.datamodule)
            call.loaders = copier.copy(call.loaders, is_data=True)
        except Exception as error:
            raise CannotCheck(f"the module could not be copied: {type(error).__name__}: {error}") from error
        call.compiler = partial(self._wrap_step, call.module, probe)
        trainer.strategy = copy_strategy(self.trainer.strategy)
        copier.fill(trainer.strategy, skipped=_RUN_STATE)
        if copier.shared_iterators:
            kind = type(copier.shared_iterators[0]).__name__
            raise CannotCheck(f"the data holds a {kind}, which can be read only once. Give an iterable that restarts.")
        if copier.shared_layers:
            raise CannotCheck(f"copy.deepcopy refuses a tensor of {type(copier.shared_layers[0]).__name__}.")
        _keep_from_writing(trainer, self.scratch)
        if _VALIDATION_STEP in self.writers:
            trainer.limit_val_batches = 0
        probe.adjust(trainer)
        static: list[Finding] = []
        attach(trainer, call, static.extend)
        self.static_findings = self.static_findings or static
        # Only now, since `configure_callbacks` may return objects that outlive the trial.
        trainer.callbacks = [copier.copy(item) if _takes_part(item) else copy.copy(item) for item in trainer.callbacks]
        self._guard_hooks(trainer)
        trainer.callbacks.insert(0, probe)

    def _wrap_step(self, module: Any, probe: Probe, step: Callable[..., Any]) -> Callable[..., Any]:
        is_training = step == module.training_step
        if probe.guards_steps:
            step = self._guarded(step, _TRAINING_STEP if is_training else _VALIDATION_STEP)
        return partial(probe.step, step) if is_training else step

    def _guarded(self, function: Callable[..., Any], hook: tuple[int, str]) -> Callable[..., Any]:
        offloading = self.connected.offloading
        allowed = [self.scratch, *([offloading.folder] if offloading and offloading.folder else [])]
        return guarded(function, hook, allowed)

    def _guard_hooks(self, trainer: Trainer) -> None:
        world = self.connected.world
        owners: list[Any] = [trainer.lightning_module, *trainer.callbacks]
        for number, owner in enumerate(owners):
            base: type = Callback if number else ModuleHooks
            is_muted = number > 0 and (not _takes_part(owner) or any(number == key[0] for key in self.writers))
            if is_muted and overrides(owner, "state_dict", Callback):
                vars(owner).update(state_dict=lambda: {}, load_state_dict=_do_nothing, _while_saving=nullcontext)
            for name in hook_names(base):
                is_event = name.startswith("on_") or (number > 0 and name in STAGE_HOOKS)
                if not is_event or not overrides(owner, name, base):
                    continue
                hook = getattr(owner, name)
                if is_muted or (number, name) in self.writers or name == "on_exception":
                    vars(owner)[name] = _do_nothing
                elif is_user_code(hook) or is_user_code(type(owner)):
                    vars(owner)[name] = self._guarded(hook, (number, name))
        if trainer.datamodule is not None:
            vars(trainer.datamodule)["on_exception"] = _do_nothing
        for owner in (trainer.lightning_module, trainer.datamodule):  # On a plain device, each rank would prepare.
            if owner is not None and (world.local_rank if owner.prepare_data_per_node else world.rank):
                vars(owner)["prepare_data"] = wraps(owner.prepare_data)(partial(_do_nothing))


def copy_strategy(strategy: Strategy) -> Strategy:
    """With its settings, and nothing of an earlier run. It saves plain files, whatever the plugins say."""
    clone = copy.copy(strategy)
    clone.module, clone.optimizers, clone.scaler = nn.Module(), [], None
    clone.plugins = dataclasses.replace(strategy.plugins, given=(), checkpoint_store=None)
    return clone


def _takes_part(callback: Callback) -> bool:
    parents = [parent for parent in type(callback).__mro__ if not is_user_code(parent) and issubclass(parent, Callback)]
    return len(parents) == 1 or isinstance(callback, tuple(getattr(callbacks, name) for name in _TRAINING_CALLBACKS))


class _ScratchLogger(NullLogger):
    """Hooks build paths from a logger's folders."""

    log_dir = save_dir = root_dir = ""

    def __init__(self, folder: str) -> None:
        self.log_dir = self.save_dir = self.root_dir = folder


def _keep_from_writing(trainer: Trainer, scratch: Path) -> None:
    trainer._clear_state()
    trainer.default_root_dir = str(scratch)
    trainer.loggers = [_ScratchLogger(str(scratch)) for _ in trainer.loggers]
    trainer.profiler = None
    trainer.save_in_background = False
    trainer.fast_dev_run = trainer.fast_dev_run or True  # So that a signal does not save the trial as the run.
    vars(trainer).update(save_checkpoint=_do_nothing, remove_checkpoint=_do_nothing)
    if trainer.max_epochs is None:
        trainer.max_epochs = -1 if trainer.max_steps != -1 or math.isfinite(trainer.max_seconds) else DEFAULT_EPOCHS
    trainer.max_seconds = math.inf
    if limit := trainer.limit_val_batches:
        trainer.limit_val_batches = min(limit, _VALIDATION_BATCHES) if isinstance(limit, int) else _VALIDATION_BATCHES
    trainer.num_sanity_val_steps = min(trainer.num_sanity_val_steps, _VALIDATION_BATCHES)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _fit(session: Session, probe: Probe) -> Failure | None:
    probe.session = session
    vars(session.data)["training_batches"] = partial(probe.batches, session.data.training_batches)
    try:
        with suppress(Stop), explaining_faults(session):
            fit_loop(session)
        session.data.leave_batch()
        probe.finish()
    except (Exception, WouldWrite) as error:
        return _describe(error, session.trainer)
    return None


def _agree(world: Group, failure: Failure | None) -> Failure | None:
    """A rank that is elsewhere finds that the ranks are out of step, and so comes here too."""
    while True:
        with suppress(OutOfStepError):
            by_rank = world.gather(failure, "the end of a trial")
            break
    failures = [failure for failure in by_rank if failure is not None]
    if not failures:
        return None
    cause = min(failures, key=lambda failure: (failure.writer is None, failure.is_echo))
    ranks = [rank for rank, other in enumerate(by_rank) if other is not None and other.is_echo == cause.is_echo]
    return dataclasses.replace(cause, ranks=ranks if len(ranks) < world.size else [])


def _describe(error: BaseException, trainer: Trainer) -> Failure:
    if isinstance(error, WouldWrite) and error.hook == _TRAINING_STEP:
        error = CannotCheck(f"training_step would write to {error.path}. Skip that if trainer.fast_dev_run is true.")
    if isinstance(error, WouldWrite):
        number, name = error.hook
        owner = trainer.callbacks[number] if number else trainer.lightning_module  # The probe is the first callback.
        what = type(owner).__name__ if number else f"{type(owner).__name__}.{name}"
        return Failure([Finding("warning", f"{what}, since it would write to {error.path}.", "")], writer=error.hook)
    if isinstance(error, CannotCheck):
        return Failure([Finding("warning", str(error), "")], is_limit=True)
    if isinstance(error, ConfigurationError):
        refusals = _refusals(trainer)
        is_among = str(error) in map(str, refusals)
        findings = refusals if is_among else [Finding("error", str(error), ""), *refusals]
        return Failure(findings, is_absence="is not logged" in str(error))
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users_frame(frame)]
    text = f"{type(error).__name__}: {_text_of(error)}".strip(": \n")
    if isinstance(error, NonFiniteError):
        return Failure([Finding("error", text, "fit stops there too, and keeps the batch in a file.")])
    text = text.removesuffix(".")
    if frames:
        place = f"{os.path.basename(frames[-1][0].f_code.co_filename)}:{frames[-1][1]}"
        text = f"{frames[0][0].f_code.co_name} raised, at {place}, {text}"
    remedy = (
        "trainer.plan shows what fits." if is_out_of_memory(error) else "fit would fail there too, with a traceback."
    )
    is_echo = isinstance(error, OutOfStepError)
    is_absence = isinstance(error, AttributeError | LookupError | FileNotFoundError)
    return Failure([Finding("error", f"{text}.", remedy)], is_echo=is_echo, is_absence=is_absence)


def _text_of(problem: object) -> str:
    """Without the lines on a saved batch, which is removed with the trial."""
    return re.sub(r"\n[^\n]*To reproduce it:\n[^\n]*", "", str(problem))


def _refusals(trainer: Trainer) -> list[Finding]:
    """`fit` raises at the first of these. Those that need a part which does not exist yet are passed over."""
    findings: list[Finding] = []
    with suppress(Exception):
        findings += check_stored_state(trainer)
        findings += check_automatic(trainer) if trainer.lightning_module.automatic_optimization else ()
        findings += check_validation_interval(trainer) if "train" in trainer.batch_counts else ()
    return [finding for finding in findings if finding.level == "error"]


def is_users_frame(frame: Any) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in ("fulmen", "torch", "contextlib", "lightning_utilities")
