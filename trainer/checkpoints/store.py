"""Where a run's checkpoints are kept. Its every save, load and removal goes through one Store."""

from dataclasses import dataclass
from typing import Any

from fulmen.checkpoints import storage
from fulmen.checkpoints.io import PathLike, ReadMode, Snapshot, open_saved_dict, require_weights
from fulmen.strategies import Strategy
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError


@dataclass(frozen=True)
class Store:
    """Fulmen's own files and folders."""

    def with_options(self, storage_options: Any) -> "Store":
        """The store for one save."""
        if storage_options is not None:
            raise ConfigurationError("storage_options go to a CheckpointIO of your own. Pass one in plugins=[...].")
        return self

    def chooses_folder(self, strategy: Strategy, sharded: bool | None = None) -> bool:
        return strategy.saves_folders if sharded is None else sharded

    def write(self, snapshot: Snapshot, path: PathLike, group: Group) -> None:
        """Every rank calls this."""
        snapshot.write(path, group)

    def open(self, path: PathLike, weights_only: bool | None, mode: ReadMode, **verifying: Any) -> dict[str, Any]:
        return open_saved_dict(path, weights_only, mode, **verifying)

    def open_checkpoint(
        self, path: PathLike, weights_only: bool | None, mode: ReadMode, **verifying: Any
    ) -> dict[str, Any]:
        return require_weights(self.open(path, weights_only, mode, **verifying), path)

    def remove(self, path: PathLike) -> None:
        storage.resolve(path).remove()


FILES = Store()


def store_of(strategy: Strategy) -> Store:
    return strategy.plugins.checkpoint_store or FILES
