"""Where a fit stands. The loop updates it before any hook that may save, so a resume never has to infer its place."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


@dataclass
class Progress:
    #: The epoch that is running, or the next one between epochs.
    epoch: int = 0
    #: Steps of all optimizers together.
    global_step: int = 0
    #: Batches that ended in an update: the x value of the next logged row.
    logger_step: int = 0
    #: Batches that each rank has begun, in all epochs. With `global_batch_size`, all ranks together.
    total_batches: int = 0
    #: Batches that each rank has finished in this epoch.
    batches_done: int = 0
    #: Batches that all ranks together have finished in this epoch. It holds for any number of processes.
    position: int = 0
    #: Validation passes, without the sanity check.
    validations: int = 0
    #: Batches of each evaluation loader so far, by "stage/loader": the x value of per-step evaluation rows.
    evaluated: dict[str, int] = field(default_factory=dict)
    #: For each plateau scheduler, `total_batches` when the score that it saw last was measured.
    scores_seen: dict[int, int] = field(default_factory=dict)
    #: Training time, for `max_time`.
    seconds: float = 0.0
    #: The epoch has no more batches.
    is_last_batch: bool = False
    #: The last finished batch is still to be followed by a validation pass.
    validation_due: bool = False
    #: `on_train_epoch_end` has begun for a whole epoch: what remains is to count it.
    epoch_ended: bool = False
    #: Training stopped inside this epoch. As in Lightning it counts in `current_epoch`, but a resume finishes it.
    cut_short: bool = False

    def move_to(self, position: int, ranks: int) -> None:
        self.position = position
        self.batches_done = math.ceil(position / ranks)

    def next_epoch(self) -> None:
        self.epoch += 1
        self.batches_done = self.position = 0
        self.is_last_batch = self.validation_due = self.epoch_ended = self.cut_short = False


class _Text(str, Enum):
    """It compares and prints as its value."""

    __str__ = str.__str__
    __format__ = str.__format__  # type: ignore[assignment]


class TrainerStatus(_Text):
    INITIALIZING = "initializing"
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"

    @property
    def stopped(self) -> bool:
        return self in ("finished", "interrupted")


class TrainerFn(_Text):
    FITTING = "fit"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class RunningStage(_Text):
    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"

    @property
    def evaluating(self) -> bool:
        return self in ("sanity_check", "validate", "test")

    @property
    def dataloader_prefix(self) -> str:
        return "val" if self in ("sanity_check", "validate") else self.value


_KINDS: dict[str, type[_Text]] = {"status": TrainerStatus, "fn": TrainerFn, "stage": RunningStage}


@dataclass
class TrainerState:
    """What a Trainer is doing. Text that is assigned to a field becomes the enum's member."""

    status: Any = TrainerStatus.INITIALIZING
    fn: Any = None
    stage: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value if value is None or name not in _KINDS else _KINDS[name](value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def stopped(self) -> bool:
        return self.status.stopped
