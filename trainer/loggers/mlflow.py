"""Metrics, hyperparameters and checkpoints in MLflow."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_utilities.core.rank_zero import rank_zero_only, rank_zero_warn

from fulmen.checkpoints import storage
from fulmen.loggers.base import NoWriter, as_plain, is_rank_zero
from fulmen.loggers.uploads import UploadingLogger

if TYPE_CHECKING:
    from argparse import Namespace

    from fulmen.callbacks import ModelCheckpoint

_FILE = "file:"
_STATUSES = {"success": "FINISHED", "finished": "FINISHED", "failed": "FAILED"}
_CHECKPOINT_SETTINGS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only")
#: The longest value that every version of MLflow takes.
_PARAM_LENGTH = 250


class MLFlowLogger(UploadingLogger):
    """Logs to an MLflow run, which starts on first use. `experiment` is the MlflowClient.

    Without a `tracking_uri`, here or in MLFLOW_TRACKING_URI, the store is the folder `save_dir`.
    """

    LOGGER_JOIN_CHAR = "-"

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: dict[str, Any] | None = None,
        save_dir: str | os.PathLike[str] | None = "./mlruns",
        log_model: Literal["all"] | bool = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
    ) -> None:
        _mlflow()
        super().__init__(log_model)
        folder = os.path.abspath(os.path.expanduser(save_dir or "mlruns"))
        self._tracking_uri = str(tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or _FILE + folder)
        self._experiment_name = experiment_name
        self._experiment_id: str | None = None
        self._run_name = run_name
        self._run_id = run_id
        self._has_given_id = run_id is not None
        self.tags = tags
        self._prefix = prefix
        self._artifact_location = artifact_location
        self._synchronous = synchronous
        self._client: Any = None
        self._initialized = False

    @property
    def experiment(self) -> Any:
        """The client. On ranks other than 0 it is an object that accepts any call and does nothing."""
        if not is_rank_zero():
            return NoWriter()
        if not self._initialized:
            self._start_run()
        return self._mlflow_client

    @property
    def experiment_id(self) -> str | None:
        """Reading it creates the experiment if need be, but no run. None on ranks other than 0."""
        if self._experiment_id is None and is_rank_zero():
            self._experiment_id = self._find_experiment()
        return self._experiment_id

    @property
    def run_id(self) -> str | None:
        if not self._initialized and is_rank_zero():
            self._start_run()
        return self._run_id

    @property
    def name(self) -> str | None:
        return self.experiment_id

    @property
    def version(self) -> str | None:
        return self.run_id

    @property
    def save_dir(self) -> str | None:
        """The store, if it is a folder."""
        if not self._tracking_uri.startswith(_FILE):
            return None
        from mlflow.utils.file_utils import local_file_uri_to_path

        return local_file_uri_to_path(self._tracking_uri)

    @property
    def has_version(self) -> bool:
        return self._has_given_id

    @property
    def run_name(self) -> str | None:
        return self._run_name

    @property
    def started_run(self) -> str | None:
        return self._run_id if self._initialized else None

    def continue_run(self, run_id: str) -> None:
        try:
            is_there = self._mlflow_client.get_run(run_id).info.lifecycle_stage == "active"
        except _mlflow().MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            is_there = False
        if is_there:
            self._run_id = run_id
        else:
            rank_zero_warn(f"The checkpoint's run {run_id} is not in {self._tracking_uri}, so a new one starts.")

    @rank_zero_only
    def log_hyperparams(self, params: Mapping[str, Any] | Namespace) -> None:
        """MLflow keeps a parameter's first value. Another one, as after a resume, becomes a tag."""
        values = {_valid_name(name): str(value)[:_PARAM_LENGTH] for name, value in _flat(as_plain(params) or {})}
        earlier = self.experiment.get_run(self.run_id).data.params
        entities = _mlflow().entities
        self._log(
            params=[entities.Param(name, value) for name, value in values.items() if name not in earlier],
            tags=[entities.RunTag(name, value) for name, value in values.items() if earlier.get(name, value) != value],
        )

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        prefix = self._prefix + self.LOGGER_JOIN_CHAR if self._prefix else ""
        now, rows = int(time.time() * 1000), []
        for name, value in metrics.items():
            if isinstance(value, str):
                rank_zero_warn(f"MLflow's metrics are numbers, so the text under {name!r} is left out.")
            else:
                rows.append(_mlflow().entities.Metric(_valid_name(prefix + name), float(value), now, step or 0))
        self._log(metrics=rows)

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        if not self._initialized:
            return
        for callback in self._checkpointers:
            self._scan_and_log_checkpoints(callback)
        self._checkpointers = []
        self.experiment.set_terminated(self._run_id, _STATUSES.get(status, status))

    @property
    def _mlflow_client(self) -> Any:
        if self._client is None:
            if self.save_dir is not None:  # MLflow 3 wants to be told that a folder is meant.
                os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
            self._client = _mlflow().MlflowClient(self._tracking_uri)
        return self._client

    def _find_experiment(self) -> str:
        client = self._mlflow_client
        if self._run_id is not None:
            return client.get_run(self._run_id).info.experiment_id
        if client.get_experiment_by_name(self._experiment_name) is None:
            try:
                return client.create_experiment(self._experiment_name, self._artifact_location)
            except _mlflow().MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job of a sweep was quicker.
                    raise
        return client.get_experiment_by_name(self._experiment_name).experiment_id

    def _start_run(self) -> None:
        from mlflow.tracking.context.registry import resolve_tags

        client = self._mlflow_client
        _mlflow().set_tracking_uri(self._tracking_uri)  # So that `mlflow.start_run(logger.run_id)` finds it.
        if self._run_id is None:
            named = {} if self._run_name is None else {"mlflow.runName": self._run_name}
            self._run_id = client.create_run(self.name, tags=resolve_tags({**(self.tags or {}), **named})).info.run_id
        else:
            client.update_run(self._run_id, status="RUNNING")
        self._initialized = True

    def _log(self, **entries: list[Any]) -> None:
        if any(entries.values()):
            self.experiment.log_batch(self.run_id, **entries, synchronous=self._synchronous)

    def _send(self, path: str, score: float | None, aliases: list[str], callback: ModelCheckpoint) -> None:
        """The artifacts have the names and keys that scripts written for Lightning look for."""
        if storage.is_remote(path):
            rank_zero_warn(f"log_model uploads only from this machine's disk, so {path} is left out.")
            return
        client, file = self.experiment, Path(path)
        settings = {name: getattr(callback, name) for name in _CHECKPOINT_SETTINGS}
        metadata = {"score": score, "original_filename": file.name, "Checkpoint": settings}
        client.log_artifact(self._run_id, path, file.stem)
        client.log_dict(self._run_id, metadata, f"{file.stem}/metadata.yaml")
        client.log_text(self._run_id, str(aliases), f"{file.stem}/aliases.txt")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}


def _flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _valid_name(name: str) -> str:
    valid = re.sub(r"[^\w/. -]", "", name)
    if valid != name:
        rank_zero_warn(f"MLflow takes only letters, digits, spaces and _-./ in a name, so {name!r} becomes {valid!r}.")
    return valid


def _mlflow() -> Any:
    try:
        import mlflow
    except ImportError as error:
        raise ModuleNotFoundError("MLFlowLogger needs the MLflow client. Run: pip install mlflow") from error
    return mlflow
