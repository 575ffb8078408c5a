"""The DataModule: a data set's preparation and loaders in one object."""

from __future__ import annotations

from typing import IO, TYPE_CHECKING, Any, NoReturn, TypeVar

from fulmen.checkpoints.io import PathLike, load_checkpoint, read_hparams_file
from fulmen.hooks import DataHooks
from fulmen.hparams import HasHyperparameters, construct, constructor

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

Self = TypeVar("Self", bound="DataModule")


class DataModule(DataHooks, HasHyperparameters):
    """Override `setup` and the `*_dataloader` hooks that you need, and pass it as `datamodule=`."""

    trainer: Trainer | None = None

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this DataModule."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""

    def on_exception(self, exception: BaseException) -> None:
        """On the process that failed, before the exception travels on."""

    @classmethod
    def from_datasets(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Fulmen has no from_datasets. Build the DataLoaders, and pass them to the Trainer.")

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
        saved = read_hparams_file(hparams_file) if hparams_file else checkpoint.get("datamodule_hyper_parameters", {})
        datamodule = construct(cls, saved, checkpoint, "datamodule_", kwargs)
        if cls.__qualname__ in checkpoint:
            datamodule.load_state_dict(checkpoint[cls.__qualname__])
        return datamodule

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "trainer": None}
