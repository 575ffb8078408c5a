"""Lightning's loop objects, as views of a Trainer. They hold no state, and Fulmen's loops do not know them."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

from fulmen.data.combined import CombinedLoader
from fulmen.loops import lightning_counters
from fulmen.loops.data_sources import DataSources
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.members import alias_of


class View:
    """Reading or setting what a view lacks is an error, because nothing would act on it."""

    trainer: Any

    def __init__(self, trainer: Any, **details: Any) -> None:
        vars(self).update(trainer=trainer, **details)

    def __getattr__(self, name: str) -> Any:
        self._refuse(f"has no {name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(getattr(type(self), name, None), "fset", None) is None:
            self._refuse(f"does not let {name} be set")
        super().__setattr__(name, value)

    def _refuse(self, what: str) -> NoReturn:
        raise AttributeError(
            f"Fulmen's {type(self).__name__} is only a view of the Trainer, and {what}. Use trainer.progress for "
            "counters, the Trainer's attributes for settings, and a callback or Fabric to change what the loop does."
        )


def _counts(name: str) -> Any:
    return property(lambda view: view.read()[name], lambda view, value: view.write(value))


class Counter(View):
    """How many epochs, batches or steps have reached each phase. Setting any phase sets Fulmen's one count."""

    ready = _counts("ready")
    started = _counts("started")
    processed = _counts("processed")
    completed = _counts("completed")

    def write(self, value: int) -> None:
        if self.field is None:
            self._refuse("does not let this count be set")
        progress = self.trainer.progress
        if self.field == "epoch" and self.trainer._session is None:
            progress.next_epoch()  # The last fit may have stopped inside one, which would be counted on top.
        setattr(progress, self.field, value)

    def state_dict(self) -> dict[str, int]:
        return self.read()


class Counters(View):
    """A `total` count, and the `current` one of the epoch or pass."""

    def __init__(
        self, trainer: Any, read: Callable[[], dict[str, Any]], total: str | None = None, current: str | None = None
    ) -> None:
        """`total` and `current` name the fields of `trainer.progress` that an assignment to them changes."""
        super().__init__(
            trainer,
            state_dict=read,
            total=Counter(trainer, read=lambda: read()["total"], field=total),
            current=Counter(trainer, read=lambda: read()["current"], field=current),
        )

    @property
    def is_last_batch(self) -> bool:
        return self.state_dict()["is_last_batch"]

    def reset(self) -> None:
        self.total.write(0)


class StepCounters(Counters):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer, partial(lightning_counters.steps, trainer), total="global_step")

    def increment_ready(self) -> None:
        """A step is counted only when it is completed."""

    def increment_completed(self) -> None:
        self.trainer.progress.global_step += 1


class _Loop(View):
    """A loop over the loaders of `stage`, which the Trainer's `entry_point` runs."""

    def __init__(self, trainer: Any, stage: str = "train", entry_point: str = "fit") -> None:
        super().__init__(trainer, stage=stage, entry_point=entry_point)

    @property
    def restarting(self) -> bool:
        """A resumed fit has not run a batch yet."""
        session = self.trainer._session
        return self.trainer.is_resumed and session.metrics.batch_number == 0

    is_resuming = restarting

    def setup_data(self) -> None:
        """Ask for the loaders, unless that has been done. Call it on every rank."""
        self._data().evaluation(self.stage)

    @property
    def _data_source(self) -> Any:
        source = self._data().source(self.stage)
        return SimpleNamespace(dataloader=source, is_defined=lambda: source is not None)

    @property
    def _combined_loader(self) -> CombinedLoader | None:
        loaders = self.trainer.loaders.get(self.stage)
        mode = "max_size_cycle" if self.stage == "train" else "sequential"
        return None if loaders is None else CombinedLoader(loaders, mode)

    def _data(self) -> DataSources:
        if self.trainer._session is None or self.trainer.state.fn != self.entry_point:
            raise ConfigurationError(f"These loaders are known only during {self.entry_point}. Ask for them in a hook.")
        return self.trainer._session.data


class EvaluationLoop(_Loop):
    inference_mode = alias_of("trainer.inference_mode")

    @property
    def max_batches(self) -> list[Any]:
        trainer = self.trainer
        return trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.batch_counts.get(self.stage, [])

    _max_batches = max_batches

    @property
    def num_dataloaders(self) -> int:
        return len(self.max_batches)

    @property
    def skip(self) -> bool:
        return sum(self.max_batches) == 0

    @property
    def batch_progress(self) -> Counters:
        """It counts the running pass, over all its loaders."""
        return Counters(self.trainer, self._batch_counts)

    def _batch_counts(self) -> dict[str, Any]:
        session, total = self.trainer._session, sum(self.max_batches)
        hook = "" if session is None or self.trainer.state.fn != self.entry_point else session.metrics.hook
        if self.stage in hook and session.data.batch is not None:
            count = session.metrics.batch_number + 1
            counts = lightning_counters.phases(count, lightning_counters.batch_phase(hook))
        else:
            count = total if self.stage in hook and hook.endswith("_end") else 0
            counts = lightning_counters.phases(count)
        return {"total": counts, "current": counts, "is_last_batch": 0 < count == total}


class PredictionLoop(EvaluationLoop):
    @property
    def return_predictions(self) -> bool:
        return self.trainer._predictions is not None

    @property
    def predictions(self) -> list[Any]:
        """This rank's predictions so far: a list, or a list for each loader."""
        by_loader = [list(batches.values()) for batches in self.trainer._predictions or [{}]]
        return by_loader[0] if len(by_loader) == 1 else by_loader

    @property
    def current_batch_indices(self) -> list[Any]:
        return self.trainer.batch_indices or []


class EpochLoop(_Loop):
    max_steps = alias_of("trainer.max_steps")
    min_steps = alias_of("trainer.min_steps")

    @property
    def global_step(self) -> int:
        return self.trainer.global_step

    @property
    def batch_progress(self) -> Counters:
        return Counters(self.trainer, partial(lightning_counters.batches, self.trainer), total="total_batches")

    @property
    def batch_idx(self) -> int:
        return self.batch_progress.current.ready - 1

    @property
    def total_batch_idx(self) -> int:
        return self.batch_progress.total.ready - 1

    @property
    def _batches_that_stepped(self) -> int:
        return lightning_counters.logger_step(self.trainer)

    @_batches_that_stepped.setter
    def _batches_that_stepped(self, count: int) -> None:
        self.trainer.progress.logger_step += count - self._batches_that_stepped

    @property
    def automatic_optimization(self) -> Any:
        optimizer = View(self.trainer, step=StepCounters(self.trainer))
        return View(
            self.trainer, optim_progress=View(self.trainer, optimizer=optimizer, optimizer_steps=self.global_step)
        )

    @property
    def manual_optimization(self) -> Any:
        return View(self.trainer, optim_step_progress=StepCounters(self.trainer))

    @property
    def val_loop(self) -> EvaluationLoop:
        return EvaluationLoop(self.trainer, "validation", "fit")

    @property
    def done(self) -> bool:
        """No batch is left in the last epoch that began, or no step in the fit."""
        trainer = self.trainer
        is_between_epochs = trainer.progress.total_batches > 0 and trainer._session is None
        has_steps = 0 <= trainer.max_steps <= trainer.global_step
        return has_steps or is_between_epochs or self.batch_progress.current.ready == trainer.num_training_batches

    def _should_accumulate(self) -> bool:
        """The running batch does not end an update."""
        trainer = self.trainer
        return (self.batch_idx + 1) % trainer.accumulate_grad_batches != 0 and not trainer.is_last_batch

    def _should_check_val_epoch(self) -> bool:
        return self._data().is_validation_epoch()


class FitLoop(EpochLoop):
    max_epochs = alias_of("trainer.max_epochs")
    min_epochs = alias_of("trainer.min_epochs")

    @property
    def epoch_loop(self) -> EpochLoop:
        return EpochLoop(self.trainer)

    @property
    def max_batches(self) -> int | float:
        return self.trainer.num_training_batches

    @property
    def epoch_progress(self) -> Counters:
        return Counters(self.trainer, partial(lightning_counters.epochs, self.trainer), total="epoch", current="epoch")

    @property
    def _can_stop_early(self) -> bool:
        trainer = self.trainer
        has_epochs = self.epoch_progress.current.processed >= (trainer.min_epochs or 0)
        return has_epochs and trainer.global_step >= (trainer.min_steps or 0)

    @property
    def done(self) -> bool:
        trainer = self.trainer
        has_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= self.epoch_progress.current.processed
        has_steps = 0 <= trainer.max_steps <= trainer.global_step
        return has_epochs or has_steps or (trainer.should_stop and self._can_stop_early)

    @property
    def skip(self) -> bool:
        return self.done or self.trainer.limit_train_batches == 0

    @property
    def restarted_mid_epoch(self) -> bool:
        return self.restarting and self.trainer.progress.batches_done > 0

    def state_dict(self) -> dict[str, Any]:
        return lightning_counters.fit_loop_state(self.trainer)
