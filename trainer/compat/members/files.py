"""The file systems through which subclasses of Lightning's loggers and of its ModelCheckpoint read and write."""

from typing import Any

from fulmen.compat.utilities.files import get_filesystem


class LoggerMembers:
    @property
    def _fs(self: Any) -> Any:
        return get_filesystem(self.save_dir)


class CheckpointMembers:
    @property
    def _fs(self: Any) -> Any:
        return get_filesystem(self.dirpath or "")
