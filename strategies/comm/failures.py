"""Keeping the failure that ended a run, so that its launcher can print it below the errors that followed from it."""

import os
import re
import sys
import traceback
from contextlib import suppress
from pathlib import Path

#: What gloo, NCCL and the store raise on a rank that has lost another one.
_LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset) by peer|Read error|Broken pipe)|ncclRemoteError|failed to recv, got 0 bytes",
    re.IGNORECASE,
)
_LAST_FRAMES = 2
#: Where the ranks of this node keep their failures, if Fulmen has started them.
_folder: Path | None = None


def keep_in(folder: str | os.PathLike[str]) -> None:
    global _folder
    _folder = Path(folder)


def is_lost_peer(exception: BaseException) -> bool:
    """Whether `exception` only says that another rank has gone."""
    return isinstance(exception, RuntimeError | OSError) and _LOST_PEER.search(str(exception)) is not None


def record_exception(rank: int, exception: BaseException) -> None:
    """Call this before the rank closes its connections. Losing another rank is not recorded, since it is no cause."""
    if is_lost_peer(exception):
        forget(rank)
        return
    frames = traceback.format_tb(exception.__traceback__, -_LAST_FRAMES)
    record(rank, "".join([f"Rank {rank} failed first:\n", *frames, *traceback.format_exception_only(exception)]))
    if exception is sys.exc_info()[1] and os.environ.get("TORCHELASTIC_ERROR_FILE"):
        _tell_torchrun(exception)


def record(rank: int, text: str) -> None:
    if _folder is None:
        return
    path = _folder / f"failure-{rank}"
    data = text.rstrip().encode(errors="backslashreplace")
    with suppress(OSError):  # A full disk must not hide the failure itself.
        if not path.exists() or path.read_bytes().splitlines()[-1:] != data.splitlines()[-1:]:  # or it loses its time
            path.write_bytes(data)


def forget(rank: int) -> None:
    """The script has caught the failure, and goes on."""
    if _folder is not None:
        with suppress(OSError):
            (_folder / f"failure-{rank}").unlink()


def first_in(folder: str | os.PathLike[str]) -> str | None:
    with suppress(OSError, ValueError):
        return min(Path(folder).glob("failure-*"), key=lambda path: path.stat().st_mtime_ns).read_text("utf-8")
    return None


def _tell_torchrun(exception: BaseException) -> None:
    """torchrun prints the exception in this file last, as the root cause. It must be the one being handled."""
    from torch.distributed.elastic.multiprocessing.errors import get_error_handler

    with suppress(OSError):
        get_error_handler().record_exception(exception)
