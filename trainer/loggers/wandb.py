"""Metrics, media and checkpoints in Weights & Biases."""

from __future__ import annotations

import inspect
import multiprocessing
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from lightning_utilities.core.rank_zero import rank_zero_only, rank_zero_warn

from fulmen.checkpoints import storage
from fulmen.loggers.base import NoWriter, as_plain, is_rank_zero
from fulmen.loggers.uploads import UploadingLogger
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.members import alias_of

if TYPE_CHECKING:
    from argparse import Namespace

    from torch import nn

    from fulmen.callbacks import ModelCheckpoint

#: W&B's own step may only grow, and validation and training alternate. So the x value is a metric.
_STEP = "trainer/global_step"


class WandbLogger(UploadingLogger):
    """Logs to a W&B run, which starts on first use. `experiment` is the run, and `kwargs` go to `wandb.init`."""

    LOGGER_JOIN_CHAR = "-"
    add_file_policy = alias_of("_file_policy")
    #: Code that was written for Lightning adds arguments of `wandb.init` here.
    _wandb_init = alias_of("_options")
    #: Whether the id is random. A pickle of version 0.1.0 does not say, and keeps its id.
    _has_drawn_id = False

    def __init__(
        self,
        name: str | None = None,
        save_dir: str | os.PathLike[str] = ".",
        version: str | None = None,
        offline: bool = False,
        dir: str | os.PathLike[str] | None = None,
        id: str | None = None,
        anonymous: bool | None = None,
        project: str | None = None,
        log_model: Literal["all"] | bool = False,
        experiment: Any = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: Literal["mutable", "immutable"] = "mutable",
        **kwargs: Any,
    ) -> None:
        valid = {*inspect.signature(_wandb().init).parameters, *inspect.signature(WandbLogger).parameters} - {"kwargs"}
        for key in kwargs:
            require_choice("argument", key, valid)
        super().__init__(log_model)
        if offline and log_model:
            raise ConfigurationError("log_model uploads checkpoints, which offline=True rules out. Leave one out.")
        require_choice("add_file_policy", add_file_policy, ["mutable", "immutable"])
        self._save_dir = os.path.expanduser(save_dir if dir is None else dir)
        self._project = project or os.environ.get("WANDB_PROJECT", "lightning_logs")
        # Chosen now, so that workers which start one after another add to one run. A sweep sets the variable.
        given_id = version or id or os.environ.get("WANDB_RUN_ID")
        self._id = str(given_id or secrets.token_hex(4))
        self._has_drawn_id = not given_id and experiment is None
        self._options = {"name": name, "resume": "allow", **kwargs}
        if offline:
            self._options["mode"] = "offline"
        if anonymous:
            self._options["anonymous"] = "allow"
        self._checkpoint_name = checkpoint_name
        self._file_policy = add_file_policy
        self._prefix = prefix
        self._experiment = experiment
        #: Whether the run has been told which metric is its x axis.
        self._has_axis = False
        #: The process that started the run, if this logger did.
        self._started_in: int | None = None

    @property
    def name(self) -> str:
        """The project, which names the folder of the checkpoints. The run's name is `experiment.name`."""
        return self._project

    @property
    def version(self) -> str:
        """The run's id. Reading it does not start the run."""
        run = self._experiment or _wandb().run
        return self._id if run is None else run.id

    @property
    def has_version(self) -> bool:
        is_users_run = self.version != self._id
        return not self._has_drawn_id or is_users_run

    @property
    def run_name(self) -> str | None:
        return self._options["name"]

    @property
    def started_run(self) -> str | None:
        return None if self._experiment is None else self._experiment.id

    def continue_run(self, run_id: str) -> None:
        if self._options["resume"] != "never":  # W&B would refuse the id
            self._id = run_id

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def experiment(self) -> Any:
        """The run. On ranks other than 0 it is an object that accepts any call and does nothing."""
        if not is_rank_zero():
            return NoWriter()
        if self._experiment is None:
            wandb = _wandb()
            if wandb.run is not None:
                rank_zero_warn("WandbLogger adds to the W&B run in progress. For a new one, call wandb.finish() first.")
                self._experiment = wandb.run
            else:
                folder = os.path.abspath(self._save_dir)  # W&B's service may have another working directory.
                os.makedirs(folder, exist_ok=True)  # Otherwise W&B would write to the temporary folder.
                self._experiment = wandb.init(
                    **{"project": self._project, "dir": folder, "id": self._id, **self._options}
                )
                self._started_in = os.getpid()
        if not self._has_axis:
            self._experiment.define_metric(_STEP)
            self._experiment.define_metric("*", step_metric=_STEP, step_sync=True)
            self._has_axis = True
        return self._experiment

    @rank_zero_only
    def log_hyperparams(self, params: Mapping[str, Any] | Namespace) -> None:
        self.experiment.config.update(as_plain(params), allow_val_change=True)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        prefix = self._prefix + self.LOGGER_JOIN_CHAR if self._prefix else ""
        row = {prefix + name: value for name, value in metrics.items()}
        self.experiment.log(row if step is None else {**row, _STEP: step})

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of "gradients", "parameters" or "all"."""
        self.experiment.watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    @rank_zero_only
    def log_table(
        self,
        key: str,
        columns: list[str] | None = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        self.log_metrics({key: _wandb().Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table

    def log_image(self, key: str, images: Sequence[Any], step: int | None = None, **kwargs: Any) -> None:
        """Each keyword, such as `caption`, is a list with an item for each image."""
        self._log_media(_wandb().Image, key, images, step, kwargs)

    def log_audio(self, key: str, audios: Sequence[Any], step: int | None = None, **kwargs: Any) -> None:
        self._log_media(_wandb().Audio, key, audios, step, kwargs)

    def log_video(self, key: str, videos: Sequence[Any], step: int | None = None, **kwargs: Any) -> None:
        self._log_media(_wandb().Video, key, videos, step, kwargs)

    @rank_zero_only
    def _log_media(self, kind: Any, key: str, items: Any, step: int | None, options: dict[str, Any]) -> None:
        for name, values in {key: items, **options}.items():
            if not isinstance(values, list | tuple) or len(values) != len(items):
                raise ConfigurationError(f"{name!r} must be a list, with an item for each {kind.__name__.lower()}.")
        media = []
        for index, item in enumerate(items):
            item_options = {name: values[index] for name, values in options.items()}
            media.append(kind(item, **item_options))
        self.log_metrics({key: media}, step)

    def use_artifact(self, artifact: str, artifact_type: str | None = None) -> Any:
        """Mark an artifact as an input of this run, and return it."""
        return self.experiment.use_artifact(artifact, type=artifact_type)

    @staticmethod
    @rank_zero_only
    def download_artifact(
        artifact: str, save_dir: str | None = None, artifact_type: str | None = None, use_artifact: bool = True
    ) -> str:
        """Fetch an artifact from the server, and return its folder."""
        wandb = _wandb()
        find = wandb.run.use_artifact if use_artifact and wandb.run is not None else wandb.Api().artifact
        return find(artifact, type=artifact_type).download(root=save_dir and os.fspath(save_dir))

    def _send(self, path: str, score: float | None, aliases: list[str], callback: ModelCheckpoint) -> None:
        metadata = {"score": score, "monitor": callback.monitor, "original_filename": os.path.basename(path)}
        name = self._checkpoint_name or f"model-{self.experiment.id}"
        artifact = _wandb().Artifact(name, type="model", metadata=metadata)
        self._add(artifact, storage.resolve(path), "model.ckpt")
        self.experiment.log_artifact(artifact, aliases=aliases)

    def _add(self, artifact: Any, checkpoint: storage.StoragePath, name: str) -> None:
        if not storage.is_remote(checkpoint.path):
            add = artifact.add_dir if checkpoint.is_folder() else artifact.add_file
            add(checkpoint.path, name=name, policy=self._file_policy)
        elif checkpoint.is_folder():
            for child in checkpoint.children():
                self._add(artifact, child, f"{name}/{child.name}")
        else:  # W&B uploads only from this machine's disk.
            with checkpoint.open("rb") as source, artifact.new_file(name, "wb") as copy:
                shutil.copyfileobj(source, copy)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """The run stays open, for a later `test`, until the script ends or calls `wandb.finish()`."""
        if status == "success":
            for callback in self._checkpointers:
                self._scan_and_log_checkpoints(callback)
        self._checkpointers = []
        # A worker process ends without the exit handlers in which W&B would finish the run.
        if self._started_in == os.getpid() and multiprocessing.parent_process() is not None:
            self._experiment.finish(exit_code=0 if status == "success" else 1)
            self._experiment = None
            self._started_in = None
            self._has_axis = False


def _wandb() -> Any:
    try:
        import wandb
    except ImportError as error:
        raise ModuleNotFoundError("WandbLogger needs the W&B client. Run: pip install wandb") from error
    return wandb
