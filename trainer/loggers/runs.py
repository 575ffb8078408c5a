"""Loggers whose runs have random ids, and how a restarted script finds its run again."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from fulmen.loggers.base import Logger


class RunLogger(Logger):
    """A logger whose `version` is a random id unless one is given, as in W&B, MLflow and Comet.

    Checkpoints record the id. `ckpt_path="last"` and a requeue look in the folders of all runs, `save_dir/name/*`, and
    hand the id back. Until then they read `name` and `save_dir` but not `version`, so the first two must start no run.
    """

    @property
    @abstractmethod
    def has_version(self) -> bool:
        """Whether the user has chosen the run, by its id or by starting it outside the logger."""

    @property
    @abstractmethod
    def run_name(self) -> str | None:
        """What the user has called the run. `ckpt_path="last"` passes over runs of other names."""

    @property
    @abstractmethod
    def started_run(self) -> str | None:
        """The id of the run that this logger has started, if it has. Reading it starts none."""

    @abstractmethod
    def continue_run(self, run_id: str) -> None:
        """Use this run in place of a new one. Called on rank 0, before the logger has started a run."""


def record_runs(loggers: Iterable[Any]) -> list[dict[str, Any]]:
    """What a checkpoint keeps of the loggers' runs."""
    return [{**_identity(logger), "id": str(logger.version)} for logger in loggers if isinstance(logger, RunLogger)]


def is_run_of(logger: RunLogger, record: dict[str, Any]) -> bool:
    """Whether a logger with the same settings has written `record`."""
    return _identity(logger).items() <= record.items()


def continue_runs(loggers: Iterable[Any], records: list[dict[str, Any]], is_same_job: bool) -> None:
    """Give each logger its run back. Within one job the run's name may differ, for instance by the time of day."""
    unused = list(records)
    for logger in loggers:
        if not isinstance(logger, RunLogger):
            continue
        candidates = [{**record, "run_name": logger.run_name} for record in unused] if is_same_job else unused
        index = next((index for index, record in enumerate(candidates) if is_run_of(logger, record)), None)
        if index is None:
            continue
        run_id = unused.pop(index)["id"]
        if logger.has_version or logger.started_run == run_id:
            continue
        if logger.started_run is None:
            logger.continue_run(run_id)
        else:
            rank_zero_warn(
                f"The checkpoint belongs to the run {run_id}, but {type(logger).__name__} has already started "
                f"{logger.started_run}, so the logs go on there. To keep one run, first use the logger in the setup "
                "hook or later, or give it an id."
            )


def _identity(logger: RunLogger) -> dict[str, Any]:
    return {"logger": type(logger).__name__, "name": logger.name, "run_name": logger.run_name}
