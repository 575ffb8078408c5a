"""One pass of a capture on one rank: its folder, its writer, and the rows of a killed pass that it takes over."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from fulmen.callbacks.prediction_writer import BasePredictionWriter
from fulmen.callbacks.rows.checksums import DamagedCaptureError
from fulmen.callbacks.rows.fingerprints import Input, fingerprints_of, match
from fulmen.callbacks.rows.step_rows import Rules
from fulmen.callbacks.rows.unfinished import Unfinished, find_unfinished, weights_hash
from fulmen.callbacks.rows.writer import Batch, PassWriter, begin_pass, write_index
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_PREFIXES = {"validate": "val", "test": "test", "predict": "predict"}


class CapturePass:
    """Every rank makes one at the same time. `settings` must be the same for a pass to continue another."""

    def __init__(
        self,
        trainer: Trainer,
        dirpath: Path,
        rules: Rules,
        chunk_bytes: int,
        resume: bool | None,
        settings: dict[str, Any],
        more_facts: dict[str, Any],
    ) -> None:
        stage, strategy = str(trainer.state.stage), trainer.strategy
        self.rules = rules
        self._trainer = trainer
        count = 1 if trainer.training else len(getattr(trainer, f"num_{_PREFIXES[stage]}_batches"))
        loaders = [] if trainer.training else _loaders_in(getattr(trainer, f"{_PREFIXES[stage]}_dataloaders"))
        self._loaders = loaders if len(loaders) == count else []
        self._facts = {
            "stage": stage,
            "epoch": trainer.current_epoch,
            "step": trainer.global_step,
            "start": trainer.progress.position if trainer.training else 0,
            "loaders": count,
            "world_size": strategy.mesh.data.size,
            **more_facts,
        }
        self._earlier: Unfinished | None = None
        #: The killed pass while a step repeats some of its rows, and whether it has all of that step's rows.
        self._trial: tuple[Unfinished, bool] | None = None
        resumes = trainer.state.fn != "fit" and (self._resumes_by_default() if resume is None else resume)
        if trainer.state.fn != "fit":  # A fit repeats a validation pass, and goes on in an epoch from its checkpoint.
            self._facts["weights"] = weights_hash(strategy.module_state(), strategy.mesh.world) if resumes else None
            self._facts["samples"] = list(map(_sample_count, loaders))
            self._facts["settings"] = _as_text({**settings, "precision": trainer.precision})
            if resume is not False:
                self._earlier = self._open_unfinished(dirpath, resumes)
        self.is_continued = self._earlier is not None
        facts = {**self._facts, "continues": self._earlier.folder.name} if self._earlier else self._facts
        self._folder = dirpath / strategy.broadcast(begin_pass(dirpath, **facts) if trainer.is_global_zero else None)
        #: Ranks that compute one batch together have the same rows, so only the first of them writes.
        self.writer: PassWriter | None = None
        if strategy.mesh.tensor.rank == 0:
            self.writer = PassWriter(self._folder, strategy.mesh.data.rank, chunk_bytes, writes_early=resumes)

    def add(self, batch: Batch | None) -> None:
        """After every step, with its rows if it has any."""
        is_new = self._trial is None or self._end_trial(batch)
        if batch is not None and is_new and self.writer is not None:
            self.writer.add(batch)

    def close(self) -> set[str]:
        """Returns the names of the columns that this rank has stored."""
        if self.writer is None:
            return set()
        self.writer.close(complete=True)
        return self.writer.names

    # Going on

    def _resumes_by_default(self) -> bool:
        """Only where the steps that are left out would give nothing but their rows."""
        trainer = self._trainer
        if trainer.state.fn != "predict" or not self.rules.selects:
            return False
        has_writer = any(isinstance(callback, BasePredictionWriter) for callback in trainer.callbacks)
        return not has_writer and not trainer.predict_loop.return_predictions  # type: ignore[attr-defined]

    def _open_unfinished(self, dirpath: Path, resumes: bool) -> Unfinished | None:
        trainer, strategy = self._trainer, self._trainer.strategy
        folder, obstacle = strategy.broadcast(find_unfinished(dirpath, self._facts) if trainer.is_global_zero else None)
        if folder is None:
            return None
        if not resumes:
            if obstacle is None:
                rank_zero_info(f"{folder} was cut off, and this capture starts anew. With resume=True it would go on.")
            return None
        earlier = None
        if obstacle is None:
            try:
                earlier = Unfinished(dirpath / folder.name, strategy.mesh.data, self._facts["weights"])
            except (ValueError, OSError, DamagedCaptureError) as error:
                obstacle = str(error)
        results = strategy.mesh.world.gather((obstacle, earlier and earlier.rows), "the start of a capture")
        obstacle = next((text for text, _ in results if text), None)
        if earlier is None or obstacle or len(set(results)) > 1:
            cause = obstacle or "the ranks do not see the same files"
            rank_zero_warn(f"{folder} was cut off, but this capture starts anew: {cause}.")
            return None
        if not earlier.rows:
            return None
        rank_zero_warn(
            f"This capture goes on after the {earlier.rows} rows in {folder}. Their steps are left out, but for one "
            "that checks the model, so they log and return nothing. To start anew, pass resume=False."
        )
        return earlier

    def is_stored(self, batch: Batch, inputs: list[Input]) -> tuple[bool, bool]:
        """Whether the killed pass has this rank's batch, and whether it has those of all ranks."""
        earlier, trainer = self._earlier, self._trainer
        if earlier is None:
            return False, False
        count, changed = 0, None
        if not trainer.is_filler_batch:
            count, changed = earlier.compare(batch.loader, batch.place, batch.indices, inputs)
        is_stored = trainer.is_filler_batch or (count > 0 and count == len(inputs[0].rows))
        # A step may communicate, so the ranks leave it out together.
        counts, changes, stored = zip(
            *trainer.strategy.mesh.data.gather((count, changed, is_stored), "a capture that goes on"), strict=True
        )
        if changed := next(filter(None, changes), None):
            cause = f"The data differs from that of {earlier.folder}, which was cut off, at {changed}"
            if earlier.rows_met:
                raise ConfigurationError(f"{cause}. Give the same data to go on, or pass resume=False to start anew.")
            self._start_anew(cause)
            return False, False
        if any(counts) and not earlier.rows_met:
            self._trial = earlier, is_stored
        earlier.rows_met += sum(counts)
        if earlier.rows_met >= earlier.rows and not all(stored):
            self._earlier = None
        return (False, False) if self._trial else (is_stored, all(stored))

    def _end_trial(self, batch: Batch | None) -> bool:
        """Only its results can show that the model's code has changed. Returns whether `batch` is to be stored."""
        assert self._trial is not None
        (earlier, is_stored), self._trial = self._trial, None
        is_same = self._trainer.is_filler_batch or earlier.has_same_values(batch)
        if all(self._trainer.strategy.mesh.world.gather(is_same, "a capture that goes on")):
            return not is_stored
        self._start_anew(f"The model gives other values than it did for {earlier.folder}, which was cut off")
        return True

    def _start_anew(self, cause: str) -> None:
        rank_zero_warn(f"{cause}. This capture starts anew.")
        if self._trainer.is_global_zero:
            write_index(self._folder, self._facts)
        self._earlier, self.is_continued = None, False

    # The order within a batch

    def check_order(self, batch: Batch, inputs: list[Input]) -> None:
        """Raise if a collate function has moved samples. This loads them again, so only a few batches are looked at."""
        if not self._loaders or not inputs or not batch.indices or batch.place & (batch.place - 1):
            return
        loader = self._loaders[batch.loader]
        if loader.collate_fn is default_collate or not _sample_count(loader) or len(batch.indices) < 2:
            return
        described, fingerprints = [part.describe() for part in inputs], fingerprints_of(inputs).tolist()
        with rng.isolated():
            try:
                dataset = copy.copy(loader.dataset)  # A file that it opens must not reach workers that fork later.
                samples = [dataset[index] for index in batch.indices]
            except Exception:  # It may work in the loader's workers only. `paired_with` checks every row anyway.
                return
        pairs = zip(samples, fingerprints, strict=True)
        row = next((row for row, (sample, found) in enumerate(pairs) if not match(sample, described, found)), None)
        if row is not None and any(match(samples[row], described, found) for found in fingerprints):
            raise ConfigurationError(
                f"The collate function changes the order of the samples: the one at index {batch.indices[row]} is not "
                "in its row. Let the batch carry each sample's index, and name that part of it with `indices`."
            )


def _loaders_in(loaders: Any) -> list[DataLoader[Any]]:
    if isinstance(loaders, DataLoader):
        return [loaders]
    members = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    return [one for member in members for one in _loaders_in(member)] if isinstance(members, list | tuple) else []


def _sample_count(loader: DataLoader[Any]) -> int | None:
    """None unless the samples have indices."""
    dataset = loader.dataset
    if not isinstance(dataset, Sized) or isinstance(dataset, IterableDataset):
        return None
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):  # Its sampler may be the only one to know.
        return None


def _as_text(value: Any) -> Any:
    """A setting, in a form that is the same in another process."""
    if isinstance(value, Mapping):
        return {str(key): _as_text(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return sorted(map(_as_text, value))
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)
