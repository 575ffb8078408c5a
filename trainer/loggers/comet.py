"""Metrics and hyperparameters in Comet."""

from __future__ import annotations

import inspect
import multiprocessing
import os
import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_only

from fulmen.loggers.base import NoWriter, as_plain, is_rank_zero
from fulmen.loggers.runs import RunLogger
from fulmen.strategies.common.errors import require_choice

if TYPE_CHECKING:
    from argparse import Namespace


class CometLogger(RunLogger):
    """Logs to an experiment, which starts on first use. `kwargs` go to `comet_ml.ExperimentConfig`.

    With `online=False`, Comet writes an archive into `offline_directory` at exit, or on `experiment.end()`.
    """

    def __init__(
        self,
        *,
        api_key: str | None = None,
        workspace: str | None = None,
        project: str | None = None,
        experiment_key: str | None = None,
        mode: str | None = None,
        online: bool | None = None,
        prefix: str | None = None,
        **kwargs: Any,
    ) -> None:
        # Lightning's earlier names
        project_name, offline = kwargs.pop("project_name", None), kwargs.pop("offline", None)
        project = project or project_name
        if online is None and offline is not None:
            online = not offline
        for earlier, present in (("experiment_name", "name"), ("save_dir", "offline_directory")):
            if (value := kwargs.pop(earlier, None)) is not None:
                kwargs.setdefault(present, os.fspath(value))
        for key in kwargs:
            require_choice("argument", key, inspect.signature(_comet().ExperimentConfig).parameters)
        require_choice("mode", mode or "get_or_create", ["get_or_create", "get", "create"])
        given_key = experiment_key or _comet().get_config("comet.experiment_key")
        # Chosen now, so that workers which start one after another add to one experiment.
        self._experiment_key = given_key or secrets.token_hex(16)
        self._has_given_key = bool(given_key)
        self._project_name = project or _comet().get_config("comet.project_name") or "general"
        self._options = {"api_key": api_key, "workspace": workspace, "mode": mode, "online": online}
        self._prefix = prefix
        self._comet_config = _comet().ExperimentConfig(**kwargs)
        self._experiment: Any = None
        self._started_in: int | None = None

    @property
    def experiment(self) -> Any:
        """On ranks other than 0 it is an object that accepts any call and does nothing."""
        if not is_rank_zero():
            return NoWriter()
        if self._experiment is None or self._experiment.ended or self._started_in != os.getpid():
            self._experiment = _comet().start(
                **self._options,
                project=self._project_name,
                experiment_key=self._experiment_key,
                experiment_config=self._comet_config,
            )
            self._started_in = os.getpid()
            self.continue_run(self._experiment_key)
        return self._experiment

    @property
    def name(self) -> str:
        """The project."""
        return self._project_name

    @property
    def version(self) -> str:
        """The experiment's key. Reading it does not start the experiment."""
        return self._experiment_key

    @property
    def save_dir(self) -> str | None:
        return self._comet_config.offline_directory

    @property
    def has_version(self) -> bool:
        return self._has_given_key

    @property
    def run_name(self) -> str | None:
        return self._comet_config.name

    @property
    def started_run(self) -> str | None:
        return None if self._experiment is None else self._experiment_key

    def continue_run(self, run_id: str) -> None:
        self._experiment_key = run_id
        self._options["mode"] = "get_or_create"  # Under "create", a second archive would replace the first.

    @rank_zero_only
    def log_hyperparams(self, params: Mapping[str, Any] | Namespace) -> None:
        self.experiment.log_parameters(as_plain(params))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        values = as_plain(metrics)
        epoch = values.pop("epoch", None)
        self.experiment.log_metrics(values, prefix=self._prefix, step=step, epoch=epoch)

    @rank_zero_only
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        self.experiment.set_model_graph(str(model))

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """The experiment stays open, for a later `test`. A worker process would end without writing the archive."""
        if self._started_in == os.getpid() and multiprocessing.parent_process() is not None:
            self._experiment.end()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_experiment": None, "_started_in": None}


def _comet() -> Any:
    os.environ.setdefault("COMET_DISABLE_AUTO_LOGGING", "1")  # Otherwise it patches torch, and logs each loss again.
    try:
        import comet_ml
    except ImportError as error:
        raise ModuleNotFoundError("CometLogger needs Comet's client. Run: pip install comet_ml") from error
    return comet_ml
