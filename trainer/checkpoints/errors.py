"""What reading a checkpoint raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read. The message gives its path and the cause."""


class DamagedCheckpointError(CheckpointError):
    """It is empty, cut short, changed since it was written, or no checkpoint at all."""


def mismatch(path: object, part: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{path} is damaged: {part} does not match its checksum. Use another copy, or an earlier checkpoint."
    )


@contextmanager
def explaining_damage(path: object) -> Iterator[None]:
    """Turn a failure to read `path` into an error that names it."""
    try:
        yield
    except (CheckpointError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        cause = str(error).split(". ")[0].rstrip(".") or type(error).__name__
        raise DamagedCheckpointError(f"{path} is empty, cut short or no checkpoint, or damaged: {cause}.") from error
