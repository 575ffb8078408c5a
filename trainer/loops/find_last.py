"""`ckpt_path="last"`: the newest whole checkpoint of the run, so that one command serves every start."""

from __future__ import annotations

import os
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from fulmen.callbacks.checkpointing.base import Checkpoint
from fulmen.callbacks.checkpointing.paths import default_folder, runs_folder
from fulmen.callbacks.model_checkpoint import ModelCheckpoint
from fulmen.checkpoints import storage
from fulmen.checkpoints.checksums import on_every_rank
from fulmen.checkpoints.errors import DamagedCheckpointError
from fulmen.checkpoints.io import mode_for
from fulmen.checkpoints.storage import StoragePath
from fulmen.checkpoints.store import store_of
from fulmen.loggers.base import FolderLogger
from fulmen.loggers.runs import RunLogger, continue_runs, is_run_of, record_runs
from fulmen.loops.call import CallArguments
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import overrides
from fulmen.utilities import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

#: A checkpoint's path, and what it records of the loggers' runs.
_Candidate = tuple[str, list[dict[str, Any]]]
#: A job may run several fits, such as the folds of a cross-validation. This is the number of each Trainer's newest.
_fit_numbers: WeakKeyDictionary[Trainer, int] = WeakKeyDictionary()
#: The fits so far, by job and restart.
_fits: Counter[tuple[str | None, str]] = Counter()


def slurm_job() -> str | None:
    """This job's name for `scontrol`."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', '')}"
    return os.environ.get("SLURM_JOB_ID")


def _restarts() -> str:
    return os.environ.get("SLURM_RESTART_COUNT", "0")


def _command() -> int:
    """A job may run several scripts, or one with several settings. The words themselves may hold a secret."""
    return zlib.crc32(ascii(sys.argv).encode())


def origin(trainer: Trainer) -> dict[str, Any]:
    """What a restarted script knows its own checkpoints, and its loggers' runs, by."""
    job = slurm_job()
    marks: dict[str, Any] = {"job": job}
    if job is not None:
        marks.update(fit=_fit_numbers.get(trainer, 0), command=_command(), restarts=_restarts())
    if trainer.is_global_zero and (runs := record_runs(trainer.loggers)):
        marks["logger_runs"] = runs
    return marks


def resolve_last(trainer: Trainer, call: CallArguments) -> None:
    """Put a path, or None, in place of "last". A requeued SLURM job goes on from its own checkpoint in any case."""
    job = slurm_job()
    restarts = _restarts()
    if call.name == "fit" and not trainer.strategy.worker_start_method:  # Workers count for themselves.
        _fit_numbers[trainer] = _fits[job, restarts]
        _fits[job, restarts] += 1
    is_requeued = call.name == "fit" and restarts != "0"
    if is_requeued and (path := _agree_on_newest(trainer, call, job)):
        call.ckpt_path = path
        call.restore = None
        return
    if call.name == "fit" and call.ckpt_path is None and not trainer.strategy.worker_start_method:
        call.ckpt_path = _left_by_a_failure(trainer)
    if call.ckpt_path == "last":
        call.ckpt_path = _agree_on_newest(trainer, call, None)
        if call.ckpt_path is None and call.name != "fit":
            raise ConfigurationError('ckpt_path="last", but there is no checkpoint yet. Give a path.')
        if call.ckpt_path is None:
            rank_zero_info('ckpt_path="last", but there is no checkpoint yet. Starting afresh.')
    if is_requeued:
        start = "step 0" if call.ckpt_path is None else call.ckpt_path
        rank_zero_warn(
            f"Job {job} was requeued, but no checkpoint of its own was found for this fit, which starts from {start}. "
            "If the fit had saved one, give ModelCheckpoint a dirpath that is the same at every start."
        )


def _left_by_a_failure(trainer: Trainer) -> str | None:
    """What a callback such as OnExceptionCheckpoint asks to have resumed."""
    savers = [callback for callback in trainer.callbacks if isinstance(callback, Checkpoint)]
    if not any(overrides(saver, "path_to_resume", Checkpoint) for saver in savers):
        return None
    paths = (saver.path_to_resume(trainer) for saver in savers if trainer.is_global_zero)
    return trainer.strategy.mesh.world.broadcast(next(filter(None, paths), None), 0, "choosing a checkpoint")


def _agree_on_newest(trainer: Trainer, call: CallArguments, job: str | None) -> str | None:
    """Rank 0 proposes the newest checkpoint, and all ranks verify it, until one is whole."""
    group, store = trainer.strategy.mesh.world, store_of(trainer.strategy)
    candidates = _newest_first(trainer, call, job) if trainer.is_global_zero else iter(())
    while proposal := on_every_rank(group, lambda: next(candidates, None))[0]:
        path, runs = proposal
        try:
            # Opening a remote file has downloaded it, and verified all of it.
            if not storage.is_remote(path) or storage.resolve(path).is_folder():
                store.open_checkpoint(path, call.weights_only, mode_for(trainer.strategy), group=group)
        except DamagedCheckpointError as error:
            _warn_of_damage(error)
            continue
        if trainer.is_global_zero:
            _continue_logs(trainer, storage.resolve(path))
            continue_runs(trainer.loggers, runs, is_same_job=job is not None)
        call.is_verified = True
        return path
    return None


def _warn_of_damage(error: DamagedCheckpointError) -> None:
    rank_zero_warn(f"Passing over a damaged checkpoint. {error}")


def _newest_first(trainer: Trainer, call: CallArguments, job: str | None) -> Iterator[_Candidate]:
    """The checkpoints that would do, if their large tensors are whole. With a `job`, only those that it wrote."""
    endings = tuple({".ckpt", *(callback.FILE_EXTENSION for callback in trainer.checkpoint_callbacks)})
    tidies = call.name == "fit"  # An evaluation may run beside the fit that writes there.
    found = {
        stored.path: (stored, owner)
        for folder, owner in _folders(trainer, endings)
        for stored in _checkpoints_in(folder, endings, tidies)
    }
    ranked: list[tuple[tuple[bool, bool, int, float], _Candidate]] = []
    other_scripts = set()
    number = _fit_numbers.get(trainer, 0)
    weights_alone = None
    for candidate, owner in sorted(found.values(), key=lambda entry: -entry[0].modified()):
        try:
            checkpoint = store_of(trainer.strategy).open_checkpoint(
                candidate.path, call.weights_only, "mapped", loads=()
            )
        except DamagedCheckpointError as error:
            _warn_of_damage(error)
            continue
        metadata = checkpoint.get("fulmen", {})
        # A later fit's will do if this one has none: the script may now leave out fits that it has finished.
        fits_later = 0 if job is None else metadata.get("fit", number) - number
        if job not in (None, metadata.get("job")) or fits_later < 0:
            continue
        runs = metadata.get("logger_runs", [])
        has_same_name = owner is None or any(is_run_of(owner, run) for run in runs)
        # Within a job, the run's name or the command may have the time in it, and so differ at each start.
        command = _command() if job is None else metadata.get("command", _command())
        has_same_command = command == _command()
        if not has_same_command and metadata.get("restarts") == _restarts():
            other_scripts.add(command)
        if command in other_scripts or not (has_same_name or (job is not None and has_same_command)):
            continue
        if call.name == "fit" and "optimizer_states" not in checkpoint:
            weights_alone = weights_alone or candidate
            continue
        # Opening all remote ones would download them all.
        if storage.is_remote(candidate.path) and has_same_command and has_same_name and not fits_later:
            yield candidate.path, runs
            continue
        saved_at = metadata.get("saved_at", candidate.modified() * 1e9)  # A copied folder has other file times.
        ranked.append(((has_same_command, has_same_name, -fits_later, saved_at), (candidate.path, runs)))
    for (has_same_command, *_), (path, runs) in sorted(ranked, key=lambda entry: entry[0], reverse=True):
        if not has_same_command:
            rank_zero_warn(
                f"Job {job} goes on from {path}, which it wrote under another command line. If the job runs several "
                "scripts, give each its own ModelCheckpoint dirpath."
            )
        yield path, runs
    if weights_alone is not None:
        rank_zero_warn(f"{weights_alone} holds weights alone. To resume, keep one without save_weights_only too.")


def _folders(trainer: Trainer, endings: tuple[str, ...]) -> Iterator[tuple[StoragePath, RunLogger | None]]:
    """Where to look. A folder that may be another experiment's comes with the logger by which to tell."""
    logger = trainer.logger
    for saver in trainer.callbacks:
        if isinstance(saver, Checkpoint) and (path := saver.path_to_resume(trainer)):
            yield storage.resolve(os.path.dirname(path)), None
    for callback in trainer.checkpoint_callbacks or [ModelCheckpoint()]:
        if callback.dirpath is not None:
            yield storage.resolve(callback.dirpath), None
        elif isinstance(logger, FolderLogger) and not logger.has_version:
            versions = (child for child in storage.resolve(logger.root_dir).children() if _version(child) is not None)
            yield from ((version / "checkpoints", None) for version in versions)
        elif isinstance(logger, RunLogger) and not logger.has_version and not _has_saved(trainer, logger, endings):
            runs = storage.resolve(runs_folder(trainer, logger)).children()
            yield from ((run / "checkpoints", logger) for run in runs)
        else:
            yield storage.resolve(default_folder(trainer)), None


def _has_saved(trainer: Trainer, logger: RunLogger, endings: tuple[str, ...]) -> bool:
    if logger.started_run is None:
        return False
    return any(_checkpoints_in(storage.resolve(default_folder(trainer)), endings, tidies=False))


def _checkpoints_in(folder: StoragePath, endings: tuple[str, ...], tidies: bool) -> Iterator[StoragePath]:
    if tidies:
        folder.tidy()
    for child in folder.children():
        if child.name.endswith(endings):
            yield child
        elif not child.name.startswith(".") and child.is_folder():  # A file name may have a slash in it.
            yield from _checkpoints_in(child, endings, tidies)


def _continue_logs(trainer: Trainer, checkpoint: StoragePath) -> None:
    """The run goes on in the `version_N` folder that the checkpoint is in."""
    first = trainer.logger
    if not isinstance(first, FolderLogger) or first.has_version:
        return
    root = storage.resolve(first.root_dir)
    if Path(checkpoint.path).is_relative_to(root.path):
        version = _version(root / Path(checkpoint.path).relative_to(root.path).parts[0])
        if version is not None:
            first.version = version


def _version(folder: StoragePath) -> int | None:
    number = folder.name.removeprefix("version_")
    return int(number) if number.isdecimal() and number != folder.name else None
