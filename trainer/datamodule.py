"""The DataModule: a data set's preparation and loaders in one object."""

from __future__ import annotations

import inspect
from functools import partial
from typing import IO, TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fulmen.checkpoints.io import PathLike, load_checkpoint, read_hparams_file
from fulmen.hooks import DataHooks
from fulmen.hparams import HasHyperparameters, construct, constructor
from fulmen.strategies.common.tree import leaves, map_leaves

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

Self = TypeVar("Self", bound="DataModule")


class DataModule(DataHooks, HasHyperparameters):
    """Override `setup` and the `*_dataloader` hooks that you need, and pass it as `datamodule=`."""

    CHECKPOINT_HYPER_PARAMS_KEY = "datamodule_hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "datamodule_hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "datamodule_hparams_type"

    name: str | None = None
    trainer: Trainer | None = None

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this DataModule."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""

    def on_exception(self, exception: BaseException) -> None:
        """On the process that failed, before the exception travels on."""

    @classmethod
    def from_datasets(
        cls: type[Self],
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        batch_size: int = 1,
        num_workers: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Self:
        """A DataModule with a loader for each data set, or list or dict of them. Training's is shuffled.

        `args` and `kwargs` go to `__init__`, and so do `batch_size` and `num_workers` if it takes them.
        """
        options = {"batch_size": batch_size, "num_workers": num_workers}
        parameters = inspect.signature(cls).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        taken = {name: value for name, value in options.items() if takes_any or name in parameters}
        datamodule = cls(*args, **taken, **kwargs)
        given = {"train": train_dataset, "val": val_dataset, "test": test_dataset, "predict": predict_dataset}
        for stage, datasets in given.items():
            if datasets is not None:
                setattr(datamodule, f"{stage}_dataloader", partial(_loaders_of, datasets, stage == "train", options))
        return datamodule

    @constructor
    def load_from_checkpoint(
        cls: type[Self],
        checkpoint_path: PathLike | IO[bytes],
        map_location: Any = None,
        hparams_file: PathLike | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Build the DataModule that a checkpoint was trained with. `map_location` is needless: it is on the CPU."""
        checkpoint = load_checkpoint(checkpoint_path, weights_only=weights_only)
        saved = read_hparams_file(hparams_file) if hparams_file else checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
        datamodule = construct(cls, saved, checkpoint, "datamodule_", kwargs)
        if cls.__qualname__ in checkpoint:
            datamodule.load_state_dict(checkpoint[cls.__qualname__])
        return datamodule

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "trainer": None}


def _loaders_of(datasets: Any, shuffles: bool, options: dict[str, Any]) -> Any:
    def loader_of(dataset: Any) -> DataLoader[Any]:
        shuffle = shuffles and not isinstance(dataset, IterableDataset)
        return DataLoader(dataset, shuffle=shuffle, pin_memory=torch.cuda.is_available(), **options)

    return map_leaves(datasets, Dataset, loader_of) if leaves(datasets, Dataset) else loader_of(datasets)
